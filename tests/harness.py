"""Runs small programs under forced eviction, and compares them with plain PyTorch.

The pressure here is simulated, so that tiny tensors are evicted whatever else the process holds.
test_memory.py checks real budgets against the kernel's and the allocator's own peaks.
"""

import contextlib
import functools
import random
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_flatten_with_path

import model_gpu
import superneurons
from superneurons._backends.cpu.device import CpuDevice
from superneurons._backends.cuda.device import CudaDevice
from superneurons._backends.spill_settings import SpillSettings
from superneurons._base import host_speed
from superneurons._core.selection import load_core
from superneurons._engine.engine import Engine
from superneurons._memory import reclaimer, table, victims
from superneurons._memory.paging import pager, pages
from superneurons._ops.costs import OpCost
from superneurons._plan.link import Link
from superneurons._run import Run
from superneurons._step import bundles, known_steps, moving_pages, weights
from superneurons._tiers.spill_file import default_folder
from superneurons._tiers.tiers import Tiers
from superneurons._variants.tiling import jobs

AMPLE = 1 << 45
OFFLOAD, RECOMPUTE, BOTH = ("offload",), ("recompute",), ("offload", "recompute")
PAGE, ALL = ("page",), (*BOTH, "page")


def memory_of(run):
    """Is for the tests of the store's own parts."""
    return run._engine.memory


def tiling_of(run):
    return run._engine.tiling


HAS_POOL = superneurons.budget(device="cpu").report().allocator == "native pool"
needs_pool = pytest.mark.skipif(not HAS_POOL, reason="the native pool isn't available")
HAS_PAGING = memory_of(superneurons.budget(device="cpu")).pager.is_enabled
needs_paging = pytest.mark.skipif(not HAS_PAGING, reason="paging isn't available")
needs_native_core = pytest.mark.skipif(load_core()[0].NAME != "native", reason="the twin is running")
needs_cuda = pytest.mark.cuda
needs_model_gpu = pytest.mark.skipif(not model_gpu.is_computing(), reason="needs the model GPU")

CUDA = pytest.param("cuda", marks=needs_cuda)
PLAIN_CUDA = pytest.param("plain-cuda", marks=needs_cuda)
"""PyTorch's own allocator, as on Windows or without a compiler."""
ROOMY_CUDA = pytest.param("roomy-cuda", marks=needs_cuda)
"""The pool with a hole for every request, so that a step which follows its plan evicts nothing else."""
ROOMY_POOL = pytest.param("roomy-pool", marks=needs_pool)
"""The same on the CPU."""
BACKENDS = ["cpu", pytest.param("pool", marks=needs_pool), CUDA]
every_backend = pytest.mark.parametrize("backend", BACKENDS)
every_technique = pytest.mark.parametrize("techniques", [OFFLOAD, RECOMPUTE, BOTH], ids="+".join)

spill_folder = functools.cache(default_folder)


def device_of(backend):
    return "cuda" if backend.endswith("cuda") else "cpu"


class Squeezed:
    """A device on which the saved tensors in memory have `entries_bytes`, and nothing else counts."""

    def free_bytes(self):
        entries = self.memory.store.table.resident()
        held_bytes = sum(
            entry.size_bytes for entry in entries if entry.storage is not None and not entry.codec
        )
        return self.entries_bytes - held_bytes

    def trim_to_fit(self, size_bytes):
        return size_bytes - self.free_bytes()


class Roomy(Squeezed):
    """A pool that never calls back. Room is made after each op that Python runs, and else only by plans."""

    def run(self, *call):
        result = super().run(*call)
        self.make_room(0)
        return result


class SqueezedCpu(Squeezed, CpuDevice):
    def _limiting(self):
        return contextlib.nullcontext()

    def live_bytes(self):
        return self.used_bytes()


