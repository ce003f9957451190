"""A search of the heap finds gradients, but never reads one that another thread is freeing."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fresh import MIB, in_fresh_process
from gpu_budgets import on_another_thread
from harness import AMPLE, CUDA, memory_of, needs_paging
from torch.utils.checkpoint import checkpoint

import superneurons
from superneurons._base import extensions, gradients
from superneurons._memory.census import take_census

SEARCHES = {
    "pager": lambda memory: memory.pager.find_all(),
    "census": lambda memory: take_census(memory.device, has_stepped=True),
    "extensions": lambda memory: extensions.storages_out_of_reach(trusts_weights=False),
}


def _search_while_a_gradient_is_freed(search, is_ours):
    """Returns how many searches ran meanwhile. One that reads the gradient ends the process."""
    weight, searches = torch.nn.Parameter(torch.ones(MIB)), []
    run = superneurons.budget(AMPLE, device="cpu")
    with ThreadPoolExecutor(1) as owner, ThreadPoolExecutor(1) as other:
        trainer, searcher = (owner, other) if is_ours else (other, owner)

        def search_meanwhile(_):
            searches.append(searcher.submit(SEARCHES[search], memory_of(run)).exception())

        def step():
            weight.square().sum().backward()
            reference = weakref.ref(weight.grad.untyped_storage(), search_meanwhile)
            weight.grad = None
            assert reference() is None

        owner.submit(run.start).result()
        trainer.submit(step).result()
        owner.submit(run.stop).result()
    return searches.count(None)


@pytest.mark.parametrize("is_ours", [True, False], ids=["by the budget's thread", "by another trainer"])
@pytest.mark.parametrize("search", SEARCHES)
def test_a_gradient_that_is_being_freed_is_not_read(search, is_ours):
    assert in_fresh_process(_search_while_a_gradient_is_freed, search, is_ours) == 1


@needs_paging
def test_a_search_that_could_not_read_gradients_does_not_hold_up_the_next():
    weight = torch.nn.Parameter(torch.ones(MIB + 1))
    weight.square().sum().backward()
    with superneurons.budget(AMPLE, device="cpu") as run:
        memory = memory_of(run)

        def count_after_search():
            assert memory.pager.search()
            return [page.size_bytes for page in memory.store.table.pages()].count(weight.nbytes)

        assert (on_another_thread(count_after_search), count_after_search()) == (1, 2)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_lone_trainer_reads_gradients_in_and_after_a_nested_backward_pass(device):
    weight, answers = torch.ones(8, device=device, requires_grad=True), []
    weight.register_hook(lambda _: answers.append(gradients.are_readable()))
    with superneurons.budget("1GiB" if device == "cuda" else AMPLE, device=device):
        checkpoint(torch.sin, weight, use_reentrant=True).sum().backward()
        answers.append(gradients.are_readable())
    assert answers == [True, True]


def test_a_thread_that_has_ended_or_left_its_budget_is_no_trainer():
    with ThreadPoolExecutor(1) as idle:
        run = superneurons.budget(AMPLE, device="cpu")
        idle.submit(run.start).result()
        assert not gradients.are_readable()
        idle.submit(run.stop).result()
        assert gradients.are_readable()
        idle.submit(gradients.note_trainer).result()
        assert not gradients.are_readable()
    assert gradients.are_readable()
