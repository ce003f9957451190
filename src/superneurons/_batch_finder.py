"""Finds the largest batch that a budget allows, and the fastest, by trying them."""

import gc
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from superneurons._base.errors import BudgetError
from superneurons._budget import budget
from superneurons._run import Run, monitor_of

_TIMED_STEPS = 3


@dataclass(frozen=True, slots=True)
class BatchSizes:
    """Holds the batch sizes that `find_batch_sizes` found, and their speeds."""

    largest: int
    fastest: int
    samples_per_second: dict[int, float]
    """The keys are the batch sizes that were timed."""


def find_batch_sizes(
    step: Callable[[int], object], size: int | float | str = "auto", *, limit: int = 4096, **options: Any
) -> BatchSizes:
    """Doubles the batch until it fails, and then narrows the largest down to within 3%.

    Args:
        step: Runs one training step on a batch of the given size. It really runs, and may be cut short,
            so give it a model that you can discard. The random state is put back.
        size: The budget. It and `options` are as for `budget`.
        limit: The largest batch to try.

    Raises:
        BudgetError: If a batch of one doesn't fit.
    """
    if type(limit) is not int or limit < 1:
        raise ValueError(f"limit must be a whole number above zero, not {limit!r}.")
    speeds: dict[int, float] = {}

    def fits(batch: int, *, is_timed: bool) -> bool:
        gc.collect()  # a failed step's traceback holds its tensors
        try:
            seconds = _time_steps(step, batch, budget(size, **options), _TIMED_STEPS if is_timed else 1)
        except torch.OutOfMemoryError:
            if batch == 1:
                raise
            return False
        if is_timed:
            speeds[batch] = batch / seconds
        return True

    largest, failed = 0, limit + 1
    while largest < limit and failed > limit:
        batch = min(max(2 * largest, 1), limit)
        largest, failed = (batch, failed) if fits(batch, is_timed=True) else (largest, batch)
    while failed - largest > max(largest // 32, 1):
        batch = (largest + failed) // 2
        largest, failed = (batch, failed) if fits(batch, is_timed=False) else (largest, batch)
    return BatchSizes(largest, max(speeds, key=speeds.__getitem__), speeds)


def _time_steps(step: Callable[[int], object], batch: int, run: Run, steps: int) -> float:
    """Runs some steps inside the budget, and returns the seconds that the quickest took."""
    monitor = monitor_of(run)
    device = monitor.device.torch_device
    gpus = [device] if device.type == "cuda" else []
    times = []
    with torch.random.fork_rng(gpus), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The peak was")
        with run:
            for _ in range(steps):
                started = time.perf_counter()
                step(batch)
                for gpu in gpus:
                    torch.cuda.synchronize(gpu)
                times.append(time.perf_counter() - started)
    tally = monitor.tally()
    if tally.overshoot_bytes:
        message = f"A batch of {batch} went over the budget.\nRaise it, or make a sample smaller."
        raise BudgetError(message, tally.peak_bytes - tally.overshoot_bytes, tally.peak_bytes)
    return min(times)
