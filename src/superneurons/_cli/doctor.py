"""`superneurons doctor` shows what this machine offers, and checks that the promises hold on it."""

import platform
from argparse import Namespace
from functools import partial

import torch

from superneurons import __version__
from superneurons._base.sizes import format_size
from superneurons._base.text import printable
from superneurons._budget import budget
from superneurons._cli import gpu_checks
from superneurons._cli.contest import Contender
from superneurons._cli.demo_model import DemoTrainee
from superneurons._run import monitor_of

_STEPS = 3


def _show(name: str, text: str) -> None:
    print(printable(f"{name:<9} {text}"), flush=True)


def main(arguments: Namespace) -> int:
    run = budget(device=arguments.device, spill_dir=arguments.spill_dir)
    monitor = monitor_of(run)
    device, where = monitor.device, monitor.device.torch_device
    name = torch.cuda.get_device_name(where) if where.type == "cuda" else f"{torch.get_num_threads()} threads"
    _show("versions", f"superneurons {__version__}, torch {torch.__version__}, {platform.platform()}")
    _show("device", f"{where}, {name}, room for a budget of {format_size(device.attainable_bytes())}")
    _show("allocator", device.allocator_name)
    _show("core", monitor.core_name)
    mover = device.make_mover(monitor.tiers)
    _show("paging", f"off: {mover}" if isinstance(mover, str) else "on")
    with run:
        monitor.measure_tiers()
    for tier in monitor.tiers:
        link = tier.link()
        write, read = format_size(link.write_bytes_per_second), format_size(link.read_bytes_per_second)
        _show(
            "tier",
            f"{tier.describe()}: writes {write}/s, reads {read}/s, up to {format_size(tier.limit_bytes)}",
        )
    for note in device.notes:
        _show("note", note)
    return 0 if (_test_gpu(where) if where.type == "cuda" else _self_test(where, arguments.spill_dir)) else 1


def _test_gpu(device: torch.device) -> bool:
    has_failed = False
    for name, verdict in gpu_checks.run_all(device):
        _show(name, verdict)
        has_failed |= verdict.startswith("FAILED")
    return not has_failed


def _self_test(device: torch.device, spill_dir: str | None) -> bool:
    build = partial(DemoTrainee, device, checkpointed=False)
    with Contender(build, device) as plain, Contender(build, device) as ours:
        held_bytes = ours.held_bytes()
        budget_bytes = held_bytes + (plain.step().peak_bytes - held_bytes) // 2
        ours.enter_budget(budget_bytes, spill_dir=spill_dir)
        for contender in (plain, ours):
            while len(contender.results) < _STEPS:
                contender.step()
        is_exact = plain.finish()[0] == ours.finish()[0]
    peak_bytes = ours.results[-1].peak_bytes
    _show(
        "bits",
        f"ok: the same as plain PyTorch's after {_STEPS} steps"
        if is_exact
        else "FAILED: they differ from plain PyTorch's",
    )
    _show(
        "budget",
        f"{'ok' if peak_bytes <= budget_bytes else 'FAILED'}: peak {format_size(peak_bytes)} of "
        f"{format_size(budget_bytes)}, where plain PyTorch took {format_size(plain.results[-1].peak_bytes)}",
    )
    return is_exact and peak_bytes <= budget_bytes
