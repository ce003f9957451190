"""The model GPU itself."""

import copy
import ctypes
import gc
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ctypes import byref, c_int, c_uint64
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import needs_cuda, needs_model_gpu, stop_gpu_pool
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import model_gpu

pytestmark = [needs_cuda, needs_model_gpu]

LENGTH = 1024
MIB = 2**20
PAGE = 2 * MIB
INVALID_VALUE, INVALID_CONTEXT, INVALID_HANDLE, NOT_READY, NOT_SUPPORTED = 1, 201, 400, 600, 801
NewRaces = Callable[[], int]


@pytest.fixture(autouse=True)
def _lift_pinning_limit() -> Iterator[None]:
    yield
    model_gpu.limit_pinning(None)


def on_device(value: float) -> Tensor:
    tensor = torch.full((LENGTH,), value, device="cuda")
    torch.cuda.synchronize()
    return tensor


def pinned(value: float) -> Tensor:
    return torch.full((LENGTH,), value).pin_memory()


def start_copy(target: Tensor, source: Tensor, *, after_compute: bool = True) -> torch.cuda.Event:
    stream = torch.cuda.Stream()
    if after_compute:
        stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        target.copy_(source, non_blocking=True)
    return stream.record_event()


def holds(tensor: Tensor, value: float) -> bool:
    return bool((tensor.cpu() == value).all())


@pytest.mark.parametrize("waits", [True, False])
def test_compute_must_wait_for_a_copy(waits: bool, races: NewRaces) -> None:
    target = on_device(0.0)
    copied = start_copy(target, pinned(1.0))
    if waits:
        copied.wait()
    assert holds(target * 2, 2.0) == waits
    assert (races() == 0) == waits


@pytest.mark.parametrize("waits", [True, False])
def test_a_copy_must_wait_for_compute(waits: bool, races: NewRaces) -> None:
    source, target = on_device(1.0), pinned(0.0)
    start_copy(target, source.mul_(2), after_compute=waits).synchronize()
    assert holds(target, 2.0) == waits
    assert (races() == 0) == waits


@pytest.mark.parametrize("waits", [True, False])
def test_a_copy_must_wait_for_compute_that_reads_its_target(waits: bool, races: NewRaces) -> None:
    source, target = pinned(1.0), on_device(0.0)
    target.neg()
    start_copy(target, source, after_compute=waits).synchronize()
    assert holds(target, 1.0) == waits
    assert (races() == 0) == waits


@pytest.mark.parametrize("is_kept", [True, False])
def test_the_allocator_must_not_reuse_the_source_of_a_copy(is_kept: bool, races: NewRaces) -> None:
    source, target, stream = on_device(1.0), pinned(0.0), torch.cuda.Stream()
    address = source.data_ptr()
    with torch.cuda.stream(stream):
        target.copy_(source, non_blocking=True)
    if is_kept:
        source.record_stream(stream)
    del source
    assert (torch.zeros(LENGTH, device="cuda").data_ptr() != address) == is_kept
    stream.synchronize()
    assert holds(target, 1.0) == is_kept
    assert (races() == 0) == is_kept


def test_a_kernel_that_overwrites_the_source_of_a_copy_spoils_only_the_copy(races: NewRaces) -> None:
    source, target = on_device(1.0), pinned(0.0)
    copied = start_copy(target, source)
    source.mul_(2)
    copied.synchronize()
    assert target.isnan().all()
    assert holds(source, 2.0)
    assert races() == 1


def test_the_host_must_not_overwrite_the_source_of_a_copy(races: NewRaces) -> None:
    source, target = pinned(1.0), on_device(0.0)
    copied = start_copy(target, source)
    source.zero_()
    copied.synchronize()
    assert target.isnan().all()
    assert races() == 1


def test_the_host_must_not_unpin_the_target_of_a_copy(races: NewRaces) -> None:
    target, runtime = torch.zeros(LENGTH), torch.cuda.cudart()
    runtime.cudaHostRegister(target.data_ptr(), target.nbytes, 0)
    copied = start_copy(target, on_device(1.0))
    runtime.cudaHostUnregister(target.data_ptr())
    copied.synchronize()
    assert target.isnan().all()
    assert races() == 1


def test_a_copy_lands_once_it_has_been_polled_a_few_times() -> None:
    target = pinned(0.0)
    copied = start_copy(target, on_device(1.0))
    assert not copied.query()
    assert target.isnan().all()
    assert any(copied.query() for _ in range(10))
    assert holds(target, 1.0)


