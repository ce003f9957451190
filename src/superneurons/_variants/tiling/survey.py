"""Chooses the shape of a recipe's slices, and finds where its chain is better cut.

It walks the chain as a reader would, but only adds up sizes and rough times.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from superneurons._base.storages import Layout
from superneurons._variants.tiling import boxes
from superneurons._variants.tiling.boxes import Box
from superneurons._variants.tiling.calls import SlicedCall, SlicedOperand, Source
from superneurons._variants.tiling.reader import Walk

_CALL_SECONDS = 100e-6
"""The host takes about this long for each recipe in a slice, and a tier for each span."""
_MOST_CALLS = 1000
"""A chain that mixes distant parts again and again would take exponential time, even to survey."""
_SLACK = 1.25
"""A piece may be this much larger than a slice, as a halo makes it."""
_FORWARD_WEIGHT = 3
"""Backward reads what forward has read, about twice as often."""
_USUAL_REPEATS = 3
"""Halos, shifts and uneven slices may have a part made this often, which is no reason to cut a chain."""


class Speeds(NamedTuple):
    slice_bytes: int
    resident_bytes: int
    """Sources up to this size are taken to be in memory."""
    bytes_per_second: float
    flops_per_second: float
    tier_bytes_per_second: float
    """It is the slowest tier's, or zero if nothing can be put on one."""
    first_tier_bytes_per_second: float


@dataclass(slots=True)
class _Effort:
    """Says what making one source's pieces took, with all that it is made from."""

    seconds: float = 0
    arithmetic_seconds: float = 0
    is_oversized: bool = False


class _TooLongError(Exception):
    pass


