"""Reads the operating system's figures for this process and its container."""

import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import product
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_LAUNCHER_VARIABLES = (
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),  # torchrun, Accelerate, DeepSpeed
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
    ("SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"),
)
"""They are where each launcher puts a process's rank on its machine, and the number of ranks there."""


def _first_number(names: Iterable[str], default: int) -> int:
    """Returns the first number in these environment variables.

    Slurm writes "4(x2),3" for machines with different counts, of which the first is the largest.
    """
    found = (re.match(r"\d+", os.environ.get(name, "")) for name in names)
    return next((int(number[0]) for number in found if number), default)


def local_ranks() -> int:
    """Returns how many of a job's processes share this machine's memory and disk."""
    return max(_first_number((count for _, count in _LAUNCHER_VARIABLES), 1), 1)


def local_rank() -> int:
    return _first_number((rank for rank, _ in _LAUNCHER_VARIABLES), 0)


# Making one reads /proc, which takes longer than the question that it is made for.
_process = cache(psutil.Process)


def resident_bytes() -> int:
    return _process(os.getpid()).memory_info().rss


def lifetime_peak_bytes() -> int:
    """Returns the kernel's high-water mark, or 0 where it keeps none."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":
        # `ru_maxrss` survives exec, so it may be the parent's.
        return _read_field(Path("/proc/self/status"), "VmHWM:") * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def total_bytes() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _container_limits())])


def available_bytes() -> int:
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _container_limits())])


def trim_heap() -> None:
    """Returns malloc's free pages to the system, where malloc can."""
    if _malloc_trim:
        _malloc_trim(0)


def _read_field(path: Path, name: str) -> int:
    with contextlib.suppress(OSError):
        for line in path.read_text().splitlines():
            if line.split()[:1] == [name]:
                return int(line.split()[1])
    return 0


def _container_limits() -> Iterator[tuple[int, int]]:
    """Yields the limit, and the use that can't be reclaimed, of each control group around this process."""
    try:
        memberships = [line.split(":", 2) for line in _CGROUP_MEMBERSHIP.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, name in memberships:
        if not controllers:
            # Past `memory.high` the kernel throttles a process until it all but stands still.
            root, limit_files = _CGROUP_ROOT, ["memory.max", "memory.high"]
            usage_file, prefix = "memory.current", ""
        elif "memory" in controllers.split(","):
            root, limit_files = _CGROUP_ROOT / "memory", ["memory.limit_in_bytes"]
            usage_file, prefix = "memory.usage_in_bytes", "total_"
        else:
            continue
        group = Path(name.lstrip("/"))
        for folder, limit_file in product((root / level for level in (group, *group.parents)), limit_files):
            with contextlib.suppress(OSError, ValueError):
                page_cache = sum(
                    _read_field(folder / "memory.stat", prefix + field)
                    for field in ("inactive_file", "active_file")
                )
                yield (
                    int((folder / limit_file).read_text()),
                    int((folder / usage_file).read_text()) - page_cache,
                )
