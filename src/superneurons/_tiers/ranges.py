"""Hands out ranges of a file or of slabs of memory, and takes each back once its owner has let go of it."""

import weakref
from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass
from itertools import count

ALIGNMENT = 4096
_OFFSET_BITS = 64
_OFFSET_MASK = (1 << _OFFSET_BITS) - 1


def aligned(size_bytes: int) -> int:
    return -(-size_bytes // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class Slab:
    """A slab is memory that is given back once this object is gone, or all the offsets of a file."""

    address: int
    size_bytes: int


@dataclass(slots=True, weakref_slot=True, eq=False)
class Piece:
    """A piece is a range of a slab, and keeps it alive. The range is free again once this object is gone."""

    slab: Slab
    address: int
    size_bytes: int


class Ranges:
    """Hands out pieces of slabs by best fit, which keeps large gaps whole, and so keeps a file short.

    A position is a slab's number followed by an offset, so slabs never touch, wherever their addresses are.
    The gaps follow from the slabs and the pieces, and are found afresh if Ctrl-C has cut a change short.
    Even a question about the gaps may change them, so every caller holds the store's lock.
    """

    def __init__(self) -> None:
        self.size_bytes = self.taken_bytes = self.peak_taken_bytes = 0
        self._slabs: dict[int, Slab] = {}
        self._numbers = count()
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._by_size: list[tuple[int, int]] = []  # (size, start), sorted
        self._taken: dict[weakref.ref[Piece], tuple[int, int]] = {}
        # A piece can die on any thread, in the middle of anything, so its death is only queued.
        self._expired: deque[weakref.ref[Piece]] = deque()
        self._is_changing = False

    def add(self, slab: Slab) -> None:
        self._begin_change()
        number = next(self._numbers)
        self._slabs[number] = slab
        self.size_bytes += slab.size_bytes
        self._add_gap(number << _OFFSET_BITS, (number << _OFFSET_BITS) + slab.size_bytes)
        self._is_changing = False

    def take(self, size_bytes: int) -> Piece | None:
        self._collect()
        needed = aligned(size_bytes) or ALIGNMENT
        at = bisect_left(self._by_size, (needed, 0))
        if at == len(self._by_size):
            return None
        self._begin_change()
        gap_bytes, start = self._by_size.pop(at)
        del self._start_of[start + gap_bytes], self._end_of[start]
        if gap_bytes > needed:
            self._add_gap(start + needed, start + gap_bytes)
        slab = self._slabs[start >> _OFFSET_BITS]
        piece = Piece(slab, slab.address + (start & _OFFSET_MASK), size_bytes)
        self._taken[weakref.ref(piece, self._expired.append)] = (start, start + needed)
        self.taken_bytes += needed
        self.peak_taken_bytes = max(self.peak_taken_bytes, self.taken_bytes)
        self._is_changing = False
        return piece

    def reset_peak(self) -> None:
        self._collect()
        self.peak_taken_bytes = self.taken_bytes

    def is_unused(self) -> bool:
        return all(piece() is None for piece in self._taken)

    def largest_gap_bytes(self) -> int:
        self._collect()
        return self._by_size[-1][0] if self._by_size else 0

    def unused_bytes(self) -> int:
        """Returns the size of the slabs of which nothing is taken."""
        return sum(self._slabs[number].size_bytes for number in self._unused_numbers())

    def drop_unused(self) -> None:
        for number in self._unused_numbers():
            self._begin_change()
            self._remove_gap(number << _OFFSET_BITS)
            self.size_bytes -= self._slabs[number].size_bytes
            del self._slabs[number]
            self._is_changing = False

    def _unused_numbers(self) -> list[int]:
        self._collect()
        return [
            number
            for number, slab in self._slabs.items()
            if self._end_of.get(number << _OFFSET_BITS) == (number << _OFFSET_BITS) + slab.size_bytes
        ]

    def _collect(self) -> None:
        if not self._expired and not self._is_changing:
            return
        self._begin_change()
        while self._expired:
            if not (taken := self._taken.pop(self._expired.popleft(), None)):
                continue  # The gaps have been worked out without it.
            start, end = taken
            self.taken_bytes -= end - start
            if start in self._start_of:
                start = self._start_of[start]
                self._remove_gap(start)
            if end in self._end_of:
                end = self._remove_gap(end)
            self._add_gap(start, end)
        self._is_changing = False

    def _begin_change(self) -> None:
        if self._is_changing:
            self._find_gaps()
        self._is_changing = True

    def _find_gaps(self) -> None:
        self._taken = {piece: taken for piece, taken in self._taken.items() if piece()}
        self.taken_bytes = sum(end - start for start, end in self._taken.values())
        self.size_bytes = sum(slab.size_bytes for slab in self._slabs.values())
        self._end_of, self._start_of, self._by_size = {}, {}, []
        edges = [edge for taken in self._taken.values() for edge in taken]
        for number, slab in self._slabs.items():
            edges += number << _OFFSET_BITS, (number << _OFFSET_BITS) + slab.size_bytes
        # In order, each edge at an even place begins a gap, which is empty where two pieces touch.
        edges.sort()
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            if start < end:
                self._add_gap(start, end)

    def _add_gap(self, start: int, end: int) -> None:
        self._end_of[start] = end
        self._start_of[end] = start
        insort(self._by_size, (end - start, start))

    def _remove_gap(self, start: int) -> int:
        """Removes a gap from the tables, and returns its end."""
        end = self._end_of[start]
        del self._by_size[bisect_left(self._by_size, (end - start, start))]
        del self._start_of[end], self._end_of[start]
        return end
