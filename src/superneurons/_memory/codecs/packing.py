"""Packs masks into bits and indices into fewer bytes. What made a tensor proves that nothing is lost."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from superneurons._base.storages import as_bytes, unobserved
from superneurons._memory.codecs.base import Allocate
from superneurons._memory.core import Core
from superneurons._memory.records import Version

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
_POOLED_DIMENSIONS = {
    "max_pool2d_with_indices": 2,
    "max_pool3d_with_indices": 3,
    "adaptive_max_pool2d": 2,
    "adaptive_max_pool3d": 3,
}
_GATHER_BITS = 0x0102040810204080
"""Multiplying eight bytes of 0 or 1 by this collects them in the top byte."""


class Packing(NamedTuple):
    item_bytes: int
    packed_bits: int
    """1 for a mask, whose items are all either zero or one positive value."""

    @property
    def error_bound(self) -> float:
        return 0

    def encoded_bytes(self, size_bytes: int) -> int:
        """Returns the size of the code. A mask's bits come after its one value."""
        header_bytes = self.item_bytes if self.packed_bits == 1 else 0
        return header_bytes + size_bytes // self.item_bytes * self.packed_bits // 8

    def encode(self, storage: UntypedStorage, allocate: Allocate) -> UntypedStorage:
        encoded = allocate(self.encoded_bytes(storage.nbytes()))
        with unobserved():
            items, data = as_bytes(storage).view(_INTEGERS[self.item_bytes]), as_bytes(encoded)
            if self.packed_bits > 1:
                data.view(_INTEGERS[self.packed_bits // 8]).copy_(items)
            else:
                data[: self.item_bytes].view(items.dtype).copy_(items.amax())
                words = items.bool().view(torch.int64)
                data[self.item_bytes :].copy_(words.mul_(_GATHER_BITS).bitwise_right_shift_(56))
        return encoded

    def decode(self, encoded: UntypedStorage, size_bytes: int, allocate: Allocate) -> UntypedStorage:
        storage = allocate(size_bytes)
        with unobserved():
            items, data = as_bytes(storage).view(_INTEGERS[self.item_bytes]), as_bytes(encoded)
            if self.packed_bits > 1:
                items.copy_(data.view(_INTEGERS[self.packed_bits // 8]))
            else:
                nonzero = data[: self.item_bytes].view(items.dtype)
                table = _bits_of_each_byte(storage.device).to(items.dtype) * nonzero
                torch.index_select(table, 0, data[self.item_bytes :].int(), out=items.view(-1, 8))
        return storage


def packing_of(core: Core, version: Version) -> Packing | None:
    if (call := version.call) is None:
        return None
    name = call.op.name
    if name in _POOLED_DIMENSIONS and version.result == 1:
        positions = math.prod(core.argument(call, 0).shape[-_POOLED_DIMENSIONS[name] :])
        return Packing(8, 16 if positions < 1 << 15 else 32) if positions < 1 << 31 else None
    is_boolean = name in _COMPARISONS or (name == "native_dropout" and version.result == 1)
    dtype = torch.bool if is_boolean else _dropout_mask_type(core, version)
    return Packing(dtype.itemsize, 1) if dtype and version.size_bytes % (8 * dtype.itemsize) == 0 else None


def _dropout_mask_type(core: Core, version: Version) -> torch.dtype | None:
    """Recognizes a CPU's dropout mask, which `bernoulli_` fills and `div_` scales."""
    call = version.call
    if call is None or call.op.name not in ("bernoulli_", "div_"):
        return None
    target = core.argument(call, 0)
    dtype: torch.dtype = target.dtype
    if math.prod(target.shape) * dtype.itemsize != version.size_bytes or target.negative:
        return None
    if call.op.name == "bernoulli_":
        return dtype
    divisor = core.argument(call, 1)
    is_scaling = isinstance(divisor, float) and 1e-4 < divisor <= 1
    return dtype if is_scaling and _dropout_mask_type(core, call.inputs[0]) == dtype else None


def _bits_of_each_byte(device: torch.device) -> Tensor:
    return torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device) & 1
