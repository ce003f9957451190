"""Says when the native core folds small ops into segments, and how large their bundles are.

A bundle is one storage into which the core has copied many small saved tensors. To the store and the planner
it is a saved tensor like any other, and the segment that can make it again is one op.
"""

import math

import torch

from superneurons._memory.records import Call, Version
from superneurons._ops.costs import OpCost
from superneurons._ops.op import Op
from superneurons._ops.recording import Settings

SMALL_BYTES = 256 << 10
"""An op on tensors up to this size takes less time than Python would to keep a record of it."""
STREAK_SAVES = 64
"""Folding begins when a step's saves of small tensors are so far ahead, and ends when that lead is gone."""
LARGE_SAVE_WORTH = 8
"""The first save of a large tensor, or of a weight that a plan could page, takes this much off the lead."""
LEAST_BUNDLE_BYTES = 1 << 20

SEGMENT = Op(torch.ops.aten.cat.default)
SEGMENT.name = "small ops"


def bundle_bytes(bundled_bytes: int, largest_bytes: int) -> int:
    """Sizes a step's next bundle, so that it and all checkpoints grow as the root of the step's length.

    A segment is replayed from a checkpoint of about the largest of the small tensors. Sizes are powers of
    two, so that one bundle's memory serves the next.
    """
    size_bytes = max(LEAST_BUNDLE_BYTES, 16 * largest_bytes, math.isqrt(bundled_bytes * largest_bytes))
    return 1 << size_bytes.bit_length() - 1


def segment_call(
    order: int, seconds: float, size_bytes: int, settings: Settings, inputs: list[Version]
) -> Call:
    # Noting small ops and launching them again takes about as long as their kernels do. A replay holds the
    # members until it has gathered them.
    return Call(order, SEGMENT, OpCost(2 * seconds, size_bytes, 2 * size_bytes, runs=1), settings, inputs)
