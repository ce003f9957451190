"""Chooses which limits to raise for a demand, within what the machine has."""

from dataclasses import dataclass
from typing import NamedTuple

from superneurons._backends.reserves import Margin
from superneurons._base.sizes import MIB
from superneurons._memory.demand import Demand
from superneurons._tiers.base import Limit

_NOISE_BYTES = 8 * MIB
"""No two runs take quite the same memory."""
_LEAST_GROWTH = 0.15
"""Tiers that were full when they should have sufficed are advised to grow by this share."""


class Raise(NamedTuple):
    name: str
    size_bytes: int
    most_bytes: int
    """The machine has no more than this."""


@dataclass(frozen=True, slots=True)
class Machine:
    """Describes the limits of a run, and what lies beyond them."""

    budget_bytes: int
    attainable_bytes: int
    usable_bytes: int
    margin: Margin
    limits: list[Limit]
    warm_up_bytes: int
    """Libraries may yet take this much of the device."""

    @property
    def tier_bytes(self) -> int:
        return sum(limit.capacity_bytes for limit in self.limits)

    def budget_for(self, use_bytes: int) -> int:
        return budget_for(self.margin, use_bytes + self.warm_up_bytes)

    def budget_of(self, size_bytes: int) -> Raise:
        return Raise("the budget", min(size_bytes, self.attainable_bytes), self.attainable_bytes)

    def usable_in(self, budget_bytes: int) -> int:
        return budget_bytes - self.margin.of(budget_bytes) - self.warm_up_bytes


def budget_for(margin: Margin, use_bytes: int) -> int:
    """Returns a budget that leaves this much below its margin."""
    return int((use_bytes + margin.fixed_bytes) / (1 - margin.share)) + _NOISE_BYTES


@dataclass(frozen=True, slots=True)
class Remedy:
    raises: tuple[Raise, ...] = ()
    """These are needed together."""
    others: tuple[Raise, ...] = ()
    """Each of these would do in their place."""
    missing_bytes: int = 0
    """The tiers would lack this much even with every limit raised."""
    unattainable_bytes: int = 0
    """The job needs a budget of this size, which the device can't give."""


def choose(demand: Demand, machine: Machine, *, was_refused: bool) -> Remedy:
    """Returns the smallest change that meets a demand. After a refusal, something has to be raised."""
    is_budget_short = demand.least_floor_bytes > machine.usable_bytes or (
        was_refused and not demand.stuck_bytes
    )
    least_bytes = max(
        budget_for(machine.margin, demand.least_floor_bytes), machine.budget_bytes + _NOISE_BYTES
    )
    can_grow = least_bytes <= machine.attainable_bytes
    if is_budget_short and not can_grow:
        return Remedy(unattainable_bytes=least_bytes)
    raises: tuple[Raise, ...] = ()
    room_bytes = machine.usable_bytes - machine.warm_up_bytes
    if is_budget_short or (can_grow and demand.floor_bytes > machine.usable_bytes):
        raises = (machine.budget_of(max(machine.budget_for(demand.floor_bytes), least_bytes)),)
        room_bytes = machine.usable_in(raises[0].size_bytes)

    # Weights that have a file fill the tiers before the disk all the same.
    crowded_bytes = min(demand.filed_bytes, sum(limit.capacity_bytes for limit in machine.limits[:-1]))
    away_bytes = demand.movable_bytes - max(room_bytes - demand.floor_bytes, -machine.warm_up_bytes)
    lacking_bytes = away_bytes + crowded_bytes - machine.tier_bytes
    if was_refused and not raises:
        lacking_bytes = max(lacking_bytes, int(_LEAST_GROWTH * machine.tier_bytes), _NOISE_BYTES)
    if lacking_bytes <= 0 or not machine.limits:
        return Remedy(raises)

    enough = []
    for limit in machine.limits:
        filed_bytes = 0 if limit is machine.limits[-1] else demand.filed_bytes - crowded_bytes
        if (wanted_bytes := limit.capacity_bytes + lacking_bytes + filed_bytes) <= limit.most_bytes:
            enough.append(_raise(limit, wanted_bytes))
    larger_bytes = machine.budget_for(room_bytes + lacking_bytes)
    larger = (machine.budget_of(larger_bytes),) if larger_bytes <= machine.attainable_bytes else ()
    if enough:
        return Remedy((*raises, enough[0]), (*(() if raises else enough[1:]), *larger))
    return Remedy(larger) if larger else _spread(lacking_bytes, room_bytes, machine, raises)


def _spread(lacking_bytes: int, room_bytes: int, machine: Machine, raises: tuple[Raise, ...]) -> Remedy:
    """Has each limit give what it can, where none has enough by itself."""
    if machine.attainable_bytes > machine.budget_bytes + _NOISE_BYTES:
        raises = (machine.budget_of(machine.attainable_bytes),)
        lacking_bytes -= machine.usable_in(machine.attainable_bytes) - room_bytes
    for limit in machine.limits:
        if (more_bytes := min(limit.most_bytes - limit.capacity_bytes, lacking_bytes)) > 0:
            raises += (_raise(limit, limit.capacity_bytes + more_bytes),)
            lacking_bytes -= more_bytes
    return Remedy(raises, missing_bytes=max(lacking_bytes, 0))


def utmost_of(remedy: Remedy, machine: Machine) -> list[Raise]:
    """Raises a remedy's limits as far as they go, and the budget too, since a later op may be larger."""
    raises = [each._replace(size_bytes=each.most_bytes) for each in remedy.raises]
    whole = machine.budget_of(machine.attainable_bytes)
    can_grow = machine.attainable_bytes > (1 + _LEAST_GROWTH) * machine.budget_bytes
    return [whole, *raises] if can_grow and whole not in raises else raises


def _raise(limit: Limit, capacity_bytes: int) -> Raise:
    return Raise(limit.name, limit.to_give(capacity_bytes), limit.to_give(limit.most_bytes))
