"""Defines what autograd holds in place of a saved tensor."""

import weakref
from functools import cache

import torch
from torch import Tensor, UntypedStorage

from superneurons._base import torch_private as private
from superneurons._base.storages import Layout, unobserved
from superneurons._base.tally import Origin, Place
from superneurons._memory.records import Entry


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


class Saved:
    """Holds a tensor or, once handed over to the store, an entry and the tensor's version counter."""

    entry: Entry | None = None
    step: object = None
    """Stands for the step that saved it, if that step counts its saves."""
    number = -1
    """Among that step's saves."""
    was_loaded = False
    clock = 0
    origin: Origin | None = None
    """From the trace, for a tensor whose making wasn't watched."""
    place: Place | None = None
    takes_gradient = is_activation = is_tolerant = False
    """Only looked into with a tolerance. The last says that its backward node could take it rounded."""

    def __init__(self, tensor: Tensor, version: int) -> None:
        self.tensor = tensor
        self.version = version

    def leave_with_autograd(self) -> None:
        """Detaches the tensor, since holding an op's own output would tie it and its node in a cycle."""
        if not self.tensor.is_leaf:
            with private.tracking_versions():
                self.tensor = self.tensor.detach()

    def hand_over(self, entry: Entry) -> None:
        """Swaps the tensor for an entry. Any thread may, so readers take `tensor` before `entry`."""
        tensor = self.tensor
        self.layout = Layout.of(tensor)
        # Autograd saves a leaf itself, so assigning to its `.data` changes what backward reads.
        self._leaf = None if tensor.requires_grad else weakref.ref(tensor)
        counter = counter_of(tensor)
        self.entry, self.tensor = entry, counter

    def modified_error(self) -> RuntimeError:
        """Builds autograd's error for an in-place edit, since any saved-tensor hook turns its check off."""
        tensor = self.tensor
        shape = "nested" if tensor.is_nested else list(self.layout.shape if self.entry else tensor.shape)
        return RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: the tensor of shape {shape} saved for "
            f"{private.running_backward_node() or 'backward'} is at version {private.version_of(tensor)}; "
            f"expected version {self.version} instead. Hint: clone it before the edit, or find the edit with "
            "torch.autograd.set_detect_anomaly(True)."
        )

    def view(self, storage: UntypedStorage, *, is_only_read: bool) -> Tensor:
        """Returns the saved tensor over its restored storage. Torch functions must be off."""
        if self._leaf and (leaf := self._leaf()) is not None:
            return leaf
        with private.only_kernels():
            view = self.layout.over(storage)
        if is_only_read:
            return view
        # Sharing the counter matters if backward edits this, or is itself differentiated and saves it again.
        with private.tracking_versions():
            tensor = self.tensor.detach()
        with private.only_kernels():
            tensor.data = view
        return tensor
