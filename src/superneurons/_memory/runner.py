"""Runs ops and our own allocations inside the budget, with their operands in memory."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from threading import get_ident
from typing import Any

from torch import Tensor, UntypedStorage

from superneurons._backends.base import Device, Result
from superneurons._base import refusals
from superneurons._base.errors import INEXACT_REMEDY, BudgetError
from superneurons._base.slots import core_slots
from superneurons._base.timesheet import Booking
from superneurons._memory.codecs.encoder import Encoder
from superneurons._memory.in_use import NOTHING_RUNNING
from superneurons._memory.needs import Need, need_of, own_bytes_of
from superneurons._memory.paging import pages, visits
from superneurons._memory.paging.pager import Pager
from superneurons._memory.reclaimer import Reclaimer
from superneurons._memory.records import Entry
from superneurons._memory.shortage import Shortages
from superneurons._memory.store import Store
from superneurons._ops.costs import OpCost
from superneurons._ops.op import Arguments, Keywords, Op, operands_of
from superneurons._tiers.tiers import Tiers


class Runner:
    __slots__ = core_slots("is_slicing", "is_exact", "encoder", "pager")

    def __init__(
        self,
        device: Device,
        tiers: Tiers,
        store: Store,
        pager: Pager,
        reclaimer: Reclaimer,
        encoder: Encoder | None,
        shortages: Shortages,
        *,
        is_exact: bool,
    ) -> None:
        self._device, self.tiers, self._store, self._in_use = device, tiers, store, store.in_use
        self.pager, self._reclaimer, self.encoder = pager, reclaimer, encoder
        self._shortages, self.is_exact = shortages, is_exact
        self.is_slicing = False
        """This says that a tensor is deferred or an op was sliced lately, so ops may have to be sliced."""

    def allocate(self, size_bytes: int) -> UntypedStorage:
        in_use = self._in_use
        outer, in_use.running = in_use.running, (*in_use.running[:2], get_ident())
        try:
            return self._attempt(partial(self._device.allocate, size_bytes), size_bytes, is_exact=True)
        finally:
            in_use.running = outer

    def allocate_large(self, size_bytes: int, *, may_be_away: bool, spare_bytes: int = 0) -> UntypedStorage:
        """Allocates on the device if that leaves room for `spare_bytes`, or else on a tier if it may."""
        try:
            storage = self.allocate(size_bytes)
            if spare_bytes:
                self.allocate(spare_bytes)
        except BudgetError:
            with self._store.lock:
                if not may_be_away or (away := self._store.allocate_away(size_bytes)) is None:
                    raise
            return away
        return storage

    def attempt(self, work: Callable[[], Result], size_bytes: int = 0) -> Result:
        """Does work of our own that can be repeated, and allocates about this much if that is known."""
        in_use = self._in_use
        # Its kernels' operands are unknown.
        outer, in_use.running = in_use.running, (*in_use.running[:2], None)
        try:
            return self._attempt(work, size_bytes, is_exact=False)
        finally:
            in_use.running = outer

    def _attempt(self, work: Callable[[], Result], size_bytes: int, *, is_exact: bool) -> Result:
        if not self._store.is_limiting:
            return work()
        if size_bytes and self.encoder:
            self._reclaimer.round_for(OpCost(0, 0, size_bytes, runs=is_exact))
        try:
            return self._device.attempt(work, size_bytes, is_exact=is_exact)
        except RuntimeError as error:
            if (asked_bytes := self._refused_bytes(error)) is None:
                raise
        raise self.explain("bringing back a tensor", asked_bytes)

    @contextlib.contextmanager
    def holding(self, tensors: list[Tensor]) -> Iterator[None]:
        """Brings these into memory, and keeps them there."""
        in_use = self._in_use
        outer, in_use.running = in_use.running, ((*in_use.running[0], *tensors), {}, None)
        try:
            if self.pager.is_active and self._store.is_limiting:
                with self._store.lock:
                    self.pager.use(pages.known_pages(tensors), [], self.allocate)
            yield
        finally:
            in_use.running = outer

    def run(self, op: Op, args: Arguments, kwargs: Keywords, cost: OpCost | None) -> Any:
        """Brings a replayed op's operands into memory and runs it. With a `cost`, the op is measured."""
        self.page_in(op, args, kwargs, cost)
        with Booking("replays"):
            if self._store.is_limiting:
                return self.run_paged_in(op, args, kwargs, cost)
            # Once the budget has ended, operands on disk can only be lent.
            with visits.reading(operands_of(args, kwargs)):
                return self.run_paged_in(op, args, kwargs, cost)

    def run_paged_in(
        self, op: Op, args: Arguments, kwargs: Keywords, cost: OpCost | None = None, is_timed: bool = False
    ) -> Any:
        in_use = self._in_use
        in_use.running = ((), {}, get_ident()) if op.reads_only_shape else (args, kwargs, get_ident())
        try:
            if not self._store.is_limiting:
                return op.kernel(*args, **kwargs)
            if (
                self.encoder
                and self.encoder.is_needed
                and (cost := cost or self._device.cost_of(op, args, kwargs))
            ):
                self._reclaimer.round_for(cost)
            return self._run_beside_libraries(op, partial(self._device.run, op, args, kwargs, cost, is_timed))
        except RuntimeError as error:
            if (asked_bytes := self._refused_bytes(error)) is None:
                raise
        finally:
            in_use.running = NOTHING_RUNNING
        raise self._shortage(op, args, kwargs, cost, asked_bytes)

    def _run_beside_libraries(self, op: Op, run: Callable[[], Result]) -> Result:
        """Gives memory back to the system for as long as a library says that it can't get its own."""
        may_help = True
        while True:
            try:
                return run()
            except RuntimeError as error:
                if not may_help or not self.is_librarys_refusal(error, op):
                    raise
            may_help = self._device.give_way_to_libraries()

    def is_librarys_refusal(self, error: BaseException, op: Op) -> bool:
        """Returns whether an op has failed for want of memory outside the allocator, and can be run again."""
        return op.is_repeatable and not op.is_random and refusals.is_librarys(error)

    def page_in(
        self,
        op: Op,
        args: Arguments,
        kwargs: Keywords,
        cost: OpCost | None,
        on_use: Callable[[list[Entry]], None] | None = None,
    ) -> None:
        """Brings back the state that an op reads, and first tells `on_use` of it."""
        in_use = self._in_use
        if not self.pager.is_active or op.reads_only_shape or not self._store.is_limiting:
            return
        if not (used := pages.known_pages(operands_of(args, kwargs))):
            return
        in_use.running = (args, kwargs, None)
        try:
            with self._store.lock:
                if on_use:
                    on_use(used)
                written = pages.known_pages(op.written_tensors(args, kwargs)) if op.may_write else []
                try:
                    (self.pager.use_what_fits if op.is_launch else self.pager.use)(
                        used, written, self.allocate
                    )
                except BudgetError:
                    raise self._shortage(op, args, kwargs, cost, 0) from None
        except BaseException:
            # Otherwise the operands stay until the op has run.
            in_use.running = NOTHING_RUNNING
            raise

    # Refusals

    def _refused_bytes(self, error: BaseException | None) -> int | None:
        if (
            not isinstance(error, RuntimeError)
            or isinstance(error, BudgetError)
            or not self._store.is_limiting
        ):
            return None
        return self._device.take_refusal(error)

    def shortage_from(self, error: Exception, op: Op, args: Arguments, kwargs: Keywords) -> Exception | None:
        """Returns our error for a kernel's, if the limit caused that, or its own if we can mend that."""
        if self._store.is_limiting and self.is_librarys_refusal(error, op):
            return error
        asked_bytes = self._refused_bytes(error)
        return None if asked_bytes is None else self._shortage(op, args, kwargs, None, asked_bytes)

    def _shortage(
        self, op: Op, args: Arguments, kwargs: Keywords, cost: OpCost | None, asked_bytes: int
    ) -> Exception:
        is_avoidable = self.is_exact and op.name.startswith("convolution")
        own_bytes = own_bytes_of(self._device, op, args, kwargs, cost, asked_bytes)
        # An operand that the watchdog paged in between would count neither as needed nor as in use.
        with self._store.lock:
            need = need_of(self._device, op, args, kwargs, own_bytes)
            return self._shortages.explain(op.name, need, INEXACT_REMEDY if is_avoidable else "")

    def explain(self, doing: str, size_bytes: int, hint: str = "") -> Exception:
        return self._shortages.explain(doing, Need(size_bytes), hint)

    def translate(self, error: BaseException) -> Exception | None:
        """Returns our error for an allocation that the limit refused outside any op that we ran."""
        if (asked_bytes := self._refused_bytes(error)) is None:
            return None
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        return self._shortages.explain_outside_ops(asked_bytes, frame)
