"""Says which ops can be sliced, and how. Each rule gives None for a call that it doesn't cover."""

import math
from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from superneurons._backends import hollow
from superneurons._base import torch_private as private
from superneurons._ops import allowlist
from superneurons._ops.op import Arguments, Keywords, Op, tensors_in
from superneurons._variants.tiling.calls import Role, RoundingRisk, SlicedCall, SlicedOperand

_LONG_ROW_ITEMS = 1 << 18
_FLAT_GRAIN_ITEMS = 64
_IMAGE_DIMS = (4, 5)
_MOVES = frozenset({"_to_copy", "clone", "copy", "fill", "zero", "masked_fill", "where"})
_LISTWISE_REDUCTIONS = ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm", "_amp_foreach")

_ROW_WISE = {
    **dict.fromkeys(allowlist.SOFTMAXES, RoundingRisk.ALIGNMENT),
    **dict.fromkeys(("sum", "mean", "logsumexp", "linalg_vector_norm"), RoundingRisk.ROW_COUNT),
    **dict.fromkeys(("amax", "amin", "max", "min", "argmax", "argmin", "any", "all"), RoundingRisk.NONE),
    **dict.fromkeys(("gather", "scatter", "scatter_add"), RoundingRisk.NONE),
}
_NORMS = ("native_layer_norm", "native_layer_norm_backward", "_fused_rms_norm", "_fused_rms_norm_backward")
_NORMS_WEIGHTS = ("weight", "bias")
_CHOOSING_BY_STRIDES = ("gelu", "gelu_backward")
"""A CPU gives contiguous tensors to another library, and a slice may be contiguous when the whole isn't."""

RowsOf = Callable[[int, int], Tensor]


class _NamedArguments:
    def __init__(self, op: Op, args: Arguments, kwargs: Keywords) -> None:
        self.op = op
        self._positional = list(op.positions)[: len(args)]
        self.named = {**dict(zip(self._positional, args, strict=True)), **kwargs}
        self.tensors = [tensor for tensor in tensors_in(self.named.values()) if tensor.dim()]
        self.written = op.written_tensors(args, kwargs)

    def recipe(
        self, leading: Any, risk: RoundingRisk, view: Callable[[Tensor], Tensor], **changes: Any
    ) -> SlicedCall:
        """Records a call of the op's own kernel. `view` shapes each sliced operand into rows."""
        frozen = {name: self._freeze(name, item, view) for name, item in (self.named | changes).items()}
        args = tuple(frozen.pop(name) for name in self._positional)
        return SlicedCall(args, frozen, self.op.name, self.op.kernel, tuple(leading), risk)

    def _freeze(self, name: str, item: Any, view: Callable[[Tensor], Tensor]) -> Any:
        if type(item) is list:
            return [self._freeze(name, each, view) for each in item]
        if not isinstance(item, Tensor):
            return item
        if not item.dim() or name in (_NORMS_WEIGHTS if self.op.name in _NORMS else ("state_steps",)):
            return SlicedOperand.of(item, Role.WHOLE)
        is_written = any(item is each for each in self.written)
        return SlicedOperand.of(view(item), Role.WRITTEN if is_written else Role.ROWS)


@cache
def may_cover(op: Op) -> bool:
    return _rule_for(op) is not None


def find_recipe(op: Op, args: Arguments, kwargs: Keywords) -> SlicedCall | None:
    call, rule = _NamedArguments(op, args, kwargs), _rule_for(op)
    is_plain = call.named.get("memory_format") in (None, torch.preserve_format, torch.contiguous_format)
    if not rule or not is_plain or call.named.get("pin_memory") or call.named.get("non_blocking"):
        return None
    if not all(each.numel() and not each.is_conj() and not each.is_neg() for each in call.tensors):
        return None
    if not all(each.dim() and each.is_contiguous() for each in call.written):
        return None
    try:
        return rule(call)
    except (RuntimeError, IndexError):
        return None  # The arguments are invalid, and the kernel will say how.


