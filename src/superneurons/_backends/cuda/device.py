"""A CUDA device. The budget is what PyTorch's caching allocator reserves."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from superneurons._backends import data_pointers, hollow
from superneurons._backends.base import Device, Reclaim
from superneurons._backends.cuda import allocator as cuda_allocator
from superneurons._backends.cuda import tiers as cuda_tiers
from superneurons._backends.cuda.allocator import (
    PAGE_BYTES,
    ROUNDING_BYTES,
    AllocatorStats,
    ExpandableSegments,
)
from superneurons._backends.cuda.arena import Arena
from superneurons._backends.cuda.streams import ComputeStreams, Stopwatch, record
from superneurons._backends.movers import Mover
from superneurons._backends.placement import Placement
from superneurons._backends.spill_settings import SpillSettings
from superneurons._base import torch_private as private
from superneurons._base.sizes import MIB, format_size
from superneurons._base.storages import as_bytes, unobserved
from superneurons._ops.costs import OpCost
from superneurons._plan.trace import Host
from superneurons._tiers.base import Tier

_FRAGMENTED_SHARE = 0.03
"""Of the budget: the holes between tensors that a step may leave."""
_MEASURED_RUNS = 2
"""A first run may also create a library's workspace, or try out its algorithms."""
_TIMED_RUNS = 3
_HASHED_WORDS = 1 << 19
_FALLBACK_NOTE = (
    "A library's workspace didn't fit and it chose another algorithm, so results may round differently "
    "from plain PyTorch's. Raise the budget to avoid that."
)


