"""Finds the entry of a storage that the program holds. These pages outlive any run, as paged storages do."""

import os
import threading
import weakref

from torch import Tensor, UntypedStorage

from superneurons._backends.movers import Copy
from superneurons._backends.state_bundle import StateBundle
from superneurons._base import torch_private as private
from superneurons._base.finalizers import finalizer
from superneurons._base.tally import Origin
from superneurons._memory.paging.loans import Loans
from superneurons._memory.records import Entry, Location, Version
from superneurons._tiers import checkpoints

lock = threading.RLock()
"""Guards the pages, and all parts of any run's memory."""
by_identity: dict[int, Entry] = {}
_memberships: dict[int, StateBundle] = {}
_orphans: list[Copy] = []
"""These are mapped over memory that outlived a storage which borrowed it."""
_new_orphans: list[Copy] = []
"""The same, of storages that died since the last look."""


def find(storage: UntypedStorage) -> Entry | None:
    page = by_identity.get(private.identity_of(storage))
    # An item goes when its storage dies, but the storage of a page may be a bundle that this one is in.
    return page if page and page.version.live_storage() is not None else None


def known_pages(tensors: list[Tensor]) -> list[Entry]:
    """Finds the pages of these tensors quickly, and gives none of their storages a Python object."""
    found = []
    for tensor in tensors:
        try:
            if page := by_identity.get(private.storage_identity(tensor)):
                found.append(page)
        except RuntimeError:
            continue  # It has no storage.
    return found


def is_out(storage: UntypedStorage) -> bool:
    return (page := find(storage)) is not None and page.is_away


def has_file(page: Entry) -> bool:
    """Returns whether it came from a checkpoint, and isn't known to have changed."""
    return (storage := page.version.live_storage()) is not None and storage in checkpoints.origins


def forget_file(page: Entry) -> None:
    if checkpoints.origins and (storage := page.version.live_storage()) is not None:
        checkpoints.origins.pop(storage, None)


def everything() -> list[Entry]:
    return list(dict.fromkeys(list(by_identity.values())))


def add(storage: UntypedStorage, origin: Origin) -> Entry:
    # The finalizer may run at exit, when this module's names have been cleared.
    identity, pages, orphans, where = private.identity_of(storage), by_identity, _new_orphans, Location
    if (orphans or _orphans) and not storage.resizable():
        release_unused_copies()  # A checkpoint that is loaded again can use the space of the last one.

    def on_death() -> None:
        if page := pages.get(identity):
            if page.copy and not page.version.owns_memory and page.location in (where.TIER, where.ARRIVING):
                orphans.append(page.copy)
            page.location = where.NOWHERE
            page.copy = page.spill = page.arrival = None
            del pages[identity]

    size_bytes, reference = storage.nbytes(), weakref.ref(storage, finalizer(on_death))
    version = Version(size_bytes, reference, origin.op, origin.module, owns_memory=storage.resizable())
    page = pages[identity] = Entry(version, size_bytes, is_state=True)
    return page


def add_to_bundle(storage: UntypedStorage, page: Entry, bundle: StateBundle) -> None:
    """Makes a bundle's page that of a storage too. The members keep their bundle alive."""
    identity, size_bytes = private.identity_of(storage), storage.nbytes()
    pages, memberships = by_identity, _memberships

    def on_death() -> None:
        pages.pop(identity, None)
        memberships.pop(identity, None)
        if identity in bundle.references:
            del bundle.references[identity]
            page.version.size_bytes -= size_bytes

    bundle.references[identity] = weakref.ref(storage, finalizer(on_death))
    pages[identity], _memberships[identity] = page, bundle
    page.size_bytes = page.version.size_bytes = page.version.size_bytes + size_bytes


def release_unused_copies() -> None:
    count = len(_new_orphans)  # A storage can die meanwhile.
    _orphans[:] = [copy for copy in _orphans + _new_orphans[:count] if copy.is_mapped()]
    del _new_orphans[:count]
    _loans.end_finished()


def _mapped_copies() -> list[Copy]:
    return [page.copy for page in everything() if page.copy and page.is_away] + _new_orphans + _orphans


_loans = Loans(_mapped_copies)
is_lent = _loans.is_lent

if hasattr(os, "register_at_fork"):
    # A child's tensors stay valid, but the copies are the parent's to manage.
    os.register_at_fork(after_in_child=by_identity.clear)