def stop_gpu_pool():
    """An earlier test's run may not have been collected yet, and its pool would go on serving requests."""
    if pool := sys.modules.get("superneurons._backends.cuda._pool"):
        pool.stop(0)


class SqueezedPlainCuda(Squeezed, CudaDevice):
    def __init__(self, device):
        stop_gpu_pool()
        super().__init__(device)


def need_gpu_pool():
    """Opens it, or skips the test. On the model GPU it has to be there."""
    if superneurons.budget(device="cuda:0", techniques=[]).report().allocator != "native pool":
        assert not model_gpu.is_active(), "the GPU's pool wasn't built, or failed its self-test"
        pytest.skip("the GPU's pool isn't available")


def _squeezed_cuda():
    need_gpu_pool()
    from tight_arena import TightArena

    class SqueezedCuda(Squeezed, TightArena):
        pass

    return SqueezedCuda(torch.device("cuda", 0))


def _squeezed_roomy_cuda():
    need_gpu_pool()
    from superneurons._backends.cuda.pooled import PooledCudaDevice

    class SqueezedRoomyCuda(Roomy, PooledCudaDevice):
        pass

    return SqueezedRoomyCuda(torch.device("cuda", 0))


def _squeezed_pool():
    from superneurons._backends.cpu.pooled import PooledCpuDevice

    class SqueezedPool(Squeezed, PooledCpuDevice):
        """Each new block calls back from inside its op, and so does the watchdog from its own thread."""

        def _evict_and_refuse_lines(self):
            return 0, AMPLE

        def margin_bytes(self, budget_bytes):
            return 0  # Within it, a request is let through for a while after one that found no victim.

    return SqueezedPool()


def _squeezed_roomy_pool():
    from superneurons._backends.cpu.pooled import PooledCpuDevice

    class SqueezedRoomyPool(Roomy, PooledCpuDevice):
        pass

    return SqueezedRoomyPool()


def squeezed_run(
    backend="cpu",
    techniques=BOTH,
    room_bytes=0,
    *,
    host_limit=1 << 28,
    disk_limit=None,
    device=None,
    exact=True,
    tolerance=0,
    folds=False,
):
    """With `folds`, small ops are folded at once, and small state is bundled. Otherwise neither is."""
    device = (
        device
        or {
            "cpu": SqueezedCpu,
            "pool": _squeezed_pool,
            "roomy-pool": _squeezed_roomy_pool,
            "cuda": _squeezed_cuda,
            "roomy-cuda": _squeezed_roomy_cuda,
            "plain-cuda": lambda: SqueezedPlainCuda(torch.device("cuda", 0)),
        }[backend]()
    )
    settings = SpillSettings(spill_folder(), host_limit, disk_limit)
    members = device.make_tiers(settings) if {"offload", "page"} & set(techniques) else []
    tiers = Tiers(members, takes_activations="offload" in techniques)
    mover = device.make_mover(tiers.members) if "page" in techniques else None
    if isinstance(mover, str):
        pytest.skip(mover)
    with (
        mock.patch.object(bundles, "STREAK_SAVES", int(folds)),
        mock.patch.multiple(
            table, MOST_BUNDLED_BYTES=table.MOST_BUNDLED_BYTES if folds else 4095, MIN_PAGE_BYTES=4096
        ),
    ):
        engine = Engine(device, tiers, techniques, mover, exact, tolerance)
    device.memory, device.entries_bytes = engine.memory, room_bytes
    return Run(engine, AMPLE)


@contextlib.contextmanager
def evicting_any_size():
    with (
        mock.patch.object(victims, "MIN_EVICTED_BYTES", 1),
        mock.patch.object(reclaimer, "BATCH_BYTES", 1),
        mock.patch.object(table, "MIN_PAGE_BYTES", 4096),
        mock.patch.object(pager, "MIN_PAGE_BYTES", 4096),
        mock.patch.object(moving_pages, "MIN_PAGE_BYTES", 4096),
        mock.patch.object(weights, "MIN_PAGE_BYTES", 4096),
    ):
        yield


