"""Keeps a GPU's state on disk valid for all code, for as long as there is any. That can outlast the `with`.

These hooks lie under those of the budget, and hear only of what those have left on disk.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from superneurons._base import torch_private as private
from superneurons._base.finalizers import finalizer
from superneurons._base.torch_private import Attribute, Kernel
from superneurons._hooks.patches import replaced
from superneurons._memory.core import Core
from superneurons._memory.paging import pages, visits

ARRAY_INTERFACE = Attribute(Tensor, "__cuda_array_interface__")
GIVING_ADDRESS = (
    Attribute(UntypedStorage, "data_ptr"),
    *(Attribute(Tensor, name) for name in ("data_ptr", "const_data_ptr") if hasattr(Tensor, name)),
)
KEEPING_ADDRESS = (
    private.SHARE_CUDA_STORAGE,
    Attribute(Tensor, "__dlpack__"),
    Attribute(torch.utils.dlpack, "to_dlpack"),
    Attribute(torch, "to_dlpack"),
)

_hooks: ExitStack | None = None
_left_on_disk: dict[int, weakref.ref[UntypedStorage]] = {}
_budgets: list[object] = []


def _answering_address(original: Kernel) -> Kernel:
    @functools.wraps(original)
    def data_ptr(target: Any) -> Any:
        try:
            return original(target)
        except RuntimeError:
            if not (page := visits.page_on_disk(target)):
                raise
        return visits.address_of(target, page, original)

    return private.never_compile(data_ptr)


def _bringing_back(original: Kernel) -> Kernel:
    @functools.wraps(original)
    def expose(target: Any, *args: Any, **kwargs: Any) -> Any:
        if page := visits.page_on_disk(target):
            visits.bring_back(page)
        return original(target, *args, **kwargs)

    return private.never_compile(expose)


def _viewing_on_disk(original: Kernel) -> Kernel:
    @functools.wraps(original)
    def set_(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        storage = private.untyped(args[0] if args else kwargs.get("source"))
        if not isinstance(storage, UntypedStorage) or not visits.page_on_disk(storage):
            return original(tensor, *args, **kwargs)
        with visits.only_viewing(storage):
            return original(tensor, *args, **kwargs)

    return private.never_compile(set_)


def _copying_from_disk(original: Kernel) -> Kernel:
    @functools.wraps(original)
    def copy(target: UntypedStorage, source: Any, *args: Any, **kwargs: Any) -> Any:
        if not visits.page_on_disk(source) and not visits.page_on_disk(target):
            return original(target, source, *args, **kwargs)
        with pages.lock, private.not_intercepting():
            read, written = visits.page_on_disk(source), visits.page_on_disk(target)
            # This is how `torch.save` reads, which thus needs no room on the GPU.
            if read and read.copy and target.device.type == "cpu" and target.nbytes() == source.nbytes():
                read.copy.copy_to_host(target)
                return target
            with visits.visiting(list(filter(None, (read, written))), [written] if written else []):
                return original(target, source, *args, **kwargs)

    return private.never_compile(copy)


def _writing_from_disk(original: Kernel) -> Kernel:
    @functools.wraps(original)
    def write_file(storage: UntypedStorage, *args: Any) -> Any:
        if visits.page_on_disk(storage):
            storage = UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)
        return original(storage, *args)

    return write_file


def _visiting(original: Kernel, *, is_write: bool = True) -> Kernel:
    @functools.wraps(original)
    def method(storage: UntypedStorage, *args: Any) -> Any:
        if not (page := visits.page_on_disk(storage)):
            return original(storage, *args)
        if not is_write and isinstance(args[0], slice):  # The result goes on pointing at it.
            visits.bring_back(page)
        with private.not_intercepting(), visits.visiting([page], [page] * is_write):
            return original(storage, *args)

    return method


def _install(core: Core) -> ExitStack:
    wrappers: dict[Attribute, Callable[[Any], object]] = {
        **dict.fromkeys((*KEEPING_ADDRESS, Attribute(UntypedStorage, "resize_")), _bringing_back),
        **dict.fromkeys(GIVING_ADDRESS, _answering_address),
        Attribute(UntypedStorage, "copy_"): _copying_from_disk,
        private.WRITE_STORAGE_TO_FILE: _writing_from_disk,
        Attribute(UntypedStorage, "__getitem__"): functools.partial(_visiting, is_write=False),
        Attribute(UntypedStorage, "__setitem__"): _visiting,
        Attribute(UntypedStorage, "fill_"): _visiting,
        Attribute(Tensor, "set_"): _viewing_on_disk,
        ARRAY_INTERFACE: lambda original: property(_bringing_back(original.fget)),
        Attribute(threading.Thread, "start"): core.reaching_new_threads,
    }
    with ExitStack() as stack:
        for attribute, wrap in wrappers.items():
            stack.enter_context(replaced(attribute, wrap(getattr(*attribute))))
        stack.callback(core.see_unwatched_ops, False)
        return stack.pop_all()


def _remove_if_unneeded(dead_identity: int = 0) -> None:
    global _hooks
    _left_on_disk.pop(dead_identity, None)
    if _hooks and not _left_on_disk and not _budgets:
        hooks, _hooks = _hooks, None
        hooks.close()


@contextmanager
def guarding(core: Core, device: Any, *, may_page_to_disk: bool) -> Iterator[None]:
    """Surrounds a budget's own hooks."""
    global _hooks
    _budgets.append(device)
    visits.limited[:] = [device]
    try:
        if may_page_to_disk and not _hooks:
            _hooks = _install(core)
        yield
    finally:
        _budgets.clear()
        visits.limited.clear()
        storages = (page.version.live_storage() for page in pages.everything() if page.is_unreachable)
        _left_on_disk.clear()
        for storage in (each for each in storages if each is not None):
            on_death = functools.partial(_remove_if_unneeded, identity := private.identity_of(storage))
            _left_on_disk[identity] = weakref.ref(storage, finalizer(on_death))
        if _left_on_disk:
            core.see_unwatched_ops(True)
        _remove_if_unneeded()
