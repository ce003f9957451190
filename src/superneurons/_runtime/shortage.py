"""The error for a budget that can't be met."""

import inspect
from pathlib import Path

import torch

from superneurons import _torch_private as private
from superneurons._devices.base import Device
from superneurons._errors import BudgetError, SpillError
from superneurons._reporting.text import printable
from superneurons._sizes import MIB, format_size
from superneurons._tiers.unified import UnifiedPool

_LIBRARY_FOLDERS = (Path(torch.__file__).parent, Path(__file__).parents[1])


def needed_budget_bytes(device: Device, use_bytes: int) -> int:
    """A budget that leaves this much below its margin, with some to spare for run-to-run noise."""
    return max(use_bytes + device.margin_bytes(2 * use_bytes), device.budget_bytes) + 8 * MIB


def explain_shortage(device: Device, pool: UnifiedPool, doing: str, need_bytes: int) -> Exception:
    if pool.failure:
        error = SpillError(pool.failure[1])
        error.errno = pool.failure[0]
        return error

    held_bytes = device.used_bytes()
    needed_bytes = needed_budget_bytes(device, held_bytes + need_bytes)
    needed = format_size(needed_bytes, round_up=True)
    remedy = f"Raise the budget to {needed} or use a smaller batch"
    if pool.ran_out:
        remedy += ", or allow more offloading: host_limit or disk_limit was reached"
    elif not pool.tiers:
        remedy += ', or allow "offload" with a spill_dir, since only part of a step can be recomputed'
    return BudgetError(
        f"This step needs about {needed} to go on; the budget is {format_size(device.budget_bytes)}.\n"
        f"It stopped at {printable(doing + _place())}, which needs up to {format_size(need_bytes)}, beside "
        f"{format_size(held_bytes)} that can't be evicted (weights, gradients, optimizer state, tensors in "
        f"use{', the interpreter' if device.torch_device.type == 'cpu' else ''}).\n{remedy}.",
        device.budget_bytes,
        needed_bytes,
    )


def _place() -> str:
    """The backward node or innermost module, and the innermost line outside PyTorch and this package."""
    owner = private.running_backward_node()
    line = ""
    frame = inspect.currentframe()
    while frame and not line:
        code = frame.f_code
        if owner is None and code.co_name == "forward" and "." in code.co_qualname:
            owner = code.co_qualname.split(".")[-2]
        path = Path(code.co_filename)
        if not any(path.is_relative_to(folder) for folder in _LIBRARY_FOLDERS):
            line = f" ({path.name}:{frame.f_lineno})"
        frame = frame.f_back
    return f" in {owner}{line}" if owner else line
