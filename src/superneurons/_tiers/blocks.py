"""Describes a GPU's bytes in a file, as blocks that can each be read, checked and rewritten alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import xxhash

from superneurons._base.sizes import MIB
from superneurons._tiers.ranges import Piece
from superneurons._tiers.spill_file import DirectFile

BLOCK_BYTES = MIB


def checksums_of(data: memoryview) -> list[int]:
    return [
        xxhash.xxh3_128(data[at : at + BLOCK_BYTES]).intdigest() for at in range(0, len(data), BLOCK_BYTES)
    ]


@dataclass(frozen=True, slots=True)
class Blocks:
    file: DirectFile | None
    """Without one, writing only takes the checksums."""
    size_bytes: int
    offsets: Sequence[int]
    checksums: list[int]
    """A block that has never been written has zero, and reading it does nothing."""
    pieces: Sequence[Piece] = ()
    """Their space in the spill file is reused once they are gone."""

    @staticmethod
    def in_one_run(file: DirectFile | None, offset: int, size_bytes: int, checksums: list[int]) -> "Blocks":
        return Blocks(file, size_bytes, range(offset, offset + size_bytes, BLOCK_BYTES), checksums)

    @property
    def all(self) -> range:
        return range(len(self.offsets))

    def bytes_of(self, blocks: range) -> range:
        return range(blocks.start * BLOCK_BYTES, min(blocks.stop * BLOCK_BYTES, self.size_bytes))

    def runs(self, blocks: range, most_bytes: int) -> Iterator[range]:
        """Cuts these blocks into runs that each lie together in the file."""
        first, offsets = blocks.start, self.offsets
        for stop in range(blocks.start + 1, blocks.stop + 1):
            length = (stop - first) * BLOCK_BYTES
            goes_on = stop < blocks.stop and length < most_bytes and offsets[stop] == offsets[first] + length
            if not goes_on or bool(self.checksums[stop]) != bool(self.checksums[first]):
                yield range(first, stop)
                first = stop
