"""Waits for the threads and processes that Python would wait for at a plain exit."""

import multiprocessing
import sys
import threading
import time
from collections.abc import Collection
from threading import Thread
from types import FrameType

TIMEOUT_SECONDS = 60
_POLL_SECONDS = 0.05


def wait_for_unfinished(ignored: Collection[Thread]) -> list[str]:
    """Waits, and returns the names of the threads and processes that are still at work when time is up.

    Executors aren't shut down, as they are at a plain exit, since a half-written file may need one yet.
    """
    deadline, was_quiet = time.monotonic() + TIMEOUT_SECONDS, False
    # An executor's worker looks idle for a moment after it has taken a job, so it takes two looks.
    while (names := _unfinished(ignored)) or not was_quiet:
        if time.monotonic() > deadline:
            break
        was_quiet = not names
        time.sleep(_POLL_SECONDS)
    return names


def _unfinished(ignored: Collection[Thread]) -> list[str]:
    frames, threads = sys._current_frames(), threading.enumerate()
    names = [
        f"thread {thread.name!r}"
        for thread in threads
        if not (thread.daemon or thread in ignored or _is_idle(thread, frames.get(thread.ident or 0)))
    ]
    # A process pool's thread answers for its workers, and a manager only serves others.
    pooled = {
        pid for thread in threads if _is_process_pool(thread) for pid in list(vars(thread)["processes"])
    }
    return names + [
        f"process {process.name!r}"
        for process in multiprocessing.active_children()
        if not (process.daemon or process.pid in pooled or "Manager-" in process.name)
    ]


def _is_process_pool(thread: Thread) -> bool:
    return {"processes", "pending_work_items"} <= vars(thread).keys()


def _is_idle(thread: Thread, frame: FrameType | None) -> bool:
    if _is_process_pool(thread):
        return not vars(thread)["pending_work_items"]
    if frame is None:
        return False
    module = frame.f_globals.get("__name__")
    if thread is threading.main_thread():
        return module == "threading"  # It waits for the thread that trains.
    is_worker = module == "concurrent.futures.thread" and frame.f_code.co_name == "_worker"
    return is_worker and bool(frame.f_locals["work_queue"].empty())