class CudaDevice(Device):
    has_holes = True
    guess_bytes_per_second = 500e9
    host = Host(25e-6, runs_ahead=True)

    def __init__(self, device: torch.device, *, may_move: bool = False) -> None:
        """With `may_move`, the budget goes to whichever GPU autograd first saves a tensor on."""
        super().__init__(device)
        torch.cuda.init()
        self._may_move = may_move
        self._has_side_streams = False
        self._index = device.index
        self._compute = ComputeStreams(device)
        self._stopwatch = Stopwatch()
        self.placement = _placement_on(device)
        self._segments: ExpandableSegments | None = None
        self._cap = ExitStack()
        self._users_cap_bytes = self._limit_bytes = 0
        self._sampled_peak_bytes = self._earlier_peak_bytes = 0
        self._known_refusals = 0
        self._flushes_seen = self._steps_begun = 0
        # Reading the allocator's figures is slow, so this bound is kept, and refreshed when it looks full.
        self._free_at_least_bytes = 0

    def describe_allocator(self) -> str:
        return "CUDA caching allocator"

    def total_bytes(self) -> int:
        return cuda_allocator.total_bytes(self.torch_device)

    def attainable_bytes(self) -> int:
        reachable_bytes = self._stats().reserved_bytes + torch.cuda.mem_get_info(self.torch_device)[0]
        # Kernels and library handles are loaded on first use, outside the allocator. Most are by now if a
        # step has ended.
        headroom_bytes = min(512 * MIB, reachable_bytes // 8)
        return reachable_bytes - (headroom_bytes // 2 if self._steps_begun > 1 else headroom_bytes)

    def make_tiers(self, settings: SpillSettings) -> list[Tier]:
        return cuda_tiers.make_tiers(settings, self._compute)

    def make_mover(self, tiers: list[Tier]) -> Mover | str:
        return cuda_tiers.make_mover(tiers)

    # The limit

    @contextmanager
    def limit(self, budget_bytes: int, reclaim: Reclaim) -> Iterator[None]:
        """The allocator's cap is only a backstop, since hitting it empties the allocator's cache."""
        self.budget_bytes = budget_bytes
        self._segments = ExpandableSegments.hold()
        with self._cap:
            self._impose_cap()
            try:
                yield
            finally:
                self.finish_step()

    def _impose_cap(self) -> None:
        self._users_cap_bytes = cuda_allocator.cap_bytes(self.torch_device)
        self._cap.enter_context(cuda_allocator.capped(self.torch_device))
        self._update_limit()
        if self._stats().reserved_bytes > self._limit_bytes:
            torch.cuda.empty_cache()
        self._sampled_peak_bytes = self._free_at_least_bytes = 0
        stats = self._stats()
        self._earlier_peak_bytes, self._flushes_seen = stats.peak_reserved_bytes, stats.flushes
        self._known_refusals = self._others_refusals()
        self._compute.current()

    def _update_limit(self) -> None:
        """The context and other processes may leave less than the budget. Windows wouldn't even refuse."""
        attainable_bytes = min(self.attainable_bytes(), self._users_cap_bytes)
        self._limit_bytes = min(self.budget_bytes, attainable_bytes)
        cuda_allocator.set_cap(self.torch_device, self._limit_bytes - PAGE_BYTES)
        self.placement.limit_bytes = self._limit_bytes - PAGE_BYTES
        self.out_of_reach = ""
        if self._limit_bytes < (1 - _FRAGMENTED_SHARE) * self.budget_bytes:
            self.out_of_reach = (
                f"This process can get only {format_size(self._limit_bytes)} of {self.torch_device}, which "
                "is less than the budget, so steps are planned for that."
            )

    def follow(self, tensor: Tensor) -> None:
        if self._may_move and tensor.is_cuda:
            self._may_move = False
            if tensor.device != self.torch_device:
                self._cap.close()
                self.torch_device, self._index = tensor.device, tensor.device.index
                self.is_plain = private.plain_tensor_test(tensor.device, hollow.identities)
                self._compute.move_to(tensor.device)
                self.placement = _placement_on(tensor.device)
                self._impose_cap()

    def margin(self) -> tuple[int, float]:
        return 2 * PAGE_BYTES + self.placement.stranded_bytes, _FRAGMENTED_SHARE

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

    # Room

    def room_bytes(self) -> int:
        usable_bytes = int(self._limit_bytes * (1 - self.placement.given_up_share))
        return usable_bytes - self.margin_bytes(self._limit_bytes)

    def shortfall_bytes(self, size_bytes: int) -> int:
        self.placement.end_request()
        # Only here, ahead of a booking. Later, a fresh figure would leave out what is booked and not taken.
        if size_bytes > self._free_at_least_bytes:
            self._free_at_least_bytes = self.free_bytes()
        return size_bytes - self._free_at_least_bytes

    def has_range(self, size_bytes: int, largest_bytes: int = 0) -> bool:
        # Looking at the blocks takes a millisecond, and a wrong guess costs no more than a flush.
        largest_bytes = largest_bytes or size_bytes
        spare_bytes = self.placement.spare_bytes_for(largest_bytes)
        is_likely = spare_bytes is not None and self.shortfall_bytes(size_bytes + spare_bytes) <= 0
        return is_likely or self.placement.has_range(size_bytes)

    def book(self, size_bytes: int) -> None:
        self._free_at_least_bytes -= size_bytes + ROUNDING_BYTES
        self.placement.book(size_bytes)

    # Steps and refusals

    def begin_step(self) -> None:
        if self.passes_through():
            return
        self._free_at_least_bytes = 0
        self._steps_begun += 1
        flushes_before, self._flushes_seen = self._flushes_seen, self._stats().flushes
        has_flushed = self._flushes_seen != flushes_before
        # Libraries take their share in the first steps, and other processes come and go.
        if has_flushed or self._steps_begun.bit_count() == 1:
            self._update_limit()
        self.placement.begin_step(has_flushed=has_flushed)

    def finish_step(self) -> None:
        if self.passes_through():
            return
        self._stopwatch.collect()
        self.placement.let_go()
        # cuDNN swallows the refusal of a workspace, and then runs and caches another algorithm.
        if (refusals := self._others_refusals()) > self._known_refusals:
            self.note(_FALLBACK_NOTE, is_problem=True)
        self._known_refusals = refusals

    def _others_refusals(self) -> int:
        return self._stats().refusals - self.placement.refusals

    def take_refusal(self, error: RuntimeError) -> int | None:
        refusals = self._others_refusals()
        # When no algorithm's workspace fits, cuDNN reports that it has none.
        is_cudnns = refusals > self._known_refusals and "unable to find an engine" in str(error).lower()
        if not is_cudnns and not isinstance(error, torch.OutOfMemoryError):
            return None
        self._known_refusals = refusals if is_cudnns else min(self._known_refusals + 1, refusals)
        self.placement.let_go()
        self._update_limit()
        self._free_at_least_bytes = 0
        return cuda_allocator.requested_bytes(error)

    # Ops

    def measure(
        self, cost: OpCost, kernel: private.Kernel, args: Any, kwargs: dict[str, Any], *, is_timed: bool
    ) -> Any:
        is_timed = is_timed and cost.timed_runs < _TIMED_RUNS
        if cost.runs >= _MEASURED_RUNS and not is_timed:
            return kernel(*args, **kwargs)
        stream, before = self._compute.current(), self._stats()
        start = record(stream, timed=True) if is_timed else None
        started = time.perf_counter()
        result = kernel(*args, **kwargs)
        end = record(stream, timed=True) if is_timed else None
        # A GPU with nothing queued passes the first event at once, and then waits for the launch.
        launch_seconds = time.perf_counter() - started if start and start.query() else 0
        after = self._stats()
        # The GPU idles while the host maps memory, and that isn't the op's time.
        if start and end and after.growths == before.growths:
            cost.timed_runs += 1
            self._stopwatch.add(
                start, end, lambda seconds: cost.add_timing(max(seconds - launch_seconds, seconds / 4))
            )
        cost.peak_bytes = _rise_bytes(before, after, 0)
        return result

    def start_meter(self) -> Callable[[int], int]:
        before = self._stats()
        return lambda seen_bytes: _rise_bytes(before, self._stats(), seen_bytes)

    def relocate(self, storage: UntypedStorage, place: UntypedStorage) -> None:
        if data_pointers.owns_alone(storage):
            self.share(storage)
            with unobserved():
                as_bytes(place).copy_(as_bytes(storage))
            data_pointers.exchange(storage, place)

    def fingerprint(self, storage: UntypedStorage) -> int:
        """Each piece's words are weighted at random and summed, so that only the sums cross the link."""
        with unobserved():
            data = as_bytes(storage)
            whole_words = len(data) // 4 * 4
            pieces = [*data[:whole_words].view(torch.int32).split(_HASHED_WORDS), data[whole_words:]]
            generator = torch.Generator(data.device).manual_seed(0)
            weights = torch.randint(
                1 << 62, (max(len(pieces[0]), 4),), generator=generator, device=data.device
            )
            weights.mul_(2).add_(1)
            sums = torch.stack([(piece * weights[: len(piece)]).sum() for piece in pieces])
            return hash((len(data), *sums.tolist())) & sys.maxsize

    def default_generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.torch_device.index]

    def rewind(self, generator: torch.Generator, state: torch.Generator) -> None:
        # Setting a generator's state or offset makes it reseed cuDNN's RNN dropout. So the state is set
        # through another generator that shares it.
        is_cuda = generator.device.type == "cuda"
        super().rewind(generator.graphsafe_get_state() if is_cuda else generator, state)

    def passes_through(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def is_at_home(self) -> bool:
        stream = private.current_cuda_stream_id(self._index)
        # The default stream, whose number is zero, can't be captured.
        return stream == self._compute.home_id and not (stream and self.passes_through())

    def has_one_stream(self) -> bool:
        return not self._has_side_streams

    def note_side_use(self, tensors: list[Tensor]) -> None:
        self._has_side_streams = True
        self._compute.note_use(tensor.untyped_storage() for tensor in tensors if self.is_plain(tensor))

    def note_unseen_use(self, storage: UntypedStorage) -> None:
        self._compute.note_use_anywhere(storage)

    def share(self, storage: UntypedStorage) -> None:
        if self._has_side_streams or private.current_cuda_stream_id(self._index) != self._compute.home_id:
            self._has_side_streams = True
            self._compute.share(storage)


def _placement_on(device: torch.device) -> Placement:
    return Arena(device) if cuda_allocator.is_native() else Placement()


def _rise_bytes(before: AllocatorStats, after: AllocatorStats, seen_bytes: int) -> int:
    """An upper bound. The exact figure would mean resetting the peak, which is the user's."""
    allocated_bytes = after.total_allocated_bytes - before.total_allocated_bytes - seen_bytes
    return max(min(allocated_bytes, after.peak_active_bytes - before.active_bytes), 0)