def test_streams_may_write_different_columns(races: NewRaces) -> None:
    matrix = on_device(0.0).view(-1, 2)
    for column in matrix.unbind(1):
        with torch.cuda.stream(torch.cuda.Stream()):
            column.fill_(1)
    torch.cuda.synchronize()
    assert holds(matrix, 1.0)
    assert races() == 0


def test_backward_on_a_side_stream_and_copies_on_other_threads_are_not_races(races: NewRaces) -> None:
    def differentiate(value: float) -> Tensor:
        with torch.cuda.stream(torch.cuda.Stream()):
            weight = torch.full((LENGTH,), value).cuda().requires_grad_()
            return torch.autograd.grad(weight.square().sum(), weight)[0].cpu()

    with ThreadPoolExecutor(2) as threads:
        gradients = list(threads.map(differentiate, [1.0, 2.0, 3.0]))
    assert all(map(holds, gradients, [2.0, 4.0, 6.0]))
    assert races() == 0


@pytest.mark.parametrize("draw", [torch.rand_like, torch.bernoulli, F.dropout])
def test_random_ops_depend_only_on_the_cuda_generator(draw: Callable[[Tensor], Tensor]) -> None:
    halves, cpu_state = on_device(0.5), torch.get_rng_state()
    generator = torch.cuda.default_generators[0]
    earlier, present = generator.clone_state(), generator.graphsafe_get_state()
    first, second = draw(halves), draw(halves)
    generator.graphsafe_set_state(earlier)
    replayed = draw(halves)
    generator.graphsafe_set_state(present)
    assert torch.equal(first, replayed)
    assert not torch.equal(first, second)
    assert torch.equal(cpu_state, torch.get_rng_state())


