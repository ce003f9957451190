"""Defines how much of a step enters Python, and when that may change."""

from enum import Enum, auto

from superneurons._base.log import logger
from superneurons._base.streak import Streak

_WATCHFUL_STEPS = 16


class Mode(Enum):
    OFF = auto()
    """Outside the `with`."""
    RECORDING = auto()
    """Every op is measured and written down, to be planned from."""
    FOLLOWING = auto()
    """The step is a known one. Forward is written down in case it departs. Backward is only given room."""
    SPARSE = auto()
    """Saves and loads are seen, and only those stretches of ops that the plan needs to watch."""
    UNWATCHED = auto()
    """Steps are known to fit. Nothing is known of their ops, and saved tensors are only listed."""
    RECOVERING = auto()
    """Something went otherwise than expected. Every op is watched, and nothing is learned from this step."""


_AT_A_NEW_STEP = {Mode.RECORDING, Mode.FOLLOWING, Mode.SPARSE}
_TRANSITIONS = {
    Mode.OFF: set(Mode),
    Mode.RECORDING: {*_AT_A_NEW_STEP, Mode.UNWATCHED, Mode.RECOVERING, Mode.OFF},
    Mode.FOLLOWING: {*_AT_A_NEW_STEP, Mode.UNWATCHED, Mode.RECOVERING, Mode.OFF},
    Mode.SPARSE: {*_AT_A_NEW_STEP, Mode.UNWATCHED, Mode.RECOVERING, Mode.OFF},
    Mode.UNWATCHED: {Mode.RECORDING, Mode.RECOVERING, Mode.OFF},
    Mode.RECOVERING: {*_AT_A_NEW_STEP, Mode.OFF},
}


class Modes:
    """Holds the mode, which only `change` sets."""

    def __init__(self) -> None:
        self.current = Mode.OFF
        self.latest = Mode.RECORDING
        """Inside the `with`."""
        self.reason = ""
        """For which that mode was last chosen."""
        self.fitting = Streak()
        """Leads to UNWATCHED."""
        self.steady = Streak()
        """Leads to SPARSE."""
        self.has_missed_writes = False
        """From leaving UNWATCHED in the middle of a step until its end. Nothing can be replayed meanwhile."""
        self.watchful_steps = 0
        """How many more steps are recorded whatever they look like."""

    def enter(self) -> None:
        self._set(self.latest, "the budget was entered")

    def leave(self) -> None:
        if self.current is not Mode.OFF:
            self._set(Mode.OFF, "the budget was left")

    def change(self, mode: Mode, reason: str) -> None:
        """Graphs outlive the `with`, and what they do afterwards changes nothing."""
        if self.current is not Mode.OFF:
            self.latest, self.reason = mode, reason
            if mode is not self.current:
                self._set(mode, reason)

    def _set(self, mode: Mode, reason: str) -> None:
        assert mode in _TRANSITIONS[self.current], f"{self.current.name} can't become {mode.name}"
        previous, self.current = self.current, mode
        logger.debug("%s -> %s: %s", previous.name, mode.name, reason)

    def record_next_steps(self) -> None:
        """Has the next steps recorded, after one that differed only in a backward pass that wasn't."""
        self.watchful_steps = _WATCHFUL_STEPS
