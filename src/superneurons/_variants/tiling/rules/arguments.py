"""Gives rules a call's arguments by name, and the means to record it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from superneurons._ops.op import Arguments, Keywords, Op, tensors_in
from superneurons._variants.tiling import boxes
from superneurons._variants.tiling.calls import Axes, RoundingRisk, SlicedCall, SlicedOperand, SlicedResult


class NamedCall:
    def __init__(self, op: Op, args: Arguments, kwargs: Keywords, *, is_exact: bool) -> None:
        self.op, self.is_exact = op, is_exact
        self._positional = list(op.positions)[: len(args)]
        self.named = {**dict(zip(self._positional, args, strict=True)), **kwargs}
        self.tensors = [tensor for tensor in tensors_in(self.named.values()) if tensor.dim()]
        self.written = op.written_tensors(args, kwargs)

    def arguments(self, replace: Callable[[str, Tensor], Any], **changes: Any) -> tuple[Arguments, Keywords]:
        """Returns the arguments with these changes, and with something else in the place of each tensor."""
        named = {name: _replaced(replace, name, item) for name, item in (self.named | changes).items()}
        return tuple(named.pop(name) for name in self._positional), named

    def recipe(
        self,
        extent: Sequence[int],
        risk: RoundingRisk,
        operand_of: Callable[[str, Tensor], SlicedOperand],
        **changes: Any,
    ) -> SlicedCall:
        """Records a call of the op's own kernel. Tensors without dimensions are given to it whole."""

        def freeze(name: str, tensor: Tensor) -> SlicedOperand:
            operand = operand_of(name, tensor) if tensor.dim() else SlicedOperand.whole(tensor)
            operand.is_written = not operand.is_held and any(tensor is each for each in self.written)
            return operand

        return SlicedCall(
            *self.arguments(freeze, **changes), self.op.name, self.op.kernel, tuple(extent), risk
        )

    def own_recipe(
        self, kernel: Callable[..., Any], extent: Sequence[int], *args: Any, **fields: Any
    ) -> SlicedCall:
        """Records a call of a rule's own kernel, which rounds differently unless it has another `risk`."""
        fields.setdefault("risk", RoundingRisk.CERTAIN)
        return SlicedCall(args, {}, self.op.name, kernel, tuple(extent), **fields)

    def probe(self, number: int = 1, kept: Sequence[int] = (), **changes: Any) -> list[Tensor | None]:
        """Runs the op on tiny tensors that lie as its own do, to learn its results' types and layouts."""
        args, kwargs = self.arguments(lambda _, tensor: tiny(tensor, number, kept), **changes)
        result = self.op.kernel(*args, **kwargs)
        return [result] if isinstance(result, Tensor) else list(result)

    def sample(self, number: int = 1, kept: Sequence[int] = (), **changes: Any) -> Tensor:
        """Probes an op that has one result."""
        (sample,) = self.probe(number, kept, **changes)
        assert sample is not None
        return sample


Rule = Callable[[NamedCall], SlicedCall | None]


def _replaced(replace: Callable[[str, Tensor], Any], name: str, item: Any) -> Any:
    if type(item) is list:
        return [_replaced(replace, name, each) for each in item]
    return replace(name, item) if isinstance(item, Tensor) else item


def tiny(tensor: Tensor, number: int = 1, kept: Sequence[int] = ()) -> Tensor:
    """Shrinks each dimension to two, except those that are `kept`, which count from the end."""
    shape = [size if dim - tensor.dim() in kept else min(size, 2) for dim, size in enumerate(tensor.shape)]
    once = [size if stride else min(size, 1) for size, stride in zip(shape, tensor.stride(), strict=True)]
    strides = boxes.dense(tensor.dtype, once, boxes.order_of(tensor.shape, tensor.stride())).strides
    small = torch.empty_strided(once, strides, dtype=tensor.dtype, device=tensor.device).fill_(number)
    return small.as_strided(
        shape, [ours * bool(theirs) for ours, theirs in zip(strides, tensor.stride(), strict=True)]
    )


def result_like(
    sample: Tensor, shape: Sequence[int], axes: Axes | None = None, *, is_held: bool = False
) -> SlicedResult:
    """Describes a result that has a sample's type and order. Without `axes`, it follows the whole space."""
    order = boxes.order_of(sample.shape, sample.stride()) if sample.dim() == len(shape) else None
    axes = tuple(range(len(shape))) if axes is None else axes
    return SlicedResult(boxes.dense(sample.dtype, shape, order), sample.device, axes, is_held)


def contiguous_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Returns a sample for a contiguous result."""
    return torch.empty((), dtype=dtype or tensor.dtype, device=tensor.device)


def image_like(tensor: Tensor) -> Tensor:
    """Returns a sample of its type, which is channels-last if PyTorch takes it to be."""
    sample = torch.cat([tiny(tensor)] * 2)
    return contiguous_like(tensor) if sample.is_contiguous() else sample


def all_but(count: int, whole: Sequence[int]) -> Axes:
    return tuple(None if dim in whole else dim for dim in range(count))


def for_each_dim(sizes: Sequence[int] | int, count: int) -> list[int]:
    """Returns an argument such as a stride, which may be given once for all dimensions."""
    listed = [sizes] if isinstance(sizes, int) else list(sizes)
    return listed * count if len(listed) == 1 else listed
