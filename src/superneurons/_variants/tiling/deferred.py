"""Defers tensors: their bytes aren't made until something needs them, and then only some at a time.

A deferred tensor has a hollow storage and a recipe. Recipes read other recipes and sources, never a tensor of
the program's, so nothing that the program does later can change what a deferred tensor holds.

Deferring is there to get through a chain in less memory. So a tensor becomes whole when it turns out to be
state, which the program updates from step to step, or when its sources would take more than it does.
"""

import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, UntypedStorage

from superneurons._backends import hollow
from superneurons._base import torch_private as private
from superneurons._base.errors import BudgetError
from superneurons._base.storages import Exposure, as_bytes, unobserved
from superneurons._memory.paging.pager import Pager
from superneurons._memory.store import Store
from superneurons._memory.writes import Writes
from superneurons._variants.tiling.calls import (
    Role,
    SlicedCall,
    SlicedResult,
    Source,
)

_EXPLANATION = (
    "This tensor is too large for the memory budget, so superneurons makes it slice by slice, and it was "
    "read out of its sight: on another thread, in compiled code, as in torch.tensor([tensor[0, 0]]), or "
    "in a child process or after the budget with no room to make it whole. Call its data_ptr() first, on "
    "the thread that made it, or raise the budget."
)
_KEPT_SOURCES_SHARE = 1.25
"""A kept tensor's sources may be this many times its size, as logits are before they are shifted."""
_MOST_SOURCES_IN_A_CHAIN = 3
"""A loss may read two models' logits. A chain that holds more than this many tensors is a running total."""
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)

RunSlices = Callable[[SlicedCall, list[UntypedStorage | None], bool], None]
"""Fills a recipe's hollow outputs, and is told whether they may end up on a tier."""


