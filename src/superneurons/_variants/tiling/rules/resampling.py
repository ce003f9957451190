"""Slices upsampling, and padding that repeats or reflects. Each works on one dimension after another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from superneurons._base import torch_private as private
from superneurons._variants.tiling.boxes import Box
from superneurons._variants.tiling.calls import Reach, RoundingRisk, SlicedCall, SlicedOperand
from superneurons._variants.tiling.rules.arguments import (
    NamedCall,
    Rule,
    all_but,
    contiguous_like,
    image_like,
    result_like,
)

_IN_ONE_DIM = {
    "upsample_nearest1d": ("upsample_nearest2d", "upsample_nearest3d"),
    "_upsample_nearest_exact1d": ("_upsample_nearest_exact2d", "_upsample_nearest_exact3d"),
    "upsample_linear1d": ("upsample_bilinear2d", "upsample_trilinear3d"),
    "reflection_pad1d": ("reflection_pad2d", "reflection_pad3d"),
    "replication_pad1d": ("replication_pad2d", "replication_pad3d"),
}
_FAMILIES = {
    name: (first, count)
    for first, rest in _IN_ONE_DIM.items()
    for count, name in enumerate((first, *rest), 1)
}
_BY_CHANNEL = (
    "upsample_bicubic2d",
    "_upsample_bilinear2d_aa",
    "_upsample_bicubic2d_aa",
    "_adaptive_avg_pool2d",
    "_adaptive_avg_pool3d",
)
_LARGEST_FLOAT32_INDEX = 1 << 24


def _scales(call: NamedCall) -> list[float | None]:
    return [call.named.get(each) for each in call.op.positions if each.startswith("scales")]


def _is_like_one_dim(call: NamedCall, sizes: Sequence[int]) -> bool:
    """Says whether an upsampling's kernel surely does to each dimension what the one for 1D does."""
    if "linear" in call.op.name and not call.tensors[0].is_floating_point():
        return False  # Bytes are mixed in fixed point.
    # Some kernels ignore the scale of a dimension whose size stays or doubles, and others don't.
    return not any(
        scale and made in (size, 2 * size) and scale != made // size
        for size, made, scale in zip(sizes, call.named["output_size"], _scales(call), strict=True)
    )


@dataclass(frozen=True, slots=True)
class _Taps:
    """Has, for each output along one dimension, the inputs that it lies between, and how far it is along."""

    lower: np.ndarray
    upper: np.ndarray
    share: np.ndarray | None

    @staticmethod
    def of(call: NamedCall, at: int, size: int) -> "_Taps":
        """Finds them by having the op resample the inputs' own numbers."""
        named, (name, _) = call.named, _FAMILIES[call.op.name.removesuffix("_backward")]
        if "padding" in named:
            settings = [named["padding"][::-1][2 * at : 2 * at + 2][::-1]]
        else:
            settings = [
                named["output_size"][at : at + 1],
                *[named.get("align_corners")] * ("linear" in name),
                _scales(call)[at],
            ]
        dtype = (
            torch.float64 if call.tensors[0].itemsize > 4 or size > _LARGEST_FLOAT32_INDEX else torch.float32
        )
        numbers = torch.arange(size, dtype=dtype, device="cpu").view(1, 1, -1)
        places = private.numpy_of(private.find_op(f"aten::{name}")(numbers, *settings).flatten())
        lower = np.floor(places).astype(np.int64)
        return (
            _Taps(lower, np.minimum(lower + 1, size - 1), places - lower)
            if "linear" in name
            else _Taps(lower, lower, None)
        )

    def inputs_for(self, outputs: range) -> range:
        some = slice(outputs.start, outputs.stop)
        return range(int(self.lower[some].min()), int(self.upper[some].max()) + 1)

    def readers_of(self, inputs: range) -> range:
        found = np.flatnonzero((self.upper >= inputs.start) & (self.lower < inputs.stop))
        return range(int(found[0]), int(found[-1]) + 1) if len(found) else range(1)

    def terms(
        self, outputs: range, first_input: int, piece: Tensor, dim: int
    ) -> list[tuple[Tensor, Tensor | None]]:
        """Returns the index of each tap's inputs, and its weights if there are two taps."""
        some = slice(outputs.start, outputs.stop)
        lower, upper = (
            torch.from_numpy(each[some] - first_input).to(piece.device) for each in (self.lower, self.upper)
        )
        if self.share is None:
            return [(lower, None)]
        share = torch.from_numpy(self.share[some]).to(piece).view(-1, *[1] * (piece.dim() - dim - 1))
        return [(lower, 1 - share), (upper, share)]


