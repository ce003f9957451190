"""Measures a job's state: what it has now, and what it is yet to load or make. It searches Python's heap."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from superneurons._backends.base import Device
from superneurons._base import torch_private as private
from superneurons._base.gradients import gradient_of, gradients_of
from superneurons._base.heap import all_tensors, instances_of
from superneurons._base.places import moving_modules
from superneurons._base.storages import unobserved
from superneurons._plan.step import MIN_PAGE_BYTES
from superneurons._tiers import checkpoints


class _Appetite(NamedTuple):
    """Counts the tensors of a weight's size that an optimizer has for each weight."""

    moments: int
    temporaries: int
    """Its foreach ops hold these for all weights at once."""


_APPETITES = {
    **dict.fromkeys(("Adam", "AdamW", "Adamax", "NAdam"), _Appetite(2, 1)),
    **dict.fromkeys(("Adadelta", "RAdam", "Rprop"), _Appetite(2, 2)),
    **dict.fromkeys(("ASGD", "RMSprop"), _Appetite(1, 1)),
    "Adafactor": _Appetite(0, 0),
    "Adagrad": _Appetite(1, 2),
    "Muon": _Appetite(1, 0),
    "SGD": _Appetite(0, 1),
    "SparseAdam": _Appetite(2, 0),
}
_FURTHER_MOMENTS = {
    **dict.fromkeys(("Adam", "AdamW"), ("amsgrad",)),
    "RMSprop": ("momentum", "centered"),
    "SGD": ("momentum",),
}
"""Each of these settings adds a moment."""
_USUAL = _APPETITES["Adam"]
USUAL_COPIES = 1 + sum(_USUAL)
"""Training with Adam takes this many more tensors of each weight's size."""


@dataclass(slots=True)
class Census:
    """Sizes are of what needs memory or a tier. A weight that has a file to be read from again doesn't."""

    storages: dict[int, UntypedStorage] = field(default_factory=dict)
    """These are all that the program holds on the device, by their identity."""
    state: set[int] = field(default_factory=set)
    """These are those of weights, gradients and optimizers' state."""
    filed: set[int] = field(default_factory=set)
    """These have a file, and won't be written."""
    filed_bytes: int = 0
    """It includes the weights that are yet to be loaded from such a file."""
    weight_bytes: int = 0
    unloaded_bytes: int = 0
    """This part of the weights isn't on the device yet."""
    largest_weight_bytes: int = 0
    largest_trained_bytes: int = 0
    """It is zero until there is a step or an optimizer to show which weights get gradients."""
    gradient_bytes: int = 0
    moment_bytes: int = 0
    unmade_bytes: int = 0
    """This part of the gradients and moments doesn't exist yet."""
    temporary_bytes: int = 0
    is_guess: bool = False
    """An optimizer is of a kind that hasn't shown how much state it keeps."""

    @property
    def state_bytes(self) -> int:
        return self.weight_bytes + self.gradient_bytes + self.moment_bytes


def take_census(device: Device, *, has_stepped: bool, updating: Optimizer | None = None) -> Census:
    """Counts the job's state. With `updating`, that optimizer is about to step, and no other is counted."""
    census = Census()
    with unobserved():
        tensors = all_tensors()
        weights = [each for each in tensors if isinstance(each, torch.nn.Parameter) and device.is_plain(each)]
        census.storages = _storages(device, [*tensors, *gradients_of(weights)])
        optimizers = [updating] if updating else instances_of(Optimizer)
        trained = [weight for each in optimizers for _, weight in _trained_by(each, device)]
        if not trained and has_stepped:
            trained = [each for each in weights if each.requires_grad]
        if updating:
            trained = [each for each in trained if each.grad is not None]
        _count_weights(census, device, weights, trained)
        _count_gradients(census, device, trained)
        # An optimizer that wraps another shares its groups.
        by_groups = {id(vars(each).get("param_groups")): each for each in optimizers}
        for optimizer in by_groups.values():
            _count_moments(census, device, optimizer, needs_gradient=updating is not None)
        if not has_stepped and not updating:
            _count_unloaded(census, device, tensors)
    return census


def _storages(device: Device, tensors: Iterable[Tensor]) -> dict[int, UntypedStorage]:
    return {
        private.storage_identity(each): each.untyped_storage() for each in filter(device.is_plain, tensors)
    }


def _add_state(census: Census, device: Device, tensors: Iterable[Tensor]) -> int:
    """Notes these as state, and returns the size of those that weren't noted before."""
    new = {key: each for key, each in _storages(device, tensors).items() if key not in census.state}
    census.state.update(new)
    return sum(storage.nbytes() for storage in new.values())


def _trained_by(optimizer: Optimizer, device: Device) -> Iterator[tuple[dict[str, Any], Tensor]]:
    # One that is being constructed has no groups yet, and a wrapper's properties may run any code.
    for group in vars(optimizer).get("param_groups", ()):
        yield from ((group, each) for each in group["params"] if each.requires_grad and device.is_plain(each))


