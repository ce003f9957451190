"""Prices what the host's clock can't tell of a step: the core's work, a GPU's, and sliced ops run whole."""

import math
import weakref
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

from superneurons._base import host_speed
from superneurons._base.sizes import MIB
from superneurons._base.timesheet import Booking, timesheet
from superneurons._memory.memory import Memory
from superneurons._step.follower import Follower
from superneurons._step.known_steps import KnownSteps
from superneurons._step.recorder import Recording
from superneurons._variants.tiling.calls import SlicedCall

_UNTIMED_CALLS_PER_EVENT = 1
"""Reaching the core for an op, a save or a load takes about as long as so many of the smallest calls."""
_PLAIN_CALLS_PER_OP = 9
"""Plain PyTorch takes about as long to launch an op of a bare recurrent cell, and longer for most models."""
_LATE_STEPS = 2
"""A GPU's timings may arrive so many steps after they were taken."""


class _Kernels(NamedTuple):
    ops: int
    seconds: float
    pace: float
    """A typical large op takes so many times as long as the device's guessed speed would have it."""


class Workload:
    """Adds to the tally once for each step and each sliced job, so that no op pays for it."""

    def __init__(self, memory: Memory, known: KnownSteps) -> None:
        self._device, self._store, self._tally, self._known = memory.device, memory.store, memory.tally, known
        self._kernels: weakref.WeakKeyDictionary[Recording, _Kernels] = weakref.WeakKeyDictionary()
        self._made: weakref.WeakSet[SlicedCall] = weakref.WeakSet()
        self._last_recorded_step = self._clock_at_end = self._ops_between_steps = 0
        self._host = host_speed.Recent()

    def begin_step(self) -> None:
        self._ops_between_steps = self._store.clock - self._clock_at_end

    def end_step(self, follower: Follower, *, was_recorded: bool) -> None:
        tally, clock = self._tally, self._store.clock
        # The clock leaves out folded ops, and their saves and loads.
        calls = _UNTIMED_CALLS_PER_EVENT * (clock - self._clock_at_end + 3 * follower.bundled_saves)
        tally.core_seconds += self._host.seconds_for(calls) + timesheet.take_unsampled()
        self._clock_at_end = clock
        if was_recorded:
            self._last_recorded_step = tally.steps
        # Plans take the host's best speed, and the first steps may all run beside loaders that are starting.
        if was_recorded or tally.steps.bit_count() == 1:
            host_speed.measure()
        if tally.steps <= self._last_recorded_step + _LATE_STEPS:
            self._kernels.clear()
        if not (kind := follower.kind or self._known.largest()):
            return
        self._add(
            kind.recording, follower.saved_bytes / max(kind.saved_bytes, 1), is_repeated=kind.has_bundles
        )
        if (update := self._known.update) and update.rows:
            # With accumulation, most steps have no update.
            self._add(update, min(self._ops_between_steps / len(update.rows), 1), is_repeated=True)

    def _add(self, recording: Recording, scale: float, *, is_repeated: bool) -> None:
        """Adds a recording's ops, on tensors of another size or else repeated so many times."""
        kernels = self._kernels_of(recording)
        self._tally.kernel_seconds += scale * kernels.seconds
        calls = _PLAIN_CALLS_PER_OP * kernels.ops * (scale if is_repeated else 1)
        self._tally.launch_seconds += self._host.seconds_for(calls)

    def _kernels_of(self, recording: Recording) -> _Kernels:
        if recording not in self._kernels:
            ops, seconds, paces = 0, 0.0, []
            for row in recording.rows:
                if row.cost and not row.name.endswith(" in slices"):
                    ops, seconds = ops + 1, seconds + row.cost.seconds
                    size_bytes = sum(recording.sizes[index] for index in (*row.reads, *row.makes))
                    paces += [row.cost.seconds / size_bytes] if size_bytes >= MIB else []
            pace = median(paces) * self._device.guess_bytes_per_second if paces else 1
            self._kernels[recording] = _Kernels(ops, seconds, pace)
        return self._kernels[recording]

    def run_sliced(self, run: Callable[..., None], recipe: SlicedCall, *arguments: Any) -> None:
        """Runs a sliced job, and prices the ops in it that run for the first time as if they ran whole."""
        new = {each for each in recipe.ancestry() if each not in self._made}
        with Booking("slices", "slices"), self._device.streams.timing(self._tally.add_sliced_seconds):
            run(recipe, *arguments)
        self._made.update(new)
        pace = self._kernels_of(kind.recording).pace if (kind := self._known.largest()) else 1
        self._tally.unsliced_seconds += pace * sum(map(self._guess_seconds, new))

    def _guess_seconds(self, recipe: SlicedCall) -> float:
        size_bytes = sum(each.layout.distinct_bytes for each in (*recipe.operands, *recipe.results) if each)
        arithmetic_seconds = recipe.flops * math.prod(recipe.extent) / self._device.guess_flops_per_second
        return arithmetic_seconds + size_bytes / self._device.guess_bytes_per_second
