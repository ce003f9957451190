"""Follows a plan through one step. A plan is a hint: the cache deals with whatever it didn't foresee."""

import contextlib
import heapq
import math
import weakref
from functools import partial

from superneurons._devices.base import Device
from superneurons._errors import BudgetError
from superneurons._planning.plan import Action
from superneurons._runtime.cache import TensorCache
from superneurons._runtime.eviction import Evictor
from superneurons._runtime.pager import Pager
from superneurons._runtime.playbook import MAX_SCALE, Playbook, Schedule, StepKind
from superneurons._runtime.recorder import Recording
from superneurons._runtime.records import Entry
from superneurons._runtime.runner import Runner
from superneurons._runtime.skimming import Skimming
from superneurons._tiers.unified import UnifiedPool

_SAME_SHAPES_TOLERANCE = 0.04
_OTHER_SHAPES_TOLERANCE = 0.15
_SLOT_SLACK = 0.01
"""Not every size of a step is in the same proportion to the trace's."""
_UNPLANNED_SHARE = 0.1
"""Of the saved bytes. A step in which the cache evicts more by itself isn't going to plan."""


class Executor:
    def __init__(
        self,
        recording: Recording,
        playbook: Playbook,
        device: Device,
        cache: TensorCache,
        evictor: Evictor,
        runner: Runner,
        pager: Pager,
        pool: UnifiedPool,
        skimming: Skimming,
    ) -> None:
        self._recording = recording
        self._playbook = playbook
        self._device = device
        self._cache = cache
        self._evictor = evictor
        self._runner = runner
        self._pager = pager
        self._pool = pool
        self._skimming = skimming
        pager.next_cycle()
        self._out_bytes = pager.out_bytes()
        self._kind = playbook.expect()
        device.begin_step()
        if self._kind and self._kind.peak_bytes > device.free_bytes():
            device.expect_shortage()
        self.room_bytes = device.free_bytes() - self._out_bytes
        """With the whole of the model's state in memory."""
        self._is_repeating = True  # the trace's ops so far, at sizes that it covers
        self._entries: list[weakref.ref[Entry]] = []
        self._saved_bytes = 0
        self._scale: float | None = None  # of this step's tensors against the trace's
        self.schedule: Schedule | None = None
        self._releases: list[tuple[int, int]] = []  # a heap of positions, each with an ordinal
        self._next_fetch = 0
        self._is_fetch_blocked = False
        self.next_work_at = math.inf
        """The position before which `advance` has nothing to do."""
        self._trace_offset: int | None = None  # from positions in this step to those in the trace
        self._is_in_backward = False
        self._sorted_offloads = 0

    def on_save(self, entry: Entry, ordinal: int) -> None:
        self._entries.append(weakref.ref(entry))
        self._saved_bytes += entry.version.size_bytes
        if self._kind and self._skimming.has_begun:
            self._name_from_trace(self._kind.recording, entry, ordinal)
        label = self._recording.labels[ordinal]
        if self._kind and self._kind.recording.labels[ordinal : ordinal + 1] != [label]:
            self._kind = self._playbook.find(self._recording.labels)
            self._scale = self.schedule = self._trace_offset = None
            self._is_repeating = False
            self._skimming.follow(None, None, 1)
        if self._kind:
            self._is_repeating &= self._saved_bytes <= MAX_SCALE * self._kind.bytes_saved_so_far[ordinal]
            self._follow_scale(ordinal)
        entry.action = self.schedule.actions.get(ordinal) if self.schedule else None
        if not (self._kind and self._is_going_to_plan(self._kind)):
            self._skimming.stop()
        elif not ordinal:
            self._skimming.begin_if_settled(self._kind, self.schedule)
        if entry.action or not self._skimming.has_begun:
            self._recording.await_release(entry, ordinal)

    def _name_from_trace(self, traced: Recording, entry: Entry, ordinal: int) -> None:
        """Skimming doesn't see where a value is made, nor always by which op."""
        labels = self._recording.labels
        if ordinal < len(traced.labels) and labels[ordinal] in ("", traced.labels[ordinal]):
            labels[ordinal] = traced.labels[ordinal]
            entry.version.module, entry.version.op_name = traced.origins[traced.saved[ordinal]]

    def _is_going_to_plan(self, kind: StepKind) -> bool:
        return (
            self._is_repeating
            and self._evictor.unplanned_bytes <= _UNPLANNED_SHARE * kind.bytes_saved_so_far[-1]
            and self._pool.failure is None
            and not self._pager.is_awake
        )

    def repeated_kind(self) -> StepKind | None:
        """At the end of the step: its kind, if it saved what the trace did and went to plan."""
        kind = self._kind
        is_whole = kind and len(self._entries) == len(kind.recording.saved)
        return kind if kind and is_whole and self._is_going_to_plan(kind) else None

    def _follow_scale(self, ordinal: int) -> None:
        """Larger tensors in the same room are planned as the same tensors in less room."""
        assert self._kind
        traced = self._kind.bytes_saved_so_far
        if not traced[ordinal]:
            return
        scale = max(self._saved_bytes, 1) / traced[ordinal]
        if self._scale is None or abs(scale / self._scale - 1) > _OTHER_SHAPES_TOLERANCE / 2:
            tolerance = _SAME_SHAPES_TOLERANCE if scale == 1 else _OTHER_SHAPES_TOLERANCE
            spare_bytes = partial(self._spare_bytes, scale) if self._pager.is_enabled else None
            self.schedule = self._playbook.schedule(
                self._kind, self.room_bytes / scale, tolerance, spare_bytes
            )
            self._evictor.is_paging_planned = bool(self.schedule and self.schedule.strategy.pages)
            if self.schedule and not ordinal:
                self._device.expect_largest(
                    int(self._kind.largest_bytes * scale * (1 + (scale != 1) * _SLOT_SLACK))
                )
            self._skimming.follow(self._kind, self.schedule, scale)
            self._scale, self._next_fetch = scale, 0

    def _spare_bytes(self, scale: float) -> int:
        return int((self._pager.spare_bytes() + self._out_bytes) / scale)

    def on_release(self, entry: Entry) -> None:
        ordinal = self._recording.ordinal(entry.version)
        if not entry.action or ordinal in self._recording.unpacked_at:
            return
        if entry.action is Action.PACK:
            with contextlib.suppress(BudgetError):
                self._runner.attempt(partial(self._cache.pack, entry))
            return
        self._evictor.spare(entry)
        if self._device.releases_early and self.schedule and ordinal is not None:
            ops = self.schedule.copy_ops.get(ordinal) if entry.action is Action.OFFLOAD else 0
            if ops is not None:
                heapq.heappush(self._releases, (len(self._recording.rows) + ops, ordinal))

    def advance(self) -> None:
        """Does what the plan has for this point of the step."""
        position, releases = len(self._recording.rows), self._releases
        while releases and releases[0][0] <= position:
            if entry := self._entries[heapq.heappop(releases)[1]]():
                self._evictor.release(entry)
        self.next_work_at = releases[0][0] if releases else math.inf
        if self._is_in_backward and not self._is_fetch_blocked:
            self._prefetch(position)

    def on_unpack(self, ordinal: int | None) -> None:
        """To be called before the unpack is recorded."""
        if not self._is_in_backward and self._playbook.kind_that_covers(self._recording):
            self._skimming.begin_backward()
        self._is_in_backward, self._is_fetch_blocked = True, False
        if self._kind and ordinal is not None and ordinal not in self._recording.unpacked_at:
            traced_at = self._kind.recording.unpacked_at.get(ordinal)
            if traced_at is not None:
                self._trace_offset = traced_at - len(self._recording.rows)
        self.next_work_at = 0

    def _prefetch(self, position: int) -> None:
        fetches = self.schedule.fetches if self.schedule else ()
        while self._trace_offset is not None and self._next_fetch < len(fetches):
            traced_at, ordinal = fetches[self._next_fetch]
            if traced_at - self._trace_offset > position:
                self.next_work_at = min(self.next_work_at, traced_at - self._trace_offset)
                break
            entry = self._entries[ordinal]() if ordinal < len(self._entries) else None
            if entry and not self._fetch_as_planned(entry):
                # Looking for a range is slow, and little is freed before the next unpack.
                self._is_fetch_blocked = self._device.releases_early
                self.next_work_at = self.next_work_at if self._is_fetch_blocked else position
                return
            self._next_fetch += 1
        if self._evictor.unplanned_offloads:
            self._read_ahead()

    def _fetch_as_planned(self, entry: Entry) -> bool:
        entry.is_expendable = False
        self._cache.start_fetch(entry, self._runner.allocate_ahead)
        return entry.storage is not None or not entry.spill

    def _read_ahead(self) -> None:
        """Backward reads roughly in reverse, so fetch the most recently used into room that no op needs."""
        offloads = self._evictor.unplanned_offloads
        if len(offloads) != self._sorted_offloads:
            offloads.sort(key=lambda reference: entry.last_used if (entry := reference()) else 0)
        while offloads:
            entry = offloads[-1]()
            if entry and entry.storage is None and entry.spill:
                if self._device.free_bytes() < entry.version.size_bytes + self._runner.largest_op_bytes:
                    break
                self._cache.start_fetch(entry, self._runner.allocate_ahead)
            offloads.pop()
        self._sorted_offloads = len(offloads)
