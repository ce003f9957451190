"""DDP and FSDP2 on two ranks, which share one GPU and talk over Gloo."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch
from gpu_budgets import check_in_budget
from harness import needs_cuda
from torch import nn

import model_gpu

pytestmark = needs_cuda


def _train(wrapper, rank):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    model = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Tanh()) for _ in range(16)))
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, "cuda")
        for part in (*model, model):
            fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(4):
        model(torch.randn(4096, 128) + rank).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [each.detach() if wrapper == "ddp" else each.to_local().detach() for each in model.parameters()]


def _rank(rank, store):
    model_gpu.prepare_torch()
    torch.cuda.set_device(0)
    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    reports = [check_in_budget(lambda each=each: _train(each, rank), 50) for each in ("ddp", "fsdp2")]
    torch.distributed.destroy_process_group()
    races = model_gpu.counts().races if model_gpu.is_active() else 0
    return [bool(each.planned_steps) for each in reports], races


def test_each_rank_keeps_its_bits_and_its_budget(tmp_path):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as ranks:
        outcomes = list(ranks.map(_rank, range(2), [tmp_path / "store"] * 2, timeout=300))
    assert outcomes == [([True, True], 0)] * 2
