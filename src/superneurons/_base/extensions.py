"""Tells whether a C++ extension is running on this thread, and which storages it can't have been given."""

import ctypes
import os
from functools import cache

import torch

from superneurons._base import torch_private as private
from superneurons._base.gradients import gradients_of
from superneurons._base.heap import all_tensors

_MOST_FRAMES = 128
_TORCH = os.path.dirname(os.path.realpath(torch.__file__)) + os.sep
_SYMBOL_OF_TORCH = "_ZN3c1022memoryProfilingEnabledEv"
_SYMBOL_OF_CORE = "PyInit_superneurons_core"
_libc = ctypes.PyDLL(None) if os.name == "posix" else None


def is_extension_running() -> bool:
    """Looks on the native stack, beyond the op that the core is running, for code that is linked to torch."""
    if _libc is None or not hasattr(_libc, "backtrace"):
        return False
    frames = (ctypes.c_void_p * _MOST_FRAMES)()
    owners = list(map(_owner_of, frames[: _libc.backtrace(frames, _MOST_FRAMES)]))
    core = owners.index("core") if "core" in owners else 0
    # One that wraps a registered op of its own leaves the addresses to that op, whose operands are known.
    return "extension" in owners[core:] and "extension" not in owners[:core]


@cache
def _owner_of(address: int) -> str:
    assert _libc
    found = (ctypes.c_char_p * 4)()  # The library's path comes first.
    if not _libc.dladdr(ctypes.c_void_p(address), found) or not found[0]:
        return ""
    try:
        library = ctypes.CDLL(path := os.fsdecode(found[0]), os.RTLD_NOLOAD)
    except OSError:
        return ""  # It is the interpreter itself.
    if hasattr(library, _SYMBOL_OF_CORE):
        return "core"
    # A symbol is also looked for in what a library is linked to.
    is_linked = hasattr(library, _SYMBOL_OF_TORCH)
    return "extension" if is_linked and not os.path.realpath(path).startswith(_TORCH) else ""


def storages_out_of_reach(*, trusts_weights: bool) -> set[int]:
    """Returns their identities. An extension holds a reference of its own to each operand.

    Autograd holds weights too, so those can only be trusted not to be operands.
    """
    with private.no_torch_function():
        tensors = list(filter(private.has_plain_shape, all_tensors()))
        weights = [each for each in tensors if isinstance(each, torch.nn.Parameter)]
        gradients = gradients_of(weights)
        found = [each for each in tensors if private.has_owners(each, 1)]
        found += [each for each in gradients if private.has_plain_shape(each) and private.has_owners(each, 2)]
        return set(map(private.storage_identity, found + weights * trusts_weights))
