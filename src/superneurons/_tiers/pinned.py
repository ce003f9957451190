"""Builds tiers from slabs that an accelerator copies to by itself, usually in pinned host memory.

PyTorch's pinned allocator rounds sizes up to powers of two, so the slabs are our own. An activation's copy
may lie in several pieces, so that the slabs add up to the most that was away at once, however sizes vary. A
copy that kernels must address lies in one.
"""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Protocol

from torch import UntypedStorage

from superneurons._plan.link import Link
from superneurons._tiers.base import Limit, Tier, Transfer
from superneurons._tiers.ranges import ALIGNMENT, Piece, Ranges, Slab, aligned

SLAB_BYTES = 256 << 20
"""A tier grows by this much, if it can."""
AHEAD_FROM_BYTES = 1 << 30
"""A host tier that has grown so far is likely to grow on, so another thread pins its next slab."""
_MAX_PIECES_PER_SLAB = 32
"""Gaps smaller than this share of `SLAB_BYTES` aren't worth a copy of their own."""
_REQUESTS_BETWEEN_RETRIES = 256
"""Being refused memory can take the driver as long as getting it."""

Allocate = Callable[[int], Slab | None]
"""Gives a slab of this size, or None if the system refuses."""


class Copier(Protocol):
    """Copies start after the compute issued so far, and hold their pieces until compute has waited for them.

    That orders every use of a range after the use before it.
    """

    def copy_out(self, storage: UntypedStorage, pieces: Sequence[Piece]) -> Transfer: ...

    def copy_in(self, pieces: Sequence[Piece], storage: UntypedStorage) -> Transfer: ...

    def note_pending_uses(self) -> None:
        """Notes that kernels on any stream may still use a piece that is given up.

        A finalizer may call this.
        """

    def link(self) -> Link: ...

    def take_stalled_seconds(self) -> float: ...


class SlabSpill:
    __slots__ = ("copier", "pieces", "written")

    def __init__(
        self, copier: Copier, pieces: Sequence[Piece], storage: UntypedStorage, *, is_blank: bool = False
    ) -> None:
        self.copier = copier
        self.pieces = pieces
        # Even a copy of nothing comes after the earlier uses of the pieces.
        self.written = copier.copy_out(storage, () if is_blank else pieces)

    def load(self, into: UntypedStorage) -> Transfer:
        return self.copier.copy_in(self.pieces, into)


