"""Takes the ops that the core hands over, and keeps versions, recipes and the step's recording up to date."""

import mmap
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from superneurons._backends import hollow
from superneurons._base import refusals
from superneurons._base import torch_private as private
from superneurons._base.errors import BudgetError
from superneurons._base.places import current_place
from superneurons._base.storages import Exposure, host_bytes
from superneurons._base.tally import Origin, Place
from superneurons._base.timesheet import Booking
from superneurons._memory.memory import Memory
from superneurons._memory.paging import pages
from superneurons._memory.paging.pager import is_frozen_weight, is_quantized_weight
from superneurons._memory.records import Call, Entry, Version
from superneurons._memory.replay.repeatability import Repeatability
from superneurons._ops.costs import OpCost
from superneurons._ops.op import Arguments, Keywords, Op, operands_of, tensors_in
from superneurons._step.loading import after_copy
from superneurons._step.sliced_ops import run_slices
from superneurons._step.steps import Steps
from superneurons._variants.convolutions import Convolutions
from superneurons._variants.splitting import group_bytes, split_call, splitting_groups
from superneurons._variants.tiling.deferred import Deferred
from superneurons._variants.tiling.jobs import speeds_of
from superneurons._variants.tiling.staging import SourceStaging
from superneurons._variants.tiling.tiling import Tiling

_FAULTED_BYTES = 2 << 20


