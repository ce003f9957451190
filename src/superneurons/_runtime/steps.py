"""Finds where steps begin and end, and passes what happens in one to its recording and its executor.

A step begins when autograd saves a tensor. It ends with the backward pass that uses most of what it saved.
"""

import threading
from collections.abc import Callable

from superneurons._devices.base import Device
from superneurons._planning.simulator import MAX_REPLAYS_PER_OP
from superneurons._reporting.tally import Tally
from superneurons._runtime.cache import TensorCache
from superneurons._runtime.eviction import Evictor
from superneurons._runtime.executor import Executor
from superneurons._runtime.playbook import Playbook, StepKind
from superneurons._runtime.recorder import Recording
from superneurons._runtime.records import Entry
from superneurons._runtime.shortage import explain_thrashing
from superneurons._runtime.skimming import Skimming
from superneurons._runtime.tracker import Tracker

_MAX_OPS = 500_000
"""Past this, what is being recorded is taken to be a loop that never runs backward."""

_PATIENCE_SECONDS = 5.0


class Steps:
    def __init__(
        self,
        device: Device,
        tracker: Tracker,
        cache: TensorCache,
        evictor: Evictor,
        playbook: Playbook,
        skimming: Skimming,
        tally: Tally,
        lock: threading.RLock,
        make_executor: Callable[[Recording], Executor],
    ) -> None:
        self._device = device
        self._tracker = tracker
        self._cache = cache
        self._evictor = evictor
        self._playbook = playbook
        self._skimming = skimming
        self._tally = tally
        self._lock = lock
        self._make_executor = make_executor
        self.recording: Recording | None = None
        self._executor: Executor | None = None
        self._replays_before = (0, 0.0)

    def catch_up(self) -> None:
        """Takes note of what has been freed since the last event, and starts the copies that are due."""
        self.collect()
        recording, executor = self.recording, self._executor
        if not recording or not executor:
            return
        if 2 * recording.abandoned > len(recording.saved) or len(recording.rows) > _MAX_OPS:
            self.close()
            return
        for entry in recording.poll_releases(self._cache.is_idle):
            executor.on_release(entry)
        executor.advance()

    def on_skipped_op(self) -> None:
        recording, executor = self.recording, self._executor
        if recording and executor:
            if len(recording.rows) >= min(executor.next_work_at, _MAX_OPS):
                with self._lock:
                    self.catch_up()
            recording.add_skipped_op()

    def collect(self) -> None:
        recording = self.recording
        if self._tracker.deaths:
            for version in self._tracker.collect():
                if recording:
                    recording.add_release(version)
        if self._cache.deaths:
            for version in self._cache.collect():
                if recording:
                    recording.add_entry_death(version)

    def open(self) -> None:
        if self.recording is None:
            recording = Recording(self._device.guess_bytes_per_second)
            self._executor = self._make_executor(recording)
            self._replays_before = (self._tally.replayed_ops, self._tally.replay_seconds)
            self.recording = recording

    def on_save(self, entry: Entry) -> None:
        assert self.recording
        assert self._executor
        if (ordinal := self.recording.add_save(entry)) is not None:
            self._executor.on_save(entry, ordinal)

    def on_unpack(self, entry: Entry) -> None:
        if self.recording and self._executor:
            self._executor.on_unpack(self.recording.ordinal(entry.version))
            self.recording.add_unpack(entry.version)
            self._check_for_thrashing(self.recording)

    def _check_for_thrashing(self, recording: Recording) -> None:
        ops, seconds = self._replays_before
        replays = self._tally.replayed_ops - ops
        if (
            replays > MAX_REPLAYS_PER_OP * len(recording.rows)
            and self._tally.replay_seconds - seconds > _PATIENCE_SECONDS
        ):
            raise explain_thrashing(self._device, replays, sum(recording.saved_sizes()))

    def on_backward_end(self, *, was_seen_whole: bool) -> StepKind | None:
        """Returns the kind of step that this ends, if one can be learned from."""
        self.collect()
        recording, executor, device = self.recording, self._executor, self._device
        if not recording or not executor:
            return None
        if 2 * (len(recording.unpacked_at) + recording.abandoned) <= len(recording.saved):
            return None
        repeated, was_skimmed = executor.repeated_kind(), self._skimming.has_begun
        self._skimming.count_step(was_steady=repeated is not None)
        self.close()  # first, so that after a Ctrl-C nothing is added to a recording that was learned
        if not was_seen_whole:
            return None
        self._tally.steps += 1
        self._tally.planned_steps += executor.schedule is not None
        if kind := repeated if was_skimmed else self._playbook.kind_that_covers(recording):
            self._playbook.add_sighting(kind)
        elif was_skimmed:
            return None
        elif recording.is_whole:
            kind = self._playbook.learn(recording)
        else:
            self._skimming.note_missed_lesson()
            return None
        kind.held_bytes = device.budget_bytes - device.margin_bytes(device.budget_bytes) - executor.room_bytes
        if kind.recording is not recording:
            kind.followed = executor.schedule
        elif device.has_hard_limit:
            # A first step also loads libraries' code and fills their buffers, and those stay.
            # Under the system's allocator they can't be told from freed memory that it keeps.
            kind.held_bytes = max(kind.held_bytes, device.used_bytes() - kind.lasting_bytes)
        return kind

    def abandon(self) -> None:
        """After an error or a Ctrl-C, which may have left the recording half written."""
        with self._lock:
            self.close()

    def close(self) -> None:
        self.recording = None
        self._skimming.close()
        self._executor = None
        self._evictor.reset()
        self.cut_recipes()
        self._device.finish_step()

    def cut_recipes(self) -> None:
        """A running total or a carried state would otherwise keep every call that ever led to it."""
        for version in self._tracker.versions():
            if version.call and not version.live_entry() and (storage := version.live_storage()) is not None:
                self._tracker.succeed(version, storage, version.op_name)
