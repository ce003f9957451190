"""Drops entries, and rebuilds them by replaying the calls that made them."""

import weakref
from collections import Counter

from torch import Tensor, UntypedStorage

from superneurons._base.storages import host_bytes, unobserved
from superneurons._base.timesheet import Booking
from superneurons._core.twin.calls import replay
from superneurons._memory.records import IN_PLACE, Call, Entry, Location, Version
from superneurons._memory.replay.recipes import find_recipe
from superneurons._memory.replay.restorer import Restorer
from superneurons._memory.store import Store


def sample(storage: UntypedStorage) -> bytes:
    data = host_bytes(storage) if storage.device.type == "cpu" else memoryview(b"")
    words = data[: len(data) // 8 * 8].cast("Q")
    count = min(max(len(words) // 64, 16), 256)
    # An odd stride doesn't fall into step with rows whose length is a power of two.
    return words[:: len(words) // count | 1].tobytes()


def drop(store: Store, entry: Entry) -> int:
    is_away = entry.location is Location.TIER
    if entry.locks or entry.codec or not (is_away or (store.is_idle(entry) and not entry.spill)):
        return 0
    if not (recipe := find_recipe(entry)):
        return 0
    sources = []
    for version in recipe.sources:
        if (source := version.live_entry()) is None:
            if (storage := version.live_storage()) is None:
                return 0  # Another thread let go of it just now.
            source = store.table.activation_of(version, storage)
        sources.append(source)
    for source in sources:
        source.dependents = [reference for reference in source.dependents or () if reference()]
        source.dependents.append(weakref.ref(entry))
    if entry.storage is not None:
        store.device.streams.share(entry.storage)
    entry.sample = b"" if entry.storage is None else sample(entry.storage)
    entry.replay_seconds = recipe.seconds
    entry.location, entry.storage, entry.spill, entry.sources = Location.NOWHERE, None, None, sources
    return entry.size_bytes


def rebuild(restorer: Restorer, entry: Entry) -> UntypedStorage:
    with restorer.store.lock:
        work = _Rebuild(restorer, entry)
    # The lock is free while kernels run, since their worker threads may need to evict.
    with unobserved(), Booking("replays", "replay"):
        return work.run()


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
            self._restorer.check_source(version, storage)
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
                storages[first] = self._restorer.copy_of(storages[first])
        results = replay(self._restorer, call, storages)
        self._restorer.tally.replayed_ops += 1
        self._restorer.tally.replay_seconds += call.cost.seconds
        for version in outputs:
            result = results[0 if version.result == IN_PLACE else version.result]
            self._accept(version, result.untyped_storage(), result)

    def _accept(self, version: Version, storage: UntypedStorage, result: Tensor | None) -> None:
        if version in self._sources:
            return
        restorer, entry = self._restorer, version.live_entry()
        stays = False
        if entry and entry.location is Location.NOWHERE:
            assert result is not None
            restorer.check_replay(entry, result)
            stays = entry is self._target or not entry.is_dropped_each_time
            restorer.tally.rebuilt_bytes[version.origin] += version.size_bytes
            if stays:
                with restorer.store.lock:
                    restorer.store.install(entry, storage)
        if self._uses[version]:
            self._at_hand[version] = storage
            if not stays:
                self._scratch.add(version)
