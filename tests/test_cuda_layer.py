"""The CUDA layer's own code: against the stand-in everywhere, and on a GPU where there is one."""

import gc

import pytest
import torch
import torch.nn.functional as F
from harness import (
    BOTH,
    OFFLOAD,
    SqueezedCuda,
    assert_evicted,
    assert_same_bits,
    differences,
    every_technique,
    needs_cuda,
    observe,
    squeezed_run,
)
from programs import around, batch, mlp, train
from stand_in import StandInDriver

import superneurons
from superneurons._devices import cuda_streams
from superneurons._tiers import pinned


def deep():
    return train(mlp(8, lambda: torch.nn.Sequential(torch.nn.GELU(), torch.nn.Dropout(0.1))), steps=4)


def stand_in_run(driver, techniques=OFFLOAD, room_bytes=60_000, **limits):
    return squeezed_run(techniques=techniques, room_bytes=room_bytes, device=SqueezedCuda(driver), **limits)


def test_planned_steps_copy_on_side_streams_and_the_cap_is_lifted_afterwards():
    driver = StandInDriver()
    run = stand_in_run(driver)
    assert assert_same_bits(deep, run).planned_steps == 3
    assert driver.copies > 100
    with run:
        assert driver.cap_bytes == run.report().budget_bytes - (20 << 20)
    assert driver.cap_bytes is None


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (cuda_streams.ComputeStreams, "wait_for", lambda self, event: None),
        (cuda_streams.ComputeStreams, "mark", lambda self: []),
        (cuda_streams._Copy, "is_done", lambda self: setattr(self, "_held", ()) or True),
    ],
)
def test_the_stand_in_catches_missing_synchronization(monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError):
        assert_same_bits(deep, stand_in_run(StandInDriver()))


def test_host_memory_stays_within_its_limit_and_overflows_to_disk():
    run = stand_in_run(StandInDriver(), host_limit=50_000)
    assert_same_bits(deep, run)
    host, disk = run._session.pool.tiers
    assert 0 < sum(len(slab.memory) for slab in host._slabs) <= 50_000
    assert disk._in.speed.moved_bytes > 0


def test_pinning_that_fails_part_way_goes_on_unpinned_and_unpins_at_the_end(monkeypatch):
    monkeypatch.setattr(pinned, "SLAB_BYTES", 32_768)
    driver = StandInDriver(pinnable_slabs=2)
    assert "pinning failed" in str(assert_same_bits(deep, stand_in_run(driver)))
    gc.collect()
    assert driver.pinnable_slabs == 2
    assert not driver.pinned


@every_technique
def test_training_that_moves_between_streams(techniques):
    driver = StandInDriver()

    def hop(hidden):
        driver.switch_to_new_stream()
        return hidden.sin()

    assert_evicted(
        assert_same_bits(lambda: around(hop), stand_in_run(driver, techniques, 20_000)), techniques
    )
    assert driver.shared_with_streams


class FailsLate(SqueezedCuda):
    """Like the allocator's cap: an op fails after doing its work, whenever the cache holds too much."""

    failures = 0

    def shortfall_bytes(self, size_bytes):
        return 0

    def measure(self, cost, kernel, args, kwargs):
        result = super().measure(cost, kernel, args, kwargs)
        if self.free_bytes() < 0 and all(result is not argument for argument in args):
            self.failures += 1
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result


def test_an_op_that_hits_the_cap_is_retried_with_the_same_random_numbers():
    device = FailsLate(StandInDriver())
    run = squeezed_run(techniques=BOTH, room_bytes=90_000, device=device)

    def program():
        return train(mlp(8), lambda x: sum((x * torch.rand_like(x)).mul(w).sin() for w in weights).sin())

    weights = [torch.ones(64, requires_grad=True) for _ in range(30)]
    assert_evicted(assert_same_bits(program, run), BOTH)
    assert device.failures


def test_an_op_that_writes_is_never_retried():
    class AlwaysFails(SqueezedCuda):
        def measure(self, cost, kernel, args, kwargs):
            kernel(*args, **kwargs)
            raise torch.OutOfMemoryError("CUDA out of memory")

    counters = [torch.zeros(4)]
    with squeezed_run(device=AlwaysFails(StandInDriver())), pytest.raises(superneurons.BudgetError):
        torch._foreach_add_(counters, 1)
    assert counters[0].tolist() == [1] * 4


def test_a_workspace_that_did_not_fit_is_warned_of():
    class Starved(StandInDriver):
        def record(self, stream, *, timed=False):
            self.failures += timed
            return super().record(stream)

    with pytest.warns(RuntimeWarning, match="another algorithm"), stand_in_run(Starved()):
        batch().sin()


@needs_cuda
@every_technique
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


@needs_cuda
def test_a_function_that_saves_a_cpu_tensor_beside_a_device_one():
    assert_evicted(assert_same_bits(lambda: around(SavesBoth.apply), squeezed_run("cuda"), "cuda"), BOTH)


@needs_cuda
def test_graph_capture_passes_through():
    def program():
        inputs, graph = batch(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = inputs.sin() * 2
        graph.replay()
        return outputs.clone()

    assert differences(observe(program, device="cuda"), observe(program, squeezed_run("cuda"), "cuda")) == []
