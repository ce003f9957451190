"""Decides when the arena is compacted and its requests get planned addresses, and hands those to the pool."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from superneurons._backends.cuda import _pool, offsets
from superneurons._backends.cuda.clearing import sorted_extents
from superneurons._base.log import logger

_MAX_PATTERNS = 8
_REQUESTS_PER_CLEARING = 256
"""Placing this many requests takes the host about as long as clearing one range."""
_BACKOFF_FACTOR = 8.0


@dataclass(slots=True)
class _Pattern:
    """A pattern is the steps that begin with blocks of the same sizes, such as all first micro-batches."""

    log: NDArray[np.int64]
    """It lists the requests of the latest such step."""
    repeats: bool = False
    """It says whether that step asked for the same sizes as the one before."""
    clearings: int = 0
    """It counts the ranges cleared since addresses were last planned."""
    plans: int = 0
    advice: bytes = b""

    @property
    def is_due(self) -> bool:
        """Returns whether clearing has cost as much as a plan would.

        Where plans don't help, they become ever rarer.
        """
        plan_cost = len(self.log) / _REQUESTS_PER_CLEARING
        return self.repeats and self.clearings > plan_cost * _BACKOFF_FACTOR**self.plans


class Adviser:
    def __init__(self, index: int) -> None:
        self._index = index
        self._patterns: dict[bytes, _Pattern] = {}
        self._key: bytes | None = None
        self._steps_with_clearings = 0
        self.clearings = 0
        """It counts how many ranges have had to be cleared in the step under way."""

    def begin_step(self, compact: Callable[[], None]) -> None:
        """Learns from the step that has ended, and advises the next."""
        clearings, self.clearings = self.clearings, 0
        if self._key is not None:
            self._learn(self._key, self._read_log(), clearings)
        _pool.begin_step(self._index)
        self._key = np.sort(self._read_log()[:, 0]).tobytes()
        pattern = self._patterns.get(self._key)
        is_due = pattern is not None and pattern.is_due
        self._steps_with_clearings += clearings > 0
        # An optimizer's first step makes its state between the gradients, whose holes then fit little else.
        if is_due or (clearings and self._steps_with_clearings == 1):
            compact()
        if pattern and is_due:
            pattern.advice, pattern.clearings = self._plan(pattern.log), 0
            pattern.plans += 1
        if pattern:
            _pool.advise(self._index, pattern.advice)

    def _read_log(self) -> NDArray[np.int64]:
        return np.frombuffer(_pool.read_log(self._index), dtype=np.int64).reshape(-1, 4)

    def _learn(self, key: bytes, log: NDArray[np.int64], clearings: int) -> None:
        if pattern := self._patterns.pop(key, None):
            pattern.repeats = len(log) > 0 and np.array_equal(
                np.unique(pattern.log[:, 0]), np.unique(log[:, 0])
            )
            pattern.log = log
            pattern.clearings += clearings
        self._patterns[key] = pattern or _Pattern(log)
        if len(self._patterns) > _MAX_PATTERNS:
            del self._patterns[next(iter(self._patterns))]

    def _plan(self, log: NDArray[np.int64]) -> bytes:
        spans: list[range] = []
        for begin, end, _ in sorted_extents(_pool.layout(self._index)).tolist():
            spans.append(range(spans.pop().start if spans and spans[-1].stop == begin else begin, end))
        earlier, present = ([*map(offsets.Block._make, rows.tolist())] for rows in (log, self._read_log()))
        # A request without an address would take another's, and that one the next's, so it is all or none.
        placed = offsets.place(earlier, present, spans) or []
        logger.debug("Addresses were planned for %d of the step's requests", len(placed))
        by_size = sorted(placed, key=lambda each: each.size_bytes)
        return np.array([(each.size_bytes, each.address, 0) for each in by_size], dtype=np.int64).tobytes()
