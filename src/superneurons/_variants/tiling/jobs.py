"""Runs a recipe through all its slices, and puts the results in memory or, failing that, on a tier."""

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, UntypedStorage

from superneurons._backends import hollow
from superneurons._backends.base import Device
from superneurons._base.errors import BudgetError
from superneurons._base.sizes import MIB
from superneurons._base.storages import Layout, as_bytes, unobserved
from superneurons._memory.paging.pager import Pager
from superneurons._memory.runner import Runner
from superneurons._memory.store import Store
from superneurons._ops.costs import OpCost
from superneurons._variants.tiling import boxes
from superneurons._variants.tiling.boxes import Box
from superneurons._variants.tiling.calls import Parts, SlicedCall, SlicedResult
from superneurons._variants.tiling.reader import Reader
from superneurons._variants.tiling.staging import SourceStaging
from superneurons._variants.tiling.stored import StoredBoxes
from superneurons._variants.tiling.survey import Slicing, Speeds

_SLICES_PER_BUDGET = 64
_LEAST_SLICE_BYTES, _MOST_SLICE_BYTES = MIB, 512 * MIB
_SLICES_AT_ONCE = 4
"""A slice has two operands, a result, and a copy of one of them."""

Result = TypeVar("Result")
OutputFor = Callable[[int, SlicedResult], UntypedStorage | None]
"""Gives the hollow storage for the result of this number, if that is wanted."""


