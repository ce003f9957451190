"""Empties a range of a device's memory by moving what lies there, or by evicting what has nowhere to go."""

from collections.abc import Callable

from torch import UntypedStorage

from superneurons._backends.evictor import Clearing
from superneurons._base import torch_private as private
from superneurons._memory.paging.pager import Pager
from superneurons._memory.records import Entry, Location
from superneurons._memory.store import Store
from superneurons._plan.step import MIN_PAGE_BYTES

Move = Callable[[UntypedStorage], bool]
Evict = Callable[[Entry], int]

_BUSY_COST = 4
"""Against a plain move. Compute has to wait for the copy that is under way."""
_HELD_COST = 2
"""State is better left where it is, since it can't always be evicted if no hole takes it."""
_MOST_TRIES = 8


class Occupants:
    def __init__(self, store: Store, pager: Pager) -> None:
        self._store, self._pager = store, pager
        self._by_address: dict[int, list[Entry]] = {}

    def compact(self, move_down: Move) -> None:
        """Moves what the program holds to lower addresses. Nothing that is being copied is waited for."""
        if self._pager.may_relocate and not self._pager.is_active:
            self._pager.find_all()
        costs = self._survey()
        for address in sorted(costs, reverse=True):
            if costs[address] != _BUSY_COST:
                self._vacate(address, move_down, lambda entry: 0)

    def clear_range(self, clearing: Clearing, evict: Evict) -> bool:
        """Returns whether the range is free now. The program's tensors are searched for only if need be."""
        if self._clear(clearing, evict):
            return True
        return self._pager.may_relocate and self._pager.search() and self._clear(clearing, evict)

    def _clear(self, clearing: Clearing, evict: Evict) -> bool:
        stuck: list[int] = []
        while len(stuck) < _MOST_TRIES:
            costs = self._survey()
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

    def _survey(self) -> dict[int, float]:
        """Returns what it would cost to empty each block that can be, by its address.

        A step may do this for one request in twenty, so it looks at each entry only once, and briefly.
        """
        store, may_relocate = self._store, self._pager.may_relocate
        operands = store.in_use.operands() if may_relocate else ()
        costs: dict[int, float] = {}
        immovable, self._by_address = [], {}
        for entry in store.table.resident():
            is_busy = entry.location is not Location.DEVICE
            if not may_relocate and (entry.is_state or not (is_busy or store.is_idle(entry))):
                continue
            self._by_address.setdefault(address := _address_of(entry), []).append(entry)
            cost = _BUSY_COST if is_busy else _HELD_COST if entry.is_state else 1
            # A saved tensor may have a page as well, and then moves as cheaply as any other.
            both = cost, costs.get(address, cost)
            costs[address] = _BUSY_COST if _BUSY_COST in both else min(both)
            if entry.is_state and (entry in operands or not store.in_use.may_move(entry, store.clock)):
                immovable.append(address)
        for address in immovable:
            costs.pop(address, None)
        return costs

    def _vacate(self, address: int, move: Move, evict: Evict) -> bool:
        """Evicts only what no hole can take, so that blocks mostly live as long as the plan has them."""
        store, entries = self._store, self._by_address[address]
        for entry in entries:
            store.finish_copies(entry)
        if idle := next(filter(store.is_idle, entries), None):
            return (idle.storage is not None and move(idle.storage)) or evict(idle) > 0
        storage = entries[0].version.live_storage()
        if storage is None or not self._pager.may_relocate or storage.nbytes() < MIN_PAGE_BYTES:
            return False
        page = store.table.page_of(storage)
        return store.may_leave(page) and (move(storage) or (self._pager.is_active and evict(page) > 0))


def _address_of(entry: Entry) -> int:
    if entry.arrival:
        return private.address_of(entry.arrival[0])
    storage = entry.version.live_storage() if entry.is_state else entry.storage
    return 0 if storage is None else private.address_of(storage)
