"""Watches fewer ops once steps repeat a plan: only those that write, and those that the plan replays.

What a skipped op makes has no recipe, like the results of compiled code, so it can only be offloaded. A step
is therefore skimmed only if the tiers could take all that it saves, and watching resumes at any surprise.

Nothing that backward makes is replayed, so its ops are skipped in every step that isn't being learned from.
"""

from collections.abc import Sequence

import torch

from superneurons._runtime.ops import Op
from superneurons._runtime.playbook import Schedule, StepKind, TracedOp
from superneurons._tiers.unified import UnifiedPool

_PATIENCE_STEPS = 2
_WATCHFUL_STEPS = 16


class Skimming:
    def __init__(self, pool: UnifiedPool) -> None:
        self._pool = pool
        self.is_on = False
        self.has_begun = False
        """Until the end of the step, even if it has stopped since."""
        self._skips_backward = False
        self._traced_ops: Sequence[TracedOp] = ()
        self._replayed_ops: frozenset[int] = frozenset()
        self._growth = 1.0
        """How much more than in the trace an op may allocate."""
        self._watchful_steps = 0
        self._steady_steps = 0
        self._patience = _PATIENCE_STEPS

    def follow(self, kind: StepKind | None, schedule: Schedule | None, scale: float) -> None:
        """The step is like this kind's, with tensors that are `scale` times as large."""
        self._traced_ops = kind.ops if kind else ()
        self._replayed_ops = schedule.replayed_ops if schedule else frozenset()
        # Attention's scores grow with the square of the length.
        self._growth = max(scale, 1) ** 2

    def begin_if_settled(self, kind: StepKind, schedule: Schedule | None) -> None:
        is_settled = self._steady_steps >= self._patience and not kind.is_due_for_recording
        pages = schedule is not None and schedule.strategy.pages
        if is_settled and not pages and self._pool.could_take(kind.bytes_saved_so_far[-1]):
            self.is_on = self.has_begun = True

    def begin_backward(self) -> None:
        self._skips_backward = not self._watchful_steps

    def skips(self, number: int) -> bool:
        """Of the step's op with this number. A skipped op's writes are still tracked."""
        if self.is_on:
            return number not in self._replayed_ops
        return self._skips_backward and not torch.is_grad_enabled()

    def most_bytes(self, op: Op, number: int) -> int | None:
        """What an op may allocate, if it is the one that the trace has there."""
        if number < len(self._traced_ops):
            family, cost = self._traced_ops[number]
            if family == op.family:
                return int(cost.peak_bytes * self._growth) if cost else 0
        return None

    def stop(self) -> None:
        self.is_on = False

    def note_missed_lesson(self) -> None:
        """A step went on in a new way after a backward pass that was skipped."""
        self._watchful_steps = _WATCHFUL_STEPS

    def count_step(self, *, was_steady: bool) -> None:
        self._watchful_steps = max(self._watchful_steps - 1, 0)
        if self.has_begun and not was_steady:
            # Nothing is learned from such a step, so they mustn't come often.
            self._patience *= 4
        self._steady_steps = self._steady_steps + 1 if was_steady else 0

    def close(self) -> None:
        self.is_on = self.has_begun = self._skips_backward = False
        self.follow(None, None, 1)
