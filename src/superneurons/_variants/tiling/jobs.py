"""Runs a recipe through all its slices, and puts the results in memory or, failing that, on a tier."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from superneurons._backends import hollow
from superneurons._base.errors import BudgetError
from superneurons._base.sizes import MIB
from superneurons._base.storages import unobserved
from superneurons._memory.memory import Memory
from superneurons._ops.costs import OpCost
from superneurons._variants.tiling.calls import Role, SlicedCall, SlicedResult, Source
from superneurons._variants.tiling.reader import Reader, span_of

_SLICES_PER_BUDGET = 64
_LEAST_SLICE_BYTES, _MOST_SLICE_BYTES = MIB, 512 * MIB
_SLICES_AT_ONCE = 4
"""A slice has two operands, a result, and a copy of one of them."""


def slice_bytes(memory: Memory) -> int:
    return min(max(memory.device.budget_bytes // _SLICES_PER_BUDGET, _LEAST_SLICE_BYTES), _MOST_SLICE_BYTES)


class SlicedJob:
    """Holds one run through a recipe's slices, which a trace sees as one op."""

    def __init__(
        self, memory: Memory, recipe: SlicedCall, heirs: list[UntypedStorage | None], *, may_be_away: bool
    ) -> None:
        """Takes `outputs`, the results' hollow storages, which change only once all the slices are made."""
        self._memory, self._recipe, self._heirs, self._may_be_away = memory, recipe, heirs, may_be_away
        self.name = f"{recipe.name} in slices"
        self._slice_bytes = slice_bytes(memory)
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
        seconds = moved_bytes / memory.device.guess_bytes_per_second
        self.cost = OpCost(seconds, sum(made_bytes), sum(made_bytes) + self._work_bytes)

    def run(self) -> list[UntypedStorage]:
        """Makes every slice, and returns the storages that it has filled."""
        recipe, runner = self._recipe, self._memory.runner
        with unobserved(), runner.holding([layout.over(storage) for layout, storage in self._whole]):
            places = [
                self._allocate(result) if heir is not None and result else None
                for heir, result in zip(self._heirs, recipe.results, strict=False)
            ]
            if self.writes:
                self._run_in_place()
            elif recipe.is_summed:
                assert places[0] is not None
                self._add_up(places[0])
            else:
                self._lay_out(places)
            filled = [pair for pair in zip(self._heirs, places, strict=False) if pair[0] is not None]
            with self._memory.lock:
                return [
                    self._hand_down(place, heir)
                    for heir, place in filled
                    if heir is not None and place is not None
                ]

    def _make(self, start: int, stop: int) -> list[Tensor | None]:
        def work() -> list[Tensor | None]:
            return Reader(self._memory, self._shared, self._slice_bytes).make(self._recipe, start, stop)

        return self._memory.runner.attempt(work, self._work_bytes)

    def _allocate(self, result: SlicedResult) -> UntypedStorage:
        memory, size_bytes = self._memory, result.size_bytes
        if result.device != memory.device.torch_device:
            return UntypedStorage(size_bytes, device=result.device)
        try:
            storage = self._allocate_beside_a_slice(size_bytes, memory.runner.allocate)
        except BudgetError:
            with memory.lock:
                may_be_away = self._may_be_away and not self._recipe.is_summed
                away = memory.store.allocate_away(size_bytes) if may_be_away else None
            if away is None:
                raise
            storage = away
        if memory.pager.is_enabled:
            # Paging would lose track of it when its memory is handed down.
            memory.store.table.page_of(storage).is_fixed = True
        return storage

    def _allocate_beside_a_slice(
        self, size_bytes: int, allocate: Callable[[int], UntypedStorage]
    ) -> UntypedStorage:
        storage = allocate(size_bytes)
        if size_bytes > self._work_bytes:
            allocate(self._work_bytes // _SLICES_AT_ONCE * 3)
        return storage

    def _lay_out(self, places: list[UntypedStorage | None]) -> None:
        for start, stop in self._slices:
            for place, part in zip(places, self._make(start, stop), strict=True):
                if place is not None and part is not None:
                    first, last = (row * (part.numel() // (stop - start)) for row in (start, stop))
                    with self._memory.pager.touching(
                        place, first * part.itemsize, last * part.itemsize, is_written=True
                    ):
                        span_of(place, part.dtype, first, last).view(part.shape).copy_(part)
            del part

    def _add_up(self, place: UntypedStorage) -> None:
        (result,) = self._recipe.results
        assert result
        whole = total = span_of(place, result.dtype, 0, result.size_bytes // result.dtype.itemsize)
        if result.dtype.itemsize < torch.float32.itemsize:
            # Half precision would lose more with each slice.
            total = self._memory.runner.attempt(
                partial(torch.empty_like, whole, dtype=torch.float32), 4 * len(whole)
            )
        total.zero_()
        with self._memory.runner.holding([total]):
            for start, stop in self._slices:
                (part,) = self._make(start, stop)
                assert part is not None
                self._memory.runner.attempt(partial(total.add_, part.view(-1)))
                del part
        whole.copy_(total)

    def _run_in_place(self) -> None:
        for start, stop in self._slices:
            with ExitStack() as stack:
                for operand, storage in zip(self._recipe.written, self.writes, strict=True):
                    layout = operand.layout
                    edges = (
                        (layout.offset + row * operand.row_items) * layout.dtype.itemsize
                        for row in (start, stop)
                    )
                    stack.enter_context(self._memory.pager.touching(storage, *edges, is_written=True))
                self._make(start, stop)

    def _hand_down(self, place: UntypedStorage, heir: UntypedStorage) -> UntypedStorage:
        self._memory.store.hand_over(place, heir)
        hollow.give_memory(heir, place)
        return heir
