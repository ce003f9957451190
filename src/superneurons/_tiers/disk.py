"""Copies a CPU's activations and state to a file and back on background threads, with a checksum for each."""

import contextlib
import mmap
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Protocol

import xxhash
from torch import UntypedStorage

from superneurons._base.errors import SpillError
from superneurons._base.sizes import MIB
from superneurons._base.storages import bytes_at
from superneurons._plan.link import Link
from superneurons._tiers.base import FINISHED, Limit, SharedSpeed, Speed, Tier, Transfer
from superneurons._tiers.disk_queue import DiskQueue, DiskTransfer
from superneurons._tiers.ranges import ALIGNMENT, Piece, Ranges, Slab, aligned
from superneurons._tiers.spill_file import DirectFile, SpillFile

CHECKSUM_BLOCK_BYTES = MIB
CPU_STAGING_BYTES = 2 * MIB
LATENCY_SECONDS = 200e-6
_DIRECT_CHUNK_BYTES = 16 * MIB


def checksum_of(data: memoryview, offset: int) -> int:
    """Adds up the hashes of the blocks of a copy from `offset` on, so that a block can be rewritten alone."""
    total = 0
    for at in range(0, len(data), CHECKSUM_BLOCK_BYTES):
        # Unlike the one-call form, this lets other threads run in every version of xxhash.
        total += xxhash.xxh3_64(data[at : at + CHECKSUM_BLOCK_BYTES], offset + at).intdigest()
    return total


class Window(Protocol):
    """A window lets a disk thread reach a storage's bytes."""

    @property
    def direct(self) -> memoryview:
        """Returns the whole pages at its start that the disk can use in place, if any."""

    def read(self, offset: int, into: memoryview) -> None: ...

    def write(self, offset: int, data: memoryview) -> None: ...


