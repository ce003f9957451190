"""Lists the entries that a run may evict, activations and state alike."""

import weakref
from collections import deque
from collections.abc import Iterable, Iterator

from torch import Tensor, UntypedStorage

from superneurons._backends.base import Device
from superneurons._base.tally import Origin
from superneurons._memory.paging import pages
from superneurons._memory.records import UNKNOWN_ORIGIN, Entry, Location, Version
from superneurons._plan.step import MIN_PAGE_BYTES


class Table:
    """Holds its entries weakly. A finalizer may run anywhere, so a death is only queued."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._versions: dict[weakref.ref[Entry], Version] = {}
        self._maybe_resident: dict[weakref.ref[Entry], None] = {}
        self.deaths: deque[weakref.ref[Entry]] = deque()

    # Adding

    def activation_of(self, version: Version, storage: UntypedStorage) -> Entry:
        if (entry := version.live_entry()) is None:
            entry = Entry(version, version.size_bytes, storage)
            version.entry = self._add(entry)
        return entry

    def page_of(self, storage: UntypedStorage, origin: Origin = UNKNOWN_ORIGIN) -> Entry:
        if (page := pages.find(storage)) is None:
            self._add(page := pages.add(storage, origin))
        return page

    def pages_of(self, tensors: Iterable[Tensor], origin: Origin = UNKNOWN_ORIGIN) -> list[Entry]:
        storages = (tensor.untyped_storage() for tensor in tensors if self._device.is_plain(tensor))
        return [self.page_of(storage, origin) for storage in storages if storage.nbytes() >= MIN_PAGE_BYTES]

    def adopt_pages(self) -> None:
        """Takes over the pages on this device, which other runs may have made or moved, and no others."""
        for page in pages.everything():
            storage, reference = page.version.live_storage(), weakref.ref(page)
            if storage is None or storage.device != self._device.torch_device:
                self._versions.pop(reference, None)
                self._maybe_resident.pop(reference, None)
            elif reference in self._versions:
                self.note_resident(page)
            else:
                self._add(page)

    def _add(self, entry: Entry) -> "weakref.ref[Entry]":
        reference = weakref.ref(entry, self.deaths.append)
        self._versions[reference] = entry.version
        self._maybe_resident[reference] = None
        return reference

    def note_resident(self, entry: Entry) -> None:
        self._maybe_resident[entry.version.entry or weakref.ref(entry)] = None

    def pass_on(self, entry: Entry, new: Version) -> None:
        """Makes an activation's entry that of the version which a write gives its storage."""
        old = entry.version
        assert old.entry
        new.entry, old.entry = old.entry, None
        self._versions[new.entry] = entry.version = new

    def collect(self) -> Iterator[Version]:
        """Yields the versions whose entry has died since the last call."""
        while self.deaths:
            try:
                self._maybe_resident.pop(reference := self.deaths.popleft(), None)
                version = self._versions.pop(reference)
            except (KeyError, TypeError):
                continue  # Ctrl-C struck before it was listed.
            yield version

    # Listing

    def entries(self) -> list[Entry]:
        return [entry for reference in list(self._versions) if (entry := reference())]

    def pages(self) -> list[Entry]:
        return [entry for entry in self.entries() if entry.is_state]

    def has_activations(self) -> bool:
        return any((entry := each()) and not entry.is_state for each in reversed(self._versions))

    def resident(self) -> list[Entry]:
        """Returns those that take memory. In a deep network most don't, and those aren't even looked at."""
        resident = []
        for reference in list(self._maybe_resident):
            if (entry := reference()) is None or entry.location in (Location.TIER, Location.NOWHERE):
                del self._maybe_resident[reference]
            else:
                resident.append(entry)
        return resident
