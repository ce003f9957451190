"""Runs `convolution` and `convolution_backward` in other ways. Results keep the default's layout."""

from typing import Any

import torch
from torch import Tensor

from superneurons._base.torch_private import CONVOLUTION_LIBRARY, Kernel
from superneurons._ops.op import Arguments

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _batched_count(name: str) -> int:
    """Counts the leading arguments that have a batch: the input, and in backward its gradient before it."""
    return 1 if name == "convolution" else 2


def input_of(name: str, args: Arguments) -> Tensor:
    image: Tensor = args[_batched_count(name) - 1]
    return image


def weight_of(name: str, args: Arguments) -> Tensor:
    weight: Tensor = args[_batched_count(name)]
    return weight


def channels_last(name: str, kernel: Kernel, *args: Any) -> Any:
    count = _batched_count(name) + 1
    layout = CHANNELS_LAST[args[0].dim()]
    result = kernel(*(tensor.contiguous(memory_format=layout) for tensor in args[:count]), *args[count:])
    return _laid_out(result, torch.contiguous_format)


def _laid_out(result: Any, layout: torch.memory_format) -> Any:
    if isinstance(result, tuple):
        return tuple(_laid_out(gradient, layout) for gradient in result)
    return result if result is None or result.dim() == 1 else result.contiguous(memory_format=layout)


def _layout_of(*tensors: Tensor) -> torch.memory_format:
    """Returns the layout that the libraries give to a result of these."""
    is_channels_last = any(tensor.stride(1) == 1 and not tensor.is_contiguous() for tensor in tensors)
    return (is_channels_last and CHANNELS_LAST.get(tensors[0].dim())) or torch.contiguous_format


def without_library(name: str, kernel: Kernel, *args: Any) -> Any:
    library = CONVOLUTION_LIBRARY[args[0].device.type]
    if not library.get():
        return kernel(*args)
    library.set(False)
    try:
        return _laid_out(kernel(*args), _layout_of(input_of(name, args), weight_of(name, args)))
    finally:
        library.set(True)


def in_slices(slices: int, name: str, kernel: Kernel, *args: Any) -> Any:
    count, batch = _batched_count(name), len(args[0])
    whole: Tensor | None = None
    sums: list[Tensor | None] = [None, None]
    for number in range(slices):
        part = slice(batch * number // slices, batch * (number + 1) // slices)
        result = kernel(*(tensor[part] for tensor in args[:count]), *args[count:])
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
