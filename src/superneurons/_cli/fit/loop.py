"""Follows a training loop from outside: times its whole steps, and measures the size of its batches.

A whole step runs from one update to the next, so it has every accumulated backward pass, and whatever else
the loop does, such as loading data or generating text.
"""

import time
import warnings
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import NamedTuple

import torch

from superneurons._base import torch_private as private
from superneurons._base.heap import instances_of
from superneurons._cli.fit.records import MAX_PASSES_PER_UPDATE, Timing

_WARM_UP_PASSES = 2
"""The first backward pass is recorded and the second planned, so neither is timed."""
_TIMED_PASSES = 4


class _Mark(NamedTuple):
    passes: int
    seconds: float


class StepTimer:
    """Times whole steps, and says when enough have run: after exactly `passes` backward passes, if given."""

    def __init__(self, passes: int | None, clock: Callable[[], float] = time.perf_counter) -> None:
        self._limit = passes
        self._clock = clock
        self._passes: list[_Mark] = []
        self._updates: list[_Mark] = []
        self._first_optimizer = 0
        """A loop may have several optimizers, so only the first to step is counted. This is its `id`."""
        self._has_optimizer: bool | None = None

    def on_pass(self) -> bool:
        """Notes the end of a backward pass, and returns whether enough has run."""
        self._passes.append(_Mark(count := len(self._passes) + 1, self._clock()))
        if self._limit is not None:
            return count >= self._limit
        if count == _WARM_UP_PASSES + _TIMED_PASSES and not self._finds_optimizer():
            return True
        return count - (self._updates[-1].passes if self._updates else 0) > MAX_PASSES_PER_UPDATE

    def on_update(self, optimizer: object) -> bool:
        """Notes an optimizer's step, and returns whether enough has run."""
        count = len(self._passes)
        # An optimizer that wraps or extends another reports each update twice.
        if count == (self._updates[-1].passes if self._updates else 0):
            return False
        self._first_optimizer = self._first_optimizer or id(optimizer)
        if id(optimizer) != self._first_optimizer:
            return False
        self._updates.append(_Mark(count, self._clock()))
        warm = _after_warm_up(self._updates)
        return self._limit is None and bool(warm) and count - warm[0].passes >= _TIMED_PASSES

    def _finds_optimizer(self) -> bool:
        if self._has_optimizer is None:
            self._has_optimizer = bool(self._updates or instances_of(torch.optim.Optimizer))
        return self._has_optimizer

    def timing(self) -> Timing:
        # A loop with no optimizer updates its weights by hand, if at all, between two backward passes.
        marks = self._updates if self._finds_optimizer() else self._passes
        warm = _after_warm_up(marks)
        timed = warm if len(warm) > 1 else marks
        steps = list(pairwise(timed))
        return Timing(
            passes=len(self._passes),
            updates=len(self._updates),
            has_optimizer=self._finds_optimizer(),
            passes_per_step=(timed[-1].passes - timed[0].passes) / len(steps) if steps else 1,
            step_seconds=(timed[-1].seconds - timed[0].seconds) / len(steps) if steps else None,
            is_warm=len(warm) > 1,
        )


def _after_warm_up(marks: list[_Mark]) -> list[_Mark]:
    return [mark for mark in marks if mark.passes >= _WARM_UP_PASSES]


class SizeMeter:
    """Notices whether batches differ in size, from the tensors that modules take and return."""

    def __init__(self) -> None:
        self._elements = 0
        self._sizes: list[int] = []

    def install(self) -> None:
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
        torch.nn.modules.module.register_module_forward_hook(self._on_forward)

    def _on_forward(self, module: torch.nn.Module, inputs: tuple[object, ...], output: object) -> None:
        # The compiler traces this too, and would compile again whenever the count changed.
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        outputs = (
            output.values() if isinstance(output, Mapping) else output if type(output) is tuple else [output]
        )
        self._elements += sum(each.numel() for each in (*inputs, *outputs) if isinstance(each, torch.Tensor))

    def on_pass(self) -> None:
        self._sizes.append(self._elements)
        self._elements = 0

    def size_ratio(self) -> float:
        """Returns the size of the largest forward pass over that of the smallest."""
        sizes = [size for size in self._sizes if size]
        return max(sizes) / min(sizes) if sizes else 1.0


private.never_compile(SizeMeter._on_forward)
