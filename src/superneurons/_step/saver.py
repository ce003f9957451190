"""The saved-tensor hooks: what autograd saves goes into the cache, and comes back when backward reads it."""

import weakref

import torch
from torch import Tensor

from superneurons._base import torch_private as private
from superneurons._base.places import current_place
from superneurons._memory.memory import Memory
from superneurons._memory.records import Entry
from superneurons._memory.saved import Saved
from superneurons._step.mode import Mode
from superneurons._step.observer import Observer
from superneurons._step.steps import Steps


class Saver:
    def __init__(self, memory: Memory, steps: Steps, observer: Observer) -> None:
        self._device, self._cache, self._lock = memory.device, memory.cache, memory.lock
        self._runner, self._restorer = memory.runner, memory.restorer
        self._steps = steps
        self._observer = observer

    def pack(self, tensor: Tensor) -> Saved:
        """This is all that an unwatched step pays for, so it is kept short."""
        unwatched = self._steps.unwatched
        with private.no_torch_function():
            version = private.version_of(tensor)
            is_leaf = tensor.is_leaf
            if (is_leaf and tensor.requires_grad) or private.is_of_parameter(tensor):
                return Saved(tensor, version)
            is_dense = type(tensor) is Tensor and tensor.layout is torch.strided
            if unwatched.count_save(tensor.nbytes if is_dense else 0):
                if not unwatched.is_blind:
                    unwatched.stop_watching()
                # Holding an op's own output would tie it and its node in a cycle.
                saved = Saved(tensor if is_leaf else tensor.detach(), version)
                unwatched.listed.append(weakref.ref(saved))
                return saved
            if not self._is_managed(tensor):
                return Saved(tensor if is_leaf else tensor.detach(), version)
            with self._lock:
                unwatched.interrupt("the step saves at a pace that may not fit")
                saved = Saved(tensor, version)
                saved.place = None if self._steps.modes.current is Mode.SPARSE else current_place()
                try:
                    saved.hand_over(self._save(tensor))
                except KeyboardInterrupt:
                    self._steps.abandon()
                    raise
                return saved

    def _is_managed(self, tensor: Tensor) -> bool:
        device = self._device
        if not self._runner.is_limiting or device.passes_through():
            return False
        device.follow(tensor)
        return device.is_plain(tensor)

    def _save(self, tensor: Tensor) -> Entry:
        self._steps.catch_up()
        self._steps.open()
        storage = tensor.untyped_storage()
        if self._device.is_on_side_stream():
            self._device.note_side_use([tensor])
        entry = self._cache.hold(self._observer.version_of(tensor), storage)
        self._cache.clock += 1
        entry.last_used = self._cache.clock
        self._steps.on_save(entry)
        return entry

    def unpack(self, saved: Saved) -> Tensor:
        with private.no_torch_function():
            tensor = saved.tensor
            if private.version_of(tensor) != saved.version:
                raise saved.modified_error()
            if (entry := saved.entry) is None:
                return tensor
            with self._lock:
                self._steps.catch_up()
                if saved.place and (recording := self._steps.recording):
                    recording.place = saved.place
                self._steps.on_unpack(entry)
                self._cache.clock += 1
                entry.last_used = self._cache.clock
            storage = self._restorer.restore(entry)
            is_builtin = private.is_in_builtin_backward()
            if not is_builtin:
                with self._lock:
                    # It may be edited in ways that we don't see.
                    self._cache.forget_spill(entry)
                    if not self._runner.is_limiting:
                        self._cache.prepare_write(
                            entry.version, storage, entry.version.op_name, self._runner.allocate
                        )
                self._runner.make_room_for_region()
            return saved.view(storage, is_only_read=is_builtin and not torch.is_grad_enabled())
