"""How a budget treats PyTorch's caching allocator: its ranges, its settings and its cap."""

import contextlib
import gc
import platform
import random

import pytest
import torch
from fresh import in_fresh_process
from gpu_budgets import MIB, block, chain, check_in_budget, start_afresh, stat
from harness import BOTH, OFFLOAD, needs_cuda

import model_gpu
import superneurons
from superneurons._backends.cuda.blocks import Block, cheapest_range
from superneurons._base import torch_private as private


@pytest.mark.parametrize("seed", range(20))
def test_the_cheapest_range_is_found(seed):
    choices, blocks, costs, address = random.Random(seed), [], {}, 0
    for _ in range(30):
        blocks.append(Block(address, choices.randint(1, 9), choices.random() < 0.4))
        if not blocks[-1].is_free and choices.random() < 0.8:
            costs[address] = choices.randint(1, 9)
        address = blocks[-1].end
    size = choices.randint(5, 60)

    def cost_of(run):
        can_be_vacated = all(each.is_free or each.address in costs for each in run)
        is_enough = sum(each.size_bytes for each in run) >= size
        return sum(costs.get(each.address, 0) for each in run) if can_be_vacated and is_enough else 1000

    best = min(cost_of(blocks[first:last]) for last in range(31) for first in range(last))
    assert cost_of(cheapest_range([blocks], size, costs)) == best


def _large_requests_among_small_ones(flushes, steps=6):
    """Like a language model: many activations, and then a loss whose few tensors take most of the room."""

    def program():
        first = torch.randn(MIB // 2, requires_grad=True)
        flushes.clear()
        for _ in range(steps):
            chain(first, 60).repeat(24).exp().sum().backward()
            flushes.append((stat("num_alloc_retries"), stat("num_device_alloc"), stat("num_device_free")))
        return first.grad

    return program


@needs_cuda
@pytest.mark.parametrize("techniques", [OFFLOAD, BOTH], ids="+".join)
def test_a_settled_step_takes_nothing_from_the_driver(techniques):
    flushes = []
    report = check_in_budget(_large_requests_among_small_ones(flushes), 220, techniques=techniques)
    assert report.offloaded_bytes or report.recomputed_ops
    assert flushes[-3] == flushes[-1]


@needs_cuda
def test_saved_tensors_make_way_for_a_request_that_has_no_range():
    flushes = []

    def program():
        first, kept = torch.randn(MIB, requires_grad=True), []
        hidden = first
        for _ in range(24):
            kept.append(block(4))
            hidden = chain(hidden, 1)
        kept.clear()  # half of the memory is free now, in holes of a few MiB
        flushes.append(stat("num_alloc_retries"))
        total = block(72).sum()
        flushes.append(stat("num_alloc_retries"))
        hidden.sum().backward()
        return total, first.grad

    report = check_in_budget(program, 280)
    assert flushes[-1] == flushes[-2]
    assert (report.offloaded_bytes, report.recomputed_ops) == (0, 0)


def _is_expandable():
    torch.cuda.empty_cache()
    address = (tensor := block(700)).data_ptr()
    segments = (each for each in torch.cuda.memory_snapshot() if each["address"] <= address)
    del tensor
    return max(segments, key=lambda segment: segment["address"])["is_expandable"]


def _entered_once_a_step():
    model_gpu.prepare_torch()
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
    gc.collect()
    return driver_calls[-1] - driver_calls[-3], peak_bytes <= budget_bytes, was_expandable, _is_expandable()


@needs_cuda
def test_code_between_two_entries_reuses_the_same_memory():
    assert in_fresh_process(_entered_once_a_step) == (0, True, True, False)


def _under_wsl():
    model_gpu.prepare_torch()
    platform.release = lambda: "5.15.167.4-microsoft-standard-WSL2"
    report = check_in_budget(_large_requests_among_small_ones(flushes := [], steps=9), 260)
    with superneurons.budget():
        return (
            _is_expandable(),
            bool(report.offloaded_bytes or report.recomputed_ops),
            flushes[-1] == flushes[-2],
        )


@needs_cuda
def test_ordinary_segments_are_left_on_under_wsl_and_steps_still_settle():
    assert in_fresh_process(_under_wsl) == (False, True, True)


@needs_cuda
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


@needs_cuda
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


@needs_cuda
def test_lasting_tensors_are_kept_out_of_the_largest_requests_way():
    flushes = []

    def program():
        first = torch.randn(MIB, requires_grad=True)
        for _ in range(8):
            hidden, cached = first, []
            for _ in range(12):
                cached.append(block(2))  # as autocast keeps its copy of each weight
                hidden = chain(hidden, 5)
            hidden.repeat(10).exp().sum().backward()
            flushes.append(stat("num_alloc_retries"))
        return first.grad

    assert check_in_budget(program, 300, techniques=OFFLOAD).offloaded_bytes
    assert flushes[-1] == flushes[-4]


@contextlib.contextmanager
def _memory_with_holes(*holes_mib):
    """A full budget whose large requests are each steered to a range. The last hole ends the segment."""
    budget_bytes = start_afresh() + (sum(holes_mib) + 30 * len(holes_mib) + 30) * MIB
    with superneurons.budget(budget_bytes, device="cuda") as run:
        room, arena = run._engine.memory.room, run._engine.device.placement
        arena.expect_shortage(lambda size_bytes: None)
        pairs = [(block(22), block(mib)) for mib in holes_mib]
        walls = [wall for wall, _ in pairs]
        del pairs
        arena.expect_largest(min(holes_mib) * MIB, 100, pages=True)
        arena._fences.clear()
        flushes = stat("num_alloc_retries")
        yield room
        assert stat("num_alloc_retries") == flushes
        del walls


@needs_cuda
def test_steering_a_request_past_the_end_of_a_segment_does_not_flush():
    with _memory_with_holes(60, 200, 60) as room:
        room.make(60 * MIB)


@needs_cuda
def test_a_prefetch_can_use_the_holes_that_a_large_request_was_steered_past():
    with _memory_with_holes(60, 200, 200) as room:
        before_bytes = torch.cuda.memory_allocated()
        room.make(60 * MIB)
        assert torch.cuda.memory_allocated() > before_bytes
        storages = torch.UntypedStorage(60 * MIB, device="cuda"), room.allocate_ahead(2 * MIB)
        assert torch.cuda.memory_allocated() == before_bytes + sum(each.nbytes() for each in storages)


@needs_cuda
def test_a_large_prefetch_waits_only_until_the_steps_large_values_are_gone():
    with _memory_with_holes(60, 200, 200) as room:
        assert room.allocate_ahead(60 * MIB) is None
        room._device.placement.end_large_requests()
        assert room.allocate_ahead(60 * MIB) is not None
