"""Queues transfers for background threads.

`concurrent.futures` would do, but Ctrl-C inside its conditions can leave one locked, and it keeps
a finished job's arguments, and so a storage, alive for a moment too long.
"""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

from superneurons._base.errors import SpillError, spill_error


class DiskTransfer:
    """This is the `Transfer` for some work on a file."""

    def __init__(self, work: Callable[[], None], *, is_run_by_waiter: bool) -> None:
        self._work: Callable[[], None] | None = work
        """It is None once the transfer is over, so that what it holds can be freed."""
        self._is_run_by_waiter = is_run_by_waiter
        self.is_taken = False
        """It says whether a thread of the queue has begun with it."""
        self._running = threading.RLock()
        self._error: tuple[int | None, str] | None = (None, "The copy was interrupted.")
        self._process = os.getpid()
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def is_done(self) -> bool:
        # A forked child has none of the threads, so what was under way at the fork never finishes there.
        return self._work is None or os.getpid() != self._process

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def join(self) -> None:
        """Waits for it to end, in whatever way."""
        if self.is_done():
            return
        if self._is_run_by_waiter and not self.is_taken:
            # If a signal's handler raises, the transfer is still queued and a thread starts it over.
            self.run(SpillError)
        else:
            with self._unfinished:
                pass

    def wait(self) -> None:
        self.join()
        if self._error:
            raise spill_error(*self._error)

    def cancel(self) -> None:
        if not self.is_taken and not self.is_done():
            with self._running:
                self._finish(self._error)

    def run(self, failure: type[Exception] = Exception) -> None:
        """Does the work, unless it is over. An error is kept as text, since its traceback holds a storage."""
        with self._running:
            error = None
            try:
                if self._work:
                    self._work()
            except failure as cause:
                error = (getattr(cause, "errno", None), str(cause))
            self._finish(error)

    def _finish(self, error: tuple[int | None, str] | None) -> None:
        if self._work is not None:
            self._error, self._work = error, None
            self._unfinished.release()


class DiskQueue:
    def __init__(self, name: str, threads: int) -> None:
        self._name, self._thread_count = name, threads
        self._threads: list[threading.Thread] = []
        self._queued: SimpleQueue[DiskTransfer | None] = SimpleQueue()

    def start(self) -> None:
        """Starts the threads ahead of need, since Ctrl-C while one starts can surface as another error."""
        if not self._threads:
            self._queued = SimpleQueue()
        while len(self._threads) < self._thread_count:
            thread = threading.Thread(target=_serve, args=(self._queued,), name=self._name, daemon=True)
            thread.start()
            self._threads.append(thread)

    def stop(self) -> None:
        """Finishes the queued transfers. Later ones run on the caller's thread."""
        for thread in self.dismiss():
            thread.join()

    def dismiss(self) -> list[threading.Thread]:
        """Has the threads end after what is queued, and returns them. A finalizer may call this."""
        threads, self._threads = self._threads, []
        self._queued.put(None)
        return threads

    def submit(self, transfer: DiskTransfer) -> DiskTransfer:
        if self._threads:
            self._queued.put(transfer)
        else:
            transfer.run()
        return transfer


def _serve(queued: SimpleQueue[DiskTransfer | None]) -> None:
    while transfer := queued.get():
        transfer.is_taken = True
        transfer.run()
    queued.put(None)
