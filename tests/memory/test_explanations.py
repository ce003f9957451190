"""Errors and notes name the real cause, the real need and a way out that helps."""

import gc
import re
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from disk_faults import files_limited_to
from fresh import MIB, held_bytes, in_fresh_process, peak_bytes
from gpu_budgets import start_afresh
from harness import BOTH, RECOMPUTE, needs_cuda, needs_paging, needs_pool, observe, page_out, squeezed_run
from programs import mlp, train

import superneurons
from superneurons._memory import needs, shortage

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SIDE = 6000  # 137 MiB of floats
OPS = {
    "zeros": lambda: torch.zeros(3 * SIDE, SIDE),
    "a product": lambda: torch.ones(3 * SIDE, 8) @ torch.ones(8, SIDE),
    "several results": lambda: torch.ones(SIDE, SIDE // 2).cummax(1),
    # With class weights, the loss can't be sliced.
    "a loss's backward": lambda: F.cross_entropy(
        torch.ones(SIDE, 1, requires_grad=True) * torch.ones(SIDE),
        torch.zeros(SIDE, dtype=torch.long),
        weight=torch.ones(SIDE),
    ).backward(),
}
SPARE_MIB = {"zeros": 100, "a product": 100, "several results": 150, "a loss's backward": 100}


def _advice_and_peak(name, device):
    """Follows the advice once. The peak is then what was really needed."""
    size = (start_afresh() if device == "cuda" else held_bytes()) + SPARE_MIB[name] * MIB
    with (
        pytest.raises(superneurons.BudgetError) as caught,
        superneurons.budget(size, device=device),
        torch.device(device),
    ):
        OPS[name]()
    needed_bytes = caught.value.needed_bytes
    del caught
    gc.collect()
    with superneurons.budget(needed_bytes, device=device), torch.device(device):
        OPS[name]()
    return needed_bytes, peak_bytes(device)


def _advice_for_each_op():
    """The kernel's peak only rises, so the smallest goes first."""
    return {
        name: _advice_and_peak(name, "cpu")
        for name in ("a loss's backward", "several results", "zeros", "a product")
    }


@needs_pool
def test_needed_bytes_is_enough_and_within_a_tenth():
    for name, (needed_bytes, used_bytes) in in_fresh_process(_advice_for_each_op).items():
        assert needed_bytes <= 1.1 * used_bytes, name


def _advice_if_the_operand_leaves_during(stage):
    """Returns the least that the op takes, `needed_bytes`, and the message's first figure."""
    operand = torch.ones(SIDE, SIDE)
    module, name = {"sizing": (needs, "_result_bytes"), "wording": (shortage, "take_census")}[stage]
    original = getattr(module, name)

    def as_the_watchdog_may(*args, **kwargs):
        page_out(run, operand)
        return original(*args, **kwargs)

    operand.to("meta").cummax(1)  # That imports the compiler.
    held = held_bytes()
    with (
        mock.patch.object(module, name, as_the_watchdog_may),
        pytest.raises(superneurons.BudgetError) as caught,
        superneurons.budget(held + 100 * MIB, device="cpu") as run,
    ):
        operand.cummax(1)
    stated_mib = re.search(r"at least (\d+) MiB", str(caught.value))[1]
    return held + 3 * operand.nbytes, caught.value.needed_bytes, int(stated_mib) * MIB


@needs_paging
@pytest.mark.parametrize("stage", ["sizing", "wording"])
def test_an_operand_that_is_paged_after_the_refusal_still_counts(stage):
    least_bytes, *advised = in_fresh_process(_advice_if_the_operand_leaves_during, stage)
    assert all(least_bytes <= each <= 1.15 * least_bytes for each in advised), (least_bytes, advised)


@needs_cuda
@pytest.mark.parametrize("name", ["zeros", "a loss's backward"])
def test_needed_bytes_on_a_gpu_is_the_need_and_the_margin(name):
    needed_bytes, used_bytes = _advice_and_peak(name, "cuda")
    assert used_bytes <= needed_bytes <= 1.1 * used_bytes + 48 * MIB


class Preconditioned(torch.optim.Optimizer):
    """Its matrix product can't be sliced with the same bits, as Adam's ops can."""

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight -= weight.grad @ weight


def _message_from_an_optimizer(techniques):
    weight = torch.nn.Parameter(torch.ones(SIDE, SIDE))
    weight.grad = torch.ones_like(weight)
    optimizer = Preconditioned([weight], {})
    with (
        pytest.raises(superneurons.BudgetError) as caught,
        superneurons.budget(held_bytes() + 100 * MIB, device="cpu", techniques=techniques),
    ):
        optimizer.step()
    return str(caught.value)


@pytest.mark.parametrize(
    "techniques", [pytest.param(BOTH, marks=needs_pool), pytest.param(None, marks=needs_paging)]
)
def test_an_optimizer_is_not_told_to_use_a_smaller_batch(techniques):
    message = in_fresh_process(_message_from_an_optimizer, techniques)
    assert "in the optimizer's step (test_explanations.py:" in message
    assert "smaller batch" not in message
    assert " 0 B" not in message
    assert ('allow "page"' in message) == (techniques is not None)


@needs_pool
def test_a_refusal_outside_any_op_names_the_users_line():
    size = held_bytes() + 100 * MIB
    with (
        pytest.raises(superneurons.BudgetError, match=r"\(test_explanations.py:\d+\), which needs 16.00 GiB"),
        superneurons.budget(size, device="cpu", techniques=RECOMPUTE),
    ):
        torch.UntypedStorage(16 << 30)


def _report_with_a_full_disk():
    with files_limited_to(16_384):
        run = squeezed_run("cpu", ["offload"], room_bytes=100_000)
        observe(lambda: train(mlp(12), steps=4), run)
    return run.report()


def test_failed_writes_are_noted_and_not_counted():
    report = in_fresh_process(_report_with_a_full_disk)
    assert any("Couldn't write to the spill file" in note for note in report.notes)
    assert report.offloaded_bytes <= 4 * 16_384


def test_a_replay_that_differs_slightly_is_noted():
    weight = torch.nn.Parameter(torch.randn(256, 256))
    alias = weight.detach().numpy()
    with squeezed_run("cpu", RECOMPUTE) as run:
        loss = (weight + 1).sin().sum().sin()
        np.multiply(alias, 1 + 2e-7, out=alias)
        with pytest.warns(RuntimeWarning, match="doesn't repeat itself"):
            loss.backward()
    assert any("add doesn't repeat itself" in note for note in run.report().notes)
