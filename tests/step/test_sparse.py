"""Steps that repeat a plan skip most ops, and one that then differs still keeps the promises."""

from collections import Counter

import pytest
import torch
from harness import (
    BOTH,
    OFFLOAD,
    RECOMPUTE,
    ROOMY_CUDA,
    assert_evicted,
    assert_same_bits,
    device_of,
    fixed_speeds,
    needs_pool,
    sparse_at_once,
    sparse_steps,
    squeezed_run,
)
from programs import batch, mlp, state_of

from superneurons._step.mode import Mode
from superneurons._step.observer import Observer

ROOM_BYTES = 1 << 20
ROWS = 512
# The squeezed pool evicts at every allocation, so none of its steps goes to plan.
planned_backends = pytest.mark.parametrize("backend", ["cpu", ROOMY_CUDA])


@pytest.fixture(autouse=True)
def _same_plans():
    with fixed_speeds():
        yield


def _training(steps, output_of=lambda model, step: model(batch(ROWS))):
    def program():
        model = mlp(12)
        for step in range(steps):
            output_of(model, step).square().mean().backward()
        return state_of(model)

    return program


@planned_backends
def test_settled_steps_are_sparse_and_one_is_recorded_afresh(backend):
    run = squeezed_run(backend, BOTH, ROOM_BYTES)
    sparse = sparse_steps(run)
    report = assert_same_bits(_training(17), run, device_of(backend))
    assert sparse == {*range(3, 15), 16}
    assert (report.steps, report.planned_steps) == (17, 16)
    assert_evicted(report, BOTH)
    assert all(
        origin.module and origin.op for origin in run._engine.tally.offloaded_bytes if origin.op != "randn"
    )


@pytest.mark.parametrize("options", [{"techniques": RECOMPUTE}, {"disk_limit": ROOM_BYTES}])
def test_nothing_is_skipped_unless_everything_could_be_offloaded(options):
    run = squeezed_run(room_bytes=ROOM_BYTES, **options)
    sparse = sparse_steps(run)
    assert assert_same_bits(_training(6), run).recomputed_ops
    assert not sparse


@needs_pool
def test_nothing_is_skipped_while_the_cache_overrules_the_plan():
    run = squeezed_run("pool", BOTH, 2 * ROOM_BYTES)
    sparse = sparse_steps(run)
    assert assert_same_bits(_training(6), run).planned_steps == 5
    assert not sparse


ENDINGS = {
    "larger": lambda model, hidden: model[8:](hidden.repeat(2, 1)),
    "longer": lambda model, hidden: model(hidden),
    "shorter": lambda model, hidden: model[8:20](hidden),
}


@planned_backends
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_step_that_differs_midway_is_noticed(backend, ending):
    def output_of(model, step):
        hidden = model[:8](batch(ROWS))
        assert hidden.isfinite().all()  # ops that no plan replays
        return model[8:](hidden) if step < 4 else ENDINGS[ending](model, hidden)

    run = squeezed_run(backend, BOTH, ROOM_BYTES)
    sparse = sparse_steps(run)
    report = assert_same_bits(_training(8, output_of), run, device_of(backend))
    assert sparse == {3, 4}
    assert report.steps == 8
    assert run._engine.steps.known.expect().followed, "the new step has a plan of its own"


@planned_backends
def test_recipes_outlive_writes_by_skipped_ops(backend):
    run, sparse_replays = squeezed_run(backend, BOTH, ROOM_BYTES), []

    def output_of(model, step):
        hidden, shift = batch(ROWS), torch.ones(64)
        for layer in model[::2]:
            hidden = layer((hidden + shift).sin())

        def edit(gradient):
            shift.mul_(2)
            model[0].bias.data.add_(1)

        def count_replays(gradient):
            sparse_replays.append(
                (run._engine.steps.modes.current is Mode.SPARSE) * (run._engine.tally.replayed_ops - before)
            )

        before = run._engine.tally.replayed_ops
        hidden.register_hook(edit)
        model[0].weight.register_hook(count_replays)
        return hidden

    with sparse_at_once(run):
        assert_same_bits(_training(3, output_of), run, device_of(backend))
    assert sparse_replays[-1]


@pytest.fixture
def entries(monkeypatch):
    """How many ops have entered Python in each step."""
    counts, on_op = Counter(), Observer.on_op

    def counting(observer, *call):
        counts[observer._memory.tally.steps] += 1
        return on_op(observer, *call)

    monkeypatch.setattr(Observer, "on_op", counting)
    return counts


def test_most_ops_of_a_settled_step_never_enter_python(entries):
    def program():
        model = mlp(12)
        for _ in range(3):
            model.zero_grad()
            model(batch(ROWS)).square().mean().backward()
        return state_of(model)[0]

    run = squeezed_run("cpu", OFFLOAD, ROOM_BYTES)
    with sparse_at_once(run):
        assert assert_same_bits(program, run).offloaded_bytes
    assert entries[2] <= 8 < 70 <= entries[0]


EDITS = {
    "a source": lambda shift, weight: shift.data.add_(1),
    "a small weight": lambda shift, weight: weight.data.mul_(2),
}


@planned_backends
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("rows", [1, ROWS], ids=["copied", "watched"])
def test_an_edit_that_the_trace_lacks_does_not_reach_a_replay(backend, edit, rows):
    def program():
        model, weight = mlp(8), torch.nn.Parameter(torch.ones(64))
        for step in range(4):
            hidden, shift = batch(ROWS), torch.ones(rows, 64)
            for _ in range(8):
                hidden = (hidden + shift + weight).sin()
            for number, layer in enumerate(model):
                hidden = layer(hidden).cumsum(1)
                if (step, number) == (3, 9):
                    EDITS[edit](shift, weight)
            hidden.tanh().mean().backward()
        return weight.grad

    run = squeezed_run(backend, BOTH, ROOM_BYTES)
    with sparse_at_once(run) as unwatched_ticks:
        assert assert_same_bits(program, run, device_of(backend)).recomputed_ops
    assert unwatched_ticks or backend != "cpu"
