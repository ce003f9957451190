"""Reads the gradients of tensors that a search of the heap has found, whichever thread they belong to.

`weight.grad = None` frees the gradient before it clears the field, and lets other threads run meanwhile.
One that reads the field then gets freed memory. So it is read only while no other thread is known to train.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor

from superneurons._base import torch_private as private

_trainers: dict[int, threading.Thread] = {}


@private.never_compile
def note_trainer() -> None:
    """Notes that this thread may free gradients, unless it is running a backward pass for one that does."""
    if private.running_backward_node() is None:
        _trainers[threading.get_ident()] = threading.current_thread()


@contextmanager
def training() -> Iterator[None]:
    """Counts this thread as a trainer until the `with` ends."""
    note_trainer()
    try:
        yield
    finally:
        _trainers.pop(threading.get_ident(), None)


def are_readable() -> bool:
    others = _trainers.copy()
    own = others.pop(threading.get_ident(), None)
    # A GPU's backward pass has a thread of its own, for which its trainer waits.
    waiting = not (own and own.is_alive()) and private.running_backward_node() is not None
    return sum(thread.is_alive() for thread in others.values()) <= waiting


def gradient_of(tensor: Tensor) -> Tensor | None:
    """Returns a leaf's gradient, or None if it has none or another thread may be freeing it."""
    return tensor.grad if tensor.is_leaf and are_readable() else None


def gradients_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [gradient for gradient in map(gradient_of, tensors) if gradient is not None]
