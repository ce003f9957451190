"""Finds each weight's gradient, which is a new storage in every step."""

from collections.abc import Iterable

from torch import Tensor, UntypedStorage

from superneurons._backends.base import Device
from superneurons._base import torch_private as private
from superneurons._memory.records import Name, Version
from superneurons._memory.tracker import Tracker
from superneurons._plan.step import MIN_PAGE_BYTES
from superneurons._step.recorder import Recording


class Weights:
    """Holds weights only while a step's graph does, as a weak reference would make `swap_tensors` raise."""

    def __init__(self, device: Device, tracker: Tracker) -> None:
        self._device, self._tracker = device, tracker
        self.of_this_step: dict[int, Tensor] = {}
        """The weights that this step has used, by the identity of their storage."""

    def note(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor.requires_grad and (weight := private.parameter_of(tensor)) is not None:
                self.of_this_step[private.storage_identity(weight)] = weight

    def storage_of(self, name: Name) -> UntypedStorage | None:
        owner = name.weight() if name.weight else None
        if owner is not None and (weight := self.of_this_step.get(private.identity_of(owner))) is not None:
            gradient = self._gradient_of(weight)
            return None if gradient is None else gradient.untyped_storage()
        return name.storage()

    def end_step(self, recording: Recording | None) -> None:
        self.name_gradients(self.of_this_step.values(), recording)
        self.forget()

    def forget(self) -> None:
        self.of_this_step.clear()

    def name_gradients(self, weights: Iterable[Tensor], recording: Recording | None) -> None:
        with private.no_torch_function():
            for weight in filter(self._device.is_plain, weights):
                if (gradient := self._gradient_of(weight)) is not None and gradient.nbytes >= MIN_PAGE_BYTES:
                    self._name(self._tracker.track(weight), self._tracker.track(gradient), recording)

    def gradients_of(self, weights: Iterable[Tensor]) -> list[Tensor]:
        return [gradient for gradient in map(self._gradient_of, weights) if gradient is not None]

    def _name(self, weight: Version, gradient: Version, recording: Recording | None) -> None:
        owner, old = weight.named(), gradient.named()
        # DDP's gradients can be views of one bucket, which keeps the first name that it gets.
        if owner and old and not old.weight:
            gradient.name = owner.gradient = owner.gradient or Name(old.storage, weight=owner.storage)
            gradient.name.storage = old.storage
            if recording:
                recording.rename(old, gradient.name)

    def _gradient_of(self, weight: Tensor) -> Tensor | None:
        gradient = weight.grad if weight.is_leaf else None
        return gradient if gradient is not None and self._device.is_plain(gradient) else None
