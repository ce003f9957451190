"""Keeps a free range in the caching allocator for each large request, so that it never has to flush.

A request that fits no single free block makes the allocator reserve the whole of it anew. If that would pass
the cap, the allocator waits for the GPU, gives back every free page and maps them again. That is a flush, and
it takes a good part of a step. Four things prevent it, however many bytes are free in scattered holes:

- Once memory is short, all of the room is mapped as one range, the arena.
- Fences cut the arena into slots of the step's largest request. The allocator takes the smallest hole that
  fits, so lesser requests fill one slot before they open the next, and the largest ones pack without gaps.
- Before a request that has no hole, saved tensors are moved out of the range that is cheapest to clear.
- If tensors that can't be moved have once prevented that, as autocast's copies of the weights do, the slots
  for the largest requests are kept empty from the start of each step.
"""

import heapq
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain

import torch
from torch import UntypedStorage

from superneurons._backends.cuda.allocator import PAGE_BYTES, ROUNDING_BYTES, Layout
from superneurons._backends.cuda.blocks import Block, cheapest_range
from superneurons._backends.placement import Placement, Places
from superneurons._base import torch_private as private
from superneurons._base.sizes import MIB
from superneurons._plan.step import LARGE_SHARE

_SMALL_BYTES = MIB
"""Requests up to this size come from a pool of their own."""
_FENCE_BYTES = _SMALL_BYTES + ROUNDING_BYTES
_MAX_SLOTS = 12
"""With room for more of the largest request than this, it finds a hole without help."""
_MAX_FENCES = 64
_MAX_SPARE_SLOTS = 2
"""Large requests of several sizes fill slots only in part."""
_GIVEN_UP_SHARE, _MAX_GIVEN_UP_SHARE = 0.06, 0.36
"""Ordinary segments can't be joined, so there each step that flushes leaves the next ones less room."""
_SURE_VACATINGS = 8
_SPARE_REQUESTS = 8
_COUNTED_HOLES = 16
_LEAVING_COST = 4
"""Per byte, against a move: compute has to wait for the copy that is under way."""


