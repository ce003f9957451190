"""Does the arithmetic of boxes. A box is a range of each of a tensor's dimensions."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from superneurons._base.storages import Layout

Box = tuple[range, ...]

_GAP_BYTES = 64 << 10
"""Reading past a gap of this size takes less time than reading again after it."""


def box_of(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def contains(outer: Box, inner: Box) -> bool:
    return all(a.start <= b.start and b.stop <= a.stop for a, b in zip(outer, inner, strict=True))


def crop(tensor: Tensor, box: Box, held: Box | None = None) -> Tensor:
    """Returns a box of a tensor, or of the larger one of which the tensor is the box `held`."""
    for dim, span in enumerate(box):
        if len(span) != tensor.shape[dim]:
            tensor = tensor.narrow(dim, span.start - (held[dim].start if held else 0), len(span))
    return tensor


def tiles(extent: Sequence[int], tile: Sequence[int], order: Sequence[int], grain: int) -> Iterator[Box]:
    """Cuts a space into boxes, with the last dimension of `order` the fastest. None is below the grain."""
    cuts = []
    for dim in order:
        starts = range(0, max(extent[dim] - grain, 0) + 1, tile[dim])
        cuts.append(list(map(range, starts, (*starts[1:], extent[dim]))))
    places = [order.index(dim) for dim in range(len(extent))]
    return (tuple(spans[place] for place in places) for spans in itertools.product(*cuts))


# Layouts


def order_of(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Lists the dimensions from the outermost in memory to the innermost."""
    return sorted(range(len(shape)), key=lambda dim: (-strides[dim], shape[dim] == 1))


def dense(dtype: torch.dtype, shape: Sequence[int], order: Sequence[int] | None = None) -> Layout:
    """Returns a layout without gaps, which is contiguous unless an order is given."""
    strides, stride = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], stride = stride, stride * max(shape[dim], 1)
    return Layout(dtype, tuple(shape), tuple(strides), 0, False, False)


def is_dense(layout: Layout) -> bool:
    packed = dense(layout.dtype, layout.shape, order_of(layout.shape, layout.strides))
    return all(
        a == b or size == 1 for a, b, size in zip(layout.strides, packed.strides, layout.shape, strict=True)
    )


def part(layout: Layout, box: Box) -> Layout:
    offset = layout.offset + sum(
        span.start * stride for span, stride in zip(box, layout.strides, strict=True)
    )
    return Layout(layout.dtype, shape_of(box), layout.strides, offset, False, False)


def distinct(layout: Layout) -> Layout:
    """Leaves out the repetition of a layout that is broadcast."""
    return layout._replace(
        shape=tuple(
            size if stride else min(size, 1)
            for size, stride in zip(layout.shape, layout.strides, strict=True)
        )
    )


def span_items(layout: Layout) -> int:
    """Returns the distance from its first element to just past its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True))


def span_shape(layout: Layout, most_bytes: int) -> tuple[int, ...]:
    """Returns the shape of the boxes that are each worth reading as one span of memory."""
    shape, span, itemsize = [1] * len(layout.shape), 1, layout.dtype.itemsize
    for dim in reversed(order_of(layout.shape, layout.strides)):
        size, stride = layout.shape[dim], layout.strides[dim]
        if size == 1 or not stride:
            continue
        if (stride - span) * itemsize > _GAP_BYTES:
            break
        shape[dim] = min(size, max((most_bytes // itemsize - span) // stride, 0) + 1)
        if shape[dim] < size:
            break
        span += (size - 1) * stride
    return tuple(shape)


# Views of a dense tensor


def _index_of(offset: int, base: Layout, dims: list[int]) -> list[int]:
    index = [0] * len(base.shape)
    for dim in dims:
        index[dim], offset = divmod(offset, base.strides[dim])
    return index


def _long_dims(base: Layout) -> list[int]:
    return [dim for dim in order_of(base.shape, base.strides) if base.shape[dim] > 1]


def bounding_box(view: Layout, base: Layout) -> tuple[Box, bool]:
    """Returns the box of a dense tensor that holds a view of it, and whether the view runs over an edge."""
    dims = _long_dims(base)
    first = _index_of(view.offset, base, dims)
    last = list(first)
    for size, stride in zip(view.shape, view.strides, strict=True):
        for dim, step in enumerate(_index_of(stride, base, dims)) if size > 1 else ():
            last[dim] += (size - 1) * step
    carry, wraps = 0, False
    for dim in reversed(dims):
        carry, last[dim] = divmod(last[dim] + carry, base.shape[dim])
        if carry:
            first[dim], last[dim], wraps = 0, base.shape[dim] - 1, True
    return tuple(range(a, b + 1) for a, b in zip(first, last, strict=True)), wraps


def view_within(piece: Tensor, box: Box, view: Layout, base: Layout, *, wraps: bool) -> Tensor:
    """Returns a view of a dense tensor, given only its bounding box."""
    dims = _long_dims(base)
    if wraps:
        order = order_of(base.shape, base.strides)
        piece = piece.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])

    def distance(offset: int) -> int:
        return sum(map(int.__mul__, _index_of(offset, base, dims), piece.stride()))

    corner = sum(span.start * stride for span, stride in zip(box, piece.stride(), strict=True))
    offset = int(piece.storage_offset()) + distance(view.offset) - corner
    return piece.as_strided(view.shape, list(map(distance, view.strides)), offset)
