"""Tells which known step the present one is, at what scale, and so which plan and mode apply."""

import time
import weakref
from collections import deque
from collections.abc import Callable

from superneurons._memory.reclaimer import Unplanned
from superneurons._memory.saved import Saved
from superneurons._step.known_steps import MAX_SCALE, KnownSteps, Planned, Save, StepKind
from superneurons._step.mode import Mode, Modes
from superneurons._step.moves import Moves
from superneurons._tiers.tiers import Tiers

_SCALE_DRIFT = 0.075
_UNPLANNED_SHARE = 0.1
"""A step isn't going to plan if, beside it, it evicts more than this share of what is saved or paged."""

MakeMoves = Callable[[Planned, StepKind, list[weakref.ref[Saved]]], Moves]


class Follower:
    """Follows one step, from its first save to the end of backward."""

    def __init__(
        self,
        known: KnownSteps,
        modes: Modes,
        tiers: Tiers,
        unplanned: Unplanned,
        make_moves: MakeMoves,
        room_bytes: int,
    ) -> None:
        self._known, self._modes, self._tiers = known, modes, tiers
        self._unplanned, self._make_moves = unplanned, make_moves
        self.room_bytes = room_bytes
        """What would be free with the whole of the model's state in memory."""
        self.kind = None if modes.has_missed_writes else known.expect()
        self.token = object()
        """Saved tensors outlive their step, and mustn't keep all of this alive."""
        self.saves: list[Save] = []
        self.sizes: list[int] = []
        self._saved: list[weakref.ref[Saved]] = []
        self.deaths: deque[weakref.ref[Saved]] = deque()
        self.loads = 0
        self.began_at = 0.0
        self.moves: Moves | None = None
        self.began_sparse = False
        self.departure = ""
        """How the step has differed from its trace, if it has."""
        self._scaling_bytes = 0
        self._scale = 0.0  # of this step's tensors against the trace's

    @property
    def planned(self) -> Planned | None:
        """Gives the step's plan, if that evicts."""
        return self.moves.planned if self.moves and self.moves.planned.plan.instructions else None

    @property
    def was_abandoned(self) -> bool:
        """Says whether most saves have died unread, as after a forward pass whose loss was thrown away."""
        return 2 * (len(self.deaths) - self.loads) > len(self.saves)

    @property
    def is_mostly_read(self) -> bool:
        return 2 * max(len(self.deaths), self.loads) > len(self.saves)

    def on_save(self, saved: Saved, size_bytes: int) -> bool:
        """Returns whether the plan has a use for this tensor."""
        tensor, number, kind = saved.tensor, len(self.saves), self.kind
        save = tensor.dtype, tensor.dim(), tensor.requires_grad
        saved.step, saved.number = self.token, number
        self._saved.append(weakref.ref(saved, self.deaths.append))
        self.sizes.append(size_bytes)
        is_expected = kind and number < len(kind.saves) and kind.saves[number] == save
        self.saves.append(kind.saves[number] if kind and is_expected else save)
        if not is_expected:
            kind = self._find_another_kind() if kind else None
        if kind:
            self._scaling_bytes += size_bytes * kind.scales[number]
            traced_bytes = kind.scaling_bytes_so_far[number]
            scale = (self._scaling_bytes or 1) / traced_bytes if traced_bytes else 1
            if not -_SCALE_DRIFT < self._scale / scale - 1 < _SCALE_DRIFT or scale > MAX_SCALE:
                self._follow_scale(kind, scale)
        if not number:
            self._choose_mode()
            self.began_at = time.perf_counter()
        if not kind or not self.moves:
            return False
        if self.began_sparse:
            saved.origin = kind.recording.origins[kind.values[number]]
        return kind.values[number] in self.moves.touched

    def _find_another_kind(self) -> StepKind | None:
        """Looks for a kind that begins as this step has, once only, since each guess may cost a plan."""
        kind = None if self.departure else self._known.find(self.saves)
        self.kind, self.moves, self._scale, self.departure = kind, None, 0, "it saved another kind of tensor"
        scales = self.kind.scales if self.kind else ()
        self._scaling_bytes = sum(size * does for size, does in zip(self.sizes[:-1], scales, strict=False))
        return self.kind

    def _follow_scale(self, kind: StepKind, scale: float) -> None:
        if scale > MAX_SCALE:
            self.departure = "its tensors are larger"
        if abs(self._scale / scale - 1) < _SCALE_DRIFT:
            return
        self._scale = scale
        planned = self._known.plan(kind, self.room_bytes, scale)
        if not self.moves or self.moves.planned is not planned:
            self.moves = self._make_moves(planned, kind, self._saved)

    # The mode

    def _choose_mode(self) -> None:
        kind, modes = self.kind, self._modes
        if modes.has_missed_writes:
            return
        if not kind or modes.watchful_steps:
            modes.change(Mode.RECORDING, "the step isn't a known one")
        elif kind.is_due_for_recording:
            modes.change(Mode.RECORDING, "its ops are due to be timed again")
        elif hindrance := self.trouble() or self._reason_to_watch(kind):
            modes.change(Mode.FOLLOWING, hindrance)
        else:
            self.began_sparse = True
            modes.change(Mode.SPARSE, f"{modes.steady.steps} steps in a row have gone to plan")

    def _reason_to_watch(self, kind: StepKind) -> str:
        if not self._modes.steady.is_long_enough:
            return "the step is a known one, and has yet to settle"
        if not self._tiers.could_take(kind.saved_bytes):
            return "the tiers couldn't take all that the step saves"
        return ""

    def trouble(self) -> str:
        """Says why the step isn't going to plan, if it isn't."""
        if self.departure or not self.kind or not self.moves:
            return f"the step left its trace: {self.departure}"
        if unplanned_bytes := self._unplanned.evicted_bytes:
            paged_bytes = self.moves.planned.outcome.paged_bytes
            if unplanned_bytes > _UNPLANNED_SHARE * (self.kind.saved_bytes + paged_bytes):
                return "much was evicted that the plan keeps"
        return "a tier has failed" if self._tiers.failure else ""

    def begin_backward(self) -> None:
        simulated_seconds = self.planned.outcome.host_forward_seconds if self.planned else 0
        if self.kind and simulated_seconds and self._modes.current is Mode.SPARSE:
            self.kind.host_slowness.append((time.perf_counter() - self.began_at) / simulated_seconds)

    def repeated_kind(self) -> StepKind | None:
        """Returns the kind of a finished step, if it saved what the trace did and went to plan."""
        kind = self.kind
        return kind if kind and len(self.saves) == len(kind.saves) and not self.trouble() else None
