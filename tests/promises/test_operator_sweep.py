"""PyTorch's own operator samples, forward and backward, with everything evicted.

Each sample's inputs are made by replayable ops and its results are saved, so that offload moves them all
and replay rebuilds whatever the allowlist lets it. `--all-operators` runs every operator and sample.
"""

import itertools
import warnings

import pytest
import torch
from harness import OFFLOAD, RECOMPUTE, differences, needs_cuda, observe, squeezed_run
from torch.utils._pytree import tree_leaves, tree_map_only

import model_gpu
from superneurons._ops import allowlist
from superneurons._run import monitor_of

op_db = pytest.importorskip("torch.testing._internal.common_methods_invocations").op_db

DTYPES = [torch.float32, torch.bfloat16, torch.complex64, torch.int64]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SLICE_STRIDE, SLICE_SAMPLES = 11, 3

# The model GPU lacks many of these kernels.
pytestmark = [needs_cuda] if DEVICE == "cuda" and not model_gpu.is_active() else []


def pytest_generate_tests(metafunc):
    operators = op_db if metafunc.config.getoption("all_operators") else op_db[::SLICE_STRIDE]
    metafunc.parametrize("operator", operators, ids=lambda operator: operator.full_name)


def is_dense(value):
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def is_allowed(name):
    packet = getattr(torch.ops.aten, name)
    usual = [getattr(packet, each) for each in packet.overloads() if each in ("default", "Tensor")]
    is_pointwise = any(torch.Tag.pointwise in overload.tags for overload in usual)
    return is_pointwise or name.removesuffix("_") in allowlist.REPLAYABLE


def program_for(operator, sample):
    def program():
        leaves = []

        def fresh(tensor):
            if not is_dense(tensor):
                return tensor.detach().clone()
            # A copy of the whole storage keeps the sample's strides and offset.
            leaf = (
                tensor.new_empty(0)
                .set_(tensor.untyped_storage().clone())
                .requires_grad_(tensor.requires_grad)
            )
            leaves.extend([leaf] * tensor.requires_grad)
            view = leaf.clone().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            return view.conj() if tensor.is_conj() else view

        probe = torch.ones((), device=DEVICE, requires_grad=True)
        first, args, kwargs = tree_map_only(torch.Tensor, fresh, (sample.input, sample.args, sample.kwargs))
        try:
            results = operator(first, *args, **kwargs)
            del first, args, kwargs
            tensors = [
                result
                for result in tree_leaves(results)
                if is_dense(result) and result.device == probe.device
            ]
            values = tree_map_only(torch.Tensor, lambda result: result.detach().clone(), results)
            # The loss's own tensors are held, so that whatever is evicted is the operator's.
            products = [result * probe for result in tensors]
            loss = sum((product.abs().sum() for product in products), probe)
            del results, tensors
            # A save evicts what the program has let go of by then.
            gradients = torch.autograd.grad(loss * probe, [probe, *leaves], allow_unused=True)
            return values, gradients, sum(product.numel() for product in products)
        except Exception as error:
            return type(error).__name__

    return program


def test_same_bits_with_offload_and_with_replay(operator, request, monkeypatch):
    if "empty" in operator.name:
        pytest.skip("returns uninitialized memory")
    if operator.name == "linalg.lstsq":
        # Its default driver reads uninitialized pivots, which this mode fills.
        request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
        torch.use_deterministic_algorithms(True)
    limit = None if request.config.getoption("all_operators") else SLICE_SAMPLES
    runs = {techniques: squeezed_run(DEVICE, techniques) for techniques in (OFFLOAD, RECOMPUTE)}
    # The samples walk the stack to find a test of PyTorch's own, which takes longer than they do.
    monkeypatch.setattr("torch.testing._internal.common_utils.extract_test_fn", lambda: None)
    compared = saved_items = 0
    for dtype in (dtype for dtype in DTYPES if dtype in operator.supported_dtypes(DEVICE)):
        differentiable = operator.supports_autograd and dtype in operator.supported_backward_dtypes(DEVICE)
        samples = operator.sample_inputs(DEVICE, dtype, requires_grad=differentiable)
        for number, sample in enumerate(itertools.islice(samples, limit)):
            program = program_for(operator, sample)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                warnings.filterwarnings("error", ".*doesn't repeat itself")
                expected = observe(program)
                for techniques, run in runs.items():
                    found = differences(expected, observe(program, run))
                    # The promise holds where plain PyTorch repeats itself.
                    if found and not any(differences(expected, observe(program)) for _ in range(20)):
                        pytest.fail(f"{techniques}, {dtype}, sample {number}: {found} differ")
            if not isinstance(outcome := expected[0], str):
                compared, saved_items = compared + 1, saved_items + outcome[-1]
    if not compared:
        pytest.skip("no sample runs on this device")

    offloaded = {origin.op for origin in monitor_of(runs[OFFLOAD]).tally().offloaded_bytes}
    replayed = {origin.op for origin in monitor_of(runs[RECOMPUTE]).tally().rebuilt_bytes}
    assert offloaded or not saved_items
    if (name := operator.name.rpartition(".")[2]) in offloaded and is_allowed(name):
        assert name in replayed
