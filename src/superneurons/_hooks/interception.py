"""Connects PyTorch to an observer, and leaves it as it was afterwards."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from superneurons._base import torch_private as private
from superneurons._base.storages import Exposure
from superneurons._base.torch_private import Attribute, Kernel
from superneurons._hooks.disk_state import ARRAY_INTERFACE, GIVING_ADDRESS, KEEPING_ADDRESS
from superneurons._hooks.inductor import reporting_launches
from superneurons._hooks.patches import replaced, restore
from superneurons._memory.core import Core
from superneurons._step.observer import Observer
from superneurons._step.saver import Saver, tensor_unless_modified
from superneurons._step.storage_copies import copying_by_kernel
from superneurons._step.unseen import UnseenCode
from superneurons._step.updates import Updates

_EXPOSING = {
    **dict.fromkeys((*KEEPING_ADDRESS, Attribute(Tensor, "numpy")), Exposure.POINTER),
    Attribute(UntypedStorage, "resize_"): Exposure.RESIZED,
    **{Attribute(Tensor, name): Exposure.NONE for name in ("apply_", "map_", "map2_")},
}

_READING = Attribute(Tensor, "tolist"), Attribute(Tensor, "share_memory_"), Attribute(UntypedStorage, "copy_")
"""These reach a tensor's bytes with no op, or before one."""

_unseen: UnseenCode | None = None
"""Compiled code may keep a wrapper, so it looks here for whom to tell."""


class BackwardWrapper(Protocol):
    def __call__(self, run: Callable[[], Any], *, creates_graph: bool) -> Any: ...


_NEVER_COMPILED: tuple[Kernel, ...] = (
    *(Observer.dispatch, Observer.page_in, UnseenCode.on_write, UnseenCode.take_address),
    *(inspect.unwrap(UnseenCode.running_forward), inspect.unwrap(UnseenCode.running_backward)),
    *(Saver.pack, Saver.unpack, tensor_unless_modified, Updates.before_step, Updates.after_step),
)
for _method in _NEVER_COMPILED:
    private.never_compile(_method)


def _reporting_profiler(original: Kernel, observer: Observer) -> Kernel:
    def start(profiler: Any) -> Any:
        if profiler.record_shapes:
            observer.tiling.before_addresses_are_taken()
        return original(profiler)

    return start


def _reporting_exposure(original: Kernel, exposure: Exposure) -> Kernel:
    @functools.wraps(original)
    def exposing(target: Any, *args: Any, **kwargs: Any) -> Any:
        if (unseen := _unseen) and isinstance(target, Tensor | UntypedStorage):
            unseen.on_write(target, exposure)
        return original(target, *args, **kwargs)

    return private.never_compile(exposing)


def _reporting_address(original: Kernel) -> Kernel:
    @functools.wraps(original)
    def data_ptr(target: Any) -> Any:
        # Kernels written in Triton or C take their operands by address. An op's schema says which it writes.
        if (unseen := _unseen) is None or private.is_inside_op():
            return original(target)
        return unseen.take_address(target, original)

    return private.never_compile(data_ptr)


def _reporting_read(original: Kernel) -> Kernel:
    @functools.wraps(original)
    def reading(*args: Any, **kwargs: Any) -> Any:
        if unseen := _unseen:
            unseen.on_read(args)
        return original(*args, **kwargs)

    return private.never_compile(reading)


def _preceded_by(tell: Callable[[Any], None], original: Kernel) -> Kernel:
    @functools.wraps(original)
    def method(target: Any, *args: Any, **kwargs: Any) -> Any:
        tell(target)
        return original(target, *args, **kwargs)

    return private.never_compile(method)


def _reporting_writes(original: Kernel) -> Kernel:
    """Hears of the inputs that compiled code announces it is about to modify."""

    def announce(tensors: Any) -> Any:
        tensors = list(tensors)
        if unseen := _unseen:
            for tensor in tensors:
                unseen.on_write(tensor, Exposure.NONE)
        return original(tensors)

    return private.never_compile(announce)


def _is_watched(function: type) -> bool:
    """Tells a user's function from PyTorch's own, which do nothing unseen."""
    return private.is_intercepting() and not function.__module__.startswith("torch.nn.")


def _reporting_contexts(unseen: UnseenCode) -> Kernel:
    def on_new_context(context: Any) -> None:
        """Reports the arguments of the custom function that is about to run, by standing in for it once."""
        function: Any = private.function_of(context)
        if not _is_watched(function):
            return
        forward = function.forward
        put_back = functools.partial(restore, Attribute(function, "forward"), vars(function).get("forward"))

        def reporting_forward(*args: Any, **kwargs: Any) -> Any:
            put_back()
            with unseen.running_forward(function, (*args, *kwargs.values())):
                return forward(*args, **kwargs)

        function.forward = staticmethod(private.never_compile(reporting_forward, nor_its_callees=False))

    return private.never_compile(on_new_context)


def _as_region(original: Kernel, unseen: UnseenCode) -> Kernel:
    def run_custom_backward(context: Any, *gradients: Any) -> Any:
        if not _is_watched(private.function_of(context)):
            return original(context, *gradients)
        with unseen.running_backward(context, gradients):
            return original(context, *gradients)

    return private.never_compile(run_custom_backward, nor_its_callees=False)


