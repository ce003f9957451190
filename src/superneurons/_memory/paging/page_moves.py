"""Moves one page out or in. At every point, failures included, its storage holds its bytes."""

import contextlib
from collections.abc import Callable
from functools import partial

from torch import UntypedStorage

from superneurons._backends.movers import Copy, Mover
from superneurons._base import torch_private as private
from superneurons._base.errors import SpillError
from superneurons._base.tally import Tally
from superneurons._memory.paging import pages
from superneurons._memory.paging.pages import Page
from superneurons._tiers.tiers import Tiers


class PageMoves:
    def __init__(self, mover: Mover, tiers: Tiers, tally: Tally) -> None:
        self._mover = mover
        self._tiers = tiers
        self._tally = tally
        self.notices_writes = mover.notices_writes
        self.count = 0
        """Of all moves, out and in."""

    def start_leaving(self, page: Page) -> bool:
        if page.copy and page.version == page.copied_version:
            return True
        storage = page.storage()
        if storage is None or not self._tiers.is_usable:
            return False
        page.size_bytes = storage.nbytes()
        # Once paged, memory no longer shows where it came from.
        extent = (private.address_of(storage), page.size_bytes)
        try:
            if extent != page.pageable_extent and not self._mover.can_page(storage):
                page.is_fixed = True
                return False
            page.pageable_extent = extent
            if page.is_borrowed and not page.stand_in and not self._mover.is_resident(storage):
                return False
            page.copy, page.copied_version = self._mover.start_copy(storage), page.version
        except SpillError as error:
            self._tiers.fail(error)
            return False
        if page.copy is None:
            self._tiers.ran_out = True
            return False
        self._count_written(page.copy.size_bytes)
        self._tiers.keep_until_done(
            page.copy.spill.written, partial(self._count_written, -page.copy.size_bytes)
        )
        return True

    def allocate_away(self, size_bytes: int) -> tuple[UntypedStorage, Copy] | None:
        """For what is too large ever to be in memory."""
        if not self._tiers.is_usable:
            return None
        if not (allocation := self._mover.allocate_away(size_bytes)):
            self._tiers.ran_out = True
            return None
        self.count += 1
        self._count_written(size_bytes)
        return allocation

    def settle(self, page: Page, start: int, stop: int, *, is_written: bool) -> None:
        """After a kernel has used these of its bytes where they lie."""
        if copy := page.stand_in:
            # A forked child reads the copy as it was at the fork.
            copy.release_pages(start, stop, is_written=is_written and not pages.is_lent(copy))
            self.count += 1
            self._tally.page_read_bytes += stop - start
            self._count_written((stop - start) * is_written)

    def _count_written(self, size_bytes: int) -> None:
        self._tally.page_written_bytes += size_bytes

    def finish_leaving(self, page: Page) -> int:
        """Returns the bytes freed."""
        for is_last_try in (False, True):
            storage, copy = page.storage(), page.copy
            if storage is None or copy is None or copy is page.stand_in or page.is_fixed:
                return 0
            with self._tally.waiting():
                is_written = self._tiers.confirm(copy.spill)
            previous = page.stand_in
            # Set first: if Ctrl-C strikes in between, the copy must not be freed from under the storage.
            page.stand_in = copy
            if is_written and page.version == page.copied_version and copy.page_out(storage):
                self.count += 1
                self._tally.paged_out_bytes[page.origin] += copy.size_bytes
                page.paged_out_bytes += copy.size_bytes
                return copy.size_bytes
            page.stand_in, page.copy = previous, None
            if is_last_try or not is_written or not self.start_leaving(page):
                break
        page.is_fixed = is_written and is_last_try and page.is_borrowed
        return 0

    def rewrite(self, page: Page) -> int:
        """For a page that is out. Returns the bytes freed."""
        if not page.stand_in or page.arrival or not (dirty_bytes := page.stand_in.dirty_bytes()):
            return 0
        page.copy = None
        return dirty_bytes if self.start_leaving(page) and self.finish_leaving(page) else 0

    def start_return(self, page: Page, allocate: Callable[[int], UntypedStorage | None]) -> None:
        if page.arrival and page.version != page.copied_version:
            self.abandon_return(page)
        if page.stand_in and not page.arrival:
            loaded = allocate(page.stand_in.size_bytes)
            # Allocating may have rewritten it.
            if loaded is not None and (copy := page.stand_in):
                page.arrival, page.copied_version = (loaded, copy.spill.load(loaded)), page.version
                self._tiers.keep_until_done(page.arrival[1])
                self.count += 1
                self._tally.page_read_bytes += copy.size_bytes

    def finish_return(self, page: Page) -> None:
        storage, copy, arrival = page.storage(), page.stand_in, page.arrival
        if storage is None or copy is None or arrival is None:
            return
        if page.version != page.copied_version:
            self.abandon_return(page)
            return
        loaded, transfer = arrival
        page.arrival = None
        with self._tally.waiting():
            transfer.wait()
        is_current = copy.page_in(storage, loaded)
        if not copy.is_mapped():
            page.stand_in, page.copy = None, copy if is_current else None

    def abandon_return(self, page: Page) -> int:
        arrival, page.arrival = page.arrival, None
        if arrival is None:
            return 0
        arrival[1].cancel()
        with contextlib.suppress(SpillError):
            arrival[1].wait()
        return page.size_bytes

    def outdate(self, page: Page) -> None:
        """It is about to be written to."""
        copy, page.copy = page.copy, None
        if copy and copy is not page.stand_in:
            copy.spill.written.cancel()
