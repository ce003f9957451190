"""Keeps a sliced job's sources on a GPU, and its tiers busy. No plan can, as none knows those sources."""

import weakref
from collections.abc import Iterator

from torch import UntypedStorage

from superneurons._backends.base import Device
from superneurons._base import torch_private as private
from superneurons._memory.paging import pages
from superneurons._memory.reclaimer import Reclaimer
from superneurons._memory.records import Entry, Location
from superneurons._memory.runner import Runner
from superneurons._memory.store import Store

_MOST_SHARE = 0.3
"""At most this share of the budget is on its way out, or is on the device ahead of its use."""


class SourceStaging:
    def __init__(self, device: Device, runner: Runner, store: Store, reclaimer: Reclaimer) -> None:
        self._device, self._tiers, self._store, self._reclaimer = device, runner.tiers, store, reclaimer
        self._forward_end = 0
        self._offloads: list[weakref.ref[Entry]] = []

    @property
    def most_held_bytes(self) -> int:
        return self._device.budget_bytes // 8

    def sources_to_hold(self, sources: list[UntypedStorage]) -> Iterator[UntypedStorage]:
        """Yields the smaller ones, as each slice may read all of one, and later jobs too."""
        left_bytes, clock = self._device.budget_bytes // 2, self._store.clock
        for storage in sorted(sources, key=UntypedStorage.nbytes) if self._store.is_limiting else ():
            if page := pages.find(storage):
                left_bytes -= page.size_bytes
                if left_bytes > 0 and page.size_bytes <= self.most_held_bytes:
                    yield storage
                # How long it has waited for this use says nothing of the next.
                page.last_used, page.next_use = clock, 0

    def start_copies(self, seconds: float, work_bytes: int) -> None:
        """Starts the copies that take about so long: out in forward, and back in during backward."""
        store, is_in_backward = self._store, private.running_backward_node() is not None
        if not is_in_backward:
            self._forward_end, self._offloads = store.clock, []
        if not store.is_limiting or not (link := self._tiers.link()):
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
        store, state = self._store, list(self._store.table.pages())
        for page in state:
            if page.version.is_weight and page.spill and self._forward_end < page.last_used < store.clock:
                store.write(page)
        free_bytes = self._device.free_bytes() + sum(each.size_bytes for each in store.leaving())
        left_bytes = min(size_bytes, free_bytes - work_bytes)
        ahead_bytes = 0
        waiting = [page for page in state if 0 < page.last_used <= self._forward_end]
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
