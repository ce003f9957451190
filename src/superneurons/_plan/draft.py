"""Builds a plan one choice at a time, with a running estimate of the memory that it leaves in use."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable

import numpy as np

from superneurons._plan.link import Link
from superneurons._plan.liveness import BEFORE_STEP, Gap
from superneurons._plan.placement import Placement, place
from superneurons._plan.plan import COPIES, DROPS, ENCODINGS, Instruction, Plan, Verb
from superneurons._plan.step import Hold, Step

_MAX_SLOTS = 4096
"""A slot runs from one tick to the next. In longer steps it has several, so planning takes linear time."""

_FREE_VISITS, _VISITS_PER_CALL = 4096, 2
"""These limit the sources that a draft visits along its chains. Past that, a walk serves several calls."""

READ_SLACK = 1.5
"""Fetches start this much earlier than their measured speed calls for, if there is room."""

_PARTS = {Verb.WRITE_ENCODED: (Verb.ENCODE, Verb.WRITE)}


class Draft:
    """Holds the gaps in which values leave, and the excess over the room that remains in each slot."""

    def __init__(self, step: Step, room_bytes: int, *, pages: bool = False, bits: int = 0) -> None:
        self.step = step
        self.choices: dict[Gap, Verb] = {}
        self._pages, self._bits = pages, bits
        self._ticks = step.paging_ticks if pages else step.ticks
        self._positions = [tick.position for tick in self._ticks]
        self._ticks_per_slot = math.ceil(len(self._ticks) / _MAX_SLOTS)
        self._starts = self._positions[:: self._ticks_per_slot]
        needs = np.array(step.profile, dtype=np.int64)
        self._excess = np.maximum.reduceat(needs, self._starts) - room_bytes
        # A replay needs its sources, so dropping one value can end the gaps of others early.
        self._needed_earlier: dict[Gap, int] = {}
        # Dropped values that feed each other are rebuilt together. This is a union-find of them.
        self._chain_of: dict[int, int] = {}
        self._chain_bytes: dict[int, int] = {}
        self._users: dict[int, list[int]] = {}
        # Walking a whole chain for each value that joins it would take quadratic time.
        self._unwalked: list[Gap] = []
        self._visits_left = _FREE_VISITS

    @property
    def excess_bytes(self) -> int:
        self._walk_chains()
        return int(self._excess.max())

    def relief_bytes(self, gap: Gap) -> int:
        """Returns the largest excess that evicting in this gap would reduce. It can lag in a long chain."""
        self._walk_chains_if_paid_for()
        absence = self._excess[self._absence(gap)]
        return max(int(absence.max()), 0) if absence.size else 0

    def evict(self, gap: Gap, verb: Verb, max_chain_bytes: float = math.inf) -> None:
        """Adds a choice, unless it would replay from a code or make a chain rebuild too much at once."""
        if gap in self.choices or (self._bits and self._would_replay_from_a_code(gap.value, verb)):
            return
        if verb in DROPS and not self._join_chains(gap.value, max_chain_bytes):
            return
        self.choices[gap] = verb
        self._excess[self._absence(gap)] -= self._freed_bytes(gap)
        if verb in DROPS:
            self._unwalked.append(gap)
            self._walk_chains_if_paid_for()
        elif (wrapped := self._wrapped(gap)) and wrapped[1] == gap:
            self.evict(wrapped[0], verb)

    def keep_if_room(self, gap: Gap) -> None:
        """Takes back the choice for a gap if the step fits without it."""
        self._walk_chains()
        if (wrapped := self._wrapped(gap)) and wrapped[0] == gap and wrapped[1] in self.choices:
            return
        absence = self._excess[self._absence(gap)]
        if not absence.size or absence.max() + self._freed_bytes(gap) <= 0:
            absence += self._freed_bytes(gap)
            del self.choices[gap]

    def chain(self, index: int) -> int:
        """Returns the same number for all dropped values that are rebuilt together."""
        while (parent := self._chain_of[index]) != index:
            self._chain_of[index] = self._chain_of[parent]
            index = parent
        return index

    def finish(self, link: Link | None, spare_bytes: int = 0, read_slack: float = READ_SLACK) -> Plan:
        """Turns the choices into a plan, whose fetches may take `spare_bytes` beyond the room."""
        self._walk_chains()
        leaving = ((bisect_right(self._positions, gap.after), gap) for gap in sorted(self.choices))
        tick_of = {
            gap: tick
            for tick, gap in leaving
            if tick < len(self._ticks) and self._positions[tick] < gap.until
        }
        holds = self._holds(tick_of)
        tick_of = {
            gap: tick
            for gap, tick in tick_of.items()
            if gap.value in holds or gap.value not in self.step.held
        }
        instructions = [
            Instruction(bisect_left(self._positions, hold.position), Verb.HOLD, index)
            for index, hold in holds.items()
        ]
        instructions += [
            Instruction(tick, verb, gap.value)
            for gap, tick in tick_of.items()
            for verb in _PARTS.get(self.choices[gap], (self.choices[gap],))
        ]
        placement = Placement({}, 0)
        if link:
            copied = [gap for gap in tick_of if self.choices[gap] in COPIES]
            placement = place(
                self.step, link, copied, {gap.value: self._smallest_bytes(gap) for gap in copied}
            )
            instructions += self._fetches(copied, link.chain(), placement, spare_bytes, read_slack)
        instructions.sort(key=lambda instruction: instruction.tick)
        paths = {index: hold.path for index, hold in holds.items()}
        return Plan(
            self._ticks, tuple(instructions), self._pages, paths=paths, bits=self._bits, **placement._asdict()
        )

    def _holds(self, leaving: Iterable[Gap]) -> dict[int, Hold]:
        """Returns the holds that some replay starts from, or passes through."""
        held, holds = self.step.held, {}
        dropped = {gap.value for gap in leaving if self.choices[gap] in DROPS}
        pending = sorted(dropped - held.keys()) if held else []
        for index in pending:
            for source in self.step.recipes[index].sources:
                if source in held and source not in holds:
                    holds[source] = held[source]
                    pending += dropped & {source}
        return holds

    def _wrapped(self, gap: Gap) -> tuple[Gap, Gap] | None:
        """Returns state's first and last gaps if they are one, since each step starts as the last ended."""
        gaps = self.step.lifetimes[gap.value].gaps
        if gaps[0].after == BEFORE_STEP and gaps[-1].until > len(self.step.profile) and len(gaps) > 1:
            return gaps[0], gaps[-1]
        return None

    def _freed_bytes(self, gap: Gap) -> int:
        value = self.step.trace.values[gap.value]
        if (verb := self.choices[gap]) is Verb.ENCODE:
            return value.size_bytes - self._smallest_bytes(gap)
        return value.size_bytes - (value.packed_bytes if verb is Verb.PACK else 0)

    def _smallest_bytes(self, gap: Gap) -> int:
        """Returns a value's size, or that of its code if it is encoded."""
        value = self.step.trace.values[gap.value]
        if value.encodable and self.choices[gap] in ENCODINGS:
            return value.encodable.size_bytes(self._bits)
        return value.size_bytes

    def _needed_at(self, gap: Gap) -> int:
        return self._needed_earlier.get(gap, gap.until)

    def _absence(self, gap: Gap) -> slice:
        first, needed_at = bisect_right(self._starts, gap.after), self._needed_at(gap)
        is_for_good = needed_at >= len(self.step.profile)
        return slice(first, max(first, bisect_right(self._starts, needed_at) - (not is_for_good)))

    # Chains

    def _is_dropped(self, index: int) -> bool:
        return index in self._chain_of and self.choices.get(self.step.gaps[index]) in DROPS

    def _would_replay_from_a_code(self, index: int, verb: Verb) -> bool:
        if verb in DROPS:
            gaps = (self.step.gaps.get(source) for source in self.step.recipes[index].sources)
            return any(gap and self.choices.get(gap) in ENCODINGS for gap in gaps)
        return verb in ENCODINGS and any(map(self._is_dropped, self._users.get(index, ())))

    def _join_chains(self, index: int, max_chain_bytes: float) -> bool:
        sources = self.step.recipes[index].sources
        chains = set(map(self.chain, filter(self._is_dropped, (*sources, *self._users.get(index, ())))))
        chain_bytes = self.step.sizes[index] + sum(self._chain_bytes[chain] for chain in chains)
        if chains and chain_bytes > max_chain_bytes:
            return False
        for chain in (*chains, index):
            self._chain_of[chain] = index
        self._chain_bytes[index] = chain_bytes
        for source in sources:
            self._users.setdefault(source, []).append(index)
        return True

    def _walk_chains_if_paid_for(self) -> None:
        self._visits_left += _VISITS_PER_CALL
        if self._visits_left > 0:
            self._walk_chains()

    def _walk_chains(self) -> None:
        """Brings forward the uses of dropped values' sources, earliest first so that none moves twice."""
        if self._unwalked:
            for gap in sorted(self._unwalked, key=self._needed_at):
                self._need_sources_earlier(gap)
            self._unwalked.clear()

    def _need_sources_earlier(self, dropped: Gap) -> None:
        position = self._needed_at(dropped)
        pending = [dropped.value]
        while pending:
            sources = self.step.recipes[pending.pop()].sources
            for gap in (gap for source in sources for gap in self.step.lifetimes[source].gaps):
                if not gap.after < position < self._needed_at(gap):
                    continue
                self._visits_left -= 1
                old_end = self._absence(gap).stop
                self._needed_earlier[gap] = position
                if gap in self.choices:
                    self._excess[self._absence(gap).stop : old_end] += self._freed_bytes(gap)
                    if self.choices[gap] in DROPS:
                        pending.append(gap.value)

    # Fetches

    def _fetches(
        self, copied: list[Gap], links: list[Link], placement: Placement, spare_bytes: int, slack: float
    ) -> list[Instruction]:
        """Starts each fetch in time for its use and those queued behind it, or as soon as it fits."""
        step = self.step
        copied = [gap for gap in copied if self._needed_at(gap) <= step.lifetimes[gap.value].dies]
        copied.sort(key=lambda gap: (self._needed_at(gap), -gap.value))

        wanted: dict[Gap, int] = {}
        deadlines = [math.inf] * len(links)
        for gap in reversed(copied):
            tier = placement.tiers.get(gap.value, 0)
            deadline = min(deadlines[tier], step.starts_at[self._needed_at(gap)])
            deadline = deadlines[tier] = deadline - slack * links[tier].read_seconds(
                self._smallest_bytes(gap)
            )
            wanted[gap] = bisect_right(self._starts, bisect_left(step.starts_at, deadline) - 1) - 1

        fetches, latest = [], [0] * len(links)
        for gap in copied:
            absence, size_bytes = self._absence(gap), self._smallest_bytes(gap)
            tier = placement.tiers.get(gap.value, 0)
            first = max(absence.start, latest[tier], wanted[gap])
            crowded = np.flatnonzero(self._excess[first : absence.stop] > spare_bytes - size_bytes)
            earliest = latest[tier] = first + int(crowded[-1]) + 1 if crowded.size else first
            self._excess[earliest : absence.stop] += size_bytes
            last_tick = bisect_right(self._positions, self._needed_at(gap)) - 1
            fetches.append(
                Instruction(min(earliest * self._ticks_per_slot, last_tick), Verb.FETCH, gap.value)
            )
        return fetches
