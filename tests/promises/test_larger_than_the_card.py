"""With the default techniques, a GPU trains a model whose state is several times its budget."""

import os

import pytest
import torch
from gpu_budgets import MIB, start_afresh
from harness import needs_cuda
from large_loops import LOOPS, Job, cast_midway, digest_of, from_pretrained, saved, scaled_and_clipped

import model_gpu
import superneurons

pytestmark = needs_cuda
pytest.importorskip("transformers")


def _run(loop, job, spare_mib):
    torch.manual_seed(0)
    expected = loop(job)
    budget_bytes = start_afresh() + spare_mib * MIB
    torch.manual_seed(0)
    with superneurons.budget(budget_bytes) as run:
        assert loop(job) == expected
    assert torch.cuda.max_memory_reserved() <= budget_bytes
    assert run.report().page_read_bytes > spare_mib * MIB
    return run.report()


@pytest.mark.parametrize(
    "loop",
    [from_pretrained, scaled_and_clipped, pytest.param(cast_midway, marks=pytest.mark.full_size), saved],
    ids=lambda loop: loop.__name__,
)
def test_a_small_model(loop):
    """Its weights take 52 MiB, and all of its state four times that."""
    report = _run(loop, Job(512, 3, torch.float32), 90)
    assert report.planned_steps >= 3


def test_from_pretrained_loads_weights_that_are_twice_the_budget(tmp_path):
    model = Job(1024, 4, torch.float32).model("cpu")
    model.save_pretrained(tmp_path)
    budget_bytes, environment = start_afresh() + 128 * MIB, dict(os.environ)
    with superneurons.budget(budget_bytes) as run:
        loaded = type(model).from_pretrained(tmp_path, device_map="cuda", use_kernels=False)
        assert loaded.device.type == "cuda"
        assert digest_of(loaded.state_dict()) == digest_of(model.state_dict())
    assert torch.cuda.max_memory_reserved() <= budget_bytes
    assert run.report().page_read_bytes > 128 * MIB
    assert os.environ == environment


@pytest.mark.full_size
@pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: loop.__name__)
def test_half_a_billion_parameters(loop):
    """Its weights alone take 1 GiB."""
    in_place_before = model_gpu.counts().bytes_in_place if model_gpu.is_active() else 0
    # A scaler may skip the first updates, and a plan that lasts can only be made after one.
    job = Job(2048, 8, torch.bfloat16, steps=10 if loop is scaled_and_clipped else 6)
    _run(loop, job, 900)
    print("Flushes so far, after each step:", job.flushes)
    assert job.flushes[-1] == job.flushes[-3]
    assert not model_gpu.is_active() or model_gpu.counts().bytes_in_place == in_place_before
