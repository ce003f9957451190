"""Measures the model GPU's constants on a card. Run it in a fresh process, with nothing else on that card.

Its first figures are named after the model's variables, and the rest check what the model builds in.
"""

import ctypes
import json
import statistics
import threading
import time
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import model_gpu

MIB, GIB = 1 << 20, 1 << 30
Figures = dict[str, float]
clock = model_gpu.now if model_gpu.is_active() else time.perf_counter


def host_seconds(work: Callable[[], object]) -> float:
    started = clock()
    work()
    return clock() - started


def device_seconds(work: Callable[[], object], repeats: int = 10) -> float:
    """Returns the mean time of a call, after one that loads its kernels."""
    work()
    torch.cuda.synchronize()
    started = clock()
    for _ in range(repeats):
        work()
    torch.cuda.synchronize()
    return (clock() - started) / repeats


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def call_driver(name: str, *arguments: object) -> float:
    """Returns the seconds that the call took."""
    function, started = getattr(ctypes.CDLL("libcuda.so.1"), name), clock()
    result = function(*arguments)
    seconds = clock() - started
    if result:
        raise RuntimeError(f"{name} failed with CUDA's error {result}.")
    return seconds


def unseen_memory() -> Figures:
    """Measures what the card holds beyond PyTorch's allocator."""

    def unseen_mib() -> float:
        torch.cuda.synchronize()
        free_bytes, card_bytes = torch.cuda.mem_get_info()
        return (card_bytes - free_bytes - torch.cuda.memory_reserved()) / MIB

    def multiply() -> None:
        torch.cuda.synchronize()  # It gives a new thread its context.
        values @ values

    def launch(names: str) -> int:
        operands = [values.to(dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)]
        return len([getattr(torch, name)(operand) for name in names.split() for operand in operands])

    unused, values = unseen_mib(), random(1024, 1024)
    launch("sin cos exp log tanh sigmoid erf abs neg sqrt rsqrt relu floor ceil atan sum")
    with_context = unseen_mib()
    count = launch("asin acos sinh cosh log1p expm1 round sign reciprocal mean std amax argmax sort any tril")
    with_kernels = unseen_mib()
    multiply()
    with_library = unseen_mib()
    (thread := threading.Thread(target=multiply)).start()
    thread.join()
    handle_mib = unseen_mib() - with_library
    return {
        "GIB": torch.cuda.mem_get_info()[1] / GIB,
        "CONTEXT_MIB": with_context,
        "a context before its first kernels, MiB": unused,
        "KERNEL_MIB": (with_kernels - with_context) / count,
        "LIBRARY_MIB": with_library - with_kernels - handle_mib,
        "HANDLE_MIB": handle_mib,
    }


def kernels() -> Figures:
    """The products run for half a second each, since a card slows down under a lasting load."""

    def teraflops(dtype: torch.dtype, repeats: int) -> float:
        left, right = random(8192, 2048, dtype=dtype), random(8192, 2048, dtype=dtype).t()
        return 2 * 8192 * 8192 * 2048 / device_seconds(lambda: left @ right, repeats) / 1e12

    half, single = teraflops(torch.bfloat16, 1200), teraflops(torch.float32, 90)
    left, right = random(64 * MIB), random(64 * MIB)
    query = random(2, 32, 4096, 64)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        attention = device_seconds(lambda: scaled_dot_product_attention(query, query, query, is_causal=True))
    return {
        "TFLOPS": half,
        "HBM_GBS": 3 * left.nbytes / device_seconds(lambda: left + right, 100) / 1e9,
        "float32's slowdown": half / single,
        "flash attention's share of TFLOPS": 2 * query.numel() * 4096 / attention / 1e12 / half,
    }


def launches() -> Figures:
    """Queues tiny kernels behind a long one, so that the host and the card each go at their own pace."""
    value, cycles = random(1), 200_000_000
    value.neg_()
    sleep_seconds = device_seconds(lambda: torch.cuda._sleep(cycles), 1)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(cycles)
    start.record()
    seconds = [host_seconds(value.neg_) for _ in range(500)]
    end.record()
    while len(seconds) < 5000 and seconds[-1] < sleep_seconds / 4:
        seconds.append(host_seconds(value.neg_))
    torch.cuda.synchronize()
    nothing = random(0)
    unlaunched = statistics.median(host_seconds(nothing.neg_) for _ in range(500))
    return {
        "the host's part of a launch, us": (statistics.median(seconds) - unlaunched) * 1e6,
        "a queued kernel, us": start.elapsed_time(end) * 1e3 / 500,
        "launches that can be queued": len(seconds),
    }


