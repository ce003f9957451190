"""Each change of mode goes to the log, with its reason."""

import logging

import pytest
from harness import BOTH, OFFLOAD, PLAIN_CUDA, ROOMY_CUDA, device_of, fixed_speeds, observe, squeezed_run
from programs import batch, mlp

from superneurons._base.streak import Streak


@pytest.fixture
def log_of(caplog):
    caplog.set_level(logging.DEBUG, "superneurons")

    def run_steps(backend, rows_of_each_step):
        def program():
            model = mlp(12)
            for rows in rows_of_each_step:
                model(batch(rows)).square().mean().backward()

        with fixed_speeds():
            observe(program, squeezed_run(backend, BOTH, 1 << 20), device_of(backend))
        return caplog.messages

    return run_steps


def changes(messages):
    return [message for message in messages if " -> " in message]


@pytest.mark.parametrize("backend", ["cpu", ROOMY_CUDA])
def test_steps_that_do_not_fit_settle_and_recover(log_of, backend):
    messages = log_of(backend, [512, 512, 512, 512, 400, 1024])
    assert changes(messages) == [
        "OFF -> RECORDING: the budget was entered",
        "RECORDING -> FOLLOWING: the step is a known one, and has yet to settle",
        "FOLLOWING -> SPARSE: 2 steps in a row have gone to plan",
        "SPARSE -> FOLLOWING: the step left its trace: its tensors are larger",
        "FOLLOWING -> RECORDING: its tensors are larger",
        "RECORDING -> OFF: the budget was left",
    ]
    assert any(message.startswith("A plan for ") and "simulated" in message for message in messages)


@pytest.mark.parametrize("backend", ["cpu", PLAIN_CUDA])
def test_steps_that_fit_go_unwatched_until_one_is_large(log_of, backend):
    assert changes(log_of(backend, [8, 8, 8, 8, 512]))[1:3] == [
        "RECORDING -> UNWATCHED: 2 steps in a row have fitted",
        "UNWATCHED -> RECORDING: the step saves at a pace that may not fit",
    ]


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
        assert run._engine.tiers.ran_out
        loss.backward()
        assert not run._engine.tiers.ran_out


def test_an_error_in_backward_leads_to_recovery(caplog):
    caplog.set_level(logging.DEBUG, "superneurons")
    with squeezed_run():
        loss = mlp()(batch()).sum()
        loss.register_hook(lambda gradient: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            loss.backward()
        mlp()(batch()).sum().backward()
    assert changes(caplog.messages)[1:3] == [
        "RECORDING -> RECOVERING: an error or Ctrl-C ended the step",
        "RECOVERING -> RECORDING: the step isn't a known one",
    ]
