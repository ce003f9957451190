"""Pages CPU storages by mapping the spill file over their own addresses."""

import itertools
import mmap
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import UntypedStorage

from superneurons import _torch_private as private
from superneurons._devices import _pool
from superneurons._devices.movers import Copy, Mover
from superneurons._tiers.disk import DiskSpill, DiskTier
from superneurons._tiers.ranges import ALIGNMENT, aligned

_PRESENT_BIT = 63
_tokens = itertools.count()


def is_supported() -> bool:
    return mmap.PAGESIZE == ALIGNMENT and os.access("/proc/self/pagemap", os.R_OK)


@dataclass(slots=True)
class _Range:
    """The whole pages of a storage."""

    owner: int
    storage_bytes: int
    start: int
    size_bytes: int
    is_borrowed: bool
    fingerprint: int = 0

    def is_of(self, storage: UntypedStorage) -> bool:
        return (private.address_of(storage), storage.nbytes()) == (self.owner, self.storage_bytes)


class _Window:
    """Others may write to the range meanwhile. So it is staged, and fingerprinted as it reaches the file."""

    direct = memoryview(b"")

    def __init__(self, storage: UntypedStorage, pages: _Range) -> None:
        self._storage = storage
        self._pages = pages

    def read(self, offset: int, into: memoryview) -> None:
        pages = self._pages
        pages.fingerprint = (pages.fingerprint + _pool.stage(pages.start, offset, into)) % (1 << 64)


@dataclass(frozen=True, slots=True)
class _FileCopy:
    spill: DiskSpill
    pages: _Range
    token: int

    @property
    def size_bytes(self) -> int:
        return self.pages.size_bytes

    def stand_in(self, storage: UntypedStorage) -> bool:
        pages, extent = self.pages, self.spill.extent
        return pages.is_of(storage) and _pool.map_file(
            *(pages.owner, self.token, pages.start, pages.size_bytes, pages.is_borrowed),
            *(extent.file.descriptor, extent.lease.offset, pages.fingerprint),
        )

    def step_down(self, storage: UntypedStorage, loaded: UntypedStorage) -> bool:
        return _pool.restore(self.pages.owner, self.token, private.address_of(loaded)) == 0

    def is_standing_in(self) -> bool:
        return _pool.written_bytes(self.pages.owner, self.token) >= 0

    def stray_bytes(self) -> int:
        return max(_pool.written_bytes(self.pages.owner, self.token), 0)


class FileMover(Mover):
    notices_writes = True

    def __init__(self, tier: DiskTier) -> None:
        self._tier = tier

    def can_page(self, storage: UntypedStorage) -> bool:
        if storage.is_shared() or (torch.cuda.is_initialized() and storage.is_pinned()):
            return False
        has_a_whole_page = storage.nbytes() >= 2 * ALIGNMENT
        return _is_block(storage) or (
            has_a_whole_page and (_is_pytorchs(storage) or self._is_in_private_file(storage))
        )

    def is_resident(self, storage: UntypedStorage) -> bool:
        first, count = private.address_of(storage) // ALIGNMENT, storage.nbytes() // ALIGNMENT
        with Path("/proc/self/pagemap").open("rb", buffering=0) as pagemap:
            entries = memoryview(os.pread(pagemap.fileno(), 8 * count, 8 * first)).cast("Q")[
                :: count // 64 + 1
            ]
        return 2 * sum(entry >> _PRESENT_BIT for entry in entries) >= len(entries)

    def start_copy(self, storage: UntypedStorage) -> Copy | None:
        owner, storage_bytes = private.address_of(storage), storage.nbytes()
        start, is_block = aligned(owner), _is_block(storage)
        size_bytes = (
            aligned(storage_bytes) if is_block else (owner + storage_bytes - start) // ALIGNMENT * ALIGNMENT
        )
        pages = _Range(owner, storage_bytes, start, size_bytes, not is_block and not _is_pytorchs(storage))
        spill = self._tier.store_window(_Window(storage, pages), size_bytes)
        return _FileCopy(spill, pages, next(_tokens)) if spill else None

    def _is_in_private_file(self, storage: UntypedStorage) -> bool:
        """As loaded checkpoints are. Nothing but unmapping ever reuses such addresses."""
        first = private.address_of(storage)
        last = first + storage.nbytes() - 1
        rows = [
            line.split(maxsplit=5)
            for line in Path("/proc/self/maps").read_bytes().splitlines()
            if b"/" in line
        ]
        spans = [
            range(*(int(edge, 16) for edge in row[0].split(b"-")))
            for row in rows
            if row[1] == b"rw-p" and not row[-1].endswith(b"(deleted)") and not row[-1].startswith(b"/dev/")
        ]
        # A neighbour that was paged has split the file's mapping, at a page that this one doesn't own.
        return any(aligned(first) in span and last - ALIGNMENT in span for span in spans)


def _is_pytorchs(storage: UntypedStorage) -> bool:
    """If so, the pool sees it being freed."""
    return storage.resizable() or private.is_from_cpu_allocator(storage)


def _is_block(storage: UntypedStorage) -> bool:
    return _pool.block_size(private.address_of(storage)) == aligned(storage.nbytes())
