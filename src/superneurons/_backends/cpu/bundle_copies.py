"""Copies a bundle of small storages to one range of the spill file, and maps each one's part over it."""

from torch import UntypedStorage

from superneurons._backends.cpu import _pool
from superneurons._backends.cpu.ranges import Range, tokens
from superneurons._backends.movers import Copy
from superneurons._backends.state_bundle import StateBundle
from superneurons._base import torch_private as private
from superneurons._tiers.disk import CPU_STAGING_BYTES, DiskSpill, DiskTier, checksum_of


class _Parts:
    """Is the window on a bundle's ranges, side by side. It notes the checksum of each as it is read."""

    direct = memoryview(b"")

    def __init__(self, members: list[UntypedStorage]) -> None:
        self.ranges: dict[int, Range] = {}
        self.offsets: dict[int, int] = {}
        self.size_bytes = 0
        for member in members:
            # All has to be staged at once, and a member may have grown.
            pages = Range.of(member)
            if not pages.is_borrowed and self.size_bytes + pages.size_bytes <= CPU_STAGING_BYTES:
                self.ranges[identity := private.identity_of(member)] = pages
                self.offsets[identity] = self.size_bytes
                self.size_bytes += pages.size_bytes
        self.checksums: dict[int, int] = {}

    def read(self, offset: int, into: memoryview) -> None:
        assert len(into) == self.size_bytes
        for identity, pages in self.ranges.items():
            part = into[self.offsets[identity] :][: pages.size_bytes]
            _pool.read_memory(pages.start, part)
            self.checksums[identity] = checksum_of(part, 0)

    def write(self, offset: int, data: memoryview) -> None:
        raise NotImplementedError


class BundleCopy(Copy):
    """Stands in for a bundle's storages. It has so few pages that the pool's watchdog may release them."""

    takes_memory_when_used = True
    spill: DiskSpill

    def __init__(self, spill: DiskSpill, parts: _Parts) -> None:
        self.spill, self.parts, self.token = spill, parts, next(tokens)
        self.size_bytes = self.written_bytes = parts.size_bytes

    @staticmethod
    def start(tier: DiskTier, members: list[UntypedStorage]) -> "BundleCopy | None":
        parts = _Parts(members)
        spill = tier.store_from(parts, parts.size_bytes)
        return BundleCopy(spill, parts) if spill else None

    def page_out(self, storage: UntypedStorage) -> bool:
        """Maps each member that is as it was copied. One that has changed only stays in memory."""
        assert isinstance(storage, StateBundle)
        parts, spill, has_mapped = self.parts, self.spill, False
        for member in storage.members() if spill.checksum is not None else ():
            pages = parts.ranges.get(identity := private.identity_of(member))
            if (
                pages
                and pages.is_of(member)
                and _pool.map_file(
                    *(pages.owner, self.token, pages.start, pages.size_bytes, False, spill.file.descriptor),
                    *(spill.offset + parts.offsets[identity], parts.checksums[identity]),
                )
            ):
                storage.mapped[pages.owner], has_mapped = spill, True
        return has_mapped

    def page_in(self, storage: UntypedStorage, loaded: UntypedStorage) -> bool:
        assert isinstance(storage, StateBundle)
        address, offsets, is_current = private.address_of(loaded), self.parts.offsets, True
        for identity, pages in self.parts.ranges.items():
            if (written_bytes := _pool.restore(pages.owner, self.token, address + offsets[identity])) >= 0:
                storage.mapped.pop(pages.owner, None)
            is_current &= not written_bytes or identity not in storage.references
        return is_current

    def _written_bytes(self) -> list[int]:
        """Lists what was written to each member that is mapped."""
        written = (_pool.written_bytes(pages.owner, self.token) for pages in self.parts.ranges.values())
        return [size_bytes for size_bytes in written if size_bytes >= 0]

    def is_mapped(self) -> bool:
        return bool(self._written_bytes())

    def dirty_bytes(self) -> int:
        return sum(self._written_bytes())
