"""Defers tensors: their bytes aren't made until something needs them, and then only some at a time.

A deferred tensor has a hollow storage and a recipe. Recipes read other recipes and sources, never a tensor of
the program's, so nothing that the program does later can change what a deferred tensor holds.

Deferring is there to get through a chain in less memory. So a tensor becomes whole when it turns out to be
state, which the program updates from step to step, or when its sources would take more than it does.
"""

import contextlib
import weakref
from collections.abc import Callable, Container, Iterable
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from superneurons._backends import hollow
from superneurons._base import torch_private as private
from superneurons._base.errors import BudgetError
from superneurons._base.storages import Exposure, as_bytes, unobserved
from superneurons._memory.paging.pager import Pager
from superneurons._memory.store import Store
from superneurons._memory.writes import Writes
from superneurons._variants.tiling import boxes, survey
from superneurons._variants.tiling.calls import RoundingRisk, SlicedCall, SlicedOperand, SlicedResult, Source
from superneurons._variants.tiling.jobs import OutputFor
from superneurons._variants.tiling.survey import Slicing, Speeds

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
_MOST_DEPTH = 64
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)

RunSlices = Callable[[SlicedCall, Slicing, OutputFor, bool], None]
"""Fills a recipe's hollow outputs, and is told whether they may end up on a tier."""


class Deferred:
    """Keeps the recipe of each deferred tensor, and the sources that recipes read."""

    def __init__(
        self, store: Store, pager: Pager, writes: Writes, run: RunSlices, speeds: Callable[[], Speeds]
    ) -> None:
        self._store, self._pager, self._writes, self._run, self._speeds = store, pager, writes, run, speeds
        self._deferred: weakref.WeakKeyDictionary[UntypedStorage, Source] = weakref.WeakKeyDictionary()
        self.sources: weakref.WeakValueDictionary[int, Source] = weakref.WeakValueDictionary()
        """These have the program's own storages, by their identity."""
        self._step = 0

    def storages(self) -> list[UntypedStorage]:
        return list(self._deferred)

    def storage_of(self, tensor: Tensor) -> UntypedStorage | None:
        """Returns a tensor's storage if it is deferred."""
        if _identity_of(tensor) not in hollow.identities:
            return None
        storage = tensor.untyped_storage()
        return storage if storage in self._deferred else None

    def forget(self) -> None:
        self._deferred.clear()

    def end_step(self) -> None:
        """Makes whole each tensor that the program has kept, if that frees more memory than it takes."""
        self._step += 1
        for storage in self.storages():
            if _held_bytes(_read_by(self._deferred[storage])) > _KEPT_SOURCES_SHARE * storage.nbytes():
                self.try_to_fill([storage], may_be_away=True)

    def hoards(self, recipe: SlicedCall) -> bool:
        """Says whether deferring its results would keep much more alive than they take."""
        sources = recipe.sources()
        sizes = [each.size_bytes for each in recipe.results if each]
        largest_bytes = max([*sizes, *(each.size_bytes for each in sources)])
        held_bytes = _held_bytes(sources)
        # A gradient that waits for its other terms is better made whole than have its sources paged.
        is_gradient = private.running_backward_node() is not None
        if is_gradient and sum(sizes) < held_bytes / 2 and sum(sizes) <= self._speeds().resident_bytes:
            return True
        return held_bytes > _MOST_SOURCES_IN_A_CHAIN * largest_bytes

    def note_weights(self, tensors: Iterable[Tensor]) -> None:
        for tensor in filter(private.is_of_parameter, tensors):
            self._store.tracker.track(tensor).is_weight = True

    def bind(self, recipe: SlicedCall) -> None:
        """Points its operands at the recipes of those that are deferred."""
        for operand in recipe.operands:
            storage = operand.source.storage
            assert storage is not None
            if source := self._deferred.get(storage):
                if self._may_follow(recipe, operand, source):
                    operand.source = source
                    source.readers.add(recipe)
                    continue
                self.fill(storage, may_be_away=not operand.is_held)
            operand.source = self.sources.setdefault(private.identity_of(storage), operand.source)
            self._list_for_paging(storage)

    def _may_follow(self, recipe: SlicedCall, operand: SlicedOperand, source: Source) -> bool:
        layout = operand.layout
        if operand.is_held or (source.recipe and source.result.layout.dtype is not layout.dtype):
            return False
        if not operand.is_written:
            return True
        is_new = not source.recipe or source.recipe.step == self._step
        is_all = boxes.is_dense(layout) and layout.distinct_bytes == source.size_bytes
        return is_new and is_all and recipe.may_defer and len(recipe.written) == 1

    def is_deferred(self, operand: SlicedOperand) -> bool:
        """Says whether a bound operand was a deferred tensor."""
        storage = operand.source.storage
        return storage is None or self.sources.get(private.identity_of(storage)) is not operand.source

    def defer(self, recipe: SlicedCall, index: int, tensor: Tensor | None = None) -> Tensor:
        """Gives one of its results, or makes that the new content of a deferred `tensor`."""
        source = Source(None, recipe, index)
        tensor = _hollow_tensor(source.result) if tensor is None else tensor
        if before := self._deferred.get(tensor.untyped_storage()):
            before.readers.discard(tensor.untyped_storage())
        self._deferred[tensor.untyped_storage()], recipe.step = source, self._step
        source.readers.add(tensor.untyped_storage())
        for operand in recipe.operands:
            storage = operand.source.storage
            if storage is not None and not self.is_deferred(operand) and self._may_change_unseen(storage):
                self.before_write(storage)
        while recipe.depth() > _MOST_DEPTH and (narrowest := survey.narrowest(recipe)):
            self._keep(narrowest)
        return tensor

    def _may_change_unseen(self, storage: UntypedStorage) -> bool:
        tracker = self._store.tracker
        version = tracker.find(storage) or tracker.adopt(storage)
        if version.is_weight:
            # A weight that lies in a mapped checkpoint looks just like one that NumPy has lent.
            return version.exposure > Exposure.ADDRESS and version.owns_memory
        return bool(version.exposure)

    def make_now(self, recipe: SlicedCall, skipped: Container[int] = ()) -> dict[int, Tensor]:
        tensors = {}

        def output_for(index: int, result: SlicedResult) -> UntypedStorage | None:
            if index in skipped:
                return None
            tensors[index] = _hollow_tensor(result)
            return tensors[index].untyped_storage()

        self._make(recipe, output_for, may_be_away=True)
        return tensors

    def fill(self, storage: UntypedStorage, *, may_be_away: bool) -> None:
        """Makes it whole, if it is deferred."""
        if source := self._deferred.get(storage):
            recipe, wanted = (source.recipe, source.index) if source.recipe else (_copying(source), 0)
            self._make(recipe, lambda index, _: storage if index == wanted else None, may_be_away=may_be_away)
            del self._deferred[storage]

    def _make(self, recipe: SlicedCall, output_for: OutputFor, *, may_be_away: bool) -> None:
        """Runs a recipe, after cutting its chain wherever that pays."""
        speeds, is_in_backward = self._speeds(), private.running_backward_node() is not None
        find_cut = partial(survey.best_cut, recipe, speeds, is_in_backward=is_in_backward)
        with contextlib.ExitStack() as afterwards:
            while True:
                slicing = survey.survey(recipe, speeds)
                if not (source := find_cut(slicing) if slicing else survey.narrowest(recipe)):
                    break
                if slicing and source in slicing.oversized and _is_cheap_copy(source, slicing):
                    afterwards.callback(_defer_again, source, source.recipe)
                self._keep(source)
            slicing = slicing or Slicing(recipe.extent, 0, 0, 0, {}, [])
            for source, avoidable in slicing.avoidable.items():
                source.passes += 1
                source.wasteful_passes += avoidable.repeated_seconds > 0
            self._run(recipe, slicing, output_for, may_be_away)

    def _keep(self, source: Source) -> None:
        """Gives a source its bytes in place of its recipe. The program's tensor stays hollow."""
        recipe, storage = source.recipe, _hollow_tensor(source.result).untyped_storage()
        assert recipe
        try:
            self._make(recipe, lambda index, _: storage if index == source.index else None, may_be_away=True)
        except BudgetError:
            source.may_be_kept = False
            return
        source.storage, source.recipe = storage, None
        self._list_for_paging(storage)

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
        readers = [storage for storage, each in self._deferred.items() if source in _read_by(each)]
        others = {each for storage in readers for each in _read_by(self._deferred[storage])} - {source}
        if sum(map(UntypedStorage.nbytes, readers)) <= source.size_bytes + _held_bytes(others):
            self.try_to_fill(readers, may_be_away=True)
        if source.storage is not None and any(storage in self._deferred for storage in readers):
            source.storage = self._writes.copy_of(source.storage, may_be_away=True)
            self._list_for_paging(source.storage)
        del self.sources[identity]

    def _list_for_paging(self, storage: UntypedStorage) -> None:
        """Lets a source be paged. No search would find one that only a recipe holds."""
        if self._pager.is_enabled:
            with unobserved():
                for page in self._store.table.pages_of([as_bytes(storage)]):
                    page.last_used = self._store.clock


