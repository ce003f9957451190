"""Pages storages that the program holds: the one needed latest leaves, and those needed next come back early.

It sleeps, and costs nothing, until there is no other way to make room or a plan calls for it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from superneurons._backends.base import Device
from superneurons._backends.movers import Mover
from superneurons._base import torch_private as private
from superneurons._base.heap import all_tensors
from superneurons._base.places import current_place
from superneurons._base.sizes import MIB
from superneurons._base.tally import Origin, Tally
from superneurons._memory.cache import Allocate, TensorCache
from superneurons._memory.paging import pages
from superneurons._memory.paging.foresight import Foresight
from superneurons._memory.paging.page_moves import PageMoves
from superneurons._memory.paging.pages import Page
from superneurons._ops.op import Arguments, Keywords, Op, tensors_in
from superneurons._plan.step import MIN_PAGE_BYTES
from superneurons._tiers.tiers import Tiers

_LOOKAHEAD_USES = 256
_USES_BETWEEN_LOOKS = 8
_MAX_USES_BETWEEN_STEPS = 1 << 16


class Pager:
    def __init__(
        self, device: Device, tiers: Tiers, mover: Mover | None, cache: TensorCache, tally: Tally
    ) -> None:
        self._device = device
        self._cache = cache
        self._tiers = tiers
        self._moves = mover and PageMoves(mover, tiers, tally)
        self.is_enabled = mover is not None
        self.is_awake = False
        self.running: tuple[Arguments, Keywords] = ((), {})
        """The operands of the op under way, which stay."""
        self._foresight = Foresight()
        self._leaving: dict[Page, None] = {}
        self._arriving: dict[Page, None] = {}
        self._window_bytes = 0
        """How much may be on its way out, and how much on its way in."""
        self._has_paged = False  # in this cycle
        self._is_pressed = False  # in this cycle or the last
        self._next_look = 0
        self._used_at_search_bytes = 0
        self._resident_bytes: int | None = None

    # Finding pages

    def wake(self) -> None:
        if self.is_enabled and not self.is_awake:
            self._search()
            self._measure()
            self.is_awake = True

    def _search(self) -> None:
        """Much was made before the budget, or while asleep."""
        self._used_at_search_bytes = self._device.used_bytes()
        with private.no_torch_function(), private.not_intercepting():
            tensors = all_tensors()
            tensors += [item.grad for item in tensors if item.is_leaf and item.grad is not None]
            self._pages_of(tensors, Origin("", ""))

    def _pages_of(self, tensors: Iterable[Tensor], origin: Origin | None = None) -> list[Page]:
        found = []
        for tensor in tensors:
            if (
                self._device.is_plain(tensor)
                and (storage := tensor.untyped_storage()).nbytes() >= MIN_PAGE_BYTES
            ):
                if (page := pages.find(storage)) is None:
                    page = pages.add(storage, origin or Origin("", ""))
                    page.is_frozen = isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
                found.append(page)
        return found

    def _is_pageable(self, page: Page) -> bool:
        storage = page.storage()
        return storage is not None and not page.is_fixed and storage.device == self._device.torch_device

    def _residents(self) -> list[Page]:
        """Less those that only the cache holds, which are the cache's to evict."""
        idle = self._cache.idle_entries() if self._tiers.takes_activations else ()
        cached = {pages.find(entry.storage) for entry in idle if entry.storage is not None}
        resident = (page for page in pages.everything() if not page.stand_in and page not in cached)
        return list(filter(self._is_pageable, resident))

    def unpageable_bytes(self) -> int:
        self._search()
        resident = (page for page in pages.everything() if not page.stand_in or page.arrival)
        return self._device.used_bytes() - sum(
            page.size_bytes for page in resident if self._is_pageable(page)
        )

    def _measure(self) -> None:
        self._resident_bytes = sum(page.size_bytes for page in self._residents())
        room_bytes = self._device.free_bytes() + self._resident_bytes
        self._window_bytes = min(max(room_bytes // 10, 2 * MIB), 256 * MIB)

    # What a plan needs to know

    def out_bytes(self) -> int:
        """Of the pages that the training loop uses."""
        out = (page for page in pages.everything() if page.stand_in) if self.is_awake else ()
        return sum(page.size_bytes for page in out if self._foresight.is_in_use(page) and not page.arrival)

    def spare_bytes(self) -> int:
        """What paging could free for the whole of the step that has just begun."""
        if self._resident_bytes is None:
            self.wake()
        assert self._resident_bytes is not None
        largest_bytes = max((page.size_bytes for page in pages.everything()), default=0)
        return self._resident_bytes - 2 * self._window_bytes - min(largest_bytes, self._window_bytes)

    def next_cycle(self) -> None:
        if not self.is_awake:
            return
        self._foresight.next_cycle()
        pages.release_unused_copies()
        self._measure()
        self._is_pressed, self._has_paged = self._has_paged, False
        if not self._is_pressed and not self.out_bytes() and not self._arriving:
            self.settle()
            self.is_awake = False

    def end_step(self) -> None:
        self._foresight.end_step()

    # Ops

    @property
    def group_bytes(self) -> int:
        """How much of a list of tensors is worked on at once."""
        return self._window_bytes or self._device.budget_bytes // 32

    def before_op(self, op: Op, allocate: Allocate) -> None:
        assert self._moves
        if self._foresight.uses_since_step > _MAX_USES_BETWEEN_STEPS:
            self.next_cycle()  # a loop of inference has cycles too
            self.end_step()
        args, kwargs = self.running
        operands = [] if op.reads_only_shape else self._pages_of(tensors_in((*args, *kwargs.values())))
        for page in operands:
            self._foresight.note_use(page)
            self._leaving.pop(page, None)
            if not page.origin.module and torch.is_grad_enabled():
                page.origin = Origin(current_place().module, "")
            self._moves.start_return(page, allocate)
        for page in operands:
            self._arriving.pop(page, None)
            self._moves.finish_return(page)
        for page in self._pages_of(op.written_tensors(args, kwargs)) if op.may_write else ():
            self._moves.outdate(page)

    def after_op(self, op: Op, result: Any, module: str) -> None:
        for page in self._pages_of(tensors_in([result]), Origin(module, op.name)):
            if not page.last_used:
                self._foresight.note_birth(page)
                self._foresight.note_use(page)

    def bring_back(self, storage: UntypedStorage, allocate: Allocate) -> None:
        """For a read that is no op's."""
        if self._moves and (page := pages.find(storage)):
            self._moves.start_return(page, allocate)
            self._moves.finish_return(page)

    def before_unseen_write(
        self, storage: UntypedStorage, allocate: Allocate, *, is_lasting: bool, is_remote: bool
    ) -> None:
        """A mapped file serves any pointer in this process, but not a network card or a system call."""
        if (
            self._moves
            and (is_remote or not self._moves.keeps_addresses)
            and storage.nbytes() >= MIN_PAGE_BYTES
        ):
            page = pages.find(storage) or pages.add(storage, Origin("", ""))
            page.is_fixed |= is_lasting
            self.bring_back(storage, allocate)
            self._moves.outdate(page)

    # Making room

    def evict(self, wanted_bytes: int) -> int:
        """The last resort."""
        if not self._moves:
            return 0
        self.wake()
        freed_bytes = self._evict_beyond(wanted_bytes, -1) or self._abandon_arrivals()
        # The pool's watchdog asks again and again, and searching is slow.
        if not freed_bytes and abs(self._device.used_bytes() - self._used_at_search_bytes) > MIB:
            self._search()
            freed_bytes = self._evict_beyond(wanted_bytes, -1) or self._rewrite_strays()
        return freed_bytes

    def evict_distant(self, wanted_bytes: int) -> int:
        self.wake()
        return self._evict_beyond(wanted_bytes, _USES_BETWEEN_LOOKS)

    def _evict_beyond(self, wanted_bytes: int, distance: int) -> int:
        assert self._moves
        freed_bytes = 0
        staying = self._operand_pages()
        for _ in range(2):
            while self._leaving and freed_bytes < wanted_bytes:
                page = next(iter(self._leaving))
                del self._leaving[page]
                if page not in staying:
                    freed_bytes += self._moves.finish_leaving(page)
            if freed_bytes:
                self._has_paged = self._is_pressed = True
                break
            self._write_behind(wanted_bytes + self._window_bytes // 2, distance)
        return freed_bytes

    def _operand_pages(self) -> set[Page]:
        args, kwargs = self.running
        with private.no_torch_function():
            return set(self._pages_of(tensors_in((*args, *kwargs.values()))))

    def _write_behind(self, wanted_bytes: int, min_distance: int) -> None:
        assert self._moves
        staying = self._operand_pages()
        distances = {page: self._foresight.distance(page) for page in self._residents()}
        candidates = [
            page
            for page, distance in distances.items()
            if distance > min_distance and page not in staying and page not in self._leaving
        ]
        # One that has a copy already costs a read, and not a write too.
        candidates.sort(key=lambda page: distances[page] * (2 if page.copy else 1))
        while candidates and wanted_bytes > 0:
            if self._moves.start_leaving(page := candidates.pop()):
                self._leaving[page] = None
                wanted_bytes -= page.size_bytes

    def _abandon_arrivals(self) -> int:
        assert self._moves
        staying = self._operand_pages()
        abandoned = [page for page in self._arriving if page not in staying]
        self._arriving.clear()
        return sum(map(self._moves.abandon_return, abandoned))

    def _rewrite_strays(self) -> int:
        assert self._moves
        return sum(self._moves.rewrite(page) for page in pages.everything() if self._is_pageable(page))

    # Looking ahead

    def look_ahead(self, evict_spared: Callable[[int], int]) -> None:
        """Keeps both directions of the link busy while ops run."""
        if self._foresight.clock < self._next_look:
            return
        self._next_look = self._foresight.clock + _USES_BETWEEN_LOOKS
        horizon = self._prefetch(evict_spared)
        leaving_bytes = sum(page.size_bytes for page in self._leaving)
        if self._is_pressed and leaving_bytes + self._device.free_bytes() < self._window_bytes // 2:
            self._write_behind(self._window_bytes - leaving_bytes, max(2 * horizon, 2 * _USES_BETWEEN_LOOKS))

    def _prefetch(self, evict_spared: Callable[[int], int]) -> int:
        """Returns the distance that it got to."""
        assert self._moves
        expected, expected_bytes, distance = set(), 0, 0
        for distance, page in self._foresight.upcoming(_LOOKAHEAD_USES):
            if not page.stand_in or page in expected:
                continue
            if expected_bytes and expected_bytes + page.size_bytes > self._window_bytes:
                self._next_look = min(self._next_look, self._foresight.clock + distance // 4)
                break
            expected.add(page)
            expected_bytes += page.size_bytes
            if not page.arrival:
                while (shortfall := self._device.shortfall_bytes(page.size_bytes)) > 0:
                    if evict_spared(shortfall):
                        continue
                    # Waiting for a write would hold up ops that could run meanwhile.
                    if self._is_next_write_pending():
                        self._next_look = self._foresight.clock + 1
                        return distance
                    if not self._evict_beyond(shortfall, 2 * distance + 8):
                        return distance
                self._moves.start_return(page, self._device.allocate_if_free)
                if not page.arrival:
                    return distance
                self._arriving[page] = None
        return distance if expected else 0

    def _is_next_write_pending(self) -> bool:
        page = next(iter(self._leaving), None)
        return bool(page and page.copy and not page.copy.spill.written.is_done())

    def settle(self) -> None:
        """Writes go unseen from here on. Pages stay where they are."""
        if self._moves and self.is_awake:
            self._abandon_arrivals()
            self._leaving.clear()
            for page in () if self._moves.keeps_addresses else pages.everything():
                page.copy = None
