"""What the planner is given and what it decides."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum


class Action(Enum):
    OFFLOAD = "offload"
    RECOMPUTE = "recompute"
    """Speed-centric: once any replay has rebuilt it, it stays."""
    RECOMPUTE_EACH_TIME = "recompute each time"
    """Memory-centric: a replay that only passes through it lets go of it again."""
    PACK = "pack"


@dataclass(frozen=True, slots=True)
class Link:
    """The speed of the way out of device memory and back."""

    write_bytes_per_second: float
    read_bytes_per_second: float
    latency_seconds: float = 0.0
    compute_seconds_per_byte: float = 0.0
    """What a copy takes from compute even when it is overlapped."""
    capacity_bytes: float = math.inf
    overflow: "Link | None" = None
    """The way to the next tier, for what doesn't fit in this one."""
    compute_seconds_per_copy: float = 0.0
    """What starting a copy takes from compute, which is waiting for the host to launch its next kernel."""

    def serving(self, offloaded_bytes: int) -> "Link":
        """The link for the copy that brings a step's total to this many bytes."""
        return self.overflow if self.overflow and offloaded_bytes > self.capacity_bytes else self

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


@dataclass(frozen=True, slots=True)
class Plan:
    actions: Mapping[int, Action] = field(default_factory=dict)
    """By value. Any other value is kept."""
    fetch_at: Mapping[int, int] = field(default_factory=dict)
    """By offloaded value: the op before which its copy starts back. Otherwise it is fetched on demand."""
