"""Takes saved tensors from autograd, and gives them back."""

import weakref

from torch import Tensor, UntypedStorage

from superneurons._base import torch_private as private
from superneurons._base.storages import Layout, counter_of
from superneurons._memory.records import Entry, Saved
from superneurons._memory.store import Store
from superneurons._step.saver import Saver

pack, unpack = Saver.pack, Saver.unpack


def hold(store: Store, saved: Saved) -> Entry:
    tensor = saved.tensor
    entry = store.table.activation_of(store.tracker.track(tensor), tensor.untyped_storage())
    entry.last_used = store.clock
    if saved.origin:
        entry.version.module, entry.version.op_name = saved.origin
    saved.layout, saved.leaf = Layout.of(tensor), None if tensor.requires_grad else weakref.ref(tensor)
    saved.entry, saved.tensor = entry, counter_of(tensor)
    return entry


def hold_all(store: Store) -> None:
    pass


def view(saved: Saved, storage: UntypedStorage, is_only_read: bool) -> Tensor:
    if saved.leaf and (leaf := saved.leaf()) is not None:
        return leaf
    with private.only_kernels():
        restored = saved.layout.over(storage)
    if is_only_read:
        return restored
    # Sharing the counter matters if backward edits this, or is itself differentiated and saves it again.
    with private.tracking_versions():
        tensor = saved.tensor.detach()
    with private.only_kernels():
        tensor.data = restored
    return tensor
