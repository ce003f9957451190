"""Defines the view of a run that `Run`, the command line and the batch finder share. It isn't public."""

from collections.abc import Callable

import torch

from superneurons._base.sizes import MIB, format_size
from superneurons._base.storages import as_bytes
from superneurons._base.tally import Tally
from superneurons._engine.engine import Engine
from superneurons._engine.reporter import make_report
from superneurons._report.last_step import StepFigures
from superneurons._report.report import Report
from superneurons._report.slowdown import Slowdown

_PROBE_BYTES = 32 * MIB
_PROBES = 8


class Monitor:
    """Tells what a run has to work with, and what it has done so far."""

    def __init__(self, engine: Engine, budget_bytes: int | None) -> None:
        self._engine = engine
        self.device = engine.device
        self.tiers = engine.tiers.members
        self.core_name = engine.memory.store.core.NAME
        self.is_auto = budget_bytes is None
        self.budget_bytes = budget_bytes or self.device.attainable_bytes()

    def refresh_budget(self) -> None:
        """Sets a budget of "auto" to what is free now."""
        if self.is_auto:
            self.budget_bytes = self.device.attainable_bytes()

    def after_each_step(self, callback: Callable[[StepFigures], None]) -> None:
        """Adds a callback, which runs inside the step's `backward()`."""
        self._engine.step_meter.callbacks.append(callback)

    def last_step(self) -> StepFigures | None:
        return self._engine.step_meter.last_step

    def slowdown(self, steps: int) -> Slowdown:
        """Estimates it over so many of the last steps."""
        return self._engine.step_meter.slowdown(steps)

    def tally(self) -> Tally:
        """Returns the running totals, with the time and the peak brought up to date."""
        with self._engine.memory.lock:
            self._engine.update_tally()
        return self._engine.tally

    def problems(self) -> list[str]:
        """Returns the promises that may have been broken. They are warned of as well as reported."""
        problems = list(self.device.problems)
        if overshoot_bytes := self._engine.tally.overshoot_bytes:
            problems.append(
                f"The peak was {format_size(overshoot_bytes)} over the budget: memory outside PyTorch's "
                "allocator, or another thread's, grew faster than room could be made. Leave more room for it."
            )
        return problems

    def report(self) -> Report:
        with self._engine.memory.lock:
            self._engine.update_tally()
            return make_report(self._engine, self.budget_bytes, self.problems())

    def measure_tiers(self) -> None:
        """Copies some bytes to each tier and back. Tiers time their own copies, so they learn their speed."""
        probe = self.device.allocate(_PROBE_BYTES)
        generator = torch.Generator()  # The program's own random state must stay as it is.
        as_bytes(probe).copy_(torch.randint(256, (_PROBE_BYTES,), dtype=torch.uint8, generator=generator))
        with self._engine.memory.lock:
            for tier in self.tiers:
                spills = [spill for _ in range(_PROBES) if (spill := tier.store(probe))]
                for spill in spills:
                    spill.written.wait()
                for spill in spills:
                    spill.load(probe).wait()
        as_bytes(probe)[0].item()  # waits for a GPU
