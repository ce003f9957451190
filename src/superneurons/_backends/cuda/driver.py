"""Makes the few calls of CUDA's driver that PyTorch doesn't offer, or not cheaply.

`cuda-bindings` has them all, but PyTorch brings that package only on Linux, and paging needs these calls most
on Windows. Depending on it would tie every user, with or without a GPU, to one major version of CUDA.

Unlike the runtime's calls, a failed one leaves no error pending for the next kernel's launch to raise.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from functools import cache

import torch
from torch.cuda import Stream

_LIBRARY_NAME = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_CAN_MAP_HOST_MEMORY, _UNIFIED_ADDRESSING = 19, 41
_PORTABLE_AND_MAPPED = 0x1 | 0x2
_ALREADY_ENABLED = 704
_RELAXED_CAPTURE = 2


class Driver:
    """Calls the driver. GPUs are named by their index, which is the same for the driver as for PyTorch."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._contexts: dict[int, c_void_p] = {}
        self._copy = library.cuMemcpyAsync
        self._copy.argtypes = (c_uint64, c_uint64, c_size_t, c_void_p)

    def shares_addresses_with_host(self, index: int) -> bool:
        """Returns whether kernels find the memory from `allocate_pinned` at the host's own addresses."""
        return self._attribute(_UNIFIED_ADDRESSING, index) and self._attribute(_CAN_MAP_HOST_MEMORY, index)

    def allocate_pinned(self, index: int, size_bytes: int) -> int | None:
        address, capture_mode = c_void_p(), c_int(_RELAXED_CAPTURE)
        with self._on(index):
            # In the usual mode, this would spoil a graph that any thread is capturing.
            self._library.cuThreadExchangeStreamCaptureMode(byref(capture_mode))
            failed = self._library.cuMemHostAlloc(byref(address), c_size_t(size_bytes), _PORTABLE_AND_MAPPED)
            self._library.cuThreadExchangeStreamCaptureMode(byref(capture_mode))
        return None if failed else address.value

    def free_pinned(self, index: int, address: int) -> None:
        with self._on(index):
            self._library.cuMemFreeHost(c_void_p(address))

    def allocate(self, index: int, size_bytes: int) -> int | None:
        """Allocates on a GPU, outside PyTorch's allocator, or returns None."""
        address = c_uint64()
        with self._on(index):
            failed = self._library.cuMemAlloc_v2(byref(address), c_size_t(size_bytes))
        return None if failed else address.value

    def free(self, index: int, address: int) -> None:
        with self._on(index):
            self._library.cuMemFree_v2(c_uint64(address))

    def synchronize(self, index: int) -> None:
        """Waits for a GPU. It doesn't raise a kernel's error, which the program's own next call will."""
        with self._on(index):
            self._library.cuCtxSynchronize()

    def open_access(self, index: int, peer: int) -> bool:
        """Lets one GPU read and write another's memory, if it can."""
        if not torch.cuda.can_device_access_peer(index, peer):
            return False
        with self._on(index):
            return self._library.cuCtxEnablePeerAccess(self._context(peer), 0) in (0, _ALREADY_ENABLED)

    def copier_on(self, stream: Stream) -> Callable[[int, int, int], None]:
        """Starts copies, given a target, a source and a size. The addresses tell the direction."""
        copy, handle, index = self._copy, stream.cuda_stream, stream.device.index

        def start(target: int, source: int, size_bytes: int) -> None:
            if size_bytes and copy(target, source, size_bytes, handle):
                # This thread may have no context yet. Choosing one for every copy would double the cost.
                with self._on(index):
                    self._check(copy(target, source, size_bytes, handle), "start a copy")

        return start

    def _attribute(self, attribute: int, index: int) -> bool:
        value = c_int()
        failed = self._library.cuDeviceGetAttribute(byref(value), attribute, self._device(index))
        return not failed and bool(value.value)

    def _device(self, index: int) -> c_int:
        device = c_int()
        self._check(self._library.cuDeviceGet(byref(device), index), f"find cuda:{index}")
        return device

    def _context(self, index: int) -> c_void_p:
        """Returns the context that PyTorch uses. Like PyTorch, we keep it for the life of the process."""
        if index not in self._contexts:
            context = c_void_p()
            result = self._library.cuDevicePrimaryCtxRetain(byref(context), self._device(index))
            self._check(result, f"open cuda:{index}")
            self._contexts[index] = context
        return self._contexts[index]

    @contextmanager
    def _on(self, index: int) -> Iterator[None]:
        self._check(self._library.cuCtxPushCurrent_v2(self._context(index)), f"use cuda:{index}")
        try:
            yield
        finally:
            self._library.cuCtxPopCurrent_v2(byref(c_void_p()))

    def _check(self, result: int, action: str) -> None:
        if result:
            text = c_char_p()
            self._library.cuGetErrorString(result, byref(text))
            raise RuntimeError(f"CUDA couldn't {action}: {(text.value or b'unknown').decode()} ({result}).")


@cache
def _load() -> Driver | str:
    if torch.version.hip:
        return "it needs NVIDIA's driver, and this is a ROCm build of torch"
    try:
        library = ctypes.CDLL(_LIBRARY_NAME)
    except OSError:
        return f"CUDA's driver, {_LIBRARY_NAME}, couldn't be loaded"
    if not hasattr(library, "cuMemcpyAsync"):
        return f"{_LIBRARY_NAME} lacks the driver's copies"
    return "CUDA's driver couldn't be started" if library.cuInit(0) else Driver(library)


def driver_for(device: torch.device) -> Driver | str:
    """Returns the driver, or the reason why it can't be used with this device."""
    driver = _load()
    if isinstance(driver, Driver) and not driver.shares_addresses_with_host(device.index):
        return f"kernels on {device} can't address the host's memory"
    return driver


def why_unaddressable(device: torch.device, *, is_on_windows: bool) -> str:
    """Returns why kernels can't use pinned memory, if so.

    On Linux they can even without the driver's calls.
    """
    if isinstance(driver := driver_for(device), Driver):
        return ""
    return driver if is_on_windows or isinstance(_load(), Driver) else ""
