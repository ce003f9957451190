"""Undoes what an op did before PyTorch's allocator refused it, so that it can be run again."""

import contextlib
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from superneurons._backends.base import Device
from superneurons._base.sizes import MIB
from superneurons._base.storages import unobserved
from superneurons._ops.costs import OpCost
from superneurons._ops.op import Arguments, Keywords, Op
from superneurons._ops.recording import RandomState, default_generator

Undo = list[Callable[[], object]]

_CHEAP_BACKUP_BYTES = MIB


def prepare_undo(
    device: Device, op: Op, args: Arguments, kwargs: Keywords, cost: OpCost | None
) -> Undo | None:
    """Returns what takes back an op's random draws and writes, or None if they can't be taken back.

    What an op writes is backed up if that is cheap, or if its need has yet to be measured. After that, room
    for it is made in advance. A backup that doesn't fit means that nothing is left to evict.
    """
    undo: Undo = []
    if op.is_random:
        generator = op.argument("generator", args, kwargs) or default_generator(device.torch_device)
        undo.append(RandomState(generator).restore)
    if op.is_repeatable:
        return undo
    written = op.written_tensors(args, kwargs)
    if op.is_collective or op.is_listwise or cost is None or not all(map(device.is_plain, written)):
        return None
    size_bytes = sum(tensor.nbytes for tensor in written)
    if cost.runs and size_bytes > _CHEAP_BACKUP_BYTES:
        return None
    with contextlib.suppress(torch.OutOfMemoryError):
        backup = device.attempt(partial(_back_up, written), size_bytes)
        return [*undo, partial(_restore, written, backup)]
    return None


def _back_up(tensors: list[Tensor]) -> list[Tensor]:
    with unobserved():
        return [tensor.clone() for tensor in tensors]


def _restore(tensors: list[Tensor], backup: list[Tensor]) -> None:
    with unobserved():
        for tensor, copy in zip(tensors, backup, strict=True):
            # One that the op has resized held nothing that it reads.
            if tensor.shape == copy.shape:
                tensor.copy_(copy)
