"""The errors that users catch."""

from typing import Any

import torch


class BudgetError(torch.OutOfMemoryError):
    """The budget can't be met. `needed_bytes` is a budget that gets past the place that it names."""

    __module__ = "superneurons"

    def __init__(self, message: str, budget_bytes: int = 0, needed_bytes: int = 0) -> None:
        super().__init__(message)
        self.budget_bytes = budget_bytes
        self.needed_bytes = needed_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.budget_bytes, self.needed_bytes)


class SpillError(OSError):
    """Evicted bytes could not be written, or did not come back as they were written."""

    __module__ = "superneurons"
