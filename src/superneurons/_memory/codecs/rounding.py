"""Rounds floats to a few bits each, at random and without bias, within a bound on the error.

Each block of neighbours in memory has an even grid from its smallest magnitude above zero to its largest.
An element becomes a sign and one of the two grid points around it, the nearer one more often. Zero, both
infinities and NaN have codes of their own, so they survive, and nothing else turns into one of them.

No op here reads a value back to the host, so a GPU never has to be waited for.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor, UntypedStorage

from superneurons._base.storages import as_bytes, unobserved
from superneurons._memory.codecs.base import Allocate
from superneurons._memory.codecs.bit_fields import read_codes, write_codes

BLOCK_ITEMS = 64
WIDTHS = (3, 4, 5, 6, 8, 12, 16)
"""In bits. With fewer than three, the special values would leave no two grid points."""
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_LARGEST_SHARE = 0.8
"""Of a tensor's size. A code that saves less isn't worth its error."""
_ARITHMETIC_ERRORS = 8
"""How many units in the last place encoding and decoding may lose between them."""
_BUFFERS = 3
"""Of the working type and of a piece's length."""
_TEMPORARY_BYTES_PER_ITEM = 4
_HASH_FACTOR = 20251
"""It is odd, and near 2 ** 15 over the golden ratio, which sends close numbers far apart."""


