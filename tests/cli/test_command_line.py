import json
import multiprocessing
import re
import signal
import sys
from functools import partial

import pytest
import torch
from commands import ROOT, on_the_cpu, quick_python, superneurons_command
from harness import needs_pool

from superneurons import Report
from superneurons._cli.contest import Contender
from superneurons._cli.demo_model import DemoTrainee
from superneurons._cli.main import main


@pytest.fixture
def script(tmp_path):
    def run(text, *options, arguments=(), command="run", status=0):
        (tmp_path / "train.py").write_text(text)
        program = options if "-m" in options else (*options, "train.py")
        return quick_python("-m", "superneurons", command, *program, *arguments, status=status, cwd=tmp_path)

    return run


@pytest.mark.parametrize("options", [[], ["-m", "train"]], ids=["script", "module"])
def test_arguments_imports_and_the_exit_status_pass_through(script, options, tmp_path):
    (tmp_path / "neighbour.py").write_text("")
    arguments = ["--budget", "x y", "-m", "--", "--help"]
    text = "import sys, neighbour\nprint(__name__, sys.argv[1:])\nsys.exit(7)"
    result = script(text, "--budget", "2GiB", *options, arguments=arguments, status=7)
    assert result.stdout == f"__main__ {arguments}\n"
    assert "of 2.00 GiB" in result.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_signals_end_it_as_they_would_the_script(script, name):
    text = f"from signal import *\nsignal(SIGINT, default_int_handler)\nraise_signal({name})"
    result = script(text, status=-getattr(signal, name))
    assert result.stderr.count("KeyboardInterrupt") == (name == "SIGINT")


def test_a_traceback_shows_only_the_scripts_frames(script):
    result = script("def fail():\n    raise ValueError('mine')\nfail()", status=1)
    assert re.findall(r'File "(.*)", line (\d)', result.stderr) == [("train.py", "3"), ("train.py", "2")]
    assert "ValueError: mine" in result.stderr


@needs_pool
def test_the_report_is_saved_after_a_budget_error(script, tmp_path):
    text = "import os, torch\nos.chdir('..')\ntorch.ones(1 << 30)"
    result = script(text, "--budget=1GiB", "--report=saved.json", "--report=saved.html", status=1)
    assert re.search(r"BudgetError: .*\n.*ones \(train.py:3\)", result.stderr)
    assert Report.load(tmp_path / "saved.json").budget_bytes == 1 << 30
    assert "No step finished" in (tmp_path / "saved.html").read_text()


def test_fit_stops_an_endless_script_and_predicts(script):
    text = (
        "import torch\nlayer = torch.nn.Linear(256, 256)\n"
        "while True:\n    layer(layer(torch.ones(65536, 256)).tanh()).sin().sum().backward()\n"
        "    print('step')"
    )
    output = script(text, "--steps=2", "--no-check", command="fit").stdout
    assert output.count("step\n") == 1
    assert re.search(r"about \d+ MiB, not checked: .* It is set by .*train.py:4", " ".join(output.split()))
    assert len(re.findall(r"\n\d+ MiB +(?:none|\d+ MiB) +[\d.]+ s +(?:measured|simulated)", output)) >= 2


def test_a_report_is_printed_in_any_code_page(tmp_path):
    saved = json.loads((ROOT / "tests/fixtures/report-v1.json").read_text())
    (tmp_path / "saved.json").write_text(json.dumps(saved | {"notes": ["\u5c64"]}))
    output = superneurons_command(
        "report", tmp_path / "saved.json", env=on_the_cpu(PYTHONIOENCODING="cp1252")
    )
    assert "\\u5c64" in output.stdout


FORKING_CONTENDERS = """
import multiprocessing, sys, torch
from superneurons._cli import demo_model, main
torch.set_num_threads(1)  # A forked child has none of OpenMP's threads.
demo_model.LAYERS = 4
forking = multiprocessing.get_context("fork")
multiprocessing.get_context = lambda method: forking
sys.exit(main.main())
"""


@pytest.fixture
def contest(tmp_path):
    """Runs a command whose processes train a smaller model, and needn't import torch again."""
    if sys.platform != "linux":
        return lambda *arguments: superneurons_command(*arguments).stdout
    (tmp_path / "command.py").write_text(FORKING_CONTENDERS)
    return lambda *arguments: quick_python(tmp_path / "command.py", *arguments).stdout


def test_the_doctor_passes(contest):
    output = contest("doctor")
    assert re.search(r"tier +disk .* writes .*/s, reads .*/s", output)
    assert re.search(r"core +(native|Python)\n", output)
    assert re.search(r"bits +ok.*\nbudget +ok", output)


def test_the_demo_evicts_and_keeps_the_bits(contest):
    output = contest("demo", "--steps=1", "--device=cpu")
    assert re.search(r"superneurons .* identical", output)
    assert "offloaded" in output or "recomputed" in output


def test_a_contender_starts_a_new_interpreter_and_its_death_is_explained():
    device, earlier = torch.device("cpu"), set(multiprocessing.active_children())
    with Contender(partial(DemoTrainee, device, checkpointed=False), device) as contender:
        assert contender.held_bytes() > 0
        (process,) = set(multiprocessing.active_children()) - earlier
        process.kill()
        with pytest.raises(ChildProcessError, match="died"):
            contender.step()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "--budget", "8"], "Did you mean '8GiB'"),
        (["run"], "Name a script"),
        (["run", "missing\x1b.py"], "no script 'missing\\x1b.py'"),
        (["run", "-m", "missing.module"], "no module"),
        (["run", "--report", "missing/report.json", __file__], "Can't write the report"),
        (["run", "--budget=1GiB", "--budget=2GiB", __file__], "once for each local rank"),
        (["run", "--techniques=zip", __file__], "Unknown technique"),
        (["report", "missing.json"], "No such file"),
        (["report", __file__], "is not a report"),
    ],
)
def test_bad_input_is_explained(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
