"""What trains on four usual machines, and at what cost. It prints the table of docs/your-machine.md.

Run it from the root of the repository, with the CUDA build of torch: python -m benchmarks.machines
All of it is simulated. Plain PyTorch runs on an imagined card of the same speed that has enough memory.
"""

import argparse
import dataclasses
import json
import subprocess
import sys
from typing import NamedTuple

import model_gpu
from benchmarks import disk
from benchmarks.cards import environment_of, settled_seconds
from benchmarks.gpu import GIB
from benchmarks.gpu_loops import LOOPS, Loop

STEPS = 8
_IMAGINED_GIB = 1024
_HEADER = (
    "| Card, RAM | Job | Plain PyTorch needs, GiB | Step, s | Over plain | First step, s "
    "| RAM used, GiB | Disk traffic in a step, GiB |\n|---|---|--:|--:|--:|--:|--:|--:|"
)


def _loop_of(job: disk.Job) -> Loop:
    class OwnLoss(Loop):
        def loss(self, model, shape):
            return job.loss(model)

    return OwnLoss(job.build, lambda step: None)


JOBS = {
    "qwen3-0.6b": ("Qwen3-0.6B in full, 4 × 1024 tokens", LOOPS["qwen3-0.6b"]),
    "llama-1b": ("Llama 1B in full, 2 × 4096 tokens", LOOPS["llama-1b"]),
    "llama-7b-lora": ("Llama 7B with LoRA, 2048 tokens", LOOPS["llama-7b-lora"]),
    "llama-8b-lora": ("Llama 8B with LoRA, 4096 tokens", LOOPS["llama-8b-lora"]),
    "llama-8b": ("Llama 8B in full, 2 × 4096 tokens", LOOPS["llama-8b"]),
    "llama-70b-lora": ("Llama 70B with LoRA, 4096 tokens", _loop_of(disk.JOBS["llama-70b-lora"])),
    "flux-lora": ("FLUX with LoRA, one image of 1024 × 1024", _loop_of(disk.JOBS["flux-lora"])),
    "vit-large": ("ViT-Large in full, 96 images", LOOPS["vit-large"]),
}


class Machine(NamedTuple):
    speed: str
    """The name of a card in `cards.CARDS`."""
    ram_gib: int
    contenders: dict[str, str]
    """For each job, one of those in `gpu_trial.CONTENDERS`."""


MACHINES = {
    8: Machine("3060", 16, {"qwen3-0.6b": "ours", "llama-7b-lora": "ours", "flux-lora": "ours"}),
    12: Machine("3060", 32, {"vit-large": "ours", "llama-1b": "ours", "llama-8b-lora": "ours"}),
    24: Machine("4090", 64, {"llama-8b-lora": "ours", "llama-8b": "ours-update", "llama-70b-lora": "ours"}),
    80: Machine("H100", 256, {"llama-8b": "ours", "llama-70b-lora": "ours"}),
}
"""By the card's memory, in GiB."""


def run_job(card_gib: int, job: str, contender: str) -> dict:
    """The budget is the default one, and `host_limit` is what the default would be on an idle machine."""
    # It imports its neighbours by their bare names, which works only in a process started from this folder.
    from gpu_trial import run_trial

    disk_bytes = []

    def count_disk_bytes() -> None:
        counts = model_gpu.counts()
        disk_bytes.append(counts.bytes_from_disk + counts.bytes_to_disk)

    loop = dataclasses.replace(JOBS[job][1], steps=STEPS)
    host_limit = MACHINES[card_gib].ram_gib * GIB // 2
    trial = run_trial(loop, contender, "auto", before_step=count_disk_bytes, host_limit=host_limit)
    count_disk_bytes()
    step_disk_bytes = (disk_bytes[-1] - disk_bytes[STEPS // 2]) / (STEPS - STEPS // 2)
    return dataclasses.asdict(trial) | {"step_disk_bytes": step_disk_bytes}


def run_in_a_process(card_gib: int, job: str, contender: str) -> dict | None:
    """Returns None if the job failed, whose error is then on standard error."""
    memory = {"MODEL_GPU_GIB": str(_IMAGINED_GIB if contender == "plain" else card_gib)}
    command = [sys.executable, __file__, "--cards", str(card_gib), "--jobs", job, "--trial", contender]
    environment = environment_of(MACHINES[card_gib].speed) | memory
    ended = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    return None if ended.returncode else json.loads(ended.stdout.splitlines()[-1])


def figures(ours: dict, plain: dict) -> list[str]:
    return [
        f"{plain['peak_bytes'] / GIB:.0f}",
        f"{settled_seconds([ours]):.1f}",
        f"{settled_seconds([ours]) / settled_seconds([plain]):.2f}×",
        f"{ours['seconds'][0]:.0f}",
        f"{max(ours['pinned_bytes']) / GIB:.0f}",
        f"{ours['step_disk_bytes'] / GIB:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", nargs="+", type=int, choices=MACHINES, default=list(MACHINES))
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--trial", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.trial:
        print(json.dumps(run_job(*arguments.cards, *arguments.jobs, arguments.trial)))
        return
    print("Simulated, on the model GPU.", _HEADER, sep="\n", flush=True)
    has_failed = False
    for card_gib in arguments.cards:
        machine = MACHINES[card_gib]
        for job, contender in machine.contenders.items():
            if job not in arguments.jobs:
                continue
            ours = run_in_a_process(card_gib, job, contender)
            plain = ours and run_in_a_process(card_gib, job, "plain")
            has_failed |= not plain
            title = JOBS[job][0] + (', with `"update"`' if contender == "ours-update" else "")
            cells = figures(ours, plain) if plain else ["failed"]
            print("|", " | ".join([f"{card_gib} GB, {machine.ram_gib} GB", title, *cells]), "|", flush=True)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
