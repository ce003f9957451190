"""Limits the CPU on the system's allocator. The budget is the process's resident size."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import UntypedStorage

from superneurons._backends import host_memory, reserves
from superneurons._backends.base import Device, Result
from superneurons._backends.spill_settings import SpillSettings
from superneurons._base import torch_private as private
from superneurons._base.heap import all_tensors
from superneurons._base.storages import host_bytes, unobserved
from superneurons._ops.costs import OpCost
from superneurons._ops.op import Arguments, Keywords, Op
from superneurons._tiers.base import Tier
from superneurons._tiers.disk import DiskTier
from superneurons._tiers.ranges import ALIGNMENT


class _HostWindow:
    def __init__(self, storage: UntypedStorage) -> None:
        self._storage = storage
        self._bytes = host_bytes(storage)
        is_aligned = private.address_of(storage) % ALIGNMENT == 0
        self.direct = self._bytes[: len(self._bytes) // ALIGNMENT * ALIGNMENT if is_aligned else 0]

    def read(self, offset: int, into: memoryview) -> None:
        into[:] = self._bytes[offset : offset + len(into)]

    def write(self, offset: int, data: memoryview) -> None:
        self._bytes[offset : offset + len(data)] = data


class _ShortageError(torch.OutOfMemoryError):
    """A request of `args[0]` bytes is certain to pass the budget, though the system would grant it."""


class CpuDevice(Device):
    allocator_name = "system allocator"
    also_counted = ", the interpreter"
    guess_bytes_per_second, guess_flops_per_second = 5e9, 100e9

    def __init__(self, why_no_pool: str = "") -> None:
        super().__init__(torch.device("cpu"))
        if why_no_pool:
            self.note(
                f"The native pool is off: {why_no_pool}. Steps are slower, workspaces are estimated, and "
                "weights and optimizer state can't leave memory."
            )
        self._earlier_peak_bytes = self._sampled_peak_bytes = self._entry_bytes = 0

    def total_bytes(self) -> int:
        return host_memory.total_bytes() // host_memory.local_ranks()

    def attainable_bytes(self) -> int:
        available_bytes = host_memory.available_bytes() // host_memory.local_ranks()
        return reserves.attainable_on_host(host_memory.resident_bytes(), available_bytes)

    def make_tiers(self, settings: SpillSettings) -> list[Tier]:
        if settings.folder is None:
            return []
        return [DiskTier(settings.folder, settings.disk_bytes(settings.folder), _HostWindow)]

    @contextmanager
    def _limiting(self) -> Iterator[None]:
        self._clear_for_entry()
        self._earlier_peak_bytes = host_memory.lifetime_peak_bytes()
        self._sampled_peak_bytes = 0
        self._entry_bytes = self.used_bytes()
        yield

    def _clear_for_entry(self) -> None:
        """Gives back memory that is free but still resident, which would count against the budget."""
        host_memory.trim_heap()

    def margin(self) -> reserves.Margin:
        return reserves.cpu_margin(torch.get_num_threads())

    def margin_bytes(self, budget_bytes: int) -> int:
        """Returns the margin, which is smaller in a budget that has little to spare for tensors."""
        wanted_bytes, spare_bytes = super().margin_bytes(budget_bytes), budget_bytes - self._entry_bytes
        if self.is_paging and reserves.affordable_margin_bytes(spare_bytes) < wanted_bytes:
            spare_bytes = max(spare_bytes, budget_bytes - self._bytes_beside_tensors)
        return min(wanted_bytes, reserves.affordable_margin_bytes(spare_bytes))

    @cached_property
    def _bytes_beside_tensors(self) -> int:
        """Measures what paging can't free. That takes a search, so it is done once."""
        with unobserved():
            storages = {private.storage_identity(each): each for each in filter(self.is_plain, all_tensors())}
            return self._entry_bytes - sum(each.untyped_storage().nbytes() for each in storages.values())

    def allocate(self, size_bytes: int) -> UntypedStorage:
        storage = super().allocate(size_bytes)
        if size_bytes:
            # Until its pages are touched, it would look like free room.
            touched = host_bytes(storage)[::ALIGNMENT]
            touched[:] = bytes(len(touched))
        return storage

    def used_bytes(self) -> int:
        resident_bytes = host_memory.resident_bytes()
        self._sampled_peak_bytes = max(self._sampled_peak_bytes, resident_bytes)
        return resident_bytes

    def live_bytes(self) -> int:
        return 0

    def peak_bytes(self) -> int:
        # The kernel's mark tells about this run only if this run raised it.
        kernel_peak = host_memory.lifetime_peak_bytes()
        return max(kernel_peak if kernel_peak > self._earlier_peak_bytes else 0, self._sampled_peak_bytes)

    def trim_to_fit(self, size_bytes: int) -> int:
        if (shortfall := super().trim_to_fit(size_bytes)) <= 0:
            return shortfall
        host_memory.trim_heap()
        return super().trim_to_fit(size_bytes)

    def run(self, op: Op, args: Arguments, kwargs: Keywords, cost: OpCost | None, is_timed: bool) -> Any:
        if (cost := cost or self.cost_of(op, args, kwargs)) is None:
            return op.kernel(*args, **kwargs)
        self._admit(cost.peak_bytes, cost.output_bytes if cost.runs or op.has_known_size else 0)
        return self._run_measured(op, args, kwargs, cost, is_timed)

    def attempt(self, work: Callable[[], Result], size_bytes: int, *, is_exact: bool = False) -> Result:
        if size_bytes:
            self._admit(size_bytes, size_bytes if is_exact else 0)
        return work()

    def _admit(self, likely_bytes: int, certain_bytes: int) -> None:
        """Makes room, and stops what is certain not to fit, since nothing else would."""
        self.make_room(likely_bytes)
        if self.used_bytes() + certain_bytes > self.budget_bytes:
            raise _ShortageError(certain_bytes)

    def measure(
        self, cost: OpCost, kernel: private.Kernel, args: Any, kwargs: dict[str, Any], *, is_timed: bool
    ) -> Any:
        started = time.perf_counter()
        result = kernel(*args, **kwargs)
        cost.add_timing(time.perf_counter() - started)
        return result

    def take_refusal(self, error: RuntimeError) -> int | None:
        return int(error.args[0]) if isinstance(error, _ShortageError) else None