def _rounded(size_bytes: int) -> int:
    return -(-size_bytes // ROUNDING_BYTES) * ROUNDING_BYTES


class Arena(Placement):
    """The large blocks of the stream that steps begin on."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = private.current_cuda_stream_id(device.index)
        self._is_expandable = self._is_laid_out = self._is_roomy = False
        self._layouts = self._layout_bytes = 0
        self._fences: dict[int, UntypedStorage] = {}
        self._kept_slots: list[UntypedStorage] = []
        self._plugs: list[UntypedStorage] = []
        """In the holes that the latest request was to pass over."""
        self._slot_bytes = 0
        """Of this step's fences, if it is a planned one and has yet to fail."""
        self._lacks_slots = False
        """Whether state lay in their way. Each large request is then given a range with the next in mind."""
        self._calm_steps, self._needed_calm_steps = -1, 1
        """Steps in a row without a flush, in which only large requests needed a range cleared."""
        self._failed_steps = 0
        """Planned steps in which a range couldn't be cleared. Each has one more slot kept empty."""
        self._most_elsewhere_bytes = 0
        """The most that small blocks, other streams and private pools have been seen to reserve."""
        self._growth_bytes = self._widest_bytes = 0
        self._holes: list[int] = []
        """The largest at the last survey, with what the allocator may still grow by as one of them."""
        self._booked_bytes = 0
        """Since then."""

    # Knowing the holes

    def book(self, size_bytes: int) -> None:
        if size_bytes > _SMALL_BYTES:
            self._booked_bytes += size_bytes + ROUNDING_BYTES

    def surely_fits(self, size_bytes: int) -> bool:
        """Wherever the booked requests went, they can't have spoiled every hole that was large enough."""
        if size_bytes <= _SMALL_BYTES:
            return True
        spare_bytes = 0
        for hole_bytes in self._holes:
            if hole_bytes < size_bytes:
                break
            spare_bytes += hole_bytes - size_bytes
            if spare_bytes >= self._booked_bytes:
                return True
        return False

    def spare_bytes_for(self, size_bytes: int) -> int | None:
        if self._is_large(size_bytes) or not self._slot_bytes:
            return None
        # A planned step allocates like the last, so if that one found its holes, this one will.
        if self._calm_steps >= self._needed_calm_steps:
            return size_bytes
        return _SPARE_REQUESTS * size_bytes if 2 * size_bytes <= self._widest_bytes else None

    def has_range(self, size_bytes: int) -> bool:
        if private.current_cuda_stream_id(self._device.index) != self._stream:
            return True
        if self._lacks_slots and self._is_large(size_bytes):
            return False  # Any hole might be one that spoils the ranges for the next.
        if self.surely_fits(size_bytes):
            return True
        self._survey()
        return self.surely_fits(size_bytes)

    def _survey(self) -> Layout:
        layout = Layout(self._device, self._stream)
        self._is_expandable |= layout.is_expandable
        self._most_elsewhere_bytes = max(self._most_elsewhere_bytes, layout.elsewhere_bytes)
        left_bytes = min(self._most_elsewhere_bytes // 4, self.limit_bytes // 64) + PAGE_BYTES
        self._growth_bytes = self.limit_bytes - layout.ours_bytes - self._most_elsewhere_bytes - left_bytes
        self._holes = heapq.nlargest(_COUNTED_HOLES, [*layout.holes, self._growth_bytes])
        self._widest_bytes, self._booked_bytes = self._holes[0], 0
        return layout

    def _allocate(self, size_bytes: int) -> UntypedStorage:
        return UntypedStorage(size_bytes, device=self._device)

    @contextmanager
    def _rearranging(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            self.refusals += 1
        finally:
            self._holes = []

    # Laying out

    def begin_step(self, *, has_flushed: bool) -> None:
        self._holes = []  # what ran between steps wasn't booked
        self.has_flushed = has_flushed
        if has_flushed and self._calm_steps >= self._needed_calm_steps:
            self._needed_calm_steps *= 4
        self._calm_steps = 0 if has_flushed else self._calm_steps + 1
        if has_flushed:
            self._is_laid_out = False
            if not self._is_expandable:
                self.given_up_share = min(self.given_up_share + _GIVEN_UP_SHARE, _MAX_GIVEN_UP_SHARE)

    def expect_shortage(self, vacate: Callable[[int], object]) -> None:
        """Trades the scattered free pages for one range. It waits for the GPU, as a flush does."""
        if self._is_laid_out:
            return
        self.let_go()
        self._stream = private.current_cuda_stream_id(self._device.index)
        self._is_laid_out = True
        with self._rearranging():
            self._survey()  # for what the other pools hold now
            # An ordinary segment can't be given back in part, so one lasting tensor would pin it all.
            if self._is_expandable:
                self._layouts += 1
                # Where that doesn't end the flushes, it is only one more cost.
                if self._layouts <= _SURE_VACATINGS or self._layouts.bit_count() == 1:
                    vacate(_SMALL_BYTES)
                torch.cuda.empty_cache()
                self.stranded_bytes = sum(size for size in self._survey().holes if size < 2 * PAGE_BYTES)
                self._layout_bytes = self._growth_bytes
                if self._growth_bytes > PAGE_BYTES:
                    self._allocate(self._growth_bytes // PAGE_BYTES * PAGE_BYTES)

    def expect_largest(self, size_bytes: int, count: int, *, pages: bool) -> int:
        self.let_go()
        self._slot_bytes = _rounded(size_bytes)
        holes = [hole_bytes for hole_bytes in self._survey().holes if hole_bytes > _SMALL_BYTES]
        self._is_roomy = sum(holes) > _MAX_SLOTS * self._slot_bytes and not self._failed_steps
        if self._is_expandable and self._slot_bytes > PAGE_BYTES and not self._is_roomy:
            with self._rearranging():
                slots = self._cut_slots(holes)
                self._lacks_slots = len(slots) < count
                # A plan that pages has a use for all of the memory in between.
                if self._failed_steps and not pages:
                    self._kept_slots = slots[: count + min(self._failed_steps, _MAX_SPARE_SLOTS)]
        return len(self._kept_slots) * self._slot_bytes

    def _cut_slots(self, holes: list[int]) -> list[UntypedStorage]:
        # The allocator chooses where a request goes, so it is left with one hole at a time. Plugged from the
        # largest down, each plug has only its own hole to go to.
        plugs = [self._allocate(size_bytes) for size_bytes in sorted(holes, reverse=True)]
        pitch_bytes = self._slot_bytes + _FENCE_BYTES
        slots: list[UntypedStorage] = []
        while plugs and len(slots) < _MAX_FENCES and plugs[0].nbytes() > pitch_bytes + _FENCE_BYTES:
            hole_bytes = plugs.pop(0).nbytes()
            count = min((hole_bytes - _FENCE_BYTES) // pitch_bytes, _MAX_FENCES)
            plugs.append(self._allocate(hole_bytes - count * pitch_bytes))
            for _ in range(count):
                fence = self._allocate(_FENCE_BYTES)
                self._fences[private.address_of(fence)] = fence
                slots.append(self._allocate(self._slot_bytes))
        return slots

    def expect_request(self, size_bytes: int) -> None:
        """Kept slots open one at a time, so that lesser requests share one and leave the others whole."""
        self.end_request()
        if self._kept_slots and self._is_large(size_bytes) and not self.has_range(size_bytes):
            self._kept_slots.pop()

    def end_request(self) -> None:
        self._plugs.clear()

    def begin_backward(self) -> None:
        self._kept_slots.clear()

    def end_large_requests(self) -> None:
        self._lacks_slots = False

    def let_go(self) -> None:
        self._fences.clear()
        self._plugs.clear()
        self._kept_slots.clear()
        self._slot_bytes, self._holes, self._lacks_slots = 0, [], False

    def _is_large(self, size_bytes: int) -> bool:
        """Where the room holds many of the largest request, it is like any other."""
        return not self._is_roomy and 0 < LARGE_SHARE * self._slot_bytes <= size_bytes

    # Clearing a range

    def choose_range(
        self, size_bytes: int, movable: Mapping[int, int], leaving: Collection[int]
    ) -> Places | None:
        if not self._is_large(size_bytes):
            self._calm_steps = -1
        segments = self._survey().blocks()
        costs: dict[int, float] = dict.fromkeys(self._fences, _FENCE_BYTES)
        for block in (block for blocks in segments for block in blocks if not block.is_free):
            if block.address in leaving:
                costs[block.address] = _LEAVING_COST * block.size_bytes
            elif block.address in movable:
                costs[block.address] = block.size_bytes
        slot_bytes = self._slot_bytes if self._is_large(size_bytes) else 0
        chosen = cheapest_range(segments, _rounded(size_bytes), costs, slot_bytes)
        if not chosen and self._kept_slots:
            self._kept_slots.pop()
            return self.choose_range(size_bytes, movable, leaving)
        if not chosen:
            # If a flush has cut the arena into pieces, that is the cause, and the next step mends it.
            sizes = [blocks[-1].end - blocks[0].address for blocks in segments]
            is_whole = 2 * max(sizes, default=0) > self._layout_bytes
            self._failed_steps += self._slot_bytes > 0 and is_whole
            self._slot_bytes = 0
            return None
        holes = {block for blocks in segments for block in blocks if block.is_free}.difference(chosen)
        with self._rearranging():
            places = self._find_places(chosen, movable, {block.address: block.size_bytes for block in holes})
            if slot_bytes:
                self._plug_others(chosen, size_bytes)
            for block in chosen:
                self._fences.pop(block.address, None)
            return {block.address: None for block in chosen if block.address in leaving} | places
        return None

    def _plug_others(self, chosen: list[Block], size_bytes: int) -> None:
        """The allocator takes the smallest hole that fits, which needn't be the one that was chosen."""
        for block in sorted(chain.from_iterable(self._survey().blocks()), key=lambda block: block.size_bytes):
            is_elsewhere = block.end < chosen[0].address or block.address > chosen[-1].end
            if block.is_free and is_elsewhere and block.size_bytes >= size_bytes:
                self._plugs.append(self._allocate(block.size_bytes))
                # The allocator avoids the end of a segment that can grow. A plug that was meant for there
                # must go at once, or the next would find its own hole taken, and flush.
                if private.address_of(self._plugs[-1]) != block.address:
                    self._plugs.pop()

    def _find_places(self, chosen: list[Block], movable: Mapping[int, int], holes: dict[int, int]) -> Places:
        """New memory outside the chosen blocks, for as many of their tensors as the other holes can take."""
        places: Places = {}
        plugs = []
        for block in sorted(chosen, key=lambda block: -block.size_bytes):
            if block.address not in movable:
                continue
            places[block.address] = None
            while places[block.address] is None and max(holes.values(), default=0) >= block.size_bytes:
                place = self._allocate(movable[block.address])
                address = private.address_of(place)
                if chosen[0].address <= address < chosen[-1].end:
                    plugs.append(place)
                else:
                    holes[address + block.size_bytes] = holes.pop(address, 0) - block.size_bytes
                    places[block.address] = place
        return places
