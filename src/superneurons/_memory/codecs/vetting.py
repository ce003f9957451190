"""Finds out which saved tensors backward could take rounded.

A saved-tensor hook isn't told who is saving. But each node of the graph lists what it has saved, and a
later save leads back to that node. So the graph is walked as it grows, each node once.
A save that no walk reaches is never rounded.

Rounding moves a small number as far as its large neighbours. In `log(a * b)`, backward multiplies a
tiny b by an exact and huge 1/ab, which would blow that error up. So a factor of the gradient is rounded
only if all ops between it and the layers on both sides have bounded derivatives. A layer ends the search
because it mixes its inputs, after which a large gradient no longer falls on just the small factors.

A float32 result of sigmoid or tanh is rounded with a small relative error instead, which nothing blows up.
That is so even between layers, so that its codec never depends on how much of the graph there is so far.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.autograd.function import BackwardCFunction

from superneurons._base import torch_private as private
from superneurons._base.storages import Layout
from superneurons._memory.codecs import allowlist
from superneurons._memory.codecs.relative_rounding import RelativeRounding
from superneurons._memory.codecs.rounding import BLOCK_ITEMS, Rounding
from superneurons._memory.records import Saved

_MAX_OPS_ON_WEIGHTS = 8
_MAX_OPS_BETWEEN_LAYERS = 12


class _NodeKind(Enum):
    LAYER = auto()
    """It is a product with a weight, or a norm that scales each block of its input as a whole."""
    CHANNEL_NORM = auto()
    """It is a batch or group norm that scales parts of a block differently."""
    BOUNDED = auto()
    UNBOUNDED = auto()
    """It is any other node, including one that we don't know."""


@dataclass(slots=True, eq=False)
class _Node:
    """Holds what is known of one of autograd's nodes. Holding the node itself would keep its graph alive."""

    kind: _NodeKind = _NodeKind.UNBOUNDED
    is_vetted: bool = False
    follows_layers: bool = False
    """It says whether only bounded ops lie between the layers before it and its result."""
    readers: list["_Node"] = field(default_factory=list)
    unlisted_saves: int = 0
    """It counts the saves of its results by ops that are off the allowlist, or that no walk has reached."""


class Vetting:
    def __init__(self) -> None:
        self._nodes: defaultdict[int, _Node] = defaultdict(_Node)
        self._makers: WeakKeyDictionary[Saved, _Node] = WeakKeyDictionary()
        """Each unlisted save has the node that made its tensor."""
        self._savers: WeakKeyDictionary[Saved, _Node] = WeakKeyDictionary()
        """Each tolerant save that also depends on what follows its node has that node."""
        self._relative: WeakSet[Saved] = WeakSet()
        """These are the saves whose storage may only be rounded with a small relative error."""

    def begin_step(self) -> None:
        self._nodes.clear()

    def may_round(self, saved: Saved) -> bool:
        """Says whether backward could take it rounded, by as much of the graph as there is so far."""
        return saved.is_tolerant and (saved not in self._savers or _leads_to_layers(self._savers[saved]))

    def rounding_for(self, saves: list[Saved]) -> type[Rounding]:
        """Returns the codec for a storage with these saves. A relative error suits any tolerant save."""
        return RelativeRounding if any(saved in self._relative for saved in saves) else Rounding

    def on_save(self, saved: Saved) -> None:
        """Walks the new part of the graph. It is called before the tensor is taken from that graph."""
        # What takes no gradient may be a frozen weight's cast, a mask, a table or a statistic.
        if (root := saved.tensor.grad_fn) is None:
            return
        saved.takes_gradient = True
        saved.is_activation = not _makes_weight(root, _MAX_OPS_ON_WEIGHTS)
        if type(root).__name__ in allowlist.SATURATING and saved.tensor.dtype in RelativeRounding.dtypes:
            self._relative.add(saved)
        for node in self._new_ancestors(root):
            self._vet(node)
        # A norm's later results are its own statistics.
        if not (saved.tensor.output_nr and type(root).__name__ in allowlist.NORMS):
            maker = self._makers[saved] = self._known(root)
            maker.unlisted_saves += 1
        # The root may be saving its own result, so a later walk vets it again. A function lists nothing yet.
        if not isinstance(root, BackwardCFunction):
            self._vet(root)

    def _known(self, node: Any) -> _Node:
        return self._nodes[private.node_number(node)]

    def _new_ancestors(self, root: Any) -> list[Any]:
        """Links the new nodes to their inputs, and returns those still to be vetted, oldest first."""
        found: list[Any] = []
        pending = [] if private.node_number(root) in self._nodes else [root]
        while pending:
            reader = self._known(node := pending.pop())
            for source in _ops_before(node):
                if private.node_number(source) not in self._nodes:
                    pending.append(source)
                known = self._known(source)
                known.readers.append(reader)
                if not known.is_vetted:
                    known.is_vetted = True
                    found.append(source)
        return sorted(found, key=private.node_number)

    def _vet(self, node: Any) -> None:
        known, sources = self._known(node), [self._known(each) for each in _ops_before(node)]
        known.kind, saves = _describe(node)
        known.follows_layers = known.kind in (_NodeKind.LAYER, _NodeKind.CHANNEL_NORM) or (
            known.kind is _NodeKind.BOUNDED and all(each.follows_layers for each in sources)
        )
        name = type(node).__name__
        is_linear = name not in allowlist.NORMS and name != "ConvolutionBackward0"
        for saved in saves:
            if (maker := self._makers.pop(saved, None)) is None:
                continue
            maker.unlisted_saves -= 1
            saved.is_tolerant = saved.is_activation and known.kind is not _NodeKind.CHANNEL_NORM
            if name in allowlist.SIGNS_AND_SHAPES or (maker is known and saved in self._relative):
                continue
            if known.kind is _NodeKind.BOUNDED:
                # An operand of a product is a factor of the other operand's gradient.
                others = [each for each in sources if each is not maker]
                affected = others if name == "MulBackward0" and sources != [maker] * 2 else sources
                saved.is_tolerant &= all(each.follows_layers for each in affected)
            elif is_linear and maker is not known and _has_whole_blocks(saved, -1):
                continue  # Each row's error is small beside that row, however its gradient is scaled.
            self._savers[saved] = known


