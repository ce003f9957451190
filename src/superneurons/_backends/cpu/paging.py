"""Pages CPU storages by mapping the spill file, or their own checkpoint, over their addresses."""

import contextlib
import ctypes
import mmap
import os
from dataclasses import dataclass
from functools import cache
from weakref import WeakKeyDictionary

import torch
import xxhash
from torch import UntypedStorage

from superneurons._backends.cpu import _pool
from superneurons._backends.cpu.bundle_copies import BundleCopy
from superneurons._backends.cpu.ranges import Range, is_block, is_pytorchs, tokens
from superneurons._backends.movers import Copy, Mover
from superneurons._backends.state_bundle import StateBundle
from superneurons._base import torch_private as private
from superneurons._base.file_mappings import FileMappings, is_as_in_file, is_mostly_resident
from superneurons._base.storages import bytes_at
from superneurons._tiers import checkpoints
from superneurons._tiers.disk import CHECKSUM_BLOCK_BYTES, DiskSpill, DiskTier, checksum_of
from superneurons._tiers.failures import explain_failure
from superneurons._tiers.ranges import ALIGNMENT, aligned
from superneurons._tiers.spill_file import DirectFile


@cache
def why_unsupported() -> str:
    """Readies the pool for paging, and returns why that can't be done, or nothing if it can."""
    if mmap.PAGESIZE != ALIGNMENT or not os.access("/proc/self/pagemap", os.R_OK):
        return "it needs 4 KiB pages and /proc/self/pagemap"
    # The pool checks a copy while other threads are kept from writing. One of them may hold Python's lock, so
    # it calls xxhash's C function itself. The first of these picks the processor's widest instructions.
    library = ctypes.CDLL(xxhash._xxhash.__file__)  # type: ignore[attr-defined]
    for name in ("XXH3_64bits_withSeed_dispatch", "XXH3_64bits_withSeed"):
        if function := getattr(library, name, None):
            _pool.set_hash(ctypes.cast(function, ctypes.c_void_p).value or 0, CHECKSUM_BLOCK_BYTES)
            return ""
    return "it needs a build of xxhash that exports its C functions, as versions 3.2 to 4.1 do"


@dataclass(frozen=True, slots=True)
class _Overlay:
    """An overlay is a piece of a spill file that was mapped over borrowed memory."""

    pages: Range
    token: int
    file: tuple[bytes, bytes]
    base: int


class _Overlays:
    """Tracks which overlays still exist.

    A lender unmaps its memory unannounced, and the next checkpoint often gets the same addresses.
    """

    def __init__(self) -> None:
        self._by_owner: dict[int, _Overlay] = {}
        self._files: WeakKeyDictionary[DirectFile, tuple[bytes, bytes]] = WeakKeyDictionary()

    def add(self, pages: Range, token: int, file: DirectFile, offset: int) -> None:
        # One that can't be told from other mappings is never forgotten, which is safe.
        with contextlib.suppress(OSError):
            if file not in self._files and (mapping := FileMappings().at(pages.start)):
                self._files[file] = mapping.file
        if file in self._files:
            self._by_owner[pages.owner] = _Overlay(pages, token, self._files[file], pages.start - offset)

    def forget_unmapped(self) -> FileMappings:
        """Returns the mappings that it went by."""
        overlays = list(self._by_owner.values())
        mappings = FileMappings()
        for overlay in overlays:
            pages = overlay.pages
            pieces = mappings.within(pages.start, pages.end)
            if not any((piece.file, piece.base) == (overlay.file, overlay.base) for piece in pieces):
                _pool.forget(pages.owner, overlay.token)
                del self._by_owner[pages.owner]
        return mappings


_overlays = _Overlays()


class _FileCopy(Copy):
    takes_memory_when_used = True
    spill: DiskSpill

    def __init__(self, spill: DiskSpill, pages: Range) -> None:
        self.spill, self.pages, self.token = spill, pages, next(tokens)
        self.size_bytes = pages.size_bytes
        self.written_bytes = 0 if isinstance(spill.file, checkpoints.Checkpoint) else pages.size_bytes

    def page_out(self, storage: UntypedStorage) -> bool:
        pages, spill = self.pages, self.spill
        if spill.checksum is None or not pages.is_of(storage):
            return False
        if isinstance(spill.file, checkpoints.Checkpoint) and not spill.file.is_unchanged():
            return False
        is_mapped = _pool.map_file(
            *(pages.owner, self.token, pages.start, pages.size_bytes, pages.is_borrowed),
            *(spill.file.descriptor, spill.offset, spill.checksum),
        )
        if is_mapped and pages.is_borrowed:
            _overlays.add(pages, self.token, spill.file, spill.offset)
        return is_mapped

    def page_in(self, storage: UntypedStorage, loaded: UntypedStorage) -> bool:
        return _pool.restore(self.pages.owner, self.token, private.address_of(loaded)) == 0

    def is_mapped(self) -> bool:
        if self.pages.is_borrowed and self._is_known_to_pool() and not self._looks_mapped():
            with contextlib.suppress(OSError):
                _overlays.forget_unmapped()
        return self._is_known_to_pool()

    def _is_known_to_pool(self) -> bool:
        return _pool.written_bytes(self.pages.owner, self.token) >= 0

    def _looks_mapped(self) -> bool:
        """Checks for the mapping far more quickly than listing them all, as every step asks this."""
        try:
            mapped = os.readlink(f"/proc/self/map_files/{self.pages.start:x}-{self.pages.end:x}")
            return mapped == os.readlink(f"/proc/self/fd/{self.spill.file.descriptor}")
        except OSError:
            return False

    def dirty_bytes(self) -> int:
        return max(_pool.written_bytes(self.pages.owner, self.token), 0)

    def transfer(self, start: int, address: int, size_bytes: int, *, is_written: bool) -> bool:
        pages, at = self.pages, self.pages.owner + start - self.pages.start
        if at < 0 or at + size_bytes > pages.size_bytes or (is_written and not self.written_bytes):
            return False
        if not is_as_in_file(pages.start + at, size_bytes):
            return False
        self.spill.transfer(at, address, size_bytes, is_written=is_written)
        return True

    def release_pages(self, start: int, stop: int, *, is_written: bool) -> None:
        pages, spill = self.pages, self.spill
        first = max(pages.owner + start - pages.start, 0) // ALIGNMENT * ALIGNMENT
        size_bytes = min(aligned(pages.owner + stop) - pages.start, pages.size_bytes) - first
        if size_bytes <= 0 or spill.checksum is None:
            return
        file = spill.file.descriptor if is_written and self.written_bytes else -1
        error, spill.checksum = _pool.release_pages(
            pages.owner, self.token, first, size_bytes, file, spill.offset, spill.checksum
        )
        if error:
            raise spill.file.explain("write to", OSError(error, os.strerror(error)))


