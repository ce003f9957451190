"""Space in a file or a slab, handed out first-fit."""

import weakref
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass

ALIGNMENT = 4096


def aligned(size_bytes: int) -> int:
    return -(-size_bytes // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class Lease:
    """A range that is free again once this object is gone."""

    offset: int
    size_bytes: int


class Ranges:
    def __init__(self, capacity_bytes: int) -> None:
        self._free = [(0, capacity_bytes)]  # (start, end), sorted and never adjacent
        self._leased: dict[weakref.ref[Lease], tuple[int, int]] = {}
        # A lease can die on any thread, in the middle of anything, so its death is only queued.
        self._expired: deque[weakref.ref[Lease]] = deque()

    def take(self, size_bytes: int) -> Lease | None:
        self._collect()
        needed = aligned(max(size_bytes, 1))
        for position, (start, end) in enumerate(self._free):
            if end - start >= needed:
                self._free[position : position + 1] = [(start + needed, end)] if end - start > needed else []
                lease = Lease(start, size_bytes)
                self._leased[weakref.ref(lease, self._expired.append)] = (start, start + needed)
                return lease
        return None

    def largest_gap_bytes(self) -> int:
        if self._expired:
            self._collect()
        return max(end - start for start, end in self._free) if self._free else 0

    def is_unused(self) -> bool:
        return all(lease() is None for lease in self._leased)

    def _collect(self) -> None:
        while self._expired:
            start, end = self._leased.pop(self._expired.popleft())
            first = last = bisect_left(self._free, (start, end))
            if first and self._free[first - 1][1] == start:
                first -= 1
                start = self._free[first][0]
            if last < len(self._free) and self._free[last][0] == end:
                end = self._free[last][1]
                last += 1
            self._free[first:last] = [(start, end)]