def _resample(call: NamedCall) -> SlicedCall | None:
    named, tensor, is_backward = call.named, call.tensors[0], call.op.name.endswith("_backward")
    if "scale_factors" in call.op.positions:
        return None
    count = _FAMILIES[call.op.name.removesuffix("_backward")][1]
    sizes = named["input_size"] if "input_size" in named else named["self"].shape
    first, dtype = len(sizes) - count, tensor.dtype
    if "padding" not in named and not _is_like_one_dim(call, sizes[first:]):
        return None
    taps = dict(enumerate((_Taps.of(call, at, size) for at, size in enumerate(sizes[first:])), first))
    mixes = is_backward or taps[first].share is not None
    wide = torch.promote_types(dtype, torch.float32) if mixes else dtype

    def forward(box: Box, piece: Tensor) -> Tensor:
        piece = piece.to(wide)
        for dim, each in reversed(taps.items()):
            terms = each.terms(box[dim], each.inputs_for(box[dim]).start, piece, dim)
            piece, *rest = [piece.index_select(dim, index) for index, _ in terms]
            if (share := terms[-1][1]) is not None:
                piece.lerp_(rest.pop(), share)
        return piece.to(dtype)

    def backward(box: Box, piece: Tensor) -> Tensor:
        piece = piece.to(wide)
        for dim, each in taps.items():
            # What belongs to other slices lands on a spare place at either end.
            size = len(box[dim])
            total = piece.new_zeros(
                [size + 2 if at == dim else length for at, length in enumerate(piece.shape)]
            )
            for index, share in each.terms(each.readers_of(box[dim]), box[dim].start - 1, piece, dim):
                total.index_add_(dim, index.clamp(0, size + 1), piece if share is None else piece * share)
            piece = total.narrow(dim, 1, size)
        return piece.to(dtype)

    shape = sizes if is_backward else (*sizes[:first], *(len(each.lower) for each in taps.values()))
    reaches = (Reach(dim, each.readers_of if is_backward else each.inputs_for) for dim, each in taps.items())
    # Kernels for different layouts and devices may round a scale that isn't whole to different inputs.
    is_sure = "padding" in named or all(
        made % size == 0 for made, size in zip(shape[first:], sizes[first:], strict=True)
    )
    if "padding" in named:
        sample = call.sample(padding=[0] * 2 * count)
    else:
        sample = image_like(tensor) if first == 2 else contiguous_like(tensor)
    return call.own_recipe(
        backward if is_backward else forward,
        shape,
        SlicedOperand.of(tensor, (*range(first), *reaches)),
        risk=RoundingRisk.NONE if is_sure and not mixes else RoundingRisk.CERTAIN,
        takes_box=True,
        results=[result_like(sample, shape)],
    )


def _by_channel(call: NamedCall) -> SlicedCall | None:
    """Slices only the samples and the channels."""
    named, tensor, kernel = call.named, call.tensors[0], call.op.kernel
    first, (_, *settings) = tensor.dim() - (3 if "3d" in call.op.name else 2), named.values()
    is_backward = call.op.name.endswith("_backward")
    sizes = list(
        named["output_size"]
        if not is_backward
        else named["input_size"][first:]
        if "input_size" in named
        else named["self"].shape[first:]
    )
    takes_input = is_backward and "self" in named
    settings = [] if takes_input else settings

    def resample(piece: Tensor) -> Any:
        shape = [*piece.shape[:first], *sizes]
        if takes_input:
            return kernel(piece, piece.new_empty(shape))
        return kernel(piece, settings[0], shape, *settings[2:]) if is_backward else kernel(piece, *settings)

    axes, shape = all_but(tensor.dim(), range(first, tensor.dim())), (*tensor.shape[:first], *sizes)
    # The kernels for volumes never keep the channels last.
    sample = contiguous_like(tensor) if "3d" in call.op.name else image_like(tensor)
    results = [result_like(sample, shape, axes)]
    return call.own_recipe(resample, tensor.shape[:first], SlicedOperand.of(tensor, axes), results=results)


RULES: dict[str, Rule] = {
    name + end: rule
    for names, rule in ((_FAMILIES, _resample), (_BY_CHANNEL, _by_channel))
    for name in names
    for end in ("", "_backward")
}
