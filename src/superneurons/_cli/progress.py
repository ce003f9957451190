"""Prints the progress of `superneurons run`: a line at the start, and one when steps have settled."""

import sys
from collections import deque
from statistics import mean

from superneurons._base.sizes import format_size
from superneurons._cli.program import say
from superneurons._engine.monitor import Monitor
from superneurons._report.last_step import StepFigures

_STEADY_STEPS = 2
_MAX_UNPLANNED_STEPS = 16
"""Steps that never follow a plan are described all the same, after this many."""


class Progress:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._stream = sys.stderr  # The script may redirect it.
        self._recent: deque[tuple[StepFigures, bool]] = deque(maxlen=_STEADY_STEPS)
        """Each step is paired with whether it followed a plan."""
        self._planned_steps = self._moving_steps = 0
        self._has_said_that_it_fits = self._is_done = False

    def begin(self, target: str) -> None:
        monitor = self._monitor
        budget = f"{format_size(monitor.budget_bytes)}{' (all that is free)' if monitor.is_auto else ''}"
        say(f"running {target} on {monitor.device.torch_device}, in a budget of {budget}.")
        monitor.after_each_step(self._on_step)

    def _on_step(self, figures: StepFigures) -> None:
        if self._is_done:
            return
        tally = self._monitor.tally()
        self._recent.append((figures, tally.planned_steps > self._planned_steps))
        self._planned_steps = tally.planned_steps
        self._moving_steps += bool(_moves(figures))
        if tally.steps <= _STEADY_STEPS:
            return  # The first step is unlike the others, and its time includes the script's start.
        if not any(_moves(each) for each, _ in self._recent):
            # Steps may stop fitting, as when the optimizer's state appears. That deserves a second line.
            if not self._has_said_that_it_fits:
                self._has_said_that_it_fits = True
                self._describe("steps fit")
        elif all(is_planned for _, is_planned in self._recent) and _moves(figures):
            self._is_done = True
            self._describe("the plan has settled")
        elif self._moving_steps >= _MAX_UNPLANNED_STEPS and _moves(figures):
            self._is_done = True
            self._describe("no plan has settled")

    def _describe(self, verdict: str) -> None:
        tally, steps = self._monitor.tally(), [each for each, _ in self._recent]
        seconds = mean(each.seconds for each in steps)
        text = f"A step takes {seconds:.3g} s, and moves nothing."
        if moves := _moves(steps[-1]):
            share = mean(each.recompute_seconds + each.waiting_seconds for each in steps) / (seconds or 1)
            cost = f"{min(share, 1):.0%} of it replaying or waiting for copies"
            text = f"A step {moves}. It takes {seconds:.3g} s, {cost}."
        peak = f"{format_size(tally.peak_bytes)} of {format_size(self._monitor.budget_bytes)}"
        # A progress bar may have left the cursor in the middle of a line.
        say(f"after {tally.steps} steps, {verdict}. Peak {peak}. {text}", self._stream, before="\n")


def _moves(figures: StepFigures) -> str:
    """Says what a step moved, as in "offloads 3 MiB and pages 1 MiB". It is empty if the step fitted."""
    parts = [f"{verb}s {format_size(size)}" for verb, size in figures.bytes_by_technique().items()]
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
