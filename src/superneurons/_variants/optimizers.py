"""Runs an optimizer on some of its weights, and tells whether it has changed, for the update in backward."""

import weakref
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from superneurons._base import torch_private as private
from superneurons._base.storages import Layout
from superneurons._variants.splitting import suit_the_fused_kernel

Group = dict[str, Any]


def is_pytorchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.split(".")[:2] == ["torch", "optim"]


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]


def state_of(weight: Tensor, optimizer: Optimizer) -> list[Tensor]:
    return [item for item in optimizer.state.get(weight, {}).values() if isinstance(item, Tensor)]


def why_not_separable(optimizer: Optimizer, *, has_closure: bool) -> str:
    """Says why the optimizer's step can't be taken in parts, if it can't."""
    kind = type(optimizer)
    if not is_pytorchs(optimizer) or kind is torch.optim.LBFGS:
        return f"{kind.__name__} isn't known to update each weight by itself"
    if has_closure or private.has_other_step_hooks(optimizer):
        return "the optimizer's step has a closure or a hook"
    weights = [each for each in weights_of(optimizer) if private.has_plain_shape(each) and each.numel()]
    if len({(private.storage_identity(each), each.storage_offset()) for each in weights}) < len(weights):
        return "two weights share their memory, so the order of their updates matters"
    return "a GradScaler drives the optimizer" if hasattr(optimizer, "found_inf") else ""


def changes_foreach_kernels(optimizer: Optimizer) -> bool:
    """Says whether one of its weights could change which foreach kernels the weights beside it get.

    On a GPU, one odd tensor sends a whole list down a path that rounds differently. Parts of that list
    would not follow it there.
    """
    # Adafactor alone doesn't choose foreach ops by default.
    default = not isinstance(optimizer, torch.optim.Adafactor)
    for group in optimizer.param_groups:
        foreach = group.get("foreach", False)
        uses_foreach = not group.get("fused") and (default if foreach is None else foreach)
        if uses_foreach and any(_is_odd(weight, optimizer) for weight in group["params"]):
            return True
    return False


def _is_odd(weight: Tensor, optimizer: Optimizer) -> bool:
    if weight.is_cpu or weight.grad is None:
        return False
    # By default, a group with a subclass among its weights gets no foreach ops at all.
    if not private.has_plain_shape(weight):
        return True
    # Counters on the device go into foreach ops too, and there they match only a weight without dimensions.
    counter = optimizer.state.get(weight, {}).get("step")
    if not weight.ndim and isinstance(counter, Tensor) and not counter.is_cpu:
        return True
    shaped = [item for item in state_of(weight, optimizer) if item.ndim]
    return not suit_the_fused_kernel([weight, weight.grad, *shaped])


def restricted(optimizer: Optimizer, groups: list[Group], chosen: Container[int]) -> Optimizer:
    """Returns an optimizer with the same state, for the weights in `groups` whose `id` is chosen.

    The script's own is never edited, since a signal's handler or another thread may save it at any moment.
    """
    part = object.__new__(type(optimizer))
    vars(part).update(vars(optimizer))
    part.param_groups = [
        {**group, "params": [weight for weight in group["params"] if id(weight) in chosen]}
        for group in groups
    ]
    return part


def settings_of(optimizer: Optimizer, device: torch.device) -> list[object]:
    """Returns what a step depends on besides weights, gradients and state, in a form that can be compared."""

    def frozen(value: Any) -> object:
        if isinstance(value, list | tuple):
            return list(map(frozen, value))
        return (id(value), private.version_of(value)) if isinstance(value, Tensor) else value

    groups = [
        {name: list(map(id, value)) if name == "params" else frozen(value) for name, value in group.items()}
        for group in optimizer.param_groups
    ]
    return [groups, torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)]


class Binding:
    """Records which gradient, state and memory a weight has. No op sees an assignment that changes them."""

    def __init__(self, weight: Tensor, optimizer: Optimizer) -> None:
        self.weight = weight
        self._objects = self._objects_now(optimizer)
        tensors = filter(
            private.has_plain_shape, (each for each in self._objects if isinstance(each, Tensor))
        )
        self._memory = [(each, weakref.ref(each.untyped_storage()), Layout.of(each)) for each in tensors]

    def holds(self, optimizer: Optimizer) -> bool:
        return list(map(id, self._objects)) == list(map(id, self._objects_now(optimizer))) and all(
            private.has_plain_shape(each)
            and each.untyped_storage() is storage()
            and Layout.of(each) == layout
            for each, storage, layout in self._memory
        )

    def _objects_now(self, optimizer: Optimizer) -> list[object]:
        return [self.weight, self.weight.grad, *optimizer.state.get(self.weight, {}).values()]