def _rule_for(op: Op) -> Callable[[_NamedArguments], SlicedCall | None] | None:
    # PyTorch tags `equal` as element-wise, but it gives one truth value.
    if op.is_random or op.fills_its_results or op.name == "equal":
        return None
    if op.is_listwise:
        return None if op.name.startswith(_LISTWISE_REDUCTIONS) else _element_wise
    if op.is_pointwise or op.family in _MOVES:
        return _element_wise
    return _row_wise if op.family in _ROW_WISE else _RULES.get(op.name)


def _is_row_major(tensor: Tensor) -> bool:
    """Says whether strides descend. If all operands' do, the result is contiguous and rows lie close."""
    # The stride of a single channel still tells a convolution that its input is channels-last.
    if tensor.dim() in _IMAGE_DIMS and any(a < b for a, b in pairwise(filter(None, tensor.stride()))):
        return False
    strides = [
        stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and stride
    ]
    return all(outer > inner for outer, inner in pairwise(strides)) and (
        tensor.stride(-1) <= 1 or tensor.shape[-1] == 1
    )


def _same_rows(tensors: list[Tensor]) -> bool:
    leading = tensors[0].shape[:-1]
    return bool(leading) and all(each.shape[:-1] == leading and _is_row_major(each) for each in tensors)


def _as_it_is(tensor: Tensor) -> Tensor:
    return tensor


# Element by element


def _element_wise(call: _NamedArguments) -> SlicedCall | None:
    op, tensors = call.op, call.tensors
    if (
        not tensors
        or not all(map(_is_row_major, tensors))
        or any(type(item) is list and len(item) > 1 for item in call.named.values())
    ):
        return None
    shape = torch.broadcast_tensors(*tensors)[0].shape
    if any(each.shape != shape for each in call.written):
        return None
    # A fused optimizer splits its work at cache lines, and so leaves a tail only at the very end.
    is_fused = op.name.startswith("_fused")
    risk = (
        RoundingRisk.NONE
        if op.family in _MOVES
        else RoundingRisk.ALIGNMENT
        if is_fused
        else RoundingRisk.POSITION
    )
    is_uniform = all(each.shape == shape and each.is_contiguous() for each in tensors)
    # Slices of a chain should end where those of its earlier ops do.
    has_rows = len(shape) > 1 and shape[-1] <= _LONG_ROW_ITEMS
    is_in_chain = any(private.storage_identity(each) in hollow.identities for each in tensors)
    if is_uniform and not (has_rows and is_in_chain):
        recipe = call.recipe([shape.numel()], risk, lambda tensor: tensor.view(-1, 1))
        recipe.shape, recipe.grain_rows = tuple(shape), _FLAT_GRAIN_ITEMS
        return recipe
    if len(shape) == 1 or is_fused or (op.family in _CHOOSING_BY_STRIDES and not is_uniform):
        return None
    return call.recipe(shape[:-1], risk, lambda tensor: tensor.expand(shape))


def _zeros(call: _NamedArguments) -> SlicedCall | None:
    *leading, row_items = call.named["size"] or [0]
    like = call.named.get("self")
    dtype = call.named.get("dtype") or (torch.get_default_dtype() if like is None else like.dtype)
    device = call.named.get("device") or ("cpu" if like is None else like.device)
    if not leading or not math.prod(leading) * row_items:
        return None
    zero = torch.zeros((), dtype=dtype, device=device)
    return SlicedCall(
        (SlicedOperand.of(zero.expand(*leading, row_items)),),
        {},
        call.op.name,
        torch.clone,
        tuple(leading),
        RoundingRisk.NONE,
    )


# Row by row


