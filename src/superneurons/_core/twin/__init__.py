"""Implements the core plainly in Python, for machines on which the native one can't be built."""

from superneurons._core.twin.calls import argument, record, replay
from superneurons._core.twin.kernel import before_unseen_write, is_running_kernel, listen, running_operands
from superneurons._core.twin.replays import drop, rebuild, sample
from superneurons._core.twin.saves import hold, hold_all, pack, unpack, view

NAME = "Python"

__all__ = [
    "NAME",
    "argument",
    "before_unseen_write",
    "drop",
    "hold",
    "hold_all",
    "is_running_kernel",
    "listen",
    "pack",
    "rebuild",
    "record",
    "replay",
    "running_operands",
    "sample",
    "unpack",
    "view",
]