class _Survey(Walk):
    """Surveys a slice from the middle of the space."""

    def __init__(
        self, recipe: SlicedCall, readings: Counter[SlicedCall], speeds: Speeds, tile: tuple[int, ...]
    ) -> None:
        super().__init__(readings, speeds.slice_bytes)
        self._speeds, self.tile = speeds, tile
        self.count = math.prod(-(-size // length) for size, length in zip(recipe.extent, tile, strict=True))
        self.largest_bytes = self.largest_new_bytes = self.total_bytes = self.calls = self.kept_bytes = 0
        self.seconds = self._arithmetic_seconds = self.transfer_seconds = 0.0
        self.efforts: dict[Source, _Effort] = {}
        """Those nearest to the end of the chain are first."""
        starts = (size // length // 2 * length for size, length in zip(recipe.extent, tile, strict=True))
        box = tuple(range(start, start + length) for start, length in zip(starts, tile, strict=True))
        self.make(recipe, box)
        for result in filter(None, recipe.results):
            self._add_transfer(boxes.part(result.layout, result.box(box)), result.size_bytes)

    @property
    def score(self) -> float:
        return (
            self.count
            * (self.seconds + self.transfer_seconds + self.calls * _CALL_SECONDS)
            * self.total_bytes
        )

    def _call(self, recipe: SlicedCall, box: Box, pieces: list[Any]) -> int:
        sizes = [(each.part(box).distinct_bytes, each.is_held) for each in recipe.operands]
        made = [
            (math.prod(map(len, each.box(box))) * each.layout.dtype.itemsize, each.is_held)
            for each in filter(None, recipe.results)
        ]
        counted = [size for size, is_held in (*sizes, *made) if not is_held]
        self.largest_bytes = max([self.largest_bytes, *counted])
        self.total_bytes += sum(counted)
        self.largest_new_bytes = max(
            [self.largest_new_bytes, *(size for size, is_held in made if not is_held)]
        )
        self.kept_bytes = max(self.kept_bytes, sum(size for _, size in self._made.values()))
        arithmetic_seconds = recipe.flops * math.prod(map(len, box)) / self._speeds.flops_per_second
        # What is much larger than its operands isn't put on a tier just to spare arithmetic.
        self._arithmetic_seconds += 0 if recipe.expands else arithmetic_seconds
        self.seconds += (
            arithmetic_seconds + sum(size for size, _ in (*sizes, *made)) / self._speeds.bytes_per_second
        )
        self.calls += 1
        if self.calls > _MOST_CALLS:
            raise _TooLongError
        return sum(size for size, _ in made)

    def _make_for(self, source: Source, box: Box) -> int:
        effort, before = self.efforts.setdefault(source, _Effort()), (self.seconds, self._arithmetic_seconds)
        made_bytes: int = super()._make_for(source, box)
        effort.seconds += self.seconds - before[0]
        effort.arithmetic_seconds += self._arithmetic_seconds - before[1]
        assert source.recipe
        least = (
            math.prod(source.recipe.extent[dim] for dim in source.recipe.uncut)
            * source.result.layout.dtype.itemsize
        )
        effort.is_oversized |= made_bytes > max(3 * self._slice_bytes, 4 * least)
        return made_bytes

    def _read_stored(self, operand: SlicedOperand, view: Layout) -> None:
        if not operand.is_held and 0 not in view.shape:
            self._add_transfer(boxes.distinct(view), operand.source.size_bytes)
            if operand.source.size_bytes > self._speeds.resident_bytes:
                self.largest_new_bytes = max(self.largest_new_bytes, view.distinct_bytes)

    def _add_transfer(self, view: Layout, whole_bytes: int) -> None:
        speeds = self._speeds
        if whole_bytes > speeds.resident_bytes and speeds.tier_bytes_per_second:
            shape = boxes.span_shape(view, speeds.slice_bytes)
            spans = math.prod(view.shape) / math.prod(shape)
            span_bytes = boxes.span_items(view._replace(shape=shape)) * view.dtype.itemsize
            self.transfer_seconds += spans * (_CALL_SECONDS + span_bytes / speeds.tier_bytes_per_second)

    def _view(self, source: Source, made: tuple[Box, Any], wanted: Box, view: Layout, *, wraps: bool) -> None:
        pass

    def _join(self, pieces: list[Any], dim: int) -> None:
        pass


class Avoidable(NamedTuple):
    """Says how much of a job's work it would spare to have a deferred source's bytes."""

    arithmetic_seconds: float
    """Any job that reads the source takes this long over it."""
    repeated_seconds: float
    """This job takes so much more, since its slices need the same pieces."""


class Slicing(NamedTuple):
    """Says how a recipe is best sliced as its chain stands."""

    tile: tuple[int, ...]
    seconds: float
    largest_bytes: int
    """It is the largest piece that takes memory of its own."""
    kept_bytes: int
    """So much waits for a second reader at once."""
    avoidable: dict[Source, Avoidable]
    """Those nearest to the end of the chain are first."""
    oversized: list[Source]
    """No slice can do with a small piece of these."""
    transfer_seconds: float = 0
    """So many of its seconds are for large tensors, which are taken to be on the slowest tier."""


def survey(recipe: SlicedCall, speeds: Speeds) -> Slicing | None:
    """Shrinks one dimension at a time until all pieces are small. It gives None if the chain is too long."""
    readings, grain = Counter(recipe.ancestry()), recipe.grain
    try:
        best = whole = _Survey(recipe, readings, speeds, recipe.extent)
        while best.largest_bytes > _SLACK * speeds.slice_bytes:
            factor = min(math.ceil(best.largest_bytes / speeds.slice_bytes), 8)
            tiles = (
                (*best.tile[:dim], -(-length // (factor * grain)) * grain, *best.tile[dim + 1 :])
                for dim, length in enumerate(best.tile)
                if length > grain and dim not in recipe.uncut
            )
            options = (_Survey(recipe, readings, speeds, tile) for tile in tiles)
            smaller = [each for each in options if each.total_bytes < 0.9 * best.total_bytes]
            if not smaller:
                break
            best = min(smaller, key=lambda each: each.score)
    except _TooLongError:
        return None
    avoidable = {}
    for source, effort in best.efforts.items():
        once = whole.efforts.get(source, _Effort())
        repeated_seconds = max(best.count * effort.seconds - _USUAL_REPEATS * once.seconds, 0)
        avoidable[source] = Avoidable(once.arithmetic_seconds, repeated_seconds)
    oversized = [source for source, effort in best.efforts.items() if effort.is_oversized]
    return Slicing(
        best.tile,
        best.count * (best.seconds + best.transfer_seconds),
        max(best.largest_new_bytes, min(best.largest_bytes, speeds.slice_bytes)),
        best.kept_bytes,
        avoidable,
        oversized,
        best.count * best.transfer_seconds,
    )


def best_cut(recipe: SlicedCall, speeds: Speeds, slicing: Slicing, *, is_in_backward: bool) -> Source | None:
    """Returns a source that is worth making whole first, on a tier if need be.

    That is so once making its pieces has cost more than writing it and reading it back would.
    """
    if oversized := next((each for each in slicing.oversized if each.may_be_kept), None):
        return oversized
    made_by, gains = {each.recipe: each for each in slicing.avoidable}, {}
    for source, avoidable in slicing.avoidable.items():
        if source.size_bytes > speeds.slice_bytes and source.may_be_kept:
            seconds = (source.wasteful_passes + 1) * avoidable.repeated_seconds
            # No later job can ask for what only this one reads.
            if _sole_reader(_up_to_fork(source, made_by)[-1]) is not recipe:
                seconds += (source.passes + 1) * avoidable.arithmetic_seconds
            # What backward keeps is soon freed, so that it never gets far if it fits the device at all.
            is_brief = is_in_backward and source.size_bytes <= speeds.resident_bytes
            rate = speeds.first_tier_bytes_per_second if is_brief else speeds.tier_bytes_per_second
            seconds *= 1 if is_in_backward else _FORWARD_WEIGHT
            gains[source] = seconds * rate / (2 * source.size_bytes)
    if (most := max(gains.values(), default=0)) <= 1:
        return None
    # Of those that gain about as much, the earliest serves the most readers.
    earliest = next(each for each in reversed(gains) if gains[each] >= 0.9 * most)
    # A later one may serve the same and let go of more, as a residual stream does beside what is added to it.
    alike = [each for each in _up_to_fork(earliest, made_by) if each.may_be_kept]
    return min(reversed(alike), key=lambda each: each.size_bytes)


def _sole_reader(source: Source) -> object:
    return next(iter(source.readers)) if len(source.readers) == 1 else None


def _up_to_fork(source: Source, made_by: dict[Any, Source]) -> list[Source]:
    """Lists a source and what is made from it in a chain, for as long as only one recipe reads each."""
    path = [source]
    while following := made_by.get(_sole_reader(path[-1])):
        path.append(following)
    return path


def narrowest(recipe: SlicedCall) -> Source | None:
    """Returns the source that best shortens a chain: a small one, with much before it and much after it."""
    depths: dict[SlicedCall, int] = {}
    depth = recipe.depth(depths)
    sources = (operand.source for each in depths for operand in each.operands)
    merits = {
        each: min(depths[each.recipe], depth - depths[each.recipe]) / each.size_bytes
        for each in sources
        if each.recipe and each.may_be_kept
    }
    return max(merits, key=merits.__getitem__, default=None)
