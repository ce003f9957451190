"""Models whose training state is larger than the budget, against their compute time and the disk's."""

import argparse
import contextlib
import statistics
from functools import partial

import torch
import transformers
from turns import MIB, mean_ratio, save, take_turns, times

import superneurons
from superneurons._cli.contest import Contender
from superneurons._run import monitor_of

WARM_UP = 3
CPU = torch.device("cpu")


class Llama:
    """It builds its model in its first step, and so inside the budget."""

    STATE_COPIES = 4
    """Weights, gradients and AdamW's two moments."""

    def __init__(self, layers, width, mlp_width, vocabulary, batch):
        self.weight_bytes = 4 * width * (layers * (4 * width + 3 * mlp_width) + 2 * vocabulary)
        self._config = transformers.LlamaConfig(
            num_hidden_layers=layers,
            hidden_size=width,
            intermediate_size=mlp_width,
            num_attention_heads=width // 64,
            vocab_size=vocabulary,
            use_cache=False,
        )
        self._build, self._batch, self.model = transformers.LlamaForCausalLM, batch, None

    def step(self):
        if self.model is None:
            torch.manual_seed(0)
            self.model = self._build(self._config)
            self._optimizer = torch.optim.AdamW(self.model.parameters(), foreach=True)
        tokens = torch.randint(self._config.vocab_size, self._batch)
        loss = self.model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()


class SmallWeights:
    """Its weights are so small that the cost for each one counts, and not the cost for each byte."""

    STATE_COPIES = 2
    """Weights and gradients."""

    def __init__(self, layers, width):
        self.weight_bytes = 4 * layers * width**2
        self._layers, self._width, self.model = layers, width, None

    def step(self):
        if self.model is None:
            torch.manual_seed(0)
            layers = [torch.nn.Linear(self._width, self._width, bias=False) for _ in range(self._layers)]
            self.model = torch.nn.ModuleList(layers)
            self._optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)
        hidden = torch.randn(8, self._width)
        for layer in self.model:
            hidden = hidden.add(layer(hidden), alpha=0.01)
        loss = hidden.square().mean()
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()


CASES = {
    "265M, 128 tokens": (partial(Llama, 16, 1024, 2816, 29000, (1, 128)), 1024 * MIB),
    "55M, 4096 tokens": (partial(Llama, 16, 512, 1408, 4096, (16, 256)), 1024 * MIB),
    "3000 weights of 64 KiB": (partial(SmallWeights, 3000, 128), 640 * MIB),
}
"""Each case's trainee and budget."""


def fewest_bytes(trainee, room_bytes):
    """Written and read in a step, if activations took no room.

    Weights and the optimizer's state change in each step, and gradients are made before any is used: all of
    them are alive at the end of backward, and all but the room must have been written and be read.
    Weights beyond the room are also read for forward and for backward.
    """
    weight_bytes = trainee.weight_bytes
    state_bytes = max(trainee.STATE_COPIES * weight_bytes - room_bytes, 0)
    return state_bytes, state_bytes + 2 * max(weight_bytes - room_bytes, 0)


def disk_link():
    with superneurons.budget(device="cpu") as run:
        for _ in range(4):
            monitor_of(run).measure_tiers()
    return monitor_of(run).tiers[0].link()


def measure(case, steps):
    build, budget_bytes = CASES[case]
    with contextlib.ExitStack() as stack:
        contenders = {
            name: stack.enter_context(Contender(build, CPU)) for name in ("plain", "ample", "paged")
        }
        paged = contenders["paged"]
        fewest = fewest_bytes(build(), budget_bytes - paged.held_bytes())
        contenders["ample"].enter_budget(12 << 30)
        paged.enter_budget(budget_bytes)
        take_turns(contenders, WARM_UP)
        before, disk_seconds = paged.report(), []
        for step in range(steps):
            take_turns(contenders, WARM_UP + step + 1)
            link = disk_link()
            disk_seconds.append(link.write_seconds(fewest[0]) + link.read_seconds(fewest[1]))
        (digest, report), seconds = (
            paged.finish(),
            {name: times(each, WARM_UP) for name, each in contenders.items()},
        )
        return {
            "peak_mib": {name: each.results[-1].peak_bytes // MIB for name, each in contenders.items()},
            "same_bits": digest == contenders["plain"].finish()[0],
            "seconds": {
                name: statistics.mean(each) for name, each in (seconds | {"disk": disk_seconds}).items()
            },
            "fewest_mib": [size // MIB for size in fewest],
            "paged_mib": [
                (report.page_written_bytes - before.page_written_bytes) // steps // MIB,
                (report.page_read_bytes - before.page_read_bytes) // steps // MIB,
            ],
            "over_ample": mean_ratio(seconds["paged"], seconds["ample"]),
            "over_bound": mean_ratio(seconds["paged"], list(map(max, seconds["ample"], disk_seconds))),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=3)
    arguments, results = parser.parse_args(), {}
    for case in arguments.cases:
        results[case] = measure(case, arguments.steps)
        print(case, results[case], flush=True)
    save("paging", results)


if __name__ == "__main__":
    main()
