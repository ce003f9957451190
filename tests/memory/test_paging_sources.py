"""Weights are paged wherever they came from, and paging them leaks nothing."""

import gc
import os
import weakref

import psutil
import pytest
import torch
from harness import memory_of, needs_paging
from test_paging import page_out

import superneurons
from superneurons._base import heap
from superneurons._memory.paging import pages

pytestmark = needs_paging


def weights(value):
    return {f"layer{number}": torch.full((50_001,), float(value + number)) for number in range(4)}


def save_and_load(state, path, kind):
    if kind == "torch":
        torch.save(state, path)
        return torch.load(path, mmap=True)
    library = pytest.importorskip("safetensors.torch")
    library.save_file(state, path)
    return library.load_file(path)


def assert_holds(state, value):
    assert all(torch.equal(state[name], expected) for name, expected in weights(value).items())


@pytest.mark.parametrize("kind", ["torch", "safetensors"])
@pytest.mark.parametrize("fate", ["kept", "removed", "replaced"])
def test_a_checkpoint_is_paged_each_time_that_it_is_loaded(kind, fate, tmp_path):
    with superneurons.budget(device="cpu") as run:
        for value in range(6):
            state = save_and_load(weights(value), path := tmp_path / f"{value}.pt", kind)
            if fate == "removed":
                path.unlink()
            elif fate == "replaced":
                (tmp_path / "new").touch()
                (tmp_path / "new").replace(path)
            for _ in range(2):
                assert_holds(state, value)
                page_out(run, *state.values())
            # The spill file doesn't keep the checkpoints that are gone.
            assert not pages._orphans
            del state


def test_memory_that_outlives_its_storage_keeps_its_bytes_and_is_paged_again(tmp_path):
    torch.arange(100_000.0).numpy().tofile(path := tmp_path / "weights")
    file = torch.UntypedStorage.from_file(str(path), False, 400_000)
    with superneurons.budget(device="cpu") as run:
        for comes_back in (False, True, False):
            tensor = torch.empty(0).set_(file[40_000:360_000])
            assert torch.equal(tensor, torch.arange(10_000.0, 90_000.0))
            # Only the slice is a tensor, so only it is found.
            page_out(run, tensor)
            if comes_back:
                tensor.sum()
            del tensor
            pages.release_unused_copies()
            page_out(run, torch.ones(100_000))


def test_a_borrowed_view_of_a_paged_tensor_is_not_taken_for_a_checkpoint():
    with superneurons.budget(device="cpu") as run:
        tensor = torch.ones(100_000)
        page_out(run, tensor)
        view = torch.from_numpy(tensor.numpy()[5000:])
        assert not memory_of(run).store._mover.can_page(view.untyped_storage())


class Cycle:
    def __init__(self):
        self.itself = self


def test_frozen_weights_are_paged_and_the_collector_is_left_as_it_was():
    gc.collect()  # or the garbage of earlier tests would be frozen for good
    for _ in range(2):
        tensor, frozen = torch.ones(100_000), Cycle()
        gc.freeze()
        later, dead_proxy = Cycle(), weakref.proxy(set())
        with superneurons.budget(device="cpu") as run:
            page_out(run, tensor)
        assert any(each is tensor for each in heap.all_tensors())
        is_alive = [weakref.ref(frozen), weakref.ref(later)]
        del frozen, later, dead_proxy
        gc.collect()
        assert [bool(reference()) for reference in is_alive] == [True, False]
        assert gc.isenabled()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_children_that_have_ended_leave_no_descriptor_open():
    def descriptors_after_forks():
        for _ in range(4):
            if not (child := os.fork()):
                os._exit(0)
            os.waitpid(child, 0)
        return psutil.Process().num_fds()

    with superneurons.budget(device="cpu") as run:
        page_out(run, tensor := torch.ones(100_000))
        assert descriptors_after_forks() >= descriptors_after_forks()
    assert descriptors_after_forks() >= descriptors_after_forks()
    assert pages.is_out(tensor.untyped_storage())
