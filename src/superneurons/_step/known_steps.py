"""Remembers the kinds of step that a run has seen, the update that follows them, and their plans."""

import math
from collections import deque
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from superneurons._backends import reserves
from superneurons._backends.base import Device
from superneurons._base import host_speed
from superneurons._base.log import PLANS, logger
from superneurons._base.sizes import format_size
from superneurons._base.slots import core_slots
from superneurons._base.timesheet import NamedRange
from superneurons._memory.core import Core
from superneurons._memory.paging import pages
from superneurons._memory.records import Location, Name
from superneurons._ops.costs import correct_guesses
from superneurons._plan.completion import complete
from superneurons._plan.plan import Plan
from superneurons._plan.planner import DraftSettings, Means, make_plan
from superneurons._plan.simulator import Outcome
from superneurons._plan.step import Step
from superneurons._plan.trace import Event, Host
from superneurons._step.recorder import Recording
from superneurons._step.traces import Traced, make_trace
from superneurons._tiers.tiers import Tiers

MAX_SCALE = 1.25
"""A step whose tensors are larger than this against its kind's trace is recorded in its place."""
_MAX_KINDS = 8
_USUAL_KINDS, _MOST_PAUSED_STEPS = 3, 256
"""Each further kind pauses recording for longer, since some loops have another in every step."""
_MAX_PLANS = 16
_REMEMBERED_MISSES = _RECORDINGS_PER_MISS = 16
"""If an unknown step comes twice among so many, up to so many steps are recorded to catch it."""
_RECORDED_SIGHTINGS = (2, 16, 256)
"""A first step is unlike the rest: it has no optimizer state, and its ops' times include warming up. Only a
CPU's times go on changing after that."""
_FIRST_HOLELESS_SIGHTING = 64
"""From this one on, a step in each doubling leaves no room for holes, to see if it still needs that."""
_BRIEF_EFFORT = 0.2
"""The planner's effort for a plan that serves one step, until its ops have been timed again."""
_SCALE_STEP = 1.12
"""Plans for other shapes are made at powers of this."""
_SAME_SHAPES_WASTE, _OTHER_SHAPES_WASTE = 1.04, 1.2
"""A plan for less room or larger tensors, by up to this factor, is good enough."""
_PLANNING_CALLS_PER_OP = 50
"""A better plan waits until steps have lost twice what it takes to make, as it may win back only half."""
_HOST_CALLS = {"native": (28, 28), "Python": (80, 130)}
"""By core, the program's op and a replayed op take the host as long as so many of the smallest calls."""


