"""Real training runs of the paper's networks, each in a fresh process, and searches over them."""

import contextlib
import hashlib
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from paper_networks import NETWORKS, deep_resnet
from torch.utils.checkpoint import checkpoint

import superneurons
from superneurons._backends import host_memory

INTERPRETER_BYTES = 450 << 20
"""About the most that stays resident when everything else is paged."""


@dataclass(frozen=True)
class Trial:
    peak_bytes: int
    """The kernel's."""
    digest: str
    report: superneurons.Report | None


def build(network, batch):
    """`network` is a name, or the depth of a ResNet."""
    make, side = NETWORKS.get(network) or (partial(deep_resnet, network), 224)
    torch.manual_seed(0)
    return make(), torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))


def _train(network, batch, size=None, steps=1, checkpointed=False, momentum=0.0, **options):
    with superneurons.budget(size, device="cpu", **options) if size else contextlib.nullcontext() as run:
        model, images, labels = build(network, batch)
        for block in model[:-1] if checkpointed else ():
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=momentum)
        for _ in range(steps):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
        assert loss.isfinite()
        assert next(model.parameters()).grad.isfinite().all()
        digest = hashlib.sha256()
        for tensor in model.state_dict().values() if momentum else ():
            digest.update(tensor.numpy())
    return Trial(host_memory.lifetime_peak_bytes(), digest.hexdigest(), run and run.report())


def trial(network, batch, size=None, **options):
    """Builds the network inside the budget, if there is one, and trains it with SGD."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        result = executor.submit(_train, network, batch, size, **options).result()
    print(f"  {network}, batch {batch}, {size}, {options}: {result.peak_bytes >> 20} MiB", flush=True)
    return result


def largest_within(budget_bytes, peak_at, first, step=1):
    """The largest of first, first + step, … whose peak fits, to within 4%. The peak is nearly linear."""
    fits, fails, peaks, size = 0, math.inf, {}, first
    while True:
        peaks[size] = peak_at(size)
        fits, fails = (size, fails) if peaks[size] <= budget_bytes else (fits, size)
        if fails - fits <= max(step, 0.04 * fits) or fails == first:
            return fits
        slope = (peaks[size] - peaks[first]) / (size - first) if size > first else 0
        guess = min(size + (budget_bytes - peaks[size]) / slope, 16 * size) if slope > 0 else 4 * size
        least = max(step, int(0.04 * fits) // step * step)
        size = min(max(first + int(guess - first) // step * step, fits + least), fails - step)


def our_largest_batch(network, budget_bytes, batch):
    """Grows a batch that trains by what its own report predicts will fit. So this is a lower bound."""
    fits, fails = 0, math.inf
    while 1.04 * fits < batch < fails:
        try:
            result = trial(network, batch, budget_bytes)
        except superneurons.BudgetError:
            result = None
        if result and result.peak_bytes <= budget_bytes:
            floor = result.report._prediction.floor
            # The floor also allows for an optimizer's temporaries, which aren't alive beside that op.
            fixed_bytes = min(floor.budget_bytes - floor.op_bytes, INTERPRETER_BYTES)
            fits, batch = batch, min(batch * (budget_bytes - fixed_bytes) // floor.op_bytes, 8 * batch)
        else:
            fails, batch = batch, int(0.93 * batch)
    return fits
