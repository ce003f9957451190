"""Plays a plan through a step, and predicts its peak and its time."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from superneurons._plan.link import Link
from superneurons._plan.liveness import BEFORE_STEP
from superneurons._plan.plan import DROPS, Instruction, Plan, Verb
from superneurons._plan.step import Step

MAX_REPLAYS_PER_OP = 32
"""A step that replays more than this for each of its ops is thrashing."""

_COPIES_PER_HANDOVER = 2
"""An op on paged state goes through Python, which takes the host as long as starting so many copies."""
_ENCODING_SHARE = 0.6
"""Encoding takes this share of the time to encode a value and decode it again."""
_BARE_LAUNCH_SHARE = 0.4
"""A codec's ops pass neither autograd nor the core, and so take this share of an op's time on the host."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """Holds what the simulator predicts of a step."""

    peak_bytes: int
    """This is counted over what was in use before the step."""
    peak_at: int
    seconds: float
    """The whole step takes this long. It is infinite if the plan thrashes."""
    backward_end_seconds: float
    waiting_seconds: float
    replayed_ops: int
    offloaded_bytes: int
    paged_bytes: int
    encoding_seconds: float


class Span(NamedTuple):
    """Records one piece of simulated work."""

    kind: str
    """It is op, replay, write, read, or free: the moment at which a written value's memory is let go."""
    subject: int
    """This is an op's position, or a copy's value."""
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
    """Predicts a step, and fills `spans`. An op that would exceed the room first waits for copies out."""
    return _Simulation(step.holding(plan.paths), plan, link, room_bytes, spans).run()