@contextlib.contextmanager
def outside(run):
    run.__exit__(None, None, None)
    try:
        yield
    finally:
        run.__enter__()


def page_out(run, *tensors):
    with memory_of(run).lock:
        while memory_of(run).reclaimer.free_some(AMPLE):
            pass
    assert all(pages.is_out(tensor.untyped_storage()) for tensor in tensors)


def bundling(size_bytes):
    return mock.patch.object(bundles, "bundle_bytes", return_value=size_bytes)


@contextlib.contextmanager
def fixed_speeds(link_bytes_per_second=2e9):
    """Makes plans the same under any load. Ops' times stay what their sizes suggest."""
    measured_link, link = Tiers.link, Link(link_bytes_per_second, link_bytes_per_second)

    def fixed_link(tiers):
        return (measured := measured_link(tiers)) and replace(link, capacity_bytes=measured.capacity_bytes)

    def fixed(value):
        """A mock would remember its calls, and so look like a leak."""
        return lambda *_, **__: value

    with (
        mock.patch.object(OpCost, "add_timing", fixed(None)),
        mock.patch.object(Tiers, "link", fixed_link),
        mock.patch.object(host_speed, "seconds_per_call", fixed(1.3e-6)),
        mock.patch.object(host_speed, "time_calls", fixed(1.3e-6)),
    ):
        yield


@contextlib.contextmanager
def settled_at_once():
    """Records only a kind's first step, and has plans replay all that they can."""
    with fixed_speeds(link_bytes_per_second=1e3), mock.patch.object(known_steps, "_RECORDED_SIGHTINGS", ()):
        yield


def observe(program, run=None, device="cpu"):
    """What a program returns, with the random state that it leaves."""
    torch.manual_seed(0) if device == "cuda" else torch.default_generator.manual_seed(0)
    random.seed(0)
    on_device = torch.device(device) if device != "cpu" else contextlib.nullcontext()
    with on_device, evicting_any_size(), run or contextlib.nullcontext():
        result = program()
    return result, torch.get_rng_state(), torch.cuda.get_rng_state() if device == "cuda" else None


def bits(value):
    if not isinstance(value, torch.Tensor):
        return repr(value)
    if value.is_nested:
        return [bits(part) for part in value.unbind()]
    dense = value.detach().to_dense().resolve_conj().resolve_neg().cpu()
    flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.reshape(-1))
    return value.dtype, tuple(value.shape), flat.view(torch.uint8).numpy().tobytes()


def differences(expected, actual):
    (expected_leaves, expected_shape), (actual_leaves, actual_shape) = map(
        tree_flatten_with_path, (expected, actual)
    )
    if expected_shape != actual_shape:
        return ["structure"]
    pairs = zip(expected_leaves, actual_leaves, strict=True)
    return ["".join(map(str, path)) for (path, left), (_, right) in pairs if bits(left) != bits(right)]


def assert_same_bits(program, run, device="cpu"):
    expected = observe(program, device=device)
    assert differences(expected, observe(program, run, device)) == []
    return run.report()


def assert_evicted(report, techniques):
    """Checks that exactly these techniques did something."""
    done = {
        "offload": report.offloaded_bytes,
        "recompute": report.recomputed_ops,
        "page": report.page_written_bytes,
    }
    assert {name for name, amount in done.items() if amount} == set(techniques)


@contextlib.contextmanager
def slicing(run, least_bytes=1 << 14, slice_bytes=1 << 13):
    """As if an op had failed to fit, so that results from `least_bytes` up are deferred."""
    memory_of(run).runner.is_slicing, tiling_of(run).least_deferred_bytes = True, least_bytes
    with mock.patch.multiple(jobs, _LEAST_SLICE_BYTES=slice_bytes, _MOST_SLICE_BYTES=slice_bytes):
        yield
