"""Writes the errors for a budget that can't be met."""

import sys
from types import FrameType

from superneurons._backends.base import Device
from superneurons._base.errors import BudgetError, spill_error
from superneurons._base.places import describe_place, is_in_optimizer
from superneurons._base.sizes import MIB, format_size
from superneurons._base.text import printable
from superneurons._tiers.tiers import Tiers


def needed_budget_bytes(device: Device, use_bytes: int) -> int:
    """Returns a budget that leaves this much below its margin, and some for run-to-run noise."""
    fixed_bytes, share = device.margin()
    return max(int((use_bytes + fixed_bytes) / (1 - share)), device.budget_bytes) + 8 * MIB


def explain_shortage(
    device: Device,
    tiers: Tiers,
    doing: str,
    need_bytes: int,
    *,
    pages: bool,
    hint: str = "",
) -> Exception:
    if tiers.failure:
        return spill_error(*tiers.failure)

    # A frame that held itself would keep every caller's tensors alive, after slicing has got past the error.
    frame = sys._getframe(1)
    state = "" if pages and not tiers.ran_out else "weights, gradients, optimizer state, "
    return _stopped_at(
        device,
        doing + describe_place(frame),
        need_bytes,
        held=f"that can't be evicted ({state}tensors in use{device.also_counted})",
        other_remedies=f"{_other_remedies(tiers, pages, is_in_optimizer(frame))}.{hint}",
    )


def explain_refusal_outside_ops(device: Device, tiers: Tiers, need_bytes: int, frame: FrameType) -> Exception:
    if tiers.failure:
        return spill_error(*tiers.failure)
    batch = "" if is_in_optimizer(frame) else " or use a smaller batch"
    return _stopped_at(
        device,
        f"code outside any op{describe_place(frame)}",
        need_bytes,
        held="in use",
        other_remedies=f"{batch}. What a compiled region holds can't leave until it returns, so compile a "
        "large model block by block.",
    )


def _stopped_at(
    device: Device, place: str, need_bytes: int, *, held: str, other_remedies: str
) -> BudgetError:
    """Builds the error. `held` describes what is in use, and `other_remedies` follows the first remedy."""
    used_bytes = device.used_bytes()
    needed_bytes = needed_budget_bytes(device, used_bytes + need_bytes)
    needed = format_size(needed_bytes, round_up=True)
    need = f", which needs {format_size(need_bytes)}," if need_bytes else ","
    remedy = f"Raise the budget to {needed}"
    if device.out_of_reach:
        remedy = f"{device.out_of_reach} Free some of its memory"
    return BudgetError(
        f"This step needs about {needed} to go on; the budget is {format_size(device.budget_bytes)}.\n"
        f"It stopped at {printable(place)}{need} beside {format_size(used_bytes)} {held}.\n"
        f"{remedy}{other_remedies}",
        device.budget_bytes,
        needed_bytes,
    )


def _other_remedies(tiers: Tiers, pages: bool, is_update: bool) -> str:
    """Lists ways out. An optimizer's need depends neither on the batch nor on saved tensors."""
    batch = "" if is_update else " or use a smaller batch"
    if shortage := next((tier.shortage for tier in tiers.members if tier.shortage), None):
        return f"{batch}. {shortage.explain().removesuffix('.')}"
    if tiers.ran_out:
        return f"{batch}, or allow more offloading: host_limit or disk_limit was reached"
    if is_update:
        return "" if pages else ', or allow "page", so that the optimizer\'s state can leave memory'
    if not tiers.members or not tiers.takes_activations:
        return f'{batch}, or allow "offload" with a spill_dir, since only part of a step can be recomputed'
    return batch


def explain_entry(device: Device, used_bytes: int) -> BudgetError:
    budget_bytes, needed_bytes = device.budget_bytes, needed_budget_bytes(device, used_bytes)
    return BudgetError(
        f"The budget is {format_size(budget_bytes)}, but {format_size(used_bytes)} is already in use "
        f"on {device.torch_device}. A budget covers everything, weights included.\nRaise it to "
        f"{format_size(needed_bytes, round_up=True)} plus room for a step, or free memory first.",
        budget_bytes,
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