class _UnownedWindow:
    """Reads memory that the program may change or free meanwhile, so that a copy never keeps it alive.

    All of it is staged, because the disk and the checksum have to get the same bytes.
    """

    direct = memoryview(b"")

    def __init__(self, address: int) -> None:
        self._address = address

    def read(self, offset: int, into: memoryview) -> None:
        _pool.read_memory(self._address + offset, into)

    def write(self, offset: int, data: memoryview) -> None:
        raise NotImplementedError


class FileMover(Mover):
    keeps_addresses = makes_bundles = True

    def __init__(self, tier: DiskTier) -> None:
        self._tier = tier

    def can_page(self, storage: UntypedStorage) -> bool:
        if isinstance(storage, StateBundle):
            return any(map(self.can_page, storage.members()))
        if storage.is_shared() or (torch.cuda.is_initialized() and storage.is_pinned()):
            return False
        has_a_whole_page = storage.nbytes() >= 2 * ALIGNMENT
        return is_block(storage) or (
            has_a_whole_page and (is_pytorchs(storage) or _is_in_private_file(storage))
        )

    def is_resident(self, storage: UntypedStorage) -> bool:
        try:
            return is_mostly_resident(private.address_of(storage), storage.nbytes())
        except OSError as error:
            raise explain_failure("Couldn't read /proc/self/pagemap for paging", error) from None

    def start_copy(self, storage: UntypedStorage, first: int = 0) -> Copy | None:
        if isinstance(storage, StateBundle):
            return BundleCopy.start(self._tier, list(filter(self.can_page, storage.members())))
        pages = Range.of(storage)
        spill = self._in_checkpoint(storage, pages) if pages.is_borrowed else None
        spill = spill or self._tier.store_from(_UnownedWindow(pages.start), pages.size_bytes)
        return _FileCopy(spill, pages) if spill else None

    def _in_checkpoint(self, storage: UntypedStorage, pages: Range) -> DiskSpill | None:
        """Returns the range of the file that a storage was mapped from, if it still has those bytes."""
        origin = checkpoints.origins.pop(storage, None)
        found = origin[:2] if origin else checkpoints.find_range(pages.start, pages.size_bytes)
        if not found or not found[0].open():
            return None
        checksum = checksum_of(bytes_at(pages.start, pages.size_bytes), 0) % 2**64
        if origin and origin.checksums != [checksum]:
            return None
        origin = checkpoints.origins[storage] = checkpoints.FileRange(*found, [checksum])
        origin.file.is_mapped = True
        return self._tier.spill_in(origin.file, origin.offset, pages.size_bytes, checksum)

    def allocate_away(self, size_bytes: int) -> tuple[UntypedStorage, Copy] | None:
        """Allocates untouched memory, and maps space in the file over it.

        Pages that are only read all share the kernel's page of zeros, so checking them takes no room.
        """
        _pool.leave_next_untouched()
        storage = UntypedStorage(size_bytes, device="cpu")
        pages = Range.of(storage)
        if not (spill := self._tier.blank(pages.size_bytes)):
            return None
        spill.checksum = checksum_of(bytes_at(pages.start, pages.size_bytes), 0) % 2**64
        copy = _FileCopy(spill, pages)
        return (storage, copy) if copy.page_out(storage) else None


def _is_in_private_file(storage: UntypedStorage) -> bool:
    """Returns whether a storage lies in a private mapping of a file, as a loaded checkpoint does.

    Nothing but unmapping ever reuses such addresses.
    """
    pages = Range.of(storage)
    try:
        mappings = _overlays.forget_unmapped()
    except OSError as error:
        raise explain_failure("Couldn't read /proc/self/maps for paging", error) from None
    # The spill file is a private file too, but the memory under it is another storage's.
    return mappings.is_in_private_file(pages.start, pages.end) and not _pool.overlaps_another(
        pages.owner, pages.start, pages.size_bytes
    )
