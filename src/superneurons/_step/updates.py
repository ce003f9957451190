"""Hears of optimizers' steps, to name the gradients that they read and the state that they make."""

from torch import Tensor
from torch.optim import Optimizer

from superneurons._base import torch_private as private
from superneurons._base.timesheet import Booking
from superneurons._memory.memory import Memory
from superneurons._step.labels import label_state
from superneurons._step.steps import Steps
from superneurons._variants.optimizers import is_pytorchs


class Updates:
    """Keeps copies out of the way of an optimizer that hands tensors straight to a kernel, as Apex does.

    Its writes would outdate them. So until it has been seen to write every weight by ops, none is made ahead.
    """

    def __init__(self, memory: Memory, steps: Steps) -> None:
        self._memory, self._steps = memory, steps
        self._pager, self._tracker = memory.pager, memory.store.tracker
        self._using_ops: set[type] = set()
        self._versions_before: dict[type, list[tuple[Tensor, object]]] = {}

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> Optimizer | None:
        """Returns the optimizer that is to step instead, if backward has updated some weights."""
        is_short = self._memory.reclaimer.reclaims > 0 or self._memory.tally.planned_steps > 0
        early_update = self._steps.early_update
        substitute = early_update.before_step(optimizer, is_short_of_room=is_short, has_closure=has_closure)
        with Booking("overhead"):
            self._prepare(optimizer)
        return substitute

    def _prepare(self, optimizer: Optimizer) -> None:
        pager, recording = self._pager, self._steps.recording
        if not recording and not pager.is_active:
            return
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        with self._memory.lock, private.no_torch_function():
            if recording and recording.is_update:
                self._steps.weights.name_gradients(weights, recording)
            if pager.is_active:  # A planned step doesn't list its results, and searching for them is slow.
                self._memory.store.table.pages_of(self._steps.weights.gradients_of(weights))
            if pager.must_see_uses and type(optimizer) not in self._using_ops and not is_pytorchs(optimizer):
                pager.forget_copies()
                self._steps.leave_plan()
                updated = filter(
                    self._memory.device.is_plain, (each for each in weights if each.grad is not None)
                )
                self._versions_before[type(optimizer)] = [
                    (each, self._tracker.track(each)) for each in updated
                ]

    def after_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        self._steps.early_update.after_step(optimizer)
        if before := self._versions_before.pop(type(optimizer), None):
            with self._memory.lock, private.no_torch_function():
                if all(self._tracker.track(weight) is not version for weight, version in before):
                    self._using_ops.add(type(optimizer))
        if self._pager.is_active and self._steps.recording:
            with self._memory.lock, private.no_torch_function():
                label_state(self._memory.store, self._memory.tally, optimizer)
