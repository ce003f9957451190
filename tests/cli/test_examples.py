"""Unmodified scripts under `superneurons run` end with plain PyTorch's weights, bit for bit.

Each has a share of the memory that its plain run adds to the imports, and stays within that.
"""

import importlib.util
import re
import shutil
import socket

import pytest
from commands import ROOT, Preloaded, python, quick_python
from harness import needs_pool

from superneurons import Report

pytestmark = needs_pool
WITH_PEAK = ROOT / "tests/with_peak.py"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def preloaded():
    modules = ["transformers.models.gpt2.modeling_gpt2", "lightning", "diffusers.training_utils"]
    installed = [name for name in modules if importlib.util.find_spec(name.partition(".")[0])]
    # With more threads, MKL's first call of a function can round differently from run to run.
    threads = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    # Holes in malloc's heap would add to a plain run's peak, by another amount each time.
    with Preloaded(
        "torch.distributed.fsdp", *installed, **threads, MALLOC_MMAP_THRESHOLD_="262144"
    ) as server:
        yield server


def need(*packages):
    """Unlike `importorskip` it imports nothing, which would slow every later search of the heap."""
    for package in packages:
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")


def as_torchrun_would():
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    return [job | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]


def outcomes(preloaded, arguments, ranks):
    """Returns each rank's digest of its weights, its peak, and its size at the start."""
    results = preloaded.ranks(*arguments, variables=as_torchrun_would() if ranks > 1 else [{}])
    pattern = r"weights ([0-9a-f]{16})\nkernel peak (\d+) from (\d+)"
    found = (re.search(pattern, result.stdout).groups() for result in results)
    return [(digest, int(peak), int(start)) for digest, peak, start in found]


@pytest.fixture
def check(preloaded, tmp_path):
    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    with (examples / "small_gpt2.py").open("a") as shared:
        shared.write("BATCH = 2\n")

    def compare(name, arguments, shares):
        program = [WITH_PEAK, examples / name, *arguments]
        plain = outcomes(preloaded, program, len(shares))
        budgets = [
            start + int(share * (peak - start)) for share, (_, peak, start) in zip(shares, plain, strict=True)
        ]
        options = [*(f"--budget={size}B" for size in budgets), "--report", tmp_path / "report.json"]
        ours = outcomes(preloaded, ["-m", "superneurons", "run", *options, *program], len(shares))

        assert [digest for digest, _, _ in ours] == [digest for digest, _, _ in plain]
        reports = [Report.load(path) for path in sorted(tmp_path.glob("report*.json"))]
        for size, (_, peak, _), report in zip(budgets, ours, reports, strict=True):
            assert peak <= size == report.budget_bytes
            assert report.offloaded_bytes or report.recomputed_ops

    return compare


@pytest.mark.parametrize(
    ("name", "package"),
    [
        pytest.param("trainer", "peft", marks=pytest.mark.full_size),
        pytest.param("accelerate", "accelerate", marks=pytest.mark.full_size),
        ("lightning",) * 2,
    ],
)
def test_trainers(name, package, check):
    need(package)
    check(f"with_{name}.py", [], [0.65])


@pytest.mark.full_size
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_with_unequal_budgets(strategy, check):
    check("distributed.py", [strategy], [0.75, 0.65])


def test_diffusion_with_ema(check):
    need("diffusers")
    check("diffusion_with_ema.py", ["--steps=2", "--batch=8"], [0.75])


FINDERS = """
from accelerate.utils.memory import should_reduce_batch_size  # Trainer's finder is Accelerate's.
from lightning.pytorch.utilities.memory import is_oom_error
from superneurons import BudgetError
error = BudgetError("This step needs more.", 1, 2)
print(should_reduce_batch_size(error), is_oom_error(error))
"""


def test_batch_size_finders_recognise_a_budget_error(preloaded, tmp_path):
    need("accelerate", "lightning")
    (tmp_path / "finders.py").write_text(FINDERS)
    assert preloaded.python(tmp_path / "finders.py").stdout == "True True\n"


def test_a_budget_error_on_one_rank_ends_the_job(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8192))\n"
        "model(torch.ones(16384 if dist.get_rank() else 1, 8)).sum().backward()\n"
    )
    options = ["--budget=4GiB", "--budget=600MiB", "--report=report.json"]
    job = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = ["-m", "torch.distributed.run", *job, "-m", "superneurons", "run", *options, "train.py"]
    result = quick_python(*command, status=1, cwd=tmp_path)
    assert "BudgetError" in result.stderr
    assert Report.load(tmp_path / "report.rank1.json").budget_bytes == 600 << 20


@pytest.mark.full_size
def test_fine_tuning_a_pretrained_model():
    output = python(ROOT / "examples/finetune_distilgpt2.py", "--steps", "4").stdout
    assert "over the budget" not in output
    assert "offloaded" in output or "recomputed" in output
