"""Hears of optimizers' steps, to name the gradients that they read and to catch writes that no op makes."""

from torch import Tensor
from torch.optim import Optimizer

from superneurons._base import torch_private as private
from superneurons._memory.memory import Memory
from superneurons._plan.step import MIN_PAGE_BYTES
from superneurons._step.labels import label_state
from superneurons._step.steps import Steps
from superneurons._variants.optimizers import is_pytorchs


class Updates:
    """Guards pages against an extension's optimizer, which may hand them straight to a kernel, as Apex does.

    Such a kernel reaches a page wherever it is, but leaves its copy outdated unnoticed. So until an optimizer
    has been seen to write every weight by ops, nothing is fetched ahead and no copy is kept while it runs.
    """

    def __init__(self, memory: Memory, steps: Steps) -> None:
        self._memory, self._steps = memory, steps
        self._pager, self._tracker = memory.pager, memory.store.tracker
        self._distrusted = 0
        self._trusted: set[type] = set()
        self._versions_before: list[tuple[Tensor, object]] = []

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> Optimizer | None:
        """Returns the optimizer that is to step instead, if backward has updated some weights."""
        is_short = self._memory.reclaimer.reclaims > 0 or self._memory.tally.planned_steps > 0
        early_update = self._steps.early_update
        substitute = early_update.before_step(optimizer, is_short_of_room=is_short, has_closure=has_closure)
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
            if pager.is_active and pager.must_see_uses and not self._is_trusted(optimizer):
                pager.forget_copies()
                if not pager.trusts_copies:
                    return  # The one that wraps it is distrusted too, or an error ended its last step.
                pager.trusts_copies, self._distrusted = False, id(optimizer)
                large = (each for each in weights if each.grad is not None and self._may_be_paged(each))
                self._versions_before = [(each, self._tracker.track(each)) for each in large]

    def after_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        self._steps.early_update.after_step(optimizer)
        if self._pager.is_active and self._steps.recording:
            with self._memory.lock, private.no_torch_function():
                label_state(self._memory.store, self._memory.tally, optimizer)
        if self._pager.trusts_copies or id(optimizer) != self._distrusted:
            return  # It may be one that the distrusted one wraps.
        with self._memory.lock, private.no_torch_function():
            before, self._versions_before = self._versions_before, []
            if before and all(self._tracker.track(weight) is not version for weight, version in before):
                self._trusted.add(type(optimizer))
            self._pager.forget_copies()
            self._pager.trusts_copies = True

    def _is_trusted(self, optimizer: Optimizer) -> bool:
        return type(optimizer) in self._trusted or is_pytorchs(optimizer)

    def _may_be_paged(self, weight: Tensor) -> bool:
        return self._memory.device.is_plain(weight) and weight.nbytes >= MIN_PAGE_BYTES
