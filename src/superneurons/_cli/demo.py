"""`superneurons demo` trains with plain PyTorch, with checkpointing and inside a budget, side by side."""

import statistics
import time
from argparse import Namespace
from contextlib import ExitStack
from functools import partial

from superneurons._backends.selection import open_device
from superneurons._base.sizes import format_size, parse_size
from superneurons._cli import demo_model
from superneurons._cli.contest import Contender
from superneurons._report import tables

_DEFAULT_STEPS = 20
_DEFAULT_SECONDS = 60
_PLAIN, _CHECKPOINTING, _BUDGET = "plain PyTorch", "checkpointing", "superneurons"


def main(arguments: Namespace) -> int:
    """Runs the demo. Its exit status is 1 if the budget was exceeded or the weights differ."""
    budget_text, steps = arguments.budget, arguments.steps
    backend = open_device(arguments.device)
    device = backend.torch_device
    budget_bytes = None
    if budget_text is not None:
        is_auto = budget_text.strip().lower() == "auto"
        budget_bytes = (
            backend.attainable_bytes()
            if is_auto
            else parse_size(budget_text, "--budget", backend.total_bytes)
        )
    print(
        f"Training a byte-level transformer ({demo_model.LAYERS} layers, {demo_model.batch_size(device)} × "
        f"{demo_model.CONTEXT} bytes a step) on Python's standard library, on {device}.\n"
        "Three processes take turns.",
        flush=True,
    )

    with ExitStack() as stack:
        contenders = {
            name: stack.enter_context(
                Contender(partial(demo_model.DemoTrainee, device, name == _CHECKPOINTING), device)
            )
            for name in (_PLAIN, _CHECKPOINTING, _BUDGET)
        }
        held_bytes = max(contender.held_bytes() for contender in contenders.values())
        step_bytes = contenders[_PLAIN].step().peak_bytes - held_bytes
        budget_bytes = budget_bytes or held_bytes + step_bytes // 3
        print(
            f"Each holds {format_size(held_bytes)} at rest, and a plain step adds {format_size(step_bytes)}. "
            f"The budget is {format_size(budget_bytes)}.\n",
            flush=True,
        )
        contenders[_BUDGET].enter_budget(budget_bytes)
        _train(contenders, steps)
        endings = {name: contender.finish() for name, contender in contenders.items()}

    identical = {name: digest == endings[_PLAIN][0] for name, (digest, _) in endings.items()}
    print(f"\n{_comparison(contenders, identical)}\n\n{endings[_BUDGET][1]}")
    print(f'\nTry it on your own loop: with superneurons.budget("{format_size(budget_bytes)}"): ...')
    return 0 if identical[_BUDGET] and contenders[_BUDGET].results[-1].peak_bytes <= budget_bytes else 1


def _train(contenders: dict[str, Contender], steps: int | None) -> None:
    deadline = time.monotonic() + _DEFAULT_SECONDS
    print("step   loss" + "".join(f"{name:>16}" for name in contenders))
    for step in range(steps or _DEFAULT_STEPS):
        if steps is None and time.monotonic() > deadline:
            break
        results = [each.results[step] if each.results[step:] else each.step() for each in contenders.values()]
        times = "".join(f"{result.seconds:>14.2f} s" for result in results)
        print(f"{step + 1:>4} {results[-1].loss:>6.3f}{times}", flush=True)


def _comparison(contenders: dict[str, Contender], identical: dict[str, bool]) -> str:
    rows = [("", "peak", "step time", "vs plain", "loss", "weights")]
    for name, contender in contenders.items():
        results, plain = contender.results, contenders[_PLAIN].results
        ratios = [ours.seconds / theirs.seconds for ours, theirs in zip(results, plain, strict=True)]
        row = (
            name,
            format_size(results[-1].peak_bytes),
            f"{statistics.median(result.seconds for result in results):.2f} s",
            f"{statistics.median(ratios):.2f}×",
            f"{results[-1].loss:.6f}",
            "" if name == _PLAIN else "identical" if identical[name] else "different",
        )
        rows.append(row)
    return tables.columns(rows)
