"""Simulates a recorded step: with and without its budget, at its floor, and at budgets in between."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from superneurons._base.sizes import MIB
from superneurons._base.tally import Origin, Place
from superneurons._plan.liveness import BEFORE_STEP
from superneurons._plan.plan import Plan, Verb
from superneurons._plan.planner import Means, Proposal, make_plan
from superneurons._plan.simulator import Span, simulate
from superneurons._plan.step import MIN_PAGE_BYTES, Step
from superneurons._plan.trace import TracedOp
from superneurons._report.findings import Floor, Forecast, Prediction, Sample, TimelineEvent

_SAMPLES = 400
_MAX_EVENTS = 50_000
_FORECASTS = 6
_EFFORT = 0.05
"""Forecasts take many plans and needn't be as fine, so each gets this share of a real plan's search."""
_SAFETY_BYTES = 8 * MIB
_SLICES_SHARE = 0.1
"""The slices of an op take this share of a budget."""
_TENSORS_PER_WEIGHT = 5
"""An optimizer's op works on at most a weight, its gradient, two moments and a result."""


@dataclass(frozen=True, slots=True)
class StepFacts:
    """Holds all that a prediction is made from."""

    step: Step
    places: Sequence[Place]
    """There is one for each op."""
    origins: Sequence[Origin]
    """There is one for each value."""
    means: Means
    followed: tuple[Plan, int] | None
    """This pairs the plan that the step followed with the free bytes that it was made for."""
    budget_bytes: int
    held_bytes: int
    """This much is in use before the step, with all state in memory."""
    unpageable_bytes: int | None
    """Paging can't free this part of `held_bytes`. It is None without paging."""
    fixed_margin_bytes: int
    margin_share: float
    sliced_ops: frozenset[str] = frozenset()
    """The ops of these names run slice by slice if they don't fit."""

    def budget_for(self, use_bytes: int) -> int:
        return int((use_bytes + self.fixed_margin_bytes) / (1 - self.margin_share))

    def room_in(self, budget_bytes: int) -> int:
        return int(budget_bytes * (1 - self.margin_share)) - self.fixed_margin_bytes - self.held_bytes

    def plan_for(self, budget_bytes: int) -> Proposal:
        return make_plan(self.step, self.room_in(budget_bytes), self.means, _EFFORT)


def predict(facts: StepFacts) -> Prediction:
    step = facts.step
    plan, room_bytes = facts.followed or (
        facts.plan_for(facts.budget_bytes).plan,
        facts.room_in(facts.budget_bytes),
    )
    plain: list[Span] = []
    budgeted: list[Span] = []
    simulate(step, Plan(), spans=plain)
    outcome = simulate(step, plan, facts.means.link, room_bytes, budgeted)
    with_budget = _samples(step, budgeted, facts.held_bytes)
    floor = _floor(facts)
    return Prediction(
        max(sample.total_bytes for sample in with_budget),
        outcome.backward_end_seconds,
        floor,
        _forecasts(facts, floor.budget_bytes),
        _samples(step, plain, facts.held_bytes),
        with_budget,
        tuple(_event(facts, span) for span in budgeted[:_MAX_EVENTS] if span.seconds),
        outcome.seconds,
    )


def _event(facts: StepFacts, span: Span) -> TimelineEvent:
    if span.kind in ("op", "replay"):
        where, name = facts.places[span.subject].module, facts.step.trace.ops[span.subject].name
    else:
        where, name = facts.origins[span.subject]
    return TimelineEvent(span.kind, name, where, span.start_seconds, span.seconds)


def _live_bytes(step: Step, indices: Sequence[int]) -> list[int]:
    """Returns, for each op, the total size of those of these values that are alive."""
    changes = [0] * (len(step.profile) + 1)
    for index in indices:
        lifetime = step.lifetimes[index]
        changes[lifetime.born] += step.sizes[index]
        changes[min(lifetime.dies + 1, len(step.profile))] -= step.sizes[index]
    return list(accumulate(changes))


def _samples(step: Step, spans: list[Span], held_bytes: int) -> tuple[Sample, ...]:
    """Samples the memory of a simulated step by kind, keeping the highest point of each interval."""
    gradients = _gradients(step)
    older = {index for index, lifetime in enumerate(step.lifetimes) if lifetime.born == BEFORE_STEP}
    made = set(range(len(step.sizes))) - older - set(gradients)
    new_bytes = _live_bytes(step, gradients)
    temporary_bytes = _live_bytes(step, [index for index in made if not step.trace.values[index].saved])
    computing = [span for span in spans if span.kind in ("op", "replay")]
    gone_bytes, gone_new_bytes = _gone_bytes(step, spans, older), _gone_bytes(step, spans, set(gradients))
    stride = len(computing) // _SAMPLES + 1
    samples = []
    for start in range(0, len(computing), stride):
        number = max(range(start, len(computing))[:stride], key=lambda each: computing[each].used_bytes)
        span = computing[number]
        # The simulator counts from what was in use before the step, so paging can take it below zero.
        total, at = max(held_bytes + span.used_bytes, 0), span.position
        resting = min(max(held_bytes - gone_bytes[number], 0), total)
        gradient = min(max(new_bytes[at] - gone_new_bytes[number], 0), total - resting)
        working = min(temporary_bytes[at] + step.trace.ops[at].workspace_bytes, total - resting - gradient)
        samples.append(
            Sample(span.start_seconds, resting, gradient, total - resting - gradient - working, working)
        )
    return tuple(samples)


