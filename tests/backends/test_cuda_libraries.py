"""What real jobs bring along: extensions, kernels launched by address, graphs and libraries' own memory."""

import contextlib
import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from gpu_budgets import MIB, block, budget_with_spare, card_filled, chain, check_in_budget, start_afresh
from harness import OFFLOAD, RECOMPUTE, assert_same_bits, memory_of, needs_cuda, needs_model_gpu, squeezed_run

import model_gpu
import superneurons
from superneurons._backends import reserves
from superneurons._backends.cuda import allocator
from superneurons._base import torch_private as private
from superneurons._cli import gpu_checks, main
from superneurons._memory.paging import pages

pytestmark = needs_cuda


def address_in_cpp(tensor):
    with private.no_torch_function():
        return torch._C.TensorBase.data_ptr(tensor)


# Writes and addresses that nothing announces


@pytest.mark.parametrize("kind", [torch.Tensor, torch.nn.Parameter])
def test_an_unseen_write_outlasts_a_copy_that_was_made_before(kind, either_path):
    with budget_with_spare(200):
        state = torch.nn.Parameter(block(80)) if kind is torch.nn.Parameter else block(80)
        block(130)
        assert pages.is_out(state.untyped_storage())
        assert state[0].item() == 1
        with private.not_intercepting():
            state.data.fill_(7)
        block(130)
        assert pages.is_out(state.untyped_storage())
        assert state[-1].item() == 7


@torch.library.custom_op("libraries::fill_undeclared", mutates_args=[])
def fill_undeclared(values: torch.Tensor) -> None:
    values.fill_(7)


def test_a_write_that_an_op_does_not_declare_lasts():
    with budget_with_spare(200):
        state = block(80)
        block(130)
        fill_undeclared(state)
        block(130)
        assert pages.is_out(state.untyped_storage())
        assert state[-1].item() == 7


@pytest.mark.usefixtures("plain_path")
def test_another_thread_can_record_a_stream_on_a_tensor_that_has_a_copy(races):
    def use():
        with torch.cuda.stream(side):
            state.sum()
            state.record_stream(side)

    with budget_with_spare(300), ThreadPoolExecutor(1) as thread:
        state, side = block(80), torch.cuda.Stream()
        block(200)
        assert pages.is_out(state.untyped_storage())
        assert state[0].item() == 1
        side.wait_stream(torch.cuda.current_stream())
        thread.submit(use).result()
        state = None
        block(80)
    assert not races()


@pytest.fixture(scope="module")
def moves_during_the_call(tmp_path_factory):
    library, folder = tmp_path_factory.mktemp("extension") / "extension.so", Path(torch.__file__).parent
    command = ["c++", "-std=c++20", "-shared", "-fPIC", Path(__file__).parents[1] / "native/extension.cpp"]
    command += ["-isystem", folder / "include", "-L", folder / "lib", "-lc10", "-ltorch_cpu", "-o", library]
    subprocess.run(command, check=True)
    function = ctypes.PyDLL(library).moves_during_the_call
    function.argtypes, function.restype = (ctypes.c_void_p, ctypes.c_int64), ctypes.c_bool
    return lambda tensor, result_mib: function(tensor._cdata, result_mib * MIB)


@pytest.mark.skipif(sys.platform != "linux", reason="looks at the native stack")
@pytest.mark.usefixtures("gpu_pool")
def test_an_extensions_operand_stays_while_it_allocates(moves_during_the_call):
    for position in range(8):
        with budget_with_spare(100) as run:
            weights = [block(10) for _ in range(8)]
            assert not moves_during_the_call(weights[position], 36)
        assert run.report().page_written_bytes
        del weights, run


@pytest.mark.skipif(sys.platform != "linux", reason="looks at the native stack")
@pytest.mark.usefixtures("gpu_pool")
def test_an_extension_in_backward_has_weights_paged_for_it(moves_during_the_call):
    class Allocating(torch.autograd.Function):
        @staticmethod
        def forward(context, inputs):
            return inputs + 1

        @staticmethod
        def backward(context, gradient):
            assert not moves_during_the_call(gradient, 40)
            return gradient

    def program():
        weights, hidden = [torch.nn.Parameter(block(4)) for _ in range(22)], block(1)[:1]
        for weight in weights:
            hidden = hidden * weight
        Allocating.apply(hidden).sum().backward()
        return weights[0].grad

    assert check_in_budget(program, 120).page_written_bytes


