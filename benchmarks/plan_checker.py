"""Checks a plan by carrying it out on sets of values. It shares no logic with the planner or simulator."""

import math

from superneurons._plan.plan import DROPS, Verb
from superneurons._plan.trace import Event


def check_plan(trace, plan):
    """Asserts that every op finds its inputs. Returns the peak if ops always wait for copies to leave."""
    return _Machine(trace, plan).run()


class _Machine:
    def __init__(self, trace, plan):
        self.ops, self.values, self.plan = trace.ops, trace.values, plan
        self.maker = {index: at for at, op in enumerate(self.ops) for index in op.makes}
        self.uses = [[] for _ in self.values]
        for at, op in enumerate(self.ops):
            for index in (*op.makes, *op.reads):
                self.uses[index].append(at)
        self.present = {index for index in range(len(self.values)) if index not in self.maker}
        self.away = {}
        self.codes = {}
        self.ticks, self.held = trace.ticks, set()
        loads = (tick.position for tick in trace.ticks if tick.event is Event.LOAD)
        self.backward_begins = min(loads, default=0)
        self.start_bytes, self.peak_bytes = self.size(self.present), -math.inf if plan.pages else 0

    def size(self, indices):
        return sum(self.values[index].size_bytes for index in indices)

    def note_peak(self, extra_bytes):
        packed = (self.values[index].packed_bytes for index, how in self.away.items() if how is Verb.PACK)
        codes = (self.codes[index] for index, how in self.away.items() if how is Verb.ENCODE)
        self.peak_bytes = max(
            self.peak_bytes,
            self.size(self.present) + sum(packed) + sum(codes) + extra_bytes - self.start_bytes,
        )

    def last_use(self, index):
        return max(self.own_last_use(index), self.backward_begins - 1 if index in self.held else -1)

    def own_last_use(self, index):
        return max(self.values[index].held_until, self.values[index].kept_until, *self.uses[index], -1)

    def run(self):
        due = [[] for _ in self.ops]
        for tick, verb, index in self.plan.instructions:
            due[self.plan.ticks[tick].position].append((verb, index))
        for at, op in enumerate(self.ops):
            for verb, index in due[at]:
                if verb is Verb.HOLD:
                    self.hold(at, index)
                elif verb is not Verb.FETCH and index not in self.away:
                    self.evict(at, verb, index)
                elif verb is Verb.WRITE:
                    self.away[index] = verb
            self.forget_dead(at - 1)
            for index in (index for verb, index in due[at] if verb is Verb.FETCH):
                self.fetch(index)
            for index in op.reads:
                self.bring_back(index)
            assert self.present >= set(op.reads), f"op {at} lacks an input"
            self.execute(op)
        return self.peak_bytes

    def hold(self, at, index):
        assert self.maker[index] < at <= self.own_last_use(index), f"value {index} isn't there to be held"
        number, *turns = self.plan.paths[index]
        save = next(tick for tick in self.ticks if (tick.event, tick.save) == (Event.SAVE, number))
        assert save.position <= at < self.backward_begins, f"the path to value {index} can't be followed yet"
        found = save.value
        for turn in turns:
            assert self.ops[self.maker[found]].replayable, f"the path to value {index} isn't recorded"
            found = self.ops[self.maker[found]].reads[turn]
        assert found == index, f"the path to value {index} leads to {found}"
        self.held.add(index)

    def evict(self, at, verb, index):
        value = self.values[index]
        assert value.held_until < at, f"the program holds value {index}"
        assert index not in self.held or self.own_last_use(index) < at, f"the program reads value {index}"
        assert value.saved or index in self.held or (value.is_state and verb in (Verb.WRITE, Verb.FREE)), (
            f"value {index} can't leave"
        )
        if verb is Verb.PACK:
            self.note_peak(value.packed_bytes)
        if verb is Verb.ENCODE:
            assert value.encodable, f"value {index} has to stay exact"
            wide_enough = [size for bits, size in value.encodable.sizes if bits >= self.plan.bits]
            self.codes[index] = min(wide_enough, default=value.encodable.sizes[-1][1])
            self.note_peak(self.codes[index] + value.encodable.workspace_bytes)
        self.present.remove(index)
        self.away[index] = verb

    def execute(self, op):
        self.present -= {self.values[index].overwrites for index in op.makes}
        self.present |= set(op.makes)
        self.note_peak(op.workspace_bytes)

    def is_dropped(self, index):
        return self.away.get(index) in DROPS

    def is_kept(self, index):
        return self.values[index].saved or self.values[index].is_state or index in self.held

    def can_be_replayed(self, index):
        return index in self.maker and self.ops[self.maker[index]].replayable

    def ancestry(self, targets):
        """The ops that rebuild these, and the values that those start from."""
        positions, sources, pending = set(), set(), list(targets)
        while pending:
            index = pending.pop()
            assert index in self.maker, f"value {index} can't be replayed: no op makes it"
            assert self.ops[self.maker[index]].replayable, f"value {index} can't be replayed"
            if self.maker[index] not in positions:
                positions.add(self.maker[index])
                for source in self.ops[self.maker[index]].reads:
                    is_at_hand = source in self.present or (
                        source in self.away and not self.is_dropped(source)
                    )
                    is_at_hand &= self.is_kept(source) or not self.can_be_replayed(source)
                    sources.add(source) if is_at_hand else pending.append(source)
        return sorted(positions), sources

    def forget_dead(self, at):
        positions, wanted = self.ancestry(
            index for index in self.away if self.is_dropped(index) and self.last_use(index) > at
        )
        wanted |= self.held.intersection(
            index for position in positions for index in self.ops[position].reads
        )
        dead = {index for index in (*self.present, *self.away) if self.last_use(index) <= at} - wanted
        self.present -= dead
        self.away = {index: how for index, how in self.away.items() if index not in dead}

    def fetch(self, target):
        """A code comes back as a code."""
        if target not in self.codes:
            self.bring_back(target)
        elif target in self.away:
            self.away[target] = Verb.ENCODE

    def bring_back(self, target):
        if self.is_dropped(target):
            self.replay(target)
        elif target in self.away:
            value = self.values[target]
            if target in self.codes:
                self.fetch(target)
            self.note_peak(
                value.size_bytes + (value.encodable.workspace_bytes if target in self.codes else 0)
            )
            del self.away[target]
            self.present.add(target)

    def replay(self, target):
        positions, sources = self.ancestry([target])
        assert sources.isdisjoint(self.codes), f"value {target} is replayed from a rounded one"
        passing = set()
        for done, at in enumerate(positions, 1):
            for index in sources.intersection(self.ops[at].reads):
                self.bring_back(index)
            for index in set(self.ops[at].makes) - self.present:
                if index == target or self.away.get(index) is Verb.DROP:
                    del self.away[index]
                else:
                    passing.add(index)
            self.execute(self.ops[at])
            self.present -= passing - {index for later in positions[done:] for index in self.ops[later].reads}
