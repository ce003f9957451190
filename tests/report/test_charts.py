"""The memory of a simulated step is drawn by kind, wherever the plan has put the state."""

import pytest

from superneurons._plan.link import Link
from superneurons._plan.planner import Means, make_plan
from superneurons._plan.simulator import simulate
from superneurons._plan.step import Step
from superneurons._plan.trace import Trace, TracedOp, Value
from superneurons._report.prediction import _samples

MIB, LAYERS = 1 << 20, 8
HELD_BYTES = (100 + 4 * LAYERS) * MIB


def training_step():
    """Each layer has a weight and a gradient of 4 MiB, and saves 1 MiB."""
    end = 4 * LAYERS
    state = [Value(4 * MIB, kept_until=end, is_state=True)] * (2 * LAYERS)
    weights, gradients, saved = (range(kind * LAYERS, (kind + 1) * LAYERS) for kind in range(3))
    layers = list(zip(weights, gradients, saved, strict=True))
    ops = [TracedOp("mm", (weight,), (result,), 1.0) for weight, _, result in layers]
    for weight, gradient, result in reversed(layers):
        ops += [TracedOp("unpack", (result,)), TracedOp("mm", (weight, result), (gradient,), 1.0)]
    ops += [
        TracedOp("add_", (weight, gradient), seconds=1.0, writes=(weight,)) for weight, gradient, _ in layers
    ]
    return Step(Trace(tuple(ops), (*state, *[Value(MIB, saved=True)] * LAYERS), update_ops=LAYERS))


@pytest.mark.parametrize("room_mib", [100, -8])
def test_activations_and_gradients_keep_their_colours(room_mib):
    step, link, spans = training_step(), Link(1e9, 1e9), []
    plan = make_plan(step, room_mib * MIB, Means(link, False, False, True)).plan
    outcome = simulate(step, plan, link, room_mib * MIB, spans)
    samples = _samples(step, spans, HELD_BYTES)
    assert plan.pages == (room_mib < 0)
    assert max(sample.total_bytes for sample in samples) <= HELD_BYTES + outcome.peak_bytes
    assert [sample.saved_bytes // MIB for sample in samples[:LAYERS]] == list(range(1, LAYERS + 1))
    assert {sample.saved_bytes for sample in samples[-LAYERS:]} == {0}
    assert all(sample.gradient_bytes >= 4 * MIB for sample in samples[-LAYERS:])
    assert (min(sample.resting_bytes for sample in samples) < HELD_BYTES) == plan.pages
