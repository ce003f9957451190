"""Hands every op that touches bytes to the observer."""

import sys
from functools import cache
from typing import Any

from torch import Tensor, UntypedStorage

from superneurons._base import torch_private as private
from superneurons._ops.op import describe
from superneurons._step.observer import Observer

_observer: Observer | None = None
_describe = cache(describe)


def _kernel(keys: Any, overload: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (observer := _observer) is None or (op := _describe(overload)) is None:
        return private.pass_on(overload, keys, args, kwargs)
    with private.not_intercepting(), private.no_torch_function():
        return observer.dispatch(op, args, kwargs, sys._getframe().f_back)


private.never_compile(_kernel)
_install = cache(private.install_fallback)


def listen(observer: Observer | None, pack_hook: object) -> None:
    global _observer
    _install(_kernel)
    _observer = observer


def before_unseen_write(steps: object, storage: UntypedStorage) -> None:
    pass


def running_operands() -> list[Tensor]:
    return []


def is_running_kernel() -> bool:
    return False
