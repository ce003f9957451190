"""The error for a budget that can't be met."""

from superneurons._devices.base import Device
from superneurons._errors import BudgetError, spill_error
from superneurons._reporting.text import printable
from superneurons._runtime.places import describe_place
from superneurons._sizes import MIB, format_size
from superneurons._tiers.unified import UnifiedPool


def needed_budget_bytes(device: Device, use_bytes: int) -> int:
    """A budget that leaves this much below its margin, with some to spare for run-to-run noise."""
    return max(use_bytes + device.margin_bytes(2 * use_bytes), device.budget_bytes) + 8 * MIB


def explain_shortage(
    device: Device, pool: UnifiedPool, doing: str, need_bytes: int, pages: bool, hint: str
) -> Exception:
    if pool.failure:
        return spill_error(*pool.failure)

    held_bytes = device.used_bytes()
    needed_bytes = needed_budget_bytes(device, held_bytes + need_bytes)
    needed = format_size(needed_bytes, round_up=True)
    remedy = f"Raise the budget to {needed} or use a smaller batch"
    if pool.ran_out:
        remedy += ", or allow more offloading: host_limit or disk_limit was reached"
    elif not pool.tiers or not pool.takes_activations:
        remedy += ', or allow "offload" with a spill_dir, since only part of a step can be recomputed'
    state = "" if pages and not pool.ran_out else "weights, gradients, optimizer state, "
    place = printable(doing + describe_place())
    return BudgetError(
        f"This step needs about {needed} to go on; the budget is {format_size(device.budget_bytes)}.\n"
        f"It stopped at {place}, which needs up to {format_size(need_bytes)}, beside "
        f"{format_size(held_bytes)} that can't be evicted ({state}tensors in use"
        f"{', the interpreter' if device.torch_device.type == 'cpu' else ''}).\n{remedy}.{hint}",
        device.budget_bytes,
        needed_bytes,
    )


def explain_thrashing(device: Device, replays: int, saved_bytes: int) -> BudgetError:
    needed_bytes = needed_budget_bytes(device, device.budget_bytes + saved_bytes // 4)
    return BudgetError(
        f"This step has replayed {replays} ops, because {format_size(device.budget_bytes)} leaves no room to "
        f"keep what it rebuilds.\nRaise the budget to {format_size(needed_bytes, round_up=True)}, "
        'or allow "offload".',
        device.budget_bytes,
        needed_bytes,
    )
