"""Runs one loop with one contender, on a GPU or on the model GPU, and prints a line of JSON."""

import argparse
import contextlib
import dataclasses
import json
import time
from dataclasses import dataclass
from unittest import mock

import torch
from gpu_loops import LOOPS, Loop, loss_in_chunks

import model_gpu
import superneurons

CONTENDERS = ("plain", "checkpoint", "save_on_cpu", "ours", "ours-update", "ours-checkpoint", "ours-peer")
CONTENDERS += ("chunked-checkpoint", "ours-inexact", "ours-tolerance", "ours-no-pool", "ours-recompute")
_OPTIONS = {
    "ours-inexact": {"exact": False},
    "ours-recompute": {"techniques": ["recompute"]},
    "ours-tolerance": {"tolerance": 0.2},
    "ours-update": {"techniques": ["offload", "recompute", "page", "update"]},
    "ours-peer": {"device": "cuda:0", "peer": "cuda:1", "peer_limit": "40GiB"},
}


@dataclass(frozen=True)
class Trial:
    """Each list has an item for each step. The counts are totals so far."""

    peak_bytes: int
    peak_live_bytes: int
    seconds: list[float]
    flushes: list[int]
    refusals: list[int]
    driver_calls: list[int]
    """Maps, unmaps, and their like for ordinary segments."""
    host_waits: list[int]
    """Apart from the one that ends each step. Only the model GPU counts them, and its pinned bytes."""
    pinned_bytes: list[int]
    bytes_in_place: list[int]
    """That kernels read or wrote across the link."""
    offloaded_bytes: int
    recomputed_ops: int
    predicted_seconds: float | None
    """Of a whole step, by the report."""


def run_trial(
    loop: Loop,
    contender: str,
    budget_bytes: int | None = None,
    *,
    predicts: bool = False,
    before_step=lambda: None,
    **options,
) -> Trial:
    model_gpu.prepare_torch()
    torch.manual_seed(0)
    clock = model_gpu.now if model_gpu.is_active() else time.perf_counter
    options |= _OPTIONS.get(contender, {})
    no_pool = mock.patch("superneurons._backends.cuda.takeover.why_no_pool", return_value="it isn't wanted")
    with no_pool if contender == "ours-no-pool" else contextlib.nullcontext():
        run = superneurons.budget(budget_bytes, **options) if contender.startswith("ours") else None
    rows = []
    with run or contextlib.nullcontext():
        model = loop.build().train()
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)
        scaler = torch.amp.GradScaler(enabled=loop.autocast is torch.float16)
        if contender.endswith("checkpoint"):
            model.gradient_checkpointing_enable({"use_reentrant": False})
        for step in range(loop.steps):
            before_step()
            started = clock()
            _train(loop, model, optimizer, scaler, step, contender)
            torch.cuda.synchronize()
            seconds = clock() - started
            if shape := loop.validation(step):
                with torch.no_grad():
                    loop.loss(model.eval(), shape)
                model.train()
            rows.append((seconds, *_counts(step + 1)))
    report = run.report() if run else None
    return Trial(
        torch.cuda.max_memory_reserved(),
        torch.cuda.max_memory_allocated(),
        *map(list, zip(*rows, strict=True)),
        report.offloaded_bytes if report else 0,
        report.recomputed_ops if report else 0,
        report.predicted_whole_step_seconds()[budget_bytes] if report and predicts else None,
    )


def _train(loop: Loop, model, optimizer, scaler, step: int, contender: str) -> None:
    saves_on_cpu, compute_loss = (
        contender == "save_on_cpu",
        loss_in_chunks if "chunked" in contender else loop.loss,
    )
    with torch.autograd.graph.save_on_cpu(pin_memory=True) if saves_on_cpu else contextlib.nullcontext():
        loss = compute_loss(model, loop.shape(step))
    if loop.reads_loss:
        loss.item()
    scaler.scale(loss).backward()
    if (step + 1) % loop.accumulation == 0:
        if scaler.is_enabled():
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def _counts(steps: int) -> tuple[int, ...]:
    stats = torch.cuda.memory_stats()
    driver_calls = stats["num_device_alloc"] + stats["num_device_free"]
    allocators = stats["num_alloc_retries"], stats["num_ooms"], driver_calls
    if not model_gpu.is_active():
        return *allocators, 0, 0, 0
    counts = model_gpu.counts()
    waits = counts.device_syncs + counts.stream_syncs + counts.event_syncs - steps
    return *allocators, int(waits), int(counts.pinned_bytes), int(counts.bytes_in_place)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loop", choices=LOOPS)
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("budget_gib", type=float, nargs="?", default=1024)
    parser.add_argument("--in-turn", action="store_true", help="print a line and read one before each step")
    arguments = parser.parse_args()
    # The model GPU's pinned memory is never touched, so it needn't be limited by this machine's.
    options = {"host_limit": "112GiB"} if model_gpu.is_active() else {}
    budget_bytes = int(arguments.budget_gib * (1 << 30))
    options |= {"before_step": lambda: input("ready\n")} if arguments.in_turn else {"predicts": True}
    trial = run_trial(LOOPS[arguments.loop], arguments.contender, budget_bytes, **options)
    print(json.dumps(dataclasses.asdict(trial)))


if __name__ == "__main__":
    main()
