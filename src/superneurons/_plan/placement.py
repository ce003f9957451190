"""Chooses the tier for each value that a plan copies, within the limits of them all.

A value keeps its tier through the step, so the host's memory is a cache that holds the same part every time.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

from superneurons._plan.link import Link
from superneurons._plan.liveness import Gap
from superneurons._plan.step import Step

_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Placement(NamedTuple):
    tiers: dict[int, int]
    """It is empty if the first tier takes everything."""
    unplaced_bytes: int


def place(step: Step, link: Link, gaps: Iterable[Gap], sizes: Mapping[int, int]) -> Placement:
    """Gives the faster tiers what crosses most often, taken evenly from all parts of the step."""
    if sum(sizes.values()) <= link.capacity_bytes:
        return Placement({}, 0)
    reads = Counter(gap.value for gap in gaps if gap.until <= step.lifetimes[gap.value].dies)
    is_written = {index: index in step.gaps or index in step.written_state for index in sizes}
    spread = {index: turn * _GOLDEN_RATIO % 1 for turn, index in enumerate(sorted(sizes))}
    order = sorted(
        sizes, key=lambda each: (-reads[each] - is_written[each], not is_written[each], spread[each])
    )
    in_files = {index for index in sizes if step.trace.values[index].has_file and not is_written[index]}
    placement = _fill(link, order, sizes, in_files)
    if placement.unplaced_bytes and in_files:
        return _fill(link, sorted(order, key=in_files.__contains__), sizes, in_files)
    return placement


def _fill(link: Link, order: list[int], sizes: Mapping[int, int], in_files: set[int]) -> Placement:
    """Puts each value on the first tier with room. On the last, one that has a file of its own takes none."""
    left_bytes = [each.capacity_bytes for each in link.chain()]
    tiers, last = {}, len(left_bytes) - 1
    for index in order:
        tier = tiers[index] = next((at for at in range(last) if left_bytes[at] >= sizes[index]), last)
        left_bytes[tier] -= 0 if tier == last and index in in_files else sizes[index]
    return Placement(tiers, int(max(-left_bytes[last], 0)))


def least_passing_bytes(step: Step, *, may_recompute: bool) -> int:
    """Returns the room that any plan needs, on the device or a tier, beyond what backward leaves behind."""
    changes = [0] * (len(step.profile) + 1)
    for index, gap in step.gaps.items():
        if (may_recompute and step.is_replayable(index)) or step.trace.values[index].encodable:
            changes[gap.after + 1] += step.sizes[index]
            changes[gap.until] -= step.sizes[index]
    floors = map(int.__sub__, step.profile[: step.trace.backward_end], accumulate(changes))
    return max(max(floors, default=0) - step.lasting_bytes, 0)
