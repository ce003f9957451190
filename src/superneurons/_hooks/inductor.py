"""Reports each launch of a kernel that Inductor has written, as if it were an op."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from superneurons._base import torch_private as private
from superneurons._base.torch_private import Attribute, Kernel
from superneurons._ops.op import Op
from superneurons._step.observer import Observer
from superneurons._step.unseen import UnseenCode

Replace = Callable[[Attribute, object], object]


def reporting_launches(
    enter_device: Kernel, observer: Observer, unseen: UnseenCode, replace: Replace
) -> Kernel:
    """Returns a stand-in for the call that all compiled code begins with.

    Importing Inductor takes seconds, so its launcher is replaced only once that call shows it to be in use.
    """
    is_replaced = False

    def enter(guard: Any) -> Any:
        nonlocal is_replaced
        if not is_replaced and (launch := private.inductors_launch()):
            is_replaced = True
            replace(launch, _as_op(getattr(*launch), observer, unseen))
        return enter_device(guard)

    return private.never_compile(enter)


def _as_op(original: Kernel, observer: Observer, unseen: UnseenCode) -> Kernel:
    described: weakref.WeakKeyDictionary[object, tuple[Op, set[int]]] = weakref.WeakKeyDictionary()

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        launch = partial(original, kernel, *args, **kwargs)
        if not private.is_intercepting() or private.is_inside_op():
            return launch()
        if is_first := kernel not in described:
            name, inputs = private.describe_inductors_kernel(kernel)
            described[kernel] = Op.of_launch(name), inputs
        op, inputs = described[kernel]
        read: list[Tensor] = []
        written: list[Tensor] = []
        for position, argument in enumerate(args):
            if isinstance(argument, Tensor):
                (read if position in inputs else written).append(argument)
        with private.not_intercepting(), private.no_torch_function():
            # A first launch may try out several variants, for which it allocates.
            if is_first or unseen.must_see_launch(written):
                return observer.dispatch(op, (read, written, launch), {}, None)
            return launch()

    return private.never_compile(run)