def _leads_to_layers(start: _Node) -> bool:
    """Says whether the node's result goes only to layers, and only by way of bounded ops."""
    is_layer = start.kind is _NodeKind.LAYER
    reached = [start]
    for node in reached:
        if node.unlisted_saves or not node.readers:
            return False
        for reader in node.readers:
            if reader.kind is _NodeKind.LAYER or (is_layer and reader.kind is _NodeKind.CHANNEL_NORM):
                continue
            if reader.kind is not _NodeKind.BOUNDED:
                return False
            if reader not in reached:
                reached.append(reader)
        if len(reached) > _MAX_OPS_BETWEEN_LAYERS:
            return is_layer  # A layer's result may be added to a residual stream, which has no end.
    return True


def _describe(node: Any) -> tuple[_NodeKind, list[Saved]]:
    """Returns the node's kind, and those of its saves that are on the allowlist."""
    if isinstance(node, BackwardCFunction):
        return _describe_function(node)
    name = type(node).__name__
    if (dimension := allowlist.NORMS.get(name)) is not None:
        inputs = _ours(private.saved_by_name(node, ("input",)))
        if inputs and _has_whole_blocks(inputs[0], dimension):
            return _NodeKind.LAYER, inputs
        return (_NodeKind.UNBOUNDED, []) if dimension == -1 else (_NodeKind.CHANNEL_NORM, inputs)
    names = allowlist.FACTORS.get(name) or allowlist.SIGNS_AND_SHAPES.get(name, ())
    saves = _ours(private.saved_by_name(node, names))
    if any(map(_is_weight, _ours(private.saved_by_name(node, allowlist.WEIGHTS.get(name, ()))))):
        return _NodeKind.LAYER, saves
    is_quotient = name == "DivBackward0" and node.next_functions[1][0] is not None
    return _NodeKind.BOUNDED if name in allowlist.BOUNDED and not is_quotient else _NodeKind.UNBOUNDED, saves


def _describe_function(node: BackwardCFunction) -> tuple[_NodeKind, list[Saved]]:
    """Goes by what a custom function saves and by whose it is, since its backward is out of sight."""
    function = private.function_of(node)
    if not (everything := private.saved_by_function(node)):
        return _NodeKind.BOUNDED, []
    # Compiled graphs hide any op. A checkpoint runs its forward again from what it saved.
    if function.__module__.startswith("torch.") or "checkpoint" in function.__name__.lower():
        return _NodeKind.UNBOUNDED, []
    saves = _ours(everything)
    if any(map(_is_statistic, saves)):
        return _NodeKind.UNBOUNDED, []
    weights = filter(_is_weight, saves)
    is_layer = any((len(each.layout.shape) if each.entry else each.tensor.ndim) > 1 for each in weights)
    return _NodeKind.LAYER if is_layer else _NodeKind.BOUNDED, saves


def _inputs_of(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


def _ops_before(node: Any) -> list[Any]:
    return [each for each in _inputs_of(node) if type(each).__name__ != "AccumulateGrad"]


def _makes_weight(node: Any, ops_left: int) -> bool:
    if (name := type(node).__name__) == "AccumulateGrad":
        return isinstance(node.variable, torch.nn.Parameter)
    # A custom function may be a quantizer of weights. One that also takes data is a layer.
    is_custom = isinstance(node, BackwardCFunction) and all(each for each, _ in node.next_functions)
    if not ops_left or not (is_custom or name in allowlist.KEEPING_WEIGHTS):
        return False
    return all(_makes_weight(each, ops_left - 1) for each in _inputs_of(node))


def _ours(saves: list[object]) -> list[Saved]:
    return [each for each in saves if isinstance(each, Saved)]


def _has_whole_blocks(saved: Saved, dimension: int) -> bool:
    """Says whether the dimensions from this one on lie together in memory, and fill whole blocks."""
    tensor = saved.tensor
    if tensor.is_nested or tensor.layout is not torch.strided:
        return False
    layout = saved.layout if saved.entry else Layout.of(tensor)
    shape, strides = layout.shape[dimension:], layout.strides[dimension:]
    is_contiguous = all(
        size == 1 or strides[at] == math.prod(shape[at + 1 :]) for at, size in enumerate(shape)
    )
    return is_contiguous and math.prod(shape) % BLOCK_ITEMS == 0


def _is_weight(saved: Saved) -> bool:
    if saved.takes_gradient:
        return not saved.is_activation
    tensor = saved.tensor
    return saved.entry is None and (tensor.requires_grad or private.is_of_parameter(tensor))


def _is_statistic(saved: Saved) -> bool:
    """Recognizes a saved log-sum-exp or variance, which has to match the inputs of its op."""
    dtype = saved.layout.dtype if saved.entry else saved.tensor.dtype
    return dtype.is_floating_point and not (saved.takes_gradient or _is_weight(saved))
