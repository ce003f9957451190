"""Works out how much memory an op that was refused would have taken in all."""

from typing import NamedTuple

import torch
from torch import Tensor

from superneurons._backends.base import Device
from superneurons._base import torch_private as private
from superneurons._base.storages import unobserved
from superneurons._memory.paging import pages
from superneurons._ops import allowlist
from superneurons._ops.costs import OpCost, guess_output_bytes
from superneurons._ops.op import Arguments, Keywords, Op, operands_of, tensors_in


class Need(NamedTuple):
    """Describes what a refused op or allocation takes."""

    more_bytes: int
    """It takes this much beyond what is in use."""
    operands: tuple[tuple[int, int], ...] = ()
    """These are the identity and size of each storage that it reads, and that is in memory."""
    backward_bytes: int = 0
    """Its backward will take about this much in all, if it has one."""


def own_bytes_of(
    device: Device, op: Op, args: Arguments, kwargs: Keywords, cost: OpCost | None, asked_bytes: int
) -> int:
    """Works out the results and scratch memory of an op that was stopped at `asked_bytes`."""
    if cost and cost.runs and cost.peak_bytes >= asked_bytes:
        return cost.peak_bytes
    result_bytes = _result_bytes(op, args, kwargs)
    workspace_bytes = _workspace_bytes(op, _read_by(device, op, args, kwargs), result_bytes)
    return max(asked_bytes, result_bytes + workspace_bytes)


def need_of(device: Device, op: Op, args: Arguments, kwargs: Keywords, own_bytes: int) -> Need:
    """Adds an op's operands to its `own_bytes`. The result holds only until one of them is paged."""
    operands = _read_by(device, op, args, kwargs)
    storages = {tensor.untyped_storage() for tensor in operands}
    here = tuple((private.identity_of(each), each.nbytes()) for each in storages if not pages.is_out(each))
    away_bytes = sum(storage.nbytes() for storage in storages if pages.is_out(storage))
    gradient_bytes = sum(tensor.nbytes for tensor in operands if tensor.requires_grad)
    backward_bytes = 0
    if gradient_bytes and torch.is_grad_enabled():
        # It makes the operands' gradients, from the operands, the result and the result's gradient.
        backward_bytes = sum(each.nbytes() for each in storages) + 2 * own_bytes + gradient_bytes
    return Need(away_bytes + own_bytes, here, backward_bytes)


def _read_by(device: Device, op: Op, args: Arguments, kwargs: Keywords) -> list[Tensor]:
    return [] if op.reads_only_shape else list(filter(device.is_plain, operands_of(args, kwargs)))


def _result_bytes(op: Op, args: Arguments, kwargs: Keywords) -> int:
    """Sizes the results by the op's kernel for tensors without data, or returns zero if it has none."""
    if op.is_in_place or op.fills_its_results or op.is_collective:
        return 0
    if op.has_known_size:
        # The first such kernel imports the compiler, whose memory would be missed if the op is then sliced.
        return guess_output_bytes(op, args, kwargs, tensors_in(args))

    def without_data(argument: object) -> object:
        if isinstance(argument, list):
            return list(map(without_data, argument))
        if isinstance(argument, Tensor):
            return torch.empty_strided(argument.shape, argument.stride(), dtype=argument.dtype, device="meta")
        if isinstance(argument, torch.Generator):
            return None
        return torch.device("meta") if isinstance(argument, torch.device) else argument

    try:
        with unobserved():
            args = tuple(map(without_data, args))
            kwargs = {name: without_data(argument) for name, argument in kwargs.items()}
            if "device" in op.positions and op.positions["device"] >= len(args):
                kwargs["device"] = torch.device("meta")
            return sum(tensor.nbytes for tensor in tensors_in([op.kernel(*args, **kwargs)]))
    except Exception:  # Such kernels are optional, and may be anybody's code.
        return 0


def _workspace_bytes(op: Op, operands: list[Tensor], result_bytes: int) -> int:
    if "convolution" in op.name:
        # The libraries copy operands and results into layouts of their own.
        return sum(tensor.nbytes for tensor in operands) + result_bytes
    if op.is_pointwise or op.is_reduction or op.overwrites or op.family in allowlist.STRIDE_READERS:
        return 0
    return sum(tensor.nbytes for tensor in operands if not tensor.is_contiguous())
