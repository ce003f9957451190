"""Writes down one step as it runs."""

import heapq
import itertools
import weakref
from collections.abc import Callable
from typing import NamedTuple

from superneurons._base.tally import Origin, Place
from superneurons._memory.packing import packing_of
from superneurons._memory.records import Entry, Version
from superneurons._ops.costs import OpCost
from superneurons._plan.trace import Op, Trace, Value

_step_numbers = itertools.count()


class _Row(NamedTuple):
    name: str
    reads: tuple[int, ...]
    makes: tuple[int, ...]
    cost: OpCost | None
    replayable: bool
    place: Place


_SKIPPED = _Row("skipped", (), (), None, False, Place())


class Recording:
    """Holds nothing but numbers, so it keeps no tensor alive."""

    def __init__(self, packing_bytes_per_second: float) -> None:
        self._packing_bytes_per_second = packing_bytes_per_second
        self._number = next(_step_numbers)
        self.rows: list[_Row] = []
        self.op_positions: list[int] = []
        """By an op's number, its position among the rows."""
        self.is_whole = True
        """If not, it won't become a trace, and only has to keep positions."""
        self.sizes: list[int] = []
        self.origins: list[Origin] = []
        self.place = Place()
        """Of the latest op or, in backward, of the latest saved tensor that it read."""
        self.saved: list[int] = []
        """The saved values, in the order that autograd first saved them."""
        self.labels: list[str] = []
        """For each of those, the op that made it, or nothing if that op isn't in the step."""
        self.ops_before_save: list[int] = []
        self.unpacked_at: dict[int, int] = {}
        """By ordinal among the saved values."""
        self.abandoned = 0
        """How many saved values died without backward reading them."""
        self._ordinals: dict[int, int] = {}
        self._made: set[int] = set()
        self._overwrites: dict[int, int] = {}
        self._packed_bytes: dict[int, int] = {}
        self._held_until: dict[int, int] = {}
        self._kept_until: dict[int, int] = {}
        self._polls: list[tuple[int, int, int, weakref.ref[Entry]]] = []
        """A heap of when to ask next, with the value's ordinal and where it was saved."""

    def _index(self, version: Version) -> int:
        if version.step != self._number:
            version.step, version.index_in_step = self._number, len(self.sizes)
            self.sizes.append(version.size_bytes)
            self.origins.append(version.origin)
        return version.index_in_step

    def ordinal(self, version: Version) -> int | None:
        return self._ordinals.get(version.index_in_step) if version.step == self._number else None

    def saved_sizes(self) -> list[int]:
        return [self.sizes[index] for index in self.saved]

    def add_op(
        self, name: str, reads: list[Version], makes: list[Version], cost: OpCost | None, replayable: bool
    ) -> None:
        made = tuple(map(self._index, makes))
        self._made.update(made)
        self.rows.append(_Row(name, tuple(map(self._index, reads)), made, cost, replayable, self.place))

    def add_unseen_result(self, version: Version) -> None:
        # In a recording with gaps it is most likely a skipped op's, which has its row already.
        if self.is_whole:
            self.add_op("unseen code", [], [version], None, False)

    def count_op(self) -> None:
        """The next row is an op that PyTorch ran, unlike an unpack or unseen code."""
        self.op_positions.append(len(self.rows))

    def add_skipped_op(self) -> None:
        """It keeps later ops in their positions."""
        self.op_positions.append(len(self.rows))
        self.rows.append(_SKIPPED)
        self.is_whole = False

    def add_overwrite(self, old: Version, new: Version) -> None:
        before, after = self._index(old), self._index(new)
        self._overwrites[after] = before
        if before in self._ordinals:
            ordinal = self._ordinals[after] = self._ordinals.pop(before)
            self.saved[ordinal] = after

    def add_save(self, entry: Entry) -> int | None:
        """Returns the value's ordinal if this is the first time that it is saved."""
        index = self._index(entry.version)
        if index in self._ordinals:
            return None
        self._ordinals[index] = len(self.saved)
        self.saved.append(index)
        self.ops_before_save.append(len(self.op_positions))
        if packing := packing_of(entry.version):
            self._packed_bytes[index] = packing.packed_bytes(self.sizes[index])
        self.labels.append(entry.version.op_name if index in self._made else "")
        return self._ordinals[index]

    def await_release(self, entry: Entry, ordinal: int) -> None:
        heapq.heappush(self._polls, (len(self.rows) + 1, ordinal, len(self.rows), weakref.ref(entry)))

    def add_unpack(self, version: Version) -> None:
        if (ordinal := self.ordinal(version)) is not None:
            self.unpacked_at.setdefault(ordinal, len(self.rows))
        if self.is_whole:
            self.add_op("unpack", [version], [], None, False)
        else:
            self.rows.append(_SKIPPED)

    def add_release(self, version: Version) -> None:
        """The program no longer holds it."""
        if self.is_whole:
            self._held_until.setdefault(self._index(version), len(self.rows) - 1)

    def add_entry_death(self, version: Version) -> None:
        if (ordinal := self.ordinal(version)) is not None:
            self._kept_until[version.index_in_step] = len(self.rows) - 1
            self.abandoned += ordinal not in self.unpacked_at

    def poll_releases(self, is_idle: Callable[[Entry], bool]) -> list[Entry]:
        """Nothing signals that only autograd holds a storage, so ask, less often the longer it has taken."""
        now, polls, released = len(self.rows), self._polls, []
        while polls and polls[0][0] <= now:
            _, ordinal, since, reference = heapq.heappop(polls)
            if (entry := reference()) is None or entry.storage is None:
                continue
            if is_idle(entry):
                self.add_release(entry.version)
                released.append(entry)
            else:
                heapq.heappush(polls, (now + 1 + (now - since) // 16, ordinal, since, reference))
        return released

    def to_trace(self) -> Trace:
        end = len(self.rows)
        ops = tuple(
            Op(name, reads, makes, cost.seconds, cost.workspace_bytes, replayable)
            if cost
            else Op(name, reads, makes)
            for name, reads, makes, cost, replayable, _ in self.rows
        )
        values = tuple(
            Value(
                size_bytes,
                saved=index in self._ordinals,
                held_until=self._held_until.get(index, end),
                kept_until=self._kept_until.get(index, end) if index in self._ordinals else -1,
                overwrites=self._overwrites.get(index),
                packed_bytes=self._packed_bytes.get(index, 0),
                packing_seconds=2 * size_bytes / self._packing_bytes_per_second,
            )
            for index, size_bytes in enumerate(self.sizes)
        )
        return Trace(ops, values)
