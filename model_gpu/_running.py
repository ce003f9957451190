"""Talks to the model GPU that this process is running on."""

import ctypes
import functools
import importlib.util
import sys
import time
from dataclasses import dataclass, fields


@dataclass(frozen=True, slots=True)
class Counts:
    """Totals over all devices since the process started, except for the two that say "now"."""

    busy_seconds: float
    """Time spent in kernels."""
    kernels: int
    bytes_in: int
    """Copied from the host to a device."""
    bytes_out: int
    bytes_in_place: int
    """Operands that kernels used where they lay, in pinned memory or on a peer."""
    bytes_from_peer: int
    """Copied straight from another device, by a stream of the device that received them."""
    bytes_to_peer: int
    bytes_from_disk: int
    """Read from files into pinned memory, in timed mode."""
    bytes_to_disk: int
    misdirected_copies: int
    """Copies whose stated direction didn't match their addresses, which CUDA leaves undefined."""
    maps: int
    unmaps: int
    mallocs: int
    device_syncs: int
    stream_syncs: int
    event_syncs: int
    pinned_bytes: int
    """Pinned now."""
    device_bytes: int
    """Allocated now, which leaves out what contexts, kernels and libraries take."""
    races: int
    """Uses of memory that weren't ordered after a conflicting use. Only computing mode looks for them."""


def is_active() -> bool:
    return sys.platform == "linux" and hasattr(ctypes.CDLL(None), "model_gpu_now")


def is_computing() -> bool:
    return is_active() and bool(_library().model_gpu_is_computing())


def now() -> float:
    """The host's simulated time, in seconds."""
    return float(_library().model_gpu_now())


def counts() -> Counts:
    count = _library().model_gpu_count
    values = {field.name: count(field.name.encode()) for field in fields(Counts)}
    busy_seconds = values.pop("busy_seconds")
    return Counts(busy_seconds, **{name: round(value) for name, value in values.items()})


def limit_pinning(size_bytes: int | None) -> None:
    """Makes pinning fail where it would take `counts().pinned_bytes` above this. None lifts the limit."""
    if size_bytes is not None and size_bytes < 0:
        raise ValueError(f"size_bytes is {size_bytes}. Give zero to forbid pinning, or None for no limit.")
    _library().model_gpu_limit_pinning(ctypes.c_int64(-1 if size_bytes is None else size_bytes))


def prepare_torch() -> None:
    """Turns off what the model lacks, and installs computing mode's kernels. Call it before using CUDA.

    It does nothing in a process that isn't on the model GPU.
    """
    if not is_active():
        return
    import torch

    # The public flag can't be set once PyTorch's test utilities are imported.
    torch._C._set_cudnn_enabled(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    if is_computing():
        from model_gpu._twins import install_twins

        install_twins()
    else:
        # A program that times itself must see the host that the card sees, with its speed and its waits.
        # Like the real clock, this one runs no Python and keeps the GIL.
        clock = ctypes.PyDLL(None).model_gpu_now
        clock.restype = ctypes.c_double
        time.perf_counter = clock
        _ignore_bytes_in_checksums()


def _ignore_bytes_in_checksums() -> None:
    """Gives all raw memory the same 128-bit hash. Timed copies move no bytes, so it would never match."""
    if importlib.util.find_spec("xxhash"):
        import xxhash

        real = xxhash.xxh3_128
        xxhash.xxh3_128 = lambda *args, **kwargs: real(
            *(b"" if type(each) is memoryview else each for each in args), **kwargs
        )


@functools.cache
def _library() -> ctypes.CDLL:
    if not is_active():
        raise RuntimeError("This process isn't on the model GPU. Start it with: python -m model_gpu COMMAND")
    library = ctypes.CDLL(None)
    library.model_gpu_is_computing.restype = ctypes.c_bool
    library.model_gpu_now.restype = ctypes.c_double
    library.model_gpu_count.restype = ctypes.c_double
    library.model_gpu_limit_pinning.restype = None
    return library
