"""Chooses the back end for the `device` argument."""

import sys

import torch

from superneurons._backends import host_memory
from superneurons._backends.base import Device
from superneurons._backends.cpu.device import CpuDevice
from superneurons._backends.cuda.device import CudaDevice


def open_device(name: torch.device | str | int | None) -> Device:
    if name is None:
        return _open_default()
    try:
        device = torch.device("cuda", name) if isinstance(name, int) else torch.device(name)
    except RuntimeError:
        raise ValueError(f"device {name!r} is not a device. Use 'cpu', 'cuda' or 'cuda:1'.") from None
    if device.type == "cpu":
        return _open_cpu()
    if device.type != "cuda":
        raise ValueError(
            f"Budgets work on 'cpu' and 'cuda', not {device.type!r}. Pass one of those as device."
        )
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (device.index or 0) >= count:
        raise ValueError(f"device {name!r} isn't available: PyTorch sees {count} GPUs. Pass device='cpu'.")
    if device.index is not None:
        return _open_cuda(device, may_move=False)
    return _open_cuda(torch.device("cuda", _likely_gpu(count)), may_move=True)


def _open_cuda(device: torch.device, *, may_move: bool) -> Device:
    try:
        from superneurons._backends.cuda.pooled import PooledCudaDevice
        from superneurons._backends.cuda.takeover import why_no_pool
    except ImportError:
        reason = "it wasn't built, which needs Linux on x86-64, a C compiler and Python's headers"
    else:
        if not (reason := why_no_pool(device)):
            return PooledCudaDevice(device, may_move=may_move)
    return CudaDevice(device, may_move=may_move, why_no_pool=reason)


def _open_default() -> Device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator and accelerator.type == "cuda":
        return open_device("cuda")
    device = _open_cpu()
    if accelerator:
        device.note(f"The budget is on the CPU. Tensors on {accelerator.type!r} are left as they are.")
    return device


def _likely_gpu(count: int) -> int:
    """Guesses this rank's GPU.

    A trainer may not have chosen this rank's GPU yet, and a look at another would open a context there.
    """
    current = torch.cuda.current_device()
    has_chosen = current or torch.cuda.memory_reserved(current)
    return current if has_chosen else host_memory.local_rank() % count


def _open_cpu() -> Device:
    if sys.platform != "linux":
        return CpuDevice("it needs Linux")
    try:
        from superneurons._backends.cpu.pooled import PooledCpuDevice, attach_pool
    except ImportError:
        return CpuDevice("it wasn't built; reinstall with a C compiler and Python's headers")
    return PooledCpuDevice() if attach_pool() else CpuDevice("this build of PyTorch has its own allocator")
