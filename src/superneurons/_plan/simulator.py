"""Plays a plan through a step, and predicts its peak and its time."""

import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

from superneurons._plan.liveness import BEFORE_STEP
from superneurons._plan.plan import Action, Link, Plan
from superneurons._plan.step import Step

MAX_REPLAYS_PER_OP = 32
"""A step that replays more than this for each of its ops is thrashing."""

_WRITE_SLACK = 1.2
"""Compute waits for a copy that is released too soon, so copies are allowed this much longer."""


@dataclass(frozen=True, slots=True)
class Outcome:
    peak_bytes: int
    """Over what was in use before the step."""
    peak_at: int
    seconds: float
    """Infinite if the plan thrashes."""
    waiting_seconds: float
    replayed_ops: int
    offloaded_bytes: int


class Span(NamedTuple):
    """A stretch of simulated work."""

    kind: str
    """One of op, replay, write and read, or free: the moment at which a written value's memory is let go."""
    subject: int
    """An op's position, or for a copy, its value."""
    start_seconds: float
    seconds: float
    position: int
    used_bytes: int


def simulate(
    step: Step,
    plan: Plan,
    link: Link | None = None,
    room_bytes: float = math.inf,
    spans: list[Span] | None = None,
) -> Outcome:
    """An op that would exceed `room_bytes` first waits for copies on their way out. Fills `spans`."""
    return _Simulation(step, plan, link, room_bytes, spans).run()


def release_positions(step: Step, plan: Plan, link: Link, room_bytes: float) -> dict[int, int]:
    """By offloaded value: the op before which its copy has ended, or its room is needed."""
    spans: list[Span] = []
    simulate(step, plan, link.slowed(_WRITE_SLACK), room_bytes, spans)
    return {span.subject: span.position for span in spans if span.kind == "free"}


