"""Lists the entries that a run may evict, activations and state alike."""

import weakref
from collections import deque
from collections.abc import Iterable, Iterator

from torch import Tensor, UntypedStorage

from superneurons._backends.base import Device
from superneurons._backends.state_bundle import BUNDLE_BYTES, MOST_BUNDLED_BYTES, StateBundle
from superneurons._base.tally import Origin
from superneurons._memory.paging import pages
from superneurons._memory.records import UNKNOWN_ORIGIN, Entry, Location, Version
from superneurons._plan.step import MIN_PAGE_BYTES


class Table:
    """Holds its entries weakly. A finalizer may run anywhere, so a death is only queued."""

    def __init__(self, device: Device, *, makes_bundles: bool) -> None:
        self._device = device
        self._bundled_sizes = range(MIN_PAGE_BYTES, MOST_BUNDLED_BYTES + 1 if makes_bundles else 0)
        self.least_lone_bytes = max(MIN_PAGE_BYTES, self._bundled_sizes.stop)
        """Smaller state is paged in bundles, if at all, and so isn't in any plan."""
        self._open_bundle: Entry | None = None
        self.activations: dict[weakref.ref[Entry], Version] = {}
        self.page_references: dict[weakref.ref[Entry], None] = {}
        self.maybe_resident: dict[weakref.ref[Entry], None] = {}
        self.deaths: deque[weakref.ref[Entry]] = deque()
        self.on_death = self.deaths.append

    # Adding

    def activation_of(self, version: Version, storage: UntypedStorage) -> Entry:
        if (entry := version.live_entry()) is None:
            entry = Entry(version, version.size_bytes, storage)
            version.entry = reference = self._watch(entry)
            self.activations[reference] = version
        return entry

    def page_of(
        self, storage: UntypedStorage, origin: Origin = UNKNOWN_ORIGIN, *, may_bundle: bool = True
    ) -> Entry:
        if (page := pages.find(storage)) is None:
            is_small = storage.nbytes() in self._bundled_sizes and storage.resizable()
            page = self._bundle_for(storage) if is_small and may_bundle else pages.add(storage, origin)
        if weakref.ref(page) not in self.page_references:  # Another run's report may have made it.
            self.page_references[self._watch(page)] = None
        return page

    def _bundle_for(self, storage: UntypedStorage) -> Entry:
        """Puts storages together in the order in which they are met, which is mostly that of their uses."""
        page = self._open_bundle
        bundle = page.version.live_storage() if page else None
        is_full = page and page.version.size_bytes + storage.nbytes() > BUNDLE_BYTES
        if not page or not isinstance(bundle, StateBundle) or is_full or page.spill or page.is_fixed:
            earlier, bundle = bundle, StateBundle()
            if isinstance(earlier, StateBundle):
                earlier.neighbors.append(weakref.ref(bundle))
                bundle.neighbors.append(weakref.ref(earlier))
            page = self._open_bundle = pages.add(bundle, Origin("(small tensors)", ""))
        pages.add_to_bundle(storage, page, bundle)
        return page

    def pages_of(self, tensors: Iterable[Tensor], origin: Origin = UNKNOWN_ORIGIN) -> list[Entry]:
        storages = (tensor.untyped_storage() for tensor in tensors if self._device.is_plain(tensor))
        return [self.page_of(storage, origin) for storage in storages if storage.nbytes() >= MIN_PAGE_BYTES]

    def adopt_pages(self) -> None:
        """Takes over the pages on this device, which other runs may have made or moved, and no others."""
        for page in pages.everything():
            storage, reference = page.version.live_storage(), weakref.ref(page)
            if storage is None or storage.device != self._device.torch_device:
                self._forget(reference)
            else:
                self.note_resident(self.page_of(storage))

    def _watch(self, entry: Entry) -> "weakref.ref[Entry]":
        reference = weakref.ref(entry, self.on_death)
        self.maybe_resident[reference] = None
        return reference

    def _forget(self, reference: "weakref.ref[Entry]") -> Version | None:
        self.maybe_resident.pop(reference, None)
        self.page_references.pop(reference, None)
        return self.activations.pop(reference, None)

    def note_resident(self, entry: Entry) -> None:
        self.maybe_resident[entry.version.entry or weakref.ref(entry)] = None

    def pass_on(self, entry: Entry, new: Version) -> None:
        """Makes an activation's entry that of a new version, after a write or a rounding."""
        old = entry.version
        assert old.entry
        new.entry, old.entry = old.entry, None
        self.activations[new.entry] = entry.version = new

    def collect(self) -> Iterator[Version]:
        """Yields the versions whose activation has died since the last call."""
        while self.deaths:
            try:
                version = self._forget(self.deaths.popleft())
            except TypeError:
                continue  # Ctrl-C struck before it was listed.
            if version:
                yield version

    # Listing

    def pages(self) -> list[Entry]:
        found = (reference() for reference in list(self.page_references))
        return [page for page in found if page and page.location is not Location.NOWHERE]

    def has_activations(self) -> bool:
        return any(reference() for reference in reversed(self.activations))

    def resident(self) -> list[Entry]:
        """Returns those that take memory. In a deep network most don't, and those aren't even looked at."""
        resident, tier, nowhere = [], Location.TIER, Location.NOWHERE
        for reference in list(self.maybe_resident):
            if (entry := reference()) is None or entry.location is tier or entry.location is nowhere:
                del self.maybe_resident[reference]
            else:
                resident.append(entry)
        return resident
