"""The kinds of step that a run has seen, and the plans made for each."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from superneurons._base.log import logger
from superneurons._base.sizes import format_size
from superneurons._memory.memory import Memory
from superneurons._ops.costs import OpCost
from superneurons._plan.plan import Action, Plan
from superneurons._plan.simulator import release_positions
from superneurons._plan.step import Step
from superneurons._plan.strategy import Means, Strategy, choose_strategy
from superneurons._step.recorder import Recording

MAX_SCALE = 1.1
"""A step whose tensors are larger than this against its kind's trace is recorded in its place."""
_MAX_KINDS = 8
_MAX_SCHEDULES = 16
_RECORDED_SIGHTINGS = (2, 16, 256)
"""A first step is unlike the rest: it has no optimizer state, and its ops' times include warming up."""
_SLACK = 0.01
"""The share of the room that a plan leaves unused, so that it outlasts small changes in the room."""


@dataclass(frozen=True, slots=True)
class Schedule:
    """A plan in terms of saved values' ordinals, which carry over from one step to the next."""

    room_bytes: float
    actions: dict[int, Action]
    fetches: list[tuple[int, int]]
    """(position in the trace, ordinal), in order."""
    copy_ops: dict[int, int]
    """By the ordinal of an offloaded value: how many ops after its copy starts its memory can be let go."""
    replayed_ops: frozenset[int]
    """The numbers of the ops whose calls it needs, to replay them or to know how their results pack."""
    strategy: Strategy


class TracedOp(NamedTuple):
    family: str
    """Autograd adds gradients in place only in steps that aren't recorded, so the two forms count as one."""
    cost: OpCost | None


class StepKind:
    """Steps that save the results of the same ops in the same order, whatever their shapes."""

    def __init__(self, recording: Recording, sightings: int) -> None:
        self.recording = recording
        self.sightings = sightings
        step = self.make_step()
        self.peak_bytes, self.lasting_bytes = step.peak_bytes, step.lasting_bytes
        self.largest_bytes, large_bytes = step.large_values()
        self.largest_at_once = math.ceil(large_bytes / max(self.largest_bytes, 1))
        self.schedules: list[Schedule] = []
        self.held_bytes = 0
        """In use, or paged out, when the latest such step began."""
        self.unpageable_bytes: int | None = None
        self.followed: Schedule | None = None
        """By the latest such step, unless that step was recorded afresh."""

    @property
    def is_due_for_recording(self) -> bool:
        return self.sightings + 1 in _RECORDED_SIGHTINGS

    def make_step(self) -> Step:
        """With the ops' latest times. It isn't kept, since that would come out of the user's budget."""
        return Step(self.recording.to_trace())

    @cached_property
    def ops(self) -> list[TracedOp]:
        rows = (self.recording.rows[position] for position in self.recording.op_positions)
        return [TracedOp(row.name.removesuffix("_"), row.cost) for row in rows]

    @cached_property
    def bytes_saved_so_far(self) -> list[int]:
        return list(accumulate(self.recording.saved_sizes()))


Labels = tuple[str, ...]


