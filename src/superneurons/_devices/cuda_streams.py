"""Copies on side streams, ordered against compute by events. The host never waits for one."""

import os
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, UntypedStorage
from torch.cuda import Event, Stream

from superneurons import _torch_private as private
from superneurons._devices.cuda_driver import CudaDriver
from superneurons._planning.plan import Link
from superneurons._storages import as_bytes, unobserved
from superneurons._tiers.base import Speed, Transfer
from superneurons._tiers.ranges import Lease


class ComputeStreams:
    """The streams that the user's ops have run on. A storage may belong to any of them."""

    def __init__(self, driver: CudaDriver) -> None:
        self._driver = driver
        self._streams: dict[int, Stream] = {}

    def current(self) -> Stream:
        identity = self._driver.current_stream_id()
        if identity not in self._streams:
            stream = self._driver.current_stream()
            for earlier in self._streams.values():
                stream.wait_event(self._driver.record(earlier))
            self._streams[identity] = stream
        return self._streams[identity]

    def mark(self) -> list[Event]:
        """Events that follow all the compute issued so far."""
        self.current()
        return [self._driver.record(stream) for stream in self._streams.values()]

    def wait_for(self, event: Event) -> None:
        self.current()
        for stream in self._streams.values():
            stream.wait_event(event)

    def share(self, storage: UntypedStorage) -> None:
        stream = self.current()
        if len(self._streams) > 1:
            for event in self.mark():
                stream.wait_event(event)
            with unobserved():
                self._driver.keep_for_stream(as_bytes(storage), stream)


class Stopwatch:
    """Times work on a stream, and reports each timing once the device has got that far."""

    def __init__(self) -> None:
        self._pending: deque[tuple[Event, Event, Callable[[float], None]]] = deque()

    def add(self, start: Event, end: Event, report: Callable[[float], None]) -> None:
        self.collect()
        self._pending.append((start, end, report))

    def collect(self) -> None:
        while self._pending and self._pending[0][1].query():
            start, end, report = self._pending.popleft()
            report(start.elapsed_time(end) / 1000)


class _Copy:
    def __init__(self, compute: ComputeStreams, end: Event, held: tuple[object, ...]) -> None:
        self._compute = compute
        self._end = end
        self._held = held

    def is_done(self) -> bool:
        return not self._held or self._end.query()

    def wait(self) -> None:
        if self._held:
            self._compute.wait_for(self._end)
            self._held = ()

    def cancel(self) -> None:
        """A launched copy can't be recalled."""


class StreamCopier:
    def __init__(self, driver: CudaDriver, compute: ComputeStreams) -> None:
        self._driver = driver
        self._compute = compute
        self._out_stream, self._in_stream = driver.new_stream(), driver.new_stream()
        self._out_speed, self._in_speed = Speed(12e9), Speed(12e9)
        self._stopwatch = Stopwatch()

    def link(self) -> Link:
        self._stopwatch.collect()
        return Link(self._out_speed.bytes_per_second, self._in_speed.bytes_per_second, latency_seconds=30e-6)

    def pin(self, host: Tensor) -> bool:
        address = private.address_of(host.untyped_storage())
        if not self._driver.pin(address, len(host)):
            return False
        weakref.finalize(self, _unpin, self._driver, host, os.getpid()).atexit = False
        return True

    def copy_out(self, storage: UntypedStorage, host: Tensor, lease: Lease) -> Transfer:
        with unobserved():
            return self._copy(host, as_bytes(storage), self._out_stream, self._out_speed, lease)

    def copy_in(self, host: Tensor, storage: UntypedStorage, lease: Lease) -> Transfer:
        with unobserved():
            return self._copy(as_bytes(storage), host, self._in_stream, self._in_speed, lease)

    def _copy(self, target: Tensor, source: Tensor, stream: Stream, speed: Speed, lease: Lease) -> Transfer:
        # A fetch waits too: queued compute may still be using the memory that its buffer was given.
        for event in self._compute.mark():
            stream.wait_event(event)
        start = self._driver.record(stream, timed=True)
        self._driver.copy(target, source, stream)
        end = self._driver.record(stream, timed=True)
        self._stopwatch.add(start, end, partial(speed.add, lease.size_bytes))
        return _Copy(self._compute, end, (target, source, lease))


def _unpin(driver: CudaDriver, host: Tensor, process: int) -> None:
    # A forked child can't call CUDA.
    if os.getpid() == process:
        driver.unpin(private.address_of(host.untyped_storage()))


class DeviceWindow:
    """Lets a disk thread move a device storage piece by piece, waiting for each piece itself."""

    direct = memoryview(b"")

    def __init__(
        self, driver: CudaDriver, compute: ComputeStreams, stream: Stream, storage: UntypedStorage
    ) -> None:
        self._driver = driver
        self._stream = stream
        self._storage = storage
        self._ready = compute.mark()

    def read(self, offset: int, into: memoryview) -> None:
        with unobserved():
            self._copy(torch.frombuffer(into, dtype=torch.uint8), self._piece(offset, len(into)))

    def write(self, offset: int, data: memoryview) -> None:
        with unobserved():
            self._copy(self._piece(offset, len(data)), torch.frombuffer(data, dtype=torch.uint8))

    def _piece(self, offset: int, size_bytes: int) -> Tensor:
        return as_bytes(self._storage)[offset : offset + size_bytes]

    def _copy(self, target: Tensor, source: Tensor) -> None:
        while self._ready:
            self._stream.wait_event(self._ready.pop())
        self._driver.copy(target, source, self._stream)
        self._driver.record(self._stream).synchronize()
