"""Finds the whole pages of a CPU storage, over which a file can be mapped."""

import itertools
from dataclasses import dataclass

from torch import UntypedStorage

from superneurons._backends import storage_impl
from superneurons._backends.cpu import _pool
from superneurons._base import torch_private as private
from superneurons._tiers.ranges import ALIGNMENT, aligned

tokens = itertools.count()
"""They tell the pool one copy of a range from the next."""


@dataclass(frozen=True, slots=True)
class Range:
    """This is the range of a storage's whole pages."""

    owner: int
    storage_bytes: int
    start: int
    size_bytes: int
    is_borrowed: bool

    @classmethod
    def of(cls, storage: UntypedStorage) -> "Range":
        owner, storage_bytes = private.address_of(storage), storage.nbytes()
        start, is_whole = aligned(owner), is_block(storage)
        size_bytes = (
            aligned(storage_bytes) if is_whole else (owner + storage_bytes - start) // ALIGNMENT * ALIGNMENT
        )
        return cls(owner, storage_bytes, start, size_bytes, not is_whole and not is_pytorchs(storage))

    @property
    def end(self) -> int:
        return self.start + self.size_bytes

    def is_of(self, storage: UntypedStorage) -> bool:
        return (private.address_of(storage), storage.nbytes()) == (self.owner, self.storage_bytes)


def is_pytorchs(storage: UntypedStorage) -> bool:
    """Returns whether PyTorch allocated a storage, so that the pool sees it being freed."""
    return storage.resizable() or storage_impl.is_from_cpu_allocator(storage)


def is_block(storage: UntypedStorage) -> bool:
    return _pool.block_size(private.address_of(storage)) == aligned(storage.nbytes())
