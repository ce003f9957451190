"""Lets many small storages be paged as one."""

import weakref

from torch import UntypedStorage

from superneurons._tiers.base import Spill

MOST_BUNDLED_BYTES = 256 << 10
"""Moving a storage up to this size by itself costs mostly bookkeeping."""
BUNDLE_BYTES = 7 << 18


class StateBundle(UntypedStorage):
    """Stands for its members wherever the store would have one storage. They stay at their own addresses."""

    def __init__(self) -> None:
        self.references: dict[int, weakref.ref[UntypedStorage]] = {}
        """They go by identity."""
        self.neighbors: list[weakref.ref[StateBundle]] = []
        """They were filled just before and after it, and so are likely to be used then."""
        self.mapped: dict[int, Spill] = {}
        """This keeps what lies under each address, which can be an older copy than the bundle's latest."""

    def members(self) -> list[UntypedStorage]:
        found = [reference() for reference in list(self.references.values())]
        return [storage for storage in found if storage is not None]

    def nbytes(self) -> int:
        return sum(storage.nbytes() for storage in self.members())
