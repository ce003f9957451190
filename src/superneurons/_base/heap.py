"""Finds every tensor that has a Python object, and the instances of other classes.

While every object is referenced, a tuple that another thread is building can't grow, and fails. So objects
are listed, filtered and let go of within one call of chained iterators, in which no bytecode runs.
"""

import ctypes
import gc
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, compress, repeat
from operator import call, is_
from typing import Any, TypeVar

from torch import Tensor

_T = TypeVar("_T")

_SENTINEL = sys
"""It is older than any `gc.freeze()`, and is unfrozen with the tensors. So if it is listed, they all are."""

# They take addresses, because ctypes asks an object for its `__class__`, which a proxy answers with bytecode.
_untrack, _track = (
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((name, ctypes.pythonapi))
    for name in ("PyObject_GC_UnTrack", "PyObject_GC_Track")
)


def all_tensors() -> list[Tensor]:
    tensors, is_complete = _search(Tensor)
    if is_complete:
        return tensors
    _unfreeze_tensors()
    return instances_of(Tensor)


def instances_of(kind: type[_T]) -> list[_T]:
    """Returns the live instances of a class, except those that `gc.freeze()` hides."""
    return _search(kind)[0]


def _search(kind: type[_T]) -> tuple[list[_T], bool]:
    """Returns the instances that the collector lists, and whether it listed the sentinel."""
    everything: list[Any] = []
    steps: Iterator[Any] = chain(
        _doing(everything.extend, _listing()),
        _those_of(kind, everything),
        map(any, [map(is_, everything, repeat(_SENTINEL))]),
        _doing(call, [everything.clear]),
    )
    *found, has_sentinel = steps
    return found, has_sentinel


def _unfreeze_tensors() -> None:
    """Takes tensors out of the collector's frozen generation, and leaves the rest as the program had it.

    That generation can only be listed by unfreezing it. Freezing it again takes every other object along,
    whose cycles would never be collected. Tracking an object anew is what brings it back out.
    """
    unfrozen: list[Any] = [_SENTINEL]
    everything: list[Any] = []
    steps = chain(
        _doing(unfrozen.extend, _listing()),
        _doing(call, [gc.unfreeze]),
        _doing(everything.extend, _listing()),
        _doing(call, [gc.freeze]),
        _doing(unfrozen.extend, [_those_of(Tensor, everything)]),
        # Each is tracked again before the next is untracked, because some are listed twice.
        _doing(any, zip(map(_untrack, map(id, unfrozen)), map(_track, map(id, unfrozen)), strict=True)),
        _doing(call, [everything.clear, unfrozen.clear]),
    )
    was_enabled = gc.isenabled()
    try:
        gc.disable()  # A collection would run finalizers, which are bytecode.
        list(steps)
    finally:
        if was_enabled:
            gc.enable()


def _listing() -> Iterator[list[Any]]:
    return map(call, [gc.get_objects])


def _those_of(kind: type, objects: list[Any]) -> Iterator[Any]:
    return compress(objects, map(partial(type.__subclasscheck__, kind), map(type, objects)))


def _doing(function: Callable[[Any], object], arguments: Any) -> Iterator[Any]:
    """Calls `function` when it is iterated over, and yields nothing, since the results are false."""
    return filter(None, map(function, arguments))
