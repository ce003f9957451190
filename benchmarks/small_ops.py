"""Jobs whose memory is thousands of small tensors, on one thread, beside checkpointing by chunks of time."""

import argparse
import contextlib
import math
import random
from functools import partial
from statistics import mean

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from turns import MIB, save, take_turns, times

from superneurons._cli.contest import Contender

EARLY_STEPS = 3
CPU = torch.device("cpu")


class Unrolled:
    """Trains a state that is advanced once for each of many inputs."""

    def __init__(self, length, *, in_chunks=False, varies=False):
        torch.set_num_threads(1)
        torch.manual_seed(0)
        self.model, self._inputs, self._start = self.build(length)
        self._optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)
        self._in_chunks, self._lengths = in_chunks, random.Random(0) if varies else None
        self._longest = length

    def _run(self, inputs, state):
        for each in inputs:
            state = self.advance(each, state)
        return state

    def step(self):
        length = self._lengths.randint(self._longest // 2, self._longest) if self._lengths else self._longest
        state, inputs = self._start, self._inputs[:length]
        if self._in_chunks:
            for chunk in inputs.split(math.isqrt(length)):
                state = checkpoint(self._run, chunk, state, use_reentrant=False)
        else:
            state = self._run(inputs, state)
        loss = state.square().mean()
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()


class Gru(Unrolled):
    def build(self, length):
        return nn.GRUCell(64, 64), torch.randn(length, 32, 64), torch.zeros(32, 64)

    def advance(self, inputs, state):
        return self.model(inputs, state)


class Rk4(Unrolled):
    """Solves a neural ODE. Forward has 34 ops for each interval, and the largest result has 24 KiB."""

    def build(self, length):
        field = nn.Sequential(
            nn.Linear(32, 96), nn.Tanh(), nn.Linear(96, 96), nn.Softplus(), nn.Linear(96, 32)
        )
        return field, torch.full((length,), 1 / length), torch.randn(64, 32)

    def advance(self, interval, state):
        k1 = self.model(state)
        k2 = self.model(state + interval * k1 / 2)
        k3 = self.model(state + interval * k2 / 2)
        k4 = self.model(state + interval * k3)
        return state + interval * (k1 + 2 * (k2 + k3) + k4) / 6


JOBS = {"gru": (Gru, 2000), "rk4": (Rk4, 600)}
BUDGETS = {
    "ample": (None, {}),
    "half": (1 / 2, {}),
    "half, no copies": (1 / 2, {"techniques": ["recompute"]}),
}
"""Each has its share of plain PyTorch's step memory, and its options."""


def measure(job, times_longer, steps, varies, budgets):
    trainee, length = JOBS[job]
    build = partial(trainee, length * times_longer, varies=varies)
    with contextlib.ExitStack() as stack:
        builds = {"plain": build, "chunks": partial(build, in_chunks=True)} | dict.fromkeys(budgets, build)
        contenders = {name: stack.enter_context(Contender(each, CPU)) for name, each in builds.items()}
        held = {name: each.held_bytes() for name, each in contenders.items()}
        plain = contenders["plain"]
        step_bytes = plain.step().peak_bytes - held["plain"]
        for name in budgets:
            share, options = BUDGETS[name]
            contenders[name].enter_budget(
                held[name] + int(step_bytes * share) if share else 12 << 30, **options
            )
        take_turns(contenders, EARLY_STEPS + steps)
        plain_seconds, (digest, _) = mean(times(plain, EARLY_STEPS)), plain.finish()
        return {
            name: {
                "seconds": round(mean(times(each, EARLY_STEPS)), 3),
                "over_plain": round(mean(times(each, EARLY_STEPS)) / plain_seconds, 2),
                "slowest_over_plain": round(max(times(each, 0)) / plain_seconds, 2),
                "all_seconds": round(sum(times(each, 0)), 1),
                "step_mib": (each.results[-1].peak_bytes - held[name]) // MIB,
                "same_bits": each is plain or each.finish()[0] == digest,
            }
            for name, each in contenders.items()
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--budgets", nargs="+", choices=BUDGETS, default=list(BUDGETS))
    parser.add_argument("--times-longer", type=int, default=1)
    parser.add_argument("--varying", action="store_true", help="take another length in each step")
    parser.add_argument("--steps", type=int, default=17, help="settled steps")
    arguments, results = parser.parse_args(), {}
    for job in arguments.jobs:
        results[job] = measure(
            job, arguments.times_longer, arguments.steps, arguments.varying, arguments.budgets
        )
        for name, row in results[job].items():
            print(f"{job}, {name:<16}", row, flush=True)
    save("small_ops", results)


if __name__ == "__main__":
    main()
