"""Chooses what leaves memory in each gap, and how.

A draft drops or packs the activations that are cheapest per byte until the excess is down to a quota. It
copies out the rest, and state if it may page, starting with what is idle for longest. The simulator judges
drafts across quotas, limits on how much one replay may rebuild, and room set aside for copies under way. A
local search then refines the best one, for as long as the step's length makes that worthwhile.

With a tolerance, a second search may also encode activations, to keep them in place or to shorten their
copies. Its plan is taken only if the exact one doesn't fit or is clearly slower.
"""

import math
import random
from dataclasses import dataclass, replace
from typing import NamedTuple

from superneurons._plan.draft import READ_SLACK, Draft
from superneurons._plan.link import Link
from superneurons._plan.liveness import Gap
from superneurons._plan.plan import COPIES, ENCODINGS, Plan, Verb
from superneurons._plan.simulator import Outcome, simulate
from superneurons._plan.step import Step

_SEARCH_OPS = 400_000
"""Roughly how many ops a search may simulate in all, which gives long steps fewer drafts."""

_REFINING_OPS_PER_SECOND = 20_000
"""Simulated ops for each second that the step takes: about a fifth of one step's time."""

_GOOD_ENOUGH = 1.01

_STRAINED, _PAGING_GAIN = 1.15, 1.05
"""Paging is looked into if a plan without it slows the step by the first, and has to gain the second."""

_ENCODING_GAIN = 1.05
"""A plan that rounds has to be this much faster than an exact one that fits."""
_PRICE_OF_BITS = 1.02
"""Wider codes are taken if they slow the step by no more than this."""


@dataclass(frozen=True, slots=True)
class Means:
    link: Link | None
    may_offload: bool = True
    may_recompute: bool = True
    may_page: bool = False


class DraftSettings(NamedTuple):
    """All that decides a draft."""

    pages: bool
    copied_share: float
    """Of the excess that replays could deal with, the part that is left for copies."""
    chain_share: float
    """Of the memory, the most that one replay may rebuild."""
    transit_share: float
    """Of the memory, what is set aside for copies on their way out or in."""
    bits: int = 0
    """The least for an encoded element. With none, nothing is encoded."""
    encoding_weight: float = 1
    """Scales the cost of encoding in place. Cheap replays may otherwise keep too many sources exact."""
    shortened_share: float = 0
    """Of the copies that could be of codes, the part that is."""


class Proposal(NamedTuple):
    plan: Plan
    outcome: Outcome
    choices: dict[Gap, Verb]
    settings: DraftSettings | None = None


def make_plan(
    step: Step, room_bytes: int, means: Means, effort: float = 1, hint: DraftSettings | None = None
) -> Proposal:
    """The fastest plan found that fits, or else the one with the lowest peak.

    `room_bytes` is with all state in memory, and may be negative. `hint` is from the plan for a like step.
    """
    if step.peak_bytes <= room_bytes:
        return Proposal(Plan(), simulate(step, Plan()), {})
    if hint:
        proposal = _Search(step, room_bytes, means, effort, pages=hint.pages).run_near(hint)
        if proposal.outcome.peak_bytes <= room_bytes:
            return proposal
    exact = _search(step, room_bytes, means, effort, bits=0)
    widths = sorted(
        {bits for value in step.trace.values if value.encodable for bits, _ in value.encodable.sizes}
    )
    if not widths or _rank(exact, room_bytes) <= (False, 0, _ENCODING_GAIN * simulate(step, Plan()).seconds):
        return exact
    rounded = _search(step, room_bytes, means, effort, bits=widths[0])
    if _rank(rounded, room_bytes, _ENCODING_GAIN) >= _rank(exact, room_bytes):
        return exact
    is_needed = _rank(exact, room_bytes)[:2] > (False, 0)
    return _Search(step, room_bytes, means, effort, pages=rounded.plan.pages).widen(
        rounded, widths, is_needed
    )


