"""Moves bytes between a GPU and files through a small ring of pinned buffers.

A transfer is cut into chunks, which several threads take in turn. So several reads are in flight, and the
link copies one buffer while the disk fills the next.
"""

import contextlib
import ctypes
import errno
import itertools
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import UntypedStorage
from torch.cuda import Event, Stream

from superneurons._backends import storage_impl
from superneurons._backends.cuda import slabs
from superneurons._backends.cuda.copies import StartCopy, copier_on, new_copy_stream
from superneurons._backends.cuda.driver import Driver
from superneurons._backends.cuda.streams import ComputeStreams
from superneurons._base.errors import SpillError, spill_error
from superneurons._base.storages import bytes_at
from superneurons._tiers.base import SharedSpeed, Transfer
from superneurons._tiers.blocks import BLOCK_BYTES, Blocks, checksums_of
from superneurons._tiers.disk_queue import DiskQueue, DiskTransfer
from superneurons._tiers.ranges import ALIGNMENT, Slab, aligned

_GUESS_BYTES_PER_SECOND = 1e9
_READERS = 4
"""The other buffers for reads hold what the link has yet to take."""


class RingShape(NamedTuple):
    chunk_bytes: int
    read_buffers: int
    write_buffers: int

    @staticmethod
    def within(host_limit_bytes: int) -> "RingShape":
        """Returns one that takes about a twentieth of the limit, and between 3 and 96 MiB."""
        blocks = host_limit_bytes // 32 // BLOCK_BYTES
        read_buffers = min(max(blocks, 2), 8)
        return RingShape(min(max(blocks // 8, 1), 8) * BLOCK_BYTES, read_buffers, read_buffers // 2)

    @property
    def buffer_bytes(self) -> int:
        """Returns a chunk's size plus a page, since a tensor may begin anywhere in a checkpoint's pages."""
        return self.chunk_bytes + ALIGNMENT

    @property
    def size_bytes(self) -> int:
        return (self.read_buffers + self.write_buffers) * self.buffer_bytes


class _Buffer:
    def __init__(self, slab: Slab, address: int, size_bytes: int) -> None:
        self._slab, self.address, self.bytes = slab, address, bytes_at(address, size_bytes)
        self.lock = threading.Lock()
        self.copied = Event(blocking=True)
        """It follows the link's last use of the buffer."""


class _Lane:
    """Reads and writes have their own buffers, as a write may have to wait for the GPU."""

    def __init__(self, compute: ComputeStreams, driver: Driver | None, shape: RingShape, *, is_write: bool):
        count = shape.write_buffers if is_write else shape.read_buffers
        size_bytes = count * shape.buffer_bytes
        # The kernel can't always read straight into memory that the driver has allocated.
        if not (slab := slabs.registered(compute, size_bytes) or slabs.ordinary(compute, size_bytes)):
            raise spill_error(
                errno.ENOMEM, "The disk's buffers couldn't be allocated. Free some host memory."
            )
        addresses = range(slab.address, slab.address + size_bytes, shape.buffer_bytes)
        self.buffers = itertools.cycle([_Buffer(slab, each, shape.buffer_bytes) for each in addresses])
        self.stream = new_copy_stream(compute.device)
        self.start = copier_on(self.stream, driver, is_outward=is_write)
        name = "superneurons-write" if is_write else "superneurons-read"
        self.queue = DiskQueue(name, count if is_write else min(count, _READERS))
        weakref.finalize(self, self.queue.dismiss)


class _FarEnd(NamedTuple):
    """This is the far end of a transfer. The storage is on the GPU, or else on the host."""

    storage: UntypedStorage
    base: int
    """It is where the first of all the blocks would lie."""
    start: StartCopy
    wait: Callable[[Event], None]
    ready: list[Event]
    """They follow the kernels that were using this memory."""

    def copy(self, target: int, source: int, size_bytes: int) -> None:
        for event in self.ready:
            self.wait(event)
        self.start(target, source, size_bytes)


class _RingTransfer:
    """Stands for a copy through the ring. The host waits for it, as only then is it known to have worked."""

    def __init__(self, chunks: list[DiskTransfer], end: Event, held: object) -> None:
        self._chunks, self._end, self._held = chunks, end, held

    def is_done(self) -> bool:
        return self._held is None or (
            all(each.is_done() for each in reversed(self._chunks)) and self._end.query()
        )

    def wait(self) -> None:
        if self._held is not None:
            # No chunk may still be using the memory when an error is raised.
            for chunk in reversed(self._chunks):
                chunk.join()
            self._end.synchronize()
            self._chunks, self._held = [each for each in self._chunks if each.has_failed], None
        for chunk in self._chunks:
            chunk.wait()

    def cancel(self) -> None:
        for chunk in reversed(self._chunks):
            chunk.cancel()
        with contextlib.suppress(SpillError):
            self.wait()


class Ring:
    def __init__(self, compute: ComputeStreams, driver: Driver | None, shape: RingShape) -> None:
        self._compute, self._driver, self._shape = compute, driver, shape
        self._lanes: dict[tuple[torch.device, bool], _Lane] = {}
        self.speed = SharedSpeed(_GUESS_BYTES_PER_SECOND)
        """Reads and writes slow each other down, so one speed serves both."""

    def read(self, blocks: Blocks, part: range, into: UntypedStorage) -> Transfer:
        """Starts to fill a storage with some of the blocks."""
        return self._start(blocks, part, into, is_write=False)

    def write(self, blocks: Blocks, part: range, source: UntypedStorage) -> Transfer:
        return self._start(blocks, part, source, is_write=True)

    def rest(self) -> None:
        """Ends the threads until they are needed again."""
        for lane in self._lanes.values():
            lane.queue.stop()

    def _start(self, blocks: Blocks, part: range, storage: UntypedStorage, *, is_write: bool) -> Transfer:
        if storage.nbytes() != (size_bytes := len(blocks.bytes_of(part))):
            raise ValueError(f"A copy of {size_bytes} bytes doesn't suit a storage of {storage.nbytes()}.")
        if (key := (self._compute.device, is_write)) not in self._lanes:
            self._lanes[key] = _Lane(self._compute, self._driver, self._shape, is_write=is_write)
        lane = self._lanes[key]
        with contextlib.suppress(RuntimeError):  # No thread can be started once the main one has ended.
            lane.queue.start()
        base, stream = storage_impl.peek_at_address(storage) - part.start * BLOCK_BYTES, lane.stream
        start: StartCopy = ctypes.memmove if storage.device.type == "cpu" else lane.start
        wait = Event.synchronize if storage.device.type == "cpu" else partial(Event.wait, stream=stream)
        far = _FarEnd(storage, base, start, wait, self._compute.mark(storage))
        (end := Event(blocking=True)).record(stream)
        move = partial(_write if is_write else _read, self.speed)
        chunks = [
            lane.queue.submit(
                DiskTransfer(partial(_move_chunk, move, lane, end, far, blocks, run), is_run_by_waiter=False)
            )
            for run in blocks.runs(part, self._shape.chunk_bytes)
        ]
        return _RingTransfer(chunks, end, storage)


def _move_chunk(move: Callable[..., None], lane: _Lane, end: Event, *chunk: object) -> None:
    buffer = next(lane.buffers)
    # A new thread would otherwise open a context on the first GPU.
    with buffer.lock, torch.cuda.device(lane.stream.device):
        try:
            move(buffer, lane.stream, *chunk)
        finally:
            end.record(lane.stream)


def _read(
    speed: SharedSpeed, buffer: _Buffer, stream: Stream, far: _FarEnd, blocks: Blocks, run: range
) -> None:
    assert blocks.file
    if not blocks.checksums[run.start]:
        return
    span, offset = blocks.bytes_of(run), blocks.offsets[run.start]
    skipped = offset % ALIGNMENT
    buffer.copied.synchronize()
    started = time.perf_counter()
    blocks.file.read(buffer.bytes[: aligned(skipped + len(span))], offset - skipped, skipped + len(span))
    speed.add_since(started, len(span))
    if checksums_of(buffer.bytes[skipped : skipped + len(span)]) != blocks.checksums[run.start : run.stop]:
        raise blocks.file.explain_damage()
    far.copy(far.base + span.start, buffer.address + skipped, len(span))
    buffer.copied.record(stream)


def _write(
    speed: SharedSpeed, buffer: _Buffer, stream: Stream, far: _FarEnd, blocks: Blocks, run: range
) -> None:
    span = blocks.bytes_of(run)
    far.copy(buffer.address, far.base + span.start, len(span))
    buffer.copied.record(stream)
    buffer.copied.synchronize()
    blocks.checksums[run.start : run.stop] = checksums_of(buffer.bytes[: len(span)])
    if blocks.file:
        started = time.perf_counter()
        blocks.file.write(buffer.bytes[: aligned(len(span))], blocks.offsets[run.start])
        speed.add_since(started, len(span))