def _read_by(source: Source) -> list[Source]:
    return source.recipe.sources() if source.recipe else [source]


def _is_cheap_copy(source: Source, slicing: Slicing) -> bool:
    """Says whether a source is made without products from as many bytes as it has, like a norm's result."""
    read_bytes = sum(each.size_bytes for each in _read_by(source))
    is_small = read_bytes <= _KEPT_SOURCES_SHARE * source.size_bytes
    return is_small and not slicing.avoidable[source].arithmetic_seconds


def _defer_again(source: Source, recipe: SlicedCall | None) -> None:
    source.recipe, source.storage = recipe, None


def _copying(source: Source) -> SlicedCall:
    assert source.storage is not None
    layout, device = boxes.dense(torch.uint8, [source.size_bytes]), source.storage.device
    operand, result = SlicedOperand(layout, (0,), device, source), SlicedResult(layout, device, (0,))
    return SlicedCall((operand,), {}, "clone", Tensor.detach, layout.shape, RoundingRisk.NONE, [result])


def _held_bytes(sources: Iterable[Source]) -> int:
    """Adds up the sources that only recipes keep alive."""
    return sum(source.size_bytes for source in sources if private.is_sole_owner(source))


def _identity_of(tensor: Tensor) -> int:
    try:
        return private.storage_identity(tensor)
    except RuntimeError:
        return 0  # It has no storage.


def _hollow_tensor(result: SlicedResult) -> Tensor:
    with unobserved():
        return hollow.make(result.layout, result.device, _EXPLANATION)
