"""The host tier of an accelerator: slabs of pinned memory.

PyTorch's pinned allocator rounds sizes up to powers of two, so the slabs are our own.
"""

import mmap
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, UntypedStorage

from superneurons._planning.plan import Link
from superneurons._storages import unobserved
from superneurons._tiers.base import Tier, Transfer
from superneurons._tiers.ranges import ALIGNMENT, Lease, Ranges, aligned

SLAB_BYTES = 256 << 20


class Copier(Protocol):
    """Copies start after the compute issued so far, and hold `lease` until compute has waited for them.

    That orders every use of a range after the use before it.
    """

    def copy_out(self, storage: UntypedStorage, host: Tensor, lease: Lease) -> Transfer: ...

    def copy_in(self, host: Tensor, storage: UntypedStorage, lease: Lease) -> Transfer: ...

    def pin(self, host: Tensor) -> bool:
        """Pins this memory for as long as the copier lives."""

    def link(self) -> Link: ...


@dataclass(frozen=True, slots=True)
class _Slab:
    memory: Tensor
    ranges: Ranges


@dataclass(frozen=True, slots=True)
class HostSpill:
    copier: Copier
    host: Tensor
    lease: Lease
    written: Transfer

    def load(self, into: UntypedStorage) -> Transfer:
        return self.copier.copy_in(self.host, into, self.lease)


class PinnedTier(Tier):
    def __init__(self, copier: Copier, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._copier = copier
        self._slabs: list[_Slab] = []
        self.pinning_failed = False

    def describe(self) -> str:
        return (
            "host memory (pinning failed, so copies are slower)" if self.pinning_failed else "pinned memory"
        )

    def link(self) -> Link:
        return self._copier.link()

    def store(self, storage: UntypedStorage) -> HostSpill | None:
        size_bytes = storage.nbytes()
        with unobserved():
            for slab in self._slabs:
                if lease := slab.ranges.take(size_bytes):
                    return self._copy(storage, slab, lease)
            if (new_slab := self._grow(size_bytes)) and (lease := new_slab.ranges.take(size_bytes)):
                return self._copy(storage, new_slab, lease)
        return None

    def _copy(self, storage: UntypedStorage, slab: _Slab, lease: Lease) -> HostSpill:
        host = slab.memory[lease.offset : lease.offset + lease.size_bytes]
        return HostSpill(self._copier, host, lease, self._copier.copy_out(storage, host, lease))

    def _grow(self, size_bytes: int) -> _Slab | None:
        left_bytes = (
            (self.limit_bytes - sum(len(slab.memory) for slab in self._slabs)) // ALIGNMENT * ALIGNMENT
        )
        unit_bytes = aligned(max(size_bytes, 1))
        if unit_bytes > left_bytes:
            return None
        # A whole number of this size, since networks repeat their layers.
        slab_bytes = min(-(-SLAB_BYTES // unit_bytes) * unit_bytes, left_bytes)
        try:
            memory = torch.frombuffer(mmap.mmap(-1, slab_bytes, access=mmap.ACCESS_COPY), dtype=torch.uint8)
        except OSError:
            return None
        self.pinning_failed = self.pinning_failed or not self._copier.pin(memory)
        self._slabs.append(_Slab(memory, Ranges(slab_bytes)))
        return self._slabs[-1]
