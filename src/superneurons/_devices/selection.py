"""From the `device` argument to a back end."""

import sys

import torch

from superneurons._devices.base import Device
from superneurons._devices.cpu import CpuDevice
from superneurons._devices.cuda import CudaDevice
from superneurons._devices.cuda_driver import CudaDriver


def open_device(name: torch.device | str | int | None) -> Device:
    if name is None:
        name = torch.accelerator.current_accelerator(check_available=True) or "cpu"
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
    index = torch.cuda.current_device() if device.index is None else device.index
    return CudaDevice(CudaDriver(torch.device("cuda", index)))


def _open_cpu() -> Device:
    if sys.platform != "linux":
        return CpuDevice("it needs Linux")
    try:
        from superneurons._devices.cpu_pooled import PooledCpuDevice, attach_pool
    except ImportError:
        return CpuDevice("it wasn't built; reinstall with a C compiler and Python's headers")
    return PooledCpuDevice() if attach_pool() else CpuDevice("this build of PyTorch has its own allocator")
