"""What the runtime needs from a device: bytes in use, a limit, a clock and copies."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import UntypedStorage

from superneurons import _torch_private as private
from superneurons._devices import host_memory
from superneurons._devices.movers import Mover
from superneurons._tiers.base import Tier

Reclaim = Callable[[int], int]
"""Tries to evict this many bytes, and returns how many it did."""


@dataclass(slots=True)
class OpCost:
    """What an op takes at one set of shapes. Guessed at first, then measured."""

    seconds: float
    output_bytes: int
    peak_bytes: int
    """Outputs and workspace together."""
    runs: int = 0
    timings: int = 0

    @property
    def workspace_bytes(self) -> int:
        return max(self.peak_bytes - self.output_bytes, 0)

    def add_timing(self, seconds: float) -> None:
        # A first run often compiles a kernel, so the second replaces it.
        self.seconds = seconds if self.timings < 2 else self.seconds + (seconds - self.seconds) / 4
        self.timings += 1


@dataclass(frozen=True, slots=True)
class SpillSettings:
    folder: Path | None
    host_limit_bytes: int | None
    disk_limit_bytes: int | None

    def disk_bytes(self, folder: Path) -> int:
        """By default, this rank's share of what is free, less a tenth for others."""
        if self.disk_limit_bytes is not None:
            return self.disk_limit_bytes
        return shutil.disk_usage(folder).free // 10 * 9 // host_memory.local_ranks()


class Device(ABC):
    evicts_on_demand = False
    """Whether the allocator itself calls back for room. Otherwise room is made before each op."""
    has_hard_limit = True
    """Whether an allocation past the budget fails."""
    pages_by_default = True
    guess_bytes_per_second: float
    """How fast an elementwise op runs, for ops that haven't been timed."""

    def __init__(self, torch_device: torch.device) -> None:
        self.torch_device = torch_device
        self.is_plain = private.plain_tensor_test(torch_device)
        self.budget_bytes = 0
        self.is_paging = False
        self.reclaim_early: Reclaim = lambda size_bytes: 0
        """For room that the allocator would like, but doesn't need."""
        self.notes: list[str] = []
        self.problems: list[str] = []
        """Like notes, but each means that a promise may have been broken."""

    def note(self, text: str, *, is_problem: bool = False) -> None:
        if text not in (texts := self.problems if is_problem else self.notes):
            texts.append(text)

    @abstractmethod
    def describe_allocator(self) -> str: ...

    @abstractmethod
    def total_bytes(self) -> int: ...

    @abstractmethod
    def attainable_bytes(self) -> int:
        """What the process uses now plus what is free."""

    @abstractmethod
    def make_tiers(self, settings: SpillSettings) -> list[Tier]: ...

    def make_mover(self, tiers: list[Tier]) -> Mover | str:
        """Or why storages can't be paged here."""
        return "it needs the native pool"

    @abstractmethod
    def limit(self, budget_bytes: int, reclaim: Reclaim) -> AbstractContextManager[None]: ...

    @abstractmethod
    def margin(self) -> tuple[int, float]:
        """Eviction starts below a budget by so many bytes plus a share of it."""

    def margin_bytes(self, budget_bytes: int) -> int:
        fixed_bytes, share = self.margin()
        return fixed_bytes + int(budget_bytes * share)

    @abstractmethod
    def used_bytes(self) -> int:
        """What counts against the budget now, less what the allocator could reuse."""

    @abstractmethod
    def peak_bytes(self) -> int:
        """The peak since `limit` was last entered, as the user's own tools show it."""

    def free_bytes(self) -> int:
        return self.budget_bytes - self.margin_bytes(self.budget_bytes) - self.used_bytes()

    def shortfall_bytes(self, size_bytes: int) -> int:
        """How much must be evicted before allocating this much. Positive unless it fits."""
        return size_bytes - self.free_bytes()

    @abstractmethod
    def measure(self, cost: OpCost, kernel: private.Kernel, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs a kernel and updates its cost."""

    @abstractmethod
    def refused_bytes(self, error: RuntimeError) -> int | None:
        """If the limit caused this error, how much the failed op is known to have wanted."""

    @abstractmethod
    def default_generator(self) -> torch.Generator: ...

    @contextmanager
    def generator_at(self, generator: torch.Generator, state: torch.Generator) -> Iterator[None]:
        """Winds a generator back to a cloned state, and forward again afterwards."""
        present = generator.clone_state()
        try:
            self.rewind(generator, state)
            yield
        finally:
            self.rewind(generator, present)

    def rewind(self, generator: torch.Generator, state: torch.Generator) -> None:
        generator.set_state(state.get_state())

    def allocate(self, size_bytes: int) -> UntypedStorage:
        return UntypedStorage(size_bytes, device=self.torch_device)

    def fault_in(self, storage: UntypedStorage) -> Iterator[int]:
        """Reads a storage that may be a mapped file, and yields the size of each piece before it does."""
        yield from ()

    def sample(self, storage: UntypedStorage) -> bytes:
        """A few of a storage's words, to check a replay against, if they can be read cheaply."""
        return b""

    def passes_through(self) -> bool:
        """Whether ops must run untouched just now."""
        return False

    def share(self, storage: UntypedStorage) -> None:  # noqa: B027
        """Makes a storage safe to use here, wherever compute last used it."""

    def finish_step(self) -> None:  # noqa: B027
        pass
