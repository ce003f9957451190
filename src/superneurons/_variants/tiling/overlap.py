"""Keeps a GPU's tiers busy during a long job. No plan does that, as none knows the sources of recipes."""

import weakref

from superneurons._backends.base import Device
from superneurons._base import torch_private as private
from superneurons._memory.reclaimer import Reclaimer
from superneurons._memory.records import Entry, Location
from superneurons._memory.runner import Runner
from superneurons._memory.store import Store

_MOST_SHARE = 0.3
"""At most this share of the budget is on its way out, or is on the device ahead of its use."""


class Overlap:
    def __init__(self, device: Device, runner: Runner, store: Store, reclaimer: Reclaimer) -> None:
        self._device, self._tiers, self._store, self._reclaimer = device, runner.tiers, store, reclaimer
        self._forward_end = 0
        self._offloads: list[weakref.ref[Entry]] = []

    def start(self, seconds: float, work_bytes: int) -> None:
        """Starts the copies that take about so long: out in forward, and back in during backward."""
        store, is_in_backward = self._store, private.running_backward_node() is not None
        if not is_in_backward:
            self._forward_end, self._offloads = store.clock, []
        if self._device.runs_on_host or not store.is_limiting or not (link := self._tiers.link()):
            return
        size_bytes = min(
            seconds * link.chain()[-1].write_bytes_per_second, _MOST_SHARE * self._device.budget_bytes
        )
        with store.lock:
            if is_in_backward:
                self._read_ahead(size_bytes, work_bytes)
            elif self._reclaimer.unplanned.has_evicted:
                self._reclaimer.write_ahead(int(size_bytes) + work_bytes)

    def _read_ahead(self, size_bytes: float, work_bytes: int) -> None:
        """Fetches what forward used last, in the place of the weights that backward is done with."""
        store, pages = self._store, list(self._store.table.pages())
        for page in pages:
            if page.version.is_weight and page.spill and self._forward_end < page.last_used < store.clock:
                store.write(page)
        free_bytes = self._device.free_bytes() + sum(each.size_bytes for each in store.leaving())
        left_bytes = min(size_bytes, free_bytes - work_bytes)
        ahead_bytes = 0
        waiting = [page for page in pages if 0 < page.last_used <= self._forward_end]
        if any(page.is_away and not page.version.is_weight for page in waiting):
            # Fetched on their own, activations of much earlier layers would take the room of those sources.
            self._offloads += self._reclaimer.unplanned.offloads
            self._reclaimer.unplanned.offloads.clear()
        entries = (reference() for reference in self._offloads)
        waiting += [entry for entry in entries if entry and entry.last_used <= self._forward_end]
        for entry in sorted(dict.fromkeys(waiting), key=lambda entry: -entry.last_used):
            is_away = entry.location is Location.TIER
            ahead_bytes += entry.size_bytes
            left_bytes -= entry.size_bytes * is_away
            if left_bytes < 0 or ahead_bytes > _MOST_SHARE * self._device.budget_bytes:
                break
            if is_away and not store.fetch(entry, self._reclaimer.allocate_ahead):
                break
