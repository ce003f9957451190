"""Listens for signals without touching their handlers, or handles one for a while."""

import contextlib
import os
import select
import signal
import threading
from collections.abc import Callable, Iterator

_ROUTINE = {getattr(signal, name, 0) for name in ("SIGCHLD", "SIGWINCH", "SIGPROF", "SIGVTALRM")}
"""Loaders, terminals and profilers handle these, and none of them asks a script to save or to stop."""


def can_listen() -> bool:
    return os.name == "posix" and threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def handling(number: int, action: Callable[[int], None]) -> Iterator[None]:
    """Handles a signal inside the `with`, unless it is ignored or native code handles it."""
    previous = signal.getsignal(number)
    if previous in (None, signal.SIG_IGN) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(number, lambda *_: action(number))
    try:
        yield
    finally:
        signal.signal(number, previous)


class Signals:
    """Counts the signals that Python writes to its wakeup descriptor, which only the main thread can set.

    `callback` gets their numbers on another thread, even while the main one is stuck in native code.
    """

    def __init__(self, callback: Callable[[bytes], None] | None = None) -> None:
        self._callback = callback
        self._count = 0
        self._reader = self._writer = self._earlier_writer = -1
        self._lock = threading.RLock()

    def listen(self) -> None:
        if not can_listen():
            return
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._reader, False)
        os.set_blocking(self._writer, False)
        self._earlier_writer = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        if self._callback or self._earlier_writer >= 0:
            # An event loop, or `superneurons run`, waits for the same numbers and needs them at once.
            reader = os.dup(self._reader)
            threading.Thread(
                target=self._relay, args=(reader,), name="superneurons-signals", daemon=True
            ).start()

    def stop(self) -> None:
        if self._reader < 0:
            return
        # An event loop may have put its own descriptor in the place of ours.
        if (writer := signal.set_wakeup_fd(self._earlier_writer)) != self._writer:
            signal.set_wakeup_fd(writer)
        reader, self._reader = self._reader, -1
        os.close(self._writer)
        os.close(reader)

    def count(self) -> int:
        """Returns how many signals have come while it listened."""
        if self._reader >= 0:
            self._read(self._reader)
        return self._count

    def _relay(self, reader: int) -> None:
        poll = select.poll()
        poll.register(reader, select.POLLIN)
        while poll.poll() and self._read(reader):
            pass
        os.close(reader)

    def _read(self, reader: int) -> bool:
        """Counts the signals that have come and passes them on. Returns whether more can come."""
        with self._lock, contextlib.suppress(OSError):
            numbers = os.read(reader, 1 << 16)
            self._count += sum(number not in _ROUTINE for number in numbers)
            if numbers and self._earlier_writer >= 0:
                os.write(self._earlier_writer, numbers)
            if self._callback:
                self._callback(numbers)
            return bool(numbers)
        return True
