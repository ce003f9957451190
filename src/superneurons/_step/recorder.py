"""Writes down ops as they run: a step's forward and backward, or what comes between two steps."""

import heapq
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

from superneurons._base.tally import Origin, Place
from superneurons._memory.codecs.packing import Packing
from superneurons._memory.records import Entry, Name, Version
from superneurons._ops.costs import OpCost
from superneurons._plan.trace import Encodable, Event, Tick, Value
from superneurons._step.bundles import SEGMENT

_numbers = itertools.count()


class _RecordedOp(NamedTuple):
    name: str
    reads: tuple[int, ...]
    makes: tuple[int, ...]
    cost: OpCost | None
    replayable: bool
    place: Place


class Recording:
    """Holds nothing but numbers and weak references, so it keeps no tensor alive."""

    def __init__(
        self, packing_bytes_per_second: float, least_state_bytes: int, *, is_update: bool = False
    ) -> None:
        self._packing_bytes_per_second = packing_bytes_per_second
        self._least_state_bytes, self.is_update = least_state_bytes, is_update
        self._number = next(_numbers)
        self.rows: list[_RecordedOp] = []
        self.ticks: list[Tick] = []
        self.sizes: list[int] = []
        self.origins: list[Origin] = []
        self.place = Place()
        """It is that of the latest op or, in backward, of the latest saved tensor that was read."""
        self.kept_in_place: set[int] = set()
        """The program took the addresses of these values."""
        self.updating_ops = 0
        """How many ops there are through the last one that writes a weight."""
        self._names: dict[int, Name] = {}
        self._renamed: dict[Name, Name] = {}
        self._saved: set[int] = set()
        self._made_at: dict[int, int] = {}
        self._overwrites: dict[int, int] = {}
        self._packed_bytes: dict[int, int] = {}
        self._encodable: dict[int, Encodable | None] = {}
        self._held_until: dict[int, int] = {}
        self._kept_until: dict[int, int] = {}
        self._polls: list[tuple[int, int, int, int, weakref.ref[Entry]]] = []
        """A heap of the ticks at which to ask next, each with a value, its first tick and a tiebreak."""

    def _index(self, version: Version) -> int:
        if version.step != self._number:
            version.step, version.index_in_step = self._number, len(self.sizes)
            if version.size_bytes >= self._least_state_bytes and (name := version.named()):
                self._names[len(self.sizes)] = name
            self.sizes.append(version.size_bytes)
            self.origins.append(version.origin)
        return version.index_in_step

    # Ops

    def add_op(
        self, name: str, reads: list[Version], makes: list[Version], cost: OpCost | None, replayable: bool
    ) -> None:
        read, made = tuple(map(self._index, reads)), tuple(map(self._index, makes))
        self._made_at.update(dict.fromkeys(made, len(self.rows)))
        self.rows.append(_RecordedOp(name, read, made, cost, replayable, self.place))

    def add_unseen_result(self, version: Version) -> None:
        """Notes a storage that hasn't been met before. In an update, that is the optimizer's own."""
        if not self.is_update:
            self.add_op("unseen code", [], [version], None, False)

    def add_small_ops(self, seconds: float) -> None:
        """Notes the time of folded ops that no replay runs."""
        if seconds > 0:
            self.add_op(SEGMENT.name, [], [], OpCost(seconds, 0, 0), False)

    def add_overwrite(self, old: Version, new: Version) -> None:
        before, after = self._index(old), self._index(new)
        self._overwrites[after] = before
        if before in self._saved:
            self._saved ^= {before, after}

    def add_kept_in_place(self, version: Version) -> None:
        self.kept_in_place.add(self._index(version))

    def rename(self, old: Name, new: Name) -> None:
        self._renamed[old] = new

    # Saved tensors

    def add_save(self, entry: Entry, number: int, packing: Packing | None) -> None:
        index = self._index(entry.version)
        self.ticks.append(Tick(len(self.rows), Event.SAVE, index, number))
        if index not in self._saved:
            self._saved.add(index)
            self.poll_for_release(entry)
            if packing:
                self._packed_bytes[index] = packing.encoded_bytes(self.sizes[index])

    def add_load(self, version: Version, number: int | None) -> None:
        """Notes a load, which has a `number` if it is the first of one of this step's saves."""
        if number is not None:
            self.ticks.append(Tick(len(self.rows), Event.LOAD, self._index(version), number))
        self.add_op("unpack", [version], [], None, False)

    def add_encodable(self, entry: Entry, describe: Callable[[Entry], Encodable | None]) -> None:
        """Describes an entry at its first load, when all that saved it are known and none has let go."""
        if (index := self._index(entry.version)) not in self._encodable:
            self._encodable[index] = describe(entry)

    def add_release(self, version: Version) -> None:
        """Notes that the program no longer holds a version."""
        self._held_until.setdefault(self._index(version), len(self.rows) - 1)

    def add_entry_death(self, version: Version) -> None:
        if version.step == self._number:
            self._kept_until[version.index_in_step] = len(self.rows) - 1

    def poll_for_release(self, entry: Entry) -> None:
        tick = len(self.ticks)
        heapq.heappush(
            self._polls, (tick, self._index(entry.version), tick, next(_numbers), weakref.ref(entry))
        )

    def poll_releases(self, is_idle: Callable[[Entry], bool]) -> None:
        """Asks which storages only autograd holds, as nothing signals it. Old ones are asked less often."""
        now, polls = len(self.ticks), self._polls
        while polls and polls[0][0] <= now:
            _, index, since, number, reference = heapq.heappop(polls)
            if (entry := reference()) is None:
                continue
            if entry.storage is None or entry.spill or entry.codec or is_idle(entry):
                self.add_release(entry.version)
            else:
                heapq.heappush(polls, (now + 1 + (now - since) // 16, index, since, number, reference))

    # What a trace is made of

    def final_ticks(self) -> tuple[Tick, ...]:
        """Returns the ticks, with each saved tensor following its storage through writes."""
        successors = {before: after for after, before in self._overwrites.items()}
        ticks = []
        for tick in self.ticks:
            index = tick.value
            while index in successors:
                index = successors[index]
            ticks.append(tick._replace(value=index))
        return tuple(ticks)

    def values(self, first_op: int, first_value: int, end: int) -> Iterator[Value]:
        """Yields the values for a trace of `end` ops, in which this recording starts where it says."""

        def position(positions: dict[int, int], index: int) -> int:
            return first_op + positions[index] if index in positions else end

        for index, size_bytes in enumerate(self.sizes):
            is_saved = index in self._saved
            yield Value(
                size_bytes,
                is_saved,
                position(self._held_until, index),
                position(self._kept_until, index) if is_saved else -1,
                first_value + self._overwrites[index] if index in self._overwrites else None,
                self._packed_bytes.get(index, 0),
                2 * size_bytes / self._packing_bytes_per_second,
                encodable=self._encodable.get(index),
            )

    def state(self) -> dict[Name, list[int]]:
        """Returns the storages that later steps will meet again, each with its versions in order."""
        storages: dict[int, list[int]] = {}
        for index in self._names:
            versions = storages.pop(self._overwrites.get(index, -1), [])
            versions.append(index)
            storages[index] = versions
        found = {}
        for versions in storages.values():
            name = self._names[versions[0]]
            name = self._renamed.get(name, name)
            has_died = versions[-1] in self._held_until
            if name.weight:
                is_state = self.is_update or not has_died
            else:
                is_old = self._made_at.get(versions[0], -1) < (self.updating_ops if self.is_update else 0)
                is_state = is_old and not has_died and name.storage() is not None
            if is_state:
                found[name] = versions
        return found

    def state_made_bytes(self) -> int:
        return sum(self.sizes[first] for first, *_ in self.state().values() if first in self._made_at)