class DiskSpill:
    """This is the `Spill` for a range of the spill file, or of a checkpoint."""

    def __init__(self, tier: "DiskTier", file: DirectFile, piece: Piece, checksum: int | None = None) -> None:
        self._tier = tier
        self._piece = piece
        self.file = file
        self.offset, self.size_bytes = piece.address, piece.size_bytes
        self.checksum = checksum
        """It is None until all the bytes have been written."""
        self.is_checked = True
        """It is False from when parts are written alone until the whole has been read again."""
        self.written = FINISHED

    def transfer(self, start: int, address: int, size_bytes: int, *, is_written: bool) -> None:
        """Reads or writes a part, on the caller's thread."""
        self.is_checked &= not is_written
        data, stop = bytes_at(address, size_bytes), start + size_bytes
        direction, started = self._tier.writes if is_written else self._tier.reads, time.perf_counter()
        if not (start | address | size_bytes) % ALIGNMENT:
            (self.file.write if is_written else self.file.read)(data, self.offset + start)
        else:
            with direction.staging.lend() as staging:
                for first in range(start // ALIGNMENT * ALIGNMENT, stop, len(staging)):
                    pages = staging[: aligned(stop - first)]
                    low, high = max(first, start), min(first + len(pages), stop)
                    within = slice(low - first, high - first)
                    self._stage(pages, first, within, data[low - start : high - start], is_written)
        direction.speed.add_since(started, size_bytes, LATENCY_SECONDS)

    def _stage(
        self, pages: memoryview, first: int, within: slice, data: memoryview, is_written: bool
    ) -> None:
        offset = self.offset + first
        if not is_written:
            self.file.read(pages, offset)
            data[:] = pages[within]
            return
        for edge in {within.start, within.stop}:
            if edge % ALIGNMENT:  # Only a part of this page is written.
                at = edge // ALIGNMENT * ALIGNMENT
                self.file.read(pages[at : at + ALIGNMENT], offset + at)
        pages[within] = data
        self.file.write(pages, offset)

    def load(self, into: UntypedStorage) -> Transfer:
        if os.getpid() != self.file.process:
            raise SpillError(
                "This graph was offloaded by the parent process, which may since have reused the space. "
                "Run its forward pass again in the child."
            )
        return self._tier.reads.copy(self, self._tier.open_window(into))


class _Staging:
    """Lends staging buffers to writes and reads alike, since a CPU's count against its budget."""

    def __init__(self, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        self._spare: list[memoryview] = []

    @contextlib.contextmanager
    def lend(self, *, is_needed: bool = True) -> Iterator[memoryview]:
        if not is_needed:
            yield memoryview(bytes(1))  # Nothing will be staged.
            return
        try:
            buffer = self._spare.pop()
        except IndexError:
            buffer = _staging_buffer(self._size_bytes)
        try:
            yield buffer
        finally:
            self._spare.append(buffer)


class _Direction(DiskQueue):
    """Writes and reads each have their own queue and measured speed."""

    def __init__(self, staging: _Staging, threads: int, *, is_write: bool) -> None:
        super().__init__("superneurons-write" if is_write else "superneurons-read", threads)
        self._is_write, self.staging = is_write, staging
        self.speed = SharedSpeed(500e6)
        self.cpu_speed = Speed(5e9)

    def copy(self, spill: DiskSpill, window: Window) -> Transfer:
        work = partial(self._move, spill, window)
        return self.submit(DiskTransfer(work, is_run_by_waiter=not self._is_write))

    def _move(self, spill: DiskSpill, window: Window) -> None:
        started, cpu_started = time.perf_counter(), time.thread_time()
        with self.staging.lend(is_needed=len(window.direct) < spill.size_bytes) as staging:
            (_write if self._is_write else _read)(spill, window, staging)
        self.speed.add_since(started, spill.size_bytes, LATENCY_SECONDS)
        self.cpu_speed.add(spill.size_bytes, time.thread_time() - cpu_started)


def _staging_buffer(size_bytes: int) -> memoryview:
    """Returns page-aligned memory, for bytes that the disk can't use in place."""
    if sys.platform != "linux":
        return memoryview(mmap.mmap(-1, size_bytes))
    buffer = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
    # A huge page reaches the disk as one segment, at about twice the speed.
    with contextlib.suppress(OSError):
        buffer.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(buffer)


def _chunks(size_bytes: int, window: Window, staging: memoryview) -> Iterator[tuple[int, memoryview, bool]]:
    """Yields, for each call to the disk, an offset in the copy, a buffer, and whether that is for staging."""
    direct = window.direct[:size_bytes]
    if len(direct) < size_bytes:
        direct = direct[: len(direct) // CHECKSUM_BLOCK_BYTES * CHECKSUM_BLOCK_BYTES]
    for offset in range(0, len(direct), _DIRECT_CHUNK_BYTES):
        yield offset, direct[offset : offset + _DIRECT_CHUNK_BYTES], False
    for offset in range(len(direct), size_bytes, len(staging)):
        yield offset, staging[: aligned(size_bytes - offset)], True


def _write(spill: DiskSpill, window: Window, staging: memoryview) -> None:
    checksum = 0
    for offset, buffer, is_staged in _chunks(spill.size_bytes, window, staging):
        data = buffer[: spill.size_bytes - offset]
        if is_staged:
            window.read(offset, data)
        checksum += checksum_of(data, offset)
        spill.file.write(buffer, spill.offset + offset)
    spill.checksum = checksum % 2**64


def _read(spill: DiskSpill, window: Window, staging: memoryview) -> None:
    file, checksum = spill.file, 0
    for offset, buffer, is_staged in _chunks(spill.size_bytes, window, staging):
        file.read(buffer, spill.offset + offset)
        checksum += checksum_of(data := buffer[: spill.size_bytes - offset], offset)
        if is_staged:
            window.write(offset, data)
    if not spill.is_checked:
        spill.checksum, spill.is_checked = checksum % 2**64, True
    if checksum % 2**64 != spill.checksum:
        raise file.explain_damage()


class _Total:
    """Adds up sizes. A file that counted in its tier would keep that alive."""

    size_bytes = 0

    def add(self, size_bytes: int) -> None:
        self.size_bytes += size_bytes


class FileTier(Tier):
    """This is the base of tiers that keep their spills in one file."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder = folder
        self.limit_bytes = limit_bytes
        self._ranges = Ranges()
        self._ranges.add(Slab(0, limit_bytes))
        self._file: SpillFile | None = None
        self._written = _Total()

    @property
    def written_bytes(self) -> int:
        return self._written.size_bytes

    def limit(self) -> Limit:
        peak_bytes, most_bytes = self._ranges.peak_taken_bytes, self.limit_bytes
        with contextlib.suppress(OSError):
            most_bytes = peak_bytes * bool(self._file) + shutil.disk_usage(self._folder).free // 10 * 9
        # A default is measured earlier than this, and so may be a little more or less.
        if most_bytes < 1.01 * self.limit_bytes:
            most_bytes = min(most_bytes, self.limit_bytes)
        place, capacity_bytes = f"the disk of {str(self._folder)!r}", min(self.limit_bytes, most_bytes)
        return Limit("disk_limit", place, self.limit_bytes, capacity_bytes, most_bytes, peak_bytes)

    def describe(self) -> str:
        return f"disk ({str(self._folder)!r})"

    def has_room(self, size_bytes: int) -> bool:
        return self._ranges.largest_gap_bytes() >= size_bytes

    def file(self) -> SpillFile:
        self._file = self._file or SpillFile(self._folder, self._written.add)
        return self._file

    def open(self) -> None:
        self._ranges.reset_peak()

    def close(self) -> None:
        if self._ranges.is_unused():
            self._file = None


class DiskTier(FileTier):
    def __init__(
        self, folder: Path, limit_bytes: int, open_window: Callable[[UntypedStorage], Window]
    ) -> None:
        super().__init__(folder, limit_bytes)
        self.open_window = open_window
        staging = _Staging(CPU_STAGING_BYTES)
        # One thread waits for the disk while the other stages.
        self.writes = _Direction(staging, 2, is_write=True)
        self.reads = _Direction(staging, 1, is_write=False)

    def link(self) -> Link:
        cpu_seconds_per_byte = fmean(
            1 / each.cpu_speed.bytes_per_second for each in (self.writes, self.reads)
        )
        speeds = self.writes.speed.bytes_per_second, self.reads.speed.bytes_per_second
        return Link(*speeds, LATENCY_SECONDS, cpu_seconds_per_byte)

    def open(self) -> None:
        super().open()
        self.writes.start()
        self.reads.start()

    def close(self) -> None:
        self.writes.stop()
        self.reads.stop()
        super().close()

    def store(self, storage: UntypedStorage) -> DiskSpill | None:
        return self.store_from(self.open_window(storage), storage.nbytes())

    def store_from(self, source: Window, size_bytes: int) -> DiskSpill | None:
        """Starts a copy of the bytes behind a window, or returns None if the tier is full."""
        file = self.file()
        if not (piece := self._ranges.take(size_bytes)):
            return None
        spill = DiskSpill(self, file, piece)
        spill.written = self.writes.copy(spill, source)
        return spill

    def blank(self, size_bytes: int) -> DiskSpill | None:
        """Takes space whose bytes don't matter yet, or returns None if the tier is full."""
        file = self.file()
        if not (piece := self._ranges.take(size_bytes)):
            return None
        try:
            os.posix_fallocate(file.descriptor, piece.address, size_bytes)
        except OSError as error:
            raise file.explain("write to", error) from None
        spill = DiskSpill(self, file, piece)
        spill.is_checked = False
        return spill

    def spill_in(self, file: DirectFile, offset: int, size_bytes: int, checksum: int) -> DiskSpill:
        """Returns the spill for bytes that another file has already."""
        return DiskSpill(self, file, Piece(Slab(offset, size_bytes), offset, size_bytes), checksum)
