"""Keeps the running totals of what a run has done."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from superneurons._base.timesheet import Booking, Spent


class Origin(NamedTuple):
    """Names the module and the op that made a storage. One that is unknown is empty."""

    module: str
    op: str


class Place(NamedTuple):
    """Names the module and the line of the user's code that ran an op."""

    module: str = ""
    file: str = ""
    line: int = 0

    @property
    def source(self) -> str:
        return f"{self.file}:{self.line}" if self.file else ""


class Substitution(NamedTuple):
    """Names an op that ran with another algorithm than plain PyTorch's."""

    module: str
    op: str
    input_shape: str
    algorithm: str


@dataclass(slots=True)
class Tally:
    steps: int = 0
    planned_steps: int = 0
    settled_steps: int = 0
    """These steps were neither recorded nor held up by the planner."""
    peak_bytes: int = 0
    overshoot_bytes: int = 0
    seconds: float = 0.0
    spent: Spent = field(default_factory=Spent)
    """The timesheet has this much of those seconds."""
    core_seconds: float = 0.0
    """The part of the core's work that isn't timed is worked out from samples and counts."""
    allocator_seconds: float = 0.0
    stalled_seconds: float = 0.0
    """A GPU's compute stream waited this long for copies."""
    replay_seconds: float = 0.0
    """This adds up earlier timings of the ops that were replayed."""
    kernel_seconds: float = 0.0
    """This does so for the program's ops that ran whole. Only a GPU's estimate needs it."""
    launch_seconds: float = 0.0
    """Plain PyTorch would have taken about this long to launch those."""
    sliced_seconds: float = 0.0
    """Sliced jobs took this long on a GPU's compute stream."""
    unsliced_seconds: float = 0.0
    """Their ops would have taken about this long if each had run once and whole."""
    replayed_ops: int = 0
    sliced_ops: int = 0
    offloaded_bytes: Counter[Origin] = field(default_factory=Counter)
    rebuilt_bytes: Counter[Origin] = field(default_factory=Counter)
    packed_bytes: Counter[Origin] = field(default_factory=Counter)
    encoded_bytes: Counter[Origin] = field(default_factory=Counter)
    """This counts tensors at the size that they had before they were rounded."""
    encoding_saved_bytes: int = 0
    largest_error: float = 0.0
    paged_out_bytes: Counter[Origin] = field(default_factory=Counter)
    substitutions: Counter[Substitution] = field(default_factory=Counter)
    page_written_bytes: int = 0
    page_read_bytes: int = 0

    def add_peak(self, peak_bytes: int, budget_bytes: int) -> None:
        self.peak_bytes = max(self.peak_bytes, peak_bytes)
        self.overshoot_bytes = max(self.overshoot_bytes, peak_bytes - budget_bytes)

    def add_sliced_seconds(self, seconds: float) -> None:
        self.sliced_seconds += seconds

    @property
    def waiting_seconds(self) -> float:
        return self.spent.waits + self.stalled_seconds

    def waiting(self) -> Booking:
        return Booking("waits", "wait")
