"""Describes an op from its schema."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from superneurons._base import torch_private as private
from superneurons._ops import allowlist

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_LISTWISE = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_")
_STATISTICS = ("running_mean", "running_var")
_UNDECLARED_STATISTICS_WRITERS = allowlist.BATCH_NORMS | {
    "batch_norm_update_stats",
    "batch_norm_gather_stats",
    "batch_norm_gather_stats_with_counts",
}
_UNDECLARED_WRITES = {"_cudnn_rnn": ("dropout_state",), "miopen_rnn": ("dropout_state",)}


def tensors_in(items: Iterable[Any]) -> list[Tensor]:
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif type(item) in (list, tuple) and item and type(item[0]) is not int:
            found += tensors_in(item)
    return found


def operands_of(args: Arguments, kwargs: Keywords) -> list[Tensor]:
    return tensors_in((*args, *kwargs.values()) if kwargs else args)


class Op:
    def __init__(self, overload: Any) -> None:
        schema = overload if isinstance(overload, private.Schema) else private.describe_op(overload)
        self.full_name = schema.full_name
        self.is_aten = is_aten = schema.namespace == "aten"
        self.name = schema.name if is_aten else f"{schema.namespace}::{schema.name}"
        self.kernel = schema.kernel
        self.positions = {name: position for position, name in enumerate(schema.arguments)}
        self.is_launch = False
        self.is_collective = "c10d" in schema.namespace
        self.is_listwise = is_aten and schema.name.startswith(_LISTWISE) and schema.result_count <= 1
        self.is_convolution = self.name in ("convolution", "convolution_backward")
        self.is_attention = self.name in allowlist.FUSED_ATTENTION
        self.is_copy = self.full_name in ("aten::_to_copy", "aten::copy_", "aten::clone")
        self.is_random = torch.Tag.nondeterministic_seeded in schema.tags
        self.is_reduction = torch.Tag.reduction in schema.tags

        self.family = self.name.removesuffix("_")
        self.is_pointwise = torch.Tag.pointwise in schema.tags or self.family in allowlist.UNTAGGED_POINTWISE
        self.is_product = self.family in allowlist.MATRIX_PRODUCTS
        self.is_autotuned = self.family in allowlist.CONVOLUTIONS
        self.is_tuned = self.family in allowlist.TUNED
        self.has_known_size = self.is_pointwise or self.name in allowlist.OF_KNOWN_SIZE
        """This says that the guess at its result's size is exact."""
        self.is_blank = self.family in allowlist.BLANK
        self.reads_only_shape = self.is_blank or self.family in allowlist.SHAPE_READERS
        self.overwrites = self.family in allowlist.OVERWRITING

        updates_statistics = self.name in _UNDECLARED_STATISTICS_WRITERS and _STATISTICS[0] in self.positions
        self.statistics = _STATISTICS if updates_statistics else ()
        # Collectives write into their arguments without saying so.
        declared = (
            schema.arguments if self.is_collective else _UNDECLARED_WRITES.get(self.name, schema.written)
        )
        self.written = tuple(name for name in declared if name not in self.statistics)
        self.may_write = bool(self.written or self.statistics)
        self.is_in_place = self.written == ("self",) and self.positions["self"] == 0
        self.fills_its_results = schema.writes_only_results
        # PyTorch's simple kernels take all the memory that they need before they write.
        writes_last = is_aten and (self.is_pointwise or self.overwrites or self.fills_its_results)
        self.is_repeatable = not self.may_write or (writes_last and not self.statistics)
        """This says that it can be run again as it is after it was refused memory."""
        self.is_replayable = (
            is_aten
            and (self.is_pointwise or self.family in allowlist.REPLAYABLE)
            and (self.is_in_place or not self.written)
            and torch.Tag.nondeterministic_bitwise not in schema.tags
        )

    @staticmethod
    def of_launch(name: str) -> "Op":
        """Describes a compiled kernel. It takes what it reads, what it writes, and its launcher."""
        arguments = "read", "written", "launch"
        op = Op(
            private.Schema(
                name, "compiled", name, arguments, ("written",), True, 0, (), lambda *args: args[2]()
            )
        )
        op.is_launch = op.is_repeatable = True  # It has all of its memory before it starts.
        return op

    def argument(self, name: str, args: Arguments, kwargs: Keywords, default: Any = None) -> Any:
        position = self.positions.get(name, len(args))
        return args[position] if position < len(args) else kwargs.get(name, default)

    def updated_statistics(self, args: Arguments, kwargs: Keywords) -> tuple[str, ...]:
        """Names the arguments that a batch norm updates. In training its results don't depend on them."""
        return self.statistics if self.statistics and self.argument("training", args, kwargs, True) else ()

    def written_tensors(self, args: Arguments, kwargs: Keywords) -> list[Tensor]:
        names = (*self.written, *self.updated_statistics(args, kwargs))
        return tensors_in([self.argument(name, args, kwargs) for name in names])


def describe(overload: Any) -> Op | None:
    """Describes one of `torch.ops`' overloads, unless it has no part in what the bytes of a tensor are."""
    return Op(overload) if private.touches_bytes(overload.name()) else None
