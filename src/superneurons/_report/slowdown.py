"""Estimates how many times plain PyTorch's time some steps took, and what that went to."""

from typing import NamedTuple

from superneurons._base.timesheet import Spent

_LEAST_PLAIN_SHARE = 0.001


class Timings(NamedTuple):
    """Holds the seconds that an estimate is made from."""

    seconds: float
    host: Spent
    """The host spent this on the budget."""
    device: Spent = Spent()
    """A GPU's compute stream spent this on the budget. It passes alongside the host's time."""
    least_plain_seconds: float = 0.0
    """The program's own kernels, or their launches, keep a GPU busy for this long."""
    copying_seconds: float = 0.0
    """Copies on other threads kept one of a CPU's cores busy for this long."""
    allocator_seconds: float = 0.0
    """A CPU's pool took this to get fresh pages. It is overhead, beside the host's."""
    core_seconds: float = 0.0
    """So is this work of the core's, which wasn't timed."""


class Slowdown(NamedTuple):
    """Gives the time over plain PyTorch's, which is one plus the four parts. These names are public."""

    slowdown: float = 1.0
    slowdown_from_overhead: float = 0.0
    slowdown_from_replays: float = 0.0
    slowdown_from_slices: float = 0.0
    slowdown_from_waits: float = 0.0

    def parts(self) -> dict[str, float]:
        """Returns each part under the words that people read."""
        return dict(zip(("our own work", "replays", "slices", "waits"), self[1:], strict=True))

    def __str__(self) -> str:
        parts = ", ".join(f"{part:.2f} for {name}" for name, part in self.parts().items() if part >= 0.005)
        return f"about {self.slowdown:.2f} times plain PyTorch's time{f' (added: {parts})' if parts else ''}"


def estimate(timings: Timings) -> Slowdown:
    """Takes plain PyTorch's time to be what is left without the budget's.

    A GPU hides the host's work while it has kernels queued. So its own delays count first, and the host's
    only for as much as the steps took beyond those and the program's kernels.
    """
    seconds, device = timings.seconds, timings.device
    if seconds <= 0:
        return Slowdown()
    host = timings.host._replace(overhead=_all_overhead(timings))
    room_seconds = max(seconds - max(timings.least_plain_seconds, _LEAST_PLAIN_SHARE * seconds), 0)
    on_device = _fitted(list(device), room_seconds)
    beyond = [max(ours - its, 0) for ours, its in zip(host, device, strict=True)]
    on_host = _fitted(beyond, max(room_seconds - sum(on_device), 0))
    plain_seconds = seconds - sum(on_device) - sum(on_host)
    parts = [(first + second) / plain_seconds for first, second in zip(on_device, on_host, strict=True)]
    return Slowdown(1 + sum(parts), *parts)


def _all_overhead(timings: Timings) -> float:
    """Adds to the overhead that was booked what lies hidden in the rest of the time."""
    unbooked_seconds = max(timings.seconds - sum(timings.host), 0)
    # In a short step, one slow sample or another thread's allocations could seem to take all of it.
    core_seconds = min(timings.core_seconds, unbooked_seconds / 2)
    left_seconds = unbooked_seconds - core_seconds
    left_seconds -= min(timings.allocator_seconds, left_seconds / 2)
    # Our code displaces the program's from the processor's caches, which slows that by about our share of
    # the time. Our copies compete with its kernels too.
    drag = (timings.host.overhead + core_seconds + timings.copying_seconds) / timings.seconds
    return timings.host.overhead + unbooked_seconds - left_seconds / (1 + drag)


def _fitted(parts: list[float], most_seconds: float) -> list[float]:
    total_seconds = sum(parts)
    return [part * most_seconds / total_seconds for part in parts] if total_seconds > most_seconds else parts
