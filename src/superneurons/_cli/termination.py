"""Acts on SIGTERM before whatever the script has arranged for it, which then happens as it would have.

Scripts replace the handler at any time, and many call the one that they replaced. So ours stays installed,
and `signal.signal` and `signal.getsignal` show the script only its own.
"""

import contextlib
import ctypes
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from signal import SIG_DFL, SIGTERM
from types import FrameType
from typing import Any

_MAIN_THREAD_SECONDS = 1.0
"""Python runs handlers between bytecodes, and a collective that waits for a dead rank never gets to one."""

_SAVING_SECONDS = 20.0
"""When the main thread is stuck, what it holds may block the saving too. Schedulers allow about 30."""

_set_handler, _get_handler = signal.signal, signal.getsignal
_set_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


@contextlib.contextmanager
def saving_on_sigterm(save: Callable[[bool], object]) -> Iterator[None]:
    """`save` is told whether the signal is going to end the process."""
    if os.name != "posix" or threading.current_thread() is not threading.main_thread():
        yield
        return
    relay = _Relay(save)
    try:
        yield
    finally:
        relay.remove()


class _Relay:
    def __init__(self, save: Callable[[bool], object]) -> None:
        self._save = save
        self._scripts: Any = _get_handler(SIGTERM)
        self._is_installed = True
        self._is_saving = False
        self._has_handled = False
        self._fork = threading.local()

        wakeups, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        self._earlier_waker = signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        threading.Thread(
            target=self._watch, args=(wakeups,), name="superneurons-sigterm", daemon=True
        ).start()
        os.register_at_fork(
            before=self._before_fork, after_in_parent=self._after_fork, after_in_child=self._in_child
        )
        signal.signal, signal.getsignal = self._signal, self._getsignal  # type: ignore[assignment]
        if self._scripts is not None:  # None stands for native code's, which Python can't call.
            self._signal(SIGTERM, self._scripts)

    def remove(self) -> None:
        if not self._is_installed:
            return
        self._is_installed = False
        if _get_handler(SIGTERM) == self._handle:
            _set_handler(SIGTERM, self._scripts)
        signal.signal, signal.getsignal = _set_handler, _get_handler
        # An event loop may have put its own in our place.
        if (waker := signal.set_wakeup_fd(self._earlier_waker)) != self._waker:
            signal.set_wakeup_fd(waker)
        with contextlib.suppress(OSError):
            os.close(self._waker)

    def _signal(self, number: int, handler: Any, /) -> Any:
        if number != SIGTERM or not self._is_installed:
            return _set_handler(number, handler)
        # Programs that the script starts inherit an ignored signal, so that has to be the real setting.
        is_relayed = callable(handler) or handler == SIG_DFL
        previous = self._as_shown(_set_handler(SIGTERM, self._handle if is_relayed else handler))
        self._scripts = handler
        return previous

    def _getsignal(self, number: int, /) -> Any:
        return self._as_shown(_get_handler(number))

    def _as_shown(self, handler: Any) -> Any:
        return self._scripts if handler == self._handle else handler

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._has_handled = True
        handler = self._scripts
        # The script's handler comes second, because it may end the process on the spot.
        if not self._is_saving:
            with _postponing_sigchld():
                self._save_once(is_fatal=not callable(handler))
                if not callable(handler):
                    _die()
        if callable(handler):
            handler(number, frame)

    def _save_once(self, *, is_fatal: bool) -> None:
        try:
            self._is_saving = True
            self._save(is_fatal)
        except Exception:
            traceback.print_exc()  # Raised here, it would surface somewhere in the script.
        finally:
            self._is_saving = False

    def _watch(self, wakeups: int) -> None:
        with open(wakeups, "rb", buffering=0) as numbers:
            while number := numbers.read(1):
                if number[0] != SIGTERM:
                    continue
                time.sleep(_MAIN_THREAD_SECONDS)
                was_handled, self._has_handled = self._has_handled or self._is_saving, False
                if not was_handled and self._is_installed and self._scripts == SIG_DFL:
                    saver = threading.Thread(target=self._save, args=(True,), daemon=True)
                    saver.start()
                    saver.join(_SAVING_SECONDS)
                    _die()

    def _before_fork(self) -> None:
        """Python drops the signals that reach a child before it is ready, where SIGTERM should end it."""
        self._fork.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM] if self._is_installed else [])

    def _after_fork(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._fork.mask)

    def _in_child(self) -> None:
        self.remove()
        self._after_fork()


@contextlib.contextmanager
def _postponing_sigchld() -> Iterator[None]:
    """Schedulers signal a loader's workers too, and PyTorch's handler raises an error when they end."""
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
    """Unlike `signal.signal`, this works on any thread. It returns in a container's first process."""
    previous = _set_native_handler(SIGTERM, None)
    signal.raise_signal(SIGTERM)
    _set_native_handler(SIGTERM, previous)
