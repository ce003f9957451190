"""Defines what a report says. These fields, without any leading underscore, are the saved format."""

from dataclasses import dataclass

from superneurons._report.slowdown import Slowdown


@dataclass(frozen=True, slots=True)
class Row:
    """Says what happened to one group of tensors, and why."""

    where: str
    op: str
    action: str
    step_bytes: int
    why: str


@dataclass(frozen=True, slots=True)
class Sample:
    """Gives the memory in use at one moment of a step, by kind."""

    seconds: float
    resting_bytes: int
    gradient_bytes: int
    saved_bytes: int
    working_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.resting_bytes + self.gradient_bytes + self.saved_bytes + self.working_bytes


@dataclass(frozen=True, slots=True)
class TimelineEvent:
    """Places one op, replay or copy of a simulated step in time."""

    kind: str
    name: str
    where: str
    start_seconds: float
    seconds: float


@dataclass(frozen=True, slots=True)
class Floor:
    """Gives the smallest workable budget, and the op that sets it."""

    budget_bytes: int
    op: str
    where: str
    source: str
    op_bytes: int


@dataclass(frozen=True, slots=True)
class Forecast:
    """Gives the simulated time of a step at one budget."""

    budget_bytes: int
    step_seconds: float
    techniques: tuple[str, ...]
    whole_step_seconds: float | None = None
    """This includes the update. It is None in a report of format version 1."""


@dataclass(frozen=True, slots=True)
class Prediction:
    """Holds what a simulation predicts from the measured time and memory of each op of the largest step."""

    peak_bytes: int
    step_seconds: float
    floor: Floor
    forecasts: tuple[Forecast, ...]
    without_budget: tuple[Sample, ...]
    with_budget: tuple[Sample, ...]
    events: tuple[TimelineEvent, ...]
    whole_step_seconds: float | None = None


@dataclass(frozen=True, kw_only=True)
class Totals:
    """Holds what was measured over the whole run."""

    budget_bytes: int
    peak_bytes: int
    offloaded_bytes: int
    recomputed_bytes: int
    recomputed_ops: int
    packed_bytes: int
    encoded_bytes: int
    """This counts the saved tensors that were rounded within the tolerance, at their full size."""
    encoding_saved_bytes: int
    """Rounding made them this much smaller."""
    largest_error: float
    """Rounding moved no element by more than this share of the largest magnitude in its block."""
    sliced_ops: int
    """This many ops ran slice by slice, since their operands didn't fit."""
    page_written_bytes: int
    page_read_bytes: int
    steps: int
    planned_steps: int
    device: str
    allocator: str
    seconds: float
    recompute_seconds: float
    waiting_seconds: float
    slowdown: float | None = None
    """The later steps took about so many times plain PyTorch's time. It is one plus the next four.

    All five are None before the first step, and in a report of format version 1 or 2.
    """
    slowdown_from_overhead: float | None = None
    slowdown_from_replays: float | None = None
    slowdown_from_slices: float | None = None
    slowdown_from_waits: float | None = None
    substitutions: tuple[str, ...]
    notes: tuple[str, ...]
    _tiers: tuple[str, ...]
    _rows: tuple[Row, ...]
    _unbudgeted_peak_bytes: int
    """This peak is simulated. It is 0 before the first step."""

    @property
    def _cost(self) -> Slowdown | None:
        figures = [getattr(self, name) for name in Slowdown._fields]
        return None if None in figures else Slowdown._make(figures)
