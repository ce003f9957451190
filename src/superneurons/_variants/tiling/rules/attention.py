"""Slices fused attention by samples, and by the groups of heads that share their keys and values."""

import math
from typing import Any

import torch
from torch import Tensor

from superneurons._base.storages import Layout
from superneurons._ops import allowlist
from superneurons._variants.tiling import boxes
from superneurons._variants.tiling.calls import (
    Parts,
    Pieces,
    Reach,
    RoundingRisk,
    SlicedCall,
    SlicedOperand,
    SlicedResult,
)
from superneurons._variants.tiling.rules.arguments import NamedCall, Rule, result_like

_NAMES = (*allowlist.FUSED_ATTENTION, "_scaled_dot_product_flash_attention_for_cpu")
_MASKS = ("attn_bias", "attn_mask")
_BY_HEAD = ("query", "key", "value", "out", "grad_out", "grad_out_", "logsumexp", *_MASKS)
_ALIGNED_ITEMS = 16
"""A GPU needs the rows of a mask to start at multiples of up to this."""


def _with_rows_of(layout: Layout, piece: Tensor) -> Tensor:
    """Returns a piece whose rows are as dense and as aligned as the whole's, which kernels take on trust.

    What a chain makes may lie in any way, and what is read from a tier has lost its padding.
    """
    if piece.dim() < 2 or layout.strides[-1] != 1:
        return piece
    unit = math.gcd(_ALIGNED_ITEMS, *layout.strides[:-1])
    if piece.stride(-1) == 1 and not any(stride % unit for stride in piece.stride()[:-1]):
        return piece
    *rows, length = boxes.distinct(layout._replace(shape=tuple(piece.shape))).shape
    order = [*boxes.order_of(rows, layout.strides[:-1]), len(rows)]
    padded = boxes.dense(piece.dtype, (*rows, -(-length // unit) * unit), order)
    copy = torch.empty_strided((*rows, length), padded.strides, dtype=piece.dtype, device=piece.device)
    return copy.copy_(boxes.crop(piece, boxes.box_of(copy.shape))).expand(piece.shape)


def _as_in_the_whole(recipe: SlicedCall, box: boxes.Box, pieces: Pieces) -> Parts:
    pairs = zip(recipe.operands, pieces, strict=True)
    return recipe.run([_with_rows_of(operand.layout, piece) for operand, piece in pairs])


def _attention(call: NamedCall) -> SlicedCall | None:
    named, kernel = call.named, call.op.kernel
    query, key, is_backward = named["query"], named["key"], call.op.name.endswith("backward")
    if named.get("dropout_p") or named.get("return_debug_mask") or any(named.get("grad_input_mask", ())[3:]):
        return None
    if query.dim() != 4 or len(key) != len(query) or query.shape[1] % key.shape[1]:
        return None
    samples, groups = key.shape[:2]

    def axes_of(heads: int, count: int, batch: int = samples) -> tuple[int | Reach | None, ...]:
        size = heads // groups
        by_head = Reach(1, lambda span: range(span.start * size, span.stop * size)) if size else None
        return 0 if batch == samples else None, by_head, *[None] * (count - 2)

    def operand_of(name: str, tensor: Tensor) -> SlicedOperand:
        if name not in _BY_HEAD or tensor.dim() < 3 + (name in _MASKS) or not tensor.numel():
            return SlicedOperand.whole(tensor)
        return SlicedOperand.of(tensor, axes_of(tensor.shape[1], tensor.dim(), len(tensor)))

    heads = [query.shape[1], groups, groups] if is_backward else [query.shape[1]] * 2
    at = call.op.positions.get("logsumexp")
    others: list[Any] = []
    """The results after those, such as an unused random state, are the same for every slice."""

    def attend(*args: Any, **kwargs: Any) -> Any:
        # Backward may take the log-sums to lie as forward has made them, whatever their strides say.
        if at is not None:
            args = (*args[:at], args[at].contiguous(), *args[at + 1 :])
        results = kernel(*args, **kwargs)
        others[:] = results[len(heads) :]
        return results[: len(heads)]

    def describe(parts: Parts) -> list[SlicedResult | None]:
        return [
            None
            if part is None
            else result_like(part, (samples, count, *part.shape[2:]), axes_of(count, part.dim()))
            for part, count in zip(parts, heads, strict=True)
        ]

    if not is_backward and named.get("compute_log_sumexp") is False:
        heads.pop()
    recipe = call.recipe((samples, groups), RoundingRisk.CERTAIN, operand_of)
    recipe.kernel, recipe.describe, recipe.may_defer = attend, describe, False
    recipe.arrange = _as_in_the_whole
    recipe.flops = (10 if is_backward else 4) * query[0].numel() // groups * key.shape[2]
    recipe.finish = lambda *results: [*results, *others]
    return recipe


RULES: dict[str, Rule] = {name + end: _attention for name in _NAMES for end in ("", "_backward")}
