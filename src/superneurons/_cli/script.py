"""Runs a user's script inside a budget, for `superneurons run` and for the trials of `fit`."""

import contextlib
import os
import runpy
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

from superneurons._backends.host_memory import local_rank, local_ranks
from superneurons._budget import budget
from superneurons._cli.program import BUDGET_OPTIONS, flush_output, our_name, prepare_interpreter, program_of
from superneurons._cli.progress import Progress
from superneurons._cli.report_files import report_paths, save_all
from superneurons._cli.termination import saving_on_sigterm
from superneurons._report import stored, tables
from superneurons._run import Run, monitor_of


def main(arguments: Namespace) -> int | BaseException:
    prepare_interpreter(arguments)
    paths = report_paths(arguments)
    run = make_run(arguments)
    Progress(monitor_of(run)).begin(program_of(arguments)[0])
    return run_script(run, arguments, paths)


def run_script(
    run: Run,
    arguments: Namespace,
    paths: list[Path],
    takes_over: Callable[[BaseException | None], bool] = lambda ending: False,
) -> int | BaseException:
    """Runs the script, prints a summary and saves the reports. Returns a status, or the script's exception.

    `takes_over` is told how the script ended. If it returns True, nothing is printed or saved.
    """
    process = os.getpid()
    with saving_on_sigterm(partial(_on_sigterm, run, paths)) if paths else contextlib.nullcontext():
        ending = _execute(run, program_of(arguments)[0], arguments.is_module)
        if os.getpid() != process:
            return ending or 0  # a child that the script forked
        if takes_over(ending):
            return 0
        is_saved = _conclude(run, paths)
    return int(not is_saved) if has_succeeded(ending) else ending or 1


def has_succeeded(ending: BaseException | None) -> bool:
    return ending is None or (isinstance(ending, SystemExit) and not ending.code)


def _conclude(run: Run, paths: list[Path]) -> bool:
    """Prints the summary and saves the reports. Returns whether every one was saved."""
    report = run.report()
    flush_output()  # so that the summary comes last
    try:
        print(f"\n{our_name()}\n{tables.summary_text(report)}", file=sys.stderr)
    finally:
        is_saved = save_all(report, paths)  # Whoever read the output may be gone.
    return is_saved


def _on_sigterm(run: Run, paths: list[Path], is_fatal: bool) -> None:
    if is_fatal:
        _conclude(run, paths)
    else:
        # If the script goes on, a file is replaced at its end, but a stream would get two reports.
        save_all(run.report(), [path for path in paths if not stored.is_stream(path)])


def make_run(arguments: Namespace, budget_bytes: int | None = None) -> Run:
    """Makes the run that the options describe. `budget_bytes` takes the place of --budget."""
    sizes = arguments.budget or ["auto"]
    if len(sizes) not in (1, local_ranks()):
        raise ValueError(f"--budget was given {len(sizes)} times. Give it once, or once for each local rank.")
    options = {name: value for name in BUDGET_OPTIONS if (value := getattr(arguments, name)) is not None}
    if "techniques" in options:
        options["techniques"] = [name.strip() for name in arguments.techniques.split(",") if name]
    return budget(budget_bytes or sizes[local_rank() % len(sizes)], exact=not arguments.inexact, **options)


def _execute(run: Run, target: str, is_module: bool) -> BaseException | None:
    """Runs the script, and returns what it raised. The traceback that is shown has none of our frames."""
    try:
        with run:
            if is_module:
                runpy.run_module(target, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(target, run_name="__main__")
    except SystemExit as ending:
        return ending
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return error
    return None
