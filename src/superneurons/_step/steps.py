"""Finds where steps begin and end, and passes what happens in one to its recording and its follower.

A step begins when autograd saves a tensor. It ends with the backward pass that uses most of what it saved.
"""

from superneurons._memory.memory import Memory
from superneurons._memory.records import Entry
from superneurons._memory.shortage import explain_thrashing
from superneurons._ops.op import Op
from superneurons._plan.simulator import MAX_REPLAYS_PER_OP
from superneurons._step.follower import Follower
from superneurons._step.known_steps import KnownSteps, StepKind
from superneurons._step.mode import Mode, Modes
from superneurons._step.recorder import Recording
from superneurons._step.unwatched import Unwatched

_MAX_OPS = 500_000
"""Past this, what is being recorded is taken to be a loop that never runs backward."""

_PATIENCE_SECONDS = 5.0


class Steps:
    def __init__(self, memory: Memory, *, may_recompute: bool) -> None:
        self._memory = memory
        self._tracker, self._cache, self._tally = memory.tracker, memory.cache, memory.tally
        self.modes = Modes()
        self.unwatched = Unwatched(memory, self.modes)
        self.known = KnownSteps(memory, may_recompute)
        self.recording: Recording | None = None
        self.follower: Follower | None = None
        self._replays_before = (0, 0.0)
        self._reclaims_before = 0

    def catch_up(self) -> None:
        """Takes note of what has been freed since the last event, and starts the copies that are due."""
        self.collect()
        recording, follower = self.recording, self.follower
        if not recording or not follower:
            return
        if 2 * recording.abandoned > len(recording.saved) or len(recording.rows) > _MAX_OPS:
            self.close()
            return
        for entry in recording.poll_releases(self._cache.is_idle):
            follower.moves.on_release(entry)
        follower.moves.advance()

    def skip_op(self, follower: Follower, op: Op) -> int | None:
        """Returns the most that it may allocate, if that is known."""
        recording = self.recording
        if recording and len(recording.rows) >= min(follower.moves.next_work_at, _MAX_OPS):
            with self._memory.lock:
                self.catch_up()
        return follower.skip(op)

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
            recording = Recording(self._memory.device.guess_bytes_per_second)
            self.follower = Follower(self._memory, recording, self.known, self.modes)
            self._replays_before = (self._tally.replayed_ops, self._tally.replay_seconds)
            self.recording = recording

    def on_save(self, entry: Entry) -> None:
        assert self.recording
        assert self.follower
        if (ordinal := self.recording.add_save(entry)) is not None:
            self.follower.on_save(entry, ordinal)

    def on_unpack(self, entry: Entry) -> None:
        if self.recording and self.follower:
            self.follower.on_unpack(self.recording.ordinal(entry.version))
            self.recording.add_unpack(entry.version)
            self._check_for_thrashing(self.recording)

    def _check_for_thrashing(self, recording: Recording) -> None:
        ops, seconds = self._replays_before
        replays = self._tally.replayed_ops - ops
        if (
            replays > MAX_REPLAYS_PER_OP * len(recording.rows)
            and self._tally.replay_seconds - seconds > _PATIENCE_SECONDS
        ):
            raise explain_thrashing(self._memory.device, replays, sum(recording.saved_sizes()))

    def on_backward_end(self) -> None:
        unwatched, reclaims = self.unwatched, self._memory.runner.reclaims
        was_watched = not unwatched.is_blind and not self.modes.has_missed_writes
        if kind := self._end_step(was_watched=was_watched):
            has_fitted = reclaims == self._reclaims_before and not kind.followed
            self._reclaims_before = reclaims
            unwatched.after_step(kind.peak_bytes if has_fitted else None)
        elif not was_watched and unwatched.saved_bytes:
            self._tally.steps += 1
        unwatched.after_backward(is_between_steps=self.recording is None)

    def _end_step(self, *, was_watched: bool) -> StepKind | None:
        """If this backward pass ends a step. Returns the step's kind, if that can be told."""
        self.collect()
        recording, follower, modes = self.recording, self.follower, self.modes
        if not recording or not follower:
            return None
        if 2 * (len(recording.unpacked_at) + recording.abandoned) <= len(recording.saved):
            return None
        repeated = follower.repeated_kind()
        modes.steady.count(went_well=repeated is not None)
        modes.watchful_steps = max(modes.watchful_steps - 1, 0)
        if follower.began_sparse and not repeated:
            modes.steady.regret()
        self.close()  # first, so that after a Ctrl-C nothing is added to a recording that was learned
        if not was_watched:
            return None
        self._tally.steps += 1
        self._tally.planned_steps += follower.schedule is not None
        if kind := repeated if follower.began_sparse else self.known.kind_that_covers(recording):
            self.known.add_sighting(kind)
        elif follower.began_sparse:
            return None
        elif recording.is_whole:
            kind = self.known.learn(recording)
        else:
            modes.note_missed_lesson()
            return None
        self._note_what_was_held(kind, follower, is_new=kind.recording is recording)
        return kind

    def _note_what_was_held(self, kind: StepKind, follower: Follower, *, is_new: bool) -> None:
        device = self._memory.device
        kind.held_bytes = device.room_bytes() - follower.room_bytes
        if not is_new:
            kind.followed = follower.schedule
        elif device.has_hard_limit:
            # A first step also loads libraries' code and fills their buffers, and those stay.
            # Under the system's allocator they can't be told from freed memory that it keeps.
            kind.held_bytes = max(kind.held_bytes, device.used_bytes() - kind.lasting_bytes)

    def abandon(self) -> None:
        """After an error or a Ctrl-C, which may have left the recording half written."""
        with self._memory.lock:
            self.close()
            if self.modes.current is not Mode.UNWATCHED:
                self.modes.change(Mode.RECOVERING, "an error or Ctrl-C ended the step")

    def close(self) -> None:
        self.recording = self.follower = None
        self._memory.evictor.reset()
        self._tracker.cut_recipes()
        self._memory.device.finish_step()
