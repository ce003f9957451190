"""Records the calls of ops that can be replayed, and rebuilds their operands for a replay."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from superneurons._base import torch_private as private
from superneurons._base.storages import Exposure, Layout, unobserved
from superneurons._memory.records import Call, Version
from superneurons._memory.replay.restorer import Restorer
from superneurons._memory.store import Store
from superneurons._ops.costs import OpCost
from superneurons._ops.op import Arguments, Keywords, Op, tensors_in
from superneurons._ops.recording import (
    RandomState,
    RecordedCall,
    RecordedTensor,
    current_settings,
    default_generator,
)
from superneurons._plan.step import SMALL_SOURCE_BYTES


class _NotReplayableError(Exception):
    pass


@dataclass(slots=True, eq=False, repr=False)
class _Operand(RecordedTensor):
    """A tensor argument of a recorded call. Without a version, only its layout matters."""

    version: Version | None
    requires_grad: bool = False
    keep_alive: UntypedStorage | None = None


def record(store: Store, op: Op, cost: OpCost, args: Arguments, kwargs: Keywords) -> Call | None:
    device = store.device.torch_device
    call = Call(store.clock, op, cost, current_settings(device.type, op.is_tuned))
    if op.is_blank:
        return call
    # Autotuned plans are cached per thread, and backward runs on another one.
    if op.is_autotuned and device.type == "cuda" and torch.backends.cudnn.benchmark:
        return None
    unread = [op.positions[name] for name in op.updated_statistics(args, kwargs)] + [0] * op.reads_only_shape
    freeze = partial(_freeze, store, call)
    try:
        frozen = call.arguments = RecordedCall(
            tuple(
                _layout_only(each, op) if at in unread else freeze(each, at) for at, each in enumerate(args)
            ),
            {name: freeze(each, -1) for name, each in kwargs.items()},
            settings=call.settings,
        )
    except _NotReplayableError:
        return None
    if op.is_in_place and not (isinstance(frozen.args[0], _Operand) and call.inputs[0].call):
        return None  # The bytes that it starts from are about to be lost.
    if op.is_random and (not op.is_attention or op.argument("dropout_p", args, kwargs)):
        state = RandomState(op.argument("generator", args, kwargs) or default_generator(device))
        if op.positions.get("generator", -1) >= len(args):
            frozen.kwargs["generator"] = state  # A replay then leaves the real generator alone.
        else:
            frozen.random_state = state
    return call


def _freeze(store: Store, call: Call, item: Any, position: int) -> Any:
    if type(item) is list:
        return [_freeze(store, call, each, -1) for each in item]
    if not isinstance(item, Tensor):
        return item
    if not store.device.is_plain(item):
        if item.is_cpu and item.dim() == 0 and item.layout == torch.strided:
            return item.clone()
        raise _NotReplayableError

    storage, version = item.untyped_storage(), store.tracker.track(item)
    is_small = version.size_bytes <= SMALL_SOURCE_BYTES
    operand = _Operand(Layout.of(item), version, item.requires_grad)
    if private.is_of_parameter(item):
        # Loaders and checkpoint writers take pointers to weights, but don't write through them mid-step.
        if version.exposure is Exposure.RESIZED:
            raise _NotReplayableError
        version.is_weight = True
    elif version.call:
        fills_it = position == 0 and call.op.is_in_place and call.op.overwrites
        if version.call.op.is_blank and not (fills_it and item.nbytes == version.size_bytes):
            raise _NotReplayableError  # Something unseen may have filled it.
    elif version.exposure:
        if not is_small:
            raise _NotReplayableError
        return operand.layout.over(storage.clone())
    if is_small and not version.call:
        operand.keep_alive = storage
    version.is_source = True
    call.inputs.append(version)
    return operand


def _layout_only(tensor: Tensor | None, op: Op) -> _Operand | None:
    if tensor is None:
        return None
    is_new = op.name.startswith("new_")
    return _Operand(Layout(tensor.dtype, (0,), (1,), 0, False, False) if is_new else Layout.of(tensor), None)


def argument(call: Call, position: int) -> Any:
    item = call.arguments.args[position]
    return (
        item.layout if isinstance(item, _Operand) else Layout.of(item) if isinstance(item, Tensor) else item
    )


def replay(restorer: Restorer, call: Call, storages: dict[Version, UntypedStorage]) -> list[Tensor]:
    def fill(operand: _Operand) -> Tensor:
        layout, device = operand.layout, restorer.device.torch_device
        if operand.version is None:
            return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=device)
        # Some kernels choose their algorithm by whether a gradient will be needed.
        return layout.over(storages[operand.version]).requires_grad_(operand.requires_grad)

    with unobserved(), torch.enable_grad(), call.arguments.restored(fill) as (args, kwargs):
        return tensors_in([restorer.runner.run(call.op, args, kwargs, call.cost)])
