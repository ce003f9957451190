"""Gets slabs from the driver or the system, and gives each back once it is gone and the GPU is done with it.

Pinned slabs are the driver's own. Kernels find those at the host's addresses on Linux, Windows and WSL2
alike, which isn't so for memory that is pinned afterwards.
"""

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from superneurons._backends.cuda.driver import Driver
from superneurons._backends.cuda.streams import ComputeStreams, holdups
from superneurons._tiers.ranges import Slab

_PORTABLE = 1

_inherited: list[object] = []
"""A forked child doesn't get the slabs, and may map something else there. It must never unmap them."""


def pinned(driver: Driver, compute: ComputeStreams, size_bytes: int) -> Slab | None:
    index = compute.device.index
    with holdups:
        if (address := driver.allocate_pinned(index, size_bytes)) is None:
            return None

    def release() -> None:
        driver.synchronize(index)
        _pass_to_children(address, size_bytes, is_passed=True)  # The driver may reuse the addresses.
        driver.free_pinned(index, address)

    _pass_to_children(address, size_bytes, is_passed=False)
    return _slab(address, size_bytes, release)


def on_gpu(driver: Driver, index: int, user: int, size_bytes: int) -> Slab | None:
    """Returns a slab on the GPU `index`, for the streams of the GPU `user`."""
    if (address := driver.allocate(index, size_bytes)) is None:
        return None

    def release() -> None:
        driver.synchronize(user)
        driver.free(index, address)

    return _slab(address, size_bytes, release)


def ordinary(compute: ComputeStreams, size_bytes: int) -> Slab | None:
    try:
        mapping = mmap.mmap(-1, size_bytes, access=mmap.ACCESS_COPY)
    except OSError:
        return None
    device, address = compute.device, ctypes.addressof(ctypes.c_char.from_buffer(mapping))

    def release() -> None:
        torch.cuda.synchronize(device)
        mapping.close()

    _pass_to_children(address, size_bytes, is_passed=False)
    return _slab(address, size_bytes, release)


def registered(compute: ComputeStreams, size_bytes: int) -> Slab | None:
    """Pins a slab through PyTorch, where the driver can't be called.

    Under Windows, only copies may use it.
    """
    if not (memory := ordinary(compute, size_bytes)):
        return None
    device = compute.device

    def register() -> bool:
        torch.cuda.set_device(device)
        return int(torch.cuda.cudart().cudaHostRegister(memory.address, size_bytes, _PORTABLE)) == 0

    def release() -> None:
        torch.cuda.synchronize(device)
        torch.cuda.cudart().cudaHostUnregister(memory.address)

    # A failure stays pending on its thread, where the next kernel launch would raise it.
    with holdups, ThreadPoolExecutor(1) as scratch_thread:
        is_pinned = scratch_thread.submit(register).result()
    return _slab(memory.address, size_bytes, release) if is_pinned else None


def _slab(address: int, size_bytes: int, release: Callable[[], None]) -> Slab:
    slab = Slab(address, size_bytes)
    weakref.finalize(slab, _release_in, os.getpid(), release).atexit = False
    return slab


def _release_in(process: int, release: Callable[[], None]) -> None:
    if os.getpid() == process:
        release()
    else:
        _inherited.append(release)


def _pass_to_children(address: int, size_bytes: int, *, is_passed: bool) -> None:
    """Sets whether forked children inherit a range.

    Linux copies pinned private pages into each loader worker, and a worker keeps shared ones alive.
    """
    if sys.platform == "linux":
        advice = mmap.MADV_DOFORK if is_passed else mmap.MADV_DONTFORK
        ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(size_bytes), advice)