def test_a_given_generator_is_used_instead_of_the_default_one() -> None:
    generator = torch.Generator("cuda").manual_seed(1)
    clone, default_state = generator.clone_state(), torch.cuda.get_rng_state()
    first, second = (torch.randn(LENGTH, device="cuda", generator=given) for given in (generator, clone))
    assert torch.equal(first, second)
    assert generator.get_offset() > 0
    assert torch.equal(default_state, torch.cuda.get_rng_state())


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        pytest.param(lambda: nn.LSTM(8, 8), (3, 2, 8), id="lstm"),
        pytest.param(lambda: nn.GRU(8, 8), (3, 2, 8), id="gru"),
        pytest.param(lambda: nn.RMSNorm(8), (3, 2, 8), id="rms-norm"),
        pytest.param(lambda: nn.BatchNorm1d(2), (3, 2, 8), id="batch-norm"),
        pytest.param(lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0), (3, 2, 8), id="attention"),
        pytest.param(lambda: nn.ConvTranspose2d(2, 4, 3), (3, 2, 5, 5), id="transposed"),
        pytest.param(lambda: nn.Conv2d(2, 4, 3, groups=2), (3, 2, 5, 5), id="depthwise-2d"),
        pytest.param(lambda: nn.Conv3d(2, 4, 3, groups=2), (3, 2, 5, 5, 5), id="depthwise-3d"),
    ],
)
def test_layers_agree_with_the_cpu(build: Callable[[], nn.Module], shape: tuple[int, ...]) -> None:
    def run(layer: nn.Module, inputs: Tensor) -> tuple[Tensor, ...]:
        result = layer(inputs.requires_grad_())
        result = result[0] if isinstance(result, tuple) else result
        return result, *torch.autograd.grad(result.sin().sum(), [inputs, *layer.parameters()])

    torch.manual_seed(0)
    layer, inputs = build(), torch.randn(shape)
    actual = run(copy.deepcopy(layer).cuda(), inputs.cuda())
    torch.testing.assert_close(actual, run(layer, inputs), check_device=False, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kernel", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], ids=str)
def test_fused_attention_agrees_with_the_plain_one(kernel):
    torch.manual_seed(0)
    operands = [
        torch.randn(2, 2, 16, 8, device="cuda", dtype=torch.half, requires_grad=True) for _ in range(3)
    ]

    def run(backend, **options):
        with sdpa_kernel(backend):
            result = nn.functional.scaled_dot_product_attention(*operands, is_causal=True, **options)
        return result, *torch.autograd.grad(result.sum(), operands)

    torch.testing.assert_close(run(kernel), run(SDPBackend.MATH), atol=1e-2, rtol=1e-2)
    # The result is linear in the values, so this holds only if backward drops what forward did.
    result, *_, value_grad = run(kernel, dropout_p=0.5)
    torch.testing.assert_close(
        result.float().sum(), (value_grad.float() * operands[2]).sum(), atol=0.1, rtol=0
    )
    assert not torch.equal(result, run(kernel, dropout_p=0.5)[0])


def test_results_come_from_the_caching_allocator() -> None:
    gc.collect()
    stop_gpu_pool()
    ones, resized = on_device(1.0), torch.empty(0, device="cuda")
    before_bytes = torch.cuda.memory_allocated()
    assert holds(torch.add(ones, 1, out=resized), 2.0)
    assert torch.cuda.memory_allocated() == before_bytes + ones.nbytes

    torch.cuda.empty_cache()
    too_many = ones[0].expand(torch.cuda.memory_reserved())
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            too_many.neg()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_pinning_beyond_the_limit_leaves_an_error_for_the_next_launch_on_its_thread() -> None:
    first, second, runtime = torch.zeros(LENGTH), torch.zeros(LENGTH), torch.cuda.cudart()
    ones = on_device(1.0)
    model_gpu.limit_pinning(model_gpu.counts().pinned_bytes + first.nbytes)
    assert int(runtime.cudaHostRegister(first.data_ptr(), first.nbytes, 0)) == 0
    assert int(runtime.cudaHostRegister(second.data_ptr(), second.nbytes, 0)) != 0
    runtime.cudaHostUnregister(first.data_ptr())
    with ThreadPoolExecutor(1) as other_thread:
        assert holds(other_thread.submit(ones.neg).result(), -1.0)
    with pytest.raises(RuntimeError, match="out of memory"):
        ones.neg()
    assert holds(ones.neg(), -1.0)


def test_a_copy_whose_direction_does_not_match_its_addresses_is_counted() -> None:
    # An earlier budget may have redirected PyTorch's own copies, so this calls CUDA itself.
    host, target = pinned(1.0), pinned(0.0).cuda()
    addresses = ctypes.c_void_p(target.data_ptr()), ctypes.c_void_p(host.data_ptr())
    host_to_device, device_to_device, inferred = 1, 3, 4
    for kind, count in (host_to_device, 0), (device_to_device, 1), (inferred, 0):
        before = model_gpu.counts().misdirected_copies
        target.zero_()
        assert not ctypes.CDLL(None).cudaMemcpy(*addresses, ctypes.c_size_t(host.nbytes), kind)
        assert holds(target, 1.0)
        assert model_gpu.counts().misdirected_copies == before + count


def test_sleep_keeps_the_device_busy() -> None:
    before_seconds = model_gpu.counts().busy_seconds
    torch.cuda._sleep(2_000_000_000)
    assert model_gpu.counts().busy_seconds - before_seconds == pytest.approx(1, rel=0.1)


def test_work_on_a_second_device_is_ordered_with_the_first() -> None:
    program = """
import model_gpu, torch
model_gpu.prepare_torch()
doubled = torch.ones(2, device="cuda:1") * 2
print(doubled.to("cuda:0").neg().tolist(), model_gpu.counts().races, model_gpu.counts().bytes_to_peer)
"""
    variables = model_gpu.environment(computing=True) | {"MODEL_GPU_COUNT": "2", "MODEL_GPU_PEER_GBS": "300"}
    output = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True)
    assert output == "[-2.0, -2.0] 0 8\n"


def driver(name: str, *arguments: object) -> int:
    """Calls the driver as a C program would find it, and returns its error."""
    widened = [c_uint64(argument) if isinstance(argument, int) else argument for argument in arguments]
    return getattr(ctypes.CDLL("libcuda.so.1"), name)(*widened)


def made_by(name: str, *arguments: object) -> int:
    result = c_uint64()
    assert driver(name, byref(result), *arguments) == 0
    return result.value


# These are a `CUmemAllocationProp` and a `CUmemAccessDesc` for the first device.
ON_DEVICE, READ_AND_WRITE = (c_int * 8)(1, 0, 1, 0), (c_int * 3)(1, 0, 3)


