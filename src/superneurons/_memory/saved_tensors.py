"""Hands saved tensors over to the store. Until there is a reason to, they can be left with autograd."""

import weakref
from collections import deque

from superneurons._backends.base import Device
from superneurons._base import torch_private as private
from superneurons._memory.records import Entry
from superneurons._memory.saved import Saved
from superneurons._memory.store import Store


class SavedTensors:
    def __init__(self, device: Device, store: Store, *, lists_saves: bool) -> None:
        self._device, self._store, self._lists_saves = device, store, lists_saves
        self.listed: deque[weakref.ref[Saved]] = deque()

    def hold(self, saved: Saved) -> Entry:
        if (entry := saved.entry) is None:
            storage, version = saved.tensor.untyped_storage(), self._store.tracker.track(saved.tensor)
            if saved.origin:
                version.module, version.op_name = saved.origin
            entry = self._store.table.activation_of(version, storage)
            entry.last_used = max(entry.last_used, saved.clock)
            if self._lists_saves:
                entry.saves = entry.saves or []
                entry.saves.append(weakref.ref(saved))
            saved.hand_over(entry)
        return entry

    def hold_listed(self) -> list[Entry]:
        """Hands over all that were left with autograd. It may be called from any thread."""
        entries = []
        with private.no_torch_function(), private.not_intercepting():
            while self.listed:
                if (saved := self.listed.popleft()()) and self._device.is_plain(saved.tensor):
                    entries.append(self.hold(saved))
        return entries

    def prune_listed(self) -> None:
        self.listed = deque(reference for reference in self.listed if reference())
