import math
import random

import pytest

from superneurons._planning.liveness import Gap, analyze, memory_profile
from superneurons._planning.plan import Action, Link, Plan
from superneurons._planning.planner import make_plan
from superneurons._planning.simulator import simulate
from superneurons._planning.step import Step
from superneurons._planning.trace import Op, Trace, Value

MB = 10**6
LINK = Link(1000 * MB, 1000 * MB)


def network(layers):
    """Each layer is (inputs, size, seconds, replayable), and saves its output. Value 0 is the batch."""
    ops, values = [], [Value(MB, held_until=10**9)]
    for inputs, size_bytes, seconds, replayable in layers:
        ops.append(Op("forward", inputs, (len(values),), seconds, 0, replayable))
        values.append(Value(size_bytes, saved=True))
    gradient = ()
    for index in range(len(layers), 0, -1):
        ops.append(Op("unpack", (index,)))
        ops.append(Op("backward", (index, *gradient), (len(values),), 2 * layers[index - 1][2]))
        gradient = (len(values),)
        values.append(Value(values[index].size_bytes))
    return Step(Trace(tuple(ops), tuple(values)))


def chain(costs):
    return network([((index,), MB, seconds, True) for index, seconds in enumerate(costs)])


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
        Op("stem", (), (0,)),
        Op("left", (0,), (1,)),
        Op("right", (0, 5), (2,), workspace_bytes=50),
        Op("add_", (1, 2), (3,)),
        Op("head", (3,), (4,)),
        Op("wait"),
        Op("backward", (0,)),
    )
    trace = Trace(ops, values)
    lifetimes = analyze(trace)
    assert [(item.born, item.dies) for item in lifetimes] == [(0, 6), (1, 2), (2, 3), (3, 4), (4, 5), (-1, 2)]
    assert [item.gap for item in lifetimes] == [Gap(2, 6), None, None, None, None, None]
    assert memory_profile(trace, lifetimes) == [1, 11, 161, 104, 1004, 994, -6]
    assert "3: %3[10] = add_(%1[10], %2[100])" in str(trace)


@pytest.mark.parametrize(("action", "replays"), [(Action.RECOMPUTE, 4), (Action.RECOMPUTE_EACH_TIME, 10)])
def test_a_run_of_n_is_replayed_n_times_or_n_times_n_plus_one_halved(action, replays):
    assert simulate(chain([1] * 6), Plan(dict.fromkeys((1, 2, 3, 4), action))).replayed_ops == replays


def test_a_step_that_fits_is_left_alone():
    step = chain([1] * 10)
    assert make_plan(step, step.peak_bytes, LINK, True).plan == Plan()


def test_copies_are_chosen_where_compute_hides_them():
    proposal = make_plan(chain([0.01] * 40), 15 * MB, LINK, True)
    assert set(proposal.plan.actions.values()) == {Action.OFFLOAD}
    assert proposal.outcome.waiting_seconds == 0


def test_the_papers_rule_falls_out_on_alternating_dear_and_cheap_layers():
    proposal = make_plan(chain([2e-3, 1e-5, 1e-5] * 15), 12 * MB, LINK, True)
    offloaded = {index for index, action in proposal.plan.actions.items() if action is Action.OFFLOAD}
    recomputed = proposal.plan.actions.keys() - offloaded
    assert any(index % 3 == 1 for index in offloaded)
    assert recomputed
    assert all(index % 3 != 1 for index in recomputed)


def test_recomputation_alone_reaches_about_twice_the_square_root():
    outcome = make_plan(chain([1] * 100), 25 * MB, None, True).outcome
    assert outcome.peak_bytes <= 25 * MB
    assert outcome.replayed_ops <= 100


def test_a_chain_is_memory_centric_only_where_it_has_to_be():
    step = chain([1] * 8)
    assert Action.RECOMPUTE_EACH_TIME not in make_plan(step, 7 * MB, None, True).plan.actions.values()
    tight = make_plan(step, 4 * MB, None, True)
    assert Action.RECOMPUTE_EACH_TIME in tight.plan.actions.values()
    assert tight.outcome.peak_bytes <= 4 * MB


def test_workspaces_are_reserved():
    trace = chain([0.01] * 20).trace
    ops = list(trace.ops)
    ops[15] = Op("forward", ops[15].reads, ops[15].makes, 0.01, workspace_bytes=15 * MB)
    proposal = make_plan(Step(Trace(tuple(ops), trace.values)), 22 * MB, LINK, False)
    assert len(proposal.plan.actions) >= 9
    assert proposal.outcome.peak_bytes <= 22 * MB


def random_network(choices, layers):
    return network(
        [
            (
                tuple({index, *choices.sample(range(max(index - 4, 0), index + 1), 1)}),
                choices.randint(1, 8) * MB,
                choices.choice([1e-4, 1e-3, 2e-2]) * choices.uniform(0.5, 2),
                choices.random() < 0.8,
            )
            for index in range(layers)
        ]
    )


@pytest.mark.parametrize("seed", range(30))
def test_plans_for_random_graphs_fit_and_only_replay_what_may_be(seed):
    choices = random.Random(seed)
    step = random_network(choices, choices.randint(30, 80))
    room_bytes = max(int(step.peak_bytes * choices.uniform(0.2, 0.9)), 50 * MB)
    proposal = make_plan(step, room_bytes, LINK, True)
    assert proposal.outcome.peak_bytes <= room_bytes
    assert sum(op.seconds for op in step.trace.ops) <= proposal.outcome.seconds + 1e-9 < math.inf
    for index, action in proposal.plan.actions.items():
        assert action is Action.OFFLOAD or step.trace.ops[index - 1].replayable
    assert proposal.outcome.seconds <= make_plan(step, room_bytes, LINK, False).outcome.seconds * 1.001