class _TakesAddressesFirst(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs, weight):
        context.save_for_backward(weight)
        return _allocating_beside(inputs, weight)

    @staticmethod
    def backward(context, gradient):
        return _allocating_beside(gradient, *context.saved_tensors), None


def _allocating_beside(*tensors):
    tensors[1].sum()
    tensors += (block(4),)
    addresses = list(map(address_in_cpp, tensors))
    block(24).sum()
    assert list(map(address_in_cpp, tensors)) == addresses
    assert not any(pages.is_out(tensor.untyped_storage()) for tensor in tensors)
    return tensors[0] + 1


@pytest.mark.usefixtures("gpu_pool")
def test_a_custom_functions_tensors_are_fetched_and_stay_until_it_returns():
    def program():
        weights = [torch.nn.Parameter(block(6), requires_grad=False) for _ in range(24)]
        first = block(1).requires_grad_()
        for _ in range(4):
            hidden = first
            for weight in weights:
                hidden = _TakesAddressesFirst.apply(hidden, weight).sin()
            hidden.sum().backward()
        return first.grad

    assert check_in_budget(program, 100).page_read_bytes


class _RunsShort(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        return inputs + block(150)[0]


def _python_calls(work):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.usefixtures("gpu_pool")
def test_an_address_is_cheap_in_a_step_that_fits_and_still_holds_if_that_runs_short():
    with budget_with_spare(200) as run:
        first, state = block(1).requires_grad_(), [block(10) for _ in range(12)]
        for step in range(5):
            loss = chain(first, 4).sum()
            calls = _python_calls(state[0].data_ptr)
            address = state[0].data_ptr()
            if step == 4:
                _RunsShort.apply(loss)
                block(150)
                assert address_in_cpp(state[0]) == address
            loss.backward()
    assert len(calls) <= 5, calls
    assert run.report().page_written_bytes


# Graphs and streams


@pytest.mark.usefixtures("gpu_pool")
def test_an_address_that_is_taken_during_a_capture_holds_for_good():
    with budget_with_spare(120) as run:
        state, graph = [block(10) for _ in range(16)], torch.cuda.CUDAGraph()
        block(70)  # Nothing can be evicted during a capture.
        with torch.cuda.graph(graph):
            addresses = [state[0].data_ptr(), state[-1].data_ptr()]
            block(1)
        for each in state[1:-1] * 8:
            each.add_(block(10))
        assert [address_in_cpp(state[0]), address_in_cpp(state[-1])] == addresses
    assert run.report().page_read_bytes


@pytest.mark.usefixtures("gpu_pool")
def test_a_weight_that_is_being_fetched_can_be_captured():
    with budget_with_spare(200) as run:
        weight, result, graph = block(70), block(1), torch.cuda.CUDAGraph()
        block(150)
        memory_of(run).executor.prefetch(page := pages.find(weight.untyped_storage()))
        assert page.arrival
        with torch.cuda.graph(graph):
            torch.neg(weight[: len(result)], out=result)
        weight.fill_(5)
        torch.cuda.synchronize()
        graph.replay()
        assert result[0].item() == -5


def test_nothing_is_replayed_from_what_a_graph_writes():
    def program():
        counter, graph, weight = (
            torch.ones(1024),
            torch.cuda.CUDAGraph(),
            torch.ones(1024, requires_grad=True),
        )
        with torch.cuda.graph(graph):
            doubled = counter.add_(1) * 2
        torch.cuda.synchronize()
        graph.replay()
        loss = ((doubled + 1) * weight).sum() + (weight + 1).sin().sum()
        graph.replay()
        loss.sin().backward()
        return weight.grad

    assert assert_same_bits(program, squeezed_run("plain-cuda", RECOMPUTE), "cuda").recomputed_ops


@pytest.mark.usefixtures("gpu_pool")
def test_nothing_is_evicted_from_a_private_pool():
    pool = torch.cuda.MemPool()
    with budget_with_spare(160) as run:
        first = block(4).requires_grad_()
        with torch.cuda.use_mem_pool(pool):
            held, loss = block(4), first.exp().sum()
        addresses = address_in_cpp(held), address_in_cpp(loss.grad_fn.next_functions[0][0]._saved_result)
        state = [block(10) for _ in range(24)]
        assert addresses == (
            address_in_cpp(held),
            address_in_cpp(loss.grad_fn.next_functions[0][0]._saved_result),
        )
        del state, held, loss
    assert run.report().page_written_bytes


@pytest.mark.usefixtures("gpu_pool")
def test_a_new_stream_in_each_step_leaves_no_workspaces_behind():
    def program():
        weight, main = torch.randn(64, 64, requires_grad=True), torch.cuda.current_stream()
        for _ in range(6):
            hidden, side = torch.randn(8192, 64), torch.cuda.Stream()
            side.wait_stream(main)
            with torch.cuda.stream(side):
                chain(hidden @ weight, 40).sum().backward()
            main.wait_stream(side)
        return weight.grad

    assert check_in_budget(program, 100, techniques=OFFLOAD).offloaded_bytes


# Memory outside the allocator


@torch.library.custom_op("libraries::needs_its_own_memory", mutates_args=[])
def needs_its_own_memory(values: torch.Tensor, message: str) -> torch.Tensor:
    if torch.cuda.mem_get_info()[0] < 100 * MIB:
        raise RuntimeError(message)
    return values + 1


@needs_model_gpu
def test_a_library_that_is_short_of_memory_gets_some_back(either_path):
    message = "CUBLAS_STATUS_ALLOC_FAILED" if either_path == "pool" else "Triton Error [CUDA]: out of memory"
    with budget_with_spare(2000, techniques=OFFLOAD) as run:
        first = block(16).requires_grad_()
        hidden = chain(first, 10)
        with card_filled(2):
            assert needs_its_own_memory(first.detach(), message)[0].item() == 2
        with card_filled(2), pytest.raises(RuntimeError, match=r"CUBLAS|Triton"):
            needs_its_own_memory(first.detach(), message)
        hidden.sum().backward()
    assert run.report().offloaded_bytes


@needs_model_gpu
def test_a_kernel_that_finds_no_room_to_be_loaded_gets_some(either_path):
    with budget_with_spare(2000, techniques=OFFLOAD) as run:
        hidden = chain(block(8).requires_grad_(), 8)
        # Each of these is new to the process, and four fill what a mapping leaves.
        names = (
            "i0 i0e i1 i1e ndtri entr erfcx"
            if either_path == "pool"
            else "airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1"
        )
        with card_filled(0), torch.no_grad():
            results = [getattr(torch.special, name)(hidden[:8]) for name in names.split()]
    assert all(len(each) == 8 for each in results)
    assert run.report().offloaded_bytes


@needs_model_gpu
def test_a_refusal_is_recognised_where_the_cards_processes_cannot_be_listed(either_path, monkeypatch):
    monkeypatch.setenv("MODEL_GPU_LISTS_PROCESSES", "0")
    with budget_with_spare(100, techniques=OFFLOAD) as run:
        hidden = chain(block(4).requires_grad_(), 12)
        assert hidden.detach()[:1].repeat(10 * MIB).sum().isfinite()
        with pytest.raises(superneurons.BudgetError):
            block(200)
    assert run.report().offloaded_bytes


def test_windows_is_left_a_tenth_of_the_card(monkeypatch):
    monkeypatch.setattr(allocator, "is_on_windows", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_bytes, free_bytes))
    free_bytes = 100 * reserves.LIBRARY_BYTES - start_afresh()
    assert superneurons.budget(device="cuda:0").report().budget_bytes == 90 * reserves.LIBRARY_BYTES


