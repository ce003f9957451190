"""The error for a budget that can't be met."""

import sys
from types import FrameType

from superneurons._devices.base import Device
from superneurons._errors import BudgetError, spill_error
from superneurons._reporting.text import printable
from superneurons._runtime.places import describe_place, is_in_optimizer
from superneurons._sizes import MIB, format_size
from superneurons._tiers.unified import UnifiedPool


def needed_budget_bytes(device: Device, use_bytes: int) -> int:
    """A budget that leaves this much below its margin, with some to spare for run-to-run noise."""
    fixed_bytes, share = device.margin()
    return max(int((use_bytes + fixed_bytes) / (1 - share)), device.budget_bytes) + 8 * MIB


def explain_shortage(
    device: Device,
    pool: UnifiedPool,
    doing: str,
    need_bytes: int,
    *,
    pages: bool,
    hint: str = "",
    frame: FrameType | None = None,
) -> Exception:
    """`frame` is where it happened, if that isn't here."""
    if pool.failure:
        return spill_error(*pool.failure)

    frame = frame or sys._getframe()
    held_bytes = device.used_bytes()
    needed_bytes = needed_budget_bytes(device, held_bytes + need_bytes)
    needed = format_size(needed_bytes, round_up=True)
    state = "" if pages and not pool.ran_out else "weights, gradients, optimizer state, "
    need = f", which needs {format_size(need_bytes)}," if need_bytes else ","
    if device.out_of_reach:
        remedy = f"{device.out_of_reach} Free some of its memory"
    else:
        remedy = f"Raise the budget to {needed}"
    return BudgetError(
        f"This step needs about {needed} to go on; the budget is {format_size(device.budget_bytes)}.\n"
        f"It stopped at {printable(doing + describe_place(frame))}{need} beside "
        f"{format_size(held_bytes)} that can't be evicted ({state}tensors in use"
        f"{', the interpreter' if device.torch_device.type == 'cpu' else ''}).\n"
        f"{remedy}{_other_remedies(pool, pages, is_in_optimizer(frame))}.{hint}",
        device.budget_bytes,
        needed_bytes,
    )


def _other_remedies(pool: UnifiedPool, pages: bool, is_update: bool) -> str:
    """An optimizer's need doesn't depend on the batch, nor on what happens to saved tensors."""
    batch = "" if is_update else " or use a smaller batch"
    if pool.ran_out:
        return f"{batch}, or allow more offloading: host_limit or disk_limit was reached"
    if is_update:
        return "" if pages else ', or allow "page", so that the optimizer\'s state can leave memory'
    if not pool.tiers or not pool.takes_activations:
        return f'{batch}, or allow "offload" with a spill_dir, since only part of a step can be recomputed'
    return batch


def explain_thrashing(device: Device, replays: int, saved_bytes: int) -> BudgetError:
    needed_bytes = needed_budget_bytes(device, device.budget_bytes + saved_bytes // 4)
    return BudgetError(
        f"This step has replayed {replays} ops, because {format_size(device.budget_bytes)} leaves no room to "
        f"keep what it rebuilds.\nRaise the budget to {format_size(needed_bytes, round_up=True)}, "
        'or allow "offload".',
        device.budget_bytes,
        needed_bytes,
    )
