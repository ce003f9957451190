"""Books the host's time to what it was spent on, and names the same stretches in PyTorch's profiler.

A booking takes the time that passed, less what other bookings took meanwhile. So no moment counts twice,
whether bookings nest or are on several threads, and one that an error cuts short leaves nothing open.
"""

import time
from typing import Literal, NamedTuple

from superneurons._base import torch_private as private

Account = Literal["overhead", "replays", "slices", "waits", "excluded"]
"""The last only keeps time from the others, as when our code runs a kernel of the program's."""


class Spent(NamedTuple):
    """Gives seconds by what a budget spent them on."""

    overhead: float = 0.0
    replays: float = 0.0
    slices: float = 0.0
    waits: float = 0.0


class Timesheet:
    """Holds seconds by account, and their sum. The native core books to it too."""

    __slots__ = ("booked", "excluded", "overhead", "replays", "slices", "unsampled", "waits")

    def __init__(self) -> None:
        self.booked = self.excluded = self.overhead = self.replays = self.slices = self.waits = 0.0
        self.unsampled = 0.0
        """The core times only a sample of its work, and puts the rest at this much."""

    def read(self) -> Spent:
        return Spent(self.overhead, self.replays, self.slices, self.waits)

    def take_unsampled(self) -> float:
        seconds, self.unsampled = self.unsampled, 0.0
        return seconds


timesheet = Timesheet()
"""One serves the process, as one budget does."""


class NamedRange:
    """Shows a stretch of our work in a profiler, if one is running. An empty name shows nothing."""

    __slots__ = ("_handle", "_name")

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        is_shown = self._name and private.is_profiling()
        self._handle = private.begin_range(f"superneurons::{self._name}") if is_shown else None

    def __exit__(self, *_: object) -> None:
        if self._handle is not None:
            private.end_range(self._handle)


class Booking(NamedRange):
    """Books the time of a `with` to an account."""

    __slots__ = ("_account", "_mark")

    def __init__(self, account: Account, name: str = "") -> None:
        self._account, self._name = account, name

    def __enter__(self) -> None:
        NamedRange.__enter__(self)
        self._mark = time.perf_counter() - timesheet.booked

    def __exit__(self, *_: object) -> None:
        if (seconds := time.perf_counter() - timesheet.booked - self._mark) > 0:
            timesheet.booked += seconds
            setattr(timesheet, self._account, getattr(timesheet, self._account) + seconds)
        NamedRange.__exit__(self)
