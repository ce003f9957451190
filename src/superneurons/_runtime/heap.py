"""Finds every tensor that has a Python object."""

import gc
from functools import partial
from itertools import chain, compress
from operator import call
from typing import Any

from torch import Tensor


def all_tensors() -> list[Tensor]:
    """While every object is referenced, a tuple that another thread is building can't grow, and fails.

    So they are listed, filtered and let go of within one call, in which no bytecode runs.
    """
    everything: list[Any] = []
    listing = map(everything.extend, map(call, [gc.get_objects]))
    tensors = compress(everything, map(partial(type.__subclasscheck__, Tensor), map(type, everything)))
    clearing = map(call, [everything.clear])
    found = chain(filter(None, listing), tensors, filter(None, clearing))
    return list(found)