def link() -> Figures:
    address = c_void_p()
    pinning_seconds = call_driver("cuMemHostAlloc", byref(address), c_size_t(GIB), 3)
    unpinning_seconds = call_driver("cuMemFreeHost", address)
    size_bytes, side = 256 * MIB, torch.cuda.Stream()
    here, other = (torch.empty(size_bytes, dtype=torch.uint8, device="cuda") for _ in range(2))
    source, target = (torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True) for _ in range(2))
    pageable = torch.ones(size_bytes, dtype=torch.uint8)

    def copy_in() -> None:
        here.copy_(source, non_blocking=True)

    def copy_out() -> None:
        with torch.cuda.stream(side):
            target.copy_(other, non_blocking=True)

    def speed(*copies: Callable[[], object]) -> float:
        return size_bytes / device_seconds(lambda: [copy() for copy in copies]) / 1e9

    return {
        "LINK_GBS": speed(copy_in),
        "PIN_GBS": GIB / pinning_seconds / 1e9,
        "to the host, GB/s": speed(copy_out),
        "each way at once, GB/s": speed(copy_in, copy_out),
        "from pageable memory, GB/s": speed(lambda: here.copy_(pageable)),
        "unpinning, GB/s": GIB / max(unpinning_seconds, 1e-9) / 1e9,
    }


def beside_pinned_memory() -> Figures:
    """Measures how pinning holds up another thread's launches, and what a pinned operand costs."""
    address, value, size_bytes = c_void_p(), random(1), 256 * MIB

    def pin() -> None:
        torch.cuda.synchronize()  # It gives a new thread its context.
        call_driver("cuMemHostAlloc", byref(address), c_size_t(size_bytes), 3)

    (thread := threading.Thread(target=pin)).start()
    launch_seconds = [host_seconds(value.neg_)]
    while thread.is_alive():
        launch_seconds.append(host_seconds(value.neg_))
    storage = torch._C._construct_storage_from_data_pointer(address.value, value.device, 32 * MIB)
    weight, inputs = random(0).set_(storage).view(4096, 4096), random(2048, 4096)
    seconds = device_seconds(lambda: inputs @ weight.t(), 2)
    call_driver("cuMemFreeHost", address)
    return {
        "the longest launch while 256 MiB are pinned, ms": max(launch_seconds) * 1e3,
        "2,048 rows times a pinned weight of 32 MiB, ms": seconds * 1e3,
    }


def mapping(size_bytes: int, count: int = 64) -> Figures:
    """Returns the mean microseconds of each call that maps or unmaps one physical allocation."""
    properties, access = (c_int * 8)(1, 0, 1, 0), (c_int * 3)(1, 0, 3)
    base, size, zero = c_uint64(), c_size_t(size_bytes), c_uint64(0)
    call_driver("cuMemAddressReserve", byref(base), c_size_t(count * size_bytes), zero, zero, zero)
    chunks = [(c_uint64(base.value + number * size_bytes), c_uint64()) for number in range(count)]
    calls = {
        "CREATE": lambda at, handle: ("cuMemCreate", byref(handle), size, properties, zero),
        "MAP": lambda at, handle: ("cuMemMap", at, size, zero, handle, zero),
        "ACCESS": lambda at, handle: ("cuMemSetAccess", at, size, access, c_size_t(1)),
        "UNMAP": lambda at, handle: ("cuMemUnmap", at, size),
        "RELEASE": lambda at, handle: ("cuMemRelease", handle),
    }
    return {
        f"{name}_US": 1e6 * statistics.mean(call_driver(*call(*chunk)) for chunk in chunks)
        for name, call in calls.items()
    }


def main() -> None:
    model_gpu.prepare_torch()
    figures = unseen_memory() | kernels() | launches() | link() | beside_pinned_memory() | mapping(2 * MIB)
    figures |= {f"{name} for 32 MiB": value for name, value in mapping(32 * MIB).items()}
    in_order = sorted(figures.items(), key=lambda item: not item[0].isupper())
    named = {f"MODEL_GPU_{name}" if name.isupper() else name: round(value, 2) for name, value in in_order}
    print(json.dumps({"card": torch.cuda.get_device_name(), "torch": torch.__version__} | named, indent=1))


if __name__ == "__main__":
    main()