def map_at(address: int, size_bytes: int) -> None:
    handle = made_by("cuMemCreate", size_bytes, ON_DEVICE, 0)
    assert driver("cuMemMap", address, size_bytes, 0, handle, 0) == 0
    assert driver("cuMemRelease", handle) == 0
    assert driver("cuMemSetAccess", address, size_bytes, READ_AND_WRITE, 1) == 0


def tensor_at(address: int) -> Tensor:
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device(0), 4 * LENGTH)
    return torch.empty(0, device="cuda").set_(storage)


@pytest.fixture
def reserved() -> Iterator[int]:
    size_bytes = 4 * torch.cuda.mem_get_info()[1]
    address = made_by("cuMemAddressReserve", size_bytes, 0, 0, 0)
    yield address
    assert driver("cuMemAddressFree", address, size_bytes) == 0


def test_released_memory_lives_until_it_is_unmapped(reserved: int) -> None:
    across_both, before_bytes = tensor_at(reserved + PAGE - 8), model_gpu.counts().device_bytes
    map_at(reserved, PAGE)
    map_at(reserved + PAGE, 2 * PAGE)
    assert holds(across_both.fill_(3), 3.0)
    assert model_gpu.counts().device_bytes == before_bytes + 3 * PAGE
    assert driver("cuMemUnmap", reserved, 3 * PAGE) == 0
    assert model_gpu.counts().device_bytes == before_bytes


def test_misuse_of_virtual_memory_is_refused(reserved: int) -> None:
    map_at(reserved, 2 * PAGE)
    handle, vacant = made_by("cuMemCreate", 2 * PAGE, ON_DEVICE, 0), reserved + 2 * PAGE
    assert driver("cuMemCreate", byref(c_uint64()), MIB, ON_DEVICE, 0) == INVALID_VALUE
    for overlapping_unaligned_or_unreserved in (reserved + PAGE, vacant + MIB, reserved - 2 * PAGE):
        assert (
            driver("cuMemMap", overlapping_unaligned_or_unreserved, 2 * PAGE, 0, handle, 0) == INVALID_VALUE
        )
    assert driver("cuMemMap", vacant, PAGE, 0, handle, 0) == NOT_SUPPORTED
    for part_or_too_much in (PAGE, 3 * PAGE):
        assert driver("cuMemUnmap", reserved, part_or_too_much) == INVALID_VALUE
        assert driver("cuMemSetAccess", reserved, part_or_too_much, READ_AND_WRITE, 1) == INVALID_VALUE
    assert driver("cuMemcpyAsync", vacant - 4, reserved, 8, 0) == INVALID_VALUE
    assert driver("cuMemFree_v2", reserved) == INVALID_VALUE
    assert driver("cuMemAddressFree", reserved, 4 * torch.cuda.mem_get_info()[1]) == INVALID_VALUE
    assert [driver("cuMemRelease", handle) for _ in range(2)] == [0, INVALID_VALUE]
    assert driver("cuMemUnmap", reserved, 2 * PAGE) == 0


@pytest.mark.parametrize("waits", [True, False])
def test_the_drivers_events_order_a_copy_and_an_unmap(waits: bool, reserved: int, races: NewRaces) -> None:
    map_at(reserved, PAGE)
    target, side, event = pinned(0.0), torch.cuda.Stream().cuda_stream, made_by("cuEventCreate", 2)
    tensor_at(reserved).fill_(1)
    assert driver("cuEventRecord", event, 0) == driver("cuStreamWaitEvent", side, event, 0) == 0
    assert driver("cuMemcpyAsync", target.data_ptr(), reserved, target.nbytes, side) == 0
    assert driver("cuEventRecord", event, side) == 0
    assert driver("cuEventQuery", event) == NOT_READY
    if waits:
        assert driver("cuEventSynchronize", event) == driver("cuEventQuery", event) == 0
    assert driver("cuMemUnmap", reserved, PAGE) == driver("cuStreamSynchronize", side) == 0
    assert holds(target, 1.0) == waits
    assert (races() == 0) == waits
    assert [driver("cuEventDestroy_v2", event) for _ in range(2)] == [0, INVALID_HANDLE]


