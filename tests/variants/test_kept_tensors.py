"""Deferred tensors that the program keeps beyond their chain."""

import os
import pickle
import weakref
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from harness import (
    ALL,
    BOTH,
    CUDA,
    RECOMPUTE,
    assert_same_bits,
    device_of,
    memory_of,
    needs_paging,
    slicing,
    squeezed_run,
)
from programs import batch, mlp
from surroundings import read_in_a_child

import superneurons
from superneurons._backends import hollow
from superneurons._base import torch_private as private

SHAPE = 48, 200
on_each_device = pytest.mark.parametrize("backend", [pytest.param("pool", marks=needs_paging), CUDA])


def is_deferred(tensor):
    return private.storage_identity(tensor) in hollow.identities


def small_step():
    torch.ones(3, requires_grad=True).sin().sum().backward()


def check_sliced(program, backend="pool", techniques=ALL):
    with slicing(run := squeezed_run(backend, techniques, 1 << 30)):
        assert assert_same_bits(program, run, device_of(backend)).sliced_ops


AVERAGES = {
    "in place": lambda average, latest: average.lerp_(latest, 0.1),
    "in two ops": lambda average, latest: average.mul_(0.9).add_(latest, alpha=0.1),
    "as a list": lambda average, latest: torch._foreach_lerp_([average], [latest], 0.1) and average,
    "into a new tensor": lambda average, latest: 0.9 * average + 0.1 * latest,
}


@on_each_device
@pytest.mark.parametrize("name", AVERAGES)
def test_an_average_of_the_weights_holds_no_old_weights(name, backend):
    def program():
        weight = torch.randn(SHAPE)
        average = weight.clone()
        for _ in range(4):
            small_step()
            weight.add_(1)
            assert not is_deferred(average)
            average = AVERAGES[name](average, weight)
        return average

    check_sliced(program, backend)


@on_each_device
def test_a_tensor_that_is_written_in_a_later_step_becomes_whole(backend):
    def program():
        total = torch.randn(SHAPE[0], 1) * torch.randn(SHAPE[1])
        small_step()
        total.add_(1)
        assert not is_deferred(total)
        return total

    check_sliced(program, backend)


@on_each_device
def test_a_running_total_outside_any_step_holds_few_of_its_terms(backend):
    def program():
        total, terms = torch.randn(SHAPE) * 2, []
        for _ in range(12):
            term = torch.randn(SHAPE)
            total += term
            terms.append(weakref.ref(term.untyped_storage()))
            assert sum(each() is not None for each in terms) <= 4
        return total

    check_sliced(program, backend)


@needs_paging
def test_a_kept_tensor_stays_deferred_only_if_that_takes_less_memory():
    with slicing(run := squeezed_run("pool", ALL, 1 << 30)), run:
        column = torch.ones(SHAPE[0], 1)
        narrowed, widened = torch.ones(SHAPE).bfloat16(), column * torch.ones(SHAPE[1])
        assert is_deferred(narrowed)
        small_step()
        column.add_(1)
        assert (is_deferred(narrowed), is_deferred(widened)) == (False, True)
    assert narrowed.eq(1).all()
    assert widened.eq(1).all()


@pytest.mark.parametrize("techniques", [pytest.param(ALL, marks=needs_paging), RECOMPUTE], ids="+".join)
def test_a_budget_error_loses_no_kept_tensor_and_makes_none_of_its_own(techniques, monkeypatch):
    kept, made, give_memory = [], [], hollow.give_memory
    monkeypatch.setattr(hollow, "give_memory", lambda *both: made.append(give_memory(*both)))

    def fail():
        kept.append(torch.ones(SHAPE) * 2)
        temporary = kept[0] + 1
        assert is_deferred(temporary)
        raise superneurons.BudgetError("The batch is too long.", 1, 2)

    run = squeezed_run("pool" if "page" in techniques else "cpu", techniques, 1 << 30)
    with slicing(run), pytest.raises(superneurons.BudgetError), run:
        fail()
    assert kept[0].eq(2).all()
    assert len(made) == 1


@needs_paging
def test_a_forked_child_reads_what_was_deferred():
    check_sliced(lambda: read_in_a_child(torch.randn(SHAPE) / 255))


@needs_paging
@pytest.mark.parametrize("dumps", [ForkingPickler.dumps, pickle.dumps], ids=["shared", "copied"])
def test_a_deferred_tensor_can_be_sent_to_a_spawned_child(dumps, monkeypatch):
    # The descriptor would otherwise be served by a thread that outlives the test.
    monkeypatch.setattr("multiprocessing.reduction.DupFd", _Descriptor)
    check_sliced(lambda: pickle.loads(dumps(torch.randn(SHAPE) / 255)).clone())


class _Descriptor:
    def __init__(self, descriptor):
        self._descriptor = os.dup(descriptor)

    def detach(self):
        return self._descriptor


def test_an_op_that_only_calls_others_is_sliced_in_inference_mode():
    with slicing(run := squeezed_run("cpu", BOTH, 1 << 30)), run:
        divisor = torch.tensor(2.0)
        with torch.inference_mode():
            scores = torch.ones(SHAPE).true_divide(divisor)
        assert is_deferred(scores)
        divisor *= 2
        assert scores.eq(0.5).all()


@needs_paging
@pytest.mark.parametrize("records_shapes", [True, False])
def test_a_sliced_step_can_be_profiled(records_shapes, capfd):
    with slicing(run := squeezed_run("pool", ALL, 1 << 30)), run:
        earlier = torch.randn(SHAPE, requires_grad=True) * 2
        with torch.autograd.profiler.profile(record_shapes=records_shapes) as profile:
            scores = earlier.log_softmax(-1)
            assert is_deferred(scores) != records_shapes
            scores.sum(-1).sum().backward()
    assert "Exception" not in capfd.readouterr().err
    shapes = [each.input_shapes for each in profile.function_events if each.name == "aten::log_softmax"]
    assert not records_shapes or shapes[0][0] == list(SHAPE)


def test_slicing_ends_some_steps_after_the_last_sliced_op():
    run = squeezed_run("cpu", BOTH, 1 << 30)
    model = mlp(12)
    with slicing(run, least_bytes=1 << 20), run:
        kept = torch.ones(512, 1) * torch.ones(512)
        for _ in range(5):
            model(batch(128)).sum().backward()
        assert memory_of(run).runner.is_slicing
        del kept
        for _ in range(3):
            model(batch(128)).sum().backward()
        assert not memory_of(run).runner.is_slicing


@needs_paging
def test_a_search_for_state_never_takes_a_tensor_that_is_being_deferred(monkeypatch):
    run, invalidate, found = squeezed_run("pool", ALL, 1 << 30), hollow.invalidate, []

    def invalidate_and_search(storage, explanation):
        invalidate(storage, explanation)
        found.append(storage.nbytes() in [page.size_bytes for page in memory_of(run).pager.find_all()])

    with slicing(run, 512, 2048), run:
        rows = torch.randn(70_001, 1)
        monkeypatch.setattr(hollow, "invalidate", invalidate_and_search)
        rows * torch.ones(3)
    assert found == [False]
