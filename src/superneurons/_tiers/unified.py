"""The Unified Tensor Pool: all tiers behind one interface, each overflowing into the next."""

import contextlib
from collections import deque
from dataclasses import replace

from torch import UntypedStorage

from superneurons._errors import SpillError
from superneurons._planning.plan import Link
from superneurons._tiers.base import Spill, Tier, Transfer


class UnifiedPool:
    def __init__(self, tiers: list[Tier], *, takes_activations: bool = True) -> None:
        self.takes_activations = takes_activations
        """False if the tiers are there for paging alone."""
        self.tiers = [tier for tier in tiers if tier.limit_bytes]
        self.failure: tuple[int | None, str] | None = None
        """Why a write failed. No more are tried until `recover`."""
        self.ran_out = bool(tiers) and not self.tiers
        """Whether the tiers' limits have turned a storage away."""
        self._in_flight: deque[Transfer] = deque()
        self._kept: deque[Transfer] = deque()

    @property
    def is_usable(self) -> bool:
        return bool(self.tiers) and self.failure is None

    def could_take(self, size_bytes: int) -> bool:
        """Of activations, if the tiers held nothing else."""
        capacity_bytes = sum(tier.limit_bytes for tier in self.tiers)
        return self.is_usable and self.takes_activations and size_bytes <= capacity_bytes

    def link(self) -> Link | None:
        link = None
        for tier in reversed(self.tiers):
            link = replace(tier.link(), capacity_bytes=tier.limit_bytes, overflow=link)
        return link

    def store(self, storage: UntypedStorage) -> Spill | None:
        if not self.is_usable or not self.takes_activations:
            return None
        self.reap()
        try:
            for tier in self.tiers:
                if spill := tier.store(storage):
                    self._in_flight.append(spill.written)
                    return spill
        except SpillError as error:
            self.fail(error)
        else:
            self.ran_out = True
        return None

    def confirm(self, spill: Spill) -> bool:
        """Waits for a write, and says whether it can be relied on."""
        try:
            spill.written.wait()
        except SpillError as error:
            self.fail(error)
            return False
        return True

    def fail(self, error: SpillError) -> None:
        self.failure = (error.errno, str(error))

    def load(self, spill: Spill, into: UntypedStorage) -> Transfer:
        self.reap()
        self._in_flight.append(transfer := spill.load(into))
        return transfer

    def keep_until_done(self, transfer: Transfer) -> None:
        """For a copy that was started elsewhere, whose owner may let go of it while it is under way."""
        self.reap()
        self._kept.append(transfer)

    def reap(self) -> None:
        """Lets finished copies release what they hold."""
        for transfers in (self._in_flight, self._kept):
            while transfers and transfers[0].is_done():
                _finish_oldest(transfers)

    def drain(self) -> bool:
        """Waits for every copy of an activation, and says whether there were any."""
        had_copies = bool(self._in_flight)
        while self._in_flight:
            _finish_oldest(self._in_flight)
        return had_copies

    def recover(self) -> None:
        self.failure = None

    def open(self) -> None:
        self.recover()
        for tier in self.tiers:
            tier.open()

    def close(self) -> None:
        self.drain()
        while self._kept:
            _finish_oldest(self._kept)
        for tier in self.tiers:
            tier.close()


def _finish_oldest(transfers: deque[Transfer]) -> None:
    # Whoever needs the result waits again, and gets the error then.
    with contextlib.suppress(SpillError):
        transfers[0].wait()
    transfers.popleft()
