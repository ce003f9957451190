"""What the table of costs remembers."""

import pytest
import torch

from superneurons._ops import costs
from superneurons._ops.op import Op


def test_a_full_table_forgets_only_the_shapes_that_ran_longest_ago(monkeypatch):
    monkeypatch.setattr(costs, "_MAX_SIGNATURES", 4)
    table, op = costs.CostTable(1e9), Op(torch.ops.aten.sin.default)

    def cost_at(length):
        return table.look_up(op, (torch.empty(length),), {})

    frequent, rare = cost_at(1), cost_at(2)
    for length in range(3, 20):
        cost_at(length)
        assert cost_at(1) is frequent
    assert cost_at(2) is not rare


def test_an_op_with_no_timing_is_priced_by_the_timed_ops_of_its_sort():
    table, small, large = costs.CostTable(1e9), torch.empty(256, 256), torch.empty(1024, 1024)
    sine, product = Op(torch.ops.aten.sin.default), Op(torch.ops.aten.mm.default)
    timed = table.look_up(sine, (small,), {}), table.look_up(product, (small, small), {})
    untimed = table.look_up(sine, (large,), {}), table.look_up(product, (large, large), {})
    guesses = [cost.seconds for cost in untimed]
    for cost, factor in zip(timed, (0.2, 3), strict=True):
        cost.add_timing(factor * cost.seconds)
    for _ in range(2):
        costs.correct_guesses([*timed, *untimed])
        assert [cost.seconds for cost in untimed] == pytest.approx([0.2 * guesses[0], 3 * guesses[1]])


@pytest.mark.parametrize(
    ("overload", "picking"),
    [
        (torch.ops.aten.index.Tensor, ([torch.tensor([3, 5])],)),
        (torch.ops.aten.index.Tensor, ([None, torch.tensor([[1], [2]]), torch.tensor([0, 1, 2])],)),
        (torch.ops.aten.index.Tensor, ([torch.ones(100, 8, dtype=torch.bool)],)),
        (torch.ops.aten.index_select.default, (0, torch.tensor([3, 5]))),
        (torch.ops.aten.index_select.default, (-1, torch.tensor([1] * 9))),
    ],
)
def test_a_batch_that_is_picked_from_a_dataset_is_guessed_at_its_own_size(overload, picking):
    args = torch.zeros(100, 8, 4, dtype=torch.uint8), *picking
    assert costs.CostTable(1e9).look_up(Op(overload), args, {}).peak_bytes == overload(*args).nbytes
