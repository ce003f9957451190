"""The store's part for what backward will need: moves each entry between its states.

Evicting only ever lets go of a storage that nobody else holds. So a running op locks its operands
just by holding them, and no tensor that user code can reach is ever invalid.

Allocating can evict, and Ctrl-C can strike anywhere. So each method allocates before it changes anything,
and changes things in an order that leaves the entry restorable at every point.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from torch import UntypedStorage

from superneurons._backends.base import Device
from superneurons._base import torch_private as private
from superneurons._base.storages import as_bytes, unobserved
from superneurons._base.tally import Tally
from superneurons._memory.codecs.base import Allocate, Codec
from superneurons._memory.codecs.packing import packing_of
from superneurons._memory.paging import pages
from superneurons._memory.records import Encoded, Entry, Packed, Version
from superneurons._memory.replay.recipes import Recipe
from superneurons._memory.tracker import Tracker
from superneurons._tiers.tiers import Tiers


class Activations:
    def __init__(self, device: Device, tiers: Tiers, tracker: Tracker, tally: Tally) -> None:
        self._device = device
        self._tiers = tiers
        self._tracker = tracker
        self._tally = tally
        self._entries: dict[weakref.ref[Entry], Version] = {}
        self._maybe_resident: dict[weakref.ref[Entry], None] = {}
        self._packed: weakref.WeakSet[Entry] = weakref.WeakSet()
        self.deaths: deque[weakref.ref[Entry]] = deque()

    def entries(self) -> list[Entry]:
        return [entry for reference in list(self._entries) if (entry := reference())]

    def has_entries(self) -> bool:
        return len(self._entries) > len(self.deaths)

    def resident_entries(self) -> list[Entry]:
        """Returns those that are in memory. In a deep network most aren't, so those aren't even looked at."""
        resident = []
        for reference in list(self._maybe_resident):
            if (entry := reference()) is None or entry.storage is None:
                del self._maybe_resident[reference]
            else:
                resident.append(entry)
        return resident

    def idle_entries(self) -> list[Entry]:
        return list(filter(self.is_idle, self.resident_entries()))

    def packed_storages(self) -> list[UntypedStorage]:
        """Returns those that no kernel is reading."""
        return [entry.packed.storage for entry in list(self._packed) if entry.packed]

    def _give_storage(self, entry: Entry, storage: UntypedStorage) -> None:
        assert entry.version.entry
        self._tracker.bind(entry.version, storage)
        self._maybe_resident[entry.version.entry] = None
        entry.storage = storage

    def collect(self) -> Iterator[Version]:
        """The versions whose entry has died since the last call."""
        while self.deaths:
            try:
                self._maybe_resident.pop(reference := self.deaths.popleft(), None)
                version = self._entries.pop(reference)
            except (KeyError, TypeError):
                continue  # Ctrl-C struck before it was listed
            yield version

    def hold(self, version: Version, storage: UntypedStorage) -> Entry:
        if (entry := version.live_entry()) is None:
            entry = Entry(version, storage)
            version.entry = weakref.ref(entry, self.deaths.append)
            self._entries[version.entry] = version
            self._maybe_resident[version.entry] = None
        return entry

    def is_idle(self, entry: Entry) -> bool:
        """Whether letting go of its storage would free memory."""
        return (
            entry.storage is not None
            and entry.version.owns_memory
            and private.is_sole_owner(entry)
            and not pages.is_out(entry.storage)
        )

    def start_offload(self, entry: Entry) -> bool:
        """Only for an idle entry, which nothing can write to while it is copied."""
        if entry.spill is None:
            assert entry.storage is not None
            entry.version.size_bytes = entry.storage.nbytes()  # it may have been resized unwatched
            origin, size_bytes = entry.version.origin, entry.version.size_bytes
            totals = self._tally.offloaded_bytes
            entry.spill = self._tiers.store(entry.storage, partial(totals.subtract, {origin: size_bytes}))
            if entry.spill:
                totals[origin] += size_bytes
        return entry.spill is not None

    def finish_offload(self, entry: Entry) -> bool:
        """Waits for the copy and frees the memory, unless the copy failed or the entry is in use again."""
        assert entry.spill
        with self._tally.waiting():
            if not self._tiers.confirm(entry.spill):
                entry.spill = None
                return False
        if not self.is_idle(entry):
            return False
        entry.storage = None
        entry.arrival = None
        return True

    def start_fetch(self, entry: Entry, allocate: Callable[[int], UntypedStorage | None]) -> None:
        """It stays away if `allocate` gives no memory."""
        if (
            entry.storage is None
            and entry.spill
            and (storage := allocate(entry.version.size_bytes)) is not None
        ):
            entry.arrival = self._tiers.load(entry.spill, storage)
            self._give_storage(entry, storage)

    def finish_fetch(self, entry: Entry) -> None:
        if entry.arrival:
            try:
                with self._tally.waiting():
                    entry.arrival.wait()
            except OSError:
                entry.storage = entry.version.storage = None
                entry.arrival = None
                raise
            entry.arrival = None

    def forget_spill(self, entry: Entry) -> None:
        """For a resident entry that may be written to from now on."""
        spill, entry.spill, entry.is_leaving = entry.spill, None, False
        if spill:
            spill.written.cancel()

    def pack(self, entry: Entry, allocate: Allocate) -> None:
        """Only for an idle entry. It allocates, so it can't be used to make room."""
        storage = entry.storage
        if storage is not None and (codec := packing_of(entry.version)):
            self._device.streams.share(storage)
            packed = codec.encode(storage, allocate)
            self._device.streams.share(packed)
            entry.packed = Packed(codec, packed)
            entry.storage = None
            self._packed.add(entry)
            self._tally.packed_bytes[entry.version.origin] += entry.version.size_bytes

    def unpack(self, entry: Entry, allocate: Allocate) -> None:
        if entry.storage is None and entry.packed:
            codec, packed = entry.packed
            self._packed.discard(entry)
            self._device.streams.share(packed)
            self.install(entry, codec.decode(packed, entry.version.size_bytes, allocate))
        entry.packed = None

    def may_encode(self, entry: Entry) -> bool:
        """A replay has to start from exact bytes, and what has a copy can leave without an error."""
        is_source = entry.locks or entry.dropped_dependents()
        return not (entry.is_rounded or entry.spill or is_source) and self.is_idle(entry)

    def encode(self, entry: Entry, codec: Codec, allocate: Allocate) -> int:
        """Returns the bytes freed.

        The code becomes the entry's storage, and so is offloaded and moved like any other. It gets a version
        of its own, so a recipe that needs the exact bytes finds them gone, and replays them or gives up.
        """
        storage, exact, reference = entry.storage, entry.version, entry.version.entry
        assert storage is not None
        assert reference
        self._device.streams.share(storage)
        size_bytes, code = storage.nbytes(), codec.encode(storage, allocate)
        if entry.dropped_dependents():
            return 0  # Making room for the code has dropped something that is rebuilt from this.
        self._device.streams.share(code)
        rounded = replace(exact, size_bytes=code.nbytes(), call=None, name=None, fingerprint=None)
        self._tracker.bind(rounded, code)
        encoded, tally = Encoded(codec, size_bytes), self._tally
        # Python raises a Ctrl-C only at a call or a loop, so these happen together.
        entry.version, entry.storage, entry.encoded, entry.is_rounded = rounded, code, encoded, True
        exact.entry = None
        self._entries[reference] = rounded
        tally.encoded_bytes[exact.origin] += size_bytes
        tally.encoding_saved_bytes += size_bytes - rounded.size_bytes
        tally.largest_error = max(tally.largest_error, codec.error_bound)
        return size_bytes - rounded.size_bytes

    def decode(self, entry: Entry, allocate: Allocate) -> None:
        """Only for an entry whose code is in memory."""
        code = entry.storage
        assert code is not None
        assert entry.encoded
        codec, size_bytes = entry.encoded
        storage = codec.decode(code, size_bytes, allocate)
        self._device.streams.share(storage)
        self.forget_spill(entry)
        self._tracker.bind(entry.version, storage)
        entry.storage, entry.encoded, entry.version.size_bytes = storage, None, size_bytes

    def drop(self, entry: Entry, recipe: Recipe) -> bool:
        assert entry.storage is not None
        sources = []
        for version in recipe.sources:
            if (source := version.live_entry()) is None:
                if (storage := version.live_storage()) is None:
                    return False  # another thread let go of it just now
                source = self.hold(version, storage)
            sources.append(source)
        for source in sources:
            source.dependents = [reference for reference in source.dependents or () if reference()]
            source.dependents.append(weakref.ref(entry))
        self._device.streams.share(entry.storage)
        entry.sample = self._device.sample(entry.storage)
        entry.replay_seconds = recipe.seconds
        entry.sources = sources
        entry.storage = None
        return True

    def install(self, entry: Entry, storage: UntypedStorage) -> None:
        """Makes a dropped or packed entry resident, with what was rebuilt."""
        self._device.streams.share(storage)
        self._give_storage(entry, storage)
        entry.sources = None

    def prepare_write(
        self, old: Version, storage: UntypedStorage, op_name: str, allocate: Allocate
    ) -> Version:
        """Saved tensors follow the storage, as in plain PyTorch. Recipes keep the bytes that they read."""
        if old.was_replayed_from:
            # The program orders this write after its own reads, but doesn't know of ours.
            self._device.streams.share(storage)
        entry = old.live_entry()
        copy = self._copy(storage, allocate) if entry and entry.dropped_dependents() else None
        new = self._succeed(old, storage, op_name)
        if copy is not None:
            self._tracker.bind(old, copy)
            old.owns_memory = True
            self._hand_down(entry, self.hold(old, copy))
        return new

    def seal(self, old: Version, storage: UntypedStorage, fingerprint: int) -> None:
        """Like `prepare_write`, but recipes go on reading the storage itself, and check it when they do."""
        entry = old.live_entry()
        old.fingerprint = fingerprint
        self._succeed(old, storage, old.op_name)
        self._hand_down(entry, self.hold(old, storage))

    def _succeed(self, old: Version, storage: UntypedStorage, op_name: str) -> Version:
        entry = old.live_entry()
        new = self._tracker.succeed(old, storage, op_name)
        if entry:
            assert old.entry
            self.forget_spill(entry)
            new.entry, old.entry = old.entry, None
            self._entries[new.entry] = entry.version = new
        return new

    def _hand_down(self, entry: Entry | None, snapshot: Entry) -> None:
        """Whatever was to be rebuilt from the entry is rebuilt from the snapshot."""
        if entry:
            dependents = entry.dropped_dependents()
            snapshot.dependents, entry.dependents = entry.dependents, None
            for dependent in dependents:
                dependent.sources = [snapshot if item is entry else item for item in dependent.sources or ()]

    def _copy(self, storage: UntypedStorage, allocate: Allocate) -> UntypedStorage:
        copy = allocate(storage.nbytes())
        with unobserved():
            as_bytes(copy).copy_(as_bytes(storage))
        self._device.streams.share(copy)
        return copy
