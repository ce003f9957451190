"""Runs copies on side streams, ordered against compute by events. Training never makes the host wait for one.

The host's time for each copy holds up the launch of kernels, so a copy makes no tensor and no new event, and
doesn't change the current stream.
"""

import random
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import UntypedStorage
from torch.cuda import Event, Stream

from superneurons._backends.cuda.driver import Driver
from superneurons._backends.cuda.streams import ComputeStreams, Stopwatch, holdups, record
from superneurons._base import host_speed
from superneurons._base import torch_private as private
from superneurons._base.storages import as_bytes, unobserved
from superneurons._plan.link import Link
from superneurons._tiers.base import Speed, Transfer
from superneurons._tiers.ranges import Piece

_GUESS_BYTES_PER_SECOND = 12e9
_LATENCY_SECONDS = 30e-6
_HOST_CALLS_PER_COPY = 90
"""A copy and its bookkeeping take the host as long as so many of the smallest calls."""
_ALWAYS_TIMED_COPIES = 32
_TIMED_ONE_IN = 32
"""One in so many later copies is timed. Timing a copy takes the host longer than starting it."""
_TIMED_WAITS = 256
"""So many waits are timed at first, and a long one earns at most so many more."""
_SECONDS_PER_TIMED_WAIT = 200e-6
"""Each stall of this length earns one more timed wait. It is some ten times what that takes the host."""
_CPU = torch.device("cpu")

StartCopy = Callable[[int, int, int], object]
"""Takes the target's address, the source's, and the size."""


def new_copy_stream(device: torch.device) -> Stream:
    """Returns one of high priority, since the user's own streams rarely share the pool of those."""
    return Stream(device, priority=-1)


class _Stalls:
    """Measures how long compute waits for copies. The host can't tell, since its calls return at once.

    While compute stalls, the host has time to spare and every wait is timed. Otherwise a sample is.
    """

    def __init__(self) -> None:
        self._stopwatch = Stopwatch()
        self._random = random.Random(0)
        self._waits_to_time: float = _TIMED_WAITS
        self._seconds = 0.0

    def wait(self, stream: Stream, end: Event) -> None:
        if self._waits_to_time >= 1:
            self._waits_to_time -= 1
            weight = 1
        # A fixed interval could fall on the same few copies of every step.
        elif self._random.random() * _TIMED_ONE_IN < 1:
            weight = _TIMED_ONE_IN
        else:
            end.wait(stream)
            return
        if not end.query():
            ended, before = holdups.ended, record(stream, timed=True)
            end.wait(stream)
            after = record(stream, timed=True)
            if not holdups.any_since(ended):
                self._stopwatch.add(before, after, partial(self._add, weight))

    def take_seconds(self) -> float:
        self._stopwatch.collect()
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def _add(self, weight: int, seconds: float) -> None:
        self._seconds += weight * seconds
        self._waits_to_time = min(self._waits_to_time + seconds / _SECONDS_PER_TIMED_WAIT, _TIMED_WAITS)


class _Route:
    """A route is the stream for copies in one direction on one GPU, with what those copies share."""

    def __init__(
        self,
        compute: ComputeStreams,
        driver: Driver | None,
        speed: Speed,
        stalls: _Stalls,
        *,
        is_outward: bool,
    ) -> None:
        self.compute = compute
        self.device = compute.device
        self.stream = new_copy_stream(compute.device)
        self.speed = speed
        self.stalls = stalls
        self.is_outward = is_outward
        self.copies = 0
        self.spare_events: list[Event] = []
        self.start = copier_on(self.stream, driver, is_outward=is_outward)


def copier_on(stream: Stream, driver: Driver | None, *, is_outward: bool) -> StartCopy:
    return driver.copier_on(stream) if driver else partial(_copy_as_tensors, stream, is_outward)


def _copy_as_tensors(stream: Stream, is_outward: bool, target: int, source: int, size_bytes: int) -> None:
    to, of = (_CPU, stream.device) if is_outward else (stream.device, _CPU)
    with unobserved(), stream:
        as_bytes(private.storage_at(target, size_bytes, to)).copy_(
            as_bytes(private.storage_at(source, size_bytes, of)), non_blocking=True
        )


