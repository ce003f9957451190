"""Runs the update in backward, as LOMO does: a group of weights is updated once it has its gradients.

Gradients then never pile up or travel. The script's own `optimizer.step()` finds nothing left to do.

That gives the same bits only in a loop that leaves weights and gradients alone between backward and the
update. So a step is first rehearsed, in which whatever would have gone wrong only turns this off. Later on
it is an error, because the update can't be undone. A freed gradient raises when it is used. An updated weight
only warns, since it may be on its way into a checkpoint, and the error comes when training goes on.
"""

import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

import torch
from torch import Tensor, UntypedStorage
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from superneurons._backends.base import Device
from superneurons._base import torch_private as private
from superneurons._base.log import logger
from superneurons._base.signals import Signals
from superneurons._base.storages import counter_of
from superneurons._base.tally import Tally
from superneurons._memory.paging.pager import Pager
from superneurons._ops.op import Arguments, Keywords, Op, operands_of
from superneurons._variants import optimizers
from superneurons._variants.spent_gradients import GRADIENTS_ARE_USED, SpentGradient
from superneurons._variants.splitting import group_bytes

_WEIGHT_IS_USED = "a weight is used between its gradient's completion and the optimizer's step"
_STATE_IS_USED = "the optimizer's state is used between backward and its step"
_NO_STEP = "a backward pass isn't followed by the optimizer's step inside the budget"
_ODD_LAYOUT = "the type or layout of a weight, its gradient or its state changes the others' foreach kernels"
_COPIES = ("clone", "_to_copy", "copy_")


class _Phase(Enum):
    WAITING = auto()
    """Waits for an optimizer's step in a loop that is short of room."""
    REHEARSING = auto()
    ON = auto()
    OFF = auto()


@dataclass
class _PendingUpdate:
    """Records what has happened since a step's first gradient was complete, until the optimizer's step."""

    groups: list[optimizers.Group]
    settings: list[object]
    group_bytes: int
    has_gradient: dict[int, bool]
    """Each of the optimizer's weights is here, by its `id`."""
    waiting: list[Tensor] = field(default_factory=list)
    waiting_bytes: int = 0
    done: list[optimizers.Binding] = field(default_factory=list)
    """These weights have been updated, or in a rehearsal would have been."""
    counted: list[Tensor] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    """`counted` had these at the end of backward. They show the writes of other threads' unseen ops."""
    is_updating: bool = False
    is_partly_applied: bool = False
    first_read: str = ""

    def rest_of(self, optimizer: Optimizer) -> Optimizer:
        """Returns an optimizer for the weights that haven't had their update."""
        if not self.is_partly_applied:
            return optimizer
        weights = {id(weight) for group in self.groups for weight in group["params"]}
        done = {id(each.weight) for each in self.done}
        return optimizers.restricted(optimizer, self.groups, weights - done)


