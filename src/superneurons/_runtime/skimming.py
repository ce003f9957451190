"""Watches fewer ops once steps repeat a plan: only those that write, and those that the plan replays.

What a skipped op makes has no recipe, like the results of compiled code, so it can only be offloaded. A step
is therefore skimmed only if the tiers could take all that it saves, and watching resumes at any surprise.
"""

import torch

from superneurons._runtime.ops import Op
from superneurons._runtime.playbook import Schedule, StepKind
from superneurons._tiers.unified import UnifiedPool

_PATIENCE_STEPS = 2


class Skimming:
    def __init__(self, pool: UnifiedPool) -> None:
        self._pool = pool
        self.is_on = False
        self.has_begun = False
        """Until the end of the step, even if it has stopped since."""
        self._replayed_ops: frozenset[str] = frozenset()
        self._steady_steps = 0
        self._patience = _PATIENCE_STEPS

    def begin_if_settled(self, kind: StepKind, schedule: Schedule) -> None:
        is_settled = self._steady_steps >= self._patience and not kind.is_due_for_recording
        if is_settled and not schedule.strategy.pages and self._pool.could_take(kind.bytes_saved_so_far[-1]):
            self._replayed_ops = schedule.replayed_ops
            self.is_on = self.has_begun = True

    def skips(self, op: Op) -> bool:
        """A skipped op's writes are still tracked."""
        return self.is_on and not (op.name in self._replayed_ops and torch.is_grad_enabled())

    def stop(self) -> None:
        self.is_on = False

    def count_step(self, *, was_steady: bool) -> None:
        if self.has_begun and not was_steady:
            # Nothing is learned from such a step, so they mustn't come often.
            self._patience *= 4
        self._steady_steps = self._steady_steps + 1 if was_steady else 0

    def close(self) -> None:
        self.is_on = self.has_begun = False
