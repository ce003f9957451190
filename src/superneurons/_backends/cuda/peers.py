"""Opens the way to another GPU, and finds out whether it is faster than the way to the host."""

import math
from functools import cache, partial

import torch
from torch.cuda import Stream

from superneurons._backends.cuda import slabs
from superneurons._backends.cuda.copies import StreamCopier, new_copy_stream
from superneurons._backends.cuda.driver import Driver, driver_for
from superneurons._backends.cuda.streams import ComputeStreams, record
from superneurons._backends.spill_settings import PeerSettings
from superneurons._base.sizes import MIB, format_size
from superneurons._tiers.base import Tier
from superneurons._tiers.peer import PeerTier
from superneurons._tiers.ranges import Slab

_PROBE_BYTES = 16 * MIB
_PROBES = 3


def with_peer(host: Tier, peer: PeerSettings, compute: ComputeStreams) -> list[Tier]:
    """Returns the host's tier and the peer's, the faster first, leaving out an unreachable peer."""
    driver = driver_for(compute.device)
    if isinstance(driver, str):
        peer.note(f"{peer.device} isn't used: {driver}.")
        return [host]
    if reason := _why_unreachable(driver, compute, peer.device):
        peer.note(reason)
        return [host]

    def allocate(size_bytes: int) -> Slab | None:
        return slabs.on_gpu(driver, peer.device.index, compute.device.index, size_bytes)

    peer_speed, host_speed = _speeds(driver, compute.device, peer.device)
    tier = PeerTier(
        str(peer.device),
        StreamCopier(compute, driver, peer_speed),
        allocate,
        peer.limit_bytes,
        why_unreachable=partial(_why_unreachable, driver, compute, peer.device),
        note=peer.note,
    )
    if peer_speed is None or host_speed is None or peer_speed > host_speed:
        return [tier, host]
    peer.note(
        f"{peer.device} comes after host memory, since its link moves {format_size(peer_speed)}/s and the "
        f"host's {format_size(host_speed)}/s."
    )
    return [host, tier]


def _why_unreachable(driver: Driver, compute: ComputeStreams, peer: torch.device) -> str | None:
    if compute.device == peer:
        return f"{peer} isn't used as the peer, since training moved there. Name another GPU."
    if not driver.open_access(compute.device.index, peer.index):
        return f"{peer} isn't used, since {compute.device} has no peer access to it."
    return None


@cache
def _speeds(driver: Driver, device: torch.device, peer: torch.device) -> tuple[float | None, float | None]:
    """Measures bytes per second to the peer and to the host, or gives None where there is no memory for it.

    The memory is the driver's, so it leaves no mark on the allocator's peak.
    """
    own = slabs.on_gpu(driver, device.index, device.index, _PROBE_BYTES)
    far = slabs.on_gpu(driver, peer.index, device.index, _PROBE_BYTES)
    host = slabs.pinned(driver, ComputeStreams(device), _PROBE_BYTES)
    stream = new_copy_stream(device)
    return _speed(driver, stream, own, far), _speed(driver, stream, own, host)


def _speed(driver: Driver, stream: Stream, own: Slab | None, other: Slab | None) -> float | None:
    if not own or not other:
        return None
    start_copy, best_seconds = driver.copier_on(stream), math.inf
    for _ in range(_PROBES):
        # The first copy keeps the stream busy, so that the host's time in starting the others isn't counted.
        start_copy(other.address, own.address, _PROBE_BYTES)
        start = record(stream, timed=True)
        start_copy(own.address, other.address, _PROBE_BYTES)
        start_copy(other.address, own.address, _PROBE_BYTES)
        end = record(stream, timed=True)
        end.synchronize()
        best_seconds = min(best_seconds, start.elapsed_time(end) / 1000)
    return 2 * _PROBE_BYTES / best_seconds
