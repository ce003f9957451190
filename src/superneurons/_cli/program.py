"""Describes the script that `run` and `fit` were given, and the job that it is part of. It needs no torch."""

import contextlib
import ctypes
import importlib.util
import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import TextIO

from superneurons._base.text import printable

BUDGET_OPTIONS = (
    "device",
    "techniques",
    "spill_dir",
    "host_limit",
    "disk_limit",
    "peer",
    "peer_limit",
    "tolerance",
)
"""These arguments of `budget` are options of the same name on the command line."""


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def program_of(arguments: Namespace) -> list[str]:
    """Returns the script, or the module, and its arguments."""
    program: list[str] = arguments.program[arguments.program[:1] == ["--"] :]
    if not program:
        raise ValueError(f"Name a script: superneurons {arguments.command} --budget 6GiB train.py")
    if not arguments.is_module and not Path(program[0]).exists():
        raise ValueError(f"There is no script {program[0]!r}. For a module, use -m.")
    return program


def prepare_interpreter(arguments: Namespace) -> None:
    """Sets `sys.path` and `sys.argv` as `python` would for the script."""
    program = program_of(arguments)
    target = program[0]
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if arguments.is_module else str(Path(target).resolve().parent)
    # Only its package is looked up, since importing that could already allocate.
    if arguments.is_module and not importlib.util.find_spec(target.partition(".")[0]):
        raise ValueError(f"There is no module {target!r}. For a script, leave out -m.")
    sys.argv = list(program)


def is_distributed() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def our_name() -> str:
    """Returns the name that heads our messages, with the rank if there is one."""
    rank = os.environ.get("RANK", "")
    return f"superneurons (rank {rank})" if rank.isdecimal() else "superneurons"


def say(text: str, stream: TextIO | None = None, before: str = "") -> None:
    """Prints a line under our name, by default to standard error."""
    # Training must go on if the stream was closed, or its reader has gone.
    with contextlib.suppress(OSError, ValueError):
        print(f"{before}{our_name()}: {printable(text)}\n", end="", file=stream or sys.stderr, flush=True)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        # A script may have closed a stream, or put anything in its place.
        with contextlib.suppress(Exception):
            if stream is not None:
                stream.flush()
    if sys.platform != "win32":
        ctypes.CDLL(None).fflush(None)
