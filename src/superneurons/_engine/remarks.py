"""Writes a report's notes: why something is off, and what paging does to a drive."""

from superneurons._base.sizes import format_size
from superneurons._base.tally import Tally
from superneurons._tiers.disk import FileTier
from superneurons._tiers.tiers import Tiers

_ENDURANCE_BYTES = 600e12
"""An ordinary drive of 1 TB is made to take this much writing."""
TELLING_BYTES = 16 << 30
"""Until this much has been written, a run is too short to judge its pace."""
_DAY_SECONDS = 24 * 60 * 60
_SETTLING_STEPS = 8


def remarks(tally: Tally, tiers: Tiers, *, was_short: bool, fixed_bytes: int) -> list[str]:
    texts = (
        _unplanned(tally) if was_short else "",
        _unpaged(tally, fixed_bytes),
        _disk_writes(tally, tiers),
    )
    return [text for text in texts if text]


def _unplanned(tally: Tally) -> str:
    if tally.steps < _SETTLING_STEPS or 2 * tally.planned_steps > tally.steps:
        return ""
    return "Most steps ran without a plan, which is slower. A plan needs steps that save alike."


def _unpaged(tally: Tally, size_bytes: int) -> str:
    if not tally.page_written_bytes or not size_bytes:
        return ""
    return (
        f"{format_size(size_bytes)} isn't paged, since other code keeps its address or owns its memory, as "
        "collectives (DDP, FSDP2), NumPy, DLPack and captured graphs do."
    )


def _disk_writes(tally: Tally, tiers: Tiers) -> str:
    """Says how long a drive lasts at this pace, if that is less than a year."""
    written_bytes = sum(tier.written_bytes for tier in tiers.members if isinstance(tier, FileTier))
    if written_bytes < TELLING_BYTES or not tally.seconds:
        return ""
    daily_bytes = written_bytes / tally.seconds * _DAY_SECONDS
    if 365 * daily_bytes < _ENDURANCE_BYTES:
        return ""
    return (
        f"At this pace the disk takes {daily_bytes / 1e12:.3g} TB of writes a day. An ordinary drive is made "
        f"for {_ENDURANCE_BYTES / 1e12:.0f} TB, or {_ENDURANCE_BYTES / daily_bytes:,.0f} such days."
    )


def wear_warning(tally: Tally, tiers: Tiers) -> str:
    if not (text := _disk_writes(tally, tiers)):
        return ""
    limits = "the budget" if isinstance(tiers.members[0], FileTier) else "host_limit or the budget"
    return f"{text} To spare it, raise {limits}, or set spill_dir to a drive that may wear."
