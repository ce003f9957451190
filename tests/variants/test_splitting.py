"""Splitting a list never changes which of a GPU's two kernels a tensor gets."""

from functools import partial

import pytest
import torch

from superneurons._base.torch_private import find_op
from superneurons._ops.op import Op
from superneurons._variants.splitting import split_call

# A meta tensor is no CPU tensor, and has all that the choice depends on.
matrix = partial(torch.empty, 8, 8, device="meta")


def parts(*lists, op="aten::_foreach_mul.List"):
    return [len(args[0]) for args, _ in split_call(Op(find_op(op)), lists, {}, 1)]


@pytest.mark.parametrize(
    "odd_pair",
    [
        (matrix(dtype=torch.float16), matrix(dtype=torch.float16)),
        (matrix(), matrix(dtype=torch.float16)),
        (matrix(), matrix().t()),
        (matrix(), matrix()[0]),
        (matrix()[:, ::2], matrix()[:, ::2]),
        (torch.empty(8, 8), torch.empty(8, 8)),
    ],
    ids=["dtype", "the other's dtype", "strides", "shape", "gaps", "device"],
)
def test_a_mixed_list_stays_whole(odd_pair):
    assert parts(*([matrix(), matrix(), odd] for odd in odd_pair)) == [3]


def test_a_list_stays_whole_if_some_scalars_promote():
    counts = [matrix(dtype=torch.int64)] * 2
    assert parts(counts, [2, 0.5], op="aten::_foreach_mul.ScalarList") == [2]


def test_lists_that_have_one_path_are_split():
    dense = [matrix(), matrix().t(), matrix()[0]]
    assert parts(dense, dense) == [1, 1, 1]
    on_the_cpu = [torch.empty(8), torch.empty(8)[::2].double()]
    assert parts(on_the_cpu, on_the_cpu) == [1, 1]


def test_tensors_without_dimensions_are_never_left_alone():
    number = matrix()[0, 0]
    assert parts([number, matrix(), number, matrix(), number], [number] * 5) == [3, 2]
