"""Puts the native pool in the place of PyTorch's CUDA allocator, and checks that it works there."""

import functools
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import UntypedStorage

from superneurons._backends import storage_impl
from superneurons._backends.cuda import _pool, allocator
from superneurons._base import torch_private as private
from superneurons._base.sizes import MIB
from superneurons._base.storages import as_bytes, unobserved

_LIBRARY = Path(torch.__file__).with_name("lib") / "libc10_cuda.so"
_KNOWN_VERSIONS = ("2.11.", "2.12.", "2.13.", "2.14.")
"""Their allocators have the table of methods that allocator.c expects. Another could crash the self-test."""
_kept_storages: list[UntypedStorage] = []
lent_storages: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
"""A graph or another library holds their addresses."""


class GpuPoolCounts(NamedTuple):
    live_bytes: int
    hole_bytes: int
    """It counts the arena's holes."""
    mapped_bytes: int
    their_live_bytes: int
    """It is in PyTorch's allocator, which keeps what it served earlier, and serves private pools."""
    their_reserved_bytes: int
    allowance_bytes: int
    """So much may still be mapped."""
    pauses: int
    """It counts how often a request has had to call back or to map memory."""
    advised: int
    """It counts how many requests have taken their planned address."""


def pool_counts(index: int) -> GpuPoolCounts:
    return GpuPoolCounts(*_pool.counts(index))


class Destination(IntEnum):
    POOL = 0
    LASTING = 1
    PYTORCH = 2


@contextmanager
def sending_requests(destination: Destination) -> Iterator[None]:
    """Says who serves this thread's requests meanwhile."""
    try:
        _pool.send_requests(destination)
        yield
    finally:
        _pool.send_requests(Destination.POOL)


def why_no_pool(device: torch.device) -> str:
    """Opens the device's pool, and returns why it can't be used, or nothing if it can."""
    if not allocator.is_native() or os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0":
        return "it needs PyTorch's own caching allocator"
    if allocator.is_on_windows():
        return "it needs Linux, outside WSL"
    if not torch.__version__.startswith(_KNOWN_VERSIONS):
        return f"it doesn't know the allocator of torch {torch.__version__}"
    return _open(device.index)


@functools.cache
def _open(index: int) -> str:
    torch.cuda.init()
    others = [each for each in range(torch.cuda.device_count()) if each != index]
    reachable_by = [each for each in others if torch.cuda.can_device_access_peer(each, index)]
    in_use = [each for each in others if torch.cuda.memory_reserved(each)]
    masks = (sum(1 << each for each in devices) for devices in (reachable_by, in_use))
    card_bytes = allocator.total_bytes(torch.device("cuda", index))
    if not storage_impl.is_layout_known() or not _pool.open(str(_LIBRARY), index, card_bytes, *masks):
        return "this GPU's driver can't map virtual memory, or this build of PyTorch has another allocator"
    with torch.cuda.device(index), unobserved():
        if not _passes_self_test(index):
            return "it failed its self-test"
        if reachable_by != others and not _make_pytorch_copy_between_devices(index):
            return "it needs expandable segments to copy between GPUs that have no peer access"
    _move_storages_before_sharing()
    return ""


def _passes_self_test(index: int) -> bool:
    """Returns whether a request reaches the pool, holds its bytes, and shows in PyTorch's statistics.

    Other threads and the garbage collector may take and free memory meanwhile, so the figures are bounds.
    """
    device, size_bytes = torch.device("cuda", index), MIB + 512
    before = allocator.read_stats(device)
    _pool.start(index, None)
    try:
        probe = as_bytes(storage := UntypedStorage(size_bytes, device=device))
        sent = torch.arange(8, dtype=torch.uint8, device="cpu")
        has_held = torch.equal(probe[-8:].copy_(sent).cpu(), sent)
        is_ours = _pool.contains(index, private.address_of(storage))
        during = allocator.read_stats(device)
        del probe, storage
        is_counted = during.total_allocated_bytes - before.total_allocated_bytes >= size_bytes
        return (
            has_held and is_ours and is_counted and size_bytes <= during.active_bytes <= during.reserved_bytes
        )
    except RuntimeError:
        return False
    finally:
        _pool.pause(index)
        _pool.stop(index)


def _make_pytorch_copy_between_devices(index: int) -> bool:
    """Keeps a tiny storage in an expandable segment for good. Returns False if the user has turned those off.

    Mapped memory needs `cudaMemcpyPeerAsync` to reach a GPU that has no peer access. PyTorch uses that call
    only while it has such a segment itself. A stream of its own keeps the storage out of a cached block.
    """
    _segments = allocator.ExpandableSegments.hold()
    with torch.cuda.stream(torch.cuda.Stream(index, priority=-1)):
        storage = UntypedStorage(1, device=torch.device("cuda", index))
    if not any(each["is_expandable"] and each["device"] == index for each in torch.cuda.memory_snapshot()):
        return False
    _kept_storages.append(storage)
    return True


@functools.cache
def _move_storages_before_sharing() -> None:
    """Has a storage move to PyTorch's memory when it is sent to another process, which can open only that.

    It stays so for the life of the process, since the pool's tensors and paged ones outlive a budget.
    """
    share = getattr(*private.SHARE_CUDA_STORAGE)

    @functools.wraps(share)
    def moving_first(storage: UntypedStorage, *args: Any) -> Any:
        try:
            return share(storage, *args)
        except RuntimeError as error:
            # One that can't be resized is a view of memory that something else owns.
            if "invalid device pointer" not in str(error) or not storage.resizable():
                raise
        if storage in lent_storages:
            raise RuntimeError(
                "This tensor would have to move to be shared with another process, but a CUDA graph, DLPack "
                "or another library has its address. Send a clone of it, or share it first."
            )
        with sending_requests(Destination.PYTORCH):
            memory = UntypedStorage(storage.nbytes(), device=storage.device)
        _pool.copy_and_exchange(
            storage_impl.data_pointer_address(storage),
            storage_impl.data_pointer_address(memory),
            memory.nbytes(),
        )
        return share(storage, *args)

    setattr(*private.SHARE_CUDA_STORAGE, moving_first)
