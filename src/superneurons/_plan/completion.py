"""Readies a chosen plan for a real step: when copies are waited for, and what each replay runs."""

from bisect import bisect_left
from dataclasses import replace

from superneurons._plan.link import Link
from superneurons._plan.plan import DROPS, Instruction, Plan, Replay, Verb
from superneurons._plan.simulator import Span, simulate
from superneurons._plan.step import Step
from superneurons._plan.trace import Event

_WRITE_SLACK = 1.2
"""Compute waits for a copy that is freed too soon, so copies are allowed this much longer."""

_ORDER_IN_TICK = {Verb.HOLD: -2, Verb.ENCODE: -1, Verb.FETCH: 1}


def complete(step: Step, plan: Plan, link: Link | None, room_bytes: float) -> Plan:
    """Returns the plan with its frees and its replays."""
    step, plan = step.holding(plan.paths), replace(plan, ticks=plan.ticks or step.ticks)
    positions = [tick.position for tick in plan.ticks]
    ops, dropped = step.trace.ops, [value for _, verb, value in plan.instructions if verb in DROPS]
    plan = replace(
        plan,
        instructions=_with_frees(step, plan, positions, link, room_bytes) if link else plan.instructions,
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
        if not number or number in plan.by_tick or tick.event is Event.USE
    ]
    renumbered = {old: new for new, old in enumerate(kept)}
    return replace(
        plan,
        ticks=tuple(plan.ticks[number] for number in kept),
        instructions=tuple(each._replace(tick=renumbered[each.tick]) for each in plan.instructions),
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
