"""Predicts when each page is next used, from the order of uses in the last cycle of the training loop."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from superneurons._memory.paging.pages import Page

_MAX_USES = 1 << 20
_MAX_SHORTER_CYCLES = 64
_USES_BETWEEN_PRUNINGS = 4096

_Birth = tuple[str, int, int]
"""The op that made a page, its size, and how many such pages that cycle had made before."""


@dataclass(slots=True, eq=False)
class _Role:
    """Gradients are new storages in each cycle, so a role passes to the page that is made the same way."""

    page: Page
    outlasts_cycle: bool
    positions: list[int] = field(default_factory=list)


class Foresight:
    def __init__(self) -> None:
        self.clock = 0
        self._script: list[_Role] = []
        self._roles: dict[Page, _Role] = {}
        self._roles_by_birth: dict[_Birth, _Role] = {}
        self._cursor = 0
        self._log: list[Page] = []
        self._births: dict[Page, _Birth] = {}
        self._birth_counts: Counter[tuple[str, int]] = Counter()
        self._shorter_cycles = 0
        self.uses_since_step = 0
        self._pruned_through: int | None = 0  # None during a step

    def end_step(self) -> None:
        self._pruned_through = len(self._log)

    def _prune(self, start: int) -> None:
        """Between steps, a page that has died was a temporary."""
        recent = self._log[start:]
        self._log[start:] = [page for page in recent if page.storage() is not None]
        for page in recent:
            if page.storage() is None:
                self._births.pop(page, None)
        self._pruned_through = len(self._log)

    def note_birth(self, page: Page) -> None:
        if len(self._log) >= _MAX_USES:
            return
        kind = (page.origin.op, page.size_bytes)
        birth = self._births[page] = (*kind, self._birth_counts[kind])
        self._birth_counts[kind] += 1
        if (role := self._roles_by_birth.get(birth)) and role.page.storage() is None:
            self._roles.pop(role.page, None)
            role.page = page
            self._roles[page] = role

    def note_use(self, page: Page) -> None:
        self.clock += 1
        page.last_used = self.clock
        if len(self._log) < _MAX_USES:
            self._log.append(page)
        if self._pruned_through is not None:
            self.uses_since_step += 1
            if self.uses_since_step % _USES_BETWEEN_PRUNINGS == 0:
                self._prune(self._pruned_through)
        if role := self._roles.get(page):
            at = bisect_left(role.positions, self._cursor)
            nearest = min(role.positions[max(at - 1, 0) : at + 1], key=self._surprise)
            self._cursor = nearest + 1

    def _surprise(self, position: int) -> int:
        return position - self._cursor if position >= self._cursor else 4 * (self._cursor - position)

    def distance(self, page: Page) -> int:
        """Uses of other pages until this one's. Where that isn't known, the time since its last stands in."""
        if role := self._roles.get(page):
            if (at := bisect_left(role.positions, self._cursor)) < len(role.positions):
                return role.positions[at] - self._cursor
            if role.outlasts_cycle:
                return len(self._script) - self._cursor + role.positions[0]
        return abs(self.clock - page.last_used)  # an earlier run had a clock of its own

    def upcoming(self, count: int) -> Iterator[tuple[int, Page]]:
        """The next uses, each with its distance."""
        script, cursor = self._script, self._cursor
        for distance in range(min(count, len(script))):
            yield distance, script[(cursor + distance) % len(script)].page

    def is_in_use(self, page: Page) -> bool:
        return page in self._roles or not self._script

    def next_cycle(self) -> None:
        # With accumulation only some cycles have an optimizer's step, and the others are their beginning.
        if len(self._log) < 0.9 * len(self._script) and self._shorter_cycles < _MAX_SHORTER_CYCLES:
            self._shorter_cycles += 1
        else:
            self._shorter_cycles = 0
            self._roles = {page: _Role(page, page.storage() is not None) for page in self._log}
            self._script = [self._roles[page] for page in self._log]
            for position, role in enumerate(self._script):
                role.positions.append(position)
            self._roles_by_birth = {
                birth: self._roles[page] for page, birth in self._births.items() if page in self._roles
            }
        self._cursor = self.uses_since_step = 0
        self._pruned_through = None
        self._log, self._births = [], {}
        self._birth_counts.clear()
