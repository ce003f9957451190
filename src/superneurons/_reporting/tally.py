"""Running totals of what a run has done."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(slots=True)
class Tally:
    steps: int = 0
    planned_steps: int = 0
    peak_bytes: int = 0
    overshoot_bytes: int = 0
    seconds: float = 0.0
    waiting_seconds: float = 0.0
    replay_seconds: float = 0.0
    replayed_ops: int = 0
    offloaded_bytes: Counter[str] = field(default_factory=Counter)
    """By the op that made them."""
    rebuilt_bytes: Counter[str] = field(default_factory=Counter)

    def add_peak(self, peak_bytes: int, budget_bytes: int) -> None:
        self.peak_bytes = max(self.peak_bytes, peak_bytes)
        self.overshoot_bytes = max(self.overshoot_bytes, peak_bytes - budget_bytes)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.waiting_seconds += time.perf_counter() - started
