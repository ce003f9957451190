"""Decides how closely the ops up to the next tick are watched. In a settled step, most aren't seen.

The writes of an op that isn't seen go unnoticed. So the dispatch key is off only while no recipe trusts a
storage that the program can reach, and nothing is paged or sliced.
"""

from superneurons._base import torch_private as private
from superneurons._memory.memory import Memory
from superneurons._memory.unwatching import stop_trusting
from superneurons._step.known_steps import Planned


class Watch:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.replayed: frozenset[str] | None = None
        """The names of the ops whose calls are kept. None stands for all."""
        self.is_off = False
        self.has_met_compiled_code = False
        """It is compiled again for each state of the dispatch key, so from then on the key stays on."""
        self._is_sparse = self._may_turn_off = False

    def begin_sparse(self, *, may_turn_off: bool) -> None:
        self._is_sparse, self._may_turn_off = True, may_turn_off and self._memory.device.serves_unseen_ops
        store = self._memory.store
        if store.table.has_activations():
            # The recipes of an earlier graph are still alive.
            store.tracker.trusted.update(dict.fromkeys(store.tracker.versions()))

    def begin_stretch(self, planned: Planned, tick: int) -> None:
        memory, plan = self._memory, planned.plan
        if self._is_sparse:
            watched = plan.watched[tick]
            self.replayed = watched or frozenset()
            self.is_off = (
                watched is None
                and self._may_turn_off
                and not memory.pager.is_active
                and not self.has_met_compiled_code
                and not memory.runner.is_slicing
                and stop_trusting(memory)
            )

    def apply(self) -> None:
        """Sets the key. From a save it holds from the next op on, and from a load for that node alone."""
        if self._is_sparse:
            private.set_intercepting(not self.is_off)

    def look_closely(self) -> None:
        """Sees every op until the next tick."""
        self.is_off = False
        self.apply()

    def watch_all(self) -> None:
        self.look_closely()
        self.replayed, self._is_sparse = None, False
