"""What the runtime knows about storages and the ops that filled them.

Strong references run one way: saved tensor -> Entry -> Version -> Call -> earlier Versions. So reference
counting alone frees memory, disk space and bookkeeping when autograd lets go, with the collector off.
"""

import weakref
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from torch import UntypedStorage

from superneurons._base.storages import Exposure
from superneurons._base.tally import Origin
from superneurons._memory.codecs.base import Codec
from superneurons._ops.costs import OpCost
from superneurons._ops.op import Op
from superneurons._ops.recording import RecordedCall, RecordedTensor
from superneurons._tiers.base import Spill, Transfer

if TYPE_CHECKING:
    from superneurons._memory.saved import Saved

IN_PLACE = -1
UNREADABLE = -1
"""In place of a fingerprint that couldn't be taken."""

_shared_origin = lru_cache(maxsize=256)(Origin)
_NOWHERE = Origin("", "")


@dataclass(slots=True, eq=False, repr=False)
class Name:
    """What a storage is known by from one step to the next."""

    storage: "weakref.ref[UntypedStorage]"
    gradient: "Name | None" = None
    """For a weight. Its gradient is a new storage in each step, so each takes this name in turn."""
    weight: "weakref.ref[UntypedStorage] | None" = None
    """For a gradient."""
    origin: Origin = _NOWHERE


@dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class Version:
    """The bytes of one storage between two writes."""

    size_bytes: int
    storage: "weakref.ref[UntypedStorage] | None"
    op_name: str = ""
    module: str = ""
    exposure: Exposure = Exposure.NONE
    owns_memory: bool = True
    """False if freeing the storage might free nothing, as with memory borrowed from NumPy."""
    entry: "weakref.ref[Entry] | None" = None
    call: "Call | None" = None
    result: int = IN_PLACE
    """Which of the call's results it is."""
    is_weight: bool = False
    """Whether a recipe reads it as a parameter."""
    was_replayed_from: bool = False
    fingerprint: int | None = None
    """Of its bytes, if the program may have changed them unseen since that was taken."""
    name: Name | None = None
    step: int = -1
    index_in_step: int = -1

    @property
    def origin(self) -> Origin:
        return _shared_origin(self.module, self.op_name)

    def named(self) -> Name | None:
        if self.name is None and self.storage:
            self.name = Name(self.storage)
        return self.name

    def live_storage(self) -> UntypedStorage | None:
        return self.storage() if self.storage else None

    def live_entry(self) -> "Entry | None":
        return self.entry() if self.entry else None


@dataclass(slots=True, eq=False, repr=False)
class Operand(RecordedTensor):
    """A tensor argument of a recorded call. Without a version, only its layout matters."""

    version: Version | None
    requires_grad: bool = False
    keep_alive: UntypedStorage | None = None


@dataclass(slots=True, eq=False, repr=False)
class Call(RecordedCall):
    """An op as it ran, with enough to run it again."""

    order: int
    op: Op
    cost: OpCost
    inputs: list[Version]
    outputs: "list[weakref.ref[Version]]" = field(default_factory=list)


class Packed(NamedTuple):
    codec: Codec
    storage: UntypedStorage


class Encoded(NamedTuple):
    codec: Codec
    full_bytes: int


@dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class Entry:
    """A version that autograd or a dropped entry will need. It is resident, offloaded, packed or dropped."""

    version: Version
    storage: UntypedStorage | None
    last_used: int = 0
    spill: Spill | None = None
    arrival: Transfer | None = None
    """Set while `storage` is being filled from `spill`."""
    packed: Packed | None = None
    encoded: Encoded | None = None
    """Set while its version, its storage and its spill are those of a lossy code."""
    is_rounded: bool = False
    """It has been encoded, and errors mustn't add up by its being encoded again."""
    saves: "list[weakref.ref[Saved]] | None" = None
    """Only with a tolerance."""
    sources: "list[Entry] | None" = None
    """Set while it is dropped: what it is rebuilt from."""
    replay_seconds: float = 0.0
    sample: bytes = b""
    dependents: "list[weakref.ref[Entry]] | None" = None
    """Entries that list it among their sources, or once did."""
    locks: int = 0
    """Replays under way that will read it. It may be offloaded meanwhile, but not dropped."""
    is_dropped_each_time: bool = False
    """A replay that only passes through it lets go of it again."""
    is_leaving: bool = False

    @property
    def size_bytes(self) -> int:
        return self.version.size_bytes

    @property
    def full_bytes(self) -> int:
        return self.encoded.full_bytes if self.encoded else self.size_bytes

    def dropped_dependents(self) -> "list[Entry]":
        entries = (reference() for reference in self.dependents or ())
        return [entry for entry in entries if entry and entry.sources and self in entry.sources]
