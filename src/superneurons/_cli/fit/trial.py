"""Runs a script's first steps in a process of its own, and ends that as soon as enough is known."""

import pickle
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from superneurons._base import refusals
from superneurons._base import torch_private as private
from superneurons._base.errors import BudgetError
from superneurons._base.sizes import format_size
from superneurons._cli import script
from superneurons._cli.fit.abrupt_exit import descendants, exit_abruptly
from superneurons._cli.fit.loop import SizeMeter, StepTimer
from superneurons._cli.fit.records import (
    OUTCOME_FILE,
    REPORT_FILE,
    STOP_FILE,
    UNFINISHED_FILE,
    Success,
    TierUse,
    TooSmall,
    TrialRequest,
)
from superneurons._cli.fit.unfinished import wait_for_unfinished
from superneurons._cli.program import flush_output, prepare_interpreter
from superneurons._report.last_step import StepFigures
from superneurons._run import monitor_of
from superneurons._tiers.base import Limit, with_gaps

_POLL_SECONDS = 0.2


class _Trial:
    def __init__(self, request: TrialRequest) -> None:
        self._arguments, self._folder = request.arguments, request.folder
        self._is_survey = request.budget_bytes is None
        self._run = script.make_run(request.arguments, request.budget_bytes)
        self._monitor = monitor_of(self._run)
        self._device = self._monitor.device
        self._timer = StepTimer(request.arguments.steps, self._now)
        self._sizes = SizeMeter()
        self._techniques: set[str] = set()
        self._errors = sys.stderr
        self._earlier_processes = descendants()
        self._ending = threading.Lock()
        self._stopped: set[threading.Thread] = set()
        """These threads have got to `_stop`, and so never finish."""

    def run(self) -> int | BaseException:
        """Runs the script. It returns only if the script ends by itself."""
        if self._is_survey:
            self._monitor.measure_tiers()
            self._sizes.install()
        else:
            refusals.callbacks.append(self._stop)
            threading.Thread(target=self._stop_on_request, name="superneurons-stop", daemon=True).start()
        self._monitor.after_each_step(self._on_pass)
        register_optimizer_step_post_hook(self._on_update)
        paths = [self._folder / REPORT_FILE] if self._is_survey and self._arguments.report else []
        return script.run_script(self._run, self._arguments, paths, self._on_ending)

    def _now(self) -> float:
        if self._device.torch_device.type == "cuda":
            torch.cuda.synchronize(self._device.torch_device)
        return time.perf_counter()

    def _stop_on_request(self) -> None:
        while not (self._folder / STOP_FILE).exists():
            time.sleep(_POLL_SECONDS)
        self._stopped.add(threading.main_thread())  # As with Ctrl-C, nobody waits for it.
        self._stop()

    def _on_pass(self, figures: StepFigures) -> None:
        self._techniques.update(figures.bytes_by_technique())
        self._sizes.on_pass()
        if self._timer.on_pass() or self._ending.locked() or (not self._is_survey and self._overshoot()):
            self._stop()

    def _on_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._timer.on_update(optimizer):
            self._stop()

    def _on_ending(self, ending: BaseException | None) -> bool:
        """Records the outcome of a script that ended by itself, and returns whether there is one."""
        if isinstance(ending, BudgetError) and not self._is_survey:
            self._record(ending)
        elif not script.has_succeeded(ending):
            return False
        elif not self._monitor.tally().steps:
            raise ValueError("The script ended without a backward pass, so there is nothing to predict.")
        else:
            self._record(None)
        return True

    def _stop(self, error: BudgetError | None = None) -> NoReturn:
        """Records the outcome, and ends the process without running any more of the script."""
        self._stopped.add(threading.current_thread())
        status = 1
        try:
            self._ending.acquire()  # The first thread to get here ends the process.
            try:
                if not (self._folder / STOP_FILE).exists():
                    self._record(error)
                status = 0
            except Exception:
                traceback.print_exc(file=self._errors)  # The script may be inside `redirect_stderr`.
            flush_output()
            if names := wait_for_unfinished(self._stopped):
                (self._folder / UNFINISHED_FILE).write_text(", ".join(names), "utf-8", "replace")
        except KeyboardInterrupt:
            status = 130
        finally:
            exit_abruptly(status, sparing=self._earlier_processes)

    def _overshoot(self) -> TooSmall | None:
        peak_bytes, budget_bytes = self._monitor.tally().peak_bytes, self._monitor.budget_bytes
        if peak_bytes <= budget_bytes:
            return None
        needed_bytes = peak_bytes + self._device.margin_bytes(peak_bytes)
        return TooSmall(needed_bytes, f"Its peak was {format_size(peak_bytes)}.")

    def _record(self, error: BudgetError | None) -> None:
        outcome: Success | TooSmall | None
        if error:
            lines = str(error).splitlines()
            place = next((line for line in lines if line.startswith("It stopped")), lines[0])
            # A budget that the first line names is a guess, and the trials will find a better one.
            is_at_limits = place != lines[0] and "_limit" in lines[0]
            outcome = TooSmall(error.needed_bytes, f"{lines[0]} {place}" if is_at_limits else place)
        elif self._is_survey or not (outcome := self._overshoot()):
            peak_bytes = self._monitor.tally().peak_bytes
            outcome = Success(
                self._monitor.budget_bytes,
                peak_bytes,
                self._device.margin_bytes(peak_bytes),
                tuple(name for name in ("offload", "recompute", "page") if name in self._techniques),
                self._timer.timing(),
                self._sizes.size_ratio(),
                tuple(_use_of(tier.limit()) for tier in self._monitor.tiers),
            )
        if self._is_survey:
            self._run.report().save(self._folder / REPORT_FILE)
        (self._folder / OUTCOME_FILE).write_bytes(pickle.dumps(outcome))


def _use_of(limit: Limit) -> TierUse:
    used_bytes = limit.peak_bytes and limit.to_give(with_gaps(limit.peak_bytes))
    return TierUse(limit.name, min(used_bytes, limit.given_bytes), limit.given_bytes)


private.never_compile(_Trial._on_update)


def main(request_path: str) -> int | BaseException:
    request: TrialRequest = pickle.loads(Path(request_path).read_bytes())
    prepare_interpreter(request.arguments)
    return _Trial(request).run()
