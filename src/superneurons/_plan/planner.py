"""Chooses what leaves memory in each gap, and how.

A draft drops or packs the activations that are cheapest per byte until the excess is down to a quota. It
copies out the rest, and state if it may page, starting with what is idle for longest. The simulator judges
drafts across quotas, limits on how much one replay may rebuild, and room set aside for copies under way. A
local search then refines the best one, for as long as the step's length makes that worthwhile.

Drafts that checkpoint never drop what crosses the narrowest cuts of forward, and hold it if autograd doesn't
save it. A replay then stays between two cuts, as it does when each block is checkpointed by hand.

With a tolerance, a second search makes drafts that may also round activations to a number of bits. Its plan
is taken only if the exact one doesn't fit or is clearly slower.
"""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from superneurons._plan.cuts import Cuts
from superneurons._plan.draft import READ_SLACK, Draft
from superneurons._plan.link import Link
from superneurons._plan.liveness import Gap
from superneurons._plan.plan import COPIES, DROPS, ENCODINGS, Plan, Verb
from superneurons._plan.simulator import Outcome, simulate
from superneurons._plan.step import Step

_SEARCH_OPS = 400_000
"""A search may simulate about this many ops in all, which gives long steps few drafts."""

_REFINING_OPS_PER_SECOND = 20_000
"""Refining simulates this many ops for each second of the step, which takes about a fifth of a step."""

_GOOD_ENOUGH = 1.01

_TRIES = 3
"""A draft that overshoots is made at most this often."""

_SPACINGS = (4, 8, 16, 32, 64, 128)
"""A transformer's block saves 8 to 50 times its input. The first spacing decides what may be held."""

_PAGING_THRESHOLD, _PAGING_GAIN = 1.15, 1.05
"""Paging is looked into if a plan without it slows the step by the first, and has to gain the second."""

_ENCODING_GAIN = 1.05
"""A plan that rounds has to be this much faster than an exact one that fits."""
_MAX_WIDENING_SLOWDOWN = 1.02
"""Wider codes are taken if they slow the step by no more than this."""


@dataclass(frozen=True, slots=True)
class Means:
    """Says which techniques a plan may use, and how fast its copies are."""

    link: Link | None
    may_offload: bool = True
    may_recompute: bool = True
    may_page: bool = False


class DraftSettings(NamedTuple):
    """Holds all the choices that decide a draft."""

    pages: bool
    bits: int
    """A rounded number gets at least this many. With 0, nothing is rounded."""
    copied_share: float
    """Copies get this share of the excess that could be freed without them."""
    chain_share: float
    """One replay may rebuild at most this share of the memory."""
    transit_share: float
    """This share of the memory is set aside for copies on their way out or in."""
    spacing: float = 0
    """The checkpoints of this spacing are never dropped. With 0 there are none, and nothing is held."""
    spares_tiers: bool = False
    """State that leaves at all leaves whenever that helps, so that few values need a copy."""


class Proposal(NamedTuple):
    """Holds a plan, its simulated outcome, and the choices that led to it."""

    plan: Plan
    outcome: Outcome
    choices: dict[Gap, Verb]
    settings: DraftSettings | None = None


class _Way(NamedTuple):
    """Describes one way to free a value's memory without copying it."""

    cost: tuple[bool, float]
    """This is whether it prevents the rounding of other values, and then its seconds for each byte freed."""
    gap: Gap
    verb: Verb


def make_plan(
    step: Step, room_bytes: int, means: Means, effort: float = 1, hint: DraftSettings | None = None
) -> Proposal:
    """Returns the fastest plan found that fits, or else the one with the lowest peak.

    `room_bytes` is with all state in memory, and may be negative. `hint` is from the plan for a like step.
    """
    if step.peak_bytes <= room_bytes:
        return Proposal(Plan(), simulate(step, Plan()), {})
    if hint:
        proposal = _Search(step, room_bytes, means, effort, hint.pages, hint.bits).adapt(hint)
        if not _rank(proposal, room_bytes)[1]:
            return proposal
    exact = _search(step, room_bytes, means, effort, bits=0)
    widths = sorted(
        {bits for value in step.trace.values if value.encodable for bits, _ in value.encodable.sizes}
    )
    if not widths or _fits_within(exact, room_bytes, _ENCODING_GAIN * simulate(step, Plan()).seconds):
        return exact
    best = narrowest = _search(step, room_bytes, means, effort, bits=widths[0])
    if _rank(narrowest, room_bytes, _ENCODING_GAIN) >= _rank(exact, room_bytes):
        return exact

    # Codes get as many bits as there is room for, though more values may then have to be rounded. Where no
    # exact plan fits, the time that this takes is accepted. Otherwise speed was the whole point.
    is_needed = _rank(exact, room_bytes)[:2] > (False, 0)

    def seconds(proposal: Proposal) -> float:
        return proposal.outcome.seconds - is_needed * proposal.outcome.encoding_seconds

    for bits in widths[1:]:
        wider = _Search(step, room_bytes, means, effort / len(widths), narrowest.plan.pages, bits).run()
        if wider.outcome.peak_bytes > room_bytes or seconds(wider) > _MAX_WIDENING_SLOWDOWN * seconds(
            narrowest
        ):
            break
        best = wider
    return best


