import math
import random
from dataclasses import replace

import pytest
from graphs import MB, chain, random_network
from plan_checker import check_plan

from superneurons._plan.draft import Draft
from superneurons._plan.link import Link
from superneurons._plan.liveness import Gap, analyze, memory_profile
from superneurons._plan.plan import DROPS, Instruction, Plan, Verb
from superneurons._plan.planner import Means, make_plan
from superneurons._plan.simulator import simulate
from superneurons._plan.step import Step
from superneurons._plan.trace import Event, Tick, Trace, TracedOp, Value

LINK = Link(1000 * MB, 1000 * MB)


def dropping(step, indices, verb):
    return Plan(step.ticks, tuple(Instruction(step.gaps[index].after + 1, verb, index) for index in indices))


def test_liveness_of_a_fan_a_join_and_an_op_in_place():
    values = (
        Value(1, saved=True),
        Value(10),
        Value(100),
        Value(10, overwrites=1),
        Value(1000, held_until=5),
        Value(7),
    )
    ops = (
        TracedOp("stem", (), (0,)),
        TracedOp("left", (0,), (1,)),
        TracedOp("right", (0, 5), (2,), workspace_bytes=50),
        TracedOp("add_", (1, 2), (3,)),
        TracedOp("head", (3,), (4,)),
        TracedOp("wait"),
        TracedOp("backward", (0,)),
    )
    trace = Trace(ops, values)
    lifetimes = analyze(trace)
    assert [(item.born, item.dies) for item in lifetimes] == [(0, 6), (1, 2), (2, 3), (3, 4), (4, 5), (-1, 2)]
    assert [item.gaps for item in lifetimes] == [(Gap(0, 2, 6),), (), (), (), (), ()]
    assert memory_profile(trace, lifetimes) == [1, 11, 161, 104, 1004, 994, -6]
    assert "3: %3[10] = add_(%1[10], %2[100])" in str(trace)


@pytest.mark.parametrize(("action", "replays"), [(Verb.DROP, 4), (Verb.DROP_EACH_TIME, 10)])
def test_a_run_of_n_is_replayed_n_times_or_n_times_n_plus_one_halved(action, replays):
    step = chain([1] * 6)
    assert simulate(step, dropping(step, (1, 2, 3, 4), action)).replayed_ops == replays


def test_a_step_that_fits_is_left_alone():
    step = chain([1] * 10)
    assert make_plan(step, step.peak_bytes, Means(LINK)).plan == Plan()


def test_copies_are_chosen_where_compute_hides_them():
    proposal = make_plan(chain([0.01] * 40), 15 * MB, Means(LINK))
    assert set(proposal.choices.values()) == {Verb.WRITE}
    assert proposal.outcome.waiting_seconds == 0


def test_the_papers_rule_falls_out_on_alternating_dear_and_cheap_layers():
    proposal = make_plan(chain([2e-3, 1e-5, 1e-5] * 15), 12 * MB, Means(LINK))
    offloaded = {gap.value for gap, verb in proposal.choices.items() if verb is Verb.WRITE}
    recomputed = {gap.value for gap in proposal.choices} - offloaded
    assert any(index % 3 == 1 for index in offloaded)
    assert recomputed
    assert all(index % 3 != 1 for index in recomputed)


def test_recomputation_alone_reaches_about_twice_the_square_root():
    outcome = make_plan(chain([0.001] * 100), 25 * MB, Means(None)).outcome
    assert outcome.peak_bytes <= 25 * MB
    assert outcome.replayed_ops <= 100


def test_a_chain_is_memory_centric_only_where_it_has_to_be():
    step = chain([0.01] * 8)
    assert Verb.DROP_EACH_TIME not in make_plan(step, 7 * MB, Means(None)).choices.values()
    tight = make_plan(step, 4 * MB, Means(None))
    assert Verb.DROP_EACH_TIME in tight.choices.values()
    assert tight.outcome.peak_bytes <= 4 * MB


