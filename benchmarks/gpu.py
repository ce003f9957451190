"""Our step on a GPU or its model: beside its peers, paged, and in half of the plain peak."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections import deque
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
NO_COPIES_SHARE = 1.05
"""With replays alone our budget is this much of the peer's peak."""
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
_HEADER = (
    "| Loop | Contender | Budget, GiB | Peak, GiB | Live | Step, s | Predicted | Flushes | Late "
    "| Pinned, GiB |\n|---|---|--:|--:|--:|--:|--:|--:|--:|--:|"
)


class Trials:
    """Runs each trial in a process of its own, and remembers the results.

    Imports take as long as a trial, so `started_ahead` processes can do theirs early, on idle cores.
    """

    def __init__(self, on_model: bool, deadline: float = math.inf, started_ahead: int = 0) -> None:
        self.on_model, self.results = on_model, {}
        self._deadline, self._started_ahead = deadline, started_ahead
        paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        self._environment = (
            model_gpu.environment(computing=False) if on_model else os.environ | {"PYTHONPATH": paths}
        )
        self._waiting = {is_expandable: deque() for is_expandable in (False, True)}

    def start_ahead(self) -> None:
        for is_expandable, waiting in self._waiting.items():
            waiting.extend(self._start(is_expandable) for _ in range(self._started_ahead - len(waiting)))

    def _start(self, is_expandable: bool) -> subprocess.Popen:
        environment = self._environment | (EXPANDABLE if is_expandable else {})
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen([sys.executable, TRIAL], env=environment, text=True, **pipes)

    def run(self, loop: str, contender: str, budget_gib: float | None, is_expandable: bool = False) -> dict:
        """One that fails gives its error instead of figures."""
        waiting = self._waiting[is_expandable]
        timeout = None if math.isinf(self._deadline) else self._deadline - time.monotonic()
        with waiting.popleft() if waiting else self._start(is_expandable) as process:
            self.start_ahead()
            try:
                output, errors = process.communicate(f"{loop} {contender} {budget_gib or ''}\n", timeout)
            finally:
                process.kill()
        if process.returncode:
            return {"error": errors[-3000:].strip() or f"It ended with status {process.returncode}."}
        return json.loads(output.splitlines()[-1])

    def lowest_checkpointing(self, loop: str) -> dict:
        """Tries both kinds of segment, since either can leave more holes, which would inflate our budget."""
        trials = [
            self.run(loop, "checkpoint", None, each) | {"is_expandable": each} for each in (False, True)
        ]
        return min(trials, key=lambda trial: trial.get("peak_bytes", math.inf))

    def result(self, loop: str, contender: str, budget_gib: float | None = None, count: int = 1) -> dict:
        if (key := (loop, contender, budget_gib)) not in self.results:
            if contender == "checkpoint" and loop in BESIDE_PEERS:
                trials = [self.lowest_checkpointing(loop)]
            else:
                trials = [self.run(*key) for _ in range(count)]
            self.results[key] = {
                "loop": loop,
                "contender": contender,
                "budget_gib": budget_gib,
                "trials": trials,
            }
        return self.results[key]


def measure(loop: str, contenders: Sequence[str], rounds: int, trials: Trials) -> Iterator[dict]:
    """Yields the peer's result and then the contenders'. Only ours run `rounds` times."""
    if loop in LARGER_THAN_THE_CARD:
        loop, budget_gib, (peer, *ours) = LARGER_THAN_THE_CARD[loop]
        yield trials.result(loop, peer)
        yield from (trials.result(loop, each, budget_gib, rounds) for each in ours)
        return
    yield (reference := trials.result(loop, "checkpoint" if loop in BESIDE_PEERS else "plain"))
    peak_bytes = reference["trials"][0].get("peak_bytes")
    for contender in contenders:
        if contender == "ours-ample" or not contender.startswith("ours"):
            yield from [trials.result(loop, contender)] if loop in BESIDE_PEERS else ()
        elif peak_bytes:
            share = SHARES.get(loop, NO_COPIES_SHARE if contender == "ours-recompute" else 1)
            yield trials.result(loop, contender, math.ceil(10 * share * peak_bytes / GIB) / 10, rounds)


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
    predictions = list(filter(None, (trial["predicted_seconds"] for trial in trials)))
    predicted = f"{statistics.median(predictions):.3f}" if predictions else ""
    cells = f"{peak_bytes / GIB:.2f}", f"{live:.1%}", f"{seconds:.3f}", predicted, flushes, late
    cells += (f"{pinned_bytes / GIB:.1f}",)
    return f"{start} {' | '.join(map(str, cells))} |"


def compare(heats: Sequence[tuple[str, Sequence[str]]], rounds: int, trials: Trials, folder: Path) -> bool:
    """Runs each loop with its contenders, saving results as it goes. Returns whether every budget held."""
    folder.mkdir(parents=True, exist_ok=True)
    print("Simulated, on the model GPU." if trials.on_model else "Measured on a GPU.", _HEADER, sep="\n")
    results, left = [], deque(heats)
    try:
        while left:
            for result in (each for each in measure(*left[0], rounds, trials) if each not in results):
                results.append(result)
                saved = {"is_simulated": trials.on_model, "results": results}
                (folder / "gpu.json").write_text(json.dumps(saved))
                print(as_row(result), flush=True)
            left.popleft()
    except subprocess.TimeoutExpired:
        print(f"Out of time, so these are unfinished: {', '.join(dict(left))}.")
    ours = [(trial, each["budget_gib"]) for each in results if each["budget_gib"] for trial in each["trials"]]
    return bool(ours) and all(trial.get("peak_bytes", math.inf) <= gib * GIB for trial, gib in ours)


def main() -> None:
    loops = [*BESIDE_PEERS, *LARGER_THAN_THE_CARD, *SHARES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--on-model", action="store_true", help="use the model GPU")
    parser.add_argument("--loops", nargs="+", choices=loops, default=loops)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--also", nargs="+", choices=("peer", "tolerance", "no-pool", "recompute", "ample"), default=[]
    )
    arguments = parser.parse_args()
    contenders = ["ours", *(f"ours-{variant}" for variant in arguments.also), "save_on_cpu", "plain"]
    heats = [(loop, contenders) for loop in arguments.loops]
    sys.exit(not compare(heats, arguments.rounds, Trials(arguments.on_model), RESULTS))


if __name__ == "__main__":
    main()
