"""Defines the errors that users catch."""

from collections.abc import Callable
from typing import Any

import torch

INEXACT_REMEDY = " Or pass exact=False, which lets this op run in less room and round differently."

# Accelerate's, Trainer's and Lightning's finders ignore an error's class, and search its one argument for
# PyTorch's own words. This is true on every device, since it only compares.
_FOR_BATCH_SIZE_FINDERS = (
    'Batch-size finders treat this like "CUDA out of memory." '
    'and "DefaultCPUAllocator: can\'t allocate memory".'
)


class BudgetError(torch.OutOfMemoryError):
    """Says that the budget can't be met. Its last line is the remedy, which is meant for the whole job.

    A budget of `needed_bytes` gets past the place that it names.
    """

    __module__ = "superneurons"
    _reword: Callable[[], str] | None = None

    def __init__(self, message: str, budget_bytes: int = 0, needed_bytes: int = 0) -> None:
        super().__init__(_for_finders(message))
        self.budget_bytes = budget_bytes
        self.needed_bytes = needed_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.budget_bytes, self.needed_bytes)


def _for_finders(message: str) -> str:
    """Puts the sentence for batch-size finders before the remedy, or after a message of one line."""
    # Unpickling, and PyTorch when it re-raises a worker's error, pass in a finished message.
    if _FOR_BATCH_SIZE_FINDERS in str(message):
        return message
    cause, _, remedy = str(message).rpartition("\n")
    return "\n".join((cause, _FOR_BATCH_SIZE_FINDERS, remedy) if cause else (remedy, _FOR_BATCH_SIZE_FINDERS))


def provisional(error: BudgetError, reword: Callable[[], str]) -> BudgetError:
    """Marks an error whose full message is slow to work out. The runtime recovers from most errors unseen."""
    error._reword = reword
    return error


def finish(error: BaseException) -> None:
    """Gives a provisional error its full message, as it is about to reach the program."""
    if isinstance(error, BudgetError) and (reword := error._reword):
        error._reword = None
        error.args = (_for_finders(reword()),)


def with_inexact_remedy(error: BudgetError) -> BudgetError:
    """Returns a copy of an error that advises `exact=False`, unless it does so already."""
    if INEXACT_REMEDY in str(error):
        return error
    reword = error._reword
    copy = BudgetError(f"{error}{INEXACT_REMEDY}", error.budget_bytes, error.needed_bytes)
    return provisional(copy, lambda: reword() + INEXACT_REMEDY) if reword else copy


class SpillError(OSError):
    """Says that evicted bytes could not be written, or did not come back as they were written."""

    __module__ = "superneurons"

    def __reduce__(self) -> tuple[Any, ...]:
        # `OSError` keeps only an `errno` that was among its arguments.
        return *super().__reduce__()[:2], {**vars(self), "errno": self.errno}


def spill_error(code: int | None, message: str) -> SpillError:
    """Makes an error whose `errno` is `code`. The constructor would put "[Errno 28]" before the message."""
    error = SpillError(message)
    error.errno = code
    return error
