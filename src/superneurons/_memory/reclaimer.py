"""Makes room when the device asks for it, whether ahead of an op or from inside an allocation."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import UntypedStorage

from superneurons._backends.base import Device
from superneurons._backends.evictor import Clearing
from superneurons._base.slots import core_slots
from superneurons._base.timesheet import Booking
from superneurons._memory.codecs.encoder import Encoder
from superneurons._memory.occupants import Occupants
from superneurons._memory.paging.pager import Pager
from superneurons._memory.records import Entry, Location
from superneurons._memory.store import Store
from superneurons._memory.victims import Victim, Victims
from superneurons._ops.costs import OpCost
from superneurons._plan.plan import Verb
from superneurons._tiers.tiers import Tiers

BATCH_BYTES = 1 << 20
"""Smaller requests are rounded up to this, so that the allocator calls back rarely."""


@dataclass(slots=True)
class Unplanned:
    """Records what one step has had to do for room although no plan said so."""

    has_evicted: bool = False
    offloads: list[weakref.ref[Entry]] = field(default_factory=list)
    cleared_bytes: list[int] = field(default_factory=list)
    """Each range that was cleared has its size here."""
    displaced_bytes: int = 0
    """It is the largest tensor that was evicted from such a range, because no hole could take it."""


class Reclaimer:
    """Serves as the device's `Evictor`, where those methods are documented."""

    __slots__ = core_slots("unplanned")

    def __init__(
        self, device: Device, tiers: Tiers, store: Store, pager: Pager, encoder: Encoder | None
    ) -> None:
        self._device, self._tiers, self._store = device, tiers, store
        self._pager, self._encoder = pager, encoder
        self._victims = Victims(store, pager, tiers)
        self._to_round = Victims(store, pager, tiers, rounds=True)
        """It has a ranking of its own, since rounding allocates, and so may ask for other victims."""
        self.has_been_short = self._is_room_kept = False
        self.unplanned = Unplanned()

    def begin_step(self) -> None:
        self.unplanned = Unplanned()
        self._victims.forget_ranking()
        self._to_round.forget_ranking()

    # Bytes

    def reclaim(self, size_bytes: int, is_needed: bool = True) -> bool:
        with Booking("overhead", "make_room"), self._store.lock:
            if not self._store.is_limiting:
                return False
            if not is_needed:
                return self._store.free_leaving(size_bytes, may_wait=False) > 0
            self.has_been_short = True
            return self.free_some(size_bytes)

    def evict(self, size_bytes: int) -> bool:
        with self._store.lock:
            may_round = self._encoder is not None and self._store.is_limiting
            return self.reclaim(size_bytes) or (may_round and self._evict_victims(size_bytes, rounds=True))

    def free_some(self, size_bytes: int) -> bool:
        """Takes the first of its means that frees anything, and returns whether there was one."""
        size_bytes, tiers = max(size_bytes, BATCH_BYTES), self._tiers
        if self._store.free_leaving(size_bytes):
            return True
        self._store.hold_all()
        tiers.reap()
        has_failed_before = tiers.failure is not None
        # Copies may be all that holds some storages, and keep others from counting as idle.
        if self._evict_victims(size_bytes) or tiers.drain() or self._page_more(size_bytes):
            return True
        if tiers.ran_out and self._store.make_room_on_tiers():
            return self._evict_victims(size_bytes)
        if not has_failed_before:
            return False
        tiers.recover()  # The disk may have room again, and there is nothing else to try.
        return self._evict_victims(size_bytes) or self._page_more(size_bytes)

    def _page_more(self, size_bytes: int) -> bool:
        pager = self._pager
        if not pager.may_page:
            return False
        pager.activate()
        has_searched = pager.search()
        if self._evict_victims(size_bytes) or (has_searched and pager.write_back_dirty() > 0):
            return True
        in_use = self._store.in_use
        return (in_use.let_go_of_compared() or in_use.let_go_of_region()) and self._evict_victims(size_bytes)

    def _evict_victims(self, wanted_bytes: int, *, rounds: bool = False) -> bool:
        """Starts all the copies before it waits for any, so that the tier is kept busy."""
        freed_bytes = leaving_bytes = 0
        leaving: dict[Entry, Victim] = {}
        for victim in (self._to_round if rounds else self._victims).cheapest_first():
            entry = victim.entry
            if victim.verb is not Verb.FREE or not self._store.write(entry):
                freed_bytes += self._evict(victim)
            elif entry not in leaving:
                leaving[entry] = victim
                leaving_bytes += entry.size_bytes
            if freed_bytes + leaving_bytes >= wanted_bytes:
                break
        return freed_bytes + sum(map(self._evict, leaving.values())) > 0

    def _evict(self, victim: Victim) -> int:
        store, entry = self._store, victim.entry
        if victim.verb is Verb.ENCODE:
            return self._round(entry)
        freed_bytes = (victim.verb is Verb.FREE and store.free(entry)) or store.core.drop(store, entry)
        if freed_bytes and entry.spill and not entry.is_state:
            self.unplanned.offloads.append(weakref.ref(entry))
        self.unplanned.has_evicted |= freed_bytes > 0
        return freed_bytes

    def _round(self, entry: Entry) -> int:
        assert self._encoder
        try:
            return self._encoder.encode(entry, 0, self._device.allocate)
        except RuntimeError as error:
            if self._device.take_refusal(error) is None:
                raise
            return 0  # A smaller one may yet fit.

    @contextmanager
    def keeping_room(self) -> Iterator[None]:
        """Surrounds code that allocates without any op, where the allocator can't ask for room.

        If memory has ever been short, all idle saved tensors leave, and nothing is fetched ahead meanwhile.
        """
        store, was_kept = self._store, self._is_room_kept
        with store.lock:
            if store.is_limiting and self.has_been_short:
                self._is_room_kept = True
                store.hold_all()
                self._tiers.drain()
                for entry in store.table.resident():
                    if not entry.is_state:
                        self._evict_somehow(entry)
        try:
            yield
        finally:
            self._is_room_kept = was_kept

    def _evict_somehow(self, entry: Entry) -> int:
        if entry.is_state or entry.spill:
            return self._store.free(entry)
        victim = self._victims.judge(entry, self._tiers.next_link(entry.size_bytes))
        return self._evict(victim) if victim else 0

    def round_for(self, cost: OpCost) -> None:
        """Rounds activations ahead of an op, since that can't wait until the allocator calls back."""
        store = self._store
        with store.lock:
            need_bytes = self._encoder.bytes_to_free_for(cost) if self._encoder else None
            shortfall = 0 if need_bytes is None else self._device.trim_to_fit(need_bytes)
            if shortfall > 0 and (shortfall := shortfall - store.free_leaving(shortfall)) > 0:
                self._evict_victims(shortfall, rounds=True)

    def write_ahead(self, size_bytes: int) -> None:
        """Starts to write the cheapest victims, until so much is free or can be freed."""
        store = self._store
        wanted_bytes = size_bytes - self._device.free_bytes()
        wanted_bytes -= sum(entry.size_bytes for entry in store.leaving())
        for entry, verb, _ in self._victims.cheapest_first() if wanted_bytes > 0 else ():
            is_new = verb is Verb.FREE and entry.location is Location.DEVICE
            if is_new and entry.last_used < store.clock and store.write(entry):
                wanted_bytes -= entry.size_bytes
            if wanted_bytes <= 0:
                break
        # It has lost those that were passed over.
        self._victims.forget_ranking()

    def allocate_ahead(self, size_bytes: int) -> UntypedStorage | None:
        """Allocates for a prefetch, which only takes from what is leaving, and can be left for later."""
        while (shortfall := self._device.trim_to_fit(size_bytes)) > 0:
            if not self._store.free_leaving(shortfall):
                return None
        return None if self._is_room_kept else self._device.allocate_if_free(size_bytes)

    # Ranges

    def clear_range(self, clearing: Clearing) -> bool:
        with Booking("overhead", "make_room"), self._store.lock:
            if not self._store.is_limiting:
                return False
            self._store.hold_all()
            self.unplanned.cleared_bytes.append(clearing.size_bytes)
            return Occupants(self._store, self._pager, self._victims).clear_range(clearing, self._displace)

    def _displace(self, entry: Entry) -> int:
        if entry.location is not Location.LEAVING:
            self.unplanned.displaced_bytes = max(self.unplanned.displaced_bytes, entry.size_bytes)
        return self._evict_somehow(entry)

    def compact(self, move_down: Callable[[UntypedStorage], bool]) -> None:
        with self._store.lock:
            if self._store.is_limiting:
                Occupants(self._store, self._pager, self._victims).compact(move_down)

    @contextmanager
    def inside_request(self) -> Iterator[None]:
        with Booking("overhead"), self._store.lock, self._store.in_use.inside_request():
            yield
