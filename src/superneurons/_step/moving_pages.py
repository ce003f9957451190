"""Keeps a GPU's pages in place for kernels that are no op's. Only there does paging change an address."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from superneurons._backends import storage_impl
from superneurons._base import torch_private as private
from superneurons._base.storages import Exposure
from superneurons._memory.memory import Memory
from superneurons._memory.paging import pages
from superneurons._memory.paging.pager import is_frozen_weight, is_quantized_weight
from superneurons._memory.records import Saved
from superneurons._plan.step import MIN_PAGE_BYTES
from superneurons._step.observer import Observer
from superneurons._variants.optimizers import is_pytorchs


class MovingPages:
    def __init__(self, memory: Memory, observer: Observer) -> None:
        self._observer, self._steps = observer, observer.steps
        self._device, self._store, self._pager = memory.device, memory.store, memory.pager
        self._runner, self._tracker, self._lock = memory.runner, memory.store.tracker, memory.lock
        self._using_ops: set[type] = set()
        self._versions_before: dict[type, list[tuple[Tensor, object]]] = {}

    def before_using_allocation(self, tensor: Tensor) -> None:
        """Stops watching a storage, for two calls that PyTorch gets wrong on one that is copy-on-write."""
        with private.no_torch_function():
            if self._pager.is_active and pages.known_pages([tensor]):
                storage_impl.stop_watching(tensor.untyped_storage())

    def before_capture(self, graph: object) -> None:
        """Waits for the copies of state, which a capture couldn't."""
        with self._lock:
            self._pager.finish_copies()

    def before_write(
        self,
        storage: UntypedStorage,
        tensor: Tensor | None,
        exposure: Exposure,
        expects_kernels: Callable[[], bool],
    ) -> bool:
        """Readies a page, and returns whether it has to stay where it is for the rest of the step."""
        pager, store = self._pager, self._store
        if storage.nbytes() < MIN_PAGE_BYTES:
            return False
        if exposure > Exposure.ADDRESS:
            pager.fix(storage, self._runner.allocate)
            return False
        page = self._store.table.page_of(storage)
        if tensor is not None and private.is_of_parameter(tensor):
            page.is_frozen = is_frozen_weight(tensor)
        is_in_step = self._steps.follower is not None
        is_write = not (is_in_step and tensor is not None and is_quantized_weight(tensor))
        is_for_the_step = bool(exposure) and is_in_step and not page.is_frozen
        # A storage's own address only tells storages apart, as in `torch.save`, and no kernel follows.
        if tensor is not None and pager.is_active:
            self._steps.on_use([page])
        allocate = self._runner.allocate if tensor is not None else None
        is_sure = page.is_unreachable and (not exposure or expects_kernels())
        pager.use_unseen(page, allocate, is_write=is_write, is_sure=is_sure)
        if exposure and not page.is_unreachable:
            pager.give_address(
                page, is_for_the_step=is_for_the_step, is_compared=tensor is None and not is_in_step
            )
        return is_for_the_step and not store.in_use.region

    # Custom functions

    @staticmethod
    def operands_of_backward(context: Any) -> list[Tensor]:
        """Lists a function's saves. That can load them, so it can't wait until the allocator calls back."""
        saves = (each for each in private.saved_by_function(context) if isinstance(each, Saved))
        return [each.tensor for each in saves if not each.entry]

    def fetch_weights(self, tensors: list[Tensor]) -> None:
        """Brings in a custom function's weights, which an extension would read across the link."""
        with private.no_torch_function(), private.not_intercepting(), self._lock:
            weights = [
                each for each in tensors if self._device.is_plain(each) and private.is_of_parameter(each)
            ]
            if not self._store.in_use.affords(sum(weight.nbytes for weight in weights)):
                return
            used = self._store.table.pages_of(weights)
            self._steps.on_use(used)
            for page in used:
                self._pager.use_unseen(page, self._runner.allocate, is_write=False)
            if used and (recording := self._steps.recording):
                recording.add_op(
                    "unseen read", list(map(self._observer.version_of, weights)), [], None, False
                )

    # Optimizers

    def before_update(self, optimizer: Optimizer, weights: list[Tensor]) -> None:
        """Keeps copies out of the way of an optimizer that hands tensors straight to a kernel, as Apex does.

        Its writes would outdate them. So until it is seen to write every weight by ops, none is made ahead.
        """
        if type(optimizer) not in self._using_ops and not is_pytorchs(optimizer):
            self._pager.forget_copies()
            self._steps.leave_plan()
            updated = filter(self._device.is_plain, (each for each in weights if each.grad is not None))
            self._versions_before[type(optimizer)] = [(each, self._tracker.track(each)) for each in updated]

    def after_update(self, optimizer: Optimizer) -> None:
        if before := self._versions_before.pop(type(optimizer), None):
            with self._lock, private.no_torch_function():
                if all(self._tracker.track(weight) is not version for weight, version in before):
                    self._using_ops.add(type(optimizer))
