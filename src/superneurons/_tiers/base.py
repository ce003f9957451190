"""Defines the interface that every tier offers."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import UntypedStorage

from superneurons._plan.link import Link


class Transfer(Protocol):
    """A transfer is a copy under way.

    It holds both ends until it is over, or they might be reused mid-copy.
    """

    def is_done(self) -> bool: ...

    def wait(self) -> None:
        """Makes later compute see the copy complete, or raises `SpillError` if it failed."""

    def cancel(self) -> None:
        """Allows the copy to be skipped, since nobody will use the result."""


class _Finished:
    def is_done(self) -> bool:
        return True

    def wait(self) -> None:
        pass

    cancel = wait


FINISHED: Transfer = _Finished()
"""It stands for the writing of bytes that were there already."""


class Spill(Protocol):
    """A spill is a storage's bytes on a tier. Their space is reused once this object is gone."""

    @property
    def written(self) -> Transfer: ...

    def load(self, into: UntypedStorage) -> Transfer:
        """Starts copying the bytes into a storage. The caller must have waited for `written`."""


@dataclass(frozen=True, slots=True)
class Limit:
    """Describes how much a tier may hold, and how far this machine would let that be raised."""

    name: str
    """It is the argument of `budget` that sets the limit."""
    place: str
    given_bytes: int
    """It is the value of that argument, or its default."""
    capacity_bytes: int
    """The tier can hold this much now. That is less than was given if the system has no more."""
    most_bytes: int
    """It could hold this much if the limit were raised."""
    peak_bytes: int
    """It has held this much at once since it was last opened."""
    to_give: Callable[[int], int] = int
    """It returns the value of the argument that lets the tier hold so much."""


def with_gaps(size_bytes: int) -> int:
    """Returns the space that copies of this total size take on a tier, with the gaps between them."""
    return size_bytes + size_bytes // 25


class Tier(ABC):
    limit_bytes: int

    @property
    def is_of_use(self) -> bool:
        return self.limit_bytes > 0

    @abstractmethod
    def has_room(self, size_bytes: int) -> bool:
        """Returns whether it is likely to take so much in one piece."""

    @abstractmethod
    def limit(self) -> Limit:
        """Describes its limit. It asks the system what is free, which is slow."""

    @abstractmethod
    def store(self, storage: UntypedStorage) -> Spill | None:
        """Starts a copy, or returns None if the tier is full."""

    @abstractmethod
    def link(self) -> Link: ...

    @abstractmethod
    def describe(self) -> str: ...

    def take_stalled_seconds(self) -> float:
        """Returns how long the device has waited for copies since the last call, while the host went on."""
        return 0.0

    def open(self) -> None:  # noqa: B027
        pass

    def close(self) -> None:  # noqa: B027
        """Spills that are still alive can be loaded afterwards."""


@dataclass(slots=True)
class Speed:
    """Estimates a speed from a guess, until enough real copies outweigh that."""

    guess_bytes_per_second: float
    moved_bytes: float = 0
    seconds: float = 0

    _GUESS_WEIGHT_BYTES = 8 << 20
    _MEMORY_BYTES = 8 << 30

    def add(self, size_bytes: int, seconds: float) -> None:
        if self.moved_bytes > self._MEMORY_BYTES:
            self.moved_bytes /= 2
            self.seconds /= 2
        self.moved_bytes += size_bytes
        self.seconds += seconds

    @property
    def bytes_per_second(self) -> float:
        guess_seconds = self._GUESS_WEIGHT_BYTES / self.guess_bytes_per_second
        return (self.moved_bytes + self._GUESS_WEIGHT_BYTES) / (self.seconds + guess_seconds)


class SharedSpeed(Speed):
    """Estimates the speed of copies that overlap, by counting each moment for only one of them."""

    _timed_until = 0.0

    def add_since(self, started: float, size_bytes: int, latency_seconds: float = 0.0) -> None:
        started, self._timed_until = (
            max(started, self._timed_until),
            max(time.perf_counter(), self._timed_until),
        )
        seconds = self._timed_until - started
        self.add(size_bytes, max(seconds - latency_seconds, seconds / 2))
