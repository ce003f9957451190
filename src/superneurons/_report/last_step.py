"""Measures each step, as the difference between the running totals at the ends of two backward passes."""

from collections.abc import Callable
from typing import NamedTuple

from superneurons._base.tally import Tally


class StepFigures(NamedTuple):
    """Says what one step did. These names are public, as the keys of `Run.last_step`."""

    seconds: float
    recompute_seconds: float
    waiting_seconds: float
    offloaded_bytes: int
    recomputed_bytes: int
    encoded_bytes: int
    page_written_bytes: int
    page_read_bytes: int

    def bytes_by_technique(self) -> dict[str, int]:
        """Returns the techniques that the step used, each with the bytes that it handled."""
        sizes = {
            "offload": self.offloaded_bytes,
            "recompute": self.recomputed_bytes,
            "encode": self.encoded_bytes,
            "page": self.page_written_bytes + self.page_read_bytes,
        }
        return {technique: size_bytes for technique, size_bytes in sizes.items() if size_bytes}


class StepMeter:
    """Keeps the last step's figures, and passes each step's to its callbacks."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self.last_step: StepFigures | None = None
        self.callbacks: list[Callable[[StepFigures], None]] = []
        self._steps, self._totals = tally.steps, self._read_totals()

    def after_backward(self) -> None:
        if self._tally.steps == self._steps:
            return
        before = self._totals
        self._steps, self._totals = self._tally.steps, self._read_totals()
        self.last_step = StepFigures._make(now - then for now, then in zip(self._totals, before, strict=True))
        for callback in self.callbacks:
            callback(self.last_step)

    def _read_totals(self) -> StepFigures:
        tally = self._tally
        return StepFigures(
            tally.seconds,
            tally.replay_seconds,
            tally.waiting_seconds,
            tally.offloaded_bytes.total(),
            tally.rebuilt_bytes.total(),
            tally.encoded_bytes.total(),
            tally.page_written_bytes,
            tally.page_read_bytes,
        )
