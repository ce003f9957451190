"""Gives each request of a step that repeats an address, so that all fit side by side with few holes."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

NEVER = 1 << 62
"""A block that outlives the step dies at this time."""


class Block(NamedTuple):
    """Records an allocation. Its times count requests and frees since the step began, and may be negative."""

    size_bytes: int
    address: int
    born: int
    died: int


def place(earlier: Sequence[Block], present: Sequence[Block], spans: Sequence[range]) -> list[Block] | None:
    """Returns the requests that a step makes, in order, each with its address, or None if they don't all fit.

    `earlier` are the blocks of an earlier step like it, and `present` those that it finds. `spans` are the
    addresses that have memory, in order. Blocks that outlive the step go first, to keep them together, and
    then the largest. Each takes the lowest address that is free for all of its life.
    """
    timetable = _Timetable(len(earlier) + len(present) + len(spans) + 1)
    edges = [0, *(edge for span in spans for edge in (span.start, span.stop)), NEVER]
    for begin, end in zip(edges[::2], edges[1::2], strict=True):
        timetable.add(Block(end - begin, begin, 0, NEVER))

    found_before = _oldest_first(each for each in earlier if each.born < 0)
    freed: dict[int, deque[Block]] = defaultdict(deque)
    for size_bytes, blocks in _oldest_first(present).items():
        for block in blocks:
            died = found_before[size_bytes].popleft().died if found_before[size_bytes] else NEVER
            timetable.add(block := block._replace(died=died))
            if died != NEVER:
                freed[size_bytes].append(block)

    placed, unplaced = [], []
    for each in sorted((each for each in earlier if each.born >= 0), key=lambda each: each.born):
        # What a step leaves for the next goes where it found the same, so that the next finds what it did.
        twin = freed[each.size_bytes].popleft() if each.died == NEVER and freed[each.size_bytes] else None
        if twin and twin.died < each.born:
            placed.append(each._replace(address=twin.address))
            timetable.add(placed[-1])
        else:
            unplaced.append(each)
    for each in sorted(
        unplaced, key=lambda each: (each.died != NEVER, -each.size_bytes, each.born - each.died)
    ):
        placed.append(each._replace(address=timetable.lowest_gap(each)))
        if not placed[-1].address:
            return None
        timetable.add(placed[-1])
    return sorted(placed, key=lambda each: each.born)


def _oldest_first(blocks: Iterable[Block]) -> dict[int, deque[Block]]:
    """Groups blocks by their size."""
    by_size: dict[int, deque[Block]] = defaultdict(deque)
    for block in sorted(blocks, key=lambda block: block.born):
        by_size[block.size_bytes].append(block)
    return by_size


class _Timetable:
    """Holds the blocks that have their addresses."""

    def __init__(self, capacity: int) -> None:
        self._columns = np.empty((len(Block._fields), capacity), dtype=np.int64)
        self._count = 0

    def add(self, block: Block) -> None:
        self._columns[:, self._count] = block
        self._count += 1

    def lowest_gap(self, request: Block) -> int:
        """Returns the lowest address at which nothing is in a request's way while it lives, or 0."""
        sizes, addresses, births, deaths = self._columns[:, : self._count]
        clashing = np.flatnonzero((births <= request.died) & (request.born <= deaths))
        clashing = clashing[addresses[clashing].argsort()]
        begins = addresses[clashing]
        reached = np.maximum.accumulate(begins + sizes[clashing])[:-1]
        fitting = np.flatnonzero(begins[1:] - reached >= request.size_bytes)
        return int(reached[fitting[0]]) if fitting.size else 0
