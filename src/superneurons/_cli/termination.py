"""Saves on SIGTERM, and then lets happen whatever the script has arranged for that signal.

A script may set a handler at any time, and that handler may end the process on the spot. Python has no way
to run code ahead of it, so `signal.signal` is made to wrap it in ours, and `signal.getsignal` to unwrap it.
"""

import contextlib
import ctypes
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from signal import SIG_DFL, SIGTERM
from types import FrameType
from typing import Any

from superneurons._base.signals import Signals, can_listen, handling

_MAIN_THREAD_SECONDS = 1.0
"""Python runs handlers between bytecodes, and a collective that waits for a dead rank never gets to one."""

_SAVING_SECONDS = 20.0
"""When the main thread is stuck, what it holds may block the saving too. Schedulers allow about 30."""

_set_handler, _get_handler = signal.signal, signal.getsignal


def saving_on_sigterm(save: Callable[[bool], object]) -> contextlib.AbstractContextManager[object]:
    """Calls `save` on SIGTERM until the `with` ends, and tells it whether the signal will end the process."""
    return contextlib.closing(_SigtermHook(save)) if can_listen() else contextlib.nullcontext()


class _SigtermHook:
    def __init__(self, save: Callable[[bool], object]) -> None:
        self._save = save
        self._is_saving = self._has_handled = False
        self._signals = Signals(self._stand_in_for_main_thread)
        self._signals.listen()
        self._set_open(True)
        self._forking = threading.local()
        os.register_at_fork(after_in_child=self.close)
        os.register_at_fork(before=self._block, after_in_parent=self._unblock, after_in_child=self._unblock)

    def close(self) -> None:
        self._set_open(False)
        self._signals.stop()

    def _set_open(self, is_open: bool) -> None:
        self._is_open = is_open
        functions: Any = (self._signal, self._getsignal) if is_open else (_set_handler, _get_handler)
        signal.signal, signal.getsignal = functions
        if (handler := self._getsignal(SIGTERM)) is not None:  # None stands for native code's.
            self._signal(SIGTERM, handler)

    def _signal(self, number: int, handler: Any, /) -> Any:
        previous = self._getsignal(number)
        # SIG_IGN has to be the real setting, so that the programs which the script starts inherit it.
        is_wrapped = number == SIGTERM and self._is_open and (callable(handler) or handler == SIG_DFL)
        _set_handler(number, partial(self._handle, handler) if is_wrapped else handler)
        return previous

    def _getsignal(self, number: int, /) -> Any:
        handler = _get_handler(number)
        return handler.args[0] if isinstance(handler, partial) and handler.func == self._handle else handler

    def _handle(self, scripts_handler: Any, number: int, frame: FrameType | None) -> None:
        self._has_handled = True
        is_fatal = not callable(scripts_handler)
        if not self._is_saving:
            # Schedulers signal a loader's workers too, and PyTorch's handler raises when those end.
            postponed: list[int] = []
            with handling(signal.SIGCHLD, postponed.append):
                try:
                    self._is_saving = True
                    self._save(is_fatal)
                except Exception:
                    traceback.print_exc()  # Raised here, it would surface somewhere in the script.
                finally:
                    self._is_saving = False
                if is_fatal:
                    _die()
            if postponed:
                signal.raise_signal(signal.SIGCHLD)
        if not is_fatal:
            scripts_handler(number, frame)

    def _block(self) -> None:
        """Blocks SIGTERM during a fork. Python drops the signals that reach a child before it is ready."""
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM])

    def _unblock(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def _stand_in_for_main_thread(self, numbers: bytes) -> None:
        """Saves and ends the process, if SIGTERM has come and the main thread doesn't get to the handler."""
        if SIGTERM not in numbers:
            return
        time.sleep(_MAIN_THREAD_SECONDS)
        was_handled, self._has_handled = self._has_handled or self._is_saving, False
        if not was_handled and self._is_open and self._getsignal(SIGTERM) == SIG_DFL:
            saver = threading.Thread(target=self._save, args=(True,), daemon=True)
            saver.start()
            saver.join(_SAVING_SECONDS)
            _die()


def _die() -> None:
    """Takes SIGTERM's default action, on any thread. That returns in a container's first process."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
    set_native_handler = prototype(("PyOS_setsig", ctypes.pythonapi))
    previous = set_native_handler(SIGTERM, None)
    signal.raise_signal(SIGTERM)
    set_native_handler(SIGTERM, previous)
