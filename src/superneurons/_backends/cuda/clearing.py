"""Finds the range of a GPU's arena that is cheapest to empty for a request."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import repeat

import numpy as np
from numpy.typing import NDArray
from torch import UntypedStorage

from superneurons._base.sizes import MIB

_BYTES_PER_MOVE = 8 * MIB
"""The GPU could copy this much in the time that the host takes to start one move."""


def sorted_extents(layout: bytes) -> NDArray[np.int64]:
    """Returns the pool's layout as rows, by address."""
    extents = np.frombuffer(layout, dtype=np.int64).reshape(-1, 3)
    return extents[extents[:, 0].argsort()]


def cheapest_range(
    extents: NDArray[np.int64], costs: Mapping[int, float], size_bytes: int, *, is_highest: bool = False
) -> slice | None:
    """Returns neighbouring extents that cover this size, or None if every such run has an obstacle.

    Each extent is a start, an end and whether it is free, and they are in order. A block that has no cost is
    an obstacle, and so is a gap between two extents. With `is_highest`, only the last run will do.
    """
    begins, ends, is_free = extents.T
    weights = np.fromiter(map(costs.get, begins.tolist(), repeat(0)), dtype=float, count=len(begins))
    total_costs = np.append(0, (weights * (ends - begins + _BYTES_PER_MOVE)).cumsum())
    obstacles = np.append(0, ((weights == 0) & (is_free == 0)).cumsum())
    gaps = np.append(0, (begins[1:] != ends[:-1]).cumsum())
    firsts = np.flatnonzero(begins + size_bytes <= ends[-1:].sum())[-1 if is_highest else 0 :]
    lasts = ends.searchsorted(begins[firsts] + size_bytes)
    is_clear = (obstacles[lasts + 1] == obstacles[firsts]) & (gaps[lasts] == gaps[firsts])
    if not is_clear.any():
        return None
    best = np.where(is_clear, total_costs[lasts + 1] - total_costs[firsts], np.inf).argmin()
    return slice(firsts[best], lasts[best] + 1)


@dataclass(slots=True)
class ArenaClearing:
    """This is the `Clearing` for one request."""

    size_bytes: int
    read_layout: Callable[[], bytes]
    move_out_of: Callable[[UntypedStorage, int, int], bool]
    is_highest: bool = False
    _begin: int = 0

    def movable_bytes(self) -> int:
        begins, ends, is_free = np.frombuffer(self.read_layout(), dtype=np.int64).reshape(-1, 3).T
        # The cheapest range mostly has the largest hole in it, so this is the second.
        return int(np.sort((ends - begins) * is_free)[-2:-1].sum())

    def choose(self, costs: Mapping[int, float]) -> list[int] | None:
        extents = sorted_extents(self.read_layout())
        if (chosen := cheapest_range(extents, costs, self.size_bytes, is_highest=self.is_highest)) is None:
            return None
        self._begin = int(extents[chosen.start, 0])
        blocks = [(end - begin, begin) for begin, end, is_free in extents[chosen].tolist() if not is_free]
        # The largest go first, while there are most holes to choose from.
        return [begin for _, begin in sorted(blocks, reverse=True)]

    def move(self, storage: UntypedStorage) -> bool:
        return self.move_out_of(storage, self._begin, self._begin + self.size_bytes)
