"""Which device a budget goes to, and what share of the machine each rank gets."""

import os

import pytest
import torch
from fresh import in_fresh_process
from gpu_budgets import MIB, chain
from harness import needs_cuda, needs_model_gpu

import model_gpu
import superneurons
from superneurons._backends import host_memory


@pytest.mark.parametrize(
    "variables",
    [
        {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4", "SLURM_LOCALID": "0", "SLURM_NTASKS_PER_NODE": "1"},
        {"OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "4"},
        {"MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "4"},
        {"SLURM_LOCALID": "1", "SLURM_STEP_TASKS_PER_NODE": "4(x2),3"},
    ],
    ids=["torchrun under Slurm", "Open MPI", "MPICH", "Slurm"],
)
def test_ranks_share_the_machine_under_any_launcher(monkeypatch, variables):
    alone_bytes = superneurons.budget("50%", device="cpu").report().budget_bytes
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert superneurons.budget("50%", device="cpu").report().budget_bytes == pytest.approx(alone_bytes / 4)
    assert host_memory.local_rank() == 1


def test_a_container_is_full_at_its_throttle_and_its_file_cache_is_free(tmp_path, monkeypatch):
    files = {
        "cgroup": "0::/",
        "memory.max": "max",
        "memory.high": 900 * MIB,
        "memory.current": 800 * MIB,
        "memory.stat": f"active_file {300 * MIB}\ninactive_file {100 * MIB}",
    }
    for name, content in files.items():
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(host_memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host_memory, "_CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    assert (host_memory.total_bytes(), host_memory.available_bytes()) == (900 * MIB, 500 * MIB)


def test_beside_another_kind_of_accelerator_the_budget_is_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    report = superneurons.budget().report()
    assert report.device == "cpu"
    assert any("'mps' are left as they are" in note for note in report.notes)


def _train_on_the_second_gpu(local_rank):
    model_gpu.prepare_torch()
    os.environ["LOCAL_RANK"] = str(local_rank)
    with superneurons.budget(200 * MIB) as run:
        at_entry = run.report().device
        torch.cuda.set_device(1)  # as a trainer does
        first = torch.randn(MIB, device="cuda", requires_grad=True)
        for _ in range(2):
            chain(first, 60).sum().backward()
    fractions = [torch.cuda.get_per_process_memory_fraction(index) for index in (0, 1)]
    return at_entry, run.report().device, torch.cuda.max_memory_reserved(1) <= 200 * MIB, fractions


@needs_cuda
@needs_model_gpu
@pytest.mark.parametrize("local_rank", [pytest.param(0, marks=pytest.mark.full_size), 1])
def test_the_budget_goes_to_the_gpu_that_a_trainer_chooses_later(monkeypatch, local_rank):
    monkeypatch.setenv("MODEL_GPU_COUNT", "2")
    outcome = in_fresh_process(_train_on_the_second_gpu, local_rank)
    assert outcome == (f"cuda:{local_rank}", "cuda:1", True, [1, 1])
