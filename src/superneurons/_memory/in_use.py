"""Knows which state must stay where it is, because a kernel may be using it or is about to.

Activations need none of this. The store evicts one only while nobody else holds it.
"""

import math
import weakref
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from threading import get_ident

from torch import Tensor

from superneurons._backends.base import Device
from superneurons._backends.movers import Mover
from superneurons._base import extensions
from superneurons._base import torch_private as private
from superneurons._memory.core import Core
from superneurons._memory.records import Entry, Location
from superneurons._memory.table import Table
from superneurons._ops.op import Arguments, Keywords, operands_of

_MAX_ADDRESSES = 4096

Running = tuple[Arguments, Keywords, int | None]
"""The operands of the op under way, and the thread on which no kernel uses any others, if there is one."""
NOTHING_RUNNING: Running = ((), {}, None)


@dataclass(slots=True, eq=False)
class Region:
    """One run of a custom function's forward or backward, which may hand any of its tensors to a kernel."""

    given: list[Tensor]
    made: "list[weakref.ref[Entry]] | None"
    """It is None if nothing is kept for the function, as on a CPU, or if all its launches are seen."""
    addressed: list[Entry] = field(default_factory=list)
    afterwards: list[Callable[[], object]] = field(default_factory=list)
    """What a plan wanted to do to its tensors meanwhile."""
    is_open: bool = True
    trusts_weights: bool = False
    """It says whether weights that it wasn't given are taken not to be operands of its extensions."""


class _AllState:
    def __contains__(self, entry: object) -> bool:
        return isinstance(entry, Entry) and entry.is_state


class _PossibleOperands:
    """Holds all state but that whose address a running extension can be shown not to have."""

    def __init__(self, known: Container[Entry], *, trusts_weights: bool) -> None:
        self._known, self._trusts_weights = known, trusts_weights

    def __contains__(self, entry: object) -> bool:
        if not isinstance(entry, Entry) or not entry.is_state:
            return False
        if entry in self._known or (storage := entry.version.live_storage()) is None:
            return True
        # Taking its address would have outdated its copy.
        is_untouched = entry.copy and not entry.is_copy_outdated
        return not is_untouched and private.identity_of(storage) not in self._unheld

    @cached_property
    def _unheld(self) -> set[int]:
        return extensions.storages_out_of_reach(trusts_weights=self._trusts_weights)


class InUse:
    def __init__(self, device: Device, table: Table, core: Core, mover: Mover | None) -> None:
        self._device, self._table, self._core, self._mover = device, table, core, mover
        self.running = NOTHING_RUNNING
        self.is_in_unseen_kernel = False
        self._addresses: dict[Entry, float] = {}
        """For each page whose address the program has, the store's clock at which it may move again."""
        self._compared: set[Entry] = set()
        """Of those, these had their address taken only through their storage, to tell it from others."""
        self.region: Region | None = None

    # Operands

    def operands(self) -> Container[Entry]:
        """Returns the pages that the code under way may be using."""
        if self.is_in_unseen_kernel:
            return _AllState()
        known = set(self.known_operands())
        if not self.is_in_extension():
            return known
        return _PossibleOperands(known, trusts_weights=bool(self.region and self.region.trusts_weights))

    def is_in_extension(self) -> bool:
        return self._mover is not None and self._mover.is_in_extension()

    def known_operands(self) -> list[Entry]:
        args, kwargs, _ = self.running
        with private.no_torch_function():
            operands = self._table.pages_of(operands_of(args, kwargs) + self._core.running_operands())
        return operands + self.pages_of_region()

    def pages_of_region(self) -> list[Entry]:
        """Returns what it was given and what it has made, up to half of the budget."""
        if not (region := self.region) or region.made is None:
            return []
        made = (
            page
            for each in reversed(region.made)
            if (page := each()) and page.location is not Location.NOWHERE
        )
        with private.no_torch_function():
            pages = list(dict.fromkeys([*self._table.pages_of(region.given), *made]))
        totals = accumulate(page.size_bytes for page in pages)
        pairs = zip(pages, totals, strict=True)
        return [page for page, total in pairs if region.trusts_weights or self.affords(total)]

    def note_result(self, page: Entry) -> None:
        if self.region and self.region.made is not None:
            self.region.made.append(weakref.ref(page))

    def let_go_of_region(self) -> bool:
        """Lets more move for want of other room, and returns whether there was more.

        With no extension running, that is the function's own tensors: it may be a checkpoint, not one kernel.
        """
        if not (region := self.region) or region.made is None:
            return False
        if not self.is_in_extension():
            region.made = None
        elif region.trusts_weights:
            return False
        region.trusts_weights = region.made is not None
        return True

    def affords(self, kept_bytes: int) -> bool:
        """Says whether so much may stay on the device for kernels that may or may not use it."""
        return 2 * kept_bytes < self._device.budget_bytes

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

    def let_go_of_compared(self) -> bool:
        """Lets those pages move for want of other room, and returns whether there were any."""
        compared, self._compared = self._compared, set()
        return any([self._addresses.pop(page, 0) for page in compared])  # noqa: C419

    def keep_in_place(
        self, page: Entry, clock: int, until: float, region: Region | None, *, is_compared: bool = False
    ) -> None:
        """Notes that the program has a page's address. Infinity means the end of the step or the region."""
        if len(self._addresses) >= _MAX_ADDRESSES:
            self._addresses = {each: self._addresses[each] for each in self.kept_in_place(clock)}
            self._compared &= self._addresses.keys()
        earlier = self._addresses.get(page, 0)
        if region and (earlier <= clock or earlier < until == math.inf):
            region.addressed.append(page)
        if not is_compared:
            self._compared.discard(page)
        elif earlier <= clock:
            self._compared.add(page)
        self._addresses[page] = max(earlier, until)

    def kept_in_place(self, clock: int) -> list[Entry]:
        kept = (page for page, until in self._addresses.items() if until > clock)
        return [page for page in kept if page.location is not Location.NOWHERE]

    def bytes_kept_in_place(self, clock: int) -> int:
        return sum(page.size_bytes for page in self.kept_in_place(clock) if not page.is_away)

    @contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        """Surrounds a custom function. Once that returns, its kernels have been given their addresses."""
        outer, self.region = self.region, region
        try:
            yield
        finally:
            for page in region.addressed:
                self._addresses.pop(page, None)
            self.region, region.given, region.is_open = outer, [], False

    def end_step(self) -> None:
        self._addresses = {page: until for page, until in self._addresses.items() if until < math.inf}
