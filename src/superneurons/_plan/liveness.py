"""When each value of a trace occupies memory, and when it sits idle."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from superneurons._plan.trace import Trace, Value

BEFORE_STEP = -1


@dataclass(frozen=True, slots=True)
class Gap:
    """Between these two ops only autograd holds a value, and nothing reads it."""

    after: int
    until: int


@dataclass(frozen=True, slots=True)
class Lifetime:
    """A value occupies memory from op `born` through op `dies`. `gap` is its longest idle stretch."""

    born: int
    dies: int
    gap: Gap | None


def analyze(trace: Trace) -> list[Lifetime]:
    born = [BEFORE_STEP] * len(trace.values)
    reads: list[list[int]] = [[] for _ in trace.values]
    overwritten_at: dict[int, int] = {}
    for position, op in enumerate(trace.ops):
        for index in op.reads:
            reads[index].append(position)
        for index in op.makes:
            born[index] = position
            if (previous := trace.values[index].overwrites) is not None:
                overwritten_at[previous] = position

    lifetimes = []
    for index, value in enumerate(trace.values):
        if index in overwritten_at:
            # Its successor is counted from that op on, in the same bytes.
            lifetimes.append(Lifetime(born[index], overwritten_at[index] - 1, None))
            continue
        dies = max(born[index], value.held_until, value.kept_until, *reads[index][-1:])
        lifetimes.append(Lifetime(born[index], dies, _longest_gap(value, born[index], reads[index], dies)))
    return lifetimes


def _longest_gap(value: Value, born: int, reads: list[int], dies: int) -> Gap | None:
    released = max(born, value.held_until, 0)
    if not value.saved or released >= dies:
        return None
    uses = [released, *(position for position in reads if position > released), dies + 1]
    after, until = max(pairwise(uses), key=lambda pair: pair[1] - pair[0])
    return Gap(after, until) if until - after > 1 else None


def memory_profile(trace: Trace, lifetimes: list[Lifetime]) -> list[int]:
    """The bytes in use during each op if nothing is evicted, over those in use before the step."""
    changes = [0] * (len(trace.ops) + 1)
    for value, lifetime in zip(trace.values, lifetimes, strict=True):
        if lifetime.born != BEFORE_STEP:
            changes[lifetime.born] += value.size_bytes
        changes[min(lifetime.dies + 1, len(trace.ops))] -= value.size_bytes
    return [live + op.workspace_bytes for live, op in zip(accumulate(changes), trace.ops, strict=False)]
