"""Tries a recipe on made-up numbers, to learn whether slicing keeps its bits here, and in what form."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from superneurons._base.lru import LruCache
from superneurons._ops.recording import RandomState, default_generator
from superneurons._variants.tiling import arrangements, boxes
from superneurons._variants.tiling.arrangements import GRAIN_ROWS
from superneurons._variants.tiling.calls import RoundingRisk, SlicedCall, SlicedOperand

_TAIL_EDGES = range(0, 7 * 512 + 1, 7)
"""The pieces between these are too short for any vector loop."""
_COLUMN_SAMPLE_BYTES = 4 << 20
_VECTOR_ITEMS = 64
"""This is a multiple of what one turn of a CPU's vector loop takes, for numbers of two bytes or more."""
_VECTOR_COLUMNS = 128
"""The same goes for a sum down columns, which takes several vectors at once."""
_THREAD_ITEMS = 32768
"""PyTorch uses another thread for each so many elements."""
_FLAT_GRAINS = 64
_MAX_VERDICTS = 512

_verdicts = LruCache[int](_MAX_VERDICTS)


def keeps_bits(recipe: SlicedCall, slice_bytes: int) -> bool:
    """Says whether slices have the whole's bits. It may have the recipe arrange its pieces to that end."""
    prove = _PROOFS.get(recipe.risk)
    return prove(recipe, slice_bytes) if prove else recipe.risk is RoundingRisk.NONE


def _verdict(recipe: SlicedCall, question: Hashable, find: Callable[[], int]) -> int:
    arguments = _describe([*recipe.args, *recipe.kwargs.items()], recipe.uncut)
    return _verdicts.get((recipe.kernel, recipe.settings, question, arguments), find)


def _describe(item: object, uncut: Sequence[int]) -> Hashable:
    if isinstance(item, list | tuple):
        return tuple(_describe(each, uncut) for each in item)
    if isinstance(item, SlicedOperand):
        shape = item.layout.shape
        return (
            item.device,
            item.layout.dtype,
            item.is_held,
            shape if item.is_held else tuple(shape[dim] for dim in uncut),
        )
    return repr(item)


def _numbers(operand: SlicedOperand, count: int, seed: int) -> Tensor:
    """Makes numbers for an operand, without the user's random state."""
    dtype, generator = operand.layout.dtype, torch.Generator().manual_seed(seed)
    numbers = torch.randn(count, generator=generator, dtype=torch.float32, device="cpu").mul_(3)
    if dtype is torch.bool:
        numbers = numbers > 0
    elif operand.is_held or not (dtype.is_floating_point or dtype.is_complex):
        numbers.abs_().add_(1.5)
    return numbers.to(operand.device, dtype)


def _runs_alike(recipe: SlicedCall, edges: Sequence[int], dim: int = 0) -> bool:
    """Says whether elements, rows or columns come out the same together as in pieces between these edges."""

    def find() -> bool:
        samples = []
        for seed, operand in enumerate(recipe.operands):
            shape = operand.layout.shape
            if not operand.is_held:
                shape = (edges[-1], *(shape[at] for at in recipe.uncut))[:: -1 if dim else 1]
            samples.append(_numbers(operand, math.prod(shape), seed).view(shape))

        def run(start: int, stop: int) -> list[Tensor]:
            cut = zip(samples, arrangements.is_cut(recipe), strict=True)
            pieces = [
                (each.narrow(dim, start, stop - start) if follows else each).clone(
                    memory_format=torch.contiguous_format
                )
                for each, follows in cut
            ]
            return [each for each in recipe.run(pieces) if each is not None]

        together = run(0, edges[-1])
        pieces = zip(*itertools.starmap(run, itertools.pairwise(edges)), strict=True)
        return all(
            _have_same_bits(whole, torch.cat(parts, dim))
            for whole, parts in zip(together, pieces, strict=True)
        )

    return bool(_verdict(recipe, (tuple(edges[:3]), edges[-1], dim), find))


def _have_same_bits(left: Tensor, right: Tensor) -> bool:
    """Compares bits, with all NaNs as one. It does so on the host, and not on the device in doubt."""
    left, right = (
        torch.zeros(each.shape, dtype=each.dtype, device="cpu").copy_(each) for each in (left, right)
    )
    if left.is_floating_point() or left.is_complex():
        left, right = left.nan_to_num_(), right.nan_to_num_()
    return torch.equal(left.view(-1).view(torch.uint8), right.view(-1).view(torch.uint8))


def _prove_elements(recipe: SlicedCall, slice_bytes: int) -> bool:
    if _runs_alike(recipe, _TAIL_EDGES):
        return True
    # Otherwise the whole must have had whole vectors for each thread, and so must each slice.
    layouts = [each.layout for each in recipe.operands if not each.is_held]
    first, threads, total_items = layouts[0], torch.get_num_threads(), math.prod(recipe.extent)
    is_uniform = all((each.shape, each.strides) == (recipe.extent, first.strides) for each in layouts)
    has_rows = recipe.extent[-1] % _VECTOR_ITEMS == 0 and all(
        (each.shape[-1], each.strides[-1]) == (recipe.extent[-1], 1) for each in layouts
    )
    unit_items, least_items = _VECTOR_ITEMS * threads, _THREAD_ITEMS * threads
    if not all(each.device.type == "cpu" for each in recipe.operands) or total_items % unit_items:
        return False
    if total_items < least_items or not (has_rows or (is_uniform and boxes.is_dense(first))):
        return False
    recipe.arrange = partial(arrangements.in_whole_vectors, unit_items, least_items)
    return True


