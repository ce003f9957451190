"""A plan under construction, with a running estimate of the memory that it leaves in use."""

import math
from bisect import bisect_right
from itertools import accumulate

import numpy as np

from superneurons._plan.plan import Action, Link, Plan
from superneurons._plan.step import Step

_MAX_SLOTS = 4096
"""Longer steps are planned in slots of several ops, so that planning takes linear time."""

_FREE_VISITS, _VISITS_PER_CALL = 4096, 2
"""How many sources a draft may visit along its chains. Past that, a chain is walked once in several calls."""

READ_SLACK = 1.5
"""Fetches start this much earlier than their measured speed calls for, if there is room."""


class Draft:
    def __init__(self, step: Step, room_bytes: int, read_slack: float = READ_SLACK) -> None:
        self.step = step
        self._read_slack = read_slack
        self.actions: dict[int, Action] = {}
        self._ops_per_slot = math.ceil(len(step.profile) / _MAX_SLOTS)
        starts = np.arange(0, len(step.profile), self._ops_per_slot)
        self._excess = np.maximum.reduceat(np.array(step.profile, dtype=np.int64), starts) - room_bytes
        # A replay needs its sources, so recomputing one value can end the gaps of others early.
        self._needed_at = {index: gap.until for index, gap in step.gaps.items()}
        # Recomputed values that feed each other are rebuilt together. This is a union-find of them.
        self._chain_of: dict[int, int] = {}
        self._chain_bytes: dict[int, int] = {}
        self._users: dict[int, list[int]] = {}
        # Walking a whole chain for each value that joins it would take quadratic time.
        self._unwalked: list[int] = []
        self._visits_left = _FREE_VISITS

    @property
    def excess_bytes(self) -> int:
        self._walk_chains()
        return int(self._excess.max())

    def relief_bytes(self, index: int) -> int:
        """The largest excess that evicting this value would reduce. It can lag behind a long chain."""
        self._walk_chains_if_paid_for()
        return int(self._excess[self._absence(index)].max(initial=0))

    def offload(self, index: int) -> None:
        self._walk_chains()
        self._evict(index, Action.OFFLOAD)

    def pack(self, index: int) -> None:
        self._evict(index, Action.PACK)

    def apply(self, index: int, action: Action) -> None:
        if action in (Action.OFFLOAD, Action.PACK):
            self._evict(index, action)
        else:
            self.recompute(index, math.inf)

    def recompute(self, index: int, max_chain_bytes: float) -> None:
        """Does nothing if the value would join a chain that rebuilds too much at once."""
        sources = self.step.recipes[index].sources
        neighbors = (*sources, *self._users.get(index, ()))
        chains = {self.chain(other) for other in neighbors if self.actions.get(other) is Action.RECOMPUTE}
        chain_bytes = self.step.sizes[index] + sum(self._chain_bytes[chain] for chain in chains)
        if chains and chain_bytes > max_chain_bytes:
            return
        for chain in (*chains, index):
            self._chain_of[chain] = index
        self._chain_bytes[index] = chain_bytes
        for source in sources:
            self._users.setdefault(source, []).append(index)
        self._evict(index, Action.RECOMPUTE)
        self._unwalked.append(index)
        self._walk_chains_if_paid_for()

    def chain(self, index: int) -> int:
        """The same number for all recomputed values that are rebuilt together."""
        while (parent := self._chain_of[index]) != index:
            self._chain_of[index] = self._chain_of[parent]
            index = parent
        return index

    def keep_if_room(self, index: int) -> None:
        self._walk_chains()
        absence = self._excess[self._absence(index)]
        if not absence.size or absence.max() + self._freed_bytes(index) <= 0:
            absence += self._freed_bytes(index)
            del self.actions[index]

    def finish(self, link: Link | None) -> Plan:
        self._walk_chains()
        return Plan(self.actions, self._schedule_fetches(link) if link else {})

    def _freed_bytes(self, index: int) -> int:
        value = self.step.trace.values[index]
        return value.size_bytes - (value.packed_bytes if self.actions[index] is Action.PACK else 0)

    def _absence(self, index: int) -> slice:
        first = self.step.gaps[index].after // self._ops_per_slot + 1
        return slice(first, max(first, self._needed_at[index] // self._ops_per_slot))

    def _evict(self, index: int, action: Action) -> None:
        self.actions[index] = action
        self._excess[self._absence(index)] -= self._freed_bytes(index)

    def _walk_chains_if_paid_for(self) -> None:
        self._visits_left += _VISITS_PER_CALL
        if self._visits_left > 0:
            self._walk_chains()

    def _walk_chains(self) -> None:
        """The value that is needed first goes first, so that no source moves twice."""
        if self._unwalked:
            for index in sorted(self._unwalked, key=self._needed_at.__getitem__):
                self._need_sources_earlier(index)
            self._unwalked.clear()

    def _need_sources_earlier(self, index: int) -> None:
        position = self._needed_at[index]
        pending = [index]
        while pending:
            for source in self.step.recipes[pending.pop()].sources:
                if self._needed_at.get(source, position) <= position:
                    continue
                self._visits_left -= 1
                old_end = self._absence(source).stop
                self._needed_at[source] = position
                if source in self.actions:
                    self._excess[self._absence(source).stop : old_end] += self._freed_bytes(source)
                    if self.actions[source] is Action.RECOMPUTE:
                        pending.append(source)

    def _schedule_fetches(self, link: Link) -> dict[int, int]:
        """Starts each fetch in time for its use and those queued behind it, or as soon as it fits."""
        step = self.step
        seconds = [op.seconds for op in step.trace.ops]
        offloaded = [index for index, action in self.actions.items() if action is Action.OFFLOAD]
        offloaded.sort(key=lambda index: (step.gaps[index].after, index))
        totals = accumulate(step.sizes[index] for index in offloaded)
        links = dict(zip(offloaded, map(link.serving, totals), strict=True))
        offloaded.sort(key=lambda index: (self._needed_at[index], -index))
        offloaded = [index for index in offloaded if self._needed_at[index] <= step.lifetimes[index].dies]
        starts_at = [0.0, *accumulate(seconds)]

        wanted: dict[int, int] = {}
        deadline = math.inf
        for index in reversed(offloaded):
            deadline = min(deadline, starts_at[self._needed_at[index]])
            deadline -= self._read_slack * links[index].read_seconds(step.sizes[index])
            wanted[index] = bisect_right(starts_at, deadline) - 1

        fetch_at: dict[int, int] = {}
        earliest = 0
        for index in offloaded:
            absence = self._absence(index)
            first = max(absence.start, earliest, wanted[index] // self._ops_per_slot)
            crowded = np.flatnonzero(self._excess[first : absence.stop] + step.sizes[index] > 0)
            earliest = first + int(crowded[-1]) + 1 if crowded.size else first
            self._excess[earliest : absence.stop] += step.sizes[index]
            fetch_at[index] = min(earliest * self._ops_per_slot, self._needed_at[index])
        return fetch_at
