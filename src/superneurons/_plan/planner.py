"""Chooses keep, offload, recompute or pack for each saved value.

A draft recomputes or packs the values that are cheapest per byte until the excess is down to a quota, and
offloads the rest, earliest first, since those have the most compute to hide behind. The simulator judges
drafts across quotas and across limits on how much one replay may rebuild. A local search then refines the
best one, for as long as the step's length makes that worthwhile.
"""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple

from superneurons._plan.draft import READ_SLACK, Draft
from superneurons._plan.plan import Action, Link, Plan
from superneurons._plan.simulator import Outcome, simulate
from superneurons._plan.step import Step

_SEARCH_OPS = 400_000
"""Roughly how many ops a search may simulate in all, which gives long steps fewer drafts."""

_REFINING_OPS_PER_SECOND = 20_000
"""Simulated ops for each second that the step takes: about a fifth of one step's time."""

_GOOD_ENOUGH = 1.01


class Proposal(NamedTuple):
    plan: Plan
    outcome: Outcome


def make_plan(
    step: Step, room_bytes: int, link: Link | None, may_recompute: bool, effort: float = 1
) -> Proposal:
    """The fastest plan found that fits, or else the one with the lowest peak. No `link`, no offload."""
    if step.peak_bytes <= room_bytes:
        return Proposal(Plan(), simulate(step, Plan()))
    search = _Search(step, room_bytes, link, may_recompute, effort)
    return search.refine(search.run())


@dataclass(frozen=True, slots=True)
class _Settings:
    offload_share: float
    """The part of the excess that is left for offload."""
    max_chain_bytes: float


