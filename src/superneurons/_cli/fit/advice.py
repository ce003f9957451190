"""Draws `fit`'s conclusions from its trials, and puts them into words."""

import textwrap
from dataclasses import dataclass
from typing import NamedTuple

from superneurons._base.sizes import GIB, MIB, format_size
from superneurons._base.text import printable
from superneurons._cli.fit.records import Success, Timing
from superneurons._cli.fit.search import SearchResult, as_typed
from superneurons._report import tables
from superneurons._report.findings import Forecast, Prediction
from superneurons._tiers.base import with_gaps

_STEADY_RATIO = 1.02
_LEAST_GROWTH, _MOST_GROWTH = 0.25, 1.0
_DISTINCT_RATIO = 1.04
"""A simulated row is left out unless its budget differs this much from those of the other rows."""
_LINE_CHARACTERS = 100
_TIER_TITLES = {"peer_limit": "peer", "host_limit": "host memory", "disk_limit": "disk"}


class _BudgetRow(NamedTuple):
    budget_bytes: int
    seconds: float | None
    is_measured: bool
    techniques: tuple[str, ...]
    tier_bytes: tuple[int, ...]
    """It needs this much of each tier."""


@dataclass(frozen=True, slots=True)
class Advice:
    """Works out the budgets to advise from what the trials found."""

    prediction: Prediction
    survey: Success
    found: SearchResult
    why_unchecked: str
    with_margin: Success | None = None
    """This trial ran the smallest budget with its margin, if it has one."""

    @property
    def smallest_bytes(self) -> int:
        success = self.found.success
        if success:
            return as_typed(success.budget_bytes)
        needed_bytes = self.found.shortage.needed_bytes if self.found.shortage else 0
        return as_typed(max(self.prediction.floor.budget_bytes, needed_bytes))

    @property
    def growth(self) -> float:
        """Estimates how much larger a later batch may be. Widely spread sizes have a long tail."""
        ratio = self.survey.size_ratio
        return 0 if ratio < _STEADY_RATIO else min(max(ratio - 1, _LEAST_GROWTH), _MOST_GROWTH)

    @property
    def growing_bytes(self) -> int:
        """Returns what grows with a batch: the largest op, or all above the weights if that is more."""
        resting_bytes = max((sample.resting_bytes for sample in self.prediction.without_budget), default=0)
        return max(self.prediction.floor.op_bytes, self.smallest_bytes - resting_bytes, 1)

    @property
    def least_advised_bytes(self) -> int:
        """Returns the smallest budget, with a margin for larger batches."""
        if self.with_margin:
            return as_typed(self.with_margin.budget_bytes)
        return as_typed(self.smallest_bytes + self.growth * self.growing_bytes)

    @property
    def largest_bytes(self) -> int:
        """Returns the survey's budget: what the user gave, or else all that the machine affords."""
        size_bytes = self.survey.budget_bytes
        if as_typed(size_bytes) > size_bytes + 1:
            size_bytes = as_typed(size_bytes - (GIB // 100 if size_bytes >= GIB else MIB))
        return max(size_bytes, self.least_advised_bytes)


def describe(advice: Advice) -> str:
    rows = _rows(advice)
    cells = [
        (
            format_size(row.budget_bytes, round_up=True),
            *(format_size(size, round_up=True) if size else "none" for size in row.tier_bytes),
            "not timed" if row.seconds is None else f"{row.seconds:.3g} s",
            "" if row.seconds is None else "measured" if row.is_measured else "simulated",
            ", ".join(row.techniques) or "nothing",
        )
        for row in rows
    ]
    tiers = (_TIER_TITLES[tier.limit_name] for tier in advice.survey.tiers)
    table = tables.columns([("budget", *tiers, "whole step", "", "by"), *cells])
    caveats = _what_ran(advice.survey.timing)
    if any(row.seconds is not None and not row.is_measured for row in rows):
        caveats += (
            " Simulated times tend to be too low, and sizes too high. To measure a row, give its budget to "
            "fit as --budget."
        )
    paragraphs = [_wrapped(_smallest(advice)), table, _wrapped(caveats)]
    if advice.growth:
        paragraphs.append(_wrapped(_margin(advice)))
    return "\n\n".join(paragraphs)


def _wrapped(text: str) -> str:
    return textwrap.fill(printable(text), _LINE_CHARACTERS, break_long_words=False, break_on_hyphens=False)


def _smallest(advice: Advice) -> str:
    size, shortage = format_size(advice.smallest_bytes, round_up=True), advice.found.shortage
    verdict = "checked by running it" if advice.found.success else f"not checked: {advice.why_unchecked}"
    cause = f"A smaller one failed. {shortage.reason}" if shortage else tables.floor_cause(advice.prediction)
    return f"The smallest budget is about {size}, {verdict}. {cause}"


def _what_ran(timing: Timing) -> str:
    passes = f"{timing.passes} backward pass{'es' * (timing.passes != 1)}"
    if not timing.has_optimizer:
        text = f"No torch.optim optimizer was found in {passes}, so each counts as a whole step."
    elif not timing.updates:
        text = (
            f"No optimizer stepped in {passes}, so these budgets may be too small for its state. "
            "Set --steps past its first two steps."
        )
    else:
        text = f"The script ran {passes} and {timing.updates} optimizer step{'s' * (timing.updates != 1)}."
    if timing.step_seconds is None:
        return f"{text} That is too few to time a whole step."
    return text if timing.is_warm else f"{text} The times include early steps, which are slower."


def _margin(advice: Advice) -> str:
    margin_bytes = advice.least_advised_bytes - advice.smallest_bytes
    margin = "There is no room for a margin, so a larger one may fail"
    if margin_bytes > 0:
        share = margin_bytes / advice.growing_bytes
        size = format_size(margin_bytes)
        margin = (
            f"The smaller command leaves a margin of {size}, for steps about {share:.0%} larger than that"
        )
    return (
        f"Shapes vary: the largest step was {advice.survey.size_ratio:.2f} times the smallest. {margin}. "
        "To be sure, fit with the longest batch first."
    )


def _rows(advice: Advice) -> list[_BudgetRow]:
    trials = [each for each in (advice.found.success, advice.with_margin) if each]
    rows = {row.budget_bytes: row for row in map(_measured, [advice.survey, *trials])}
    if advice.survey not in trials and not advice.survey.techniques:
        # With room to spare, the figure to show is the least budget that moves nothing.
        ample = rows.pop(as_typed(advice.survey.budget_bytes))
        ample_bytes = as_typed(
            max(advice.survey.peak_bytes + advice.survey.margin_bytes, advice.smallest_bytes)
        )
        if all(row.techniques and row.budget_bytes < ample_bytes for row in rows.values()):
            rows[ample_bytes] = ample._replace(budget_bytes=ample_bytes)
    fits_bytes = min((size for size, row in rows.items() if not row.techniques), default=float("inf"))
    for forecast in tables.distinct_forecasts(advice.prediction):
        size = as_typed(forecast.budget_bytes)
        is_distinct = all(max(size, other) >= _DISTINCT_RATIO * min(size, other) for other in rows)
        # A simulation knows less of the loop than the trials do, so it can't find room where they found none.
        is_credible = size < fits_bytes and (bool(forecast.techniques) or bool(advice.survey.techniques))
        if is_distinct and is_credible and size >= advice.smallest_bytes:
            seconds, tier_bytes = _simulated_seconds(advice, forecast), _simulated_tiers(advice, forecast)
            rows[size] = _BudgetRow(size, seconds, False, forecast.techniques, tier_bytes)
    return sorted(rows.values())


def _measured(trial: Success) -> _BudgetRow:
    tier_bytes = tuple(tier.used_bytes for tier in trial.tiers)
    return _BudgetRow(
        as_typed(trial.budget_bytes), trial.timing.step_seconds, True, trial.techniques, tier_bytes
    )


def _simulated_tiers(advice: Advice, forecast: Forecast) -> tuple[int, ...]:
    """Fills the tiers in turn with what is over the budget, but none further than the smallest one did."""
    peak_bytes = max((sample.total_bytes for sample in advice.prediction.without_budget), default=0)
    left_bytes = with_gaps(max(peak_bytes + advice.survey.margin_bytes - forecast.budget_bytes, 0))
    left_bytes *= bool({"offload", "page"} & set(forecast.techniques))
    smallest, sizes = advice.found.success, []
    for number, tier in enumerate(advice.survey.tiers):
        sizes.append(min(left_bytes, smallest.tiers[number].used_bytes if smallest else tier.limit_bytes))
        left_bytes -= sizes[-1]
    return tuple(sizes)


def _seconds_of(forecast: Forecast, timing: Timing) -> float:
    """Simulates a whole step's time. Only differences are used, so what no budget changes is left out."""
    last_pass_seconds = forecast.whole_step_seconds or forecast.step_seconds
    return (timing.passes_per_step - 1) * forecast.step_seconds + last_pass_seconds


def _simulated_seconds(advice: Advice, forecast: Forecast) -> float | None:
    """Adds to the survey's measured step what the simulation says that this budget costs."""
    survey, timing = advice.survey, advice.survey.timing
    if timing.step_seconds is None:
        return None
    surveyed = min(advice.prediction.forecasts, key=lambda each: abs(each.budget_bytes - survey.budget_bytes))
    return max(timing.step_seconds + _seconds_of(forecast, timing) - _seconds_of(surveyed, timing), 0)
