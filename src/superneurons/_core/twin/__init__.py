"""Implements the core plainly in Python, for machines on which the native one can't be built.

It hands every op that touches bytes to the observer, and every saved tensor to the saver.
"""

import sys
import threading
import weakref
from functools import cache
from typing import Any

from torch import Tensor, UntypedStorage

from superneurons._base import torch_private as private
from superneurons._base.storages import Layout, counter_of
from superneurons._base.timesheet import Booking
from superneurons._core.twin import calls, replays
from superneurons._memory.paging import visits
from superneurons._memory.records import Entry, Saved
from superneurons._memory.store import Store
from superneurons._ops.op import describe
from superneurons._step.observer import Observer
from superneurons._step.saver import Saver

NAME = "Python"
argument, record, replay = calls.argument, calls.record, calls.replay
drop, rebuild, sample = replays.drop, replays.rebuild, replays.sample

_observer: Observer | None = None
_describe = cache(describe)
_sees_unwatched_ops = False
_unwatched_thread = threading.local()


@private.never_compile
def _kernel(keys: Any, overload: Any, /, *args: Any, **kwargs: Any) -> Any:
    observer, op = None if vars(_unwatched_thread) else _observer, _describe(overload)
    if op is None or not (observer or _sees_unwatched_ops):
        return private.pass_on(overload, keys, args, kwargs)
    with private.not_intercepting(), private.no_torch_function(), Booking("overhead"):
        if observer and (observer.pager.must_see_uses or not _sees_unwatched_ops):
            return observer.dispatch(op, args, kwargs, sys._getframe().f_back)
        with visits.visit(op, args, kwargs):
            return observer.dispatch(op, args, kwargs, None) if observer else op.kernel(*args, **kwargs)


_install = cache(private.install_fallback)


def listen(observer: Observer | None, pack_hook: object) -> None:
    global _observer
    _install(_kernel)
    _observer = observer
    if observer:
        vars(_unwatched_thread).clear()


def see_unwatched_ops(is_on: bool) -> None:
    global _sees_unwatched_ops
    _sees_unwatched_ops = is_on
    if _observer is None:
        private.set_intercepting(is_on)


def reaching_new_threads(start: Any) -> Any:
    def start_unwatched(thread: threading.Thread) -> None:
        def run(work: Any = thread.run) -> None:
            _unwatched_thread.is_one = True
            private.set_intercepting(True)
            work()

        if _sees_unwatched_ops:
            vars(thread)["run"] = run
        start(thread)

    return start_unwatched


def before_unseen_write(steps: object, storage: UntypedStorage) -> None:
    pass


def running_operands() -> list[Tensor]:
    return []


def is_running_kernel() -> bool:
    return False


@private.never_compile
def pack(saver: Saver, tensor: Tensor) -> Saved:
    with Booking("overhead"):
        return saver.pack(tensor)


@private.never_compile
def unpack(saver: Saver, saved: Saved) -> Tensor:
    with Booking("overhead"):
        return saver.unpack(saved)


def hold(store: Store, saved: Saved) -> Entry:
    tensor = saved.tensor
    entry = store.table.activation_of(store.tracker.track(tensor), tensor.untyped_storage())
    entry.last_used = store.clock
    if saved.origin:
        entry.version.module, entry.version.op_name = saved.origin
    saved.layout, saved.leaf = Layout.of(tensor), None if tensor.requires_grad else weakref.ref(tensor)
    saved.entry, saved.tensor = entry, counter_of(tensor)
    return entry


def hold_all(store: Store) -> None:
    pass


def view(saved: Saved, storage: UntypedStorage, is_only_read: bool) -> Tensor:
    if saved.leaf and (leaf := saved.leaf()) is not None:
        return leaf
    with private.only_kernels():
        restored = saved.layout.over(storage)
    if is_only_read:
        return restored
    # Sharing the counter matters if backward edits this, or is itself differentiated and saves it again.
    with private.tracking_versions():
        tensor = saved.tensor.detach()
    with private.only_kernels():
        tensor.data = restored
    return tensor
