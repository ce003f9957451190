"""What programs and libraries rely on in PyTorch's CUDA allocator still holds with the pool in its place."""

import contextlib
import ctypes
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from commands import python
from fresh import in_fresh_process
from gpu_budgets import MIB, block, card_filled, chain, check_in_budget, start_afresh, stat
from harness import OFFLOAD, PAGE, needs_cuda, needs_model_gpu, stop_gpu_pool

import model_gpu
import superneurons
from superneurons._base import torch_private as private
from superneurons._run import monitor_of

pytestmark = [needs_cuda, pytest.mark.usefixtures("gpu_pool")]


def _budget(spare_mib, **options):
    return superneurons.budget(start_afresh() + spare_mib * MIB, device="cuda:0", **options)


def _address(tensor):
    """Unlike `data_ptr`, this doesn't keep a tensor in place."""
    return private.address_of(tensor.untyped_storage())


def _is_in_pool(tensor):
    from superneurons._backends.cuda import _pool

    return _pool.contains(tensor.device.index, _address(tensor))


def _train(depth=40, steps=2):
    first = torch.randn(MIB // 2, device="cuda", requires_grad=True)
    for _ in range(steps):
        chain(first, depth).sum().backward()
    return first.grad


def _on_another_thread(function, *args):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *args).result()


# Streams


def test_a_stream_that_its_owner_may_destroy_is_left_to_pytorch():
    side = torch.cuda.Stream()
    with _budget(100), torch.cuda.stream(side):
        assert _is_in_pool(block(4))
        with torch.cuda.stream(torch.cuda.ExternalStream(side.cuda_stream)):
            assert not _is_in_pool(block(4))


@needs_model_gpu
@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize("spare_mib", [400, 60], ids=["ample", "short"])
def test_record_stream_keeps_a_freed_block_from_being_overwritten(races, is_recorded, spare_mib):
    side = torch.cuda.Stream()
    with _budget(spare_mib, techniques=[]):
        source = block(40)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            total = source[:1000].sum()
        if is_recorded:
            source.record_stream(side)
        address = _address(source)
        del source
        successor = block(40)
        is_reused = abs(_address(successor) - address) < 40 * MIB
    assert is_reused == (spare_mib == 60 or not is_recorded)
    assert (races() == 0) == is_recorded
    assert not is_recorded or total.item() == 1000


def test_a_recorded_block_is_reused_once_its_stream_is_done():
    side = torch.cuda.Stream()
    with _budget(400):
        reserved = []
        for _ in range(4):
            block(20).record_stream(side)
            torch.empty(1, device="cuda")
            side.synchronize()
            reserved.append(torch.cuda.memory_reserved())
    assert reserved[0] == reserved[-1]


def test_streams_take_over_each_others_memory_when_it_is_short():
    streams, totals = [torch.cuda.Stream() for _ in range(3)], []
    with _budget(60) as run:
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
    with _budget(100):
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
        run = _budget(200)
        next(script := _figures_of_a_script())
        with run if has_budget else contextlib.nullcontext():
            histories.append(next(script))
    assert histories[0] == histories[1]


@needs_model_gpu
def test_reserved_memory_is_what_the_driver_has_given():
    def unreported_bytes():
        return model_gpu.counts().device_bytes - torch.cuda.memory_reserved()

    with _budget(200):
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
    with _budget(100), torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        assert _is_in_pool(torch.empty(3 * MIB, device="cuda"))
    assert {12 * MIB, -12 * MIB} <= {event.device_memory_usage for event in profile.events()}


def test_a_librarys_raw_memory_is_counted_and_cannot_be_freed_twice():
    with _budget(100):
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
        results = [_train(steps=1)]
        with torch.cuda.graph(graph):
            output = (static * 2).exp() + 1
        torch.cuda.synchronize()
        for value in range(2):
            results.append(_train(steps=1))
            static.fill_(value)
            graph.replay()
            results.append(output[:100].clone())
        return results

    assert check_in_budget(program, 100, techniques=OFFLOAD).offloaded_bytes


def test_a_run_that_is_freed_during_a_capture_does_not_break_it():
    static, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with (run := _budget(100)):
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


# Other processes