def test_a_new_thread_has_no_context_until_it_takes_one_or_uses_the_runtime() -> None:
    def check() -> None:
        context = made_by("cuDevicePrimaryCtxRetain", made_by("cuDeviceGet", 0))
        assert driver("cuEventCreate", byref(c_uint64()), 0) == INVALID_CONTEXT
        assert driver("cuCtxPushCurrent_v2", context) == driver("cuCtxSynchronize") == 0
        assert made_by("cuCtxPopCurrent_v2") == context
        assert made_by("cuCtxGetCurrent") == 0
        on_device(1.0)
        assert made_by("cuCtxGetCurrent") == context
        assert driver("cuCtxSetCurrent", 0) == 0
        assert driver("cuCtxSynchronize") == INVALID_CONTEXT

    with ThreadPoolExecutor(1) as thread:
        thread.submit(check).result()


def run_in_child(check: Callable[[], None], *, computing: bool, **variables: str) -> None:
    program = f"import model_gpu, {__name__}; model_gpu.prepare_torch(); {__name__}.{check.__name__}()"
    variables = model_gpu.environment(computing) | variables
    subprocess.run([sys.executable, "-c", program], env=variables, cwd=Path(__file__).parent, check=True)


def check_a_fault() -> None:
    ones, address = on_device(1.0), made_by("cuMemAddressReserve", PAGE, 0, 0, 0)
    map_at(address, PAGE)
    stale = tensor_at(address).fill_(1)
    torch.cuda.synchronize()
    assert driver("cuMemUnmap", address, PAGE) == 0
    for call in (stale.neg_, torch.cuda.synchronize, ones.neg_):
        with pytest.raises(RuntimeError, match="illegal memory access"):
            call()


def test_a_kernel_on_unmapped_memory_faults_for_good() -> None:
    run_in_child(check_a_fault, computing=True)


def seconds_in(call: Callable[[], object]) -> float:
    before_seconds = model_gpu.now()
    call()
    return model_gpu.now() - before_seconds


def check_costs_in_simulated_time() -> None:
    address, host = made_by("cuMemAddressReserve", 16 * PAGE, 0, 0, 0), torch.empty(500_000)
    assert seconds_in(lambda: map_at(address, 16 * PAGE)) == pytest.approx(42e-6, rel=0.01)
    assert seconds_in(lambda: driver("cuMemUnmap", address, 16 * PAGE)) == pytest.approx(30e-6, rel=0.01)
    pin = torch.cuda.cudart().cudaHostRegister
    assert seconds_in(lambda: pin(host.data_ptr(), host.nbytes, 0)) == pytest.approx(1e-3, rel=0.01)


def mib_outside_the_allocator() -> float:
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return (total_bytes - free_bytes - torch.cuda.memory_reserved()) / MIB


def check_memory_outside_the_allocator() -> None:
    assert mib_outside_the_allocator() == 527
    matrix = torch.empty(8, 8, device="cuda").neg_().neg_()
    assert mib_outside_the_allocator() == 527.5
    matrix.mm(matrix)
    assert mib_outside_the_allocator() == 527.5 + 2 + 64
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: matrix.neg_().mm(matrix)).result()
    assert mib_outside_the_allocator() == 527.5 + 2 + 2 * 64
    the_rest = made_by("cuMemAlloc_v2", torch.cuda.mem_get_info()[0])
    with pytest.raises(RuntimeError, match="CUDA error: out of memory"):
        matrix.abs_()
    assert driver("cuMemFree_v2", the_rest) == 0
    matrix.abs_()


