"""The operating system's figures for this process and its container."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def local_ranks() -> int:
    """How many of a job's processes share this machine's memory and disk."""
    return max(int(os.environ.get("LOCAL_WORLD_SIZE") or 1), 1)


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK") or 0)


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def lifetime_peak_bytes() -> int:
    """The kernel's high-water mark, or 0 where it keeps none."""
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
    if trim := getattr(_c_library(), "malloc_trim", None):
        trim(0)


@cache
def _c_library() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if sys.platform == "linux" else None


def _read_field(path: Path, name: str) -> int:
    with contextlib.suppress(OSError):
        for line in path.read_text().splitlines():
            if line.split()[:1] == [name]:
                return int(line.split()[1])
    return 0


def _container_limits() -> Iterator[tuple[int, int]]:
    """The limit, and the use that can't be reclaimed, of each control group around this process."""
    try:
        memberships = [line.split(":", 2) for line in _CGROUP_MEMBERSHIP.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, name in memberships:
        if not controllers:
            root, files = _CGROUP_ROOT, ("memory.max", "memory.current", "")
        elif "memory" in controllers.split(","):
            root, files = (
                _CGROUP_ROOT / "memory",
                ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
            )
        else:
            continue
        limit_file, usage_file, prefix = files
        group = Path(name.lstrip("/"))
        for folder in (root / level for level in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):
                page_cache = _read_field(folder / "memory.stat", f"{prefix}inactive_file")
                yield (
                    int((folder / limit_file).read_text()),
                    int((folder / usage_file).read_text()) - page_cache,
                )
