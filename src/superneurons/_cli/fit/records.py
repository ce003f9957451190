"""Defines what `fit` and its trials tell each other, through the files of one folder."""

from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

MAX_PASSES_PER_UPDATE = 64
"""A trial waits this many backward passes for an optimizer's step."""

OUTCOME_FILE, REPORT_FILE = "trial.pickle", "report.json"
STOP_FILE = "stop"
"""`fit` creates this to end a check early."""
UNFINISHED_FILE = "unfinished"
"""A trial names here the threads and processes that it ended in the middle of their work."""


@dataclass(frozen=True, slots=True)
class TrialRequest:
    arguments: Namespace
    folder: Path
    budget_bytes: int | None
    """It is None for the survey: the first trial, which has the user's own budget and predicts the others."""


@dataclass(frozen=True, slots=True)
class Timing:
    """Says how many steps a trial ran, and how long they took."""

    passes: int
    updates: int
    has_optimizer: bool
    passes_per_step: float
    step_seconds: float | None
    """This runs from one update to the next. It is None if no whole step could be timed."""
    is_warm: bool
    """It is True if the first steps, which are slower, could be left out of that time."""


@dataclass(frozen=True, slots=True)
class TierUse:
    """Says how much of a tier a trial took, as a value for the option that limits it."""

    limit_name: str
    used_bytes: int
    limit_bytes: int


@dataclass(frozen=True, slots=True)
class Success:
    """Describes a trial that ran within its budget."""

    budget_bytes: int
    peak_bytes: int
    margin_bytes: int
    """Eviction starts this far below a budget."""
    techniques: tuple[str, ...]
    timing: Timing
    size_ratio: float
    """The largest forward pass was this many times the smallest."""
    tiers: tuple[TierUse, ...] = ()


@dataclass(frozen=True, slots=True)
class TooSmall:
    """Describes a trial whose budget was too small."""

    needed_bytes: int
    reason: str
