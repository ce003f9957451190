"""Gives each convolution the fastest algorithm whose workspace fits just then, if `exact=False`."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from superneurons._backends.base import Device
from superneurons._base.lru import LruCache
from superneurons._base.places import current_place
from superneurons._base.tally import Substitution, Tally
from superneurons._memory.store import Store
from superneurons._ops.costs import OpCost
from superneurons._ops.op import Arguments, Op
from superneurons._variants import convolution_algorithms as algorithms

_DEFAULT = "default"
_MAX_RETIMED_SLOWDOWN = 2
"""An algorithm that is this many times slower than the best isn't timed again."""
_MAX_SHAPES = 1024

Choice = tuple[Op, OpCost]


class Convolutions:
    """Chooses algorithms. It measures them as the step runs them, so it takes no extra work or memory."""

    def __init__(self, device: Device, tally: Tally, store: Store) -> None:
        self._device = device
        self._tally = tally
        self._store = store
        self._candidates = LruCache[dict[str, Choice]](_MAX_SHAPES)

    def choices(self, op: Op, args: Arguments, cost: OpCost) -> list[tuple[str, Choice]]:
        """Lists the best algorithm, and then leaner ones in case its workspace was underestimated."""
        candidates = self._candidates.get(cost, _list_candidates, op, args, cost)
        # Tensors come first: a workspace gets what is free, and what the plan has no use for.
        room_bytes = self._device.free_bytes() + sum(item.size_bytes for item in self._store.leaving())
        peaks = {name: each.peak_bytes for name, (_, each) in candidates.items()}
        fitting = [name for name in candidates if peaks[name] <= room_bytes]
        # Of the ways to slice, only the coarsest that fits is worth trying.
        sliced = [name for name in fitting if "slices" in name]
        fitting = [name for name in fitting if name not in sliced[0 if _DEFAULT in fitting else 1 :]]
        best = _fastest(
            {name: candidates[name][1] for name in fitting} or {min(peaks, key=peaks.__getitem__): cost}
        )
        leaner = sorted(
            (name for name in peaks if peaks[name] < peaks[best]), key=peaks.__getitem__, reverse=True
        )
        return [(name, candidates[name]) for name in (best, *leaner)]

    def count(self, name: str, op: Op, args: Arguments) -> None:
        if name != _DEFAULT:
            shape = " × ".join(map(str, args[op.positions["input"]].shape))
            self._tally.substitutions[Substitution(current_place().module, op.name, shape, name)] += 1


def _fastest(costs: dict[str, OpCost]) -> str:
    """Picks one that still has to be timed, or else the fastest. A first run's time includes compiling."""
    best_seconds = min((cost.seconds for cost in costs.values() if cost.timings), default=0)
    for name, cost in costs.items():
        if not cost.runs or (cost.runs < 2 and cost.seconds < _MAX_RETIMED_SLOWDOWN * best_seconds):
            return name
    return min(costs, key=lambda name: costs[name].seconds)


def _list_candidates(op: Op, args: Arguments, cost: OpCost) -> dict[str, Choice]:
    candidates = {_DEFAULT: (op, cost)}
    image, weight = args[op.positions["input"]], args[op.positions["weight"]]
    workspace_bytes = cost.workspace_bytes

    def add(name: str, algorithm: Callable[..., object], its_workspace_bytes: float) -> None:
        variant = copy.copy(op)
        variant.kernel = partial(algorithm, op)
        peak_bytes = cost.output_bytes + int(its_workspace_bytes)
        candidates[name] = (variant, replace(cost, peak_bytes=peak_bytes, runs=0, timings=0))

    if image.dim() in algorithms.CHANNELS_LAST and image.is_contiguous() and weight.is_contiguous():
        add("channels last", algorithms.channels_last, workspace_bytes + image.nbytes)
    # It unfolds the input into one column for each position of the kernel.
    add("no library", algorithms.without_library, workspace_bytes * weight[0, 0].numel())
    count = 2
    while count < 2 * len(image):
        slices = min(count, len(image))
        algorithm = partial(algorithms.in_slices, slices)
        add(f"{slices} slices", algorithm, cost.peak_bytes / slices + weight.nbytes)
        count *= 2
    return candidates
