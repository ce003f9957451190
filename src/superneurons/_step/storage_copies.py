"""Copies a paged GPU storage by way of a kernel. Without our C code, CUDA is told the wrong direction.

An op fetches its operands first. But `torch.save` takes each storage's address before it copies any, and
that keeps them all where they are.
"""

import contextlib
import functools
from typing import Any

from torch import UntypedStorage

from superneurons._base import torch_private as private
from superneurons._base.sizes import MIB
from superneurons._base.storages import as_bytes
from superneurons._memory.paging import pages

_PIECE_BYTES = MIB
"""PyTorch's allocator serves this much from its small blocks, for which there is nearly always room."""


def copying_by_kernel(original: private.Kernel) -> private.Kernel:
    """Returns what is to stand in for `UntypedStorage.copy_`."""

    @functools.wraps(original)
    def copy(target: UntypedStorage, source: Any, *args: Any, **kwargs: Any) -> Any:
        page = pages.find(source) if isinstance(source, UntypedStorage) and source.is_cuda else None
        if page and page.is_away and not page.is_unreachable and source.nbytes() == target.nbytes():
            # A checkpoint mustn't fail for want of room, and drivers are reported to go by the addresses.
            with contextlib.suppress(RuntimeError):
                to, of = as_bytes(target), as_bytes(source)
                for start in range(0, len(of), _PIECE_BYTES):
                    piece = slice(start, start + _PIECE_BYTES)
                    to[piece].copy_(of[piece].bitwise_or(0))
                return target
        return original(target, source, *args, **kwargs)

    private.never_compile(copy)
    return copy
