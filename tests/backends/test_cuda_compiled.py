"""Real Inductor code with its weights paged. The model GPU only times it, and a real card checks its bits."""

import torch
from fresh import in_fresh_process
from gpu_budgets import MIB, collect_finished_runs
from harness import needs_cuda, needs_model_gpu
from torch import nn

import model_gpu
import superneurons

pytestmark = [needs_cuda, needs_model_gpu]

WIDTH, BUDGET_BYTES = 2048, 700 * MIB


def _job(is_whole, is_training):
    """Under autocast, it is Inductor's own kernels that read the weights."""
    with superneurons.budget(BUDGET_BYTES) as run, torch.device("cuda"):
        blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.GELU()) for _ in range(12)]
        model, ballast = nn.Sequential(*blocks), [torch.ones(WIDTH, WIDTH) for _ in range(32)]
        for part in [model] if is_whole else blocks:
            part.compile()
        optimizer, counts = torch.optim.AdamW(model.parameters(), fused=True), []
        for _ in range(7):
            with torch.autocast("cuda", torch.bfloat16), torch.set_grad_enabled(is_training):
                inputs = torch.randn(2048, WIDTH, dtype=torch.bfloat16, requires_grad=True)
                loss = model(inputs).sum()
            if is_training:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            for each in ballast * 2:
                each.add_(1)
            counts.append(model_gpu.counts())
    return run.report(), counts[-1].bytes_in_place - counts[-3].bytes_in_place


def _jobs():
    model_gpu.prepare_torch()
    outcomes = {}
    for job in ((False, True), (True, True), (False, False), (True, False)):
        report, bytes_in_place = _job(*job)
        outcomes[job] = bool(report.page_read_bytes), bytes_in_place, bool(report.planned_steps)
        del report
        collect_finished_runs()
    return outcomes, torch.cuda.max_memory_reserved()


def test_compiled_kernels_find_their_weights_on_the_card(monkeypatch, tmp_path):
    for variable, value in (
        model_gpu.environment(False)
        | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    ).items():
        monkeypatch.setenv(variable, value)
    outcomes, peak_bytes = in_fresh_process(_jobs)
    assert outcomes == {(is_whole, trains): (True, 0, trains) for is_whole, trains in outcomes}
    assert peak_bytes <= BUDGET_BYTES
