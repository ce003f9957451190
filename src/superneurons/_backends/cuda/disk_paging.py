"""Pages GPU storages to a file. No kernel can reach one there, so it is hollow, and a missed use raises."""

import errno
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import UntypedStorage

from superneurons._backends import hollow, host_memory, storage_impl
from superneurons._backends.cuda.disk import RingTier
from superneurons._backends.movers import TryToAllocate, WatchedCopy
from superneurons._base import torch_private as private
from superneurons._base.errors import SpillError, spill_error
from superneurons._tiers import checkpoints
from superneurons._tiers.base import FINISHED, Transfer
from superneurons._tiers.blocks import BLOCK_BYTES, Blocks
from superneurons._tiers.pinned import Allocate
from superneurons._tiers.ranges import Slab

_EXPLANATION = (
    "superneurons has paged this tensor to disk, and code that is no op asked for its address, as a C++ "
    "extension does. Call that code from a custom autograd Function that is given the tensor, or register it "
    "as an op, or raise host_limit until nothing goes to disk."
)
_MOVED_BLOCKS = 16

_borrowed: weakref.WeakSet[Slab] = weakref.WeakSet()


def _borrow_from_host(pin: Allocate, size_bytes: int) -> Slab:
    """Pins memory for one op's operand. A foreach op has many, which together get half of what is free."""
    borrowed_bytes = sum(each.size_bytes for each in _borrowed)
    if borrowed_bytes + 2 * size_bytes > host_memory.available_bytes() or not (slab := pin(size_bytes)):
        raise spill_error(
            errno.ENOMEM,
            "This op's operands are on disk, and neither the GPU nor the host has room for them all. "
            "Run it inside the budget, on the thread that entered it, or give it fewer tensors at once.",
        )
    _borrowed.add(slab)
    return slab


def _see_through(transfer: Transfer) -> None:
    """Waits for a transfer. It is never left under way, even after Ctrl-C."""
    try:
        transfer.wait()
    except BaseException as error:
        if not isinstance(error, SpillError):
            _see_through(transfer)
        raise


