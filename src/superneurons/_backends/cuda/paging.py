"""Pages GPU storages by pointing them at their copy in pinned memory or on a peer, which kernels can use.

What doesn't fit in those goes to disk.
"""

import contextlib
import weakref
from collections.abc import Sequence
from functools import cache, partial

from torch import UntypedStorage

from superneurons._backends import storage_impl
from superneurons._backends.cuda.disk import RingTier
from superneurons._backends.cuda.disk_paging import DiskCopy
from superneurons._backends.cuda.streams import ComputeStreams
from superneurons._backends.movers import Copy, Mover, WatchedCopy
from superneurons._base import torch_private as private
from superneurons._base.finalizers import finalizer
from superneurons._base.log import logger
from superneurons._tiers import checkpoints
from superneurons._tiers.base import Tier, Transfer
from superneurons._tiers.pinned import Allocate, PinnedTier, SlabSpill, SlabTier

_standing_in: "dict[int, _SlabCopy]" = {}
"""It owns the memory that each paged storage points at, whatever becomes of the run. They go by identity."""


@cache
def _infer_directions() -> None:
    """Makes PyTorch's copies of a storage in pinned memory defined, on all threads and for good."""
    with contextlib.suppress(ImportError):  # It takes a compiler.
        from superneurons._backends.cuda import _pool

        if not _pool.infer_directions():
            logger.warning(
                "PyTorch's CUDA copies couldn't be redirected, so save checkpoints inside the `with`."
            )


def _on_death(identity: int) -> None:
    if copy := _standing_in.get(identity):
        copy.note_pending_uses()
        del _standing_in[identity]


class _SlabCopy(WatchedCopy):
    """This copy is its own spill, since loading it has to wait for the storage that points at it."""

    def __init__(self, tier: int, spill: SlabSpill, storage: UntypedStorage, compute: ComputeStreams) -> None:
        super().__init__(storage, spill.written)
        _infer_directions()
        (piece,) = spill.pieces
        self.tier, self._spill, self._compute = tier, spill, compute
        self._address, self.size_bytes = piece.address, piece.size_bytes
        self.written_bytes = 0 if storage in checkpoints.origins else piece.size_bytes

    def _stop_watching(self, storage: UntypedStorage) -> bool:
        """Returns whether the bytes are the same in both places."""
        self._is_watching = False
        is_away = storage_impl.peek_at_address(storage) == self._address
        return storage_impl.stop_watching(storage, is_borrowed=is_away)

    def abandon(self) -> None:
        if self._is_watching and (storage := self._storage()) is not None:
            self._stop_watching(storage)

    def load(self, into: UntypedStorage) -> Transfer:
        if (storage := self._storage()) is not None:
            self._compute.pass_on_uses(storage, into)
            if storage_impl.peek_at_address(storage) == self._address:
                self.watch(storage)
        return self._spill.load(into)

    def page_out(self, storage: UntypedStorage) -> bool:
        is_current = self._stop_watching(storage) and storage.nbytes() == self.size_bytes
        if not is_current or not storage_impl.owns_alone(storage):
            return False
        self.rebind(storage)
        storage_impl.exchange(storage, private.storage_at(self._address, self.size_bytes, storage.device))
        return True

    def page_in(self, storage: UntypedStorage, loaded: UntypedStorage) -> bool:
        self.abandon()
        # A storage that was resized meanwhile has memory of its own again.
        if is_ours := private.address_of(storage) == self._address:
            storage_impl.exchange(storage, loaded)
            self.watch(storage)
        if _standing_in.get(identity := private.identity_of(storage)) is self:
            del _standing_in[identity]
        return is_ours

    def rebind(self, storage: UntypedStorage) -> None:
        identity = private.identity_of(storage)
        self._storage = weakref.ref(storage, finalizer(partial(_on_death, identity)))
        _standing_in[identity] = self

    def note_pending_uses(self) -> None:
        """Keeps the piece from being reused too early.

        `record_stream` protects only the allocator's memory.
        """
        self._spill.copier.note_pending_uses()


class PointerMover(Mover):
    keeps_addresses = False

    def __init__(self, tiers: Sequence[Tier], compute: ComputeStreams, pin: Allocate) -> None:
        self._tiers, self._compute, self._pin = tiers, compute, pin
        self._host = next((tier for tier in tiers if isinstance(tier, PinnedTier)), None)

    def can_page(self, storage: UntypedStorage) -> bool:
        return storage_impl.owns_alone(storage)

    def allocate_away(self, size_bytes: int) -> tuple[UntypedStorage, Copy] | None:
        device = self._compute.device
        for tier in self._tiers:
            if isinstance(tier, RingTier):
                return DiskCopy.blank(tier, self._pin, size_bytes, device)
            if isinstance(tier, SlabTier) and (piece := tier.take_addressable(size_bytes)):
                storage = private.storage_at(piece.address, size_bytes, device)
                spill = SlabSpill(tier.copier, (piece,), storage, is_blank=True)
                spill.written.wait()
                return storage, _SlabCopy(self._tiers.index(tier), spill, storage, self._compute)
        return None

    def start_copy(self, storage: UntypedStorage, first: int = 0) -> Copy | None:
        tiers, host = (*self._tiers[first:], *self._tiers[:first]), self._host
        copy = next(filter(None, (self._copy_to(tier, storage) for tier in tiers)), None)
        if copy or not host:
            return copy
        return self._watching(host, host.store_as_last_resort(storage), storage)

    def _copy_to(self, tier: Tier, storage: UntypedStorage) -> Copy | None:
        if isinstance(tier, RingTier):
            return DiskCopy.start(tier, self._pin, storage)
        assert isinstance(tier, SlabTier)
        return self._watching(tier, tier.store_addressable(storage), storage)

    def _watching(self, tier: Tier, spill: SlabSpill | None, storage: UntypedStorage) -> Copy | None:
        if spill is None:
            return None
        (copy := _SlabCopy(self._tiers.index(tier), spill, storage, self._compute)).watch(storage)
        return copy
