"""Prepares for code that reaches tensors without an op: by their addresses, or in a custom function."""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from superneurons._base import refusals
from superneurons._base import torch_private as private
from superneurons._base.places import is_in_module_or_optimizer
from superneurons._base.storages import Exposure
from superneurons._memory.in_use import Region
from superneurons._memory.memory import Memory
from superneurons._memory.paging import pages
from superneurons._ops.op import Arguments, tensors_in
from superneurons._step.moving_pages import MovingPages
from superneurons._step.observer import Observer

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class UnseenCode:
    def __init__(
        self,
        memory: Memory,
        observer: Observer,
        moving_pages: MovingPages | None,
        keeping_room: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`keeping_room` surrounds compiled code, which allocates without any op."""
        self._observer, self._steps, self._tiling = observer, observer.steps, observer.tiling
        self._device, self._store, self._pager = memory.device, memory.store, memory.pager
        self._runner, self._tracker, self._lock = memory.runner, memory.store.tracker, memory.lock
        self.moving_pages, self._keeping_room = moving_pages, keeping_room

    @refusals.announcing
    def on_read(self, args: Arguments) -> None:
        for target in args if self._steps.early_update.untouchable else ():
            self._steps.early_update.check_unseen_use(target)
        for target in args if self._runner.is_slicing else ():
            if isinstance(target, Tensor | UntypedStorage):
                self._tiling.before_unseen_use(target, is_write=False)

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
            moving = self.moving_pages
            is_kept = moving and moving.before_write(storage, tensor, exposure, self._expects_kernels)
            if (new := self._observer.prepare_write(storage, "", exposure)) and (
                recording := self._steps.recording
            ):
                if tensor is not None and private.is_of_parameter(tensor) and recording.is_update:
                    recording.updating_ops = len(recording.rows) + 1
                if is_kept:
                    recording.add_kept_in_place(new)
                recording.add_op("unseen write", [], [new], None, False)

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
        if not self.moving_pages or private.is_compiled(function):
            return []
        return tensors_in(gradients) + self.moving_pages.operands_of_backward(context)

    @contextmanager
    def _running(self, function: type, given: list[Tensor]) -> Iterator[None]:
        is_compiled, is_capturing = private.is_compiled(function), self._device.streams.is_capturing()
        moving = None if is_compiled else self.moving_pages
        with (
            self._keeping_room() if is_compiled and not is_capturing else nullcontext(),
            self._store.in_use.inside(region := Region(given, []) if moving else Region([], None)),
        ):
            if moving and self._pager.is_active and not is_capturing:
                moving.fetch_weights(given)
            yield
        while region.afterwards:
            with self._lock:
                region.afterwards.pop(0)()

    def must_see_launch(self, written: list[Tensor]) -> bool:
        """Returns False if there is nothing to do for a compiled kernel but launch it."""
        if self._steps.recording or self._is_watchful():
            return True
        known = map(self._tracker.known_storage, filter(self._device.is_plain, written))
        return not self._store.expects_to_fit and any(storage is not None for storage in known)

    def _is_watchful(self) -> bool:
        is_active = self._pager.is_active or self._runner.is_slicing
        return is_active or any(self._observer.marks) or not self._device.streams.is_on_main()
