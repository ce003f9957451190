"""How a budget treats PyTorch's caching allocator where the pool can't run: its settings and its cap."""

import platform

import pytest
import torch
from fresh import in_fresh_process
from gpu_budgets import MIB, block, chain, check_in_budget, collect_finished_runs, start_afresh, stat
from harness import needs_cuda, stop_gpu_pool

import model_gpu
import superneurons
from superneurons._base import torch_private as private

pytestmark = needs_cuda


def _large_requests_among_small_ones():
    first = torch.randn(MIB // 2, requires_grad=True)
    for _ in range(4):
        chain(first, 110).repeat(24).exp().sum().backward()
    return first.grad


def _is_expandable():
    stop_gpu_pool()
    torch.cuda.empty_cache()
    address = (tensor := block(700)).data_ptr()
    segments = (each for each in torch.cuda.memory_snapshot() if each["address"] <= address)
    del tensor
    return max(segments, key=lambda segment: segment["address"])["is_expandable"]


def _entered_once_a_step(has_pool):
    model_gpu.prepare_torch()
    if not has_pool:
        from superneurons._backends.cuda import takeover

        takeover.why_no_pool = lambda device: "a test says so"
    run = superneurons.budget(start_afresh() + 200 * MIB)
    first, driver_calls = torch.randn(MIB, device="cuda", requires_grad=True), []
    for _ in range(6):
        with run:
            chain(first, 50).sum().backward()
        block(60)  # an optimizer's temporaries
        driver_calls.append(stat("num_device_alloc") + stat("num_device_free"))
    peak_bytes, budget_bytes = torch.cuda.max_memory_reserved(), run.report().budget_bytes
    was_expandable = _is_expandable()
    del run
    collect_finished_runs()
    return driver_calls[-1] - driver_calls[-3], peak_bytes <= budget_bytes, was_expandable, _is_expandable()


@pytest.mark.parametrize("has_pool", [pytest.param(True, marks=pytest.mark.full_size), False])
def test_code_between_two_entries_reuses_the_same_memory(has_pool):
    assert in_fresh_process(_entered_once_a_step, has_pool) == (0, True, not has_pool, False)


def _under_wsl():
    model_gpu.prepare_torch()
    platform.release = lambda: "5.15.167.4-microsoft-standard-WSL2"
    report = check_in_budget(_large_requests_among_small_ones, 260)
    with superneurons.budget():
        return _is_expandable(), bool(report.offloaded_bytes or report.recomputed_ops), report.allocator


def test_under_wsl_the_budget_holds_with_ordinary_segments():
    assert in_fresh_process(_under_wsl) == (False, True, "CUDA caching allocator")


@pytest.mark.usefixtures("plain_path")
def test_options_that_hinder_reuse_are_lifted_inside_the_block_only(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", settings := "max_split_size_mb:32")
    torch._C._accelerator_setAllocatorSettings(settings)

    try:
        with superneurons.budget(start_afresh() + 230 * MIB):
            block(200)
            flushes, _parts = stat("num_alloc_retries"), [block(15) for _ in range(8)]
            assert stat("num_alloc_retries") == flushes
        assert private.cuda_allocator_settings() == settings
    finally:
        torch._C._accelerator_setAllocatorSettings("")


@pytest.mark.usefixtures("either_path")
def test_a_budget_that_the_card_cannot_give_is_planned_as_what_it_can(monkeypatch):
    reserved_bytes, total_bytes = start_afresh(), torch.cuda.mem_get_info()[1]

    def shared_card(device=None):
        """As on Windows, where going past this isn't refused."""
        return max(reserved_bytes + 240 * MIB - torch.cuda.memory_reserved(), 0), total_bytes

    monkeypatch.setattr(torch.cuda, "mem_get_info", shared_card)
    first = torch.randn(MIB, device="cuda", requires_grad=True)
    with superneurons.budget("50%") as run:
        for _ in range(2):
            chain(first, 80).sum().backward()
    assert torch.cuda.max_memory_reserved() <= reserved_bytes + 240 * MIB
    assert "can get only" in str(run.report())
