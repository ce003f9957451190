"""Makes one slice of a recipe's results, from its sources and through the recipes that it reads."""

import math
from collections.abc import Collection, Iterator
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from superneurons._backends.base import Device
from superneurons._base.storages import Layout
from superneurons._memory.paging import pages
from superneurons._memory.paging.pager import Pager
from superneurons._variants.tiling.calls import Role, SlicedCall, SlicedOperand, Source

_ALIGNMENT_ITEMS = 64


def span_of(storage: UntypedStorage, dtype: torch.dtype, start: int, stop: int) -> Tensor:
    return Layout(dtype, (stop - start,), (1,), start, False, False).over(storage)


class Reader:
    """Reads the operands of one slice. It keeps that slice of each `shared` recipe, to make it only once."""

    def __init__(
        self, device: Device, pager: Pager, shared: Collection[SlicedCall], slice_bytes: int
    ) -> None:
        self._device, self._pager = device, pager
        self._shared = shared
        self._slice_bytes = slice_bytes
        self._made: dict[SlicedCall, tuple[int, int, Tensor]] = {}

    def make(self, recipe: SlicedCall, start: int, stop: int) -> list[Tensor | None]:
        return recipe.call(partial(self._fill, start, stop), start, stop)

    def _fill(self, start: int, stop: int, operand: SlicedOperand) -> object:
        base = operand.base
        if operand.role is Role.WHOLE:
            assert isinstance(base, Source)
            return operand.layout.over(base.storage)
        if operand.role is Role.ANY_ROWS:
            return partial(self._rows, operand)
        rows = self._rows(operand, start, stop)
        # A kernel may return its operand, so what another recipe made could be anybody's.
        return rows.clone() if operand.role is Role.WRITTEN and isinstance(base, SlicedCall) else rows

    def _rows(self, operand: SlicedOperand, start: int, stop: int) -> Tensor:
        layout, row_items = operand.layout, operand.row_items
        width = row_items if layout.strides[-1] else 1
        runs = []
        for offset, count, stride in self._runs(layout, start, stop):
            span = self._span(operand, offset, offset + (count - 1) * stride + width)
            run = span.as_strided((count, width), (stride, 1))
            runs.append(run if count == stop - start else run.clone(memory_format=torch.contiguous_format))
        return (runs[0] if len(runs) == 1 else torch.cat(runs)).expand(-1, row_items)

    def _runs(self, layout: Layout, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Yields runs of evenly spaced rows: the first one's offset, their count, and their stride."""
        dims: list[tuple[int, int]] = []  # innermost first
        for size, stride in zip(layout.shape[-2::-1], layout.strides[-2::-1], strict=True):
            if dims and stride == math.prod(dims[-1]):
                dims[-1] = dims[-1][0] * size, dims[-1][1]
            elif size > 1:
                dims.append((size, stride))
        size, stride = dims[0] if dims else (1, 0)
        # Rows that lie far apart are made one at a time, without all that lies between them.
        is_sparse = stride > 2 * layout.shape[-1]
        most = max(self._slice_bytes // (stride * layout.dtype.itemsize), 1) if is_sparse else size
        while start < stop:
            offset, rest = layout.offset, start
            for each_size, each_stride in dims:
                rest, index = divmod(rest, each_size)
                offset += index * each_stride
            count = min(stop - start, size - start % size, most)
            yield offset, count, stride
            start += count

    def _span(self, operand: SlicedOperand, start: int, stop: int) -> Tensor:
        """Returns these items of an operand's storage."""
        base, dtype = operand.base, operand.layout.dtype
        if isinstance(base, SlicedCall):
            return self._made_span(base, start, stop)
        self._device.streams.share(base.storage)
        page = pages.find(base.storage)
        if not page or not page.is_away or operand.role is Role.WRITTEN:
            return span_of(base.storage, dtype, start, stop)
        first = start // _ALIGNMENT_ITEMS * _ALIGNMENT_ITEMS
        span = torch.empty(stop - first, dtype=dtype, device=base.storage.device)
        with self._pager.touching(
            base.storage, first * dtype.itemsize, stop * dtype.itemsize, is_written=False
        ):
            return span.copy_(span_of(base.storage, dtype, first, stop))[start - first :]

    def _made_span(self, recipe: SlicedCall, start: int, stop: int) -> Tensor:
        first, last, items = self._made.get(recipe, (0, 0, None))
        if items is None or start < first or stop > last:
            (result,) = recipe.results
            assert result
            row_items, grain = math.prod(result.shape) // recipe.rows, recipe.grain_rows
            # As in `SlicedCall.slices`, the last grain takes in what would be left over.
            last_grain = max(recipe.rows // grain - 1, 0) * grain
            first_row = min(start // row_items // grain * grain, last_grain)
            stop_row = math.ceil(stop / (row_items * grain)) * grain
            stop_row = recipe.rows if stop_row > last_grain else stop_row
            (rows,) = self.make(recipe, first_row, stop_row)
            assert rows is not None
            first, items = first_row * row_items, rows.contiguous().view(-1)
            if recipe in self._shared:
                self._made[recipe] = first, stop_row * row_items, items
        return items[start - first : stop - first]
