"""Defines what the runtime knows about storages and the ops that filled them.

Strong references run one way: saved tensor -> Entry -> Version -> Call -> earlier Versions. So reference
counting alone frees memory, disk space and bookkeeping when autograd lets go, with the collector off.
"""

import weakref
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from torch import Tensor, UntypedStorage

from superneurons._backends.movers import Copy
from superneurons._base.storages import Exposure, Layout
from superneurons._base.tally import Origin, Place
from superneurons._memory.codecs.base import Codec
from superneurons._ops.costs import OpCost
from superneurons._ops.op import Op
from superneurons._ops.recording import Settings
from superneurons._tiers.base import Spill, Transfer

IN_PLACE = -1
UNREADABLE = -1
"""This stands for a fingerprint that couldn't be taken."""

shared_origin = lru_cache(maxsize=256)(Origin)
UNKNOWN_ORIGIN = Origin("", "")


@dataclass(slots=True, eq=False, repr=False)
class Name:
    """Identifies a storage from one step to the next."""

    storage: "weakref.ref[UntypedStorage]"
    gradient: "Name | None" = None
    """A weight's gradient is a new storage in each step, and each of those takes this name in turn."""
    weight: "weakref.ref[UntypedStorage] | None" = None
    """A gradient's name has its weight here."""
    origin: Origin = UNKNOWN_ORIGIN


@dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class Version:
    """Stands for the bytes of one storage between two writes."""

    size_bytes: int
    storage: "weakref.ref[UntypedStorage] | None"
    op_name: str = ""
    module: str = ""
    exposure: Exposure = Exposure.NONE
    owns_memory: bool = True
    """It is False if freeing the storage might free nothing, as with memory borrowed from NumPy."""
    entry: "weakref.ref[Entry] | None" = None
    call: "Call | None" = None
    result: int = IN_PLACE
    """It is its position among the call's results."""
    is_source: bool = False
    """It says whether any recorded call reads it."""
    is_weight: bool = False
    """It says whether a recipe reads it as a parameter."""
    was_replayed_from: bool = False
    fingerprint: int | None = None
    """It is a hash of the bytes, if the program may have changed them unseen since that was taken."""
    name: Name | None = None
    step: int = -1
    index_in_step: int = -1

    @property
    def origin(self) -> Origin:
        return shared_origin(self.module, self.op_name)

    def named(self) -> Name | None:
        if self.name is None and self.storage:
            self.name = Name(self.storage)
        return self.name

    def live_storage(self) -> UntypedStorage | None:
        return self.storage() if self.storage else None

    def live_entry(self) -> "Entry | None":
        return self.entry() if self.entry else None


@dataclass(slots=True, eq=False, repr=False)
class Call:
    """Records an op as it ran, with enough to run it again."""

    order: int
    op: Op
    cost: OpCost
    settings: Settings
    inputs: list[Version] = field(default_factory=list)
    outputs: "list[weakref.ref[Version]]" = field(default_factory=list)
    arguments: Any = None
    """Only the core that recorded them can read them."""


class Location(Enum):
    """Says where an entry's bytes are."""

    DEVICE = auto()
    LEAVING = auto()
    """They are on the device and have a copy, which may still be under way. Their memory may be taken."""
    TIER = auto()
    ARRIVING = auto()
    """They are on a tier, and are being copied into memory that the entry can't use yet."""
    NOWHERE = auto()
    """An activation was dropped, and will be replayed. Or the storage of state has died."""


@dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class Entry:
    """Records bytes that the store may evict.

    An activation's entry holds its storage, and lives while autograd or a dropped entry needs it. An entry
    for state, also called a page, lives as long as the program's storage, and its version stands for all
    that this storage will hold. A saved tensor that the program still holds can have one of each.
    """

    version: Version
    size_bytes: int
    """It takes this much on the device. While it is encoded, that is the size of its code."""
    storage: UntypedStorage | None = None
    """It has an activation's bytes or code, while those are on the device."""
    is_state: bool = False
    location: Location = Location.DEVICE
    spill: Spill | None = None
    """It has the bytes on a tier, for as long as those are current."""
    arrival: tuple[UntypedStorage, Transfer] | None = None
    last_used: int = 0
    next_use: int = 0
    """This one is a guess. Both go by the store's clock."""
    tier: int = 0
    """A plan wants its copy on the tier of this number."""

    # For an activation, which may be encoded or dropped because nobody else can see that

    codec: Codec | None = None
    is_rounded: bool = False
    """It has lost precision once, and errors mustn't add up."""
    saves: "list[weakref.ref[Saved]] | None" = None
    """They are listed only with a tolerance."""
    sources: "list[Entry] | None" = None
    """While it is dropped, it is rebuilt from these."""
    dependents: "list[weakref.ref[Entry]] | None" = None
    """These entries list it among their sources, or once did."""
    replay_seconds: float = 0.0
    sample: bytes = b""
    locks: int = 0
    """So many replays under way will read it. It may be offloaded meanwhile, but not dropped."""
    is_dropped_each_time: bool = False
    """A replay that only passes through it lets go of it again."""

    # For state, whose storage has to stay valid wherever its bytes are

    copy: Copy | None = None
    """Owns `spill`, and can take the place of the storage's memory."""
    pageable_extent: tuple[int, int] | None = None
    """It was found fit for paging at this address and size."""
    is_fixed: bool = False
    """It must never move."""
    is_frozen: bool = False
    """It is a weight that takes no gradient, so a kernel that is given its address only reads it."""
    is_planned: bool = False
    """Its uses are a plan's ticks."""
    paged_out_bytes: int = 0
    """It is the total of all the times that it has left."""
    unreal_address: int = 0
    """This tells its storage from others while that has no address."""

    @property
    def is_away(self) -> bool:
        return self.location is Location.TIER or self.location is Location.ARRIVING

    @property
    def is_unreachable(self) -> bool:
        """Says whether it lies where no kernel can use it, as a GPU's state on disk does."""
        return self.copy is not None and not self.copy.is_addressable and self.is_away

    @property
    def is_copy_outdated(self) -> bool:
        return self.copy is not None and self.copy.is_outdated()

    def idle_time(self, clock: int) -> int:
        """Returns the wait for its next use or, with no guess at that, the time since its last one."""
        # An earlier run had a clock of its own.
        return self.next_use - clock if self.next_use > clock else abs(clock - self.last_used)

    def dropped_dependents(self) -> "list[Entry]":
        entries = (reference() for reference in self.dependents or ())
        return [entry for entry in entries if entry and entry.sources and self in entry.sources]


@dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class Saved:
    """Stays with autograd in place of a saved tensor."""

    tensor: Tensor
    """Once there is an entry, this is empty and only shares the saved tensor's version counter."""
    version: int
    entry: Entry | None = None
    layout: Layout = field(init=False)
    leaf: "weakref.ref[Tensor] | None" = None
    """Autograd saves a leaf itself, so assigning to its `.data` changes what backward reads."""
    step: object = None
    """Stands for the step that saved it."""
    number: int = -1
    """It is its position among that step's saves."""
    was_loaded: bool = False
    place: Place | None = None
    checkpoints: tuple[Entry, ...] = ()
    """It holds these ancestors until backward begins."""
    origin: Origin | None = None
    """It comes from the trace, in a step that isn't being recorded."""

    # Only looked into with a tolerance

    takes_gradient: bool = False
    is_activation: bool = False
    is_tolerant: bool = False
    """Its backward node could take it rounded."""
