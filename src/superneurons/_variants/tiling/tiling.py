"""Decides which ops are sliced, and which of their results are deferred.

Nothing is sliced until an op has failed to fit with everything else evicted, or would push much of a GPU's
state to disk. From then on, every op that can be sliced defers a result of about that size, so that a whole
chain runs in the one op that ends it. That lasts until a few steps have had no such op, and no tensor is
deferred.
"""

import contextlib
import math
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from superneurons._backends import hollow
from superneurons._backends.base import Device
from superneurons._base import torch_private as private
from superneurons._base.errors import INEXACT_REMEDY, BudgetError, SpillError, with_inexact_remedy
from superneurons._base.log import logger
from superneurons._base.places import current_place, is_in_optimizer
from superneurons._base.sizes import format_size
from superneurons._base.storages import unobserved
from superneurons._base.tally import Substitution, Tally
from superneurons._memory.paging.pager import Pager
from superneurons._memory.runner import Runner
from superneurons._ops import allowlist
from superneurons._ops.costs import guess_output_bytes
from superneurons._ops.op import Arguments, Keywords, Op, operands_of, tensors_in
from superneurons._ops.recording import current_settings
from superneurons._variants.tiling import products, proofs, rules
from superneurons._variants.tiling.calls import SlicedCall, SlicedResult
from superneurons._variants.tiling.deferred import Deferred
from superneurons._variants.tiling.jobs import slice_bytes
from superneurons._variants.tiling.streak import Streak

_DEFERRED_SHARE = 0.4
"""Results are deferred from this share of one that didn't fit: half as wide, less a few rows."""
_MOST_WHOLE_SHARE = 0.25
"""A result over this share of the budget is always deferred."""
_SHARE_BESIDE_DISK = 1 / 8
"""While state goes to disk, a result over this share of the budget counts as one that doesn't fit."""
_LEAST_SLICES = 4
"""An op whose tensors are smaller than this many slices isn't what fills the memory."""
_SURE_OPS = allowlist.SOFTMAXES | {
    *("nll_loss_forward", "nll_loss_backward", "gather", "scatter_add_", "logsumexp", "argmax", "new_zeros"),
    *("_to_copy", "clone", "slice_backward", "select_backward", "add", "add_", "sub", "mul", "div", "neg"),
    *("exp", "tanh", "tanh_backward", "unpack"),
}
"""Losses are made of these. A saved tensor in such a chain isn't brought back either."""


