"""Reads and writes boxes of storages, whether those are in memory or on a tier."""

from collections.abc import Iterator

import torch
from torch import Tensor, UntypedStorage

from superneurons._backends.base import Device
from superneurons._base.storages import Layout
from superneurons._memory.paging import pages
from superneurons._memory.paging.pager import Pager
from superneurons._variants.tiling import boxes
from superneurons._variants.tiling.boxes import Box


class StoredBoxes:
    def __init__(self, device: Device, pager: Pager, slice_bytes: int) -> None:
        self._device, self._pager, self._slice_bytes = device, pager, slice_bytes

    def read(self, storage: UntypedStorage, view: Layout) -> Tensor:
        """Returns a view of a storage that is in memory, and else a copy."""
        if storage.device == self._device.torch_device:
            self._device.streams.share(storage)
        if not pages.is_out(storage):
            return view.over(storage)
        once = boxes.distinct(view)
        strides = boxes.dense(once.dtype, once.shape, boxes.order_of(once.shape, once.strides)).strides
        piece = torch.empty_strided(once.shape, strides, dtype=once.dtype, device=storage.device)
        for box, span in self._spans(once):
            target = boxes.crop(piece, box)
            if _lie_alike(span, target):
                self._pager.read(storage, span.offset, target.as_strided((target.numel(),), (1,)))
            else:
                target.copy_(self._read_span(storage, span).as_strided(span.shape, span.strides))
        return piece.expand(view.shape)

    def write(self, storage: UntypedStorage, view: Layout, piece: Tensor) -> None:
        if not pages.is_out(storage):
            with self._pager.touching(storage, 0, 0, is_written=True):
                view.over(storage).copy_(piece)
            return
        for box, span in self._spans(view):
            part = boxes.crop(piece, box)
            if _lie_alike(span, part) and part.dtype is view.dtype:
                items = part.as_strided((part.numel(),), (1,))
            else:
                items = (
                    self._new_span(storage, span) if boxes.is_dense(span) else self._read_span(storage, span)
                )
                items.as_strided(span.shape, span.strides).copy_(part)
            self._pager.write(storage, span.offset, items)

    def _spans(self, view: Layout) -> Iterator[tuple[Box, Layout]]:
        shape, order = boxes.span_shape(view, self._slice_bytes), boxes.order_of(view.shape, view.strides)
        return ((box, boxes.part(view, box)) for box in boxes.tiles(view.shape, shape, order, 1))

    def _new_span(self, storage: UntypedStorage, span: Layout) -> Tensor:
        return torch.empty(boxes.span_items(span), dtype=span.dtype, device=storage.device)

    def _read_span(self, storage: UntypedStorage, span: Layout) -> Tensor:
        self._pager.read(storage, span.offset, items := self._new_span(storage, span))
        return items


def _lie_alike(span: Layout, tensor: Tensor) -> bool:
    """Says whether both have the same elements in the same order, without gaps."""
    pairs = zip(span.strides, tensor.stride(), span.shape, strict=True)
    return boxes.is_dense(span) and all(ours == theirs or size == 1 for ours, theirs, size in pairs)
