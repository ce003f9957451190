"""Calls back when memory is refused for good, before any handler of the program's can hear of it.

The runtime recovers from many refusals, so one counts only where it passes from our code to the program's.
"""

import functools
import re
from collections.abc import Callable
from types import FrameType
from typing import ParamSpec

from superneurons._base import torch_private as private
from superneurons._base.errors import BudgetError, finish
from superneurons._base.places import describe_place

_Arguments = ParamSpec("_Arguments")
_LIBRARYS_WORDS = re.compile(r"(CUDA error|\[CUDA\]|driver error): out of memory|_ALLOC(ATION)?_FAILED")
"""It matches those of CUDA's runtime, Triton, the driver, cuBLAS, cuDNN and their like."""

callbacks: list[Callable[[BudgetError], None]] = []
"""These hear of every refusal in the process, since a budget covers all of it."""


def announce(error: BaseException) -> None:
    """Finishes a `BudgetError` that is about to reach the program, and passes it to the callbacks."""
    if isinstance(error, BudgetError):
        finish(error)
        for callback in callbacks:
            callback(error)


def is_librarys(error: BaseException) -> bool:
    """Returns whether an error says that a library couldn't get a GPU's memory outside the allocator."""
    return not isinstance(error, BudgetError) and bool(_LIBRARYS_WORDS.search(str(error)))


def announcing(function: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """Decorates a function whose errors go straight to the program."""

    @functools.wraps(function)
    def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        try:
            function(*args, **kwargs)
        except BudgetError as error:
            announce(error)
            raise

    return private.never_compile(wrapper)


def announce_allocation(caller: FrameType | None, budget_bytes: int, missing_bytes: int) -> None:
    """Announces an allocation that is about to fail, unless our own code asked for it and may recover.

    The program will get PyTorch's own error, straight from code outside any op.
    """
    if not callbacks or not caller or private.is_inside_op():
        return
    if not str(caller.f_globals.get("__name__")).startswith("superneurons."):
        message = f"It stopped at code outside any op{describe_place(caller)}."
        announce(BudgetError(message, budget_bytes, budget_bytes + missing_bytes))
