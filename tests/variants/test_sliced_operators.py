"""Sweeps PyTorch's element-wise operators through several slice sizes. Whatever is sliced keeps its bits."""

import pytest
import torch
from harness import CUDA, RECOMPUTE, bits, device_of, slicing, squeezed_run
from torch.nn import functional

from superneurons._run import monitor_of

SHAPES = [(67, 2003), (1024, 192), (140_001,)]
"""With tails in each row, with none, and with one for each thread."""
SLICE_BYTES = [1 << 16, 100_000]
COMMON = {"add", "div", "tanh", "nn.functional.silu"}
ROW_WISE = {
    "softmax": lambda rows: rows.softmax(-1),
    "log_softmax": lambda rows: rows.log_softmax(-1),
    "logsumexp": lambda rows: rows.logsumexp(-1),
    "sum": lambda rows: rows.sum(-1),
    "mean": lambda rows: rows.mean(-1, keepdim=True),
    "norm": lambda rows: rows.norm(dim=-1),
    "amax": lambda rows: rows.amax(-1),
    "layer_norm": lambda rows: functional.layer_norm(rows, rows.shape[-1:]),
    "rms_norm": lambda rows: functional.rms_norm(rows, rows.shape[-1:]),
    "gelu": functional.gelu,
}
COMMON_ROW_WISE = {"log_softmax", "logsumexp", "layer_norm"}
on_each_device = pytest.mark.parametrize("backend", ["cpu", CUDA])


@pytest.fixture(params=[3, pytest.param(1, marks=pytest.mark.full_size)], ids="{} threads".format)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def outcome(function, operands):
    """The result, and the gradients if it has any."""
    leaves = [operand.detach().requires_grad_() for operand in operands]
    result = function(*(leaf.clone() for leaf in leaves))
    if not isinstance(result, torch.Tensor) or not result.requires_grad:
        return [result] if isinstance(result, torch.Tensor) else list(result)
    seed = torch.linspace(-2, 2, result.numel(), device=result.device).view(result.shape).to(result.dtype)
    return [result, *torch.autograd.grad(result, leaves, seed, materialize_grads=True)]


def bits_of_numbers(tensor):
    """A NaN has many encodings, and any will do."""
    tensor = tensor.detach()
    return bits((torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).nan_to_num())


def check(function, count, backend, shapes):
    """Returns how many ops were sliced beside the copies that defer the operands."""
    sliced_ops = 0
    for shape in shapes:
        for dtype, slice_bytes in zip((torch.float32, torch.bfloat16), SLICE_BYTES, strict=True):
            generator = torch.Generator().manual_seed(0)
            operands = [
                torch.randn(shape, generator=generator).to(device_of(backend), dtype) for _ in range(count)
            ]
            try:
                expected = outcome(function, operands)
            except (RuntimeError, TypeError):
                continue  # It doesn't take these operands.
            for size_bytes in (slice_bytes, 3 * slice_bytes):
                with slicing(run := squeezed_run(backend, RECOMPUTE, 1 << 30), slice_bytes=size_bytes), run:
                    actual = outcome(function, operands)
                for left, right in zip(expected, actual, strict=True):
                    assert bits_of_numbers(left) == bits_of_numbers(right), (
                        function,
                        shape,
                        dtype,
                        size_bytes,
                    )
                sliced_ops += monitor_of(run).tally().sliced_ops - count
    return sliced_ops


@pytest.mark.usefixtures("threads")
def test_element_wise_operators(request):
    from torch.testing._internal.common_methods_invocations import binary_ufuncs, unary_ufuncs

    sliced = set()
    for infos, count in ((unary_ufuncs, 1), (binary_ufuncs, 2)):
        for info in infos:
            if info.name.startswith("jiterator"):
                continue  # These compile CUDA kernels.
            is_common = info.name in COMMON and info.variant_test_name in ("", "no_rounding_mode")
            if (is_common or request.config.getoption("all_operators")) and check(
                info.op, count, "cpu", SHAPES
            ):
                sliced.add(info.name)
    assert sliced >= COMMON


@on_each_device
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.full_size] * (name not in COMMON_ROW_WISE)) for name in ROW_WISE],
)
@pytest.mark.usefixtures("threads")
def test_row_wise_operators(name, backend):
    assert check(ROW_WISE[name], 1, backend, SHAPES[:2])
