"""Puts a shortage and its remedy into words."""

from collections.abc import Sequence
from typing import NamedTuple

from superneurons._base.sizes import GIB, MIB, format_size
from superneurons._base.text import printable
from superneurons._memory.census import Census
from superneurons._memory.demand import Demand
from superneurons._memory.remedies import Machine, Raise, Remedy, budget_for, utmost_of
from superneurons._tiers.base import Limit


class Diagnosis(NamedTuple):
    census: Census
    demand: Demand
    machine: Machine
    remedy: Remedy
    in_training: Remedy | None
    """While a model is loaded, this is the remedy if all of it is then trained."""
    is_sure: bool
    """It is False if the job may turn out larger than anything that has been seen of it."""


def finding(diagnosis: Diagnosis) -> str:
    """Says what the job needs, and what it has."""
    _, demand, machine, remedy, _, is_sure = diagnosis
    budget = format_size(machine.budget_bytes)
    if remedy.unattainable_bytes:
        return f"This job needs a budget of {_amount(remedy.unattainable_bytes, is_sure)}, and has {budget}."
    if [each.name for each in remedy.raises] == ["the budget"] and not demand.stuck_bytes:
        least_bytes = max(budget_for(machine.margin, demand.least_floor_bytes), machine.budget_bytes + MIB)
        needed_bytes = remedy.raises[0].size_bytes if is_sure else least_bytes
        return f"This job needs a budget of {_amount(needed_bytes, is_sure)}, and has {budget}."
    total_bytes = machine.budget_for(demand.floor_bytes) + demand.movable_bytes
    if not is_sure:
        total_bytes = budget_for(machine.margin, demand.least_total_bytes)
    shares = _joined([f"{budget} in the budget", *map(_share, machine.limits)])
    return f"This job needs {_amount(total_bytes, is_sure)} in all, and has {shares}."


def _amount(size_bytes: int, is_sure: bool) -> str:
    return f"{'about' if is_sure else 'at least'} {format_size(size_bytes, round_up=True)}"


def _share(limit: Limit) -> str:
    if limit.to_give(limit.capacity_bytes) < 0.9 * limit.given_bytes:
        return f"the {format_size(limit.capacity_bytes)} that {printable(limit.place)} could give"
    return f"{format_size(limit.given_bytes)} in {limit.name}"


def _joined(items: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def sizes(census: Census) -> str:
    parts = (
        (census.weight_bytes, "weights"),
        (census.gradient_bytes, "gradients"),
        (census.moment_bytes, "optimizer state"),
    )
    named = [f"{format_size(size_bytes)} of {name}" for size_bytes, name in parts if size_bytes]
    return f"Its state is {_joined(named)}." if named else ""


def advice(diagnosis: Diagnosis, other_ways: Sequence[str]) -> str:
    """Returns the last line of an error."""
    _, demand, machine, remedy, in_training, is_sure = diagnosis
    if remedy.unattainable_bytes:
        text, most = ", or ".join(other_ways), format_size(machine.attainable_bytes)
        return f"No budget will do, since this process can get only {most}. {text[0].upper()}{text[1:]}."
    if remedy.missing_bytes:
        text = _for_a_larger_disk(remedy, machine.limits[-1], is_sure)
    else:
        text = f"Raise {_listed(remedy.raises, is_sure)}."
    ways = [*(f"raise {_listed([each], is_sure)}" for each in remedy.others), *other_ways]
    text += f" Or {', or '.join(ways)}." if ways else ""
    if remedy.missing_bytes:
        return text
    if not is_sure and demand.floor_bytes > machine.usable_in(machine.attainable_bytes):
        return f"{text} An op that is yet to come may be too large for this device all the same."
    if in_training and (in_training.missing_bytes or in_training.unattainable_bytes):
        return f"{text} That is for frozen weights. This machine has no room to train them all with Adam."
    if in_training:
        raises = _listed(in_training.raises)
        return f"{text} That is for frozen weights. To train them all with Adam, raise {raises}."
    if not is_sure:
        utmost = _listed(utmost_of(remedy, machine))
        return f"{text} The rest of the job is yet to be seen, so to be safe, raise {utmost}."
    return text


def _for_a_larger_disk(remedy: Remedy, disk: Limit, is_sure: bool) -> str:
    size = format_size(remedy.missing_bytes * 10 // 9, round_up=True)  # A tenth of a disk is left free.
    text = f"Free {'' if is_sure else 'at least '}{size} more on {printable(disk.place)}"
    others = [each for each in remedy.raises if each.name != disk.name]
    text += f", raise {_listed(others)}," if others else ""
    return f"{text} and leave {disk.name} out. A spill_dir on a larger disk does as well."


def _listed(raises: Sequence[Raise], is_sure: bool = True) -> str:
    """Returns words such as "the budget to 2.00 GiB and host_limit to 9.50 GiB"."""
    return _joined([f"{each.name} to {'' if is_sure else 'at least '}{_size(each)}" for each in raises])


def _size(change: Raise) -> str:
    """Rounds up, unless that would ask for more than there is."""
    last_digit_bytes = GIB // 100 + 1 if change.most_bytes >= GIB else MIB
    return format_size(min(change.size_bytes, change.most_bytes - last_digit_bytes), round_up=True)
