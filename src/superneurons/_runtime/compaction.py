"""Joins scattered free memory into one range, by moving the saved tensors that lie in between."""

from superneurons import _torch_private as private
from superneurons._devices.base import Device
from superneurons._runtime.cache import TensorCache
from superneurons._runtime.eviction import Evictor
from superneurons._runtime.records import Entry


class Compactor:
    def __init__(self, device: Device, cache: TensorCache, evictor: Evictor) -> None:
        self._device = device
        self._cache = cache
        self._evictor = evictor

    def clear_range(self, size_bytes: int) -> bool:
        """False if tensors that are in use leave no such range."""
        # A tensor can't move while it is being fetched, and waiting for that holds up compute.
        return self._clear_range(size_bytes) or (
            self._cache.finish_fetches() and self._clear_range(size_bytes)
        )

    def _clear_range(self, size_bytes: int) -> bool:
        leaving = _by_address(self._evictor.leaving_entries())
        idle = _by_address(self._cache.idle_entries())
        sizes = {
            address: entry.version.size_bytes for address, entry in idle.items() if address not in leaving
        }
        if (places := self._device.choose_range(size_bytes, sizes, leaving)) is None:
            return False
        for address, place in places.items():
            if place is not None:
                self._cache.move(idle[address], place)
            elif not self._evictor.evict_entry(leaving.get(address) or idle[address]):
                return False
        return True


def _by_address(entries: list[Entry]) -> dict[int, Entry]:
    return {private.address_of(entry.storage): entry for entry in entries if entry.storage is not None}
