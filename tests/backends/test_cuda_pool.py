"""What programs and libraries rely on in PyTorch's CUDA allocator still holds with the pool in its place."""

import contextlib
import gc

import pytest
import torch
from gpu_budgets import (
    MIB,
    address_of,
    block,
    budget_with_spare,
    chain,
    check_in_budget,
    is_in_pool,
    stat,
    train_chain,
)
from harness import OFFLOAD, needs_cuda, needs_model_gpu

import model_gpu

pytestmark = [needs_cuda, pytest.mark.usefixtures("gpu_pool")]


# Streams


def test_a_stream_that_its_owner_may_destroy_is_left_to_pytorch():
    side = torch.cuda.Stream()
    with budget_with_spare(100), torch.cuda.stream(side):
        assert is_in_pool(block(4))
        with torch.cuda.stream(torch.cuda.ExternalStream(side.cuda_stream)):
            assert not is_in_pool(block(4))


@needs_model_gpu
@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize("spare_mib", [400, 60], ids=["ample", "short"])
def test_record_stream_keeps_a_freed_block_from_being_overwritten(races, is_recorded, spare_mib):
    side = torch.cuda.Stream()
    with budget_with_spare(spare_mib, techniques=[]):
        source = block(40)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            total = source[:1000].sum()
        if is_recorded:
            source.record_stream(side)
        address = address_of(source)
        del source
        successor = block(40)
        is_reused = abs(address_of(successor) - address) < 40 * MIB
    assert is_reused == (spare_mib == 60 or not is_recorded)
    assert (races() == 0) == is_recorded
    assert not is_recorded or total.item() == 1000


def test_a_recorded_block_is_reused_once_its_stream_is_done():
    side = torch.cuda.Stream()
    with budget_with_spare(400):
        reserved = []
        for _ in range(4):
            block(20).record_stream(side)
            torch.empty(1, device="cuda")
            side.synchronize()
            reserved.append(torch.cuda.memory_reserved())
    assert reserved[0] == reserved[-1]


def test_streams_take_over_each_others_memory_when_it_is_short():
    streams, totals = [torch.cuda.Stream() for _ in range(3)], []
    with budget_with_spare(60) as run:
        flushes = stat("num_alloc_retries")
        for stream in streams * 2:
            with torch.cuda.stream(stream):
                totals.append(block(40)[:1000].sum())
    torch.cuda.synchronize()
    assert [total.item() for total in totals] == [1000] * 6
    assert stat("num_alloc_retries") == flushes
    assert torch.cuda.max_memory_reserved() <= run.report().budget_bytes


def test_emptying_the_cache_waits_for_a_side_stream():
    side = torch.cuda.Stream()
    with budget_with_spare(100):
        source = block(20)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            total = source[:1000].sum()
        source.record_stream(side)
        before_bytes = torch.cuda.memory_reserved()
        del source
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() <= before_bytes - 20 * MIB
    assert total.item() == 1000


# Statistics


def _figures_of_a_script():
    """Returns how the figures that don't depend on placement change, line by line."""
    names = [
        f"{name}.{sizes}.{field}"
        for name in ("allocation", "active", "allocated_bytes", "active_bytes", "requested_bytes")
        for sizes in ("all", "small_pool", "large_pool")
        for field in ("current", "peak", "allocated", "freed")
    ]
    earlier = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in (3000, 12 * MIB)]
    yield
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    start, held, history = torch.cuda.memory_stats(), {}, []
    for line in (
        *(lambda size=size: held.update({size: torch.UntypedStorage(size, device="cuda")}) for size in SIZES),
        lambda: held.pop(30 * MIB),
        earlier.clear,
        torch.cuda.reset_peak_memory_stats,
        lambda: torch.UntypedStorage(16 * MIB, device="cuda"),
        torch.cuda.reset_accumulated_memory_stats,
        held.clear,
    ):
        line()
        stats = torch.cuda.memory_stats()
        history.append({name: stats[name] - start[name] for name in names})
        assert (
            torch.cuda.memory_allocated() <= torch.cuda.memory_reserved() <= torch.cuda.max_memory_reserved()
        )
    yield history


SIZES = (0, 1, 700, MIB, MIB + 1, 30 * MIB)


