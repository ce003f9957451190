"""Measures how quickly this processor runs PyTorch from Python, by which the host's work is priced."""

import math
import time
from statistics import median

import torch

from superneurons._base import torch_private as private
from superneurons._base.storages import unobserved

_ROUNDS, _CALLS, _QUICK_CALLS = 5, 200, 40
_PRICED_CALLS_PER_TIMING = 100 * _ROUNDS * _QUICK_CALLS
"""So timing the host takes about a hundredth of the work that it prices."""
_best_seconds = math.inf


def seconds_per_call() -> float:
    """Returns the best time so far. A plan outlasts the slow spells of a shared machine, so it takes this."""
    if math.isinf(_best_seconds):
        measure()
    return _best_seconds


def measure() -> None:
    """Times the host again, in case it is faster now."""
    global _best_seconds
    _best_seconds = min(_best_seconds, time_calls(_CALLS))


def time_calls(calls: int) -> float:
    """Returns the time that an op on one number takes now, by the median of some rounds of so many calls."""
    rounds = []
    with unobserved():
        number = torch.ones(1, device="cpu")
        for _ in range(_ROUNDS):
            started = time.perf_counter()
            for _ in range(calls):
                number.add(number)
            rounds.append(time.perf_counter() - started)
    return median(rounds) / calls


class Recent:
    """Prices work that has just run at the host's speed of the moment, which it times now and then."""

    def __init__(self) -> None:
        self._seconds_per_call, self._priced_calls = seconds_per_call(), math.inf

    def seconds_for(self, calls: float) -> float:
        # A profile would show our ops among the program's.
        if self._priced_calls >= _PRICED_CALLS_PER_TIMING and not private.is_profiling():
            self._seconds_per_call, self._priced_calls = time_calls(_QUICK_CALLS), 0
        self._priced_calls += calls
        return calls * self._seconds_per_call