@pytest.mark.usefixtures("plain_path")
def test_without_the_pool_a_convolution_first_runs_with_half_of_the_room():
    with budget_with_spare(200, techniques=OFFLOAD) as run, torch.no_grad():
        with torch.enable_grad():
            hidden = chain(block(4).requires_grad_(), 30)
        assert not run.report().offloaded_bytes
        torch.conv2d(*torch.ones(2, 1, 1, 3, 3, device="cuda"))
    assert run.report().offloaded_bytes
    del hidden


# The doctor


def test_the_doctor_tries_each_mechanism(capsys, monkeypatch, request):
    if model_gpu.is_active() and not request.config.getoption("full_size"):
        monkeypatch.setattr(
            gpu_checks, "CHECKS", [each for each in gpu_checks.CHECKS if each.name == "state"]
        )
    start_afresh()
    monkeypatch.setattr(sys, "argv", ["superneurons", "doctor", "--device", "cuda:0"])
    with contextlib.suppress(SystemExit):
        main.main()
    verdicts = dict(line.split()[:2] for line in capsys.readouterr().out.splitlines())
    assert {verdicts[each.name] for each in gpu_checks.CHECKS if each.name != "compile"} == {"ok:"}
    assert verdicts.get("compile") == "ok:" or model_gpu.is_active()
