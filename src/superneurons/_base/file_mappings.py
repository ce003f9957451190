"""Reads the files that are mapped into this process, as Linux lists them."""

import ctypes
import mmap
import os
from bisect import bisect_right
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

import numpy as np

# Allocators and drivers map these, and hand the same addresses out again.
_NOT_ORDINARY = (b"/dev/", b"/memfd:", b"/anon_hugepage")
_PRESENT, _SWAPPED, _FROM_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))


@dataclass(frozen=True, slots=True)
class Mapping:
    start: int
    end: int
    base: int
    """It is where the file's first byte would lie. The pieces of a mapping that was split agree on it."""
    file: tuple[bytes, bytes]
    """These are its device and inode, which on a layered file system aren't those that `stat` gives."""
    is_private_data: bool
    """It says whether the file is an ordinary one, deleted or not, that writes to the mapping don't reach."""
    path: bytes


class FileMappings:
    """Lists the mappings as they were when this object was made."""

    def __init__(self) -> None:
        lines = Path("/proc/self/maps").read_bytes().split(b"\n")
        self._mappings = [_parse(line) for line in lines if b" /" in line]

    def at(self, address: int) -> Mapping | None:
        return next(iter(self.within(address, address + 1)), None)

    def within(self, start: int, end: int) -> list[Mapping]:
        first = bisect_right(self._mappings, start, key=attrgetter("end"))
        return self._mappings[first : bisect_right(self._mappings, end - 1, key=attrgetter("start"))]

    def has_private(self, path: bytes) -> bool:
        return any(each.is_private_data and each.path == path for each in self._mappings)

    def is_in_private_file(self, start: int, end: int) -> bool:
        """Returns whether a private mapping of an ordinary file covers a range, or once did.

        Pages that were paged out and in have left a hole, between two pieces of the file's mapping.
        """
        if (mapping := self.at(start)) and mapping.is_private_data and end <= mapping.end:
            return True
        before, after = self.at(start - 1), self.at(end)
        if not before or not after or not before.is_private_data:
            return False
        return (before.end, after.start, after.file, after.base) == (start, end, before.file, before.base)


def _parse(line: bytes) -> Mapping:
    span, permissions, offset, device, inode, path = line.split(maxsplit=5)
    start, end = (int(edge, 16) for edge in span.split(b"-"))
    is_ordinary = path.startswith(b"/dev/shm/") or (
        path.startswith(b"/") and not path.startswith(_NOT_ORDINARY)
    )
    return Mapping(
        start, end, start - int(offset, 16), (device, inode), permissions == b"rw-p" and is_ordinary, path
    )


def _page_flags(address: int, size_bytes: int) -> np.ndarray:
    first, stop = address // mmap.PAGESIZE, -(-(address + size_bytes) // mmap.PAGESIZE)
    with Path("/proc/self/pagemap").open("rb", buffering=0) as pagemap:
        return np.frombuffer(os.pread(pagemap.fileno(), 8 * (stop - first), 8 * first), np.uint64)


def is_mostly_resident(address: int, size_bytes: int) -> bool:
    flags = _page_flags(address, size_bytes)
    return 2 * int(np.count_nonzero(flags & _PRESENT)) >= len(flags)


def is_as_in_file(address: int, size_bytes: int) -> bool:
    """Returns False if any of these pages is the process's own, as a private mapping's is once written."""
    flags = _page_flags(address, size_bytes)
    return len(flags) > 0 and not (flags[flags & _FROM_FILE == 0] & (_PRESENT | _SWAPPED)).any()


def drop_pages(address: int, size_bytes: int) -> None:
    """Unmaps the whole pages of a range that `is_as_in_file`. They come back by themselves when used."""
    start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    length = max(address + size_bytes - start, 0) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