class _Simulation:
    def __init__(
        self, step: Step, plan: Plan, link: Link | None, room_bytes: float, spans: list[Span] | None
    ) -> None:
        self.spans = spans
        self.step = step
        self.plan = plan
        self.link = link or Link(math.inf, math.inf)
        self.room_bytes = room_bytes
        self.position = self.peak_at = 0
        self.used_bytes = self.peak_bytes = self.replayed_ops = self.offloaded_bytes = 0
        self.now = self.waiting_seconds = self.writer_free_at = self.reader_free_at = 0.0
        self.outbound: deque[int] = deque()
        self.written_at: dict[int, float] = {}  # still in memory, with a copy on its way out
        self.arrives_at: dict[int, float] = {}  # back in memory, with its bytes on their way in
        self.link_of: dict[int, Link] = {}
        self.offloaded: set[int] = set()
        self.packed: set[int] = set()
        self.dropped: set[int] = set()
        self.pins: Counter[int] = Counter()  # how many dropped values are rebuilt from each value
        self.only_pinned: set[int] = set()

    def run(self) -> Outcome:
        step, ops = self.step, self.step.trace.ops
        dying, leaving, returning = step.dying, defaultdict(list), defaultdict(list)
        for index in sorted(self.plan.actions):
            leaving[step.gaps[index].after].append(index)
        for index, position in self.plan.fetch_at.items():
            returning[position].append(index)

        self.used_bytes -= sum(step.sizes[index] for index in dying.get(BEFORE_STEP, ()))
        for self.position, op in enumerate(ops):
            # What an op overwrites is counted as gone, but is there while its inputs come back.
            overwritten_bytes = step.overwritten_bytes.get(self.position, 0)
            self.used_bytes += overwritten_bytes
            for index in returning.get(self.position, ()):
                self._start_fetch(index)
            for index in op.reads:
                self._require(index)
            self.used_bytes -= overwritten_bytes
            self._compute(self.position, "op")
            for index in leaving.get(self.position, ()):
                self._evict(index)
            for index in dying.get(self.position, ()):
                self._free(index)
            if self.replayed_ops > MAX_REPLAYS_PER_OP * len(ops):
                self.now = math.inf
                break
        return Outcome(
            self.peak_bytes,
            self.peak_at,
            self.now,
            self.waiting_seconds,
            self.replayed_ops,
            self.offloaded_bytes,
        )

    def _log(self, kind: str, subject: int, start_seconds: float, seconds: float) -> None:
        if self.spans is not None:
            self.spans.append(Span(kind, subject, start_seconds, seconds, self.position, self.used_bytes))

    def _compute(self, position: int, kind: str) -> None:
        op = self.step.trace.ops[position]
        self._allocate(self.step.output_bytes[position] + op.workspace_bytes)
        self._log(kind, position, self.now, op.seconds)
        self.now += op.seconds
        self.used_bytes -= op.workspace_bytes

    def _wait_until(self, moment: float) -> None:
        if moment > self.now:
            self.waiting_seconds += moment - self.now
            self.now = moment

    def _allocate(self, size_bytes: int) -> None:
        while self.outbound:
            index = self.outbound[0]
            if index in self.written_at:
                if self.written_at[index] > self.now and self.used_bytes + size_bytes <= self.room_bytes:
                    break
                self._wait_until(self.written_at.pop(index))
                self._log("free", index, self.now, 0.0)
                self.offloaded.add(index)
                self.used_bytes -= self.step.sizes[index]
            self.outbound.popleft()
        self.used_bytes += size_bytes
        if self.used_bytes > self.peak_bytes:
            self.peak_bytes, self.peak_at = self.used_bytes, self.position

    def _evict(self, index: int) -> None:
        size_bytes = self.step.sizes[index]
        if self.plan.actions[index] is Action.OFFLOAD:
            self.offloaded_bytes += size_bytes
            link = self.link_of[index] = self.link.serving(self.offloaded_bytes)
            start, seconds = max(self.now, self.writer_free_at), link.write_seconds(size_bytes)
            self._log("write", index, start, seconds)
            self.written_at[index] = self.writer_free_at = start + seconds
            self.outbound.append(index)
            self.now += link.compute_seconds(size_bytes)
        elif self.plan.actions[index] is Action.PACK:
            self.packed.add(index)
            self._convert(index, size_bytes, self.step.trace.values[index].packed_bytes)
        else:
            self.dropped.add(index)
            self.pins.update(self.step.recipes[index].sources)
            self.used_bytes -= size_bytes

    def _convert(self, index: int, old_bytes: int, new_bytes: int) -> None:
        self._allocate(new_bytes)
        self.used_bytes -= old_bytes
        self.now += self.step.trace.values[index].packing_seconds / 2

    def _start_fetch(self, index: int) -> None:
        self.written_at.pop(index, None)
        if index in self.offloaded:
            size_bytes = self.step.sizes[index]
            self.offloaded.remove(index)
            self._allocate(size_bytes)
            link = self.link_of[index]
            start, seconds = max(self.now, self.reader_free_at), link.read_seconds(size_bytes)
            self._log("read", index, start, seconds)
            self.arrives_at[index] = self.reader_free_at = start + seconds
            self.now += link.compute_seconds(size_bytes)

    def _require(self, index: int) -> None:
        if index in self.dropped:
            self._rebuild(index)
        elif index in self.packed:
            self.packed.remove(index)
            self._convert(index, self.step.trace.values[index].packed_bytes, self.step.sizes[index])
        elif index in self.plan.actions:
            self._start_fetch(index)
            self._wait_until(self.arrives_at.pop(index, 0.0))

    def _free(self, index: int) -> None:
        pending = [index]
        while pending:
            index = pending.pop()
            if self.pins[index]:
                self.only_pinned.add(index)
            elif index in self.dropped:
                pending += self._unpin_sources(index)
            elif index in self.offloaded:
                self.offloaded.remove(index)
            elif index in self.packed:
                self.used_bytes -= self.step.trace.values[index].packed_bytes
            else:
                self.written_at.pop(index, None)
                self.used_bytes -= self.step.sizes[index]

    def _unpin_sources(self, index: int) -> list[int]:
        """Marks a value as no longer dropped, and returns the sources that nothing needs any more."""
        self.dropped.remove(index)
        sources = self.step.recipes[index].sources
        self.pins.subtract(sources)
        unneeded = [source for source in sources if source in self.only_pinned and not self.pins[source]]
        self.only_pinned.difference_update(unneeded)
        return unneeded

    def _chain(self, target: int) -> tuple[list[int], set[int]]:
        """The ops that rebuild a value, and the values that they start from."""
        positions: set[int] = set()
        sources: set[int] = set()
        pending, seen = [target], {target}
        while pending:
            recipe = self.step.recipes[pending.pop()]
            positions.update(recipe.ops)
            for index in recipe.sources:
                if index not in self.dropped:
                    sources.add(index)
                elif index not in seen:
                    seen.add(index)
                    pending.append(index)
        return sorted(positions), sources

    def _rebuild(self, target: int) -> None:
        ops, values, sizes = self.step.trace.ops, self.step.trace.values, self.step.sizes
        positions, sources = self._chain(target)
        uses = Counter(index for position in positions for index in ops[position].reads)
        temporaries: set[int] = set()
        rebuilt = []
        for position in positions:
            op = ops[position]
            for index in sources.intersection(op.reads):
                self._require(index)
            uses.subtract(op.reads)
            spent = {index for index in temporaries.intersection(op.reads) if not uses[index]}
            reused = spent.intersection(values[index].overwrites for index in op.makes)
            self.used_bytes -= sum(sizes[index] for index in reused)
            self._compute(position, "replay")
            for index in op.makes:
                stays = index == target or self.plan.actions.get(index) is Action.RECOMPUTE
                if index in self.dropped and stays:
                    rebuilt.append(index)
                elif uses[index] and index not in sources:
                    temporaries.add(index)
                else:
                    spent.add(index)
            temporaries -= spent
            self.used_bytes -= sum(sizes[index] for index in spent - reused)
        self.replayed_ops += len(positions)
        for source in [unneeded for index in rebuilt for unneeded in self._unpin_sources(index)]:
            self._free(source)
