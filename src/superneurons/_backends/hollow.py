"""Makes storages that have a size and no memory yet. Views of one work as usual, and reading it raises."""

import math
import weakref
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from superneurons._backends import storage_impl
from superneurons._base import torch_private as private
from superneurons._base.storages import Layout

identities: dict[int, weakref.ref[UntypedStorage]] = {}

is_possible = storage_impl.can_invalidate


def make(layout: Layout, device: torch.device, explanation: str) -> Tensor:
    """Returns a tensor without gaps over a hollow storage."""
    storage = UntypedStorage(0, device=device)
    # It is listed first, since a search for state on another thread may find the tensor as soon as it exists.
    identity = private.identity_of(storage)
    identities[identity] = weakref.ref(storage, partial(identities.pop, identity))
    storage_impl.set_size(storage, math.prod(layout.shape) * layout.dtype.itemsize)
    tensor = layout.over(storage)
    invalidate(storage, explanation)
    return tensor


def invalidate(storage: UntypedStorage, explanation: str) -> None:
    """Frees a storage's memory, and makes any access to its bytes raise."""
    private.explain_invalid_storage(storage, explanation)
    storage_impl.set_valid(storage, False)
    storage_impl.exchange(storage, UntypedStorage(0, device=storage.device))


def give_memory(storage: UntypedStorage, memory: UntypedStorage) -> None:
    """Gives a hollow storage the memory of another of its size, which is of no use afterwards."""
    storage_impl.exchange(storage, memory)
    storage_impl.set_valid(storage, storage_impl.is_valid(memory))
    del identities[private.identity_of(storage)]
