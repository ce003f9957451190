"""Runs `convolution` and `convolution_backward` in other ways. Results keep the default's layout."""

from typing import Any

import torch
from torch import Tensor

from superneurons._base.torch_private import CONVOLUTION_LIBRARY
from superneurons._ops.op import Op

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def channels_last(op: Op, *args: Any) -> Any:
    count, layout = op.positions["weight"] + 1, CHANNELS_LAST[args[0].dim()]
    result = op.kernel(*(tensor.contiguous(memory_format=layout) for tensor in args[:count]), *args[count:])
    return _laid_out(result, torch.contiguous_format)


def _laid_out(result: Any, layout: torch.memory_format) -> Any:
    if isinstance(result, tuple):
        return tuple(_laid_out(gradient, layout) for gradient in result)
    return result if result is None or result.dim() == 1 else result.contiguous(memory_format=layout)


def _layout_of(*tensors: Tensor) -> torch.memory_format:
    """Returns the layout that the libraries give to a result of these."""
    is_channels_last = any(tensor.stride(1) == 1 and not tensor.is_contiguous() for tensor in tensors)
    return (is_channels_last and CHANNELS_LAST.get(tensors[0].dim())) or torch.contiguous_format


def without_library(op: Op, *args: Any) -> Any:
    library = CONVOLUTION_LIBRARY[args[0].device.type]
    if not library.get():
        return op.kernel(*args)
    library.set(False)
    try:
        return _laid_out(
            op.kernel(*args), _layout_of(args[op.positions["input"]], args[op.positions["weight"]])
        )
    finally:
        library.set(True)


def in_slices(slices: int, op: Op, *args: Any) -> Any:
    """Slices the arguments before the weight, which are the input and in backward the gradient too."""
    count, batch = op.positions["weight"], len(args[0])
    whole: Tensor | None = None
    sums: list[Tensor | None] = [None, None]
    for number in range(slices):
        part = slice(batch * number // slices, batch * (number + 1) // slices)
        result = op.kernel(*(tensor[part] for tensor in args[:count]), *args[count:])
        piece, *shared = (result,) if isinstance(result, Tensor) else result
        if piece is not None:
            if whole is None:
                shape, layout = (batch, *piece.shape[1:]), _layout_of(piece)
                whole = torch.empty(shape, dtype=piece.dtype, device=piece.device, memory_format=layout)
            whole[part] = piece
        for position, gradient in enumerate(shared):
            if gradient is not None:
                # Half precision would lose more with each slice.
                wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
                total = sums[position]
                sums[position] = wide if total is None else total.add_(wide)
        del result, piece
    if count == 1:
        return whole
    return whole, *(total if total is None else total.to(args[0].dtype) for total in sums)
