"""Finds the places where little of a forward pass is in flight, from which the rest can be replayed."""

from bisect import bisect_left
from collections import Counter
from itertools import accumulate

from superneurons._plan.liveness import BEFORE_STEP
from superneurons._plan.step import Step

_MAX_READERS = 8
"""A value with more readers, as a mask is, serves many blocks. It is paid for once, wherever the cuts are."""


class Cuts:
    """Knows how many bytes forward still has to read after each of its ops."""

    def __init__(self, step: Step) -> None:
        ops, values, fixed = step.trace.ops[: step.forward_end], step.trace.values, step.trace.fixed_values
        readers = Counter(index for op in ops for index in op.reads)
        last_read = {index: position for position, op in enumerate(ops) for index in op.reads}
        self._spans = {
            index: (born, until)
            for index, until in last_read.items()
            if (born := step.lifetimes[index].born) != BEFORE_STEP and index not in fixed
        }
        changes = [0] * len(ops)
        for index, (born, until) in self._spans.items():
            # Among cuts of one width, those that autograd keeps anyway come first.
            size_bytes = (step.sizes[index] + (not values[index].saved)) * (readers[index] <= _MAX_READERS)
            changes[born] += size_bytes
            changes[until] -= size_bytes
        self._narrowest_first = sorted((width, at) for at, width in enumerate(accumulate(changes)) if width)
        saves = (sum(step.sizes[index] for index in op.makes if values[index].saved) for op in ops)
        self._saved_bytes = list(accumulate(saves))

    def checkpoints(self, spacing: float) -> frozenset[int]:
        """Returns the values that cross the narrowest cuts, such as those between a network's blocks.

        What is saved between a cut and any narrower one is at least `spacing` times what crosses it.
        """
        cuts: list[int] = []
        for width_bytes, position in self._narrowest_first:
            place, saved_bytes = bisect_left(cuts, position), self._saved_bytes[position]
            neighbours = cuts[max(place - 1, 0) : place + 1]
            if all(abs(self._saved_bytes[cut] - saved_bytes) >= spacing * width_bytes for cut in neighbours):
                cuts.insert(place, position)
        spans = self._spans.items()
        return frozenset(
            index for index, (born, end) in spans if bisect_left(cuts, born) < bisect_left(cuts, end)
        )
