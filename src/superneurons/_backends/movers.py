"""Defines how a device takes the memory from under a storage that stays valid, and gives it back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar, Protocol

from torch import UntypedStorage

from superneurons._tiers.base import Spill

TryToAllocate = Callable[[int], UntypedStorage | None]


class Copy(Protocol):
    """A copy is a storage's bytes on a tier, which can stand in for its memory."""

    takes_memory_when_used: ClassVar[bool]
    """It says whether bytes come into the device's memory as a kernel uses them, as a mapped file's do."""
    is_addressable: ClassVar[bool]
    """It says whether a kernel can use the storage while this stands in. If not, it has to be `opened`."""

    @property
    def tier(self) -> int:
        """Returns the number of the tier that it lies on."""

    @property
    def written_bytes(self) -> int:
        """Returns how much making it has written, which is nothing for a weight that has its checkpoint."""

    @property
    def spill(self) -> Spill: ...

    @property
    def size_bytes(self) -> int:
        """Returns the memory that it frees, and that bringing it back takes."""

    def is_outdated(self) -> bool:
        """Returns whether the storage is known to have been open to a write since it was copied."""

    def trust(self) -> None:
        """Declares that whoever has had the storage's address since it was last current only read it."""

    def abandon(self) -> None:
        """Leaves the storage as it was before this was made, or before this began to be loaded."""

    def page_out(self, storage: UntypedStorage) -> bool:
        """Puts the written copy in the place of a storage's memory.

        It returns False if the storage has changed.
        """

    def page_in(self, storage: UntypedStorage, loaded: UntypedStorage) -> bool:
        """Gives the storage the memory that `spill` was loaded into. False if the copy is outdated now."""

    def is_mapped(self) -> bool:
        """Returns whether the copy is still mapped, which can outlast a storage that borrowed the memory."""

    def dirty_bytes(self) -> int:
        """Returns the memory taken up again by writes that no op announced."""

    def rebind(self, storage: UntypedStorage) -> None:
        """Binds the copy to a storage that has taken over the address of the one that it stood in for."""

    def release_pages(self, start: int, stop: int, *, is_written: bool) -> None:
        """Gives back any memory that a kernel took by using these bytes while this stood in."""

    def opened(
        self, storage: UntypedStorage, start: int, stop: int, allocate: TryToAllocate, *, is_written: bool
    ) -> AbstractContextManager[None]:
        """Lets kernels use these bytes of the storage that this stands in for."""

    def transfer(self, start: int, address: int, size_bytes: int, *, is_written: bool) -> bool:
        """Moves some of its bytes to or from the host's memory, if it has a quicker way than a kernel's."""

    def copy_to_host(self, target: UntypedStorage) -> None:
        """Reads a copy that isn't addressable, without going through the device."""


class AddressableCopy:
    """This is the base of copies that kernels can use where they lie."""

    __slots__ = ()
    is_addressable: ClassVar[bool] = True

    def opened(
        self, storage: UntypedStorage, start: int, stop: int, allocate: TryToAllocate, *, is_written: bool
    ) -> AbstractContextManager[None]:
        return nullcontext()

    def transfer(self, start: int, address: int, size_bytes: int, *, is_written: bool) -> bool:
        return False

    def copy_to_host(self, target: UntypedStorage) -> None:
        raise NotImplementedError


class UnwatchedCopy(AddressableCopy):
    """This is the base of a CPU's copies, which learn of writes only in `page_out` and `page_in`."""

    @property
    @abstractmethod
    def size_bytes(self) -> int: ...

    @property
    def tier(self) -> int:
        return 0

    @property
    def written_bytes(self) -> int:
        return self.size_bytes

    def is_outdated(self) -> bool:
        return False

    def trust(self) -> None:
        pass

    def abandon(self) -> None:
        pass

    def rebind(self, storage: UntypedStorage) -> None:
        pass


class Mover(ABC):
    keeps_addresses: bool
    """It says whether a paged storage comes back by itself when it is used, at the address that it had.

    If not, kernels that are no op's have to be seen to.
    """

    makes_bundles = False
    """It says whether it takes a `StateBundle` as a storage."""

    @abstractmethod
    def can_page(self, storage: UntypedStorage) -> bool: ...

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
