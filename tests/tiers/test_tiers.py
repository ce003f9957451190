import threading

import pytest
import torch
from harness import OFFLOAD, spill_folder, squeezed_run
from programs import mlp, train

from superneurons._backends.cpu.device import CpuDevice
from superneurons._backends.spill_settings import SpillSettings
from superneurons._memory.records import Location
from superneurons._memory.store import Store
from superneurons._tiers import spill_file


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("size_bytes", [1, 4095, 4096, 4097, (3 << 20) + 5, 17 << 20])
def test_bytes_come_back_from_disk(size_bytes, direct, monkeypatch):
    if not direct:
        monkeypatch.setattr(spill_file, "_bypass_page_cache", lambda descriptor: False)
    (tier,) = CpuDevice().make_tiers(SpillSettings(spill_folder(), None, None))
    original = torch.randint(256, (size_bytes,), dtype=torch.uint8)
    restored = torch.zeros_like(original)
    spill = tier.store(original.untyped_storage())
    spill.written.wait()
    spill.load(restored.untyped_storage()).wait()
    tier.close()
    assert torch.equal(restored, original)


def test_planned_copies_run_on_other_threads_ahead_of_need(monkeypatch):
    threads, on_demand, fetches = set(), [], []
    write, fetch = spill_file.SpillFile.write, Store.fetch

    def note_fetch(store, entry, allocate):
        if entry.location is Location.TIER:
            (on_demand if allocate.__name__ == "allocate" else fetches).append(1)
        return fetch(store, entry, allocate)

    model = mlp(16)
    with squeezed_run("cpu", OFFLOAD, room_bytes=200_000):
        train(model)
        monkeypatch.setattr(Store, "fetch", note_fetch)
        monkeypatch.setattr(
            spill_file.SpillFile,
            "write",
            lambda *args: (threads.add(threading.current_thread()), write(*args)),
        )
        train(model)
    assert threads
    assert threading.current_thread() not in threads
    assert len(fetches) > 3 * len(on_demand)
