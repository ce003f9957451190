"""Small state is paged in bundles, and each member stays valid at its own address."""

import ctypes
import gc
import random

import pytest
import torch
from fresh import MIB, train
from harness import PAGE, needs_native_core, needs_paging, page_out
from torch import nn

import superneurons
from superneurons._base import torch_private as private
from superneurons._memory.paging import pages

pytestmark = needs_paging

ITEMS = 16 << 10


def numbered(count):
    return [torch.full((ITEMS,), number, dtype=torch.int32) for number in range(count)]


def add_unseen(tensor, position):
    ctypes.c_int32.from_address(private.address_of(tensor.untyped_storage()) + 4 * position).value += 1


def page_of(tensor):
    return pages.find(tensor.untyped_storage())


def test_many_leave_and_return_together():
    with superneurons.budget(device="cpu") as run:
        tensors = numbered(100)
        page_out(run, *tensors)
        assert len(set(map(page_of, tensors))) <= 6
        assert tensors[50].sum() == 50 * ITEMS
        assert 10 < sum(not page_of(tensor).is_away for tensor in tensors) < 33


@pytest.mark.parametrize("seed", range(4))
def test_members_are_written_resized_and_freed_at_any_time(seed):
    choices = random.Random(seed)
    before = numbered(20)
    with superneurons.budget(device="cpu") as run:
        tensors = before + numbered(40)
        expected = [tensor.tolist() for tensor in tensors]
        del before
        for _ in range(150):
            index, position, move = choices.randrange(60), choices.randrange(ITEMS), choices.randrange(6)
            if move == 0:
                page_out(run)
            elif move in (1, 2):
                add_unseen(tensors[index], position) if move == 1 else tensors[index][position].add_(1)
                expected[index][position] += 1
            elif move == 3:
                tensors[index] = tensors[index][:ITEMS].clone()
            elif move == 4:
                tensors[index].resize_(choices.choice([2, 40]) * ITEMS)
            else:
                assert tensors[index][position] == expected[index][position]
    assert min(run.report().page_written_bytes, run.report().page_read_bytes) > 4 * MIB
    assert [tensor[:ITEMS].tolist() for tensor in tensors] == expected


def test_a_bundle_dies_with_its_last_member():
    with superneurons.budget(device="cpu") as run:
        tensors = numbered(100)
        page_out(run, *tensors)
        page = page_of(kept := tensors[50])
        tensors.clear()
        gc.collect()
        assert page.spill
        assert kept.tolist() == [50] * ITEMS
        del kept
        assert not page.spill


def small_weights():
    model = nn.ModuleList(nn.Linear(128, 128, bias=False) for _ in range(800))

    def loss(step):
        hidden = torch.randn(8, 128)
        for layer in model:
            hidden = hidden.add(layer(hidden), alpha=0.01)
        return hidden.square().mean()

    return model, loss


@needs_native_core
def test_a_model_of_small_weights_trains_with_no_room_to_spare():
    plain, paged = (
        train(small_weights, "pool"),
        train(small_weights, "pool", spare_bytes=12 * MIB, techniques=PAGE),
    )
    assert paged.peak_bytes <= paged.report.budget_bytes < plain.peak_bytes
    assert paged.report.page_read_bytes > 20 * MIB
    assert paged.digest == plain.digest
