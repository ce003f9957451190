"""Tells which known step the present one is, at what scale, and so which plan and mode apply."""

from bisect import bisect_left
from functools import partial

import torch

from superneurons._memory.memory import Memory
from superneurons._memory.records import Entry
from superneurons._ops.op import Op
from superneurons._step.known_steps import MAX_SCALE, KnownSteps, Schedule, StepKind
from superneurons._step.mode import Mode, Modes
from superneurons._step.moves import Moves
from superneurons._step.recorder import Recording

_SAME_SHAPES_TOLERANCE = 0.04
_OTHER_SHAPES_TOLERANCE = 0.15
_SLOT_SLACK = 0.01
"""Not every size of a step is in the same proportion to the trace's."""
_UNPLANNED_SHARE = 0.1
"""Of the saved bytes. A step in which the cache evicts more by itself isn't going to plan."""
_STRAY_OPS, _STRAY_SHARE = 16, 0.1
"""A step may run this many ops that the trace lacks, and this share of its own, as a step that logs does."""


class Follower:
    """For one step. A plan is a hint: the cache deals with whatever it didn't foresee."""

    def __init__(self, memory: Memory, recording: Recording, known_steps: KnownSteps, modes: Modes) -> None:
        self._memory = memory
        self._recording = recording
        self._known_steps = known_steps
        self._modes = modes
        self.moves = Moves(memory, recording)
        device = memory.device
        memory.pager.next_cycle()
        self._out_bytes = memory.pager.out_bytes()
        self._kind = known_steps.expect()
        device.begin_step()
        if self._kind and self._kind.peak_bytes > device.free_bytes():
            device.placement.expect_shortage()
        self.room_bytes = device.free_bytes() - self._out_bytes
        """With the whole of the model's state in memory."""
        self.schedule: Schedule | None = None
        self.began_sparse = False
        self._departure = ""
        """How the step has differed from its trace, if it has."""
        self._saved_bytes = 0
        self._scale: float | None = None  # of this step's tensors against the trace's
        self._growth = 1.0  # the most by which an op's need may exceed the trace's
        self._op_offset = 0  # from an op's number in this step to its number in the trace
        self._stray_ops = 0
        self._is_in_backward = False

    # Saves and unpacks

    def on_save(self, entry: Entry, ordinal: int) -> None:
        recording = self._recording
        self._saved_bytes += entry.version.size_bytes
        if self._kind and self.began_sparse:
            self._name_from_trace(self._kind.recording, entry, ordinal)
        if self._kind and self._kind.recording.labels[ordinal : ordinal + 1] != [recording.labels[ordinal]]:
            self._kind = self._known_steps.find(recording.labels)
            self._scale = self.schedule = None
            self.moves.follow(None)
            self._departure = "it saved another op's result"
        if kind := self._kind:
            if self._saved_bytes > MAX_SCALE * kind.bytes_saved_so_far[ordinal]:
                self._departure = "its tensors are larger"
            elif self._stray_ops > _STRAY_OPS + _STRAY_SHARE * len(recording.op_positions):
                self._departure = "it runs other ops"
            self._op_offset = kind.recording.ops_before_save[ordinal] - len(recording.op_positions)
            self._follow_scale(kind, ordinal)
        if not ordinal:
            self._choose_mode()
        elif self._modes.current is Mode.SPARSE and (trouble := self._trouble()):
            self._modes.change(Mode.RECOVERING, trouble)
        self.moves.on_save(entry)
        if entry.action or not self.began_sparse:
            recording.await_release(entry, ordinal)

    def on_unpack(self, ordinal: int | None) -> None:
        """To be called before the unpack is recorded."""
        recording = self._recording
        if not self._is_in_backward:
            self._begin_backward()
        traced_at = None
        if self._kind and ordinal is not None and ordinal not in recording.unpacked_at:
            traced = self._kind.recording
            if (traced_at := traced.unpacked_at.get(ordinal)) is not None:
                self._op_offset = bisect_left(traced.op_positions, traced_at) - len(recording.op_positions)
        self.moves.on_unpack(traced_at)

    def _begin_backward(self) -> None:
        modes, self._is_in_backward = self._modes, True
        self._memory.device.placement.begin_backward()
        if modes.current not in (Mode.RECORDING, Mode.FOLLOWING):
            return
        if self._known_steps.kind_that_covers(self._recording) and not modes.watchful_steps:
            modes.change(Mode.FOLLOWING, "forward was that of a known step")
        else:
            modes.change(Mode.RECORDING, self._departure or "the step isn't a known one")

    def _name_from_trace(self, traced: Recording, entry: Entry, ordinal: int) -> None:
        """A sparse step doesn't see where a value is made, nor always by which op."""
        labels = self._recording.labels
        if ordinal < len(traced.labels) and labels[ordinal] in ("", traced.labels[ordinal]):
            labels[ordinal] = traced.labels[ordinal]
            entry.version.module, entry.version.op_name = traced.origins[traced.saved[ordinal]]

    # The plan

    def _follow_scale(self, kind: StepKind, ordinal: int) -> None:
        """Larger tensors in the same room are planned as the same tensors in less room."""
        if not (traced_bytes := kind.bytes_saved_so_far[ordinal]):
            return
        scale = max(self._saved_bytes, 1) / traced_bytes
        if self._scale is not None and abs(scale / self._scale - 1) <= _OTHER_SHAPES_TOLERANCE / 2:
            return
        tolerance = _SAME_SHAPES_TOLERANCE if scale == 1 else _OTHER_SHAPES_TOLERANCE
        spare_bytes = partial(self._spare_bytes, scale) if self._memory.pager.is_enabled else None
        self.schedule = self._known_steps.schedule(kind, self.room_bytes / scale, tolerance, spare_bytes)
        # Attention's scores grow with the square of the length.
        self._scale, self._growth = scale, max(scale, 1) ** 2
        self.moves.follow(self.schedule)
        if self.schedule and not ordinal:
            device, slack = self._memory.device, 1 if scale == 1 else 1 + _SLOT_SLACK
            largest_bytes = int(kind.largest_bytes * scale * slack)
            device.book(device.placement.expect_largest(largest_bytes, kind.largest_at_once))

    def _spare_bytes(self, scale: float) -> int:
        return int((self._memory.pager.spare_bytes() + self._out_bytes) / scale)

    # The mode

    def _choose_mode(self) -> None:
        kind, modes = self._kind, self._modes
        if modes.has_missed_writes:
            return
        if not kind or modes.watchful_steps:
            modes.change(Mode.RECORDING, "the step isn't a known one")
        elif kind.is_due_for_recording:
            modes.change(Mode.RECORDING, "its ops are due to be timed again")
        elif hindrance := self._trouble() or self._reason_to_watch(kind):
            modes.change(Mode.FOLLOWING, hindrance)
        else:
            self.began_sparse = True
            modes.change(Mode.SPARSE, f"{modes.steady.steps} steps in a row have gone to plan")

    def _reason_to_watch(self, kind: StepKind) -> str:
        if not self._modes.steady.is_long_enough:
            return "the step is a known one, and has yet to settle"
        if self.schedule and self.schedule.strategy.pages:
            return "the plan pages"
        if not self._memory.tiers.could_take(kind.bytes_saved_so_far[-1]):
            return "the tiers couldn't take all that the step saves"
        return ""

    def _trouble(self) -> str:
        """Why the step isn't going to plan, if it isn't."""
        memory = self._memory
        if self._departure or not self._kind:
            return f"the step left its trace: {self._departure}"
        if memory.evictor.unplanned_bytes > _UNPLANNED_SHARE * self._kind.bytes_saved_so_far[-1]:
            return "much was evicted that the plan keeps"
        if memory.tiers.failure:
            return "a tier has failed"
        return "state is being paged" if memory.pager.is_awake else ""

    def repeated_kind(self) -> StepKind | None:
        """At the end of the step: its kind, if it saved what the trace did and went to plan."""
        kind = self._kind
        is_whole = kind and len(self._recording.saved) == len(kind.recording.saved)
        return kind if is_whole and not self._trouble() else None

    # Ops

    def skips_next_op(self) -> bool:
        """A skipped op's writes are still tracked. Nothing that backward makes is ever replayed."""
        mode = self._modes.current
        if mode is Mode.SPARSE:
            number = len(self._recording.op_positions) + self._op_offset
            return not self.schedule or number not in self.schedule.replayed_ops
        return mode is Mode.FOLLOWING and self._is_in_backward and not torch.is_grad_enabled()

    def skip(self, op: Op) -> int | None:
        """Counts a skipped op. Returns the most that it may allocate, if the trace has it there."""
        number = len(self._recording.op_positions) + self._op_offset
        self._recording.add_skipped_op()
        traced = self._kind.ops if self._kind else ()
        if 0 <= number < len(traced):
            family, cost = traced[number]
            if family == op.family:
                return int(cost.peak_bytes * self._growth) if cost else 0
        self._stray_ops += 1
        return None
