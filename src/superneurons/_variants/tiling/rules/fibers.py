"""Slices ops that work along some dimensions, across the others: softmaxes, layer norms and reductions."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from superneurons._base.storages import Layout
from superneurons._ops import allowlist
from superneurons._variants.tiling import arrangements, boxes
from superneurons._variants.tiling.calls import Axes, RoundingRisk, SlicedCall, SlicedOperand
from superneurons._variants.tiling.rules.arguments import (
    NamedCall,
    Rule,
    all_but,
    contiguous_like,
    result_like,
)

_LONG_ROW_ITEMS = 1 << 18
_NORMS = ("native_layer_norm", "native_layer_norm_backward", "_fused_rms_norm", "_fused_rms_norm_backward")
_WEIGHTS = ("weight", "bias")


def _dims(call: NamedCall) -> list[int]:
    dims, every = call.named.get("dim"), range(call.tensors[0].dim())
    return sorted({every[dim] for dim in ([dims] if type(dims) is int else dims or every)})


def _across(
    call: NamedCall, shape: Sequence[int], dims: list[int], risk: RoundingRisk, **changes: object
) -> SlicedCall | None:
    """Records the op on boxes that have the whole of these dimensions."""
    axes = all_but(len(shape), dims)

    def operand_of(name: str, tensor: Tensor) -> SlicedOperand:
        if name in _WEIGHTS:
            return SlicedOperand.whole(tensor)
        if tensor.dim() != len(shape) or any(
            dim not in dims and size != shape[dim] for dim, size in enumerate(tensor.shape)
        ):
            raise ValueError("Its operands' shapes differ.")
        return SlicedOperand.of(tensor, axes)

    recipe = call.recipe(shape, risk, operand_of, **changes)
    recipe.uncut = tuple(dims)
    if risk in (RoundingRisk.ALIGNMENT, RoundingRisk.ROW_COUNT):
        recipe.arrange = partial(arrangements.in_rows, 1, False)
    elif risk is RoundingRisk.COLUMN:
        recipe.arrange = partial(arrangements.in_columns, 1)
    return recipe if len(dims) < len(shape) else None


def _softmax(call: NamedCall) -> SlicedCall | None:
    shape, dims = call.tensors[0].shape, _dims(call)
    if dims[0] == len(shape) - 1:
        recipe = _across(call, shape, dims, RoundingRisk.ALIGNMENT, dim=-1)
    elif math.prod(shape[dims[0] + 1 :]) > 1:
        recipe = _across(call, shape, dims, RoundingRisk.COLUMN, dim=0)
    else:
        recipe = _across(call, shape, dims, RoundingRisk.CERTAIN)
    if recipe:
        recipe.results = [result_like(call.sample(), shape)]
    return recipe


def _indexed(call: NamedCall) -> SlicedCall | None:
    shape = (call.named["index"] if call.op.name == "gather" else call.tensors[0]).shape
    recipe = _across(call, shape, _dims(call), RoundingRisk.NONE)
    if recipe and not call.written:
        recipe.results = [result_like(call.sample(0), shape)]
    return recipe


def _gated(call: NamedCall) -> SlicedCall | None:
    """Slices a GLU, which halves one dimension, or its backward."""
    tensor, is_backward = call.named["self"], "grad_output" in call.named
    dim = range(tensor.dim())[call.named.get("dim", -1)]
    shape = [size // 2 if at == dim and not is_backward else size for at, size in enumerate(tensor.shape)]
    sample = contiguous_like(tensor) if is_backward else call.sample(kept=[dim - tensor.dim()])
    if recipe := _across(call, tensor.shape, [dim], RoundingRisk.CERTAIN):
        recipe.results = [result_like(sample, shape, all_but(len(shape), [dim]))]
    return recipe


def _norm(call: NamedCall) -> SlicedCall | None:
    shape, count = call.named["input"].shape, len(call.named["normalized_shape"])
    dims = list(range(len(shape) - count, len(shape)))
    samples, is_backward = call.probe(kept=range(-count, 0)), "output_mask" in call.named
    # The gradients of its weights are sums across rows.
    sums = is_backward and any(each is not None for each in samples[1:])
    risk = RoundingRisk.CERTAIN if sums or count > 1 else RoundingRisk.ALIGNMENT
    if not (recipe := _across(call, shape, dims, risk)):
        return None
    # Its backward takes the statistics to lie as its forward has made them, whatever their strides say.
    recipe.arrange = recipe.arrange or arrangements.contiguous
    other_shape = shape[-count:] if is_backward else (*shape[:-count], *[1] * count)
    other_axes = (None,) * count if is_backward else all_but(len(shape), dims)
    recipe.results = [
        None
        if each is None
        else result_like(each, other_shape, other_axes, is_held=is_backward)
        if at
        else result_like(each, shape)
        for at, each in enumerate(samples)
    ]
    return recipe


def _reduced(call: NamedCall, dims: list[int]) -> tuple[list[int], Axes]:
    """Returns the shape and the axes of a reduction's results."""
    shape = call.tensors[0].shape
    axes = tuple(axis for axis in all_but(len(shape), dims) if axis is not None or call.named.get("keepdim"))
    return [1 if axis is None else shape[axis] for axis in axes if not isinstance(axis, tuple)], axes


