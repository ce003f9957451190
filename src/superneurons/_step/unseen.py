"""Prepares for code that reaches tensors without an op: by their addresses, or in a custom function."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from superneurons._backends import storage_impl
from superneurons._base import refusals
from superneurons._base import torch_private as private
from superneurons._base.places import is_in_module_or_optimizer
from superneurons._base.storages import Exposure
from superneurons._memory.in_use import Region
from superneurons._memory.memory import Memory
from superneurons._memory.paging import pages
from superneurons._memory.paging.pager import is_frozen_weight, is_quantized_weight
from superneurons._memory.records import Saved
from superneurons._ops.op import Arguments, tensors_in
from superneurons._plan.step import MIN_PAGE_BYTES
from superneurons._step.observer import Observer

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class UnseenCode:
    def __init__(self, memory: Memory, observer: Observer) -> None:
        self._observer, self._steps, self._tiling = observer, observer.steps, observer.tiling
        self._device, self._store, self._pager = memory.device, memory.store, memory.pager
        self._runner, self._reclaimer = memory.runner, memory.reclaimer
        self._tracker, self._lock = memory.store.tracker, memory.lock

    @refusals.announcing
    def on_read(self, args: Arguments) -> None:
        for target in args if self._steps.early_update.untouchable else ():
            self._steps.early_update.check_unseen_use(target)
        for target in args if self._runner.is_slicing else ():
            if isinstance(target, Tensor | UntypedStorage):
                self._tiling.before_unseen_use(target, is_write=False)

    def before_using_allocation(self, tensor: Tensor) -> None:
        """Stops watching a storage, for two calls that PyTorch gets wrong on one that is copy-on-write."""
        with private.no_torch_function():
            if self._pager.is_active and self._pager.must_see_uses and pages.known_pages([tensor]):
                storage_impl.stop_watching(tensor.untyped_storage())

    def before_capture(self) -> None:
        """Waits for the copies of state, which a capture couldn't."""
        with self._lock:
            self._pager.finish_copies()

    def take_address(self, target: Tensor | UntypedStorage, take: Callable[[Any], int]) -> int:
        """Gives the program an address. Triton asks for each operand's, so this has to be quick."""
        store = self._store
        if store.expects_to_fit and type(target) in _PLAIN_TYPES and not self._is_watchful():
            try:
                address = getattr(take, "__wrapped__", take)(target)
            except RuntimeError:  # An earlier budget has left it on disk, which the wrapper deals with.
                address = take(target)
            storage = target.untyped_storage()  # type: ignore[union-attr]
            store.core.before_unseen_write(self._steps, storage)
            region = store.addressed.setdefault(reference := weakref.ref(storage), store.in_use.region)
            if region and not region.is_open:
                store.addressed[reference] = store.in_use.region
            return address
        self.on_write(target, Exposure.ADDRESS)
        if not self._pager.is_active:
            return take(target)
        # A copy that is still there is that of a page which is trusted to be only read.
        with private.no_torch_function():
            found = pages.known_pages([target]) if isinstance(target, Tensor) else []
        if found and found[0].is_unreachable and self._expects_kernels():
            raise self._runner.explain("a kernel that takes addresses", found[0].size_bytes)
        with self._pager.only_reading(found):
            return take(target)

    def _expects_kernels(self) -> bool:
        """Says whether an address is for a kernel. Between steps, most only serve to tell tensors apart."""
        is_in_step = self._steps.follower or self._store.in_use.region
        return bool(is_in_step) or is_in_module_or_optimizer(sys._getframe())

    @refusals.announcing
    def on_write(self, target: Tensor | UntypedStorage, exposure: Exposure) -> None:
        """Prepares for a write by code that we can't watch. With an `exposure`, it may come at any time."""
        if self._runner.is_slicing:
            self._tiling.before_unseen_use(target, is_write=True)
        with private.no_torch_function(), private.not_intercepting(), self._lock:
            tensor = target if isinstance(target, Tensor) else None
            if not (
                target.device == self._device.torch_device
                if tensor is None
                else self._device.is_plain(tensor)
            ):
                return
            if self._device.streams.is_capturing():
                self._observer.give_to_graph([], [] if tensor is None or not exposure else [tensor])
                return
            storage = target.untyped_storage() if isinstance(target, Tensor) else target
            self._steps.early_update.check_unseen_use(storage)
            self._steps.collect()
            self._store.core.before_unseen_write(self._steps, storage)
            if tensor is not None and exposure is Exposure.POINTER:
                self._device.lend_address(storage)
            is_kept = self._ready_page(storage, tensor, exposure)
            if (new := self._observer.prepare_write(storage, "", exposure)) and (
                recording := self._steps.recording
            ):
                if tensor is not None and private.is_of_parameter(tensor) and recording.is_update:
                    recording.updating_ops = len(recording.rows) + 1
                if is_kept:
                    recording.add_kept_in_place(new)
                recording.add_op("unseen write", [], [new], None, False)

    def _ready_page(self, storage: UntypedStorage, tensor: Tensor | None, exposure: Exposure) -> bool:
        """Returns whether it has to stay where it is for the rest of the step."""
        pager, store = self._pager, self._store
        if not pager.must_see_uses or storage.nbytes() < MIN_PAGE_BYTES:
            return False
        if exposure > Exposure.ADDRESS:
            pager.fix(storage, self._runner.allocate)
            return False
        page = self._store.table.page_of(storage)
        if tensor is not None and private.is_of_parameter(tensor):
            page.is_frozen = is_frozen_weight(tensor)
        is_in_step = self._steps.follower is not None
        is_write = not (is_in_step and tensor is not None and is_quantized_weight(tensor))
        is_for_the_step = bool(exposure) and is_in_step and not page.is_frozen
        # A storage's own address only tells storages apart, as in `torch.save`, and no kernel follows.
        if tensor is not None and pager.is_active:
            self._steps.on_use([page])
        allocate = self._runner.allocate if tensor is not None else None
        is_sure = page.is_unreachable and (not exposure or self._expects_kernels())
        pager.use_unseen(page, allocate, is_write=is_write, is_sure=is_sure)
        if exposure and not page.is_unreachable:
            pager.give_address(
                page, is_for_the_step=is_for_the_step, is_compared=tensor is None and not is_in_step
            )
        return is_for_the_step and not store.in_use.region

    @contextmanager
    def running_forward(self, function: type, args: Arguments) -> Iterator[None]:
        tensors = tensors_in(args)
        for tensor in tensors:
            if not isinstance(tensor, torch.nn.Parameter):
                self.on_write(tensor, Exposure.NONE)
        with self._running(function, tensors):
            yield

    @contextmanager
    def running_backward(self, context: Any, gradients: Arguments) -> Iterator[None]:
        function = private.function_of(context)
        with self._running(function, self._prepare_backward(function, context, gradients)):
            yield

    def _prepare_backward(self, function: type, context: Any, gradients: Arguments) -> list[Tensor]:
        """Returns what is to stay in place. Compiled code frees its gradients early, so those aren't held."""
        for gradient in tensors_in(gradients) if self._runner.is_slicing else ():
            self._tiling.before_unseen_use(gradient, is_write=True)
        if not self._pager.must_see_uses or private.is_compiled(function):
            return []
        # Looking at a save can load it, so that can't wait until the allocator calls back.
        saves = (each for each in private.saved_by_function(context) if isinstance(each, Saved))
        return tensors_in(gradients) + [each.tensor for each in saves if not each.entry]

    @contextmanager
    def _running(self, function: type, given: list[Tensor]) -> Iterator[None]:
        is_compiled, is_capturing = private.is_compiled(function), self._device.streams.is_capturing()
        needs_room = is_compiled and not is_capturing and not self._device.calls_back
        with (
            self._reclaimer.keeping_room() if needs_room else nullcontext(),
            self._store.in_use.inside(region := Region([], None) if is_compiled else Region(given, [])),
        ):
            if self._pager.is_active and self._pager.must_see_uses and not is_compiled and not is_capturing:
                self._fetch_weights(given)
            yield
        while region.afterwards:
            with self._lock:
                region.afterwards.pop(0)()

    def _fetch_weights(self, tensors: list[Tensor]) -> None:
        """Brings in a custom function's weights, which an extension would read across the link."""
        with private.no_torch_function(), private.not_intercepting(), self._lock:
            weights = [
                each for each in tensors if self._device.is_plain(each) and private.is_of_parameter(each)
            ]
            if not self._store.in_use.affords(sum(weight.nbytes for weight in weights)):
                return
            used = self._store.table.pages_of(weights)
            self._steps.on_use(used)
            for page in used:
                self._pager.use_unseen(page, self._runner.allocate, is_write=False)
            if used and (recording := self._steps.recording):
                recording.add_op(
                    "unseen read", list(map(self._observer.version_of, weights)), [], None, False
                )

    def must_see_launch(self, written: list[Tensor]) -> bool:
        """Returns False if there is nothing to do for a compiled kernel but launch it."""
        if self._steps.recording or self._is_watchful():
            return True
        known = map(self._tracker.known_storage, filter(self._device.is_plain, written))
        return not self._store.expects_to_fit and any(storage is not None for storage in known)

    def _is_watchful(self) -> bool:
        is_active = self._pager.is_active or self._runner.is_slicing
        return is_active or any(self._observer.marks) or not self._device.streams.is_on_main()
