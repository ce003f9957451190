"""Puts all tiers behind one interface, each overflowing into the next: the paper's Unified Tensor Pool."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from torch import UntypedStorage

from superneurons._base.errors import SpillError
from superneurons._base.slots import core_slots
from superneurons._plan.link import Link
from superneurons._tiers.base import Limit, Spill, Tier, Transfer


class _Pending(NamedTuple):
    transfer: Transfer
    if_unwritten: Callable[[], object] | None
    """It is called if a write failed or was skipped."""


class Tiers:
    __slots__ = core_slots("failure")

    def __init__(self, tiers: list[Tier], *, takes_activations: bool = True) -> None:
        self.takes_activations = takes_activations
        """It is False if the tiers are there for paging alone."""
        self._all = tiers
        self.members = [tier for tier in tiers if tier.is_of_use]
        self.failure: tuple[int | None, str] | None = None
        """It says why a write failed. No more are tried until `recover`."""
        self.past_failures: dict[int | None, str] = {}
        """It has the first failure of each kind."""
        self.ran_out = self._is_limited_to_nothing = bool(tiers) and not self.members
        """It says whether the tiers' limits have turned a storage away since `recover`."""
        self.used: set[Tier] = set()
        """These tiers have taken an activation."""
        self._in_flight: deque[_Pending] = deque()

    @property
    def is_usable(self) -> bool:
        return bool(self.members) and self.failure is None

    @property
    def exist(self) -> bool:
        """Returns whether there are any, even with a limit of zero."""
        return bool(self._all)

    def could_take(self, size_bytes: int) -> bool:
        """Returns whether the tiers could take this much of activations, if they held nothing else."""
        capacity_bytes = sum(tier.limit_bytes for tier in self.members)
        return self.is_usable and self.takes_activations and size_bytes <= capacity_bytes

    def limits(self) -> list[Limit]:
        """Describes each tier's limit, also where that is zero."""
        return [tier.limit() for tier in self._all]

    def link(self) -> Link | None:
        link = None
        for tier in reversed(self.members):
            link = replace(tier.link(), capacity_bytes=tier.limit_bytes, overflow=link)
        return link

    def next_link(self, size_bytes: int) -> Link | None:
        """Returns the link to the first tier that has room for so much."""
        tier = next((tier for tier in self.members if tier.has_room(size_bytes)), None)
        return tier.link() if tier else self.link()

    def store(
        self, storage: UntypedStorage, if_unwritten: Callable[[], object], first: int = 0
    ) -> Spill | None:
        """Starts a copy on the first tier with room, going round from the one of this number."""
        if not self.is_usable or not self.takes_activations:
            return None
        self.reap()
        try:
            for tier in (*self.members[first:], *self.members[:first]):
                if spill := tier.store(storage):
                    self.used.add(tier)
                    self._in_flight.append(_Pending(spill.written, if_unwritten))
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
        self.past_failures.setdefault(*self.failure)

    def load(self, spill: Spill, into: UntypedStorage) -> Transfer:
        self.reap()
        transfer = spill.load(into)
        self._in_flight.append(_Pending(transfer, None))
        return transfer

    def keep_until_done(self, transfer: Transfer, if_unwritten: Callable[[], object] | None = None) -> None:
        """Holds a copy that was started elsewhere, whose owner may let go of it while it is under way."""
        self.reap()
        self._in_flight.append(_Pending(transfer, if_unwritten))

    def reap(self) -> None:
        """Lets finished copies release what they hold."""
        while self._in_flight and self._in_flight[0].transfer.is_done():
            self._finish_oldest()

    def drain(self) -> bool:
        """Waits for every copy, and says whether there were any."""
        had_copies = bool(self._in_flight)
        while self._in_flight:
            self._finish_oldest()
        return had_copies

    def take_stalled_seconds(self) -> float:
        return sum(tier.take_stalled_seconds() for tier in self.members)

    def recover(self) -> None:
        self.failure, self.ran_out = None, self._is_limited_to_nothing

    def open(self) -> None:
        self.recover()
        for tier in self.members:
            tier.open()

    def close(self) -> None:
        self.drain()
        for tier in self.members:
            tier.close()

    def _finish_oldest(self) -> None:
        transfer, if_unwritten = self._in_flight[0]
        try:
            transfer.wait()
        except SpillError as error:
            # Whoever needs the result waits again, and gets the error then. A skipped copy has no errno.
            if if_unwritten:
                if_unwritten()
                if error.errno is not None:
                    self.past_failures.setdefault(error.errno, str(error))
        self._in_flight.popleft()
