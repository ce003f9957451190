"""Makes room when the device asks for it, whether ahead of an op or from inside an allocation."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import UntypedStorage

from superneurons._backends.base import Device
from superneurons._backends.evictor import Clearing
from superneurons._memory.codecs.encoder import Encoder
from superneurons._memory.occupants import Occupants
from superneurons._memory.store import Store
from superneurons._memory.victims import Victims
from superneurons._ops.costs import OpCost


class Room:
    """The device's `Evictor`, where its methods are documented."""

    def __init__(
        self, device: Device, store: Store, victims: Victims, encoder: Encoder | None, lock: threading.RLock
    ) -> None:
        self._device = device
        self._store = store
        self._victims = victims
        self.encoder = encoder
        self._lock = lock
        self.is_limiting = False
        self.reclaims = 0

    def reclaim(self, size_bytes: int, is_needed: bool = True) -> int:
        with self._lock:
            if not self.is_limiting:
                return 0
            if not is_needed:
                return self._store.free_leaving(size_bytes, may_wait=False)
            self.reclaims += 1
            return self._victims.evict(size_bytes)

    def evict(self, size_bytes: int) -> int:
        with self._lock:
            if (freed_bytes := self.reclaim(size_bytes)) or not self.encoder or not self.is_limiting:
                return freed_bytes
            return self.encoder.evict(size_bytes)

    def evict_saved(self) -> bool:
        with self._lock:
            if was_short := self.is_limiting and self.reclaims > 0:
                self._victims.evict_saved()
            return was_short

    def clear_range(self, clearing: Clearing) -> bool:
        with self._lock:
            return self.is_limiting and self._victims.clear_range(clearing)

    def compact(self, move_down: Callable[[UntypedStorage], bool]) -> None:
        with self._lock:
            if self.is_limiting:
                Occupants(self._store).compact(move_down)

    @contextmanager
    def inside_request(self) -> Iterator[None]:
        with self._lock, self._store.state.inside_request():
            yield

    def encode_for(self, cost: OpCost) -> None:
        """Rounds saved tensors ahead of an op, if the tiers may not be able to make room for it."""
        assert self.encoder
        with self._lock:
            self.encoder.make_room(cost)

    def allocate_ahead(self, size_bytes: int) -> UntypedStorage | None:
        """Allocates for a prefetch, which only takes from what is leaving, and can be left for later."""
        device = self._device
        while (shortfall := device.trim_to_fit(size_bytes)) > 0:
            if not self._store.free_leaving(shortfall):
                return None
        return device.allocate_if_free(size_bytes)
