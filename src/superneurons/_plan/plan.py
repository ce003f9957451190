"""Defines a plan, which is instructions by tick for one trace and one room."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from superneurons._plan.trace import Tick


class Verb(Enum):
    HOLD = "hold"
    """Keeps a value that autograd doesn't save until backward begins, and then while replays need it."""
    WRITE = "write"
    """Starts a copy to a tier. The value's memory may be taken from then on, once the copy has ended."""
    FREE = "free"
    """Waits for that copy, and frees the memory."""
    FETCH = "fetch"
    DROP = "drop"
    """Frees the value until any replay has rebuilt it. The paper calls this speed-centric."""
    DROP_EACH_TIME = "drop each time"
    """Frees it again after each replay that only passes through it. The paper calls this memory-centric."""
    PACK = "pack"
    ENCODE = "encode"
    """Rounds it within the tolerance. Any copy that follows is of its code."""
    WRITE_ENCODED = "write encoded"
    """Stands for an `ENCODE` and then a `WRITE` among the planner's choices. No plan has it."""


DROPS = (Verb.DROP, Verb.DROP_EACH_TIME)
ENCODINGS = (Verb.ENCODE, Verb.WRITE_ENCODED)
COPIES = (Verb.WRITE, Verb.WRITE_ENCODED)


class Instruction(NamedTuple):
    tick: int
    verb: Verb
    value: int


class Replay(NamedTuple):
    """Names the ops and sources that rebuild a dropped value."""

    ops: tuple[str, ...]
    sources: tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    """Advises the store, which skips what isn't safe, and fetches or replays whatever an op finds missing."""

    ticks: tuple[Tick, ...] = ()
    instructions: tuple[Instruction, ...] = ()
    """They are in the order of their ticks."""
    pages: bool = False
    replays: Mapping[int, Replay] = field(default_factory=dict)
    """Each dropped value has one."""
    paths: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    """Each held value has a save's number, and then which distinct input to take of each op on the way up."""
    bits: int = 0
    """Each encoded value gets at least so many for an element, or else the most that its type allows."""
    tiers: Mapping[int, int] = field(default_factory=dict)
    """Each copied value has its tier's number, unless all go to the first."""
    unplaced_bytes: int = 0
    """The tiers' limits are short of this much."""

    @cached_property
    def by_tick(self) -> dict[int, list[Instruction]]:
        grouped: dict[int, list[Instruction]] = {}
        for instruction in self.instructions:
            grouped.setdefault(instruction.tick, []).append(instruction)
        return grouped

    @cached_property
    def needs_calls(self) -> bool:
        """Says whether it does more than copy, and so has to know how values were made."""
        return any(verb not in (Verb.WRITE, Verb.FREE, Verb.FETCH) for _, verb, _ in self.instructions)

    def __str__(self) -> str:
        lines = ["tick  event        instructions"]
        for number, tick in enumerate(self.ticks):
            event = f"{tick.event.value} %{tick.value}" if tick.value >= 0 else f"op {tick.position}"
            parts = map(self._describe, self.by_tick.get(number, ()))
            lines.append(f"{number:>4}  {event:<11}  {'; '.join(parts)}".rstrip())
        return "\n".join(lines)

    def _describe(self, instruction: Instruction) -> str:
        text = f"{instruction.verb.value} %{instruction.value}"
        if instruction.verb is Verb.ENCODE:
            return f"{text} in {self.bits} bits"
        if instruction.verb is Verb.WRITE and (tier := self.tiers.get(instruction.value)):
            return f"{text} to tier {tier}"
        if instruction.verb is Verb.HOLD:
            return f"{text} by path {'.'.join(map(str, self.paths[instruction.value]))}"
        if replay := self.replays.get(instruction.value):
            sources = ", ".join(f"%{index}" for index in replay.sources)
            return f"{text} = {', '.join(replay.ops)}({sources})"
        return text
