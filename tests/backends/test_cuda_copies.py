"""Copies between a GPU and the host: their order against compute, and the memory that they use."""

import gc
import os
import random

import pytest
import torch
import torch.nn.functional as F
from commands import ROOT, python
from gpu_budgets import MIB, chain, collect_finished_runs, start_afresh
from harness import (
    BOTH,
    OFFLOAD,
    assert_evicted,
    assert_same_bits,
    differences,
    every_technique,
    needs_cuda,
    needs_model_gpu,
    observe,
    squeezed_run,
)
from programs import around, batch, mlp, train

import model_gpu
import superneurons
from superneurons._backends.cuda import copies as cuda_copies
from superneurons._backends.cuda import streams as cuda_streams
from superneurons._run import monitor_of
from superneurons._tiers import pinned

pytestmark = needs_cuda


def deep():
    return train(mlp(8, lambda: torch.nn.Sequential(torch.nn.GELU(), torch.nn.Dropout(0.1))), steps=4)


def offloading_run(room_bytes=60_000, **limits):
    return squeezed_run("cuda", OFFLOAD, room_bytes, **limits)


@needs_model_gpu
def test_training_never_makes_the_host_wait():
    run, waits = offloading_run(), []

    def program():
        result = deep()
        counts = model_gpu.counts()
        waits.append(counts.stream_syncs + counts.event_syncs + counts.device_syncs)
        return result

    start_afresh()
    observe(lambda: (program(), program()), run, "cuda")
    assert run.report().offloaded_bytes
    assert waits[0] == waits[1]


@needs_model_gpu
@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (cuda_copies._StreamTransfer, "wait", lambda self: setattr(self, "_held", None)),
        (cuda_streams.ComputeStreams, "order_after_users", lambda self, stream, storage: []),
    ],
    ids=["compute doesn't wait", "copies don't wait"],
)
def test_a_missing_wait_corrupts_data(monkeypatch, races, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    assert differences(observe(deep, device="cuda"), observe(deep, offloading_run(), "cuda"))
    assert races()


def test_host_memory_stays_within_its_limit_and_overflows_to_disk():
    run = offloading_run(host_limit=50_000)
    assert_same_bits(deep, run, "cuda")
    host, disk = monitor_of(run).tiers
    assert 0 < host.held_bytes <= 50_000
    assert disk.ring.speed.moved_bytes > 0


@needs_model_gpu
def test_pinned_memory_is_no_more_than_was_offloaded_at_once(monkeypatch):
    monkeypatch.setattr(pinned, "SLAB_BYTES", 65_536)

    def program():
        gradients = []
        for length in sorted(random.Random(0).sample(range(10_000, 50_000), 12)):
            first = torch.randn(length, requires_grad=True)
            chain(first, 4).sum().backward()
            gradients.append(first.grad)
        return gradients

    collect_finished_runs()
    before_bytes, run = model_gpu.counts().pinned_bytes, offloading_run(0)
    assert_same_bits(program, run, "cuda")
    assert 0 < model_gpu.counts().pinned_bytes - before_bytes < 2 * 4 * 4 * 50_000


@needs_model_gpu
def test_pinning_goes_on_after_a_failure_and_is_undone_at_the_end(monkeypatch):
    monkeypatch.setattr(pinned, "SLAB_BYTES", 32_768)
    collect_finished_runs()
    before_bytes, run = model_gpu.counts().pinned_bytes, offloading_run()
    model_gpu.limit_pinning(before_bytes + 2 * 32_768)
    try:
        assert "pinning failed" in str(assert_same_bits(deep, run, "cuda"))
    finally:
        model_gpu.limit_pinning(None)
    assert model_gpu.counts().pinned_bytes == before_bytes + 2 * 32_768
    assert_same_bits(lambda: train(mlp(40)), run, "cuda")
    assert model_gpu.counts().pinned_bytes > before_bytes + 2 * 32_768
    del run
    collect_finished_runs()
    assert model_gpu.counts().pinned_bytes == before_bytes


def _mapped_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[0]) * os.sysconf("SC_PAGESIZE")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_worker_gets_no_pinned_memory():
    run = offloading_run()
    assert_evicted(assert_same_bits(deep, run, "cuda"), OFFLOAD)
    parents_bytes = _mapped_bytes()
    if not (child := os.fork()):
        os._exit(_mapped_bytes() > parents_bytes - 200 * MIB)
    assert os.waitpid(child, 0)[1] == 0


@every_technique
@pytest.mark.usefixtures("slow_link")
def test_training_on_a_side_stream_with_freed_memory_poisoned(techniques):
    def poison(hidden):
        torch.cuda._sleep(2_000_000)
        for _ in range(8):
            torch.full_like(hidden, torch.nan)
        return F.dropout(hidden)

    def program():
        with torch.cuda.stream(torch.cuda.Stream()):
            result = around(poison)
        torch.cuda.synchronize()
        return result

    assert_evicted(assert_same_bits(program, squeezed_run("cuda", techniques, 20_000), "cuda"), techniques)


