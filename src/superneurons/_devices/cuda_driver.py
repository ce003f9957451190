"""Every call that needs a real GPU. The rest of the CUDA layer also runs against a stand-in for this."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.cuda import Event, Stream

from superneurons import _torch_private as private

_PORTABLE = 1


class AllocatorStats(NamedTuple):
    active_bytes: int
    reserved_bytes: int
    peak_reserved_bytes: int
    total_allocated_bytes: int
    cache_flushes: int
    failures: int


class CudaDriver:
    def __init__(self, device: torch.device) -> None:
        torch.cuda.init()
        self.device = device

    def stats(self) -> AllocatorStats:
        stats = torch.cuda.memory_stats_as_nested_dict(self.device)
        reserved = stats["reserved_bytes"]["all"]
        return AllocatorStats(
            stats["active_bytes"]["all"]["current"],
            reserved["current"],
            reserved["peak"],
            stats["allocated_bytes"]["all"]["allocated"],
            stats["num_alloc_retries"],
            stats["num_ooms"],
        )

    def free_and_total_bytes(self) -> tuple[int, int]:
        return torch.cuda.mem_get_info(self.device)

    @contextmanager
    def cap_reserved(self, size_bytes: int) -> Iterator[None]:
        previous = torch.cuda.get_per_process_memory_fraction(self.device)
        if torch.cuda.memory_reserved(self.device) > size_bytes:
            torch.cuda.empty_cache()
        with private.expandable_cuda_segments():
            fraction = size_bytes / self.free_and_total_bytes()[1]
            torch.cuda.set_per_process_memory_fraction(min(fraction, previous), self.device)
            try:
                yield
            finally:
                torch.cuda.set_per_process_memory_fraction(previous, self.device)

    def is_out_of_memory(self, error: RuntimeError) -> bool:
        return isinstance(error, torch.OutOfMemoryError)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def current_stream_id(self) -> int:
        return private.current_cuda_stream_id(self.device.index)

    def current_stream(self) -> Stream:
        return torch.cuda.current_stream(self.device)

    def new_stream(self) -> Stream:
        # High-priority streams come from a pool that the user's own streams rarely share.
        return Stream(self.device, priority=-1)

    def record(self, stream: Stream, *, timed: bool = False) -> Event:
        event = Event(enable_timing=timed)
        event.record(stream)
        return event

    def copy(self, target: Tensor, source: Tensor, stream: Stream) -> None:
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)

    def keep_for_stream(self, tensor: Tensor, stream: Stream) -> None:
        tensor.record_stream(stream)

    def pin(self, address: int, size_bytes: int) -> bool:
        def register() -> bool:
            torch.cuda.set_device(self.device)
            return int(torch.cuda.cudart().cudaHostRegister(address, size_bytes, _PORTABLE)) == 0

        # A failure stays pending on its thread, where the next kernel launch would raise it.
        with ThreadPoolExecutor(1) as scratch_thread:
            return scratch_thread.submit(register).result()

    def unpin(self, address: int) -> None:
        torch.cuda.synchronize(self.device)
        torch.cuda.cudart().cudaHostUnregister(address)

    def default_generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.device.index]

    def rewind(self, generator: torch.Generator, state: torch.Generator) -> None:
        if generator.device.type == "cuda" and generator.initial_seed() == state.initial_seed():
            # `set_state` would also reseed cuDNN's RNN dropout.
            generator.set_offset(state.get_offset())
        else:
            generator.set_state(state.get_state())
