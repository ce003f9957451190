"""Finds where steps begin and end, and passes their ticks to the recording, the follower and the plan.

A step begins when autograd saves a tensor. Its backward pass is the one that reads most of what it saved,
and its update is whatever comes from there to the next step.
"""

import weakref
from functools import partial

from superneurons._backends import reserves
from superneurons._base.places import current_place
from superneurons._memory.memory import Memory
from superneurons._memory.records import Entry
from superneurons._memory.saved import Saved
from superneurons._memory.shortage import explain_thrashing
from superneurons._plan.simulator import MAX_REPLAYS_PER_OP
from superneurons._step.follower import Follower
from superneurons._step.known_steps import KnownSteps, Planned, StepKind
from superneurons._step.mode import Mode, Modes
from superneurons._step.moves import Moves
from superneurons._step.recorder import Recording
from superneurons._step.unwatched import Unwatched
from superneurons._step.watch import Watch
from superneurons._step.weights import Weights
from superneurons._variants.early_update import EarlyUpdate

_MAX_OPS = 500_000
"""Past this, what is being recorded is taken to be a loop that never runs backward."""
_LEAST_UPDATE_OPS, _UPDATE_OPS_PER_OP = 1000, 4
"""An update is recorded up to this length. What goes on for longer is generation or validation."""
_MAX_WAITS_FOR_UPDATE = 64
"""How many steps' ends are recorded in search of an update. With accumulation, most have none."""
_OPS_PER_SAVE = 4
_PATIENCE_SECONDS = 5.0


