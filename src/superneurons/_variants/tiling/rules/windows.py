"""Slices convolutions and pools by tiles of space.

The op runs with its own arguments on a window that has a halo around the tile. What it makes of the halo is
cut off, since it has padded the window's edges as if they were the tensor's.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from superneurons._base import torch_private as private
from superneurons._variants.tiling import boxes
from superneurons._variants.tiling.boxes import Box
from superneurons._variants.tiling.calls import Axes, Reach, RoundingRisk, SlicedCall, SlicedOperand
from superneurons._variants.tiling.rules.arguments import (
    NamedCall,
    Rule,
    contiguous_like,
    for_each_dim,
    result_like,
    tiny,
)

_UNFOLDED_ROWS = 20480
"""PyTorch unfolds a single volume that has up to so many rows in all its channels."""


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@dataclass(frozen=True, slots=True)
class _Slide:
    """Describes how a kernel slides along one dimension."""

    size: int
    span: int
    stride: int
    padding: int
    rounds_up: bool = False
    extra: int | None = None
    """A transposed convolution has its output's padding here."""

    def outputs_of(self, window: range) -> range:
        """Returns the places in the whole result of what the op makes of a window."""
        size, span, stride, padding = len(window), self.span, self.stride, self.padding
        if self.extra is not None:
            first, count = window.start * stride, (size - 1) * stride - 2 * padding + span + self.extra
        else:
            first = window.start // stride
            count = (size + 2 * padding - span + self.rounds_up * (stride - 1)) // stride + 1
            count -= self.rounds_up and (count - 1) * stride >= size + padding
        return range(first, first + count)

    def window_for(self, outputs: range) -> range:
        span, stride, padding, last = self.span, self.stride, self.padding, outputs.stop - 1
        if self.extra is None:
            first = min(max(outputs.start - _ceil(padding, stride), 0), (self.size - 1) // stride) * stride
            # Some kernels refuse a window that is narrower than they are, whatever the padding.
            stop = max(last * stride - padding + span, first + span)
            first = min(first, max(self.size - span, 0) // stride * stride)
        else:
            first_read = _ceil(outputs.start + padding - span + 1, stride)
            first = max(min(first_read, outputs.start // stride, self.size - 1), 0)
            last_needed = _ceil(outputs.stop + 2 * padding - span - self.extra, stride)
            stop = max((last + padding) // stride, last_needed, first) + 1
        return range(first, min(stop, self.size))

    def readers_of(self, inputs: range) -> range:
        """Returns the outputs that read these inputs, or a neighbour if none does."""
        span, stride, padding, last = self.span, self.stride, self.padding, inputs.stop - 1
        if self.extra is None:
            first, stop = _ceil(inputs.start + padding - span + 1, stride), (last + padding) // stride + 1
        else:
            first, stop = inputs.start * stride - padding, last * stride - padding + span
        count = self.outputs_of(range(self.size)).stop
        first = min(max(first, 0), count - 1)
        return range(first, min(max(stop, first + 1), count))

    def window_around(self, inputs: range) -> range:
        """Returns the window from which these inputs get their whole gradient."""
        window, stride = self.window_for(self.readers_of(inputs)), self.stride if self.extra is None else 1
        return range(min(window.start, inputs.start // stride * stride), max(window.stop, inputs.stop))

    def gradients_for(self, inputs: range) -> range:
        return self.outputs_of(self.window_around(inputs))


@dataclass(frozen=True, slots=True)
class _Tiles:
    """Describes a space with the dimensions of a tensor, along the last few of which a window slides."""

    slides: list[_Slide]
    first: int

    @staticmethod
    def of(call: NamedCall, image: Tensor, kernel: Sequence[int]) -> "_Tiles":
        named, count = call.named, len(kernel)
        strides = for_each_dim(named.get("stride") or kernel, count)
        paddings, dilations = (
            for_each_dim(named.get(name, usual), count) for name, usual in (("padding", 0), ("dilation", 1))
        )
        extras = for_each_dim(named["output_padding"], count) if named.get("transposed") else [None] * count
        rows = zip(image.shape[-count:], kernel, dilations, strides, paddings, extras, strict=True)
        slides = [
            _Slide(size, dilation * (width - 1) + 1, stride, padding, named.get("ceil_mode", False), extra)
            for size, width, dilation, stride, padding, extra in rows
        ]
        return _Tiles(slides, image.dim() - count)

    def axes(self, reach: Callable[[_Slide, range], range], *leading: int | None) -> Axes:
        sliding = (Reach(dim, partial(reach, each)) for dim, each in enumerate(self.slides, self.first))
        return (*(leading or range(self.first)), *sliding)

    def follow(self, reach: Callable[[_Slide, range], range], box: Box) -> Box:
        return (*box[: self.first], *map(reach, self.slides, box[self.first :]))

    def made_for(self, outputs: Box) -> Box:
        return self.follow(_Slide.outputs_of, self.follow(_Slide.window_for, outputs))


def _sample_of_convolution(image: Tensor, weight: Tensor, settings: list[Any]) -> Tensor:
    """Returns a tensor that lies as the results would. That depends on the library that would make them."""
    if image.dim() < 4:
        return contiguous_like(image)
    memory_format = private.convolution_format(image, weight, settings)
    return torch.empty([2] * image.dim(), dtype=image.dtype, device=image.device, memory_format=memory_format)


def _never_unfolded(window: Tensor, weight: Tensor, is_transposed: bool) -> Tensor:
    """Returns a window in a form that a CPU convolves with oneDNN, as it does a large volume.

    It would unfold a small one instead, which takes its size again for each place in the kernel.
    """
    is_small_volume = window.dim() == 5 and len(window) == 1 and window[..., 0].numel() <= _UNFOLDED_ROWS
    if is_transposed or not is_small_volume or not window.is_cpu or weight[0, 0].numel() == 1:
        return window
    has_library = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return window.to_mkldnn() if has_library and window.dtype is torch.float32 else window


def _convolution(call: NamedCall) -> SlicedCall | None:
    image, weight, bias, *settings = call.named.values()
    if image.dim() != weight.dim():
        return None
    tiles, kernel = _Tiles.of(call, image, weight.shape[2:]), call.op.kernel
    is_transposed = call.named["transposed"]
    channels = weight.shape[1] * call.named["groups"] if is_transposed else len(weight)
    shape = boxes.shape_of(
        tiles.follow(_Slide.outputs_of, boxes.box_of((len(image), channels, *image.shape[2:])))
    )

    def convolve(box: Box, window: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        made = kernel(_never_unfolded(window, weight, is_transposed), weight, bias, *settings)
        return boxes.crop(made.to_dense(), box, tiles.made_for(box))

    return call.own_recipe(
        convolve,
        shape,
        SlicedOperand.of(image, tiles.axes(_Slide.window_for, 0, None)),
        *(None if each is None else SlicedOperand.whole(each) for each in (weight, bias)),
        takes_box=True,
        uncut=(1,),
        flops=2 * weight.numel() // channels,
        results=[result_like(_sample_of_convolution(image, weight, settings), shape)],
    )


def _convolution_backward(call: NamedCall) -> SlicedCall | None:
    """Takes one pass for the gradients of the weights, and leaves that of the input to another."""
    gradient, image, weight, bias_shape, *settings, wanted = call.named.values()
    if image.dim() != weight.dim():
        return None
    tiles, kernel = _Tiles.of(call, image, weight.shape[2:]), call.op.kernel
    sample, is_transposed = _sample_of_convolution(image, weight, settings), call.named["transposed"]

    def to_input(box: Box, gradient: Tensor, weight: Tensor) -> Tensor:
        window = tiles.follow(_Slide.window_around, box)
        blank = _never_unfolded(gradient.new_empty(1).expand(boxes.shape_of(window)), weight, is_transposed)
        return boxes.crop(
            kernel(gradient, blank, weight, None, *settings, [True, False, False])[0], box, window
        )

    def to_weights(box: Box, gradient: Tensor, window: Tensor, weight: Tensor) -> Any:
        if (made := tiles.made_for(box)) != box:
            gradient, tile = gradient.new_zeros(boxes.shape_of(made)), gradient
            boxes.crop(gradient, box, made).copy_(tile)
        window = _never_unfolded(window, weight, is_transposed)
        return kernel(gradient, window, weight, bias_shape, *settings, [False, True, wanted[2]])[1:]

    shared = {"takes_box": True, "uncut": (1,)}
    of_input = call.own_recipe(
        to_input,
        image.shape,
        *(SlicedOperand.of(gradient, tiles.axes(_Slide.gradients_for, 0, None)), SlicedOperand.whole(weight)),
        flops=2 * weight.numel() * gradient[0, 0].numel() // image[0].numel(),
        results=[result_like(sample, image.shape)],
        **shared,
    )
    if not any(wanted[1:]):
        of_input.finish = lambda result: [result, None, None]
        return of_input
    shapes = weight.shape, gradient.shape[1:2]
    sums = [result_like(sample, shape, (None,) * len(shape), is_held=True) for shape in shapes]
    return call.own_recipe(
        to_weights,
        gradient.shape,
        SlicedOperand.of(gradient),
        *(SlicedOperand.of(image, tiles.axes(_Slide.window_for, 0, None)), SlicedOperand.whole(weight)),
        flops=2 * weight.numel() // gradient.shape[1],
        results=[each if is_wanted else None for each, is_wanted in zip(sums, wanted[1:], strict=True)],
        may_defer=False,
        finish=lambda *results: [of_input if wanted[0] else None, *results],
        **shared,
    )


def _tiles_of_pool(call: NamedCall) -> _Tiles:
    count = 3 if "3d" in call.op.name else 2
    return _Tiles.of(call, call.named["self"], for_each_dim(call.named["kernel_size"], count))


def _sample_of_pool(call: NamedCall) -> Tensor:
    """Returns a tensor that lies as the result would. Only some kernels keep the channels last."""
    pool = private.find_op(f"aten::{call.op.name.removesuffix('_backward')}")
    made = pool(tiny(call.named["self"]), [1] * (3 if "3d" in call.op.name else 2))
    return made if isinstance(made, Tensor) else made[0]


def _renumber(indices: Tensor, old: Box, new: Box) -> tuple[Tensor, Tensor]:
    """Turns flat indices into one box into those into another, and says which of them lie in that."""
    renumbered, is_inside = torch.zeros_like(indices), torch.ones_like(indices, dtype=torch.bool)
    for dim, (before, after) in enumerate(zip(old, new, strict=True)):
        place = indices.div(math.prod(map(len, old[dim + 1 :])), rounding_mode="floor").remainder_(
            len(before)
        )
        place.add_(before.start - after.start)
        is_inside &= (place >= 0) & (place < len(after))
        renumbered.mul_(len(after)).add_(place)
    return renumbered, is_inside


def _pool(call: NamedCall) -> SlicedCall | None:
    (image, *settings), tiles, kernel = call.named.values(), _tiles_of_pool(call), call.op.kernel
    whole, sample, is_max = boxes.box_of(image.shape), _sample_of_pool(call), "max" in call.op.name
    shape = boxes.shape_of(tiles.follow(_Slide.outputs_of, whole))

    def pool(box: Box, window: Tensor) -> list[Tensor]:
        made = kernel(window, *settings)
        parts = [boxes.crop(each, box, tiles.made_for(box)) for each in (made if is_max else [made])]
        if is_max:
            parts[1] = _renumber(
                parts[1], tiles.follow(_Slide.window_for, box)[tiles.first :], whole[tiles.first :]
            )[0]
        return parts

    return call.own_recipe(
        pool,
        shape,
        SlicedOperand.of(image, tiles.axes(_Slide.window_for)),
        risk=RoundingRisk.NONE if is_max else RoundingRisk.CERTAIN,
        takes_box=True,
        results=[result_like(each, shape) for each in (sample, sample.long())[: 1 + is_max]],
    )


def _average_pool_backward(call: NamedCall) -> SlicedCall | None:
    (gradient, image, *settings), tiles, kernel = call.named.values(), _tiles_of_pool(call), call.op.kernel

    def spread(box: Box, gradient: Tensor) -> Tensor:
        window = tiles.follow(_Slide.window_around, box)
        return boxes.crop(
            kernel(gradient, gradient.new_empty(boxes.shape_of(window)), *settings), box, window
        )

    operand = SlicedOperand.of(gradient, tiles.axes(_Slide.gradients_for))
    return call.own_recipe(
        spread,
        image.shape,
        operand,
        takes_box=True,
        results=[result_like(_sample_of_pool(call), image.shape)],
    )


def _max_pool_backward(call: NamedCall) -> SlicedCall | None:
    (gradient, image, *_, indices), tiles = call.named.values(), _tiles_of_pool(call)
    whole, first = boxes.box_of(image.shape), tiles.first

    def spread(box: Box, gradient: Tensor, indices: Tensor) -> Tensor:
        places, is_inside = _renumber(indices, whole[first:], box[first:])
        result = gradient.new_zeros(boxes.shape_of(box))
        places, gradient = places.mul_(is_inside).flatten(first), gradient.where(is_inside, 0).flatten(first)
        result.flatten(first).scatter_add_(first, places, gradient)
        return result

    overlaps = any(each.span > each.stride for each in tiles.slides)
    return call.own_recipe(
        spread,
        image.shape,
        *(SlicedOperand.of(each, tiles.axes(_Slide.readers_of)) for each in (gradient, indices)),
        risk=RoundingRisk.CERTAIN if overlaps else RoundingRisk.NONE,
        takes_box=True,
        results=[result_like(_sample_of_pool(call), image.shape)],
    )


CONVOLUTIONS: dict[str, Rule] = {"convolution": _convolution, "convolution_backward": _convolution_backward}
POOLS: dict[str, Rule] = {
    name.format(count): rule
    for count in (2, 3)
    for name, rule in {
        "avg_pool{}d": _pool,
        "avg_pool{}d_backward": _average_pool_backward,
        "max_pool{}d_with_indices": _pool,
        "max_pool{}d_with_indices_backward": _max_pool_backward,
    }.items()
}