class EarlyUpdate:
    def __init__(
        self, device: Device, pager: Pager, tally: Tally, on_change: Callable[[], None], *, is_wanted: bool
    ) -> None:
        self._device, self._pager, self._tally = device, pager, tally
        self._on_change = weakref.WeakMethod(on_change)
        """Its owner holds this object, and a cycle would keep a finished run's memory."""
        self._phase = _Phase.WAITING if is_wanted else _Phase.OFF
        self._optimizer: Callable[[], Optimizer | None] = lambda: None
        self._handles: list[RemovableHandle] = []
        self._step: _PendingUpdate | None = None
        self._failure = ""
        """This says why the bits are lost. It lasts, since a loop may swallow errors to skip batches."""
        self._signals = Signals()
        self._signals_at_steps = (0, 0)
        """This is their count at the last two steps. A handler's flag may be read a step after it was set."""
        self.untouchable: dict[int, tuple[weakref.ref[UntypedStorage], str]] = {}
        """No op may use these storages. Each is under its identity, with the reason."""

    @property
    def is_expected(self) -> bool:
        """Says whether later steps may free their gradients during backward."""
        return self._phase is not _Phase.OFF

    @property
    def _is_watching(self) -> bool:
        return self._phase in (_Phase.REHEARSING, _Phase.ON)

    # Entering and leaving

    def enter(self) -> None:
        if self._phase is not _Phase.OFF:
            self._signals.listen()
        self._add_hooks()

    def before_leaving(self) -> None:
        """Raises if the bits are lost, except after a signal, when the script may be about to save."""
        if not self._has_had_signal():
            if self._step:
                self._turn_off(self._step.first_read or _NO_STEP)
            self._raise_failure()

    def leave(self) -> None:
        self._signals.stop()
        if self._step and self._step.is_partly_applied:
            self._on_use(_NO_STEP, may_continue=False)
        self._remove_hooks()
        self._forget_step()

    # Backward

    def _on_gradient(self, weight: Tensor) -> None:
        if not self._is_watching or weight.grad is None or not (optimizer := self._optimizer()):
            return
        step = self._step = self._step or self._begin_step(optimizer)
        if step.has_gradient.get(id(weight)):
            self._turn_off("a step is skipped, or gradients are added up over several backward passes")
        elif torch.is_grad_enabled() or not all(map(self._device.is_plain, (weight, weight.grad))):
            self._turn_off(
                "a weight or its gradient is no plain tensor on the budget's device, or has a graph"
            )
        elif id(weight) in step.has_gradient:
            step.has_gradient[id(weight)] = True
            step.waiting.append(weight)
            step.waiting_bytes += weight.nbytes
            if self._phase is _Phase.REHEARSING or 4 * step.waiting_bytes >= step.group_bytes:
                self._update_waiting(step, optimizer)

    def _begin_step(self, optimizer: Optimizer) -> _PendingUpdate:
        return _PendingUpdate(
            [{**group, "params": list(group["params"])} for group in optimizer.param_groups],
            optimizers.settings_of(optimizer, self._device.torch_device),
            group_bytes(self._device, self._pager),
            dict.fromkeys(map(id, optimizers.weights_of(optimizer)), False),
        )

    def finish_backward(self) -> None:
        if (step := self._step) and (optimizer := self._optimizer()):
            self._update_waiting(step, optimizer)
            step.versions += map(private.version_of, step.counted[len(step.versions) :])

    def _update_waiting(self, step: _PendingUpdate, optimizer: Optimizer) -> None:
        # A hook of the script's may have removed or replaced a gradient while it waited.
        is_plain = self._device.is_plain
        ready = [(each, each.grad) for each in step.waiting if each.grad is not None and is_plain(each.grad)]
        step.waiting, step.waiting_bytes = [], 0
        for weight, gradient in ready:
            self._forbid(weight, _WEIGHT_IS_USED)
            self._forbid(gradient, GRADIENTS_ARE_USED)  # A hook may have kept it.
            step.counted += weight, counter_of(gradient)
        if ready and self._phase is _Phase.ON:
            part = optimizers.restricted(optimizer, step.groups, {id(weight) for weight, _ in ready})
            if optimizers.changes_foreach_kernels(part):
                self._turn_off(_ODD_LAYOUT)
                return
            step.is_updating = step.is_partly_applied = True
            try:
                private.step_without_hooks(part)
            finally:
                for weight, gradient in ready:
                    weight.grad = SpentGradient.replacing(gradient)
            step.is_updating = False
        for weight, _ in ready:
            step.done.append(optimizers.Binding(weight, optimizer))
            for item in optimizers.state_of(weight, optimizer):
                self._forbid(item, _STATE_IS_USED)
                step.counted.append(item)

    def after_error(self, error: BaseException) -> None:
        """Keeps a step that is partly applied, since only the optimizer's step can make it whole."""
        if not (step := self._step) or not step.is_partly_applied:
            self._forget_step()
            return
        error.add_note('With the "update" technique, some weights have had this step\'s update already.')
        if step.is_updating:
            self._on_use("an error or Ctrl-C cut the update of some weights short", may_continue=False)

    # Uses of what has been updated

    def _forbid(self, tensor: Tensor, reason: str) -> None:
        if self._is_watching and self._device.is_plain(tensor):
            storage = tensor.untyped_storage()
            self.untouchable[private.identity_of(storage)] = weakref.ref(storage), reason

    def check(self, op: Op, args: Arguments, kwargs: Keywords) -> None:
        if self._step and self._step.is_updating:
            return
        if op.is_collective and self._step:
            self._on_use("gradients are exchanged with other processes", may_continue=True)
        for tensor in op.written_tensors(args, kwargs) if op.may_write else ():
            if reason := self._why_forbidden(tensor):
                self._on_use(f"{reason} ({op.name})", may_continue=False)
        for tensor in operands_of(args, kwargs):
            if reason := self._why_forbidden(tensor):
                is_forward = torch.is_grad_enabled() and tensor.requires_grad and op.name not in _COPIES
                if is_forward and not self._has_had_signal():
                    self._turn_off(f"{reason} ({op.name})")
                    self._raise_failure()
                else:
                    self._on_use(f"{reason} ({op.name})", may_continue=True)

    def check_unseen_use(self, target: object) -> None:
        if reason := self._why_forbidden(target):
            self._on_use(f"{reason} (code outside any op)", may_continue=True)

    def _why_forbidden(self, target: object) -> str:
        if isinstance(target, UntypedStorage):
            identity = private.identity_of(target)
        elif isinstance(target, Tensor) and self._device.is_plain(target):
            identity = private.storage_identity(target)
        else:
            return ""
        reference, reason = self.untouchable.get(identity, (None, ""))
        return reason if reference and reference() is not None else ""

    def _on_state_dict(self, optimizer: Optimizer) -> None:
        if self._step:
            self._on_use(f"{_STATE_IS_USED} (state_dict)", may_continue=True)

    def _on_use(self, reason: str, *, may_continue: bool) -> None:
        """Warns and never raises, because `torch.save` empties its file before it reads a weight."""
        step = self._step
        if not step or not step.is_partly_applied:
            self._turn_off(reason)
            return
        is_first, step.first_read = not step.first_read, step.first_read or reason
        if not may_continue:
            self._turn_off(reason)
        if is_first:
            text = (
                f'With "update", a step is partly applied after {self._tally.steps} backward passes: '
                f"{reason}. Some or all weights, and their optimizer state, have had an update that plain "
                "PyTorch makes only in step(). A checkpoint saved now holds them so."
            )
            try:
                warnings.warn(text, RuntimeWarning, stacklevel=1)
            except RuntimeWarning:  # A filter has made it an error.
                logger.warning(text)

    def _has_had_signal(self) -> bool:
        return self._signals.count() > self._signals_at_steps[0]

    # The script's own step

    def before_step(
        self, optimizer: Optimizer, *, is_short_of_room: bool, has_closure: bool
    ) -> Optimizer | None:
        """Returns the optimizer that is to step instead, if some weights have had their update."""
        if self._phase is _Phase.WAITING and is_short_of_room:
            self._optimizer, self._phase = weakref.ref(optimizer), _Phase.REHEARSING
        if optimizer is not self._optimizer():
            return None
        if self._is_watching and (reason := self._find_difference(optimizer, has_closure=has_closure)):
            self._turn_off(reason)
        self._raise_failure()
        self._signals_at_steps = self._signals_at_steps[1], self._signals.count()
        step = self._step
        self._forget_step()
        if step and self._phase is _Phase.REHEARSING:
            logger.debug("The update moves into backward")
            self._change_phase(_Phase.ON)
        return step.rest_of(optimizer) if step and step.is_partly_applied else None

    def _find_difference(self, optimizer: Optimizer, *, has_closure: bool) -> str:
        """Says how this step would differ from plain PyTorch's, if it would."""
        if (reason := optimizers.why_not_separable(optimizer, has_closure=has_closure)) or not (
            step := self._step
        ):
            return reason
        if step.first_read and not self._has_had_signal():
            return step.first_read
        if optimizers.settings_of(optimizer, self._device.torch_device) != step.settings:
            return "the optimizer's settings change between backward and its step"
        if not all(each.holds(optimizer) for each in step.done):
            return "a weight's data, gradient or optimizer state is replaced or removed before the step"
        if list(map(private.version_of, step.counted[: len(step.versions)])) != step.versions:
            return "a weight, its gradient or the optimizer's state is written before the step"
        return _ODD_LAYOUT if optimizers.changes_foreach_kernels(step.rest_of(optimizer)) else ""

    def after_step(self, optimizer: Optimizer) -> None:
        if not self._is_watching:
            self._remove_hooks()  # PyTorch may have been iterating over them when this was turned off.
        elif optimizer is self._optimizer():
            weights = optimizers.weights_of(optimizer)
            for weight in weights:
                if weight.grad is not None:
                    self._forbid(weight.grad, "gradients are used after the optimizer's step, or kept")
            # A weight that was thawed or added since has no hook yet. One handle is the optimizer's.
            if len(self._handles) != len(weights) + 1:
                self._add_hooks()

    def _add_hooks(self) -> None:
        self._remove_hooks()
        if self._is_watching and (optimizer := self._optimizer()):
            self._handles.append(optimizer.register_state_dict_pre_hook(self._on_state_dict))
            for weight in optimizers.weights_of(optimizer):
                self._handles.append(weight.register_post_accumulate_grad_hook(self._on_gradient))

    def _remove_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    # Turning off

    def _forget_step(self) -> None:
        self._step = None
        self.untouchable.clear()

    def _change_phase(self, phase: _Phase) -> None:
        self._phase = phase
        if on_change := self._on_change():
            on_change()

    def _turn_off(self, reason: str) -> None:
        if self._step and self._step.is_partly_applied:
            self._failure = reason
        self._forget_step()
        self._change_phase(_Phase.OFF)
        self._device.note(f"The update in backward is off: {reason}.")

    def _raise_failure(self) -> None:
        if self._failure:
            raise RuntimeError(
                f"The weights were updated during backward, and then the loop changed: {self._failure}. That "
                'can\'t be undone. Go back to a checkpoint, and make a budget without "update" in techniques.'
            )
