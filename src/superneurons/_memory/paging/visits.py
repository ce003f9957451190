"""Serves a GPU's state on disk to code that no budget watches: on other threads, and after the `with`.

Such code can't make room, and may go through a whole model. So it is lent the bytes, which then leave again.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from superneurons._backends import storage_impl
from superneurons._backends.base import Device
from superneurons._base import torch_private as private
from superneurons._base.places import is_in_module_or_optimizer
from superneurons._base.storages import unobserved
from superneurons._memory.paging import pages
from superneurons._memory.records import Entry, Location
from superneurons._ops.op import Arguments, Keywords, Op, operands_of

_FIRST_UNREAL_ADDRESS = 1 << 60
"""No process has memory there."""

limited: list[Device] = []
"""It has the device whose budget is in force, if any."""
_unreal_end = _FIRST_UNREAL_ADDRESS


def page_on_disk(target: object) -> Entry | None:
    if isinstance(target, Tensor):
        with private.no_torch_function():
            page = next(iter(pages.known_pages([target])), None)
    else:
        page = pages.find(target) if isinstance(target, UntypedStorage) else None
    return page if page and page.is_unreachable else None


@contextlib.contextmanager
def visiting(read: list[Entry], written: list[Entry]) -> Iterator[None]:
    """Surrounds a kernel that uses these pages. None of them moves meanwhile."""
    with pages.lock, contextlib.ExitStack() as stack:
        for page in dict.fromkeys(read):
            storage = page.version.live_storage()
            if (
                page.is_unreachable
                and page.copy
                and storage is not None
                and not storage_impl.is_valid(storage)
            ):
                stack.callback(_note_if_resident, page, storage)
                allocate, is_written = partial(_allocate_if_free, storage.device), page in written
                stack.enter_context(
                    page.copy.opened(storage, 0, page.size_bytes, allocate, is_written=is_written)
                )
        yield


def reading(tensors: list[Tensor]) -> contextlib.AbstractContextManager[None]:
    """Surrounds a kernel of our own that reads these. It takes the lock only if any is on disk."""
    on_disk = list(filter(None, map(page_on_disk, tensors)))
    return visiting(on_disk, []) if on_disk else contextlib.nullcontext()


@contextlib.contextmanager
def only_viewing(storage: UntypedStorage) -> Iterator[None]:
    """Surrounds `set_`, which looks at a storage's address but reads none of its bytes."""
    with pages.lock:
        was_valid = storage_impl.is_valid(storage)
        try:
            if not was_valid:
                storage_impl.set_valid(storage, True)
            yield
        finally:
            if not was_valid:
                storage_impl.set_valid(storage, False)


def _note_if_resident(page: Entry, storage: UntypedStorage) -> None:
    """Marks a page as on the device if its storage has memory of its own, as after an op has enlarged it."""
    if storage_impl.is_valid(storage):
        page.location, page.copy, page.spill, page.arrival = Location.DEVICE, None, None, None
        page.size_bytes = storage.nbytes()


def visit(op: Op, args: Arguments, kwargs: Keywords) -> contextlib.ExitStack:
    """Readies an op's operands until the result is closed."""
    stack = contextlib.ExitStack()
    with private.no_torch_function():
        read = [] if op.reads_only_shape else pages.known_pages(operands_of(args, kwargs))
        if read and op.is_collective:  # It goes on using them after it returns.
            for page in read:
                bring_back(page)
        elif read:
            stack.enter_context(visiting(read, pages.known_pages(op.written_tensors(args, kwargs))))
    return stack


class ProfilersVisit:
    """Makes a visit from a profiler's callback, whose errors PyTorch would only log."""

    def __init__(self, op: Op, args: Arguments, kwargs: Keywords) -> None:
        self._stack = contextlib.ExitStack()
        self._interrupt: BaseException | None = None
        while True:
            try:
                self._stack = visit(op, args, kwargs)
            except Exception as error:
                # The op raises this text when it finds its operand hollow.
                for tensor in filter(page_on_disk, operands_of(args, kwargs)):
                    private.explain_invalid_storage(
                        tensor.untyped_storage(), f"{type(error).__name__}: {error}"
                    )
            except BaseException as interrupt:
                self._interrupt = interrupt
                continue
            return

    def close(self) -> type[BaseException] | None:
        """Returns a class whose instance is to be raised once Python goes on, if there was an error."""
        try:
            self._stack.close()
        except BaseException as error:
            self._interrupt = error
        if (interrupt := self._interrupt) is None:
            return None
        return type(type(interrupt).__name__, (type(interrupt),), {"__new__": lambda *_: interrupt})


def _budget_of(device: torch.device) -> Device | None:
    return next((each for each in limited if each.torch_device == device), None)


def _allocate_if_free(device: torch.device, size_bytes: int) -> UntypedStorage | None:
    budgeted = _budget_of(device)
    if budgeted and budgeted.free_bytes() < size_bytes:
        return None
    try:
        with unobserved():
            return UntypedStorage(size_bytes, device=device)
    except torch.OutOfMemoryError as error:
        if budgeted:
            budgeted.take_refusal(error)
        return None


def bring_back(page: Entry) -> None:
    """Gives a page memory on the GPU, for code that keeps its address."""
    with pages.lock, unobserved():
        storage, copy = page.version.live_storage(), page.copy
        if page.is_unreachable and storage is not None and copy:
            copy.spill.load(memory := UntypedStorage(page.size_bytes, device=storage.device)).wait()
            copy.page_in(storage, memory)
            copy.abandon()
            _note_if_resident(page, storage)


def address_of(target: Tensor | UntypedStorage, page: Entry, take: Callable[[object], int]) -> int:
    """Answers `data_ptr()` for a page on disk.

    Programs ask every weight in turn, to find those that are tied. So outside a module or an optimizer, and
    unless half of the GPU is free, the answer only tells this storage from all others.
    """
    global _unreal_end
    storage = page.version.live_storage()
    if storage is None or storage_impl.is_valid(storage):
        return take(target)
    if isinstance(target, Tensor):
        free_bytes, total_bytes = torch.cuda.mem_get_info(storage.device)
        has_room = not _budget_of(storage.device) and 2 * (free_bytes - page.size_bytes) > total_bytes
        if has_room or is_in_module_or_optimizer(sys._getframe()):
            bring_back(page)
            return take(target)
    if not page.unreal_address:
        page.unreal_address, _unreal_end = _unreal_end, _unreal_end + (page.size_bytes | 511) + 1
    return page.unreal_address + (
        int(target.storage_offset()) * target.itemsize if isinstance(target, Tensor) else 0
    )
