"""Watching and replaying ops on a GPU leaves no trace in what PyTorch and its libraries do."""

import ctypes
from collections import Counter

import pytest
import torch
from gpu_budgets import chain
from harness import (
    CUDA,
    PAGE,
    RECOMPUTE,
    assert_evicted,
    assert_same_bits,
    device_of,
    needs_cuda,
    observe,
    squeezed_run,
)
from programs import around, batch, mlp

import model_gpu


@torch.library.custom_op("pointers::scale", mutates_args=[])
def scale(values: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Reads its operands as a Triton or bitsandbytes kernel would."""
    values.data_ptr(), weight.data_ptr()
    return values * weight.mean()


@needs_cuda
def test_a_weight_that_an_op_reads_by_its_address_is_still_paged():
    run = squeezed_run("cuda", PAGE)
    weight = torch.nn.Parameter(torch.randn(1 << 18, device="cuda"), requires_grad=False)
    with run:
        for _ in range(3):
            chain(scale(torch.ones(1024, device="cuda"), weight).requires_grad_(), 3).sum().backward()
    assert run.report().page_read_bytes >= 2 * weight.nbytes


@pytest.mark.parametrize("backend", ["cpu", CUDA])
def test_a_tensor_that_an_op_reads_by_its_address_is_still_replayed(backend):
    def program():
        first = torch.randn(1024, requires_grad=True)
        hidden = first.exp()
        scale(hidden.detach(), first.detach())
        loss = hidden.sum()
        del hidden
        (loss + 1).backward()
        return first.grad

    assert assert_same_bits(program, squeezed_run(backend, RECOMPUTE), device_of(backend)).recomputed_ops


def _flag_that_spares_the_rnn_seed():
    """PyTorch has no getter for it. In the generator, it follows the pointer to the state."""
    words = (ctypes.c_size_t * 16).from_address(torch.cuda.default_generators[0]._cdata)
    sharing = torch.cuda.default_generators[0].graphsafe_get_state()
    other = torch.Generator("cuda")
    same, different = ((ctypes.c_size_t * 16).from_address(each._cdata) for each in (sharing, other))
    state_at = next(at for at in range(16) if words[at] == same[at] != different[at] and words[at] > 1 << 20)
    return ctypes.c_bool.from_address(ctypes.addressof(words) + 8 * (state_at + 1))


@needs_cuda
def test_a_replayed_dropout_does_not_reseed_cudnns_rnns():
    with squeezed_run("cuda", RECOMPUTE) as run:
        flag = _flag_that_spares_the_rnn_seed()
        torch.cuda.manual_seed(0)
        assert not flag.value
        flag.value = True  # as an RNN with dropout leaves it
        first = torch.randn(4096, device="cuda", requires_grad=True)
        torch.dropout(first, 0.5, True).sin().sum().sin().backward()
        assert flag.value
    assert run.report().recomputed_ops


@pytest.mark.parametrize("backend", ["cpu", CUDA])
@pytest.mark.usefixtures("slow_link")
def test_gradients_are_summed_in_place_once_a_step_is_known(backend):
    def count_sums():
        model = mlp(1)
        for _ in range(3):
            hidden = batch().requires_grad_()
            for _ in range(6):
                hidden = model(hidden).tanh() * hidden.sin() * hidden.cos()
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                hidden.sum().backward()
        sums = [event for event in profile.events() if event.name in ("aten::add", "aten::add_")]
        return Counter(event.name for event in sums if event.cpu_parent.name.startswith("autograd::engine"))

    run = squeezed_run(backend, RECOMPUTE, room_bytes=100_000)
    expected, actual = (observe(count_sums, each, device_of(backend))[0] for each in (None, run))
    assert actual == expected
    assert actual["aten::add_"] >= 12
    assert_evicted(run.report(), RECOMPUTE)


@needs_cuda
def test_graph_capture_passes_through_on_the_plain_path():
    def program():
        inputs, graph = batch(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = inputs.sin() * 2
        torch.cuda.synchronize()
        graph.replay()
        return outputs.clone()

    assert_same_bits(program, squeezed_run("plain-cuda"), "cuda")


@needs_cuda
@pytest.mark.skipif(model_gpu.is_active(), reason="the model GPU has no cuDNN")
def test_an_lstm_with_dropout_after_a_replayed_dropout():
    def program():
        lstm = torch.nn.LSTM(64, 64, num_layers=2, dropout=0.5)
        return around(lambda hidden: lstm(torch.dropout(hidden, 0.5, True).sin())[0], lstm)

    assert assert_same_bits(program, squeezed_run("cuda", RECOMPUTE), "cuda").recomputed_ops