def test_the_statistics_are_those_of_plain_pytorch():
    histories = []
    for has_budget in (False, True):
        run = budget_with_spare(200)
        next(script := _figures_of_a_script())
        with run if has_budget else contextlib.nullcontext():
            histories.append(next(script))
    assert histories[0] == histories[1]


@needs_model_gpu
def test_reserved_memory_is_what_the_driver_has_given():
    def unreported_bytes():
        return model_gpu.counts().device_bytes - torch.cuda.memory_reserved()

    with budget_with_spare(200):
        start_bytes, reserved_bytes = unreported_bytes(), torch.cuda.memory_reserved()
        held = [block(50), block(1), block(30)]
        assert unreported_bytes() == start_bytes
        del held[0]
        assert torch.cuda.memory_reserved() == reserved_bytes + 82 * MIB
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == reserved_bytes + 32 * MIB
        assert torch.cuda.max_memory_reserved() == reserved_bytes + 82 * MIB
        assert unreported_bytes() == start_bytes
        torch.cuda.reset_peak_memory_stats()
        assert torch.cuda.max_memory_reserved() == reserved_bytes + 32 * MIB
        assert held[1].sum().item() == 30 * MIB // 4


def test_the_profiler_sees_the_pools_blocks():
    activities = [torch.profiler.ProfilerActivity.CPU]
    with (
        budget_with_spare(100),
        torch.profiler.profile(activities=activities, profile_memory=True) as profile,
    ):
        assert is_in_pool(torch.empty(3 * MIB, device="cuda"))
    assert {12 * MIB, -12 * MIB} <= {event.device_memory_usage for event in profile.events()}


def test_a_librarys_raw_memory_is_counted_and_cannot_be_freed_twice():
    with budget_with_spare(100):
        before_bytes = torch.cuda.memory_allocated()
        address = torch.cuda.caching_allocator_alloc(8 * MIB)
        assert torch.cuda.memory_allocated() == before_bytes + 8 * MIB
    torch.cuda.caching_allocator_delete(address)
    assert torch.cuda.memory_allocated() == before_bytes
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.cuda.caching_allocator_delete(address)


# Graphs and private pools


def test_a_graph_is_captured_and_replayed_between_steps_that_evict():
    def program():
        static, graph = torch.ones(MIB // 2), torch.cuda.CUDAGraph()
        results = [train_chain(steps=1)]
        with torch.cuda.graph(graph):
            output = (static * 2).exp() + 1
        torch.cuda.synchronize()
        for value in range(2):
            results.append(train_chain(steps=1))
            static.fill_(value)
            graph.replay()
            results.append(output[:100].clone())
        return results

    assert check_in_budget(program, 100, techniques=OFFLOAD).offloaded_bytes


def test_a_run_that_is_freed_during_a_capture_does_not_break_it():
    static, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with (run := budget_with_spare(100)):
        survivor = block(20)
    with torch.cuda.graph(graph):
        del survivor, run
        gc.collect()
        output = static + 1
        # This stream is no part of the capture, but waiting for the device would still break that.
        with torch.cuda.stream(torch.cuda.default_stream()):
            torch.empty(0, device="cuda")
    torch.cuda.synchronize()
    graph.replay()
    assert output.tolist() == [2] * 8


def test_a_mem_pool_gets_its_tensors_and_has_room_made_for_them():
    def program():
        first, pool = torch.randn(MIB // 2, requires_grad=True), torch.cuda.MemPool()
        hidden = chain(first, 60)
        with torch.cuda.use_mem_pool(pool):
            own = block(30)
        assert [segment["total_size"] for segment in pool.snapshot()] == [30 * MIB]
        hidden.sum().backward()
        total = own.sum()
        del own
        return first.grad, total

    assert check_in_budget(program, 120, techniques=OFFLOAD).offloaded_bytes


@pytest.mark.parametrize("is_on_side_stream", [False, True])
def test_backward_gets_room_while_a_mem_pool_is_in_use(is_on_side_stream):
    def program():
        first, pool = torch.randn(MIB // 2, requires_grad=True), torch.cuda.MemPool()
        hidden = chain(first, 60)
        hidden.register_hook(lambda gradient: gradient + block(30)[0])
        with torch.cuda.use_mem_pool(pool):
            hidden.backward(first.detach())
        return first.grad

    with torch.cuda.stream(torch.cuda.Stream() if is_on_side_stream else None):
        assert check_in_budget(program, 120, techniques=OFFLOAD).offloaded_bytes
