"""Plans that hold values which autograd doesn't save, so that replays can start from them."""

import textwrap
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from graphs import MB, residual_network
from plan_checker import check_plan

from superneurons._memory.records import Entry, Saved, Version
from superneurons._memory.table import Table
from superneurons._plan.completion import complete
from superneurons._plan.cuts import Cuts
from superneurons._plan.link import Link
from superneurons._plan.plan import Verb
from superneurons._plan.planner import Means, make_plan
from superneurons._plan.simulator import simulate
from superneurons._plan.step import Step
from superneurons._step.checkpoints import Checkpoints

LINK = Link(100 * MB, 100 * MB)


def planned(step, room_mb, link=None, effort=0.1):
    plan, outcome, *_ = make_plan(step, room_mb * MB, Means(link), effort)
    plan = complete(step, plan, link, room_mb * MB)
    assert check_plan(step.trace, plan) <= outcome.peak_bytes <= room_mb * MB
    return plan, outcome


def values_with(plan, verb):
    return {each.value for each in plan.instructions if each.verb is verb}


def test_the_narrowest_cuts_are_those_between_blocks():
    step = residual_network(8)
    stream = [op.makes[0] for op in step.trace.ops if op.name in ("embedding", "add")]
    assert sorted(Cuts(step).checkpoints(4)) == stream
    assert sorted(Cuts(step).checkpoints(32)) == stream[::2]


@pytest.mark.parametrize("link", [None, Link(MB, MB)])
@pytest.mark.parametrize("effort", [0, 0.1])
@pytest.mark.parametrize("blocks", [8, 80])
def test_a_plan_is_no_worse_than_checkpointing_each_block(blocks, effort, link):
    step = residual_network(blocks)
    # That keeps each block's input, rebuilds one block at a time, and skips the block's last product.
    _, outcome = planned(step, blocks + 18 + 2, link, effort)
    assert outcome.seconds <= step.seconds + blocks * 5.2e-3 + 1e-9


def test_checkpoints_are_themselves_dropped_where_there_is_no_room_for_all():
    plan, outcome = planned(residual_network(80), 82)
    assert values_with(plan, Verb.HOLD) & values_with(plan, Verb.DROP)
    assert outcome.replayed_ops <= 5 * 80


def test_checkpoints_are_offloaded_like_saved_values():
    plan, outcome = planned(residual_network(40), 30, LINK)
    assert values_with(plan, Verb.HOLD) & values_with(plan, Verb.WRITE) & values_with(plan, Verb.FETCH)
    assert outcome.replayed_ops <= 5 * 40


def test_nothing_is_held_unless_a_replay_needs_it():
    step = residual_network(8)
    assert not planned(step, step.peak_bytes // MB - 8)[0].paths


def test_a_plan_that_holds_serves_any_step_of_its_trace():
    step = residual_network(8)
    plan, outcome = planned(step, 28)
    assert simulate(Step(step.trace), plan) == outcome
    assert simulate(Step(step.trace.scaled(2)), plan).peak_bytes == 2 * outcome.peak_bytes


def test_the_checker_rejects_a_wrong_path():
    step = residual_network(8)
    plan, _ = planned(step, 28)
    with pytest.raises(AssertionError, match="leads to"):
        check_plan(step.trace, replace(plan, paths=dict.fromkeys(plan.paths, (0,))))


def test_a_printed_plan():
    expected = """
        tick  event        instructions
           0  save %2
           1  save %3      hold %1 by path 0.0; drop %2 = widen(%1)
           2  save %4      drop %3 = mm(%2)
           3  save %7      hold %6 by path 3.0; drop %4 = gelu(%3)
           4  save %8      drop %7 = widen(%6)
           5  save %9      drop %8 = mm(%7)
           6  save %12     drop %9 = gelu(%8)
    """
    assert str(planned(residual_network(3), 23)[0]) == textwrap.dedent(expected).strip()


class Call(SimpleNamespace):
    __hash__ = object.__hash__


def checkpoints():
    return Checkpoints(SimpleNamespace(table=Table(None, makes_bundles=False), clock=0))


def made_from(*inputs, size_bytes=MB, storage=None):
    call = Call(inputs=inputs, op=Call(is_blank=False), cost=Call(peak_bytes=0, seconds=0))
    return Version(size_bytes, storage and weakref.ref(storage), call=call)


def test_a_path_is_followed_only_as_far_as_the_step_is_like_its_trace():
    storage, saved = torch.UntypedStorage(1), Saved(torch.empty(0), 0)
    stream, gone, weight = made_from(storage=storage), made_from(), Version(MB, weakref.ref(storage))
    weight.is_weight = True
    saved.entry = Entry(made_from(weight, weight, made_from(gone, stream)), MB)

    def follow(*path):
        return checkpoints().follow(path, {0: weakref.ref(saved)})

    assert follow(0, 1, 1) is stream
    assert [follow(1, 1, 1), follow(0, 2), follow(0, 0), follow(0, 0, 0), follow(0, 1, 0)] == [None] * 5


@pytest.mark.parametrize(("source_mb", "is_held"), [(8, True), (1, False)])
def test_without_a_plan_only_what_is_much_smaller_than_its_sources_is_held(source_mb, is_held):
    storage, source = torch.UntypedStorage(1), made_from(size_bytes=source_mb * MB)
    entry = Entry(source, source.size_bytes)
    source.entry = weakref.ref(entry)
    stream = made_from(made_from(source), storage=storage)
    (step := checkpoints()).guess(saved := Saved(torch.empty(0), 0), made_from(stream).call)
    assert [each.version for each in saved.checkpoints] == [stream] * is_held
    step.release()
    assert not saved.checkpoints