def _search(step: Step, room_bytes: int, means: Means, effort: float, *, bits: int) -> Proposal:
    may_page = means.may_page and means.link is not None and bool(step.state_gaps)
    proposals = []
    if room_bytes > 0 or not may_page:
        proposals.append(_Search(step, room_bytes, means, effort, pages=False).run(bits))
        outcome = proposals[0].outcome
        if not may_page or (
            outcome.peak_bytes <= room_bytes and outcome.seconds <= _STRAINED * simulate(step, Plan()).seconds
        ):
            return proposals[0]
    proposals.append(_Search(step, room_bytes, means, effort, pages=True).run(bits))
    return min(proposals, key=lambda each: _rank(each, room_bytes, _PAGING_GAIN if each.plan.pages else 1))


def _rank(proposal: Proposal, room_bytes: int, handicap: float = 1) -> tuple[bool, int, float]:
    outcome = proposal.outcome
    return math.isinf(outcome.seconds), max(outcome.peak_bytes - room_bytes, 0), handicap * outcome.seconds


class _Search:
    def __init__(self, step: Step, room_bytes: int, means: Means, effort: float, *, pages: bool) -> None:
        self.step = step
        self.room_bytes = room_bytes
        self.link = means.link if means.may_offload or pages else None
        self.effort = effort
        self.pages = pages
        self.memory_bytes = max(room_bytes + pages * sum(step.sizes[index] for index in step.state), 0)
        self.drafts_left = max(3, int(effort * _SEARCH_OPS) // len(step.profile))
        self.tried: dict[DraftSettings, Proposal] = {}

        self.options: dict[Gap, list[Verb | None]] = {gap: [None] for gap in step.gaps.values()}
        copyable = list(self.options) if self.link and means.may_offload else []
        for gap in copyable:
            self.options[gap].append(Verb.WRITE)
        self.replay_cost: dict[Gap, tuple[float, Verb]] = {}
        """Seconds for each byte freed, by the cheaper of dropping and packing."""
        if means.may_recompute:
            self._find_replays()
        self.cheapest_first = sorted(self.replay_cost, key=lambda gap: self.replay_cost[gap][0])
        self.replayable_bytes = sum(step.sizes[gap.value] for gap in self.replay_cost)
        self.encodable = {
            gap: encodable
            for index, gap in step.gaps.items()
            if (encodable := step.trace.values[index].encodable)
        }
        self.merit = {gap: self._merit(gap) for gap in (*copyable, *(step.state_gaps if pages else ()))}
        self.idlest_first = sorted(self.merit, key=self.merit.__getitem__, reverse=True)

    def _find_replays(self) -> None:
        step = self.step
        sources = {source for recipe in step.recipes.values() for source in recipe.sources}
        for index, gap in step.gaps.items():
            if recipe := step.recipes.get(index):
                self.options[gap] += [Verb.DROP, Verb.DROP_EACH_TIME] if index in sources else [Verb.DROP]
                self.replay_cost[gap] = recipe.seconds / step.sizes[index], Verb.DROP
            if 0 < (value := step.trace.values[index]).packed_bytes < value.size_bytes:
                self.options[gap].append(Verb.PACK)
                cost = value.packing_seconds / (value.size_bytes - value.packed_bytes)
                if gap not in self.replay_cost or cost < self.replay_cost[gap][0]:
                    self.replay_cost[gap] = cost, Verb.PACK

    def _merit(self, gap: Gap) -> tuple[bool, float]:
        """Idle time for each crossing of the link. Copies whose cost is mostly fixed come last."""
        step, link = self.step, self.link
        assert link
        fixed_seconds = link.latency_seconds + 2 * link.compute_seconds(0)
        is_worthwhile = step.sizes[gap.value] >= fixed_seconds * link.write_bytes_per_second
        idle_seconds = step.starts_at[min(gap.until, len(step.profile))] - step.starts_at[gap.after + 1]
        is_frozen = gap.value not in step.gaps and gap.value not in step.written_state
        return is_worthwhile, idle_seconds * (2 if is_frozen else 1)

    def run(self, bits: int) -> Proposal:
        first = DraftSettings(self.pages, 0, 1 / 4, 1 / 8 if self.pages else 0, bits)
        self._consider(first)
        if bits:
            self._try_encodings(first)
        if self.link and (self.cheapest_first or bits):
            self._vary("copied_share", 1, 0.25, 0.5, 0.75)
        if self.link and bits:
            self._vary("shortened_share", 0, 0.25, 0.5, 0.75, 1)
        if self.link:
            self._vary("transit_share", *((1 / 4, 1 / 16, 1 / 32, 0) if self.pages else (1 / 16, 1 / 8)))
        if self.cheapest_first:
            self._vary("chain_share", 1 / 8, 1 / 2, 1 / 16, 1, math.inf)
        for distance in (1 / 8, 1 / 16, 1 / 32):
            self._nudge(distance)
        return self._refine(self._best())

    def run_near(self, hint: DraftSettings) -> Proposal:
        self._consider(hint)
        return self._best()

    def _try_encodings(self, first: DraftSettings) -> None:
        for gap in self.encodable:
            self.options[gap] += ENCODINGS if gap in self.merit else [Verb.ENCODE]
        if self.cheapest_first:
            self._consider(first._replace(encoding_weight=0))
        if self.link:
            self._consider(first._replace(encoding_weight=math.inf, shortened_share=1))
            self._consider(first._replace(copied_share=1, shortened_share=1))

    def widen(self, narrowest: Proposal, widths: list[int], is_needed: bool) -> Proposal:
        """Gives codes as many bits as there is room for, though more values may then have to be encoded.

        Where no exact plan fits, the time that this takes is accepted. Otherwise speed was the whole point.
        """

        def seconds(proposal: Proposal) -> float:
            return proposal.outcome.seconds - is_needed * proposal.outcome.encoding_seconds

        assert narrowest.settings
        best = narrowest
        for bits in widths[1:]:
            self.drafts_left = max(self.drafts_left, 3)
            wider = self._propose(narrowest.settings._replace(bits=bits))
            if wider.outcome.peak_bytes > self.room_bytes or seconds(wider) > _PRICE_OF_BITS * seconds(
                narrowest
            ):
                break
            best = wider
        return best

    def _vary(self, name: str, *candidates: float) -> None:
        best = self._best().settings
        assert best
        for candidate in candidates:
            self._consider(best._replace(**{name: candidate}))  # type: ignore[arg-type]

    def _nudge(self, distance: float) -> None:
        if self.link and (best := self._best().settings) and (self.cheapest_first or best.bits):
            share = best.copied_share
            self._vary("copied_share", max(share - distance, 0), min(share + distance, 1))

    def _refine(self, best: Proposal) -> Proposal:
        """Changes a few choices at a time. It also takes slightly worse plans, to get past them."""
        simulated_ops = self.effort * min(self.step.seconds * _REFINING_OPS_PER_SECOND, _SEARCH_OPS)
        gaps = [gap for gap, options in self.options.items() if len(options) > 1]
        attempts = int(simulated_ops) // len(self.step.profile) if gaps and not self.pages else 0
        chance = random.Random(0)
        current, bits = best, best.plan.bits
        for attempt in range(attempts):
            if self._rank(best) <= (False, 0, self.step.seconds * _GOOD_ENOUGH):
                break
            choices = dict(current.choices)
            for gap in chance.choices(gaps, k=chance.randint(1, 3)):
                choices.pop(gap, None)
                if verb := chance.choice(self.options[gap]):
                    choices[gap] = verb
            draft = Draft(self.step, self.room_bytes, bits=bits)
            for gap, verb in choices.items():
                draft.evict(gap, verb)
            plan = draft.finish(self.link, 0, chance.choice([READ_SLACK, math.inf]))
            proposal = self._judge(plan, draft.choices, best.settings)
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

    def _rank(self, proposal: Proposal) -> tuple[bool, int, float]:
        return _rank(proposal, self.room_bytes)

    def _best(self) -> Proposal:
        return min(self.tried.values(), key=self._rank)

    def _consider(self, settings: DraftSettings) -> None:
        if settings not in self.tried and self.drafts_left > 0:
            self.tried[settings] = self._propose(settings)

    def _judge(self, plan: Plan, choices: dict[Gap, Verb], settings: DraftSettings | None) -> Proposal:
        self.drafts_left -= 1
        return Proposal(plan, simulate(self.step, plan, self.link, self.room_bytes), choices, settings)

    def _propose(self, settings: DraftSettings) -> Proposal:
        """Drafts don't count a replay's temporaries, so one that overshoots is drafted again, tighter."""
        transit_bytes = int(settings.transit_share * self.memory_bytes)
        target_bytes = self.room_bytes - transit_bytes
        proposals = []
        for _ in range(3):
            draft = self._draft(settings, target_bytes)
            exhausted = draft.excess_bytes > transit_bytes
            proposals.append(
                self._judge(draft.finish(self.link, transit_bytes // 2), draft.choices, settings)
            )
            overshoot_bytes = proposals[-1].outcome.peak_bytes - self.room_bytes
            if overshoot_bytes <= 0 or exhausted or self.drafts_left <= 0:
                break
            target_bytes -= overshoot_bytes
        proposals.append(self._turn_memory_centric(draft, proposals[-1]))
        return min(proposals, key=self._rank)

    def _draft(self, settings: DraftSettings, target_bytes: int) -> Draft:
        draft = Draft(self.step, target_bytes, pages=self.pages, bits=settings.bits)
        in_place, freeable_bytes = self._ways_in_place(settings)
        excess_bytes = draft.excess_bytes
        quota_bytes = excess_bytes - min(excess_bytes, freeable_bytes) * (1 - settings.copied_share)
        for gap, verb in in_place:
            if draft.relief_bytes(gap) > (quota_bytes if settings.copied_share else 0):
                draft.evict(gap, verb, settings.chain_share * max(self.memory_bytes, 1))
        shortened = 0.0
        for gap in self.idlest_first:
            if gap not in draft.choices and draft.relief_bytes(gap) > 0:
                shortened += settings.shortened_share * (gap in self.encodable)
                if shortened >= 1:
                    shortened -= 1
                    draft.evict(gap, Verb.WRITE_ENCODED)
                draft.evict(gap, Verb.WRITE)
        # Copies that are least hidden are the most worth sparing, and then dear replays.
        copies = [gap for gap in reversed(self.idlest_first) if draft.choices.get(gap) in COPIES]
        replays = [gap for gap, verb in reversed(in_place) if draft.choices.get(gap) is verb]
        for gap in (*copies, *replays):
            draft.keep_if_room(gap)
        return draft

    def _ways_in_place(self, settings: DraftSettings) -> tuple[list[tuple[Gap, Verb]], int]:
        """Those that need no copy, cheapest first, and the size of the values that they apply to."""
        if not settings.bits or math.isinf(settings.encoding_weight):
            return [(gap, self.replay_cost[gap][1]) for gap in self.cheapest_first], self.replayable_bytes
        sizes = self.step.sizes
        ways = [(cost, gap, verb) for gap, (cost, verb) in self.replay_cost.items()]
        for gap, encodable in self.encodable.items():
            cost = encodable.seconds / (sizes[gap.value] - encodable.size_bytes(settings.bits))
            # Costs that differ only by rounding mustn't decide, or the values saved last might go first.
            ways.append((float(f"{settings.encoding_weight * cost:.1e}"), gap, Verb.ENCODE))
        ways.sort(key=lambda way: (way[0], way[1].after))
        freeable_bytes = sum(sizes[gap.value] for gap in {*self.replay_cost, *self.encodable})
        return [(gap, verb) for _, gap, verb in ways], freeable_bytes

    def _turn_memory_centric(self, draft: Draft, proposal: Proposal) -> Proposal:
        """The paper's cost-aware rule: a chain is replayed once, unless keeping its outputs doesn't fit."""
        best = proposal
        while best.outcome.peak_bytes > self.room_bytes and self.drafts_left > 0:
            peak_at = best.outcome.peak_at
            dropped = [gap for gap, verb in best.choices.items() if verb is Verb.DROP]
            begun = {draft.chain(gap.value) for gap in dropped if gap.until <= peak_at}
            early = {
                gap.value: gap for gap in dropped if gap.until > peak_at and draft.chain(gap.value) in begun
            }
            if not early:
                break
            instructions = tuple(
                each._replace(verb=Verb.DROP_EACH_TIME) if each.value in early else each
                for each in best.plan.instructions
            )
            choices = best.choices | dict.fromkeys(early.values(), Verb.DROP_EACH_TIME)
            attempt = self._judge(replace(best.plan, instructions=instructions), choices, best.settings)
            if self._rank(attempt) >= self._rank(best):
                break
            best = attempt
        return best
