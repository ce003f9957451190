"""`superneurons fit`: how long it runs a script, how it finds a budget, and what it then says."""

import re
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from commands import ROOT, on_the_cpu, python, superneurons_command
from fresh import held_bytes, in_fresh_process
from harness import needs_pool

from superneurons import Report, budget
from superneurons._base import refusals
from superneurons._base.sizes import GIB, MIB, parse_size
from superneurons._cli.fit import loop as fit_loop
from superneurons._cli.fit.advice import Advice, describe
from superneurons._cli.fit.records import Success, TierUse, Timing, TooSmall
from superneurons._cli.fit.search import SearchResult, as_typed, first_that_runs
from superneurons._report import tables
from superneurons._report.findings import Floor, Forecast, Sample

TIMING = Timing(passes=6, updates=3, has_optimizer=True, passes_per_step=2, step_seconds=3.0, is_warm=True)
SURVEY = Success(8 * GIB, 1976 * MIB, 24 * MIB, (), TIMING, size_ratio=1.0)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def timed(loop, limit=None):
    """In `loop`, "b" is a backward pass and other letters are optimizers. Each takes a second."""
    seconds = 0
    timer = fit_loop.StepTimer(limit, lambda: seconds)
    for event in loop * 200:
        seconds += 1
        if timer.on_pass() if event == "b" else timer.on_update(event):
            return timer.timing()
    raise AssertionError("It never stopped.")


