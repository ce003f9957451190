"""Follows the copies that load weights from a mapped checkpoint."""

from typing import Any

from torch import Tensor

from superneurons._backends.base import Device
from superneurons._base import file_mappings
from superneurons._base import torch_private as private
from superneurons._base.storages import bytes_at
from superneurons._ops.op import Arguments, Op
from superneurons._plan.step import MIN_PAGE_BYTES
from superneurons._tiers import checkpoints
from superneurons._tiers.blocks import checksums_of


def after_copy(device: Device, op: Op, args: Arguments, result: Any) -> None:
    """Notes where a GPU's new tensor came from. The pages of the file then leave the process's memory."""
    source = args[op.is_in_place]
    if not isinstance(source, Tensor) or not source.is_cpu or not private.has_plain_shape(source):
        return
    if source.nbytes < MIN_PAGE_BYTES or not source.is_contiguous() or not device.is_plain(result):
        return
    # On a CPU, a weight that is cast for each use is read again at once.
    if source.untyped_storage().resizable() or (result.is_cpu and private.is_of_parameter(source)):
        return
    address = private.address_of(source.untyped_storage()) + int(source.storage_offset()) * source.itemsize
    if not (found := checkpoints.find_range(address, source.nbytes)):
        return
    storage = result.untyped_storage()
    if result.is_cuda and result.dtype is source.dtype and storage.nbytes() == source.nbytes:
        checkpoints.origins[storage] = checkpoints.FileRange(
            *found, checksums_of(bytes_at(address, source.nbytes))
        )
    file_mappings.drop_pages(address, source.nbytes)
