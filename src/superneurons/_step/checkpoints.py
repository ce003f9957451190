"""Holds tensors that autograd doesn't save, so that replays can start from them."""

import weakref
from collections.abc import Sequence

from superneurons._memory.records import Call, Entry, Saved, Version
from superneurons._memory.replay.recipes import find_recipe
from superneurons._memory.store import Store
from superneurons._step.recorder import Recording

_LEAST_GAIN = 4
"""Without a plan, a tensor is held if replaying it would take this many times its bytes in activations."""


class Checkpoints:
    """Holds one step's, through its forward pass. After that, only what is rebuilt from them does."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._holders: list[weakref.ref[Saved]] = []
        """A checkpoint hangs on the save that led to it, and so dies with a graph that is thrown away."""
        self.recording: Recording | None = None

    def release(self) -> None:
        while self._holders:
            if saved := self._holders.pop()():
                saved.checkpoints = ()

    def follow(self, path: Sequence[int], saves: dict[int, weakref.ref[Saved]]) -> Version | None:
        """Holds the version at the end of one of `Plan.paths`, if this step has one there."""
        number, *turns = path
        if number not in saves or not (saved := saves[number]()) or not saved.entry:
            return None
        version = saved.entry.version
        for turn in turns:
            inputs = list(dict.fromkeys(version.call.inputs)) if version.call else []
            if turn >= len(inputs):
                return None
            version = inputs[turn]
        return self._hold(version, saved)

    def guess(self, saved: Saved, call: Call | None) -> None:
        """Holds an input of a tensor that was just saved, if that would be dear to replay."""
        for version in call.inputs if call else ():
            if not version.live_entry() and (recipe := find_recipe(Entry(version, version.size_bytes))):
                source_bytes = sum(
                    each.size_bytes for each in recipe.sources if each.call and not each.is_weight
                )
                if source_bytes >= _LEAST_GAIN * version.size_bytes and self._hold(version, saved):
                    return

    def _hold(self, version: Version, saved: Saved) -> Version | None:
        if version.is_weight or version.exposure or (storage := version.live_storage()) is None:
            return None
        entry = self._store.table.activation_of(version, storage)
        saved.checkpoints += (entry,)
        self._holders.append(weakref.ref(saved))
        entry.last_used = self._store.clock
        if self.recording:
            self.recording.poll_for_release(entry)
        return version
