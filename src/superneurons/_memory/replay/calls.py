"""Records the calls of ops that can be replayed, and rebuilds their operands for a replay."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from superneurons._backends.base import Device
from superneurons._base import torch_private as private
from superneurons._base.storages import Exposure, Layout
from superneurons._memory.records import Call, Operand, Version
from superneurons._ops import allowlist
from superneurons._ops.costs import OpCost
from superneurons._ops.op import Arguments, Keywords, Op
from superneurons._ops.recording import RandomState, current_settings, default_generator
from superneurons._plan.step import SMALL_SOURCE_BYTES


class _NotReplayableError(Exception):
    pass


class CallRecorder:
    def __init__(self, device: Device, version_of: Callable[[UntypedStorage], Version | None]) -> None:
        self._device = device
        self._version_of = version_of
        self._device_type = device.torch_device.type
        self._orders = itertools.count()

    def record(self, op: Op, cost: OpCost, args: Arguments, kwargs: Keywords) -> Call | None:
        """Records a call if it can be replayed. The op mustn't have run, nor its writes been tracked."""
        settings = current_settings(self._device_type, is_tuned=op.is_tuned)
        call = Call((), {}, next(self._orders), op, cost, [], settings=settings)
        if op.is_blank:
            return call
        # Autotuned plans are cached per thread, and backward runs on another one.
        is_on_gpu = self._device_type == "cuda"
        if is_on_gpu and op.family in allowlist.CONVOLUTIONS and torch.backends.cudnn.benchmark:
            return None
        unread = [op.positions[name] for name in op.updated_statistics(args, kwargs)]
        if op.reads_only_shape:
            unread.append(0)
        try:
            call.args = tuple(
                _layout_only(argument, op) if position in unread else self._freeze(argument, call, position)
                for position, argument in enumerate(args)
            )
            call.kwargs = {name: self._freeze(argument, call, -1) for name, argument in kwargs.items()}
        except _NotReplayableError:
            return None
        if op.is_in_place and not (isinstance(call.args[0], Operand) and call.inputs[0].call):
            return None  # the bytes that it starts from are about to be lost
        if op.is_random and (not op.is_attention or op.argument("dropout_p", args, kwargs)):
            generator = op.argument("generator", args, kwargs) or default_generator(self._device.torch_device)
            state = RandomState(generator)
            if op.positions.get("generator", -1) >= len(args):
                call.kwargs["generator"] = state  # A replay then leaves the real generator alone.
            else:
                call.random_state = state
        return call

    def _freeze(self, argument: Any, call: Call, position: int) -> Any:
        if type(argument) is list:
            return [self._freeze(item, call, -1) for item in argument]
        if not isinstance(argument, Tensor):
            return argument
        if not self._device.is_plain(argument):
            if argument.is_cpu and argument.dim() == 0 and argument.layout == torch.strided:
                return argument.clone()
            raise _NotReplayableError

        storage = argument.untyped_storage()
        version = self._version_of(storage)
        assert version
        is_small = version.size_bytes <= SMALL_SOURCE_BYTES
        operand = Operand(Layout.of(argument), version, argument.requires_grad)
        if version.call:
            fills_it = position == 0 and call.op.is_in_place and call.op.overwrites
            if version.call.op.is_blank and not (fills_it and argument.nbytes == version.size_bytes):
                raise _NotReplayableError  # something unseen may have filled it
        elif private.is_of_parameter(argument):
            # Loaders and checkpoint writers take pointers to weights, but don't write through them mid-step.
            if version.exposure is Exposure.RESIZED:
                raise _NotReplayableError
            version.is_weight = True
        elif version.exposure:
            if not is_small:
                raise _NotReplayableError
            return operand.layout.over(storage.clone())
        if is_small and not version.call:
            operand.keep_alive = storage
        call.inputs.append(version)
        return operand


def _layout_only(argument: Tensor | None, op: Op) -> Operand | None:
    if argument is None:
        return None
    if op.name.startswith("new_"):
        return Operand(Layout(argument.dtype, (0,), (1,), 0, False, False), None)
    return Operand(Layout.of(argument), None)


def tensor_for(device: torch.device, storages: dict[Version, UntypedStorage], operand: Operand) -> Tensor:
    """Makes the tensor that a replay passes in an operand's place."""
    layout = operand.layout
    if operand.version is None:
        return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=device)
    # Some kernels choose their algorithm by whether a gradient will be needed.
    return layout.over(storages[operand.version]).requires_grad_(operand.requires_grad)
