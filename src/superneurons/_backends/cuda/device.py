"""Limits a GPU on PyTorch's caching allocator. The budget is what that reserves.

That allocator can't ask for room. So room is made before each op, a cap stops what passes the budget, and
after a refusal all that is idle is evicted and the op runs again.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from superneurons._backends import hollow, reserves
from superneurons._backends.base import Device, Result
from superneurons._backends.cuda import allocator as cuda_allocator
from superneurons._backends.cuda import tiers as cuda_tiers
from superneurons._backends.cuda.allocator import PAGE_BYTES, AllocatorStats, ExpandableSegments
from superneurons._backends.cuda.retries import Undo, prepare_undo
from superneurons._backends.cuda.streams import ComputeStreams, holdups, record
from superneurons._backends.movers import Mover
from superneurons._backends.spill_settings import SpillSettings
from superneurons._base import torch_private as private
from superneurons._base.errors import BudgetError
from superneurons._base.sizes import format_size
from superneurons._ops.costs import TIMED_RUNS, OpCost
from superneurons._ops.op import Arguments, Keywords, Op
from superneurons._tiers.base import Tier

Meter = Callable[[], tuple[int, bool]]
"""Returns how far memory has risen since it was started, and whether the GPU waited for an allocation."""

_NOTICED_SHARE = 0.97
"""A limit below this share of the budget is told to the user."""
_MEASURED_RUNS = 2
"""A first run may also create a library's workspace, or try out its algorithms."""
_NO_LOADER_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"
_FALLBACK_NOTE = (
    "A library's workspace didn't fit and it chose another algorithm, so results may round differently "
    "from plain PyTorch's. Raise the budget to avoid that."
)


@contextmanager
def _loading_on_the_calling_thread() -> Iterator[None]:
    """Keeps `from_pretrained` from copying weights on other threads, whose requests can't page any out."""
    if _NO_LOADER_THREADS in os.environ:
        yield
        return
    os.environ[_NO_LOADER_THREADS] = "1"
    try:
        yield
    finally:
        os.environ.pop(_NO_LOADER_THREADS, None)


@contextmanager
def _keeping_the_cache_after_searches() -> Iterator[None]:
    """Keeps cuDNN from emptying the cache after each search for an algorithm, which waits for the GPU."""
    was_on = private.EMPTIES_CACHE_AFTER_SEARCH.get()
    private.EMPTIES_CACHE_AFTER_SEARCH.set(False)
    try:
        yield
    finally:
        private.EMPTIES_CACHE_AFTER_SEARCH.set(was_on)


