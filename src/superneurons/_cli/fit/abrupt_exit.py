"""Ends the process in the middle of a script, and runs no more of the script's code.

An exception would run its `finally:` blocks, handlers and atexit hooks, and those save checkpoints.
"""

import contextlib
import io
import os
import signal
import stat
import sys
from collections.abc import Collection
from typing import NoReturn

import psutil

from superneurons._base.heap import instances_of
from superneurons._cli.program import flush_output

_CLEANUP_PROCESSES = ("resource_tracker", "torch_shm_manager")
"""These processes remove the shared memory that the others leave, and then end by themselves."""

_REAPING_SECONDS = 5


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def exit_abruptly(status: int, *, sparing: Collection[psutil.Process]) -> NoReturn:
    try:
        flush_output()
        _flush_files()
        _kill([process for process in descendants() if process not in sparing])
    finally:
        os._exit(status)


def _flush_files() -> None:
    """Flushes open files, such as the script's logs. Pipes are left alone, since they can block for ever."""
    for kind in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
        for file in instances_of(kind):
            with contextlib.suppress(Exception):
                if file.writable() and stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    file.flush()


def _kill(processes: list[psutil.Process]) -> None:
    """Kills processes. A gentler signal would run the script's handlers, which forked workers inherit."""
    if sys.platform != "win32":
        # PyTorch's handler raises an error when a loader's worker is killed.
        with contextlib.suppress(ValueError):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    killed = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if not any(name in " ".join(process.cmdline()) for name in _CLEANUP_PROCESSES):
                process.kill()
                killed.append(process)
    ours = os.getpid()
    for process in killed:
        with contextlib.suppress(psutil.Error):
            if process.ppid() == ours:
                process.wait(_REAPING_SECONDS)
