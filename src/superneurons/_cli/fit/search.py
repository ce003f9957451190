"""Raises a predicted budget until the script has really run in it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from superneurons._base.sizes import MIB, format_size, parse_size
from superneurons._cli.fit.records import Success, TooSmall
from superneurons._cli.program import say

_RAISES = (0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.0, 1.0)
"""An error names only what gets past one place, so each failure raises the budget by at least a share."""
_SPARE_BYTES, _SPARE_SHARE = 16 * MIB, 0.01
"""No two runs take quite the same memory, so a budget is tried with this much held back."""

Check = Callable[[int], Success | TooSmall | None]


@dataclass(frozen=True, slots=True)
class SearchResult:
    """Holds the first trial of a search that ran, and the last whose budget was too small."""

    success: Success | None
    """It is None if the script failed for another reason, or never ran."""
    shortage: TooSmall | None
    """It is None if no budget was too small."""


def as_typed(size_bytes: float) -> int:
    """Rounds a size up to what its text stands for, so that what is checked is what is pasted."""
    return parse_size(format_size(max(size_bytes, MIB), round_up=True), "The budget", lambda: 0)


def with_spare(size_bytes: int) -> int:
    return as_typed(max(size_bytes + _SPARE_BYTES, size_bytes / (1 - _SPARE_SHARE)))


def _try(budget_bytes: int, check: Check) -> Success | TooSmall | None:
    say(f"trying {format_size(budget_bytes, round_up=True)}.")
    outcome = check(budget_bytes - max(_SPARE_BYTES, int(budget_bytes * _SPARE_SHARE)))
    if isinstance(outcome, TooSmall):
        say(f"too small. {outcome.reason}")
    return replace(outcome, budget_bytes=budget_bytes) if isinstance(outcome, Success) else outcome


def first_that_runs(budget_bytes: int, survey: Success, check: Check) -> SearchResult:
    """Tries budgets from this one upwards. The survey's is known to run, and may be all that there is."""
    shortage = None
    ample_bytes = with_spare(survey.peak_bytes + survey.margin_bytes)
    for share in _RAISES:
        if survey.peak_bytes <= survey.budget_bytes <= budget_bytes:
            return SearchResult(survey, shortage)
        outcome = _try(budget_bytes, check)
        if not isinstance(outcome, TooSmall):
            return SearchResult(outcome, shortage)
        shortage = outcome
        raised_bytes = as_typed(budget_bytes * (1 + share))
        if budget_bytes < ample_bytes:
            raised_bytes = min(raised_bytes, ample_bytes)
        budget_bytes = max(with_spare(outcome.needed_bytes), raised_bytes)
    return SearchResult(None, shortage)
