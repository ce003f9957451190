"""Pages GPU storages by pointing them at their copy in pinned memory, which kernels can read and write.

A GPU can't reach a disk that way, so what doesn't fit in `host_limit` stays on the device.
"""

from dataclasses import dataclass

from torch import UntypedStorage

from superneurons._backends.movers import Copy, Mover
from superneurons._base import torch_private as private
from superneurons._tiers.pinned import HostSpill, PinnedTier


@dataclass(frozen=True, slots=True)
class _PinnedCopy:
    spill: HostSpill
    size_bytes: int

    @property
    def _address(self) -> int:
        ((slab, lease),) = self.spill.pieces
        return private.address_of(slab.untyped_storage()) + lease.offset

    def stand_in(self, storage: UntypedStorage) -> bool:
        if storage.nbytes() != self.size_bytes:
            return False
        private.swap_memory(storage, private.storage_at(self._address, self.size_bytes, storage.device))
        return True

    def step_down(self, storage: UntypedStorage, loaded: UntypedStorage) -> bool:
        if is_ours := private.address_of(storage) == self._address:
            private.swap_memory(storage, loaded)
        return is_ours

    def is_standing_in(self) -> bool:
        return False

    def stray_bytes(self) -> int:
        return 0


class PointerMover(Mover):
    notices_writes = False

    def __init__(self, tier: PinnedTier) -> None:
        self._tier = tier

    def can_page(self, storage: UntypedStorage) -> bool:
        return storage.resizable()

    def start_copy(self, storage: UntypedStorage) -> Copy | None:
        spill = self._tier.store_addressable(storage)
        return _PinnedCopy(spill, storage.nbytes()) if spill else None