def _row_wise(call: _NamedArguments) -> SlicedCall | None:
    tensors, dims = call.tensors, call.named.get("dim")
    listed = [dims] if type(dims) is int else dims
    if not tensors or not listed or not _same_rows(tensors):
        return None
    first = tensors[0]
    wanted = sorted(dim + first.dim() * (dim < 0) for dim in listed)
    if wanted == [first.dim() - 1]:
        dim = -1 if type(dims) is int else [-1]
        return call.recipe(first.shape[:-1], _ROW_WISE[call.op.family], _as_it_is, dim=dim)
    if call.op.name != "sum" or wanted != list(range(first.dim() - 1)):
        return None
    recipe = call.recipe(first.shape[:-1], RoundingRisk.CERTAIN, _as_it_is, dim=[0])
    recipe.shape, recipe.is_summed = (
        (*[1] * len(wanted) * bool(call.named.get("keepdim")), first.shape[-1]),
        True,
    )
    return recipe


def _norm(call: _NamedArguments) -> SlicedCall | None:
    """Slices a norm, unless it makes the gradients of its weights, which are sums across rows."""
    sliced = [
        item for name, item in call.named.items() if isinstance(item, Tensor) and name not in _NORMS_WEIGHTS
    ]
    if (
        len(call.named["normalized_shape"]) != 1
        or any(call.named.get("output_mask", ())[1:])
        or not _same_rows(sliced)
    ):
        return None
    return call.recipe(sliced[0].shape[:-1], RoundingRisk.ALIGNMENT, _as_it_is)


def _nll_loss(call: _NamedArguments) -> SlicedCall | None:
    """Picks out each row's number, and has the op itself sum those in its usual order."""
    scores, target, weight, _, ignore_index = call.named.values()
    if weight is not None or scores.dim() != 2 or not _same_rows([scores, target[:, None]]):
        return None
    kernel = call.op.kernel

    def pick(scores: Tensor, target: Tensor) -> Tensor:
        losses: Tensor = kernel(scores, target[:, 0], None, 0, ignore_index)[0]
        return losses

    def add_up(losses: Tensor, _: Tensor, target: Tensor, weight: None, reduction: int, ignored: int) -> Any:
        return kernel(losses.neg()[:, None], (target == ignored).long(), None, reduction, 1)

    operands = SlicedOperand.of(scores), SlicedOperand.of(target[:, None])
    return SlicedCall(operands, {}, call.op.name, pick, (len(scores),), RoundingRisk.NONE, finish=add_up)


def _nll_loss_backward(call: _NamedArguments) -> SlicedCall | None:
    gradient, scores, target, weight, reduction, ignore_index, total_weight = call.named.values()
    if scores.dim() != 2 or len(target) != len(scores):
        return None
    kernel, classes = call.op.kernel, scores.shape[1]

    def spread(gradient: Tensor, target: Tensor, weight: Tensor | None, total_weight: Tensor) -> Any:
        # Only the shape of the scores is read.
        scores = total_weight.expand(len(target), classes)
        gradient = gradient if reduction else gradient[:, 0]
        return kernel(gradient, scores, target[:, 0], weight, reduction, ignore_index, total_weight)

    operands = (
        SlicedOperand.of(gradient, Role.WHOLE) if reduction else SlicedOperand.of(gradient[:, None]),
        SlicedOperand.of(target[:, None]),
        None if weight is None else SlicedOperand.of(weight, Role.WHOLE),
        SlicedOperand.of(total_weight, Role.WHOLE),
    )
    return SlicedCall(operands, {}, call.op.name, spread, (len(scores),), RoundingRisk.NONE)


def _product(call: _NamedArguments) -> SlicedCall | None:
    *bias, left, right = call.tensors
    if call.named.get("out_dtype") or left.dim() != 2 or left.shape[1] != len(right):
        return None
    if any(each.dtype is not right.dtype for each in call.tensors):
        return None
    rows, shared, columns = *left.shape, right.shape[1]
    name, kernel = call.op.name, call.op.kernel
    if (
        name == "mm"
        and shared > min(rows, columns)
        and _same_rows([left.t(), right])
        and not left.is_contiguous()
    ):
        operands = SlicedOperand.of(left.t()), SlicedOperand.of(right)
        return SlicedCall(
            operands,
            {},
            name,
            lambda left, right: kernel(left.t(), right),
            (shared,),
            RoundingRisk.CERTAIN,
            (rows, columns),
            is_summed=True,
        )
    if not _is_row_major(left) or rows <= min(shared, columns) or len(call.tensors) != 2 + (name == "addmm"):
        return None
    args = (
        *(SlicedOperand.of(each.expand(rows, columns)) for each in bias),
        SlicedOperand.of(left),
        SlicedOperand.of(right, Role.WHOLE),
    )
    scales = {name: item for name, item in call.named.items() if name in ("alpha", "beta")}
    return SlicedCall(args, scales, name, kernel, (rows,), RoundingRisk.CERTAIN)


