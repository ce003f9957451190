"""Slices the losses that are single ops."""

import math
from typing import Any

import torch
from torch import Tensor

from superneurons._variants.tiling.boxes import Box
from superneurons._variants.tiling.calls import RoundingRisk, SlicedCall, SlicedOperand
from superneurons._variants.tiling.rules import elements
from superneurons._variants.tiling.rules.arguments import NamedCall, Rule, contiguous_like, result_like, tiny

_NONE, _MEAN = range(2)
_BY_ELEMENT = ("mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy")


def _target_axes(scores: Tensor, target: Tensor) -> list[int] | None:
    axes = [0, *range(2, scores.dim())]
    return axes if scores.dim() > 1 and [scores.shape[dim] for dim in axes] == list(target.shape) else None


def _nll_loss(call: NamedCall) -> SlicedCall | None:
    """Picks out each position's number, and has the op itself sum those in its usual order."""
    scores, target, weight, reduction, ignore_index = call.named.values()
    if not (axes := _target_axes(scores, target)) or (weight is not None and call.is_exact):
        return None
    kernel = call.op.kernel

    def pick(scores: Tensor, target: Tensor, weight: Tensor | None) -> Any:
        return kernel(scores, target, weight, _NONE, ignore_index)[0]

    def add_up(losses: Tensor) -> Any:
        total, count = kernel(losses.neg().unsqueeze(1), (target == ignore_index).long(), None, reduction, 1)
        if weight is None or reduction == _NONE:
            return total, count
        count = weight[target[target != ignore_index]].sum()
        return losses.sum() / (count if reduction == _MEAN else 1), count

    return call.own_recipe(
        pick,
        scores.shape,
        SlicedOperand.of(scores),
        SlicedOperand.of(target, axes),
        None if weight is None else SlicedOperand.whole(weight),
        risk=RoundingRisk.NONE if weight is None else RoundingRisk.CERTAIN,
        uncut=(1,),
        results=[result_like(contiguous_like(scores), target.shape, tuple(axes))],
        may_defer=False,
        finish=add_up,
        finish_reads=(target, weight),
    )


def _nll_loss_backward(call: NamedCall) -> SlicedCall | None:
    gradient, scores, target, weight, reduction, ignore_index, total_weight = call.named.values()
    if not (axes := _target_axes(scores, target)):
        return None
    kernel, classes = call.op.kernel, scores.shape[1]

    def spread(gradient: Tensor, target: Tensor, weight: Tensor | None, total_weight: Tensor) -> Any:
        # Only the shape of the scores is read.
        scores = total_weight.expand(len(target), classes, *target.shape[1:])
        return kernel(gradient, scores, target, weight, reduction, ignore_index, total_weight)

    # Over an image, the gradient lies as the scores do.
    is_image = scores.dim() > 2
    sample = torch.zeros_like(tiny(scores)) if is_image else contiguous_like(scores)
    return call.own_recipe(
        spread,
        scores.shape,
        SlicedOperand.whole(gradient) if reduction else SlicedOperand.of(gradient, axes),
        SlicedOperand.of(target, axes),
        None if weight is None else SlicedOperand.whole(weight),
        SlicedOperand.whole(total_weight),
        risk=RoundingRisk.NONE,
        uncut=(1,),
        results=[result_like(sample, scores.shape)],
    )


def _by_element(call: NamedCall) -> SlicedCall | None:
    """Slices a loss of each element, or its backward. Each slice has its share of a mean."""
    if (reduction := call.named.get("reduction", _MEAN)) == _NONE:
        return elements.element_wise(call)
    shape, sample, kernel = torch.broadcast_tensors(*call.tensors)[0].shape, call.sample(), call.op.kernel
    recipe = call.recipe(shape, RoundingRisk.CERTAIN, lambda _, each: elements.broadcast(shape, each))

    def take_share(box: Box, *args: Any, **kwargs: Any) -> Any:
        # A sum would overflow half precision, and so would a scaled gradient that isn't divided yet.
        share = math.prod(map(len, box)) / shape.numel()
        if sample.dim():
            return kernel(*args, **kwargs).mul_(share)
        return kernel(*args, **kwargs).to(torch.promote_types(sample.dtype, torch.float32)) * share

    if reduction == _MEAN:
        recipe.kernel, recipe.takes_box = take_share, True
    recipe.results = [result_like(sample, shape if sample.dim() else ())]
    return recipe


RULES: dict[str, Rule] = {
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _nll_loss),
    **dict.fromkeys(("nll_loss_backward", "nll_loss2d_backward"), _nll_loss_backward),
    **{name + end: _by_element for name in _BY_ELEMENT for end in ("", "_backward")},
    "binary_cross_entropy_with_logits": _by_element,
}
