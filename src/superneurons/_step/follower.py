"""Tells which known step the present one is, at what scale, and so which plan applies."""

import weakref
from collections import deque
from collections.abc import Callable

from superneurons._base.slots import core_slots
from superneurons._memory.records import Saved
from superneurons._plan.trace import Event
from superneurons._step import bundles
from superneurons._step.known_steps import KnownSteps, Planned, StepKind
from superneurons._step.moves import Moves

SCALE_DRIFT = 0.075
"""A step keeps its plan while the size of its tensors stays within this share of the last estimate."""

MakeMoves = Callable[[Planned, StepKind, dict[int, weakref.ref[Saved]]], Moves]


class Follower:
    """Follows one step, from its first save to the end of backward. Its tape is a known step's saves."""

    __slots__ = core_slots(
        "kind",
        "token",
        "saves",
        "sizes",
        "saved",
        "deaths",
        "on_death",
        "loads",
        "moves",
        "scaling_bytes",
        "scale",
        "folding",
        "bundle_bytes",
    )

    def __init__(self, known: KnownSteps, make_moves: MakeMoves, room_bytes: int) -> None:
        self._known, self._make_moves = known, make_moves
        self.room_bytes = room_bytes
        """So much would be free with the whole of the model's state in memory."""
        self.kind = known.expect()
        self.token = object()
        """Saved tensors outlive their step, and mustn't keep all of this alive."""
        self.saves = bytearray()
        self.sizes: list[int] = []
        self.saved: dict[int, weakref.ref[Saved]] = {}
        """They go by number. Bundles count down from -1 and are off the tape, so a loop may be any length."""
        self.deaths: deque[weakref.ref[Saved]] = deque()
        self.on_death = self.deaths.append
        self.loads = 0
        self.moves: Moves | None = None
        self.has_departed = False
        """It has saved another kind of tensor than its tape has."""
        self.scaling_bytes = 0
        self.scale = 0.0
        """This step's tensors are so many times as large as the trace's."""
        self.folding: object = None
        """The native core keeps its open segment here."""
        self.bundled_bytes = self.bundled_saves = self._segments = 0
        self.bundle_bytes = bundles.bundle_bytes(0, 0)

    @property
    def saved_bytes(self) -> int:
        return sum(self.sizes) + self.bundled_bytes

    @property
    def planned(self) -> Planned | None:
        """Gives the step's plan, if that evicts."""
        return self.moves.planned if self.moves and self.moves.planned.plan.instructions else None

    @property
    def was_abandoned(self) -> bool:
        """Says whether most saves have died unread, as after a forward pass whose loss was thrown away."""
        return 2 * (len(self.deaths) - self.loads) > len(self.saved)

    @property
    def is_mostly_read(self) -> bool:
        return 2 * max(len(self.deaths), self.loads) > len(self.saved)

    def on_save(self, saved: Saved) -> None:
        tensor, number, kind = saved.tensor, len(self.saves), self.kind
        # The native core packs the same three facts into the same byte.
        save = tensor.itemsize.bit_length() << 5 | tensor.dim() % 16 << 1 | tensor.requires_grad
        saved.step, saved.number = self.token, number
        self.saved[number] = weakref.ref(saved, self.on_death)
        self.sizes.append(tensor.nbytes)
        is_expected = kind and number < len(kind.saves) and kind.saves[number] == save
        self.saves.append(save)
        if kind and not is_expected:
            kind = self._find_another_kind()
        if kind:
            self.scaling_bytes += tensor.nbytes * kind.scales[number]
            traced_bytes = kind.scaling_bytes_so_far[number]
            scale = (self.scaling_bytes or 1) / traced_bytes if traced_bytes else 1
            if abs(self.scale / scale - 1) >= SCALE_DRIFT:
                self._follow_scale(kind, scale)

    def on_bundle(self, saved: Saved, ended: tuple[int, int] | None) -> None:
        """Numbers a bundle. A segment that isn't recorded has no bundle of sources, and skips that number."""
        saved.step, saved.number = self.token, -2 * self._segments - (2 if ended else 1)
        self.saved[saved.number] = weakref.ref(saved, self.on_death)
        self.bundled_bytes += saved.tensor.nbytes
        if ended:
            saves, largest_bytes = ended
            self._segments += 1
            self.bundled_saves += saves
            self.bundle_bytes = bundles.bundle_bytes(self.bundled_bytes, largest_bytes)

    def reach(self, saved: Saved, event: Event) -> None:
        """Carries out the plan up to this save or load, if the plan has a tick for it."""
        if (moves := self.moves) and (tick := moves.planned.ticks[event].get(saved.number)) is not None:
            moves.reach(tick)

    def _find_another_kind(self) -> StepKind | None:
        """Looks for a kind that begins as this step has, once only, since each guess may cost a plan."""
        kind = None if self.has_departed else self._known.find(self.saves)
        self.kind, self.moves, self.scale, self.has_departed = kind, None, 0, True
        scales = kind.scales if kind else ()
        self.scaling_bytes = sum(size * does for size, does in zip(self.sizes[:-1], scales, strict=False))
        return kind

    def _follow_scale(self, kind: StepKind, scale: float) -> None:
        self.scale = scale
        planned = self._known.plan(kind, self.room_bytes, scale)
        if not self.moves or self.moves.planned is not planned:
            self.moves = self._make_moves(planned, kind, self.saved)
