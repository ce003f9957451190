"""Gives a kernel the pieces of a slice in a form in which it rounds each number as it would in the whole."""

import itertools
import math

import torch
from torch import Tensor

from superneurons._variants.tiling import boxes
from superneurons._variants.tiling.boxes import Box
from superneurons._variants.tiling.calls import Parts, Pieces, SlicedCall

GRAIN_ROWS = 16
"""Rows that are this many apart are aligned alike."""


def is_cut(recipe: SlicedCall) -> list[bool]:
    """Says for each operand whether it follows the space."""
    return [not operand.is_held for operand in recipe.operands]


def contiguous(recipe: SlicedCall, box: Box, pieces: Pieces) -> Parts:
    """Runs a kernel on contiguous pieces."""
    parts = recipe.run([each.contiguous() for each in pieces])
    return [pieces[0].copy_(parts[0])] if recipe.written and parts[0] is not None else parts


def _padded(piece: Tensor, dim: int, before: int, length: int) -> Tensor:
    if piece.shape[dim] == length:
        return piece.contiguous()
    padded = piece.new_ones([length if at == dim else size for at, size in enumerate(piece.shape)])
    padded.narrow(dim, before, piece.shape[dim]).copy_(piece)
    return padded


def _run_padded(recipe: SlicedCall, pieces: Pieces, dim: int, before: int, length: int) -> Parts:
    """Runs the kernel with other numbers around the pieces, and leaves those out of its results."""
    cut = list(zip(pieces, is_cut(recipe), strict=True))
    count = next(piece.shape[dim] for piece, follows in cut if follows)
    parts = recipe.run([_padded(piece, dim, before, length) if follows else piece for piece, follows in cut])
    return [None if part is None else part.narrow(dim, before, count) for part in parts]


def _rounded_up(count: int, unit: int, least: int) -> int:
    return -(-max(count, least) // unit) * unit


def in_whole_vectors(unit: int, least: int, recipe: SlicedCall, box: Box, pieces: Pieces) -> Parts:
    """Runs an element-wise kernel on a multiple of `unit` elements, so that none is left over."""
    shape, cut = boxes.shape_of(box), is_cut(recipe)
    first = pieces[cut.index(True)].expand(shape)
    order = boxes.order_of(shape, first.stride())
    flat = [
        each.expand(shape).permute(order).reshape(-1) if follows else each
        for each, follows in zip(pieces, cut, strict=True)
    ]
    parts = _run_padded(recipe, flat, 0, 0, _rounded_up(math.prod(shape), unit, least))
    strides = boxes.dense(first.dtype, shape, order).strides
    shaped = [None if part is None else part.as_strided(shape, strides) for part in parts]
    written = [piece for piece, operand in zip(pieces, recipe.operands, strict=True) if operand.is_written]
    return [
        piece.copy_(part) for piece, part in zip(written, shaped, strict=False) if part is not None
    ] or shaped


def _as_rows(recipe: SlicedCall, pieces: Pieces) -> Pieces:
    (dim,) = recipe.uncut
    cut = zip(pieces, is_cut(recipe), strict=True)
    return [each.movedim(dim, -1).reshape(-1, each.shape[dim]) if follows else each for each, follows in cut]


def _from_rows(recipe: SlicedCall, box: Box, parts: Parts) -> Parts:
    (dim,) = recipe.uncut
    others = [len(span) for at, span in enumerate(box) if at != dim]
    return [
        None
        if part is None or not result
        else part.reshape(*others, -1).movedim(-1, dim).reshape(boxes.shape_of(result.box(box)))
        for part, result in zip(parts, recipe.results, strict=True)
    ]


def in_rows(least: int, keeps_alignment: bool, recipe: SlicedCall, box: Box, pieces: Pieces) -> Parts:
    """Runs a kernel on a matrix of at least so many rows. On a GPU, such a number is a power of two."""
    (dim,), rows = recipe.uncut, _as_rows(recipe, pieces)
    spans = [span for at, span in enumerate(box) if at != dim]
    count = math.prod(map(len, spans))
    runs = [(0, count)]
    if keeps_alignment:
        strides = boxes.dense(
            torch.uint8, [size for at, size in enumerate(recipe.extent) if at != dim]
        ).strides
        corners = itertools.product(*spans[:-1], spans[-1][:1])
        runs = [(sum(map(int.__mul__, corner, strides)) % GRAIN_ROWS, len(spans[-1])) for corner in corners]
    made = []
    for turn, (before, length) in enumerate(runs):
        some = [
            each[turn * length : (turn + 1) * length] if follows else each
            for each, follows in zip(rows, is_cut(recipe), strict=True)
        ]
        padded = max(before + length, least)
        if least > 1 and not pieces[0].is_cpu:
            padded = 1 << (padded - 1).bit_length()
        if keeps_alignment:
            some = [each.clone() for each in some]
        made.append(_run_padded(recipe, some, 0, before, padded))
    joined = (
        made[0]
        if len(made) == 1
        else [None if each[0] is None else torch.cat(each) for each in zip(*made, strict=True)]
    )
    return _from_rows(recipe, box, joined)


def in_columns(unit: int, recipe: SlicedCall, box: Box, pieces: Pieces) -> Parts:
    """Runs a kernel down a multiple of `unit` columns."""
    (dim,) = recipe.uncut
    columns = [each.movedim(dim, 0).reshape(each.shape[dim], -1) for each in pieces]
    parts = _run_padded(recipe, columns, 1, 0, _rounded_up(columns[0].shape[1], unit, 2))
    return _from_rows(recipe, box, [None if part is None else part.t() for part in parts])
