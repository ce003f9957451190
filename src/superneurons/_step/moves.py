"""Carries out a plan's instructions as its ticks go by."""

import weakref
from bisect import bisect_left
from collections.abc import Callable

from superneurons._base.slots import core_slots
from superneurons._memory.executor import Executor
from superneurons._memory.records import Entry, Name, Saved, Version
from superneurons._plan.plan import DROPS, Verb
from superneurons._plan.trace import Event
from superneurons._step.checkpoints import Checkpoints
from superneurons._step.known_steps import Planned, StepKind

_MAX_SKIPPED_TICKS = 8
"""Within a step, a use that the plan has further ahead than this is taken for some other code's."""


class Moves:
    __slots__ = core_slots(
        "instructions",
        "next",
        "tick",
        "fetches",
        "unencoded",
        "save_ticks",
        "load_ticks",
        "saves",
        "saves_of",
        "held",
    )

    def __init__(
        self,
        executor: Executor,
        planned: Planned,
        kind: StepKind,
        saves: dict[int, weakref.ref[Saved]],
        checkpoints: Checkpoints,
        find_state: Callable[[Name], Entry | None],
    ) -> None:
        self._checkpoints = checkpoints
        self.held: dict[int, Version | None] = {}
        self._executor, self._find_page, self._backward_end = executor, find_state, len(kind.recording.rows)
        self.planned, self.saves, self.saves_of = planned, saves, kind.saves_of
        self.save_ticks, self.load_ticks = planned.ticks[Event.SAVE], planned.ticks[Event.LOAD]
        self.instructions = planned.plan.instructions
        self.next = 0
        """The index of the first instruction that hasn't been carried out."""
        self.tick = -1
        self._first_update_tick: int | None = None
        self.fetches: dict[int, None] = {}
        """Those that are due, in order. One that finds no room holds up the rest."""
        self.unencoded: dict[int, bool] = {}
        """Values that couldn't be encoded yet, each with whether its code is then to be written."""
        self._values: dict[Entry, int] = {}
        if planned.plan.pages:
            self._find_state()

    def reach(self, tick: int) -> None:
        """Carries out all instructions up to this tick."""
        self.tick = max(self.tick, tick)
        if self.unencoded:
            self._encode_late(tick)
        while self._is_due(tick):
            self.run_to_drop(tick)
        self.prefetch()

    def _is_due(self, tick: int) -> bool:
        return self.next < len(self.instructions) and self.instructions[self.next].tick <= tick

    def run_to_drop(self, tick: int) -> None:
        """Carries out the next instruction, and those that are due before a drop, which the core can take."""
        while True:
            _, verb, value = self.instructions[self.next]
            self.next += 1
            if verb is Verb.FETCH:
                self.fetches[value] = None
            elif verb is Verb.HOLD:
                self.held[value] = self._checkpoints.follow(self.planned.plan.paths[value], self.saves)
            else:
                self.fetches.pop(value, None)
                self._evict(verb, value)
            if not self._is_due(tick) or self.instructions[self.next].verb in DROPS:
                return

    def prefetch(self) -> None:
        """Starts the fetches that are due, as far as there is room."""
        while self.fetches:
            value = next(iter(self.fetches))
            if (entry := self._find(value)) and not self._executor.prefetch(entry):
                break
            del self.fetches[value]

    def _find(self, value: int) -> Entry | None:
        """Returns the entry that a value of the plan has in this step."""
        if name := self.planned.names.get(value):
            return self._find_page(name)
        if version := self.held.get(value):
            return version.live_entry()
        saves = (self.saves[number]() for number in self.saves_of.get(value, ()) if number in self.saves)
        return next((saved.entry for saved in saves if saved), None)

    def _evict(self, verb: Verb, value: int) -> None:
        if (entry := self._find(value)) is None:
            return
        if entry.tier or value in self.planned.plan.tiers:
            self._executor.assign_tier(entry, self.planned.plan.tiers.get(value, 0))
        if verb is Verb.WRITE and value in self.unencoded:
            self.unencoded[value] = True
        elif verb is not Verb.ENCODE:
            self._executor.evict(entry, verb)
        elif not self._executor.round(entry, self.planned.plan.bits):
            self.unencoded[value] = False

    def _encode_late(self, tick: int) -> None:
        """Tries again, since who saved a tensor is found out from a later save, after the plan's tick."""
        waiting, self.unencoded = self.unencoded, {}
        is_last_try = self.planned.plan.ticks[tick].event is Event.LOAD
        for value, is_written in waiting.items():
            if (entry := self._find(value)) is None:
                continue
            if not self._executor.round(entry, self.planned.plan.bits) and not is_last_try:
                self.unencoded[value] = is_written
            elif is_written:
                self._executor.evict(entry, Verb.WRITE)

    # State

    def _find_state(self) -> None:
        found = ((self._find(value), value) for value in self.planned.uses)
        self._values = {page: value for page, value in found if page and page.is_state}
        for page in self._values:
            page.is_planned = True
        if tiers := self.planned.plan.tiers:
            for value in self.planned.names.keys() - tiers.keys():
                if entry := self._find(value):
                    self._executor.keep_on_device(entry)

    def begin_update(self) -> None:
        """Moves on to the ticks after backward, by when gradients have their names."""
        # These hold the whole step's records, which would grow old enough to set off a full collection.
        self.held.clear()
        self.saves.clear()
        ticks = self.planned.plan.ticks
        self._first_update_tick = bisect_left(ticks, self._backward_end, key=lambda tick: tick.position)
        self._find_state()
        self.reach(self._first_update_tick - 1)

    def tick_of_use(self, used: list[Entry]) -> int | None:
        """Returns the tick at which the plan expects an op to use these pages, if it is near."""
        value = next((self._values[page] for page in used if page in self._values), -1)
        if not (ticks := self.planned.uses.get(value)):
            return None
        ahead = bisect_left(ticks, self.tick + 1)
        if self._first_update_tick is None:
            is_near = ahead < len(ticks) and ticks[ahead] <= self.tick + _MAX_SKIPPED_TICKS
            return (
                ticks[ahead]
                if is_near and self.planned.plan.ticks[ticks[ahead]].position < self._backward_end
                else None
            )
        # What follows backward varies from step to step, so the plan is picked up wherever it is nearest.
        near = [tick for tick in ticks[max(ahead - 1, 0) : ahead + 1] if tick >= self._first_update_tick]
        tick = min(near, key=self._distance, default=None)
        if tick is not None and tick < self.tick:
            self.tick, self.next = tick, bisect_left(self.instructions, tick, key=lambda each: each.tick)
            self.fetches.clear()
        return tick

    def _distance(self, tick: int) -> int:
        """Measures how far the plan would have to jump. Going back is the less likely."""
        return tick - self.tick if tick > self.tick else 4 * (self.tick + 1 - tick)
