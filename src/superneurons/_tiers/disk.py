"""Copies activations and state to a spill file and back on background threads, with a checksum for each."""

import contextlib
import mmap
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

import xxhash
from torch import UntypedStorage

from superneurons._base.errors import SpillError
from superneurons._base.sizes import MIB
from superneurons._plan.link import Link
from superneurons._tiers.base import Speed, Tier, Transfer
from superneurons._tiers.disk_queue import BATCH_BYTES, DiskQueue
from superneurons._tiers.ranges import Piece, Ranges, Slab, aligned
from superneurons._tiers.spill_file import SpillFile

CHECKSUM_BLOCK_BYTES = MIB
_LATENCY_SECONDS = 200e-6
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
    """This is the `Spill` for a range of the spill file."""

    def __init__(self, tier: "DiskTier", file: SpillFile, piece: Piece, source: Window) -> None:
        self._tier = tier
        self._piece = piece
        self.file = file
        self.offset, self.size_bytes = piece.address, piece.size_bytes
        self.checksum: int | None = None
        """It is None until all the bytes have been written."""
        self.written: Transfer = tier.writes.copy(self, source)

    def load(self, into: UntypedStorage) -> Transfer:
        if os.getpid() != self.file.process:
            raise SpillError(
                "This graph was offloaded by the parent process, which may since have reused the space. "
                "Run its forward pass again in the child."
            )
        return self._tier.reads.copy(self, self._tier.open_window(into))


class _DiskCopy(NamedTuple):
    spill: DiskSpill
    window: Window


class _Chunk(NamedTuple):
    """A chunk is some bytes of a copy, either in their place or in a staging buffer."""

    copy: _DiskCopy
    offset: int
    data: memoryview
    is_staged: bool


