"""Defines the interface that every codec offers."""

from collections.abc import Callable
from typing import Protocol

from torch import UntypedStorage

Allocate = Callable[[int], UntypedStorage]


class Codec(Protocol):
    """Turns all of a storage's bytes into fewer. It writes to nothing that it is given."""

    @property
    def error_bound(self) -> float:
        """Gives the most that an element can change, as a share of the largest magnitude in its block."""

    def encoded_bytes(self, size_bytes: int) -> int: ...

    def encode(self, storage: UntypedStorage, allocate: Allocate) -> UntypedStorage: ...

    def decode(self, encoded: UntypedStorage, size_bytes: int, allocate: Allocate) -> UntypedStorage: ...
