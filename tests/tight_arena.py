"""The GPU's real pool, with an arena that has no byte more than a tiny program turns out to need.

Ballast fills the pool, so that even the smallest requests go to the arena and find no hole there. They call
back, and have tensors evicted and ranges cleared. Ballast is given up only for what would be refused.
"""

import contextlib

from torch import UntypedStorage

from superneurons._backends.cuda import _pool
from superneurons._backends.cuda.pooled import PooledCudaDevice

MIB = 1 << 20
BALLAST_BYTES = 96 * MIB


class TightArena(PooledCudaDevice):
    cleared_ranges = moves = 0
    _tight_bytes = None

    @contextlib.contextmanager
    def _holding_to_limit(self):
        with super()._holding_to_limit():
            self._ballast, self._plugs = self._storage(BALLAST_BYTES), []
            self._tighten()
            try:
                yield
            finally:
                self._ballast = self._plugs = self._tight_bytes = None

    def run(self, *call):
        """A request that finds a hole evicts nothing, and which do depends on what earlier tests left."""
        pauses, result = self._counts().pauses, super().run(*call)
        if self._counts().pauses == pauses:
            self.make_room(0)
        return result

    def _storage(self, size_bytes):
        return UntypedStorage(size_bytes, device=self.torch_device)

    def _tighten(self):
        counts = self._counts()
        self._tight_bytes = counts.mapped_bytes + counts.their_reserved_bytes
        self._set_limit(self._limit_bytes)
        for size_bytes in (512 << power for power in reversed(range(17))):
            while _pool.has_place(self._index, size_bytes):
                self._plugs.append(self._storage(size_bytes))

    def _set_limit(self, limit_bytes):
        _pool.set_limit(self._index, self._tight_bytes or limit_bytes, 0, 32 * MIB)

    def _on_request(self, size_bytes, is_in_pool):
        with self.evictor.inside_request():
            has_bytes = is_in_pool and self._counts().hole_bytes >= size_bytes
            if has_bytes and self._clear_range(size_bytes, self.evictor):
                return True
        return super()._on_request(size_bytes, is_in_pool) or self._give_way(size_bytes, is_in_pool)

    def _give_way(self, size_bytes, is_in_pool):
        left_bytes = self._ballast.nbytes() - size_bytes
        if is_in_pool and left_bytes > BALLAST_BYTES // 2:
            self._ballast = None
            hole = self._storage(size_bytes)
            if not _pool.has_place(self._index, left_bytes):
                del hole  # A planned address has put it in the middle of the ballast's range.
            self._ballast = self._storage(left_bytes)
        else:
            self._tight_bytes += size_bytes + 2 * MIB
            self._set_limit(self._limit_bytes)
        return True

    def _give_up_a_mapping(self, evictor):
        return False

    def _flush_for(self, size_bytes, spare_bytes):
        return False

    def _clear_range(self, size_bytes, evictor):
        is_clear = super()._clear_range(size_bytes, evictor)
        self.cleared_ranges += is_clear
        return is_clear

    def _move(self, storage, begin, end):
        has_moved = super()._move(storage, begin, end)
        self.moves += has_moved
        return has_moved
