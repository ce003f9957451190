"""Brings entries back into memory, by fetching them or by replaying the calls that made them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from superneurons._backends.base import Device
from superneurons._base.slots import core_slots
from superneurons._base.storages import as_bytes, unobserved
from superneurons._base.tally import Tally
from superneurons._memory.paging import visits
from superneurons._memory.records import UNREADABLE, Entry, Location, Version
from superneurons._memory.replay.fingerprints import fingerprint
from superneurons._memory.runner import Runner
from superneurons._memory.store import Store

_WAY_OUT = 'Clone the tensor before editing it, or pass techniques=["offload"].'


class Restorer:
    __slots__ = core_slots("store", "runner", "tally")

    def __init__(self, device: Device, store: Store, runner: Runner, tally: Tally) -> None:
        self.device, self.store, self.runner, self.tally = device, store, runner, tally

    def restore(self, entry: Entry) -> UntypedStorage:
        store, runner = self.store, self.runner
        with store.lock:
            if entry.location is not Location.DEVICE:
                store.fetch(entry, runner.allocate)
                store.finish_fetch(entry)
            if (storage := entry.storage) is not None:
                self.device.streams.share(storage)
                if entry.codec:
                    runner.attempt(partial(store.decode, entry, runner.allocate))
                assert entry.storage is not None
                return entry.storage
        return store.core.rebuild(self, entry)

    def copy_of(self, storage: UntypedStorage) -> UntypedStorage:
        """Copies an operand that a replay will overwrite."""
        with self._reading(storage) as data:
            as_bytes(copy := self.runner.allocate(storage.nbytes())).copy_(data)
        return copy

    def fingerprint_of(self, storage: UntypedStorage) -> int:
        with self._reading(storage):
            return self.runner.attempt(partial(fingerprint, storage))

    @contextmanager
    def _reading(self, storage: UntypedStorage) -> Iterator[Tensor]:
        """Keeps a source that may be paged within reach of kernels, during the budget or after it."""
        with unobserved():
            data = as_bytes(storage)
            with self.runner.holding([data]), visits.reading([data]):
                yield data

    def check_source(self, version: Version, storage: UntypedStorage) -> None:
        """Raises if a source has changed since its fingerprint was taken."""
        if self.fingerprint_of(storage) != version.fingerprint:
            raise _modified_outside_error(version)

    def check_replay(self, entry: Entry, result: Tensor) -> None:
        """Compares a sample, to catch writes that nothing announces, such as an extension's or a thread's."""
        storage, name = result.untyped_storage(), entry.version.op_name
        sample, same_size = self.store.core.sample(storage), storage.nbytes() == entry.version.size_bytes
        if same_size and entry.sample in (sample, b""):
            return
        if same_size and result.is_floating_point():
            now, then = (
                torch.frombuffer(bytearray(data), dtype=result.dtype) for data in (sample, entry.sample)
            )
            tolerance = (64 if result.itemsize > 2 else 1) * torch.finfo(result.dtype).eps
            if (now - then).abs().max() <= tolerance * then.abs().max():
                self.device.note(note := f"{name} doesn't repeat itself exactly on this machine.")
                warnings.warn(note, RuntimeWarning, stacklevel=1)
                return
        raise RuntimeError(
            f"Recomputing {name} gave a different result. It or one of its inputs was edited out of "
            f"PyTorch's sight, by native code or by another thread. {_WAY_OUT}"
        )


def _modified_outside_error(version: Version) -> RuntimeError:
    if version.fingerprint == UNREADABLE:
        return RuntimeError(
            "Backward needs a tensor that couldn't be read on leaving the budget, for lack of memory or of a "
            "working disk, so it can't be checked for edits. Run backward inside the `with`."
        )
    return RuntimeError(
        f"{'A weight' if version.is_weight else 'A tensor'} was modified after leaving the budget, but "
        "backward needs its old value to recompute a tensor. Run backward inside the `with`, or before the "
        "change, or change a clone."
    )