class CudaDevice(Device):
    allocator_name = "CUDA caching allocator"
    runs_on_host = False
    guess_bytes_per_second, guess_flops_per_second = 500e9, 100e12
    streams: ComputeStreams

    def __init__(self, device: torch.device, *, may_move: bool = False, why_no_pool: str = "") -> None:
        """Opens a GPU. With `may_move`, the budget goes to whichever GPU autograd first saves a tensor on."""
        super().__init__(device)
        torch.cuda.init()
        if why_no_pool:
            self.note(
                f"The native pool is off: {why_no_pool}. Steps are slower, and less of the budget is used."
            )
        self._may_move = may_move
        self._index = device.index
        self.streams = ComputeStreams(device)
        self._segments: ExpandableSegments | None = None
        self._holding = ExitStack()
        self._users_cap_bytes = self._limit_bytes = 0
        self._sampled_peak_bytes = self._earlier_peak_bytes = 0
        self._known_refusals = self._steps_begun = 0
        self._convolved: set[tuple[int, OpCost]] = set()

    @property
    def rated_speed(self) -> float:
        # Cards differ tenfold, and their arithmetic roughly keeps step with their memory.
        card = torch.cuda.get_device_properties(self.torch_device)
        rated_bytes_per_second: float = 2e3 * card.memory_clock_rate * card.memory_bus_width / 8
        return rated_bytes_per_second / self.guess_bytes_per_second or 1

    def total_bytes(self) -> int:
        return cuda_allocator.total_bytes(self.torch_device)

    def attainable_bytes(self) -> int:
        reserved_bytes = self._stats().reserved_bytes
        free_bytes, _ = torch.cuda.mem_get_info(self.torch_device)
        has_trained, is_on_windows = self._steps_begun > 1, cuda_allocator.is_on_windows()
        return reserves.attainable_on_gpu(
            reserved_bytes, free_bytes, has_trained=has_trained, is_on_windows=is_on_windows
        )

    def make_tiers(self, settings: SpillSettings) -> list[Tier]:
        return cuda_tiers.make_tiers(settings, self.streams)

    def make_mover(self, tiers: list[Tier]) -> Mover | str:
        return cuda_tiers.make_mover(tiers, self.streams)

    # The limit

    @contextmanager
    def _limiting(self) -> Iterator[None]:
        loading = _loading_on_the_calling_thread() if self.is_paging else nullcontext()
        with self._holding, loading, _keeping_the_cache_after_searches():
            self._impose_limit()
            try:
                yield
            finally:
                self.finish_step()

    def _impose_limit(self) -> None:
        self._users_cap_bytes = cuda_allocator.cap_bytes(self.torch_device)
        self._holding.enter_context(self._holding_to_limit())
        if self._stats().reserved_bytes > self._limit_bytes:
            torch.cuda.empty_cache()
        self._sampled_peak_bytes = 0
        stats = self._stats()
        self._earlier_peak_bytes, self._known_refusals = stats.peak_reserved_bytes, stats.refusals
        self.streams.current()

    @contextmanager
    def _holding_to_limit(self) -> Iterator[None]:
        self._segments = ExpandableSegments.hold()
        with cuda_allocator.capped(self.torch_device):
            self._update_limit()
            yield

    def _set_limit(self, limit_bytes: int) -> None:
        cuda_allocator.set_cap(self.torch_device, limit_bytes - PAGE_BYTES)

    def _update_limit(self) -> None:
        """Sets the limit to as much of the budget as the card can give.

        The context and other processes may leave less than the budget. Windows wouldn't even refuse.
        """
        self._limit_bytes = min(self.budget_bytes, self.attainable_bytes(), self._users_cap_bytes)
        self._set_limit(self._limit_bytes)
        self.out_of_reach = ""
        if self._limit_bytes < _NOTICED_SHARE * self.budget_bytes:
            self.out_of_reach = (
                f"This process can get only {format_size(self._limit_bytes)} of {self.torch_device}, which "
                "is less than the budget, so steps are planned for that."
            )

    def move_to_gpu_of(self, tensor: Tensor) -> None:
        if self._may_move and tensor.is_cuda:
            self._may_move = False
            if tensor.device != self.torch_device:
                self._holding.close()
                self.torch_device, self._index = tensor.device, tensor.device.index
                self.is_plain = private.plain_tensor_test(tensor.device, hollow.identities)
                self.streams.move_to(tensor.device)
                self._impose_limit()

    def margin(self) -> reserves.Margin:
        return reserves.CACHING_ALLOCATOR_MARGIN

    def used_bytes(self) -> int:
        return self._stats().active_bytes

    def peak_bytes(self) -> int:
        # The allocator's mark tells about this run only if it moved during this run.
        mark = self._stats().peak_reserved_bytes
        return max(mark if mark != self._earlier_peak_bytes else 0, self._sampled_peak_bytes)

    def _stats(self) -> AllocatorStats:
        stats = cuda_allocator.read_stats(self.torch_device)
        self._sampled_peak_bytes = max(self._sampled_peak_bytes, stats.reserved_bytes)
        return stats

    def usable_bytes(self) -> int:
        return self._limit_bytes - self.margin_bytes(self._limit_bytes)

    # Steps and refusals

    def begin_step(self) -> None:
        if not self.streams.is_capturing():
            self._steps_begun += 1
            # Libraries take their share in the first steps, and other processes come and go.
            if self._steps_begun.bit_count() == 1 and self._evictor:
                self._update_limit()

    def finish_step(self) -> None:
        if self.streams.is_capturing():
            return
        self.streams.stopwatch.collect()
        # cuDNN swallows the refusal of a workspace, and then runs and caches another algorithm. When it
        # searches it asks for too much on purpose, and its choice rests on timings with or without us.
        if (refusals := self._stats().refusals) > self._known_refusals and not torch.backends.cudnn.benchmark:
            self.note(_FALLBACK_NOTE, is_problem=True)
        self._known_refusals = refusals

    def take_refusal(self, error: RuntimeError) -> int | None:
        refusals = self._stats().refusals
        # When no algorithm's workspace fits, cuDNN reports that it has none.
        is_cudnns = "unable to find an engine" in str(error).lower() and refusals > 0
        # On MIG and Jetson, the allocator fails to list the card's processes for its message.
        is_unworded = "NVML_SUCCESS" in str(error) and "CUDACachingAllocator" in str(error)
        if not is_cudnns and not is_unworded and not isinstance(error, torch.OutOfMemoryError):
            return None
        self._known_refusals = refusals
        if self._evictor:
            self._update_limit()
        return cuda_allocator.requested_bytes(error)

    def give_way_to_libraries(self) -> bool:
        used_bytes, reserved_bytes = self.used_bytes(), self._stats().reserved_bytes
        self._update_limit()
        self.make_room(max(self.free_bytes() + used_bytes - reserved_bytes, 0) + reserves.LIBRARY_BYTES)
        torch.cuda.empty_cache()
        return self.used_bytes() < used_bytes

    # Ops

    def run(self, op: Op, args: Arguments, kwargs: Keywords, cost: OpCost | None, is_timed: bool) -> Any:
        cost = cost or self.cost_of(op, args, kwargs)
        undo = prepare_undo(self, op, args, kwargs, cost)
        if cost is None:
            return self._retrying(partial(op.kernel, *args, **kwargs), undo)
        self.make_room(self._bytes_for_convolution(cost) if op.is_convolution else cost.peak_bytes)
        return self._retrying(partial(self._run_measured, op, args, kwargs, cost, is_timed), undo)

    def _bytes_for_convolution(self, cost: OpCost) -> int:
        if (user := (threading.get_ident(), cost)) in self._convolved:
            return cost.peak_bytes
        self._convolved.add(user)
        return max(cost.peak_bytes, reserves.first_convolution_bytes(self.usable_bytes()))

    def attempt(self, work: Callable[[], Result], size_bytes: int, *, is_exact: bool = False) -> Result:
        if size_bytes:
            self.make_room(size_bytes)
        return self._retrying(work, [])

    def _retrying(self, work: Callable[[], Result], undo: Undo | None) -> Result:
        while True:
            limit_bytes = self._limit_bytes
            try:
                return work()
            except RuntimeError as error:
                if isinstance(error, BudgetError) or (refused_bytes := self.take_refusal(error)) is None:
                    raise
                if undo is None:
                    raise
                for step in undo:
                    step()
                has_evicted = self.evictor.evict(self._bytes_to_evict_for(refused_bytes))
                if not has_evicted and self._limit_bytes <= limit_bytes:
                    raise

    def _bytes_to_evict_for(self, refused_bytes: int) -> int:
        """Returns more than there is, since nothing tells which tensors keep the allocator's holes apart."""
        return self._limit_bytes

    def measure(
        self, cost: OpCost, kernel: private.Kernel, args: Any, kwargs: dict[str, Any], *, is_timed: bool
    ) -> Any:
        is_timed = is_timed and cost.timed_runs < TIMED_RUNS
        if cost.runs >= _MEASURED_RUNS and not is_timed:
            return kernel(*args, **kwargs)
        stream, meter, ended = self.streams.current(), self._start_meter(), holdups.ended
        start = record(stream, timed=True) if is_timed else None
        started = time.perf_counter()
        result = kernel(*args, **kwargs)
        returned = time.perf_counter()
        end = record(stream, timed=True) if is_timed else None
        # A GPU with nothing queued passes the first event at once, and then waits for the launch.
        launch_seconds = returned - started if start and start.query() else 0
        cost.peak_bytes, has_paused = meter()
        if start and end and not has_paused and not holdups.any_since(ended):
            cost.timed_runs += 1
            self.streams.stopwatch.add(
                start, end, lambda seconds: cost.add_timing(max(seconds - launch_seconds, seconds / 4))
            )
        return result

    def _start_meter(self) -> Meter:
        """Starts one that gives an upper bound. The exact rise would mean resetting the user's peak."""
        before = self._stats()

        def read() -> tuple[int, bool]:
            after = self._stats()
            allocated_bytes = after.total_allocated_bytes - before.total_allocated_bytes
            rise_bytes = max(min(allocated_bytes, after.peak_active_bytes - before.active_bytes), 0)
            return rise_bytes, after.growths != before.growths

        return read
