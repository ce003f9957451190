"""Defines the errors that users catch."""

from typing import Any

import torch

# Accelerate's, Trainer's and Lightning's finders ignore an error's class, and search its one argument for
# PyTorch's own words. This is true on every device, since it only compares.
_FOR_BATCH_SIZE_FINDERS = (
    'Batch-size finders treat this like "CUDA out of memory." '
    'and "DefaultCPUAllocator: can\'t allocate memory".'
)


class BudgetError(torch.OutOfMemoryError):
    """Says that the budget can't be met. A budget of `needed_bytes` gets past the place that it names."""

    __module__ = "superneurons"

    def __init__(self, message: str, budget_bytes: int = 0, needed_bytes: int = 0) -> None:
        # Unpickling, and PyTorch when it re-raises a worker's error, pass in a finished message.
        if _FOR_BATCH_SIZE_FINDERS not in str(message):
            message = f"{message}\n{_FOR_BATCH_SIZE_FINDERS}"
        super().__init__(message)
        self.budget_bytes = budget_bytes
        self.needed_bytes = needed_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.budget_bytes, self.needed_bytes)


def with_remedy(error: BudgetError, sentence: str) -> BudgetError:
    """Returns a copy of an error, with one more sentence of advice."""
    message = str(error).removesuffix(f"\n{_FOR_BATCH_SIZE_FINDERS}")
    return BudgetError(f"{message} {sentence}", error.budget_bytes, error.needed_bytes)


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