def _search(step: Step, room_bytes: int, means: Means, effort: float, *, bits: int) -> Proposal:
    """Searches without paging, and then with it if that plan doesn't fit or is slow."""
    may_page = means.may_page and means.link is not None and bool(step.state_gaps)
    proposals = []
    if room_bytes > 0 or not may_page:
        search = _Search(step, room_bytes, means, effort, False, bits)
        proposals.append(search.run())
        if not may_page or _fits_within(proposals[0], room_bytes, _PAGING_THRESHOLD * search.plain_seconds):
            return proposals[0]
    proposals.append(_Search(step, room_bytes, means, effort, True, bits).run())
    return min(proposals, key=lambda each: _rank(each, room_bytes, _PAGING_GAIN if each.plan.pages else 1))


def _rank(proposal: Proposal, room_bytes: int, handicap: float = 1) -> tuple[bool, int, float]:
    """Orders plans by whether they thrash, then by their overshoot, tiers included, and then by time."""
    outcome = proposal.outcome
    overshoot_bytes = max(outcome.peak_bytes - room_bytes, 0) + proposal.plan.unplaced_bytes
    return math.isinf(outcome.seconds), overshoot_bytes, handicap * outcome.seconds


def _fits_within(proposal: Proposal, room_bytes: int, seconds: float) -> bool:
    return _rank(proposal, room_bytes) <= (False, 0, seconds)


