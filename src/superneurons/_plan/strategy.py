"""Decides how much of the model's state gives way to activations, and plans those in the room it leaves."""

from collections.abc import Callable
from dataclasses import dataclass

from superneurons._plan.plan import Link, Plan
from superneurons._plan.planner import make_plan
from superneurons._plan.simulator import Outcome
from superneurons._plan.step import Step

_STRAINED = 1.25
"""Paging is looked into only for a plan that doesn't fit, or that slows the step by this much."""


@dataclass(frozen=True, slots=True)
class Means:
    link: Link | None
    may_offload: bool
    may_recompute: bool

    @property
    def offload_link(self) -> Link | None:
        return self.link if self.may_offload else None


@dataclass(frozen=True, slots=True)
class Strategy:
    plan: Plan
    outcome: Outcome
    room_bytes: int
    """What the plan was made for, with the room that paging adds."""
    pages: bool
    seconds: float

    @property
    def overshoot_bytes(self) -> int:
        return max(self.outcome.peak_bytes - self.room_bytes, 0)

    @property
    def paging_seconds(self) -> float:
        return self.seconds - self.outcome.seconds if self.seconds > self.outcome.seconds else 0

    def as_planned(self, step: Step) -> Step:
        return step.with_state_paged if self.pages else step


def choose_strategy(
    step: Step, room_bytes: int, means: Means, spare_bytes: Callable[[], int] | None = None, effort: float = 1
) -> Strategy:
    """`room_bytes` is with all state in memory, and may be negative. Paging can add `spare_bytes()`."""
    link = means.link
    strategies = []
    if room_bytes > 0 or not (spare_bytes and link):
        plan, outcome = make_plan(step, room_bytes, means.offload_link, means.may_recompute, effort)
        strategies.append(Strategy(plan, outcome, room_bytes, False, outcome.seconds))
        if not strategies[0].overshoot_bytes and outcome.seconds <= _STRAINED * step.seconds:
            return strategies[0]
    if spare_bytes and link:
        paged, least = step.with_state_paged, max(room_bytes, 0)
        most = max(min(room_bytes + spare_bytes(), paged.peak_bytes), least)
        for room in dict.fromkeys(least + (most - least) // divisor for divisor in (1, 2, 8)):
            plan, outcome = make_plan(paged, room, means.offload_link, means.may_recompute, effort)
            # State leaves at the peak, and gradients that don't fit beside it leave afterwards.
            paged_bytes = max(outcome.peak_bytes, step.profile[-1], 0) - room_bytes
            seconds = _with_paging(outcome, max(paged_bytes, 0), link)
            strategies.append(Strategy(plan, outcome, room, True, seconds))
            if strategies[-1].overshoot_bytes:
                break
    return min(
        strategies,
        key=lambda each: (
            each.overshoot_bytes > 0,
            -each.room_bytes * bool(each.overshoot_bytes),
            each.seconds,
        ),
    )


def _with_paging(outcome: Outcome, paged_bytes: int, link: Link) -> float:
    moved_bytes = paged_bytes + outcome.offloaded_bytes
    link_seconds = link.write_seconds(moved_bytes) + link.read_seconds(moved_bytes)
    return max(outcome.seconds + 2 * paged_bytes * link.compute_seconds_per_byte, link_seconds)
