"""Readies a chosen plan for a real step: when copies are waited for, and which ops have to be watched."""

from bisect import bisect_left, bisect_right
from dataclasses import replace
from itertools import accumulate

from superneurons._plan.link import Link
from superneurons._plan.plan import DROPS, Instruction, Plan, Replay, Verb
from superneurons._plan.simulator import Span, simulate
from superneurons._plan.step import Step
from superneurons._plan.trace import Event

_WRITE_SLACK = 1.2
"""Compute waits for a copy that is freed too soon, so copies are allowed this much longer."""

_SHORTEST_UNWATCHED_OPS = 4
"""Ceasing to watch costs about as much as seeing this many ops."""

_ORDER_IN_TICK = {Verb.ENCODE: -1, Verb.FETCH: 1}


def complete(step: Step, plan: Plan, link: Link | None, room_bytes: float) -> Plan:
    """Returns the plan with its frees, its replays and the ops to watch."""
    plan = replace(plan, ticks=plan.ticks or step.ticks)
    positions = [tick.position for tick in plan.ticks]
    ops, dropped = step.trace.ops, [value for _, verb, value in plan.instructions if verb in DROPS]
    plan = replace(
        plan,
        instructions=_with_frees(step, plan, positions, link, room_bytes) if link else plan.instructions,
        watched=_watched(step, plan, positions),
        replays={
            index: Replay(tuple(ops[at].name for at in step.recipes[index].ops), step.recipes[index].sources)
            for index in dropped
        },
    )
    return _without_idle_ticks(plan)


def _without_idle_ticks(plan: Plan) -> Plan:
    """Leaves out the saves and loads at which nothing happens, since each tick costs the host time."""
    kept = [
        number
        for number, tick in enumerate(plan.ticks)
        if not number
        or number in plan.by_tick
        or tick.event is Event.USE
        or plan.watched[number] != plan.watched[number - 1]
    ]
    renumbered = {old: new for new, old in enumerate(kept)}
    return replace(
        plan,
        ticks=tuple(plan.ticks[number] for number in kept),
        instructions=tuple(each._replace(tick=renumbered[each.tick]) for each in plan.instructions),
        watched=tuple(plan.watched[number] for number in kept),
    )


def _with_frees(
    step: Step, plan: Plan, positions: list[int], link: Link, room_bytes: float
) -> tuple[Instruction, ...]:
    """Frees memory at the tick by which its copy has ended. State with a current copy needs no write."""
    spans: list[Span] = []
    if plan.instructions:
        simulate(step, plan, link.slowed(_WRITE_SLACK), room_bytes, spans)
    verbs = {"write": Verb.WRITE, "free": Verb.FREE}
    copies = (
        Instruction(bisect_left(positions, span.position), verbs[span.kind], span.subject)
        for span in spans
        if span.kind in verbs and span.position <= positions[-1]
    )
    others = (instruction for instruction in plan.instructions if instruction.verb is not Verb.WRITE)
    # What is wanted back by then was freed for an op's sake, which the store does by itself if need be.
    needless = {each._replace(verb=Verb.FREE) for each in plan.instructions if each.verb is Verb.FETCH}
    instructions = (each for each in (*copies, *others) if each not in needless)
    return tuple(sorted(instructions, key=lambda each: (each.tick, _ORDER_IN_TICK.get(each.verb, 0))))


def _stretch(positions: list[int], tick: int, op_count: int) -> range:
    """Returns a tick's ops and the next tick's first, which is under way when its inputs are saved."""
    return range(
        positions[tick], min(positions[tick + 1] + 1, op_count) if tick + 1 < len(positions) else op_count
    )


def _open_stretches(step: Step, plan: Plan, positions: list[int]) -> set[int]:
    """Returns the ticks between forward and backward, and after it, where a program does as it likes."""
    found = set()
    is_forward = False  # whether a save comes before the next load
    for number, tick in reversed(list(enumerate(plan.ticks))):
        if not _stretch(positions, number, step.trace.backward_end) or (
            tick.event is Event.SAVE and not is_forward
        ):
            found.add(number)
        is_forward = is_forward if tick.event is Event.USE else tick.event is Event.SAVE
    return found


def _watched(step: Step, plan: Plan, positions: list[int]) -> tuple[frozenset[str] | None, ...]:
    """Watches from a replay's first op until nothing can write what it reads, and always while paging."""
    ops = step.trace.ops
    replayed: set[int] = set()
    changes = [0] * (len(positions) + 1)
    for tick, verb, index in plan.instructions:
        if verb in (Verb.WRITE, Verb.FREE, Verb.FETCH, Verb.ENCODE):
            continue
        life, recipe = step.lifetimes[index], step.recipes.get(index)
        replayed.update(recipe.ops if recipe else [life.born])
        exposed_until = recipe.exposed_until if recipe and verb in DROPS else -1
        changes[max(bisect_left(positions, recipe.ops[0] if recipe else life.born) - 1, 0)] += 1
        changes[max(tick, bisect_right(positions, exposed_until))] -= 1

    watched: list[frozenset[str] | None] = []
    open_stretches = _open_stretches(step, plan, positions)
    shared: dict[frozenset[str], frozenset[str]] = {}
    for tick, count in enumerate(accumulate(changes[:-1])):
        names = frozenset(ops[at].name for at in _stretch(positions, tick, len(ops)) if at in replayed)
        is_watched = count or names or plan.pages or tick in open_stretches
        watched.append(shared.setdefault(names, names) if is_watched else None)
    _watch_through_short_pauses(watched, positions)
    return tuple(watched)


def _watch_through_short_pauses(watched: list[frozenset[str] | None], positions: list[int]) -> None:
    first = None
    for tick in range(1, len(watched)):
        if watched[tick] is None and watched[tick - 1] is not None:
            first = tick
        elif watched[tick] is not None and first is not None:
            if positions[tick] - positions[first] < _SHORTEST_UNWATCHED_OPS:
                watched[first:tick] = [frozenset()] * (tick - first)
            first = None