class _StreamTransfer:
    __slots__ = ("_end", "_held", "_is_over", "_is_timed", "_route", "_users")

    def __init__(self, route: _Route, end: Event, users: list[Stream], held: object, is_timed: bool) -> None:
        self._route = route
        self._end = end
        self._users = users
        self._held = held
        self._is_timed = is_timed
        self._is_over = False
        """It says whether the host has seen it end, so that no stream needs to wait for it."""

    def is_done(self) -> bool:
        if self._held is None or self._is_over:
            return True
        self._is_over = self._end.query()
        return self._is_over

    def wait(self) -> None:
        if self._held is None:
            return
        end = self._end
        if not self._is_over:
            current = self._route.compute.current()
            self._route.stalls.wait(current, end)
            for stream in self._users:
                if stream is not current:
                    end.wait(stream)
        self._held = None
        if not self._is_timed:
            self._route.spare_events.append(end)

    def cancel(self) -> None:
        """Waits for the copy.

        A launched copy can't be recalled, so whatever reuses its memory has to come after it.
        """
        self.wait()


class StreamCopier:
    """Copies between a GPU and slabs.

    Without a driver it goes through PyTorch, which reaches only the host.
    """

    def __init__(
        self, compute: ComputeStreams, driver: Driver | None, bytes_per_second: float | None = None
    ) -> None:
        self.compute = compute
        self._driver = driver
        guess = bytes_per_second or _GUESS_BYTES_PER_SECOND
        self._out_speed, self._in_speed = Speed(guess), Speed(guess)
        self._routes: tuple[_Route, _Route] | None = None
        self._stopwatch = Stopwatch()
        self._stalls = _Stalls()
        self._has_pending_uses = False

    def link(self) -> Link:
        self._stopwatch.collect()
        speeds = self._out_speed.bytes_per_second, self._in_speed.bytes_per_second
        host_seconds = _HOST_CALLS_PER_COPY * host_speed.seconds_per_call()
        return Link(*speeds, _LATENCY_SECONDS, compute_seconds_per_copy=host_seconds)

    def take_stalled_seconds(self) -> float:
        return self._stalls.take_seconds()

    def note_pending_uses(self) -> None:
        self._has_pending_uses = True

    def copy_out(self, storage: UntypedStorage, pieces: Sequence[Piece]) -> Transfer:
        route = self._current_routes()[0]
        if self._has_pending_uses:
            self._has_pending_uses = False
            self.compute.order_after_side_streams(route.stream)
        return self._copy(storage, pieces, route)

    def copy_in(self, pieces: Sequence[Piece], storage: UntypedStorage) -> Transfer:
        # The driver would write past the end of a storage that is too small.
        if storage.nbytes() != (size_bytes := sum([piece.size_bytes for piece in pieces])):
            raise ValueError(f"A copy of {size_bytes} bytes can't be loaded into {storage.nbytes()}.")
        return self._copy(storage, pieces, self._current_routes()[1])

    def _current_routes(self) -> tuple[_Route, _Route]:
        if not self._routes or self._routes[0].device is not self.compute.device:
            self._routes = (
                _Route(self.compute, self._driver, self._out_speed, self._stalls, is_outward=True),
                _Route(self.compute, self._driver, self._in_speed, self._stalls, is_outward=False),
            )
        return self._routes

    def _copy(self, storage: UntypedStorage, pieces: Sequence[Piece], route: _Route) -> Transfer:
        stream = route.stream
        # A fetch waits too: queued compute may still be using the memory that its buffer was given.
        users = self.compute.order_after_users(stream, storage)
        route.copies += 1
        is_timed = bool(pieces) and (
            route.copies <= _ALWAYS_TIMED_COPIES or route.copies % _TIMED_ONE_IN == 0
        )
        ended, start = holdups.ended, record(stream, timed=True) if is_timed else None
        address = private.address_of(storage)
        for piece in pieces:
            if route.is_outward:
                route.start(piece.address, address, piece.size_bytes)
            else:
                route.start(address, piece.address, piece.size_bytes)
            address += piece.size_bytes
        end = route.spare_events.pop() if route.spare_events and not is_timed else Event(is_timed)
        end.record(stream)
        if start and not holdups.any_since(ended):
            self._stopwatch.add(start, end, partial(route.speed.add, storage.nbytes()))
        return _StreamTransfer(route, end, users, (storage, pieces), is_timed)