class Deferred:
    """Keeps the recipe of each deferred tensor, and the sources that recipes read."""

    def __init__(self, store: Store, pager: Pager, writes: Writes, run: RunSlices) -> None:
        self._store, self._pager, self._writes, self._run = store, pager, writes, run
        self._recipes: weakref.WeakKeyDictionary[UntypedStorage, SlicedCall] = weakref.WeakKeyDictionary()
        self.sources: weakref.WeakValueDictionary[int, Source] = weakref.WeakValueDictionary()
        self._step = 0

    def storages(self) -> list[UntypedStorage]:
        return list(self._recipes)

    def storage_of(self, tensor: Tensor) -> UntypedStorage | None:
        """Returns a tensor's storage if it is deferred."""
        if _identity_of(tensor) not in hollow.identities:
            return None
        storage = tensor.untyped_storage()
        return storage if storage in self._recipes else None

    def forget(self) -> None:
        self._recipes.clear()

    def end_step(self) -> None:
        """Makes whole each tensor that the program has kept, if that frees more memory than it takes."""
        self._step += 1
        for storage in self.storages():
            if _held_bytes(self._recipes[storage].sources()) > _KEPT_SOURCES_SHARE * storage.nbytes():
                self.try_to_fill([storage], may_be_away=True)

    def must_end_chain(self, recipe: SlicedCall) -> bool:
        """Says whether deferring its result would take too much work for a slice, or too much memory."""
        sources = recipe.sources()
        sizes = [each.size_bytes for each in recipe.results if each]
        largest_bytes = max([*sizes, *(each.storage.nbytes() for each in sources)])
        return recipe.is_too_long or _held_bytes(sources) > _MOST_SOURCES_IN_A_CHAIN * largest_bytes

    def note_weights(self, tensors: Iterable[Tensor]) -> None:
        for tensor in filter(private.is_of_parameter, tensors):
            self._store.tracker.track(tensor).is_weight = True

    def bind(self, recipe: SlicedCall) -> None:
        """Points its operands at the recipes of those that are deferred."""
        for operand in recipe.operands:
            assert isinstance(operand.base, Source)
            storage = operand.base.storage
            if maker := self._recipes.get(storage):
                (result,) = maker.results
                is_written_whole = operand.role is Role.WRITTEN and (
                    maker.step != self._step
                    or len(recipe.written) > 1
                    or recipe.rows * operand.row_items * operand.layout.dtype.itemsize != storage.nbytes()
                )
                if (
                    result
                    and result.dtype is operand.layout.dtype
                    and operand.role is not Role.WHOLE
                    and not is_written_whole
                ):
                    operand.base = maker
                    recipe.follow(maker, operand.role)
                    continue
                self.fill(storage, may_be_away=operand.role is not Role.WHOLE)
            operand.base = self.sources.setdefault(private.identity_of(storage), operand.base)
            self._list_for_paging(storage)

    def defer(self, recipe: SlicedCall, tensor: Tensor | None = None) -> Tensor:
        """Gives its result, or makes that the new content of a deferred `tensor`."""
        (result,) = recipe.results
        assert result
        tensor = _hollow_tensor(result) if tensor is None else tensor
        self._recipes[tensor.untyped_storage()], recipe.step = recipe, self._step
        for operand in recipe.operands:
            if isinstance(source := operand.base, Source) and self._may_change_unseen(source.storage):
                self.before_write(source.storage)
        return tensor

    def _may_change_unseen(self, storage: UntypedStorage) -> bool:
        tracker = self._store.tracker
        version = tracker.find(storage) or tracker.adopt(storage)
        if version.is_weight:
            # A weight that lies in a mapped checkpoint looks just like one that NumPy has lent.
            return version.exposure > Exposure.ADDRESS and version.owns_memory
        return bool(version.exposure)

    def make_now(self, recipe: SlicedCall) -> list[Tensor | None]:
        tensors = [] if recipe.written else [each and _hollow_tensor(each) for each in recipe.results]
        outputs = [None if tensor is None else tensor.untyped_storage() for tensor in tensors]
        self._run(recipe, outputs, True)
        return tensors

    def fill(self, storage: UntypedStorage, *, may_be_away: bool) -> None:
        """Makes it whole, if it is deferred."""
        if recipe := self._recipes.get(storage):
            self._run(recipe, [storage], may_be_away)
            del self._recipes[storage]

    def try_to_fill(self, storages: list[UntypedStorage], *, may_be_away: bool) -> bool:
        """Makes storages whole, and says whether there was room. An error would hold on to their memory."""
        try:
            for storage in storages:
                self.fill(storage, may_be_away=may_be_away)
        except BudgetError:
            return False
        return True

    def before_write(self, target: Tensor | UntypedStorage) -> None:
        """Makes the tensors that read its bytes whole, or gives them a copy if that takes less memory."""
        if isinstance(target, Tensor) and target.layout in _SPARSE_LAYOUTS:
            with unobserved():
                target = target._values() if target.is_sparse else target.values()
        identity = _identity_of(target) if isinstance(target, Tensor) else private.identity_of(target)
        if not (source := self.sources.get(identity)):
            return
        readers = [storage for storage, recipe in self._recipes.items() if source in recipe.sources()]
        others = {each for storage in readers for each in self._recipes[storage].sources()} - {source}
        if sum(map(UntypedStorage.nbytes, readers)) <= source.storage.nbytes() + _held_bytes(others):
            self.try_to_fill(readers, may_be_away=True)
        if any(storage in self._recipes for storage in readers):
            source.storage = self._writes.copy_of(source.storage, may_be_away=True)
            self._list_for_paging(source.storage)
        del self.sources[identity]

    def _list_for_paging(self, storage: UntypedStorage) -> None:
        """Lets a source be paged. No search would find one that only a recipe holds."""
        if self._pager.is_enabled:
            with unobserved():
                for page in self._store.table.pages_of([as_bytes(storage)]):
                    page.last_used = self._store.clock


def _held_bytes(sources: Iterable[Source]) -> int:
    """Adds up the sources that only recipes keep alive."""
    return sum(source.storage.nbytes() for source in sources if private.is_sole_owner(source))


def _identity_of(tensor: Tensor) -> int:
    try:
        return private.storage_identity(tensor)
    except RuntimeError:
        return 0  # It has no storage.


def _hollow_tensor(result: SlicedResult) -> Tensor:
    with unobserved():
        return hollow.make(*result, _EXPLANATION)
