"""Checks once that a kernel of fused attention repeats its bits on this card, before any replay relies on it.

PyTorch promises nothing of these kernels, and which of them runs depends on the card and its libraries.
"""

from collections.abc import Hashable
from functools import partial

import torch
from torch import Tensor

from superneurons._backends.base import Device
from superneurons._base.errors import BudgetError
from superneurons._base.storages import unobserved
from superneurons._memory.records import Call, Operand
from superneurons._memory.replay.calls import tensor_for
from superneurons._memory.runner import Runner

_COMPARED_RESULTS = 2
"""They are the output and the log-sum-exp. The rest hold a seed, or without dropout nothing at all."""


class Repeatability:
    def __init__(self, device: Device, runner: Runner) -> None:
        self._device, self._runner = device, runner
        self._verdicts: dict[Hashable, bool] = {}

    def holds_for(self, call: Call, results: tuple[Tensor, ...]) -> bool:
        """Says whether a call that has just given these results may be replayed."""
        kernel = _kernel_of(call)
        if kernel not in self._verdicts:
            try:
                self._verdicts[kernel] = self._runs_alike(call, results)
            except BudgetError:
                return False  # A later call may find room for the check.
            if not self._verdicts[kernel]:
                self._device.note(f"{call.op.name} doesn't repeat itself on this GPU, so it isn't replayed.")
        return self._verdicts[kernel]

    def _runs_alike(self, call: Call, results: tuple[Tensor, ...]) -> bool:
        storages = {
            version: storage for version in call.inputs if (storage := version.live_storage()) is not None
        }
        fill = partial(tensor_for, self._device.torch_device, storages)
        with unobserved(), torch.enable_grad(), call.restored(fill) as (args, kwargs):
            again = self._runner.run(call.op, args, kwargs, None)
            pairs = zip(results[:_COMPARED_RESULTS], again, strict=False)
            return all(self._fingerprint(first) == self._fingerprint(second) for first, second in pairs)

    def _fingerprint(self, tensor: Tensor | None) -> int:
        if tensor is None or not tensor.numel():
            return 0
        return self._runner.attempt(partial(self._device.fingerprint, tensor.untyped_storage()))


def _kernel_of(call: Call) -> Hashable:
    """Returns what selects a call's kernel: the type and size of a head, and which options are in use."""
    query, _, value, *options = call.args
    in_use = (isinstance(option, Operand | Tensor) or bool(option) for option in options)
    return call.op, call.settings, query.layout.dtype, query.layout.shape[-1], value.layout.shape[-1], *in_use
