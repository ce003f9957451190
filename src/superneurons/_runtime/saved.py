"""What autograd holds in place of a saved tensor."""

import weakref
from functools import cache

import torch
from torch import Tensor, UntypedStorage

from superneurons import _torch_private as private
from superneurons._runtime.records import Entry
from superneurons._storages import Layout, unobserved


@cache
def _nothing(device: torch.device) -> Tensor:
    with unobserved(), torch.inference_mode(False):
        return torch.empty(0, device=device)


def counter_of(tensor: Tensor) -> Tensor:
    """An empty tensor that shares this one's version counter, and not its memory."""
    with private.tracking_versions():
        counter = tensor.detach()
    counter.data = _nothing(tensor.device)
    return counter


class Saved:
    """Any saved-tensor hook turns off autograd's check for in-place edits, so this makes it instead."""

    __slots__ = ("tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.version = private.version_of(tensor)

    def shape(self) -> str:
        return "nested" if self.tensor.is_nested else str(list(self.tensor.shape))

    def check_unmodified(self) -> None:
        if (present := private.version_of(self.tensor)) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: the tensor of shape {self.shape()} saved for "
                f"{private.running_backward_node() or 'backward'} is at version {present}; expected version "
                f"{self.version} instead. Hint: clone it before the edit, or find the edit with "
                "torch.autograd.set_detect_anomaly(True)."
            )


class SavedView(Saved):
    """A view of a cache entry. `tensor` is only its version counter."""

    __slots__ = ("entry", "layout", "leaf")

    def __init__(self, tensor: Tensor, entry: Entry) -> None:
        super().__init__(counter_of(tensor))
        self.entry = entry
        self.layout = Layout.of(tensor)
        # Autograd saves a leaf itself, so assigning to its `.data` changes what backward reads.
        self.leaf = None if tensor.requires_grad else weakref.ref(tensor)

    def shape(self) -> str:
        return str(list(self.layout.shape))

    def view(self, storage: UntypedStorage) -> Tensor:
        if self.leaf and (leaf := self.leaf()) is not None:
            return leaf
        # Sharing the counter matters if backward is itself differentiated, and saves this again.
        with private.tracking_versions():
            tensor = self.tensor.detach()
        with unobserved():
            tensor.data = self.layout.over(storage)
        return tensor
