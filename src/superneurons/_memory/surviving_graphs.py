"""Readies the graphs that outlive the `with` for writes that go unseen.

A source that a dropped tensor is rebuilt from gets a copy. Copying the weights could take as much memory as
the model, so they get a fingerprint of all their bytes instead, as does anything whose copy doesn't fit. A
replay checks that fingerprint, and raises if the source has changed.
"""

from torch import UntypedStorage

from superneurons._base.errors import BudgetError, SpillError
from superneurons._memory.memory import Memory
from superneurons._memory.records import UNREADABLE, Version
from superneurons._plan.step import SMALL_SOURCE_BYTES


def protect_surviving_graphs(memory: Memory) -> None:
    for version in memory.store.tracker.versions():
        entry = version.live_entry()
        if (entry and memory.store.is_idle(entry)) or (storage := version.live_storage()) is None:
            continue
        if not _try_to_copy(memory, version, storage):
            memory.writes.seal(version, storage, _fingerprint_of(memory, storage))


def _try_to_copy(memory: Memory, version: Version, storage: UntypedStorage) -> bool:
    entry = version.live_entry()
    if entry and entry.dropped_dependents() and version.is_weight and version.size_bytes > SMALL_SOURCE_BYTES:
        return False
    try:
        memory.writes.prepare(version, storage)
    except (BudgetError, SpillError):
        return False
    return True


def _fingerprint_of(memory: Memory, storage: UntypedStorage) -> int:
    try:
        return memory.restorer.fingerprint_of(storage)
    except (BudgetError, SpillError):
        return UNREADABLE