class Tiling:
    def __init__(
        self,
        device: Device,
        pager: Pager,
        runner: Runner,
        tally: Tally,
        deferred: Deferred,
        run_op: products.RunOp,
        *,
        is_wanted: bool,
    ) -> None:
        self._device, self._pager, self._runner, self._tally = device, pager, runner, tally
        self._deferred, self._run_op = deferred, run_op
        self._is_wanted = is_wanted
        self.least_deferred_bytes = math.inf
        self.least_failed_bytes: dict[str, int] = {}
        self._unsliced = Streak()
        self._has_sliced_in_step = False
        self._has_side_nodes = False
        """Autograd has had a node on another stream than the main one."""
        self._thread = 0

    @property
    def has_deferred(self) -> bool:
        return bool(self._deferred.storages())

    def enter(self) -> None:
        self._thread = threading.get_ident()

    def note_stream(self, operands: list[Tensor]) -> None:
        """Notes where an op's node will run in backward, if it has one."""
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands):
            self._has_side_nodes |= not self._device.streams.is_on_main()

    def end_step(self) -> None:
        if not self._runner.is_slicing or threading.get_ident() != self._thread:
            return
        with unobserved():
            self._deferred.end_step()
        self._unsliced.count(went_well=not self._has_sliced_in_step)
        self._has_sliced_in_step = False
        if self._unsliced.is_long_enough and not self.has_deferred:
            logger.debug("Slicing ends, since %d steps have done without it", self._unsliced.steps)
            self._runner.is_slicing, self.least_deferred_bytes = False, math.inf
            self.least_failed_bytes.clear()
            self._has_side_nodes = False

    def sure_ops(self) -> frozenset[str]:
        """Names the ops that a prediction can count on being sliced."""
        if not self._is_wanted or not hollow.is_possible():
            return frozenset()
        return _SURE_OPS if self._runner.is_exact else _SURE_OPS | rules.FINELY_SLICED

    def spare_disk(self, op: Op, args: Arguments, kwargs: Keywords) -> Any:
        """Slices an op of a loss whose result would push much state to disk, or returns `NotImplemented`."""
        if op.name not in _SURE_OPS or op.may_write or not self._is_in_step():
            return NotImplemented
        result_bytes = guess_output_bytes(op, args, kwargs, operands_of(args, kwargs))
        is_large = result_bytes > _SHARE_BESIDE_DISK * self._device.budget_bytes
        return self.rescue(op, args, kwargs, None) if is_large else NotImplemented

    @staticmethod
    def _is_in_step() -> bool:
        return torch.is_grad_enabled() or private.running_backward_node() is not None

    def rescue(self, op: Op, args: Arguments, kwargs: Keywords, error: BudgetError | None) -> Any:
        """Slices an op that didn't fit and has changed nothing, or else returns `NotImplemented`."""
        tensors = operands_of(args, kwargs)
        result_bytes = guess_output_bytes(op, args, kwargs, tensors)
        buffer = products.buffer_of(op, args, kwargs)
        if (
            not self._is_wanted
            or (buffer is None and not rules.rule_for(op))
            or not hollow.is_possible()
            or not self._are_ours(tensors)
        ):
            return NotImplemented
        largest_bytes = _largest_bytes(result_bytes, tensors)
        if result_bytes + sum(map(_bytes_of, tensors)) < _LEAST_SLICES * slice_bytes(self._device):
            return NotImplemented
        if buffer is not None and error:
            if self._runner.is_exact:
                raise with_inexact_remedy(error) from None
            self.least_failed_bytes[op.name] = largest_bytes
            return self._write_product(buffer, op, args, kwargs)
        recipe = self._find_recipe(op, args, kwargs)
        # Without paging, all that slicing can spare is a result.
        if not recipe or (recipe.written and not self._pager.is_enabled):
            return NotImplemented
        if not self._is_allowed(recipe):
            if error is None:
                return NotImplemented
            raise with_inexact_remedy(error) from None
        logger.debug("%s doesn't fit, and is sliced from now on at %s", op.name, format_size(largest_bytes))
        if not self._runner.is_slicing and self._unsliced.steps:
            self._unsliced.back_off()
        self._runner.is_slicing = True
        self.note_stream(tensors)
        self.least_failed_bytes[op.name] = largest_bytes
        if not is_in_optimizer(sys._getframe()):
            least_bytes = min(_DEFERRED_SHARE * largest_bytes, _MOST_WHOLE_SHARE * self._device.budget_bytes)
            self.least_deferred_bytes = min(self.least_deferred_bytes, least_bytes)
        return self._carry_out(op, args, recipe)

    def intercept(self, op: Op, args: Arguments, kwargs: Keywords) -> Any:
        """Slices an op, or else makes its operands whole and returns `NotImplemented`."""
        deferred, tensors = self._deferred, operands_of(args, kwargs)
        self.note_stream(tensors)
        for tensor in op.written_tensors(args, kwargs) if op.may_write else ():
            deferred.before_write(tensor)
        if op.name == "set_" and args[1:] and isinstance(args[1], UntypedStorage):
            self.before_unseen_use(args[1], is_write=False)
        read = () if op.reads_only_shape or not hollow.identities else map(deferred.storage_of, tensors)
        storages = [storage for storage in read if storage is not None]
        recipe, buffer = None, products.buffer_of(op, args, kwargs)
        if (
            (buffer is not None or rules.rule_for(op))
            and (storages or self._is_large(op, args, kwargs, tensors))
            and self._are_ours(tensors)
        ):
            if buffer is not None and not self._runner.is_exact:
                return self._write_product(buffer, op, args, kwargs)
            recipe = self._find_recipe(op, args, kwargs)
            if recipe and self._is_allowed(recipe):
                return self._carry_out(op, args, recipe)
        if not deferred.try_to_fill(storages, may_be_away=False):
            size_bytes = sum(map(UntypedStorage.nbytes, storages)) + _LEAST_SLICES * slice_bytes(self._device)
            size_bytes += guess_output_bytes(op, args, kwargs, tensors)
            hint = INEXACT_REMEDY if recipe or buffer is not None else ""
            raise self._runner.explain(op.name, size_bytes, hint)
        return NotImplemented

    def _is_large(self, op: Op, args: Arguments, kwargs: Keywords, tensors: list[Tensor]) -> bool:
        # What the program asks for to write to is made on a tier only if it has to be.
        is_buffer = op.reads_only_shape and not private.running_backward_node()
        is_buffer = is_buffer and all(self._deferred.storage_of(each) is None for each in tensors)
        if is_buffer or (self._runner.is_exact and rules.never_keeps_bits(op)):
            return False
        result_bytes = guess_output_bytes(op, args, kwargs, tensors)
        if _largest_bytes(result_bytes, tensors) >= self.least_failed_bytes.get(op.name, math.inf):
            return True
        return result_bytes >= self.least_deferred_bytes and not is_in_optimizer(sys._getframe())

    def _are_ours(self, tensors: list[Tensor]) -> bool:
        return not private.is_tracing() and all(
            self._device.is_plain(each)
            or self._deferred.storage_of(each) is not None
            or (private.has_plain_shape(each) and each.is_cpu and not each.dim())
            for each in tensors
        )

    def _find_recipe(self, op: Op, args: Arguments, kwargs: Keywords) -> SlicedCall | None:
        runner, device = self._runner, self._device.torch_device
        with unobserved():
            recipe = runner.attempt(partial(rules.find_recipe, op, args, kwargs, is_exact=runner.is_exact))
            devices = [each.device for each in tensors_in(args)]
            if not recipe or device not in devices + [each.device for each in recipe.operands]:
                return None
            recipe.settings = current_settings(device.type, is_tuned=True)
        return recipe

    def _is_allowed(self, recipe: SlicedCall) -> bool:
        with unobserved():
            if self._runner.attempt(partial(proofs.keeps_bits, recipe, slice_bytes(self._device))):
                return True
        if not self._runner.is_exact:
            shapes = [each.layout.shape for each in recipe.operands] + [
                each.layout.shape for each in recipe.results if each
            ]
            self._count_substitution(recipe.name, max(shapes, key=math.prod, default=recipe.extent))
        return not self._runner.is_exact

    def _count_substitution(self, name: str, shape: tuple[int, ...]) -> None:
        substitution = Substitution(current_place().module, name, " × ".join(map(str, shape)), "slices")
        self._tally.substitutions[substitution] += 1

    def _write_product(self, buffer: Tensor, op: Op, args: Arguments, kwargs: Keywords) -> Tensor:
        self._count_substitution(op.name, tuple(buffer.shape))
        return products.write_product(buffer, op, args, kwargs, self._run_op)

    def _carry_out(self, op: Op, args: Arguments, recipe: SlicedCall) -> Any:
        deferred = self._deferred
        self._tally.sliced_ops += 1
        self._has_sliced_in_step = True
        finish, reads = recipe.finish, [each for each in recipe.finish_reads if each is not None]
        recipe.finish, recipe.finish_reads = None, ()
        with unobserved():
            deferred.note_weights(filter(self._device.is_plain, tensors_in(args)))
            deferred.bind(recipe)
        if recipe.written:
            self._write(recipe, tensors_in(args)[0])
            return None if op.is_listwise else args[0]
        results: list[Any] = self._results_of(recipe)
        if finish:
            for tensor in reads:
                self.before_unseen_use(tensor, is_write=False)
            with unobserved(), self._runner.holding(reads):
                results = list(self._runner.attempt(partial(finish, *results)))
            results = [self._second_pass(each) if isinstance(each, SlicedCall) else each for each in results]
        return results if op.is_listwise else results[0] if len(results) == 1 else tuple(results)

    def _second_pass(self, recipe: SlicedCall) -> Tensor | None:
        recipe.settings = current_settings(self._device.torch_device.type, is_tuned=True)
        with unobserved():
            self._deferred.bind(recipe)
        return self._results_of(recipe)[0]

    def _write(self, recipe: SlicedCall, tensor: Tensor) -> None:
        deferred, operand = self._deferred, recipe.written[0]
        if not deferred.is_deferred(operand):
            deferred.make_now(recipe)
            return
        recipe.results = [SlicedResult(operand.layout, operand.device, operand.axes)]
        storage = deferred.defer(recipe, 0, tensor).untyped_storage()
        if deferred.hoards(recipe):
            deferred.fill(storage, may_be_away=True)

    def _results_of(self, recipe: SlicedCall) -> list[Tensor | None]:
        """Defers the large results, if it may, and makes the others in one pass."""
        deferred, device = self._deferred, self._device.torch_device
        # What narrows a chain no further would take a pass through all of it, for little.
        parts = [each.layout.distinct_bytes for each in recipe.operands if each.source.recipe]
        least_bytes = min(
            self.least_deferred_bytes, max(2 * slice_bytes(self._device), max(parts, default=math.inf))
        )
        large = [
            index
            for index, each in enumerate(recipe.results)
            if each and each.size_bytes >= least_bytes and each.device == device and not each.is_held
        ]
        large = large if large and self._may_defer(recipe) else []
        is_any_left = recipe.describe or len(large) < sum(map(bool, recipe.results))
        tensors = deferred.make_now(recipe, large) if is_any_left else {}
        tensors |= {index: deferred.defer(recipe, index) for index in large}
        return [tensors.get(index) for index in range(len(recipe.results))]

    def _may_defer(self, recipe: SlicedCall) -> bool:
        return (
            recipe.may_defer
            and not recipe.contracts
            # Autograd takes the address of a gradient that passes from one stream to another.
            and not (self._has_side_nodes and private.running_backward_node())
            and not self._deferred.hoards(recipe)
            and not is_in_optimizer(sys._getframe())
            # Without paging there may be no room for it, and a spoiled profile is better than an error.
            and not (self._pager.is_enabled and private.is_profiling_shapes())
        )

    # What no op announces

    def before_unseen_use(self, target: Tensor | UntypedStorage, *, is_write: bool) -> None:
        deferred = self._deferred
        with unobserved():
            storage = deferred.storage_of(target) if isinstance(target, Tensor) else target
            if is_write:
                deferred.before_write(target)
            if storage is not None:
                deferred.fill(storage, may_be_away=True)

    def before_addresses_are_taken(self) -> None:
        """Makes all tensors whole. On another thread it can't, since ops may be running meanwhile."""
        if self._runner.is_slicing and threading.get_ident() == self._thread:
            self.make_all_whole()

    def make_all_whole(self, most_bytes: Callable[[], float] = lambda: math.inf) -> None:
        """Makes tensors whole while there is room, up to a use of `most_bytes`. An error stops no other."""

        def fill(storage: UntypedStorage) -> None:
            if self._device.used_bytes() + storage.nbytes() <= most_bytes():
                self._deferred.try_to_fill([storage], may_be_away=True)

        with unobserved(), contextlib.suppress(SpillError), contextlib.ExitStack() as stack:
            for storage in reversed(self._deferred.storages()):
                stack.callback(fill, storage)

    def forget(self) -> None:
        """Drops the recipes, so that what is still deferred can't be read from now on."""
        self._deferred.forget()


def _largest_bytes(result_bytes: int, tensors: list[Tensor]) -> int:
    return max([result_bytes, *map(_bytes_of, tensors)])


def _bytes_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.itemsize