@dataclass(frozen=True)
class Planned:
    """A plan, with what it was made for and what a step needs to follow it."""

    plan: Plan
    outcome: Outcome
    kernel_seconds: float
    """What the program's own kernels take."""
    settings: DraftSettings | None
    room_bytes: int
    scale: float
    names: dict[int, Name]
    """The names of the state's values, if the plan pages."""

    @cached_property
    def ticks(self) -> dict[Event, dict[int, int]]:
        """Gives the ticks of saves and of loads, by the save's number."""
        ticks: dict[Event, dict[int, int]] = {event: {} for event in Event}
        for number, tick in enumerate(self.plan.ticks):
            # A step may lack a segment's bundle of sources, so the other bundle has the ticks of both.
            ticks[tick.event][tick.save if tick.save >= 0 else tick.save // 2 * 2] = number
        return ticks

    @cached_property
    def uses(self) -> dict[int, list[int]]:
        """Gives, for each value of state, the ticks at which it is the first that an op reads."""
        uses: dict[int, list[int]] = {}
        for number, tick in enumerate(self.plan.ticks):
            if tick.event is Event.USE:
                uses.setdefault(tick.value, []).append(number)
        return uses


class StepKind:
    """Steps that save the same sorts of tensor in the same order, whatever their shapes."""

    __slots__ = core_slots("saves", "scales", "scaling_bytes_so_far", "origins")

    def __init__(
        self, recording: Recording, saves: bytes, sizes: list[int], saved_bytes: int, *, times_drift: bool
    ) -> None:
        self._times_drift = times_drift
        self.recording = recording
        self.saves = saves
        """The tape has one byte for each save."""
        self.saved_bytes = saved_bytes
        self.sightings = 0
        trace = make_trace(recording, None, bool, Host()).trace
        step = Step(trace)
        self.peak_bytes, self.lasting_bytes = step.peak_bytes, step.lasting_bytes
        saving = [tick for tick in trace.ticks if tick.event is Event.SAVE]
        values = [tick.value for tick in saving if tick.save >= 0]
        self.origins = [recording.origins[index] for index in values]
        """This list and the next two go by save."""
        self.scales = [index not in trace.fixed_values for index in values]
        self.scaling_bytes_so_far = list(accumulate(map(int.__mul__, sizes, self.scales)))
        self.saves_of: dict[int, list[int]] = {}
        for tick in saving:
            self.saves_of.setdefault(tick.value, []).append(tick.save)
        gradients = (versions[0] for name, versions in recording.state().items() if name.weight)
        self.accumulates = any(step.lifetimes[index].born < 0 for index in gradients)
        self.plans: list[Planned] = []
        self.held_bytes = 0
        """What was in use, or paged out, when the latest such step began."""
        self.hole_bytes = 0
        """What its plans leave unused, so that requests find holes."""
        self.affords_holes = True
        self.unpageable_bytes: int | None = None
        self.followed: Planned | None = None
        """The plan by which the latest such step evicted, unless that step was recorded afresh."""
        self.has_bundles = self.varies = len(saving) > len(values)
        """Such steps may have any length, and their room wavers with what autograd's nodes leave behind."""
        self.is_stale = False
        self.lost_seconds = 0.0
        """What plans for larger tensors have added to its steps, since the last better one was made."""

    @property
    def is_due_for_recording(self) -> bool:
        """Says whether to record the next such step. Where shapes vary, a new trace would be no better."""
        return (
            self.is_stale
            or self.sightings + 1
            in _RECORDED_SIGHTINGS[: None if self._times_drift and not self.varies else 1]
        )

    @property
    def is_due_without_holes(self) -> bool:
        """Says so of the next such step. If shapes vary, no one step shows that none are needed."""
        sighting = self.sightings + 1
        return sighting >= _FIRST_HOLELESS_SIGHTING and sighting.bit_count() == 1 and not self.varies

    def note_holes(self, wanted_bytes: int, left_bytes: int) -> None:
        """Takes note of what a step wanted for holes, when its plan had left so much."""
        if not wanted_bytes and left_bytes < self.hole_bytes:
            self.hole_bytes = 0
        # A little more room wouldn't make up for planning again.
        elif 4 * wanted_bytes > 5 * self.hole_bytes:
            self.hole_bytes = wanted_bytes


class KnownSteps:
    def __init__(
        self, device: Device, tiers: Tiers, core: Core, *, may_recompute: bool, may_page: bool
    ) -> None:
        self._device, self._tiers = device, tiers
        self._host_calls = _HOST_CALLS[core.NAME]
        self._misses: deque[int] = deque(maxlen=_REMEMBERED_MISSES)
        self._recordings_due = self._learned_kinds = self._paused_steps = 0
        self._may_recompute, self._may_page = may_recompute, may_page
        self._kinds: dict[bytes, StepKind] = {}  # least recently seen first
        self._successors: dict[bytes, bytes] = {}
        self._last = b""
        self._half_sliced: StepKind | None = None
        self.update: Recording | None = None
        self._state: dict[StepKind, dict[Name, int]] = {}
        self._searched: Planned | None = None
        """The latest plan that had a full search. Its settings serve for steps and rooms like its own."""
        self._latest: Planned | None = None
        self._searched_ops = self.plans_made = 0
        self._put_off: tuple[StepKind, int, float] | None = None

    # Recognising

    def expect(self) -> StepKind | None:
        return self._kinds.get(self._successors.get(self._last, self._last)) or self._kinds.get(self._last)

    def find(self, start: bytearray) -> StepKind | None:
        return next((kind for kind in reversed(self._kinds.values()) if kind.saves.startswith(start)), None)

    def kind_that_covers(self, saves: bytes, saved_bytes: int) -> StepKind | None:
        """Returns a step's kind, if recording the step would add nothing to it."""
        kind = self._kinds.get(saves)
        if kind is None or kind.is_due_for_recording:
            return None
        return kind if saved_bytes <= MAX_SCALE * kind.saved_bytes else None

    def largest(self) -> StepKind | None:
        return max(self._kinds.values(), key=lambda kind: kind.saved_bytes, default=None)

    # Learning

    def why_record(self, kind: StepKind | None, scale: float) -> str:
        """Says why a step that begins as this kind does is to be recorded, if it is."""
        if self._paused_steps:
            self._paused_steps -= 1
            return ""
        if self._recordings_due:
            self._recordings_due -= 1
            return "an unknown step has come twice"
        if not kind:
            return "it isn't a known one"
        if scale > MAX_SCALE:
            return "its tensors are larger"
        return "its ops are due to be timed again" if kind.is_due_for_recording else ""

    def add_miss(self, saves: bytes) -> None:
        """Notes an unknown step that wasn't recorded. One that never comes again isn't worth learning."""
        logger.debug("A step has left its tape")
        if saves in self._kinds or hash(saves) in self._misses:
            self._recordings_due = _RECORDINGS_PER_MISS
        self._misses.append(hash(saves))

    def learn(self, recording: Recording, saves: bytes, sizes: list[int], saved_bytes: int) -> StepKind:
        earlier, self._recordings_due = self._kinds.get(saves), 0
        kind = StepKind(recording, saves, sizes, saved_bytes, times_drift=self._device.runs_on_host)
        if earlier:
            kind.sightings, kind.hole_bytes = earlier.sightings, earlier.hole_bytes
        else:
            self._learned_kinds += 1
            self._paused_steps = min(4**self._learned_kinds // 4**_USUAL_KINDS // 2, _MOST_PAUSED_STEPS)
        # A step that adds to gradients needs them back, and so its plan also serves one that makes them.
        is_lesser = earlier and earlier.accumulates and not kind.accumulates and not earlier.is_stale
        is_shorter = earlier and kind.has_bundles and kind.saved_bytes < 0.9 * earlier.saved_bytes
        if earlier and (is_lesser or is_shorter) and kind.saved_bytes <= earlier.saved_bytes:
            kind = earlier
        self._state.clear()
        return self.add_sighting(kind)

    def note_slicing(self, kind: StepKind, *, is_first: bool) -> None:
        """Forgets the step in which slicing began, once another has sliced. None will hold so much again."""
        earlier, self._half_sliced = self._half_sliced, kind if is_first else None
        if earlier and not is_first and earlier.sightings == 1 and earlier.saves != kind.saves:
            self._kinds.pop(earlier.saves, None)

    def add_sighting(self, kind: StepKind) -> StepKind:
        kind.sightings += 1
        self._kinds.pop(kind.saves, None)
        self._kinds[kind.saves] = kind
        if self._last in self._kinds:
            self._successors[self._last] = kind.saves
        self._last = kind.saves
        if len(self._kinds) > _MAX_KINDS:
            oldest = next(iter(self._kinds))
            del self._kinds[oldest]
            self._successors.pop(oldest, None)
        return kind

    def learn_update(self, update: Recording) -> None:
        """Keeps a new update. One that is much longer than the last is taken to have a validation in it."""
        if known := self.update:
            is_outdated = not known.updating_ops or any(kind.is_stale for kind in self._kinds.values())
            is_same = len(update.rows) == len(known.rows) and update.state().keys() == known.state().keys()
            if (
                not update.updating_ops
                or is_same
                or (len(update.rows) > 2 * len(known.rows) and not is_outdated)
            ):
                return
        self.update = update
        self._state.clear()
        for kind in self._kinds.values():
            kind.plans.clear()
            kind.followed = None
            kind.held_bytes += update.state_made_bytes()

    def forget_update(self) -> None:
        """Discards the update, which has moved into backward or out of it."""
        self.update = None
        self._state.clear()
        for kind in self._kinds.values():
            kind.is_stale, kind.followed = True, None

    # Planning

    def means(self) -> Means:
        return Means(self._tiers.link(), self._tiers.takes_activations, self._may_recompute, self._may_page)

    def trace(self, kind: StepKind, update: Recording | None = None) -> Traced:
        """Makes a trace with the ops' latest times. Keeping it would come out of the user's budget."""
        update = update or self.update
        rows = (*kind.recording.rows, *(update.rows if update else ()))
        correct_guesses({row.cost for row in rows if row.cost})
        op_seconds, replay_seconds = (calls * host_speed.seconds_per_call() for calls in self._host_calls)
        host = Host(op_seconds, replay_seconds, runs_ahead=not self._device.runs_on_host)
        return make_trace(kind.recording, update, _is_pageable, host)

    def away_bytes(self, kind: StepKind) -> int:
        """Returns how much is paged out, or yet to be made, of the state that a kind's trace starts with."""
        return sum(size_bytes for name, size_bytes in self._first_state(kind).items() if _is_away(name))

    def check_state(self, kind: StepKind) -> None:
        """Marks a kind as stale if the program has replaced much of the state in its trace."""
        state = self._first_state(kind)
        gone_bytes = sum(size for name, size in state.items() if name.storage() is None and not name.weight)
        kind.is_stale |= 10 * gone_bytes > sum(state.values())

    def _first_state(self, kind: StepKind) -> dict[Name, int]:
        if kind not in self._state:
            trace, names, *_ = self.trace(kind)
            made = {index for op in trace.ops for index in op.makes}
            self._state[kind] = {
                name: trace.values[index].size_bytes for index, name in names.items() if index not in made
            }
        return self._state[kind]

    def plan(self, kind: StepKind, room_bytes: int, scale: float) -> Planned:
        """Finds or makes a plan for a step whose tensors are `scale` times as large as the trace's."""
        hole_bytes = 0 if kind.is_due_without_holes else kind.hole_bytes
        room_bytes -= hole_bytes * (kind.peak_bytes * scale > room_bytes)
        memory_bytes = max(
            self._device.usable_bytes() if self._searched and self._searched.plan.pages else room_bytes,
            kind.peak_bytes * kind.has_bundles,
            1,
        )

        def waste(planned: Planned) -> float:
            unused = 1 + (room_bytes - planned.room_bytes) / memory_bytes
            return unused * planned.scale / scale if planned.plan.instructions else 1

        kind.varies |= scale != 1
        safe = (each for each in kind.plans if each.room_bytes <= room_bytes and each.scale >= scale)
        if best := min(safe, key=waste, default=None):
            is_alike = scale == best.scale and not kind.has_bundles
            if waste(best) <= (_SAME_SHAPES_WASTE if is_alike else _OTHER_SHAPES_WASTE):
                return best
            if scale != best.scale and kind.peak_bytes * scale > room_bytes:
                kind.lost_seconds += best.outcome.seconds - best.kernel_seconds
                planning_calls = _PLANNING_CALLS_PER_OP * len(kind.recording.rows)
                if kind.lost_seconds > planning_calls * host_speed.seconds_per_call():
                    kind.lost_seconds = 0
                    self._put_off = kind, reserves.planned_bytes(room_bytes, memory_bytes), scale
                return best
        earlier = self._latest
        planned = self._make_plan(kind, reserves.planned_bytes(room_bytes, memory_bytes), scale)
        # Planning is slow, so a plan without holes is made only if an earlier one suggests that it will gain.
        if hole_bytes and earlier and earlier.scale == planned.scale and _is_far_worse(planned, earlier):
            room_bytes += hole_bytes
            holeless = self._make_plan(kind, reserves.planned_bytes(room_bytes, memory_bytes), scale)
            if _is_far_worse(planned, holeless):
                kind.plans = [each for each in kind.plans if each is not planned]
                kind.hole_bytes, kind.affords_holes = 0, False
                return holeless
        return planned

    def plan_what_was_put_off(self) -> None:
        """Makes a plan that could wait. At the end of backward a GPU has work queued, and so stays busy."""
        if put_off := self._put_off:
            self._put_off = None
            self._make_plan(*put_off)

    def _hint_for(self, step: Step, room_bytes: int) -> DraftSettings | None:
        searched = self._searched
        if not searched or abs(len(step.profile) - self._searched_ops) > self._searched_ops // 50:
            return None
        is_alike = abs(room_bytes - searched.room_bytes) <= self._device.usable_bytes() // 10
        return searched.settings if is_alike else None

    def _make_plan(self, kind: StepKind, room_bytes: int, scale: float) -> Planned:
        scale = min(_SCALE_STEP ** math.ceil(math.log(scale, _SCALE_STEP)), max(scale, MAX_SCALE))
        traced, means = self.trace(kind), self.means()
        step = Step(traced.trace.scaled(scale))
        effort = _BRIEF_EFFORT if kind.is_due_for_recording else 1
        hint = self._hint_for(step, room_bytes)
        with NamedRange("plan"):
            plan, outcome, _, settings = make_plan(step, room_bytes, means, effort, hint)
            plan = complete(step, plan, means.link, room_bytes)
        self.plans_made += 1
        planned = self._latest = Planned(
            plan,
            outcome,
            step.seconds,
            settings,
            room_bytes if plan.instructions else min(room_bytes, step.peak_bytes),
            scale,
            traced.names if plan.pages else {},
        )
        if settings and not hint and not kind.is_due_for_recording:
            self._searched, self._searched_ops = planned, len(step.profile)
        kind.plans = [*kind.plans[1 - _MAX_PLANS :], planned]
        _log(planned, step)
        return planned


def _is_far_worse(planned: Planned, other: Planned) -> bool:
    """Says whether a plan loses more against another than finding holes for requests could cost."""
    # The other may have been made before its ops were timed again.
    slowdown, others = (each.outcome.seconds / each.kernel_seconds for each in (planned, other))
    overshoots = planned.outcome.peak_bytes > planned.room_bytes
    return overshoots or planned.plan.pages > other.plan.pages or slowdown > 1.15 * others


def _is_pageable(name: Name) -> bool:
    storage = name.storage()
    return storage is None or not ((page := pages.find(storage)) and page.is_fixed)


def _is_away(name: Name) -> bool:
    if (storage := name.storage()) is None:
        return name.weight is not None
    return (page := pages.find(storage)) is not None and page.location is Location.TIER


def _log(planned: Planned, step: Step) -> None:
    outcome = planned.outcome
    logger.debug(
        "A plan for %s of room: offload %s, page %s, replay %d ops; %.3g s against %.3g s, simulated",
        format_size(max(planned.room_bytes, 0)),
        *(format_size(outcome.offloaded_bytes), format_size(outcome.paged_bytes), outcome.replayed_ops),
        *(outcome.seconds, step.seconds),
    )
    logger.log(PLANS, "%s", planned.plan)
