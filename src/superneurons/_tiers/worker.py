"""A thread that runs copies in order.

`concurrent.futures` would do, but Ctrl-C inside its conditions can leave one locked, and it keeps
a finished job's arguments, and so a storage, alive for a moment too long.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from superneurons._base.errors import spill_error


class Job:
    def __init__(self, work: Callable[[], None]) -> None:
        self._work = [work]  # whoever pops it, the worker or `cancel`, finishes the job
        self._error: tuple[int | None, str] | None = None  # an exception's traceback would hold the storage
        self._done = False
        self._running = threading.Lock()
        self._running.acquire()

    def is_done(self) -> bool:
        return self._done

    def wait(self) -> None:
        if not self._done:
            with self._running:
                pass
        if self._error:
            raise spill_error(*self._error)

    def cancel(self) -> None:
        self.run(skip=True)

    def run(self, *, skip: bool = False) -> None:
        try:
            work = self._work.pop()
        except IndexError:
            return
        self._error = (None, "The copy was interrupted.")
        try:
            if not skip:
                work()
                self._error = None
        except Exception as error:
            self._error = (getattr(error, "errno", None), str(error))
        finally:
            del work
            self._done = True
            self._running.release()


class Worker:
    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Not left until the first job: Ctrl-C while a thread starts can surface as another error."""
        if self._thread is None:
            self._jobs = SimpleQueue()
            thread = threading.Thread(target=_serve, args=(self._jobs,), name=self._name, daemon=True)
            thread.start()
            self._thread = thread

    def submit(self, work: Callable[[], None]) -> Job:
        job = Job(work)
        if self._thread is None:
            job.run()
        else:
            self._jobs.put(job)
        return job

    def stop(self) -> None:
        """Finishes the queued jobs. Later ones run on the caller's thread."""
        thread, self._thread = self._thread, None
        if thread:
            self._jobs.put(None)
            thread.join()


def _serve(jobs: SimpleQueue[Job | None]) -> None:
    while job := jobs.get():
        job.run()
