"""Finds where steps begin and end, and passes their ticks to the recording, the follower and the plan.

A step begins when autograd saves a tensor. Its backward pass is the one that reads most of what it saved,
and its update is whatever comes from there to the next step. A step that has a recording is being learned.
Any other follows the plan of the known step that it resembles.
"""

import weakref
from contextlib import ExitStack
from functools import partial

from superneurons._backends import reserves
from superneurons._base.collector import collect_now, collect_rarely
from superneurons._base.log import logger
from superneurons._base.places import current_place
from superneurons._base.slots import core_slots
from superneurons._memory.codecs.packing import packing_of
from superneurons._memory.memory import Memory
from superneurons._memory.records import Entry, Name, Saved
from superneurons._plan.simulator import MAX_REPLAYS_PER_OP
from superneurons._plan.trace import Event
from superneurons._step import bundles
from superneurons._step.checkpoints import Checkpoints
from superneurons._step.follower import Follower
from superneurons._step.known_steps import KnownSteps, Planned, StepKind
from superneurons._step.moves import Moves
from superneurons._step.recorder import Recording
from superneurons._step.weights import Weights
from superneurons._step.workload import Workload
from superneurons._variants.early_update import EarlyUpdate

MAX_OPS = 500_000
"""Past this, a step is taken to be a loop that never runs backward."""
_OPS_BETWEEN_CUTS = 4096
"""Between steps, recipes are cut after so many ops, or a running total would keep them all."""
_SETTLING_SIGHTINGS = 3
_LEAST_UPDATE_OPS, _UPDATE_OPS_PER_OP = 1000, 4
"""An update is recorded up to this length. What goes on for longer is generation or validation."""
_MAX_WAITS_FOR_UPDATE = 64
"""So many steps' ends are recorded in search of an update. With accumulation, most have none."""
_OPS_PER_SAVE = 4
_PATIENCE_SECONDS = 5.0


