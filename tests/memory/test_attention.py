"""Fused attention on a GPU is replayed like any other op, once its kernel has been seen to repeat itself."""

import itertools
from unittest import mock

import pytest
import torch
from harness import RECOMPUTE, assert_same_bits, needs_cuda, squeezed_run
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import model_gpu
from superneurons._memory.replay import repeatability
from superneurons._run import monitor_of

pytestmark = needs_cuda

CUDNN = pytest.param("CUDNN", marks=pytest.mark.skipif(model_gpu.is_active(), reason="needs a real card"))
LENGTH = 64
"""One tile holds it. Backward adds the tiles of longer sequences in any order, in plain PyTorch too."""


def _program(kernel, *, has_bias=False, key_heads=4, **options):
    def program():
        inputs = torch.randn(2, 4, LENGTH, 64, dtype=torch.bfloat16, requires_grad=True)
        bias = torch.randn(2, 4, LENGTH, LENGTH, dtype=torch.bfloat16) if has_bias else None
        for _ in range(3):
            hidden = inputs
            with sdpa_kernel(getattr(SDPBackend, f"{kernel}_ATTENTION")):
                for _ in range(3):
                    keys = hidden[:, :key_heads]
                    hidden = scaled_dot_product_attention(hidden, keys.sin(), keys.cos(), bias, **options)
            hidden.float().square().sum().backward()
        return inputs.grad

    return program


def _replayed_attention_bytes(run):
    return sum(
        size for origin, size in monitor_of(run).tally().rebuilt_bytes.items() if "attention" in origin.op
    )


@pytest.mark.parametrize("kernel", ["FLASH", "EFFICIENT", CUDNN])
@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.2, "is_causal": True, "scale": 0.3}], ids=str)
def test_it_is_replayed_with_the_same_bits(kernel, options):
    run = squeezed_run("cuda", RECOMPUTE)
    assert_same_bits(_program(kernel, **options), run, "cuda")
    assert _replayed_attention_bytes(run)


@pytest.mark.parametrize(
    ("kernel", "options"),
    [("EFFICIENT", {"has_bias": True}), ("FLASH", {"key_heads": 2, "enable_gqa": True})],
)
def test_a_bias_and_shared_keys_are_replayed_too(kernel, options):
    run = squeezed_run("cuda", RECOMPUTE)
    assert_same_bits(_program(kernel, dropout_p=0.1, **options), run, "cuda")
    assert _replayed_attention_bytes(run)


def test_a_kernel_that_does_not_repeat_itself_is_tried_once_and_never_replayed():
    run = squeezed_run("cuda", RECOMPUTE, room_bytes=400_000)
    with mock.patch.object(repeatability, "fingerprint", side_effect=itertools.count()) as fingerprint:
        report = assert_same_bits(_program("FLASH"), run, "cuda")
    assert fingerprint.call_count == 2
    assert report.recomputed_ops
    assert not _replayed_attention_bytes(run)
    assert any("doesn't repeat itself on this GPU" in note for note in report.notes)
