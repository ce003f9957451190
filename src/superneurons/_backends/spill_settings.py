"""Records where the user lets evicted bytes go."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from superneurons._backends import host_memory


@dataclass(frozen=True, slots=True)
class PeerSettings:
    device: torch.device
    limit_bytes: int
    note: Callable[[str], None]
    """Tells the report why the peer took less than it might have."""


@dataclass(frozen=True, slots=True)
class SpillSettings:
    folder: Path | None
    host_limit_bytes: int | None
    disk_limit_bytes: int | None
    peer: PeerSettings | None = None

    def disk_bytes(self, folder: Path) -> int:
        """Returns the disk's limit. By default that is this rank's share of what is free, less a tenth."""
        if self.disk_limit_bytes is not None:
            return self.disk_limit_bytes
        return shutil.disk_usage(folder).free // 10 * 9 // host_memory.local_ranks()