class _Drafter:
    """Ranks the ways to free each value of a step, and makes drafts from them."""

    def __init__(self, step: Step, means: Means, memory_bytes: int, pages: bool, bits: int) -> None:
        self.step, self.memory_bytes, self.pages, self.bits = step, memory_bytes, pages, bits
        self.link = means.link if means.may_offload or pages else None
        self.options: dict[Gap, list[Verb | None]] = {gap: [None] for gap in step.gaps.values()}
        copyable = list(self.options) if self.link and means.may_offload else []
        for gap in copyable:
            self.options[gap].append(Verb.WRITE)
        copied = (*copyable, *(step.state_gaps if pages else ()))
        self.idlest_first = sorted(copied, key=self._merit_of_copying, reverse=True)

        values = step.trace.values
        self.encodable = {index: each for index in step.gaps if bits and (each := values[index].encodable)}
        ways = [*(self._exact_ways() if means.may_recompute else ()), *self._rounding_ways()]
        self.cheapest_first = [(way.gap, way.verb) for way in sorted(ways, key=lambda way: way.cost)]
        """These are the ways to free memory without a copy."""
        self.freeable_bytes = sum(step.sizes[index] for index in {way.gap.value for way in ways})

    def _exact_ways(self) -> Iterator[_Way]:
        """Lists the cheaper of dropping and packing for each activation, and adds both to its options."""
        step = self.step
        sources = {source for recipe in step.recipes.values() for source in recipe.sources}
        for index, gap in step.gaps.items():
            ways = []
            if recipe := step.recipes.get(index):
                self.options[gap] += DROPS if index in sources else [Verb.DROP]
                # Its sources would have to stay exact, so it comes after all rounding.
                prevents_rounding = any(source in self.encodable for source in recipe.sources)
                ways.append(_Way((prevents_rounding, recipe.seconds / step.sizes[index]), gap, Verb.DROP))
            if 0 < (value := step.trace.values[index]).packed_bytes < value.size_bytes:
                self.options[gap].append(Verb.PACK)
                cost = value.packing_seconds / (value.size_bytes - value.packed_bytes)
                ways.append(_Way((False, cost), gap, Verb.PACK))
            if ways:
                yield min(ways, key=lambda way: way.cost)

    def _rounding_ways(self) -> Iterator[_Way]:
        for index, encodable in self.encodable.items():
            gap = self.step.gaps[index]
            self.options[gap] += ENCODINGS if Verb.WRITE in self.options[gap] else [Verb.ENCODE]
            cost = encodable.seconds / (self.step.sizes[index] - encodable.size_bytes(self.bits))
            # Costs that differ only in their last digits mustn't decide, or the last saves might go first.
            yield _Way((False, float(f"{cost:.1e}")), gap, Verb.ENCODE)

    def _merit_of_copying(self, gap: Gap) -> tuple[bool, float]:
        """Ranks a copy by its idle time for each crossing of the link. Those too small to pay come last."""
        step, link = self.step, self.link
        assert link
        fixed_seconds = link.latency_seconds + 2 * link.compute_seconds(0)
        is_worthwhile = step.sizes[gap.value] >= fixed_seconds * link.write_bytes_per_second
        idle_seconds = step.starts_at[min(gap.until, len(step.profile))] - step.starts_at[gap.after + 1]
        is_frozen = gap.value not in step.gaps and gap.value not in step.written_state
        return is_worthwhile, idle_seconds * (2 if is_frozen else 1)

    def draft(self, settings: DraftSettings, target_bytes: int, kept: frozenset[int]) -> Draft:
        draft = Draft(self.step, target_bytes, pages=self.pages, bits=self.bits)
        excess_bytes = draft.excess_bytes
        quota_bytes = excess_bytes - min(excess_bytes, self.freeable_bytes) * (1 - settings.copied_share)
        for gap, verb in self.cheapest_first:
            if verb in DROPS and gap.value in kept:
                continue
            if draft.relief_bytes(gap) > (quota_bytes if settings.copied_share else 0):
                draft.evict(gap, verb, settings.chain_share * max(self.memory_bytes, 1))
        if self.link:
            self._copy_the_rest(
                draft, self.link, self._by_value if settings.spares_tiers else self.idlest_first
            )
        # Copies that are least hidden are the most worth sparing, and then dear replays.
        copies = [gap for gap in reversed(self.idlest_first) if draft.choices.get(gap) in COPIES]
        replays = [gap for gap, verb in reversed(self.cheapest_first) if draft.choices.get(gap) is verb]
        for gap in (*copies, *replays):
            draft.keep_if_room(gap)
        return draft

    @cached_property
    def _by_value(self) -> list[Gap]:
        """Lists all the gaps of each value together, starting with the values that are idle at the peak."""
        peak_at = self.step.profile.index(self.step.peak_bytes)
        gaps = sorted(self.idlest_first, key=lambda gap: not gap.after < peak_at < gap.until)
        turns = {index: turn for turn, index in enumerate(dict.fromkeys(gap.value for gap in gaps))}
        return sorted(gaps, key=lambda gap: turns[gap.value])

    def _copy_the_rest(self, draft: Draft, link: Link, gaps: list[Gap]) -> None:
        """Copies out until the step fits. A value is rounded first if the link would fall behind."""
        step, late_seconds = self.step, 0.0
        # The compute up to the peak hides the copies, and is shared out among their bytes.
        hidden_seconds = step.starts_at[step.profile.index(step.peak_bytes)]
        hidden_seconds_per_byte = hidden_seconds / max(draft.excess_bytes, 1) if self.bits else math.inf
        for gap in gaps:
            if gap in draft.choices or draft.relief_bytes(gap) <= 0:
                continue
            size_bytes = step.sizes[gap.value]
            late_seconds += link.write_seconds(size_bytes) - hidden_seconds_per_byte * size_bytes
            if late_seconds > 0 and (encodable := self.encodable.get(gap.value)):
                spared_seconds = link.write_seconds(size_bytes - encodable.size_bytes(self.bits))
                if encodable.seconds < 2 * spared_seconds:  # It is spared on the way back too.
                    draft.evict(gap, Verb.WRITE_ENCODED)
                    late_seconds -= (spared_seconds + encodable.seconds / 2) * (gap in draft.choices)
            draft.evict(gap, Verb.WRITE)


