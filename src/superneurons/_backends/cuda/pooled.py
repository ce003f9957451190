"""Limits a GPU on the native pool, which calls back for room and then places each request itself."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import ClassVar

import torch
from torch import UntypedStorage

from superneurons._backends import reserves, storage_impl
from superneurons._backends.base import CallsBack
from superneurons._backends.cuda import _pool, takeover
from superneurons._backends.cuda.advice import Adviser
from superneurons._backends.cuda.blas import BlasWorkspaces
from superneurons._backends.cuda.clearing import ArenaClearing
from superneurons._backends.cuda.device import CudaDevice, Meter
from superneurons._backends.cuda.offsets import NEVER
from superneurons._backends.cuda.takeover import GpuPoolCounts, lent_storages, pool_counts
from superneurons._backends.evictor import Evictor
from superneurons._base import torch_private as private
from superneurons._base.sizes import MIB
from superneurons._ops.costs import OpCost
from superneurons._ops.op import Arguments, Keywords, Op

_PAGE_BYTES = 2 * MIB
_TINY_BYTES = 32 << 10
"""It has the same value as in pool.h."""
_MAPPINGS_PER_BUDGET, _MOST_MAPPING_BYTES = 512, 32 * MIB


def _mapping_bytes(limit_bytes: int) -> int:
    pages = limit_bytes // _MAPPINGS_PER_BUDGET // _PAGE_BYTES
    return min(max(pages, 1) * _PAGE_BYTES, _MOST_MAPPING_BYTES)


def _stop_pool(index: int, _: object, stop: Callable[[int], None] = _pool.stop) -> None:
    """Stops a GPU's pool. It may run at exit, when this module's names have been cleared."""
    stop(index)


class PooledCudaDevice(CallsBack, CudaDevice):
    allocator_name = "native pool"
    _last_entered: ClassVar["dict[int, weakref.ref[PooledCudaDevice]]"] = {}
    """A GPU's pool serves requests while this device lives, so code between entries reuses its memory."""

    def __init__(self, device: torch.device, *, may_move: bool = False) -> None:
        super().__init__(device, may_move=may_move)
        self._adviser_of = cache(Adviser)
        self._stranded_bytes = 0
        self._has_flushed, self._flushed_steps = False, 0
        self._private_segments: tuple[int, list[range]] = 0, []
        """They are as they were when PyTorch's allocator had reserved so much."""
        self._blas = BlasWorkspaces()

    def _counts(self) -> GpuPoolCounts:
        return pool_counts(self._index)

    # The limit

    @contextmanager
    def _holding_to_limit(self) -> Iterator[None]:
        index = self._index
        if reason := takeover.why_no_pool(self.torch_device):
            raise RuntimeError(f"Training moved to cuda:{index}, but {reason}. Pass that GPU as device.")
        try:
            # The reference that this replaces will never call back.
            self._last_entered[index] = weakref.ref(self, partial(_stop_pool, index))
            _pool.start(index, self._on_request)
            self._update_limit()
            self._take_over_their_cache()
            yield
        finally:
            _pool.pause(index)
            self._blas.free_placeholder()

    def _set_limit(self, limit_bytes: int) -> None:
        spare_bytes = reserves.tiny_block_bytes(limit_bytes)
        _pool.set_limit(self._index, limit_bytes, spare_bytes, _mapping_bytes(limit_bytes))

    def _take_over_their_cache(self) -> bool:
        """Frees what PyTorch's allocator has cached, which nothing would use. Returns whether any was."""
        before = self._counts()
        if before.their_reserved_bytes - before.their_live_bytes <= self._stranded_bytes:
            self._stranded_bytes = before.their_reserved_bytes - before.their_live_bytes
            return False
        _pool.empty_theirs()
        after = self._counts()
        self._stranded_bytes = after.their_reserved_bytes - after.their_live_bytes
        return after.their_reserved_bytes < before.their_reserved_bytes

    def margin(self) -> reserves.Margin:
        return reserves.gpu_pool_margin(self._stranded_bytes)

    def used_bytes(self) -> int:
        counts = self._counts()
        return counts.live_bytes + counts.their_live_bytes

    # Requests

    def _on_request(self, size_bytes: int, is_in_pool: bool) -> bool:
        """Takes one step toward a place for a request, and returns whether there was one to take."""
        if (evictor := self._evictor) is None:
            return False  # The budget has ended on another thread.
        with evictor.inside_request():
            if self._take_over_their_cache():
                return True
            counts, spare_bytes = self._counts(), reserves.tiny_block_bytes(self._limit_bytes)
            if is_in_pool and counts.allowance_bytes >= spare_bytes + _PAGE_BYTES:
                self._update_limit()  # The driver has refused memory that the budget allows.
            if is_in_pool and size_bytes < _TINY_BYTES:
                if self._give_up_a_mapping(evictor):
                    return True
                size_bytes = _TINY_BYTES  # For less, `has_place` wouldn't look in the arena.
                if _pool.has_place(self._index, size_bytes):
                    return False  # It has to go to the arena after all.
            lacking_bytes = size_bytes - self.free_bytes()
            if lacking_bytes > 0 and evictor.reclaim(lacking_bytes):
                return True
            if is_in_pool and counts.hole_bytes >= size_bytes and self._clear_range(size_bytes, evictor):
                return True
            if self._flush_for(size_bytes, spare_bytes) or evictor.reclaim(size_bytes):
                return True
            limit_bytes = self._limit_bytes
            self._update_limit()  # Another process may have ended.
            return self._limit_bytes > limit_bytes or self._blas.free_placeholder()

    def _clear_range(self, size_bytes: int, evictor: Evictor) -> bool:
        self._adviser_of(self._index).clearings += 1
        return evictor.clear_range(ArenaClearing(size_bytes, partial(_pool.layout, self._index), self._move))

    def _give_up_a_mapping(self, evictor: Evictor) -> bool:
        """Shortens the arena, so that the heap of small blocks can grow. That waits for the GPU."""
        size_bytes, mapped_bytes = 2 * _mapping_bytes(self._limit_bytes), self._counts().mapped_bytes
        layout = partial(_pool.layout, self._index)
        if evictor.clear_range(ArenaClearing(size_bytes, layout, self._move, is_highest=True)):
            _pool.shrink(self._index, 1, False)
        return self._counts().mapped_bytes < mapped_bytes

    def _move(self, storage: UntypedStorage, begin: int, end: int) -> bool:
        self.streams.share(storage)
        return _pool.move(self._index, storage_impl.data_pointer_address(storage), begin, end)

    def _flush_for(self, size_bytes: int, spare_bytes: int) -> bool:
        """Unmaps the scattered free memory if it would do as one range. That waits for the GPU."""
        counts = self._counts()
        usable_bytes = _pool.idle_bytes(self._index) + min(counts.allowance_bytes - spare_bytes, 0)
        if usable_bytes >= size_bytes + _PAGE_BYTES:
            _pool.shrink(self._index, counts.mapped_bytes, True)
            self._has_flushed = True
        return self._counts().mapped_bytes < counts.mapped_bytes

    def allocate_if_free(self, size_bytes: int) -> UntypedStorage | None:
        """Clears a range if need be, so that the order of requests doesn't depend on their places."""
        if _pool.has_place(self._index, size_bytes) or self._clear_range(size_bytes, self.evictor):
            return super().allocate_if_free(size_bytes)
        return None

    def _bytes_to_evict_for(self, refused_bytes: int) -> int:
        return refused_bytes

    def give_way_to_libraries(self) -> bool:
        self._has_flushed = True
        return super().give_way_to_libraries()

    def is_in_private_pool(self, storage: UntypedStorage) -> bool:
        return any(storage_impl.peek_at_address(storage) in each for each in self._private_ranges())

    def _private_ranges(self) -> list[range]:
        if (reserved_bytes := self._counts().their_reserved_bytes) != self._private_segments[0]:
            segments = (each for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"]))
            ranges = [range(each["address"], each["address"] + each["total_size"]) for each in segments]
            self._private_segments = reserved_bytes, ranges
        return self._private_segments[1]

    # Steps and ops

    def begin_step(self) -> None:
        super().begin_step()
        if self._evictor and not self.streams.is_capturing():
            if self._has_flushed:
                self._close_gaps()
            self._adviser_of(self._index).begin_step(self._compact)

    def _close_gaps(self) -> None:
        """Joins the pieces that a flush has left the arena in, or each later step would flush too.

        Where steps flush all the same, it is tried ever more rarely.
        """
        self._has_flushed, self._flushed_steps = False, self._flushed_steps + 1
        if self._flushed_steps.bit_count() == 1:
            self._compact()
            while _pool.close_gaps(self._index):
                self._compact()

    def _compact(self) -> None:
        self.evictor.compact(
            lambda storage: self._move(storage, storage_impl.peek_at_address(storage), NEVER)
        )

    def run(self, op: Op, args: Arguments, kwargs: Keywords, cost: OpCost | None, is_timed: bool) -> object:
        if op.is_product and self.is_plain(args[0]):
            if self._blas.has_stale_ones(self._index, self._steps_begun):
                self._blas.free_all()
                self.blas_threads.clear()
            self._blas.prepare(self._index, self._steps_begun, self.allocate_if_free)
        return super().run(op, args, kwargs, cost, is_timed)

    def lend_address(self, storage: UntypedStorage) -> None:
        lent_storages.add(storage)
        if self.streams.is_capturing():
            self._blas.may_be_captured = True

    def _start_meter(self) -> Meter:
        pauses = self._counts().pauses
        _pool.take_rise(self._index)
        return lambda: (_pool.take_rise(self._index), self._counts().pauses != pauses)


private.never_compile(PooledCudaDevice._on_request)
