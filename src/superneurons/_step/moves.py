"""Carries out a plan as its step goes by: copies out, releases and prefetches."""

import contextlib
import heapq
import math
import weakref
from functools import partial

from superneurons._base.errors import BudgetError
from superneurons._memory.memory import Memory
from superneurons._memory.records import Entry
from superneurons._plan.plan import Action
from superneurons._step.known_steps import Schedule
from superneurons._step.recorder import Recording


class Moves:
    def __init__(self, memory: Memory, recording: Recording) -> None:
        self._device, self._cache = memory.device, memory.cache
        self._evictor, self._runner = memory.evictor, memory.runner
        self._recording = recording
        self._schedule: Schedule | None = None
        self._entries: list[weakref.ref[Entry]] = []
        """By ordinal."""
        self._releases: list[tuple[int, int]] = []
        """A heap of positions, each with the ordinal of what is let go there."""
        self._next_fetch = 0
        self._trace_offset: int | None = None  # from positions in this step to those in the trace
        self._may_fetch = False
        self._sorted_offloads = 0
        self.next_work_at = math.inf
        """The position before which `advance` has nothing to do."""

    def follow(self, schedule: Schedule | None) -> None:
        self._schedule, self._next_fetch, self._trace_offset = schedule, 0, None
        self._evictor.is_paging_planned = bool(schedule and schedule.strategy.pages)

    def on_save(self, entry: Entry) -> None:
        entry.action = self._schedule.actions.get(len(self._entries)) if self._schedule else None
        self._entries.append(weakref.ref(entry))

    def on_release(self, entry: Entry) -> None:
        """Only autograd holds it now."""
        ordinal = self._recording.ordinal(entry.version)
        if not entry.action or ordinal in self._recording.unpacked_at:
            return
        if entry.action is Action.PACK:
            with contextlib.suppress(BudgetError):
                self._runner.attempt(partial(self._cache.pack, entry))
            return
        self._evictor.spare(entry)
        if self._device.releases_early and self._schedule and ordinal is not None:
            ops = self._schedule.copy_ops.get(ordinal) if entry.action is Action.OFFLOAD else 0
            if ops is not None:
                heapq.heappush(self._releases, (len(self._recording.rows) + ops, ordinal))

    def on_unpack(self, traced_at: int | None) -> None:
        """`traced_at` is where the trace has this unpack, if it has."""
        if traced_at is not None:
            self._trace_offset = traced_at - len(self._recording.rows)
        self._may_fetch, self.next_work_at = True, 0

    def advance(self) -> None:
        """Does what the plan has for this point of the step."""
        position, releases = len(self._recording.rows), self._releases
        while releases and releases[0][0] <= position:
            if entry := self._entries[heapq.heappop(releases)[1]]():
                self._evictor.release(entry)
        next_fetch_at = self._prefetch(position) if self._may_fetch else math.inf
        self.next_work_at = min(releases[0][0], next_fetch_at) if releases else next_fetch_at

    def _prefetch(self, position: int) -> float:
        """Returns the position at which to look again."""
        fetches, due_at = self._schedule.fetches if self._schedule else (), math.inf
        while self._trace_offset is not None and self._next_fetch < len(fetches):
            traced_at, ordinal = fetches[self._next_fetch]
            if traced_at - self._trace_offset > position:
                due_at = traced_at - self._trace_offset
                break
            entry = self._entries[ordinal]() if ordinal < len(self._entries) else None
            if entry and not self._fetch_as_planned(entry):
                # Where room means a range, looking for one is slow, so that waits for the next unpack.
                self._may_fetch = not self._device.releases_early
                return position if self._may_fetch else math.inf
            self._next_fetch += 1
        if self._evictor.unplanned_offloads:
            self._read_ahead()
        return due_at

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
