"""Makes one trace of two recordings: a step's forward and backward, and what follows until the next step."""

from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

from superneurons._base.tally import Origin, Place
from superneurons._memory.records import Name
from superneurons._plan.trace import Event, Host, Trace, TracedOp, Value
from superneurons._step.recorder import Recording
from superneurons._tiers import checkpoints


class Traced(NamedTuple):
    """Holds a trace, with the name of each value of state, the origin of each value and each op's place."""

    trace: Trace
    names: dict[int, Name]
    origins: list[Origin]
    places: list[Place]


def make_trace(
    step: Recording, update: Recording | None, may_page: Callable[[Name], bool], host: Host
) -> Traced:
    """Joins the recordings. The step's values keep their indices. State's first version stands for all."""
    parts = [step, update] if update else [step]
    end = sum(len(part.rows) for part in parts)
    ops: list[TracedOp] = []
    values: list[Value] = []
    state: dict[Name, int] = {}
    for part in parts:
        first_op, first_value = len(ops), len(values)
        values += part.values(first_op, first_value, end)
        state_of: dict[int, int] = {}
        for name, versions in part.state().items():
            index = state.setdefault(name, first_value + versions[0])
            size_bytes, dies = part.sizes[versions[-1]], values[first_value + versions[-1]].held_until
            for version in versions:
                values[first_value + version], state_of[version] = Value(0), index
            is_kept = not may_page(name) or not part.kept_in_place.isdisjoint(versions)
            held_until = max(
                values[index].held_until, min(first_op + len(part.rows), dies) if is_kept else -1
            )
            has_file = (storage := name.storage()) is not None and storage in checkpoints.origins
            values[index] = Value(
                size_bytes, held_until=held_until, kept_until=dies, is_state=True, has_file=has_file
            )
        # A gradient is born in its step. State that an update makes is there before the next step.
        born = {versions[0] for versions in step.state().values()} if part is step else set()
        for op_name, reads, makes, cost, replayable, _ in part.rows:
            writes = tuple(state_of[index] for index in makes if index in state_of and index not in born)
            read = (state_of.get(index, first_value + index) for index in reads)
            made = (first_value + index for index in makes if index not in state_of or index in born)
            seconds, workspace_bytes = (cost.seconds, cost.workspace_bytes) if cost else (0, 0)
            all_read = tuple(dict.fromkeys((*read, *writes)))
            ops.append(TracedOp(op_name, all_read, tuple(made), seconds, workspace_bytes, replayable, writes))
    _hold_new_gradients(step, ops, values)

    trace = Trace(tuple(ops), tuple(values), step.final_ticks(), end - len(step.rows), host)
    origins = [origin for part in parts for origin in part.origins]
    places = [row.place for part in parts for row in part.rows]
    return Traced(trace, {index: name for name, index in state.items()}, origins, places)


def _hold_new_gradients(step: Recording, ops: list[TracedOp], values: list[Value]) -> None:
    """Holds each gradient until backward reaches another node. Only then is it found through its weight."""
    loads = [*(tick.position for tick in step.ticks if tick.event is Event.LOAD), len(step.rows)]
    for position, op in enumerate(ops[: len(step.rows)]):
        for index in op.makes:
            if values[index].is_state:
                held_until = max(loads[bisect_right(loads, position)] - 1, values[index].held_until)
                values[index] = values[index]._replace(held_until=held_until)
