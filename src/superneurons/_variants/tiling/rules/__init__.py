"""Says which ops can be sliced, and how. Each rule gives None for a call that it doesn't cover."""

from functools import cache

from superneurons._base.errors import BudgetError
from superneurons._ops.op import Arguments, Keywords, Op
from superneurons._variants.tiling.calls import SlicedCall
from superneurons._variants.tiling.rules import (
    attention,
    elements,
    fibers,
    losses,
    moves,
    norms,
    products,
    resampling,
    windows,
)
from superneurons._variants.tiling.rules.arguments import NamedCall, Rule

_INEXACT: dict[str, Rule] = {**attention.RULES, **norms.RULES, **products.RULES, **windows.CONVOLUTIONS}
_RULES: dict[str, Rule] = {
    **_INEXACT,
    **elements.RULES,
    **fibers.RULES,
    **losses.RULES,
    **moves.RULES,
    **resampling.RULES,
    **windows.POOLS,
}
FINELY_SLICED = _RULES.keys() - attention.RULES.keys() | elements.ACTIVATIONS
"""With `exact=False`, these ops need little beside their weights. Attention needs a whole head."""


@cache
def rule_for(op: Op) -> Rule | None:
    if op.fills_its_results or not op.is_aten:
        return None
    return _RULES.get(op.name) or elements.rule_for(op)


def never_keeps_bits(op: Op) -> bool:
    return op.name in _INEXACT


def find_recipe(op: Op, args: Arguments, kwargs: Keywords, *, is_exact: bool) -> SlicedCall | None:
    call, rule = NamedCall(op, args, kwargs, is_exact=is_exact), rule_for(op)
    if not rule or call.named.get("pin_memory") or call.named.get("non_blocking"):
        return None
    if any(each.is_conj() or each.is_neg() for each in call.tensors):
        return None
    try:
        recipe = rule(call)
    except (RuntimeError, IndexError, ValueError) as error:
        if isinstance(error, BudgetError) or "memory" in str(error):
            raise
        return None  # The arguments are invalid, and the kernel will say how.
    return recipe if recipe and recipe.extent and all(recipe.extent) else None
