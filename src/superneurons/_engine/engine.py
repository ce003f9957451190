"""Builds the parts that a device needs, and turns them on and off."""

import contextlib
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from operator import add, sub
from typing import Any

from superneurons._backends.base import Device
from superneurons._backends.movers import Mover
from superneurons._base import gradients, refusals
from superneurons._base import torch_private as private
from superneurons._base.errors import BudgetError, finish, spill_error
from superneurons._base.timesheet import Booking, Spent, timesheet
from superneurons._core.selection import load_core
from superneurons._engine.remarks import Wear
from superneurons._hooks import disk_state, interception, saving
from superneurons._memory.memory import Memory
from superneurons._memory.surviving_graphs import protect_surviving_graphs
from superneurons._report.last_step import StepMeter
from superneurons._step.moving_pages import MovingPages
from superneurons._step.observer import Observer
from superneurons._step.saver import Saver
from superneurons._step.steps import Steps
from superneurons._step.unseen import UnseenCode
from superneurons._step.updates import Updates
from superneurons._tiers import checkpoints
from superneurons._tiers.tiers import Tiers
from superneurons._variants.tiling.staging import SourceStaging

checkpoints.on_open.append(saving.hear_of_writes)

_HOOKS_NOTE = (
    "Other saved-tensor hooks were active around the budget, so nothing could be evicted. "
    "Enter the budget first."
)


