"""Defers tensors: their bytes aren't made until something needs them, and then only some at a time.

A deferred tensor has a hollow storage and a recipe. Recipes read other recipes and sources, never a tensor of
the program's, so nothing that the program does later can change what a deferred tensor holds.

Deferring is there to get through a chain in less memory. So a tensor becomes whole when it turns out to be
state, which the program updates from step to step, or when its sources would take more than it does.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, UntypedStorage

from superneurons._backends import hollow
from superneurons._base import torch_private as private
from superneurons._base.errors import BudgetError
from superneurons._base.storages import Exposure, as_bytes, unobserved
from superneurons._memory.memory import Memory
from superneurons._variants.tiling.calls import Doubt, Role, SlicedCall, SlicedOperand, SlicedResult, Source
from superneurons._variants.tiling.jobs import SlicedJob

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
_COPIED_GRAIN_BYTES = 4096
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class Deferred:
    """Keeps the recipe of each deferred tensor, and the sources that recipes read."""

    def __init__(self, memory: Memory, run: Callable[[SlicedJob], None]) -> None:
        self._memory, self._run = memory, run
        self._recipes: weakref.WeakKeyDictionary[UntypedStorage, SlicedCall] = weakref.WeakKeyDictionary()
        self._sources: weakref.WeakValueDictionary[int, Source] = weakref.WeakValueDictionary()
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
                self._fill_if_there_is_room([storage])

    def must_end_chain(self, recipe: SlicedCall) -> bool:
        """Says whether deferring its result would take too much work for a slice, or too much memory."""
        sources = recipe.sources()
        sizes = [each.size_bytes for each in recipe.results if each]
        largest_bytes = max([*sizes, *(each.storage.nbytes() for each in sources)])
        return recipe.is_too_long or _held_bytes(sources) > _MOST_SOURCES_IN_A_CHAIN * largest_bytes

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
            operand.base = self._sources.setdefault(private.identity_of(storage), operand.base)
            if self._memory.pager.is_enabled:
                # The program may let go of its own tensor, and then no search would find this.
                for page in self._memory.store.table.pages_of([operand.layout.over(storage)]):
                    page.last_used = self._memory.store.clock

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
        tracker = self._memory.store.tracker
        version = tracker.find(storage) or tracker.adopt(storage)
        if version.is_weight:
            # A weight that lies in a mapped checkpoint looks just like one that NumPy has lent.
            return version.exposure > Exposure.ADDRESS and version.owns_memory
        return bool(version.exposure)

    def make_now(self, recipe: SlicedCall) -> list[Tensor | None]:
        tensors = [] if recipe.written else [each and _hollow_tensor(each) for each in recipe.results]
        heirs = [None if tensor is None else tensor.untyped_storage() for tensor in tensors]
        self._run(SlicedJob(self._memory, recipe, heirs, may_be_away=True))
        return tensors

    def fill(self, storage: UntypedStorage, *, may_be_away: bool) -> None:
        """Makes it whole, if it is deferred."""
        if recipe := self._recipes.get(storage):
            self._run(SlicedJob(self._memory, recipe, [storage], may_be_away=may_be_away))
            del self._recipes[storage]

    def _fill_if_there_is_room(self, storages: list[UntypedStorage]) -> None:
        with contextlib.suppress(BudgetError):
            for storage in storages:
                self.fill(storage, may_be_away=True)

    def before_write(self, target: Tensor | UntypedStorage) -> None:
        """Makes the tensors that read its bytes whole, or gives them a copy if that takes less memory."""
        if isinstance(target, Tensor) and target.layout in _SPARSE_LAYOUTS:
            with unobserved():
                target = target._values() if target.is_sparse else target.values()
        identity = _identity_of(target) if isinstance(target, Tensor) else private.identity_of(target)
        if not (source := self._sources.get(identity)):
            return
        readers = [storage for storage, recipe in self._recipes.items() if source in recipe.sources()]
        others = {each for storage in readers for each in self._recipes[storage].sources()} - {source}
        if sum(map(UntypedStorage.nbytes, readers)) <= source.storage.nbytes() + _held_bytes(others):
            self._fill_if_there_is_room(readers)
        if any(storage in self._recipes for storage in readers):
            source.storage = self._copy_of(source.storage)
        del self._sources[identity]

    def _copy_of(self, storage: UntypedStorage) -> UntypedStorage:
        shape = (storage.nbytes(),)
        with unobserved():
            operand = SlicedOperand.of(as_bytes(storage).view(-1, 1))
        recipe = SlicedCall(
            (operand,), {}, "clone", _as_it_is, shape, Doubt.NONE, grain_rows=_COPIED_GRAIN_BYTES
        )
        recipe.results = [SlicedResult(shape, torch.uint8, operand.device)]
        (copy,) = self.make_now(recipe)
        assert copy is not None
        if self._memory.pager.is_enabled:
            self._memory.store.table.pages_of([copy])
        return copy.untyped_storage()


def _held_bytes(sources: Iterable[Source]) -> int:
    """Adds up the sources that only recipes keep alive."""
    return sum(source.storage.nbytes() for source in sources if private.is_sole_owner(source))


def _as_it_is(rows: Tensor) -> Tensor:
    return rows


def _identity_of(tensor: Tensor) -> int:
    try:
        return private.storage_identity(tensor)
    except RuntimeError:
        return 0  # It has no storage.


def _hollow_tensor(result: SlicedResult) -> Tensor:
    with unobserved():
        return hollow.make(*result, _EXPLANATION)
