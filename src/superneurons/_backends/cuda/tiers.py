"""Builds the tiers that a GPU evicts to, and the mover that pages to them."""

from functools import partial
from pathlib import Path

from superneurons._backends import host_memory, storage_impl
from superneurons._backends.cuda import allocator, slabs
from superneurons._backends.cuda.copies import StreamCopier
from superneurons._backends.cuda.disk import RingTier
from superneurons._backends.cuda.driver import Driver, driver_for, why_unaddressable
from superneurons._backends.cuda.paging import PointerMover
from superneurons._backends.cuda.peers import with_peer
from superneurons._backends.cuda.ring import Ring, RingShape
from superneurons._backends.cuda.streams import ComputeStreams
from superneurons._backends.movers import Mover
from superneurons._backends.spill_settings import SpillSettings
from superneurons._tiers.base import Tier
from superneurons._tiers.pinned import Allocate, PinnedTier


def make_tiers(settings: SpillSettings, compute: ComputeStreams) -> list[Tier]:
    host_bytes, folder = settings.host_limit_bytes, settings.folder
    if host_bytes is None:
        host_bytes = host_memory.available_bytes() // 2 // host_memory.local_ranks()
    driver, shape = _driver(compute), RingShape.within(host_bytes)
    ordinary = partial(slabs.ordinary, compute)
    copier, pinned = StreamCopier(compute, driver), _pinning(compute)
    host = PinnedTier(copier, pinned, ordinary, host_bytes, reserve=_ring_bytes, spare_bytes=_spare_bytes)
    tiers = with_peer(host, settings.peer, compute) if settings.peer and settings.peer.limit_bytes else [host]
    disk_bytes, ring = settings.disk_bytes(folder) if folder else 0, Ring(compute, driver, shape)
    return [*tiers, RingTier(folder or Path(), disk_bytes, ring, is_for_checkpoints=host_bytes > 0)]


def _ring_bytes(host_bytes: int) -> int:
    """Returns the disk's share of a host's limit, unless that is so small as to mean "next to nothing"."""
    size_bytes = RingShape.within(host_bytes).size_bytes
    return size_bytes if host_bytes > 4 * size_bytes else 0


def _spare_bytes() -> int:
    """Returns the most that we advise to pin. The rest is for the program's data and for the system."""
    return host_memory.available_bytes() * 3 // 4 // host_memory.local_ranks()


def _driver(compute: ComputeStreams) -> Driver | None:
    return driver if isinstance(driver := driver_for(compute.device), Driver) else None


def _pinning(compute: ComputeStreams) -> Allocate:
    driver = _driver(compute)
    return partial(slabs.pinned, driver, compute) if driver else partial(slabs.registered, compute)


def make_mover(tiers: list[Tier], compute: ComputeStreams) -> Mover | str:
    if not tiers:
        return "it needs a host_limit or a disk_limit above zero"
    if why_not := why_unaddressable(compute.device, is_on_windows=allocator.is_on_windows()):
        return why_not
    if not allocator.is_native():
        return "it needs PyTorch's own caching allocator"
    if not storage_impl.can_invalidate():
        return "this build of torch lays out its storages in an unknown way"
    return PointerMover(tiers, compute, _pinning(compute))
