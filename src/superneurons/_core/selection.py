"""Chooses the process's core, once."""

import os
from functools import cache

from superneurons._base import torch_private as private
from superneurons._core import twin
from superneurons._core.build import BuildError, load_native
from superneurons._memory.core import Core

_VARIABLE = "SUPERNEURONS_CORE"


@cache
def load_core() -> tuple[Core, str]:
    """Returns the native core, which is built if need be, or else the twin and the reason for that."""
    if (choice := os.environ.get(_VARIABLE, "").strip().lower()) not in ("", "native", "python"):
        raise ValueError(f"{_VARIABLE} is {choice!r}. Set it to 'native' or 'python', or leave it unset.")
    private.claim_key()
    if choice == "python":
        return twin, f"{_VARIABLE} asks for Python"
    try:
        return load_native(), ""
    except BuildError as error:
        return twin, str(error)
