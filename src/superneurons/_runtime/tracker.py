"""Maps each live storage to the version that it holds now."""

import weakref
from collections import deque
from collections.abc import Iterator

from torch import UntypedStorage

from superneurons._runtime.records import Exposure, Version


class Tracker:
    """A storage has one Python object for as long as it lives, so that object's identity stands for it."""

    def __init__(self) -> None:
        self._versions: dict[int, Version] = {}
        # Finalizers run on any thread, in the middle of anything, so a death is only queued.
        self.deaths: deque[weakref.ref[UntypedStorage]] = deque()
        self._watched: dict[weakref.ref[UntypedStorage], tuple[int, Version]] = {}

    def find(self, storage: UntypedStorage) -> Version | None:
        version = self._versions.get(id(storage))
        return version if version and version.storage and version.storage() is storage else None

    def adopt(self, storage: UntypedStorage) -> Version:
        """Starts tracking a storage whose making we didn't see."""
        version = Version(storage.nbytes(), None)
        # Memory that is borrowed, or that NumPy has borrowed, is marked as fixed in size.
        if not storage.resizable():
            version.exposure, version.owns_memory = Exposure.POINTER, False
        self.bind(version, storage)
        return version

    def bind(self, version: Version, storage: UntypedStorage) -> None:
        version.storage = weakref.ref(storage, self.deaths.append)
        self._watched[version.storage] = (id(storage), version)
        self._versions[id(storage)] = version

    def succeed(self, old: Version, storage: UntypedStorage, op_name: str) -> Version:
        """Gives a storage a new version, with no recipe."""
        assert old.storage
        new = Version(old.size_bytes, old.storage, op_name, old.module, old.exposure, old.owns_memory)
        self._watched[old.storage] = (id(storage), new)
        self._versions[id(storage)] = new
        old.storage = None
        return new

    def collect(self) -> Iterator[Version]:
        """The versions whose storage has died since the last call."""
        while self.deaths:
            try:
                identity, version = self._watched.pop(self.deaths.popleft())
            except (KeyError, TypeError):
                continue  # Ctrl-C struck before it was listed
            # A new storage may have the same identity by now, and even hold the same version.
            if self._versions.get(identity) is version and id(version.live_storage()) != identity:
                del self._versions[identity]
            yield version

    def versions(self) -> list[Version]:
        return list(self._versions.values())
