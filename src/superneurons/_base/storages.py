"""Views storages as raw bytes, and describes tensors as views of storages."""

import ctypes
import math
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from superneurons._base import torch_private as private

# Unlike a ctypes array, this doesn't make a new type for every size.
_view_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200


def host_bytes(storage: UntypedStorage) -> memoryview:
    """Returns a view of a CPU storage's bytes. The caller must keep the storage alive."""
    return bytes_at(private.address_of(storage), storage.nbytes())


def bytes_at(address: int, size_bytes: int) -> memoryview:
    return _view_memory(address, size_bytes, _WRITABLE) if size_bytes else memoryview(b"")


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides our own tensor work from the user's modes, hooks and transforms."""
    with private.only_kernels(), private.no_torch_function():
        yield


def as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@cache
def _nothing(device: torch.device) -> Tensor:
    with unobserved(), torch.inference_mode(False):
        return torch.empty(0, device=device)


def counter_of(tensor: Tensor) -> Tensor:
    """Returns an empty tensor that shares this one's version counter, and not its memory."""
    with private.tracking_versions():
        counter = tensor.detach()
    counter.data = _nothing(tensor.device)
    return counter


class Exposure(IntEnum):
    """Says how far the program can reach a storage's memory without running an op."""

    NONE = 0
    ADDRESS = 1
    """The program has had its address, and may write it unseen."""
    POINTER = 2
    """NumPy, DLPack or a collective holds its memory for good, and may write it unseen."""
    RESIZED = 3
    """Its owner frees and refills it by hand."""


class Layout(NamedTuple):
    """Describes how a tensor views its storage, fully enough to make it again."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    conjugate: bool
    negative: bool

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        offset = int(tensor.storage_offset())
        return _shared_layout(
            tensor.dtype, tensor.shape, tensor.stride(), offset, tensor.is_conj(), tensor.is_neg()
        )

    @property
    def distinct_bytes(self) -> int:
        """Gives the size of its numbers, counting each that is broadcast only once."""
        sizes = (size for size, stride in zip(self.shape, self.strides, strict=True) if stride or not size)
        return math.prod(sizes) * self.dtype.itemsize

    def over(self, storage: UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, self.offset, self.shape, self.strides)
        if self.conjugate or self.negative:
            private.set_lazy_bits(tensor, self.conjugate, self.negative)
        return tensor


# A long step has thousands of operands and few layouts, and its records count against the budget.
_shared_layout = lru_cache(maxsize=1024)(Layout)
