"""The contract on every real device: the same bits, and a peak within budget by the system's own count."""

import functools
import random
import sys
import threading
import time

import numpy as np
import pytest
import torch
from fresh import MIB, train
from harness import (
    BOTH,
    HAS_POOL,
    OFFLOAD,
    RECOMPUTE,
    assert_evicted,
    needs_cuda,
    needs_paging,
    needs_pool,
)
from programs import Residual, residual_mlp, scale
from torch import nn

import model_gpu
import superneurons

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")

# The model GPU takes minutes to compute at a GPU's scale.
needs_fast_cuda = [needs_cuda, *[pytest.mark.full_size] * model_gpu.is_active()]
POOL, CUDA = pytest.param("pool", marks=needs_pool), pytest.param("cuda", marks=needs_fast_cuda)
every_allocator = pytest.mark.parametrize("backend", [POOL, "no pool", CUDA])
every_device = pytest.mark.parametrize("backend", [POOL, CUDA])

plain = functools.cache(train)


def check(build, backend, share, techniques=BOTH, steps=3):
    """Trains in `share` of the memory that a plain first step adds."""
    plain_backend = "cuda" if backend == "cuda" else "cpu"
    expected = plain(build, plain_backend, steps=steps)
    step_bytes = expected.step_bytes if steps <= 3 else expected.peak_bytes - expected.held_bytes
    actual = train(build, backend, steps=steps, spare_bytes=int(step_bytes * share), techniques=techniques)
    print(f"step memory {step_bytes >> 20} MiB, peak {actual.peak_bytes >> 20} MiB\n{actual.report}")
    assert actual.peak_bytes <= actual.report.budget_bytes < expected.peak_bytes
    assert actual.report.peak_bytes == pytest.approx(actual.peak_bytes, abs=4 * MIB)
    assert actual.digest == expected.digest
    if len(techniques) == 1:
        assert_evicted(actual.report, techniques)
    else:  # Real timings choose among them.
        evicted_bytes = actual.report.offloaded_bytes + actual.report.recomputed_bytes
        assert evicted_bytes > (expected.peak_bytes - actual.report.budget_bytes) / 2
    return actual.report


def convolutional():
    blocks = [Residual(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(True)) for _ in range(24)]
    model = nn.Sequential(*blocks)
    return model, lambda step: model(torch.randn(20 * scale(), 16, 64, 64)).square().mean()


@pytest.mark.parametrize(
    ("backend", "techniques"),
    [
        pytest.param(backend, techniques, marks=marks, id=f"{backend}-{'+'.join(techniques)}")
        for backend, marks in (("pool", needs_pool), ("cuda", needs_fast_cuda))
        for techniques in (OFFLOAD, RECOMPUTE)
    ]
    + [("no pool", BOTH)],
)
def test_each_technique_holds_a_budget(backend, techniques):
    report = check(residual_mlp, backend, 0.4, techniques)
    assert report.planned_steps == 2
    assert report.allocator == {"pool": "native pool", "no pool": "system allocator"}.get(
        backend, report.allocator
    )
    assert ("The native pool is off" in str(report)) == (backend == "no pool")


@every_device
def test_convolution_workspaces_are_within_the_budget_in_settled_steps_too(backend):
    assert check(convolutional, backend, 0.35, steps=5).planned_steps == 4


@every_device
def test_a_step_that_fits_moves_and_replays_nothing(backend):
    report = train(residual_mlp, backend, size="auto").report
    assert (report.steps, report.offloaded_bytes, report.recomputed_ops) == (3, 0, 0)


@pytest.mark.parametrize("backend", [CUDA])
def test_pinned_memory_overflows_to_disk(backend):
    spare_bytes = plain(residual_mlp, backend, steps=3).step_bytes // 3
    actual = train(residual_mlp, backend, spare_bytes=spare_bytes, techniques=OFFLOAD, host_limit="256MiB")
    assert actual.peak_bytes <= actual.report.budget_bytes
    assert actual.report.offloaded_bytes > 3 * 256 * MIB
    assert actual.digest == plain(residual_mlp, backend, steps=3).digest


def varying_lengths():
    model = nn.Sequential(*(Residual(nn.Linear(32, 128), nn.SiLU(), nn.Linear(128, 32)) for _ in range(12)))
    rows = [random.Random(step).randrange(200, 9000) for step in range(199)] + [14000]
    return model, lambda step: model(torch.randn(rows[step] * scale(), 32)).square().mean()


@pytest.mark.full_size
@every_device
def test_two_hundred_steps_of_varying_length(backend):
    assert check(varying_lengths, backend, 0.3, steps=200).planned_steps > 20


def lstm_cell():
    cell = nn.LSTMCell(128, 128)

    def loss(step):
        state = None
        for _ in range(800):
            state = cell(torch.randn(60 * scale() ** 2, 128), state)
        return state[0].square().mean()

    return cell, loss


@every_device
@pytest.mark.parametrize("techniques", [OFFLOAD, BOTH], ids="+".join)
@pytest.mark.full_size
def test_an_lstm_cell_unrolled_eight_hundred_times(backend, techniques):
    check(lstm_cell, backend, 0.5, techniques)


