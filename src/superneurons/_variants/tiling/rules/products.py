"""Slices matrix products, batched or not, along any of their dimensions."""

from torch import Tensor

from superneurons._base import torch_private as private
from superneurons._variants.tiling.boxes import Box
from superneurons._variants.tiling.calls import SlicedCall, SlicedOperand
from superneurons._variants.tiling.rules.arguments import NamedCall, Rule, contiguous_like, result_like


def _product(call: NamedCall) -> SlicedCall | None:
    """Slices a matrix product over the batch, the result's rows and columns, and the summed dimension."""
    *bias, left, right = (item for item in call.named.values() if isinstance(item, Tensor))
    count = 3 if "bmm" in call.op.name else 2
    if "out_dtype" in call.named or (left.dim(), right.dim()) != (count, count):
        return None
    if (left.shape[:-2], left.shape[-1]) != (right.shape[:-2], right.shape[-2]):
        return None
    if any(each.dtype is not right.dtype for each in (*bias, left)):
        return None
    shape, kernel = (*left.shape[:-1], right.shape[-1]), call.op.kernel
    *batch, row, column, shared = range(count + 1)
    scales = {name: item for name, item in call.named.items() if name in ("alpha", "beta")}

    def multiply(box: Box, *operands: Tensor) -> Tensor:
        is_later_term = len(operands) > 2 and box[shared].start
        product: Tensor = kernel(*operands, **scales | ({"beta": 0} if is_later_term else {}))
        return product

    def is_weight(tensor: Tensor) -> bool:
        is_smallest = 8 * tensor.numel() <= max(left.numel(), right.numel(), shape[-2] * shape[-1])
        return not batch and (private.is_of_parameter(tensor) or is_smallest)

    # The gradient of a weight is summed over the rows of two tensors, of which the left one is transposed.
    is_gradient = not batch and left.stride(0) == 1 and left.shape[1] > min(shape) and not is_weight(left)
    return call.own_recipe(
        multiply,
        (*shape, left.shape[-1]),
        *(SlicedOperand.of(each.expand(shape)) for each in bias),
        SlicedOperand.of(left, (*batch, row, shared), is_held=is_weight(left) and not is_gradient),
        SlicedOperand.of(right, (*batch, shared, column), is_held=is_weight(right) and not is_gradient),
        takes_box=True,
        flops=2,
        results=[result_like(contiguous_like(right), shape, is_held=is_gradient)],
        may_defer=not is_gradient,
    )


RULES: dict[str, Rule] = dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), _product)
