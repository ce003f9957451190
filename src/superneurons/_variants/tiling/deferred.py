"""Tensors whose bytes aren't made until something needs them, and then only as many at a time as it needs.

A deferred tensor has a hollow storage and a recipe. Recipes read other recipes and sources, never a tensor of
the program's, so nothing that the program does later can change what a deferred tensor holds.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor, UntypedStorage

from superneurons._backends import hollow
from superneurons._base import torch_private as private
from superneurons._base.storages import Exposure, as_bytes, unobserved
from superneurons._memory.memory import Memory
from superneurons._variants.tiling.jobs import Job
from superneurons._variants.tiling.recipes import Doubt, Operand, Recipe, Result, Role, Source

_EXPLANATION = (
    "This tensor is too large for the memory budget, so superneurons makes it slice by slice, and it was "
    "read out of its sight: on another thread, in compiled code, as in torch.tensor([tensor[0, 0]]), or "
    "after a BudgetError had ended the budget. Call its data_ptr() first, on the thread that made it, or "
    "raise the budget."
)
_COPIED_GRAIN_BYTES = 4096
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class Deferred:
    def __init__(self, memory: Memory, run: Callable[[Job], None]) -> None:
        self._memory, self._run = memory, run
        self._recipes: weakref.WeakKeyDictionary[UntypedStorage, Recipe] = weakref.WeakKeyDictionary()
        self._sources: weakref.WeakValueDictionary[int, Source] = weakref.WeakValueDictionary()

    def storages(self) -> list[UntypedStorage]:
        return list(self._recipes)

    def storage_of(self, tensor: Tensor) -> UntypedStorage | None:
        """If it is deferred."""
        if _identity_of(tensor) not in hollow.identities:
            return None
        storage = tensor.untyped_storage()
        return storage if storage in self._recipes else None

    def forget(self) -> None:
        self._recipes.clear()

    def bind(self, recipe: Recipe) -> None:
        """Points its operands at the recipes of those that are deferred."""
        state = self._memory.store.state
        for operand in recipe.operands:
            assert isinstance(operand.base, Source)
            storage = operand.base.storage
            if maker := self._recipes.get(storage):
                (result,) = maker.results
                is_partial = operand.role is Role.WRITTEN and (
                    len(recipe.written) > 1
                    or recipe.rows * operand.row_items * operand.layout.dtype.itemsize != storage.nbytes()
                )
                if (
                    result
                    and result.dtype is operand.layout.dtype
                    and operand.role is not Role.WHOLE
                    and not is_partial
                ):
                    operand.base = maker
                    recipe.follow(maker, operand.role)
                    continue
                self.fill(storage, may_be_away=operand.role is not Role.WHOLE)
            operand.base = self._sources.setdefault(private.identity_of(storage), operand.base)
            if state.is_enabled:
                # The program may let go of its own tensor, and then no search would find this.
                for page in state.pages_of([operand.layout.over(storage)]):
                    page.last_used = self._memory.store.clock

    def defer(self, recipe: Recipe, tensor: Tensor | None = None) -> Tensor:
        """Gives its result, or makes that the new content of a deferred `tensor`."""
        (result,) = recipe.results
        assert result
        tensor = _hollow_tensor(result) if tensor is None else tensor
        self._recipes[tensor.untyped_storage()] = recipe
        for operand in recipe.operands:
            if isinstance(source := operand.base, Source) and self._may_change_unseen(source.storage):
                self.before_write(source.storage)
        return tensor

    def _may_change_unseen(self, storage: UntypedStorage) -> bool:
        tracker = self._memory.store.tracker
        version = tracker.find(storage) or tracker.adopt(storage)
        if version.is_weight:
            # A weight that lies in a mapped checkpoint looks just like one that NumPy has lent.
            return version.exposure > Exposure.ADDRESS and version.owns_memory
        return bool(version.exposure)

    def make_now(self, recipe: Recipe) -> list[Tensor | None]:
        tensors = [] if recipe.written else [each and _hollow_tensor(each) for each in recipe.results]
        heirs = [None if tensor is None else tensor.untyped_storage() for tensor in tensors]
        self._run(Job(self._memory, recipe, heirs, may_be_away=True))
        return tensors

    def fill(self, storage: UntypedStorage, *, may_be_away: bool) -> None:
        """Makes it whole, if it is deferred."""
        if recipe := self._recipes.get(storage):
            self._run(Job(self._memory, recipe, [storage], may_be_away=may_be_away))
            del self._recipes[storage]

    def before_write(self, target: Tensor | UntypedStorage) -> None:
        """Recipes that read its bytes get a copy of them."""
        if isinstance(target, Tensor) and target.layout in _SPARSE_LAYOUTS:
            with unobserved():
                target = target._values() if target.is_sparse else target.values()
        identity = _identity_of(target) if isinstance(target, Tensor) else private.identity_of(target)
        if source := self._sources.get(identity):
            size_bytes = source.storage.nbytes()
            with unobserved():
                operand = Operand.of(as_bytes(source.storage).view(-1, 1))
            result = Result((size_bytes,), torch.uint8, operand.device)
            recipe = Recipe(
                "clone",
                _as_it_is,
                (operand,),
                {},
                (size_bytes,),
                Doubt.NONE,
                grain_rows=_COPIED_GRAIN_BYTES,
                results=[result],
            )
            (copy,) = self.make_now(recipe)
            assert copy is not None
            source.storage = copy.untyped_storage()
            del self._sources[identity]
            if self._memory.store.state.is_enabled:
                self._memory.store.state.pages_of([copy])


def _as_it_is(rows: Tensor) -> Tensor:
    return rows


def _identity_of(tensor: Tensor) -> int:
    try:
        return private.storage_identity(tensor)
    except RuntimeError:
        return 0  # It has no storage.


def _hollow_tensor(result: Result) -> Tensor:
    with unobserved():
        return hollow.make(*result, _EXPLANATION)
