"""Checks once that a kernel of fused attention repeats its bits on this card, before any replay relies on it.

PyTorch promises nothing of these kernels, and which of them runs depends on the card and its libraries.
"""

from collections.abc import Hashable
from functools import partial

from torch import Tensor

from superneurons._base.errors import BudgetError
from superneurons._base.storages import unobserved
from superneurons._memory.records import Call
from superneurons._memory.replay.fingerprints import fingerprint
from superneurons._memory.replay.restorer import Restorer
from superneurons._ops.op import Arguments, tensors_in

_COMPARED_RESULTS = 2
"""They are the output and the log-sum-exp. The rest hold a seed, or without dropout nothing at all."""


class Repeatability:
    def __init__(self, restorer: Restorer) -> None:
        self._restorer, self._core = restorer, restorer.store.core
        self._device, self._runner = restorer.device, restorer.runner
        self._verdicts: dict[Hashable, bool] = {}

    def holds_for(self, call: Call, args: Arguments, results: tuple[Tensor, ...]) -> bool:
        """Says whether a call that has just given these results may be replayed."""
        kernel = _kernel_of(call, args)
        if kernel not in self._verdicts:
            try:
                self._verdicts[kernel] = self._runs_alike(call, results)
            except BudgetError:
                return False  # A later call may find room for the check.
            if not self._verdicts[kernel]:
                self._device.note(f"{call.op.name} doesn't repeat itself on this GPU, so it isn't replayed.")
        call.cost.repeats_under = call.settings if self._verdicts[kernel] else None
        return self._verdicts[kernel]

    def _runs_alike(self, call: Call, results: tuple[Tensor, ...]) -> bool:
        storages = {
            version: storage for version in call.inputs if (storage := version.live_storage()) is not None
        }
        again = self._core.replay(self._restorer, call, storages)
        with unobserved():
            pairs = zip(tensors_in(results[:_COMPARED_RESULTS]), again, strict=False)
            return all(self._fingerprint(first) == self._fingerprint(second) for first, second in pairs)

    def _fingerprint(self, tensor: Tensor) -> int:
        if not tensor.numel():
            return 0
        return self._runner.attempt(partial(fingerprint, tensor.untyped_storage()))


def _kernel_of(call: Call, args: Arguments) -> Hashable:
    """Returns what selects a call's kernel: the type and size of a head, and which options are in use."""
    query, _, value, *options = args
    in_use = (isinstance(option, Tensor) or bool(option) for option in options)
    return call.op, call.settings, query.dtype, query.shape[-1], value.shape[-1], *in_use
