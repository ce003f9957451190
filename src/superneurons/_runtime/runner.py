"""Runs kernels and allocations inside the budget."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from torch import UntypedStorage

from superneurons._devices.base import Device, OpCost
from superneurons._errors import BudgetError
from superneurons._runtime.coasting import Coasting
from superneurons._runtime.eviction import Evictor
from superneurons._runtime.ops import Arguments, Keywords, Op, tensors_in
from superneurons._runtime.pager import Pager
from superneurons._runtime.shortage import explain_shortage
from superneurons._sizes import MIB
from superneurons._tiers.unified import UnifiedPool

_Result = TypeVar("_Result")
_INEXACT_REMEDY = " Or pass exact=False, which allows convolutions that need less room and round differently."


class Runner:
    def __init__(
        self,
        device: Device,
        pool: UnifiedPool,
        evictor: Evictor,
        pager: Pager,
        coasting: Coasting,
        lock: threading.RLock,
    ) -> None:
        self._pager = pager
        self._coasting = coasting
        self.is_exact = True
        self.reclaims = 0
        self._device = device
        self._pool = pool
        self._evictor = evictor
        self._lock = lock
        self.is_limiting = False
        self.largest_op_bytes = 0

    def reclaim(self, size_bytes: int) -> int:
        with self._lock:
            if not self.is_limiting:
                return 0
            self.reclaims += 1
            self._coasting.interrupt()
            return self._evictor.evict(size_bytes)

    def reclaim_early(self, size_bytes: int) -> int:
        """Only what the plan spares, and only what can leave at once."""
        with self._lock:
            return self._evictor.evict_spared(size_bytes, may_wait=False) if self.is_limiting else 0

    def make_room(self, size_bytes: int) -> int:
        """For devices that don't call back. Returns the bytes still lacking."""
        while (shortfall := self._device.shortfall_bytes(size_bytes)) > 0:
            if not self.reclaim(shortfall):
                return shortfall
        return 0

    def make_room_for_prefetch(self, size_bytes: int) -> bool:
        while (shortfall := self._device.shortfall_bytes(size_bytes)) > 0:
            if not self._evictor.evict_planned(shortfall):
                return False
        return True

    def allocate(self, size_bytes: int) -> UntypedStorage:
        cost = OpCost(0, size_bytes, size_bytes, runs=1)
        return self._within_budget(lambda: self._device.allocate(size_bytes), None, (), cost)

    def attempt(self, work: Callable[[], _Result]) -> _Result:
        """For our own work that allocates, and can be done again."""
        return self._within_budget(work, None, (), None)

    def run(self, op: Op, args: Arguments, kwargs: Keywords, cost: OpCost | None) -> Any:
        """Measures the op if it has a `cost`."""
        pager = self._pager
        pager.running = (args, kwargs)
        try:
            if pager.is_awake and self.is_limiting:
                self._page_in(op, args)
            return self._run(op, args, kwargs, cost)
        finally:
            pager.running = ((), {})

    def _page_in(self, op: Op, args: Arguments) -> None:
        with self._lock:
            try:
                self._pager.before_op(op, self.allocate)
            except BudgetError:
                operands = [tensor for tensor in tensors_in(args) if self._device.is_plain(tensor)]
                raise self._shortage(
                    op, args, sum(tensor.untyped_storage().nbytes() for tensor in operands)
                ) from None
            self._pager.look_ahead(self._evictor.evict_spared)

    def _run(self, op: Op, args: Arguments, kwargs: Keywords, cost: OpCost | None) -> Any:
        if cost is None:
            return self._within_budget(lambda: op.kernel(*args, **kwargs), op, args, None)
        attempt: Callable[[], Any] = lambda: self._device.measure(cost, op.kernel, args, kwargs)  # noqa: E731
        if op.is_random and not self._device.evicts_on_demand:
            attempt = self._rewinding(attempt, op.argument("generator", args, kwargs))
        result = self._within_budget(attempt, op, args, cost)
        if not cost.runs and not op.is_in_place:
            output_bytes = sum(
                tensor.nbytes for tensor in tensors_in([result]) if self._device.is_plain(tensor)
            )
            cost.output_bytes = output_bytes
            cost.peak_bytes = max(cost.peak_bytes, output_bytes)
        cost.runs += 1
        self.largest_op_bytes = max(self.largest_op_bytes, cost.peak_bytes)
        return result

    def _rewinding(self, attempt: Callable[[], _Result], given_generator: Any) -> Callable[[], _Result]:
        """A random op that runs out of memory may already have drawn its numbers."""
        generator = given_generator or self._device.default_generator()
        state = generator.clone_state()

        def rewinding_attempt() -> _Result:
            try:
                return attempt()
            except RuntimeError:
                self._device.rewind(generator, state)
                raise

        return rewinding_attempt

    def _within_budget(
        self, attempt: Callable[[], _Result], op: Op | None, args: Arguments, cost: OpCost | None
    ) -> _Result:
        device = self._device
        if not self.is_limiting:
            return attempt()
        if (
            cost
            and not device.evicts_on_demand
            and self.make_room(cost.peak_bytes)
            and not device.has_hard_limit
        ):
            # Nothing would stop this op, so stop here if it is certain not to fit.
            certain_bytes = cost.output_bytes if cost.runs or (op and op.is_pointwise) else 0
            if device.used_bytes() + certain_bytes > device.budget_bytes:
                raise self._shortage(op, args, cost.peak_bytes)

        retry_bytes = max(cost.peak_bytes if cost else 0, 16 * MIB)
        while True:
            try:
                return attempt()
            except RuntimeError as error:
                if isinstance(error, BudgetError) or (asked_bytes := device.refused_bytes(error)) is None:
                    raise
            # An op that writes may have done part of its work, and can't be run again.
            if device.evicts_on_demand or (op and op.may_write) or not self.reclaim(retry_bytes):
                raise self._shortage(op, args, max(asked_bytes, cost.peak_bytes if cost else 0))
            retry_bytes *= 2

    def _shortage(self, op: Op | None, args: Arguments, asked_bytes: int) -> Exception:
        if op is None:
            return self._explain("bringing back a saved tensor", asked_bytes)
        # It was stopped at one allocation, so allow for those that it hadn't reached.
        need_bytes = 2 * asked_bytes
        if op.has_many_results or "conv" in op.name:
            need_bytes += 2 * sum(
                tensor.nbytes for tensor in tensors_in(args) if self._device.is_plain(tensor)
            )
        is_avoidable = self.is_exact and op.name.startswith("convolution")
        return self._explain(op.name, need_bytes, _INEXACT_REMEDY if is_avoidable else "")

    def _explain(self, doing: str, need_bytes: int, remedy: str = "") -> Exception:
        with self._lock:  # the watchdog may be trying a failed disk again
            return explain_shortage(
                self._device, self._pool, doing, need_bytes, self._pager.is_enabled, remedy
            )

    def translate(self, error: BaseException | None) -> Exception | None:
        """Our error for an allocation that the limit refused outside any op that we ran."""
        if not isinstance(error, RuntimeError) or isinstance(error, BudgetError) or not self.is_limiting:
            return None
        if (asked_bytes := self._device.refused_bytes(error)) is None:
            return None
        return self._explain("compiled or native code", 2 * asked_bytes)
