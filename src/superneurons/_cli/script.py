"""`superneurons run`: a user's script inside a budget."""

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
from superneurons._cli.abrupt_exit import flush_output
from superneurons._cli.program import prepare_interpreter, program_of, report_paths, speaker
from superneurons._cli.progress import Progress
from superneurons._cli.report_files import save_all
from superneurons._cli.termination import saving_on_sigterm
from superneurons._report import stored, tables
from superneurons._run import Run, monitor_of


def main(arguments: Namespace) -> int | BaseException:
    program = program_of(arguments)
    prepare_interpreter(program, arguments.is_module)
    paths = report_paths(arguments)
    run = make_run(arguments)
    Progress(monitor_of(run)).begin(program[0])
    return run_script(run, arguments, paths)


def run_script(
    run: Run,
    arguments: Namespace,
    paths: list[Path],
    takes_over: Callable[[BaseException | None], bool] = lambda ending: False,
) -> int | BaseException:
    """`takes_over` is told how the script ended. If it returns True, no summary is needed."""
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
    """Returns whether every report was saved."""
    report = run.report()
    flush_output()  # so that the summary comes last
    try:
        print(f"\n{speaker()}\n{tables.summary_text(report)}", file=sys.stderr)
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
    """`budget_bytes` takes the place of --budget."""
    sizes = arguments.budget or ["auto"]
    if len(sizes) not in (1, local_ranks()):
        raise ValueError(f"--budget was given {len(sizes)} times. Give it once, or once for each local rank.")
    names = arguments.techniques
    return budget(
        budget_bytes or sizes[local_rank() % len(sizes)],
        device=arguments.device,
        techniques=None if names is None else [name.strip() for name in names.split(",") if name],
        spill_dir=arguments.spill_dir,
        host_limit=arguments.host_limit,
        disk_limit=arguments.disk_limit,
        peer=arguments.peer,
        peer_limit=arguments.peer_limit,
        exact=not arguments.inexact,
        tolerance=arguments.tolerance or 0,
    )


def _execute(run: Run, target: str, is_module: bool) -> BaseException | None:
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
