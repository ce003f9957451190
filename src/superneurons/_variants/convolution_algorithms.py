"""Other ways to run `convolution` and `convolution_backward`. Results keep the default's layout."""

from typing import Any

import torch
from torch import Tensor

from superneurons._base.torch_private import CONVOLUTION_LIBRARY, Kernel
from superneurons._ops.op import Arguments

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _batched_count(name: str) -> int:
    """The arguments start with those that have a batch: the input, after its gradient in backward."""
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
    if isinstance(result, Tensor):
        return result.contiguous()
    return tuple(gradient if gradient is None else gradient.contiguous() for gradient in result)


def without_library(name: str, kernel: Kernel, *args: Any) -> Any:
    library = CONVOLUTION_LIBRARY[args[0].device.type]
    was_enabled = library.get()
    library.set(False)
    try:
        return kernel(*args)
    finally:
        library.set(was_enabled)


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
                layout = CHANNELS_LAST.get(piece.dim()) if piece.stride(1) == 1 < piece.shape[1] else None
                shape = (batch, *piece.shape[1:])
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
