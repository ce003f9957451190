"""Pointing a GPU's storages at their copies, and back."""

import copy
import gc
import io

import pytest
import torch
from harness import OFFLOAD, assert_evicted, assert_same_bits, needs_cuda, needs_model_gpu, squeezed_run
from programs import around

import model_gpu
import superneurons
from superneurons._backends.cuda import allocator, driver
from superneurons._run import monitor_of
from superneurons._tiers import pinned

pytestmark = needs_cuda

LENGTH = 1 << 14
SIZE_BYTES = 4 * LENGTH


@pytest.fixture(autouse=True)
def _small_slabs(monkeypatch):
    monkeypatch.setattr(pinned, "SLAB_BYTES", SIZE_BYTES)


def new_mover(**options):
    monitor = monitor_of(superneurons.budget("1GiB", device="cuda:0", **options))
    return monitor.device.make_mover(monitor.tiers)


def counting():
    return torch.arange(LENGTH, dtype=torch.float32, device="cuda")


def page_out(mover, tensor):
    storage = tensor.untyped_storage()
    assert mover.can_page(storage)
    paged = mover.start_copy(storage)
    paged.spill.written.wait()
    assert paged.page_out(storage)
    return paged


def page_in(paged, tensor):
    loaded = torch.UntypedStorage(paged.size_bytes, device="cuda")
    paged.spill.load(loaded).wait()
    return paged.page_in(tensor.untyped_storage(), loaded)


def test_views_versions_and_writes_in_place_survive_the_trip():
    tensor = counting()
    view, before_bytes = tensor[1::2], torch.cuda.memory_allocated()
    paged = page_out(new_mover(), tensor)
    assert (torch.cuda.memory_allocated(), tensor._version) == (before_bytes - SIZE_BYTES, 0)
    view.neg_()
    assert page_in(paged, tensor)
    assert (torch.cuda.memory_allocated(), tensor._version) == (before_bytes, 1)
    assert tensor[:4].tolist() == [0, -1, 2, -3]


def _saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("read", [torch.Tensor.cpu, torch.clone, copy.deepcopy, _saved_and_loaded])
@pytest.mark.parametrize("source", ["cpu", "cuda"])
def test_copies_to_and_from_a_paged_tensor(read, source):
    """Without our C code, these give CUDA the wrong direction. Only a real GPU can judge that."""
    tensor = torch.zeros(LENGTH, device="cuda")
    page_out(new_mover(), tensor)
    tensor.copy_(counting().to(source)).mul_(2)
    assert torch.equal(read(tensor).cuda(), 2 * counting())
    assert tensor[3].item() == 6


def test_a_paged_storage_can_be_resized():
    tensor = counting()
    paged = page_out(new_mover(), tensor)
    tensor.resize_(2 * LENGTH)
    assert not page_in(paged, tensor)
    assert torch.equal(tensor[:LENGTH], counting())


def test_a_copy_on_write_storage_is_left_alone():
    mover, tensor = new_mover(), counting()
    twin = torch._lazy_clone(tensor)
    assert not mover.can_page(twin.untyped_storage())
    assert torch._C._is_cow_tensor(tensor)


def test_only_a_writable_address_outdates_a_copy():
    tensor = counting()
    before_bytes, paged = torch.cuda.memory_allocated(), new_mover().start_copy(tensor.untyped_storage())
    assert tensor.add(1)[0].item() == 1
    assert not paged.is_outdated()
    tensor.data_ptr()
    assert paged.is_outdated()
    paged.spill.written.wait()
    assert not paged.page_out(tensor.untyped_storage())
    assert torch.cuda.memory_allocated() == before_bytes


@needs_model_gpu
def test_host_memory_stays_for_as_long_as_a_storage_points_at_it():
    gc.collect()
    mover, before_bytes = new_mover(), model_gpu.counts().pinned_bytes
    kept, dropped = counting(), counting()
    page_out(mover, kept)
    page_out(mover, dropped)
    view = kept[2:]
    del mover, kept, dropped
    gc.collect()
    assert model_gpu.counts().pinned_bytes == before_bytes + SIZE_BYTES
    assert view.mul_(2)[0].item() == 4
    view.neg_()  # It is still under way when the memory is given back.
    del view
    assert model_gpu.counts().pinned_bytes == before_bytes


def test_a_fetch_waits_for_a_side_stream_that_writes_in_place():
    mover, tensor, side = new_mover(), counting(), torch.cuda.Stream()
    paged = page_out(mover, tensor)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(2_000_000)
        tensor.neg_()
        mover._compute.note_side_use([tensor])
    assert page_in(paged, tensor)
    assert torch.equal(tensor, -counting())


def test_the_place_of_a_dead_storage_is_not_reused_under_a_side_stream():
    mover, tensor, side = new_mover(), counting(), torch.cuda.Stream()
    page_out(mover, tensor)
    address, other = tensor.data_ptr(), torch.zeros(LENGTH, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(2_000_000)
        negated = tensor.neg()
        mover._compute.note_side_use([tensor])
    tensor.record_stream(side)
    del tensor
    page_out(mover, other)
    assert other.data_ptr() == address
    torch.cuda.synchronize()
    assert torch.equal(negated, -counting())


@needs_model_gpu
def test_a_refusal_to_pin_is_recorded_and_leaves_no_error_behind():
    gc.collect()
    monitor, tensor = monitor_of(superneurons.budget("1GiB", device="cuda:0", disk_limit=0)), counting()
    model_gpu.limit_pinning(0)
    try:
        assert monitor.device.make_mover(monitor.tiers).start_copy(tensor.untyped_storage()) is None
    finally:
        model_gpu.limit_pinning(None)
    assert monitor.tiers[0].limit().most_bytes == 0
    assert tensor.neg()[1].item() == -1


def test_without_the_driver_activations_are_offloaded_and_only_windows_cannot_page(monkeypatch):
    monkeypatch.setattr(driver, "_load", lambda: "there is no driver")
    monkeypatch.setattr(allocator, "is_on_windows", lambda: False)
    assert not isinstance(new_mover(), str)
    monkeypatch.setattr(allocator, "is_on_windows", lambda: True)
    assert new_mover() == "there is no driver"
    report = assert_same_bits(lambda: around(torch.sin), squeezed_run("plain-cuda", OFFLOAD, 20_000), "cuda")
    assert_evicted(report, OFFLOAD)
    assert "pinning failed" not in str(report)


def test_paging_needs_kernels_that_can_address_the_host(monkeypatch):
    monkeypatch.setattr(driver.Driver, "shares_addresses_with_host", lambda self, index: False)
    with pytest.raises(ValueError, match="kernels on cuda:0 can't address the host's memory"):
        superneurons.budget(device="cuda:0", techniques=["page"])
