"""Takes apart a matrix product that writes into a buffer, so that the rules can slice each part.

Losses that are chunked by hand fill one large buffer with `out=`, and add up gradients with `addmm_`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor

from superneurons._base import torch_private as private
from superneurons._ops.op import Arguments, Keywords, Op, operands_of

RunOp = Callable[[Op, Arguments, Keywords], Any]


@cache
def _op_named(full_name: str) -> Op:
    return Op(private.find_op(full_name))


def buffer_of(op: Op, args: Arguments, kwargs: Keywords) -> Tensor | None:
    """Returns what a product writes into, or None for other ops and for calls that would resize or cast."""
    if not op.may_write or op.family not in ("mm", "addmm") or "out_dtype" in op.positions:
        return None
    *_, left, right = args
    (buffer,) = op.written_tensors(args, kwargs)
    is_valid = left.dim() == right.dim() == 2 and buffer.shape == (len(left), right.shape[1])
    is_uniform = all(each.dtype is buffer.dtype for each in operands_of(args, kwargs))
    return buffer if is_valid and is_uniform else None


def write_product(buffer: Tensor, op: Op, args: Arguments, kwargs: Keywords, run: RunOp) -> Tensor:
    scales = {name: item for name, item in kwargs.items() if name != "out"}
    if op.family == "addmm" and args[0] is buffer and scales.get("beta", 1) == 1:
        # Only a product with nothing added can be sliced along the dimension that it sums over.
        product = run(_op_named("aten::mm"), args[1:], {})
        run(_op_named("aten::add_.Tensor"), (buffer, product), {"alpha": scales.get("alpha", 1)})
    else:
        run(_op_named("aten::copy_"), (buffer, run(_op_named(f"aten::{op.family}"), args, scales)), {})
    return buffer
