"""Knows which state must stay where it is, because a kernel may be using it or is about to.

Activations need none of this. The store evicts one only while nobody else holds it.
"""

import math
from collections.abc import Container, Iterator
from contextlib import contextmanager
from threading import get_ident

from superneurons._base import torch_private as private
from superneurons._memory.core import Core
from superneurons._memory.records import Entry, Location
from superneurons._memory.table import Table
from superneurons._ops.op import Arguments, Keywords, operands_of

_MAX_ADDRESSES = 4096

Running = tuple[Arguments, Keywords, int | None]
"""The operands of the op under way, and the thread on which no kernel uses any others, if there is one."""
NOTHING_RUNNING: Running = ((), {}, None)


class _AllState:
    def __contains__(self, entry: object) -> bool:
        return isinstance(entry, Entry) and entry.is_state


class InUse:
    def __init__(self, table: Table, core: Core) -> None:
        self._table, self._core = table, core
        self.running = NOTHING_RUNNING
        self.is_in_unseen_kernel = False
        self._addresses: dict[Entry, float] = {}
        """For each page whose address the program has, the store's clock at which it may move again."""
        self._region_addresses: list[Entry] | None = None

    # Operands

    def operands(self) -> Container[Entry]:
        """Returns the pages that the kernel under way may be using."""
        return _AllState() if self.is_in_unseen_kernel else self.known_operands()

    def known_operands(self) -> list[Entry]:
        args, kwargs, _ = self.running
        with private.no_torch_function():
            return self._table.pages_of(operands_of(args, kwargs) + self._core.running_operands())

    @contextmanager
    def inside_request(self) -> Iterator[None]:
        """Keeps every page in place if the allocator calls back from a kernel that we didn't see begin."""
        is_between_ops = private.is_intercepting() and not private.is_inside_op()
        outer = self.is_in_unseen_kernel
        is_in_known_kernel = self.running[2] == get_ident() or self._core.is_running_kernel()
        self.is_in_unseen_kernel = not is_between_ops and not is_in_known_kernel
        try:
            yield
        finally:
            self.is_in_unseen_kernel = outer

    # Addresses

    def may_move(self, entry: Entry, clock: int) -> bool:
        return not entry.is_fixed and self._addresses.get(entry, 0) <= clock

    def keep_in_place(self, page: Entry, clock: int, until: float) -> None:
        """Notes that the program has a page's address. Infinity means the end of the step or the region."""
        if len(self._addresses) >= _MAX_ADDRESSES:
            self._addresses = {each: self._addresses[each] for each in self.kept_in_place(clock)}
        if self._region_addresses is not None and self._addresses.get(page, 0) < until == math.inf:
            self._region_addresses.append(page)
        self._addresses[page] = max(self._addresses.get(page, 0), until)

    def kept_in_place(self, clock: int) -> list[Entry]:
        kept = (page for page, until in self._addresses.items() if until > clock)
        return [page for page in kept if page.location is not Location.NOWHERE]

    def bytes_kept_in_place(self, clock: int) -> int:
        return sum(page.size_bytes for page in self.kept_in_place(clock) if not page.is_away)

    @property
    def is_in_region(self) -> bool:
        return self._region_addresses is not None

    @contextmanager
    def region(self) -> Iterator[None]:
        """Surrounds a custom function. Once that returns, its kernels have been given their addresses."""
        outer, self._region_addresses = self._region_addresses, []
        try:
            yield
        finally:
            for page in self._region_addresses or ():
                self._addresses.pop(page, None)
            self._region_addresses = outer

    def end_step(self) -> None:
        self._addresses = {page: until for page, until in self._addresses.items() if until < math.inf}
