"""Stops watching ops once steps are known to fit, and starts again when one may not.

Saved tensors are only listed. If room runs short they are handed over to the store, which can offload them.
Their making wasn't seen, so the rest of that step replays nothing.

On most devices an op that we don't see gets less room than one that we do, or none. There, only the stretch
from a step's first save to the end of its backward pass goes unwatched. Unless the step leaves most of the
room free, its ops still pass through Python, which then knows their operands.
"""

import threading
from itertools import zip_longest

from superneurons._backends import reserves
from superneurons._base import torch_private as private
from superneurons._memory.memory import Memory
from superneurons._step.mode import Mode, Modes

_MAX_COMPARED_SAVES = 100_000


class Unwatched:
    def __init__(self, memory: Memory, modes: Modes) -> None:
        self._memory = memory
        self._device = memory.device
        self._modes = modes
        self.is_skipping_ops = False
        """Whether ops go unwatched just now."""
        self.saved_bytes = 0
        """Since the last backward pass, weights aside."""
        self._totals: list[int] = []
        """`saved_bytes` after each save."""
        self._shares: list[float] = []
        """For each save, the largest share of its peak that a step which fitted had saved by then."""
        self._room_bytes = 0
        self._is_guarded = False
        self._thread = 0

    def enter(self) -> None:
        self._thread = threading.get_ident()
        private.set_intercepting(self._is_guarded or not self.is_skipping_ops)

    def count_save(self, size_bytes: int) -> bool:
        """Adds a save, and returns whether the step fits at this pace and so may go on unwatched."""
        totals, is_on = self._totals, self._modes.current is Mode.UNWATCHED
        if is_on and not totals:
            self._device.begin_step()
            self._measure_room()  # the optimizer may have taken some since the last step
        self.saved_bytes += size_bytes
        if len(totals) < _MAX_COMPARED_SAVES:
            totals.append(self.saved_bytes)
        if not is_on:
            return False
        safe_bytes = self._shares[min(len(totals), len(self._shares)) - 1] * self._room_bytes
        needs_guard = not self._device.serves_unseen_ops and self.saved_bytes > reserves.unguarded_bytes(
            safe_bytes
        )
        if needs_guard and not self._is_guarded:
            self._is_guarded = True
            private.set_intercepting(True)
        return self.saved_bytes <= safe_bytes

    def stop_watching(self) -> None:
        with self._memory.lock:
            self._memory.store.tracker.cut_recipes()
            self.is_skipping_ops = True
            private.set_intercepting(self._is_guarded)

    def interrupt(self, reason: str) -> None:
        """Starts watching again. It may be called from any thread, in any mode."""
        modes = self._modes
        if modes.current is Mode.UNWATCHED:
            if self.is_skipping_ops:
                modes.has_missed_writes, self.is_skipping_ops = True, False
                modes.fitting.back_off()
            modes.fitting.count(went_well=False)
            modes.change(Mode.RECOVERING if modes.has_missed_writes else Mode.RECORDING, reason)
            self._hold_listed()
        # Inside a kernel that began unseen, the ops that it calls would pass for all that is running.
        is_safe = not self._memory.store.in_use.is_in_unseen_kernel
        if modes.has_missed_writes and is_safe and threading.get_ident() == self._thread:
            private.set_intercepting(True)

    def _hold_listed(self) -> None:
        for entry in self._memory.saved.hold_listed():
            if entry.storage is not None:
                self._device.streams.note_unseen_use(entry.storage)

    def after_step(self, peak_bytes: int | None) -> None:
        """Learns the pace of a watched step, which has no `peak_bytes` if it was short of room."""
        streak = self._modes.fitting
        if peak_bytes is not None:
            shares = [total / max(peak_bytes, 1) for total in (*self._totals[:-1], self.saved_bytes)]
            earlier = self._shares if streak.steps else []
            self._shares = list(map(max, zip_longest(shares, earlier, fillvalue=0.0)))
        streak.count(went_well=peak_bytes is not None)

    def _measure_room(self) -> None:
        self._room_bytes = reserves.unwatched_bytes(self._device.free_bytes())

    def after_backward(self, *, is_between_steps: bool) -> None:
        modes = self._modes
        saved_bytes, self.saved_bytes = self.saved_bytes, 0
        self._totals.clear()
        self._memory.saved.prune_listed()
        if self.is_skipping_ops:
            self._device.finish_step()
            modes.fitting.count(went_well=True)
        if threading.get_ident() != self._thread or not is_between_steps:
            return
        modes.has_missed_writes = False
        if modes.current is Mode.RECOVERING:
            modes.change(Mode.RECORDING, "the step has ended")
        if modes.fitting.is_long_enough and self._would_be_safe(saved_bytes):
            modes.change(Mode.UNWATCHED, f"{modes.fitting.steps} steps in a row have fitted")
        elif modes.current is Mode.UNWATCHED:
            modes.change(Mode.RECORDING, "the next step may not fit, or couldn't be rescued if it didn't")
        # Only a watched op can be sliced, and a validation that needed it once will come again.
        may_slice_again = self._memory.tally.sliced_ops > 0
        if modes.current is Mode.UNWATCHED and self._device.serves_unseen_ops and not may_slice_again:
            if not self.is_skipping_ops:
                self.stop_watching()
            return
        self.is_skipping_ops = self._is_guarded = False
        private.set_intercepting(True)
        if modes.current is not Mode.UNWATCHED:
            self._hold_listed()

    def _would_be_safe(self, saved_bytes: int) -> bool:
        memory = self._memory
        # Offload is what rescues a step that turns out not to fit.
        can_offload = memory.tiers.is_usable and memory.tiers.takes_activations
        store = memory.store
        if (
            not can_offload
            or memory.pager.is_active
            or memory.runner.is_slicing
            or not memory.runner.is_exact
            or store.table.has_activations()
        ):
            return False
        self._measure_room()
        return saved_bytes < max(self._shares, default=0) * self._room_bytes