def test_copies_are_tried_even_if_a_memory_centric_draft_has_used_up_the_search(monkeypatch):
    # Only very deep steps turn memory-centric by themselves while there is a link.
    evict = Draft.evict
    monkeypatch.setattr(
        Draft,
        "evict",
        lambda draft, gap, verb, *rest: evict(
            draft, gap, Verb.DROP_EACH_TIME if verb in DROPS else verb, *rest
        ),
    )
    outcome = make_plan(chain([0.01] * 300), 200 * MB, Means(LINK), effort=0).outcome
    assert outcome.peak_bytes <= 200 * MB
    assert outcome.offloaded_bytes > 0 == outcome.replayed_ops


def test_workspaces_are_reserved():
    trace = chain([0.01] * 20).trace
    ops = list(trace.ops)
    ops[15] = TracedOp("forward", ops[15].reads, ops[15].makes, 0.01, workspace_bytes=15 * MB)
    proposal = make_plan(Step(Trace(tuple(ops), trace.values)), 22 * MB, Means(LINK, may_recompute=False))
    assert len(proposal.choices) >= 9
    assert proposal.outcome.peak_bytes <= 22 * MB


@pytest.mark.parametrize("seed", range(30))
def test_plans_for_random_graphs_fit_and_only_replay_what_may_be(seed):
    choices = random.Random(seed)
    step = random_network(choices, choices.randint(30, 80))
    room_bytes = max(int(step.peak_bytes * choices.uniform(0.2, 0.9)), 50 * MB)
    proposal = make_plan(step, room_bytes, Means(LINK))
    assert check_plan(step.trace, proposal.plan) <= proposal.outcome.peak_bytes <= room_bytes
    assert sum(op.seconds for op in step.trace.ops) <= proposal.outcome.seconds + 1e-9 < math.inf
    for _, verb, index in proposal.plan.instructions:
        assert verb not in DROPS or step.trace.ops[index - 1].replayable
    assert (
        proposal.outcome.seconds
        <= make_plan(step, room_bytes, Means(LINK, may_recompute=False)).outcome.seconds * 1.001
    )


def test_the_checker_rejects_a_plan_that_replays_what_may_not_be():
    trace = chain([1] * 4).trace
    ops = (trace.ops[0]._replace(replayable=False), *trace.ops[1:])
    with pytest.raises(AssertionError, match="can't be replayed"):
        check_plan(Trace(ops, trace.values), dropping(chain([1] * 4), [1], Verb.DROP))


def test_a_plan_is_near_the_exact_optimum():
    optimum = pytest.importorskip("optimum")
    assert 0.999 <= optimum.judge(0, layers=5, speedup=1) <= 1.03


def test_a_mask_is_packed_where_that_beats_moving_and_replaying():
    trace = chain([1e-4] * 20).trace
    ops = tuple(op._replace(replayable=False) for op in trace.ops)
    values = tuple(value._replace(packed_bytes=MB // 32, packing_seconds=1e-5) for value in trace.values)
    proposal = make_plan(Step(Trace(ops, values)), 8 * MB, Means(LINK))
    assert set(proposal.choices.values()) == {Verb.PACK}
    assert check_plan(Trace(ops, values), proposal.plan) == proposal.outcome.peak_bytes <= 8 * MB


def test_a_fast_tier_is_filled_and_a_slow_one_is_spared():
    link = replace(LINK, capacity_bytes=10 * MB, overflow=Link(MB, MB))
    outcome = make_plan(chain([0.01] * 40), 20 * MB, Means(link)).outcome
    assert 5 * MB <= outcome.offloaded_bytes <= 10 * MB
    assert outcome.replayed_ops


def test_a_step_that_ends_with_a_save_is_planned():
    trace = chain([0.01] * 10).trace
    ticks = tuple(Tick(position, Event.SAVE, 0, position) for position in range(len(trace.ops) + 1))
    outcome = make_plan(Step(replace(trace, ticks=ticks)), 6 * MB, Means(LINK)).outcome
    assert outcome.offloaded_bytes + outcome.replayed_ops > 0
    assert outcome.peak_bytes <= 6 * MB
