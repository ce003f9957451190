"""Chooses what leaves when no plan has made enough room: what is cheapest to do without for longest."""

import heapq
import math
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from superneurons._memory.paging import pages
from superneurons._memory.paging.pager import Pager
from superneurons._memory.records import Entry, Location
from superneurons._memory.replay.recipes import Recipe, find_recipe
from superneurons._memory.store import Store
from superneurons._plan.link import Link
from superneurons._plan.plan import Verb
from superneurons._tiers.tiers import Tiers

MIN_EVICTED_BYTES = 1024
"""Below this, evicting takes as much bookkeeping as it frees."""

_MAX_CHAIN_VISITS = 64
_USUAL_BYTES = 32 << 20
"""A tier that has no room for this much counts as full, and copies are priced for the next."""


class Victim(NamedTuple):
    entry: Entry
    verb: Verb
    """It is `FREE`, `DROP` or `ENCODE`."""
    score: float
    """It is the seconds to get it back, per byte freed and per tick that it is idle. Lowest goes first."""


class Victims:
    def __init__(self, store: Store, pager: Pager, tiers: Tiers, *, rounds: bool = False) -> None:
        """Ranks entries to be evicted or, with `rounds`, to be rounded, which is done between kernels."""
        self._store, self._pager, self._tiers, self._rounds = store, pager, tiers, rounds
        self._ranking: list[tuple[float, int, weakref.ref[Entry]]] = []
        self._ranking_expires = 0
        self._max_footprint_bytes = 0

    def forget_ranking(self) -> None:
        self._ranking_expires = 0
        self._ranking.clear()

    def cheapest_first(self) -> Iterator[Victim]:
        """Yields victims. Scores change as neighbours leave, so each is checked again when it is on top."""
        link = self._tiers.next_link(_USUAL_BYTES)
        operands = self._store.in_use.operands() if self._pager.is_active else ()
        is_fresh = False
        if self._store.clock >= self._ranking_expires:
            self._ranking.clear()
        while self._ranking or not is_fresh:
            if not self._ranking:
                is_fresh = True
                self._rank(link)
                continue
            score, tiebreak, reference = heapq.heappop(self._ranking)
            entry = reference()
            if entry is None or entry in operands or not (victim := self.judge(entry, link)):
                continue
            if self._ranking and victim.score > 1.25 * max(score, self._ranking[0][0]):
                heapq.heappush(self._ranking, (victim.score, tiebreak, reference))
            else:
                yield victim

    def scores(self) -> dict[Entry, float]:
        """Returns the ranking, for choosing a range. It lacks what can't leave, and what is newer than it."""
        if self._store.clock >= self._ranking_expires:
            self._rank(self._tiers.next_link(_USUAL_BYTES))
        return {entry: score for score, _, reference in self._ranking if (entry := reference())}

    def _rank(self, link: Link | None) -> None:
        resident = self._store.table.resident()
        activations = [each for each in resident if not each.is_state and self._may_leave(each)]
        self._max_footprint_bytes = sum(entry.size_bytes for entry in activations) // 2
        candidates = list(activations)
        if self._pager.is_active and not self._rounds:
            # An activation is paged only if it can't be offloaded.
            offloadable = activations if self._tiers.takes_activations else ()
            theirs = {pages.find(entry.storage) for entry in offloadable if entry.storage is not None}
            candidates += [each for each in resident if each.is_state and each not in theirs]
        self._ranking = [
            (victim.score, tiebreak, weakref.ref(entry))
            for tiebreak, entry in enumerate(candidates)
            if (victim := self.judge(entry, link))
        ]
        heapq.heapify(self._ranking)
        self._ranking_expires = self._store.clock + len(candidates) // 2 + 1

    def _may_leave(self, entry: Entry) -> bool:
        return entry.location is Location.ARRIVING or self._store.may_leave(entry)

    def judge(self, entry: Entry, link: Link | None) -> Victim | None:
        """Returns the cheapest way for an entry to leave, if it can."""
        size_bytes, idle, tiers = entry.size_bytes, entry.idle_time(self._store.clock), self._tiers
        if size_bytes < MIN_EVICTED_BYTES or not self._may_leave(entry):
            return None
        recipe = None if entry.spill or entry.locks or entry.codec else find_recipe(entry)
        if self._rounds:
            # Every byte takes as long to round, and what a replay could bring back is left exact.
            return None if recipe or entry.is_rounded else Victim(entry, Verb.ENCODE, 1 / (idle + 1))
        seconds, verb = math.inf, Verb.FREE
        if link and (entry.spill or (tiers.is_usable and (tiers.takes_activations or entry.is_state))):
            seconds = link.read_seconds(size_bytes) + link.compute_seconds(size_bytes)
            seconds += 0 if entry.spill else link.write_seconds(size_bytes) + link.compute_seconds(size_bytes)
        if recipe:
            chain_seconds, chain_bytes = _dropped_neighbors(entry, recipe)
            # A replay needs room and a fetch doesn't, so when room is scarce a fetch is the safer promise.
            is_safe = seconds == math.inf or recipe.footprint_bytes + chain_bytes <= self._max_footprint_bytes
            if is_safe and recipe.seconds + chain_seconds < seconds:
                seconds, verb = recipe.seconds + chain_seconds, Verb.DROP
        return Victim(entry, verb, seconds / size_bytes / (idle + 1)) if seconds < math.inf else None


def _dropped_neighbors(entry: Entry, recipe: Recipe) -> tuple[float, int]:
    """Returns the replay time and size of the dropped entries that would form one chain with this one."""
    sources = (version.live_entry() for version in recipe.sources)
    pending = [source for source in sources if source and source.sources is not None]
    pending += entry.dropped_dependents()
    chain = set(pending)
    while pending and len(chain) < _MAX_CHAIN_VISITS:
        member = pending.pop()
        for other in (*(member.sources or ()), *member.dropped_dependents()):
            if other.sources is not None and other not in chain:
                chain.add(other)
                pending.append(other)
    # A chain too long to walk is taken to be much longer.
    weight = 8 if pending else 1
    seconds = sum(member.replay_seconds for member in chain)
    return weight * seconds, weight * sum(member.size_bytes for member in chain)
