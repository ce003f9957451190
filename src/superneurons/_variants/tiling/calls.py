"""Records an op so that it can make any range of its results' rows. A row is a tensor's last dimension."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from superneurons._base.storages import Layout
from superneurons._ops.recording import RecordedCall, RecordedTensor

GRAIN_ROWS = 16
"""Slices start at a multiple of this, so that each row is aligned as it would be in the whole tensor."""
_MAX_DEPTH, _MAX_PATHS = 32, 512


class Role(Enum):
    """Says what a kernel is given in an operand's place."""

    ROWS = auto()
    """It gets the slice's own rows, as a matrix."""
    WRITTEN = auto()
    """It gets those rows, and changes them in place."""
    WHOLE = auto()
    ANY_ROWS = auto()
    """It gets a function from a start and a stop to those rows, after its own start and stop."""


class RoundingRisk(Enum):
    """Says what could make a slice's bits differ from the whole's."""

    NONE = auto()
    """The op only moves or compares numbers."""
    POSITION = auto()
    """A CPU runs the last few elements of each thread's share through other code than the rest."""
    ALIGNMENT = auto()
    """A kernel may work through a row in an order that depends on its address."""
    ROW_COUNT = auto()
    """A GPU spreads the sum of a row over more blocks when there are few rows."""
    CERTAIN = auto()


@dataclass(slots=True, weakref_slot=True, eq=False)
class Source:
    """Holds bytes that exist, in memory or on a tier. It gets a copy before the program changes them."""

    storage: UntypedStorage


@dataclass(slots=True, eq=False)
class SlicedOperand(RecordedTensor):
    """Says where an operand's bytes come from, and which of them a slice needs."""

    role: Role
    device: torch.device
    base: "Source | SlicedCall"

    @staticmethod
    def of(tensor: Tensor, role: Role = Role.ROWS) -> "SlicedOperand":
        return SlicedOperand(Layout.of(tensor), role, tensor.device, Source(tensor.untyped_storage()))

    @property
    def row_items(self) -> int:
        return self.layout.shape[-1]


class SlicedResult(NamedTuple):
    """Describes a result, which is always contiguous."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(slots=True, eq=False)
class SlicedCall(RecordedCall):
    """Makes slices of an op's results. It holds no tensor of the program's, so they never change."""

    name: str
    kernel: Callable[..., Any]
    leading: tuple[int, ...]
    """These dimensions count the rows."""
    risk: RoundingRisk
    shape: tuple[int, ...] | None = None
    """This is the result's, if that isn't the leading dimensions followed by a slice's last."""
    grain_rows: int = GRAIN_ROWS
    is_summed: bool = False
    """The slices' results are added up, and not laid one after the other."""
    finish: Callable[..., Any] | None = None
    """This makes the op's results from the kernel's and from the op's own arguments, if they differ."""
    results: list[SlicedResult | None] = field(default_factory=list)
    step: int = 0
    """It was deferred in this step."""
    depth: int = 1
    paths: int = 0
    """This many paths lead from a row back through other recipes. A slice may have to take each."""

    def follow(self, maker: "SlicedCall", role: Role) -> None:
        """Notes that one of its operands is made by that."""
        self.depth, paths = max(self.depth, maker.depth + 1), max(maker.paths, 1)
        self.paths = max(self.paths, paths) if role is Role.ANY_ROWS else self.paths + paths

    @property
    def is_too_long(self) -> bool:
        return self.depth >= _MAX_DEPTH or self.paths >= _MAX_PATHS

    @property
    def rows(self) -> int:
        return math.prod(self.leading)

    @property
    def operands(self) -> list[SlicedOperand]:
        items = (*self.args, *self.kwargs.values())
        flat = (each for item in items for each in (item if type(item) is list else (item,)))
        return [each for each in flat if isinstance(each, SlicedOperand)]

    @property
    def written(self) -> list[SlicedOperand]:
        return [operand for operand in self.operands if operand.role is Role.WRITTEN]

    def call(self, fill: Callable[[SlicedOperand], Any], start: int, stop: int) -> list[Tensor | None]:
        """Runs the kernel with what `fill` gives for each operand. An op in place returns what it wrote."""
        filled = {operand: fill(operand) for operand in self.operands}
        places = (start, stop) if any(each.role is Role.ANY_ROWS for each in filled) else ()
        with self.restored(filled.__getitem__) as (args, kwargs):
            result = self.kernel(*places, *args, **kwargs)
        written = [value for operand, value in filled.items() if operand.role is Role.WRITTEN]
        return written or ([result] if isinstance(result, Tensor) else list(result))

    def ancestry(self) -> Iterator["SlicedCall"]:
        """Yields itself and the recipes that it reads, each as often as it is read."""
        pending, seen = [self], set()
        while pending:
            yield (recipe := pending.pop())
            if recipe not in seen:
                seen.add(recipe)
                pending += [each.base for each in recipe.operands if isinstance(each.base, SlicedCall)]

    def sources(self) -> set[Source]:
        """Lists what it reads, directly or through other recipes."""
        bases = (operand.base for each in self.ancestry() for operand in each.operands)
        return {base for base in bases if isinstance(base, Source)}

    def slices(self, slice_bytes: int) -> list[tuple[int, int]]:
        """Cuts the rows so that no tensor is much over `slice_bytes`. The last slice gets the remainder."""
        grain = math.lcm(*(each.grain_rows for each in self.ancestry() if each.rows == self.rows))
        rows = max(int(slice_bytes / self.widest_row_bytes()) // grain, 1) * grain
        starts = range(0, max(self.rows - grain, 0) + 1, rows)
        return list(zip(starts, (*starts[1:], self.rows), strict=True))

    def widest_row_bytes(self) -> float:
        """Returns the most bytes that any recipe in its chain has for one of this one's rows."""
        return max(each.row_bytes * each.rows / self.rows for each in self.ancestry())

    @property
    def row_bytes(self) -> int:
        """Returns the size of a row of its widest operand or result."""
        sliced = (each for each in self.operands if each.role is not Role.WHOLE)
        made = (each.size_bytes // self.rows for each in self.results if each and not self.is_summed)
        return max((*(each.row_items * each.layout.dtype.itemsize for each in sliced), *made, 1))
