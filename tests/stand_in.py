"""A stand-in for the CUDA driver, on CPU memory, that punishes any missing synchronization.

A copy doesn't happen until something waits for it or has polled it several times. Until then its target
is NaN. It fails if either end was freed or its source was changed in the meantime, or if it was launched
without waiting for the compute before it.
"""

import threading
import weakref
from contextlib import contextmanager

import torch

from superneurons._devices.cuda_driver import AllocatorStats
from superneurons._storages import Layout, unobserved

POLLS_UNTIL_DONE = 7


class PendingCopy:
    def __init__(self, target, source):
        self.ends = [(weakref.ref(end.untyped_storage()), Layout.of(end)) for end in (target, source)]
        self.source_at_launch = source.clone()
        target.fill_(0xFF)

    def complete(self):
        storages = [reference() for reference, _ in self.ends]
        assert None not in storages, "memory was released before its copy completed"
        target, source = (
            layout.over(storage) for storage, (_, layout) in zip(storages, self.ends, strict=True)
        )
        assert torch.equal(source, self.source_at_launch), "a source was written to during its copy"
        assert (target == 0xFF).all(), "a target was written to before its copy arrived"
        target.copy_(source)


class Stream:
    def __init__(self, driver, is_compute):
        self.driver = driver
        self.is_compute = is_compute
        self.issued = 0
        self.completed = 0
        self.pending = []
        self.waited_for = {}

    def wait_event(self, event):
        self.waited_for[event.stream] = max(self.waited_for.get(event.stream, 0), event.position)
        event.synchronize()

    def run_until(self, position):
        with self.driver.lock, unobserved():
            while self.pending and self.completed < position:
                self.pending.pop(0).complete()
                self.completed += 1


class Event:
    def __init__(self, stream):
        self.stream = stream
        self.position = stream.issued
        self.polls = 0

    def query(self):
        self.polls += 1
        if self.polls >= POLLS_UNTIL_DONE:
            self.synchronize()
        return self.stream.is_compute or self.stream.completed >= self.position

    def synchronize(self):
        self.stream.run_until(self.position)

    def elapsed_time(self, end):
        assert end.query(), "an event was read before it completed"
        return 0.01


class StandInDriver:
    device = torch.device("cpu")

    def __init__(self, pinnable_slabs=1000):
        self.lock = threading.RLock()
        self.compute_streams = [Stream(self, is_compute=True)]
        self.current = self.compute_streams[0]
        self.pinnable_slabs = pinnable_slabs
        self.pinned = set()
        self.cap_bytes = None
        self.copies = self.failures = self.shared_with_streams = 0

    def switch_to_new_stream(self):
        self.current = Stream(self, is_compute=True)
        self.compute_streams.append(self.current)

    def stats(self):
        return AllocatorStats(0, 0, 0, 0, 0, self.failures)

    def free_and_total_bytes(self):
        return 8 << 30, 16 << 30

    @contextmanager
    def cap_reserved(self, size_bytes):
        self.cap_bytes = size_bytes
        try:
            yield
        finally:
            self.cap_bytes = None

    def is_out_of_memory(self, error):
        return isinstance(error, torch.OutOfMemoryError)

    def is_capturing(self):
        self.current.issued += 1  # asked once for each op
        return False

    def current_stream_id(self):
        return id(self.current)

    def current_stream(self):
        return self.current

    def new_stream(self):
        return Stream(self, is_compute=False)

    def record(self, stream, *, timed=False):
        return Event(stream)

    def copy(self, target, source, stream):
        assert not stream.is_compute, "a copy was put on the compute stream"
        if threading.current_thread().name.startswith("superneurons"):
            assert stream.waited_for, "a disk thread's copy didn't wait for compute"
        else:
            for compute in self.compute_streams:
                assert stream.waited_for.get(compute, 0) == compute.issued, "a copy didn't wait for compute"
        with self.lock:
            self.copies += 1
            stream.pending.append(PendingCopy(target, source))
            stream.issued += 1

    def keep_for_stream(self, tensor, stream):
        self.shared_with_streams += 1

    def pin(self, address, size_bytes):
        if len(self.pinned) >= self.pinnable_slabs:
            return False
        self.pinned.add(address)
        return True

    def unpin(self, address):
        self.pinned.remove(address)

    def default_generator(self):
        return torch.default_generator

    def rewind(self, generator, state):
        generator.set_state(state.get_state())
