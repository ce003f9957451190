"""The lines that `superneurons run` prints while a script runs."""

import io
from unittest.mock import Mock

import pytest
from harness import squeezed_run
from programs import mlp, train

import superneurons
from superneurons._base.tally import Tally
from superneurons._cli.progress import Progress
from superneurons._report.last_step import StepFigures
from superneurons._report.slowdown import Slowdown
from superneurons._run import monitor_of

MIB = 1 << 20
FITS = StepFigures(2.0, 0, 0, 0, 0, 0, 0, 0)
MOVES = StepFigures(2.0, 0.25, 0.25, 3 * MIB, 2 * MIB, 0, MIB, 0)


def said(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line]


def test_a_run_that_evicts_speaks_twice(capsys):
    run = squeezed_run(room_bytes=40_000)
    Progress(monitor_of(run)).begin("train\x1b.py")
    with run:
        train(mlp(6), steps=20)
    start, settled = said(capsys)
    assert start.startswith("superneurons: running train\\x1b.py on cpu, in a budget of ")
    assert "the plan has settled. Peak " in settled
    assert "times plain PyTorch's time" in settled
    assert int(settled.split()[2]) >= 5, "the first three steps are recorded or make a plan"


@pytest.mark.parametrize(
    ("steps", "is_planned", "expected"),
    [
        ([FITS] * 2, False, []),
        ([FITS] * 30, False, ["after 5 steps, steps fit"]),
        ([MOVES] * 30, True, ["after 5 steps, the plan has settled"]),
        ([MOVES] * 30, False, ["after 16 steps, no plan has settled"]),
        (
            [FITS] * 8 + [MOVES] * 8,
            True,
            ["after 5 steps, steps fit", "after 10 steps, the plan has settled"],
        ),
    ],
)
def test_it_speaks_when_steps_have_settled(steps, is_planned, expected, capsys):
    tally, callbacks = Tally(), []
    monitor = Mock(budget_bytes=1 << 30, tally=lambda: tally, after_each_step=callbacks.append)
    monitor.slowdown.return_value = Slowdown(2, 0.25, 0, 0, 0.75)
    Progress(monitor).begin("train.py")
    (on_step,) = callbacks
    for figures in steps:
        tally.steps += 1
        tally.planned_steps += is_planned and figures is MOVES
        tally.settled_steps += tally.steps > 3
        on_step(figures)
    lines = said(capsys)[1:]
    assert [line.removeprefix("superneurons: ").partition(".")[0] for line in lines] == expected
    if MOVES in steps:
        assert lines[-1].endswith(
            "of 1.00 GiB. A step offloads 3 MiB, recomputes 2 MiB and pages 1 MiB. "
            "It takes 2 s, about 2.00 times plain PyTorch's time "
            "(added: 0.25 for our own work, 0.75 for waits)."
        )


def test_training_goes_on_when_nobody_listens(monkeypatch):
    monkeypatch.setattr("sys.stderr", stream := io.StringIO())
    run = superneurons.budget(device="cpu")
    Progress(monitor_of(run)).begin("train.py")
    stream.close()
    with run:
        train(mlp(), steps=4)
    assert run.report().steps == 4
