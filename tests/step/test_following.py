"""Known steps follow their plans without being recorded, and one that differs still keeps the promises."""

import gc
import logging
import re

import pytest
import torch
from fresh import MIB, train
from harness import (
    BOTH,
    OFFLOAD,
    RECOMPUTE,
    ROOMY_CUDA,
    ROOMY_POOL,
    assert_evicted,
    assert_same_bits,
    device_of,
    fixed_speeds,
    memory_of,
    needs_pool,
    observe,
    settled_at_once,
    squeezed_run,
)
from programs import WIDTH, batch, mlp, state_of
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import superneurons
from superneurons._run import monitor_of
from superneurons._variants.tiling.streak import Streak

ROOM_BYTES = 1 << 20
ROWS = 512
# The squeezed pool evicts at every allocation, so none of its steps goes to plan.
planned_backends = pytest.mark.parametrize("backend", ["cpu", ROOMY_POOL, ROOMY_CUDA])


@pytest.fixture(autouse=True)
def _same_plans():
    with fixed_speeds():
        yield


@pytest.fixture
def recorded(caplog):
    """Gives the reason for each recorded step, by its number, from the log."""
    caplog.set_level(logging.DEBUG, "superneurons")
    matches = lambda: (re.fullmatch(r"Step (\d+) is recorded, since (.*)", each) for each in caplog.messages)  # noqa: E731
    return lambda: {int(match[1]): match[2] for match in matches() if match}


def _training(steps, output_of=lambda model, step: model(batch(ROWS))):
    def program():
        model = mlp(12)
        for step in range(steps):
            output_of(model, step).square().mean().backward()
        return state_of(model)

    return program


def test_room_for_holes_is_given_up_if_it_spoils_the_plan_after_a_recorded_step(monkeypatch):
    def last_recomputed_bytes():
        run = squeezed_run("cpu", RECOMPUTE, 2 * ROOM_BYTES)
        assert_same_bits(_training(3), run)
        return run.last_step()["recomputed_bytes"]

    expected_bytes = last_recomputed_bytes()
    monkeypatch.setattr("superneurons._backends.reserves.hole_bytes", lambda *_: 2 * ROOM_BYTES)
    assert 0 < last_recomputed_bytes() <= 1.2 * expected_bytes


