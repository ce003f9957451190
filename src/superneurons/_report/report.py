"""Defines the report: what a run did and what it cost."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from superneurons._report import page, stored, tables
from superneurons._report.findings import Prediction, Totals
from superneurons._report.prediction import StepFacts, predict


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(Totals):
    """Holds the totals over every time that the run was entered. Print it for a table."""

    _basis: StepFacts | Prediction | None = field(compare=False)
    """This is a prediction, or the facts for one. Predicting is slow, so it waits until someone asks."""

    @cached_property
    def _prediction(self) -> Prediction | None:
        return predict(self._basis) if isinstance(self._basis, StepFacts) else self._basis

    @property
    def smallest_budget_bytes(self) -> int | None:
        """Predicts the smallest workable budget from the largest step so far. It is None before the first."""
        return self._prediction.floor.budget_bytes if self._prediction else None

    def predicted_step_seconds(self) -> dict[int, float]:
        """Predicts the time of forward and backward by budget, from the smallest to an ample one."""
        forecasts = self._prediction.forecasts if self._prediction else ()
        return {forecast.budget_bytes: forecast.step_seconds for forecast in forecasts}

    def predicted_whole_step_seconds(self) -> dict[int, float]:
        """Predicts the time of a step with the optimizer's update, for those budgets and the run's own."""
        if not (prediction := self._prediction):
            return {}
        found = {forecast.budget_bytes: forecast.whole_step_seconds for forecast in prediction.forecasts}
        found[self.budget_bytes] = prediction.whole_step_seconds
        return {
            budget_bytes: seconds for budget_bytes, seconds in sorted(found.items()) if seconds is not None
        }

    def __repr__(self) -> str:
        return tables.describe(self)

    def _repr_html_(self) -> str:
        """Returns the HTML that notebooks show."""
        return page.render(self, self._prediction, is_page=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a page for `.html`, a timeline for `.trace.json`, the table for `.txt`, and else JSON."""
        stored.save(Path(path), self, self._prediction)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Reads a report that was saved as JSON."""
        totals, prediction = stored.load(Path(path))
        return cls(**vars(totals), _basis=prediction)
