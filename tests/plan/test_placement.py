"""One plan shares the host's memory and the disk among the values that leave."""

import pytest

from superneurons._plan.link import Link
from superneurons._plan.placement import least_passing_bytes, place
from superneurons._plan.step import Step
from superneurons._plan.trace import Trace, TracedOp, Value

LAYERS, SIZE = 12, 100


def placed(host_values, disk_values, written=()):
    """Places weights that came from a checkpoint, and that forward and backward each read."""
    order = [*range(LAYERS), *reversed(range(LAYERS))]
    ops = [TracedOp("use", (index,), writes=(index,) * (index in written)) for index in order]
    weight = Value(SIZE, kept_until=len(ops), is_state=True, has_file=True)
    step = Step(Trace(tuple(ops), (weight,) * LAYERS))
    disk = Link(1, 1, capacity_bytes=disk_values * SIZE)
    link = Link(1, 1, capacity_bytes=host_values * SIZE, overflow=disk)
    gaps = [step.lifetimes[index].gaps[-1]._replace(until=len(ops)) for index in range(LAYERS)]
    placement = place(step, link, gaps, dict.fromkeys(range(LAYERS), SIZE))
    return sorted(index for index, tier in placement.tiers.items() if not tier), placement.unplaced_bytes


def test_the_host_caches_weights_from_all_parts_of_the_step_and_their_file_holds_the_rest():
    assert placed(4, 0) == ([0, 2, 5, 10], 0)


def test_what_is_written_gets_the_host_first():
    assert placed(2, 0, written=(3, 4)) == ([3, 4], 0)


def test_what_fits_on_no_tier_is_counted():
    assert placed(2, 1, written=range(5))[1] == 2 * SIZE


@pytest.mark.parametrize(("may_recompute", "expected_bytes"), [(True, 90), (False, 140)])
def test_only_what_cant_be_replayed_needs_room_while_it_waits(may_recompute, expected_bytes):
    saved, passing, gradient = Value(100, saved=True), Value(50), Value(10, kept_until=9)
    ops = (
        TracedOp("save", makes=(0,), replayable=True),
        TracedOp("peak", makes=(1,)),
        TracedOp("backward", reads=(0,)),
        TracedOp("gradient", makes=(2,)),
    )
    step = Step(Trace(ops, (saved, passing, gradient)))
    assert least_passing_bytes(step, may_recompute=may_recompute) == expected_bytes
