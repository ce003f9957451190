"""A trace with everything that planning derives from it, worked out once."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from superneurons._plan.liveness import BEFORE_STEP, Gap, analyze, memory_profile
from superneurons._plan.trace import Trace

MAX_RECIPE_OPS = 128
"""The most ops between a value and the saved values that it is rebuilt from."""

SMALL_SOURCE_BYTES = 64 << 10
"""A recipe keeps sources up to this size alive. Larger ones have to last by themselves."""

LARGE_SHARE = 1 / 3
"""A value of at least this share of a step's largest counts as one of its large ones."""

MIN_PAGE_BYTES = 32 << 10
"""Smaller storages are never paged."""


@dataclass(frozen=True, slots=True)
class Recipe:
    """How to rebuild a value from its nearest saved or unreplayable ancestors."""

    ops: tuple[int, ...]
    sources: tuple[int, ...]
    seconds: float


class Step:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.lifetimes = analyze(trace)
        self.profile = memory_profile(trace, self.lifetimes)
        self.peak_bytes = max(self.profile, default=0)
        self.sizes = [value.size_bytes for value in trace.values]
        self.output_bytes = [sum(self.sizes[index] for index in op.makes) for op in trace.ops]
        self.seconds = sum(op.seconds for op in trace.ops)
        self.dying: dict[int, list[int]] = {}
        for index, lifetime in enumerate(self.lifetimes):
            self.dying.setdefault(lifetime.dies, []).append(index)
        self.overwritten_bytes: Counter[int] = Counter()
        """By op."""
        for value, lifetime in zip(trace.values, self.lifetimes, strict=True):
            if value.overwrites is not None and lifetime.born != BEFORE_STEP:
                self.overwritten_bytes[lifetime.born] += self.sizes[value.overwrites]
        self.gaps: dict[int, Gap] = {
            index: lifetime.gap
            for index, lifetime in enumerate(self.lifetimes)
            if lifetime.gap and self.sizes[index]
        }

    @cached_property
    def lasting_bytes(self) -> int:
        """What the step adds for good, such as new gradients, less what it frees of what was there before."""
        end = len(self.profile)
        return sum(
            size_bytes * ((lifetime.dies >= end) - (lifetime.born == BEFORE_STEP))
            for size_bytes, lifetime in zip(self.sizes, self.lifetimes, strict=True)
        )

    def large_values(self) -> tuple[int, int]:
        """The size of the largest value made, and the most bytes of large ones that are in use at once."""
        made = [index for op in self.trace.ops for index in op.makes]
        largest_bytes = max((self.sizes[index] for index in made), default=0)
        changes: Counter[int] = Counter()
        for index in made:
            if (size_bytes := self.sizes[index]) >= LARGE_SHARE * largest_bytes:
                life = self.lifetimes[index]
                changes.update({life.born: size_bytes})
                changes.subtract({life.dies + 1: size_bytes})
                if life.gap:
                    changes.subtract({life.gap.after + 1: size_bytes})
                    changes.update({life.gap.until: size_bytes})
        return largest_bytes, max(accumulate(changes[at] for at in sorted(changes)), default=0)

    @cached_property
    def recipes(self) -> dict[int, Recipe]:
        """For each value with a gap that can be rebuilt at the end of it."""
        found = ((index, self._find_recipe(index)) for index in self.gaps)
        return {index: recipe for index, recipe in found if recipe}

    @cached_property
    def with_state_paged(self) -> "Step":
        """The step if what is merely held, such as a gradient, takes no memory after its last use."""
        values = tuple(
            replace(value, held_until=-1)
            if not value.saved and value.size_bytes >= MIN_PAGE_BYTES and lifetime.born != BEFORE_STEP
            else value
            for value, lifetime in zip(self.trace.values, self.lifetimes, strict=True)
        )
        paged = Step(Trace(self.trace.ops, values))
        paged.recipes = self.recipes  # a paged source is still there to read
        return paged

    def _is_replayable(self, index: int) -> bool:
        born = self.lifetimes[index].born
        return born != BEFORE_STEP and self.trace.ops[born].replayable

    def _find_recipe(self, target: int) -> Recipe | None:
        if not self._is_replayable(target):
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
                elif self._is_replayable(index):
                    pending.append(index)
                elif self._lasts(index, self.gaps[target].until):
                    sources.add(index)
                else:
                    return None
        seconds = sum(self.trace.ops[position].seconds for position in ops)
        return Recipe(tuple(sorted(ops)), tuple(sorted(sources)), seconds)

    def _lasts(self, index: int, position: int) -> bool:
        return self.sizes[index] <= SMALL_SOURCE_BYTES or self.lifetimes[index].dies >= position - 1
