"""How a device takes the memory from under a storage that stays valid, and gives it back."""

from abc import ABC, abstractmethod
from typing import ClassVar, Protocol

from torch import UntypedStorage

from superneurons._tiers.base import Spill


class Copy(Protocol):
    """A storage's bytes on a tier, which can stand in for its memory."""

    takes_memory_when_used: ClassVar[bool]
    """Whether bytes come into the device's memory as a kernel uses them, as those of a mapped file do."""

    @property
    def spill(self) -> Spill: ...

    @property
    def size_bytes(self) -> int:
        """The memory that it frees, and that bringing it back takes."""

    def page_out(self, storage: UntypedStorage) -> bool:
        """Once `spill` is written. False, with nothing changed, if the storage has changed since."""

    def page_in(self, storage: UntypedStorage, loaded: UntypedStorage) -> bool:
        """Gives the storage the memory that `spill` was loaded into. False if the copy is outdated now."""

    def is_mapped(self) -> bool:
        """Memory can outlive a storage that borrowed it."""

    def dirty_bytes(self) -> int:
        """Memory taken up again by writes that no op announced."""

    def rebind(self, storage: UntypedStorage) -> None:
        """This storage has taken over the address of the one that it stood in for."""

    def release_pages(self, start: int, stop: int, *, is_written: bool) -> None:
        """Gives back any memory that a kernel took by using these bytes while this stood in."""


class Mover(ABC):
    notices_writes: bool
    """Whether `page_out` can tell that a copy is outdated. If not, the store has to see every write."""

    @abstractmethod
    def can_page(self, storage: UntypedStorage) -> bool: ...

    def is_resident(self, storage: UntypedStorage) -> bool:
        """Copying a mapped file that nothing has read yet would take memory, not free it."""
        return True

    @abstractmethod
    def start_copy(self, storage: UntypedStorage) -> Copy | None:
        """None if the tier is full. May raise `SpillError`."""

    @abstractmethod
    def allocate_away(self, size_bytes: int) -> tuple[UntypedStorage, Copy] | None:
        """A storage that has never had memory, and the copy that stands in. It fails as `start_copy` does."""