class _Search:
    def __init__(
        self, step: Step, room_bytes: int, link: Link | None, may_recompute: bool, effort: float
    ) -> None:
        self.effort = effort
        self.step = step
        self.room_bytes = room_bytes
        self.link = link
        self.drafts_left = max(3, int(effort * _SEARCH_OPS) // len(step.profile))
        self.tried: dict[_Settings, Proposal] = {}
        recipes = step.recipes if may_recompute else {}
        self.replay_cost = {index: recipe.seconds / step.sizes[index] for index, recipe in recipes.items()}
        self.choices: dict[int, list[Action | None]] = {
            index: [None, *[Action.OFFLOAD] * bool(link), *[Action.RECOMPUTE] * (index in recipes)]
            for index in step.gaps
        }
        for source in {source for recipe in recipes.values() for source in recipe.sources} & recipes.keys():
            self.choices[source].append(Action.RECOMPUTE_EACH_TIME)
        self.best_packed: set[int] = set()
        for index in step.gaps if may_recompute else ():
            if (value := step.trace.values[index]).packed_bytes:
                self.choices[index].append(Action.PACK)
                cost = value.packing_seconds / (value.size_bytes - value.packed_bytes)
                if cost < self.replay_cost.get(index, math.inf):
                    self.replay_cost[index] = cost
                    self.best_packed.add(index)
        self.cheapest_first = sorted(self.replay_cost, key=self.replay_cost.__getitem__)
        # Copies whose cost is mostly fixed go last.
        fixed_seconds = link.latency_seconds + 2 * link.compute_seconds(0) if link else 0
        worthwhile_bytes = fixed_seconds * link.write_bytes_per_second if link else 0
        self.earliest_first = sorted(
            step.gaps if link else (),
            key=lambda index: (step.sizes[index] < worthwhile_bytes, step.gaps[index].after),
        )

    def run(self) -> Proposal:
        chain_limits = [self.room_bytes / divisor for divisor in (4, 8, 2, 16, 1)]
        if not self.cheapest_first:
            return self._propose(_Settings(1, 0))
        self._consider(_Settings(0, chain_limits[0]))
        if self.link:
            for share in (1, 0.25, 0.5, 0.75):
                self._consider(_Settings(share, chain_limits[0]))
        for limit in (*chain_limits[1:], math.inf):
            self._consider(_Settings(self._best().offload_share, limit))
        if self.link:
            for distance in (1 / 8, 1 / 16, 1 / 32):
                best = self._best()
                for share in (best.offload_share - distance, best.offload_share + distance):
                    self._consider(_Settings(min(max(share, 0), 1), best.max_chain_bytes))
        return self.tried[self._best()]

    def refine(self, best: Proposal) -> Proposal:
        """Changes a few values' actions at a time. It also takes slightly worse plans, to get past them."""
        simulated_ops = self.effort * min(self.step.seconds * _REFINING_OPS_PER_SECOND, _SEARCH_OPS)
        attempts = int(simulated_ops) // len(self.step.profile)
        indices = [index for index, choices in self.choices.items() if len(choices) > 1]
        chance = random.Random(0)
        current = best
        for attempt in range(attempts if indices else 0):
            if self._rank(best) <= (False, 0, self.step.seconds * _GOOD_ENOUGH):
                break
            actions = dict(current.plan.actions)
            for index in chance.choices(indices, k=chance.randint(1, 3)):
                actions.pop(index, None)
                if action := chance.choice(self.choices[index]):
                    actions[index] = action
            proposal = self._judge(self._complete(actions, chance.choice([READ_SLACK, math.inf])))
            thrashes, overshoot_bytes, seconds = self._rank(current)
            tolerance = (best.outcome.seconds - self.step.seconds) * 0.3 * (1 - attempt / attempts)
            if self._rank(proposal) <= (
                thrashes,
                overshoot_bytes,
                seconds + tolerance * chance.random() ** 2,
            ):
                current = proposal
                best = min(best, current, key=self._rank)
        return best

    def _complete(self, actions: dict[int, Action], read_slack: float) -> Plan:
        draft = Draft(self.step, self.room_bytes, read_slack)
        for index, action in actions.items():
            draft.apply(index, action)
        return Plan(actions, draft.finish(self.link).fetch_at)

    def _rank(self, proposal: Proposal) -> tuple[bool, int, float]:
        outcome = proposal.outcome
        return math.isinf(outcome.seconds), max(outcome.peak_bytes - self.room_bytes, 0), outcome.seconds

    def _best(self) -> _Settings:
        return min(self.tried, key=lambda settings: self._rank(self.tried[settings]))

    def _consider(self, settings: _Settings) -> None:
        if settings not in self.tried and self.drafts_left > 0:
            self.tried[settings] = self._propose(settings)

    def _judge(self, plan: Plan) -> Proposal:
        self.drafts_left -= 1
        return Proposal(plan, simulate(self.step, plan, self.link, self.room_bytes))

    def _propose(self, settings: _Settings) -> Proposal:
        """Drafts don't count a replay's temporaries, so one that overshoots is drafted again, tighter."""
        target_bytes = self.room_bytes
        proposals = []
        for _ in range(3):
            draft = self._draft(settings, target_bytes)
            exhausted = draft.excess_bytes > 0
            proposals.append(self._judge(draft.finish(self.link)))
            overshoot_bytes = proposals[-1].outcome.peak_bytes - self.room_bytes
            if overshoot_bytes <= 0 or exhausted or self.drafts_left <= 0:
                break
            target_bytes -= overshoot_bytes
        proposals.append(self._turn_memory_centric(draft, proposals[-1]))
        return min(proposals, key=self._rank)

    def _draft(self, settings: _Settings, target_bytes: int) -> Draft:
        draft = Draft(self.step, target_bytes)
        quota_bytes = draft.excess_bytes * settings.offload_share
        self._recompute_down_to(draft, quota_bytes, settings.max_chain_bytes)
        for index in self.earliest_first:
            if index not in draft.actions and draft.relief_bytes(index) > 0:
                draft.offload(index)
        for index in sorted(draft.actions, key=lambda index: self._regret(draft, index), reverse=True):
            draft.keep_if_room(index)
        return draft

    def _recompute_down_to(self, draft: Draft, quota_bytes: float, max_chain_bytes: float) -> None:
        for index in self.cheapest_first:
            if draft.relief_bytes(index) <= quota_bytes:
                continue
            if index in self.best_packed:
                draft.pack(index)
            else:
                draft.recompute(index, max_chain_bytes)

    def _regret(self, draft: Draft, index: int) -> tuple[bool, float]:
        """Late copies are the least hidden, and dear replays the most worth sparing."""
        if draft.actions[index] is Action.OFFLOAD:
            return True, self.step.gaps[index].after
        return False, self.replay_cost[index]

    def _turn_memory_centric(self, draft: Draft, proposal: Proposal) -> Proposal:
        """The paper's cost-aware rule: a chain is replayed once, unless keeping its outputs doesn't fit."""
        best = proposal
        while best.outcome.peak_bytes > self.room_bytes and self.drafts_left > 0:
            actions, peak_at = best.plan.actions, best.outcome.peak_at
            gaps = {index: self.step.gaps[index] for index in actions if actions[index] is Action.RECOMPUTE}
            begun = {draft.chain(index) for index, gap in gaps.items() if gap.until <= peak_at}
            early = [
                index for index, gap in gaps.items() if gap.until > peak_at and draft.chain(index) in begun
            ]
            if not early:
                break
            changed = {**actions, **dict.fromkeys(early, Action.RECOMPUTE_EACH_TIME)}
            attempt = self._judge(Plan(changed, best.plan.fetch_at))
            if self._rank(attempt) >= self._rank(best):
                break
            best = attempt
        return best