def slice_bytes(device: Device) -> int:
    return min(max(device.budget_bytes // _SLICES_PER_BUDGET, _LEAST_SLICE_BYTES), _MOST_SLICE_BYTES)


def speeds_of(device: Device, pager: Pager, runner: Runner, staging: SourceStaging | None) -> Speeds:
    link = runner.tiers.link() if pager.is_enabled else None
    # A faster tier is soon full, if it is given whatever is cheap to put there.
    links = [each for each in link.chain() if each.capacity_bytes] if link else []
    return Speeds(
        slice_bytes(device),
        staging.most_held_bytes if staging else 2 * slice_bytes(device),
        device.rated_speed * device.guess_bytes_per_second,
        device.rated_speed * device.guess_flops_per_second,
        links[-1].write_bytes_per_second if links else 0,
        links[0].write_bytes_per_second if links else 0,
    )


@dataclass(slots=True)
class _Output:
    """Gathers the parts of one result. Those of the same box follow each other, and are added up."""

    index: int
    result: SlicedResult
    hollow: UntypedStorage
    buffer: UntypedStorage
    is_summed: bool
    box: Box = ()
    total: Tensor | None = None


class SlicedJob:
    """Holds one run through a recipe's slices, which a trace sees as one op."""

    def __init__(
        self,
        device: Device,
        store: Store,
        pager: Pager,
        runner: Runner,
        staging: SourceStaging | None,
        recipe: SlicedCall,
        slicing: Slicing,
        output_for: OutputFor,
        may_be_away: bool,
    ) -> None:
        """The hollow storages of the results change only once all the slices are made."""
        self._device, self._store, self._pager, self._runner = device, store, pager, runner
        self._staging, self._recipe, self._tile = staging, recipe, slicing.tile
        self._output_for, self._may_be_away = output_for, may_be_away
        self.name = f"{recipe.name} in slices"
        self._slice_bytes = slice_bytes(device)
        self._stored = StoredBoxes(device, pager, self._slice_bytes)
        self._readings = Counter(recipe.ancestry())
        self.reads = list({each.storage: None for each in recipe.sources() if each.storage is not None})
        written = () if recipe.results else recipe.written
        self.writes = [each.source.storage for each in written if each.source.storage is not None]
        self._work_bytes = _SLICES_AT_ONCE * slicing.largest_bytes + slicing.kept_bytes
        self._work_bytes += sum(2 * each.size_bytes for each in recipe.results if each and each.is_held)
        self.cost = OpCost(slicing.seconds, 0, self._work_bytes)
        self._holds, self._is_holding = contextlib.ExitStack(), False

    def run(self) -> list[UntypedStorage]:
        """Makes every slice, and returns the storages that it has filled."""
        recipe, outputs = self._recipe, []
        operands = (operand for each in self._readings for operand in each.operands)
        held = [(each.layout, each.source.storage) for each in operands if each.is_held]
        with (
            unobserved(),
            self._runner.holding([layout.over(each) for layout, each in held if each is not None]),
            self._holds,
        ):
            self._hold_sources()
            summed = [
                dim
                for dim in range(len(recipe.extent))
                if any(each and not each.follows(dim) for each in recipe.results)
            ]
            order = sorted(range(len(recipe.extent)), key=summed.__contains__)
            if not recipe.describe:
                outputs = self._insist(self._allocate)
            for box in boxes.tiles(recipe.extent, self._tile, order, recipe.grain):
                parts = self._insist(
                    partial(self._runner.attempt, partial(self._make, box), self._work_bytes)
                )
                if recipe.describe:
                    recipe.results, recipe.describe = recipe.describe(parts), None
                    outputs = self._insist(self._allocate)
                self._put(box, parts, outputs)
                del parts
            for output in outputs:
                self._flush(output)
            with self._store.lock:
                for output in outputs:
                    self._store.hand_over(output.buffer, output.hollow)
                    hollow.give_memory(output.hollow, output.buffer)
        self.cost.output_bytes = sum(output.result.size_bytes for output in outputs)
        self.cost.peak_bytes += self.cost.output_bytes
        return [output.hollow for output in outputs]

    def _make(self, box: Box) -> Parts:
        parts: Parts = Reader(self._stored, self._readings, self._slice_bytes).make(self._recipe, box)
        return parts

    def _hold_sources(self) -> None:
        for storage in self._staging.sources_to_hold(self.reads) if self._staging else ():
            with contextlib.suppress(BudgetError):
                self._holds.enter_context(self._runner.holding([as_bytes(storage)]))
                self._is_holding = True

    def _insist(self, work: Callable[[], Result]) -> Result:
        """Does work that can be repeated, and lets go of the sources if it finds no room beside them."""
        if self._is_holding:
            with contextlib.suppress(BudgetError):
                return work()
            self._is_holding = False
            self._holds.close()
        return work()

    def _allocate(self) -> list[_Output]:
        outputs, extent = [], self._recipe.extent
        for index, result in enumerate(self._recipe.results):
            if result and (storage := self._output_for(index, result)) is not None:
                is_summed = any(
                    self._tile[dim] < size and not result.follows(dim) for dim, size in enumerate(extent)
                )
                outputs.append(_Output(index, result, storage, self._buffer_for(result), is_summed))
        if self._staging:
            self._staging.start_copies(self.cost.seconds, self._work_bytes)
        return outputs

    def _buffer_for(self, result: SlicedResult) -> UntypedStorage:
        if result.device != self._device.torch_device:
            return UntypedStorage(result.size_bytes, device=result.device)
        is_large = result.size_bytes > self._slice_bytes
        storage = self._runner.allocate_large(
            result.size_bytes,
            may_be_away=self._may_be_away and is_large,
            spare_bytes=self._work_bytes * is_large,
        )
        if self._pager.is_enabled:
            # Paging would lose track of it when its memory is handed over.
            self._store.table.page_of(storage, may_bundle=False).is_fixed = True
        return storage

    def _put(self, box: Box, parts: Parts, outputs: list[_Output]) -> None:
        for operand, storage, part in zip(self._recipe.written, self.writes, parts, strict=False):
            if part is not None and part.untyped_storage() is not storage:
                self._write(storage, operand.part(box), part)
        for output in outputs:
            part, place = parts[output.index], output.result.box(box)
            assert part is not None
            if output.total is not None and place == output.box:
                with self._runner.holding([output.total]):
                    self._runner.attempt(partial(output.total.add_, part))
                continue
            self._flush(output)
            if output.is_summed:
                # Half precision would lose more with each slice.
                wide = (
                    torch.promote_types(part.dtype, torch.float32) if part.is_floating_point() else part.dtype
                )
                output.box, output.total = place, self._runner.attempt(partial(part.to, wide, copy=True))
            else:
                self._write(output.buffer, boxes.part(output.result.layout, place), part)

    def _flush(self, output: _Output) -> None:
        if (total := output.total) is not None:
            with self._runner.holding([total]):
                self._write(output.buffer, boxes.part(output.result.layout, output.box), total)
            output.total = None

    def _write(self, storage: UntypedStorage, view: Layout, part: Tensor) -> None:
        self._runner.attempt(partial(self._stored.write, storage, view, part))
