"""Describes one training step as plain data. Ops, values and ticks refer to each other by index."""

from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import NamedTuple


class TracedOp(NamedTuple):
    """Records what one op read and made, and what it cost."""

    name: str
    reads: tuple[int, ...] = ()
    makes: tuple[int, ...] = ()
    seconds: float = 0.0
    workspace_bytes: int = 0
    replayable: bool = False
    writes: tuple[int, ...] = ()
    """This is the state that it changes, which is among what it reads too."""


class Encodable(NamedTuple):
    """Says how a value could be rounded within the tolerance."""

    sizes: tuple[tuple[int, int], ...]
    """Each pair has the bits of an element and the bytes of the whole code. The narrowest is first."""
    workspace_bytes: int = 0
    seconds: float = 0.0
    """Encoding and decoding it take this long."""
    launches: int = 0
    """Encoding and decoding it take this many ops."""

    def size_bytes(self, least_bits: int) -> int:
        return next((size for bits, size in self.sizes if bits >= least_bits), self.sizes[-1][1])

    def scaled(self, scale: float) -> "Encodable":
        sizes = tuple((bits, int(size_bytes * scale)) for bits, size_bytes in self.sizes)
        return self._replace(sizes=sizes, seconds=self.seconds * scale)


class Value(NamedTuple):
    """Stands for the bytes of one storage between two writes. All its views are this one value.

    A value that no op makes was there before the step.
    """

    size_bytes: int
    saved: bool = False
    """Autograd saved it, so it may be evicted while nothing else holds it."""
    held_until: int = -1
    """It can't leave through this op, even if nothing reads it."""
    kept_until: int = -1
    """It has to be somewhere through this op, even if nothing reads it."""
    overwrites: int | None = None
    """It takes over this value's storage, if its op works in place."""
    packed_bytes: int = 0
    """This is its size when packed without loss, if it can be."""
    packing_seconds: float = 0.0
    """Packing and unpacking it take this long."""
    is_state: bool = False
    """The next step can tell it again. It stays one value through all writes, and may be paged."""
    encodable: Encodable | None = None
    has_file: bool = False
    """It is state that came from a checkpoint, and so takes no space on disk until it is written."""


class Event(Enum):
    SAVE = "save"
    LOAD = "load"
    USE = "use"
    """An op is about to read state. Only a step that pages reports this."""


class Tick(NamedTuple):
    """Marks an event at which a plan can act."""

    position: int
    """This is the position of the op that comes next."""
    event: Event
    value: int
    save: int = -1
    """This numbers the save that it makes or loads, among those of its step."""


class Host(NamedTuple):
    """Describes the processor that runs Python."""

    op_seconds: float = 0.0
    """The program and the core take this long to launch an op. It counts only if the host runs ahead."""
    replay_seconds: float = 0.0
    """Replaying an op takes the host this long."""
    runs_ahead: bool = False
    """It queues work for a device, and so costs time only where the device has to wait for it."""


@dataclass(frozen=True)
class Trace:
    ops: tuple[TracedOp, ...]
    values: tuple[Value, ...]
    ticks: tuple[Tick, ...] = ()
    """These are the saves and loads. In a trace that has none, every op is a tick."""
    update_ops: int = 0
    """This many of the ops come after backward."""
    host: Host = field(default=Host())

    def __str__(self) -> str:
        def show(indices: tuple[int, ...]) -> str:
            return ", ".join(f"%{index}[{self.values[index].size_bytes}]" for index in indices)

        return "\n".join(
            f"{index}: {show(op.makes)} = {op.name}({show(op.reads)})" for index, op in enumerate(self.ops)
        )

    @property
    def backward_end(self) -> int:
        """Returns the position of the first op after backward."""
        return len(self.ops) - self.update_ops

    @cached_property
    def fixed_values(self) -> frozenset[int]:
        """Returns the state and what is made from state alone, whose sizes don't depend on the batch."""
        fixed = {index for index, value in enumerate(self.values) if value.is_state}
        for position, op in enumerate(self.ops):
            if position >= self.backward_end or (op.reads and fixed.issuperset(op.reads)):
                fixed.update(op.makes)
        return frozenset(fixed)

    def scaled(self, scale: float) -> "Trace":
        """Returns the same step on a batch that is this many times as large."""
        if scale == 1:
            return self
        fixed = self.fixed_values
        ops = tuple(
            op
            if position >= self.backward_end or fixed.issuperset((*op.reads, *op.makes))
            else op._replace(seconds=op.seconds * scale, workspace_bytes=int(op.workspace_bytes * scale))
            for position, op in enumerate(self.ops)
        )
        values = tuple(
            value
            if index in fixed
            else value._replace(
                size_bytes=int(value.size_bytes * scale),
                packed_bytes=int(value.packed_bytes * scale),
                encodable=value.encodable and value.encodable.scaled(scale),
            )
            for index, value in enumerate(self.values)
        )
        return replace(self, ops=ops, values=values)
