"""Queues transfers for background threads, which take small neighbours in the file together.

`concurrent.futures` would do, but Ctrl-C inside its conditions can leave one locked, and it keeps
a finished job's arguments, and so a storage, alive for a moment too long.
"""

import contextlib
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Generic, TypeVar

from superneurons._base.errors import SpillError, spill_error
from superneurons._base.sizes import MIB

Work = TypeVar("Work")

BATCH_BYTES = 2 * MIB
"""Transfers that are taken together add up to at most this much."""
_SMALL_BYTES = BATCH_BYTES // 4
_GATHERING_SECONDS = 0.002
"""A small transfer waits this long for others, since waking a thread and calling the disk cost most."""


class DiskTransfer(Generic[Work]):
    """This is the `Transfer` for the bytes from `start` to `end` in a file."""

    def __init__(self, queue: "DiskQueue[Work]", start: int, end: int, work: Work) -> None:
        self._queue = queue
        self.start, self.end = start, end
        self.work: Work | None = work
        """It is None once the transfer is over, so that what it holds can be freed."""
        self.is_taken = False
        """It says whether a thread of the queue has begun with it."""
        self.running = threading.RLock()
        self._error: tuple[int | None, str] | None = (None, "The copy was interrupted.")
        self._process = os.getpid()
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def is_done(self) -> bool:
        # A forked child has none of the threads, so what was under way at the fork never finishes there.
        return self.work is None or os.getpid() != self._process

    def wait(self) -> None:
        if not self.is_done():
            if self._queue.is_run_by_waiter and not self.is_taken:
                # If a signal's handler raises, the transfer is still queued and a thread starts it over.
                with self.running:
                    self._queue.run([self], SpillError)
            else:
                self._queue.hurry()
                with self._unfinished:
                    pass
        if self._error:
            raise spill_error(*self._error)

    def cancel(self) -> None:
        if not self.is_taken and not self.is_done():
            with self.running:
                self.finish(self._error)

    def finish(self, error: tuple[int | None, str] | None) -> None:
        """Ends the transfer. An error is a number and a text, since a traceback would hold the storage."""
        if self.work is not None:
            self._error, self.work = error, None
            self._unfinished.release()


class DiskQueue(ABC, Generic[Work]):
    def __init__(self, name: str, threads: int, *, is_run_by_waiter: bool) -> None:
        self._name, self._thread_count = name, threads
        self.is_run_by_waiter = is_run_by_waiter
        """It says whether whoever waits for a queued transfer runs it at once, on their own thread."""
        self._threads: list[threading.Thread] = []
        self._queued: SimpleQueue[DiskTransfer[Work] | None] = SimpleQueue()
        self._gathering, self._unhurried = threading.Lock(), threading.Lock()

    @abstractmethod
    def _move(self, batch: list[Work]) -> None:
        """Does the work of one transfer, or of several that follow one another in the file."""

    def start(self) -> None:
        """Starts the threads ahead of need, since Ctrl-C while one starts can surface as another error."""
        if not self._threads:
            self._queued, self._gathering = SimpleQueue(), threading.Lock()
        while len(self._threads) < self._thread_count:
            arguments = (self._queued, self._gathering)
            thread = threading.Thread(target=self._serve, args=arguments, name=self._name, daemon=True)
            thread.start()
            self._threads.append(thread)

    def stop(self) -> None:
        """Finishes the queued transfers. Later ones run on the caller's thread."""
        threads, self._threads = self._threads, []
        self._queued.put(None)
        for thread in threads:
            thread.join()

    def submit(self, start: int, end: int, work: Work) -> DiskTransfer[Work]:
        transfer = DiskTransfer(self, start, end, work)
        if self._threads:
            self._queued.put(transfer)
        else:
            self.run([transfer])
        return transfer

    def hurry(self) -> None:
        """Ends the wait for more small transfers."""
        with contextlib.suppress(RuntimeError):
            self._unhurried.release()

    def run(self, transfers: list[DiskTransfer[Work]], failure: type[Exception] = Exception) -> None:
        """Runs the transfers that aren't over, which the caller must keep other threads from running."""
        for batch in _batches([each for each in transfers if each.work is not None]):
            error = None
            try:
                self._move([each.work for each in batch if each.work is not None])
            except failure as cause:
                error = (getattr(cause, "errno", None), str(cause))
            for transfer in batch:
                transfer.finish(error)

    def _serve(self, queued: SimpleQueue[DiskTransfer[Work] | None], gathering: threading.Lock) -> None:
        while True:
            with gathering:
                transfers = self._gather(queued)
            if not transfers:
                return
            for transfer in transfers:
                transfer.is_taken = True
            for transfer in transfers:
                transfer.running.acquire()
            self.run(transfers)
            for transfer in transfers:
                transfer.running.release()

    def _gather(self, queued: SimpleQueue[DiskTransfer[Work] | None]) -> list[DiskTransfer[Work]]:
        """Waits for a transfer, and returns it with those that soon follow. An empty list means stop."""
        transfers: list[DiskTransfer[Work]] = []
        total_bytes, has_paused = 0, False
        while transfer := queued.get():
            transfers.append(transfer)
            total_bytes += transfer.end - transfer.start
            if total_bytes > BATCH_BYTES - _SMALL_BYTES or transfer.end - transfer.start > _SMALL_BYTES:
                return transfers
            if queued.empty() and not has_paused:
                self._unhurried.acquire(timeout=_GATHERING_SECONDS)
                has_paused = True
            if queued.empty():
                return transfers
        queued.put(None)
        return transfers


def _batches(transfers: list[DiskTransfer[Work]]) -> Iterator[list[DiskTransfer[Work]]]:
    """Groups transfers that follow one another in the file."""
    batch: list[DiskTransfer[Work]] = []
    for transfer in sorted(transfers, key=lambda each: each.start):
        if batch and (transfer.start != batch[-1].end or transfer.end - batch[0].start > BATCH_BYTES):
            yield batch
            batch = []
        batch.append(transfer)
    if batch:
        yield batch
