"""Our step on a GPU or its model: beside its peers, paged, and in half of the plain peak."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import model_gpu

GIB = 1 << 30
TRIAL = Path(__file__).with_name("gpu_trial.py")
ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "results"

BESIDE_PEERS = ("llama-1b", "llama-8b-lora", "varying-lengths", "varying-lengths-read", "vit-large")
BESIDE_PEERS += ("qwen3-0.6b", "llama-7b-lora")
"""Our budget is checkpointing's own peak, with or without expandable segments, whichever is lower."""
SHARES = {
    "varying-batches": 1 / 2,
    "validation": 1 / 2,
    "late-surprises": 1 / 2,
    "lora": 1 / 2,
    "resnet": 1 / 2,
    "autocast": 1 / 2,
    "masked-autocast": 1 / 2,
    "accumulation": 2 / 3,
}
"""Our budget, as a share of plain PyTorch's peak."""
LARGER_THAN_THE_CARD = {
    "llama-8b-lora-paged": ("llama-8b-lora", 12, ("checkpoint", "ours", "ours-checkpoint")),
    "llama-8b-paged": ("llama-8b", 24, ("checkpoint", "ours", "ours-update")),
    "scaled-paged": ("scaled", 8, ("checkpoint", "ours")),
    "llama-1b-sliced": ("llama-1b", 8, ("checkpoint", "ours")),
    "llama-1b-long-sliced": ("llama-1b-long", 12, ("chunked-checkpoint", "ours-inexact")),
}
"""Each has a loop, a budget in GiB below its state or its largest op, a peer and our contenders."""
_HEADER = (
    "| Loop | Contender | Budget, GiB | Peak, GiB | Live | Step, s | Predicted | Flushes | Late "
    "| Pinned, GiB |\n|---|---|--:|--:|--:|--:|--:|--:|--:|--:|"
)


def run_trial(
    loop: str, contender: str, budget_gib: float | None, environment: dict, deadline: float
) -> dict:
    """Each has a process of its own. One that fails gives its error instead of figures."""
    command = [sys.executable, TRIAL, loop, contender, *([str(budget_gib)] if budget_gib else [])]
    timeout = None if math.isinf(deadline) else deadline - time.monotonic()
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)
    return {"error": ended.stderr[-3000:]} if ended.returncode else json.loads(ended.stdout.splitlines()[-1])


def measure(
    loop: str, ours: Sequence[str], rounds: int, environment: dict, deadline: float
) -> Iterator[dict]:
    """Ours runs `rounds` times, since only its step depends on the host's speed."""
    loop, fixed_gib, contenders = LARGER_THAN_THE_CARD.get(loop, (loop, None, ()))

    def result(contender: str, budget_gib: float | None = None, count: int = 1) -> dict:
        trials = [run_trial(loop, contender, budget_gib, environment, deadline) for _ in range(count)]
        return {"loop": loop, "contender": contender, "budget_gib": budget_gib, "trials": trials}

    if fixed_gib:
        yield result(contenders[0])
        yield from (result(contender, fixed_gib, rounds) for contender in contenders[1:])
        return
    reference = result("checkpoint" if loop in BESIDE_PEERS else "plain")
    if loop in BESIDE_PEERS:
        # Either kind of segment can leave more holes, and those would inflate our budget.
        expandable = environment | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
        trials = [*reference["trials"], run_trial(loop, "checkpoint", None, expandable, deadline)]
        reference["trials"] = [min(trials, key=lambda trial: trial.get("peak_bytes", math.inf))]
    yield reference
    if peak_bytes := reference["trials"][0].get("peak_bytes"):
        budget_gib = math.ceil(10 * SHARES.get(loop, 1) * peak_bytes / GIB) / 10
        yield from (result(contender, budget_gib, rounds) for contender in ours)
    if loop in BESIDE_PEERS:
        yield from map(result, ("save_on_cpu", "plain"))


def as_row(result: dict) -> str:
    """A step is the mean of the loop's later half. "Late" counts flushes and refusals after step one."""
    trials = result["trials"]
    start = f"| {result['loop']} | {result['contender']} | {result['budget_gib'] or ''} |"
    if errors := [trial["error"] for trial in trials if "error" in trial]:
        return f"{start} failed: {errors[0].strip().splitlines()[-1][:80]} |"
    half = len(trials[0]["seconds"]) // 2
    seconds = statistics.median(statistics.mean(trial["seconds"][half:]) for trial in trials)
    peak_bytes = max(trial["peak_bytes"] for trial in trials)
    flushes = max(trial["flushes"][-1] for trial in trials)
    late = max(sum(trial[name][-1] - trial[name][0] for name in ("flushes", "refusals")) for trial in trials)
    live = min(trial["peak_live_bytes"] / trial["peak_bytes"] for trial in trials)
    pinned_bytes = max(trial["pinned_bytes"][-1] for trial in trials)
    predicted = (
        f"{statistics.median(trial['predicted_seconds'] for trial in trials):.3f}"
        if result["budget_gib"]
        else ""
    )
    cells = f"{peak_bytes / GIB:.2f}", f"{live:.1%}", f"{seconds:.3f}", predicted, flushes, late
    cells += (f"{pinned_bytes / GIB:.1f}",)
    return f"{start} {' | '.join(map(str, cells))} |"


def _environment_with_root() -> dict[str, str]:
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    }


def compare(
    loops: list[str],
    rounds: int,
    on_model: bool,
    folder: Path,
    deadline: float = math.inf,
    contenders: Sequence[str] = ("ours",),
) -> bool:
    """Saves the results after each contender. Returns whether every budget held."""
    environment = model_gpu.environment(computing=False) if on_model else _environment_with_root()
    folder.mkdir(parents=True, exist_ok=True)
    print("Simulated, on the model GPU." if on_model else "Measured on a GPU.", _HEADER, sep="\n", flush=True)
    results = []
    try:
        for loop in loops:
            left = loops[loops.index(loop) :]
            for result in measure(loop, contenders, rounds, environment, deadline):
                results.append(result)
                (folder / "gpu.json").write_text(json.dumps({"is_simulated": on_model, "results": results}))
                print(as_row(result), flush=True)
    except subprocess.TimeoutExpired:
        print(f"Out of time, so these are unfinished: {', '.join(left)}.")
    ours = [(trial, each["budget_gib"]) for each in results if each["budget_gib"] for trial in each["trials"]]
    return bool(ours) and all(trial.get("peak_bytes", math.inf) <= gib * GIB for trial, gib in ours)


def main() -> None:
    loops = [*BESIDE_PEERS, *LARGER_THAN_THE_CARD, *SHARES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--on-model", action="store_true", help="use the model GPU")
    parser.add_argument("--loops", nargs="+", choices=loops, default=loops)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--also", nargs="+", choices=("peer", "tolerance", "no-pool", "recompute"), default=[]
    )
    arguments = parser.parse_args()
    ours = ["ours", *(f"ours-{variant}" for variant in arguments.also)]
    sys.exit(not compare(arguments.loops, arguments.rounds, arguments.on_model, RESULTS, contenders=ours))


if __name__ == "__main__":
    main()
