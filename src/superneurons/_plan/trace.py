"""One training step as plain data. Ops and values refer to each other by index."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Op:
    name: str
    reads: tuple[int, ...] = ()
    makes: tuple[int, ...] = ()
    seconds: float = 0.0
    workspace_bytes: int = 0
    replayable: bool = False


@dataclass(frozen=True, slots=True)
class Value:
    """The bytes of one storage between two writes. All its views are this one value.

    A value that no op makes was there before the step.
    """

    size_bytes: int
    saved: bool = False
    """Autograd saved it, so it may be evicted while nothing else holds it."""
    held_until: int = -1
    """The program holds it through this op, even if nothing reads it."""
    kept_until: int = -1
    """Autograd keeps it through this op, even if nothing reads it."""
    overwrites: int | None = None
    """The value whose storage it takes over, if its op works in place."""
    packed_bytes: int = 0
    """Its size when packed without loss, if it can be."""
    packing_seconds: float = 0.0
    """To pack it and unpack it again."""


@dataclass(frozen=True, slots=True)
class Trace:
    ops: tuple[Op, ...]
    values: tuple[Value, ...]

    def __str__(self) -> str:
        def show(indices: tuple[int, ...]) -> str:
            return ", ".join(f"%{index}[{self.values[index].size_bytes}]" for index in indices)

        return "\n".join(
            f"{index}: {show(op.makes)} = {op.name}({show(op.reads)})" for index, op in enumerate(self.ops)
        )
