"""Keeps our short-lived records from setting off Python's collector.

They form no cycles. But a step has tens of thousands, which would live long enough to count as old, and then
the whole heap would be collected every few steps. With a large model that takes as long as a step.
"""

import gc
from contextlib import ExitStack

_OUR_OBJECTS = 250_000


def collect_rarely() -> ExitStack:
    """Raises the number of new objects that start a collection, until the result is closed."""
    young, *older = gc.get_threshold()
    stack = ExitStack()
    stack.callback(gc.set_threshold, young, *older)
    gc.set_threshold(young and young + _OUR_OBJECTS)
    return stack


def collect_now() -> None:
    """Collects the whole heap, which what was just learned would otherwise bring about in a settled step."""
    if gc.isenabled():
        gc.collect()
