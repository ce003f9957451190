"""Hears when the program is about to write a file, in case weights are paged from it.

These hooks are installed when a weight first relies on its checkpoint. They stay, as an audit hook must.
"""

import functools
import os
import sys
from typing import Any

from superneurons._base import torch_private as private
from superneurons._base.torch_private import Kernel
from superneurons._tiers import checkpoints

_NAMES = (str, bytes, os.PathLike)


@private.never_compile
def _on_event(event: str, args: tuple[Any, ...]) -> None:
    if event == "open":
        name, mode, flags = args
        if isinstance(name, _NAMES) and flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_EXCL:
            # The event of `os.open` doesn't say which folder a relative name is in.
            is_sure = mode is not None or os.path.isabs(name)
            checkpoints.before_opening(name, keeps_bytes=not (is_sure and flags & os.O_TRUNC))
    elif event == "os.truncate" and isinstance(args[0], _NAMES):
        checkpoints.before_opening(args[0], keeps_bytes=args[1] > 0)


def _opening(original: Kernel) -> Kernel:
    @functools.wraps(original)
    def open_for_saving(writer: Any, name: Any, *args: Any, **kwargs: Any) -> Any:
        checkpoints.before_opening(name, keeps_bytes=False)
        return original(writer, name, *args, **kwargs)

    return open_for_saving


def _serializing(original: Kernel) -> Kernel:
    @functools.wraps(original)
    def serialize_file(tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        with checkpoints.replacing(filename) as name:
            return original(tensors, name, *args, **kwargs)

    return serialize_file


@functools.cache
def hear_of_writes() -> None:
    sys.addaudithook(_on_event)
    # PyTorch and safetensors open their files in native code.
    setattr(*private.OPEN_FOR_SAVING, _opening(getattr(*private.OPEN_FOR_SAVING)))
    library: Any = sys.modules.get("safetensors.torch")
    if hasattr(library, "serialize_file"):
        library.serialize_file = _serializing(library.serialize_file)
