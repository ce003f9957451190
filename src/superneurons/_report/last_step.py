"""Measures steps, as the difference between the running totals at the ends of two backward passes."""

from collections import deque
from collections.abc import Callable
from operator import sub
from typing import NamedTuple

from superneurons._base.tally import Tally
from superneurons._base.timesheet import Spent
from superneurons._plan.link import Link
from superneurons._report.slowdown import Slowdown, Timings, estimate

_MOST_AVERAGED_STEPS = 32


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


class _Clocks(NamedTuple):
    """Holds the tally's totals that a slowdown is estimated from. The four after `seconds` are the host's."""

    seconds: float
    overhead_seconds: float
    replaying_seconds: float
    slicing_seconds: float
    waiting_seconds: float
    core_seconds: float
    allocator_seconds: float
    copied_bytes: float
    replay_seconds: float
    stalled_seconds: float
    kernel_seconds: float
    launch_seconds: float
    sliced_seconds: float
    unsliced_seconds: float


class StepMeter:
    """Keeps the last steps' figures, and passes each step's to its callbacks."""

    def __init__(self, tally: Tally, link: Callable[[], Link | None], *, is_on_gpu: bool) -> None:
        self._tally, self._link, self._is_on_gpu = tally, link, is_on_gpu
        self.last_step: StepFigures | None = None
        self.callbacks: list[Callable[[StepFigures], None]] = []
        self._steps, self._totals = tally.steps, self._read_totals()
        self._clocks = deque([self._read_clocks()], maxlen=_MOST_AVERAGED_STEPS + 1)

    def after_backward(self) -> None:
        if self._tally.steps == self._steps:
            return
        before = self._totals
        self._steps, self._totals = self._tally.steps, self._read_totals()
        self._clocks.append(self._read_clocks())
        self.last_step = StepFigures._make(map(sub, self._totals, before))
        for callback in self.callbacks:
            callback(self.last_step)

    def slowdown(self, steps: int) -> Slowdown:
        """Estimates it over so many of the last steps, or over all that are remembered."""
        clocks = self._clocks
        return estimate(
            self._timings(_Clocks._make(map(sub, clocks[-1], clocks[max(-steps - 1, -len(clocks))])))
        )

    def _timings(self, clocks: _Clocks) -> Timings:
        # Plain PyTorch does a part of what sliced jobs do.
        whole_seconds = min(clocks.unsliced_seconds, max(clocks.slicing_seconds, clocks.sliced_seconds))
        slicing_seconds = max(clocks.slicing_seconds - whole_seconds, 0)
        host = Spent(
            clocks.overhead_seconds, clocks.replaying_seconds, slicing_seconds, clocks.waiting_seconds
        )
        timings = Timings(clocks.seconds, host, core_seconds=clocks.core_seconds)
        if not self._is_on_gpu:
            seconds_per_byte = link.compute_seconds_per_byte if (link := self._link()) else 0
            copying_seconds = clocks.copied_bytes * seconds_per_byte
            return timings._replace(
                copying_seconds=copying_seconds, allocator_seconds=clocks.allocator_seconds
            )
        sliced_seconds = max(clocks.sliced_seconds - whole_seconds, 0)
        device = Spent(0, clocks.replay_seconds, sliced_seconds, clocks.stalled_seconds)
        least_seconds = max(clocks.kernel_seconds + whole_seconds, clocks.launch_seconds)
        return timings._replace(device=device, least_plain_seconds=least_seconds)

    def _read_clocks(self) -> _Clocks:
        tally = self._tally
        return _Clocks(
            tally.seconds,
            *tally.spent,
            tally.core_seconds,
            tally.allocator_seconds,
            2 * tally.offloaded_bytes.total() + tally.page_written_bytes + tally.page_read_bytes,
            tally.replay_seconds,
            tally.stalled_seconds,
            tally.kernel_seconds,
            tally.launch_seconds,
            tally.sliced_seconds,
            tally.unsliced_seconds,
        )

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
