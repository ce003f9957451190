"""Sees each op, and keeps versions, recipes and the step's recording up to date."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from superneurons._base import torch_private as private
from superneurons._base.errors import BudgetError
from superneurons._base.places import current_place
from superneurons._base.storages import Exposure
from superneurons._base.tally import Place
from superneurons._memory.memory import Memory
from superneurons._memory.paging import pages
from superneurons._memory.records import Call, Version
from superneurons._memory.replay.calls import CallRecorder
from superneurons._ops.costs import CostTable, OpCost
from superneurons._ops.op import Arguments, Keywords, Op, tensors_in
from superneurons._step.mode import Mode
from superneurons._step.steps import Steps
from superneurons._variants.convolutions import Convolutions
from superneurons._variants.splitting import split_call, splitting_groups

_MAX_CALLS_BETWEEN_STEPS = 4096


class Observer:
    def __init__(self, memory: Memory, steps: Steps, *, may_recompute: bool) -> None:
        self._device = device = memory.device
        self._tracker, self._cache, self._lock = memory.tracker, memory.cache, memory.lock
        self._runner, self._pager = memory.runner, memory.pager
        self._steps, self._modes, self._unwatched = steps, steps.modes, steps.unwatched
        self._costs = CostTable(device.guess_bytes_per_second)
        self._calls = CallRecorder(device, memory.tracker.find) if may_recompute else None
        self._calls_between_steps = 0
        self._convolutions = (
            None
            if memory.runner.is_exact
            else Convolutions(device, memory.tally, memory.evictor.spared_bytes)
        )

    def in_groups(self, group: Callable[..., Any]) -> Callable[..., Any] | None:
        """What is to stand in for the function that groups an optimizer's tensors, if anything."""
        return splitting_groups(group, lambda: self._pager.group_bytes) if self._pager.is_enabled else None

    # Ops

    def on_op(self, op: Op, args: Arguments, kwargs: Keywords) -> Any:
        device = self._device
        if device.passes_through():
            return op.kernel(*args, **kwargs)
        if self._unwatched.is_blind:
            runner = self._runner
            return (
                runner.run_booked(op, args, kwargs, 0)
                if op.is_harmless
                else runner.run(op, args, kwargs, None)
            )
        result = (self._run_variant if op.has_variants else self._observe)(op, args, kwargs)
        if device.is_on_side_stream():
            device.note_side_use(tensors_in((*args, *kwargs.values(), result)))
        return result

    def _run_variant(self, op: Op, args: Arguments, kwargs: Keywords) -> Any:
        if op.is_listwise and self._pager.is_enabled and not private.is_tracing():
            results = [
                self._observe(op, *call) for call in split_call(op, args, kwargs, self._pager.group_bytes)
            ]
            return (
                results[0]
                if len(results) == 1 or not results[0]
                else [item for part in results for item in part]
            )
        if self._convolutions and op.is_convolution and self._is_plain_call(args, kwargs):
            return self._convolve(self._convolutions, op, args)
        return self._observe(op, args, kwargs)

    def on_interrupt(self) -> None:
        self._steps.abandon()

    def _is_plain_call(self, args: Arguments, kwargs: Keywords) -> bool:
        tensors = tensors_in(args)
        return (
            not kwargs
            and not private.is_tracing()
            and all(self._device.is_plain(each) and each.numel() for each in tensors)
        )

    def _convolve(self, convolutions: Convolutions, op: Op, args: Arguments) -> Any:
        with self._lock:
            self._steps.catch_up()
            choices = convolutions.choices(op, args, self._costs.look_up(op, args, {}))
        for name, (variant, cost) in choices:
            try:
                result = self._observe(variant, args, {}, cost)
            except BudgetError:
                if name == choices[-1][0]:
                    raise
                cost.peak_bytes = max(cost.peak_bytes, self._device.free_bytes()) * 5 // 4
            else:
                convolutions.count(name, op, args)
                return result

    def _observe(self, op: Op, args: Arguments, kwargs: Keywords, cost: OpCost | None = None) -> Any:
        device, pager = self._device, self._pager
        follower, most_bytes = self._steps.follower, None
        if follower and follower.skips_next_op():
            is_watched, most_bytes = False, self._steps.skip_op(follower, op)
        else:
            is_watched = follower is not None or torch.is_grad_enabled()
        if not (is_watched or pager.is_awake or cost):
            if most_bytes is not None and op.is_harmless and device.book_if_sure(most_bytes):
                return self._runner.run_booked(op, args, kwargs, most_bytes)
            return self._run_unrecorded(op, args, kwargs)

        tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        plain = [tensor for tensor in tensors if device.is_plain(tensor)]
        is_ours = self._runs_here(tensors, plain, kwargs)
        is_measured = is_ours and (is_watched or not device.evicts_on_demand)
        cost = cost or (self._costs.look_up(op, args, kwargs) if is_measured else None)
        is_traced = is_watched and not (follower and self._modes.current is Mode.SPARSE)
        place = self._place() if is_traced else Place()
        with self._lock:
            self._steps.catch_up()
            reads = [self.version_of(tensor) for tensor in plain] if is_watched else []
            call = self._record_call(op, cost, args, kwargs) if cost and is_watched else None
            written = self._prepare_writes(op, args, kwargs) if op.may_write else []

        result = self._runner.run(op, args, kwargs, cost, is_timed=is_traced)

        with self._lock:
            _update_sizes(written)
            if pager.is_awake:
                pager.after_op(op, result, place.module)
            if is_watched:
                if call and op.is_in_place:
                    self._attach(call, written[0])
                made = self._track_results(op, result, call)
                for version in (*made, *written):
                    version.module = place.module
                if recording := self._steps.recording:
                    recording.place = place
                    recording.count_op()
                    reads = call.inputs if call else reads
                    recording.add_op(op.name, reads, [*made, *written], cost, call is not None)
        return result

    def _run_unrecorded(self, op: Op, args: Arguments, kwargs: Keywords) -> Any:
        device = self._device
        cost = None
        # With nothing to evict, a hard limit is all that an op needs.
        is_helped = self._cache.has_entries() or self._pager.is_enabled or not device.has_hard_limit
        if is_helped and not device.evicts_on_demand:
            tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
            if self._runs_here(tensors, list(filter(device.is_plain, tensors)), kwargs):
                cost = self._costs.look_up(op, args, kwargs)
        if not op.may_write:
            return self._runner.run(op, args, kwargs, cost)
        with self._lock:
            self._steps.collect()
            written = self._prepare_writes(op, args, kwargs)
        result = self._runner.run(op, args, kwargs, cost)
        _update_sizes(written)
        return result

    def _place(self) -> Place:
        recording = self._steps.recording
        return recording.place if recording and not torch.is_grad_enabled() else current_place()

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
        if self._calls is None or not op.is_replayable or self._modes.has_missed_writes:
            return None
        # With grad off, unseen code may be at work. Under a mode, the op may not be what really runs.
        if not torch.is_grad_enabled() or private.dispatch_mode_count():
            return None
        if self._steps.recording is None:
            self._calls_between_steps += 1
            if self._calls_between_steps % _MAX_CALLS_BETWEEN_STEPS == 0:
                self._tracker.cut_recipes()
        return self._calls.record(op, cost, args, kwargs)

    def version_of(self, tensor: Tensor) -> Version:
        storage = tensor.untyped_storage()
        if version := self._tracker.find(storage):
            return version
        version = self._tracker.adopt(storage)
        if private.is_of_parameter(tensor):
            # A loaded checkpoint's weights take memory only once read, and a kernel reads them too fast.
            for size_bytes in (
                () if version.owns_memory or pages.is_out(storage) else self._device.fault_in(storage)
            ):
                self._runner.make_room(size_bytes)
        elif recording := self._steps.recording:
            recording.add_unseen_result(version)
        return version

    def _prepare_writes(self, op: Op, args: Arguments, kwargs: Keywords) -> list[Version]:
        tensors = [tensor for tensor in op.written_tensors(args, kwargs) if self._device.is_plain(tensor)]
        # A collective goes on writing after it returns.
        exposure = Exposure.POINTER if op.is_collective else Exposure.NONE
        storage_of = Tensor.untyped_storage if op.is_collective else self._tracker.known_storage
        storages = dict.fromkeys(storage for storage in map(storage_of, tensors) if storage is not None)
        for storage in storages if op.is_collective else ():
            self._pager.before_unseen_write(storage, self._runner.allocate, is_lasting=True, is_remote=True)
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
            self._pager.before_unseen_write(
                target, self._runner.allocate, is_lasting=bool(exposure), is_remote=False
            )
            if (new := self._prepare_write(target, "", exposure)) and (recording := self._steps.recording):
                recording.add_op("unseen write", [], [new], None, False)

    def on_custom_function(self, args: Arguments) -> None:
        for tensor in tensors_in(args):
            if not isinstance(tensor, torch.nn.Parameter):
                self.on_unseen_write(tensor, Exposure.NONE)


def _update_sizes(written: list[Version]) -> None:
    """An op may resize what it writes."""
    for version in written:
        if (storage := version.live_storage()) is not None:
            version.size_bytes = storage.nbytes()
