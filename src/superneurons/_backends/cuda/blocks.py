"""The caching allocator's blocks as plain data, and the search for a range that can be cleared."""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Block(NamedTuple):
    address: int
    size_bytes: int
    is_free: bool

    @property
    def end(self) -> int:
        return self.address + self.size_bytes


def cheapest_range(blocks: Iterable[Block], size_bytes: int, costs: Mapping[int, float]) -> list[Block]:
    """Adjacent blocks that together cover `size_bytes`, or none if there are no such blocks.

    `blocks` are those of one segment, in order. `costs` says what it takes to vacate the block at an
    address. A block in use that has no cost can't be vacated.
    """
    best: list[Block] = []
    best_cost = math.inf
    run: deque[Block] = deque()
    run_cost = 0.0
    for block in blocks:
        if not block.is_free and block.address not in costs:
            run.clear()
            run_cost = 0.0
            continue
        run.append(block)
        run_cost += costs.get(block.address, 0)
        while len(run) > 1 and block.end - run[1].address >= size_bytes:
            run_cost -= costs.get(run.popleft().address, 0)
        if block.end - run[0].address >= size_bytes and run_cost < best_cost:
            best, best_cost = list(run), run_cost
    return best
