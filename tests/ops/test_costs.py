"""What the table of costs remembers."""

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