class DiskCopy(WatchedCopy):
    is_addressable = False
    tier = -1
    """The disk is the last."""

    def __init__(self, tier: RingTier, pin: Allocate, blocks: Blocks, storage: UntypedStorage) -> None:
        super().__init__(storage, FINISHED)
        self._disk, self._pin, self._blocks = tier, pin, blocks
        self.size_bytes = blocks.size_bytes
        self.written_bytes = blocks.size_bytes if blocks.pieces else 0
        self._found = blocks
        """These have the checksums of what the GPU held."""

    @classmethod
    def start(cls, tier: RingTier, pin: Allocate, storage: UntypedStorage) -> "DiskCopy | None":
        """Starts to write a storage or, if it came from a checkpoint, only to compare it with that."""
        size_bytes, origin = storage.nbytes(), checkpoints.origins.get(storage)
        if origin and origin.file.open():
            in_file = Blocks.in_one_run(origin.file, origin.offset, size_bytes, origin.checksums)
            copy = cls(tier, pin, in_file, storage)
            copy._found = Blocks.in_one_run(None, 0, size_bytes, [0] * len(in_file.all))
        elif blocks := tier.take_blocks(size_bytes):
            checkpoints.origins.pop(storage, None)
            copy = cls(tier, pin, blocks, storage)
        else:
            return None
        copy.written = tier.ring.write(copy._found, copy._found.all, storage)
        copy.watch(storage)
        return copy

    @classmethod
    def blank(
        cls, tier: RingTier, pin: Allocate, size_bytes: int, device: torch.device
    ) -> "tuple[UntypedStorage, DiskCopy] | None":
        """Returns a storage that has never had memory, and its copy. Each block must be written first."""
        if not (blocks := tier.take_blocks(size_bytes)):
            return None
        storage = UntypedStorage(0, device=device)
        storage_impl.set_size(storage, size_bytes)
        hollow.invalidate(storage, _EXPLANATION)
        return storage, cls(tier, pin, blocks, storage)

    def abandon(self) -> None:
        if self._is_watching and (storage := self._storage()) is not None:
            storage_impl.stop_watching(storage)
        self._is_watching = False

    def load(self, into: UntypedStorage) -> Transfer:
        self._was_rewritten = False
        return self._disk.ring.read(self._blocks, self._blocks.all, into)

    def page_out(self, storage: UntypedStorage) -> bool:
        self._is_watching, file = False, self._blocks.file
        is_current = storage_impl.stop_watching(storage) and storage.nbytes() == self.size_bytes
        if isinstance(file, checkpoints.Checkpoint) and not (
            file.is_unchanged() and self._found.checksums == self._blocks.checksums
        ):
            checkpoints.origins.pop(storage, None)
            return False
        if not is_current or not storage_impl.owns_alone(storage):
            return False
        hollow.invalidate(storage, _EXPLANATION)
        return True

    def page_in(self, storage: UntypedStorage, loaded: UntypedStorage) -> bool:
        # A storage that was resized meanwhile has memory of its own again.
        if is_ours := not storage_impl.is_valid(storage):
            storage_impl.exchange(storage, loaded)
            storage_impl.set_valid(storage, True)
            self.watch(storage)
        return is_ours

    def rebind(self, storage: UntypedStorage) -> None:
        self._storage = weakref.ref(storage)
        hollow.invalidate(storage, _EXPLANATION)

    def copy_to_host(self, target: UntypedStorage) -> None:
        self._disk.ring.read(self._blocks, self._blocks.all, target).wait()

    @contextmanager
    def opened(
        self, storage: UntypedStorage, start: int, stop: int, allocate: TryToAllocate, *, is_written: bool
    ) -> Iterator[None]:
        """Points the storage at a buffer that has these of its bytes. The rest mustn't be used meanwhile."""
        if storage_impl.is_valid(storage):
            yield
            return
        if is_written and not self._blocks.pieces:
            self._leave_checkpoint(storage)
        blocks, ring = self._blocks, self._disk.ring
        part = range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES))
        span, slab = blocks.bytes_of(part), None
        if (buffer := allocate(len(span))) is None:
            slab = _borrow_from_host(self._pin, len(span))
            buffer = private.storage_at(slab.address, len(span), torch.device("cpu"))
        _see_through(ring.read(blocks, part, buffer))
        base = storage_impl.peek_at_address(buffer) - span.start
        storage_impl.exchange(storage, private.storage_at(base, self.size_bytes, storage.device))
        storage_impl.set_valid(storage, True)
        try:
            yield
            if is_written:
                self._was_rewritten = True
                try:
                    _see_through(ring.write(blocks, part, buffer))
                except SpillError:
                    if part != blocks.all:
                        raise
                    # Only the buffer has the bytes now, so the storage keeps it.
                    weakref.finalize(storage, list, [buffer, slab]).atexit = False
                    base = -1
        finally:
            if storage_impl.peek_at_address(storage) == base:
                hollow.invalidate(storage, _EXPLANATION)

    def _leave_checkpoint(self, storage: UntypedStorage) -> None:
        """Moves the bytes to the spill file, where they may be changed."""
        old, ring = self._blocks, self._disk.ring
        if not (new := self._disk.take_blocks(self.size_bytes)):
            raise SpillError(
                "A weight that is paged from its checkpoint has no room to be written. Raise disk_limit."
            )
        for first in old.all[::_MOVED_BLOCKS]:
            part = old.all[first : first + _MOVED_BLOCKS]
            buffer = UntypedStorage(len(old.bytes_of(part)), device="cpu")
            ring.read(old, part, buffer).wait()
            ring.write(new, part, buffer).wait()
        self._blocks = self._found = new
        checkpoints.origins.pop(storage, None)
