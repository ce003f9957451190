"""Another GPU's memory as a tier. The tests that need two GPUs share one process on the model GPU."""

import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from gpu_budgets import MIB, chain, check_in_budget, collect_finished_runs
from harness import OFFLOAD, needs_cuda, needs_model_gpu

import model_gpu
import superneurons
from superneurons._backends.cuda import peers
from superneurons._run import monitor_of

THREE_GPUS = {
    "MODEL_GPU_COUNT": "3",
    "MODEL_GPU_GIB": "4",
    "MODEL_GPU_PEER_GBS": "300",
    # Computing mode spends the host's time on each copy, which would drown the links' speeds.
    "MODEL_GPU_HOST_SPEED": "1e6",
}


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"peer": "cuda:1", "peer_limit": "1GiB"}, ValueError, "this one is on the CPU"),
        ({"peer_limit": "1GiB"}, ValueError, "peer_limit needs a peer"),
        ({"peer": "cuda"}, ValueError, "with its index"),
        ({"peer": "cpu"}, ValueError, "doesn't name a GPU"),
        ({"peer": -1}, ValueError, "doesn't name a GPU"),
        ({"peer": True}, TypeError, "must be a GPU"),
        ({"peer": ["cuda:1"]}, TypeError, "must be a GPU"),
    ],
)
def test_a_peer_that_makes_no_sense(options, kind, message):
    with pytest.raises(kind, match=message):
        superneurons.budget(device="cpu", **options)


@needs_cuda
@pytest.mark.parametrize(
    ("peer", "message"),
    [(0, "the budget's own GPU"), ("cuda:99", "isn't available"), ("cuda:256", "isn't available")],
)
def test_a_peer_that_is_not_another_gpu(peer, message):
    with pytest.raises(ValueError, match=message):
        superneurons.budget(device="cuda:0", peer=peer, peer_limit="1GiB")


class Traffic(NamedTuple):
    to_peer: int
    from_peer: int
    to_host: int
    notes: str


def _activations():
    first = torch.randn(MIB // 2, requires_grad=True)
    for _ in range(3):
        chain(first, 40).sum().backward()
    return first.grad[:4096]


def _weights():
    weights = [torch.randn(MIB, requires_grad=True) for _ in range(20)]
    for _ in range(2):
        sum(weight.sum() for weight in weights).backward()
        with torch.no_grad():
            for weight in weights:
                weight.addcmul_(weight, weight.grad, value=0.1)
    return [weight.detach()[:256].clone() for weight in weights]


def _traffic(program=_activations, techniques=OFFLOAD, peer_limit="1GiB"):
    """The bits are the same, the budget holds, nothing races, and the peer gets its memory back."""
    superneurons.budget(device="cuda:0", peer=1, peer_limit=MIB)  # It tries the links, once for the process.
    before, free_bytes = model_gpu.counts(), torch.cuda.mem_get_info(1)[0]
    report = check_in_budget(program, 70, techniques=techniques, peer="cuda:1", peer_limit=peer_limit)
    collect_finished_runs()
    after = model_gpu.counts()
    assert (after.races, torch.cuda.mem_get_info(1)[0]) == (0, free_bytes)
    to_peer = after.bytes_to_peer - before.bytes_to_peer
    to_host = report.offloaded_bytes + report.page_written_bytes - to_peer
    return Traffic(to_peer, after.bytes_from_peer - before.bytes_from_peer, to_host, " ".join(report.notes))


def _check_a_fast_peer_takes_everything():
    for traffic in (_traffic(), _traffic(_weights, ["page"])):
        assert min(traffic.to_peer, traffic.from_peer) > 10 * MIB
        assert (traffic.to_host, traffic.notes) == (0, "")


def _check_the_host_takes_what_a_full_peer_cannot():
    traffic = _traffic(peer_limit="6MiB")
    assert min(traffic.to_peer, traffic.to_host) > 0
    assert "cuda:1 was full at its peer_limit" in traffic.notes

    others = torch.UntypedStorage(torch.cuda.mem_get_info(1)[0] - 30 * MIB, device="cuda:1")
    traffic = _traffic(_weights, ["page"])
    assert min(traffic.to_peer, traffic.to_host) > 0
    assert "which is less than peer_limit" in traffic.notes
    del others


def _tiers_and_notes(**options):
    run = superneurons.budget(device="cuda:0", peer=2, peer_limit="50%", disk_limit=0, **options)
    return [tier.describe() for tier in monitor_of(run).tiers if tier.limit_bytes], " ".join(
        run.report().notes
    )


def _check_the_order_of_the_tiers():
    assert _tiers_and_notes() == (["cuda:2's memory", "pinned memory"], "")
    assert _tiers_and_notes(host_limit=0, techniques=["page"]) == (["cuda:2's memory"], "")
    speeds = peers._speeds(peers.driver_for(torch.device(0)), torch.device(0), torch.device(2))
    assert speeds == pytest.approx((300e9, 50e9), rel=0.1)
    with mock.patch.object(peers, "_speeds", return_value=speeds[::-1]):
        tiers, notes = _tiers_and_notes()
    assert tiers == ["pinned memory", "cuda:2's memory"]
    assert "comes after host memory" in notes
    with mock.patch.object(torch.cuda, "can_device_access_peer", return_value=False):
        tiers, notes = _tiers_and_notes()
    assert tiers == ["pinned memory"]
    assert "cuda:0 has no peer access" in notes
    with pytest.raises(ValueError, match="needs a peer_limit"):
        superneurons.budget(device="cuda:0", peer=1)


def _check_a_budget_that_moves_to_its_peer():
    with superneurons.budget(140 * MIB, techniques=OFFLOAD, peer=2, peer_limit="1GiB") as run:
        before_bytes = model_gpu.counts().device_bytes
        chain(torch.randn(MIB, device="cuda:2", requires_grad=True), 40).sum().backward()
        assert model_gpu.counts().device_bytes - before_bytes <= 140 * MIB
    assert run.report().offloaded_bytes
    assert "training moved there" in " ".join(run.report().notes)


def _prepare():
    model_gpu.prepare_torch()
    gc.freeze()  # Each check collects several times.


@needs_cuda
@needs_model_gpu
def test_training_with_a_peer():
    checks = [check for name, check in globals().items() if name.startswith("_check_")]
    context = multiprocessing.get_context("spawn")
    with (
        mock.patch.dict(os.environ, THREE_GPUS),
        ProcessPoolExecutor(1, context, _prepare) as process,
    ):
        for check in checks:
            process.submit(check).result(timeout=300)
