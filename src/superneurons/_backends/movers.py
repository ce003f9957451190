"""Defines how a device takes the memory from under a storage that stays valid, and gives it back."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar

from torch import UntypedStorage

from superneurons._backends import storage_impl
from superneurons._base import extensions
from superneurons._tiers.base import Spill, Transfer

TryToAllocate = Callable[[int], UntypedStorage | None]


class Copy(ABC):
    """A copy is a storage's bytes on a tier, which can stand in for its memory.

    A CPU's copies learn of writes only in `page_out` and `page_in`.
    """

    takes_memory_when_used: ClassVar[bool] = False
    """It says whether bytes come into the device's memory as a kernel uses them, as a mapped file's do."""
    is_addressable: ClassVar[bool] = True
    """It says whether a kernel can use the storage while this stands in. If not, it has to be `opened`."""
    tier = 0
    """It is the number of the tier that it lies on."""
    spill: Spill
    size_bytes: int
    """It is the memory that it frees, and that bringing it back takes."""
    written_bytes: int
    """Making it has written this much, which is nothing for a weight that has its checkpoint."""

    def is_outdated(self) -> bool:
        """Returns whether the storage is known to have been open to a write since it was copied."""
        return False

    def trust(self) -> None:  # noqa: B027
        """Declares that whoever has had the storage's address since it was last current only read it."""

    def abandon(self) -> None:  # noqa: B027
        """Leaves the storage as it was before this was made, or before this began to be loaded."""

    @abstractmethod
    def page_out(self, storage: UntypedStorage) -> bool:
        """Puts the written copy in the place of a storage's memory.

        It returns False if the storage has changed.
        """

    @abstractmethod
    def page_in(self, storage: UntypedStorage, loaded: UntypedStorage) -> bool:
        """Gives the storage the memory that `spill` was loaded into. False if the copy is outdated now."""

    def is_mapped(self) -> bool:
        """Returns whether the copy is still mapped, which can outlast a storage that borrowed the memory."""
        return False

    def dirty_bytes(self) -> int:
        """Returns the memory taken up again by writes that no op announced."""
        return 0

    def rebind(self, storage: UntypedStorage) -> None:  # noqa: B027
        """Binds the copy to a storage that has taken over the address of the one that it stood in for."""

    def release_pages(self, start: int, stop: int, *, is_written: bool) -> None:  # noqa: B027
        """Gives back any memory that a kernel took by using these bytes while this stood in."""

    def opened(
        self, storage: UntypedStorage, start: int, stop: int, allocate: TryToAllocate, *, is_written: bool
    ) -> AbstractContextManager[None]:
        """Lets kernels use these bytes of the storage that this stands in for."""
        return nullcontext()

    def transfer(self, start: int, address: int, size_bytes: int, *, is_written: bool) -> bool:
        """Moves some of its bytes to or from the host's memory, if it has a quicker way than a kernel's."""
        return False

    def copy_to_host(self, target: UntypedStorage) -> None:
        """Reads a copy that isn't addressable, without going through the device."""
        raise NotImplementedError


class WatchedCopy(Copy):
    """This is the base of a GPU's copies. Each is its own spill.

    Whenever the bytes are in two places, the storage is watched. So no write is lost, whoever makes it.
    """

    def __init__(self, storage: UntypedStorage, written: Transfer) -> None:
        self._storage, self.written = weakref.ref(storage), written
        self._is_watching = self._was_rewritten = False

    @property
    def spill(self) -> Spill:  # type: ignore[override]
        return self

    @abstractmethod
    def load(self, into: UntypedStorage) -> Transfer: ...

    def watch(self, storage: UntypedStorage) -> None:
        self._is_watching = True
        storage_impl.watch(storage)

    def is_outdated(self) -> bool:
        if self._is_watching and (storage := self._storage()) is not None:
            return not storage_impl.is_untouched(storage)
        return self._was_rewritten

    def trust(self) -> None:
        if self._is_watching and (storage := self._storage()) is not None:
            storage_impl.watch(storage)


class Mover(ABC):
    keeps_addresses: bool
    """It says whether a paged storage comes back by itself when it is used, at the address that it had.

    If not, kernels that are no op's have to be seen to.
    """

    makes_bundles = False
    """It says whether it takes a `StateBundle` as a storage."""

    @abstractmethod
    def can_page(self, storage: UntypedStorage) -> bool: ...

    def is_in_extension(self) -> bool:
        """Returns whether an extension is running whose addresses paging would leave stale."""
        return not self.keeps_addresses and extensions.is_extension_running()

    def is_resident(self, storage: UntypedStorage) -> bool:
        """Returns whether a storage is in memory.

        Copying a mapped file that is unread would only take more.
        """
        return True

    @abstractmethod
    def start_copy(self, storage: UntypedStorage, first: int = 0) -> Copy | None:
        """Starts a copy on a tier, from this one on, or returns None. It may raise `SpillError`."""

    @abstractmethod
    def allocate_away(self, size_bytes: int) -> tuple[UntypedStorage, Copy] | None:
        """Returns a storage that has never had memory, and its copy. It fails as `start_copy` does."""
