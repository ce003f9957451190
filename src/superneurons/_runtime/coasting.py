"""Stops watching ops once steps are known to fit, and starts again when one may not.

While coasting, saved tensors are only listed. If room runs short they are handed over to the cache, which can
offload them. Their making wasn't seen, so the rest of that step replays nothing.
"""

import threading
import weakref
from collections import deque

from superneurons import _torch_private as private
from superneurons._devices.base import Device
from superneurons._runtime.cache import TensorCache
from superneurons._runtime.saved import Saved
from superneurons._runtime.tracker import Tracker

_FILL = 0.9
"""The share of the room that a coasting step may take."""


class Coasting:
    def __init__(self, device: Device, cache: TensorCache, tracker: Tracker) -> None:
        self._device = device
        self._cache = cache
        self._tracker = tracker
        self.is_on = False
        self.was_interrupted = False
        """Until the end of the step in which coasting stopped."""
        self.listed: deque[weakref.ref[Saved]] = deque()
        self.saved_bytes = 0
        """Since the last backward pass, weights aside."""
        self.allowed_bytes = 0.0
        self._saved_per_peak_byte = 0.0
        self._fitting_steps = 0
        self._patience = 2
        self._thread = 0

    def enter(self) -> None:
        self._thread = threading.get_ident()
        private.set_intercepting(not self.is_on)

    def interrupt(self) -> None:
        """May be called from any thread."""
        if self.is_on:
            self.was_interrupted, self.is_on = True, False
            # Steps that vary in size would otherwise never be seen whole, and so never planned.
            self._patience *= 4
            self._fitting_steps = 0
        while self.listed:
            if saved := self.listed.popleft()():
                self._hand_over(saved)
        if self.was_interrupted and threading.get_ident() == self._thread:
            private.set_intercepting(True)

    def _hand_over(self, saved: Saved) -> None:
        with private.no_torch_function(), private.not_intercepting():
            if self._device.is_plain(saved.tensor):
                storage = saved.tensor.untyped_storage()
                self._cache.clock += 1
                version = self._tracker.find(storage) or self._tracker.adopt(storage)
                saved.hand_over(self._cache.hold(version, storage))

    def after_step(self, peak_bytes: int | None) -> None:
        """For a watched step. No `peak_bytes` if it was short of room."""
        self._fitting_steps = 0 if peak_bytes is None else self._fitting_steps + 1
        if peak_bytes is not None:
            self._saved_per_peak_byte = self.saved_bytes / max(peak_bytes, 1)

    def measure_room(self) -> None:
        self.allowed_bytes = self._saved_per_peak_byte * self._device.free_bytes() * _FILL

    def after_backward(self, *, is_between_steps: bool, may_coast: bool) -> None:
        saved_bytes, self.saved_bytes = self.saved_bytes, 0
        self.listed = deque(reference for reference in self.listed if reference())
        if threading.get_ident() != self._thread or not is_between_steps:
            return
        if self.is_on or self._fitting_steps >= self._patience:
            self.measure_room()
            self.is_on = may_coast and saved_bytes < self.allowed_bytes
        self.was_interrupted = False
        if not self.is_on:
            self.interrupt()  # for graphs that are still alive
        private.set_intercepting(not self.is_on)
