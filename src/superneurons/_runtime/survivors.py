"""Graphs that outlive the `with`. Writes go unseen from then on, so no recipe may trust what users can reach.

A source that a dropped tensor is rebuilt from gets a copy. Copying the weights could take as much memory as
the model, so they get a fingerprint of all their bytes instead, as does anything whose copy doesn't fit. A
replay checks that fingerprint, and raises if the source has changed.
"""

from functools import partial

from torch import UntypedStorage

from superneurons._devices.base import Device
from superneurons._errors import BudgetError, SpillError
from superneurons._planning.step import SMALL_SOURCE_BYTES
from superneurons._runtime.cache import TensorCache
from superneurons._runtime.pager import Pager
from superneurons._runtime.records import Version
from superneurons._runtime.runner import Runner
from superneurons._runtime.tracker import Tracker

_UNREADABLE = -1
"""No bytes have this fingerprint."""


def protect_surviving_graphs(
    device: Device, tracker: Tracker, cache: TensorCache, runner: Runner, pager: Pager
) -> None:
    def fingerprint_of(storage: UntypedStorage) -> int:
        try:
            pager.bring_back(storage, runner.allocate)
            return runner.attempt(partial(device.fingerprint, storage))
        except (BudgetError, SpillError):
            return _UNREADABLE

    for version in tracker.versions():
        entry = version.live_entry()
        if (entry and cache.is_idle(entry)) or (storage := version.live_storage()) is None:
            continue
        if not _try_to_copy(cache, runner, version, storage):
            cache.seal(version, storage, fingerprint_of(storage))


def _try_to_copy(cache: TensorCache, runner: Runner, version: Version, storage: UntypedStorage) -> bool:
    entry = version.live_entry()
    if entry and entry.dropped_dependents() and version.is_weight and version.size_bytes > SMALL_SOURCE_BYTES:
        return False
    try:
        cache.prepare_write(version, storage, version.op_name, runner.allocate)
    except (BudgetError, SpillError):
        return False
    return True
