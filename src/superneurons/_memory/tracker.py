"""Maps each live storage to the version that it holds now."""

import weakref
from collections import deque
from collections.abc import Iterator

from torch import Tensor, UntypedStorage

from superneurons._base import torch_private as private
from superneurons._base.storages import Exposure
from superneurons._memory.records import Version


class Tracker:
    """Hears of a storage's death through its Python object, which the storage keeps all its life."""

    def __init__(self) -> None:
        self.by_identity: dict[int, Version] = {}
        # Finalizers run on any thread, in the middle of anything, so a death is only queued.
        self.deaths: deque[weakref.ref[UntypedStorage]] = deque()
        self.on_death = self.deaths.append
        self.watched: dict[weakref.ref[UntypedStorage], tuple[int, Version]] = {}

    def find(self, storage: UntypedStorage) -> Version | None:
        version = self.by_identity.get(private.identity_of(storage))
        return version if version and version.storage and version.storage() is storage else None

    def known_storage(self, tensor: Tensor) -> UntypedStorage | None:
        """Returns a tensor's storage, if it is tracked.

        Asking the tensor would give any storage a Python object, which counts as a second owner for good.
        Autograd would then sum gradients into a new tensor, where it could have added in place.
        """
        identity = private.storage_identity(tensor)
        version = self.by_identity.get(identity)
        storage = version.live_storage() if version else None
        # The version may have moved to another storage, and left its old identity free.
        return storage if storage is not None and private.identity_of(storage) == identity else None

    def track(self, tensor: Tensor) -> Version:
        storage = tensor.untyped_storage()
        return self.find(storage) or self.adopt(storage)

    def adopt(self, storage: UntypedStorage) -> Version:
        """Starts tracking a storage whose making we didn't see."""
        version = Version(storage.nbytes(), None)
        # Memory that is borrowed, or that NumPy has borrowed, is marked as fixed in size.
        if not storage.resizable():
            version.exposure, version.owns_memory = Exposure.POINTER, False
        self.bind(version, storage)
        return version

    def bind(self, version: Version, storage: UntypedStorage) -> None:
        version.storage = weakref.ref(storage, self.on_death)
        self._list(version, storage)

    def _list(self, version: Version, storage: UntypedStorage) -> None:
        assert version.storage
        identity = private.identity_of(storage)
        self.watched[version.storage] = (identity, version)
        self.by_identity[identity] = version

    def succeed(self, old: Version, storage: UntypedStorage, op_name: str) -> Version:
        """Gives a storage a new version, with no recipe."""
        assert old.storage
        new = Version(old.size_bytes, old.storage, op_name, old.module, old.exposure, old.owns_memory)
        new.name = old.name
        self._list(new, storage)
        old.storage = None
        return new

    def collect(self) -> Iterator[Version]:
        """Yields the versions whose storage has died since the last call."""
        while self.deaths:
            try:
                identity, version = self.watched.pop(self.deaths.popleft())
            except (KeyError, TypeError):
                continue  # Ctrl-C struck before it was listed
            # A new storage may have the same identity by now, and even hold the same version.
            storage = version.live_storage()
            is_reused = storage is not None and private.identity_of(storage) == identity
            del storage
            if self.by_identity.get(identity) is version and not is_reused:
                del self.by_identity[identity]
            yield version

    def versions(self) -> list[Version]:
        return list(self.by_identity.values())

    def cut_recipes(self) -> None:
        """Forgets how unsaved storages were made, or a running total would keep every call that led to it."""
        for version in self.versions():
            if version.call and not version.live_entry() and (storage := version.live_storage()) is not None:
                self.succeed(version, storage, version.op_name)
