"""Brings entries back into memory, by fetching them or by replaying the calls that made them."""

import warnings
from collections import Counter
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from superneurons._backends.base import Device
from superneurons._base.storages import as_bytes, unobserved
from superneurons._base.tally import Tally
from superneurons._memory.records import IN_PLACE, UNREADABLE, Call, Entry, Location, Version
from superneurons._memory.replay.calls import tensor_for
from superneurons._memory.runner import Runner
from superneurons._memory.store import Store
from superneurons._ops.op import tensors_in

_WAY_OUT = 'Clone the tensor before editing it, or pass techniques=["offload"].'


class Restorer:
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
            rebuild = _Rebuild(self, entry)
        # The lock is free while kernels run, since their worker threads may need to evict.
        with unobserved(), torch.enable_grad():
            return rebuild.run()


class _Rebuild:
    """Replays a chain of calls once, in their first order. It loops, since chains can be very long."""

    def __init__(self, restorer: Restorer, target: Entry) -> None:
        self._restorer = restorer
        self._target = target
        self._sources: dict[Version, Entry] = {}
        self._at_hand: dict[Version, UntypedStorage] = {}
        self._scratch: set[Version] = set()  # at hand and ours alone, so free to overwrite
        self._calls = self._find_calls()
        self._uses = Counter(version for call in self._calls for version in call.inputs)
        self._uses[target.version] += 1

    def _find_calls(self) -> list[Call]:
        calls: set[Call] = set()
        pending = [self._target.version]
        while pending:
            version = pending.pop()
            entry = version.live_entry()
            if entry and entry.location is not Location.NOWHERE:
                self._sources[version] = entry
            elif version.call is None:
                raise RuntimeError(f"A tensor needed to recompute {self._target.version.op_name} is gone.")
            elif version.call not in calls:
                calls.add(version.call)
                pending += version.call.inputs
        return sorted(calls, key=lambda call: call.order)

    def run(self) -> UntypedStorage:
        try:
            for source in self._sources.values():
                source.locks += 1
            for call in self._calls:
                self._replay(call)
                for version in call.inputs:
                    self._finish_use(version)
            return self._at_hand[self._target.version]
        finally:
            for source in self._sources.values():
                source.locks = max(source.locks - 1, 0)
            self._at_hand.clear()

    def _finish_use(self, version: Version) -> None:
        self._uses[version] -= 1
        if not self._uses[version]:
            self._at_hand.pop(version, None)
            if source := self._sources.pop(version, None):
                source.locks -= 1

    def _storage_of(self, version: Version) -> UntypedStorage:
        if version in self._at_hand:
            return self._at_hand[version]
        storage = self._restorer.restore(self._sources[version])
        version.was_replayed_from = True
        if version.fingerprint is not None:
            fingerprint = self._restorer.runner.attempt(partial(self._restorer.device.fingerprint, storage))
            if fingerprint != version.fingerprint:
                raise _modified_outside_error(version)
        return storage

    def _replay(self, call: Call) -> None:
        runner = self._restorer.runner
        outputs = [version for reference in call.outputs if (version := reference())]
        if call.op.is_blank:
            for version in outputs:
                self._accept(version, runner.allocate(version.size_bytes), None)
            return

        storages = {version: self._storage_of(version) for version in call.inputs}
        if call.op.is_in_place:
            first = call.inputs[0]
            if first not in self._scratch or self._uses[first] > call.inputs.count(first):
                original, storages[first] = storages[first], runner.allocate(first.size_bytes)
                as_bytes(storages[first]).copy_(as_bytes(original))
                del original
        with call.restored(partial(tensor_for, self._restorer.device.torch_device, storages)) as (
            args,
            kwargs,
        ):
            results = tensors_in([runner.run(call.op, args, kwargs, call.cost)])
        self._restorer.tally.replayed_ops += 1
        self._restorer.tally.replay_seconds += call.cost.seconds
        for version in outputs:
            result = args[0] if version.result == IN_PLACE else results[version.result]
            self._accept(version, result.untyped_storage(), result)

    def _accept(self, version: Version, storage: UntypedStorage, result: Tensor | None) -> None:
        if version in self._sources:
            return
        restorer, entry = self._restorer, version.live_entry()
        stays = False
        if entry and entry.location is Location.NOWHERE:
            assert result is not None
            _check_replay(entry, restorer.device, storage, result)
            stays = entry is self._target or not entry.is_dropped_each_time
            restorer.tally.rebuilt_bytes[version.origin] += version.size_bytes
            if stays:
                with restorer.store.lock:
                    restorer.store.install(entry, storage)
        if self._uses[version]:
            self._at_hand[version] = storage
            if not stays:
                self._scratch.add(version)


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


def _check_replay(entry: Entry, device: Device, storage: UntypedStorage, result: Tensor) -> None:
    """Compares a sample, to catch writes that nothing announces, such as an extension's or a thread's."""
    sample, same_size = device.sample(storage), storage.nbytes() == entry.version.size_bytes
    if same_size and sample == entry.sample:
        return
    name = entry.version.op_name
    if same_size and result.is_floating_point():
        now, then = (torch.frombuffer(bytearray(data), dtype=result.dtype) for data in (sample, entry.sample))
        tolerance = (
            64 * torch.finfo(result.dtype).eps if result.itemsize > 2 else torch.finfo(result.dtype).eps
        )
        if (now - then).abs().max() <= tolerance * then.abs().max():
            device.note(note := f"{name} doesn't repeat itself exactly on this machine.")
            warnings.warn(note, RuntimeWarning, stacklevel=1)
            return
    raise RuntimeError(
        f"Recomputing {name} gave a different result. It or one of its inputs was edited out of PyTorch's "
        f"sight, by native code or by another thread. {_WAY_OUT}"
    )
