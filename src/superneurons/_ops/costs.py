"""Estimates each op's time and memory, by the shapes that it runs at."""

import math
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from itertools import zip_longest
from statistics import median
from typing import Any, Literal

import torch
from torch import Tensor

from superneurons._base.lru import LruCache
from superneurons._ops import allowlist
from superneurons._ops.op import Arguments, Keywords, Op, tensors_in

_MAX_SIGNATURES = 8192
_TELLING_SECONDS = 20e-6
"""An op that is guessed to be shorter is timed too roughly to correct other guesses by."""
_SIZE_NAMES = ("size", "input_sizes", "input_size")
TIMED_RUNS = 3
"""An op that is being recorded has to be measured until so many of its runs have been timed."""


@dataclass(slots=True, eq=False)
class OpCost:
    """Holds an op's time and memory at one set of shapes. They are guessed at first, and then measured."""

    seconds: float
    output_bytes: int
    peak_bytes: int
    """This counts the outputs and the workspace together."""
    runs: int = 0
    timed_runs: int = 0
    timings: int = 0
    """This counts the times received, which on a GPU lag behind `timed_runs`."""
    repeats_under: object = None
    """Fused attention has been seen to repeat its bits under these settings."""
    guess_seconds: float = 0.0
    is_arithmetic: bool = False
    """It says whether arithmetic sets its time, and not the speed of memory."""

    @property
    def workspace_bytes(self) -> int:
        return max(self.peak_bytes - self.output_bytes, 0)

    def add_timing(self, seconds: float) -> None:
        # A first run often compiles a kernel, so the second replaces it.
        self.seconds = seconds if self.timings < 2 else self.seconds + (seconds - self.seconds) / 4
        self.timings += 1


def correct_guesses(costs: Collection[OpCost]) -> None:
    """Scales the guesses of ops that have no timing by how those of the timed ones turned out.

    A GPU's op isn't timed if it had to wait for memory, and the largest ops do so most often.
    """
    for is_arithmetic in (False, True):
        alike = [each for each in costs if each.guess_seconds and each.is_arithmetic is is_arithmetic]
        telling = [each for each in alike if each.timings and each.guess_seconds >= _TELLING_SECONDS]
        factor = median(each.seconds / each.guess_seconds for each in telling) if telling else 1
        for cost in alike:
            if not cost.timings:
                cost.seconds = factor * cost.guess_seconds


class CostTable:
    def __init__(self, guess_bytes_per_second: float, *, times_drift: bool = False) -> None:
        self._times_drift = times_drift
        """It says whether ops' times go on changing after the first steps, as a CPU's do."""
        self._guess_bytes_per_second = guess_bytes_per_second
        self._costs = LruCache[OpCost](_MAX_SIGNATURES)
        self.by_hash: dict[int, OpCost | Literal[False]] = {}
        """The native core keeps here what it has looked up."""
        self._similar: dict[Hashable, tuple[int, OpCost]] = {}
        """This holds the latest guessed peak and its cost, for each op at any shapes of about one size."""

    def look_up(self, op: Op, args: Arguments, kwargs: Keywords) -> OpCost:
        """Returns the cost of a call, all of whose tensors must be plain ones."""
        signature = (op, kwargs.get("dtype"), *map(_signature_part, args))
        return self._costs.get(signature, self._estimate, op, args, kwargs)

    def time_again(self) -> None:
        for cost in self.by_hash.values() if self._times_drift else ():
            if cost:
                cost.timed_runs = 0

    def _estimate(self, op: Op, args: Arguments, kwargs: Keywords) -> OpCost:
        """Corrects a guess by what was measured at like shapes, since shapes may change in every step."""
        cost, key = self._guess(op, args, kwargs), (op, kwargs.get("dtype"), *map(_shapeless_part, args))
        guess_bytes = cost.peak_bytes
        magnitude = guess_bytes.bit_length()
        found = (self._similar.get((key, magnitude + step)) for step in (0, 1, -1, 2, -2))
        if similar := next((each for each in found if each and each[1].runs), None):
            its_guess_bytes, its_peak_bytes = similar[0], similar[1].peak_bytes
            ratio = guess_bytes / max(its_guess_bytes, 1)
            # What the guess missed may not shrink with the shapes, as with the gradient of an embedding.
            missed_bytes = max(its_peak_bytes - its_guess_bytes, 0)
            cost.peak_bytes = int((its_peak_bytes - missed_bytes) * ratio + missed_bytes * max(ratio, 1))
        self._similar[key, magnitude] = (guess_bytes, cost)
        return cost

    def _guess(self, op: Op, args: Arguments, kwargs: Keywords) -> OpCost:
        tensors = tensors_in(args)
        input_bytes = sum(tensor.nbytes for tensor in tensors)
        output_bytes = guess_output_bytes(op, args, kwargs, tensors)
        is_convolution = "convolution" in op.name
        # Convolutions copy their operands and results into the library's own layouts.
        workspace_bytes = input_bytes + 2 * output_bytes if is_convolution else 0
        is_arithmetic = is_convolution or op.is_product
        seconds = (10 if is_arithmetic else 1) * (input_bytes + output_bytes) / self._guess_bytes_per_second
        peak_bytes = output_bytes + workspace_bytes
        return OpCost(seconds, output_bytes, peak_bytes, guess_seconds=seconds, is_arithmetic=is_arithmetic)