class Engine:
    def __init__(
        self,
        device: Device,
        tiers: Tiers,
        techniques: Collection[str],
        mover: Mover | None,
        is_exact: bool,
        tolerance: float,
    ) -> None:
        may_recompute = "recompute" in techniques
        self.device = device
        self.tiers = tiers
        core, why_not_native = load_core()
        if why_not_native:
            device.note(f"The native core is off: {why_not_native}. Steps are slower.")
        self.memory = memory = Memory(
            device, tiers, mover, core, techniques, is_exact=is_exact, tolerance=tolerance
        )
        self.tally = memory.tally
        self.steps = steps = Steps(
            memory,
            may_recompute=may_recompute,
            may_update_early="update" in techniques,
            may_fold=device.calls_back and not tolerance,
        )
        staging = (
            None
            if device.runs_on_host
            else SourceStaging(device, memory.runner, memory.store, memory.reclaimer)
        )
        self._observer = Observer(memory, steps, staging, may_recompute=may_recompute)
        self.tiling = self._observer.tiling
        self._saver = Saver(memory, steps, self._observer)
        moving_pages = MovingPages(memory, self._observer) if memory.pager.must_see_uses else None
        keeping_room = contextlib.nullcontext if device.calls_back else memory.reclaimer.keeping_room
        self._unseen = UnseenCode(memory, self._observer, moving_pages, keeping_room)
        self._updates = Updates(memory, steps, moving_pages)
        self.step_meter = StepMeter(self.tally, tiers.link, is_on_gpu=not device.runs_on_host)
        self._backward_depth = 0
        self._observation = contextlib.ExitStack()
        self.wear = Wear(self.tally, tiers)
        self._is_forked_copy = False
        self._entered_at: float | None = None
        self._spent_before, self._allocator_before = Spent(), 0.0

    @contextlib.contextmanager
    def active(self, budget_bytes: int) -> Iterator[None]:
        core, must_see_uses = self.memory.store.core, self.memory.pager.must_see_uses
        with (
            gradients.training(),
            disk_state.guarding(core, self.device, may_page_to_disk=must_see_uses),
            self._limiting(budget_bytes),
        ):
            yield

    @contextlib.contextmanager
    def _limiting(self, budget_bytes: int) -> Iterator[None]:
        device, reclaimer, pager = self.device, self.memory.reclaimer, self.memory.pager
        if pager.is_enabled and device.used_bytes() > budget_bytes:
            self._page_out_on_entry(budget_bytes)
        with self._leaving_tensors_whole(), device.limit(budget_bytes, reclaimer, is_paging=pager.is_enabled):
            if device.used_bytes() > budget_bytes:
                raise self.memory.shortages.explain_entry()
            self._entered_at = time.perf_counter()
            self._spent_before, self._allocator_before = timesheet.read(), device.allocator_seconds()
            timesheet.take_unsampled()  # That was another run's.
            with self.memory.lock:
                self.tiers.open()
            try:
                with self._observation:
                    self.memory.store.is_limiting = True
                    pager.enter()
                    hooks = interception.observing(
                        self._observer, self._unseen, self._saver, self._updates, self._backward
                    )
                    if not self._observation.enter_context(hooks):
                        device.note(_HOOKS_NOTE, is_problem=True)
                    self._observation.callback(self.steps.early_update.leave)
                    self.steps.early_update.enter()
                    self.tiling.enter()
                    yield
                    if not self._is_forked_copy:
                        self.steps.early_update.before_leaving()
            except RuntimeError as error:
                ours = self.memory.runner.translate(error)
                finish(ours or error)
                if (ours or isinstance(error, BudgetError)) and self.tiling.has_deferred:
                    # Or we would make the failed step's tensors whole, though only the error holds them.
                    traceback.clear_frames(error.__traceback__)
                if ours:
                    raise ours from error
                raise
            finally:
                if not self._is_forked_copy:
                    try:
                        self.tiling.make_all_whole()
                    finally:
                        self._wind_down()

    @contextlib.contextmanager
    def _leaving_tensors_whole(self) -> Iterator[None]:
        """Makes whole, once the limit is lifted, what neither the budget nor a tier had room for."""
        try:
            yield
        finally:
            try:
                if not self._is_forked_copy:
                    self.tiling.make_all_whole(most_bytes=self.device.attainable_bytes)
            finally:
                self.tiling.forget()

    def _page_out_on_entry(self, budget_bytes: int) -> None:
        """Brings what is in use under the budget, before the run's peak is first taken."""
        reclaimer = self.memory.reclaimer
        with self.device.limit(budget_bytes, reclaimer, is_paging=True), self.memory.lock:
            self.tiers.recover()
            self.memory.store.table.adopt_pages()
            while (shortfall := self.device.trim_to_fit(0)) > 0 and reclaimer.free_some(shortfall):
                pass
            if self.tiers.failure and shortfall > 0:
                raise spill_error(*self.tiers.failure)

    def _backward(self, run: Callable[[], Any], *, creates_graph: bool) -> Any:
        gradients.note_trainer()
        self._backward_depth += 1
        try:
            result = run()
            if self._backward_depth == 1:
                self.steps.early_update.finish_backward()
        except BaseException as error:
            # First, or the end of the step would take the refusal for one that a library kept quiet about.
            ours = self.memory.runner.translate(error)
            if self._backward_depth == 1:
                self.steps.abandon()
                self.steps.early_update.after_error(ours or error)
            refusals.announce(ours or error)
            if ours:
                raise ours from error
            raise
        finally:
            self._backward_depth -= 1
        if not self._backward_depth and not creates_graph:
            self._finish_backward()
        return result

    def _finish_backward(self) -> None:
        with Booking("overhead"), self.memory.lock:
            self.steps.on_backward_end()
            self.tiers.reap()
            self.tiers.recover()
            self.tally.stalled_seconds += self.tiers.take_stalled_seconds()
        self.tiling.end_step()
        self._count_seconds()
        self.step_meter.after_backward()
        self.wear.after_backward()
        checkpoints.check_mapped()

    def _wind_down(self) -> None:
        memory = self.memory
        with memory.lock:
            try:
                with Booking("overhead"):
                    self.steps.close()
                    with self.tally.waiting():
                        self.tiers.drain()
                    protect_surviving_graphs(memory)
                    memory.pager.forget_copies()
            finally:
                memory.store.is_limiting = False
                private.set_intercepting(False)
                self.tiers.close()
                self.steps.collect()
                self.update_tally()
                self._entered_at = None

    def update_tally(self) -> None:
        self.tiers.reap()
        self.tally.stalled_seconds += self.tiers.take_stalled_seconds()
        if self._entered_at is not None:
            self._count_seconds()
            self.tally.add_peak(self.device.peak_bytes(), self.device.budget_bytes)

    def _count_seconds(self) -> None:
        if (since := self._entered_at) is not None:
            self._entered_at = now = time.perf_counter()
            self.tally.seconds += now - since
            before, self._spent_before = self._spent_before, timesheet.read()
            self.tally.spent = Spent._make(map(add, self.tally.spent, map(sub, self._spent_before, before)))
            earlier, self._allocator_before = self._allocator_before, self.device.allocator_seconds()
            self.tally.allocator_seconds += self._allocator_before - earlier

    def before_fork(self) -> None:
        """Makes deferred tensors whole, as a child can't. It couldn't use a GPU's tensors anyway."""
        if self.device.runs_on_host:
            self.tiling.before_addresses_are_taken()

    def abandon_after_fork(self) -> None:
        """Turns everything off in a child, which has none of our threads, and whose memory isn't ours."""
        self._is_forked_copy = True
        self.memory.store.is_limiting = False
        self.memory.lock._at_fork_reinit()  # type: ignore[attr-defined]
        self.steps.rare_collections.close()
        self._observation.close()


private.never_compile(Engine._backward, nor_its_callees=False)
private.never_compile(Engine._finish_backward)
