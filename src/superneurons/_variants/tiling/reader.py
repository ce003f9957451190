"""Makes one slice of a recipe's results, from its sources and through the recipes that it reads."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from superneurons._base.storages import Layout
from superneurons._variants.tiling import boxes
from superneurons._variants.tiling.boxes import Box
from superneurons._variants.tiling.calls import Parts, Pieces, SlicedCall, SlicedOperand, Source
from superneurons._variants.tiling.stored import StoredBoxes


class Walk(ABC):
    """Works out which box of each recipe in a chain one slice needs. What several read is made only once."""

    def __init__(self, readings: Counter[SlicedCall], slice_bytes: int) -> None:
        self._unread, self._slice_bytes = readings.copy(), slice_bytes
        self._made: dict[SlicedCall, tuple[Box, Any]] = {}

    @abstractmethod
    def _call(self, recipe: SlicedCall, box: Box, pieces: list[Any]) -> Any: ...

    @abstractmethod
    def _read_stored(self, operand: SlicedOperand, view: Layout) -> Any: ...

    @abstractmethod
    def _view(
        self, source: Source, made: tuple[Box, Any], wanted: Box, view: Layout, *, wraps: bool
    ) -> Any: ...

    @abstractmethod
    def _join(self, pieces: list[Any], dim: int) -> Any: ...

    def make(self, recipe: SlicedCall, box: Box) -> Any:
        return self._call(
            recipe, box, [self._read(operand, operand.part(box)) for operand in recipe.operands]
        )

    def _make_for(self, source: Source, box: Box) -> Any:
        assert source.recipe
        return self.make(source.recipe, box)

    def _read(self, operand: SlicedOperand, view: Layout) -> Any:
        if not (recipe := operand.source.recipe):
            return self._read_stored(operand, view)
        self._unread[recipe] -= 1
        piece = self._read_stored(operand, view) if 0 in view.shape else self._read_made(operand.source, view)
        if self._unread[recipe] <= 0:
            self._made.pop(recipe, None)
        return piece

    def _read_made(self, source: Source, view: Layout) -> Any:
        recipe, result = source.recipe, source.result
        assert recipe
        wanted, wraps = boxes.bounding_box(view, result.layout)
        wanted_bytes = math.prod(map(len, wanted)) * view.dtype.itemsize
        if wanted_bytes > max(2 * view.distinct_bytes, self._slice_bytes // 2):
            # Parts that lie far apart are made one at a time, without all that lies between them.
            dim = next(dim for dim in boxes.order_of(view.shape, view.strides) if view.shape[dim] > 1)
            whole, middle = boxes.box_of(view.shape), view.shape[dim] // 2
            halves = (
                (*whole[:dim], span, *whole[dim + 1 :]) for span in (whole[dim][:middle], whole[dim][middle:])
            )
            return self._join([self._read_made(source, boxes.part(view, half)) for half in halves], dim)
        box, made = recipe.box_for(result, wanted), self._made.get(recipe)
        if not made or not boxes.contains(made[0], box):
            made = self._made[recipe] = box, self._make_for(source, box)
        return self._view(source, made, wanted, view, wraps=wraps)


class Reader(Walk):
    def __init__(self, stored: StoredBoxes, readings: Counter[SlicedCall], slice_bytes: int) -> None:
        super().__init__(readings, slice_bytes)
        self._stored = stored

    def _call(self, recipe: SlicedCall, box: Box, pieces: Pieces) -> Parts:
        for at, operand in enumerate(recipe.operands):
            # A kernel may return its operand, so what another recipe made could be anybody's.
            if operand.is_written and recipe.results:
                pieces[at] = pieces[at].clone()
        return recipe.call(box, pieces)

    def _read_stored(self, operand: SlicedOperand, view: Layout) -> Tensor:
        if operand.source.storage is None or 0 in view.shape:
            return torch.empty(view.shape, dtype=view.dtype, device=operand.device)
        return self._stored.read(operand.source.storage, view)

    def _view(
        self, source: Source, made: tuple[Box, Parts], wanted: Box, view: Layout, *, wraps: bool
    ) -> Tensor:
        result, part = source.result, made[1][source.index]
        assert part is not None
        piece = boxes.crop(part, wanted, result.box(made[0]))
        return boxes.view_within(piece, wanted, view, result.layout, wraps=wraps)

    def _join(self, pieces: Pieces, dim: int) -> Tensor:
        return torch.cat(pieces, dim)
