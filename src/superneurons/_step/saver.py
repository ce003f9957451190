"""Puts what autograd saves into the store, and brings it back when backward reads it."""

import weakref

import torch
from torch import Tensor

from superneurons._base import torch_private as private
from superneurons._base.slots import core_slots
from superneurons._memory.memory import Memory
from superneurons._memory.records import Call, Entry, Saved
from superneurons._step.bundles import SEGMENT
from superneurons._step.observer import Observer
from superneurons._step.steps import Steps


class Saver:
    __slots__ = core_slots("steps", "store", "restorer")

    def __init__(self, memory: Memory, steps: Steps, observer: Observer) -> None:
        self.steps, self.store, self.restorer, self.core = (
            steps,
            memory.store,
            memory.restorer,
            memory.store.core,
        )
        self._observer = observer
        self._device, self._pager, self._writes = memory.device, memory.pager, memory.writes

    def pack(self, tensor: Tensor) -> Saved:
        with private.no_torch_function():
            version = private.version_of(tensor)
            if (tensor.is_leaf and tensor.requires_grad) or private.is_of_parameter(tensor):
                return Saved(tensor, version)
            if not self._is_managed(tensor):
                # Holding an op's own output would tie it and its node in a cycle.
                return Saved(tensor if tensor.is_leaf else tensor.detach(), version)
            saved = Saved(tensor, version)
            with self.store.lock:
                try:
                    self.steps.on_save(saved)
                except KeyboardInterrupt:
                    self.steps.abandon()
                    raise
            return saved

    def pack_bundle(
        self, tensor: Tensor, call: Call | None, other_seconds: float, ended: tuple[int, int] | None
    ) -> Saved:
        """Takes a bundle. The last one of a segment comes with the count and the largest of its saves."""
        saved = Saved(tensor, 0)
        with self.store.lock:
            version = self.store.tracker.track(tensor)
            version.op_name, version.call, version.result = SEGMENT.name, call, 0
            if call:
                call.outputs.append(weakref.ref(version))
            self.steps.on_bundle(saved, other_seconds, ended)
        return saved

    def on_bundle_load(self, saved: Saved, folded_seconds: float) -> None:
        with self.store.lock:
            if recording := self.steps.recording:
                recording.add_small_ops(folded_seconds)
            self.steps.on_load(saved)
            saved.was_loaded = True  # Its step may be over, and its members mustn't each come here.

    def _is_managed(self, tensor: Tensor) -> bool:
        device = self._device
        if not self.store.is_limiting or device.streams.is_capturing():
            return False
        before = device.torch_device
        device.move_to_gpu_of(tensor)
        if device.torch_device is not before:
            # It has to look the device up again.
            self.core.listen(self._observer, private.current_pack_hook())
            self._pager.enter()
        if (is_plain := device.is_plain(tensor)) and not device.streams.is_on_main():
            device.streams.note_side_use([tensor])
        return is_plain

    def unpack(self, saved: Saved) -> Tensor:
        with private.no_torch_function():
            tensor = tensor_unless_modified(saved)
            if saved.step is not None:
                with self.store.lock:
                    self.steps.on_load(saved)
            if (entry := saved.entry) is None:
                return tensor
            entry.last_used = self.store.clock
            if entry.storage is None:
                self.steps.check_for_thrashing()
            storage = self.restorer.restore(entry)
            # Only PyTorch's own nodes are known to leave a saved tensor alone.
            if not (is_builtin := private.is_in_builtin_backward()):
                self._expect_edits(entry)
            return self.core.view(saved, storage, is_builtin and not torch.is_grad_enabled())

    def _expect_edits(self, entry: Entry) -> None:
        with self.store.lock:
            self.store.forget_copy(entry)
            if not self.store.is_limiting and entry.storage is not None:
                self._writes.prepare(entry.version, entry.storage)


def tensor_unless_modified(saved: Saved) -> Tensor:
    if private.version_of(tensor := saved.tensor) != saved.version:
        raise modified_error(saved)
    return tensor


def modified_error(saved: Saved) -> RuntimeError:
    """Builds autograd's error for an in-place edit, since any saved-tensor hook turns its check off."""
    tensor = saved.tensor
    shape = "nested" if tensor.is_nested else list(saved.layout.shape if saved.entry else tensor.shape)
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: the tensor of shape {shape} saved for "
        f"{private.running_backward_node() or 'backward'} is at version {private.version_of(tensor)}; "
        f"expected version {saved.version} instead. Hint: clone it before the edit, or find the edit with "
        "torch.autograd.set_detect_anomaly(True)."
    )
