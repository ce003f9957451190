"""Reads the statistics of PyTorch's caching allocator on one GPU, and sets its cap and its options."""

import platform
import re
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from superneurons._base import torch_private as private
from superneurons._base.sizes import MIB, UNITS

PAGE_BYTES = 20 * MIB
"""The allocator grows by this much at a time, and checks its cap before it rounds a request up to that."""

_HINDERING_OPTIONS = ("max_split_size_mb", "roundup_power2_divisions", "garbage_collection_threshold")
"""Each of these keeps a request from taking a free range that it fits in."""

_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")
_REQUEST = re.compile(r"Tried to allocate ([\d.]+) (bytes|KiB|MiB|GiB)")


class AllocatorStats(NamedTuple):
    active_bytes: int
    peak_active_bytes: int
    reserved_bytes: int
    peak_reserved_bytes: int
    total_allocated_bytes: int
    growths: int
    """It counts how often it has taken memory from the driver."""
    refusals: int


def read_stats(device: torch.device) -> AllocatorStats:
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    active, reserved = stats["active_bytes"]["all"], stats["reserved_bytes"]["all"]
    return AllocatorStats(
        active["current"],
        active["peak"],
        reserved["current"],
        reserved["peak"],
        stats["allocated_bytes"]["all"]["allocated"],
        stats["num_device_alloc"],
        stats["num_ooms"],
    )


def requested_bytes(refusal: RuntimeError) -> int:
    """Returns the size of a refused request, or zero if the message doesn't say."""
    found = _REQUEST.search(str(refusal))
    return int(float(found[1]) * UNITS[found[2].lower()]) if found else 0


def is_native() -> bool:
    """Returns whether the caching allocator is in use. Others leave placement to the driver or a plug-in."""
    return torch.cuda.get_allocator_backend() == "native"


def is_on_windows() -> bool:
    """Returns whether this is Windows or WSL2, which has the same driver."""
    return sys.platform == "win32" or "microsoft" in platform.release().lower()


@contextmanager
def capped(device: torch.device) -> Iterator[None]:
    """Clears the way for `set_cap`, and puts the user's own cap and options back afterwards."""
    fraction = _fraction(device)
    settings = private.cuda_allocator_settings()
    options = _COMMA_OUTSIDE_BRACKETS.split(settings)
    kept = ",".join(option for option in options if not option.strip().startswith(_HINDERING_OPTIONS))
    try:
        if kept != settings:
            private.set_cuda_allocator_settings(kept)
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(fraction, device)
        if kept != settings:
            private.set_cuda_allocator_settings(settings)


def total_bytes(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory)


def _fraction(device: torch.device) -> float:
    """Returns the cap as a share of the card.

    Under cudaMallocAsync, having no cap reads as a huge fraction, which couldn't be set again.
    """
    return min(torch.cuda.get_per_process_memory_fraction(device), 1.0)


def cap_bytes(device: torch.device) -> int:
    return int(_fraction(device) * total_bytes(device))


def set_cap(device: torch.device, size_bytes: int) -> None:
    torch.cuda.set_per_process_memory_fraction(max(size_bytes, 0) / total_bytes(device), device)


class ExpandableSegments:
    """Lets the allocator join free pages into one range, for as long as an object of this class lives.

    It outlasts the `with`, because with the option off the allocator passes over the free blocks of such
    segments. Code between two entries would then reserve memory of its own, with no cap.
    """

    _shared: "weakref.ref[ExpandableSegments] | None" = None

    def __init__(self) -> None:
        _set_expandable(True)
        weakref.finalize(self, _set_expandable, False).atexit = False

    @classmethod
    def hold(cls) -> "ExpandableSegments | None":
        """Turns the option on. It returns None if the user has chosen either way, or it is known to fail."""
        if cls._shared and (shared := cls._shared()):
            return shared
        if is_on_windows() or not is_native() or "expandable_segments" in private.cuda_allocator_settings():
            return None
        shared = cls()
        cls._shared = weakref.ref(shared)
        return shared


def _set_expandable(is_on: bool) -> None:
    # Each call resets whatever it doesn't mention, except this one option.
    settings = private.cuda_allocator_settings()
    private.set_cuda_allocator_settings(f"expandable_segments:{is_on}")
    private.set_cuda_allocator_settings(settings)
