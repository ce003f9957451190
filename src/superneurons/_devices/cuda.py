"""A CUDA device. The budget is what PyTorch's caching allocator reserves."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import UntypedStorage

from superneurons import _torch_private as private
from superneurons._devices import host_memory
from superneurons._devices.base import Device, OpCost, Reclaim, SpillSettings
from superneurons._devices.cuda_driver import AllocatorStats, CudaDriver
from superneurons._devices.cuda_paging import PointerMover
from superneurons._devices.cuda_streams import ComputeStreams, DeviceWindow, Stopwatch, StreamCopier
from superneurons._devices.movers import Mover
from superneurons._sizes import MIB
from superneurons._tiers.base import Tier
from superneurons._tiers.disk import DiskTier
from superneurons._tiers.pinned import PinnedTier

_SEGMENT_BYTES = 20 * MIB
"""The allocator checks its cap before rounding a request up to its segments."""
_ROUNDING_BYTES = 512
_TIMED_RUNS = 3
_FALLBACK_NOTE = (
    "A library's workspace didn't fit and it chose another algorithm, so results may round differently "
    "from plain PyTorch's. Raise the budget to avoid that."
)


class CudaDevice(Device):
    pages_by_default = False
    guess_bytes_per_second = 500e9

    def __init__(self, driver: CudaDriver) -> None:
        super().__init__(driver.device)
        self._driver = driver
        self._compute = ComputeStreams(driver)
        self._stopwatch = Stopwatch()
        self._fragmentation_percent = 4
        self._at_entry = self._at_last_step = driver.stats()
        self._sampled_peak_bytes = 0
        # Reading the allocator's figures is slow, so this bound is kept, and refreshed when it looks full.
        self._free_at_least_bytes = 0

    def describe_allocator(self) -> str:
        return "CUDA caching allocator"

    def total_bytes(self) -> int:
        return self._driver.free_and_total_bytes()[1]

    def attainable_bytes(self) -> int:
        # Kernels and library handles are loaded on first use, outside the allocator.
        free_bytes = self._driver.free_and_total_bytes()[0]
        return self._stats().reserved_bytes + free_bytes - min(512 * MIB, free_bytes // 8)

    def make_tiers(self, settings: SpillSettings) -> list[Tier]:
        host_limit_bytes = settings.host_limit_bytes
        if host_limit_bytes is None:
            host_limit_bytes = host_memory.available_bytes() // 2 // host_memory.local_ranks()
        tiers: list[Tier] = [PinnedTier(StreamCopier(self._driver, self._compute), host_limit_bytes)]
        if settings.folder is not None:
            open_window = partial(DeviceWindow, self._driver, self._compute, self._driver.new_stream())
            tiers.append(
                DiskTier(
                    settings.folder,
                    settings.disk_bytes(settings.folder),
                    open_window,
                    staging_bytes=16 * MIB,
                    shares_cores_with_compute=False,
                )
            )
        return tiers

    def make_mover(self, tiers: list[Tier]) -> Mover | str:
        if not private.CAN_SWAP_MEMORY:
            return "on CUDA it needs torch 2.13 or later"
        if not tiers or not isinstance(tiers[0], PinnedTier):
            return "it needs a host_limit above zero"
        return PointerMover(tiers[0])

    @contextmanager
    def limit(self, budget_bytes: int, reclaim: Reclaim) -> Iterator[None]:
        """The allocator's cap is only a backstop, since hitting it empties the allocator's cache."""
        self.budget_bytes = budget_bytes
        with self._driver.cap_reserved(max(budget_bytes - _SEGMENT_BYTES, 0)):
            self._sampled_peak_bytes = self._free_at_least_bytes = 0
            self._at_entry = self._at_last_step = self._stats()
            yield

    def margin(self) -> tuple[int, float]:
        return 2 * _SEGMENT_BYTES, self._fragmentation_percent / 100

    def used_bytes(self) -> int:
        return self._stats().active_bytes

    def peak_bytes(self) -> int:
        # The allocator's mark tells about this run only if it moved during this run.
        mark = self._stats().peak_reserved_bytes
        return max(mark if mark != self._at_entry.peak_reserved_bytes else 0, self._sampled_peak_bytes)

    def free_bytes(self) -> int:
        self._free_at_least_bytes = super().free_bytes()
        return self._free_at_least_bytes

    def shortfall_bytes(self, size_bytes: int) -> int:
        if size_bytes > self._free_at_least_bytes:
            self.free_bytes()
        shortfall = size_bytes - self._free_at_least_bytes
        self._free_at_least_bytes -= size_bytes + _ROUNDING_BYTES
        return shortfall

    def measure(self, cost: OpCost, kernel: private.Kernel, args: Any, kwargs: dict[str, Any]) -> Any:
        if cost.runs >= _TIMED_RUNS:
            return kernel(*args, **kwargs)
        stream, before = self._compute.current(), self._stats()
        start = self._driver.record(stream, timed=True)
        result = kernel(*args, **kwargs)
        self._stopwatch.add(start, self._driver.record(stream, timed=True), cost.add_timing)
        after = self._stats()
        # An upper bound. The exact figure would mean resetting the peak, which is the user's.
        cost.peak_bytes = after.total_allocated_bytes - before.total_allocated_bytes
        if after.failures > before.failures:
            self.note(_FALLBACK_NOTE, is_problem=True)
        return result

    def refused_bytes(self, error: RuntimeError) -> int | None:
        return 0 if self._driver.is_out_of_memory(error) else None

    def default_generator(self) -> torch.Generator:
        return self._driver.default_generator()

    def rewind(self, generator: torch.Generator, state: torch.Generator) -> None:
        self._driver.rewind(generator, state)

    def passes_through(self) -> bool:
        if self._driver.is_capturing():
            return True
        self._compute.current()
        return False

    def share(self, storage: UntypedStorage) -> None:
        self._compute.share(storage)

    def finish_step(self) -> None:
        self._stopwatch.collect()
        stats = self._stats()
        if stats.cache_flushes > self._at_last_step.cache_flushes:
            self._fragmentation_percent = min(self._fragmentation_percent + 1, 12)
        self._at_last_step = stats

    def _stats(self) -> AllocatorStats:
        stats = self._driver.stats()
        self._sampled_peak_bytes = max(self._sampled_peak_bytes, stats.reserved_bytes)
        return stats
