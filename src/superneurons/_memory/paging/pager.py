"""Decides when state is paged at all, finds it, and readies it for the kernels that use it.

Paging is inactive, and costs nothing, until a plan pages or there is no other way to make room.
"""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor, UntypedStorage

from superneurons._backends.base import Device
from superneurons._backends.movers import Mover, TryToAllocate
from superneurons._backends.state_bundle import StateBundle
from superneurons._base import gradients
from superneurons._base import torch_private as private
from superneurons._base.errors import BudgetError
from superneurons._base.heap import all_tensors
from superneurons._base.pause import Pause
from superneurons._base.sizes import MIB
from superneurons._base.slots import core_slots
from superneurons._base.storages import Layout
from superneurons._base.tally import Tally
from superneurons._memory.codecs.base import Allocate
from superneurons._memory.paging import pages
from superneurons._memory.records import Entry, Location
from superneurons._memory.store import Store
from superneurons._plan.step import MIN_PAGE_BYTES

_ADDRESS_LIFE = 64
"""For so many ops, saves and loads, an address is good that was taken between steps or of a frozen weight."""


@dataclass(slots=True)
class _LastSearch:
    used_bytes: int = -2 * MIB
    pause: Pause = field(default_factory=Pause)


class Pager:
    __slots__ = core_slots("is_active")

    def __init__(self, device: Device, store: Store, mover: Mover | None, tally: Tally) -> None:
        self._device, self._store, self._table, self._tally = device, store, store.table, tally
        self.is_enabled = mover is not None
        self.must_see_uses = mover is not None and not mover.keeps_addresses
        """It says whether a use that we miss would read a paged storage slowly, or have it move meanwhile."""
        self.is_active = False
        self._moved_bytes = 0
        self._allow_search()

    # Turning on and off

    def activate(self) -> None:
        self.is_active = self.is_enabled

    def enter(self) -> None:
        """Takes over what other runs have paged, or kernels would read it across the link unnoticed."""
        self._table.adopt_pages()
        if self._has_pages_in_place():
            self.activate()

    def begin_step(self) -> None:
        """Turns paging off after a step that moved nothing."""
        # A planned step lists none of its results, and may be short just where the last one was.
        self._allow_search()
        if self.is_active:
            pages.release_unused_copies()
            tally, before_bytes = self._tally, self._moved_bytes
            self._moved_bytes = (
                tally.page_read_bytes + tally.page_written_bytes + tally.paged_out_bytes.total()
            )
            if self._moved_bytes == before_bytes and not self._has_pages_in_place():
                self.forget_copies()
                self.is_active = self._store.has_state_on_disk = False

    def _has_pages_in_place(self) -> bool:
        return self.must_see_uses and any(page.is_away for page in self._pageable())

    def forget_copies(self) -> None:
        """Gives up the copies of what is on the device, and stops all fetches. Pages stay where they are."""
        for page in self._pageable() if self.is_active else ():
            self._hold_still(page, is_written=self.must_see_uses)
            self._store.cancel_fetch(page)
            page.is_planned = False

    def finish_copies(self) -> None:
        for page in self._pageable() if self.is_active else ():
            self._store.finish_copies(page)

    @property
    def may_page(self) -> bool:
        """Says whether any page may leave just now."""
        return self.is_enabled and not self._store.in_use.is_in_unseen_kernel

    @property
    def may_relocate(self) -> bool:
        """Says whether pages may move within the device. A custom function may hold any address."""
        in_use = self._store.in_use
        return self.may_page and (self.is_active or not in_use.region) and not in_use.is_in_extension()

    # Finding state

    def _allow_search(self) -> None:
        self._searches: dict[bool, _LastSearch] = defaultdict(_LastSearch)
        """One that couldn't read gradients doesn't stand for one that can."""

    def search(self) -> bool:
        """Looks for state that was made unseen, and returns False if there can be little of that.

        Near the floor this is asked for at every allocation, and it is slow. So after one that has found
        nothing, the next waits a while.
        """
        used_bytes, started = self._device.used_bytes(), time.perf_counter()
        last = self._searches[gradients.are_readable()]
        if abs(used_bytes - last.used_bytes) <= MIB or not last.pause.is_over():
            return False
        last.used_bytes, known = used_bytes, set(pages.everything())
        if known.issuperset(self.find_all()):
            last.pause.after_failure(started)
        return True

    def find_all(self) -> list[Entry]:
        """Searches Python's heap for the device's tensors, and returns their pages."""
        with private.no_torch_function(), private.not_intercepting():
            # One that another thread is just freeing has no keys any more.
            tensors = list(filter(self._device.is_plain, all_tensors()))
            return self._table.pages_of(tensors + gradients.gradients_of(tensors))

    def _pageable(self) -> list[Entry]:
        return [page for page in self._table.pages() if not page.is_fixed]

    def fixed_bytes(self) -> int:
        return sum(page.size_bytes for page in self._table.pages() if page.is_fixed)

    def unpageable_bytes(self) -> int:
        self.search()
        resident = (page for page in self._pageable() if page.location is not Location.TIER)
        return self._device.used_bytes() - sum(page.size_bytes for page in resident)

    # Uses by ops

    def use(self, used: list[Entry], written: list[Entry], allocate: Allocate) -> None:
        """Brings back an op's operands."""
        store, clock = self._store, self._store.clock
        for page in used:
            # In a loop, the wait for the next use is most likely that since the last.
            wait = clock - page.last_used if page.last_used and not page.arrival else 0
            page.last_used, page.next_use = clock, clock + wait
            if page.location is not Location.DEVICE:
                store.fetch(page, allocate)
        for page in used:
            if page.arrival:
                store.finish_fetch(page)
                self._prefetch_neighbors(page, allocate)
        for page in written:
            store.forget_copy(page)
            pages.forget_file(page)

    def use_what_fits(self, used: list[Entry], written: list[Entry], allocate: Allocate) -> None:
        """Does as `use` does, for a kernel that can't be split, and can reach the rest where it lies."""
        total_bytes = sum(page.size_bytes for page in used if page.location is not Location.TIER)
        for page in used:
            total_bytes += page.size_bytes * (is_away := page.location is Location.TIER)
            if page.is_unreachable:
                self.use([page], [], allocate)
            elif not is_away or self._store.in_use.affords(total_bytes):
                with contextlib.suppress(BudgetError):
                    self.use([page], [], allocate)
        for page in written:
            self._hold_still(page, is_written=True)

    def _prefetch_neighbors(self, page: Entry, allocate: Allocate) -> None:
        """Reads ahead of a bundle that was away, since no plan has bundles."""
        bundle = page.version.live_storage()
        for reference in bundle.neighbors if isinstance(bundle, StateBundle) else ():
            if (other := reference()) is not None and (neighbor := pages.find(other)) and neighbor.is_away:
                neighbor.last_used = self._store.clock
                with contextlib.suppress(BudgetError):
                    self._store.fetch(neighbor, allocate)

    # Other uses

    def use_unseen(
        self, page: Entry, allocate: Allocate | None, *, is_write: bool, is_sure: bool = True
    ) -> None:
        """Readies a page for a kernel that is no op's. If that `is_sure` to run, one on disk must come."""
        store = self._store
        is_needed = is_sure and page.is_unreachable
        if (
            allocate
            and page.is_away
            and (is_needed or store.in_use.affords(store.in_use.bytes_kept_in_place(store.clock)))
        ):
            with contextlib.suppress(BudgetError):
                self.use([page], [], allocate)
        self._hold_still(page, is_written=is_write)

    @contextlib.contextmanager
    def only_reading(self, read: list[Entry]) -> Iterator[None]:
        """Surrounds code that may ask for these pages' addresses, but is known not to write them."""
        current = [(page, page.copy) for page in read if page.copy and not page.is_copy_outdated]
        yield
        with self._store.lock:
            for page, copy in current:
                if page.copy is copy:
                    copy.trust()

    def _hold_still(self, page: Entry, *, is_written: bool) -> None:
        self._store.keep(page)
        if is_written:
            self._store.cancel_fetch(page)
            self._store.forget_copy(page)

    @contextlib.contextmanager
    def touching(self, storage: UntypedStorage, start: int, stop: int, *, is_written: bool) -> Iterator[None]:
        """Surrounds a kernel that uses these bytes wherever they are."""
        store = self._store
        if not self.is_enabled or not (page := pages.find(storage)):
            yield
            return
        with store.lock:
            if page.is_unreachable and page.copy:
                store.cancel_fetch(page)
                with page.copy.opened(storage, start, stop, self._allocate_if_free, is_written=is_written):
                    yield
                store.release_pages(page, start, stop, is_written=is_written)
                return
        if page.is_away and page.copy and page.copy.takes_memory_when_used and store.is_limiting:
            self._device.make_room(stop - start)
        with store.lock:
            self._hold_still(page, is_written=is_written)
        yield
        with store.lock:
            store.release_pages(page, start, stop, is_written=is_written)

    def read(self, storage: UntypedStorage, first: int, items: Tensor) -> None:
        """Fills a flat tensor from a storage that may be away, starting at its item of this number."""
        if not self._transfer(storage, first, items, is_written=False):
            with self._reaching(storage, first, items, is_written=False) as stored:
                items.copy_(stored)

    def write(self, storage: UntypedStorage, first: int, items: Tensor) -> None:
        if not self._transfer(storage, first, items, is_written=True):
            with self._reaching(storage, first, items, is_written=True) as stored:
                stored.copy_(items)

    @contextlib.contextmanager
    def _reaching(
        self, storage: UntypedStorage, first: int, items: Tensor, *, is_written: bool
    ) -> Iterator[Tensor]:
        with self.touching(
            storage, first * items.itemsize, first * items.itemsize + items.nbytes, is_written=is_written
        ):
            yield Layout(items.dtype, (len(items),), (1,), first, False, False).over(storage)

    def _transfer(self, storage: UntypedStorage, first: int, items: Tensor, *, is_written: bool) -> bool:
        """Goes straight to a CPU's file if it can, which is far quicker than faulting the pages in."""
        with self._store.lock:
            page = pages.find(storage)
            if not page or page.location is not Location.TIER or not page.copy or not items.is_cpu:
                return False
            if is_written and pages.is_lent(page.copy):
                return False
            address = (
                private.address_of(items.untyped_storage()) + int(items.storage_offset()) * items.itemsize
            )
            if not page.copy.transfer(first * items.itemsize, address, items.nbytes, is_written=is_written):
                return False
            self._tally.page_written_bytes += items.nbytes * is_written
            self._tally.page_read_bytes += items.nbytes * (not is_written)
        return True

    def _allocate_if_free(self, size_bytes: int) -> UntypedStorage | None:
        return Device.allocate_if_free(self._device, size_bytes)

    def give_address(self, page: Entry, *, is_for_the_step: bool, is_compared: bool) -> None:
        store = self._store
        until = math.inf if is_for_the_step else store.clock + _ADDRESS_LIFE
        store.in_use.keep_in_place(page, store.clock, until, store.in_use.region, is_compared=is_compared)
        store.keep(page)
        store.cancel_fetch(page)

    def fix(self, storage: UntypedStorage, allocate: TryToAllocate) -> None:
        """Keeps a storage where it is for good, and in the device's own memory if that can be had."""
        if self.is_enabled and storage.nbytes() >= MIN_PAGE_BYTES:
            page = self._table.page_of(storage)
            self._store.fetch(page, allocate, must=True)
            self._store.finish_fetch(page)
            page.is_fixed = True
            self._hold_still(page, is_written=True)

    def write_back_dirty(self) -> int:
        """Frees what unseen writes have brought in of the pages that are away, and returns how much."""
        return sum(map(self._store.write_back, self._pageable()))


def is_frozen_weight(tensor: Tensor) -> bool:
    parameter = private.parameter_of(tensor)
    return parameter is not None and not parameter.requires_grad


def is_quantized_weight(tensor: Tensor) -> bool:
    """Tells these apart, since a kernel may keep a running average in any other frozen weight."""
    return not tensor.is_floating_point() and is_frozen_weight(tensor)