def check_a_timed_graph() -> None:
    matrix, graph = torch.empty(8, 8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        before = model_gpu.counts()
        matrix.mm(matrix).neg_().clone()
    assert model_gpu.counts().kernels == before.kernels
    graph.replay()
    assert model_gpu.counts().kernels == before.kernels + 3


def check_the_disk() -> None:
    buffer = memoryview(torch.empty(30 * MIB, dtype=torch.uint8, pin_memory=True).numpy())
    with tempfile.TemporaryFile() as file, ThreadPoolExecutor(2) as threads:
        started, seconds = model_gpu.now(), len(buffer) / 3e9
        os.pwrite(file.fileno(), buffer, 0)
        assert model_gpu.now() - started == pytest.approx(seconds, rel=0.01)
        assert (os.fstat(file.fileno()).st_size, os.fstat(file.fileno()).st_blocks) == (len(buffer), 0)

        # Threads that serve the disk take turns at it, and hold up no others.
        ends = threads.map(lambda _: os.preadv(file.fileno(), [buffer], 0) and model_gpu.now(), range(2))
        assert max(ends) - started == pytest.approx(3 * seconds, rel=0.01)
        assert model_gpu.now() - started == pytest.approx(seconds, rel=0.01)
    assert (model_gpu.counts().bytes_to_disk, model_gpu.counts().bytes_from_disk) == (30 * MIB, 60 * MIB)


def check_timed_mode() -> None:
    assert not model_gpu.is_computing()
    check_memory_outside_the_allocator()
    check_costs_in_simulated_time()
    assert torch.cuda.mem_get_info(1) == ((1024 - 527) * MIB, 1024 * MIB)
    check_a_timed_graph()
    check_the_disk()
    check_a_fault()


def test_a_child_in_timed_mode_pays_for_memory_and_mapping() -> None:
    # The host's own time would blur the simulated costs.
    variables = {"MODEL_GPU_COUNT": "2", "MODEL_GPU_GIB": "1", "MODEL_GPU_HOST_SPEED": "1e9"}
    run_in_child(check_timed_mode, computing=False, **variables)


def test_virtual_memory_can_be_unsupported() -> None:
    program = """
from ctypes import CDLL, byref, c_uint64 as word
driver, has_it = CDLL("libcuda.so.1"), word(1)
driver.cuDeviceGetAttribute(byref(has_it), 102, 0)
print(has_it.value, driver.cuMemAddressReserve(byref(word()), word(2**21), word(), word(), word()))
"""
    variables = model_gpu.environment(computing=False) | {"MODEL_GPU_VIRTUAL_MEMORY": "0"}
    output = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True)
    assert output == f"0 {NOT_SUPPORTED}\n"


def test_a_graph_runs_only_when_it_is_replayed() -> None:
    source, total, host, graph = on_device(1.0), on_device(0.0), pinned(0.0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        halved = source.long() // torch.full_like(source, 2, dtype=torch.long)
        host.copy_(total.add_(halved), non_blocking=True)
    assert holds(total, 0.0)
    assert holds(host, 0.0)
    for value, expected in [(4.0, 2.0), (6.0, 5.0)]:
        source.fill_(value)
        graph.replay()
        torch.cuda.synchronize()
        assert holds(halved, value / 2)
        assert holds(host, expected)


def test_replayed_training_has_the_bits_of_eager_training() -> None:
    def train(is_graphed: bool) -> list[Tensor]:
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Embedding(9, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 9)).cuda()
        optimizer, graph = torch.optim.SGD(layers.parameters(), 0.1), torch.cuda.CUDAGraph()

        def step() -> None:
            optimizer.zero_grad()
            tokens = torch.randint(9, (16,), device="cuda")
            F.cross_entropy(layers(tokens), tokens).backward()
            optimizer.step()

        if is_graphed:
            with torch.cuda.graph(graph):
                step()
            # Torch 2.11 writes the generator's seed on the capture's stream, and a replay doesn't wait.
            torch.cuda.synchronize()
        for _ in range(3):
            graph.replay() if is_graphed else step()
        return list(layers.state_dict().values())

    assert all(map(torch.equal, train(is_graphed=True), train(is_graphed=False)))


def test_graphs_that_share_a_pool_reuse_its_memory_and_nothing_else_does() -> None:
    ones, pool, addresses = on_device(1.0), torch.cuda.graph_pool_handle(), []
    graphs = [torch.cuda.CUDAGraph() for _ in range(2)]
    for graph in graphs:
        with torch.cuda.graph(graph, pool=pool):
            addresses.append(ones.neg().data_ptr())
    assert addresses[0] == addresses[1] != ones.neg().data_ptr()
    graphs[0].replay()
    assert holds(tensor_at(addresses[0]), -1.0)


def test_a_memory_pool_has_segments_of_its_own() -> None:
    ones, pool = on_device(1.0), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        inside = ones.neg()
    assert [segment["address"] for segment in pool.snapshot()] == [inside.data_ptr()]
    assert holds(inside, -1.0)
    del inside


GLOBAL, THREAD_LOCAL, RELAXED = range(3)
UNSUPPORTED, INVALIDATED, UNJOINED, ISOLATION, IMPLICIT, CAPTURED_EVENT = 900, 901, 904, 905, 906, 907