@pytest.mark.parametrize("is_still_wanted", [False, True])
def test_room_for_holes_is_kept_only_while_a_step_without_it_wants_it(is_still_wanted, monkeypatch):
    def offloaded_bytes(*wanted_bytes):
        """Returns each step's. What is wanted for holes is asked after steps 2, 4 and 8."""
        answers, figures = iter(wanted_bytes), []
        monkeypatch.setattr("superneurons._backends.reserves.hole_bytes", lambda *_: next(answers))
        run = squeezed_run("cpu", OFFLOAD, ROOM_BYTES)
        monitor_of(run).after_each_step(lambda step: figures.append(step.offloaded_bytes))
        with fixed_speeds():
            assert_same_bits(_training(9), run)
        return figures

    monkeypatch.setattr("superneurons._step.known_steps._FIRST_HOLELESS_SIGHTING", 8)
    monkeypatch.setattr("superneurons._step.known_steps._is_far_worse", lambda *_: False)
    *_, least = offloaded_bytes(0, 0, 0)
    *_, before, trial, after = offloaded_bytes(ROOM_BYTES // 2, 0, int(is_still_wanted))
    assert before > trial == least
    assert after == (before if is_still_wanted else least)


@pytest.mark.parametrize(("growth", "is_planned_again"), [(1.2, False), (2, True)])
def test_only_much_more_room_for_holes_is_worth_a_new_plan(growth, is_planned_again, monkeypatch):
    answers, figures = iter([ROOM_BYTES // 3, int(growth * ROOM_BYTES / 3)]), []
    monkeypatch.setattr("superneurons._backends.reserves.hole_bytes", lambda *_: next(answers))
    monkeypatch.setattr("superneurons._step.known_steps._is_far_worse", lambda *_: False)
    run = squeezed_run("cpu", OFFLOAD, ROOM_BYTES)
    monitor_of(run).after_each_step(lambda step: figures.append(step.offloaded_bytes))
    with fixed_speeds():
        assert_same_bits(_training(5), run)
    assert figures[3] > 0
    assert (figures[4] > figures[3]) == is_planned_again


@planned_backends
def test_only_a_few_steps_are_recorded(backend, recorded, caplog):
    run = squeezed_run(backend, BOTH, ROOM_BYTES)
    report = assert_same_bits(_training(17), run, device_of(backend))
    assert list(recorded()) == ([1, 2] if device_of(backend) == "cuda" else [1, 2, 16])
    assert (report.steps, report.planned_steps) == (17, 16)
    assert_evicted(report, BOTH)
    tally = monitor_of(run).tally()
    origins = (*tally.offloaded_bytes, *tally.rebuilt_bytes)
    assert all(origin.module and origin.op for origin in origins if origin.op != "randn")
    assert any(message.startswith("A plan for ") and "simulated" in message for message in caplog.messages)


@planned_backends
def test_a_smaller_step_is_not_recorded_and_a_much_larger_one_is(backend, recorded):
    rows = [512, 512, 512, 400, 600, 1024]
    program = _training(len(rows), lambda model, step: model(batch(rows[step])))
    report = assert_same_bits(program, squeezed_run(backend, BOTH, ROOM_BYTES), device_of(backend))
    assert recorded() == {
        1: "it isn't a known one",
        2: "its ops are due to be timed again",
        6: "its tensors are larger",
    }
    assert report.planned_steps == 5


ENDINGS = {
    "larger": lambda model, hidden: model[8:](hidden.repeat(2, 1)),
    "longer": lambda model, hidden: model(hidden),
    "shorter": lambda model, hidden: model[8:20](hidden),
}


@planned_backends
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_step_that_differs_midway_is_learned_if_it_comes_again(backend, ending, recorded):
    def output_of(model, step):
        hidden = model[:8](batch(ROWS))
        return model[8:](hidden) if step < 4 else ENDINGS[ending](model, hidden)

    run = squeezed_run(backend, BOTH, ROOM_BYTES)
    report = assert_same_bits(_training(9, output_of), run, device_of(backend))
    assert recorded()[6 if ending == "larger" else 7] == "an unknown step has come twice"
    assert not {3, 4, 5, 9} & recorded().keys()
    assert report.steps == 9
    assert report.planned_steps >= 5


def test_steps_that_never_come_again_are_not_recorded(recorded):
    program = _training(10, lambda model, step: model[: 24 - 2 * max(step - 2, 0)](batch(ROWS)))
    assert_evicted(assert_same_bits(program, squeezed_run("cpu", BOTH, ROOM_BYTES)), BOTH)
    assert list(recorded()) == [1, 2]


@planned_backends
def test_recipes_outlive_writes_in_backward(backend):
    def output_of(model, step):
        hidden, shift = batch(ROWS), torch.ones(WIDTH)
        for layer in model[::2]:
            hidden = layer((hidden + shift).sin())

        def edit(gradient):
            shift.mul_(2)
            model[0].bias.data.add_(1)

        hidden.register_hook(edit)
        return hidden

    run = squeezed_run(backend, BOTH, ROOM_BYTES)
    with settled_at_once():
        assert_same_bits(_training(3, output_of), run, device_of(backend))
    assert run.last_step()["recomputed_bytes"]


EDITS = {
    "a source": lambda shift, weight: shift.data.add_(1),
    "a small weight": lambda shift, weight: weight.data.mul_(2),
    "a list": lambda shift, weight: torch._foreach_add_([shift, weight.data], 1),
}


@planned_backends
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("rows", [1, ROWS], ids=["small", "large"])
def test_an_edit_that_the_trace_lacks_does_not_reach_a_replay(backend, edit, rows):
    def program():
        model, weight = mlp(8), torch.nn.Parameter(torch.ones(WIDTH))
        for step in range(4):
            hidden, shift = batch(ROWS), torch.ones(rows, WIDTH)
            for _ in range(8):
                hidden = (hidden + shift + weight).sin()
            for number, layer in enumerate(model):
                hidden = layer(hidden).cumsum(1)
                if (step, number) == (3, 9):
                    EDITS[edit](shift, weight)
            hidden.tanh().mean().backward()
        return weight.grad

    run = squeezed_run(backend, BOTH, ROOM_BYTES)
    with settled_at_once():
        assert_same_bits(program, run, device_of(backend))
    assert run.last_step()["recomputed_bytes"]


class Block(nn.Sequential):
    """Its residual stream is never saved, as in a transformer whose norms work on a copy."""

    def forward(self, stream):
        return stream + super().forward(stream.double().sin().float())


@pytest.mark.parametrize("backend", [ROOMY_POOL, ROOMY_CUDA])
def test_replays_start_from_a_stream_that_autograd_never_saved(backend):
    depth = 48

    def program():
        model = nn.Sequential(*(Block(*mlp(2)) for _ in range(depth)))
        for _ in range(4):
            model(batch(128).requires_grad_()).square().mean().backward()
        return state_of(model)

    run = squeezed_run(backend, RECOMPUTE, (depth + 16) * 128 * WIDTH * 4)
    assert assert_same_bits(program, run, device_of(backend)).planned_steps == 3
    saved_bytes = depth * 6 * 128 * WIDTH * 4
    assert saved_bytes / 2 < run.last_step()["recomputed_bytes"] < 1.5 * saved_bytes


@planned_backends
def test_settled_steps_set_off_no_collection(backend):
    """Whatever lived through two would count toward a collection of the whole heap."""
    collections, usual = [], gc.get_threshold()

    def output_of(model, step):
        if step == 4:
            gc.collect()
            collections.append(gc.get_stats())
        return model(model(model(model(batch(ROWS // 4)))))

    def program():
        _training(10, output_of)()
        collections.append(gc.get_stats())

    run = squeezed_run(backend, BOTH, ROOM_BYTES)
    observe(program, run, device_of(backend))
    assert_evicted(run.report(), BOTH)
    assert collections[1][1:] == collections[0][1:]
    assert gc.get_threshold() == usual


def test_editing_a_saved_tensor_raises_in_a_step_that_fits():
    model = mlp()
    with superneurons.budget(device="cpu"):
        for _ in range(3):
            model(batch()).exp().sum().backward()
        hidden = model(batch()).exp()
        hidden.add_(1)
        with pytest.raises(RuntimeError, match=r"modified by an inplace operation.*\[32, 64\]"):
            hidden.sum().backward()


def test_a_dispatch_mode_sees_the_same_ops_in_every_step():
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            counts[-1] += 1
            return op(*args, **kwargs or {})

    model, counts = mlp(), []
    with superneurons.budget(device="cpu"):
        for _ in range(4):
            counts.append(0)
            with Counting():
                loss = model(batch()).exp().sum()
            loss.backward()
    assert counts == [counts[0]] * 4


def _suddenly_larger():
    model = mlp(40)

    def loss(step):
        hidden = model[:4](batch(256))
        return model[4:](hidden.repeat(64 if step == 4 else 1, 1)).square().mean()

    return model, loss


def _crowded_out():
    model = mlp(40)

    def loss(step):
        hidden = model(batch(4096))
        return hidden.square().mean() + torch.ones(80 * MIB if step == 4 else 1, dtype=torch.uint8).max()

    return model, loss


@needs_pool
@pytest.mark.parametrize("build", [_suddenly_larger, _crowded_out])
def test_the_budget_holds_when_a_step_that_was_to_fit_does_not(build):
    actual = train(build, "pool", steps=6, spare_bytes=160 * MIB)
    assert actual.peak_bytes <= actual.report.budget_bytes
    assert actual.report.offloaded_bytes + actual.report.recomputed_bytes > 10 * MIB
    assert actual.digest == train(build, "cpu", steps=6).digest


def test_the_wait_grows_with_each_setback_and_shrinks_once_steps_are_steady():
    streak = Streak()
    for _ in range(10):
        streak.back_off()
    assert streak.patience == 128
    for _ in range(150):
        streak.count(went_well=True)
    streak.back_off()
    assert streak.patience == 8


def test_a_tier_that_ran_out_is_not_blamed_in_later_steps():
    with squeezed_run("cpu", OFFLOAD, disk_limit=1 << 16) as run:
        loss = mlp()(batch(1024)).sum()
        assert memory_of(run).tiers.ran_out
        loss.backward()
        assert not memory_of(run).tiers.ran_out


def test_a_step_that_an_error_ended_is_not_learned(recorded, caplog):
    with squeezed_run() as run:
        loss = mlp()(batch()).sum()
        loss.register_hook(lambda gradient: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            loss.backward()
        mlp()(batch()).sum().backward()
    assert caplog.messages.count("Step 1 is recorded, since it isn't a known one") == 2
    assert run.report().steps == 1
