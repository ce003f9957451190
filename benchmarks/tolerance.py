"""Accuracy against the ratio of compression, with all that may be encoded in the fewest bits allowed.

It needs scikit-learn for its copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak,
UCI Machine Learning Repository), and transformers for distilgpt2.
"""

import argparse
import contextlib
import inspect
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from superneurons._backends.cpu.device import CpuDevice
from superneurons._engine.engine import Engine
from superneurons._run import Run
from superneurons._tiers.tiers import Tiers

SEEDS = (0, 1, 2)
LANGUAGE_MODEL = "distilbert/distilgpt2"
_HEADER = (
    "| Task | Tolerance | Ratio | Saved bytes encoded | Held-out loss, by seed | Mean | Accuracy, by seed |\n"
    "|---|--:|--:|--:|---|--:|---|"
)


class AlwaysShort(CpuDevice):
    """No budget would be as hard on accuracy: this device never has room, and never refuses."""

    def free_bytes(self) -> int:
        return 0

    def trim_to_fit(self, size_bytes: int) -> int:
        return size_bytes


def encoding_everything(tolerance: float) -> Run:
    """With no technique, nothing is replayed or offloaded."""
    return Run(Engine(AlwaysShort(), Tiers([]), (), None, True, tolerance), 1 << 40)


class Score(NamedTuple):
    loss: float
    accuracy: float


def score(logits: torch.Tensor, labels: torch.Tensor) -> Score:
    return Score(F.cross_entropy(logits, labels).item(), (logits.argmax(1) == labels).float().mean().item())


def digits(run: contextlib.AbstractContextManager, steps: int = 200) -> Score:
    """Trains five convolutions with batch norm on the first 1,200 images, and tests on the other 597."""
    from sklearn.datasets import load_digits

    data = load_digits()
    images, labels = torch.tensor(data.images, dtype=torch.float32)[:, None] / 16, torch.tensor(data.target)

    def layer(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    model = nn.Sequential(
        *(*layer(1, 24), *layer(24, 24), *layer(24, 24), nn.MaxPool2d(2), *layer(24, 48), *layer(48, 48)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 10)),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
    with run:
        for _ in range(steps):
            chosen = torch.randint(1200, (64,))
            F.cross_entropy(model(images[chosen]), labels[chosen]).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    with torch.no_grad():
        return score(model.eval()(images[1200:]), labels[1200:])


def distilgpt2(run: contextlib.AbstractContextManager, steps: int = 16) -> Score:
    """Fine-tunes all but the embeddings on the source of `argparse`, and tests on every 20th window of it."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = " ".join(inspect.getsource(argparse).split())
    tokens = AutoTokenizer.from_pretrained(LANGUAGE_MODEL)(text, return_tensors="pt", verbose=False).input_ids
    windows = tokens[0].unfold(0, 64, 64)
    is_held_out = torch.arange(len(windows)) % 20 == 0
    training, held_out = windows[~is_held_out], windows[is_held_out]

    model = AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, use_cache=False).train()
    model.get_input_embeddings().requires_grad_(False)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=2e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    with run:
        for chosen in torch.randperm(len(training)).split(3)[:steps]:
            model(input_ids=training[chosen], labels=training[chosen]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    with torch.no_grad():
        return score(model.eval()(held_out).logits[:, :-1].flatten(0, 1), held_out[:, 1:].flatten())


TASKS = {"digits": (digits, (0, 0.01, 0.1, 0.2, 1)), "distilgpt2": (distilgpt2, (0, 0.2, 1))}


def row(task: Callable[..., Score], tolerance: float) -> str:
    scores, ratio, share = [], "", ""
    for seed in SEEDS:
        torch.manual_seed(seed)
        run = encoding_everything(tolerance) if tolerance else None
        scores.append(task(run or contextlib.nullcontext()))
    if run:
        report = run.report()
        assert not report.recomputed_ops
        ratio = f"{report.encoded_bytes / (report.encoded_bytes - report.encoding_saved_bytes):.1f}"
        share = f"{report.encoded_bytes / report.steps / sum(each.step_bytes for each in report._rows):.0%}"
    cells = (
        *(task.__name__, tolerance, ratio, share),
        ", ".join(f"{each.loss:.4f}" for each in scores),
        f"{statistics.mean(each.loss for each in scores):.4f}",
        ", ".join(f"{each.accuracy:.1%}" for each in scores),
    )
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--tolerances", nargs="+", type=float, help="0 is plain PyTorch")
    arguments = parser.parse_args()
    print(_HEADER, flush=True)
    for task, tolerances in map(TASKS.get, arguments.tasks):
        for tolerance in arguments.tolerances or tolerances:
            print(row(task, tolerance), flush=True)


if __name__ == "__main__":
    main()