# Rows that only change their place


def _joined(call: _NamedArguments) -> SlicedCall | None:
    tensors, dim = call.tensors, call.named.get("dim", 0)
    if call.op.name == "stack":
        tensors = [tensor.unsqueeze(dim) for tensor in tensors]
    if len(tensors) != len(call.named["tensors"]) or len({each.dtype for each in tensors}) > 1:
        return None
    dim = range(tensors[0].dim())[dim]
    if dim < tensors[0].dim() - 1:
        return _placed(call, tensors, dim, 0, sum(each.shape[dim] for each in tensors))
    if call.op.name == "stack" or not _same_rows(tensors):
        return None
    return SlicedCall(
        (list(map(SlicedOperand.of, tensors)), -1),
        {},
        "cat",
        call.op.kernel,
        tuple(tensors[0].shape[:-1]),
        RoundingRisk.NONE,
    )


def _padded(call: _NamedArguments) -> SlicedCall | None:
    """Slices the backward of taking some rows."""
    gradient, sizes, dim, start, *rest = call.named.values()
    dim = range(len(sizes))[dim]
    if dim == len(sizes) - 1 or rest[1:] not in ([], [1]):
        return None
    start = slice(start, None).indices(sizes[dim])[0]
    return _placed(call, [gradient if rest else gradient.unsqueeze(dim)], dim, start, sizes[dim])


def _placed(
    call: _NamedArguments, parts: list[Tensor], dim: int, first: int, length: int
) -> SlicedCall | None:
    """Slices a result in which the parts lie along `dim` from `first` on, and zeros fill the rest."""
    shape = parts[0].shape
    if any((each.shape[:dim], each.shape[dim + 1 :]) != (shape[:dim], shape[dim + 1 :]) for each in parts):
        return None
    if not all(map(_is_row_major, parts)):
        return None
    inner = math.prod(shape[dim + 1 : -1])
    edges = [edge * inner for edge in accumulate((each.shape[dim] for each in parts), initial=first)]
    blank = partial(torch.zeros, dtype=parts[0].dtype, device=parts[0].device)
    kernel = partial(_place_rows, edges, length * inner, lambda rows: blank(rows, shape[-1]))
    operands = [SlicedOperand.of(each, Role.ANY_ROWS) for each in parts]
    return SlicedCall(
        (operands,), {}, call.op.name, kernel, (*shape[:dim], length, *shape[dim + 1 : -1]), RoundingRisk.NONE
    )


def _place_rows(
    edges: list[int], period: int, blank: Callable[[int], Tensor], start: int, stop: int, parts: list[RowsOf]
) -> Tensor:
    result = blank(stop - start)
    for turn in range(start // period, (stop - 1) // period + 1):
        for rows_of, (begins, ends) in zip(parts, pairwise(edges), strict=True):
            first, last = max(start, turn * period + begins), min(stop, turn * period + ends)
            if first < last:
                shift = turn * (ends - begins - period) - begins
                result[first - start : last - start] = rows_of(first + shift, last + shift)
    return result


_RULES = {
    **dict.fromkeys(_NORMS, _norm),
    **dict.fromkeys(("zeros", "new_zeros"), _zeros),
    **dict.fromkeys(("mm", "addmm"), _product),
    **dict.fromkeys(("cat", "stack"), _joined),
    **dict.fromkeys(("slice_backward", "select_backward"), _padded),
    "nll_loss_forward": _nll_loss,
    "nll_loss_backward": _nll_loss_backward,
}
