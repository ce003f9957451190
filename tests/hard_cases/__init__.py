"""Kinds of training code that checkpointing and offloading commonly get wrong.

Each case trains for three steps and returns everything that must match plain PyTorch.
"""

from hard_cases import (  # noqa: F401
    changing_steps,
    graphs,
    layout,
    mixed_precision,
    randomness,
    side_effects,
    unseen_writes,
)
from hard_cases.registry import CASES, CPU_ONLY

__all__ = ["CASES", "CPU_ONLY"]