def _gone_bytes(step: Step, spans: list[Span], indices: set[int]) -> list[int]:
    """Returns, for each op or replay, how much of these values is on a tier or, if it is old, has died."""
    gone: dict[int, int] = {}
    totals, total_bytes, position = [], 0, 0
    for span in spans:
        for earlier in range(position, span.position):
            for index in indices.intersection(step.dying.get(earlier, ())):
                total_bytes += step.sizes[index] * (step.lifetimes[index].born == BEFORE_STEP)
                total_bytes -= gone.pop(index, 0)
        position = span.position
        if span.kind in ("op", "replay"):
            totals.append(total_bytes)
        elif span.kind == "read":
            total_bytes -= gone.pop(span.subject, 0)
        elif span.kind == "free" and span.subject in indices:
            gone[span.subject] = step.sizes[span.subject]
            total_bytes += gone[span.subject]
    return totals


def _gradients(step: Step) -> list[int]:
    """Returns the values that backward makes and leaves behind."""
    backward = next((at for at, op in enumerate(step.trace.ops) if op.name == "unpack"), 0)
    end = step.trace.backward_end
    return [index for index, life in enumerate(step.lifetimes) if backward <= life.born < end <= life.dies]


def _floor(facts: StepFacts) -> Floor:
    """Finds the smallest workable budget, and the op that sets it."""
    step, ops = facts.step, facts.step.trace.ops
    largest_bytes = max((step.sizes[index] for index in _gradients(step)), default=0)
    op_bytes = [
        sum(
            step.sizes[index]
            for index in {*op.reads, *op.makes}
            if step.trace.values[index].overwrites is None
        )
        + op.workspace_bytes
        for op in ops
    ]
    if facts.unpageable_bytes is None:
        outcome = make_plan(step, 0, facts.means).outcome
        position = outcome.peak_at
        # An update that hasn't been seen makes two tensors of a weight's size.
        update_bytes = 0 if step.trace.update_ops else step.profile[-1] + 2 * largest_bytes
        use_bytes = facts.held_bytes + max(outcome.peak_bytes, update_bytes)
    else:
        # An op on lists is split as finely as need be.
        for position in range(step.trace.backward_end, len(ops)):
            if ops[position].name.startswith(("_foreach", "_fused", "_amp")):
                op_bytes[position] = min(op_bytes[position], _TENSORS_PER_WEIGHT * largest_bytes)
        # Small values are never paged, but those that autograd saves can be offloaded.
        small = [
            index
            for index, value in enumerate(step.trace.values)
            if value.size_bytes < MIN_PAGE_BYTES
            and step.lifetimes[index].born != BEFORE_STEP
            and not (value.saved and facts.means.may_offload)
        ]
        whole_bytes = max(op_bytes)
        op_bytes = [
            _sliced_bytes(facts, op, size_bytes) for op, size_bytes in zip(ops, op_bytes, strict=True)
        ]
        needs = [op + rest for op, rest in zip(op_bytes, _live_bytes(step, small), strict=False)]
        position = max(range(len(ops)), key=needs.__getitem__)
        use_bytes = facts.unpageable_bytes + max(needs[position], 3 * largest_bytes)
        use_bytes += min(int(_SLICES_SHARE * use_bytes), whole_bytes - max(op_bytes))
    place = facts.places[position]
    budget_bytes = facts.budget_for(use_bytes + _SAFETY_BYTES)
    return Floor(budget_bytes, ops[position].name, place.module, place.source, op_bytes[position])


def _sliced_bytes(facts: StepFacts, op: TracedOp, whole_bytes: int) -> int:
    """Returns what an op needs at once in slices. A product keeps its weight, and may sum its gradient."""
    name = op.name.removesuffix(" in slices")
    if name not in facts.sliced_ops:
        return whole_bytes
    sizes = sorted(facts.step.sizes[index] for index in (*op.reads, *op.makes))
    return min(whole_bytes, 3 * sizes[-2]) if name.endswith("mm") and sizes[1:] else 0


def _forecasts(facts: StepFacts, floor_bytes: int) -> tuple[Forecast, ...]:
    """Plans the step for several budgets, from the floor to one that needs no eviction."""
    ample_bytes = max(facts.budget_for(facts.held_bytes + facts.step.peak_bytes + _SAFETY_BYTES), floor_bytes)
    # Closer together near the floor, where time changes fastest.
    shares = ((number / (_FORECASTS - 1)) ** 2 for number in range(_FORECASTS))
    forecasts = []
    for budget_bytes in dict.fromkeys(
        floor_bytes + int((ample_bytes - floor_bytes) * share) for share in shares
    ):
        plan, outcome, *_ = facts.plan_for(budget_bytes)
        is_used = {
            "offload": outcome.offloaded_bytes > 0,
            "recompute": any(each.verb not in (Verb.WRITE, Verb.FETCH) for each in plan.instructions),
            "page": plan.pages,
        }
        used = tuple(filter(is_used.get, is_used))
        if outcome.seconds < float("inf"):
            forecasts.append(Forecast(budget_bytes, outcome.backward_end_seconds, used, outcome.seconds))
    return tuple(forecasts)