class _Simulation:
    """Tracks the clocks of the device, the host and the link, and where each value is."""

    def __init__(
        self, step: Step, plan: Plan, link: Link | None, room_bytes: float, spans: list[Span] | None
    ) -> None:
        self.spans = spans
        self.step = step
        self.plan = plan
        self.link = link or Link(math.inf, math.inf)
        self.links = self.link.chain()
        self.room_bytes = room_bytes
        self.position = self.peak_at = 0
        self.used_bytes = self.replayed_ops = self.offloaded_bytes = self.paged_bytes = 0
        self.peak_bytes = -(1 << 62) if plan.pages else 0
        self.now = self.waiting_seconds = self.all_written_at = 0.0
        self.free_at: dict[tuple[int, bool], float] = {}  # by tier, and by direction unless it is one way
        self.host_now = self.encoding_seconds = 0.0
        self.sizes = list(step.sizes)
        """A value that is packed or encoded has the size of its code."""
        self.encoded: set[int] = set()
        self.outbound: deque[int] = deque()
        self.written_at: dict[int, float] = {}  # still in memory, with a copy on its way out
        self.arrives_at: dict[int, float] = {}  # back in memory, with its bytes on their way in
        self.copied = self._copied_before() if plan.pages else set()
        """This is the state whose copy is current."""
        self.handed_over = step.uses_of_state if plan.pages else frozenset()
        self.away: set[int] = set()
        self.packed: set[int] = set()
        self.dropped: set[int] = set()
        self.passed_through: set[int] = set()  # dropped again by a replay that is for another value
        self.evicted = {instruction.value for instruction in plan.instructions}
        self.pins: Counter[int] = Counter()  # how many dropped values are rebuilt from each value
        self.only_pinned: set[int] = set()

    def _copied_before(self) -> set[int]:
        """Returns the state that a step finds a copy of: what nothing writes, and what the last left away."""
        step, plan = self.step, self.plan
        last = {each.value: each.verb for each in plan.instructions}
        left_away = (
            index for index, verb in last.items() if verb is not Verb.FETCH and index not in step.gaps
        )
        existing = (index for index in left_away if step.lifetimes[index].born == BEFORE_STEP)
        return {*existing, *(index for index in step.state if index not in step.written_state)}

    def run(self) -> Outcome:
        step, ops, dying = self.step, self.step.trace.ops, self.step.dying
        leaving: dict[int, list[Instruction]] = defaultdict(list)
        returning: dict[int, list[int]] = defaultdict(list)
        for instruction in self.plan.instructions:
            position = self.plan.ticks[instruction.tick].position
            if instruction.verb is Verb.FETCH:
                returning[position].append(instruction.value)
            else:
                leaving[position].append(instruction)

        host_seconds, forward_end, sizes = step.host_seconds, step.forward_end, step.sizes
        evicted, pins, most_replays = self.evicted, self.pins, MAX_REPLAYS_PER_OP * len(ops)
        backward_end, backward_end_seconds = step.trace.backward_end, None
        for position, op in enumerate(ops):
            self.position = position
            if position == backward_end:
                backward_end_seconds = self.now
            if position == forward_end:
                for index in self._unpin(self.plan.paths):
                    self._die(index)
            for _, verb, index in leaving.get(position, ()):
                self._evict(verb, index)
            for index in dying.get(position - 1, ()):
                if index in evicted or index in pins:
                    self._die(index)
                else:
                    self.used_bytes -= sizes[index]
            # What an op overwrites is counted as gone, but is there while its inputs come back.
            overwritten_bytes = step.overwritten_bytes.get(position, 0)
            self.used_bytes += overwritten_bytes
            for index in returning.get(position, ()):
                self._start_fetch(index)
            for index in op.reads:
                if index in evicted:
                    self._require(index)
            self.used_bytes -= overwritten_bytes
            self._spend(host_seconds[position])
            self._compute(position, "op")
            if op.writes:
                self.copied.difference_update(op.writes)
            if self.replayed_ops > most_replays:
                self.now = math.inf
                break
        return Outcome(
            self.peak_bytes,
            self.peak_at,
            max(self.now, self.all_written_at) if self.plan.pages else self.now,
            self.now if backward_end_seconds is None else backward_end_seconds,
            self.waiting_seconds,
            self.replayed_ops,
            self.offloaded_bytes,
            self.paged_bytes,
            self.encoding_seconds,
        )

    def _log(self, kind: str, subject: int, start_seconds: float, seconds: float) -> None:
        if self.spans is not None:
            self.spans.append(Span(kind, subject, start_seconds, seconds, self.position, self.used_bytes))

    def _compute(self, position: int, kind: str) -> None:
        op = self.step.trace.ops[position]
        self._allocate(self.step.output_bytes[position] + op.workspace_bytes)
        if position in self.handed_over:
            self._spend(_COPIES_PER_HANDOVER * self.link.compute_seconds_per_copy)
        if self.spans is not None:
            self._log(kind, position, self.now, op.seconds)
        self.now += op.seconds
        self.used_bytes -= op.workspace_bytes

    def _spend(self, host_seconds: float) -> None:
        self.host_now += host_seconds
        if not self.step.trace.host.runs_ahead:
            self.now += host_seconds
        elif self.host_now > self.now:
            self.now = self.host_now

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
                self._free(index)
            self.outbound.popleft()
        self.used_bytes += size_bytes
        if self.used_bytes > self.peak_bytes:
            self.peak_bytes, self.peak_at = self.used_bytes, self.position

    def _evict(self, verb: Verb, index: int) -> None:
        if verb is Verb.HOLD:
            self.pins[index] += 1
        elif verb is Verb.PACK:
            self._repack(index)
        elif verb is Verb.ENCODE:
            self._recode(index)
        elif verb in DROPS:
            self.dropped.add(index)
            if verb is Verb.DROP_EACH_TIME:
                self.passed_through.add(index)
            self.pins.update(self.step.recipes[index].sources)
            self.used_bytes -= self.sizes[index]
        elif index not in self.away:
            if index not in self.written_at and index not in self.copied:
                self._write(index)
            if verb is Verb.FREE or index not in self.written_at:
                self._free(index)

    def _write(self, index: int) -> None:
        if index in self.step.gaps:
            self.offloaded_bytes += self.sizes[index]
        else:
            self.copied.add(index)
        self.written_at[index] = self._copy(index, is_write=True)
        self.all_written_at = max(self.all_written_at, self.written_at[index])
        self.outbound.append(index)

    def _copy(self, index: int, *, is_write: bool) -> float:
        """Queues a copy on its tier's link, and returns when it ends."""
        size_bytes, tier = self.sizes[index], self.plan.tiers.get(index, 0)
        link = self.links[tier]
        queue = tier, is_write or link.is_one_way
        start = max(self.now, self.free_at.get(queue, 0.0))
        seconds = link.write_seconds(size_bytes) if is_write else link.read_seconds(size_bytes)
        self._log("write" if is_write else "read", index, start, seconds)
        self._spend(link.compute_seconds(size_bytes))
        self.free_at[queue] = start + seconds
        return start + seconds

    def _free(self, index: int) -> None:
        self._wait_until(self.written_at.pop(index, 0.0))
        self._log("free", index, self.now, 0.0)
        self.away.add(index)
        self.used_bytes -= self.sizes[index]

    def _resize(self, index: int, new_bytes: int, workspace_bytes: int = 0) -> None:
        self._allocate(new_bytes + workspace_bytes)
        self.used_bytes -= self.sizes[index] + workspace_bytes
        self.sizes[index] = new_bytes

    def _repack(self, index: int) -> None:
        """Packs a value, or unpacks one that is packed."""
        value = self.step.trace.values[index]
        self.packed ^= {index}
        self._resize(index, value.packed_bytes if index in self.packed else value.size_bytes)
        self.now += value.packing_seconds / 2

    def _recode(self, index: int) -> None:
        """Encodes a value, or decodes one that is encoded."""
        encodable, host = self.step.trace.values[index].encodable, self.step.trace.host
        assert encodable
        self.encoded ^= {index}
        is_encoding = index in self.encoded
        new_bytes = encodable.size_bytes(self.plan.bits) if is_encoding else self.step.sizes[index]
        self._resize(index, new_bytes, encodable.workspace_bytes)
        share, started = _ENCODING_SHARE if is_encoding else 1 - _ENCODING_SHARE, self.now
        self.now += share * encodable.seconds
        self._spend(share * encodable.launches * _BARE_LAUNCH_SHARE * host.op_seconds * host.runs_ahead)
        self.encoding_seconds += self.now - started

    def _start_fetch(self, index: int) -> None:
        self.written_at.pop(index, None)
        if index in self.away:
            size_bytes = self.sizes[index]
            self.away.remove(index)
            self._allocate(size_bytes)
            self.paged_bytes += size_bytes * (index not in self.step.gaps)
            self.arrives_at[index] = self._copy(index, is_write=False)

    def _require(self, index: int) -> None:
        if index in self.dropped:
            self._rebuild(index)
        elif index in self.packed:
            self._repack(index)
        elif index in self.evicted:
            self._start_fetch(index)
            self._wait_until(self.arrives_at.pop(index, 0.0))
            if index in self.encoded:
                self._recode(index)

    def _die(self, index: int) -> None:
        pending = [index]
        while pending:
            index = pending.pop()
            if self.pins[index]:
                self.only_pinned.add(index)
            elif index in self.dropped:
                pending += self._unpin_sources(index)
            elif index in self.away:
                self.away.remove(index)
            else:
                self.written_at.pop(index, None)
                self.used_bytes -= self.sizes[index]

    def _unpin_sources(self, index: int) -> list[int]:
        """Marks a value as no longer dropped, and returns the sources that nothing needs any more."""
        self.dropped.remove(index)
        return self._unpin(self.step.recipes[index].sources)

    def _unpin(self, sources: Collection[int]) -> list[int]:
        for source in sources:
            self.pins[source] -= 1
        unneeded = [source for source in sources if source in self.only_pinned and not self.pins[source]]
        self.only_pinned.difference_update(unneeded)
        return unneeded

    def _chain(self, target: int) -> tuple[list[int], set[int]]:
        """Returns the ops that rebuild a value, and the values that they start from."""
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
            for index in op.reads:
                uses[index] -= 1
            spent = {index for index in temporaries.intersection(op.reads) if not uses[index]}
            reused = spent.intersection(values[index].overwrites for index in op.makes)
            self.used_bytes -= sum(sizes[index] for index in reused)
            self._compute(position, "replay")
            self._spend(self.step.trace.host.replay_seconds)
            for index in op.makes:
                stays = index == target or index not in self.passed_through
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
            self._die(source)
