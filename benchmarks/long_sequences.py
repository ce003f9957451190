"""LoRA on Qwen3-8B with one very long sequence, simulated, with `exact=False`.

Run it from the root of the repository, with the CUDA build of torch: python -m benchmarks.long_sequences
The peer checkpoints each layer and chunks its loss, on a card that is large enough for that.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys

import torch

import model_gpu
import superneurons
from benchmarks import gpu_loops

GIB = 1 << 30
BUDGETS_GIB = {262_144: 24, 1_048_576: 79}
HOST_LIMIT, PEERS_CARD_GIB = "96GiB", 1500


def run_contender(tokens: int, steps: int, *, is_ours: bool) -> dict:
    model_gpu.prepare_torch()
    run = superneurons.budget(BUDGETS_GIB[tokens] * GIB, host_limit=HOST_LIMIT, exact=False)
    loss = gpu_loops.LOOPS["llama-8b"].loss if is_ours else gpu_loops.loss_in_chunks
    seconds = []
    with run if is_ours else contextlib.nullcontext():
        model = gpu_loops.with_lora(gpu_loops.qwen3_8b).train()
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)
        if not is_ours:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        for _ in range(steps):
            started, before = model_gpu.now(), model_gpu.counts()
            loss(model, (1, tokens)).backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.cuda.synchronize()
            seconds.append(model_gpu.now() - started)
    after, report = model_gpu.counts(), run.report()
    return {
        "peak GiB": torch.cuda.max_memory_reserved() / GIB,
        "pinned GiB": after.pinned_bytes / GIB,
        "written to disk GiB": (after.bytes_to_disk - before.bytes_to_disk) / GIB,
        "kernels s": after.busy_seconds - before.busy_seconds,
        "first step s": seconds[0],
        "predicted s": report.predicted_whole_step_seconds().get(report.budget_bytes, 0),
        "step s": statistics.mean(seconds[1:]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokens", nargs="*", type=int, default=list(BUDGETS_GIB), metavar="262144|1048576")
    parser.add_argument("--steps", type=int, default=3, help="the first is left out of the mean")
    parser.add_argument("--as", dest="contender", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contender:
        figures = run_contender(*arguments.tokens, arguments.steps, is_ours=arguments.contender == "ours")
        print(json.dumps(figures))
        return
    for tokens in arguments.tokens:
        seconds = {}
        for contender, card in (("peer", {"MODEL_GPU_GIB": str(PEERS_CARD_GIB)}), ("ours", {})):
            command = [sys.executable, "-m", __spec__.name, str(tokens), f"--steps={arguments.steps}"]
            environment = model_gpu.environment(computing=False) | card
            output = subprocess.check_output([*command, f"--as={contender}"], env=environment)
            figures = json.loads(output)
            seconds[contender] = figures["step s"]
            print(f"{tokens} tokens, {contender} (simulated)", end=": ")
            print(", ".join(f"{key} {value:.1f}" for key, value in figures.items() if value), flush=True)
        print(f"{tokens} tokens: {seconds['ours'] / seconds['peer']:.2f} times the peer's step", flush=True)


if __name__ == "__main__":
    main()
