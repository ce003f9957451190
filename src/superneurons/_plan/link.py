"""Models the copies between a device's memory and its tiers."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class Link:
    write_bytes_per_second: float
    read_bytes_per_second: float
    latency_seconds: float = 0.0
    compute_seconds_per_byte: float = 0.0
    """A copy takes this from compute even when it is overlapped."""
    capacity_bytes: float = math.inf
    overflow: "Link | None" = None
    """This leads to the next tier, for what doesn't fit in this one."""
    compute_seconds_per_copy: float = 0.0
    """Starting a copy takes the host this long."""

    def serving(self, offloaded_bytes: float) -> "Link":
        """Returns the link for the copy that brings a step's total to this many bytes."""
        if self.overflow and offloaded_bytes > self.capacity_bytes:
            return self.overflow.serving(offloaded_bytes - self.capacity_bytes)
        return self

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
