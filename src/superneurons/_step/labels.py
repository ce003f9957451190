"""Gives state the user's own words, for the report: a weight's name, its gradient, an optimizer's state."""

from torch import Tensor
from torch.optim import Optimizer

from superneurons._base.places import named_weights
from superneurons._base.tally import Origin, Tally
from superneurons._memory.store import Store


def label_state(store: Store, tally: Tally, optimizer: Optimizer) -> None:
    for name, weight in named_weights():
        parts = [(weight, "weight"), (weight.grad if weight.is_leaf else None, "gradient")]
        parts += [
            (item, f"{type(optimizer).__name__} state") for item in optimizer.state.get(weight, {}).values()
        ]
        for tensor, part in parts:
            if isinstance(tensor, Tensor):
                _label(store, tally, tensor, Origin(name, part))


def _label(store: Store, tally: Tally, tensor: Tensor, origin: Origin) -> None:
    totals = tally.paged_out_bytes
    for page in store.table.pages_of([tensor]):
        if page.version.live_storage() is not tensor.untyped_storage():
            continue  # A bundle has parts of many weights.
        # It may have been paged before its part was known.
        version = page.version
        size_bytes = min(page.paged_out_bytes, totals[version.origin])
        totals[version.origin] -= size_bytes
        totals[origin] += size_bytes
        version.module, version.op_name = origin
        if name := store.tracker.track(tensor).name:
            name.origin = origin