@contextlib.contextmanager
def _shared(tensor):
    """Does what the sender does. The model GPU refuses memory that another process couldn't open."""
    _, handle, size_bytes, _, counter_file, counter_offset, *_ = tensor.untyped_storage()._share_cuda_()
    assert any(handle)
    assert size_bytes == tensor.nbytes
    yield
    torch.UntypedStorage._release_ipc_counter_cuda(counter_file, counter_offset)


@pytest.mark.parametrize("is_inside", [True, False], ids=["inside", "afterwards"])
def test_a_shared_tensor_keeps_its_values_and_then_its_place(is_inside):
    with contextlib.ExitStack() as stack:
        stack.enter_context(run := _budget(100))
        tensor = torch.arange(MIB, device="cuda")
        view = tensor[5:]
        assert _is_in_pool(tensor)
        if not is_inside:
            stack.close()
        with _shared(tensor):
            address = _address(tensor)
            with run if not is_inside else contextlib.nullcontext():
                _train(steps=1)
            view.add_(1)
            with _shared(tensor):
                assert _address(tensor) == address
    assert tensor[3:8].tolist() == [3, 4, 6, 7, 8]


def test_a_tensor_whose_address_is_held_is_not_moved_to_be_shared():
    with _budget(100):
        alias = torch.from_dlpack(tensor := block(2))
        with pytest.raises(RuntimeError, match="Send a clone"):
            tensor.untyped_storage()._share_cuda_()
        tensor.add_(1)
        assert alias[0].item() == 2


@pytest.mark.parametrize("is_inside", [True, False], ids=["inside", "afterwards"])
def test_a_paged_tensor_can_be_shared(is_inside):
    def step():
        sum(weight.sum() for weight in weights).backward()
        with torch.no_grad():
            for weight in weights:
                weight.add_(weight.grad)

    with contextlib.ExitStack() as stack:
        stack.enter_context(run := _budget(100, techniques=PAGE))
        weights = [
            torch.full((MIB,), float(number), device="cuda", requires_grad=True) for number in range(16)
        ]
        step()
        if not is_inside:
            stack.close()
        paged = next(weight for weight in weights if not _is_in_pool(weight))
        with _shared(paged):
            address = _address(paged)
            with run if not is_inside else contextlib.nullcontext():
                step()
                block(40)
            assert _address(paged) == address
    assert [weight.sum().item() / MIB for weight in weights] == list(range(3, 19))  # The gradients add up.


def test_a_forked_child_can_drop_the_run_without_touching_the_gpu():
    with (run := _budget(100)):
        tensor = block(20)
    reserved_bytes = torch.cuda.memory_reserved()
    if not (child := os.fork()):
        status = 1
        try:
            del tensor, run
            gc.collect()
            status = int(torch._C._cuda_memoryStats(0)["reserved_bytes"]["all"]["current"] != reserved_bytes)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@needs_model_gpu
