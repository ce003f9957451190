"""Rounds float32 numbers so that x, 1 - x and 1 + x all keep a small relative error.

The backward of sigmoid multiplies by p(1 - p), and that of tanh by (1 - t)(1 + t). Rounded like this, each
element of their gradient has a small relative error too, however a later `log` or quotient has scaled it.

The grid is that of a float with a short mantissa, and is the same for all blocks. A magnitude between a half
and 1 is kept as its distance from 1, which float32 holds exactly both before and after it is rounded.
"""

import math

import torch
from torch import Tensor, UntypedStorage

from superneurons._base.storages import unobserved
from superneurons._memory.codecs.base import Allocate
from superneurons._memory.codecs.bit_fields import read_codes
from superneurons._memory.codecs.rounding import Rounding

_MANTISSA_BITS, _EXPONENT_BITS = 23, 8
_LARGEST = torch.finfo(torch.float32).max


class RelativeRounding(Rounding):
    """Rounds to a sign, a bit that says whether it counts down from 1, an exponent and a mantissa."""

    __slots__ = ()
    widths = (12, 13, 14, 16)
    dtypes = (torch.float32,)
    _ends_per_block = 0

    @property
    def error_bound(self) -> float:
        return math.ldexp(1, self._dropped_bits - _MANTISSA_BITS)

    def decode(self, encoded: UntypedStorage, size_bytes: int, allocate: Allocate) -> UntypedStorage:
        storage, scratch = allocate(size_bytes), self._scratch(size_bytes, allocate)
        with unobserved():
            number_of = self._numbers(storage.device)
            for items, _, codes, buffers in self._pieces(storage, encoded, scratch):
                indices = read_codes(codes, self.bits, buffers[0].view(-1).view(torch.int32))
                torch.index_select(number_of, 0, indices[: len(items)], out=items)
        return storage

    @property
    def _dropped_bits(self) -> int:
        return _MANTISSA_BITS + _EXPONENT_BITS + 2 - self.bits

    @property
    def _points(self) -> int:
        """Counts those that go up from zero. The ones that go down from 1 come after them."""
        return 1 << self.bits - 2

    def _numbers(self, device: torch.device) -> Tensor:
        """Returns the number that each code stands for."""
        patterns = torch.arange(self._points, dtype=torch.int32, device=device) << self._dropped_bits
        points = patterns.view(self.dtype)
        zero, infinity, nan = (points.new_full((1,), each) for each in (0, math.inf, math.nan))
        positive = torch.cat([points, 1 - points[:-2], infinity])
        return torch.cat([zero, positive, nan, -positive.flip(0)])

    def _positions(self, blocks: Tensor, ends: Tensor, buffers: tuple[Tensor, ...]) -> Tensor:
        positions, magnitudes, spare = buffers
        below_one = torch.neg(torch.abs(blocks, out=magnitudes), out=spare).add_(1)
        counts_down = (below_one > 0).logical_and_(below_one < magnitudes)
        patterns = torch.where(counts_down, below_one, magnitudes, out=spare).view(torch.int32)
        # A float's bit pattern grows evenly between two grid points, so the odds are fair. The limits keep
        # a number from becoming zero or infinite.
        last = self._points - (self._points >> _EXPONENT_BITS) - 1
        positions.copy_(patterns).div_(1 << self._dropped_bits).clamp_(1, last)
        positions.add_(spare.copy_(counts_down), alpha=self._points)
        return positions.add_(torch.threshold_(magnitudes, _LARGEST, 0))  # Only infinity and NaN pass.
