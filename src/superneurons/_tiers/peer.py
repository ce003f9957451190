"""Offers another GPU's memory as a tier."""

from collections.abc import Callable

from superneurons._base.sizes import format_size
from superneurons._tiers.pinned import Allocate, Copier, SlabTier
from superneurons._tiers.ranges import ALIGNMENT


class PeerTier(SlabTier):
    """This tier takes memory only as it is needed.

    What it can't take goes to the next, and a note says why.
    """

    limit_name = "peer_limit"

    def __init__(
        self,
        name: str,
        copier: Copier,
        allocate: Allocate,
        limit_bytes: int,
        *,
        why_unreachable: Callable[[], str | None],
        note: Callable[[str], None],
    ) -> None:
        super().__init__(copier, allocate, limit_bytes)
        self.place = f"{name}'s memory"
        self._name = name
        self._allowed_bytes = limit_bytes
        self._why_unreachable = why_unreachable
        self._note = note
        self._has_noted = False

    def describe(self) -> str:
        return self.place

    def open(self) -> None:
        super().open()
        self.limit_bytes = self._allowed_bytes

    def _grow(self, least_bytes: int, slab_bytes: int) -> bool:
        if least_bytes > self._left_bytes():
            self._note_once(f"{self._name} was full at its peer_limit, so it didn't take everything.")
            return False
        # The budget may have moved to another GPU since this tier was made.
        if reason := self._why_unreachable():
            self.limit_bytes = self.held_bytes
            self._note_once(reason)
            return False
        return super()._grow(least_bytes, slab_bytes)

    def _on_refusal(self, size_bytes: int) -> None:
        super()._on_refusal(size_bytes)
        # Plans go by the limit, and shouldn't count on memory that others hold.
        self.limit_bytes = self.held_bytes + size_bytes - ALIGNMENT
        self._note_once(
            f"{self._name} was full after giving {format_size(self.held_bytes)}, which is less than "
            "peer_limit, so it didn't take everything."
        )

    def _note_once(self, text: str) -> None:
        if not self._has_noted:
            self._has_noted = True
            self._note(text)
