"""Sees each op and each saved tensor, and keeps versions, recipes and the step's recording up to date."""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from superneurons import _torch_private as private
from superneurons._devices.base import Device, OpCost
from superneurons._runtime.cache import TensorCache
from superneurons._runtime.calls import CallRecorder
from superneurons._runtime.costs import CostTable
from superneurons._runtime.ops import Arguments, Keywords, Op, tensors_in
from superneurons._runtime.records import Call, Entry, Exposure, Version
from superneurons._runtime.replay import Restorer
from superneurons._runtime.runner import Runner
from superneurons._runtime.saved import Saved, SavedView
from superneurons._runtime.steps import Steps
from superneurons._runtime.tracker import Tracker

_MAX_CALLS_BETWEEN_STEPS = 4096


class Observer:
    def __init__(
        self,
        device: Device,
        tracker: Tracker,
        cache: TensorCache,
        runner: Runner,
        restorer: Restorer,
        steps: Steps,
        lock: threading.RLock,
        may_recompute: bool,
    ) -> None:
        self._device = device
        self._tracker = tracker
        self._cache = cache
        self._runner = runner
        self._restorer = restorer
        self._steps = steps
        self._lock = lock
        self._costs = CostTable(device)
        self._calls = CallRecorder(device, tracker.find) if may_recompute else None
        self._calls_between_steps = 0
        # Compiled code allocates unseen. What one region has saved tells how much room the next may need.
        self._unseen_bytes = self._most_unseen_bytes = 0

    # Ops

    def on_op(self, op: Op, args: Arguments, kwargs: Keywords) -> Any:
        device = self._device
        if device.passes_through():
            return op.kernel(*args, **kwargs)
        is_watched = self._steps.recording is not None or torch.is_grad_enabled()
        if not is_watched and not op.may_write and device.evicts_on_demand:
            return self._runner.run(op, args, kwargs, None)

        tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        plain = [tensor for tensor in tensors if device.is_plain(tensor)]
        is_ours = self._runs_here(tensors, plain, kwargs)
        is_measured = is_ours and (is_watched or not device.evicts_on_demand)
        cost = self._costs.look_up(op, args, kwargs) if is_measured else None
        with self._lock:
            self._steps.catch_up()
            reads = [self._version_of(tensor) for tensor in plain] if is_watched else []
            call = self._record_call(op, cost, args, kwargs) if cost and op.is_replayable else None
            written = self._prepare_writes(op, args, kwargs) if op.may_write else []

        result = self._runner.run(op, args, kwargs, cost)

        with self._lock:
            for version in written:
                if (storage := version.live_storage()) is not None:
                    version.size_bytes = storage.nbytes()
            if is_watched:
                if call and op.is_in_place:
                    self._attach(call, written[0])
                made = self._track_results(op, result, call)
                if recording := self._steps.recording:
                    reads = call.inputs if call else reads
                    recording.add_op(op.name, reads, [*made, *written], cost, call is not None)
        return result

    def _runs_here(self, tensors: list[Tensor], plain: list[Tensor], kwargs: Keywords) -> bool:
        """False for ops on other devices, on unusual tensors, and on those that a compiler traces with."""
        if private.is_tracing():
            return False
        if len(plain) < len(tensors):
            return bool(plain) and all(map(private.has_plain_shape, tensors))
        return (
            bool(plain) or torch.device(kwargs.get("device") or "cpu").type == self._device.torch_device.type
        )

    def _record_call(self, op: Op, cost: OpCost, args: Arguments, kwargs: Keywords) -> Call | None:
        # With grad off, unseen code may be at work. Under a mode, the op may not be what really runs.
        if self._calls is None or not torch.is_grad_enabled() or private.dispatch_mode_count():
            return None
        if self._steps.recording is None:
            self._calls_between_steps += 1
            if self._calls_between_steps % _MAX_CALLS_BETWEEN_STEPS == 0:
                self._steps.cut_recipes()
        return self._calls.record(op, cost, args, kwargs)

    def _version_of(self, tensor: Tensor) -> Version:
        storage = tensor.untyped_storage()
        if version := self._tracker.find(storage):
            return version
        version = self._tracker.adopt(storage)
        if (recording := self._steps.recording) and not isinstance(
            private.base_of(tensor), torch.nn.Parameter
        ):
            recording.add_op("unseen code", [], [version], None, False)
        return version

    def _prepare_writes(self, op: Op, args: Arguments, kwargs: Keywords) -> list[Version]:
        tensors = [tensor for tensor in op.written_tensors(args, kwargs) if self._device.is_plain(tensor)]
        # A collective goes on writing after it returns.
        exposure = Exposure.POINTER if op.is_collective else Exposure.NONE
        storages = dict.fromkeys(tensor.untyped_storage() for tensor in tensors)
        return [new for storage in storages if (new := self._prepare_write(storage, op.name, exposure))]

    def _prepare_write(self, storage: UntypedStorage, op_name: str, exposure: Exposure) -> Version | None:
        old = self._tracker.find(storage) or (self._tracker.adopt(storage) if exposure else None)
        if old is None:
            return None
        new = self._cache.prepare_write(old, storage, op_name or old.op_name, self._runner.allocate)
        new.exposure = max(new.exposure, exposure)
        if recording := self._steps.recording:
            recording.add_overwrite(old, new)
        return new

    def _track_results(self, op: Op, result: Any, call: Call | None) -> list[Version]:
        made = []
        for position, tensor in enumerate(tensors_in([result])):
            if self._device.is_plain(tensor) and not self._tracker.find(storage := tensor.untyped_storage()):
                version = self._tracker.adopt(storage)
                version.op_name = op.name
                # Bytes that the result doesn't cover would come back different.
                if call and tensor.nbytes == version.size_bytes:
                    version.result = position
                    self._attach(call, version)
                made.append(version)
        return made

    def _attach(self, call: Call, version: Version) -> None:
        call.outputs.append(weakref.ref(version))
        version.call = call

    # Writes that don't go through an op

    def on_unseen_write(self, target: Tensor | UntypedStorage, exposure: Exposure) -> None:
        """Code that we can't watch is about to write here, or with an `exposure`, may at any time."""
        with private.no_torch_function(), private.not_intercepting(), self._lock:
            if isinstance(target, Tensor):
                if not self._device.is_plain(target):
                    return
                target = target.untyped_storage()
            elif target.device != self._device.torch_device:
                return
            self._steps.collect()
            if (new := self._prepare_write(target, "", exposure)) and (recording := self._steps.recording):
                recording.add_op("unseen write", [], [new], None, False)

    def on_custom_function(self, args: Arguments) -> None:
        for tensor in tensors_in(args):
            if not isinstance(tensor, torch.nn.Parameter):
                self.on_unseen_write(tensor, Exposure.NONE)
        self._unseen_bytes = 0
        self._make_room_for_unseen_code()

    def _make_room_for_unseen_code(self) -> None:
        if self._most_unseen_bytes and not self._device.evicts_on_demand and self._runner.is_limiting:
            self._device.free_bytes()
            self._runner.make_room(2 * self._most_unseen_bytes)

    # Saved tensors

    def pack(self, tensor: Tensor) -> Saved:
        with private.no_torch_function():
            is_weight = isinstance(private.base_of(tensor), torch.nn.Parameter)
            is_leaf = tensor.grad_fn is None
            if is_weight or (is_leaf and tensor.requires_grad) or not self._is_managed(tensor):
                # Holding an op's own output would tie it and its node in a cycle.
                return Saved(tensor if is_leaf or is_weight else tensor.detach())
            with self._lock:
                return SavedView(tensor, self._save(tensor))

    def _is_managed(self, tensor: Tensor) -> bool:
        return (
            self._runner.is_limiting and self._device.is_plain(tensor) and not self._device.passes_through()
        )

    def _save(self, tensor: Tensor) -> Entry:
        self._steps.catch_up()
        self._steps.open()
        storage = tensor.untyped_storage()
        if not self._tracker.find(storage):
            self._unseen_bytes += storage.nbytes()
            self._most_unseen_bytes = max(self._most_unseen_bytes, self._unseen_bytes)
        entry = self._cache.hold(self._version_of(tensor), storage)
        self._cache.clock += 1
        entry.last_used = self._cache.clock
        self._steps.on_save(entry)
        return entry

    def unpack(self, saved: Saved) -> Tensor:
        with private.no_torch_function():
            saved.check_unmodified()
            if not isinstance(saved, SavedView):
                return saved.tensor
            entry = saved.entry
            with self._lock:
                self._steps.catch_up()
                self._steps.on_unpack(entry)
                self._cache.clock += 1
                entry.last_used = self._cache.clock
            storage = self._restorer.restore(entry)
            if not private.is_in_builtin_backward():
                with self._lock:
                    # It may be edited in ways that we don't see.
                    self._cache.forget_spill(entry)
                self._make_room_for_unseen_code()
            return saved.view(storage)