@every_technique
@pytest.mark.parametrize("room_bytes", [0, 20_000])
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("slow_link")
def test_a_branch_on_another_stream(techniques, room_bytes):
    side = torch.cuda.Stream()

    def branch(hidden):
        hidden, home = hidden.exp(), torch.cuda.current_stream()
        side.wait_stream(home)
        with torch.cuda.stream(side):
            aside = (hidden * hidden).sin().tanh()
        del hidden  # only autograd keeps it safe for the other stream now
        filler = batch().sin().cos()
        home.wait_stream(side)
        aside.record_stream(home)
        return aside * filler

    run = squeezed_run("cuda", techniques, room_bytes)
    assert_evicted(assert_same_bits(lambda: around(branch), run, "cuda"), techniques)


def test_a_stream_that_shares_no_saved_tensor_is_never_waited_for(monkeypatch):
    side, involved = torch.cuda.Stream(), []

    def communicate(hidden):
        with torch.cuda.stream(side), torch.no_grad():
            torch.ones(8).add_(1)
        return hidden

    record, wait = torch.cuda.Event.record, torch.cuda.Event.wait
    monkeypatch.setattr(torch.cuda.Event, "record", lambda *call: involved.append(call[1]) or record(*call))
    monkeypatch.setattr(torch.cuda.Event, "wait", lambda *call: involved.append(call[1]) or wait(*call))
    run = squeezed_run("plain-cuda", OFFLOAD, 20_000)
    # The first steps time each op on its own stream, and do so again if the allocator grew meanwhile.
    for _ in range(2):
        observe(lambda: around(communicate), run, "cuda")
    involved.clear()
    observe(lambda: around(communicate), run, "cuda")
    assert involved
    assert side not in involved


class SavesBoth(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, x.cpu().cos())
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        on_device, on_host = ctx.saved_tensors
        assert (on_device.is_cuda, on_host.is_cpu) == (True, True)
        return gradient * on_host.to(on_device)


@pytest.mark.usefixtures("slow_link")
def test_a_function_that_saves_a_cpu_tensor_beside_a_device_one():
    assert_evicted(assert_same_bits(lambda: around(SavesBoth.apply), squeezed_run("cuda"), "cuda"), BOTH)


@pytest.mark.parametrize("is_early", [True, False], ids=["before backward", "during backward"])
def test_an_input_that_is_refilled_on_another_stream(is_early):
    side = torch.cuda.Stream()

    def program():
        inputs, shift = batch(), torch.ones(64, requires_grad=True)
        loss = (inputs + shift).sin().sum().sin()
        side.wait_stream(torch.cuda.current_stream())
        if not is_early:
            loss.backward()
        with torch.cuda.stream(side):
            inputs.zero_()  # addition saves nothing, so a loader may reuse its buffer
        if is_early:
            loss.backward()
        torch.cuda.synchronize()
        return shift.grad

    assert assert_same_bits(program, squeezed_run("cuda", ["recompute"]), "cuda").recomputed_ops


@needs_model_gpu
def test_a_budget_made_anew_for_each_step_leaves_no_pinned_memory_to_the_collector():
    first, size = torch.randn(MIB, device="cuda", requires_grad=True), start_afresh() + 120 * MIB
    before_bytes = model_gpu.counts().pinned_bytes
    gc.disable()
    try:
        for _ in range(2):
            with superneurons.budget(size, techniques=OFFLOAD):
                chain(first, 36).sum().backward()
                assert model_gpu.counts().pinned_bytes > before_bytes
        # Autograd's thread may hold the budget's hooks after backward returns, but not after the next.
        first.sum().backward()
        assert model_gpu.counts().pinned_bytes == before_bytes
    finally:
        gc.enable()


def test_the_report_names_only_the_tiers_that_took_something():
    assert "disk" not in str(assert_same_bits(deep, offloading_run(), "cuda"))
    assert "pinned memory and disk" in str(assert_same_bits(deep, offloading_run(host_limit=50_000), "cuda"))


SLOW_LINK = """
import model_gpu, superneurons, torch
from gpu_budgets import MIB, chain, start_afresh

model_gpu.prepare_torch()
first = torch.randn(2 * MIB, device="cuda", requires_grad=True)
with superneurons.budget(start_afresh() + 160 * MIB, techniques=["offload"]) as run:
    started = model_gpu.now()
    for _ in range(12):
        chain(first, 32).sum().backward()
    torch.cuda.synchronize()
report = run.report()
print(report.waiting_seconds / (model_gpu.now() - started), report.slowdown_from_waits / report.slowdown)
"""


@needs_model_gpu
def test_a_step_that_is_bound_by_the_link_reports_its_waiting():
    """The clock is the model's, on which these copies take minutes."""
    environment = model_gpu.environment(computing=False) | {"MODEL_GPU_LINK_GBS": "0.01"}
    shares = python("-c", SLOW_LINK, env=environment, cwd=ROOT / "tests").stdout.split()
    assert list(map(float, shares)) == pytest.approx([1, 1], abs=0.1)
