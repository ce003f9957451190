"""Hears when the program is about to write a file, in case weights are paged from it.

These hooks are installed when a weight first relies on its checkpoint. They stay, as an audit hook must.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from superneurons._base import torch_private as private
from superneurons._base.torch_private import Attribute, Kernel

_PATHS = (str, bytes, os.PathLike)


@functools.cache
def hear_of_writes(before_writing: Callable[..., None]) -> None:
    def on_event(event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if (
                isinstance(args[0], _PATHS)
                and args[2] & (os.O_WRONLY | os.O_RDWR)
                and not args[2] & os.O_EXCL
            ):
                before_writing(args[0], keeps_bytes=not args[2] & os.O_TRUNC)
        elif event == "os.truncate" and isinstance(args[0], _PATHS):
            before_writing(args[0], keeps_bytes=args[1] > 0)

    def telling(original: Kernel) -> Kernel:
        @functools.wraps(original)
        def write(first: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
            before_writing(filename, keeps_bytes=False)
            return original(first, filename, *args, **kwargs)

        return write

    private.never_compile(on_event)
    sys.addaudithook(on_event)
    # These open their files in native code.
    writers = [private.OPEN_FOR_SAVING, Attribute(sys.modules.get("safetensors.torch"), "serialize_file")]
    for attribute in writers:
        if original := getattr(*attribute, None):
            setattr(*attribute, telling(original))