def _prove_rows(recipe: SlicedCall, slice_bytes: int) -> bool:
    if not recipe.uncut:  # It is a fused optimizer's, which goes by cache lines.
        stop = _FLAT_GRAINS * recipe.grain
        return _runs_alike(recipe, [*range(0, stop, recipe.grain), stop + 3])
    least_rows = _least_rows(recipe, slice_bytes) if recipe.risk is RoundingRisk.ROW_COUNT else 1
    if not least_rows:
        return False
    # Each piece has enough rows, so that only its alignment is in question.
    size = max(least_rows, GRAIN_ROWS)
    if _runs_alike(recipe, (0, 1, 4, 19) if least_rows == 1 else (0, size + 1, 2 * size + 4)):
        recipe.arrange = partial(arrangements.in_rows, least_rows, False)
        return True
    layouts = [each.layout for each in recipe.operands if not each.is_held]
    # A softmax or a norm first makes its operands contiguous. A sum reads them as they lie.
    contiguous = [each for each in layouts if each.strides == boxes.dense(each.dtype, each.shape).strides]
    if any(each.offset % GRAIN_ROWS for each in contiguous) or (least_rows > 1 and contiguous != layouts):
        return False
    if len(recipe.extent) < 2 or not _runs_alike(recipe, (0, size, 2 * size + 3)):
        return False
    recipe.arrange = partial(arrangements.in_rows, least_rows, True)
    return True


def _least_rows(recipe: SlicedCall, slice_bytes: int) -> int:
    """Returns how many rows sum as they do among all, or zero if a slice can't hold so many."""
    (operand,), length = recipe.operands, recipe.extent[recipe.uncut[0]]
    rows = math.prod(recipe.extent) // length
    most = min(rows, max(2 * slice_bytes // (length * operand.layout.dtype.itemsize), GRAIN_ROWS))

    def find() -> int:
        # The rows overlap, to take little memory.
        stride = GRAIN_ROWS + length % GRAIN_ROWS
        numbers = _numbers(operand, rows * stride + length, 0)

        def run(count: int) -> Tensor:
            overlapping = numbers.as_strided((count, length), (stride, 1))
            # It would make its terms whole, and then it sums them like this.
            result = overlapping.sum(-1) if recipe.name == "logsumexp" else recipe.run([overlapping])[0]
            assert result is not None
            return result

        whole, least = run(rows), 0
        for count in (
            1 << power for power in reversed(range(GRAIN_ROWS.bit_length() - 1, most.bit_length()))
        ):
            if not _have_same_bits(whole[:count], run(count)):
                break
            least = count
        return least

    return _verdict(recipe, (rows, most), find)


def _prove_columns(recipe: SlicedCall, slice_bytes: int) -> bool:
    (dim,), is_on_cpu = recipe.uncut, recipe.operands[0].device.type == "cpu"
    unit = _VECTOR_COLUMNS * (torch.get_num_threads() if is_on_cpu else 1)
    # The samples of a long column would take more memory than the slices do.
    most = max(2 * slice_bytes, _COLUMN_SAMPLE_BYTES) // (
        recipe.extent[dim] * recipe.operands[0].layout.dtype.itemsize
    )
    if most < 2 * unit or not _runs_alike(recipe, (0, unit, 2 * unit), 1):
        return False
    if most >= _TAIL_EDGES[-1] and _runs_alike(recipe, _TAIL_EDGES, 1):
        recipe.arrange = partial(arrangements.in_columns, 1)
    elif math.prod(recipe.extent[dim + 1 :]) % unit == 0:
        recipe.arrange = partial(arrangements.in_columns, unit)
    else:
        return False
    return True


def _prove_sequence(recipe: SlicedCall, slice_bytes: int) -> bool:
    """Says whether slices in turn draw the whole's numbers, and leave the generator as it would."""
    (operand,), grain = recipe.operands, recipe.grain
    edges = 0, grain, 3 * grain + recipe.extent[0] % grain % _VECTOR_ITEMS

    def find() -> bool:
        numbers, state = _numbers(operand, edges[-1], 0), RandomState(default_generator(operand.device))

        def draw(edges: Sequence[int]) -> list[Tensor]:
            try:
                parts = [
                    recipe.run([numbers[start:stop].clone()])[0] for start, stop in itertools.pairwise(edges)
                ]
                return [torch.cat([each for each in parts if each is not None]), state.generator.get_state()]
            finally:
                state.restore()

        return all(map(_have_same_bits, draw(edges), draw(edges[::2])))

    return bool(_verdict(recipe, edges, find))


_PROOFS = {
    RoundingRisk.POSITION: _prove_elements,
    RoundingRisk.ALIGNMENT: _prove_rows,
    RoundingRisk.ROW_COUNT: _prove_rows,
    RoundingRisk.COLUMN: _prove_columns,
    RoundingRisk.SEQUENCE: _prove_sequence,
}
