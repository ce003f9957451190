"""Builds the tiers that a GPU evicts to, and the mover that pages to them."""

from functools import cache, partial

from torch import UntypedStorage

from superneurons._backends import host_memory, storage_impl
from superneurons._backends.cuda import allocator, slabs
from superneurons._backends.cuda.copies import DeviceWindow, StreamCopier, new_copy_stream
from superneurons._backends.cuda.driver import Driver, driver_for, why_unaddressable
from superneurons._backends.cuda.paging import PointerMover
from superneurons._backends.cuda.peers import with_peer
from superneurons._backends.cuda.streams import ComputeStreams
from superneurons._backends.movers import Mover
from superneurons._backends.spill_settings import SpillSettings
from superneurons._tiers.base import Tier
from superneurons._tiers.disk import DiskTier
from superneurons._tiers.pinned import PinnedTier, SlabTier


def make_tiers(settings: SpillSettings, compute: ComputeStreams) -> list[Tier]:
    tiers: list[Tier] = [_host_tier(settings, compute)]
    if settings.peer and settings.peer.limit_bytes:
        tiers = with_peer(tiers[0], settings.peer, compute)
    if settings.folder is not None:
        stream_on = cache(new_copy_stream)  # The budget may yet move to another GPU.

        def window(storage: UntypedStorage) -> DeviceWindow:
            return DeviceWindow(compute, stream_on(compute.device), storage)

        tiers.append(
            DiskTier(settings.folder, settings.disk_bytes(settings.folder), window, is_for_cpu=False)
        )
    return tiers


def _host_tier(settings: SpillSettings, compute: ComputeStreams) -> PinnedTier:
    limit_bytes = settings.host_limit_bytes
    if limit_bytes is None:
        limit_bytes = host_memory.available_bytes() // 2 // host_memory.local_ranks()
    ordinary = partial(slabs.ordinary, compute)
    if isinstance(driver := driver_for(compute.device), Driver):
        pinned = partial(slabs.pinned, driver, compute)
        return PinnedTier(StreamCopier(compute, driver), pinned, ordinary, limit_bytes)
    return PinnedTier(StreamCopier(compute, None), partial(slabs.registered, compute), ordinary, limit_bytes)


def make_mover(tiers: list[Tier]) -> Mover | str:
    if not (addressable := [tier for tier in tiers if isinstance(tier, SlabTier)]):
        return "it needs a host_limit above zero"
    copier = addressable[0].copier
    assert isinstance(copier, StreamCopier)
    if why_not := why_unaddressable(copier.compute.device, is_on_windows=allocator.is_on_windows()):
        return why_not
    if not allocator.is_native():
        return "it needs PyTorch's own caching allocator"
    if not storage_impl.can_invalidate():
        return "this build of torch lays out its storages in an unknown way"
    return PointerMover(addressable, copier.compute)
