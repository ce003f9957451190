"""Records an op so that it can make any box of its results.

A recipe's work is a space with a few dimensions. Each dimension of an operand or a result follows one of
those, or is always whole. A result that follows none of a dimension is a sum over it.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from superneurons._base.storages import Layout
from superneurons._ops.recording import RecordedCall, RecordedTensor
from superneurons._variants.tiling import boxes
from superneurons._variants.tiling.boxes import Box

_EXPANSION = 4


class Reach(NamedTuple):
    """Says which range of an operand's dimension a range of the space needs, as with a halo or a shift."""

    dim: int
    of: Callable[[range], range]


Axes = tuple[int | Reach | None, ...]


def follow(axes: Axes, shape: Sequence[int], box: Box) -> Box:
    """Returns the box of a tensor that goes with a box of the space."""
    return tuple(
        range(size) if axis is None else box[axis] if isinstance(axis, int) else axis.of(box[axis.dim])
        for axis, size in zip(axes, shape, strict=True)
    )


class RoundingRisk(Enum):
    """Says what could make a slice's bits differ from the whole's."""

    NONE = auto()
    """The op only moves or compares numbers."""
    POSITION = auto()
    """A CPU runs the last few elements of each thread's share through other code than the rest."""
    ALIGNMENT = auto()
    """A kernel may work through a row in an order that depends on its address."""
    ROW_COUNT = auto()
    """A GPU also spreads the sum of a row over more blocks when there are few rows."""
    COLUMN = auto()
    """A kernel that works down columns takes several at once, and the last few through other code."""
    SEQUENCE = auto()
    """Random numbers may depend on how many are drawn at once."""
    CERTAIN = auto()


@dataclass(slots=True, weakref_slot=True, eq=False)
class Source:
    """Has bytes, in memory or on a tier, or else a recipe for them. The program never changes those."""

    storage: UntypedStorage | None
    recipe: "SlicedCall | None" = None
    index: int = 0
    """It is this one of the recipe's results."""
    passes: int = 0
    """So many jobs have made its pieces."""
    wasteful_passes: int = 0
    """So many of those made the same pieces again and again."""
    readers: "weakref.WeakSet[SlicedCall | UntypedStorage]" = field(default_factory=weakref.WeakSet)
    """These are the recipes that read it, and the hollow storage that stands for it in the program."""
    may_be_kept: bool = True
    """It is False once there has been no room for its bytes."""

    @property
    def result(self) -> "SlicedResult":
        assert self.recipe
        result = self.recipe.results[self.index]
        assert result
        return result

    @property
    def size_bytes(self) -> int:
        return self.result.size_bytes if self.storage is None else self.storage.nbytes()


@dataclass(slots=True, eq=False)
class SlicedOperand(RecordedTensor):
    """Says where an operand's bytes come from, and which of them a slice needs."""

    axes: Axes
    device: torch.device
    source: Source
    is_written: bool = False
    is_held: bool = False
    """It stays in memory while the slices are made, as a weight does."""

    @staticmethod
    def of(
        tensor: Tensor, axes: Sequence[int | Reach | None] | None = None, **roles: bool
    ) -> "SlicedOperand":
        """Describes a tensor as an operand. Without `axes`, its dimensions are those of the space."""
        axes = range(tensor.dim()) if axes is None else axes
        return SlicedOperand(
            Layout.of(tensor), tuple(axes), tensor.device, Source(tensor.untyped_storage()), **roles
        )

    @staticmethod
    def whole(tensor: Tensor) -> "SlicedOperand":
        return SlicedOperand.of(tensor, [None] * tensor.dim(), is_held=True)

    def part(self, box: Box) -> Layout:
        return boxes.part(self.layout, follow(self.axes, self.layout.shape, box))


class SlicedResult(NamedTuple):
    """Describes a result, which has no gaps."""

    layout: Layout
    device: torch.device
    axes: Axes
    is_held: bool = False
    """Each slice may make all of it, as with the gradient of a weight."""

    @property
    def size_bytes(self) -> int:
        return math.prod(self.layout.shape) * self.layout.dtype.itemsize

    def box(self, box: Box) -> Box:
        return follow(self.axes, self.layout.shape, box)

    def follows(self, dim: int) -> bool:
        return any(dim == (axis.dim if isinstance(axis, Reach) else axis) for axis in self.axes)


