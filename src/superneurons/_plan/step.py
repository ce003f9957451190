"""Derives from a trace, once, everything that planning needs."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from superneurons._plan.liveness import BEFORE_STEP, Gap, analyze, memory_profile
from superneurons._plan.trace import Event, Tick, Trace

MAX_RECIPE_OPS = 128
"""At most this many ops lie between a value and the saved values that it is rebuilt from."""

SMALL_SOURCE_BYTES = 64 << 10
"""A recipe keeps sources up to this size alive. Larger ones have to last by themselves."""

MIN_PAGE_BYTES = 32 << 10
"""Smaller storages are never paged."""

_TINY_STATE = 32


class Recomputation(NamedTuple):
    """Says how to rebuild a value from its nearest saved or unreplayable ancestors."""

    ops: tuple[int, ...]
    sources: tuple[int, ...]
    seconds: float


class Hold(NamedTuple):
    """Says when and how a value that autograd doesn't save can be taken hold of."""

    position: int
    path: tuple[int, ...]
    until: int
    """No replay is expected to need it after this op."""


class Step:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.lifetimes = analyze(trace)
        self.profile = memory_profile(trace, self.lifetimes)
        self.peak_bytes = max(self.profile, default=0)
        self.sizes = [value.size_bytes for value in trace.values]
        self.output_bytes = [sum(self.sizes[index] for index in op.makes) for op in trace.ops]
        self.starts_at = [0.0, *accumulate(op.seconds for op in trace.ops)]
        self.seconds = self.starts_at[-1]
        self.dying: dict[int, list[int]] = {}
        for index, lifetime in enumerate(self.lifetimes):
            self.dying.setdefault(lifetime.dies, []).append(index)
        self.overwritten_bytes: Counter[int] = Counter()
        """Each op that works in place has the size of what it overwrites."""
        for value, lifetime in zip(trace.values, self.lifetimes, strict=True):
            if value.overwrites is not None and lifetime.born != BEFORE_STEP:
                self.overwritten_bytes[lifetime.born] += self.sizes[value.overwrites]
        self.state = [index for index, value in enumerate(trace.values) if value.is_state]
        self.gaps: dict[int, Gap] = {
            index: lifetime.gaps[0]
            for index, lifetime in enumerate(self.lifetimes)
            if lifetime.gaps and self.sizes[index] and not trace.values[index].is_state
        }
        """Each activation that can leave has one."""
        loads = (tick.position for tick in trace.ticks if tick.event is Event.LOAD)
        unpacks = (position for position, op in enumerate(trace.ops) if op.name == "unpack")
        self.forward_end = next(loads if trace.ticks else unpacks, 0)
        self.held: dict[int, Hold] = {}
        """These values count as saved, though only a plan's `HOLD` keeps them."""

    def holding(self, indices: Collection[int]) -> "Step":
        """Returns this step with recipes that stop at these values, and with room taken for them."""
        if all(index in self.held for index in indices):
            return self
        held, values = {index: self.holds[index] for index in indices}, list(self.trace.values)
        for index, hold in held.items():
            released = self.lifetimes[index].dies
            values[index] = values[index]._replace(saved=True, held_until=released, kept_until=hold.until)
        step = Step(replace(self.trace, values=tuple(values)))
        step.held, step.dying = held, self.dying
        return step

    @cached_property
    def holds(self) -> dict[int, Hold]:
        """Returns the unsaved values that some save leads up to while the program still has them."""
        ops, values, lifetimes = self.trace.ops, self.trace.values, self.lifetimes
        positions = [tick.position for tick in self.ticks]
        overwritten = {value.overwrites for value in values}
        seen: set[int] = set()
        holds = {}
        for position, _, start, number in self.trace.ticks:
            if position > self._last_save:
                break
            position = positions[bisect_left(positions, position)]
            pending: list[tuple[int, tuple[int, ...]]] = [(start, (number,))]
            for index, path in pending:
                born = lifetimes[index].born
                is_recorded = self.is_replayable(index) and born < position
                reads = ops[born].reads if is_recorded and len(path) <= MAX_RECIPE_OPS else ()
                for turn, source in enumerate(reads):
                    if source in seen or values[source].saved or values[source].is_state:
                        continue
                    seen.add(source)
                    pending.append((source, (*path, turn)))
                    if position <= lifetimes[source].dies < self._last_save and source not in overwritten:
                        holds[source] = Hold(position, (*path, turn), lifetimes[start].dies)
        return holds

    @cached_property
    def _last_save(self) -> int:
        """Returns the position of the last tick at which all that a plan holds is sure to be there."""
        return max((tick.position for tick in self.ticks if tick.position < self.forward_end), default=-1)

    @cached_property
    def host_seconds(self) -> list[float]:
        """Returns the host's time for each op, whatever the plan. An unpack only marks a load."""
        seconds = self.trace.host.op_seconds * self.trace.host.runs_ahead
        return [seconds * (op.name != "unpack") for op in self.trace.ops]

    @cached_property
    def state_gaps(self) -> list[Gap]:
        return [gap for index in self.state for gap in self.lifetimes[index].gaps]

    @cached_property
    def written_state(self) -> frozenset[int]:
        """Returns the state that each step gives new bytes, so that no copy of it lasts."""
        made = (index for index in self.state if self.lifetimes[index].born != BEFORE_STEP)
        return frozenset((*made, *(index for op in self.trace.ops for index in op.writes)))

    @cached_property
    def ticks(self) -> tuple[Tick, ...]:
        """Returns the ticks at which a plan that doesn't page can act."""
        end = len(self.trace.ops)
        # Another thread's backward can end a step between a save and the op that it was for.
        if before_ops := [tick for tick in self.trace.ticks if tick.position < end]:
            return _last_at_each_position(before_ops)
        return tuple(Tick(position, Event.USE, -1) for position in range(end))

    @cached_property
    def paging_ticks(self) -> tuple[Tick, ...]:
        """Adds a tick at each use of state, except what is comparatively tiny, as adapters and biases are."""
        sizes = sorted(self.sizes[index] for index in self.state) or [0]
        totals = list(accumulate(sizes))
        least_bytes = sizes[bisect_left(totals, totals[-1] // 2)] // _TINY_STATE
        is_state = {index for index in self.state if self.sizes[index] >= least_bytes}.__contains__
        used = ((at, next(filter(is_state, op.reads), None)) for at, op in enumerate(self.trace.ops))
        uses = (Tick(position, Event.USE, index) for position, index in used if index is not None)
        return _last_at_each_position((*self.ticks, *uses))

    @cached_property
    def uses_of_state(self) -> frozenset[int]:
        return frozenset(tick.position for tick in self.paging_ticks if tick.event is Event.USE)

    @cached_property
    def lasting_bytes(self) -> int:
        """Adds up what forward and backward leave behind, such as new gradients, less what they free."""
        end = self.trace.backward_end
        return sum(
            size_bytes * ((lifetime.born < end <= lifetime.dies) - (lifetime.born == BEFORE_STEP))
            for size_bytes, lifetime in zip(self.sizes, self.lifetimes, strict=True)
        )

    @cached_property
    def recipes(self) -> dict[int, Recomputation]:
        """Returns a recipe for each value that can be rebuilt at the end of its gap."""
        found = ((index, self._find_recipe(gap)) for index, gap in self.gaps.items())
        return {index: recipe for index, recipe in found if recipe}

    def is_replayable(self, index: int) -> bool:
        born = self.lifetimes[index].born
        is_state = self.trace.values[index].is_state
        return born != BEFORE_STEP and self.trace.ops[born].replayable and not is_state

    def _find_recipe(self, gap: Gap) -> Recomputation | None:
        target = gap.value
        if not self.is_replayable(target):
            return None
        ops: set[int] = set()
        sources: set[int] = set()
        pending = [target]
        while pending:
            position = self.lifetimes[pending.pop()].born
            if position in ops:
                continue
            ops.add(position)
            if len(ops) > MAX_RECIPE_OPS:
                return None
            for index in self.trace.ops[position].reads:
                if self.trace.values[index].saved:
                    sources.add(index)
                elif self.is_replayable(index):
                    pending.append(index)
                elif self._lasts(index, gap.until):
                    sources.add(index)
                else:
                    return None
        if gap.after >= self._last_save and not sources.isdisjoint(self.held):
            return None
        seconds = sum(self.trace.ops[position].seconds + self.trace.host.replay_seconds for position in ops)
        return Recomputation(tuple(sorted(ops)), tuple(sorted(sources)), seconds)

    def _lasts(self, index: int, position: int) -> bool:
        return self.sizes[index] <= SMALL_SOURCE_BYTES or self.lifetimes[index].dies >= position - 1


def _last_at_each_position(ticks: Iterable[Tick]) -> tuple[Tick, ...]:
    """Keeps the last of the ticks between two ops, by which the program has let go of all that it will."""
    by_position = {tick.position: tick for tick in ticks}
    first, *rest = (by_position[position] for position in sorted(by_position))
    return (first._replace(position=0), *rest)
