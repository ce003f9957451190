"""Works out when each value of a trace occupies memory, and when it sits idle."""

from itertools import accumulate, pairwise
from typing import NamedTuple

from superneurons._plan.trace import Trace, Value

BEFORE_STEP = -1


class Gap(NamedTuple):
    """Names two ops between which nothing reads a value, so that it is free to leave."""

    value: int
    after: int
    until: int


class Lifetime(NamedTuple):
    """Says that a value occupies memory from op `born` through op `dies`."""

    born: int
    dies: int
    gaps: tuple[Gap, ...] = ()
    """State has all its gaps here. An activation leaves only once, so it has its longest."""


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
            lifetimes.append(Lifetime(born[index], overwritten_at[index] - 1))
            continue
        dies = max(born[index], value.held_until, value.kept_until, *reads[index][-1:])
        gaps = _gaps(index, value, born[index], reads[index], dies) if value.saved or value.is_state else ()
        lifetimes.append(Lifetime(born[index], dies, gaps))
    return lifetimes


def _gaps(index: int, value: Value, born: int, reads: list[int], dies: int) -> tuple[Gap, ...]:
    released = max(born, value.held_until, BEFORE_STEP if value.is_state else 0)
    uses = [released, *(position for position in reads if position > released), dies + 1]
    gaps = [Gap(index, after, until) for after, until in pairwise(uses) if until - after > 1]
    return tuple(gaps) if value.is_state or not gaps else (max(gaps, key=lambda gap: gap.until - gap.after),)


def memory_profile(trace: Trace, lifetimes: list[Lifetime]) -> list[int]:
    """Returns the bytes in use during each op if nothing is evicted, over those in use before the step."""
    changes = [0] * (len(trace.ops) + 1)
    for value, lifetime in zip(trace.values, lifetimes, strict=True):
        if lifetime.born != BEFORE_STEP:
            changes[lifetime.born] += value.size_bytes
        changes[min(lifetime.dies + 1, len(trace.ops))] -= value.size_bytes
    return [live + op.workspace_bytes for live, op in zip(accumulate(changes), trace.ops, strict=False)]
