"""Writes a report's notes: why something is off, and what paging does to a drive."""

from superneurons._base.sizes import format_size
from superneurons._memory.memory import Memory
from superneurons._step.mode import Mode, Modes
from superneurons._tiers.disk import DiskTier

_ENDURANCE_BYTES = 600e12
"""An ordinary drive of 1 TB is made to take this much writing."""
TELLING_BYTES = 16 << 30
"""Until this much has been paged, a run is too short to warn of its pace."""
_DAY_SECONDS = 24 * 60 * 60
_SETTLING_STEPS = 8


def remarks(memory: Memory, modes: Modes) -> list[str]:
    return [text for text in (_unplanned(memory, modes), _unpaged(memory), _disk_writes(memory)) if text]


def _unplanned(memory: Memory, modes: Modes) -> str:
    tally = memory.tally
    is_learning = modes.latest in (Mode.RECORDING, Mode.RECOVERING) and memory.room.reclaims
    if tally.steps < _SETTLING_STEPS or 2 * tally.planned_steps > tally.steps or not is_learning:
        return ""
    return f"Most steps ran without a plan, which is slower. In the latest, {modes.reason}."


def _unpaged(memory: Memory) -> str:
    state = memory.store.state
    if not memory.tally.page_written_bytes or not (size_bytes := state.fixed_bytes()):
        return ""
    return (
        f"{format_size(size_bytes)} isn't paged, since other code keeps its address or owns its memory, as "
        "collectives (DDP, FSDP2), NumPy, DLPack and captured graphs do."
    )


def _bytes_per_day(memory: Memory) -> float:
    tally, tiers = memory.tally, memory.tiers.members
    if not tally.page_written_bytes or not tally.seconds or not isinstance(tiers[0], DiskTier):
        return 0
    return (tally.page_written_bytes + tally.offloaded_bytes.total()) / tally.seconds * _DAY_SECONDS


def _disk_writes(memory: Memory) -> str:
    if not (size_bytes := _bytes_per_day(memory)):
        return ""
    return (
        f"At this pace the disk takes {size_bytes / 1e12:.3g} TB of writes a day. An ordinary drive is made "
        f"for {_ENDURANCE_BYTES / 1e12:.0f} TB, or {_ENDURANCE_BYTES / size_bytes:,.0f} such days."
    )


def wear_warning(memory: Memory) -> str:
    if 365 * _bytes_per_day(memory) < _ENDURANCE_BYTES:
        return ""
    return f"{_disk_writes(memory)} To spare it, raise the budget, or set spill_dir to a drive that may wear."
