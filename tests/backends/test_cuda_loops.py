"""Ordinary loops at full size, on the model GPU's clock or on a GPU, in about half of their plain peak."""

from functools import partial
from unittest import mock

import pytest
import torch
from fresh import in_fresh_process
from gpu_budgets import collect_finished_runs
from harness import needs_cuda

import model_gpu
from superneurons._base import host_speed
from superneurons._core.selection import load_core
from superneurons._step.observer import Observer

pytestmark = needs_cuda

GIB = 1 << 30
BUDGETS_GIB = {"llama-1b": 21.2, "late-surprises": 21.5, "resnet": 5.9}
MORE_BUDGETS_GIB = {
    "varying-batches": 24.2,
    "lora": 18,
    "varying-lengths": 21.5,
    "validation": 21.2,
    "accumulation": 24,
    "autocast": 33,
    "masked-autocast": 14.9,
    "scaled": 8,
}
SETTLED_STEPS = 4


def _counting_ops(run_trial):
    """Returns a trial that is planned for a typical host, and how many ops its last step handed to Python."""
    counts, dispatch = [0], Observer.dispatch

    def counting(*call):
        counts[-1] += 1
        return dispatch(*call)

    with (
        mock.patch.object(host_speed, "seconds_per_call", return_value=1.3e-6),
        mock.patch.object(Observer, "dispatch", counting),
    ):
        return run_trial(before_step=lambda: counts.append(0)), counts[-1]


def _trials(budgets_gib):
    """They share a process, since importing the models takes as long as a trial."""
    from gpu_loops import LOOPS
    from gpu_trial import run_trial

    trials = {}
    for name, budget_gib in budgets_gib.items():
        trials[name] = _counting_ops(
            partial(run_trial, LOOPS[name], "ours", int(budget_gib * GIB), host_limit="64GiB")
        )
        collect_finished_runs()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return trials


@pytest.mark.parametrize(
    "budgets_gib",
    [BUDGETS_GIB, pytest.param(MORE_BUDGETS_GIB, marks=pytest.mark.full_size)],
    ids=["some", "more"],
)
def test_the_budget_holds_and_the_loop_settles(monkeypatch, budgets_gib):
    if torch.cuda.mem_get_info()[1] < 40 * GIB:
        pytest.skip("needs a card of 40 GiB")
    if model_gpu.is_active():
        # Kernels are then timed alike whatever this machine's load, and so plans are the same.
        for variable, value in (model_gpu.environment(False) | {"MODEL_GPU_HOST_SPEED": "1e6"}).items():
            monkeypatch.setenv(variable, value)
    for name, (trial, handed_over) in in_fresh_process(_trials, budgets_gib).items():
        assert trial.peak_bytes <= budgets_gib[name] * GIB, name
        assert handed_over <= 8 or name == "scaled" or load_core()[0].NAME != "native", name
        assert trial.offloaded_bytes or trial.recomputed_ops, name
        assert (trial.flushes[-1], trial.refusals[-1]) == (trial.flushes[0], trial.refusals[0]), name
        for totals in (trial.driver_calls, trial.host_waits, trial.pinned_bytes, trial.bytes_in_place):
            assert totals[-1] == totals[-1 - SETTLED_STEPS], name
