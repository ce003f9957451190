"""Compares the slowdown that a report estimates with the one that is measured against plain PyTorch.

For the model GPU's simulated figures: python -m model_gpu python benchmarks/cost.py --device cuda
"""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import mean
from typing import NamedTuple

import torch
from torch import nn
from turns import MIB, save, take_turns, times

from superneurons._cli.contest import Contender

MOST_ERROR = 0.25
PARTS = ("overhead", "replays", "slices", "waits")
HOST_LIMIT = {"cpu": {}, "cuda": {"host_limit": "16GiB"}}
_CELLS = "{} | {} | {:.3f} | {:.2f} | {:.2f} | {:+.0%} | {:.2f} | {:.2f} | {:.2f} | {:.2f} |"


class Experts(nn.Module):
    """Sends each token to two of eight experts.

    With `has_capacity`, each expert picks a quarter of the tokens instead. Timed kernels compute nothing,
    so on the model GPU no shape may depend on a value.
    """

    def __init__(self, width, *, has_capacity):
        super().__init__()
        self.router, self._has_capacity = nn.Linear(width, 8), has_capacity
        layers = ((nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width)) for _ in range(8))
        self.experts = nn.ModuleList(nn.Sequential(*each) for each in layers)

    def forward(self, hidden):
        tokens = hidden.flatten(0, 1)
        scores, output = self.router(tokens).softmax(-1), torch.zeros_like(tokens)
        if self._has_capacity:
            chosen = scores.T.topk(len(tokens) // 4).indices
        else:
            best = scores.topk(2).indices
            chosen = [(best == number).any(-1).nonzero()[:, 0] for number in range(8)]
        for number, (expert, rows) in enumerate(zip(self.experts, chosen, strict=True)):
            weights = scores[:, number, None].index_select(0, rows)
            output.index_add_(0, rows, expert(tokens.index_select(0, rows)) * weights)
        return output.view_as(hidden)


class Transformer(nn.Module):
    def __init__(self, width, layers, vocabulary):
        super().__init__()
        import transformers.masking_utils

        # Timed kernels compute nothing, so on the model GPU the test for packed sequences would read noise.
        transformers.masking_utils.find_packed_sequence_indices = lambda *_: None
        config = transformers.LlamaConfig(
            hidden_size=width,
            intermediate_size=3 * width,
            num_hidden_layers=layers,
            num_attention_heads=width // 64,
            vocab_size=vocabulary,
            use_cache=False,
        )
        self.llama = transformers.LlamaForCausalLM(config)

    def forward(self, tokens):
        return self.llama(input_ids=tokens, labels=tokens).loss


class Mixture(Transformer):
    def __init__(self, width, layers, vocabulary):
        super().__init__(width, layers, vocabulary)
        for layer in self.llama.model.layers:
            layer.mlp = Experts(width, has_capacity=self.llama.device.type == "cuda")


class Gru(nn.Module):
    """Reads a sequence a token at a time. Its state is mostly a table of embeddings for each layer."""

    def __init__(self, width, layers, vocabulary):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(vocabulary, width) for _ in range(layers))
        self.cell = nn.GRUCell(width, width)

    def forward(self, tokens):
        state = None
        for inputs in sum(table(tokens.T) for table in self.tables):
            state = self.cell(inputs, state)
        return state.square().mean()


class Setting(NamedTuple):
    build: Callable[[int, int, int], nn.Module]
    width: int
    layers: int
    vocabulary: int
    batch: tuple[int, int]
    room_mib: tuple[int, int, int]
    """Each budget is this far above what the process holds between steps. Below zero, state is paged."""


BUDGETS = {"tight": {}, "no copies": {"techniques": ["recompute"]}, "paged": {}}
JOBS = {
    "cpu": {
        "transformer": Setting(Transformer, 256, 8, 2048, (2, 256), (60, 70, 0)),
        "mixture of experts": Setting(Mixture, 256, 3, 2048, (4, 256), (75, 85, 10)),
        "GRU": Setting(Gru, 64, 8, 16384, (64, 400), (65, 75, 10)),
    },
    "cuda": {
        "transformer": Setting(Transformer, 2048, 12, 32000, (2, 2048), (2400, 2800, -1000)),
        "mixture of experts": Setting(Mixture, 1024, 8, 32000, (4, 2048), (3600, 4000, 1500)),
        "GRU": Setting(Gru, 512, 8, 8192, (128, 250), (260, 290, 0)),
    },
}