class _Staging:
    """Lends staging buffers to writes and reads alike, since a CPU's count against its budget."""

    def __init__(self, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        self._spare: list[memoryview] = []

    @contextlib.contextmanager
    def lend(self, copies: list[_DiskCopy]) -> Iterator[memoryview]:
        if len(copies) == 1 and len(copies[0].window.direct) >= copies[0].spill.size_bytes:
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


class _Direction(DiskQueue[_DiskCopy]):
    """Writes and reads each have their own queue and measured speed."""

    def __init__(self, staging: _Staging, threads: int, *, is_write: bool) -> None:
        name = "superneurons-write" if is_write else "superneurons-read"
        super().__init__(name, threads, is_run_by_waiter=not is_write)
        self._is_write, self._staging = is_write, staging
        self.speed = Speed(500e6)
        self.cpu_speed = Speed(5e9)
        self._timed_until = 0.0

    def copy(self, spill: DiskSpill, window: Window) -> Transfer:
        return self.submit(spill.offset, spill.offset + aligned(spill.size_bytes), _DiskCopy(spill, window))

    def _move(self, batch: list[_DiskCopy]) -> None:
        started, cpu_started = time.perf_counter(), time.thread_time()
        with self._staging.lend(batch) as staging:
            (_write if self._is_write else _read)(batch, staging)
        # Copies overlap, and each moment is counted for only one of them.
        started, self._timed_until = max(started, self._timed_until), time.perf_counter()
        seconds, size_bytes = self._timed_until - started, sum(spill.size_bytes for spill, _ in batch)
        self.speed.add(size_bytes, max(seconds - _LATENCY_SECONDS, seconds / 2))
        self.cpu_speed.add(size_bytes, time.thread_time() - cpu_started)


def _staging_buffer(size_bytes: int) -> memoryview:
    """Returns page-aligned memory, for bytes that the disk can't use in place."""
    if sys.platform != "linux":
        return memoryview(mmap.mmap(-1, size_bytes))
    buffer = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
    # A huge page reaches the disk as one segment, at about twice the speed.
    with contextlib.suppress(OSError):
        buffer.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(buffer)


def _requests(copies: list[_DiskCopy], staging: memoryview) -> Iterator[tuple[int, memoryview, list[_Chunk]]]:
    """Yields, for each call to the disk, an offset in the file, a buffer, and the chunks in that buffer."""
    spill, window = copy = copies[0]
    if len(copies) > 1:
        starts = [each.spill.offset - spill.offset for each in copies]
        views = [staging[at : at + each.spill.size_bytes] for at, each in zip(starts, copies, strict=True)]
        chunks = [_Chunk(each, 0, view, len(view) > 0) for each, view in zip(copies, views, strict=True)]
        yield spill.offset, staging[: starts[-1] + aligned(len(views[-1]))], chunks
        return
    direct = window.direct[: spill.size_bytes]
    if len(direct) < spill.size_bytes:
        direct = direct[: len(direct) // CHECKSUM_BLOCK_BYTES * CHECKSUM_BLOCK_BYTES]
    for offset in range(0, len(direct), _DIRECT_CHUNK_BYTES):
        data = direct[offset : offset + _DIRECT_CHUNK_BYTES]
        yield spill.offset + offset, data, [_Chunk(copy, offset, data, False)]
    for offset in range(len(direct), spill.size_bytes, len(staging)):
        data = staging[: spill.size_bytes - offset]
        yield spill.offset + offset, staging[: aligned(len(data))], [_Chunk(copy, offset, data, True)]


def _write(copies: list[_DiskCopy], staging: memoryview) -> None:
    checksums: Counter[DiskSpill] = Counter()
    for file_offset, buffer, chunks in _requests(copies, staging):
        for (spill, window), offset, data, is_staged in chunks:
            if is_staged:
                window.read(offset, data)
            checksums[spill] += checksum_of(data, offset)
        spill.file.write(buffer, file_offset)
    for spill, _ in copies:
        spill.checksum = checksums[spill] % 2**64


def _read(copies: list[_DiskCopy], staging: memoryview) -> None:
    file = copies[0].spill.file
    checksums: Counter[DiskSpill] = Counter()
    for file_offset, buffer, chunks in _requests(copies, staging):
        file.read(buffer, file_offset)
        for (spill, window), offset, data, is_staged in chunks:
            checksums[spill] += checksum_of(data, offset)
            if is_staged:
                window.write(offset, data)
    if any(checksums[spill] % 2**64 != spill.checksum for spill, _ in copies):
        raise SpillError(
            f"The spill file in {str(file.folder)!r} is damaged: its checksum doesn't match. "
            "Clear the gradients and run the step again. If it recurs, set spill_dir to another disk."
        )


class DiskTier(Tier):
    def __init__(
        self,
        folder: Path,
        limit_bytes: int,
        open_window: Callable[[UntypedStorage], Window],
        *,
        is_for_cpu: bool,
    ) -> None:
        self._folder = folder
        self.limit_bytes = limit_bytes
        self.open_window = open_window
        self._is_for_cpu = is_for_cpu
        self._ranges = Ranges()
        self._ranges.add(Slab(0, limit_bytes))
        self._file: SpillFile | None = None
        # One thread waits for the disk while the other stages.
        staging_bytes, writers = (BATCH_BYTES, 2) if is_for_cpu else (16 * MIB, 1)
        staging = _Staging(staging_bytes)
        self.writes = _Direction(staging, writers, is_write=True)
        self.reads = _Direction(staging, 1, is_write=False)

    def describe(self) -> str:
        return f"disk ({str(self._folder)!r})"

    def link(self) -> Link:
        cpu_seconds_per_byte = (
            sum(1 / each.cpu_speed.bytes_per_second for each in (self.writes, self.reads)) / 2
        )
        return Link(
            self.writes.speed.bytes_per_second,
            self.reads.speed.bytes_per_second,
            _LATENCY_SECONDS,
            cpu_seconds_per_byte if self._is_for_cpu else 0.0,
        )

    def open(self) -> None:
        self.writes.start()
        self.reads.start()

    def close(self) -> None:
        self.writes.stop()
        self.reads.stop()
        if self._ranges.is_unused():
            self._file = None

    def store(self, storage: UntypedStorage) -> DiskSpill | None:
        return self.store_from(self.open_window(storage), storage.nbytes())

    def store_from(self, source: Window, size_bytes: int) -> DiskSpill | None:
        """Starts a copy of the bytes behind a window, or returns None if the tier is full."""
        self._file = self._file or SpillFile(self._folder)
        piece = self._ranges.take(size_bytes)
        return DiskSpill(self, self._file, piece, source) if piece else None
