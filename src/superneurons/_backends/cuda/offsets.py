"""Gives each request of a step that repeats an address, so that all fit side by side with few holes."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from superneurons._backends.cuda import _pool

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
    # Walls fill what lies between the spans. The first begins at 1, since 0 stands for no address.
    edges = [1, *(edge for span in spans for edge in (span.start, span.stop)), NEVER]
    fixed = [Block(end - begin, begin, -1, NEVER) for begin, end in zip(edges[::2], edges[1::2], strict=True)]

    found_before = _oldest_first(each for each in earlier if each.born < 0)
    freed: dict[int, deque[Block]] = defaultdict(deque)
    for size_bytes, blocks in _oldest_first(present).items():
        for block in blocks:
            died = found_before[size_bytes].popleft().died if found_before[size_bytes] else NEVER
            fixed.append(block := Block(size_bytes, block.address, -1, died))
            if died != NEVER:
                freed[size_bytes].append(block)

    unplaced = []
    for each in sorted((each for each in earlier if each.born >= 0), key=lambda each: each.born):
        # What a step leaves for the next goes where it found the same, so that the next finds what it did.
        twin = freed[each.size_bytes].popleft() if each.died == NEVER and freed[each.size_bytes] else None
        if twin and twin.died < each.born:
            fixed.append(each._replace(address=twin.address))
        else:
            unplaced.append(Block(each.size_bytes, 0, each.born, each.died))
    fixed.sort(key=lambda each: each.address)
    unplaced.sort(key=lambda each: (each.died != NEVER, -each.size_bytes, each.born - each.died))
    if not _pool.pack(table := bytearray(np.array(fixed + unplaced, dtype=np.int64))):
        return None
    rows = np.frombuffer(table, dtype=np.int64).reshape(-1, len(Block._fields)).tolist()
    return sorted((each for each in map(Block._make, rows) if each.born >= 0), key=lambda each: each.born)


def _oldest_first(blocks: Iterable[Block]) -> dict[int, deque[Block]]:
    """Groups blocks by their size."""
    by_size: dict[int, deque[Block]] = defaultdict(deque)
    for block in sorted(blocks, key=lambda block: block.born):
        by_size[block.size_bytes].append(block)
    return by_size
