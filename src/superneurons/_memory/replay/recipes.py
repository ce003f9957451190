"""Works out what dropping an entry would commit us to."""

from dataclasses import dataclass

from superneurons._memory.records import Call, Entry, Version
from superneurons._plan.step import MAX_RECIPE_OPS


@dataclass(frozen=True, slots=True)
class Recipe:
    sources: list[Version]
    """The nearest ancestors that the store already holds, or that can't be replayed themselves."""
    seconds: float
    footprint_bytes: int
    """A bound on the memory that the replay takes, its result aside."""


def find_recipe(entry: Entry) -> Recipe | None:
    target = entry.version
    if target.call is None or target.call.op.is_blank:
        return None
    calls: set[Call] = {target.call}
    sources: dict[Version, None] = {}
    pending = [target.call]
    while pending:
        for version in pending.pop().inputs:
            lasts = version.is_weight or version.call is None
            if version.live_entry() or (lasts and version.live_storage() is not None):
                sources[version] = None
            elif version.call is None or len(calls) >= MAX_RECIPE_OPS:
                return None
            elif version.call not in calls:
                calls.add(version.call)
                pending.append(version.call)
    busiest_bytes = max(
        call.cost.peak_bytes + sum(version.size_bytes for version in call.inputs if not version.is_weight)
        for call in calls
    )
    return Recipe(list(sources), sum(call.cost.seconds for call in calls), busiest_bytes - target.size_bytes)
