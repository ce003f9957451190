"""Spaces out a search that keeps finding nothing."""

import time

_PAUSE_OVER_SEARCH = 20


class Pause:
    def __init__(self) -> None:
        self._ends_at = 0.0

    def is_over(self) -> bool:
        return time.perf_counter() >= self._ends_at

    def after_failure(self, started: float) -> None:
        """Begins a pause many times as long as the search that began then."""
        self._ends_at = started + _PAUSE_OVER_SEARCH * (time.perf_counter() - started)
