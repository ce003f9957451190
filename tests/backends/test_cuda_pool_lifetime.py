"""The pool starts and ends with a budget, on any GPU, and leaves the plain path where it can't run."""

import contextlib
import ctypes
import gc
import os
from unittest import mock

import pytest
import torch
from commands import python
from fresh import in_fresh_process
from gpu_budgets import (
    MIB,
    address_of,
    block,
    budget_with_spare,
    chain,
    check_in_budget,
    is_in_pool,
    start_afresh,
    stat,
    train_chain,
)
from harness import OFFLOAD, needs_cuda, needs_model_gpu, stop_gpu_pool

import model_gpu
import superneurons
from superneurons._run import monitor_of

pytestmark = [needs_cuda, pytest.mark.usefixtures("gpu_pool")]


# Before and after the budget


def test_tensors_from_before_the_budget_count_and_give_their_memory_to_it():
    run = budget_with_spare(100, techniques=[])
    earlier = block(60)
    with run:
        with pytest.raises(superneurons.BudgetError):
            block(60)
        assert earlier.sum().item() == 15 * MIB
        del earlier
        assert is_in_pool(block(80))
    assert torch.cuda.max_memory_reserved() <= run.report().budget_bytes


@pytest.mark.parametrize("size_bytes", [4, 2 * MIB])
def test_a_tensor_that_outlives_the_run_keeps_only_its_own_pages(size_bytes):
    run, reserved_bytes = budget_with_spare(300), torch.cuda.memory_reserved()
    with run:
        others = [block(50), block(50)]
        survivor = torch.full((size_bytes // 4,), 3.0, device="cuda")
        others.append(block(100))
    del run, others
    gc.collect()
    later = torch.ones(1, device="cuda")
    assert not is_in_pool(later)
    assert torch.cuda.memory_reserved() <= reserved_bytes + 4 * MIB
    assert survivor.resize_(MIB)[: size_bytes // 4].sum().item() == size_bytes // 4 * 3
    del survivor, later
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == reserved_bytes


def test_the_limit_ends_with_the_block():
    with (run := budget_with_spare(40)):
        block(10)
    assert block(80)[-1].item() == 1
    assert torch.cuda.max_memory_reserved() > run.report().budget_bytes
    assert torch.cuda.get_per_process_memory_fraction() == 1


def test_a_callback_that_outlasts_the_block_does_not_bring_the_limit_back():
    with (run := budget_with_spare(40)):
        block(10)
    monitor_of(run).device._update_limit()
    assert block(80)[-1].item() == 1


@pytest.mark.parametrize("is_training", [True, False])
def test_cublas_workspace_stays_out_of_the_arena_and_no_second_one_is_left(is_training):
    run = budget_with_spare(500)
    torch._C._cuda_clearCublasWorkspaces()
    before = torch.cuda.memory_allocated()
    torch.cuda.current_blas_handle()
    workspace_bytes = torch.cuda.memory_allocated() - before
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    with run, torch.set_grad_enabled(is_training):
        held, weight = block(200), torch.ones(64, 64, device="cuda", requires_grad=True)
        weight.exp() @ weight
        del held, weight
        flushes = stat("num_alloc_retries")
        block(380)
        assert stat("num_alloc_retries") == flushes
    assert torch.cuda.memory_allocated() - before < 2 * workspace_bytes


def test_a_step_that_fits_takes_no_more_than_in_plain_pytorch():
    assert in_fresh_process(_takes_no_more_than_plain_pytorch)


def _takes_no_more_than_plain_pytorch():
    """In a process that has run other tests, PyTorch would have their free blocks to use."""

    def peak_bytes(make_run):
        start_afresh()
        with make_run():
            first = torch.randn(MIB // 3, device="cuda", requires_grad=True)
            for _ in range(3):
                chain(first, 20).repeat(9).exp().sum().backward()
        return torch.cuda.max_memory_reserved()

    model_gpu.prepare_torch()
    plain_bytes = peak_bytes(contextlib.nullcontext)
    return peak_bytes(lambda: superneurons.budget("auto", device="cuda:0")) <= plain_bytes


# Where the pool can't run


def _check_the_plain_path_runs(reason):
    report = check_in_budget(lambda: train_chain(depth=90), 120, techniques=OFFLOAD)
    assert report.offloaded_bytes
    assert report.allocator == "CUDA caching allocator"
    assert f"The native pool is off: {reason}" in " ".join(report.notes)


def test_a_failed_self_test_leaves_the_plain_path(monkeypatch):
    from superneurons._backends.cuda import _pool, takeover

    monkeypatch.setattr(takeover, "_open", takeover._open.__wrapped__)
    monkeypatch.setattr(_pool, "contains", lambda device, address: False)
    _check_the_plain_path_runs("it failed its self-test")


def test_the_self_test_passes_while_other_tensors_are_freed(monkeypatch):
    from superneurons._backends.cuda import allocator, takeover

    garbage, read_stats = [block(4), block(4)], allocator.read_stats
    monkeypatch.setattr(allocator, "read_stats", lambda device: (garbage.pop(), read_stats(device))[1])
    assert takeover._open.__wrapped__(0) == ""


def test_an_unknown_version_of_torch_leaves_the_plain_path(monkeypatch):
    stop_gpu_pool()
    monkeypatch.setattr(torch, "__version__", "2.15.0")
    _check_the_plain_path_runs("it doesn't know the allocator of torch 2.15.0")


def test_another_back_end_leaves_the_plain_path(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    _check_the_plain_path_runs("it needs PyTorch's own caching allocator")


@pytest.mark.skipif(model_gpu.is_active(), reason="the model GPU has no cudaMallocAsync")
def test_cuda_malloc_async_leaves_the_plain_path():
    program = """
import superneurons, torch
with superneurons.budget("1GiB") as run:
    first = torch.ones(4, device="cuda", requires_grad=True)
    first.exp().sum().backward()
print(run.report())
"""
    variables = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    assert "it needs PyTorch's own caching allocator" in " ".join(
        python("-c", program, env=variables).stdout.split()
    )


def test_a_pool_that_is_not_open_raises():
    from superneurons._backends.cuda import _pool

    for device in (-1, 63, 64):
        for function in (_pool.counts, _pool.layout, _pool.read_log, _pool.idle_bytes, _pool.pause):
            with pytest.raises(RuntimeError, match="hasn't been opened"):
                function(device)
        _pool.stop(device)


# Two GPUs


def _on_two_gpus():
    model_gpu.prepare_torch()
    with superneurons.budget(start_afresh() + 70 * MIB, device="cuda:0", techniques=OFFLOAD) as run:
        assert superneurons.budget(device="cuda:1").report().allocator == "native pool"
        train_chain()
    assert run.report().offloaded_bytes

    for stream in (torch.cuda.Stream(1), torch.cuda.default_stream(1)):
        torch.cuda.empty_cache()
        with run:
            source, target = block(4), torch.empty(MIB, device="cuda:1")
            torch.cuda.synchronize(0)
            copy = ctypes.CDLL("libcuda.so.1").cuMemcpyAsync
            with torch.cuda.device(1):
                words = address_of(target), address_of(source), 4 * MIB, stream.cuda_stream
                assert copy(*map(ctypes.c_uint64, words)) == 0
            source.record_stream(stream)
            del source
            block(4).zero_()
        torch.cuda.synchronize(1)
        assert target.sum().item() == MIB
    return model_gpu.counts().races


@needs_model_gpu
def test_a_second_gpu_can_open_its_pool_and_have_its_streams_recorded():
    with mock.patch.dict(os.environ, MODEL_GPU_COUNT="2", MODEL_GPU_GIB="4", MODEL_GPU_PEER_GBS="300"):
        assert in_fresh_process(_on_two_gpus) == 0
