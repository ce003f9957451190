"""Does to an entry what a plan's instruction says. One that can't be carried out is skipped."""

import contextlib
from collections.abc import Callable
from functools import partial

from superneurons._backends import reserves
from superneurons._base.errors import BudgetError
from superneurons._memory.codecs.base import Allocate
from superneurons._memory.codecs.encoder import Encoder
from superneurons._memory.codecs.packing import packing_of
from superneurons._memory.reclaimer import Reclaimer
from superneurons._memory.records import Entry, Location
from superneurons._memory.runner import Runner
from superneurons._memory.store import Store
from superneurons._plan.plan import Verb

Free = Callable[[Entry], object]


class Executor:
    def __init__(
        self, store: Store, reclaimer: Reclaimer, runner: Runner, encoder: Encoder | None, free: Free
    ) -> None:
        self._device, self._store, self._reclaimer = store.device, store, reclaimer
        self._runner, self._encoder, self._free = runner, encoder, free

    def assign_tier(self, entry: Entry, number: int) -> None:
        self._store.assign_tier(entry, number)

    def keep_on_device(self, entry: Entry) -> None:
        """Frees the first tier of state that the plan never evicts."""
        self._store.assign_tier(entry, -1)

    def evict(self, entry: Entry, verb: Verb) -> None:
        """Carries out any verb but `FETCH` and `ENCODE`."""
        store = self._store
        if entry.is_state and (region := store.in_use.region) and entry in store.in_use.pages_of_region():
            region.afterwards.append(partial(self.evict, entry, verb))
        elif verb is Verb.FREE:
            self._free(entry)
        elif verb is Verb.WRITE:
            store.write(entry)
        elif verb is not Verb.PACK:
            entry.is_dropped_each_time = verb is Verb.DROP_EACH_TIME
            store.core.drop(store, entry)
        elif store.is_idle(entry) and (packing := packing_of(store.core, entry.version)):
            self._if_there_is_room(partial(store.encode, entry, packing))

    def round(self, entry: Entry, bits: int) -> bool:
        """Rounds an activation, and returns False if it stays as it was and is worth another try."""
        assert self._encoder
        self._if_there_is_room(partial(self._encoder.encode, entry, bits))
        return entry.is_rounded or entry.storage is None or entry.spill is not None

    def _if_there_is_room(self, encode: Callable[[Allocate], int]) -> None:
        with contextlib.suppress(BudgetError):
            self._runner.attempt(partial(encode, self._runner.allocate))

    def prefetch(self, entry: Entry) -> bool:
        """Starts to bring an entry back, and returns False if there is no room for it yet."""
        entry.last_used = entry.next_use = self._store.clock
        return self._store.fetch(entry, self._reclaimer.allocate_ahead)

    def prefetch_unplanned(self) -> None:
        """Brings back what no plan evicted. Backward reads roughly in the reverse order of saving."""
        offloads, device = self._reclaimer.unplanned.offloads, self._device
        offloads.sort(key=lambda reference: entry.last_used if (entry := reference()) else 0)
        while offloads:
            if (entry := offloads[-1]()) and entry.location is Location.TIER:
                if entry.size_bytes > reserves.prefetchable_bytes(
                    device.free_bytes(), device.largest_op_bytes
                ):
                    break
                self.prefetch(entry)
            offloads.pop()
