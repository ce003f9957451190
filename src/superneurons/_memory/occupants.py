"""Empties a range of a device's memory by moving what lies there, or by evicting what has nowhere to go."""

import math
from collections.abc import Callable

from torch import UntypedStorage

from superneurons._backends import storage_impl
from superneurons._backends.evictor import Clearing
from superneurons._memory.paging.pager import Pager
from superneurons._memory.records import Entry, Location
from superneurons._memory.store import Store
from superneurons._memory.victims import Victims
from superneurons._plan.step import MIN_PAGE_BYTES

Move = Callable[[UntypedStorage], bool]
Evict = Callable[[Entry], int]

_BUSY_COST = 4
"""These costs are against a plain move. This one is high, as compute has to wait for a copy under way."""
_HELD_COST = 2
"""State is better left where it is, since it can't always be evicted if no hole takes it."""
_LEAST_EVICTION_COST, _MOST_EVICTION_COST = 4, 16
"""They are for the first and the last of the victims."""
_MOST_TRIES = 8
_LARGE_BYTES = 1 << 20


class Occupants:
    def __init__(self, store: Store, pager: Pager, victims: Victims) -> None:
        self._victims = victims
        self._store, self._pager, self._may_relocate = store, pager, pager.may_relocate
        self._activations: dict[int, Entry] = {}
        self._pages: dict[int, Entry] = {}
        """Both go by address. A saved tensor may be in both."""

    def compact(self, move_down: Move) -> None:
        """Moves what the program holds to lower addresses. Nothing that is being copied is waited for."""
        if self._may_relocate and not self._pager.is_active:
            listed_bytes = sum(entry.size_bytes for entry in self._store.table.resident())
            # A search takes as long as a step, so it is made only if much is unaccounted for.
            if listed_bytes < 0.9 * self._store.device.used_bytes():
                self._pager.search()
        costs = self._survey(self._store.table.resident())
        for address in sorted(costs, reverse=True):
            if costs[address] != _BUSY_COST:
                self._vacate(address, move_down, _keep)

    def clear_range(self, clearing: Clearing, evict: Evict) -> bool:
        """Returns whether the range is free now. The program's tensors are searched for only if need be."""
        if self._move_large_blocks(clearing) or self._clear(clearing, evict):
            return True
        return self._may_relocate and self._pager.search() and self._clear(clearing, evict)

    def _move_large_blocks(self, clearing: Clearing) -> bool:
        """Tries to do with moving large blocks. Most blocks are small, and looking them all up is slow."""
        sizes = range(_LARGE_BYTES, clearing.movable_bytes() + 1)
        movable = [each for each in self._store.table.resident() if each.size_bytes in sizes] if sizes else []
        addresses = clearing.choose(self._survey(movable)) if movable else None
        return addresses is not None and all(self._vacate(each, clearing.move, _keep) for each in addresses)

    def _clear(self, clearing: Clearing, evict: Evict) -> bool:
        stuck: list[int] = []
        while len(stuck) < _MOST_TRIES:
            costs = self._survey(self._store.table.resident())
            self._price_evictions(costs, clearing.movable_bytes())
            for address in stuck:
                costs.pop(address, None)
            if (addresses := clearing.choose(costs)) is None:
                return False
            for address in addresses:
                if not self._vacate(address, clearing.move, evict):
                    stuck.append(address)
                    break
            else:
                return True
        return False

    def _survey(self, entries: list[Entry]) -> dict[int, float]:
        """Returns what it would cost to empty each of these entries' blocks that can be, by its address."""
        store, may_relocate, here = self._store, self._may_relocate, Location.DEVICE
        if not may_relocate:
            entries = [
                each
                for each in entries
                if not each.is_state and (each.location is not here or store.is_idle(each))
            ]
        self._activations, self._pages, busy = {}, {}, {}
        for entry in entries:
            (self._pages if entry.is_state else self._activations)[address := _address_of(entry)] = entry
            if entry.location is not here:
                busy[address] = _BUSY_COST
        costs: dict[int, float] = {
            **dict.fromkeys(self._pages, _HELD_COST),
            **dict.fromkeys(self._activations, 1),
            **busy,
        }
        if may_relocate:
            fixed = [page for page in self._pages.values() if page.is_fixed]
            for page in (*fixed, *store.in_use.kept_in_place(store.clock), *store.in_use.known_operands()):
                costs.pop(_address_of(page), None)
        return costs

    def _price_evictions(self, costs: dict[int, float], hole_bytes: int) -> None:
        """Prices the blocks that can only be evicted, since the holes are too small for them."""
        entries = self._pages | self._activations
        large = [at for at, entry in entries.items() if entry.size_bytes > hole_bytes and at in costs]
        if not large:
            return
        scores = self._victims.scores()
        scores |= dict.fromkeys(self._store.leaving(), -math.inf)  # These are about to go anyway.
        large.sort(key=lambda at: scores.get(entries[at], math.inf))
        for place, address in enumerate(large):
            share = place / len(large) if entries[address] in scores else 1
            costs[address] = _LEAST_EVICTION_COST + share * (_MOST_EVICTION_COST - _LEAST_EVICTION_COST)

    def _vacate(self, address: int, move: Move, evict: Evict) -> bool:
        """Evicts only what no hole can take, so that blocks mostly live as long as the plan has them."""
        store, found = self._store, (self._activations.get(address), self._pages.get(address))
        entries = [entry for entry in found if entry]
        for entry in entries:
            store.finish_copies(entry)
        if idle := next(filter(store.is_idle, entries), None):
            return (idle.storage is not None and move(idle.storage)) or evict(idle) > 0
        storage = entries[0].version.live_storage()
        if storage is None or not self._may_relocate or storage.nbytes() < MIN_PAGE_BYTES:
            return False
        page = store.table.page_of(storage)
        if not store.may_leave(page):
            return False
        with self._pager.only_reading([page]):
            if page.copy:
                storage_impl.stop_watching(storage)  # Only a plain allocation can be moved.
            has_moved = move(storage)
        return has_moved or (self._pager.is_active and evict(page) > 0)


def _keep(entry: Entry) -> int:
    return 0


def _address_of(entry: Entry) -> int:
    if entry.arrival:
        return storage_impl.peek_at_address(entry.arrival[0])
    reference = entry.version.storage
    storage = reference() if entry.is_state and reference else entry.storage
    return 0 if storage is None else storage_impl.peek_at_address(storage)
