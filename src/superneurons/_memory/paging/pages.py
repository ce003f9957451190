"""The process's pageable storages. They outlive any run, since a storage stays paged after the `with`."""

import os
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage

from superneurons._backends.movers import Copy
from superneurons._base import torch_private as private
from superneurons._base.tally import Origin
from superneurons._memory.paging.loans import Loans
from superneurons._ops.op import Arguments, Keywords, operands_of
from superneurons._tiers.base import Spill, Transfer


@dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class Page:
    """One storage, as paging sees it."""

    storage: "weakref.ref[UntypedStorage]"
    device: torch.device
    size_bytes: int
    origin: Origin
    is_borrowed: bool
    is_frozen: bool = False
    """A weight that takes no gradient. A kernel that is given its address only reads it."""
    is_fixed: bool = False
    """It must not be paged."""
    pageable_extent: tuple[int, int] | None = None
    """The address and size at which it was found fit for paging."""
    copy: Copy | None = None
    """Its latest, which may still be on its way out."""
    stand_in: Copy | None = None
    """Set while it is paged out."""
    arrival: tuple[UntypedStorage, Transfer] | None = None
    counter: Tensor | None = None
    """Shares a version counter with a tensor on it, which shows what other threads' ops have written."""
    copied_version: int = 0
    is_leaving: bool = False
    is_planned: bool = False
    """Its uses are a plan's ticks."""
    paged_out_bytes: int = 0
    """In all."""
    last_used: int = 0
    next_use: int = 0
    """A guess. Both are by the store's clock."""

    @property
    def version(self) -> int:
        return 0 if self.counter is None else private.version_of(self.counter)

    @property
    def spill(self) -> Spill | None:
        return self.copy.spill if self.copy else None


_pages: dict[int, Page] = {}
_orphans: list[Copy] = []
"""These stand in for memory that outlived a storage which borrowed it."""
_new_orphans: list[Copy] = []
"""The same, of storages that died since the last look."""


def find(storage: UntypedStorage) -> Page | None:
    page = _pages.get(private.identity_of(storage))
    return page if page and page.storage() is storage else None


def known_pages(tensors: list[Tensor]) -> list[Page]:
    """Quicker than asking each tensor for its storage, and it gives none of them a Python object."""
    found = []
    for tensor in tensors:
        try:
            if page := _pages.get(private.storage_identity(tensor)):
                found.append(page)
        except RuntimeError:
            continue  # It has no storage.
    return found


def any_needs_care(args: Arguments, kwargs: Keywords) -> bool:
    """Whether an op that only reads these has to go through the store."""
    for page in known_pages(operands_of(args, kwargs)):
        if page.is_planned or page.stand_in or page.is_leaving:
            return True
    return False


def is_out(storage: UntypedStorage) -> bool:
    return (page := find(storage)) is not None and page.stand_in is not None


def everything() -> list[Page]:
    return list(_pages.values())


def add(storage: UntypedStorage, origin: Origin) -> Page:
    identity, pages, orphans = private.identity_of(storage), _pages, _new_orphans
    if orphans and not storage.resizable():
        release_unused_copies()  # A checkpoint that is loaded again can use the space of the last one.

    def on_death(_: object) -> None:
        if page := pages.pop(identity, None):
            if page.stand_in and page.is_borrowed:
                orphans.append(page.stand_in)
            page.copy = page.stand_in = page.arrival = None

    page = pages[identity] = Page(
        weakref.ref(storage, on_death), storage.device, storage.nbytes(), origin, not storage.resizable()
    )
    return page


def release_unused_copies() -> None:
    count = len(_new_orphans)  # A storage can die meanwhile.
    _orphans[:] = [copy for copy in _orphans + _new_orphans[:count] if copy.is_mapped()]
    del _new_orphans[:count]
    _loans.end_finished()


def _standing_in() -> list[Copy]:
    return [copy for page in everything() if (copy := page.stand_in)] + _new_orphans + _orphans


_loans = Loans(_standing_in)
is_lent = _loans.is_lent

if hasattr(os, "register_at_fork"):
    # A child's tensors stay valid, but the copies are the parent's to manage.
    os.register_at_fork(after_in_child=_pages.clear)