class SlabTier(Tier):
    """Keeps spills in slabs. Each slab outlives the tier for as long as a spill lies in it."""

    place: str
    limit_name: str
    """It is the argument of `budget` that sets `limit_bytes`."""

    def __init__(self, copier: Copier, allocate: Allocate, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.copier = copier
        self._allocate = allocate
        self._ranges = Ranges()
        self._refused_bytes = self._requests_until_retry = 0

    @property
    def held_bytes(self) -> int:
        return self._ranges.size_bytes

    def limit(self) -> Limit:
        room_bytes = self.held_bytes if self._refused_bytes else self.limit_bytes
        peak_bytes = self._ranges.peak_taken_bytes
        return Limit(self.limit_name, self.place, self.limit_bytes, room_bytes, room_bytes, peak_bytes)

    def has_room(self, size_bytes: int) -> bool:
        growth_bytes = 0 if self._refused_bytes else self._left_bytes()
        return max(self._ranges.largest_gap_bytes(), growth_bytes) >= size_bytes

    def link(self) -> Link:
        return self.copier.link()

    def take_stalled_seconds(self) -> float:
        return self.copier.take_stalled_seconds()

    def open(self) -> None:
        self._ranges.reset_peak()
        self._refused_bytes = self._requests_until_retry = 0

    def store(self, storage: UntypedStorage) -> SlabSpill | None:
        missing_bytes = storage.nbytes()
        if piece := self._ranges.take(missing_bytes):
            return SlabSpill(self.copier, (piece,), storage)
        pieces = []
        while True:
            while piece := self._take_some(missing_bytes):
                pieces.append(piece)
                if not (missing_bytes := missing_bytes - piece.size_bytes):
                    return SlabSpill(self.copier, pieces, storage)
            if not self._grow_for_some(aligned(min(max(missing_bytes, 1), SLAB_BYTES))):
                return None

    def store_addressable(self, storage: UntypedStorage) -> SlabSpill | None:
        piece = self.take_addressable(storage.nbytes())
        return SlabSpill(self.copier, (piece,), storage) if piece else None

    def take_addressable(self, size_bytes: int) -> Piece | None:
        """Takes space in one piece, where a kernel can reach it."""
        if piece := self._ranges.take(size_bytes):
            return piece
        unit_bytes = aligned(max(size_bytes, 1))
        # A whole number of this size, since networks repeat their layers.
        self._grow(unit_bytes, -(-SLAB_BYTES // unit_bytes) * unit_bytes)
        return self._ranges.take(size_bytes)

    def _take_some(self, size_bytes: int) -> Piece | None:
        return _take_some(self._ranges, size_bytes)

    def _grow_for_some(self, least_bytes: int) -> bool:
        return self._grow(least_bytes, SLAB_BYTES)

    def _left_bytes(self) -> int:
        return max(self.limit_bytes - self.held_bytes, 0) // ALIGNMENT * ALIGNMENT

    def _grow(self, least_bytes: int, slab_bytes: int) -> bool:
        """Adds a slab of `slab_bytes` if it can, and else a smaller one, down to `least_bytes`."""
        if (slab_bytes := min(slab_bytes, self._left_bytes())) < least_bytes:
            return False
        if self._requests_until_retry and least_bytes >= self._refused_bytes:
            self._requests_until_retry -= 1
            return False
        while not (slab := self._allocate(slab_bytes)):
            if slab_bytes == least_bytes:
                self._on_refusal(least_bytes)
                return False
            slab_bytes = max(slab_bytes // 2 // least_bytes, 1) * least_bytes
        self._ranges.add(slab)
        return True

    def _on_refusal(self, size_bytes: int) -> None:
        self._refused_bytes, self._requests_until_retry = size_bytes, _REQUESTS_BETWEEN_RETRIES


class PinnedTier(SlabTier):
    """Keeps spills in pinned host memory. Where pinning fails, activations go to ordinary memory."""

    place = "pinned host memory"
    limit_name = "host_limit"

    def __init__(
        self,
        copier: Copier,
        pinned: Allocate,
        ordinary: Allocate,
        limit_bytes: int,
        *,
        reserve: Callable[[int], int],
        spare_bytes: Callable[[], int],
    ) -> None:
        """`reserve` returns the part of a limit that others use, and `spare_bytes` what the host can add."""
        super().__init__(copier, pinned, limit_bytes - reserve(limit_bytes))
        self._given_bytes, self._reserve, self._spare_bytes = limit_bytes, reserve, spare_bytes
        self._allocate_ordinary = ordinary
        self._ordinary = Ranges()
        self._ahead: tuple[int, Future[Slab | None]] | None = None

    @property
    def held_bytes(self) -> int:
        return self._ranges.size_bytes + self._ordinary.size_bytes + (self._ahead[0] if self._ahead else 0)

    def limit(self) -> Limit:
        limit = replace(super().limit(), given_bytes=self._given_bytes, to_give=self._limit_to_hold)
        if self._refused_bytes:
            return limit
        most_bytes = self.held_bytes + self._spare_bytes()
        return replace(limit, most_bytes=max(most_bytes - self._reserve(most_bytes), limit.capacity_bytes))

    def _limit_to_hold(self, size_bytes: int) -> int:
        limit_bytes = size_bytes
        while limit_bytes - self._reserve(limit_bytes) < size_bytes:
            limit_bytes = size_bytes + self._reserve(limit_bytes)
        return limit_bytes

    def store_as_last_resort(self, storage: UntypedStorage) -> SlabSpill | None:
        """Stores state that no tier would take.

        Empty slabs that are too small make way for it, though giving them back waits for the device.
        """
        self._add_slab_from_ahead()
        size_bytes, unused_bytes = aligned(storage.nbytes()), self._ranges.unused_bytes()
        if unused_bytes and unused_bytes + self._left_bytes() >= size_bytes:
            self._ranges.drop_unused()
            self._requests_until_retry = 0
            return self.store_addressable(storage)
        return None

    def describe(self) -> str:
        if self._ordinary.size_bytes:
            return "host memory (pinning failed, so copies are slower)"
        return "pinned memory"

    def _grow(self, least_bytes: int, slab_bytes: int) -> bool:
        if not (has_grown := self._add_slab_from_ahead() >= least_bytes):
            has_grown = super()._grow(least_bytes, slab_bytes)
        next_bytes = slab_bytes if slab_bytes < 2 * SLAB_BYTES else SLAB_BYTES
        if has_grown and self.held_bytes >= AHEAD_FROM_BYTES and next_bytes <= self._left_bytes():
            pinner = ThreadPoolExecutor(1, "superneurons-pinning")
            with contextlib.suppress(RuntimeError):  # No thread can be started once the main one has ended.
                self._ahead = next_bytes, pinner.submit(self._allocate, next_bytes)
            pinner.shutdown(wait=False)
        return has_grown

    def _add_slab_from_ahead(self) -> int:
        """Waits for it, if there is one, and returns its size."""
        slab, self._ahead = self._ahead[1].result() if self._ahead else None, None
        if slab:
            self._ranges.add(slab)
        return slab.size_bytes if slab else 0

    def _take_some(self, size_bytes: int) -> Piece | None:
        return _take_some(self._ranges, size_bytes) or _take_some(self._ordinary, size_bytes)

    def _grow_for_some(self, least_bytes: int) -> bool:
        if super()._grow_for_some(least_bytes):
            return True
        slab_bytes = min(SLAB_BYTES, self._left_bytes())
        if slab := self._allocate_ordinary(slab_bytes) if slab_bytes >= least_bytes else None:
            self._ordinary.add(slab)
        return slab is not None


def _take_some(ranges: Ranges, size_bytes: int) -> Piece | None:
    """Takes as much of this as the largest gap holds."""
    gap_bytes = ranges.largest_gap_bytes()
    if gap_bytes < size_bytes and gap_bytes * _MAX_PIECES_PER_SLAB < SLAB_BYTES:
        return None
    return ranges.take(min(gap_bytes, size_bytes))
