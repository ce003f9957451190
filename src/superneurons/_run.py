"""Defines a budget as users enter it. One is active at a time, for the whole process."""

import atexit
import os
import threading
import warnings
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Self

from superneurons._base.sizes import format_size
from superneurons._engine.engine import Engine
from superneurons._engine.monitor import Monitor
from superneurons._report.report import Report

_active: "Run | None" = None
_activation_lock = threading.RLock()


class Run:
    """Keeps memory within a budget while entered. It can be entered again, and keeps what it has learned."""

    def __init__(self, engine: Engine, budget_bytes: int | None) -> None:
        self._engine = engine
        self._monitor = Monitor(engine, budget_bytes)
        self._activity: AbstractContextManager[None] | None = None
        self._warned: set[str] = set()
        self._starter: threading.Thread | None = None
        """This is the thread that called `start`, until the run is stopped. A `with` leaves it None."""

    def __repr__(self) -> str:
        state = "on" if _active is self else "off"
        size, device = format_size(self._monitor.budget_bytes), self._monitor.device.torch_device
        return f"<a budget of {size} on {device}: {state}>"

    def __enter__(self) -> Self:
        global _active
        with _activation_lock:
            if _active is not None:
                remedy = "Remove the inner one, or leave the outer `with` first."
                if _active._starter:
                    remedy = (
                        "It was begun with start(). Call its stop() first, or start() this one in its place."
                    )
                raise RuntimeError(
                    "A budget is already active, and budgets can't be nested: one covers the whole process. "
                    + remedy
                )
            self._monitor.refresh_budget()
            activity = self._engine.active(self._monitor.budget_bytes)
            activity.__enter__()
            self._activity, _active = activity, self
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._leave(kind, error, traceback)
        if error is None:
            self._warn()

    def start(self) -> Self:
        """Turns the budget on until `stop`, for notebooks. It replaces one that was started earlier."""
        with _activation_lock:
            if (earlier := _active) is not None and earlier._starter:
                earlier._end_start()
                earlier._warn()
            self.__enter__()
            self._starter = threading.current_thread()
        return self

    def stop(self) -> None:
        """Undoes `start`. It does nothing if the budget is off, so that a cell can be run again."""
        with _activation_lock:
            if _active is not self:
                return
            if not self._starter:
                raise RuntimeError(
                    "This budget was entered by `with`, so stop() can't end it. Leave the `with`."
                )
            self._end_start()
        self._warn()

    def _end_start(self) -> None:
        starter = self._starter
        if starter and starter.is_alive() and starter is not threading.current_thread():
            raise RuntimeError(
                f"The active budget was started on the thread {starter.name!r}, and PyTorch lets only that "
                "thread remove its hooks. Call stop() there."
            )
        self._leave(None, None, None)

    def _leave(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        global _active
        activity, self._activity, self._starter = self._activity, None, None
        if activity is None:
            return
        try:
            activity.__exit__(kind, error, traceback)
        finally:
            if _active is self:
                _active = None

    def _warn(self) -> None:
        for problem in self._monitor.problems():
            if problem not in self._warned:
                self._warned.add(problem)
                warnings.warn(problem, RuntimeWarning, stacklevel=3)

    def report(self) -> Report:
        """Returns what the run has done so far. It can be called inside the `with`, too."""
        return self._monitor.report()

    def last_step(self) -> dict[str, float]:
        """Returns figures to log, which are cheap to read. There are none until a backward pass has ended.

        They run from the end of one backward pass to the end of the next, except that `peak_bytes` is the
        peak so far. The keys are named like the attributes of a report.
        """
        if (figures := self._monitor.last_step()) is None:
            return {}
        monitor = self._monitor
        return {
            "peak_bytes": monitor.tally().peak_bytes,
            **figures._asdict(),
            **monitor.slowdown(1)._asdict(),
        }


def monitor_of(run: Run) -> Monitor:
    """Returns the view of a run that our own tools use. It is no method, as those of `Run` are public."""
    return run._monitor


@atexit.register
def _stop_at_exit() -> None:
    """Stops a started run, or the allocator's thread could call back into an interpreter that is ending."""
    if (run := _active) is not None and run._starter:
        run._leave(None, None, None)
        run._warn()


def _prepare_for_fork() -> None:
    if run := _active:
        run._engine.before_fork()


def _turn_off_in_child() -> None:
    global _active, _activation_lock
    run, _active, _activation_lock = _active, None, threading.RLock()
    if run:
        run._engine.abandon_after_fork()


if hasattr(os, "register_at_fork"):
    # Paging's handler was registered earlier and so runs later, when all that the child may read exists.
    os.register_at_fork(before=_prepare_for_fork, after_in_child=_turn_off_in_child)