class Observer:
    def __init__(
        self, memory: Memory, steps: Steps, staging: SourceStaging | None, *, may_recompute: bool
    ) -> None:
        self._device = device = memory.device
        self.store = store = memory.store
        self.steps, self.pager, self.runner, self.writes = steps, memory.pager, memory.runner, memory.writes
        self._tracker, self._lock, self._shortages = store.tracker, store.lock, memory.shortages
        self.may_recompute = may_recompute
        self._repeatability = Repeatability(memory.restorer)
        # A bound method would make a cycle, and keep a finished budget alive until the next collection.
        run_op = partial(Observer.on_op, weakref.proxy(self))
        speeds = partial(speeds_of, device, memory.pager, memory.runner, staging)
        run_job = partial(steps.workload.run_sliced, partial(run_slices, memory, steps, staging))
        deferred = Deferred(store, memory.pager, memory.writes, run_job, speeds)
        self.tiling = Tiling(
            device, memory.pager, memory.runner, memory.tally, deferred, run_op, is_wanted=may_recompute
        )
        self._convolutions = None if memory.runner.is_exact else Convolutions(device, memory.tally, store)
        self.marks = hollow.identities, vars(deferred.sources)["data"], steps.early_update.untouchable
        """Each holds the identities of storages whose ops have to be handed over."""

    def in_groups(self, group: Callable[..., Any]) -> Callable[..., Any] | None:
        """Returns what is to stand in for the function that groups an optimizer's tensors, if anything."""
        return splitting_groups(group, self._device, self.pager) if self.pager.is_enabled else None

    # Ops

    def dispatch(
        self,
        op: Op,
        args: Arguments,
        kwargs: Keywords,
        caller: FrameType | None,
        error: Exception | None = None,
    ) -> Any:
        """Runs an op for the program. With an `error`, the core has tried, and was refused memory."""
        try:
            if error is None or self.runner.is_librarys_refusal(error, op):
                return self.on_op(op, args, kwargs)
            if not isinstance(error, BudgetError):
                raise error
            if (result := self.tiling.rescue(op, args, kwargs, error)) is NotImplemented:
                raise error
            return result
        except KeyboardInterrupt:
            self.steps.abandon()
            raise
        except BudgetError as shortage:
            # Hugging Face's `from_pretrained` takes the model's memory in one piece, only to free it again.
            if op.name == "empty" and caller and caller.f_code.co_name.endswith("caching_allocator_warmup"):
                return op.kernel([0], **kwargs)
            refusals.announce(shortage)
            raise
        finally:
            del error  # Its traceback has this frame, and the cycle would keep the failed step's tensors.

    def on_op(self, op: Op, args: Arguments, kwargs: Keywords) -> Any:
        device = self._device
        self.store.counter[0] += 1
        is_on_main = device.streams.is_on_main()
        if not is_on_main and device.streams.is_capturing():
            self.give_to_graph(operands_of(args, kwargs), op.written_tensors(args, kwargs))
            result = op.kernel(*args, **kwargs)
            self.give_to_graph([], tensors_in([result]))
            return result
        if self.steps.early_update.untouchable:
            self.steps.early_update.check(op, args, kwargs)
        result = self._slice_or(
            self._run_in_groups if op.is_listwise else self._observe_or_rescue, op, args, kwargs
        )
        if op.is_copy and self.pager.is_enabled and not private.is_tracing():
            after_copy(device, op, args, result)
            if self.pager.is_active:
                self._shortages.check_loading()
        if op.is_collective:  # A functional one goes on writing its results after it returns.
            for tensor in filter(device.is_plain, tensors_in([result])):
                self.pager.fix(tensor.untyped_storage(), self.runner.allocate)
        if not is_on_main:
            self.tiling.note_stream(operands_of(args, kwargs))
            device.streams.note_side_use(tensors_in((*args, *kwargs.values(), result)))
        return result

    def page_in(self, used: list[Entry]) -> bool:
        """Brings back what an op of the core's only reads. If that doesn't fit, the op is handed over."""
        with self._lock:
            self.steps.on_use(used)
            try:
                self.pager.use(used, [], self.runner.allocate)
            except BudgetError:
                return False
        return True

    def give_to_graph(self, read: list[Tensor], written: list[Tensor]) -> None:
        """Notes that a captured graph holds these addresses for good. Nothing may be copied meanwhile."""
        with self._lock:
            for tensor in filter(self._device.is_plain, (*read, *written)):
                self.pager.fix(tensor.untyped_storage(), lambda size_bytes: None)
                self._device.lend_address(tensor.untyped_storage())
            for version in map(self._tracker.track, filter(self._device.is_plain, written)):
                version.exposure, version.owns_memory = Exposure.POINTER, False

    def _run_in_groups(self, op: Op, args: Arguments, kwargs: Keywords) -> Any:
        if self.pager.is_enabled and not private.is_tracing():
            calls = split_call(op, args, kwargs, group_bytes(self._device, self.pager))
            results = [self._slice_or(self._observe_or_rescue, op, *call) for call in calls]
            if len(results) == 1 or not results[0]:
                return results[0]
            return [item for part in results for item in part]
        return self._observe_or_rescue(op, args, kwargs)

    def _slice_or(self, run: private.Kernel, op: Op, args: Arguments, kwargs: Keywords) -> Any:
        result = self.tiling.intercept(op, args, kwargs) if self.runner.is_slicing else NotImplemented
        return run(op, args, kwargs) if result is NotImplemented else result

    def _observe_or_rescue(self, op: Op, args: Arguments, kwargs: Keywords) -> Any:
        may_spare_disk = self.store.has_state_on_disk and self.steps.recording
        if may_spare_disk and (result := self.tiling.spare_disk(op, args, kwargs)) is not NotImplemented:
            return result
        try:
            if self._convolutions and op.is_convolution and self._is_plain_call(args, kwargs):
                return self._convolve(self._convolutions, op, args)
            return self._observe(op, args, kwargs)
        except BudgetError as error:
            if (result := self.tiling.rescue(op, args, kwargs, error)) is NotImplemented:
                raise
            return result

    def _is_plain_call(self, args: Arguments, kwargs: Keywords) -> bool:
        tensors = tensors_in(args)
        return (
            not kwargs
            and not private.is_tracing()
            and all(self._device.is_plain(each) and each.numel() for each in tensors)
        )

    def _convolve(self, convolutions: Convolutions, op: Op, args: Arguments) -> Any:
        with self._lock:
            self.steps.collect()
            choices = convolutions.choices(op, args, self._device.costs.look_up(op, args, {}))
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
        steps, device, pager, recording = self.steps, self._device, self.pager, self.steps.recording
        # With grad off, unseen code may be at work. Under a mode, the op may not be what really runs.
        may_replay = (
            self.may_recompute
            and op.is_replayable
            and torch.is_grad_enabled()
            and not private.dispatch_mode_count()
        )
        is_tracked = bool(recording or may_replay)
        plain = list(filter(device.is_plain, operands_of(args, kwargs)))
        measured = cost or (device.cost_of(op, args, kwargs) if recording else None)
        cost = device.cost_of(op, args, kwargs) if may_replay and not measured else measured
        module = self._place().module if recording and pager.is_active else ""
        with self._lock:
            steps.collect()
            if steps.follower is None and may_replay and self.store.clock > steps.next_cut:
                steps.cut_recipes()
            reads = list(map(self.version_of, plain)) if is_tracked else []
            call = self.store.core.record(self.store, op, cost, args, kwargs) if cost and may_replay else None
            written = self._prepare_writes(op, args, kwargs) if op.may_write else []
            if steps.follower and (recording or (pager.is_active and torch.is_grad_enabled())):
                steps.weights.note(plain)
        if pager.is_active and recording:
            self._note_operands(plain, module)

        self.runner.page_in(op, args, kwargs, cost, steps.on_use)
        trusting = self._trusting(op, plain) if pager.is_active and not op.is_aten else nullcontext()
        with trusting, Booking("excluded"):
            result = self.runner.run_paged_in(op, args, kwargs, measured, is_timed=True)
        if call and op.is_attention and not self._repeatability.holds_for(call, args, result):
            call = None

        with self._lock:
            _update_sizes(written)
            if call and op.is_in_place:
                _attach(call, written[0])
            made = self._track_results(op, result, call) if is_tracked else []
            if pager.is_active and (recording or not (steps.follower and steps.follower.moves)):
                self.list_results(op, tensors_in([result]), module)
            if recording and recording is steps.recording:
                weights = written and filter(private.is_of_parameter, op.written_tensors(args, kwargs))
                self.write_down(op, call, reads, [*made, *written], cost, bool(list(weights)))
        return result

    def _trusting(self, op: Op, operands: list[Tensor]) -> AbstractContextManager[None]:
        """Keeps the copies of what a foreign kernel surely only reads, whatever address it asks for."""
        read = operands if op.is_launch else list(filter(is_quantized_weight, operands))
        return self.pager.only_reading(pages.known_pages(read))

    def write_down(
        self,
        op: Op,
        call: Call | None,
        reads: list[Version],
        makes: list[Version],
        cost: OpCost | None,
        updates: bool,
    ) -> None:
        """Adds an op to the recording. It `updates` if it has written a weight."""
        if recording := self.steps.recording:
            place = recording.place = self._place()
            for version in makes:
                version.module = place.module
            recording.add_op(op.name, call.inputs if call else reads, makes, cost, call is not None)
            recording.updating_ops = len(recording.rows) if updates else recording.updating_ops

    def _note_operands(self, tensors: list[Tensor], module: str) -> None:
        for tensor in tensors:
            for page in self.store.table.pages_of([tensor]):
                if private.is_of_parameter(tensor):
                    page.is_frozen = is_frozen_weight(tensor)
                if not page.version.module and torch.is_grad_enabled():
                    page.version.module, page.version.op_name = module, ""

    def list_results(self, op: Op, tensors: list[Tensor], module: str = "") -> None:
        """Lets results be paged. A step with a plan does without, since most of them are soon gone."""
        for page in self.store.table.pages_of(tensors, Origin(module, op.name)):
            page.last_used = self.store.clock
            self.store.in_use.note_result(page)

    def _place(self) -> Place:
        recording = self.steps.recording
        return recording.place if recording and not torch.is_grad_enabled() else current_place()

    def version_of(self, tensor: Tensor) -> Version:
        storage = tensor.untyped_storage()
        if version := self._tracker.find(storage):
            return version
        version = self._tracker.adopt(storage)
        if private.is_of_parameter(tensor):
            if storage.device.type == "cpu" and not version.owns_memory and not pages.is_out(storage):
                self._fault_in(host_bytes(storage))
        elif recording := self.steps.recording:
            recording.add_unseen_result(version)
        return version

    def _fault_in(self, data: memoryview) -> None:
        """Reads in a weight that may be a mapped file. A kernel would do that faster than we could evict."""
        for start in range(0, len(data), _FAULTED_BYTES):
            piece = data[start : start + _FAULTED_BYTES]
            self._device.make_room(len(piece))
            piece[:: mmap.PAGESIZE].tobytes()

    def _prepare_writes(self, op: Op, args: Arguments, kwargs: Keywords) -> list[Version]:
        tensors = [tensor for tensor in op.written_tensors(args, kwargs) if self._device.is_plain(tensor)]
        # A collective goes on writing after it returns.
        exposure = Exposure.POINTER if op.is_collective else Exposure.NONE
        storage_of = Tensor.untyped_storage if op.is_collective else self._tracker.known_storage
        storages = dict.fromkeys(storage for storage in map(storage_of, tensors) if storage is not None)
        for storage in storages if op.is_collective else ():
            self.pager.fix(storage, self.runner.allocate)
        return [new for storage in storages if (new := self.prepare_write(storage, op.name, exposure))]

    def prepare_write(self, storage: UntypedStorage, op_name: str, exposure: Exposure) -> Version | None:
        old = self._tracker.find(storage) or (self._tracker.adopt(storage) if exposure else None)
        if old is None:
            return None
        new = self.writes.prepare(old, storage, op_name)
        new.exposure = max(new.exposure, exposure)
        if recording := self.steps.recording:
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
                    _attach(call, version)
                made.append(version)
        return made


def _attach(call: Call, version: Version) -> None:
    call.outputs.append(weakref.ref(version))
    version.call = call


def _update_sizes(written: list[Version]) -> None:
    """Reads the sizes again, since an op may resize what it writes."""
    for version in written:
        if (storage := version.live_storage()) is not None:
            version.size_bytes = storage.nbytes()
