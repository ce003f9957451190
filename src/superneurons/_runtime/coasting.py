"""Stops watching ops once steps are known to fit, and starts again when one may not.

While coasting, saved tensors are only listed. If room runs short they are handed over to the cache, which can
offload them. Their making wasn't seen, so the rest of that step replays nothing.

Where the allocator doesn't call back, nothing could save an unwatched op that is refused. There a step coasts
only from its first save to the end of its backward pass, and whatever runs in between is watched.
"""

import threading
import weakref
from collections import deque
from itertools import zip_longest

from superneurons import _torch_private as private
from superneurons._devices.base import Device
from superneurons._runtime.cache import TensorCache
from superneurons._runtime.saved import Saved
from superneurons._runtime.tracker import Tracker

_FILL = 0.9
"""The share of the room that a coasting step may take. The rest is its reserve."""
_MAX_COMPARED_SAVES = 100_000


class Coasting:
    def __init__(self, device: Device, cache: TensorCache, tracker: Tracker) -> None:
        self._device = device
        self._cache = cache
        self._tracker = tracker
        self.is_on = False
        self.is_blind = False
        """Whether ops go unwatched just now."""
        self.was_interrupted = False
        """Until the end of the step in which coasting stopped."""
        self.listed: deque[weakref.ref[Saved]] = deque()
        self.saved_bytes = 0
        """Since the last backward pass, weights aside."""
        self._totals: list[int] = []
        """`saved_bytes` after each save."""
        self._shares: list[float] = []
        """For each save, the largest share of its peak that a step which fitted had saved by then."""
        self._room_bytes = 0.0
        self._fitting_steps = 0
        self._patience = 2
        self._thread = 0

    def enter(self) -> None:
        self._thread = threading.get_ident()
        private.set_intercepting(not self.is_blind)

    def count_save(self, size_bytes: int) -> bool:
        """Whether the step may coast: if it goes on at this scale, it fits."""
        totals = self._totals
        if not totals and self.is_on:
            self._device.begin_step()
            self._measure_room()  # the optimizer may have taken some since the last step
        self.saved_bytes += size_bytes
        if len(totals) < _MAX_COMPARED_SAVES:
            totals.append(self.saved_bytes)
        if not self.is_on:
            return False
        shares = self._shares
        return self.saved_bytes <= shares[min(len(totals), len(shares)) - 1] * self._room_bytes

    def stop_watching(self) -> None:
        self.is_blind = True
        private.set_intercepting(False)

    def interrupt(self) -> None:
        """May be called from any thread."""
        if self.is_blind:
            self.was_interrupted, self.is_blind = True, False
            # Steps that vary in size would otherwise never be seen whole, and so never planned.
            self._patience *= 4
        if self.is_on:
            self.is_on, self._fitting_steps = False, 0
        while self.listed:
            if saved := self.listed.popleft()():
                self._hand_over(saved)
        if self.was_interrupted and threading.get_ident() == self._thread:
            private.set_intercepting(True)

    def _hand_over(self, saved: Saved) -> None:
        with private.no_torch_function(), private.not_intercepting():
            if self._device.is_plain(saved.tensor):
                storage = saved.tensor.untyped_storage()
                self._device.note_unseen_use(storage)
                self._cache.clock += 1
                version = self._tracker.find(storage) or self._tracker.adopt(storage)
                saved.hand_over(self._cache.hold(version, storage))

    def after_step(self, peak_bytes: int | None) -> None:
        """For a watched step. No `peak_bytes` if it was short of room."""
        if peak_bytes is None:
            self._fitting_steps = 0
            return
        shares = [total / max(peak_bytes, 1) for total in self._totals]
        if shares:
            shares[-1] = self.saved_bytes / max(peak_bytes, 1)
        earlier = self._shares if self._fitting_steps else []
        self._shares = list(map(max, zip_longest(shares, earlier, fillvalue=0.0)))
        self._fitting_steps += 1

    def _measure_room(self) -> None:
        self._room_bytes = self._device.free_bytes() * _FILL

    def after_backward(self, *, is_between_steps: bool, may_coast: bool) -> None:
        saved_bytes, self.saved_bytes = self.saved_bytes, 0
        self._totals.clear()
        self.listed = deque(reference for reference in self.listed if reference())
        if threading.get_ident() != self._thread or not is_between_steps:
            return
        if self.is_on or self._fitting_steps >= self._patience:
            self._measure_room()
            self.is_on = may_coast and saved_bytes < max(self._shares, default=0) * self._room_bytes
        self.is_blind = self.is_on and self._device.evicts_on_demand
        self.was_interrupted = False
        if not self.is_on:
            self.interrupt()  # for graphs that are still alive
        private.set_intercepting(not self.is_blind)
