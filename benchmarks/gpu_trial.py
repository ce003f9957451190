"""Runs one loop with one contender, on a GPU or on the model GPU, and prints a line of JSON."""

import argparse
import contextlib
import dataclasses
import gc
import importlib
import json
import sys
import time
from dataclasses import dataclass
from unittest import mock

import torch
from gpu_loops import LOOPS, Loop, loss_in_chunks

import model_gpu
import superneurons
from superneurons._run import Run, monitor_of
from superneurons._tiers.pinned import PinnedTier

CONTENDERS = ("plain", "checkpoint", "save_on_cpu", "ours", "ours-update", "ours-checkpoint", "ours-peer")
CONTENDERS += ("chunked-checkpoint", "ours-inexact", "ours-tolerance", "ours-no-pool", "ours-recompute")
CONTENDERS += ("ours-ample",)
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
    queueing_seconds: list[float]
    """Until the host had queued the step's last kernel. The card waits for the host if that is all of it."""
    losses: list[float | None]
    """The model GPU's timed kernels compute none."""
    card_bytes: list[int]
    """In use after the step, by the driver's count. It includes the context."""
    flushes: list[int]
    refusals: list[int]
    driver_calls: list[int]
    """Maps, unmaps, and their like for ordinary segments."""
    pinned_bytes: list[int]
    host_waits: list[int]
    """Apart from the one that ends each step. Only the model GPU counts these, and the next."""
    bytes_in_place: list[int]
    """That kernels read or wrote across the link."""
    offloaded_bytes: int
    recomputed_ops: int
    predicted_seconds: float | None
    """Of a whole step, by the report."""
    last_step: dict[str, float] | None
    notes: tuple[str, ...]


def run_trial(
    loop: Loop,
    contender: str,
    size: int | str | None = None,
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
        run = superneurons.budget(size, **options) if contender.startswith("ours") else None
    rows = []
    with run or contextlib.nullcontext():
        model = loop.build().train()
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)
        scaler = torch.amp.GradScaler(enabled=loop.autocast is torch.float16)
        if contender.endswith("checkpoint"):
            model.gradient_checkpointing_enable({"use_reentrant": False})
        # Or what imports and the model have left would set off a full collection in one of the timed steps.
        gc.collect()
        for step in range(loop.steps):
            before_step()
            started = clock()
            loss = _train(loop, model, optimizer, scaler, step, contender)
            queueing_seconds = clock() - started
            torch.cuda.synchronize()
            seconds = clock() - started
            loss = None if model_gpu.is_active() else loss.item()
            if shape := loop.validation(step):
                with torch.no_grad():
                    loop.loss(model.eval(), shape)
                model.train()
            rows.append((seconds, queueing_seconds, loss, *_counts(step + 1, run)))
    report = run.report() if run else None
    return Trial(
        torch.cuda.max_memory_reserved(),
        torch.cuda.max_memory_allocated(),
        *map(list, zip(*rows, strict=True)),
        report.offloaded_bytes if report else 0,
        report.recomputed_ops if report else 0,
        report.predicted_whole_step_seconds().get(size) if report and predicts else None,
        run.last_step() if run else None,
        report.notes if report else (),
    )


def _train(loop: Loop, model, optimizer, scaler, step: int, contender: str) -> torch.Tensor:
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
    return loss.detach()


def _counts(steps: int, run: Run | None) -> tuple[int, ...]:
    stats, (free_bytes, total_bytes) = torch.cuda.memory_stats(), torch.cuda.mem_get_info()
    driver_calls = stats["num_device_alloc"] + stats["num_device_free"]
    allocators = total_bytes - free_bytes, stats["num_alloc_retries"], stats["num_ooms"], driver_calls
    if not model_gpu.is_active():
        tiers = monitor_of(run).tiers if run else ()
        return *allocators, sum(tier.held_bytes for tier in tiers if isinstance(tier, PinnedTier)), 0, 0
    counts = model_gpu.counts()
    waits = counts.device_syncs + counts.stream_syncs + counts.event_syncs - steps
    return *allocators, int(counts.pinned_bytes), int(waits), int(counts.bytes_in_place)


def _read_arguments() -> list[str]:
    """Does the slow imports, and then waits for a line of arguments. It leaves the card alone until then."""
    for module in ("peft", "transformers.modeling_layers", "superneurons._budget"):
        importlib.import_module(module)
    return sys.stdin.readline().split() or sys.exit()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loop", choices=LOOPS)
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("budget_gib", type=float, nargs="?", default=1024)
    parser.add_argument("--in-turn", action="store_true", help="print a line and read one before each step")
    arguments = parser.parse_args(sys.argv[1:] or _read_arguments())
    # The model GPU's pinned memory is never touched, so it needn't be limited by this machine's.
    options = {"host_limit": "112GiB"} if model_gpu.is_active() else {}
    size = "auto" if arguments.contender == "ours-ample" else int(arguments.budget_gib * (1 << 30))
    options |= (
        {"before_step": lambda: input("ready\n")} if arguments.in_turn else {"predicts": size != "auto"}
    )
    trial = run_trial(LOOPS[arguments.loop], arguments.contender, size, **options)
    print(json.dumps(dataclasses.asdict(trial)))


if __name__ == "__main__":
    main()
