"""Acts on SIGTERM before whatever the script has arranged for it, which then happens as it would have.

A script may set a handler at any time, and that handler may end the process on the spot. Python has no way
to run code ahead of it. So `signal.signal` is replaced by a function that wraps the script's handler in ours,
and `signal.getsignal` by one that unwraps it.
"""

import contextlib
import ctypes
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from signal import SIG_DFL, SIGTERM
from types import FrameType
from typing import Any

_MAIN_THREAD_SECONDS = 1.0
"""Python runs handlers between bytecodes, and a collective that waits for a dead rank never gets to one."""

_SAVING_SECONDS = 20.0
"""When the main thread is stuck, what it holds may block the saving too. Schedulers allow about 30."""

_set_handler, _get_handler = signal.signal, signal.getsignal


@contextlib.contextmanager
def saving_on_sigterm(save: Callable[[bool], object]) -> Iterator[None]:
    """Calls `save` on SIGTERM, and tells it whether the signal is going to end the process."""
    if os.name != "posix" or threading.current_thread() is not threading.main_thread():
        yield
        return
    with contextlib.closing(_SigtermHook(save)):
        yield


class _SigtermHook:
    def __init__(self, save: Callable[[bool], object]) -> None:
        self._save = save
        self._is_open = True
        self._is_saving = self._has_handled = False

        reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._earlier_writer = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        threading.Thread(target=self._watch, args=(reader,), name="superneurons-sigterm", daemon=True).start()

        self._forking = threading.local()
        os.register_at_fork(after_in_child=self.close)
        os.register_at_fork(before=self._block, after_in_parent=self._unblock, after_in_child=self._unblock)
        signal.signal, signal.getsignal = self._signal, self._getsignal  # type: ignore[assignment]
        self._reinstall()

    def close(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        self._reinstall()
        signal.signal, signal.getsignal = _set_handler, _get_handler
        # An event loop may have put its own descriptor in the place of ours.
        if (writer := signal.set_wakeup_fd(self._earlier_writer)) != self._writer:
            signal.set_wakeup_fd(writer)
        with contextlib.suppress(OSError):
            os.close(self._writer)

    def _reinstall(self) -> None:
        """Sets the script's handler again, which wraps it if the hook is open and else unwraps it."""
        if (handler := self._getsignal(SIGTERM)) is not None:  # None stands for native code's.
            self._signal(SIGTERM, handler)

    def _signal(self, number: int, handler: Any, /) -> Any:
        # SIG_IGN has to be the real setting, so that the programs which the script starts inherit it.
        if number == SIGTERM and self._is_open and (callable(handler) or handler == SIG_DFL):
            handler = partial(self._handle, handler)
        return self._unwrap(_set_handler(number, handler))

    def _getsignal(self, number: int, /) -> Any:
        return self._unwrap(_get_handler(number))

    def _unwrap(self, handler: Any) -> Any:
        return handler.args[0] if isinstance(handler, partial) and handler.func == self._handle else handler

    def _handle(self, scripts_handler: Any, number: int, frame: FrameType | None) -> None:
        self._has_handled = True
        is_fatal = not callable(scripts_handler)
        if not self._is_saving:
            with _postponing_sigchld():
                try:
                    self._is_saving = True
                    self._save(is_fatal)
                except Exception:
                    traceback.print_exc()  # Raised here, it would surface somewhere in the script.
                finally:
                    self._is_saving = False
                if is_fatal:
                    _die()
        if not is_fatal:
            scripts_handler(number, frame)

    def _block(self) -> None:
        """Blocks SIGTERM during a fork. Python drops the signals that reach a child before it is ready."""
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM])

    def _unblock(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def _watch(self, reader: int) -> None:
        """Saves and ends the process in the main thread's place, if that doesn't get to the handler."""
        with open(reader, "rb", buffering=0) as numbers:
            while number := numbers.read(1):
                if number[0] != SIGTERM:
                    continue
                time.sleep(_MAIN_THREAD_SECONDS)
                was_handled, self._has_handled = self._has_handled or self._is_saving, False
                if not was_handled and self._is_open and self._getsignal(SIGTERM) == SIG_DFL:
                    saver = threading.Thread(target=self._save, args=(True,), daemon=True)
                    saver.start()
                    saver.join(_SAVING_SECONDS)
                    _die()


@contextlib.contextmanager
def _postponing_sigchld() -> Iterator[None]:
    """Holds back PyTorch's handler, which raises when a loader's workers end. Schedulers signal those too."""
    if not callable(handler := _get_handler(signal.SIGCHLD)):
        yield
        return
    arrived: list[int] = []
    _set_handler(signal.SIGCHLD, lambda number, frame: arrived.append(number))
    try:
        yield
    finally:
        _set_handler(signal.SIGCHLD, handler)
        if arrived:
            signal.raise_signal(signal.SIGCHLD)


def _die() -> None:
    """Takes SIGTERM's default action, on any thread. That returns in a container's first process."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
    set_native_handler = prototype(("PyOS_setsig", ctypes.pythonapi))
    previous = set_native_handler(SIGTERM, None)
    signal.raise_signal(SIGTERM)
    set_native_handler(SIGTERM, previous)
