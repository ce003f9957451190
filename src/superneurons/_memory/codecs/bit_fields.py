"""Stores integers in any number of bits each, up to 16, with a few element-wise ops.

A code is cut into fields of 8, 4, 2 and 1 bits. A narrow field of all the codes is folded in half until it
fills its bytes. The number of codes has to be a multiple of eight.
"""

from collections.abc import Iterator

import torch
from torch import Tensor


def _fields(bits: int, count: int) -> Iterator[tuple[int, int, slice]]:
    """Yields each field's lowest bit, its width, and the bytes that hold it."""
    lowest = 0
    while lowest < bits:
        width = min(1 << (bits - lowest).bit_length() - 1, 8)
        yield lowest, width, slice(lowest * count // 8, (lowest + width) * count // 8)
        lowest += width


def write_codes(codes: Tensor, bits: int, into: Tensor) -> None:
    """Writes the lowest `bits` of each code."""
    for lowest, width, place in _fields(bits, len(codes)):
        field = (codes >> lowest if lowest else codes).to(torch.uint8) & (1 << width) - 1
        filled = width
        while filled < 8:
            first, second = field.chunk(2)
            field = first.add_(second, alpha=1 << filled)
            filled *= 2
        into[place].copy_(field)


def read_codes(data: Tensor, bits: int, into: Tensor) -> Tensor:
    for lowest, width, place in _fields(bits, len(into)):
        field, filled = data[place], 8
        while filled > width:
            filled //= 2
            field = torch.cat([field & (1 << filled) - 1, field >> filled])
        if lowest:
            into.add_(field, alpha=1 << lowest)
        else:
            into.copy_(field)
    return into
