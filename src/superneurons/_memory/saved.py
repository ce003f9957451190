"""What autograd holds in place of a saved tensor."""

import weakref
from functools import cache

import torch
from torch import Tensor, UntypedStorage

from superneurons._base import torch_private as private
from superneurons._base.storages import Layout, unobserved
from superneurons._base.tally import Place
from superneurons._memory.records import Entry


@cache
def _nothing(device: torch.device) -> Tensor:
    with unobserved(), torch.inference_mode(False):
        return torch.empty(0, device=device)


def _counter_of(tensor: Tensor) -> Tensor:
    """An empty tensor that shares this one's version counter, and not its memory."""
    with private.tracking_versions():
        counter = tensor.detach()
    counter.data = _nothing(tensor.device)
    return counter


class Saved:
    """Holds a tensor or, once handed over to the cache, an entry and the tensor's version counter."""

    __slots__ = ("__weakref__", "_layout", "_leaf", "entry", "place", "tensor", "version")

    def __init__(self, tensor: Tensor, version: int) -> None:
        self.tensor = tensor
        self.version = version
        self.entry: Entry | None = None
        self.place: Place | None = None

    def hand_over(self, entry: Entry) -> None:
        """May run on another thread, so readers take `tensor` before they look at `entry`."""
        tensor = self.tensor
        self._layout = Layout.of(tensor)
        # Autograd saves a leaf itself, so assigning to its `.data` changes what backward reads.
        self._leaf = None if tensor.requires_grad else weakref.ref(tensor)
        counter = _counter_of(tensor)
        self.entry, self.tensor = entry, counter

    def modified_error(self) -> RuntimeError:
        """Any saved-tensor hook turns off autograd's check for in-place edits, so we make it instead."""
        tensor = self.tensor
        shape = "nested" if tensor.is_nested else list(self._layout.shape if self.entry else tensor.shape)
        return RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: the tensor of shape {shape} saved for "
            f"{private.running_backward_node() or 'backward'} is at version {private.version_of(tensor)}; "
            f"expected version {self.version} instead. Hint: clone it before the edit, or find the edit with "
            "torch.autograd.set_detect_anomaly(True)."
        )

    def view(self, storage: UntypedStorage, *, is_only_read: bool) -> Tensor:
        """To be called with torch functions off."""
        if self._leaf and (leaf := self._leaf()) is not None:
            return leaf
        with private.only_kernels():
            view = self._layout.over(storage)
        if is_only_read:
            return view
        # Sharing the counter matters if backward edits this, or is itself differentiated and saves it again.
        with private.tracking_versions():
            tensor = self.tensor.detach()
        with private.only_kernels():
            tensor.data = view
        return tensor
