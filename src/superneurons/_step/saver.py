"""Puts what autograd saves into the store, and brings it back when backward reads it."""

import weakref

import torch
from torch import Tensor, UntypedStorage

from superneurons._base import torch_private as private
from superneurons._memory.memory import Memory
from superneurons._memory.records import Entry
from superneurons._memory.saved import Saved
from superneurons._step.mode import Mode
from superneurons._step.steps import Steps


class Saver:
    def __init__(self, memory: Memory, steps: Steps) -> None:
        self._memory = memory
        self._device, self._store, self._lock = memory.device, memory.store, memory.lock
        self._steps, self._modes, self._unwatched, self._watch = (
            steps,
            steps.modes,
            steps.unwatched,
            steps.watch,
        )

    def pack(self, tensor: Tensor) -> Saved:
        """Wraps a tensor that autograd saves. This is all that an unwatched step pays for, so it is short."""
        unwatched = self._unwatched
        with private.no_torch_function():
            version = private.version_of(tensor)
            is_leaf = tensor.is_leaf
            if (is_leaf and tensor.requires_grad) or private.is_of_parameter(tensor):
                return Saved(tensor, version)
            is_dense = type(tensor) is Tensor and tensor.layout is torch.strided
            is_sparse = self._modes.current is Mode.SPARSE and self._steps.follower
            if not is_sparse and unwatched.count_save(tensor.nbytes if is_dense else 0):
                if not unwatched.is_skipping_ops:
                    unwatched.stop_watching()
                # Holding an op's own output would tie it and its node in a cycle.
                saved = Saved(tensor if is_leaf else tensor.detach(), version)
                self._memory.saved.listed.append(weakref.ref(saved))
                return saved
            device = self._device
            if not (
                device.is_plain(tensor) and is_sparse and device.streams.is_on_main()
            ) and not self._is_managed(tensor):
                return Saved(tensor if is_leaf else tensor.detach(), version)
            saved = Saved(tensor, version)
            with self._lock:
                if not is_sparse:
                    unwatched.interrupt("the step saves at a pace that may not fit")
                try:
                    self._steps.on_save(saved, tensor.nbytes)
                except KeyboardInterrupt:
                    self._steps.abandon()
                    raise
            return saved

    def _is_managed(self, tensor: Tensor) -> bool:
        device = self._device
        if not self._memory.store.is_limiting or device.streams.is_capturing():
            return False
        before = device.torch_device
        device.move_to_gpu_of(tensor)
        if device.torch_device is not before:
            self._memory.pager.enter()
        if (is_plain := device.is_plain(tensor)) and not device.streams.is_on_main():
            device.streams.note_side_use([tensor])
        return is_plain

    def unpack(self, saved: Saved) -> Tensor:
        steps, watch = self._steps, self._watch
        with private.no_torch_function():
            tensor = saved.tensor
            if private.version_of(tensor) != saved.version:
                raise saved.modified_error()
            if saved.step is None and saved.entry is None:
                if watch.is_off and private.is_in_builtin_backward():
                    watch.apply()
                return tensor
            with self._lock:
                tick = steps.on_load(saved)
            is_builtin = private.is_in_builtin_backward()
            if entry := saved.entry:
                entry.last_used = self._store.clock
                if entry.storage is None:
                    steps.check_for_thrashing()
                storage = self._memory.restorer.restore(entry)
                if not is_builtin:
                    self._expect_edits(entry, storage)
                tensor = saved.view(storage, is_only_read=is_builtin and not torch.is_grad_enabled())
            if tick is not None:
                with self._lock:
                    steps.begin_stretch(tick)
            if watch.is_off and not is_builtin:
                watch.look_closely()
            watch.apply()
            return tensor

    def _expect_edits(self, entry: Entry, storage: UntypedStorage) -> None:
        """Prepares for a write, since only PyTorch's own nodes are known to leave a saved tensor alone."""
        store = self._store
        with self._lock:
            store.forget_copy(entry)
            if store.is_limiting:
                store.tracker.trusted[entry.version] = None
            else:
                self._memory.writes.prepare(entry.version, storage)
