"""Counts good steps in a row, to tell when a run can stop slicing."""

_FIRST_PATIENCE_STEPS, _MOST_PATIENCE_STEPS = 2, 128
_PAYING_STEPS = 16
"""This many steps without slicing make up for one that has to start it again."""


class Streak:
    def __init__(self) -> None:
        self.steps = 0
        self.patience = _FIRST_PATIENCE_STEPS

    @property
    def is_long_enough(self) -> bool:
        return self.steps >= self.patience

    def count(self, *, went_well: bool) -> None:
        self.steps = self.steps + 1 if went_well else 0
        if self.steps >= self.patience + _PAYING_STEPS:
            self.patience = min(self.patience, _FIRST_PATIENCE_STEPS)

    def back_off(self) -> None:
        """Lengthens the wait, since the step that starts slicing again is slow."""
        self.steps = 0
        self.patience = min(4 * self.patience, _MOST_PATIENCE_STEPS)
