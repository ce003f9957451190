"""Makes callbacks for weak references that a Ctrl-C can neither skip nor get lost in."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, starmap


def finalizer(action: Callable[[], object]) -> Callable[[object], object]:
    """Returns a callback that runs `action`, which must be safe to run again if it was cut short.

    A Ctrl-C that comes during a kernel surfaces in the next Python code, and that is often a callback. A
    function would raise it before its first line, and Python would print it and go on. A generator can wait
    inside a `try` instead. The interrupt is then posted again from C, so that it surfaces after the callback.
    """
    interrupts = _interrupts_during(action)
    next(interrupts)
    posts = starmap(ctypes.pythonapi.PyThreadState_SetAsyncExc, interrupts)
    # The reference becomes the default of `next`. That must never be returned, as the action may free it.
    return partial(next, chain(posts, [None]))


def _interrupts_during(action: Callable[[], object]) -> Iterator[tuple[object, ...]]:
    try:
        yield ()
        action()
        return
    except KeyboardInterrupt:
        action()
    yield ctypes.c_ulong(threading.get_ident()), ctypes.py_object(KeyboardInterrupt)