@contextmanager
def capturing(*, ends_with: int, mode: int = GLOBAL, is_blocking: bool = False) -> Iterator[int]:
    """Captures without PyTorch, whose allocator and generators may not recover from a failed capture."""
    torch.cuda.synchronize()
    stream = made_by("cuStreamCreate", int(not is_blocking))
    assert driver("cudaStreamBeginCapture", stream, mode) == 0
    try:
        yield stream
    finally:
        error = driver("cudaStreamEndCapture", stream, byref(c_uint64()))
        driver("cudaGetLastError")
    assert error == ends_with


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda stream, _: driver("cuStreamSynchronize", stream), UNSUPPORTED),
        (lambda *_: driver("cuCtxSynchronize"), UNSUPPORTED),
        (lambda _, event: driver("cuEventQuery", event), UNSUPPORTED),
        (lambda *_: driver("cudaMalloc", byref(c_uint64()), 8), UNSUPPORTED),
        (lambda stream, event: driver("cuStreamWaitEvent", stream, event, 0), ISOLATION),
        (lambda _, event: driver("cuEventRecord", event, 0), IMPLICIT),
        (
            lambda stream, event: driver("cuEventRecord", event, stream) or driver("cuEventQuery", event),
            CAPTURED_EVENT,
        ),
    ],
)
def test_an_illegal_call_invalidates_a_capture(call: Callable[[int, int], int], error: int) -> None:
    event = torch.cuda.current_stream().record_event()
    with capturing(ends_with=INVALIDATED, is_blocking=True) as stream:
        assert call(stream, event.cuda_event) == error
        status = c_int()
        assert (driver("cuStreamIsCapturing", stream, byref(status)), status.value) == (0, 2)


def test_the_modes_of_a_capture_and_a_thread_decide_whether_an_unsafe_call_is_legal() -> None:
    event, mode = torch.cuda.current_stream().record_event(), c_int(RELAXED)
    with ThreadPoolExecutor(1) as thread:
        for capture_mode, error, ending in [(GLOBAL, UNSUPPORTED, INVALIDATED), (THREAD_LOCAL, 0, 0)]:
            with capturing(ends_with=ending, mode=capture_mode):
                assert thread.submit(driver, "cuEventQuery", event.cuda_event).result() == error
    with capturing(ends_with=0):
        driver("cuThreadExchangeStreamCaptureMode", byref(mode))
        error = driver("cuEventQuery", event.cuda_event)
        driver("cuThreadExchangeStreamCaptureMode", byref(mode))
    assert (error, mode.value) == (0, RELAXED)


@pytest.mark.parametrize("joins", [True, False])
def test_a_stream_that_enters_a_capture_must_join_it_again(joins: bool) -> None:
    ones, side = on_device(1.0), torch.cuda.Stream()
    with capturing(ends_with=0 if joins else UNJOINED) as handle:
        origin = torch.cuda.ExternalStream(handle)
        side.wait_stream(origin)
        with torch.cuda.stream(side):
            ones.neg_()
        if joins:
            origin.wait_stream(side)
    assert holds(ones, 1.0)


def test_an_op_that_waits_for_its_result_cannot_be_captured() -> None:
    ones = on_device(1.0)
    with (
        capturing(ends_with=INVALIDATED) as handle,
        torch.cuda.stream(torch.cuda.ExternalStream(handle)),
        pytest.raises(RuntimeError, match="not permitted when stream is capturing"),
    ):
        ones.nonzero()


def test_only_allocated_memory_can_be_shared_with_another_process(reserved: int) -> None:
    storage = on_device(1.0).untyped_storage()
    device, handle, size_bytes, _, counter_file, counter_offset, event_handle, _ = storage._share_cuda_()
    assert (device, size_bytes) == (0, storage.nbytes())
    assert any(handle)
    assert any(event_handle)
    torch.UntypedStorage._release_ipc_counter_cuda(counter_file, counter_offset)
    map_at(reserved, PAGE)
    assert driver("cudaIpcGetMemHandle", (c_int * 16)(), reserved) == INVALID_VALUE
    assert driver("cudaGetLastError") == INVALID_VALUE
    assert driver("cuMemUnmap", reserved, PAGE) == 0


def test_gelu_rounds_alike_in_any_layout():
    numbers = torch.randn(64, 64, device="cuda")
    assert torch.equal(F.gelu(numbers[:, ::2]), F.gelu(numbers)[:, ::2])
    assert F.gelu(numbers.T).stride() == numbers.T.stride()