class _Search:
    """Looks for the best plan that pages or doesn't, and that rounds to one width or not at all."""

    def __init__(
        self, step: Step, room_bytes: int, means: Means, effort: float, pages: bool, bits: int
    ) -> None:
        self.step, self.room_bytes, self.means, self.effort = step, room_bytes, means, effort
        self.link = means.link if means.may_offload or pages else None
        self.pages, self.bits = pages, bits
        self.memory_bytes = max(room_bytes + pages * sum(step.sizes[index] for index in step.state), 0)
        self.drafts_left = max(3, int(effort * _SEARCH_OPS) // len(step.profile))
        self.tried: dict[DraftSettings, Proposal] = {}
        self.checkpoints = cache(Cuts(step).checkpoints)

    @cached_property
    def plain_seconds(self) -> float:
        return simulate(self.step, Plan()).seconds

    @cached_property
    def _plain(self) -> _Drafter:
        return _Drafter(self.step, self.means, self.memory_bytes, self.pages, self.bits)

    @cached_property
    def _holding(self) -> _Drafter:
        step = self.step.holding(self.checkpoints(_SPACINGS[0]) & self.step.holds.keys())
        return _Drafter(step, self.means, self.memory_bytes, self.pages, self.bits)

    def _drafter(self, settings: DraftSettings | None) -> _Drafter:
        return self._holding if settings and settings.spacing else self._plain

    def run(self) -> Proposal:
        """Varies one setting at a time, from the best draft so far, and refines the best of all."""
        first = DraftSettings(self.pages, self.bits, 0, 1 / 4, 1 / 8 if self.pages else 0)
        self._consider(first)
        if self.means.may_recompute:
            self._consider(first._replace(chain_share=math.inf, spacing=_SPACINGS[0]))
        if self.pages and self.tried[self._best_settings()].plan.tiers:
            self.drafts_left += 2
            self._vary("spares_tiers", True)
        may_mix = self.link and self._drafter(self._best_settings()).cheapest_first
        if may_mix:
            # A draft that replays over and over uses up the search, though copies alone may do far better.
            if self.tried[self._best_settings()].outcome.replayed_ops > len(self.step.profile):
                self.drafts_left = max(self.drafts_left, _TRIES)
            self._vary("copied_share", 1, 0.25, 0.5, 0.75)
        if self.link:
            self._vary("transit_share", *((1 / 4, 1 / 16, 1 / 32, 0) if self.pages else (1 / 16, 1 / 8)))
        if self.means.may_recompute:
            self._vary_spacing()
        best = self._best_settings()
        may_drop = any(verb is not Verb.ENCODE for _, verb in self._plain.cheapest_first)
        if may_drop and (not best.spacing or self._is_worse_than_checkpointing()):
            for share in (1 / 8, 1 / 2, 1 / 16, 1, math.inf):
                self._consider(best._replace(chain_share=share, spacing=0))
        for distance in (1 / 8, 1 / 16, 1 / 32) if may_mix else ():
            share = self._best_settings().copied_share
            self._vary("copied_share", max(share - distance, 0), min(share + distance, 1))
        return self._refine(self.tried[self._best_settings()])

    def adapt(self, hint: DraftSettings) -> Proposal:
        """Starts from a like step's settings. With more to free, the link hides a smaller share of it."""
        self.drafts_left += _TRIES
        self._consider(hint)
        while hint == self._best_settings() and hint.copied_share > 1 / 8 and self._is_slow():
            self._consider(hint := hint._replace(copied_share=hint.copied_share / 2))
        return self.tried[self._best_settings()]

    def _is_slow(self) -> bool:
        seconds = self.step.seconds * _PAGING_THRESHOLD
        return not _fits_within(self.tried[self._best_settings()], self.room_bytes, seconds)

    def _vary(self, name: str, *candidates: float) -> None:
        best = self._best_settings()
        for candidate in candidates:
            self._consider(best._replace(**{name: candidate}))  # type: ignore[arg-type]

    def _vary_spacing(self) -> None:
        """Tries ever fewer checkpoints while that gains or, whatever the effort, while the plan is poor."""
        start, last = self._best_settings(), None
        for spacing in _SPACINGS:
            if last and self.checkpoints(spacing) == self.checkpoints(last.spacing):
                continue
            if self._is_worse_than_checkpointing() and not self.pages and not self.bits:
                self.drafts_left = max(self.drafts_left, 1)
            elif last and last != self._best_settings():
                return
            self._consider(last := start._replace(chain_share=math.inf, spacing=spacing))

    def _is_worse_than_checkpointing(self) -> bool:
        """Says whether the best plan so far overshoots, or costs more than a second forward pass."""
        seconds = self.plain_seconds + self.step.starts_at[self.step.forward_end]
        return not _fits_within(self.tried[self._best_settings()], self.room_bytes, seconds)

    def _refine(self, best: Proposal) -> Proposal:
        """Changes a few choices at a time. It also takes slightly worse plans, to get past them."""
        simulated_ops = self.effort * min(self.step.seconds * _REFINING_OPS_PER_SECOND, _SEARCH_OPS)
        drafter = self._drafter(best.settings)
        gaps = [gap for gap, options in drafter.options.items() if len(options) > 1]
        attempts = int(simulated_ops) // len(self.step.profile) if gaps and not self.pages else 0
        chance = random.Random(0)
        current = best
        for attempt in range(attempts):
            if _fits_within(best, self.room_bytes, self.step.seconds * _GOOD_ENOUGH):
                break
            choices = dict(current.choices)
            for gap in chance.choices(gaps, k=chance.randint(1, 3)):
                choices.pop(gap, None)
                if verb := chance.choice(drafter.options[gap]):
                    choices[gap] = verb
            draft = Draft(drafter.step, self.room_bytes, bits=self.bits)
            for gap, verb in choices.items():
                draft.evict(gap, verb)
            plan = draft.finish(self.link, 0, chance.choice([READ_SLACK, math.inf]))
            proposal = self._judge(plan, draft.choices, best.settings)
            thrashes, overshoot_bytes, seconds = self._rank(current)
            tolerance = (best.outcome.seconds - self.step.seconds) * 0.3 * (1 - attempt / attempts)
            seconds += tolerance * chance.random() ** 2
            if self._rank(proposal) <= (thrashes, overshoot_bytes, seconds):
                current = proposal
                best = min(best, current, key=self._rank)
        return best

    def _rank(self, proposal: Proposal) -> tuple[bool, int, float]:
        return _rank(proposal, self.room_bytes)

    def _best_settings(self) -> DraftSettings:
        return min(self.tried, key=lambda settings: self._rank(self.tried[settings]))

    def _consider(self, settings: DraftSettings) -> None:
        if settings not in self.tried and self.drafts_left > 0:
            self.tried[settings] = self.propose(settings)

    def _judge(self, plan: Plan, choices: dict[Gap, Verb], settings: DraftSettings | None) -> Proposal:
        outcome = simulate(self._drafter(settings).step, plan, self.link, self.room_bytes)
        self.drafts_left -= 1 + outcome.replayed_ops // len(self.step.profile)
        return Proposal(plan, outcome, choices, settings)

    def propose(self, settings: DraftSettings) -> Proposal:
        """Drafts a plan, and a tighter one if it overshoots: drafts don't count a replay's temporaries."""
        transit_bytes = int(settings.transit_share * self.memory_bytes)
        target_bytes = self.room_bytes - transit_bytes
        kept = self.checkpoints(settings.spacing) if settings.spacing else frozenset()
        proposals = []
        for tries_left in reversed(range(_TRIES)):
            draft = self._drafter(settings).draft(settings, target_bytes, kept)
            exhausted = draft.excess_bytes > transit_bytes
            proposals.append(
                self._judge(draft.finish(self.link, transit_bytes // 2), draft.choices, settings)
            )
            overshoot_bytes = proposals[-1].outcome.peak_bytes - self.room_bytes
            if overshoot_bytes <= 0 or exhausted or (self.drafts_left <= 0 and not settings.spacing):
                break
            # The last try between checkpoints drops all that it can.
            is_last = settings.spacing and tries_left == 1 and not self.link
            target_bytes -= self.step.peak_bytes if is_last else overshoot_bytes
        proposals.append(self._turn_memory_centric(draft, proposals[-1]))
        return min(proposals, key=self._rank)

    def _turn_memory_centric(self, draft: Draft, proposal: Proposal) -> Proposal:
        """Applies the paper's cost-aware rule: replay a chain once if its outputs then fit."""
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
                each._replace(verb=Verb.DROP_EACH_TIME)
                if each.verb is Verb.DROP and each.value in early
                else each
                for each in best.plan.instructions
            )
            choices = best.choices | dict.fromkeys(early.values(), Verb.DROP_EACH_TIME)
            attempt = self._judge(replace(best.plan, instructions=instructions), choices, best.settings)
            if self._rank(attempt) >= self._rank(best):
                break
            best = attempt
        return best
