"""Reads and writes the fields of `c10::StorageImpl` that Python has no call for. Only this file knows them.

Torch 2.11 has no call that exchanges the memory of two storages. The call in later versions also exchanges
their allocators, after which a paged storage can't be resized.
"""

import ctypes
from functools import cache

from torch import UntypedStorage

from superneurons._base import torch_private as private
from superneurons._base.storages import as_bytes, unobserved


class _Fields(ctypes.Structure):
    _fields_ = (
        ("methods_and_counts", ctypes.c_uint64 * 2),
        # The address, then its deleter and that function's argument in the compiler's order, then the device.
        ("data_pointer", ctypes.c_uint64 * 4),
        ("size_bytes", ctypes.c_int64),
        ("other_flags", ctypes.c_uint8 * 3),
        # Whether there is anything to check, whether writing raises, and whether any access does.
        ("checks", ctypes.c_uint8 * 3),
    )


_ADDRESS_OFFSET, _word_at = _Fields.data_pointer.offset, ctypes.c_uint64.from_address
_NO_CHECKS, _WRITES_RAISE, _ACCESS_RAISES = [0, 0, 0], [1, 1, 0], [1, 0, 1]


def _fields_of(storage: UntypedStorage) -> _Fields:
    return _Fields.from_address(private.identity_of(storage))


def data_pointer_address(storage: UntypedStorage) -> int:
    """Returns where a storage keeps its `DataPtr`, for native code."""
    return private.identity_of(storage) + _ADDRESS_OFFSET


def _deleter_of(storage: UntypedStorage) -> int | None:
    """Returns the function that frees a plain allocation, whose argument is its own address, or else None."""
    address, second, third, _ = _fields_of(storage).data_pointer
    return second if third == address else third if second == address else None


def owns_alone(storage: UntypedStorage) -> bool:
    """Returns False if a storage's memory is borrowed, copy-on-write, or shared with another process."""
    return storage.resizable() and _deleter_of(storage) is not None


def is_from_cpu_allocator(storage: UntypedStorage) -> bool:
    """Returns whether that will free it, even if `torch.load` or `numpy()` has made it unresizable."""
    return is_layout_known() and _deleter_of(storage) == _deleter_of(UntypedStorage(1, device="cpu"))


def peek_at_address(storage: UntypedStorage) -> int:
    """Returns a storage's address, without its counting as a writable one."""
    return _word_at(private.identity_of(storage) + _ADDRESS_OFFSET).value


def watch(storage: UntypedStorage) -> None:
    """Has `is_untouched` hold until any code, on any thread, asks for a writable address of a storage.

    It becomes copy-on-write with nobody to share with. PyTorch undoes that before it gives out such an
    address, and copies nothing.
    """
    if not is_untouched(storage):
        words = _fields_of(storage).data_pointer
        # PyTorch takes only a plain allocation. The deleter of memory that is borrowed ignores its argument.
        words[1:3] = [word or words[0] for word in words[1:3]]
        with unobserved():
            private.share_lazily(as_bytes(storage))


def is_untouched(storage: UntypedStorage) -> bool:
    return bool(_fields_of(storage).checks[0])


def stop_watching(storage: UntypedStorage, *, is_borrowed: bool = False) -> bool:
    """Returns whether it was untouched."""
    if not is_valid(storage):
        return True
    was_untouched, address = is_untouched(storage), private.address_of(storage)
    if is_borrowed:
        words = _fields_of(storage).data_pointer
        words[1:3] = [word * (word != address) for word in words[1:3]]
    return was_untouched


def exchange(first: UntypedStorage, second: UntypedStorage) -> None:
    """Exchanges the memory of two storages of one size, and nothing else about them."""
    left, right = _fields_of(first).data_pointer, _fields_of(second).data_pointer
    # Nothing is called between the two stores, so neither Ctrl-C nor another thread's Python can part them.
    left[:], right[:] = right[:], left[:]


def set_size(storage: UntypedStorage, size_bytes: int) -> None:
    """Changes the size that a storage reports, and allocates nothing."""
    _fields_of(storage).size_bytes = size_bytes


def is_valid(storage: UntypedStorage) -> bool:
    return not _fields_of(storage).checks[2]


def set_valid(storage: UntypedStorage, is_valid: bool) -> None:
    """Sets the flags by which any access to a storage's bytes raises, on any thread and in native code."""
    _fields_of(storage).checks[:] = _NO_CHECKS if is_valid else _ACCESS_RAISES


@cache
def is_layout_known() -> bool:
    """Returns whether the `DataPtr` and the size are where they are expected. It reads before it writes."""
    if ctypes.sizeof(ctypes.c_void_p) != ctypes.sizeof(ctypes.c_uint64):
        return False
    size_bytes = 24
    storages = UntypedStorage(size_bytes, device="cpu"), UntypedStorage(size_bytes, device="cpu")
    addresses = [private.address_of(storage) for storage in storages]
    for storage, address in zip(storages, addresses, strict=True):
        fields = _fields_of(storage)
        if (fields.data_pointer[0], fields.size_bytes) != (address, size_bytes) or not _deleter_of(storage):
            return False
    exchange(*storages)
    exchanged = [private.address_of(storage) for storage in reversed(storages)]
    exchange(*storages)
    return exchanged == addresses


@cache
def can_invalidate() -> bool:
    """Returns whether `set_valid` works. PyTorch's own call must be seen to set the same flags first."""
    if not is_layout_known():
        return False
    with unobserved():
        tensor = as_bytes(storage := UntypedStorage(8, device="cpu"))
        before = list(_fields_of(storage).checks)
        private.forbid_writes(tensor)
        if (before, list(_fields_of(storage).checks)) != (_NO_CHECKS, _WRITES_RAISE):
            return False
        set_valid(storage, False)
        try:
            private.address_of(storage)
        except RuntimeError:
            return True
        finally:
            set_valid(storage, True)
    return False
