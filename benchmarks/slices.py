"""Jobs of one sample whose largest tensors don't fit, on the CPU, with `exact=False`.

Each contender has a process of its own, and they step in turn. The budget adds less than the largest tensor
to a process that holds the weights, their gradients and the sample. It needs `pip install monai`.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from torch.nn import functional

import superneurons
from superneurons._backends.host_memory import lifetime_peak_bytes

MIB = 1 << 20
STEPS = 3


def segresnet():
    from monai.networks.nets import SegResNet

    model, volume = SegResNet(init_filters=32), torch.randn(1, 1, 128, 128, 128)
    labels = torch.randint(2, (1, 128, 128, 128))
    return model, lambda: functional.cross_entropy(model(volume), labels), 32 * 128**3 * 4


def vae_decoder():
    from diffusers.models.autoencoders.vae import Decoder

    model = Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512))
    latents, image = torch.randn(1, 4, 64, 64), torch.randn(1, 3, 512, 512)
    return model, lambda: functional.mse_loss(model(latents), image), 256 * 512**2 * 4


def eager_attention():
    import transformers
    from workloads import llama

    config = llama(1).model.config
    config.num_hidden_layers = 4
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    tokens = torch.randint(config.vocab_size, (1, 4096))
    return model, lambda: model(tokens, labels=tokens).loss, config.num_attention_heads * 4096**2 * 4


JOBS = {each.__name__.replace("_", "-"): each for each in (segresnet, vae_decoder, eager_attention)}


def run_contender(name: str, contender: str, folder: Path, steps: int) -> None:
    torch.manual_seed(0)
    model, loss, largest_bytes = JOBS[name]()
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    superneurons.budget(device="cpu")  # Its modules belong to the resting process.
    resting_bytes, seconds = psutil.Process().memory_info().rss, []
    run = superneurons.budget(resting_bytes + largest_bytes - MIB, device="cpu", exact=False)
    Path("/proc/self/clear_refs").write_text("5")
    with run if contender == "ours" else contextlib.nullcontext():
        for _ in range(steps):
            input("ready\n")
            started = time.perf_counter()
            model.zero_grad(set_to_none=False)
            loss().backward()
            seconds.append(time.perf_counter() - started)
        added_bytes = lifetime_peak_bytes() - resting_bytes
    torch.save([each.grad for each in model.parameters()], folder / contender)
    predicted = run.report().predicted_whole_step_seconds().get(run.report().budget_bytes)
    print(
        json.dumps(
            {"seconds": seconds, "added": added_bytes, "largest": largest_bytes, "predicted": predicted}
        )
    )


def compare(name: str, steps: int) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        commands = (
            [sys.executable, __file__, name, f"--steps={steps}", "--as", each, folder]
            for each in ("plain", "ours")
        )
        processes = [stack.enter_context(subprocess.Popen(each, **pipes)) for each in commands]
        lines = [each.stdout.readline() for each in processes]
        while lines == ["ready\n"] * 2:
            for at, process in enumerate(processes):
                print(file=process.stdin, flush=True)
                lines[at] = process.stdout.readline()
        plain, ours = map(json.loads, lines)
        expected, actual = (
            torch.cat([each.flatten() for each in torch.load(Path(folder, name))])
            for name in ("plain", "ours")
        )
    plain_seconds, seconds = (statistics.mean(each["seconds"][steps > 1 :]) for each in (plain, ours))
    print(
        f"| {name} | {ours['largest'] // MIB} | {plain['added'] // MIB} | {ours['added'] // MIB} "
        f"| {plain_seconds:.1f} | {seconds:.1f} | {seconds / plain_seconds:.2f} | {ours['predicted']:.1f} "
        f"| {(actual - expected).double().norm() / expected.double().norm():.0e} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(JOBS), metavar="|".join(JOBS))
    parser.add_argument("--steps", type=int, default=STEPS, help="the first is left out of the mean")
    parser.add_argument("--as", dest="contender", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contender:
        run_contender(*arguments.names, arguments.contender[0], Path(arguments.contender[1]), arguments.steps)
        return
    print(
        "| Job | Largest, MiB | Plain adds | Ours adds | Plain, s | Ours, s | Ratio | Predicted, s | Error |"
    )
    for name in arguments.names:
        compare(name, arguments.steps)


if __name__ == "__main__":
    main()
