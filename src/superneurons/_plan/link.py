"""Models the copies between a device's memory and its tiers."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class Link:
    write_bytes_per_second: float
    read_bytes_per_second: float
    latency_seconds: float = 0.0
    compute_seconds_per_byte: float = 0.0
    """A copy keeps a core busy for this long, and the threads of a kernel all wait for that core."""
    capacity_bytes: float = math.inf
    overflow: "Link | None" = None
    """This leads to the next tier, for what doesn't fit in this one."""
    compute_seconds_per_copy: float = 0.0
    """Starting a copy takes the host this long."""
    is_one_way: bool = False
    """Reads and writes take turns, as on a disk."""

    def chain(self) -> "list[Link]":
        """Returns the link of each tier, by its number."""
        return [self, *(self.overflow.chain() if self.overflow else ())]

    def slowed(self, factor: float) -> "Link":
        return replace(
            self,
            write_bytes_per_second=self.write_bytes_per_second / factor,
            overflow=self.overflow and self.overflow.slowed(factor),
        )

    def compute_seconds(self, size_bytes: int) -> float:
        return self.compute_seconds_per_copy + size_bytes * self.compute_seconds_per_byte

    def write_seconds(self, size_bytes: int) -> float:
        return self.latency_seconds + size_bytes / self.write_bytes_per_second

    def read_seconds(self, size_bytes: int) -> float:
        return self.latency_seconds + size_bytes / self.read_bytes_per_second
