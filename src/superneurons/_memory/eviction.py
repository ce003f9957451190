"""Chooses what leaves memory when room is needed: what the plan can spare, then by LRU, then pages."""

import heapq
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from superneurons._backends.base import Device
from superneurons._base import torch_private as private
from superneurons._memory.cache import TensorCache
from superneurons._memory.paging.pager import Pager
from superneurons._memory.records import Entry
from superneurons._memory.replay.recipes import Recipe, find_recipe
from superneurons._plan.plan import Action, Link
from superneurons._tiers.tiers import Tiers

MIN_EVICTED_BYTES = 1024
"""Below this, evicting takes as much bookkeeping as it frees."""

BATCH_BYTES = 1 << 20
"""Smaller requests are rounded up to this, so that the allocator calls back rarely."""

_MAX_CHAIN_VISITS = 64


class _Option(NamedTuple):
    score: float
    """Seconds to get it back, per byte freed and per tick since its last use. Lowest goes first."""
    recipe: Recipe | None
    """How to rebuild it, if it is to be dropped rather than offloaded."""


class Evictor:
    def __init__(
        self,
        device: Device,
        cache: TensorCache,
        tiers: Tiers,
        pager: Pager,
        before_eviction: Callable[[], None],
    ) -> None:
        self._device = device
        self._before_eviction = before_eviction
        self._cache = cache
        self._pager = pager
        self.is_paging_planned = False
        self._tiers = tiers
        self._leaving: deque[weakref.ref[Entry]] = deque()
        self._droppable: deque[weakref.ref[Entry]] = deque()
        self._ranking: list[tuple[float, int, weakref.ref[Entry]]] = []
        self._ranking_expires = 0
        self._max_footprint_bytes = 0
        self.unplanned_offloads: list[weakref.ref[Entry]] = []
        self.unplanned_bytes = 0
        """Evicted in this step although no plan spared them."""

    def spare(self, entry: Entry) -> None:
        """Takes an idle entry that the plan evicts. It leaves at `release`, or when its room is needed."""
        entry.is_expendable = True
        if entry.action is not Action.OFFLOAD:
            self._droppable.append(weakref.ref(entry))
        elif self._cache.start_offload(entry):
            self._leaving.append(weakref.ref(entry))

    def release(self, entry: Entry) -> None:
        if entry.is_expendable and entry.storage is not None:
            recipe = None if entry.spill else self._droppable_by(entry)
            if entry.spill or recipe:
                self._evict(entry, recipe)

    def has_entries(self) -> bool:
        return self._cache.has_entries()

    def clear_range(self, size_bytes: int) -> bool:
        """Joins scattered free memory by moving what lies in between. False if tensors in use prevent it."""
        if self._clear_range(size_bytes):
            return True
        # A tensor can't move while it is being fetched, and waiting for that holds up compute.
        return self._cache.finish_fetches() and self._clear_range(size_bytes)

    def _clear_range(self, size_bytes: int) -> bool:
        copying = (reference() for reference in self._leaving)
        leaving = _by_address(entry for entry in copying if entry and entry.is_expendable)
        idle = _by_address(self._cache.idle_entries())
        sizes = {
            address: entry.version.size_bytes for address, entry in idle.items() if address not in leaving
        }
        if (places := self._device.placement.choose_range(size_bytes, sizes, leaving)) is None:
            return False
        for address, place in places.items():
            if place is not None:
                self._cache.move(idle[address], place)
            elif not self._evict_somehow(leaving.get(address) or idle[address]):
                return False
        return True

    def _evict_somehow(self, entry: Entry) -> int:
        if entry.spill:
            return self._evict(entry, None)
        option = self._best_option(entry, self._tiers.link())
        return self._evict_unplanned(entry, option) if option else 0

    def spared_bytes(self) -> int:
        entries = (reference() for reference in (*self._leaving, *self._droppable))
        spared = {entry for entry in entries if entry and entry.is_expendable and entry.storage is not None}
        return sum(entry.version.size_bytes for entry in spared)

    def reset(self) -> None:
        self._pager.end_step()
        self.is_paging_planned = False
        self.unplanned_bytes = 0
        for queue in (self._leaving, self._droppable, self._ranking, self.unplanned_offloads):
            queue.clear()

    def evict(self, wanted_bytes: int) -> int:
        """Returns the bytes freed. It is positive if anything was."""
        self._before_eviction()
        wanted_bytes = max(wanted_bytes, BATCH_BYTES)
        freed_bytes = self.evict_planned(wanted_bytes)
        # Copies may be all that holds some storages, and keep others from counting as idle.
        if not freed_bytes and self._tiers.drain():
            return 1
        has_failed_before = self._tiers.failure is not None
        freed_bytes = freed_bytes or self._evict_least_recent(wanted_bytes) or self._pager.evict(wanted_bytes)
        if not freed_bytes and has_failed_before:
            # The disk may have room again, and there is nothing else to try.
            self._tiers.recover()
            return self._evict_least_recent(wanted_bytes) or self._pager.evict(wanted_bytes)
        return freed_bytes

    def evict_planned(self, wanted_bytes: int) -> int:
        freed_bytes = self.evict_spared(wanted_bytes)
        if not freed_bytes and self.is_paging_planned:
            return self._pager.evict_distant(wanted_bytes)
        return freed_bytes

    def evict_spared(self, wanted_bytes: int, *, may_wait: bool = True) -> int:
        freed_bytes = 0
        while freed_bytes < wanted_bytes:
            if self._has_finished_copy() or (may_wait and self._leaving and not self._droppable):
                queue = self._leaving
            elif not (queue := self._droppable):
                break
            entry = queue.popleft()()
            if entry and entry.is_expendable and entry.storage is not None:
                recipe = None if entry.spill or queue is self._leaving else find_recipe(entry)
                if entry.spill or (recipe and not entry.locks):
                    freed_bytes += self._evict(entry, recipe)
        return freed_bytes

    def _has_finished_copy(self) -> bool:
        if not self._leaving:
            return False
        entry = self._leaving[0]()
        return entry is None or entry.spill is None or entry.spill.written.is_done()

    def _evict(self, entry: Entry, recipe: Recipe | None) -> int:
        if recipe:
            freed = self._cache.is_idle(entry) and self._cache.drop(entry, recipe)
        else:
            freed = self._cache.start_offload(entry) and self._cache.finish_offload(entry)
        return entry.version.size_bytes if freed else 0

    def _evict_least_recent(self, wanted_bytes: int) -> int:
        """Scores change as neighbours leave, so each is checked again when it reaches the top."""
        link = self._tiers.link()
        if is_fresh := self._cache.clock >= self._ranking_expires:
            self._rank(link)
        freed_bytes = 0
        while freed_bytes < wanted_bytes:
            if not self._ranking:
                if is_fresh:
                    break
                is_fresh = True
                self._rank(link)
                continue
            score, tiebreak, reference = heapq.heappop(self._ranking)
            entry = reference()
            if entry is None or (option := self._best_option(entry, link)) is None:
                continue
            if self._ranking and option.score > 1.25 * max(score, self._ranking[0][0]):
                heapq.heappush(self._ranking, (option.score, tiebreak, reference))
            else:
                freed_bytes += self._evict_unplanned(entry, option)
        return freed_bytes

    def _evict_unplanned(self, entry: Entry, option: _Option) -> int:
        freed_bytes = self._evict(entry, option.recipe)
        if freed_bytes and entry.spill:
            self.unplanned_offloads.append(weakref.ref(entry))
        elif not freed_bytes and not option.recipe and (recipe := self._droppable_by(entry)):
            freed_bytes = self._evict(entry, recipe)
        self.unplanned_bytes += freed_bytes
        return freed_bytes

    def _rank(self, link: Link | None) -> None:
        idle = self._cache.idle_entries()
        self._max_footprint_bytes = sum(entry.version.size_bytes for entry in idle) // 2
        self._ranking = [
            (option.score, tiebreak, weakref.ref(entry))
            for tiebreak, entry in enumerate(idle)
            if (option := self._best_option(entry, link))
        ]
        heapq.heapify(self._ranking)
        self._ranking_expires = self._cache.clock + len(idle) // 4 + 1

    @property
    def _may_offload(self) -> bool:
        return self._tiers.takes_activations and self._tiers.is_usable

    def _droppable_by(self, entry: Entry) -> Recipe | None:
        return None if entry.locks else find_recipe(entry)

    def _best_option(self, entry: Entry, link: Link | None) -> _Option | None:
        size_bytes = entry.version.size_bytes
        if size_bytes < MIN_EVICTED_BYTES or not self._cache.is_idle(entry):
            return None
        seconds, recipe = math.inf, None
        if link and (entry.spill or self._may_offload):
            seconds = link.read_seconds(size_bytes) + (0 if entry.spill else link.write_seconds(size_bytes))
        if not entry.spill and (candidate := self._droppable_by(entry)):
            chain_seconds, chain_bytes = _dropped_neighbors(entry, candidate)
            # A replay needs room and a fetch doesn't, so when room is scarce a fetch is the safer promise.
            is_safe = (
                seconds == math.inf or candidate.footprint_bytes + chain_bytes <= self._max_footprint_bytes
            )
            if is_safe and candidate.seconds + chain_seconds < seconds:
                seconds, recipe = candidate.seconds + chain_seconds, candidate
        if seconds == math.inf:
            return None
        return _Option(seconds / size_bytes / (self._cache.clock - entry.last_used + 1), recipe)


def _by_address(entries: Iterable[Entry]) -> dict[int, Entry]:
    return {private.address_of(entry.storage): entry for entry in entries if entry.storage is not None}


def _dropped_neighbors(entry: Entry, recipe: Recipe) -> tuple[float, int]:
    """The replay time and size of the dropped entries that would form one chain with this one."""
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
    return weight * seconds, weight * sum(member.version.size_bytes for member in chain)
