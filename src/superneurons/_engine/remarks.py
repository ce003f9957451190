"""Writes a report's notes: why something is off, and what paging does to a drive."""

import warnings
from collections.abc import Iterator

from superneurons._base.sizes import format_size
from superneurons._base.tally import Tally
from superneurons._tiers.disk import FileTier
from superneurons._tiers.tiers import Tiers

_ENDURANCE_BYTES = 600e12
"""An ordinary drive of 1 TB is made to take this much writing."""
_TELLING_BYTES = 16 << 30
"""Until this much has been written, a run is too short to judge its pace."""
_DAY_SECONDS = 24 * 60 * 60
_SETTLING_STEPS = 8


class Wear:
    """Judges how fast steps wear the disk. Much of what is written up to the first is never written again."""

    def __init__(self, tally: Tally, tiers: Tiers) -> None:
        self._tally, self._tiers = tally, tiers
        self._first: tuple[int, float] | None = None
        self._has_warned = False

    def after_backward(self) -> None:
        """Warns once, if it is paging that wears the disk."""
        self._first = self._first or (self._written_bytes(), self._tally.seconds)
        if self._has_warned or self._tally.page_written_bytes < _TELLING_BYTES or not (text := self.note()):
            return
        self._has_warned = True
        limits = "the budget" if isinstance(self._tiers.members[0], FileTier) else "host_limit or the budget"
        remedy = f"To spare it, raise {limits}, or set spill_dir to a drive that may wear."
        warnings.warn(f"{text} {remedy}", RuntimeWarning, stacklevel=1)

    def note(self) -> str:
        """Says how long a drive lasts at this pace, if that is less than a year."""
        if not self._first:
            return ""
        written_bytes, seconds = self._written_bytes() - self._first[0], self._tally.seconds - self._first[1]
        if written_bytes < _TELLING_BYTES or seconds <= 0:
            return ""
        daily_bytes = written_bytes / seconds * _DAY_SECONDS
        if 365 * daily_bytes < _ENDURANCE_BYTES:
            return ""
        return (
            f"At this pace the disk takes {daily_bytes / 1e12:.3g} TB of writes a day. An ordinary drive is "
            f"made for {_ENDURANCE_BYTES / 1e12:.0f} TB, or {_ENDURANCE_BYTES / daily_bytes:,.0f} such days."
        )

    def _written_bytes(self) -> int:
        return sum(tier.written_bytes for tier in self._tiers.members if isinstance(tier, FileTier))


def remarks(tally: Tally, *, was_short: bool, fixed_bytes: int) -> Iterator[str]:
    if was_short and tally.steps >= _SETTLING_STEPS and 2 * tally.planned_steps <= tally.steps:
        yield "Most steps ran without a plan, which is slower. A plan needs steps that save alike."
    if tally.page_written_bytes and fixed_bytes:
        yield (
            f"{format_size(fixed_bytes)} isn't paged, since other code keeps its address or owns its memory, "
            "as collectives (DDP, FSDP2), NumPy, DLPack and captured graphs do."
        )
