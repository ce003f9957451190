"""Real budgets on a GPU or the model GPU, judged by the allocator's own figures."""

import contextlib
import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor

import torch
from harness import differences, observe, stop_gpu_pool

import superneurons
from superneurons._base import torch_private as private

MIB = 1 << 20


def stat(name):
    return torch.cuda.memory_stats()[name]


def _take_blas_workspace(*_):
    torch.cuda.synchronize()  # It gives a new thread its context.
    torch.cuda.current_blas_handle()


def collect_finished_runs():
    """Autograd's thread may hold a run's hooks after `backward()` has returned, but not into the next one."""
    torch.ones(1, device="cuda", requires_grad=True).neg().backward()
    gc.collect()


def start_afresh():
    """Returns what is still reserved."""
    collect_finished_runs()
    stop_gpu_pool()
    # cuBLAS keeps a workspace for each thread and stream from its first use on.
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()  # Otherwise a workspace may land in a large segment, and keep all of it.
    _take_blas_workspace()
    leaf = torch.ones(1, device="cuda", requires_grad=True)
    leaf.register_hook(_take_blas_workspace)
    leaf.neg().backward()
    del leaf
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_reserved()


def block(mib):
    return torch.ones(mib * MIB // 4, device="cuda")


def chain(hidden, depth):
    """Saves `depth` tensors of its input's size."""
    for _ in range(depth):
        hidden = hidden.neg().relu() + hidden
    return hidden


def unseen(mib):
    """Allocates as compiled code does, past the dispatcher."""
    return torch._C._dynamo.guards._empty_strided_cuda((mib * MIB // 4,), (1,), torch.float32)


def check_in_budget(program, spare_mib, **options):
    """The same bits as without a budget, and a peak within it. Returns the report."""
    expected = _on_host(observe(program, device="cuda"))
    budget_bytes = start_afresh() + spare_mib * MIB
    run = superneurons.budget(budget_bytes, device="cuda", **options)
    actual = observe(program, run, "cuda")
    assert torch.cuda.max_memory_reserved() <= budget_bytes
    assert differences(expected, actual) == []
    return run.report()


def _on_host(result):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, result)


def refuse_next_allocation():
    """As when another process has just taken the rest of the card. Returns what fills the holes.

    It is for the plain path, and does nothing outside a budget, which is what puts the cap back.
    """
    if torch.cuda.get_per_process_memory_fraction() == 1:
        return []
    torch.cuda.empty_cache()
    segments = (each for each in torch.cuda.memory_snapshot() if each["segment_type"] == "large")
    blocks = [each for segment in segments for each in segment["blocks"]]
    holes = sorted((each["size"] for each in blocks if each["state"] == "inactive"), reverse=True)
    plugs = [torch.UntypedStorage(size, device="cuda") for size in holes if size > MIB]
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / torch.cuda.mem_get_info()[1])
    return plugs


@contextlib.contextmanager
def expecting_refusals():
    before = stat("num_ooms")
    yield
    assert stat("num_ooms") > before


@contextlib.contextmanager
def card_filled(left_mib):
    """Takes memory from the driver, as another process would."""
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    size_bytes = (torch.cuda.mem_get_info()[0] // (2 * MIB) * 2 - left_mib) * MIB
    on_device = (ctypes.c_int * 8)(1, 0, 1, 0)
    assert (
        driver.cuMemCreate(ctypes.byref(handle), ctypes.c_size_t(size_bytes), on_device, ctypes.c_uint64())
        == 0
    )
    try:
        yield
    finally:
        driver.cuMemRelease(handle)


def budget_with_spare(spare_mib, **options):
    return superneurons.budget(start_afresh() + spare_mib * MIB, device="cuda:0", **options)


def address_of(tensor):
    """Unlike `data_ptr`, this doesn't keep a tensor in place."""
    return private.address_of(tensor.untyped_storage())


def is_in_pool(tensor):
    from superneurons._backends.cuda import _pool

    return _pool.contains(tensor.device.index, address_of(tensor))


def train_chain(depth=40, steps=2):
    first = torch.randn(MIB // 2, device="cuda", requires_grad=True)
    for _ in range(steps):
        chain(first, depth).sum().backward()
    return first.grad


def on_another_thread(function, *args):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *args).result()