@pytest.mark.parametrize("is_before_entry", [True, False], ids=["before", "in mid-step"])
def test_a_card_that_another_process_fills_is_trained_on_with_what_is_left(is_before_entry):
    torch.manual_seed(0)
    expected = _train(depth=60, steps=1).cpu()
    run = _budget(2000, techniques=OFFLOAD)
    torch.manual_seed(0)
    with contextlib.ExitStack() as stack:
        if is_before_entry:
            stack.enter_context(card_filled(80))
        with run:
            first = torch.randn(MIB // 2, device="cuda", requires_grad=True)
            hidden = chain(first, 20)
            if not is_before_entry:
                stack.enter_context(card_filled(40))
            chain(hidden, 40).sum().backward()
    assert torch.equal(first.grad.cpu(), expected)
    assert run.report().offloaded_bytes
    assert "can get only" in str(run.report())


# Before and after the budget


def test_tensors_from_before_the_budget_count_and_give_their_memory_to_it():
    run = _budget(100, techniques=[])
    earlier = block(60)
    with run:
        with pytest.raises(superneurons.BudgetError):
            block(60)
        assert earlier.sum().item() == 15 * MIB
        del earlier
        assert _is_in_pool(block(80))
    assert torch.cuda.max_memory_reserved() <= run.report().budget_bytes


@pytest.mark.parametrize("size_bytes", [4, 2 * MIB])
def test_a_tensor_that_outlives_the_run_keeps_only_its_own_pages(size_bytes):
    run, reserved_bytes = _budget(300), torch.cuda.memory_reserved()
    with run:
        others = [block(50), block(50)]
        survivor = torch.full((size_bytes // 4,), 3.0, device="cuda")
        others.append(block(100))
    del run, others
    gc.collect()
    later = torch.ones(1, device="cuda")
    assert not _is_in_pool(later)
    assert torch.cuda.memory_reserved() <= reserved_bytes + 4 * MIB
    assert survivor.resize_(MIB)[: size_bytes // 4].sum().item() == size_bytes // 4 * 3
    del survivor, later
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == reserved_bytes


def test_the_limit_ends_with_the_block():
    with (run := _budget(40)):
        block(10)
    assert block(80)[-1].item() == 1
    assert torch.cuda.max_memory_reserved() > run.report().budget_bytes
    assert torch.cuda.get_per_process_memory_fraction() == 1


def test_a_callback_that_outlasts_the_block_does_not_bring_the_limit_back():
    with (run := _budget(40)):
        block(10)
    monitor_of(run).device._update_limit()
    assert block(80)[-1].item() == 1


@pytest.mark.parametrize("is_training", [True, False])
def test_cublas_workspace_stays_out_of_the_arena_and_no_second_one_is_left(is_training):
    run = _budget(500)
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


# Threads


def test_another_thread_has_room_made_for_it():
    def program():
        first = torch.randn(MIB // 2, requires_grad=True)
        hidden = chain(first, 60)
        total = _on_another_thread(lambda: block(60).sum())
        hidden.sum().backward()
        return first.grad, total

    assert check_in_budget(program, 100, techniques=OFFLOAD).offloaded_bytes


def test_threads_allocate_and_free_while_steps_evict():
    def churn(value, is_done):
        with torch.cuda.stream(torch.cuda.Stream()):
            while True:
                for count in (100, MIB // 8, MIB // 2):
                    assert torch.full((count,), value, device="cuda")[-1].item() == value
                if is_done.wait(0.002):
                    return

    def program():
        is_done = threading.Event()
        with ThreadPoolExecutor(2) as executor:
            churning = [executor.submit(churn, value, is_done) for value in (1.0, 2.0)]
            try:
                return _train()
            finally:
                is_done.set()
                for each in churning:
                    each.result()

    assert check_in_budget(program, 70, techniques=OFFLOAD).offloaded_bytes


# The user's own cap


@contextlib.contextmanager
def _capped(size_bytes):
    torch.cuda.set_per_process_memory_fraction(size_bytes / torch.cuda.mem_get_info()[1])
    try:
        yield torch.cuda.get_per_process_memory_fraction()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("is_before_entry", [True, False], ids=["before", "inside"])
def test_a_memory_fraction_below_the_budget_holds(is_before_entry):
    run = _budget(2000, techniques=OFFLOAD)
    cap_bytes = torch.cuda.memory_reserved() + 70 * MIB
    with contextlib.ExitStack() as stack:
        if is_before_entry:
            fraction = stack.enter_context(_capped(cap_bytes))
        with run:
            if not is_before_entry:
                fraction = stack.enter_context(_capped(cap_bytes))
            _train()
        with pytest.raises(torch.OutOfMemoryError):
            block(80)
        assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(fraction)
    assert run.report().offloaded_bytes
    assert torch.cuda.max_memory_reserved() <= cap_bytes


# Where the pool can't run


def _check_the_plain_path_runs(reason):
    report = check_in_budget(lambda: _train(depth=90), 120, techniques=OFFLOAD)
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
        _train()
    assert run.report().offloaded_bytes

    for stream in (torch.cuda.Stream(1), torch.cuda.default_stream(1)):
        torch.cuda.empty_cache()
        with run:
            source, target = block(4), torch.empty(MIB, device="cuda:1")
            torch.cuda.synchronize(0)
            copy = ctypes.CDLL("libcuda.so.1").cuMemcpyAsync
            with torch.cuda.device(1):
                words = _address(target), _address(source), 4 * MIB, stream.cuda_stream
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