class Job:
    """Trains a model with AdamW. Its process's clock stands still while other contenders take their turns."""

    def __init__(self, name, device):
        build, *sizes, shape, _ = JOBS[device.type][name]
        if device.type == "cuda":
            import model_gpu

            model_gpu.prepare_torch()
        torch.manual_seed(0)
        with device:
            self.model = build(*sizes).to(torch.bfloat16 if device.type == "cuda" else torch.float32)
            self._tokens = partial(torch.randint, sizes[-1], shape, device=device)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        for weight in self.model.parameters():
            weight.grad = torch.zeros_like(weight)
        self._optimizer.step()
        self._optimizer.zero_grad()
        torch.cuda.empty_cache()
        # The report would take the others' turns for a part of the step. The clock runs until the first
        # step has ended, as a budget times the host when it is entered.
        self._clock, self._idle_seconds, self._stopped_at = time.perf_counter, 0.0, 0.0
        time.perf_counter = lambda: (self._stopped_at or self._clock()) - self._idle_seconds

    def step(self):
        if self._stopped_at:
            self._idle_seconds, self._stopped_at = self._idle_seconds + self._clock() - self._stopped_at, 0.0
        loss = self.model(self._tokens())
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        loss = loss.detach().cpu()
        self._stopped_at = self._clock()
        return loss


def compare(name, device, budgets, steps):
    """Returns a row for each budget. Both figures are of the later half of the steps."""
    build, rows = partial(Job, name, device), {}
    with contextlib.ExitStack() as stack:
        contenders = {each: stack.enter_context(Contender(build, device)) for each in ("plain", *budgets)}
        room_mib = dict(zip(BUDGETS, JOBS[device.type][name].room_mib, strict=True))
        for budget in budgets:
            size_bytes = contenders[budget].held_bytes() + room_mib[budget] * MIB
            contenders[budget].enter_budget(size_bytes, **BUDGETS[budget], **HOST_LIMIT[device.type])
        take_turns(contenders, steps)
        plain_seconds = mean(times(contenders["plain"], -(steps // 2)))
        for budget in budgets:
            report = contenders[budget].report()
            measured = mean(times(contenders[budget], -(steps // 2))) / plain_seconds
            rows[budget] = {
                "budget_mib": report.budget_bytes // MIB,
                "paged_mib_per_step": report.page_read_bytes // steps // MIB,
                "plain_seconds": plain_seconds,
                "measured": measured,
                "estimated": report.slowdown,
                "error": report.slowdown / measured - 1,
                **{part: getattr(report, f"slowdown_from_{part}") for part in PARTS},
            }
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--jobs", nargs="+", choices=JOBS["cpu"], default=list(JOBS["cpu"]))
    parser.add_argument("--budgets", nargs="+", choices=BUDGETS, default=list(BUDGETS))
    parser.add_argument("--steps", type=int, default=10, help="of which the later half is timed")
    arguments, results = parser.parse_args(), {}
    device = arguments.device
    if is_simulated := device.type == "cuda" and "MODEL_GPU_COMPUTING" in os.environ:
        print("Simulated, on the model GPU.")
    print("| Job | Budget | MiB | Paged, MiB | Plain, s | Measured | Estimated | Error |", end=" ")
    print("Own work | Replays | Slices | Waits |")
    for name in arguments.jobs:
        results[name] = compare(name, device, arguments.budgets, arguments.steps)
        for budget, row in results[name].items():
            print(f"| {name} | {budget} |", _CELLS.format(*row.values()), flush=True)
    save(f"cost-{device.type}", {"is_simulated": is_simulated, "jobs": results})
    sys.exit(any(abs(row["error"]) > MOST_ERROR for rows in results.values() for row in rows.values()))


if __name__ == "__main__":
    main()
