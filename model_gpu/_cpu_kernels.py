"""CPU kernels for ops that PyTorch has only on CUDA, so that they too can have twins.

A workspace is read only by the matching backward op, but it has the size that CUDA gives it.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from model_gpu._attention import ATTENTION_KERNELS

_library = torch.library.Library("aten", "IMPL")


def register_cpu_kernels() -> None:
    aten = torch.ops.aten
    kernels: dict[str, Callable[..., object]] = {
        "_thnn_fused_lstm_cell": _lstm_cell,
        "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
        "_thnn_fused_gru_cell": _gru_cell,
        "_thnn_fused_gru_cell_backward": _gru_cell_backward,
        "_conv_depthwise2d": functools.partial(_depthwise, aten.slow_conv_dilated2d),
        "conv_depthwise3d": functools.partial(_depthwise, aten.slow_conv_dilated3d),
        "_fused_rms_norm_backward": _rms_norm_backward,
        **ATTENTION_KERNELS,
    }
    for name, kernel in kernels.items():
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "CPU"):
            _library.impl(name, kernel, "CPU")


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    old_cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    admit, forget, candidate, emit = admit.sigmoid(), forget.sigmoid(), candidate.tanh(), emit.sigmoid()
    cell = forget * old_cell + admit * candidate
    return emit * cell.tanh(), cell, torch.cat([admit, forget, candidate, emit], 1)


def _lstm_cell_backward(
    hidden_grad: Tensor | None,
    cell_grad: Tensor | None,
    old_cell: Tensor,
    cell: Tensor,
    workspace: Tensor,
    has_bias: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    admit, forget, candidate, emit = workspace.chunk(4, 1)
    hidden_grad = torch.zeros_like(cell) if hidden_grad is None else hidden_grad
    cell_grad = torch.zeros_like(cell) if cell_grad is None else cell_grad
    squashed = cell.tanh()
    cell_grad = cell_grad + hidden_grad * emit * (1 - squashed.square())
    admit_grad = cell_grad * candidate * admit * (1 - admit)
    forget_grad = cell_grad * old_cell * forget * (1 - forget)
    candidate_grad = cell_grad * admit * (1 - candidate.square())
    emit_grad = hidden_grad * squashed * emit * (1 - emit)
    gates_grad = torch.cat([admit_grad, forget_grad, candidate_grad, emit_grad], 1)
    return gates_grad, cell_grad * forget, gates_grad.sum(0) if has_bias else None


def _gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    old_hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_keep, input_new = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_reset, hidden_keep, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    reset = (input_reset + hidden_reset).sigmoid()
    keep = (input_keep + hidden_keep).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    return new + keep * (old_hidden - new), torch.cat([reset, keep, new, old_hidden, hidden_new], 1)


def _gru_cell_backward(
    grad: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    reset, keep, new, old_hidden, hidden_new = workspace.chunk(5, 1)
    keep_grad = grad * (old_hidden - new) * keep * (1 - keep)
    new_grad = grad * (1 - keep) * (1 - new.square())
    reset_grad = new_grad * hidden_new * reset * (1 - reset)
    input_grad = torch.cat([reset_grad, keep_grad, new_grad], 1)
    hidden_grad = torch.cat([reset_grad, keep_grad, new_grad * reset], 1)
    bias_grads = (input_grad.sum(0), hidden_grad.sum(0)) if has_bias else (None, None)
    return input_grad, hidden_grad, grad * keep, *bias_grads


def _depthwise(
    convolve: Callable[..., Tensor],
    images: Tensor,
    weight: Tensor,
    kernel_size: Sequence[int],
    bias: Tensor | None,
    *geometry: Sequence[int],
) -> Tensor:
    # A grouped CPU convolution would round differently as oneDNN is turned on and off.
    channels = images.shape[1]
    biases = [None] * channels if bias is None else bias.chunk(channels)
    groups = zip(images.chunk(channels, 1), weight.chunk(channels), biases, strict=True)
    results = [convolve(image, kernels, kernel_size, shift, *geometry) for image, kernels, shift in groups]
    return torch.cat(results, 1)


def _rms_norm_backward(
    grad: Tensor,
    inputs: Tensor,
    normalized_shape: Sequence[int],
    inverse_rms: Tensor,
    weight: Tensor | None,
    is_wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None]:
    dims = tuple(range(-len(normalized_shape), 0))
    normalized = inputs * inverse_rms
    scaled = grad if weight is None else grad * weight
    input_grad = (scaled - normalized * (scaled * normalized).mean(dims, keepdim=True)) * inverse_rms
    weight_grad = (grad * normalized).sum_to_size(normalized_shape)
    wants_input, wants_weight = is_wanted
    return (
        input_grad.to(inputs.dtype) if wants_input else None,
        weight_grad.to(weight.dtype) if wants_weight and weight is not None else None,
    )
