"""Defines what a device may ask of the layers above it when memory is short."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from torch import UntypedStorage


class Clearing(Protocol):
    """A clearing makes one free range in a device's memory, by emptying the blocks that lie in it."""

    size_bytes: int

    def movable_bytes(self) -> int:
        """Returns the size of the largest block that a hole outside the range is likely to take."""

    def choose(self, costs: Mapping[int, float]) -> list[int] | None:
        """Picks the cheapest range and returns its blocks' addresses, or None if every range has an obstacle.

        `costs` has the blocks that can be emptied, each with what a byte of it costs against a plain move.
        """

    def move(self, storage: UntypedStorage) -> bool:
        """Moves a storage's bytes out of the chosen range. False if no hole elsewhere can take them."""


class Evictor(Protocol):
    def evict(self, size_bytes: int) -> bool:
        """Frees about this much by any means, between kernels, and returns whether it freed any."""

    def reclaim(self, size_bytes: int, is_needed: bool = True) -> bool:
        """Does as `evict` does, from inside a kernel. Bytes that aren't needed are freed only at no cost."""

    def clear_range(self, clearing: Clearing) -> bool:
        """Moves or evicts what lies in the cheapest range, and returns whether that range is free now."""

    def compact(self, move_down: Callable[[UntypedStorage], bool]) -> None:
        """Offers every storage that may move for a lower address, from the highest one down."""

    def inside_request(self) -> AbstractContextManager[None]:
        """Keeps in place whatever the kernel that is waiting for memory on this thread may be using."""
