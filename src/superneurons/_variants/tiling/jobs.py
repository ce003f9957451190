"""Runs a recipe through all its slices, and puts the results in memory or, failing that, on a tier."""

from collections import Counter
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from superneurons._backends import hollow
from superneurons._backends.base import Device
from superneurons._base.sizes import MIB
from superneurons._base.storages import unobserved
from superneurons._memory.paging.pager import Pager
from superneurons._memory.runner import Runner
from superneurons._memory.store import Store
from superneurons._ops.costs import OpCost
from superneurons._variants.tiling.calls import Role, SlicedCall, SlicedResult, Source
from superneurons._variants.tiling.reader import Reader, span_of

_SLICES_PER_BUDGET = 64
_LEAST_SLICE_BYTES, _MOST_SLICE_BYTES = MIB, 512 * MIB
_SLICES_AT_ONCE = 4
"""A slice has two operands, a result, and a copy of one of them."""


def slice_bytes(device: Device) -> int:
    return min(max(device.budget_bytes // _SLICES_PER_BUDGET, _LEAST_SLICE_BYTES), _MOST_SLICE_BYTES)


class SlicedJob:
    """Holds one run through a recipe's slices, which a trace sees as one op."""

    def __init__(
        self,
        device: Device,
        store: Store,
        pager: Pager,
        runner: Runner,
        recipe: SlicedCall,
        outputs: list[UntypedStorage | None],
        may_be_away: bool,
    ) -> None:
        """Takes `outputs`, the results' hollow storages, which change only once all the slices are made."""
        self._device, self._store, self._pager, self._runner = device, store, pager, runner
        self._recipe, self._outputs, self._may_be_away = recipe, outputs, may_be_away
        self.name = f"{recipe.name} in slices"
        self._slice_bytes = slice_bytes(device)
        self._slices = recipe.slices(self._slice_bytes)
        readings = Counter(recipe.ancestry())
        self._shared = {each for each, count in readings.items() if count > 1}
        operands = [operand for each in readings for operand in each.operands]
        sources = [(each, each.base.storage) for each in operands if isinstance(each.base, Source)]
        self.reads = list(dict.fromkeys(storage for _, storage in sources))
        self.writes = [storage for each, storage in sources if each.role is Role.WRITTEN]
        self._whole = [(each.layout, storage) for each, storage in sources if each.role is Role.WHOLE]

        rows = max(stop - start for start, stop in self._slices)
        made_bytes = [each.size_bytes for each in recipe.results if each and not self.writes]
        self._work_bytes = (_SLICES_AT_ONCE + len(self._shared)) * int(rows * recipe.widest_row_bytes())
        self._work_bytes += sum(made_bytes) * recipe.is_summed * 2
        moved_bytes = 2 * sum(each.rows * each.row_bytes for each in readings)
        seconds = moved_bytes / device.guess_bytes_per_second
        self.cost = OpCost(seconds, sum(made_bytes), sum(made_bytes) + self._work_bytes)

    def run(self) -> list[UntypedStorage]:
        """Makes every slice, and returns the storages that it has filled."""
        recipe = self._recipe
        with unobserved(), self._runner.holding([layout.over(storage) for layout, storage in self._whole]):
            buffers = [
                self._allocate(result) if output is not None and result else None
                for output, result in zip(self._outputs, recipe.results, strict=False)
            ]
            if self.writes:
                self._run_in_place()
            elif recipe.is_summed:
                assert buffers[0] is not None
                self._add_up(buffers[0])
            else:
                self._lay_out(buffers)
            filled = []
            with self._store.lock:
                for output, buffer in zip(self._outputs, buffers, strict=True):
                    if output is not None and buffer is not None:
                        self._store.hand_over(buffer, output)
                        hollow.give_memory(output, buffer)
                        filled.append(output)
        return filled

    def _make(self, start: int, stop: int) -> list[Tensor | None]:
        def work() -> list[Tensor | None]:
            reader = Reader(self._device, self._pager, self._shared, self._slice_bytes)
            # Making room between two tries may send what is written to disk.
            with ExitStack() as stack:
                self._open_written(stack, start, stop)
                return reader.make(self._recipe, start, stop)

        return self._runner.attempt(work, self._work_bytes)

    def _allocate(self, result: SlicedResult) -> UntypedStorage:
        if result.device != self._device.torch_device:
            return UntypedStorage(result.size_bytes, device=result.device)
        spare_bytes = self._work_bytes // _SLICES_AT_ONCE * 3 if result.size_bytes > self._work_bytes else 0
        may_be_away = self._may_be_away and not self._recipe.is_summed
        storage = self._runner.allocate_large(
            result.size_bytes, may_be_away=may_be_away, spare_bytes=spare_bytes
        )
        if self._pager.is_enabled:
            # Paging would lose track of it when its memory is handed over.
            self._store.table.page_of(storage).is_fixed = True
        return storage

    def _lay_out(self, buffers: list[UntypedStorage | None]) -> None:
        for start, stop in self._slices:
            for buffer, part in zip(buffers, self._make(start, stop), strict=True):
                if buffer is not None and part is not None:
                    first, last = (row * (part.numel() // (stop - start)) for row in (start, stop))
                    with self._pager.touching(
                        buffer, first * part.itemsize, last * part.itemsize, is_written=True
                    ):
                        span_of(buffer, part.dtype, first, last).view(part.shape).copy_(part)
            del part

    def _add_up(self, buffer: UntypedStorage) -> None:
        (result,) = self._recipe.results
        assert result
        whole = total = span_of(buffer, result.dtype, 0, result.size_bytes // result.dtype.itemsize)
        if result.dtype.itemsize < torch.float32.itemsize:
            # Half precision would lose more with each slice.
            total = self._runner.attempt(
                partial(torch.empty_like, whole, dtype=torch.float32), 4 * len(whole)
            )
        total.zero_()
        with self._runner.holding([total]):
            for start, stop in self._slices:
                (part,) = self._make(start, stop)
                assert part is not None
                self._runner.attempt(partial(total.add_, part.view(-1)))
                del part
        whole.copy_(total)

    def _run_in_place(self) -> None:
        for start, stop in self._slices:
            self._make(start, stop)

    def _open_written(self, stack: ExitStack, start: int, stop: int) -> None:
        for operand, storage in zip(self._recipe.written, self.writes, strict=False):
            layout = operand.layout
            edges = (
                (layout.offset + row * operand.row_items) * layout.dtype.itemsize for row in (start, stop)
            )
            stack.enter_context(self._pager.touching(storage, *edges, is_written=True))
