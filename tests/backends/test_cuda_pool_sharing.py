"""The pool shares a GPU with other processes and threads, and keeps to the user's own cap."""

import contextlib
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gpu_budgets import (
    MIB,
    address_of,
    block,
    budget_with_spare,
    card_filled,
    chain,
    check_in_budget,
    is_in_pool,
    on_another_thread,
    train_chain,
)
from harness import OFFLOAD, PAGE, needs_cuda, needs_model_gpu

pytestmark = [needs_cuda, pytest.mark.usefixtures("gpu_pool")]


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
        stack.enter_context(run := budget_with_spare(100))
        tensor = torch.arange(MIB, device="cuda")
        view = tensor[5:]
        assert is_in_pool(tensor)
        if not is_inside:
            stack.close()
        with _shared(tensor):
            address = address_of(tensor)
            with run if not is_inside else contextlib.nullcontext():
                train_chain(steps=1)
            view.add_(1)
            with _shared(tensor):
                assert address_of(tensor) == address
    assert tensor[3:8].tolist() == [3, 4, 6, 7, 8]


def test_a_tensor_whose_address_is_held_is_not_moved_to_be_shared():
    with budget_with_spare(100):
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
        stack.enter_context(run := budget_with_spare(100, techniques=PAGE))
        weights = [
            torch.full((MIB,), float(number), device="cuda", requires_grad=True) for number in range(16)
        ]
        step()
        if not is_inside:
            stack.close()
        paged = next(weight for weight in weights if not is_in_pool(weight))
        with _shared(paged):
            address = address_of(paged)
            with run if not is_inside else contextlib.nullcontext():
                step()
                block(40)
            assert address_of(paged) == address
    assert [weight.sum().item() / MIB for weight in weights] == list(range(3, 19))  # The gradients add up.


def test_a_forked_child_can_drop_the_run_without_touching_the_gpu():
    with (run := budget_with_spare(100)):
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
    expected = train_chain(depth=60, steps=1).cpu()
    run = budget_with_spare(2000, techniques=OFFLOAD)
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


# Threads


def test_another_thread_has_room_made_for_it():
    def program():
        first = torch.randn(MIB // 2, requires_grad=True)
        hidden = chain(first, 60)
        total = on_another_thread(lambda: block(60).sum())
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
                return train_chain()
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
    run = budget_with_spare(2000, techniques=OFFLOAD)
    cap_bytes = torch.cuda.memory_reserved() + 70 * MIB
    with contextlib.ExitStack() as stack:
        if is_before_entry:
            fraction = stack.enter_context(_capped(cap_bytes))
        with run:
            if not is_before_entry:
                fraction = stack.enter_context(_capped(cap_bytes))
            train_chain()
        with pytest.raises(torch.OutOfMemoryError):
            block(80)
        assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(fraction)
    assert run.report().offloaded_bytes
    assert torch.cuda.max_memory_reserved() <= cap_bytes
