"""Unmodified scripts under `superneurons run`, at 60% of their plain peak."""

import re
import socket
from functools import cache

import pytest
from commands import ROOT, on_the_cpu, python
from harness import needs_pool

from superneurons import Report

pytestmark = needs_pool
WITH_PEAK = ROOT / "tests/with_peak.py"


def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    return [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]


def outcome(*arguments):
    output = python(*arguments, env=on_the_cpu()).stdout
    peaks = [int(peak) for _, peak in sorted(re.findall(r"kernel peak (\d) (\d+)", output))]
    return re.findall(r"weights ([0-9a-f]{16})", output), peaks


@cache
def tight_budget_bytes():
    """Importing a CUDA build of torch takes some 300 MiB more than a CPU build."""
    code = "import psutil, torch; print(psutil.Process().memory_info().rss)"
    return int(python("-c", code, env=on_the_cpu()).stdout) + (580 << 20)


def check(launcher, script, arguments, shares, folder, is_compared):
    program = [WITH_PEAK, ROOT / "examples" / script, *arguments]
    expected, budgets = None, [tight_budget_bytes()] * len(shares)
    if is_compared:
        expected, plain_peaks = outcome(*launcher(), *program)
        budgets = [int(share * peak) for share, peak in zip(shares, plain_peaks, strict=True)]
    options = [*(f"--budget={size}B" for size in budgets), "--report", folder / "report.json"]
    digests, peaks = outcome(*launcher(), "-m", "superneurons", "run", *options, *program)
    assert len(digests) == len(shares)
    assert digests == expected or not is_compared
    reports = [Report.load(path) for path in sorted(folder.glob("report*.json"))]
    for size, peak, report in zip(budgets, peaks, reports, strict=True):
        assert peak <= size == report.budget_bytes
        assert report.offloaded_bytes or report.recomputed_ops


@pytest.mark.parametrize(("name", "package"), [("trainer", "peft"), ("accelerate",) * 2, ("lightning",) * 2])
def test_trainers(name, package, tmp_path, request):
    pytest.importorskip(package)
    is_compared = name == "accelerate" or request.config.getoption("full_size")
    check(list, f"with_{name}.py", [], [0.6], tmp_path, is_compared)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_with_unequal_budgets(strategy, tmp_path, request):
    check(
        torchrun, "distributed.py", [strategy], [0.65, 0.6], tmp_path, request.config.getoption("full_size")
    )


def test_a_budget_error_on_one_rank_ends_the_job(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8192))\n"
        "model(torch.ones(16384, 8)).sum().backward()\n"
    )
    options = ["--budget=4GiB", "--budget=600MiB", "--report=report.json"]
    result = python(
        *torchrun(),
        "-m",
        "superneurons",
        "run",
        *options,
        "train.py",
        status=1,
        cwd=tmp_path,
        env=on_the_cpu(),
    )
    assert "BudgetError" in result.stderr
    assert Report.load(tmp_path / "report.rank1.json").budget_bytes == 600 << 20


@pytest.mark.full_size
def test_fine_tuning_a_pretrained_model():
    output = python(ROOT / "examples/finetune_distilgpt2.py", "--steps", "4").stdout
    assert "over the budget" not in output
    assert "offloaded" in output or "recomputed" in output
