"""Slices ops whose numbers only change their place: joins, pads, the backward of slices, and embeddings."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from superneurons._variants.tiling import boxes
from superneurons._variants.tiling.boxes import Box
from superneurons._variants.tiling.calls import Reach, RoundingRisk, SlicedCall, SlicedOperand
from superneurons._variants.tiling.rules.arguments import (
    NamedCall,
    Rule,
    contiguous_like,
    image_like,
    result_like,
)


def _within(places: range, span: range) -> range:
    """Returns the numbers of the places that lie in a span."""
    first, stop = (
        min(max(-((places.start - edge) // places.step), 0), len(places)) for edge in (span.start, span.stop)
    )
    return range(first, stop)


def _place(places: list[Box], value: float | None, box: Box, pieces: list[Tensor]) -> Tensor:
    shape = boxes.shape_of(box)
    if (only := next((piece for piece in pieces if piece.shape == shape), None)) is not None:
        return only
    result = pieces[0].new_empty(shape) if value is None else pieces[0].new_full(shape, value)
    for place, piece in zip(places, pieces, strict=True):
        if piece.numel():
            spots = (
                (each[_within(each, span).start] - span.start, each.step)
                for each, span in zip(place, box, strict=True)
            )
            index = (
                slice(start, start + size * step, step)
                for (start, step), size in zip(spots, piece.shape, strict=True)
            )
            result[tuple(index)] = piece
    return result


def _placed(
    call: NamedCall,
    sample: Tensor,
    shape: Sequence[int],
    parts: list[tuple[Tensor, Box]],
    value: float | None,
) -> SlicedCall | None:
    """Slices a result in which each part has its places, and `value` fills the rest."""
    if any(each.shape != boxes.shape_of(places) or each.dtype is not sample.dtype for each, places in parts):
        return None
    operands = [
        SlicedOperand.of(each, [Reach(dim, partial(_within, along)) for dim, along in enumerate(places)])
        for each, places in parts
    ]
    kernel = partial(_place, [places for _, places in parts], value)
    return call.own_recipe(
        kernel, shape, operands, risk=RoundingRisk.NONE, takes_box=True, results=[result_like(sample, shape)]
    )


def _with(shape: Sequence[int], dim: int, span: range) -> Box:
    return tuple(span if at == dim else range(size) for at, size in enumerate(shape))


def _joined(call: NamedCall) -> SlicedCall | None:
    tensors, dim, sample = call.named["tensors"], call.named.get("dim", 0), call.sample()
    dim = range(sample.dim())[dim]
    tensors = [each.unsqueeze(dim) if call.op.name == "stack" else each for each in tensors if each.numel()]
    edges = [0, *accumulate(each.shape[dim] for each in tensors)]
    shape = boxes.shape_of(_with(tensors[0].shape, dim, range(edges[-1])))
    parts = [(each, _with(shape, dim, range(*edges[at : at + 2]))) for at, each in enumerate(tensors)]
    return _placed(call, sample, shape, parts, None)


def _slice_backward(call: NamedCall) -> SlicedCall | None:
    gradient, shape, dim, start, *rest = call.named.values()
    dim = range(len(shape))[dim]
    if rest:
        span = range(shape[dim])[slice(start, *rest)]
    else:
        gradient, span = gradient.unsqueeze(dim), range(at := range(shape[dim])[start], at + 1)
    return _placed(call, contiguous_like(gradient), shape, [(gradient, _with(shape, dim, span))], 0)


def _padded(call: NamedCall) -> SlicedCall | None:
    tensor, pads = call.named["self"], call.named["pad"]
    # If it only crops, the kernel clones a view, and keeps its order.
    sample = call.sample(pad=[0] * len(pads)) if all(pad <= 0 for pad in pads) else image_like(tensor)
    pairs = [(0, 0)] * (tensor.dim() - len(pads) // 2) + list(zip(pads[-2::-2], pads[::-2], strict=True))
    shape = [before + size + after for size, (before, after) in zip(tensor.shape, pairs, strict=True)]
    places = tuple(
        range(before, before + size) for size, (before, _) in zip(tensor.shape, pairs, strict=True)
    )
    return (
        _placed(call, sample, shape, [(tensor, places)], call.named.get("value", 0))
        if min(shape) > 0
        else None
    )


def _repeated(call: NamedCall) -> SlicedCall | None:
    """Slices a repetition along dimensions of size one, as of a video's first frame."""
    tensor, counts = call.named.values()
    sizes = [1] * (len(counts) - tensor.dim()) + list(tensor.shape)
    shape = [size * count for size, count in zip(sizes, counts, strict=True)]
    if min(counts, default=0) < 1 or any(
        size not in (1, made) for size, made in zip(sizes, shape, strict=True)
    ):
        return None
    return _placed(call, contiguous_like(tensor), shape, [(tensor.expand(shape), boxes.box_of(shape))], None)


def _embedding(call: NamedCall) -> SlicedCall | None:
    weight, indices = call.named["weight"], call.named["indices"]
    recipe = call.recipe(
        indices.shape,
        RoundingRisk.NONE,
        lambda name, each: SlicedOperand.whole(each) if name == "weight" else SlicedOperand.of(each),
    )
    axes = (*range(indices.dim()), None)
    recipe.results = [result_like(contiguous_like(weight), (*indices.shape, weight.shape[1]), axes)]
    return recipe


def _embedding_backward(call: NamedCall) -> SlicedCall | None:
    gradient, indices, count, _, scales_by_frequency = call.named.values()
    if scales_by_frequency or gradient.shape[:-1] != indices.shape:
        return None
    recipe = call.recipe(gradient.shape, RoundingRisk.CERTAIN, lambda _, each: SlicedOperand.of(each))
    recipe.results = [
        result_like(contiguous_like(gradient), (count, gradient.shape[-1]), (None, indices.dim()))
    ]
    recipe.may_defer = False
    return recipe


def _flipped(call: NamedCall) -> SlicedCall | None:
    tensor, sample = call.named["self"], call.sample()
    dims = {range(tensor.dim())[dim] for dim in call.named["dims"]}
    axes = [
        Reach(dim, lambda span, size=size: range(size - span.stop, size - span.start)) if dim in dims else dim  # type: ignore[misc]
        for dim, size in enumerate(tensor.shape)
    ]
    results = [result_like(sample, tensor.shape)]
    return call.own_recipe(
        torch.flip,
        tensor.shape,
        SlicedOperand.of(tensor, axes),
        list(dims),
        risk=RoundingRisk.NONE,
        results=results,
    )


RULES: dict[str, Rule] = {
    **dict.fromkeys(("cat", "stack"), _joined),
    **dict.fromkeys(("slice_backward", "select_backward"), _slice_backward),
    "constant_pad_nd": _padded,
    "embedding": _embedding,
    "embedding_dense_backward": _embedding_backward,
    "flip": _flipped,
    "repeat": _repeated,
}
