"""The paper's AlexNet at batch 200 as a trace, and the paper's policies as plans.

Sizes, and what each layer's backward reads, are the paper's. Times are modelled on its K40c.
"""

import math
from itertools import groupby

from superneurons._plan.link import Link
from superneurons._plan.plan import Instruction, Plan, Verb
from superneurons._plan.planner import Means, make_plan
from superneurons._plan.simulator import simulate
from superneurons._plan.step import Step
from superneurons._plan.trace import Trace, TracedOp, Value

MIB = 1 << 20
BATCH = 200
LINK = Link(8e9, 8e9)
_FLOPS, _BYTES_PER_SECOND = 2e12, 200e9
_INPUT = (3, 227, 227)
# Each layer's kind, its output's shape, and how many inputs each output of a weighted layer sums.
_LAYERS = [
    *[("conv", (96, 55, 55), 3 * 121), ("relu",), ("lrn",), ("pool", (96, 27, 27))],
    *[("conv", (256, 27, 27), 96 * 25), ("relu",), ("lrn",), ("pool", (256, 13, 13))],
    *[("conv", (384, 13, 13), 256 * 9), ("relu",), ("conv", (384, 13, 13), 384 * 9), ("relu",)],
    *[("conv", (256, 13, 13), 384 * 9), ("relu",), ("pool", (256, 6, 6))],
    *[("fc", (4096,), 9216), ("relu",), ("dropout",), ("fc", (4096,), 4096), ("relu",), ("dropout",)],
    *[("fc", (1000,), 4096), ("softmax",)],
]
_WEIGHTED, _CHEAP = ("conv", "fc"), ("relu", "lrn", "pool", "dropout")


def alexnet() -> Step:
    """Value i is layer i's output. The input isn't counted."""
    ops, values, shape = [], [], _INPUT
    for index, (kind, *details) in enumerate(_LAYERS):
        shape = details[0] if details else shape
        values.append(Value(4 * BATCH * math.prod(shape), saved=True))
        inputs = (index - 1,) if index else ()
        moved_bytes = sum(values[each].size_bytes for each in (*inputs, index))
        flops = 2 * BATCH * math.prod(shape) * details[1] if kind in _WEIGHTED else 0
        ops.append(
            TracedOp(
                kind, inputs, (index,), max(flops / _FLOPS, moved_bytes / _BYTES_PER_SECOND), replayable=True
            )
        )
    gradient = ()
    for index, forward in reversed(list(enumerate(ops))):
        kind = forward.name
        reads = (
            *(forward.reads if kind != "dropout" else ()),
            *([] if kind in (*_WEIGHTED, "dropout") else [index]),
        )
        overwrites = index if kind == "softmax" else gradient[0] if kind in ("relu", "lrn") else None
        size_bytes = values[index - 1].size_bytes if index else 4 * BATCH * math.prod(_INPUT)
        ops.append(TracedOp(f"{kind} backward", (*reads, *gradient), (len(values),), 2 * forward.seconds))
        gradient = (len(values),)
        values.append(Value(size_bytes, overwrites=overwrites))
    return Step(Trace(tuple(ops), tuple(values)))


def without_liveness(step: Step) -> Step:
    held = tuple(value._replace(held_until=len(step.profile)) for value in step.trace.values)
    return Step(Trace(step.trace.ops, held))


def _plan(step: Step, verbs: dict[int, Verb], fetches: list[Instruction]) -> Plan:
    """Every op of this trace is a tick."""
    evictions = [Instruction(step.gaps[index].after + 1, verb, index) for index, verb in verbs.items()]
    return Plan(step.ticks, tuple(sorted(evictions + fetches, key=lambda instruction: instruction.tick)))


def offload_policy(step: Step) -> Plan:
    """Weighted layers' outputs leave after their last forward reader, and return three ops early."""
    leaving = [index for index in step.gaps if _LAYERS[index][0] in _WEIGHTED]
    fetches = [Instruction(step.gaps[index].until - 3, Verb.FETCH, index) for index in leaving]
    return _plan(step, dict.fromkeys(leaving, Verb.WRITE), fetches)


def recompute_policy(step: Step, strategy: str) -> Plan:
    def backward_need(index: int) -> int:
        """The paper counts a gradient that is overwritten in place twice."""
        op = step.trace.ops[-1 - index]
        return sum(step.sizes[each] for each in (*op.reads, *op.makes))

    largest_need = max(map(backward_need, range(len(_LAYERS))))
    actions = {}
    for is_cheap, group in groupby(range(len(_LAYERS)), lambda index: _LAYERS[index][0] in _CHEAP):
        run = list(group)
        fits = sum(step.sizes[index] for index in run) + backward_need(run[-1]) <= largest_need
        is_kept = {"speed-centric": True, "memory-centric": False, "cost-aware": fits}[strategy]
        actions |= dict.fromkeys(run if is_cheap else (), Verb.DROP if is_kept else Verb.DROP_EACH_TIME)
    return _plan(step, actions, [])


def outcomes() -> dict:
    step = alexnet()
    found = {
        "a buffer per tensor": simulate(without_liveness(step), Plan()),
        "liveness": simulate(step, Plan()),
        "offload": simulate(step, offload_policy(step)),
    }
    for strategy in ("speed-centric", "memory-centric", "cost-aware"):
        found[strategy] = simulate(step, recompute_policy(step, strategy))
    found["ours, at the paper's peak"] = make_plan(step, found["cost-aware"].peak_bytes, Means(LINK)).outcome
    found["ours, at its floor"] = make_plan(step, max(step.sizes) * 3, Means(LINK)).outcome
    return found