@pytest.mark.parametrize(
    ("loop", "limit", "passes", "updates", "step_seconds"),
    [
        ("bA", None, 6, 6, 2),
        ("bbA", None, 6, 3, 3),
        ("b" * 16 + "A", None, 32, 2, 17),
        ("b" * 64 + "A", None, 128, 2, 65),
        ("b" * 65 + "A", None, 65, 0, None),
        ("bAA", None, 6, 6, 3),
        ("bAC", None, 6, 6, 3),
        ("bAbC", None, 7, 4, 4),
        ("bA", 2, 2, 1, None),
        ("bbA", 100, 100, 49, 3),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else None,
)
def test_whole_steps_are_waited_for_and_timed(loop, limit, passes, updates, step_seconds, monkeypatch):
    monkeypatch.setattr(fit_loop, "instances_of", lambda kind: [kind])
    timing = timed(loop, limit)
    assert (timing.passes, timing.updates, timing.step_seconds) == (passes, updates, step_seconds)


def test_without_an_optimizer_each_pass_is_a_step(monkeypatch):
    monkeypatch.setattr(fit_loop, "instances_of", lambda kind: [])
    assert timed("b") == Timing(6, 0, False, 1, 1, True)


@pytest.mark.parametrize("true_need_bytes", [400 * MIB, 530 * MIB, 1500 * MIB])
def test_the_budget_is_raised_until_it_runs_with_some_to_spare(true_need_bytes):
    tried = []

    def check(budget_bytes):
        tried.append(budget_bytes)
        is_enough = budget_bytes >= true_need_bytes
        return replace(SURVEY, budget_bytes=budget_bytes) if is_enough else TooSmall(budget_bytes + 1, "why")

    found = first_that_runs(500 * MIB, SURVEY, check)
    assert found.success.budget_bytes - 16 * MIB >= tried[-1] >= true_need_bytes
    assert tried[-1] < max(500 * MIB, 1.7 * true_need_bytes)
    assert (found.shortage is None) == (len(tried) == 1) == (true_need_bytes < 500 * MIB)


def test_the_search_ends_at_a_budget_that_is_known_to_run_or_at_another_error():
    shortage = TooSmall(9 * GIB, "why")
    assert first_that_runs(GIB, SURVEY, lambda _: shortage) == SearchResult(SURVEY, shortage)
    assert first_that_runs(GIB, SURVEY, lambda _: None) == SearchResult(None, None)


@pytest.fixture
def advice():
    sizes = {500: 1.5, 501: 1.5, 700: 1.4, 1000: 1.25, 1001: 1.25, 1500: 1.0}
    prediction = replace(
        Report.load(ROOT / "tests/fixtures/report-v1.json")._prediction,
        floor=Floor(500 * MIB, "mm", "head", "train.py:3", 200 * MIB),
        forecasts=tuple(
            Forecast(size * MIB, seconds, ("offload",) * (seconds > 1)) for size, seconds in sizes.items()
        ),
        without_budget=(),
    )
    checked = replace(
        SURVEY, budget_bytes=690 * MIB, techniques=("page",), timing=replace(TIMING, step_seconds=7)
    )
    return Advice(prediction, SURVEY, SearchResult(checked, TooSmall(0, "It stopped at \x1b.")), "")


def test_the_table_has_each_budget_once_and_says_which_were_measured(advice):
    text = describe(advice)
    assert "about 690 MiB, checked by running it. A smaller one failed. It stopped at \\x1b." in " ".join(
        text.split()
    )
    assert [re.split(" {2,}", line) for line in text.split("\n\n")[1].splitlines()[1:]] == [
        ["690 MiB", "7 s", "measured", "page"],
        ["1000 MiB", "3.5 s", "simulated", "offload"],
        ["1.96 GiB", "3 s", "measured", "nothing"],
    ]
    assert "Shapes vary" not in text
    assert advice.least_advised_bytes == 690 * MIB
    budgets = [cells[0] for cells in tables.forecast_cells(advice.prediction)]
    assert budgets == ["500 MiB", "700 MiB", "1000 MiB", "1.47 GiB"]


def test_a_margin_is_left_when_shapes_vary_unless_there_is_no_room(advice):
    varied = replace(advice, survey=replace(SURVEY, size_ratio=1.5))
    assert varied.least_advised_bytes == as_typed(1.5 * 690 * MIB)
    assert "1.50 times the smallest. The smaller command leaves a margin of 35" in " ".join(
        describe(varied).split()
    )
    assert "no room for a margin" in " ".join(
        describe(replace(varied, with_margin=advice.found.success)).split()
    )


def test_each_budget_has_the_host_memory_and_disk_that_it_needs(advice):
    def using(trial, host_mib, disk_mib):
        tiers = TierUse("host_limit", host_mib * MIB, 600 * MIB), TierUse("disk_limit", disk_mib * MIB, GIB)
        return replace(trial, tiers=tiers)

    advice = replace(
        advice,
        prediction=replace(advice.prediction, without_budget=(Sample(0, 1976 * MIB, 0, 0, 0),)),
        survey=using(SURVEY, 0, 0),
        found=SearchResult(using(advice.found.success, 600, 700), None),
    )
    assert [re.split(" {2,}", line)[:3] for line in describe(advice).split("\n\n")[1].splitlines()] == [
        ["budget", "host memory", "disk"],
        ["690 MiB", "600 MiB", "700 MiB"],
        ["1000 MiB", "600 MiB", "440 MiB"],
        ["1.96 GiB", "none", "none"],
    ]


@pytest.mark.parametrize("free_bytes", [8 * GIB, 8 * GIB + 5 * MIB, 900 * MIB + 5, int(7.77 * GIB)])
def test_the_largest_budget_is_no_more_than_was_free(advice, free_bytes):
    largest_bytes = replace(advice, survey=replace(SURVEY, budget_bytes=free_bytes)).largest_bytes
    assert free_bytes - 11 * MIB < as_typed(largest_bytes) <= free_bytes


def test_what_is_not_known_is_said(advice):
    timing = Timing(65, 0, True, 1, None, False)
    text = describe(
        Advice(advice.prediction, replace(SURVEY, timing=timing), SearchResult(None, None), "no reason")
    )
    for words in ("500 MiB, not checked: no reason", "No optimizer stepped in 65 backward", "not timed"):
        assert words in text


def pasted(output, line=-1):
    words = shlex.split(output.splitlines()[line])
    return words, parse_size(words[words.index("--budget") + 1], "", lambda: 0)


HUNGRY_UPDATE = """
import atexit, torch
def save():
    open("checkpoint", "w").close()
layer = torch.nn.Linear(64, 64)
class Hungry(torch.optim.Optimizer):
    def __init__(self):  # PyTorch's own would import the compiler, which takes seconds.
        self.__setstate__({"defaults": {}, "state": {}, "param_groups": []})
    def step(self):
        torch.ones(40 << 20).sum()
    step = torch.optim.Optimizer.profile_hook_step(step)
    step.hooked = True
optimizer = Hungry()
atexit.register(save)
try:
    for number in range(1, 13):
        layer(torch.ones(4096 * (1 + number % 2), 64)).tanh().sum().backward()
        if number % 4 == 0:
            optimizer.step()
finally:
    save()
"""


@needs_pool
def test_the_command_that_it_ends_with_runs():
    """The update comes after four passes of two sizes, and needs far more than they do."""
    Path("my train.py").write_text(HUNGRY_UPDATE)
    arguments = ["--device=cpu", "--report=fit.json", "my train.py", "--name", "it's"]
    output = superneurons_command("fit", *arguments, env=on_the_cpu()).stdout
    assert not Path("checkpoint").exists()
    for words in ("checked by running it", "8 backward passes and 2 optimizer steps", "was 2.00 times"):
        assert words in " ".join(output.split())
    words, budget_bytes = pasted(output, -5)
    assert budget_bytes < pasted(output)[1] <= psutil.virtual_memory().total
    assert words[-5:] == ["--device", "cpu", "my train.py", "--name", "it's"]
    report = Report.load("fit.json")
    assert 160 * MIB < report.smallest_budget_bytes == min(report.predicted_step_seconds()) < budget_bytes
    assert "over the budget" not in python(*words[1:], env=on_the_cpu()).stderr


def _events_around_refusals():
    events, leaf, rows = [], torch.ones(1, requires_grad=True), torch.ones(1 << 16, 8)
    refusals.callbacks.append(lambda error: events.append("announced"))

    def outside_ops():
        torch.UntypedStorage(GIB)

    def backward():
        leaf.expand(GIB // 64, 64)[0].sum().backward()

    actions = {
        "forward": lambda: torch.empty(GIB),
        "outside ops": outside_ops,
        "backward": backward,
        "sliced": lambda: (rows[:, :1] * torch.ones(1024)).sin(),
        "read": lambda: (rows[:, :1] * torch.ones(1024)).sin().numpy(),
    }
    seen = {}
    with budget(held_bytes() + 100 * MIB, device="cpu", techniques=["offload", "recompute"]):
        for name, action in actions.items():
            try:
                action()
            except RuntimeError:
                events.append("caught")
            seen[name], events[:] = list(dict.fromkeys(events)), []
    return seen


@needs_pool
def test_a_refusal_is_announced_before_the_script_can_catch_it_unless_the_runtime_recovers():
    refused = dict.fromkeys(["forward", "outside ops", "backward", "read"], ("announced", "caught"))
    seen = in_fresh_process(_events_around_refusals)
    assert {name: tuple(events) for name, events in seen.items()} == refused | {"sliced": ()}


ONE_LAYER = "import os, time, torch\nlayer = torch.nn.Linear(8, 8)\n"
FOR_EVER = "while True:\n    layer(torch.ones(8)).sum().backward()\n"


@pytest.mark.full_size
def test_a_script_that_cannot_run_twice_gets_an_unchecked_budget_and_its_error():
    Path("train.py").write_text(f"{ONE_LAYER}os.mkdir('output')\n{FOR_EVER}")
    result = superneurons_command("fit", "train.py", env=on_the_cpu())
    assert "FileExistsError" in result.stderr
    assert "not checked" in result.stdout


@pytest.mark.full_size
@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("1 / 0", 1, "ZeroDivisionError"),
        ("raise SystemExit(7)", 7, "peak"),
        ("", 2, "without a backward pass"),
    ],
)
def test_a_script_that_fails_is_not_run_again(ending, status, message):
    Path("train.py").write_text(f"print('begun')\n{ending}")
    result = superneurons_command("fit", "train.py", status=status, env=on_the_cpu())
    assert result.stdout == "begun\n"
    assert message in result.stderr


@pytest.mark.full_size
@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
def test_a_script_that_ends_cleanly_on_sigterm_is_not_run_again():
    ending = "signal.signal(15, lambda *_: sys.exit())\nos.kill(os.getppid(), 15)\ntime.sleep(600)"
    Path("train.py").write_text(
        f"{ONE_LAYER}import signal, sys\nlayer(torch.ones(8)).sum().backward()\n{ending}"
    )
    result = superneurons_command("fit", "--report=out.json", "train.py", status=143, env=on_the_cpu())
    assert "trying" not in result.stderr
    assert Report.load("out.json").steps == 1


@pytest.mark.full_size
@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_a_check_leaves_no_process(number):
    waiting = "if os.path.exists('ran'):\n    os.symlink(str(os.getpid()), 'pid')\n    time.sleep(600)\n"
    Path("train.py").write_text(f"{ONE_LAYER}{waiting}os.mkdir('ran')\n{FOR_EVER}")
    with subprocess.Popen(
        [sys.executable, "-m", "superneurons", "fit", "train.py"],
        env=on_the_cpu(),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not Path("pid").is_symlink() and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(number)
    assert process.returncode == 128 + number
    assert not psutil.pid_exists(int(str(Path("pid").readlink())))
