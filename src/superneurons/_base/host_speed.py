"""Measures how quickly this processor runs PyTorch from Python. Plans price the host's work by that."""

import math
import time

import torch

from superneurons._base.storages import unobserved

_ROUNDS, _CALLS = 5, 200
_best_seconds = math.inf


def seconds_per_call() -> float:
    """Returns the time of an op on one number."""
    if math.isinf(_best_seconds):
        measure()
    return _best_seconds


def measure() -> None:
    """Times some more rounds. The best so far counts, as a shared machine can be slow for seconds on end."""
    global _best_seconds
    with unobserved():
        number = torch.ones(1, device="cpu")
        for _ in range(_ROUNDS):
            started = time.perf_counter()
            for _ in range(_CALLS):
                number.add(number)
            _best_seconds = min(_best_seconds, (time.perf_counter() - started) / _CALLS)
