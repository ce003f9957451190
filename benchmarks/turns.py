"""What the benchmarks share: stepping contenders in turn, ratios, and saving results."""

import json
import platform
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import superneurons
from superneurons._cli.contest import Contender, Trainee

MIB = 1 << 20
RESULTS = Path(__file__).parents[1] / "results"


class EnteredEachStep:
    """A trainee that enters its budget anew for each step, so that its time includes entering and leaving."""

    def __init__(self, build: Callable[[], Trainee], size_bytes: int, **options: object) -> None:
        self._trainee = build()
        self._run = superneurons.budget(f"{size_bytes}B", **options)
        self.model = self._trainee.model

    def step(self) -> torch.Tensor:
        with self._run:
            return self._trainee.step()


def take_turns(contenders: dict[str, Contender], steps: int) -> None:
    """Each round starts with another contender, so that none always follows the same one."""
    order = list(contenders.values())
    for step in range(steps):
        for contender in order[step % len(order) :] + order[: step % len(order)]:
            if len(contender.results) <= step:
                contender.step()


def times(contender: Contender, warm_up: int) -> list[float]:
    return [result.seconds for result in contender.results[warm_up:]]


def mean_ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.mean(ours) / statistics.mean(theirs)


def describe_ratio(ours: list[float], theirs: list[float]) -> str:
    """Gives the ratio of the means, and from six rounds on its 95% interval, by resampling the rounds."""
    text = f"{mean_ratio(ours, theirs):.2f}"
    if len(ours) < 6 or ours == theirs:
        return text
    sums = np.random.default_rng(0).choice(np.array([ours, theirs]).T, (2000, len(ours))).sum(axis=1)
    return "{} ({:.2f} to {:.2f})".format(text, *np.quantile(sums[:, 0] / sums[:, 1], [0.025, 0.975]))


def setting(device: torch.device | None = None) -> dict[str, str]:
    is_cuda = device is not None and device.type == "cuda"
    hardware = torch.cuda.get_device_name(device) if is_cuda else f"{torch.get_num_threads()} CPU threads"
    return {"hardware": hardware, "torch": torch.__version__, "python": platform.python_version()}


def save(name: str, results: object, device: torch.device | None = None) -> None:
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(
        json.dumps({**setting(device), "results": results}, indent=1) + "\n"
    )


def load(name: str, device: torch.device) -> dict:
    """What `save` last wrote, if that was in the same setting."""
    path = RESULTS / f"{name}.json"
    saved = json.loads(path.read_text()) if path.exists() else {}
    return saved["results"] if setting(device).items() <= saved.items() else {}
