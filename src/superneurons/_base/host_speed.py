"""Measures how quickly this processor runs PyTorch from Python. Plans price the host's work by that."""

import time
from functools import cache

import torch

from superneurons._base.storages import unobserved

_ROUNDS, _CALLS = 5, 200


@cache
def seconds_per_call() -> float:
    """Returns the time of an op on one number. The best round counts, since others may have been paused."""
    rounds = []
    with unobserved():
        number = torch.ones(1, device="cpu")
        for _ in range(_ROUNDS):
            started = time.perf_counter()
            for _ in range(_CALLS):
                number.add(number)
            rounds.append(time.perf_counter() - started)
    return min(rounds) / _CALLS
