"""Rounds activations within the user's tolerance: when a plan says so, or when nothing else makes room."""

import math
from dataclasses import replace

import torch

from superneurons._backends.base import Device
from superneurons._base.slots import core_slots
from superneurons._base.storages import unobserved
from superneurons._memory.codecs.base import Allocate
from superneurons._memory.codecs.rounding import BLOCK_ITEMS, Rounding
from superneurons._memory.codecs.vetting import Vetting
from superneurons._memory.records import Entry, Saved
from superneurons._memory.store import Store
from superneurons._ops.costs import OpCost
from superneurons._ops.recording import default_generator
from superneurons._plan.trace import Encodable
from superneurons._tiers.tiers import Tiers

MIN_ENCODED_BYTES = 4096

_PIECE_SECONDS = 100e-6
"""An op on a piece should take the device much longer than it takes the host to start."""
_PIECE_SHARE = 1 / 512
"""Of the budget: the most that a piece may have."""
_TRAFFIC_BYTES = {2: 56, 4: 32, 8: 64}
"""By an element's size. Encoding and decoding it take as long as an element-wise op on so many bytes."""
_OPS_PER_PIECE = 64


class Encoder:
    __slots__ = core_slots("overflows")

    def __init__(self, device: Device, store: Store, tiers: Tiers, tolerance: float) -> None:
        self._device, self._store, self._tiers = device, store, tiers
        self._tolerance = tolerance
        self._vetting = Vetting()
        self._step_seed = self._saved_bytes = self._reserve_bytes = 0
        self._has_plan = self._is_encoding = False
        self.overflows = not tiers.could_take(0)
        """The step has saved more than the tiers could take."""

    def begin_step(self) -> None:
        self._vetting.begin_step()
        # This only reads the user's generator. If that stands still, the noise still varies with the data.
        with unobserved():
            state = default_generator(self._device.torch_device).get_state().tolist()
        self._step_seed = hash((self._step_seed, *state))
        self._saved_bytes = self._reserve_bytes = 0

    def on_save(self, saved: Saved, size_bytes: int, *, has_plan: bool) -> None:
        self._vetting.on_save(saved)
        self._has_plan = has_plan
        self._saved_bytes += size_bytes
        self.overflows = not self._tiers.could_take(self._saved_bytes)
        if has_plan or not saved.is_activation:
            return
        if codecs := self._within_tolerance([saved], saved.tensor.dtype):
            need_bytes = codecs[0].encoded_bytes(size_bytes) + codecs[0].workspace_bytes(size_bytes)
            self._reserve_bytes = max(self._reserve_bytes, need_bytes)

    # What may be encoded

    def describe(self, entry: Entry) -> Encodable | None:
        """Returns what a trace has to know to plan an entry's rounding, if it may be rounded."""
        size_bytes = entry.version.size_bytes
        if not (codecs := self._codecs(entry)):
            return None
        coarsest = codecs[0]
        item_bytes = coarsest.dtype.itemsize
        return Encodable(
            tuple((codec.bits, codec.encoded_bytes(size_bytes)) for codec in codecs),
            coarsest.workspace_bytes(size_bytes),
            size_bytes // item_bytes * _TRAFFIC_BYTES[item_bytes] / self._device.guess_bytes_per_second,
            _OPS_PER_PIECE * coarsest.piece_count(size_bytes),
        )

    def _codecs(self, entry: Entry) -> list[Rounding]:
        """Lists an entry's codecs, coarsest first. One save that can't take an error rules out all."""
        size_bytes, saves = entry.version.size_bytes, _saves_of(entry)
        if size_bytes < MIN_ENCODED_BYTES or not saves or not all(map(self._vetting.may_round, saves)):
            return []
        layouts = [saved.layout for saved in saves]
        dtype = layouts[0].dtype
        # Bytes that no save covers may be anything, and would stretch the grids of their blocks.
        covered_bytes = sum({layout.offset: layout.distinct_bytes for layout in layouts}.values())
        is_uniform = all(layout.dtype == dtype for layout in layouts) and size_bytes % dtype.itemsize == 0
        if not is_uniform or covered_bytes < size_bytes:
            return []
        return self._within_tolerance(saves, dtype)

    def _within_tolerance(self, saves: list[Saved], dtype: torch.dtype) -> list[Rounding]:
        kind, piece_blocks = self._vetting.rounding_for(saves), self._piece_blocks()
        return [kind(dtype, bits, piece_blocks) for bits in kind.widths_within(self._tolerance, dtype)]

    def _piece_blocks(self) -> int:
        device = self._device
        piece_bytes = min(_PIECE_SECONDS * device.guess_bytes_per_second, _PIECE_SHARE * device.budget_bytes)
        return math.ceil(piece_bytes / (4 * BLOCK_ITEMS))

    # Encoding

    def encode(self, entry: Entry, least_bits: int, allocate: Allocate) -> int:
        """Rounds an activation, and returns the bytes freed. That is zero if it isn't safe just now."""
        # A replay has to start from exact bytes, and what has a copy can leave without an error.
        if self._is_encoding or entry.is_rounded or entry.spill or entry.locks or entry.dropped_dependents():
            return 0
        if not (codecs := self._codecs(entry)):
            return 0
        codec = next((each for each in codecs if each.bits >= least_bits), codecs[-1])
        # The seed doesn't depend on which other tensors were encoded.
        parts = self._step_seed, _saves_of(entry)[0].number
        self._is_encoding = True
        try:
            return self._store.encode(entry, replace(codec, seed=hash(parts) % (1 << 63)), allocate)
        finally:
            self._is_encoding = False

    # Without a plan's word

    @property
    def is_needed(self) -> bool:
        """Says whether a shortage could be more than the tiers can deal with."""
        return self.overflows or self._tiers.failure is not None

    def bytes_to_free_for(self, cost: OpCost) -> int | None:
        """Returns how much has to be free before an op, or None if rounding isn't called for.

        A step with no plan also keeps room for the next encoding, and for an op that outgrows its guess.
        """
        if self._is_encoding or not self.is_needed or not self._store.table.has_activations():
            return None
        spare_bytes = 0 if self._has_plan else self._reserve_bytes + (0 if cost.runs else cost.peak_bytes)
        return cost.peak_bytes + spare_bytes


def _saves_of(entry: Entry) -> list[Saved]:
    return [saved for reference in entry.saves or () if (saved := reference())]