def faster_rcnn():
    from torchvision.models.detection import fasterrcnn_resnet50_fpn

    model = fasterrcnn_resnet50_fpn(weights_backbone=None, num_classes=5, min_size=480, max_size=640)

    def loss(step):
        images = [torch.rand(3, 300 + 20 * step, 400), torch.rand(3, 400, 380)]
        target = {
            "boxes": torch.tensor([[10.0, 20, 200, 220], [99, 50, 300, 180]]),
            "labels": torch.tensor([1, 3]),
        }
        return sum(model(images, [target, target]).values())

    return model, loss


@pytest.mark.full_size
@needs_pool
def test_a_detection_model():
    pytest.importorskip("torchvision")
    check(faster_rcnn, "pool", 0.5)


def _hugging_face(name):
    from workloads import WORKLOADS

    workload = WORKLOADS[name](1)
    return workload.model.train(), lambda step: workload.loss()


@pytest.mark.full_size
@every_device
@pytest.mark.parametrize("name", ["resnet50", "gpt2", "llama"])
def test_hugging_face_models_in_half_their_step_memory(name, backend):
    check(functools.partial(_hugging_face, name), backend, 0.5)


def _grow_outside_pytorch(kept):
    for _ in range(20):
        kept.append(np.ones(4 * MIB, np.uint8))
        time.sleep(0.02)


def _allocate_on_another_thread(kept):
    thread = threading.Thread(target=lambda: kept.append(torch.ones(20 * MIB)))
    thread.start()
    thread.join()


def _intruded_on(intrude):
    model, loss = residual_mlp()
    kept = []
    model[-1].register_forward_hook(lambda *_: None if kept else intrude(kept))
    return model, loss


@needs_pool
@pytest.mark.parametrize(
    "intrude", [_grow_outside_pytorch, pytest.param(_allocate_on_another_thread, marks=pytest.mark.full_size)]
)
def test_memory_that_appears_at_the_peak_is_made_room_for(intrude):
    check(functools.partial(_intruded_on, intrude), "pool", 0.45, steps=1)


def _numpy_hog():
    model, loss = residual_mlp()
    model[0].register_forward_hook(lambda *_: np.ones(400 * MIB, np.uint8).fill(2))
    return model, loss


def test_an_overshoot_is_reported():
    actual = train(_numpy_hog, "pool", steps=1, spare_bytes=300 * MIB)
    assert actual.report.peak_bytes == pytest.approx(actual.peak_bytes, abs=4 * MIB)
    assert actual.report.peak_bytes > actual.report.budget_bytes
    assert "over the budget" in str(actual.report)


def _one_large_op(kind):
    model, shape = {
        "linear": (nn.Linear(64, 8192), (8192, 64)),
        "convolution": (nn.Conv2d(32, 32, 3), (32, 32, 160, 160)),
    }[kind]
    inputs = torch.randn(shape[0] * scale(), *shape[1:])

    def loss(step):
        model(inputs)
        return model.bias.sum()

    return model, loss


@every_device
@pytest.mark.parametrize(
    ("kind", "op"), [("linear", "addmm in Linear"), ("convolution", "convolution in Conv2d")]
)
def test_needed_bytes_gets_past_the_place_that_the_error_names(backend, kind, op):
    build = functools.partial(_one_large_op, kind)
    with pytest.raises(superneurons.BudgetError, match=rf"{op} \(test_memory.py:\d+\)") as caught:
        train(build, backend, spare_bytes=60 * MIB)
    error = caught.value
    assert isinstance(error, torch.OutOfMemoryError)
    assert error.budget_bytes < error.needed_bytes
    assert train(build, backend, size=error.needed_bytes).peak_bytes <= error.needed_bytes


def _keeps_its_activations():
    model, loss = residual_mlp()
    kept = []
    for block in model:
        block[2].register_forward_hook(lambda module, inputs, output: kept.append((inputs, output)))
    return model, loss


@every_allocator
def test_activations_that_the_model_keeps_are_not_counted_as_freed(backend):
    with pytest.raises(superneurons.BudgetError):
        train(_keeps_its_activations, backend, spare_bytes=200 * MIB, techniques=BOTH)


@pytest.mark.full_size
@needs_paging
def test_activations_that_the_model_keeps_are_paged():
    actual = train(_keeps_its_activations, "pool", spare_bytes=200 * MIB)
    assert actual.peak_bytes <= actual.report.budget_bytes
    assert actual.digest == plain(residual_mlp, "cpu", steps=3).digest


@pytest.mark.skipif(not HAS_POOL, reason="needs a hard limit")
def test_limits_and_techniques_are_named_when_they_are_the_cause():
    with pytest.raises(superneurons.BudgetError, match="disk_limit"):
        train(residual_mlp, "pool", spare_bytes=150 * MIB, techniques=OFFLOAD, disk_limit="50MiB")
    with pytest.raises(superneurons.BudgetError, match='allow "offload"'):
        train(residual_mlp, "pool", spare_bytes=30 * MIB, techniques=RECOMPUTE)