def _has_file(storage: UntypedStorage) -> bool:
    return storage in checkpoints.origins or (storage.device.type == "cpu" and not storage.resizable())


def _count_weights(census: Census, device: Device, weights: list[Any], trained: list[Tensor]) -> None:
    written = _storages(device, trained)
    for identity, storage in _storages(device, [*weights, *trained]).items():
        size_bytes = storage.nbytes()
        census.state.add(identity)
        census.largest_weight_bytes = max(census.largest_weight_bytes, size_bytes)
        if identity not in written and _has_file(storage):
            census.filed.add(identity)
            census.filed_bytes += size_bytes
        else:
            census.weight_bytes += size_bytes


def _count_gradients(census: Census, device: Device, trained: list[Tensor]) -> None:
    trained = list({id(each): each for each in trained}.values())
    gradients = list(map(gradient_of, trained))
    unmade_bytes = sum(each.nbytes for each, grad in zip(trained, gradients, strict=True) if grad is None)
    census.largest_trained_bytes = max((each.nbytes for each in trained), default=0)
    census.unmade_bytes += unmade_bytes
    made = (each for each in gradients if each is not None)
    census.gradient_bytes = unmade_bytes + _add_state(census, device, made)


def _count_moments(census: Census, device: Device, optimizer: Optimizer, *, needs_gradient: bool) -> None:
    state, waiting_bytes, shown_bytes, made_bytes = vars(optimizer).get("state", {}), 0, 0, 0
    for group, weight in _trained_by(optimizer, device):
        if needs_gradient and weight.grad is None:
            continue
        moments = (each for each in state.get(weight, {}).values() if isinstance(each, Tensor))
        size_bytes = _add_state(census, device, moments)
        census.moment_bytes += size_bytes
        if appetite := _appetite(optimizer, group, weight):
            unmade_bytes = max(appetite.moments * weight.nbytes - size_bytes, 0)
            census.moment_bytes += unmade_bytes
            census.unmade_bytes += unmade_bytes
            census.temporary_bytes += appetite.temporaries * weight.nbytes
        elif size_bytes:
            shown_bytes, made_bytes = shown_bytes + weight.nbytes, made_bytes + size_bytes
        else:
            waiting_bytes += weight.nbytes
    # Another library's optimizer goes on as it has begun. Before that it is taken to be like Adam.
    guess_bytes = int(waiting_bytes * (made_bytes / shown_bytes if shown_bytes else _USUAL.moments))
    census.moment_bytes += guess_bytes
    census.unmade_bytes += guess_bytes
    census.is_guess |= waiting_bytes > 0


def _appetite(optimizer: Optimizer, group: dict[str, Any], weight: Tensor) -> _Appetite | None:
    name = type(optimizer).__name__
    if name not in _APPETITES or type(optimizer) is not getattr(torch.optim, name, None):
        return None
    moments, temporaries = _APPETITES[name]
    moments += sum(bool(group.get(setting)) for setting in _FURTHER_MOMENTS.get(name, ()))
    foreach = weight.is_cuda if group.get("foreach") is None else group["foreach"]
    is_in_place = group.get("fused") or (name == "SGD" and not group.get("weight_decay"))
    return _Appetite(moments, temporaries if foreach and not is_in_place else 0)


def moment_bytes_of(optimizer: Optimizer, device: Device) -> int:
    """Returns the state that one of PyTorch's optimizers keeps for the weights that have gradients."""
    with private.no_torch_function():
        return sum(
            appetite.moments * weight.nbytes
            for group, weight in _trained_by(optimizer, device)
            if weight.grad is not None and (appetite := _appetite(optimizer, group, weight))
        )


def _count_unloaded(census: Census, device: Device, tensors: list[Tensor]) -> None:
    """Adds the weights that have no data yet, and the rest of a module that is being moved."""
    waiting = {id(each): each for each in tensors if isinstance(each, torch.nn.Parameter) and each.is_meta}
    for module in moving_modules()[:1]:
        waiting |= {id(each): each for each in module.parameters() if each.device != device.torch_device}
    sizes = [each.numel() * each.itemsize for each in waiting.values()]
    census.largest_weight_bytes = max([census.largest_weight_bytes, *sizes])
    # The rest most likely come from where the first ones did.
    loaded = [each for each in census.storages.values() if each.nbytes() >= MIN_PAGE_BYTES]
    with_files = sum(each.nbytes() for each in loaded if _has_file(each))
    filed_bytes = sum(sizes) * with_files // max(sum(each.nbytes() for each in loaded), 1)
    census.filed_bytes += filed_bytes
    census.unloaded_bytes = sum(sizes) - filed_bytes
    census.weight_bytes += census.unloaded_bytes