class Steps:
    __slots__ = core_slots(
        "follower", "recording", "sees_every_save", "reclaimer", "most_replayed_ops", "streak_saves"
    )

    def __init__(
        self, memory: Memory, *, may_recompute: bool, may_update_early: bool, may_fold: bool
    ) -> None:
        self._memory, self._store, self._tally = memory, memory.store, memory.tally
        self.encoder, self.reclaimer, self.executor = memory.encoder, memory.reclaimer, memory.executor
        self._may_recompute = may_recompute
        self.known = KnownSteps(
            memory.device,
            memory.tiers,
            memory.store.core,
            may_recompute=may_recompute,
            may_page=memory.pager.is_enabled,
        )
        self.workload = Workload(memory, self.known)
        self.early_update = EarlyUpdate(
            memory.device, memory.pager, memory.tally, self._forget_update, is_wanted=may_update_early
        )
        self.weights = Weights(memory.device, memory.store.tracker)
        self._checkpoints = Checkpoints(memory.store)
        self.sees_every_save = False
        """It says whether the core has to hand over even the saves that go as the tape says."""
        self.streak_saves = bundles.STREAK_SAVES * may_fold
        """With zero, nothing is folded, because Python has to see each op or each save."""
        self.follower: Follower | None = None
        self.recording: Recording | None = None
        """It is of the step or of its update, if ops are being written down."""
        self.next_cut = _OPS_BETWEEN_CUTS
        """Recipes are next cut when the store's clock gets so far."""
        self.most_replayed_ops = 0
        """Once the run has replayed more ops than this, the step may be thrashing."""
        self._update_moves: Moves | None = None
        self.rare_collections = ExitStack()
        self._most_rows = MAX_OPS
        self._waits_for_update = self._plans_before = 0
        self._replays_before = (0, 0.0)
        self._was_slicing, self._sliced_before = False, 0

    @property
    def has_been_short(self) -> bool:
        """Says whether anything has had to be evicted so far, with a plan or without one."""
        return self._tally.planned_steps > 0 or self.reclaimer.has_been_short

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

    def cut_recipes(self) -> None:
        self._store.tracker.cut_recipes()
        self.next_cut = self._store.clock + _OPS_BETWEEN_CUTS

    # Ticks

    def on_save(self, saved: Saved) -> None:
        store, follower, tensor = self._store, self.follower, saved.tensor
        if follower is None or follower.was_abandoned or len(follower.saves) > MAX_OPS:
            follower = self._begin_step()
        store.counter[0] += 1
        follower.on_save(saved)
        if not saved.number and (reason := self.known.why_record(follower.kind, follower.scale)):
            logger.debug("Step %d is recorded, since %s", self._tally.steps + 1, reason)
            self._begin_recording(MAX_OPS, is_update=False)
            self._checkpoints.recording = self.recording
        if self.encoder:
            self.encoder.on_save(saved, tensor.nbytes, has_plan=follower.moves is not None)
        self.collect()
        if recording := self.recording:
            recording.poll_releases(store.is_idle)
            if not store.tracker.find(storage := tensor.untyped_storage()):
                recording.add_unseen_result(store.tracker.adopt(storage))
        elif follower.kind:
            saved.origin = follower.kind.origins[saved.number]
        self._spare_the_core(follower, is_first=not saved.number)
        entry = store.core.hold(store, saved)
        if self.encoder:
            entry.saves = [*(entry.saves or ()), weakref.ref(saved)]
        if recording:
            recording.add_save(entry, saved.number, packing_of(store.core, entry.version))
            saved.place = current_place()
        is_unplanned = not follower.moves and not follower.loads
        if must_guess := is_unplanned and self._may_recompute and not self._memory.tiers.could_take(1):
            self._checkpoints.guess(saved, entry.version.call)
        self.sees_every_save = bool(recording or self.encoder or must_guess)
        follower.reach(saved, Event.SAVE)

    def on_bundle(self, saved: Saved, other_seconds: float, ended: tuple[int, int] | None) -> None:
        store = self._store
        store.counter[0] += 1
        self.collect()
        if (follower := self.follower) is None:
            saved.step = self  # Another thread's backward has ended the step.
        else:
            follower.on_bundle(saved, ended)
            # A loop can outgrow its trace without leaving the tape, and the tiers may not take the rest.
            store.records_calls |= not follower.kind or follower.saved_bytes > follower.kind.saved_bytes
        entry = store.core.hold(store, saved)
        if recording := self.recording:
            recording.poll_releases(store.is_idle)
            saved.place = recording.place = current_place()
            call = entry.version.call
            recording.add_small_ops(other_seconds)
            reads, cost = (call.inputs, call.cost) if call else ([], None)
            recording.add_op(entry.version.op_name, reads, [entry.version], cost, call is not None)
            recording.add_save(entry, saved.number, None)
        if follower:
            follower.reach(saved, Event.SAVE)

    def _spare_the_core(self, follower: Follower, *, is_first: bool) -> None:
        """Has the core leave out what a step's plan doesn't need, if offloading could make up for that."""
        store, kind, moves = self._store, follower.kind, follower.moves
        plan = moves.planned.plan if moves and not self.recording and not self.encoder else None
        if not (plan and kind and self._memory.tiers.could_take(int(kind.saved_bytes * follower.scale))):
            plan = None
        store.records_calls = not plan or plan.needs_calls or (store.records_calls and not is_first)
        if store.expects_to_fit and (not plan or plan.instructions):
            store.hold_all()
        if is_first and plan and not store.records_calls:
            store.expects_to_fit = not plan.instructions
            self.cut_recipes()  # While there is none, the core needn't look at writes.

    def on_load(self, saved: Saved) -> None:
        self._store.counter[0] += 1
        self.collect()
        if (follower := self.follower) is None:
            return
        if is_first := saved.step is follower.token and not saved.was_loaded:
            if not follower.loads:
                self._begin_backward(follower)
            saved.was_loaded = True
            follower.loads += 1
        if (recording := self.recording) and (entry := saved.entry):
            recording.poll_releases(self._store.is_idle)
            recording.place = saved.place or recording.place
            if self.encoder:
                recording.add_encodable(entry, self.encoder.describe)
            recording.add_load(entry.version, saved.number if is_first else None)
        if is_first:
            follower.reach(saved, Event.LOAD)
        if self.reclaimer.unplanned.offloads:
            self.executor.prefetch_unplanned()

    def on_use(self, used: list[Entry]) -> None:
        moves = self.follower.moves if self.follower else self._update_moves
        if moves and (tick := moves.tick_of_use(used)) is not None:
            moves.reach(tick)

    # Beginning

    def _begin_step(self) -> Follower:
        self.collect()
        self.close()
        self.rare_collections = collect_rarely()
        memory, known = self._memory, self.known
        memory.shortages.begin_step()
        self.workload.begin_step()
        self._was_slicing, self._sliced_before = memory.runner.is_slicing, self._tally.sliced_ops
        memory.reclaimer.begin_step()
        if self.encoder:
            self.encoder.begin_step()
        self._replays_before = (self._tally.replayed_ops, self._tally.replay_seconds)
        memory.pager.begin_step()
        memory.device.begin_step()
        room_bytes = memory.device.free_bytes()
        if memory.pager.is_active and (kind := known.expect()):
            known.check_state(kind)
            room_bytes -= known.away_bytes(kind)
        make_moves = partial(_make_moves, memory, self.weights, self._checkpoints)
        self.follower = Follower(known, make_moves, room_bytes)
        return self.follower

    def _begin_recording(self, most_rows: int, *, is_update: bool) -> None:
        bytes_per_second = self._memory.device.guess_bytes_per_second
        self.recording = Recording(bytes_per_second, self._store.table.least_lone_bytes, is_update=is_update)
        self._most_rows = most_rows
        self._memory.device.costs.time_again()

    def _begin_backward(self, follower: Follower) -> None:
        self._checkpoints.release()
        if self.recording:
            self._memory.shortages.end_forward()
        if self.recording and self.known.kind_that_covers(bytes(follower.saves), follower.saved_bytes):
            self.recording = None

    def check_for_thrashing(self) -> None:
        if (follower := self.follower) is None:
            return
        ops, seconds = self._replays_before
        self.most_replayed_ops = ops + MAX_REPLAYS_PER_OP * _OPS_PER_SAVE * (
            len(follower.saves) + follower.bundled_saves
        )
        tally = self._tally
        if tally.replayed_ops > self.most_replayed_ops and tally.replay_seconds - seconds > _PATIENCE_SECONDS:
            raise self._memory.shortages.explain_thrashing(tally.replayed_ops - ops, follower.saved_bytes)

    # Ending

    def on_backward_end(self) -> None:
        self.collect()
        if (follower := self.follower) and follower.is_mostly_read:
            with self.rare_collections.pop_all():
                self._end_step(follower)
                self._begin_update(follower)

    def _end_step(self, follower: Follower) -> None:
        recording, known, saves = self.recording, self.known, bytes(follower.saves)
        self.weights.end_step(recording)
        self.close()  # first, so that after a Ctrl-C nothing is added to a recording that was learned
        self._tally.steps += 1
        if self._tally.steps == _SETTLING_SIGHTINGS:
            collect_now()
        self._tally.planned_steps += follower.planned is not None
        self._tally.settled_steps += not recording and known.plans_made == self._plans_before
        self._plans_before = known.plans_made
        self.workload.end_step(follower, was_recorded=recording is not None)
        if kind := known.kind_that_covers(saves, follower.saved_bytes):
            known.add_sighting(kind)
            kind.followed = follower.planned
        elif recording:
            kind = known.learn(recording, saves, follower.sizes, follower.saved_bytes)
            self._waits_for_update = _MAX_WAITS_FOR_UPDATE
            if self._tally.sliced_ops > self._sliced_before:
                known.note_slicing(kind, is_first=not self._was_slicing)
        else:
            known.add_miss(saves)
            return
        device, unplanned = self._memory.device, self.reclaimer.unplanned
        kind.held_bytes = device.usable_bytes() - follower.room_bytes
        # More room for holes takes a new plan, so it is looked into ever more rarely.
        if follower.planned and kind.affords_holes and kind.sightings.bit_count() == 1:
            # Earlier steps are still moving the optimizer's new state into place.
            displaced_bytes = unplanned.displaced_bytes if kind.sightings > _SETTLING_SIGHTINGS else 0
            wanted_bytes = reserves.hole_bytes(
                unplanned.cleared_bytes, displaced_bytes, device.usable_bytes()
            )
            kind.note_holes(wanted_bytes, follower.room_bytes - follower.planned.room_bytes)
        if kind.recording is recording:
            # A first step also loads libraries' code and fills their buffers, and those stay.
            kind.held_bytes = max(kind.held_bytes, device.live_bytes() - kind.lasting_bytes)

    def _begin_update(self, follower: Follower) -> None:
        if follower.moves and follower.moves.planned.plan.pages:
            self._update_moves = follower.moves
            follower.moves.begin_update()
        self.known.plan_what_was_put_off()
        if self._waits_for_update:
            self._waits_for_update -= 1
            most_rows = _LEAST_UPDATE_OPS + _UPDATE_OPS_PER_OP * _OPS_PER_SAVE * len(follower.saves)
            self._begin_recording(most_rows, is_update=True)

    def leave_plan(self) -> None:
        """Has the rest of this update do without its plan."""
        self._update_moves = None

    def _forget_update(self) -> None:
        self.recording = None
        self.known.forget_update()

    def abandon(self) -> None:
        """Ends the step after an error or a Ctrl-C, which may have left the recording half written."""
        with self._memory.lock:
            self.recording = None
            self.close()

    def close(self) -> None:
        """Ends the step or the update that is under way."""
        recording, was_in_step = self.recording, self.follower is not None
        self.recording = self.follower = self._update_moves = None
        self._checkpoints.recording = None
        self._checkpoints.release()
        self.weights.forget()
        if recording and recording.is_update:
            self.known.learn_update(recording)
            self._waits_for_update *= not recording.updating_ops
        if was_in_step:
            self._store.end_step()
            self.cut_recipes()
            self._memory.device.finish_step()
        self.rare_collections.close()


def _make_moves(
    memory: Memory,
    weights: Weights,
    checkpoints: Checkpoints,
    planned: Planned,
    kind: StepKind,
    saves: dict[int, weakref.ref[Saved]],
) -> Moves:
    def find_state(name: Name) -> Entry | None:
        storage = weights.storage_of(name)
        return None if storage is None else memory.store.table.page_of(storage, name.origin)

    if planned.plan.pages:
        memory.pager.activate()
    return Moves(memory.executor, planned, kind, saves, checkpoints, find_state)
