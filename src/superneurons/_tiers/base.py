"""Defines the interface that every tier offers."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

from torch import UntypedStorage

from superneurons._base.sizes import format_size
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
class Shortage:
    """A tier had no room for state, which therefore stayed on the device."""

    place: str
    held_bytes: int
    wanted_bytes: int
    """It adds up the storages that the tier turned away, and that are still alive and waiting."""
    limit_name: str | None
    """It is the argument of `budget` that stood in the way, or None if the system refused the memory."""

    @property
    def needed_bytes(self) -> int:
        return self.held_bytes + self.wanted_bytes

    def explain(self) -> str:
        needed, held = format_size(self.needed_bytes, round_up=True), format_size(self.held_bytes)
        if self.limit_name:
            cause = f"{self.limit_name} stopped it at {held}. Raise {self.limit_name} to {needed}"
        else:
            cause = f"the system gave no more than {held}. Free some memory there, or raise the budget"
        return f"Paging wanted {needed} of {self.place}, but {cause}."


class Tier(ABC):
    limit_bytes: int

    @property
    def is_of_use(self) -> bool:
        return self.limit_bytes > 0

    @abstractmethod
    def has_room(self, size_bytes: int) -> bool:
        """Returns whether it is likely to take so much in one piece."""

    @property
    def shortage(self) -> Shortage | None:
        """Returns what the tier has lacked room for since it was last opened."""
        return None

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
