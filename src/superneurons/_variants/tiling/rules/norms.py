"""Slices batch, instance and group norms in two passes: one for the sums, and one that scales and shifts.

A batch norm is taken as a group norm of one sample, whose groups are single channels.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from superneurons._variants.tiling.calls import SlicedCall, SlicedOperand
from superneurons._variants.tiling.rules import elements
from superneurons._variants.tiling.rules.arguments import (
    NamedCall,
    Rule,
    contiguous_like,
    image_like,
    result_like,
)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@dataclass(frozen=True)
class _Norm:
    """Describes a norm's call. Its statistics are float64, by sample, by group and within the groups."""

    call: NamedCall
    tensor: Tensor
    samples: int
    groups: int
    dims: list[int]
    """The sums are over these."""

    @staticmethod
    def of(call: NamedCall) -> "_Norm":
        tensor = call.named["input"]
        space = list(range(2, tensor.dim()))
        if "group" not in call.named:
            return _Norm(call, tensor, 1, tensor.shape[1], [0, *space])
        if not space or tuple(tensor.shape[:2]) != (call.named["N"], call.named["C"]):
            raise ValueError("It has no dimensions of space.")
        return _Norm(call, tensor, len(tensor), call.named["group"], space)

    @property
    def count(self) -> int:
        return self.tensor.numel() // (self.samples * self.groups)

    def grouped(self, tensor: Tensor | None, otherwise: float = 1) -> Tensor:
        """Arranges numbers that go by channel or by group, for each sample or for all."""
        if tensor is None:
            return self.tensor.new_full((1, 1, 1), otherwise, dtype=torch.float64)
        return tensor.double().reshape(1 if tensor.dim() == 1 else len(tensor), self.groups, -1)

    def first_pass(self, kernel: Any, *tensors: Tensor, **fields: Any) -> SlicedCall:
        axes = (None if 0 in self.dims else 0, 1)
        sums = result_like(
            contiguous_like(self.tensor, torch.float64), (self.samples, self.tensor.shape[1]), axes
        )
        operands = map(SlicedOperand.of, tensors)
        return self.call.own_recipe(
            kernel, self.tensor.shape, *operands, results=[sums, sums], may_defer=False, **fields
        )

    def second_pass(self, terms: list[tuple[Tensor, Tensor]], shift: Tensor) -> SlicedCall:
        """Records the sum of tensors times factors for each channel, and of a shift."""
        shape, dtype = self.tensor.shape, self.tensor.dtype

        def by_channel(numbers: Tensor) -> SlicedOperand:
            spread = numbers.expand(self.samples, self.groups, shape[1] // self.groups).to(_wide(dtype))
            return elements.broadcast(
                shape, spread.reshape(self.samples, -1, *[1] * (len(shape) - 2)).clone()
            )

        def combine(total: Tensor, tensors: list[Tensor], factors: list[Tensor]) -> Tensor:
            total = torch.addcmul(total, tensors[0], factors[0])
            for tensor, factor in zip(tensors[1:], factors[1:], strict=True):
                total.addcmul_(tensor, factor)
            return total.to(dtype)

        tensors, factors = (
            [SlicedOperand.of(each) for each, _ in terms],
            [by_channel(each) for _, each in terms],
        )
        results = [result_like(image_like(self.tensor), shape)]
        return self.call.own_recipe(combine, shape, by_channel(shift), tensors, factors, results=results)


def _forward(call: NamedCall) -> SlicedCall | None:
    norm, named = _Norm.of(call), call.named
    tensor, weight, bias, dims = norm.tensor, named["weight"], named["bias"], norm.dims
    running = named.get("running_mean"), named.get("running_var")
    epsilon, is_group_norm = named["eps" if "eps" in named else "epsilon"], "group" in named
    parameter = next(each for each in (weight, running[0], tensor) if each is not None)
    dtype = parameter.dtype if is_group_norm or tensor.is_cpu else _wide(tensor.dtype)
    is_training = named.get("training", True)

    def add_up(piece: Tensor) -> tuple[Tensor, Tensor]:
        piece = piece.to(_wide(piece.dtype))
        mean = piece.mean(dims, keepdim=True)
        squares, count = (piece - mean).square_().sum(dims, keepdim=True), piece.numel() // mean.numel()
        mean = mean.double().flatten(1)
        return count * mean, squares.double().flatten(1) + count * mean.square()

    def finish(sums: Tensor | None = None, squares: Tensor | None = None) -> list[Any]:
        mean, variance = map(norm.grouped, (sums, squares) if is_training else running)
        if is_training:
            mean = mean.sum(2, keepdim=True) / norm.count
            variance = (variance.sum(2, keepdim=True) / norm.count - mean.square()).clamp_(min=0)
        inverse = (variance + epsilon).rsqrt()
        scale = inverse * norm.grouped(weight)
        saved = [each.to(dtype).view((norm.samples, -1) if is_group_norm else -1) for each in (mean, inverse)]
        if not is_training and (tensor.is_cpu or "cudnn" in call.op.name):
            saved = [each.new_empty(0) for each in saved]
        results = [norm.second_pass([(tensor, scale)], norm.grouped(bias, 0) - mean * scale), *saved]
        results += [tensor.new_empty(0, dtype=torch.uint8)] * ("cudnn" in call.op.name)
        if is_training and running[0] is not None and running[1] is not None:
            unbiased = variance * norm.count / max(norm.count - 1, 1)
            news = [each.flatten().to(running[0].dtype) for each in (mean, unbiased)]
            for old, new in zip(running, news, strict=True):
                old.lerp_(new, named.get("momentum", named.get("exponential_average_factor")))  # type: ignore[union-attr]
        return results

    if is_training:
        return norm.first_pass(add_up, tensor, finish=finish, finish_reads=(weight, bias, *running))
    return call.own_recipe(tuple, tensor.shape, finish=finish, finish_reads=(weight, bias, *running))


def _backward(call: NamedCall) -> SlicedCall | None:
    norm, named = _Norm.of(call), call.named
    tensor, weight, dims = norm.tensor, named["weight"], norm.dims
    gradient = named["grad_out" if "grad_out" in named else "grad_output"]
    is_training, wanted = named.get("train", True), named.get("output_mask", [True] * 3)
    saved = [
        named[name] for name in ("mean", "rstd", "save_mean", "save_invstd", "save_var") if name in named
    ]
    if not is_training:
        saved = [named["running_mean"], named["running_var"]]

    def add_up(gradient: Tensor, piece: Tensor) -> list[Tensor]:
        gradient = gradient.to(_wide(gradient.dtype))
        return [each.sum(dims, keepdim=True).double().flatten(1) for each in (gradient, gradient * piece)]

    def finish(sums: Tensor, products: Tensor) -> list[Any]:
        (mean, inverse), scale = map(norm.grouped, saved), norm.grouped(weight)
        if not is_training:
            inverse = (inverse + named["eps"]).rsqrt()
        sums = norm.grouped(sums)
        products = (norm.grouped(products) - mean * sums) * inverse
        terms, shift = [(gradient, inverse * scale)], torch.zeros_like(mean)
        if is_training:
            slope = -inverse.square() * (scale * products).sum(2, keepdim=True) / norm.count
            shift = -inverse * (scale * sums).sum(2, keepdim=True) / norm.count - slope * mean
            terms.append((tensor, slope))
        dtype = (tensor if weight is None else weight).dtype
        results = [
            norm.second_pass(terms, shift),
            *(each.sum(0).flatten().to(dtype) for each in (products, sums)),
        ]
        return [result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True)]

    return norm.first_pass(add_up, gradient, tensor, finish=finish, finish_reads=(weight, *saved))


_NAMES = ("native_group_norm", "native_batch_norm", "cudnn_batch_norm")
RULES: dict[str, Rule] = {
    **dict.fromkeys(_NAMES, _forward),
    **{f"{name}_backward": _backward for name in _NAMES},
}
