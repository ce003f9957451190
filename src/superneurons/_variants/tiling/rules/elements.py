"""Slices ops that work element by element: arithmetic, casts, optimizers' updates and dropout."""

import torch
from torch import Tensor

from superneurons._base import torch_private as private
from superneurons._base.storages import Layout
from superneurons._ops.op import Op
from superneurons._variants.tiling import arrangements, boxes
from superneurons._variants.tiling.calls import RoundingRisk, SlicedCall, SlicedOperand, SlicedResult
from superneurons._variants.tiling.rules.arguments import NamedCall, Rule, contiguous_like, result_like

_FUSED_GRAIN_ITEMS = 64
"""A fused optimizer splits its work at cache lines, and so leaves a tail only at the very end."""
_MOVES = frozenset({"_to_copy", "clone", "copy", "fill", "zero", "masked_fill", "where"})
_UNTAGGED = frozenset(
    {
        "native_dropout_backward",
        "leaky_relu_backward",
        "hardtanh_backward",
        "hardswish",
        "hardswish_backward",
        "elu_backward",
        "softplus_backward",
        "mish_backward",
        "gelu",
        "gelu_backward",
        "silu_backward",
        "hardsigmoid_backward",
        "_prelu_kernel",
        "_prelu_kernel_backward",
    }
)
"""These are sliced as pointwise ops are, whatever their tags say. That doesn't let them be replayed."""
ACTIVATIONS = _UNTAGGED | {"relu", "relu_", "threshold_backward", "silu", "sigmoid", "leaky_relu", "pow"}
_LISTWISE_REDUCTIONS = ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm", "_amp_foreach")
_CHOOSING_BY_STRIDES = ("gelu", "gelu_backward")
"""A CPU gives contiguous tensors to another library, and a slice may be contiguous when the whole isn't."""


def rule_for(op: Op) -> Rule | None:
    # PyTorch tags `equal` as element-wise, but it gives one truth value.
    if op.is_random or op.name == "equal" or op.name.startswith(_LISTWISE_REDUCTIONS):
        return None
    if op.name.startswith("_fused_") and op.is_listwise:
        return _fused_update
    is_covered = op.is_listwise or op.is_pointwise or op.family in _MOVES or op.family in _UNTAGGED
    return element_wise if is_covered else None


