"""Splits work on lists of tensors, which foreach and fused optimizers would otherwise need all at once."""

from collections.abc import Callable, Sequence
from itertools import accumulate, combinations
from operator import attrgetter, mul
from typing import Any

import torch
from torch import Tensor

from superneurons._backends.base import Device
from superneurons._base.sizes import MIB
from superneurons._memory.paging.pager import Pager
from superneurons._ops.op import Arguments, Keywords, Op

_LEAST_GROUP_BYTES, _MOST_GROUP_BYTES = 2 * MIB, 512 * MIB


def group_bytes(device: Device, pager: Pager) -> int:
    """Returns how much of a list is worked on at once. While paging, it is the same from step to step."""
    paged_bytes = min(max(device.budget_bytes // 64, _LEAST_GROUP_BYTES), _MOST_GROUP_BYTES)
    return paged_bytes if pager.is_active else max(paged_bytes, device.free_bytes() // 2)


def _slices(lists: Sequence[Sequence[Any]], limit_bytes: int, *, has_two_paths: bool = True) -> list[slice]:
    starts, total_bytes = [0], 0
    # No part has only tensors without dimensions, which could take another path than the whole list.
    sizes = (
        [item.numel() * item.itemsize if isinstance(item, Tensor) and item.ndim else 0 for item in items]
        for items in lists
    )
    for position, row_bytes in enumerate(map(sum, zip(*sizes, strict=True))):
        if total_bytes and row_bytes and total_bytes + row_bytes > limit_bytes:
            starts.append(position)
            total_bytes = 0
        total_bytes += row_bytes
    if len(starts) > 1 and has_two_paths and not _parts_take_the_same_path(lists):
        return [slice(None)]
    return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], None], strict=True)]


def _parts_take_the_same_path(lists: Sequence[Sequence[Any]]) -> bool:
    """Says whether every position of the lists is alike in all that chooses a foreach op's kernel.

    On a GPU, one fused kernel serves a call whose tensors share a device and a dtype, are dense, have the
    same shape and strides at each position, and aren't promoted by their scalars. Any other call runs tensor
    by tensor, which rounds differently. A CPU has only that path.
    """
    if all(item.is_cpu for items in lists for item in items if isinstance(item, Tensor)):
        return True
    if _are_plainly_alike(lists):
        return True
    if any(len(set(map(_kind_of, items))) > 1 for items in lists):
        return False
    shaped = [items for items in lists if any(isinstance(item, Tensor) and item.ndim for item in items)]
    return all(len(set(map(_line_up, *pair))) == 1 for pair in combinations(shaped, 2))


def _are_plainly_alike(lists: Sequence[Sequence[Any]]) -> bool:
    """Recognizes the usual case quickly, in which an optimizer's lists have contiguous tensors that match."""
    if not all(set(map(type, items)) <= {Tensor, torch.nn.Parameter} for items in lists):
        return False
    if any(len(set(map(attrgetter("device", "dtype", "layout"), items))) > 1 for items in lists):
        return False
    shapes = {tuple(map(attrgetter("shape"), items)) for items in lists}
    is_dense = all(
        items[0].layout is torch.strided and all(map(Tensor.is_contiguous, items)) for items in lists
    )
    return is_dense and sum(map(any, shapes)) <= 1


def suit_the_fused_kernel(tensors: Sequence[Tensor]) -> bool:
    """Says whether these, at one position of a foreach op's lists, leave a GPU's fused kernel open to it."""
    first = tensors[0]
    kind = first.device, first.dtype, True
    return all(_kind_of(each) == kind and _line_up(first, each) for each in tensors)


def _kind_of(item: object) -> object:
    return (item.device, item.dtype, _is_dense(item)) if isinstance(item, Tensor) else type(item)


def _is_dense(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided:
        return False
    if tensor.is_contiguous():
        return True
    strides, sizes = zip(*sorted(_strides_and_sizes(tensor)), strict=True)
    return strides == tuple(accumulate(sizes[:-1], mul, initial=1))


def _line_up(first: object, second: object) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor) and first.shape == second.shape):
        return False
    is_strided = first.layout is second.layout is torch.strided
    return is_strided and (
        first.stride() == second.stride() or _strides_and_sizes(first) == _strides_and_sizes(second)
    )


def _strides_and_sizes(tensor: Tensor) -> list[tuple[int, int]]:
    return [(stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size != 1]


def split_call(
    op: Op, args: Arguments, kwargs: Keywords, limit_bytes: int
) -> list[tuple[Arguments, Keywords]]:
    """Splits a call into several, for an op that treats each position of its lists separately."""
    named = dict(zip(op.positions, args, strict=False)) | kwargs
    # The scalars may be a tensor, with one element for each position.
    lists = {name: item for name, item in named.items() if (type(item) is list and item) or name == "scalars"}
    if len(set(map(len, lists.values()))) != 1 or set(lists) == {"scalars"}:
        return [(args, kwargs)]  # the kernel will say what is wrong
    calls, columns = [], [argument for argument in lists.values() if type(argument) is list]
    for part in _slices(columns, limit_bytes, has_two_paths=not op.name.startswith("_fused_")):
        values = [lists[name][part] if name in lists else argument for name, argument in named.items()]
        calls.append((tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))))
    return calls


class _GroupKey(tuple[Any, ...]):
    """Holds a device and a dtype, as optimizers expect, but lets several groups have the same."""

    __slots__ = ()
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


def splitting_groups(group: Callable[..., Any], device: Device, pager: Pager) -> Callable[..., Any]:
    """Lets an optimizer finish one group before the next, so that its state passes through memory once."""

    def split_groups(*args: Any, **kwargs: Any) -> Any:
        groups, limit_bytes = group(*args, **kwargs), group_bytes(device, pager)
        # The first list has the weights, and the others are no larger. Most steps needn't look at those.
        sizes = (
            sum(each.numel() * each.itemsize for each in lists[0]) * len(lists)
            for lists, _ in groups.values()
        )
        if max(sizes, default=0) <= limit_bytes:
            return groups
        return {
            _GroupKey(key): ([items[part] for items in lists], indices and indices[part])
            for key, (lists, indices) in groups.items()
            for part in _slices([items for items in lists if items], limit_bytes)
        }

    return split_groups
