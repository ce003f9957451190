"""When a plan rounds activations, and in how many bits."""

import random

import pytest
from graphs import MB, chain, random_network
from plan_checker import check_plan

from superneurons._plan.completion import complete
from superneurons._plan.link import Link
from superneurons._plan.plan import Plan, Verb
from superneurons._plan.planner import Means, make_plan
from superneurons._plan.step import Step
from superneurons._plan.trace import Encodable, Trace

LINK = Link(1000 * MB, 1000 * MB)


def with_tolerance(step, *, replayable=False, seconds=1e-4):
    def encodable(size_bytes):
        sizes = tuple((bits, size_bytes * (bits + 1) // 32) for bits in (4, 8, 16))
        return Encodable(sizes, size_bytes // 100, seconds)

    ops = tuple(op._replace(replayable=op.replayable and replayable) for op in step.trace.ops)
    values = (each._replace(encodable=encodable(each.size_bytes)) for each in step.trace.values)
    return Step(Trace(ops, tuple(values)))


def test_nothing_is_encoded_in_a_step_that_fits_or_whose_copies_are_hidden():
    step = with_tolerance(chain([0.01] * 40))
    assert make_plan(step, step.peak_bytes, Means(LINK)).plan == Plan()
    assert set(make_plan(step, 15 * MB, Means(LINK)).choices.values()) == {Verb.WRITE}


def test_nothing_is_encoded_where_replays_are_faster():
    step = with_tolerance(chain([1e-4] * 40), replayable=True, seconds=1e-2)
    assert not make_plan(step, 20 * MB, Means(None)).plan.bits


@pytest.mark.parametrize(("room_mb", "bits"), [(30, 16), (18, 8), (11, 4)])
def test_codes_get_as_many_bits_as_there_is_room_for(room_mb, bits):
    step = with_tolerance(chain([1e-3] * 40))
    plan, outcome, choices, _ = make_plan(step, room_mb * MB, Means(None))
    assert (plan.bits, set(choices.values())) == (bits, {Verb.ENCODE})
    assert check_plan(step.trace, plan) == outcome.peak_bytes <= room_mb * MB


def test_codes_shorten_copies_that_compute_could_not_hide():
    step = with_tolerance(chain([3e-4] * 60))
    exact = make_plan(Step(Trace(step.trace.ops, chain([1] * 60).trace.values)), 7 * MB, Means(LINK))
    plan, outcome, choices, _ = make_plan(step, 7 * MB, Means(LINK))
    assert Verb.WRITE_ENCODED in choices.values()
    assert outcome.seconds < 0.6 * exact.outcome.seconds
    assert check_plan(step.trace, plan) <= outcome.peak_bytes <= 7 * MB
    value = next(gap.value for gap, verb in choices.items() if verb is Verb.WRITE_ENCODED)
    completed = complete(step, plan, LINK, 7 * MB)
    assert [each.verb for each in completed.instructions if each.value == value][:2] == [
        Verb.ENCODE,
        Verb.WRITE,
    ]
    assert f"encode %{value} in {plan.bits} bits" in str(completed)


def test_plans_for_random_graphs_fit_and_never_replay_from_a_code():
    mixed = 0
    for seed in range(6):
        choices = random.Random(seed)
        step = with_tolerance(random_network(choices, 40), replayable=True, seconds=1e-3)
        room_bytes = max(step.peak_bytes // 3, 50 * MB)
        plan, outcome, *_ = make_plan(step, room_bytes, Means(Link(100 * MB, 100 * MB)), effort=0.02)
        assert check_plan(step.trace, plan) <= outcome.peak_bytes <= room_bytes
        mixed += bool(outcome.replayed_ops and outcome.encoding_seconds)
    assert mixed
