"""Copies of a CPU storage's pages, without the pager that decides on them."""

import errno
import os
import threading
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from disk_faults import files_limited_to, flip_one_bit
from harness import needs_paging, spill_folder

import superneurons
from superneurons._backends.selection import open_device
from superneurons._backends.spill_settings import SpillSettings
from superneurons._backends.state_bundle import StateBundle
from superneurons._base.storages import host_bytes
from superneurons._tiers import spill_file

pytestmark = needs_paging
KIB, MIB = 1 << 10, 1 << 20


@pytest.fixture
def mover():
    device = open_device("cpu")
    with device.limit(1 << 45, mock.Mock(reclaim=lambda size_bytes, is_needed: False), is_paging=True):
        (tier,) = device.make_tiers(SpillSettings(spill_folder(), None, None))
        tier.open()
        yield device.make_mover([tier])
        tier.close()


def random_bytes(size_bytes):
    return torch.randint(256, (size_bytes,), dtype=torch.uint8)


def written_copy(mover, tensor):
    copy = mover.start_copy(tensor.untyped_storage())
    copy.spill.written.wait()
    return copy


def read_back(copy, offset=0):
    loaded = torch.zeros(offset + copy.size_bytes, dtype=torch.uint8)
    storage = loaded.untyped_storage()
    copy.spill.load(storage[offset:] if offset else storage).wait()
    return loaded[offset:]


@pytest.mark.parametrize("is_direct", [True, False])
@pytest.mark.parametrize("size_bytes", [32 * KIB, 2 * MIB, 9 * MIB + 5])
def test_bytes_go_out_and_come_back(mover, size_bytes, is_direct, monkeypatch):
    if not is_direct:
        monkeypatch.setattr(spill_file, "_bypass_page_cache", lambda descriptor: False)
    tensor = random_bytes(size_bytes)
    expected, storage, copy = tensor.clone(), tensor.untyped_storage(), written_copy(mover, tensor)
    assert copy.page_out(storage)
    assert torch.equal(read_back(copy, offset=64)[:size_bytes], expected)
    assert copy.page_in(storage, read_back(copy).untyped_storage())
    assert not copy.is_mapped()
    assert torch.equal(tensor.add_(1), expected + 1)


def test_an_outdated_copy_is_turned_down_and_the_storage_stays_writable(mover):
    tensor = torch.zeros(5 * MIB, dtype=torch.uint8)
    copy = written_copy(mover, tensor)
    for position in (0, 3 * MIB + 1, 5 * MIB - 1):
        tensor[position] = 1
        assert not copy.page_out(tensor.untyped_storage())
        tensor[position] = 0
    assert copy.page_out(tensor.untyped_storage())


def test_a_write_that_is_undone_during_the_copy_never_comes_back(mover):
    def flicker(array, stop):
        while not stop.is_set():
            array.fill(1)
            array.fill(0)

    for _ in range(10):
        tensor, stop = torch.zeros(MIB), threading.Event()
        writer = threading.Thread(target=flicker, args=(tensor.numpy(), stop))
        writer.start()
        copy = written_copy(mover, tensor)
        stop.set()
        writer.join()
        assert copy.page_out(tensor.untyped_storage()) == (not read_back(copy).any())
        assert not tensor.any()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: flip_one_bit(path, 5 * MIB), "checksum"),
        (lambda path: os.truncate(path, MIB), "shorter"),
    ],
)
def test_damage_is_noticed(mover, damage, cause):
    tensor = random_bytes(6 * MIB)
    copy = written_copy(mover, tensor)
    damage(f"/proc/self/fd/{copy.spill.file.descriptor}")
    with pytest.raises(superneurons.SpillError, match=cause):
        read_back(copy)


def test_a_copy_that_was_cut_short_is_never_paged_out_to(mover):
    tensor = random_bytes(6 * MIB)
    with files_limited_to(3 * MIB):
        copy = mover.start_copy(tensor.untyped_storage())
        with pytest.raises(superneurons.SpillError) as caught:
            copy.spill.written.wait()
    assert caught.value.errno == errno.EFBIG
    assert not copy.page_out(tensor.untyped_storage())


def test_a_read_holds_its_storage_until_it_is_over_and_a_write_never_does(mover):
    tensor = random_bytes(8 * MIB)
    copy, loaded = written_copy(mover, tensor), torch.UntypedStorage(8 * MIB)
    transfer, target = copy.spill.load(loaded), weakref.ref(loaded)
    del loaded
    assert target() is not None
    transfer.wait()
    assert target() is None

    copy, source = mover.start_copy(tensor.untyped_storage()), weakref.ref(tensor.untyped_storage())
    del tensor
    assert source() is None
    copy.spill.written.wait()


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="the kernel doesn't count system calls")
def test_a_bundle_s_members_share_their_system_calls(mover):
    def calls(name):
        return int(Path("/proc/self/io").read_text().partition(f"{name}:")[2].split()[0])

    bundle, storages = StateBundle(), [random_bytes(64 * KIB).untyped_storage() for _ in range(24)]
    bundle.references = dict(enumerate(map(weakref.ref, storages)))
    writes_before = calls("syscw")
    (copy := mover.start_copy(bundle)).spill.written.wait()
    assert calls("syscw") - writes_before < 4

    target, reads_before = torch.UntypedStorage(copy.size_bytes), calls("syscr")
    copy.spill.load(target).wait()
    assert bytes(host_bytes(target)) == b"".join(map(host_bytes, storages))
    assert calls("syscr") - reads_before < 12
