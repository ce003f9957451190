"""Estimates what a whole job will need, from how far it had got when memory ran short."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import UntypedStorage

from superneurons._backends import hollow
from superneurons._base import torch_private as private
from superneurons._base.places import running_modules
from superneurons._memory.census import USUAL_COPIES, Census
from superneurons._memory.needs import Need
from superneurons._memory.paging import pages
from superneurons._memory.records import Location
from superneurons._memory.store import Store
from superneurons._plan.step import MIN_PAGE_BYTES
from superneurons._tiers.base import with_gaps

_KEPT_SHARE = 1 / 5
"""With recomputation, about this share of what forward saves has to be kept somewhere."""
_TENSORS_PER_OP = 3
"""A backward op has a saved tensor, a gradient that comes in, and one that goes out."""


class Techniques(NamedTuple):
    """Says which techniques would be at work if the tiers had room."""

    offloads: bool
    recomputes: bool
    pages: bool


class Saves(NamedTuple):
    """Gives the size of what autograd has saved, wherever it is."""

    total_bytes: int
    largest_bytes: int
    """This leaves out tensors that are only ever made in slices."""

    @staticmethod
    def now(store: Store) -> "Saves":
        versions = list(store.table.activations.values())
        whole = (each for each in versions if not _is_deferred(each.live_storage()))
        largest_bytes = max((each.size_bytes for each in whole), default=0)
        return Saves(sum(each.size_bytes for each in versions), largest_bytes)


def _is_deferred(storage: UntypedStorage | None) -> bool:
    return (
        storage is not None
        and private.identity_of(storage) in hollow.identities
        and not pages.is_out(storage)
    )


class Stage(NamedTuple):
    """Says how far the job has got."""

    has_stepped: bool
    """It is True once a step has begun."""
    forward: Saves | None
    """The largest whole forward pass saved this. It is None until one has ended."""
    has_run_backward: bool
    is_updating: bool


@dataclass(frozen=True, slots=True)
class Demand:
    """Holds what a job needs at its peak."""

    floor_bytes: int
    """This much has to be on the device at once."""
    movable_bytes: int
    """This much more may be on the device or on any tier."""
    least_floor_bytes: int
    """It is the part of `floor_bytes` that is certain, as the rest is for ops that are yet to come."""
    least_total_bytes: int
    """It is the part of the whole demand that is certain."""
    stuck_bytes: int
    """This much would have left the device by now, if the tiers had had room."""
    filed_bytes: int
    """These weights need no room on disk, but take host memory for as long as there is any."""

    def in_training(self, census: Census, means: Techniques) -> "Demand":
        """Returns the demand if all the weights were trained with Adam."""
        more_bytes = census.filed_bytes + USUAL_COPIES * (census.weight_bytes + census.filed_bytes)
        if not means.pages:
            return replace(self, floor_bytes=self.floor_bytes + more_bytes)
        return replace(self, movable_bytes=self.movable_bytes + with_gaps(more_bytes), filed_bytes=0)


def estimate(
    store: Store, census: Census, need: Need, stage: Stage, means: Techniques, *, are_tiers_full: bool
) -> Demand:
    operands, saves = dict(need.operands), Saves.now(store)
    here, away_bytes, left_bytes = _locate(store, census, operands, means)
    idle_bytes = sum(size_bytes for identity, size_bytes in here.items() if identity not in operands)
    # While the tiers have room, whatever hasn't left by the time of a refusal can't.
    stuck_bytes = idle_bytes if are_tiers_full or not need.more_bytes else 0
    stopped_bytes = store.device.used_bytes() - stuck_bytes + need.more_bytes + left_bytes
    op_bytes = sum(operands.values()) + need.more_bytes
    later_op_bytes = max(_later_op_bytes(census, need, stage, saves) - op_bytes, 0)

    state_bytes = census.unloaded_bytes + census.unmade_bytes
    kept_bytes = _kept_bytes(store)
    activation_bytes = max(_most_kept_bytes(saves, stage, means) - kept_bytes, 0)
    # An update's temporaries and a step's activations take turns, so each has the other's room.
    if stage.is_updating:
        loose = (each for identity, each in census.storages.items() if identity not in census.state)
        made_bytes = min(sum(storage.nbytes() for storage in loose), census.temporary_bytes)
        temporary_bytes = census.temporary_bytes - made_bytes
        activation_bytes = max(activation_bytes - made_bytes, 0)
    else:
        backward_op_bytes = max(op_bytes + later_op_bytes - _TENSORS_PER_OP * census.largest_trained_bytes, 0)
        temporary_bytes = max(census.temporary_bytes - kept_bytes - backward_op_bytes, 0)
    passing_bytes = max(temporary_bytes, activation_bytes)
    staying_bytes = max(0 if means.pages else temporary_bytes, 0 if means.offloads else activation_bytes)
    fixed_state_bytes = 0 if means.pages else state_bytes

    coming_bytes = state_bytes - fixed_state_bytes + passing_bytes - staying_bytes
    # What comes in for an op is on its tier until what makes way for it has been written.
    swap_bytes = 2 * census.largest_weight_bytes if means.pages else 0
    return Demand(
        floor_bytes=stopped_bytes + later_op_bytes + fixed_state_bytes + staying_bytes,
        movable_bytes=with_gaps(away_bytes + stuck_bytes + coming_bytes + swap_bytes),
        least_floor_bytes=max(stopped_bytes, 0 if means.pages else census.state_bytes),
        least_total_bytes=max(stopped_bytes + stuck_bytes + away_bytes, census.state_bytes),
        stuck_bytes=stuck_bytes,
        filed_bytes=census.filed_bytes,
    )


def _later_op_bytes(census: Census, need: Need, stage: Stage, saves: Saves) -> int:
    """Guesses what the largest op takes that is yet to run for the first time."""
    if stage.has_run_backward and not stage.is_updating:
        return need.backward_bytes
    weight_bytes = census.largest_weight_bytes
    saved_bytes = max(saves.largest_bytes, stage.forward.largest_bytes if stage.forward else 0)
    return max(
        need.backward_bytes,
        0 if stage.has_run_backward else _TENSORS_PER_OP * saved_bytes + weight_bytes,
        _TENSORS_PER_OP * census.largest_trained_bytes,
    )


def _locate(
    store: Store, census: Census, operands: Container[int], means: Techniques
) -> tuple[dict[int, int], int, int]:
    """Returns the size of each storage that could leave the device, and two totals of those that have.

    The second is of the refused op's operands, which the watchdog may have paged out since the refusal.
    """
    here, away_bytes, left_bytes = {}, 0, 0
    for identity, storage in census.storages.items() if means.pages else ():
        page, size_bytes = pages.find(storage), storage.nbytes()
        if page and page.is_away and identity in operands:
            left_bytes += size_bytes
        elif page and page.is_away:
            away_bytes += size_bytes * (identity not in census.filed)
        elif size_bytes >= MIN_PAGE_BYTES and storage.resizable() and not (page and page.is_fixed):
            here[identity] = size_bytes
    for reference in list(store.table.activations) if means.offloads else ():
        if (entry := reference()) is None:
            continue
        if entry.location is Location.TIER:
            away_bytes += entry.size_bytes
        elif entry.storage is not None and store.is_idle(entry):
            here[private.identity_of(entry.storage)] = entry.size_bytes
    return here, away_bytes, left_bytes


def _kept_bytes(store: Store) -> int:
    """Returns the size of the activations that are on the device or on a tier."""
    entries = [entry for reference in list(store.table.activations) if (entry := reference())]
    return sum(entry.size_bytes for entry in entries if entry.location is not Location.NOWHERE)


def _most_kept_bytes(saves: Saves, stage: Stage, means: Techniques) -> int:
    """Estimates the same for the end of a forward pass."""
    if stage.forward and saves.total_bytes <= stage.forward.total_bytes:
        total_bytes = stage.forward.total_bytes
    else:
        total_bytes = int(saves.total_bytes / _share_of_forward())
    return int(total_bytes * (_KEPT_SHARE if means.recomputes else 1))


def _share_of_forward() -> float:
    """Guesses how much of a forward pass has run, from the running module's place among the model's."""
    running = running_modules()
    members = [id(each) for each in running[0].modules()] if running else []
    place = next((members.index(id(each)) for each in reversed(running) if id(each) in members), 0)
    return place / len(members) if place else 1
