import gc
import os
import signal
import sys

import pytest
import torch
from fresh import warm_math_library

import model_gpu

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def pytest_addoption(parser):
    parser.addoption("--programs", type=int, default=30, help="how many random programs to run")
    parser.addoption("--all-operators", action="store_true", help="sweep all of op_db instead of a slice")
    parser.addoption("--full-size", action="store_true", help="also train the full-size models")
    parser.addoption("--require-native", action="store_true", help="fail without the native pool and core")
    parser.addoption("--require-cuda", action="store_true", help="fail if there is no GPU, nor the model")


def pytest_configure(config):
    if config.getoption("require_cuda") and not torch.cuda.is_available():
        raise pytest.UsageError(_why_no_cuda())


def _why_no_cuda():
    reason = model_gpu.why_unavailable()
    return f"no GPU, and no model GPU: {reason}" if reason else "no GPU; `make test` uses the model GPU"


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("full_size") and not config.getoption("full_size"):
            item.add_marker(pytest.mark.skip(reason="needs --full-size"))
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason=_why_no_cuda()))


def _number_nodes_ahead():
    """Autograd orders nodes by numbers that each thread counts by itself, and CUDA's backward has a thread.

    While the two counts are close, a program that differentiates twice doesn't repeat itself in one process.
    """
    leaf = torch.ones(1, requires_grad=True)
    for _ in range(100_000):
        leaf.view(1)


@pytest.fixture(scope="session", autouse=True)
def _prepare_process():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore Ctrl-C.
    # A failed assertion prints its operands, and a storage would be read byte by byte.
    torch.UntypedStorage.__repr__ = object.__repr__
    model_gpu.prepare_torch()
    warm_math_library()
    if torch.cuda.is_available():
        torch.cuda.init()
        _number_nodes_ahead()
    torch._C._set_cudnn_deterministic(True)  # importing the operator samples locks the public flag


_frozen_module_counts = set()


@pytest.fixture(autouse=True)
def _freeze_what_was_imported(_prepare_process):
    """Budgets collect garbage and search the heap for tensors, which is slow once imports have filled it."""
    if len(sys.modules) not in _frozen_module_counts:
        _frozen_module_counts.add(len(sys.modules))
        gc.collect()
        gc.freeze()


@pytest.fixture
def plain_path(monkeypatch):
    """Leaves the GPU to PyTorch's allocator, as where the pool can't run."""
    from harness import stop_gpu_pool

    monkeypatch.setattr("superneurons._backends.cuda.takeover.why_no_pool", lambda device: "a test says so")
    stop_gpu_pool()


@pytest.fixture
def slow_link():
    """Has all that can be replayed dropped, and the rest offloaded, whatever the machine's speeds."""
    from harness import fixed_speeds

    with fixed_speeds(link_bytes_per_second=1e3):
        yield


@pytest.fixture
def gpu_pool():
    from harness import need_gpu_pool

    need_gpu_pool()


@pytest.fixture(params=["pool", "plain"])
def either_path(request):
    request.getfixturevalue("plain_path" if request.param == "plain" else "gpu_pool")
    return request.param


@pytest.fixture(autouse=True)
def races():
    """On the model GPU, a test fails if it leaves a missing wait that it hasn't asked about."""
    seen = [model_gpu.counts().races] if model_gpu.is_active() else []

    def new_races():
        if not seen:
            return 0
        torch.cuda.synchronize()
        seen.append(model_gpu.counts().races)
        return seen[-1] - seen[-2]

    yield new_races
    assert new_races() == 0