Pieces = list[Tensor]
Parts = list[Tensor | None]


@dataclass(eq=False)
class SlicedCall(RecordedCall):
    """Makes slices of an op's results. Once it is deferred, it holds no tensor of the program's."""

    name: str
    kernel: Callable[..., Any]
    extent: tuple[int, ...]
    risk: RoundingRisk
    results: list[SlicedResult | None] = field(default_factory=list)
    takes_box: bool = False
    """The kernel is given the slice's box before its other arguments."""
    uncut: tuple[int, ...] = ()
    """Every slice has the whole of these dimensions of the space."""
    grain: int = 1
    """Slices start at multiples of this."""
    flops: int = 0
    """The arithmetic for each point of the space, if that takes longer than moving the bytes."""
    arrange: "Callable[[SlicedCall, Box, Pieces], Parts] | None" = None
    """This runs the kernel on the pieces in another form, so that they round as the whole would."""
    describe: Callable[[Parts], list[SlicedResult | None]] | None = None
    """This gives the results from the first slice, if only the kernel knows their layouts."""
    may_defer: bool = True
    finish: Callable[..., Sequence[Any]] | None = None
    """This makes the op's results from the recipe's. It may give a recipe for one, which is a second pass."""
    finish_reads: Sequence[Tensor | None] = ()
    step: int = 0
    """It was deferred in this step."""

    @cached_property
    def operands(self) -> list[SlicedOperand]:
        items = (*self.args, *self.kwargs.values())
        flat = (each for item in items for each in (item if type(item) is list else (item,)))
        return [each for each in flat if isinstance(each, SlicedOperand)]

    @property
    def written(self) -> list[SlicedOperand]:
        return [operand for operand in self.operands if operand.is_written]

    @cached_property
    def expands(self) -> bool:
        """Says whether it makes much from little, as the products that give attention's scores do."""
        made_bytes = sum(each.size_bytes for each in self.results if each)
        return made_bytes > _EXPANSION * sum(each.layout.distinct_bytes for each in self.operands)

    @property
    def contracts(self) -> bool:
        """Says whether it makes little from much that is deferred, as attention does from its scores."""
        made_bytes = sum(each.size_bytes for each in self.results if each)
        read = (each.layout.distinct_bytes for each in self.operands if each.source.recipe)
        return _EXPANSION * made_bytes < max(read, default=0)

    def box_for(self, result: SlicedResult, wanted: Box) -> Box:
        """Returns the box of the space that makes a box of a result."""
        spans = dict(zip(result.axes, wanted, strict=True))
        return tuple(
            range(size) if dim in self.uncut else spans.get(dim, range(size))
            for dim, size in enumerate(self.extent)
        )

    def call(self, box: Box, pieces: Pieces) -> Parts:
        """Makes a slice from a piece of each operand. An op in place returns what it wrote."""
        return self.arrange(self, box, pieces) if self.arrange else self.run(pieces, box)

    def run(self, pieces: Pieces, box: Box = ()) -> Parts:
        filled = dict(zip(self.operands, pieces, strict=True))
        with self.restored(filled.__getitem__) as (args, kwargs):
            result = self.kernel(*((box, *args) if self.takes_box else args), **kwargs)
        written: Parts = [piece for operand, piece in filled.items() if operand.is_written]
        return written or ([result] if isinstance(result, Tensor) else list(result))

    def ancestry(self) -> Iterator["SlicedCall"]:
        """Yields itself and the recipes that it reads, each as often as it is read."""
        pending, seen = [self], set()
        while pending:
            yield (recipe := pending.pop())
            if recipe not in seen:
                seen.add(recipe)
                pending += [each.source.recipe for each in recipe.operands if each.source.recipe]

    def sources(self) -> list[Source]:
        """Lists the bytes that it reads, directly or through other recipes."""
        found = (operand.source for each in self.ancestry() for operand in each.operands)
        return [source for source in dict.fromkeys(found) if source.storage is not None]

    def depth(self, known: "dict[SlicedCall, int] | None" = None) -> int:
        known = {} if known is None else known
        if self not in known:
            makers = (each.source.recipe for each in self.operands)
            known[self] = 1 + max((maker.depth(known) for maker in makers if maker), default=0)
        return known[self]
