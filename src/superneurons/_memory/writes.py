"""Gives a storage a new version before it is written.

Saved tensors follow the storage, as in plain PyTorch. The recipes of replays and of slices keep the
bytes that they read.
"""

import torch
from torch import UntypedStorage

from superneurons._backends.base import Device
from superneurons._base.sizes import MIB
from superneurons._base.storages import as_bytes, unobserved
from superneurons._memory.paging import pages
from superneurons._memory.paging.pager import Pager
from superneurons._memory.records import Entry, Version
from superneurons._memory.runner import Runner
from superneurons._memory.store import Store

_PIECE_BYTES = MIB


class Writes:
    def __init__(self, device: Device, store: Store, pager: Pager, runner: Runner) -> None:
        self._device, self._store, self._pager, self._runner = device, store, pager, runner

    def prepare(self, old: Version, storage: UntypedStorage, op_name: str = "") -> Version:
        """Returns the new version. If anything is to be rebuilt from the old one, that gets a copy."""
        if old.was_replayed_from:
            # The program orders this write after its own reads, but doesn't know of ours.
            self._device.streams.share(storage)
        entry = old.live_entry()
        copy = self.copy_of(storage) if entry and entry.dropped_dependents() else None
        new = self._succeed(old, storage, op_name or old.op_name)
        if copy is not None:
            self._store.tracker.bind(old, copy)
            old.owns_memory = True
            self._redirect_dependents(entry, old, copy)
        return new

    def seal(self, old: Version, storage: UntypedStorage, fingerprint: int) -> None:
        """Does as `prepare` does, but recipes go on reading the storage itself, and check it when they do."""
        entry, old.fingerprint = old.live_entry(), fingerprint
        self._succeed(old, storage, old.op_name)
        self._redirect_dependents(entry, old, storage)

    def _succeed(self, old: Version, storage: UntypedStorage, op_name: str) -> Version:
        entry = old.live_entry()
        new = self._store.tracker.succeed(old, storage, op_name)
        if entry:
            self._store.forget_copy(entry)
            self._store.table.pass_on(entry, new)
        return new

    def _redirect_dependents(self, entry: Entry | None, old: Version, storage: UntypedStorage) -> None:
        """Has what was to be rebuilt from an entry be rebuilt from the old version, in this storage."""
        if entry:
            snapshot, dependents = self._store.table.activation_of(old, storage), entry.dropped_dependents()
            snapshot.dependents, entry.dependents = entry.dependents, None
            for dependent in dependents:
                dependent.sources = [snapshot if each is entry else each for each in dependent.sources or ()]

    def copy_of(self, storage: UntypedStorage, *, may_be_away: bool = False) -> UntypedStorage:
        """Copies bytes that a recipe reads. If there is no room, the copy may lie on a tier."""
        with unobserved():
            if storage.device != self._device.torch_device:
                return as_bytes(storage).clone().untyped_storage()
            copy = self._runner.allocate_large(storage.nbytes(), may_be_away=may_be_away)
            self._device.streams.share(storage)
            if pages.is_out(storage) or pages.is_out(copy):
                for start in range(0, storage.nbytes(), _PIECE_BYTES):
                    self._copy_piece(storage, copy, start, min(start + _PIECE_BYTES, storage.nbytes()))
            else:
                as_bytes(copy).copy_(as_bytes(storage))
        self._device.streams.share(copy)
        return copy

    def _copy_piece(self, source: UntypedStorage, target: UntypedStorage, start: int, stop: int) -> None:
        """Copies with a kernel, which unlike CUDA's own copy needn't be told where the bytes are."""
        touching = self._pager.touching
        with touching(source, start, stop, is_written=False), touching(target, start, stop, is_written=True):
            torch.bitwise_or(as_bytes(source)[start:stop], 0, out=as_bytes(target)[start:stop])