class Steps:
    def __init__(self, memory: Memory, *, may_recompute: bool, may_update_early: bool) -> None:
        self._memory, self._store, self._tally = memory, memory.store, memory.tally
        self._encoder = memory.encoder
        self.modes = Modes()
        self.unwatched = Unwatched(memory, self.modes)
        self.known = KnownSteps(
            memory.device, memory.tiers, may_recompute=may_recompute, may_page=memory.pager.is_enabled
        )
        self.early_update = EarlyUpdate(
            memory.device, memory.pager, memory.tally, self._forget_update, is_wanted=may_update_early
        )
        self.watch = Watch(memory)
        self.weights = Weights(memory.device, memory.store.tracker)
        self.follower: Follower | None = None
        self.recording: Recording | None = None
        """The recording of the step or of its update, if ops are being written down."""
        self._update_moves: Moves | None = None
        self._most_rows = _MAX_OPS
        self._waits_for_update = 0
        self._replays_before = (0, 0.0)
        self._reclaims_before = 0

    def collect(self) -> None:
        """Takes note of what has been freed since the last event."""
        store, recording = self._store, self.recording
        if store.tracker.deaths:
            for version in store.tracker.collect():
                if recording:
                    recording.add_release(version)
        if store.table.deaths:
            for version in store.table.collect():
                if recording:
                    recording.add_entry_death(version)
        if recording and len(recording.rows) > self._most_rows:
            self.close()

    # Ticks

    def on_save(self, saved: Saved, size_bytes: int) -> None:
        store, follower = self._store, self.follower
        if follower is None or (follower.deaths and follower.was_abandoned) or len(follower.saves) > _MAX_OPS:
            follower = self._begin_step()
        saved.clock = store.clock = store.clock + 1
        is_touched = follower.on_save(saved, size_bytes)
        if not saved.number:
            self._watch_as_the_mode_says(follower)
        if follower.departure:
            self._check_for_trouble(follower)
        if self._encoder:
            has_plan = follower.moves is not None and not follower.departure
            self._encoder.on_save(saved, size_bytes, has_plan=has_plan)
        if self.recording:
            self._record_save(self.recording, saved)
        elif is_touched or self.modes.current is not Mode.SPARSE:
            self._memory.saved.hold(saved)
        else:
            saved.leave_with_autograd()
            self._memory.saved.listed.append(weakref.ref(saved))
        if (moves := follower.moves) and (tick := moves.save_ticks.get(saved.number)) is not None:
            self._reach(follower, moves, tick)
            self.begin_stretch(tick)
            self.watch.apply()

    def _record_save(self, recording: Recording, saved: Saved) -> None:
        store = self._store
        self.collect()
        recording.poll_releases(store.is_idle)
        if not store.tracker.find(storage := saved.tensor.untyped_storage()):
            recording.add_unseen_result(store.tracker.adopt(storage))
        recording.add_save(self._memory.saved.hold(saved), saved.number)
        saved.place = current_place()

    def on_load(self, saved: Saved) -> int | None:
        """Returns its tick, if the plan has one. The stretch begins once the tensor is back."""
        self._store.clock += 1
        if (follower := self.follower) is None:
            self.collect()
            return None
        is_ours = saved.step is follower.token
        if is_first := is_ours and not saved.was_loaded:
            if not follower.loads:
                self._begin_backward(follower)
            saved.was_loaded = True
            follower.loads += 1
        if (recording := self.recording) and saved.entry:
            self.collect()
            recording.poll_releases(self._store.is_idle)
            recording.place = saved.place or recording.place
            if self._encoder:
                recording.add_encodable(saved.entry, self._encoder.describe)
            recording.add_load(saved.entry.version, saved.number if is_first else None)
        tick = None
        if not is_first:
            self.watch.look_closely()
        elif (moves := follower.moves) and (tick := moves.load_ticks.get(saved.number)) is not None:
            self._reach(follower, moves, tick)
        if self._memory.reclaimer.unplanned.offloads:
            self._memory.executor.prefetch_unplanned()
        return tick

    def on_use(self, used: list[Entry]) -> None:
        moves = self.follower.moves if self.follower else self._update_moves
        if moves and self._memory.pager.trusts_copies and (tick := moves.tick_of_use(used)) is not None:
            moves.reach(tick)
            self.begin_stretch(tick)

    def _reach(self, follower: Follower, moves: Moves, tick: int) -> None:
        self.collect()
        self._check_for_trouble(follower)
        moves.reach(tick)

    def begin_stretch(self, tick: int) -> None:
        moves = self.follower.moves if self.follower else None
        if moves and not self.recording and self.modes.current is not Mode.RECOVERING:
            self.watch.begin_stretch(moves.planned, tick)

    # Beginning

    def _begin_step(self) -> Follower:
        self.collect()
        self.close()
        memory, known = self._memory, self.known
        memory.reclaimer.begin_step()
        if self._encoder:
            self._encoder.begin_step()
        self._replays_before = (self._tally.replayed_ops, self._tally.replay_seconds)
        memory.pager.begin_step()
        memory.device.begin_step()
        room_bytes = memory.device.free_bytes()
        if memory.pager.is_active and not self.modes.has_missed_writes and (kind := known.expect()):
            known.check_state(kind)
            room_bytes -= known.away_bytes(kind)
        make_moves = partial(_make_moves, memory, self.weights)
        self.follower = Follower(
            known, self.modes, memory.tiers, memory.reclaimer.unplanned, make_moves, room_bytes
        )
        return self.follower

    def _watch_as_the_mode_says(self, follower: Follower) -> None:
        if follower.began_sparse:
            self.watch.begin_sparse(may_turn_off=not self.early_update.has_to_see_every_op)
        elif not self.modes.has_missed_writes:
            self.recording, self._most_rows = Recording(self._memory.device.guess_bytes_per_second), _MAX_OPS

    def _check_for_trouble(self, follower: Follower) -> None:
        if self.modes.current is Mode.SPARSE and (trouble := follower.trouble()):
            self.modes.change(Mode.RECOVERING, trouble)
            self.watch.watch_all()
            self._memory.saved.hold_listed()

    def _begin_backward(self, follower: Follower) -> None:
        modes = self.modes
        follower.begin_backward()
        if modes.current not in (Mode.RECORDING, Mode.FOLLOWING):
            return
        if (
            self.known.kind_that_covers(tuple(follower.saves), sum(follower.sizes))
            and not modes.watchful_steps
        ):
            modes.change(Mode.FOLLOWING, "forward was that of a known step")
            self.recording = None
        else:
            modes.change(Mode.RECORDING, follower.departure or "the step isn't a known one")

    def check_for_thrashing(self) -> None:
        if (follower := self.follower) is None:
            return
        ops, seconds = self._replays_before
        replays = self._tally.replayed_ops - ops
        if (
            replays > MAX_REPLAYS_PER_OP * _OPS_PER_SAVE * len(follower.saves)
            and self._tally.replay_seconds - seconds > _PATIENCE_SECONDS
        ):
            raise explain_thrashing(self._memory.device, replays, sum(follower.sizes))

    # Ending

    def on_backward_end(self) -> None:
        self.collect()
        unwatched, follower, kind = self.unwatched, self.follower, None
        was_watched = not unwatched.is_skipping_ops and not self.modes.has_missed_writes
        if has_ended := follower is not None and follower.is_mostly_read:
            assert follower
            kind = self._end_step(follower, was_watched=was_watched)
        if kind:
            reclaims_before, self._reclaims_before = self._reclaims_before, self._memory.reclaimer.reclaims
            has_fitted = reclaims_before == self._reclaims_before and not kind.followed
            has_fitted = has_fitted and not self.early_update.has_to_see_every_op
            unwatched.after_step(kind.peak_bytes if has_fitted else None)
        elif not was_watched and unwatched.saved_bytes:
            self._tally.steps += 1
        unwatched.after_backward(is_between_steps=self.follower is None)
        if follower and has_ended and self.modes.current is not Mode.UNWATCHED:
            self._begin_update(follower)

    def _end_step(self, follower: Follower, *, was_watched: bool) -> StepKind | None:
        """Returns the step's kind, if that can be told."""
        recording, modes = self.recording, self.modes
        repeated = follower.repeated_kind()
        modes.steady.count(went_well=repeated is not None)
        modes.watchful_steps = max(modes.watchful_steps - 1, 0)
        if follower.began_sparse and not repeated:
            modes.steady.back_off()
        self.weights.end_step(recording)
        self.close()  # first, so that after a Ctrl-C nothing is added to a recording that was learned
        if not was_watched:
            return None
        self._tally.steps += 1
        self._tally.planned_steps += follower.planned is not None
        saves = tuple(follower.saves)
        if (
            kind := repeated
            if follower.began_sparse
            else self.known.kind_that_covers(saves, sum(follower.sizes))
        ):
            self.known.add_sighting(kind)
            kind.followed = follower.planned
        elif recording:
            kind = self.known.learn(recording, saves, follower.sizes)
            self._waits_for_update = _MAX_WAITS_FOR_UPDATE
        else:
            if not follower.began_sparse:
                modes.record_next_steps()
            return None
        device = self._memory.device
        kind.held_bytes = device.room_bytes() - follower.room_bytes
        if follower.planned:
            unplanned = self._memory.reclaimer.unplanned
            # Earlier steps are still moving the optimizer's new state into place.
            displaced_bytes = unplanned.displaced_bytes if follower.began_sparse else 0
            kind.hole_bytes = reserves.hole_bytes(
                kind.hole_bytes, unplanned.cleared_bytes, displaced_bytes, device.room_bytes()
            )
        if kind.recording is recording:
            # A first step also loads libraries' code and fills their buffers, and those stay.
            kind.held_bytes = max(kind.held_bytes, device.live_bytes() - kind.lasting_bytes)
        return kind

    def _begin_update(self, follower: Follower) -> None:
        if follower.moves and follower.moves.planned.plan.pages:
            self._update_moves = follower.moves
            follower.moves.begin_update()
        self.known.plan_what_was_put_off()
        if self._waits_for_update:
            self._waits_for_update -= 1
            self.recording = Recording(self._memory.device.guess_bytes_per_second, is_update=True)
            self._most_rows = _LEAST_UPDATE_OPS + _UPDATE_OPS_PER_OP * _OPS_PER_SAVE * len(follower.saves)

    def _forget_update(self) -> None:
        self.recording = None
        self.known.forget_update()

    def abandon(self) -> None:
        """Ends the step after an error or a Ctrl-C, which may have left the recording half written."""
        with self._memory.lock:
            self.recording = None
            self.close()
            if self.modes.current is not Mode.UNWATCHED:
                self.modes.change(Mode.RECOVERING, "an error or Ctrl-C ended the step")

    def close(self) -> None:
        """Ends the step or the update that is under way."""
        recording, was_in_step = self.recording, self.follower is not None
        self.recording = self.follower = self._update_moves = None
        self.watch.watch_all()
        self.weights.forget()
        if recording and recording.is_update:
            self.known.learn_update(recording)
            self._waits_for_update *= not recording.updating_ops
        if was_in_step:
            self._store.end_step()
            self._store.tracker.cut_recipes()
            self._memory.device.finish_step()


def _make_moves(
    memory: Memory, weights: Weights, planned: Planned, kind: StepKind, saves: list[weakref.ref[Saved]]
) -> Moves:
    def find(value: int) -> Entry | None:
        if name := planned.names.get(value):
            storage = weights.storage_of(name)
            return None if storage is None else memory.store.table.page_of(storage, name.origin)
        entry = None
        for number in kind.saves_of.get(value, ()):
            if number < len(saves) and (saved := saves[number]()):
                entry = memory.saved.hold(saved)
        return entry

    if planned.plan.pages:
        memory.pager.activate()
    return Moves(memory.executor, planned, find, len(kind.recording.rows))
