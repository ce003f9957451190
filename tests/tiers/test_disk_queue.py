"""The disk tier's queue, with its threads running."""

import random
import threading

import pytest
import torch
from harness import spill_folder

import superneurons
from superneurons._backends.cpu.device import CpuDevice
from superneurons._backends.spill_settings import SpillSettings
from superneurons._tiers.spill_file import SpillFile


@pytest.fixture
def tier():
    (tier,) = CpuDevice().make_tiers(SpillSettings(spill_folder(), None, None))
    tier.open()
    yield tier
    tier.close()


def written(tier, size_bytes):
    tensor = torch.randint(256, (size_bytes,), dtype=torch.uint8)
    spill = tier.store(tensor.untyped_storage())
    spill.written.wait()
    return tensor, spill


@pytest.mark.parametrize("seed", range(3))
def test_copies_of_mixed_sizes_come_back_in_any_order(tier, seed):
    choices = random.Random(seed)
    sizes = choices.choices([0, 1, 4096, 5000, 65536, 500_000, (2 << 20) + 1], k=120)
    tensors = [torch.randint(256, (size,), dtype=torch.uint8) for size in sizes]
    pairs = [(tensor, tier.store(tensor.untyped_storage())) for tensor in tensors]
    choices.shuffle(pairs)
    for _, spill in pairs[:20]:
        spill.written.cancel()
    loads = []
    for tensor, spill in pairs[20:]:
        spill.written.wait()
        target = torch.empty_like(tensor)
        loads.append((tensor, target, spill.load(target.untyped_storage())))
    choices.shuffle(loads)
    for tensor, target, transfer in loads:
        transfer.wait()
        assert torch.equal(target, tensor)


@pytest.fixture
def busy_reader(tier, monkeypatch):
    """Holds the reading thread in a copy until the event is set."""
    has_begun, may_go_on, read = threading.Event(), threading.Event(), SpillFile.read

    def held_read(*args):
        if threading.current_thread() is not threading.main_thread():
            has_begun.set()
            may_go_on.wait()
        read(*args)

    monkeypatch.setattr(SpillFile, "read", held_read)
    written(tier, 1 << 20)[1].load(torch.UntypedStorage(1 << 20))
    has_begun.wait()
    yield may_go_on
    may_go_on.set()


def test_a_read_that_is_needed_passes_the_queue(tier, busy_reader):
    tensor, spill = written(tier, 9000)
    target = torch.empty_like(tensor)
    spill.load(target.untyped_storage()).wait()
    assert torch.equal(target, tensor)


def test_a_cancelled_read_is_over_at_once(tier, busy_reader):
    transfer = written(tier, 9000)[1].load(torch.UntypedStorage(9000))
    transfer.cancel()
    assert transfer.is_done()
    with pytest.raises(superneurons.SpillError, match="interrupted"):
        transfer.wait()


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_a_read_outlasts_an_error_from_a_signal(tier, busy_reader, monkeypatch, error):
    def interrupted(*args):
        raise error

    tensor, spill = written(tier, 9000)
    target = torch.empty_like(tensor)
    transfer = spill.load(target.untyped_storage())
    with monkeypatch.context() as patch:
        patch.setattr(SpillFile, "read", interrupted)
        with pytest.raises(error):
            transfer.wait()
    busy_reader.set()
    tier.close()
    assert transfer.is_done()
    transfer.wait()
    assert torch.equal(target, tensor)