def broadcast(shape: torch.Size, tensor: Tensor) -> SlicedOperand:
    first = len(shape) - tensor.dim()
    return SlicedOperand.of(
        tensor, [dim if size == shape[dim] else None for dim, size in enumerate(tensor.shape, first)]
    )


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Says whether two tensors may share memory, other than element for element."""
    layouts = Layout.of(first), Layout.of(second)
    if private.storage_identity(first) != private.storage_identity(second) or layouts[0] == layouts[1]:
        return False
    starts = [each.offset * each.dtype.itemsize for each in layouts]
    return max(starts) < min((each.offset + boxes.span_items(each)) * each.dtype.itemsize for each in layouts)


def _has_long_lists(call: NamedCall) -> bool:
    return any(type(item) is list and len(item) > 1 for item in call.named.values())


def element_wise(call: NamedCall) -> SlicedCall | None:
    op, tensors = call.op, call.tensors
    if not tensors or _has_long_lists(call):
        return None
    shape = torch.broadcast_tensors(*tensors)[0].shape
    if any(
        each.shape != shape or Layout.of(each) != boxes.distinct(Layout.of(each)) for each in call.written
    ):
        return None
    # Slices that are written in turn mustn't change what a later one reads.
    if any(_overlap(each, other) for each in call.written for other in tensors):
        return None
    risk = RoundingRisk.NONE if op.family in _MOVES else RoundingRisk.POSITION
    recipe = call.recipe(shape, risk, lambda _, tensor: broadcast(shape, tensor))
    if op.family in _CHOOSING_BY_STRIDES and tensors[0].is_cpu:
        if not all(each.shape == shape and each.is_contiguous() for each in tensors):
            recipe.risk = RoundingRisk.CERTAIN
        recipe.arrange = arrangements.contiguous
    if not call.written:
        recipe.results = [None if each is None else result_like(each, shape) for each in call.probe()]
    return recipe


def _log_sigmoid(call: NamedCall) -> SlicedCall | None:
    """Slices it or its backward. Only a CPU keeps a number for each element in the buffer between them."""
    tensor, buffer = call.named["self"], call.named.get("buffer")
    if buffer is not None:
        call.tensors = [each for each in call.tensors if each is not buffer or each.numel()]
        return element_wise(call)
    if (recipe := element_wise(call)) and (sample := call.probe()[1]) is not None and not sample.numel():
        recipe.results[1], recipe.finish = None, lambda result, _: [result, tensor.new_empty(0)]
    return recipe


def _flat(tensor: Tensor) -> SlicedOperand:
    return SlicedOperand.of(tensor.as_strided((tensor.numel(),), (1,)))


def _fused_update(call: NamedCall) -> SlicedCall | None:
    steps = call.named.get("state_steps", ())
    tensors = [each for each in call.tensors if all(each is not step for step in steps)]
    if (
        not tensors
        or _has_long_lists(call)
        or not all(each.shape == tensors[0].shape and each.is_contiguous() for each in tensors)
    ):
        return None
    recipe = call.recipe(
        [tensors[0].numel()],
        RoundingRisk.ALIGNMENT,
        lambda name, tensor: SlicedOperand.whole(tensor) if name == "state_steps" else _flat(tensor),
    )
    recipe.grain, recipe.may_defer = _FUSED_GRAIN_ITEMS, False
    return recipe


def _random(call: NamedCall) -> SlicedCall | None:
    """Draws numbers slice after slice, and so at once and only once."""
    (tensor,), named = call.tensors, call.named
    if not boxes.is_dense(Layout.of(tensor)) or named.get("generator") or named.get("train") is False:
        return None
    recipe = call.recipe([tensor.numel()], RoundingRisk.SEQUENCE, lambda _, tensor: _flat(tensor))
    recipe.grain, recipe.may_defer = 64, False
    if tensor.is_cuda:
        # Each of a full grid's threads draws up to eight numbers in each turn.
        gpu = torch.cuda.get_device_properties(tensor.device)
        recipe.grain = 8 * gpu.multi_processor_count * gpu.max_threads_per_multi_processor
    if not call.written:
        shape, strides = tensor.shape, tensor.stride()
        recipe.results = [
            result_like(contiguous_like(tensor, each), recipe.extent) for each in (None, torch.bool)
        ]
        recipe.finish = lambda *flat: [each.as_strided(shape, strides) for each in flat]
    return recipe


def _filled(call: NamedCall) -> SlicedCall | None:
    """Slices a tensor that has one number everywhere. In backward it begins a chain."""
    if "size" not in call.named:
        shape, sample = call.named["self"].shape, call.sample()
    elif private.running_backward_node() is not None:
        shape, sample = call.named["size"], call.sample(size=[])
    else:
        return None  # The program asks for these to write to them.
    number = sample.new_zeros(()) if call.op.is_blank else sample.as_strided((), ())
    return _everywhere(call, number, result_like(sample, shape))


def _everywhere(call: NamedCall, number: Tensor, result: SlicedResult) -> SlicedCall:
    return call.own_recipe(
        lambda box, number: number.expand(boxes.shape_of(box)),
        result.layout.shape,
        SlicedOperand.whole(number),
        risk=RoundingRisk.NONE,
        takes_box=True,
        results=[result],
    )


def _gradient_of_base(call: NamedCall) -> SlicedCall | None:
    """Slices the buffer that backward makes after a write to a view, such as an instance norm gives."""
    if private.running_backward_node() != "torch::autograd::CopySlices":
        return None
    like, shape, strides = call.named["self"], tuple(call.named["size"]), tuple(call.named["stride"])
    layout = Layout(call.named.get("dtype") or like.dtype, shape, strides, 0, False, False)
    result = SlicedResult(layout, like.device, tuple(range(len(shape))))
    return (
        _everywhere(call, like.new_zeros((), dtype=layout.dtype), result) if boxes.is_dense(layout) else None
    )


RULES: dict[str, Rule] = {
    **dict.fromkeys(("zeros", "new_zeros", "zeros_like", "ones_like", "full_like", "empty_like"), _filled),
    **dict.fromkeys(("native_dropout", "bernoulli_"), _random),
    **dict.fromkeys(("log_sigmoid_forward", "log_sigmoid_backward"), _log_sigmoid),
    "new_empty_strided": _gradient_of_base,
}
