"""Orders copies against the streams that compute runs on, and times work on any stream."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, UntypedStorage
from torch.cuda import Event, Stream

from superneurons._backends import hollow, storage_impl
from superneurons._backends.base import Streams
from superneurons._base import torch_private as private
from superneurons._base.storages import as_bytes, unobserved


def record(stream: Stream, *, timed: bool = False) -> Event:
    event = Event(enable_timing=timed)
    event.record(stream)
    return event


class ComputeStreams(Streams):
    """Knows which streams have used each storage, so that no other stream has to wait on its account.

    Every storage counts as used by the main stream, the first that was seen. Only uses elsewhere are noted,
    so a program with one stream pays nothing.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.stopwatch = device, Stopwatch()
        self._is_plain = private.plain_tensor_test(device, hollow.identities)
        self._main_id: int | None = None
        self.is_default_main = False
        self._streams: dict[int, Stream] = {}
        self._markers: dict[int, Event] = {}
        """Each stream has one event. A wait takes what an event holds just then, so events can be reused."""
        self._side_uses: weakref.WeakKeyDictionary[UntypedStorage, set[int]] = weakref.WeakKeyDictionary()

    def move_to(self, device: torch.device) -> None:
        """Switches to another GPU, which is allowed only before any storage has been copied."""
        self.device, self._main_id, self.is_default_main = device, None, False
        self._is_plain = private.plain_tensor_test(device, hollow.identities)
        self._streams.clear()
        self._markers.clear()

    def _current_id(self) -> int:
        identity = private.current_cuda_stream_id(self.device.index)
        if identity not in self._streams:
            self._markers[identity] = Event()
            self._streams[identity] = torch.cuda.current_stream(self.device)
            if self._main_id is None:
                self._main_id, self.is_default_main = identity, not identity
        return identity

    def current(self) -> Stream:
        return self._streams[self._current_id()]

    @contextmanager
    def timing(self, report: Callable[[float], None]) -> Iterator[None]:
        start = record(stream := self.current(), timed=True)
        yield
        self.stopwatch.add(start, record(stream, timed=True), report)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def is_on_main(self) -> bool:
        stream = private.current_cuda_stream_id(self.device.index)
        # The default stream, whose number is zero, can't be captured.
        return stream == self._main_id and not (stream and self.is_capturing())

    def note_side_use(self, tensors: list[Tensor]) -> None:
        self.has_side_streams = True
        self._note_use(tensor.untyped_storage() for tensor in tensors if self._is_plain(tensor))

    def _note_use(self, storages: Iterable[UntypedStorage]) -> None:
        identity = self._current_id()
        for storage in storages:
            self._side_uses.setdefault(storage, set()).add(identity)

    def users(self, storage: UntypedStorage) -> list[Stream]:
        """Returns the streams that have used a storage, and the current one, which is about to."""
        identity = self._current_id()
        if len(self._streams) == 1:
            return [self._streams[identity]]
        identities = {self._main_id, identity, *self._side_uses.get(storage, ())}
        return [stream for each, stream in self._streams.items() if each in identities]

    def mark(self, storage: UntypedStorage) -> list[Event]:
        """Returns events that follow all the compute issued so far that may touch a storage's memory."""
        if self._current_id() != self._main_id:
            self._note_use([storage])
        return [record(stream) for stream in self.users(storage)]

    def order_after_users(self, stream: Stream, storage: UntypedStorage) -> list[Stream]:
        """Makes `stream` wait for what `mark` would, and returns the storage's users."""
        identity = self._current_id()
        if len(self._streams) == 1:
            marker, user = self._markers[identity], self._streams[identity]
            marker.record(user)
            marker.wait(stream)
            return [user]
        for event in self.mark(storage):
            event.wait(stream)
        return self.users(storage)

    def order_after_side_streams(self, stream: Stream) -> None:
        """Makes `stream` wait for every side stream too, for memory whose users are no longer known."""
        for identity, each in self._streams.items():
            if identity != self._main_id:
                record(each).wait(stream)

    def pass_on_uses(self, storage: UntypedStorage, heir: UntypedStorage) -> None:
        """Counts the streams that have used `storage` as having used `heir`."""
        if len(self._streams) > 1 and (uses := self._side_uses.get(storage)):
            self._side_uses.setdefault(heir, set()).update(uses)

    def share(self, storage: UntypedStorage) -> None:
        if not self.has_side_streams and private.current_cuda_stream_id(self.device.index) == self._main_id:
            return
        self.has_side_streams = True
        if len(users := self.users(storage)) == 1 or not storage_impl.is_valid(storage):
            return
        current = self.current()
        self._note_use([storage])
        storage_impl.stop_watching(storage)  # PyTorch's allocator would ignore one that is copy-on-write.
        with unobserved():
            for stream in users:
                as_bytes(storage).record_stream(stream)
                if stream is not current:
                    current.wait_event(record(stream))


class Holdups:
    """Counts calls of the driver, on any thread, that keep launches waiting and so spoil a timing."""

    def __init__(self) -> None:
        self._begun = self.ended = 0

    def __enter__(self) -> None:
        self._begun += 1

    def __exit__(self, *_: object) -> None:
        self.ended += 1

    def any_since(self, ended: int) -> bool:
        return self._begun != ended


holdups = Holdups()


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