def _reduction(risk: RoundingRisk, call: NamedCall, **changes: object) -> SlicedCall | None:
    if len(call.tensors) > 1 or "dim" not in call.op.positions:
        return None
    dims = _dims(call)
    if recipe := _across(call, call.tensors[0].shape, dims, risk, **changes):
        recipe.results = [
            None if each is None else result_like(each, *_reduced(call, dims)) for each in call.probe()
        ]
    return recipe


def _rounding_reduction(call: NamedCall) -> SlicedCall | None:
    tensor, dims = call.tensors[0], _dims(call)
    layout, (dim, *others) = Layout.of(tensor), dims
    is_row = (
        tensor.stride(dim) == 1
        and (boxes.is_dense(layout) or dim == tensor.dim() - 1)
        and all(layout.strides)
    )
    is_sum = call.op.name in ("sum", "mean")
    if not others and tensor.dim() > 1 and "dim" in call.op.positions:
        listed = int if type(call.named["dim"]) is int else lambda dim: [dim]
        if is_row and (call.is_exact or tensor.shape[dim] <= _LONG_ROW_ITEMS):
            return _reduction(RoundingRisk.ROW_COUNT, call, dim=listed(-1), keepdim=True)
        has_columns = tensor.is_contiguous() and math.prod(tensor.shape[dim + 1 :]) > 1
        if call.is_exact and is_sum and tensor.is_cpu and has_columns:
            return _reduction(RoundingRisk.COLUMN, call, dim=listed(0), keepdim=True)
    return _sum(call, dims) if is_sum else _reduction(RoundingRisk.CERTAIN, call)


def _sum(call: NamedCall, dims: list[int]) -> SlicedCall | None:
    """Slices a sum or a mean in any direction, and adds up the parts."""
    tensor, sample = call.tensors[0], call.sample()
    count = math.prod(tensor.shape[dim] for dim in dims) if call.op.name == "mean" else 1
    dtype, keepdim = sample.dtype, bool(call.named.get("keepdim"))
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype

    def add_up(piece: Tensor) -> Tensor:
        total = piece.sum(dims, keepdim, dtype=wide)
        return total if count == 1 else total.div_(count)

    risk = RoundingRisk.CERTAIN if dtype.is_floating_point or dtype.is_complex else RoundingRisk.NONE
    results = [result_like(sample, *_reduced(call, dims))]
    return call.own_recipe(
        add_up, tensor.shape, SlicedOperand.of(tensor), risk=risk, results=results, may_defer=False
    )


RULES: dict[str, Rule] = {
    **dict.fromkeys(allowlist.SOFTMAXES, _softmax),
    **dict.fromkeys(("gather", "scatter", "scatter_", "scatter_add", "scatter_add_"), _indexed),
    **dict.fromkeys(("glu", "glu_backward"), _gated),
    **dict.fromkeys(_NORMS, _norm),
    **dict.fromkeys(("sum", "mean", "logsumexp", "linalg_vector_norm"), _rounding_reduction),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), partial(_reduction, RoundingRisk.CERTAIN)),
    **dict.fromkeys(
        ("amax", "amin", "max", "min", "argmax", "argmin", "any", "all"),
        partial(_reduction, RoundingRisk.NONE),
    ),
}
