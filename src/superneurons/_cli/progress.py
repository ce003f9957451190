"""Prints the progress of `superneurons run`: a line at the start, and one when steps have settled."""

import sys
from collections import deque
from statistics import mean
from typing import NamedTuple

from superneurons._base.sizes import format_size
from superneurons._cli.program import say
from superneurons._engine.monitor import Monitor
from superneurons._report.last_step import StepFigures

_STEADY_STEPS = 2
_MAX_UNSETTLED_STEPS = 16
"""Steps that never settle are described all the same, after this many."""


class _Seen(NamedTuple):
    figures: StepFigures
    is_planned: bool
    is_settled: bool
    """It was neither recorded nor held up by the planner, so later steps should cost as much."""


class Progress:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._stream = sys.stderr  # The script may redirect it.
        self._recent: deque[_Seen] = deque(maxlen=_STEADY_STEPS)
        self._planned_steps = self._settled_steps = self._moving_steps = 0
        self._has_said_that_it_fits = self._is_done = False

    def begin(self, target: str) -> None:
        monitor = self._monitor
        budget = f"{format_size(monitor.budget_bytes)}{' (all that is free)' if monitor.is_auto else ''}"
        say(f"running {target} on {monitor.device.torch_device}, in a budget of {budget}.")
        monitor.after_each_step(self._on_step)

    def _on_step(self, figures: StepFigures) -> None:
        if self._is_done:
            return
        tally, recent = self._monitor.tally(), self._recent
        recent.append(
            _Seen(
                figures, tally.planned_steps > self._planned_steps, tally.settled_steps > self._settled_steps
            )
        )
        self._planned_steps, self._settled_steps = tally.planned_steps, tally.settled_steps
        self._moving_steps += bool(_moves(figures))
        if tally.steps <= _STEADY_STEPS:
            return  # The first step is unlike the others, and its time includes the script's start.
        is_settled, is_planned = (
            all(each.is_settled for each in recent),
            all(each.is_planned for each in recent),
        )
        if not any(_moves(each.figures) for each in recent):
            # Steps may stop fitting, as when the optimizer's state appears. That deserves a second line.
            if not self._has_said_that_it_fits and (is_settled or tally.steps >= _MAX_UNSETTLED_STEPS):
                self._has_said_that_it_fits = True
                self._describe("steps fit")
        elif _moves(figures) and ((is_planned and is_settled) or self._moving_steps >= _MAX_UNSETTLED_STEPS):
            self._is_done = True
            self._describe("the plan has settled" if is_planned else "no plan has settled")

    def _describe(self, verdict: str) -> None:
        tally, steps = self._monitor.tally(), [each.figures for each in self._recent]
        seconds, cost = mean(each.seconds for each in steps), self._monitor.slowdown(len(steps))
        text = f"A step {_moves(steps[-1]) or 'moves nothing'}. It takes {seconds:.3g} s, {cost}."
        peak = f"{format_size(tally.peak_bytes)} of {format_size(self._monitor.budget_bytes)}"
        # A progress bar may have left the cursor in the middle of a line.
        say(f"after {tally.steps} steps, {verdict}. Peak {peak}. {text}", self._stream, before="\n")


def _moves(figures: StepFigures) -> str:
    """Says what a step moved, as in "offloads 3 MiB and pages 1 MiB". It is empty if the step fitted."""
    parts = [f"{verb}s {format_size(size)}" for verb, size in figures.bytes_by_technique().items()]
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
