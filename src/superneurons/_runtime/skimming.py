"""Watches fewer ops once steps repeat a plan: only those that write, and those that the plan replays.

What a skipped op makes has no recipe, like the results of compiled code, so it can only be offloaded. A step
is therefore skimmed only if the tiers could take all that it saves, and watching resumes at any surprise.
"""

import torch

from superneurons._runtime.ops import Op
from superneurons._runtime.playbook import Schedule, StepKind
from superneurons._tiers.unified import UnifiedPool

_PATIENCE_STEPS = 2
_WATCHFUL_STEPS = 16


class Skimming:
    def __init__(self, pool: UnifiedPool) -> None:
        self._pool = pool
        self.is_on = False
        self.has_begun = False
        """Until the end of the step, even if it has stopped since."""
        self._replayed_ops: frozenset[str] = frozenset()
        self._skips_backward = False
        self._watchful_steps = 0
        self._steady_steps = 0
        self._patience = _PATIENCE_STEPS

    def begin_if_settled(self, kind: StepKind, schedule: Schedule) -> None:
        is_settled = self._steady_steps >= self._patience and not kind.is_due_for_recording
        if is_settled and not schedule.strategy.pages and self._pool.could_take(kind.bytes_saved_so_far[-1]):
            self._replayed_ops = schedule.replayed_ops
            self.is_on = self.has_begun = True

    def begin_backward(self) -> None:
        """For a step whose recording won't be kept. Nothing that backward makes is replayed in any case."""
        self._skips_backward = not self._watchful_steps

    def skips(self, op: Op) -> bool:
        """A skipped op's writes are still tracked."""
        if torch.is_grad_enabled():
            return self.is_on and op.name not in self._replayed_ops
        return self.is_on or self._skips_backward

    def note_missed_lesson(self) -> None:
        """A step went on in a new way after a backward pass that was skipped."""
        self._watchful_steps = _WATCHFUL_STEPS

    def stop(self) -> None:
        self.is_on = False

    def count_step(self, *, was_steady: bool) -> None:
        self._watchful_steps = max(self._watchful_steps - 1, 0)
        if self.has_begun and not was_steady:
            # Nothing is learned from such a step, so they mustn't come often.
            self._patience *= 4
        self._steady_steps = self._steady_steps + 1 if was_steady else 0

    def close(self) -> None:
        self.is_on = self.has_begun = self._skips_backward = False
