"""What the benchmarks share: stepping contenders in turn, ratios, and saving results."""

import json
import platform
import statistics
from pathlib import Path

import torch

from superneurons._cli.contest import Contender

MIB = 1 << 20
RESULTS = Path(__file__).parents[1] / "results"


def take_turns(contenders: dict[str, Contender], steps: int) -> None:
    """Each round starts with another contender, so that none always follows the same one."""
    order = list(contenders.values())
    for step in range(steps):
        for contender in order[step % len(order) :] + order[: step % len(order)]:
            if len(contender.results) <= step:
                contender.step()


def times(contender: Contender, warm_up: int) -> list[float]:
    return [result.seconds for result in contender.results[warm_up:]]


def median_ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(left / right for left, right in zip(ours, theirs, strict=True))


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
