"""Hears of optimizers' steps, to name the gradients that they read and the state that they make."""

from torch.optim import Optimizer

from superneurons._base import torch_private as private
from superneurons._base.collector import collect_rarely
from superneurons._base.errors import BudgetError
from superneurons._base.timesheet import Booking
from superneurons._memory.memory import Memory
from superneurons._memory.paging import pages
from superneurons._plan.placement import least_passing_bytes
from superneurons._plan.step import Step
from superneurons._step.labels import label_state
from superneurons._step.moving_pages import MovingPages
from superneurons._step.steps import Steps

_TRIAL_PIECES = 16
"""Room that many tensors will share is tried for in so many pieces, since it needn't lie together."""


class Updates:
    def __init__(self, memory: Memory, steps: Steps, moving_pages: MovingPages | None) -> None:
        self._memory, self._steps, self._pager = memory, steps, memory.pager
        self._moving_pages = moving_pages
        self._states_before = 0

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> Optimizer | None:
        """Returns the optimizer that is to step instead, if backward has updated some weights."""
        self._memory.shortages.check_update(optimizer)
        early_update, is_short = self._steps.early_update, self._steps.has_been_short
        substitute = early_update.before_step(optimizer, is_short_of_room=is_short, has_closure=has_closure)
        with Booking("overhead"):
            self._prepare(optimizer)
        self._states_before = len(optimizer.state)
        return substitute

    def _prepare(self, optimizer: Optimizer) -> None:
        pager, recording = self._pager, self._steps.recording
        if not recording and not pager.is_active:
            return
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        with self._memory.lock, private.no_torch_function(), collect_rarely():
            if recording and recording.is_update:
                self._steps.weights.name_gradients(weights, recording)
            if pager.is_active:  # A planned step doesn't list its results, and searching for them is slow.
                self._memory.store.table.pages_of(self._steps.weights.gradients_of(weights))
            if self._moving_pages:
                self._moving_pages.before_update(optimizer, weights)

    def after_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        self._steps.early_update.after_step(optimizer)
        if self._moving_pages:
            self._moving_pages.after_update(optimizer)
        if self._pager.is_active and self._steps.recording:
            with self._memory.lock, private.no_torch_function():
                label_state(self._memory.store, self._memory.tally, optimizer)
        has_new_state = len(optimizer.state) > self._states_before
        is_paging_a_gpu = self._moving_pages and self._pager.is_active
        if is_paging_a_gpu and has_new_state and not self._steps.early_update.is_expected:
            self._try_next_step()

    def _try_next_step(self) -> None:
        """Raises if the state that a first update has made leaves no room for another step.

        The gradients are still there, so the least that backward needs beside them is asked for, and let go.
        """
        memory, known = self._memory, self._steps.known
        if not (kind := known.expect()):
            return
        with memory.lock:
            state = [each for each in memory.store.table.pages() if not pages.has_file(each)]
        if memory.tiers.could_take(sum(each.size_bytes for each in state) + kind.peak_bytes):
            return
        step = Step(known.trace(kind).trace)
        passing_bytes = least_passing_bytes(step, may_recompute=known.means().may_recompute)
        # A page has to arrive before another can take its place on a tier.
        away = (each.size_bytes for each in state if each.is_away)
        page_bytes = max(filter(memory.store.in_use.affords, away), default=0)
        if not self._has_room(page_bytes, passing_bytes):
            raise memory.runner.explain("making room for the next step", max(page_bytes, passing_bytes))

    def _has_room(self, on_device_bytes: int, anywhere_bytes: int) -> bool:
        """Tries for each in turn."""
        runner, piece_bytes = self._memory.runner, anywhere_bytes // _TRIAL_PIECES
        try:
            with private.not_intercepting():
                runner.allocate(on_device_bytes)
                _ = [runner.allocate_large(piece_bytes, may_be_away=True) for _ in range(_TRIAL_PIECES)]
        except BudgetError:
            return False
        return True