class KnownSteps:
    def __init__(self, memory: Memory, may_recompute: bool) -> None:
        self._tiers = memory.tiers
        self._may_recompute = may_recompute
        self._kinds: dict[Labels, StepKind] = {}  # least recently seen first
        self._successors: dict[Labels, Labels] = {}
        self._last: Labels = ()

    def expect(self) -> StepKind | None:
        return self._kinds.get(self._successors.get(self._last, self._last)) or self._kinds.get(self._last)

    def find(self, labels_so_far: list[str]) -> StepKind | None:
        for kind in reversed(self._kinds.values()):
            if kind.recording.labels[: len(labels_so_far)] == labels_so_far:
                return kind
        return None

    def kind_that_covers(self, recording: Recording) -> StepKind | None:
        """The kind of a step that has nothing to teach."""
        kind = self._kinds.get(tuple(recording.labels))
        if kind is None or kind.is_due_for_recording:
            return None
        return kind if sum(recording.saved_sizes()) <= MAX_SCALE * kind.bytes_saved_so_far[-1] else None

    def learn(self, recording: Recording) -> StepKind:
        earlier = self._kinds.get(tuple(recording.labels))
        return self.add_sighting(StepKind(recording, earlier.sightings if earlier else 0))

    def add_sighting(self, kind: StepKind) -> StepKind:
        labels = tuple(kind.recording.labels)
        kind.sightings += 1
        self._kinds.pop(labels, None)
        self._kinds[labels] = kind
        if self._last in self._kinds:
            self._successors[self._last] = labels
        self._last = labels
        if len(self._kinds) > _MAX_KINDS:
            oldest = next(iter(self._kinds))
            del self._kinds[oldest]
            self._successors.pop(oldest, None)
        return kind

    def means(self) -> Means:
        return Means(self._tiers.link(), self._tiers.takes_activations, self._may_recompute)

    def largest(self) -> StepKind | None:
        return max(self._kinds.values(), key=lambda kind: kind.bytes_saved_so_far[-1], default=None)

    def schedule(
        self, kind: StepKind, room_bytes: float, tolerance: float, spare_bytes: Callable[[], int] | None
    ) -> Schedule | None:
        """None if the step fits. A plan for up to `tolerance` less room is good enough."""
        if kind.peak_bytes <= room_bytes:
            return None
        suitable = [
            item
            for item in kind.schedules
            if 0
            <= room_bytes - item.room_bytes
            <= tolerance * max(abs(room_bytes), item.strategy.room_bytes, 1)
        ]
        if suitable:
            return max(suitable, key=lambda item: item.room_bytes)

        room_bytes -= abs(room_bytes) * max(_SLACK, tolerance / 4)
        step = kind.make_step()
        means = self.means()
        strategy = choose_strategy(step, int(room_bytes), means, spare_bytes)
        ordinals = {index: ordinal for ordinal, index in enumerate(kind.recording.saved)}
        actions = {ordinals[index]: action for index, action in strategy.plan.actions.items()}
        fetches = [(position, ordinals[index]) for index, position in strategy.plan.fetch_at.items()]
        fetches.sort(key=lambda fetch: fetch[0])
        copy_ops = {ordinals[index]: count for index, count in _copy_ops(step, strategy, means).items()}
        schedule = Schedule(
            room_bytes, actions, fetches, copy_ops, _replayed_ops(kind, step, strategy.plan), strategy
        )
        logger.debug("A plan for %s", _describe(strategy, step))
        kind.schedules = [*kind.schedules[1 - _MAX_SCHEDULES :], schedule]
        return schedule


def _describe(strategy: Strategy, step: Step) -> str:
    totals: Counter[str] = Counter()
    for index, action in strategy.plan.actions.items():
        totals[action.value] += step.sizes[index]
    parts = [f"{name} {format_size(size_bytes)}" for name, size_bytes in totals.items()]
    parts += ["page"] * strategy.pages
    return (
        f"{format_size(max(strategy.room_bytes, 0))} of room: {', '.join(parts)}; "
        f"{strategy.seconds:.3g} s against {step.seconds:.3g} s, simulated"
    )


def _copy_ops(step: Step, strategy: Strategy, means: Means) -> dict[int, int]:
    if means.link is None:
        return {}
    step = strategy.as_planned(step)
    positions = release_positions(step, strategy.plan, means.link, strategy.room_bytes)
    return {index: position - step.gaps[index].after - 1 for index, position in positions.items()}


def _replayed_ops(kind: StepKind, step: Step, plan: Plan) -> frozenset[int]:
    positions: set[int] = set()
    for index, action in plan.actions.items():
        if action is not Action.OFFLOAD:
            recipe = step.recipes.get(index)
            positions.update(recipe.ops if recipe else [step.lifetimes[index].born])
    return frozenset(number for number, at in enumerate(kind.recording.op_positions) if at in positions)
