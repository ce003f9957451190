"""Starts the processes of trials, and leaves none behind."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import psutil

from superneurons._base.signals import handling
from superneurons._cli.fit.records import (
    OUTCOME_FILE,
    STOP_FILE,
    UNFINISHED_FILE,
    Success,
    TooSmall,
    TrialRequest,
)
from superneurons._cli.fit.unfinished import TIMEOUT_SECONDS
from superneurons._cli.program import say

_ENDING_SECONDS = TIMEOUT_SECONDS + 10
_TAIL_LINES = 12
_TAIL_BYTES = 16 << 10


class Launcher:
    def __init__(self, arguments: Namespace, folder: Path) -> None:
        self._arguments = arguments
        self._folder = folder
        self.status = 0
        """The last trial exited with this status. A signal's number is negated."""

    def survey(self) -> Success | None:
        """Runs the first trial. The script has the terminal and gets the signals, as under `run`."""
        process = subprocess.Popen(self._command(None), close_fds=False)
        signals: list[int] = []

        def on_signal(number: int) -> None:
            signals.append(number)
            if number != signal.SIGINT:  # Ctrl-C reaches both processes by itself.
                process.terminate()

        with handling(signal.SIGINT, on_signal), handling(signal.SIGTERM, on_signal):
            self.status = process.wait()
        self._warn_of_unfinished()
        if signals:
            # A script may answer one by ending cleanly, which is no reason to start it again.
            self.status = self.status or 128 + signals[0]
            return None
        outcome = self._outcome()
        return outcome if isinstance(outcome, Success) else None

    def check(self, budget_bytes: int) -> Success | TooSmall | None:
        """Tries a budget quietly, and out of reach of Ctrl-C, which would run the script's handlers."""
        with (self._folder / "output").open("wb") as output, handling(signal.SIGTERM, _exit_as_terminated):
            process = subprocess.Popen(
                self._command(budget_bytes),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            try:
                self.status = process.wait()
            except BaseException:
                self._end_early(process)
                raise
            finally:
                self._warn_of_unfinished()
        return self._outcome()

    def _end_early(self, process: subprocess.Popen[bytes]) -> None:
        """Asks a check to end, so that its threads can finish their files. A second signal kills it."""
        try:
            (self._folder / STOP_FILE).touch()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_ENDING_SECONDS)
        finally:
            if process.poll() is None:
                _kill_tree(process.pid)
                process.wait()

    def _warn_of_unfinished(self) -> None:
        if (path := self._folder / UNFINISHED_FILE).exists():
            say(
                f"warning: the script was ended after {TIMEOUT_SECONDS} s, with these still running: "
                f"{path.read_text('utf-8')}. Check any file that they were writing. "
                "Make them daemons if they needn't finish."
            )
            path.unlink()

    def last_output(self) -> list[str]:
        with (self._folder / "output").open("rb") as output:
            output.seek(max(output.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            text = output.read().decode(errors="replace")
        # What follows is the summary of the run, which would crowd out the error.
        return text.rsplit("\nsuperneurons\n", 1)[0].strip().splitlines()[-_TAIL_LINES:]

    def _command(self, budget_bytes: int | None) -> list[str]:
        (self._folder / OUTCOME_FILE).unlink(missing_ok=True)
        request_path = self._folder / "request.pickle"
        request_path.write_bytes(pickle.dumps(TrialRequest(self._arguments, self._folder, budget_bytes)))
        # This is how `multiprocessing` hands on flags such as -O and -W.
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        return [sys.executable, *flags, "-m", str(__package__), str(request_path)]

    def _outcome(self) -> Success | TooSmall | None:
        path = self._folder / OUTCOME_FILE
        return pickle.loads(path.read_bytes()) if path.exists() else None


def _exit_as_terminated(number: int) -> None:
    raise SystemExit(128 + number)


def _kill_tree(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()