def _signature_part(argument: Any) -> Hashable:
    """Returns what the cost depends on. A float only counts as on or off, since learning rates change."""
    if isinstance(argument, Tensor):
        return argument.shape, argument.dtype
    if type(argument) is list:
        return tuple(map(_signature_part, argument))
    return argument if type(argument) in (int, bool) else type(argument) is float and argument != 0


def _shapeless_part(argument: Any) -> Hashable:
    if isinstance(argument, Tensor):
        return argument.dim(), argument.dtype
    if type(argument) is list:
        return tuple(item for item in argument if type(item) is bool)
    return argument if type(argument) is bool else None


def guess_output_bytes(op: Op, args: Arguments, kwargs: Keywords, tensors: list[Tensor]) -> int:
    """Guesses the size of an op's results, so that room can be made before its first run."""
    if op.is_in_place or op.fills_its_results:
        return 0
    dtype = kwargs.get("dtype")
    # Indices are wider than the numbers that they pick.
    typed = tensors[:1] if op.name.startswith("nll") or op.name in ("index", "index_select") else tensors
    item_bytes = dtype.itemsize if dtype else max((tensor.itemsize for tensor in typed), default=4)
    try:
        return int(item_bytes * _guess_output_count(op, args, kwargs, tensors))
    except (IndexError, TypeError, ZeroDivisionError):
        return 0  # the arguments are invalid, and the kernel will say how


def _guess_output_count(op: Op, args: Arguments, kwargs: Keywords, tensors: list[Tensor]) -> int:
    if op.is_pointwise:
        return _broadcast_count(tensors)
    if op.name == "index":
        if any(index.dtype in (torch.bool, torch.uint8) for index in tensors[1:]):
            return tensors[0].numel()  # A mask may pick all of it.
        whole_sizes = (size for size, index in zip_longest(tensors[0].shape, args[1]) if index is None)
        return math.prod(whole_sizes) * _broadcast_count(tensors[1:])
    if op.name == "index_select":
        return int(tensors[0].numel() // tensors[0].shape[args[1]] * tensors[1].numel())
    if op.is_product:
        left, right = tensors[-2:]
        return math.prod(left.shape[:-1]) * math.prod(right.shape[1:][-1:])
    if op.family in allowlist.CONVOLUTIONS:
        image, weight = tensors[:2]
        pixels = image.numel() // image.shape[1]
        stride = math.prod(op.argument("stride", args, kwargs))
        if op.argument("transposed", args, kwargs):
            return int(pixels * stride * weight.shape[1] * op.argument("groups", args, kwargs))
        return int(pixels // stride * weight.shape[0])
    if op.name == "convolution_backward":
        wanted = op.argument("output_mask", args, kwargs)
        return int(tensors[1].numel() * wanted[0] + tensors[2].numel() * wanted[1])
    if op.is_reduction:
        shape, dims = tensors[0].shape, op.argument("dim", args, kwargs)
        reduced = [shape[dim] for dim in ([dims] if type(dims) is int else dims or ())] or shape
        return tensors[0].numel() // math.prod(reduced)
    if op.name in allowlist.SOFTMAXES:
        return tensors[0].numel()
    if op.name in (
        "nll_loss_forward",
        "nll_loss_backward",
        "nll_loss2d_forward",
        "nll_loss2d_backward",
        "gather",
    ):
        return tensors[1].numel()
    if op.name == "embedding_dense_backward":
        return int(op.argument("num_weights", args, kwargs) * tensors[0].shape[-1])
    if op.family == "embedding":
        return tensors[0].shape[-1] * tensors[1].numel()
    if size := next(filter(None, (op.argument(name, args, kwargs) for name in _SIZE_NAMES)), None):
        return int(math.prod(size))
    if size := op.argument("output_size", args, kwargs):
        return int(math.prod(tensors[0].shape[:2]) * math.prod(size))
    return sum(tensor.numel() for tensor in tensors)


def _broadcast_count(tensors: list[Tensor]) -> int:
    aligned_sizes = zip_longest(*(reversed(tensor.shape) for tensor in tensors), fillvalue=1)
    return math.prod(map(max, aligned_sizes))
