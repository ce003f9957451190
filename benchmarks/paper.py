"""Measures the paper's experiments on the CPU, and writes docs/paper.md.

Figures are kept in docs/figures/paper.json, so naming some parts measures only those.
"""

import argparse
import contextlib
import json
import statistics
import sys
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from paper_networks import NETWORKS
from paper_page import write_page
from paper_trials import build, largest_within, our_largest_batch, trial
from turns import MIB, mean_ratio, setting, take_turns, times

from superneurons._cli.contest import Contender

DOCS = Path(__file__).parents[1] / "docs"
FIGURES = DOCS / "figures/paper.json"
GIB = 1024 * MIB
SMALL_BUDGET = 1536 * MIB
CPU = torch.device("cpu")


def _peak(network, batch, checkpointed):
    return trial(network, batch, checkpointed=checkpointed).peak_bytes


def widest():
    rows = {}
    for name in NETWORKS:
        peers = [
            largest_within(SMALL_BUDGET, partial(_peak, name, checkpointed=each), 1) for each in (False, True)
        ]
        rows[name] = [*peers, our_largest_batch(name, SMALL_BUDGET, max(peers[0], 4))]
    return rows


def deepest():
    peers = [
        largest_within(SMALL_BUDGET, partial(_peak, batch=2, checkpointed=each), 137, step=3)
        for each in (False, True)
    ]
    assert trial(2498, 2, SMALL_BUDGET).peak_bytes <= SMALL_BUDGET
    return [*peers, 2498]


def very_deep():
    sizes = {"plain PyTorch": None, "12 GiB": 12 * GIB, "2 GiB": 2 * GIB}
    runs = {name: trial(2498, 1, size, steps=2, momentum=0.9) for name, size in sizes.items()}
    assert all(runs[name].peak_bytes <= size for name, size in sizes.items() if size)
    rows = [
        [
            "ResNet-2500, batch 1",
            name,
            run.peak_bytes,
            run.digest == runs["plain PyTorch"].digest,
        ]
        for name, run in runs.items()
    ]
    run = trial(1919, 16, 12 * GIB, momentum=0.9)
    return [*rows, ["ResNet-1919, batch 16", "12 GiB", run.peak_bytes, None]]


def techniques():
    rows = {"plain PyTorch": trial("AlexNet", 200).peak_bytes}
    for name, chosen in {
        "offload": ["offload"],
        "offload and recompute": ["offload", "recompute"],
        "offload, recompute and page": None,
    }.items():
        ample = trial("AlexNet", 200, "auto", techniques=chosen)
        rows.setdefault("the pool, evicting nothing", ample.peak_bytes)
        rows[name] = trial("AlexNet", 200, ample.report.smallest_budget_bytes, techniques=chosen).peak_bytes
    floor = ample.report._prediction.floor
    return {"peaks": rows, "op": floor.op, "op_bytes": floor.op_bytes}


def traffic():
    rows = []
    for batch in (24, 48, 72):
        report = trial("AlexNet", batch, SMALL_BUDGET, techniques=["offload"], steps=2).report
        rows.append([batch, _bytes_saved("AlexNet", batch), report.offloaded_bytes // report.steps])
    return rows


def _bytes_saved(network, batch):
    """What eager offload copies in a step: each activation that autograd saves, once."""
    model, images, labels = build(network, batch)
    weights, saved = {weight.untyped_storage() for weight in model.parameters()}, set()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.add(tensor.untyped_storage()), print):
        F.cross_entropy(model(images), labels)
    return sum(storage.nbytes() for storage in saved - weights)


class Classifier:
    def __init__(self, network, batch, has_pool):
        if not has_pool:
            sys.modules["superneurons._backends.cpu.pooled"] = None
        self.model, self._images, self._labels = build(network, batch)

    def step(self):
        loss = F.cross_entropy(self.model(self._images), self._labels)
        loss.backward()
        return loss.detach()


def pool():
    ratios = {}
    for network, batch in (("AlexNet", 32), ("ResNet-50", 8), ("ResNet-152", 8)):
        with contextlib.ExitStack() as stack:
            pair = {
                has: stack.enter_context(Contender(partial(Classifier, network, batch, has), CPU))
                for has in (False, True)
            }
            for contender in pair.values():
                contender.enter_budget(8 * GIB)
            take_turns(pair, 7)
            ratios[network] = mean_ratio(times(pair[False], 2), times(pair[True], 2))
    return ratios


class Convolution:
    def __init__(self):
        self.model = torch.nn.Conv2d(64, 64, 3, padding=1)
        self._image, self._direction = torch.randn(2, 32, 64, 160, 160)

    def step(self):
        image = self._image.detach().requires_grad_()
        self.model(image).backward(self._direction)
        return image.grad[0, 0, 0, 0]


def workspaces():
    with contextlib.ExitStack() as stack:
        contenders = {
            spare: stack.enter_context(Contender(Convolution, CPU)) for spare in (540, 700, 900, 1300, 2000)
        }
        for spare, contender in contenders.items():
            contender.enter_budget(contender.held_bytes() + spare * MIB, exact=False, techniques=[])
        take_turns(contenders, 11)
        return [[spare, 32 / statistics.mean(times(contender, 6))] for spare, contender in contenders.items()]


PARTS = {part.__name__: part for part in (widest, deepest, very_deep, techniques, traffic, pool, workspaces)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS))
    for name in parser.parse_args().parts:
        print(name, flush=True)
        measured = {"setting": setting(), name: PARTS[name]()}
        FIGURES.write_text(json.dumps(json.loads(FIGURES.read_text()) | measured, indent=1) + "\n")
    write_page(DOCS / "paper.md", json.loads(FIGURES.read_text()))


if __name__ == "__main__":
    main()
