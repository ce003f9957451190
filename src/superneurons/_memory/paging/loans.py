"""Keeps the copies that a forked child can still read from being reused, until the child has ended."""

import os
import select
import threading
from collections.abc import Callable

from superneurons._backends.movers import Copy


class Loans:
    """Tracks the copies that forked children read. Each child holds a pipe, which closes however it ends."""

    def __init__(self, mapped_copies: Callable[[], list[Copy]]) -> None:
        self._mapped_copies = mapped_copies
        self._by_pipe: dict[int, list[Copy]] = {}
        self._for_good: list[Copy] = []
        self._childs_ends: list[int] = []
        # Any thread may fork, and a descriptor that was closed twice could be someone else's by then.
        self._lock = threading.RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._before_fork, after_in_parent=self._in_parent, after_in_child=self._in_child
            )

    def is_lent(self, copy: Copy) -> bool:
        with self._lock:
            return any(each is copy for lent in (self._for_good, *self._by_pipe.values()) for each in lent)

    def end_finished(self) -> None:
        with self._lock:
            for pipe in list(self._by_pipe):
                poll = select.poll()
                poll.register(pipe)
                if poll.poll(0):
                    del self._by_pipe[pipe]
                    os.close(pipe)

    def _before_fork(self) -> None:
        self._lock.acquire()
        # Programs also fork where no step ends, as in evaluation and after the `with`.
        self.end_finished()
        if copies := self._mapped_copies():
            try:
                ours, theirs = os.pipe()
            except OSError:
                self._for_good += copies  # Nothing will tell when this child ends.
            else:
                self._by_pipe[ours] = copies
                self._childs_ends.append(theirs)

    def _in_parent(self) -> None:
        while self._childs_ends:
            os.close(self._childs_ends.pop())
        self._lock.release()

    def _in_child(self) -> None:
        self._lock = threading.RLock()
        self._childs_ends.clear()
        while self._by_pipe:
            os.close(self._by_pipe.popitem()[0])
