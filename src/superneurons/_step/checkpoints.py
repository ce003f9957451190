"""Finds the tensors that autograd doesn't save, but that are worth holding for replays to start from."""

import weakref
from collections.abc import Callable, Sequence

from superneurons._memory.records import Entry, Version
from superneurons._memory.replay.recipes import find_recipe
from superneurons._memory.saved import Saved

_LEAST_GAIN = 4
"""Without a plan, a tensor is held if replaying it would take this many times its bytes in activations."""


def follow_path(
    path: Sequence[int], saves: Sequence[weakref.ref[Saved]], entry_of: Callable[[Saved], Entry | None]
) -> Version | None:
    """Returns the version at the end of one of `Plan.paths`, if this step has one there that can be held."""
    number, *turns = path
    saved = saves[number]() if number < len(saves) else None
    if saved is None or (entry := entry_of(saved)) is None:
        return None
    version = entry.version
    for turn in turns:
        inputs = list(dict.fromkeys(version.call.inputs)) if version.call else []
        if turn >= len(inputs):
            return None
        version = inputs[turn]
    return version if _can_be_held(version) else None


def guess_checkpoint(saved: Version) -> Version | None:
    """Returns an input of a tensor that was just saved, if a step without a plan should hold it."""
    for version in saved.call.inputs if saved.call else ():
        if _can_be_held(version) and not version.live_entry():
            recipe = find_recipe(Entry(version, version.size_bytes))
            source_bytes = sum(each.size_bytes for each in recipe.sources if each.call) if recipe else 0
            if source_bytes >= _LEAST_GAIN * version.size_bytes:
                return version
    return None


def _can_be_held(version: Version) -> bool:
    return not version.is_weight and not version.exposure and version.live_storage() is not None
