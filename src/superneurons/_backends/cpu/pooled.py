"""Limits the CPU on the native heap pool, which measures each op exactly and calls back for room."""

import re
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, ClassVar, NamedTuple

import torch

from superneurons._backends.base import CallsBack, Device, Result
from superneurons._backends.cpu import _pool
from superneurons._backends.cpu import paging as cpu_paging
from superneurons._backends.cpu.device import CpuDevice
from superneurons._backends.movers import Mover
from superneurons._base import refusals
from superneurons._base import torch_private as private
from superneurons._base.pause import Pause
from superneurons._base.sizes import MIB
from superneurons._base.timesheet import Booking
from superneurons._ops.costs import OpCost
from superneurons._tiers.base import Tier
from superneurons._tiers.disk import DiskTier

_HEADROOM_BETWEEN_STEPS_BYTES = 64 * MIB
"""It is left for loaders, loggers and NumPy, which may grow faster than the pool's watchdog can evict."""

_FAILED_ALLOCATION = re.compile("alloc|memory|primitive")  # the last is how oneDNN puts it


class CpuPoolCounts(NamedTuple):
    live_bytes: int
    cached_bytes: int
    stitched_bytes: int
    faulted_bytes: int
    resident_bytes: int
    peak_resident_bytes: int
    building_nanoseconds: int


def pool_counts() -> CpuPoolCounts:
    return CpuPoolCounts(*_pool.counts())


@cache
def attach_pool() -> bool:
    """Returns whether PyTorch's allocations really reach the pool.

    Some builds bring an allocator of their own.
    """
    if not _pool.attach():
        return False
    if not _pool.start(1 << 60, 1 << 60, lambda size_bytes, is_needed: 0):
        return pool_counts().resident_bytes > 0  # already running
    try:
        before = pool_counts().live_bytes
        probe = torch.UntypedStorage(1 << 16)
        return pool_counts().live_bytes - before >= probe.nbytes()
    finally:
        _pool.pause()
        _pool.stop()


def _stop_pool(_: object, stop: Callable[[], None] = _pool.stop) -> None:
    """Stops the pool. It may run at exit, when this module's names have been cleared."""
    stop()


class PooledCpuDevice(CallsBack, CpuDevice):
    allocator_name = "native pool"
    _last_entered: ClassVar["weakref.ref[PooledCpuDevice] | None"] = None
    """The pool keeps its free pages while this device lives, because faulting them in again is slow."""

    def __init__(self) -> None:
        super().__init__()
        self._margin_bytes = 0
        self._measuring_thread = self._rise_to_refusal_bytes = 0
        self._evicting_seconds = 0.0

    def make_mover(self, tiers: list[Tier]) -> Mover | str:
        if reason := cpu_paging.why_unsupported():
            return reason
        if not tiers or not isinstance(tiers[0], DiskTier):
            return "it needs a spill_dir and a disk_limit above zero"
        return cpu_paging.FileMover(tiers[0])

    @contextmanager
    def _limiting(self) -> Iterator[None]:
        reclaim, owner = self.evictor.reclaim, threading.get_ident()

        pause = Pause()

        def timed_reclaim(size_bytes: int, is_needed: bool) -> bool:
            is_urgent = is_needed and size_bytes > self._margin_bytes // 2
            # Near the floor every small request asks, and mostly in vain.
            if is_needed and not is_urgent and not pause.is_over():
                return False
            started = time.perf_counter()
            has_freed = reclaim(size_bytes, is_needed)
            if is_needed and not has_freed:
                pause.after_failure(started)
            if threading.get_ident() == self._measuring_thread:
                self._evicting_seconds += time.perf_counter() - started
            if is_urgent and not has_freed and threading.get_ident() == owner:
                refusals.announce_allocation(sys._getframe().f_back, self.budget_bytes, size_bytes)
            return has_freed

        private.never_compile(timed_reclaim)
        with super()._limiting():
            self._margin_bytes = self.margin_bytes(self.budget_bytes)
            if not _pool.start(*self._evict_and_refuse_lines(), timed_reclaim):
                raise RuntimeError("The native pool couldn't start its thread or read /proc/self/statm.")
            try:
                # The reference that this replaces will never call back.
                PooledCpuDevice._last_entered = weakref.ref(self, _stop_pool)
                yield
            finally:
                _pool.pause()

    def _clear_for_entry(self) -> None:
        last = self._last_entered() if self._last_entered else None
        if last and last.budget_bytes > self.budget_bytes:
            _pool.stop()
        # What a trim returns, the next step faults in again. So a run that goes on trims only if it must.
        if last is not self or self.free_bytes() < 0:
            super()._clear_for_entry()

    def _evict_and_refuse_lines(self) -> tuple[int, int]:
        return self.budget_bytes - self._margin_bytes, self.budget_bytes - self._margin_bytes // 2

    def used_bytes(self) -> int:
        counts = pool_counts()
        return counts.resident_bytes - counts.cached_bytes if counts.resident_bytes else super().used_bytes()

    def live_bytes(self) -> int:
        return self.used_bytes()

    def usable_bytes(self) -> int:
        return self.budget_bytes - self._margin_bytes

    trim_to_fit = Device.trim_to_fit

    def allocate(self, size_bytes: int) -> torch.UntypedStorage:
        with Booking("excluded"):  # The pool times this itself.
            return Device.allocate(self, size_bytes)

    def allocator_seconds(self) -> float:
        return pool_counts().building_nanoseconds / 1e9

    def peak_bytes(self) -> int:
        return max(super().peak_bytes(), pool_counts().peak_resident_bytes)

    def attempt(self, work: Callable[[], Result], size_bytes: int, *, is_exact: bool = False) -> Result:
        return work()

    def measure(
        self, cost: OpCost, kernel: private.Kernel, args: Any, kwargs: dict[str, Any], *, is_timed: bool
    ) -> Any:
        self._measuring_thread = threading.get_ident()
        self._evicting_seconds = 0.0
        _pool.take_rise()
        started = time.perf_counter()
        try:
            result = kernel(*args, **kwargs)
        except RuntimeError:
            self._rise_to_refusal_bytes = _pool.take_rise()
            raise
        cost.add_timing(time.perf_counter() - started - self._evicting_seconds)
        cost.peak_bytes, cost.timed_runs = _pool.take_rise(), cost.timed_runs + 1
        return result

    def take_refusal(self, error: RuntimeError) -> int | None:
        refusal = _pool.take_refusal()
        rise_bytes, self._rise_to_refusal_bytes = self._rise_to_refusal_bytes, 0
        if refusal is None or not _FAILED_ALLOCATION.search(str(error)):
            return None
        return refusal + rise_bytes

    def make_room(self, size_bytes: int) -> None:
        """Makes room for pages that come from a file, which the pool's cache can't supply."""
        super().make_room(size_bytes)
        _pool.leave_headroom(size_bytes)

    def finish_step(self) -> None:
        _pool.leave_headroom(_HEADROOM_BETWEEN_STEPS_BYTES)
