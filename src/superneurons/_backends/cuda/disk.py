"""Offers the disk as a GPU's last tier, for activations and for state."""

from pathlib import Path
from typing import NamedTuple

from torch import UntypedStorage

from superneurons._backends.cuda.ring import Ring
from superneurons._base import host_speed
from superneurons._plan.link import Link
from superneurons._tiers.base import Transfer
from superneurons._tiers.blocks import BLOCK_BYTES, Blocks
from superneurons._tiers.disk import LATENCY_SECONDS, FileTier

_HOST_CALLS_PER_COPY = 250
"""Starting a transfer and waiting for it take the host as long as so many of the smallest calls."""


class RingSpill(NamedTuple):
    ring: Ring
    blocks: Blocks
    written: Transfer

    def load(self, into: UntypedStorage) -> Transfer:
        return self.ring.read(self.blocks, self.blocks.all, into)


class RingTier(FileTier):
    def __init__(self, folder: Path, limit_bytes: int, ring: Ring, *, is_for_checkpoints: bool) -> None:
        """Makes a disk tier. With `is_for_checkpoints`, it is of use even if it may write nothing."""
        super().__init__(folder, limit_bytes)
        self.ring, self._is_for_checkpoints = ring, is_for_checkpoints

    @property
    def is_of_use(self) -> bool:
        return self._is_for_checkpoints or self.limit_bytes > 0

    def describe(self) -> str:
        return super().describe() if self.limit_bytes else "checkpoint files"

    def link(self) -> Link:
        speed = self.ring.speed.bytes_per_second
        host_seconds = _HOST_CALLS_PER_COPY * host_speed.seconds_per_call()
        return Link(speed, speed, LATENCY_SECONDS, compute_seconds_per_copy=host_seconds, is_one_way=True)

    def close(self) -> None:
        self.ring.rest()
        super().close()

    def store(self, storage: UntypedStorage) -> RingSpill | None:
        blocks = self.take_blocks(storage.nbytes())
        return RingSpill(self.ring, blocks, self.ring.write(blocks, blocks.all, storage)) if blocks else None

    def take_blocks(self, size_bytes: int) -> Blocks | None:
        """Takes space in the file, in several pieces if no gap is large enough."""
        pieces, missing_bytes = [], size_bytes
        while missing_bytes:
            gap_bytes = self._ranges.largest_gap_bytes()
            piece_bytes = (
                missing_bytes if gap_bytes >= missing_bytes else gap_bytes // BLOCK_BYTES * BLOCK_BYTES
            )
            if not piece_bytes or not (piece := self._ranges.take(piece_bytes)):
                return None
            pieces.append(piece)
            missing_bytes -= piece_bytes
        offsets = [
            at for each in pieces for at in range(each.address, each.address + each.size_bytes, BLOCK_BYTES)
        ]
        return Blocks(self.file(), size_bytes, offsets, [0] * len(offsets), pieces)
