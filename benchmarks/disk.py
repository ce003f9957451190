"""Models that are larger than the card and the host together, and the speed of the ring that feeds them.

Run it from the root of the repository, with the CUDA build of torch: python -m benchmarks.disk
The jobs are simulated, on a card like an RTX 4090. The ring's speed is real, and is compared with fio's.
"""

import argparse
import ctypes
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch

import model_gpu
import superneurons
from benchmarks import gpu_loops
from benchmarks.cards import environment_of

GIB = 1 << 30
LINK_BYTES_PER_SECOND, DISK_BYTES_PER_SECOND = 24e9, 3e9
STEPS, SETTLED_STEPS = 8, 3
_RING_BYTES, _RING_ROUNDS = 2 * GIB, 12


class Job(NamedTuple):
    build: Callable[[], torch.nn.Module]
    loss: Callable[[torch.nn.Module], torch.Tensor]
    budget_gib: int
    host_gib: int
    techniques: tuple[str, ...] = ("offload", "recompute", "page")
    largest_op_bytes: int = 0
    """With the same bits, the card must hold this much beside the state. It is left out where it is small."""


def _flux() -> torch.nn.Module:
    import diffusers
    import peft

    with torch.device("meta"):
        model = diffusers.FluxTransformer2DModel().to(torch.bfloat16)
    model.to_empty(device="cuda").requires_grad_(False)
    model.add_adapter(peft.LoraConfig(r=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    return model


def _flux_loss(model: torch.nn.Module) -> torch.Tensor:
    """An image of 1,024 pixels a side, and 512 tokens of text."""
    noise = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    inputs = noise(1, 4096, 64), noise(1, 512, 4096), noise(1, 768), noise(1), noise(4096, 3), noise(512, 3)
    return model(*inputs).sample.float().square().mean()


def _tokens(shape: gpu_loops.Shape) -> Callable[[torch.nn.Module], torch.Tensor]:
    return partial(gpu_loops.LOOPS["llama-8b"].loss, shape=shape)


JOBS = {
    "llama-70b-lora": Job(partial(gpu_loops.with_lora, gpu_loops.llama_70b), _tokens((1, 4096)), 12, 8),
    "llama-8b": Job(
        gpu_loops.LOOPS["llama-8b"].build,
        _tokens((2, 4096)),
        24,
        16,
        ("offload", "recompute", "page", "update"),
        2 * (2 * 4096 * 128256 * 2),  # These are the logits and their gradient.
    ),
    "flux-lora": Job(_flux, _flux_loss, 8, 4),
}


def run_job(job: Job) -> dict:
    model_gpu.prepare_torch()
    rows = []
    with superneurons.budget(job.budget_gib * GIB, host_limit=job.host_gib * GIB, techniques=job.techniques):
        model = job.build().train()
        trained = [each for each in model.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(trained, fused=True)
        for _ in range(STEPS):
            started, before = model_gpu.now(), model_gpu.counts()
            job.loss(model).backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.cuda.synchronize()
            after = model_gpu.counts()
            disk_bytes = (
                after.bytes_from_disk + after.bytes_to_disk - before.bytes_from_disk - before.bytes_to_disk
            )
            rows.append((model_gpu.now() - started, after.busy_seconds - before.busy_seconds, disk_bytes))
    seconds, kernel_seconds, disk_bytes = map(statistics.mean, zip(*rows[-SETTLED_STEPS:], strict=True))
    state_bytes = sum(each.nbytes for each in model.parameters()) + 2 * sum(each.nbytes for each in trained)
    # What doesn't fit crosses twice: a frozen weight for each pass, and other state on its way out and in.
    past_card_bytes = 2 * (state_bytes + job.largest_op_bytes - job.budget_gib * GIB)
    past_host_bytes = past_card_bytes - 2 * job.host_gib * GIB
    least_seconds = max(
        kernel_seconds, past_card_bytes / LINK_BYTES_PER_SECOND, past_host_bytes / DISK_BYTES_PER_SECOND
    )
    return {
        "state GiB": state_bytes / GIB,
        "peak GiB": torch.cuda.max_memory_reserved() / GIB,
        "pinned GiB": after.pinned_bytes / GIB,
        "first step s": rows[0][0],
        "step s": seconds,
        "kernels s": kernel_seconds,
        "disk GiB": disk_bytes / GIB,
        "least disk GiB": past_host_bytes / GIB,
        "over the least": seconds / least_seconds,
    }


def run_ring() -> dict:
    """Times the ring on the real disk. The link's copies are left out, since a GPU would make them itself."""
    from superneurons._backends.cuda import ring
    from superneurons._run import monitor_of

    model_gpu.prepare_torch()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        tier = monitor_of(superneurons.budget(spill_dir=folder, host_limit="8GiB")).tiers[-1]
        storage, shape = torch.UntypedStorage(_RING_BYTES, device="cuda"), ring.RingShape.within(8 * GIB)
        fio = [
            "fio",
            "--name=ring",
            f"--directory={folder}",
            f"--size={_RING_BYTES}",
            f"--bs={shape.chunk_bytes}",
        ]
        fio += ["--direct=1", "--ioengine=libaio", "--iodepth=8", "--output-format=json"]
        seconds = {name: [] for name in ("ring write", "ring read", "fio write", "fio read")}

        def fill_once(target: int, source: int, size_bytes: int) -> None:
            if not seconds["ring write"]:
                ctypes.memset(target, 1, size_bytes)

        with mock.patch.object(ring, "copier_on", return_value=fill_once):
            for _ in range(_RING_ROUNDS):
                started = time.perf_counter()
                (spill := tier.store(storage)).written.wait()
                written = time.perf_counter()
                spill.load(storage).wait()
                seconds["ring write"].append(written - started)
                seconds["ring read"].append(time.perf_counter() - written)
                del spill
                for way in ("write", "read"):
                    plain = {"PATH": os.environ["PATH"]}
                    output = subprocess.run([*fio, f"--rw={way}"], capture_output=True, check=True, env=plain)
                    seconds[f"fio {way}"].append(json.loads(output.stdout)["jobs"][0][way]["runtime"] / 1000)
    # The first round also gives both files their space, and the buffers their memory.
    return {f"{name} GB/s": _RING_BYTES / statistics.mean(each[1:]) / 1e9 for name, each in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*JOBS, "ring"], metavar="|".join([*JOBS, "ring"]))
    names = parser.parse_args().names
    if "ring" in names and not shutil.which("fio"):
        parser.error("The ring is compared with fio. Install that, or name only jobs.")
    for name in names:
        if model_gpu.is_active():
            figures = run_ring() if name == "ring" else run_job(JOBS[name])
            print(name, "(real)" if name == "ring" else "(simulated)", end=": ")
            print(", ".join(f"{key} {value:.2f}" for key, value in figures.items()), flush=True)
        else:
            environment = model_gpu.environment(computing=True) if name == "ring" else environment_of("4090")
            subprocess.run([sys.executable, "-m", "benchmarks.disk", name], env=environment, check=True)


if __name__ == "__main__":
    main()
