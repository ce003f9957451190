"""Tries each mechanism that a GPU could break, in small programs that run with a budget and without."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from superneurons._base.sizes import MIB, format_size
from superneurons._budget import budget
from superneurons._report.report import Report

_WIDTH, _STEPS = 256, 4
_SPARE_BYTES = 120 * MIB
"""Each program needs over twice this much without a budget."""


class Check(NamedTuple):
    name: str
    program: Callable[[], list[Tensor]]
    techniques: Sequence[str]


def _train(model: nn.Module, shape: tuple[int, ...], after: Callable[[], object] = tuple) -> list[Tensor]:
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for _ in range(_STEPS):
        model(torch.randn(shape)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        after()
    return list(model.state_dict().values())


def _layers() -> nn.Module:
    layers = [(nn.Linear(_WIDTH, _WIDTH), nn.GELU(), nn.Dropout(0.1), nn.Tanh()) for _ in range(24)]
    return nn.Sequential(*(part for layer in layers for part in layer))


def _dense() -> list[Tensor]:
    return _train(_layers(), (4096, _WIDTH))


def _convolutions() -> list[Tensor]:
    layers = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(32)]
    return _train(nn.Sequential(*(part for layer in layers for part in layer)), (32, 8, 64, 64))


class _Attention(nn.Linear):
    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = super().forward(hidden).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, dropout_p=0.1, is_causal=True)
        return hidden + mixed.transpose(1, 2).flatten(2)


def _attention() -> list[Tensor]:
    """Trains attention on sequences of one tile, as backward adds the tiles of longer ones in any order."""
    return _train(nn.Sequential(*(_Attention(_WIDTH, 3 * _WIDTH) for _ in range(16))), (48, 64, _WIDTH))


def _large_weights() -> list[Tensor]:
    """Trains a stack of large layers, whose last weight is written on a side stream too."""
    model, side = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24))), torch.cuda.Stream()

    def decay() -> None:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side), torch.no_grad():
            model[-1].get_parameter("weight").mul_(0.9)
        torch.cuda.current_stream().wait_stream(side)

    return _train(model, (8, 1024), decay)


def _graph() -> list[Tensor]:
    total, graph = torch.ones(MIB), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total.add_(total.sin())
    torch.cuda.synchronize()
    return [*_train(_layers(), (4096, _WIDTH), graph.replay), total]


def _compiled() -> list[Tensor]:
    blocks = [nn.Sequential(nn.Linear(1024, 1024, bias=False), nn.GELU()) for _ in range(24)]
    for block in blocks:
        block.compile()
    return _train(nn.Sequential(nn.Linear(8, 1024), *blocks), (512, 8))


CHECKS = (
    Check("offload", _dense, ["offload"]),
    Check("replay", _dense, ["recompute"]),
    Check("cuDNN", _convolutions, ["offload", "recompute"]),
    Check("attention", _attention, ["recompute"]),
    Check("state", _large_weights, ["page"]),
    Check("graph", _graph, ["offload", "recompute"]),
    Check("compile", _compiled, ["offload", "page"]),
)


def run_all(device: torch.device) -> Iterator[tuple[str, str]]:
    """Yields each check's name and its verdict, which begins with "ok", "skipped" or "FAILED"."""
    with (
        torch.cuda.device(device),
        torch.backends.cudnn.flags(torch.backends.cudnn.enabled, deterministic=True),
    ):
        for check in CHECKS:
            with warnings.catch_warnings(action="ignore"):  # The report has those of a budget.
                verdict = _verdict(check, device)
            yield check.name, verdict


def _verdict(check: Check, device: torch.device) -> str:
    try:
        expected = _bits(_run(check, device))
    except Exception as error:
        return f"skipped: plain PyTorch can't run it. {_in_a_line(error)}"
    try:
        return _verdict_in_budget(check, device, expected)
    except Exception as error:
        return f"FAILED: {_in_a_line(error)}"


def _verdict_in_budget(check: Check, device: torch.device, expected: list[Tensor]) -> str:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    budget_bytes = torch.cuda.memory_reserved() + _SPARE_BYTES
    try:
        run = budget(budget_bytes, device=device, techniques=check.techniques)
    except ValueError as error:
        return f"skipped: {error}"
    with run:
        results = _run(check, device)
    peak_bytes, moved = torch.cuda.max_memory_reserved(), _moved(run.report())
    if peak_bytes > budget_bytes:
        return f"FAILED: the peak was {format_size(peak_bytes)} of {format_size(budget_bytes)}"
    if not all(map(torch.equal, expected, _bits(results))):
        if not all(map(torch.equal, expected, _bits(_run(check, device)))):
            return "skipped: plain PyTorch doesn't repeat its own bits"
        return f"FAILED: other bits than plain PyTorch's, with {moved}"
    return (
        f"ok: the same bits, with {moved}" if moved else "FAILED: nothing was evicted, so nothing was tried"
    )


def _run(check: Check, device: torch.device) -> list[Tensor]:
    torch.manual_seed(0)
    with device:
        return check.program()


def _bits(results: list[Tensor]) -> list[Tensor]:
    return [each.flatten().cpu().view(torch.uint8) for each in results]


def _moved(report: Report) -> str:
    amounts = {
        f"{format_size(report.offloaded_bytes)} offloaded": report.offloaded_bytes,
        f"{report.recomputed_ops} ops replayed": report.recomputed_ops,
        f"{format_size(report.page_read_bytes)} paged in": report.page_read_bytes,
    }
    return ", ".join(text for text, amount in amounts.items() if amount)


def _in_a_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
