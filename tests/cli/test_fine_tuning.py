"""The fine-tuning examples give plain PyTorch's bits, in a budget that plain PyTorch doesn't fit in."""

import re
import shlex

import pytest
from commands import ROOT, on_the_cpu, python, superneurons_command
from harness import needs_pool

pytestmark = needs_pool
WITH_PEAK = ROOT / "tests/with_peak.py"


def outcome(*arguments):
    output = python(*arguments, env=on_the_cpu()).stdout
    return re.search(r"weights ([0-9a-f]{16})", output)[1], int(re.search(r"kernel peak (\d+)", output)[1])


@pytest.mark.full_size
def test_qlora_with_trl_in_the_budget_that_fit_finds():
    for package in ("trl", "bitsandbytes"):
        pytest.importorskip(package)
    program = [WITH_PEAK, ROOT / "examples/qlora_with_trl.py", "--steps=4"]
    expected, plain_bytes = outcome(*program)
    advice = superneurons_command("fit", "--steps=3", *program, env=on_the_cpu()).stdout
    assert "checked by running it" in advice
    digest, peak_bytes = outcome(*shlex.split(advice.splitlines()[-5])[1:])
    assert digest == expected
    assert peak_bytes < 0.8 * plain_bytes


@pytest.mark.full_size
def test_the_trainer_example_logs_each_steps_figures():
    pytest.importorskip("peft")
    output = python(ROOT / "examples/with_trainer.py", "--budget=1.2GiB", env=on_the_cpu()).stdout
    assert output.count("memory/peak_bytes") == output.count("memory/offloaded_bytes") == 2
