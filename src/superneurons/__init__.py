"""Train any PyTorch model inside a memory budget, with the same bits.

with superneurons.budget("6GiB") as run:
    train()
print(run.report())
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from superneurons._base.errors import BudgetError, SpillError
    from superneurons._batch_finder import find_batch_sizes
    from superneurons._budget import budget
    from superneurons._report.report import Report

__all__ = ["BudgetError", "Report", "SpillError", "budget", "find_batch_sizes"]
__version__ = "0.1.0"

# Loaded on first use, so that importing the package doesn't import torch.
_HOMES = {
    "budget": "_budget",
    "find_batch_sizes": "_batch_finder",
    "BudgetError": "_base.errors",
    "SpillError": "_base.errors",
    "Report": "_report.report",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
