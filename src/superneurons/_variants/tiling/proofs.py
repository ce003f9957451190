"""Tries a recipe on made-up numbers, to learn its results' types and whether slicing keeps its bits here."""

import math
from collections.abc import Hashable
from functools import partial

import torch
from torch import Tensor

from superneurons._base.lru import LruCache
from superneurons._variants.tiling.calls import (
    GRAIN_ROWS,
    Role,
    RoundingRisk,
    SlicedCall,
    SlicedOperand,
    SlicedResult,
)

_TAIL_ITEMS, _TAILS = 7, 512
"""A piece of the first size is too short for any vector loop."""
_VECTOR_ITEMS = 64
"""This is a multiple of what one turn of a CPU's vector loop takes, for numbers of two bytes or more."""
_THREAD_ITEMS = 32768
"""PyTorch uses another thread for each so many elements."""
_FLAT_GRAINS = 64
_MAX_VERDICTS = 512

_verdicts = LruCache[bool](_MAX_VERDICTS)


def find_results(recipe: SlicedCall) -> list[SlicedResult | None]:
    def fill(operand: SlicedOperand) -> object:
        dtype, shape, device = operand.layout.dtype, operand.layout.shape, operand.device
        # An index has to be valid, and a divisor mustn't be zero.
        number = torch.full((), recipe.risk is RoundingRisk.POSITION, dtype=dtype, device=device)
        if operand.role is Role.WHOLE:
            return number.expand(shape)
        if operand.role is Role.ANY_ROWS:
            return lambda start, stop: number
        return number.expand(1, shape[-1]).clone()

    if recipe.risk is RoundingRisk.CERTAIN and recipe.name != "sum":
        # Even one row of a product would take a copy of the weight.
        right = recipe.operands[-1]
        return [
            SlicedResult(recipe.shape or (recipe.rows, right.row_items), right.layout.dtype, right.device)
        ]
    return [
        None
        if row is None
        else SlicedResult(recipe.shape or (*recipe.leading, *row.shape[1:]), row.dtype, row.device)
        for row in recipe.call(fill, 0, 1)
    ]


def keeps_bits(recipe: SlicedCall, slice_bytes: int) -> bool:
    """Says whether slices have the whole's bits. It may make the recipe's grain coarser to that end."""
    if recipe.risk in (RoundingRisk.NONE, RoundingRisk.CERTAIN):
        return recipe.risk is RoundingRisk.NONE
    counts = sorted({stop - start for start, stop in recipe.slices(slice_bytes)})
    extent = (recipe.rows, *counts) if recipe.risk is RoundingRisk.ROW_COUNT else ()
    key = recipe.kernel, recipe.settings, extent, _describe([*recipe.args, *recipe.kwargs.items()])
    is_alike = _verdicts.get(key, lambda: _sums_alike(recipe, counts) if extent else _runs_alike(recipe))
    return is_alike or (recipe.risk is RoundingRisk.POSITION and _avoid_tails(recipe))


def _describe(item: object) -> Hashable:
    if isinstance(item, list | tuple):
        return tuple(map(_describe, item))
    if isinstance(item, SlicedOperand):
        layout = item.layout
        return item.role, item.device, layout.dtype, layout.shape[-1:], layout.offset % GRAIN_ROWS
    return repr(item)


def _numbers(operand: SlicedOperand, count: int, seed: int) -> Tensor:
    """Makes numbers that are aligned as the operand is, without the user's random state."""
    dtype, shift = operand.layout.dtype, operand.layout.offset % GRAIN_ROWS
    generator = torch.Generator().manual_seed(seed)
    numbers = torch.randn(count + shift, generator=generator, dtype=torch.float32, device="cpu").mul_(3)
    if dtype is torch.bool:
        numbers = numbers > 0
    elif operand.role is Role.WHOLE or not (dtype.is_floating_point or dtype.is_complex):
        numbers.abs_().add_(1.5)
    return numbers.to(operand.device, dtype)[shift:]


def _runs_alike(recipe: SlicedCall) -> bool:
    """Says whether some rows come out the same together as in pieces."""
    by_element = recipe.risk is RoundingRisk.POSITION
    piece_rows = _TAIL_ITEMS if by_element else recipe.grain_rows
    rows = piece_rows * _TAILS if by_element else piece_rows * (_FLAT_GRAINS if recipe.shape else 1) + 3
    samples = {}
    for seed, operand in enumerate(recipe.operands):
        shape = (
            operand.layout.shape
            if operand.role is Role.WHOLE
            else (rows, 1 if by_element else operand.row_items)
        )
        samples[operand] = _numbers(operand, math.prod(shape), seed).view(shape)

    def fill(start: int, stop: int, operand: SlicedOperand) -> Tensor:
        part = samples[operand] if operand.role is Role.WHOLE else samples[operand][start:stop]
        return part.clone() if operand.role is Role.WRITTEN else part

    def run(start: int, stop: int) -> list[Tensor]:
        return [each for each in recipe.call(partial(fill, start, stop), start, stop) if each is not None]

    together = run(0, rows)
    pieces = zip(*(run(start, start + piece_rows) for start in range(0, rows, piece_rows)), strict=True)
    return all(
        _have_same_bits(whole, torch.cat(parts)) for whole, parts in zip(together, pieces, strict=True)
    )


def _sums_alike(recipe: SlicedCall, counts: list[int]) -> bool:
    """Says whether rows have the same sums among few as among all. They overlap, to take little memory."""
    (operand,) = recipe.operands
    stride = GRAIN_ROWS + operand.row_items % GRAIN_ROWS
    numbers = _numbers(operand, recipe.rows * stride + operand.row_items, 0)

    def run(rows: int) -> Tensor:
        overlapping = numbers.as_strided((rows, operand.row_items), (stride, 1))
        # It would make its terms whole, and then it sums them like this.
        if recipe.name == "logsumexp":
            return overlapping.sum(-1)
        (result,) = recipe.call(lambda _: overlapping, 0, rows)
        assert result is not None
        return result

    whole = run(recipe.rows)
    return all(_have_same_bits(whole[:rows], run(rows)) for rows in counts)


def _have_same_bits(left: Tensor, right: Tensor) -> bool:
    """Compares bits, with all NaNs as one. It does so on the host, and not on the device in doubt."""
    left, right = (
        torch.zeros(each.shape, dtype=each.dtype, device="cpu").copy_(each) for each in (left, right)
    )
    if left.is_floating_point() or left.is_complex():
        left, right = left.nan_to_num_(), right.nan_to_num_()
    return torch.equal(left.view(-1).view(torch.uint8), right.view(-1).view(torch.uint8))


def _avoid_tails(recipe: SlicedCall) -> bool:
    """Cuts slices into whole vectors for each thread, and says whether the whole would be cut so too."""
    operands = [each for each in recipe.operands if each.role is not Role.WHOLE]
    row_items, threads = operands[0].row_items, torch.get_num_threads()
    unit_items = _VECTOR_ITEMS * threads
    is_vectorized = recipe.shape is not None or row_items % _VECTOR_ITEMS == 0
    total_items = recipe.rows * row_items
    if (
        operands[0].device.type != "cpu"
        or not is_vectorized
        or total_items % unit_items
        or total_items < _THREAD_ITEMS * threads
    ):
        return False
    grain = math.lcm(recipe.grain_rows, unit_items // math.gcd(unit_items, row_items))
    recipe.grain_rows = grain * math.ceil(_THREAD_ITEMS * threads / (grain * row_items))
    return True
