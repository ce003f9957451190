"""Surveys the script, checks a budget, and ends with a command to paste. This process never trains."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path

from superneurons._backends.host_memory import local_ranks
from superneurons._base.sizes import format_size
from superneurons._base.text import printable
from superneurons._cli.fit import search
from superneurons._cli.fit.advice import Advice, describe
from superneurons._cli.fit.launcher import Launcher
from superneurons._cli.fit.records import REPORT_FILE, Success
from superneurons._cli.program import BUDGET_OPTIONS, flag_of, is_distributed, our_name, program_of, say
from superneurons._cli.report_files import report_paths, save_all
from superneurons._report.findings import Prediction
from superneurons._report.report import Report

_SIGNS_OF_A_LAUNCHER = ("WORLD_SIZE", "ACCELERATE_MIXED_PRECISION")


def main(arguments: Namespace) -> int:
    program = program_of(arguments)
    paths = report_paths(arguments)
    with tempfile.TemporaryDirectory(prefix="superneurons-") as folder:
        launcher = Launcher(arguments, Path(folder))
        say(f"running the first steps of {program[0]}.")
        survey = launcher.survey()
        report = Report.load(path) if (path := Path(folder, REPORT_FILE)).exists() else None
        if survey and report:
            return _conclude(arguments, launcher, survey, report, paths)
        if report:
            save_all(report, paths)
    if launcher.status < 0:
        # The script was ended by a signal, and whoever started us should see the same.
        if -launcher.status != signal.SIGKILL:
            signal.signal(-launcher.status, signal.SIG_DFL)
        signal.raise_signal(-launcher.status)
    if not launcher.status:
        raise ValueError(
            "The script left its process before a step had ended, so there is nothing to predict."
        )
    return launcher.status


def _conclude(
    arguments: Namespace, launcher: Launcher, survey: Success, report: Report, paths: list[Path]
) -> int:
    try:
        if not report._prediction:
            raise ValueError(
                "No step could be recorded whole, so there is nothing to predict. Raise --steps."
            )
        advice = _advise(arguments, launcher, survey, report._prediction)
        if advice.found.success:
            report = _with_checked_floor(report, advice)
        print(f"\n{our_name()}\n{describe(advice)}\n\n{_commands(arguments, advice)}", flush=True)
    finally:
        is_saved = save_all(report, paths)  # Whoever read the output may be gone.
    return int(not is_saved)


def _advise(arguments: Namespace, launcher: Launcher, survey: Success, prediction: Prediction) -> Advice:
    unchecked = partial(Advice, prediction, survey, search.SearchResult(None, None))
    if arguments.no_check:
        return unchecked("--no-check was given")
    if is_distributed() or local_ranks() > 1:
        return unchecked("one rank can't start the job again")
    first_that_runs = partial(search.first_that_runs, survey=survey, check=launcher.check)
    found = first_that_runs(search.with_spare(prediction.floor.budget_bytes))
    advice = Advice(prediction, survey, found, "no budget that was tried has run")
    if not found.success:
        if launcher.status:
            say(f"the script ended with status {launcher.status} when it was run again:")
            print(*(f"    {printable(line)}" for line in launcher.last_output()), sep="\n", file=sys.stderr)
        return advice
    if advice.least_advised_bytes == advice.smallest_bytes:
        return advice
    return replace(advice, with_margin=first_that_runs(advice.least_advised_bytes).success)


def _with_checked_floor(report: Report, advice: Advice) -> Report:
    """Puts the checked budget into the report, so that a saved one gives the same as was printed."""
    prediction, smallest_bytes = advice.prediction, advice.smallest_bytes
    below = [each for each in prediction.forecasts if each.budget_bytes <= smallest_bytes]
    forecasts = (
        *(replace(each, budget_bytes=smallest_bytes) for each in below[-1:]),
        *prediction.forecasts[len(below) :],
    )
    note = f"The script's first steps ran in {format_size(smallest_bytes, round_up=True)}."
    if advice.found.shortage:
        note += f" A smaller budget failed. {advice.found.shortage.reason}"
    checked = replace(
        prediction, floor=replace(prediction.floor, budget_bytes=smallest_bytes), forecasts=forecasts
    )
    return replace(report, notes=(*report.notes, note), _basis=checked)


def _commands(arguments: Namespace, advice: Advice) -> str:
    """Ends with the command for the largest budget, which is the fastest."""
    least_bytes, largest_bytes = advice.least_advised_bytes, advice.largest_bytes
    how = ", give your launcher this" * _has_launcher()
    largest = _command_to_paste(arguments, largest_bytes)
    if least_bytes >= largest_bytes:
        return f"To train{how}:\n\n  {largest}"
    ranks = ", with the largest budget of any rank" * is_distributed()
    which = "the budget that you gave" if arguments.budget else "all that this machine affords"
    return (
        f"To train in the least memory{how}{ranks}:\n\n  {_command_to_paste(arguments, least_bytes)}\n\n"
        f"To train fastest, in {which}{how}:\n\n  {largest}"
    )


def _has_launcher() -> bool:
    return any(name in os.environ for name in _SIGNS_OF_A_LAUNCHER)


def _command_to_paste(arguments: Namespace, budget_bytes: int) -> str:
    words = ["run", "--budget", format_size(budget_bytes, round_up=True).replace(" ", "")]
    for name in BUDGET_OPTIONS:
        if (value := getattr(arguments, name)) is not None:
            words += [flag_of(name), str(value)]
    words += ["--inexact"] * arguments.inexact + ["-m"] * arguments.is_module + program_of(arguments)
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    if _has_launcher():
        return printable(join(["-m", "superneurons", *words]))
    is_module = Path(sys.argv[0]).name == "__main__.py"
    ours = [sys.orig_argv[0], "-m", "superneurons"] if is_module else ["superneurons"]
    return printable(join([*ours, *words]))