@dataclass(frozen=True, slots=True)
class Rounding:
    widths: ClassVar[tuple[int, ...]] = WIDTHS
    dtypes: ClassVar[tuple[torch.dtype, ...]] = FLOATS
    _ends_per_block: ClassVar[int] = 2

    dtype: torch.dtype
    bits: int
    piece_blocks: int = 2048
    """It works on so many blocks at a time, which bounds its temporaries."""
    seed: int = 0

    @classmethod
    @cache
    def widths_within(cls, tolerance: float, dtype: torch.dtype) -> tuple[int, ...]:
        """Returns the widths that keep the tolerance and save memory, narrowest first."""
        if dtype not in cls.dtypes:
            return ()
        block_bytes = BLOCK_ITEMS * dtype.itemsize
        return tuple(
            bits
            for bits in cls.widths
            if (codec := cls(dtype, bits)).error_bound <= tolerance
            and codec.encoded_bytes(block_bytes) <= _LARGEST_SHARE * block_bytes
        )

    @property
    def error_bound(self) -> float:
        arithmetic = _ARITHMETIC_ERRORS * torch.finfo(self._working_type).eps
        narrowing = torch.finfo(self.dtype).eps / 2 if self._is_narrow else 0
        # Neighbouring grid points have one sign, so they are never further apart than the larger is from 0.
        return min((1 - 0.5 / self._noise_levels) / self._intervals + arithmetic + narrowing, 1)

    def encoded_bytes(self, size_bytes: int) -> int:
        ends_bytes = self._ends_per_block * self.dtype.itemsize
        return self._blocks(size_bytes) * (ends_bytes + BLOCK_ITEMS * self.bits // 8)

    def workspace_bytes(self, size_bytes: int) -> int:
        items = min(self._blocks(size_bytes), self.piece_blocks) * BLOCK_ITEMS
        return items * (_BUFFERS * self._working_type.itemsize + _TEMPORARY_BYTES_PER_ITEM)

    def piece_count(self, size_bytes: int) -> int:
        return math.ceil(self._blocks(size_bytes) / self.piece_blocks)

    def encode(self, storage: UntypedStorage, allocate: Allocate) -> UntypedStorage:
        size_bytes = storage.nbytes()
        encoded, scratch = allocate(self.encoded_bytes(size_bytes)), self._scratch(size_bytes, allocate)
        with unobserved():
            generator = torch.Generator(storage.device).manual_seed(self.seed)
            columns = self._draw((BLOCK_ITEMS,), generator).add_(0.5 / self._noise_levels)
            for items, ends, codes, buffers in self._pieces(storage, encoded, scratch):
                blocks = _padded(items).view(-1, BLOCK_ITEMS)
                positions = self._positions(blocks, ends, buffers)
                # A number for each block plus one for each column is uniform, and independent for any two
                # elements. That is all that a gradient's mean and variance depend on, and it takes few draws.
                rows = self._draw((len(blocks), 1), generator).add_(self._hash(positions))
                noise = torch.add(rows, columns, out=buffers[1]).frac_()
                self._write(blocks, positions.add_(noise), codes, buffers[1])
        return encoded

    def decode(self, encoded: UntypedStorage, size_bytes: int, allocate: Allocate) -> UntypedStorage:
        storage, scratch = allocate(size_bytes), self._scratch(size_bytes, allocate)
        with unobserved():
            sign_of, share_of = self._tables(storage.device)
            for items, ends, codes, (signs, shares, spare) in self._pieces(storage, encoded, scratch):
                indices = read_codes(codes, self.bits, spare.view(-1).view(torch.int32)[: spare.numel()])
                torch.index_select(sign_of, 0, indices, out=signs.view(-1))
                torch.index_select(share_of, 0, indices, out=shares.view(-1))
                low, span = self._grid(ends)
                if len(items) % BLOCK_ITEMS:
                    items.copy_(signs.mul_(low).addcmul_(shares, span).view(-1)[: len(items)])
                else:
                    torch.addcmul(signs.mul_(low), shares, span, out=items.view(-1, BLOCK_ITEMS))
        return storage

    # The format

    @property
    def _is_narrow(self) -> bool:
        return self.dtype.itemsize < 4

    @property
    def _working_type(self) -> torch.dtype:
        return torch.float32 if self._is_narrow else self.dtype

    @property
    def _nan_code(self) -> int:
        """Codes are signed. The lowest is NaN, and the next and the highest are the infinities."""
        return -(1 << self.bits - 1)

    @property
    def _intervals(self) -> int:
        return -self._nan_code - 3

    @property
    def _noise_levels(self) -> int:
        """Returns a number of levels so small that noise and a code add up exactly in float32."""
        return 1 << min(15, 24 - self.bits)

    def _blocks(self, size_bytes: int) -> int:
        return math.ceil(size_bytes // self.dtype.itemsize / BLOCK_ITEMS)

    def _scratch(self, size_bytes: int, allocate: Allocate) -> UntypedStorage:
        items = min(self._blocks(size_bytes), self.piece_blocks) * BLOCK_ITEMS
        return allocate(_BUFFERS * items * self._working_type.itemsize)

    def _pieces(
        self, storage: UntypedStorage, encoded: UntypedStorage, scratch: UntypedStorage
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, tuple[Tensor, ...]]]:
        """Yields each piece's elements, grids' ends, codes and buffers. A partial block comes alone."""
        items, blocks = as_bytes(storage).view(self.dtype), self._blocks(storage.nbytes())
        data, ends_bytes = as_bytes(encoded), self._ends_per_block * blocks * self.dtype.itemsize
        ends = data[:ends_bytes].view(self.dtype).view(self._ends_per_block, blocks, 1)
        codes = data[ends_bytes:].view(blocks, -1)
        buffers = as_bytes(scratch).view(self._working_type).view(_BUFFERS, -1, BLOCK_ITEMS)
        whole = len(items) // BLOCK_ITEMS
        starts = [*range(0, whole, self.piece_blocks), *range(whole, blocks)]
        for start, stop in zip(starts, [*starts[1:], blocks], strict=True):
            yield (
                items[start * BLOCK_ITEMS : stop * BLOCK_ITEMS],
                ends[:, start:stop],
                codes[start:stop].view(-1),
                buffers[:, : stop - start].unbind(),
            )

    def _grid(self, ends: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each grid. Its span is a hair short, so that the last point can't round up to infinity."""
        low, high = ends.to(self._working_type)
        return low, (high - low).mul_(1 - 2 * torch.finfo(self._working_type).eps)

    def _tables(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns, by code, what the grid's start is multiplied by, and what its span is."""
        top = -self._nan_code
        codes = torch.arange(-top, top, dtype=self._working_type, device=device)
        signs = codes.sign()
        shares = (codes - signs).mul_(1 / self._intervals)
        for place, special in ((0, math.nan), (1, -math.inf), (-1, math.inf)):
            signs[place].fill_(special)
            shares[place].zero_()
        return signs.roll(top), shares.roll(top)

    # Encoding

    def _draw(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        levels, dtype = self._noise_levels, self._working_type
        return (
            torch.randint(levels, shape, generator=generator, dtype=dtype, device=generator.device) / levels
        )

    def _hash(self, positions: Tensor) -> Tensor:
        """Gives each block a shift of its noise, so that other numbers get other noise from the same seed."""
        sums, mask = positions.sum(1, keepdim=True), self._noise_levels - 1
        bits = sums.view(torch.int32 if sums.itemsize == 4 else torch.int64)
        return bits.bitwise_and_(mask).mul_(_HASH_FACTOR).bitwise_and_(mask).to(sums.dtype).div_(mask + 1)

    def _positions(self, blocks: Tensor, ends: Tensor, buffers: tuple[Tensor, ...]) -> Tensor:
        """Fills `ends`, and says in the first buffer how many intervals up its grid each magnitude lies."""
        magnitudes, finite, _ = buffers
        torch.abs(magnitudes.copy_(blocks) if self._is_narrow else blocks, out=magnitudes)
        high = torch.nan_to_num(magnitudes, 0, 0, out=finite).amax(1, keepdim=True)
        # A block of nothing but special values still needs a start above zero to multiply infinity by.
        low = torch.threshold_(finite, 0, math.inf).amin(1, keepdim=True).nan_to_num_(posinf=1)
        ends[0].copy_(low)
        ends[1].copy_(torch.maximum(low, high, out=high))
        span = torch.threshold_(high.sub_(low), 0, 1)
        if not self._is_narrow:
            return magnitudes.sub_(low).div_(span).clamp_min_(0).mul_(self._intervals)
        steps = torch.sub(magnitudes, low, out=finite).div_(span).mul_(self._intervals)
        return self._between_narrow_points(magnitudes, steps, ends, buffers[2])

    def _between_narrow_points(
        self, magnitudes: Tensor, steps: Tensor, ends: Tensor, spare: Tensor
    ) -> Tensor:
        """Corrects the odds for a 16-bit type, which moves each grid point as it is decoded."""
        low, span = self._grid(ends)
        steps.floor_().clamp_(0, self._intervals - 1)
        below, above = torch.empty((2, *steps.shape), dtype=self.dtype, device=steps.device)
        torch.addcmul(low, torch.mul(steps, 1 / self._intervals, out=spare), span, out=below)
        torch.addcmul(low, torch.add(steps, 1, out=spare).mul_(1 / self._intervals), span, out=above)
        widths = torch.threshold_(spare.copy_(above).sub_(below), 0, 1)
        return magnitudes.sub_(below).div_(widths).clamp_min_(0).add_(steps)

    def _write(self, blocks: Tensor, positions: Tensor, codes: Tensor, spare: Tensor) -> None:
        signs = torch.sign(spare.copy_(blocks) if self._is_narrow else blocks, out=spare)
        nan = self._nan_code
        signed = signs.addcmul_(signs, positions).nan_to_num_(nan, -nan - 1, nan + 1)
        # The cast drops the fraction, which the noise has made a fair way to round.
        write_codes(signed.view(-1).to(torch.int8 if self.bits <= 8 else torch.int16), self.bits, codes)


def _padded(items: Tensor) -> Tensor:
    missing = -len(items) % BLOCK_ITEMS
    return torch.cat([items, items.new_zeros(missing)]) if missing else items
