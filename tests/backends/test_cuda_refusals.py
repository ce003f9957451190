"""A request that doesn't fit is never fatal while something can be evicted, on our pool or on PyTorch's."""

import contextlib
import traceback

import pytest
import torch
import torch.nn.functional as F
from gpu_budgets import (
    MIB,
    block,
    chain,
    check_in_budget,
    expecting_refusals,
    refuse_next_allocation,
    start_afresh,
    stat,
    unseen,
)
from harness import OFFLOAD, needs_cuda

import superneurons
from superneurons._backends.cuda.device import CudaDevice
from superneurons._base import torch_private as private

pytestmark = [needs_cuda, pytest.mark.filterwarnings("error::RuntimeWarning")]


@torch.library.custom_op("refusals::count_and_double", mutates_args=["counter"])
def count_and_double(counter: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    counter.add_(1)
    return values * 2


@torch.library.custom_op("refusals::like_cudnn", mutates_args=[])
def like_cudnn(values: torch.Tensor, workspace_bytes: float, has_fallback: bool) -> torch.Tensor:
    """The size is a float, so that it doesn't make the op look new, as nothing about cuDNN's choice does."""
    try:
        values.new_empty(int(workspace_bytes) // 4)
    except torch.OutOfMemoryError:
        if not has_fallback:
            raise RuntimeError("GET was unable to find an engine to execute this computation") from None
    return values + 1


def _batch_norm(values):
    statistics = torch.zeros(64), torch.ones(64)
    return lambda: (F.batch_norm(values.view(-1, 64), *statistics, training=True), statistics)


def _writes_first(counter_mib):
    def prepare(values):
        counter = block(counter_mib) if counter_mib else torch.zeros(4)
        return lambda: (count_and_double(counter, values), counter)

    return prepare


OPS = {
    "gelu": lambda values: lambda: F.gelu(values),
    "dropout": lambda values: lambda: F.dropout(values),
    "batch norm": _batch_norm,
    "a small write": _writes_first(0),
    "a workspace": lambda values: lambda: like_cudnn(values, values.nbytes, False),
}


@pytest.mark.usefixtures("plain_path")
@pytest.mark.parametrize("name", OPS)
def test_a_refused_op_is_undone_and_run_again(name):
    def program():
        first = torch.randn(MIB, requires_grad=True)
        run_op = OPS[name](first.detach())
        loss = chain(first, 12).sum()
        plugs = refuse_next_allocation()
        result = run_op()
        del plugs
        loss.backward()
        return result, first.grad

    with expecting_refusals():
        assert check_in_budget(program, 400, techniques=OFFLOAD).offloaded_bytes


@torch.library.custom_op("refusals::count_with_workspace", mutates_args=["counter"])
def count_with_workspace(counter: torch.Tensor, workspace_bytes: int) -> None:
    counter.add_(1)
    counter.new_empty(workspace_bytes // 4)


@contextlib.contextmanager
def refused_only_on(path):
    """Our pool makes room inside the request, so only PyTorch's allocator gets as far as refusing it."""
    before = stat("num_ooms")
    yield
    assert (stat("num_ooms") > before) == (path == "plain")


def test_a_large_write_whose_workspace_is_unknown_is_made_once(either_path):
    def program():
        first, counter = torch.randn(MIB, requires_grad=True), block(8)
        loss = chain(first, 30).sum()
        count_with_workspace(counter, 120 * MIB)
        loss.backward()
        return counter, first.grad

    with refused_only_on(either_path):
        assert check_in_budget(program, 240, techniques=OFFLOAD).offloaded_bytes


def test_a_write_is_not_repeated_when_there_is_nothing_to_evict(either_path):
    counter = torch.zeros(4, device="cuda")
    with superneurons.budget(start_afresh() + 100 * MIB), pytest.raises(superneurons.BudgetError):
        count_with_workspace(counter, 200 * MIB)
    assert counter.tolist() == [0 if either_path == "plain" else 1] * 4  # The plain path undoes it.


@pytest.mark.usefixtures("either_path")
def test_a_refused_prefetch_is_left_for_later(monkeypatch):
    refusals, allocate = [], CudaDevice.allocate

    def allocate_or_refuse(device, size_bytes):
        is_prefetch = any(frame.name == "allocate_ahead" for frame in traceback.extract_stack())
        if is_armed and is_prefetch and len(refusals) < 3:
            refusals.append(size_bytes)
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return allocate(device, size_bytes)

    def program():
        nonlocal is_armed
        first = torch.randn(MIB, requires_grad=True)
        for step in range(3):
            loss = chain(first, 40).sum()
            is_armed = step == 2
            loss.backward()
            is_armed = False
        return first.grad

    is_armed = False
    monkeypatch.setattr(CudaDevice, "allocate", allocate_or_refuse)
    assert check_in_budget(program, 160, techniques=OFFLOAD).planned_steps == 2
    assert len(refusals) == 3


def _after_steps_that_fit(surprise):
    def program():
        first = torch.randn(MIB // 4, requires_grad=True)
        for _ in range(5):
            chain(first, 20).sum().backward()
        return surprise(), first.grad

    return program


@pytest.mark.usefixtures("either_path")
def test_an_outsized_batch_after_steps_that_fit():
    def surprise():
        large = torch.randn(2 * MIB, requires_grad=True)
        hidden = chain(large, 14)
        (hidden.sum() * hidden.repeat(15).mean().detach()).backward()
        return large.grad

    report = check_in_budget(_after_steps_that_fit(surprise), 240)
    assert report.offloaded_bytes or report.recomputed_ops


@pytest.mark.usefixtures("either_path")
def test_validation_after_steps_that_fit_gets_room():
    def validate():
        with torch.no_grad(), pytest.raises(superneurons.BudgetError, match="stopped at ones"):
            block(300)

    with superneurons.budget(start_afresh() + 240 * MIB), torch.device("cuda"):
        _after_steps_that_fit(validate)()


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        scratch = unseen(80)
        result = unseen(4).copy_(values).mul_(0.5)
        result.data_ptr(), scratch.data_ptr()  # as Triton's launcher does
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        (result,), _scratch = ctx.saved_tensors, unseen(100)
        return gradient * result.tanh()


def test_compiled_code_gets_room(either_path, monkeypatch):
    monkeypatch.setattr(Opaque, "__module__", "torch._functorch._aot_autograd.runtime_wrappers")
    # The plain path makes room for such code only once memory has been short.
    depth = 65 if either_path == "plain" else 50

    def program():
        first = torch.randn(MIB, requires_grad=True)
        for _ in range(2):
            chain(Opaque.apply(chain(Opaque.apply(chain(first, depth)), 30)), 10).sum().backward()
        return first.grad

    assert check_in_budget(program, 260, techniques=OFFLOAD).offloaded_bytes


@pytest.mark.usefixtures("either_path")
def test_a_custom_function_moves_nothing_in_a_step_that_fits():
    class Halve(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, values: values / 2)

    def program():
        first = torch.randn(MIB, requires_grad=True)
        Halve.apply(chain(first, 32)).sum().backward()
        return first.grad

    report = check_in_budget(program, 280)
    assert (report.offloaded_bytes, report.recomputed_ops) == (0, 0)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("fits", [True, False])
def test_a_workspace_that_is_refused_quietly_is_warned_of_in_any_step(fits):
    first = torch.randn(1024, device="cuda", requires_grad=True)
    warning = contextlib.nullcontext() if fits else pytest.warns(RuntimeWarning, match="another algorithm")
    with warning, superneurons.budget(start_afresh() + 200 * MIB) as run:
        for step in range(8):
            loss = first.sin().sum()
            like_cudnn(first.detach(), MIB if fits or step < 6 else 300 * MIB, True)
            loss.backward()
    assert any("another algorithm" in note for note in run.report().notes) != fits


def test_a_large_temporary_in_the_middle_of_a_step_that_used_to_fit(either_path):
    def program():
        first = torch.randn(MIB, requires_grad=True)
        for step in range(6):
            loss = chain(first, 30).sum()
            with torch.no_grad():
                block(170 if step == 5 else 4)  # a teacher's forward pass
            loss.backward()
        return first.grad

    refusals = stat("num_ooms")
    assert check_in_budget(program, 250).offloaded_bytes
    assert either_path == "plain" or stat("num_ooms") == refusals


@pytest.mark.usefixtures("gpu_pool")
def test_compiled_evaluation_has_weights_paged_for_it():
    def program():
        weights, hidden = [block(8).normal_() for _ in range(20)], block(8)
        with torch.no_grad():
            for weight in weights:
                hidden = torch.add(hidden, weight, out=unseen(8))
                unseen(40)
        return hidden

    with refused_only_on("pool"):
        assert check_in_budget(program, 120).page_written_bytes


@pytest.mark.usefixtures("gpu_pool")
def test_an_op_that_settled_steps_lack_has_weights_paged_for_it():
    def program():
        first, idle_weights = torch.randn(MIB, requires_grad=True), [block(8) for _ in range(12)]
        for step in range(7):
            hidden = chain(first, 20)
            if step == 6:
                block(150)
            chain(hidden, 20).sum().backward()
        return first.grad, idle_weights

    with refused_only_on("pool"):
        report = check_in_budget(program, 200)
    assert report.page_written_bytes
    assert report.planned_steps == 6


@pytest.mark.usefixtures("gpu_pool")
def test_a_kernel_that_began_unseen_never_has_state_moved_from_under_it():
    """Only paging the op's own operand would make room for its result."""

    def program():
        first, weight = torch.randn(1024, requires_grad=True), block(100)
        for _ in range(5):
            first.sin().sin().sum().backward()
        _loss = first.sin().sin().sum()
        with private.not_intercepting():
            weight.expand(2, -1).neg()

    run = superneurons.budget(start_afresh() + 200 * MIB)
    with pytest.raises(superneurons.BudgetError, match="code outside any op"), run, torch.device("cuda"):
        program()
    assert not run.report().page_written_bytes