def _bracketing_backward(original: Kernel, wrap: BackwardWrapper) -> Kernel:
    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        creates_graph = args[2] if len(args) > 2 else kwargs.get("create_graph", False)
        return wrap(functools.partial(original, outputs, *args, **kwargs), creates_graph=creates_graph)

    return private.never_compile(run_backward, nor_its_callees=False)


def _as_optimizer_hook(tell: Callable[[Optimizer, bool], Optimizer | None]) -> Kernel:
    def hook(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A compiled step is traced through its hooks. Its kernels announce what they write.
        if torch.compiler.is_compiling():
            return None
        substitute = tell(optimizer, any(map(callable, (*args[1:], *kwargs.values()))))
        return None if substitute is None else ((substitute, *args[1:]), kwargs)

    return hook


class _Hooks:
    """Holds our saved-tensor hooks. They step aside for `torch.func.grad`, which refuses to run under any."""

    def __init__(self, saver: Saver) -> None:
        self.pack, self._unpack = (
            functools.partial(hook, saver) for hook in (saver.core.pack, saver.core.unpack)
        )
        self._thread = threading.local()
        self._forbid = getattr(*private.FORBID_HOOKS)
        self._allow = getattr(*private.ALLOW_HOOKS)

    def push(self) -> None:
        private.push_saved_tensor_hooks(self.pack, self._unpack)

    def pop(self) -> bool:
        if are_ours := private.current_pack_hook() is self.pack:
            private.pop_saved_tensor_hooks()
        return are_ours

    @private.never_compile
    def forbid(self, *args: Any, **kwargs: Any) -> None:
        if self.pop():
            self._thread.stepped_aside = True
        self._forbid(*args, **kwargs)

    @private.never_compile
    def allow(self) -> None:
        self._allow()
        if vars(self._thread).pop("stepped_aside", False):
            self.push()


def _set_observer(
    core: Core, observer: Observer | None = None, unseen: UnseenCode | None = None, pack_hook: object = None
) -> None:
    global _unseen
    _unseen = unseen
    core.listen(observer, pack_hook)


@contextmanager
def observing(
    observer: Observer,
    unseen: UnseenCode,
    saver: Saver,
    updates: Updates,
    wrap_backward: BackwardWrapper,
) -> Iterator[bool]:
    """Yields whether saved tensors reach the saver. The user's own hooks, if any, come first."""
    hooks = _Hooks(saver)
    replacements: dict[Attribute, object] = {
        private.MAKE_CONTEXT: _reporting_contexts(unseen),
        private.ANNOUNCE_WRITE: _reporting_writes(getattr(*private.ANNOUNCE_WRITE)),
        private.RUN_BACKWARD: _bracketing_backward(getattr(*private.RUN_BACKWARD), wrap_backward),
        private.FORBID_HOOKS: hooks.forbid,
        private.ALLOW_HOOKS: hooks.allow,
        private.START_PROFILER: _reporting_profiler(getattr(*private.START_PROFILER), observer),
    }
    if grouping := observer.in_groups(getattr(*private.GROUP_PARAMETERS)):
        replacements[private.GROUP_PARAMETERS] = grouping
    # CuPy and Numba keep the address that this gives them.
    interface = _reporting_exposure(getattr(*ARRAY_INTERFACE).fget, Exposure.POINTER)
    replacements[ARRAY_INTERFACE] = property(interface)
    for attribute in private.RUN_CUSTOM_BACKWARD:
        replacements[attribute] = _as_region(getattr(*attribute), unseen)
    for attribute in (*_READING, *private.SHARE_CPU_STORAGE):
        replacements[attribute] = _reporting_read(getattr(*attribute))
    copy = Attribute(UntypedStorage, "copy_")
    replacements[copy] = _reporting_read(copying_by_kernel(getattr(*copy)))
    for attribute in GIVING_ADDRESS:
        replacements[attribute] = _reporting_address(getattr(*attribute))
    if moving := unseen.moving_pages:
        # On other threads these aren't seen as ops.
        for attribute in Attribute(Tensor, "record_stream"), Attribute(Tensor, "resize_"):
            replacements[attribute] = _preceded_by(moving.before_using_allocation, getattr(*attribute))
        capture = Attribute(torch.cuda.CUDAGraph, "capture_begin")
        replacements[capture] = _preceded_by(moving.before_capture, getattr(*capture))
    for attribute, exposure in _EXPOSING.items():
        replacements[attribute] = _reporting_exposure(getattr(*attribute), exposure)

    with ExitStack() as stack:

        def replace(attribute: Attribute, replacement: object) -> None:
            stack.enter_context(replaced(attribute, replacement))

        replacements[private.ENTER_DEVICE] = reporting_launches(
            getattr(*private.ENTER_DEVICE), observer, unseen, replace
        )
        stack.callback(_set_observer, saver.core)
        _set_observer(saver.core, observer, unseen, hooks.pack)
        for attribute, replacement in replacements.items():
            replace(attribute, replacement)
        stack.enter_context(register_optimizer_step_pre_hook(_as_optimizer_hook(updates.before_step)))
        stack.enter_context(register_optimizer_step_post_hook(_as_optimizer_hook(updates.after_step)))
        stack.callback(private.set_intercepting, False)
        private.set_intercepting(True)
        if has_hooks := private.current_pack_hook() is None:
            stack.callback(hooks.pop)
            hooks.push()
        yield has_hooks
