"""`superneurons run` and `superneurons fit`: a user's script inside a budget."""

import contextlib
import importlib.util
import os
import runpy
import sys
from argparse import Namespace
from pathlib import Path

import torch

from superneurons._budget import Run, budget
from superneurons._cli.doctor import measure_tiers
from superneurons._devices.host_memory import local_rank, local_ranks
from superneurons._reporting import tables
from superneurons._reporting.report import Report


class _SeenEnough(BaseException):
    pass


def main(arguments: Namespace) -> int | BaseException:
    program = arguments.program[arguments.program[:1] == ["--"] :]
    _prepare_interpreter(program, arguments.is_module)
    paths = [_report_path(name) for name in arguments.report]
    run = _make_run(arguments)
    is_fitting = arguments.command == "fit"
    if is_fitting:
        _stop_after(run, arguments.steps)

    process = os.getpid()
    ending = _execute(run, program[0], arguments.is_module)
    if os.getpid() != process:
        return ending or 0  # a child that the script forked
    report = run.report()
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()  # so that the summary comes last
    if is_fitting and ending is None:
        if not report._prediction:
            raise ValueError("The script ended without a backward pass, so there is nothing to predict.")
        print(_labelled(tables.describe_prediction(report._prediction)))
    else:
        print(_labelled(tables.summary_text(report)), file=sys.stderr)
    saved = [_save(report, path) for path in paths]
    has_succeeded = ending is None or (isinstance(ending, SystemExit) and not ending.code)
    return int(not all(saved)) if has_succeeded else ending or 1


def _prepare_interpreter(program: list[str], is_module: bool) -> None:
    if not program:
        raise ValueError("Name a script: superneurons run --budget 6GiB train.py")
    target = program[0]
    if not is_module and not Path(target).exists():
        raise ValueError(f"There is no script {target!r}. For a module, use -m.")
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else str(Path(target).resolve().parent)
    # Only its package is looked up, since importing that could already allocate.
    if is_module and not importlib.util.find_spec(target.partition(".")[0]):
        raise ValueError(f"There is no module {target!r}. For a script, leave out -m.")
    sys.argv = program


def _report_path(name: str) -> Path:
    """Checked now, rather than after hours of training, and before the script can change folders."""
    path = Path(name).expanduser().absolute()
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"Can't write the report to {name!r}. Give a file in a folder that exists.")
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return path
    stem, dot, suffixes = path.name.partition(".")
    return path.with_name(f"{stem}.rank{os.environ.get('RANK', 0)}{dot}{suffixes}")


def _make_run(arguments: Namespace) -> Run:
    sizes = arguments.budget or ["auto"]
    if len(sizes) not in (1, local_ranks()):
        raise ValueError(f"--budget was given {len(sizes)} times. Give it once, or once for each local rank.")
    device = arguments.device
    if device in (None, "cuda") and local_ranks() > 1 and torch.cuda.is_available():
        device = local_rank() % torch.cuda.device_count()  # the script hasn't chosen its GPU yet
    names = arguments.techniques
    return budget(
        sizes[local_rank() % len(sizes)],
        device=device,
        techniques=None if names is None else [name.strip() for name in names.split(",") if name],
        spill_dir=arguments.spill_dir,
        host_limit=arguments.host_limit,
        disk_limit=arguments.disk_limit,
        exact=not arguments.inexact,
    )


def _stop_after(run: Run, steps: int) -> None:
    session = run._session
    measure_tiers(session)

    def stop_if_enough() -> None:
        if session.tally.steps >= steps:
            raise _SeenEnough

    session.after_backward = stop_if_enough


def _execute(run: Run, target: str, is_module: bool) -> BaseException | None:
    try:
        with run:
            if is_module:
                runpy.run_module(target, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(target, run_name="__main__")
    except _SeenEnough:
        return None
    except SystemExit as ending:
        return ending
    except BaseException as error:
        traceback = error.__traceback__
        while traceback and traceback.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            traceback = traceback.tb_next
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        return error
    return None


def _labelled(text: str) -> str:
    rank = f" (rank {os.environ['RANK']})" if os.environ.get("RANK", "").isdecimal() else ""
    return f"\nsuperneurons{rank}\n{text}"


def _save(report: Report, path: Path) -> bool:
    try:
        report.save(path)
    except OSError as error:
        print(f"superneurons: {error}", file=sys.stderr)
        return False
    return True
