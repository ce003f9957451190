"""Moves entries' bytes. Activations and state leave and come back by the same verbs.

An activation leaves when the store lets go of a storage that nobody else holds. So a running op locks its
operands just by holding them. State leaves when its copy takes the place of its memory. Either way, no
tensor that the program can reach is ever invalid.

Allocating can evict, and Ctrl-C can strike at any call. So each method allocates before it changes anything,
and leaves the entry restorable at every call.
"""

import contextlib
import math
import weakref
from collections import deque
from collections.abc import Container
from dataclasses import replace
from functools import partial

from torch import UntypedStorage

from superneurons._backends.base import Device
from superneurons._backends.movers import Copy, Mover, TryToAllocate
from superneurons._backends.state_bundle import StateBundle
from superneurons._base import torch_private as private
from superneurons._base.errors import SpillError
from superneurons._base.slots import core_slots
from superneurons._base.storages import Exposure
from superneurons._base.tally import Origin, Tally
from superneurons._base.timesheet import NamedRange
from superneurons._memory.codecs.base import Allocate, Codec
from superneurons._memory.core import Core
from superneurons._memory.in_use import InUse, Region
from superneurons._memory.paging import pages
from superneurons._memory.records import UNKNOWN_ORIGIN, Entry, Location
from superneurons._memory.table import Table
from superneurons._memory.tracker import Tracker
from superneurons._plan.step import MIN_PAGE_BYTES
from superneurons._tiers.tiers import Tiers


class Store:
    __slots__ = core_slots("is_limiting", "records_calls", "expects_to_fit")

    def __init__(self, device: Device, tiers: Tiers, mover: Mover | None, tally: Tally, core: Core) -> None:
        self.core = core
        self.device, self._tiers, self._mover, self._tally = device, tiers, mover, tally
        self.lock = pages.lock
        """It is free while kernels run, as their threads may evict."""
        self.tracker, self.table = Tracker(), Table(device, makes_bundles=bool(mover and mover.makes_bundles))
        self.in_use = InUse(device, self.table, core, mover)
        self.is_limiting = False
        """It says whether the budget is in force. Graphs outlive the `with`, and still use the store."""
        self.counter = memoryview(bytearray(8)).cast("q")
        """Holds the clock where the native core can advance it without the GIL."""
        self.records_calls, self.expects_to_fit = True, False
        """The native core does without calls if it may, and leaves saves with autograd if they fit."""
        self.addressed: dict[weakref.ref[UntypedStorage], Region | None] = {}
        """The program has taken these addresses, in these regions, while the step was expected to fit."""
        self.has_state_on_disk = False
        """It says whether any state of a GPU has had to go that far since paging was last off."""
        self._leaving: deque[weakref.ref[Entry]] = deque()

    @property
    def clock(self) -> int:
        """Counts ops, saves and loads."""
        return self.counter[0]

    def hold_all(self) -> None:
        """Takes the saved tensors that were left with autograd, and all later ones. Any thread may."""
        if self.expects_to_fit:
            self.expects_to_fit, self.records_calls = False, True
            self.core.hold_all(self)
            while self.addressed:
                reference, region = self.addressed.popitem()
                if (storage := reference()) is not None:
                    self._note_address(storage, region)

    def _note_address(self, storage: UntypedStorage, region: Region | None) -> None:
        if storage.device != self.device.torch_device:
            return
        version = self.tracker.find(storage) or self.tracker.adopt(storage)
        version.exposure = max(version.exposure, Exposure.ADDRESS)
        is_held = region is None or region.is_open
        if is_held and self._mover and not self._mover.keeps_addresses and storage.nbytes() >= MIN_PAGE_BYTES:
            self.in_use.keep_in_place(self.table.page_of(storage), self.clock, math.inf, region)

    def is_idle(self, entry: Entry) -> bool:
        """Returns whether letting go of an entry's storage would free memory."""
        return (
            entry.storage is not None
            and entry.version.owns_memory
            and private.is_sole_owner(entry)
            and not pages.is_out(entry.storage)
        )

    def may_leave(self, entry: Entry) -> bool:
        if not entry.is_state:
            return self.is_idle(entry)
        is_here = entry.location is Location.DEVICE or entry.location is Location.LEAVING
        return is_here and self.in_use.may_move(entry, self.clock)

    # Leaving for a tier

    def write(self, entry: Entry) -> bool:
        """Starts a copy, unless there is a current one. Returns whether the memory may now be taken."""
        if entry.location is Location.DEVICE:
            if entry.is_copy_outdated:
                self.forget_copy(entry)
            if entry.spill or (self.may_leave(entry) and self._start_copy(entry)):
                self._leaving.append(weakref.ref(entry))
                entry.location = Location.LEAVING
        return entry.location is Location.LEAVING

    def _start_copy(self, entry: Entry) -> bool:
        if entry.storage is not None and self.device.is_in_private_pool(entry.storage):
            entry.version.owns_memory = False
        elif entry.storage is not None:
            size_bytes = entry.size_bytes = entry.storage.nbytes()  # It may have been resized unseen.
            counted, totals = {entry.version.origin: size_bytes}, self._tally.offloaded_bytes
            with NamedRange("offload"):
                spill = self._tiers.store(entry.storage, partial(totals.subtract, counted), entry.tier)
            if spill:
                entry.spill = spill
                totals.update(counted)
        elif copy := self._copy_page(entry):
            entry.copy, entry.spill, entry.size_bytes = copy, copy.spill, copy.size_bytes
        return entry.spill is not None

    def _copy_page(self, page: Entry) -> Copy | None:
        storage, mover, tiers = page.version.live_storage(), self._mover, self._tiers
        if storage is None or mover is None or not tiers.is_usable:
            return None
        # Once paged, memory no longer shows where it came from.
        extent = private.address_of(storage), storage.nbytes()
        try:
            if extent != page.pageable_extent and (
                not mover.can_page(storage) or self.device.is_in_private_pool(storage)
            ):
                page.is_fixed = True
                return None
            page.pageable_extent = extent
            if not page.version.owns_memory and not page.is_away and not mover.is_resident(storage):
                return None
            with NamedRange("page_out"):
                copy = mover.start_copy(storage, page.tier)
        except SpillError as error:
            tiers.fail(error)
            return None
        if copy is None:
            tiers.ran_out = True
            return None
        self._count_written(copy.written_bytes)
        tiers.keep_until_done(copy.spill.written, partial(self._count_written, -copy.written_bytes))
        self._note_copy(copy)
        return copy

    def _note_copy(self, copy: Copy) -> None:
        if not copy.is_addressable:
            self.has_state_on_disk = True
            self.core.see_unwatched_ops(True)

    def _count_written(self, size_bytes: int) -> None:
        self._tally.page_written_bytes += size_bytes

    def free(self, entry: Entry) -> int:
        """Writes an entry if need be, waits for the copy and frees its memory. Returns the bytes freed."""
        if entry.location is Location.ARRIVING:
            return self.cancel_fetch(entry)
        # A page may turn out to have been written since it was copied.
        for _ in range(2):
            if not self.write(entry):
                return 0
            self.keep(entry)
            if not self._confirm(entry) or not self.may_leave(entry):
                return 0
            if not entry.copy:
                entry.storage, entry.location = None, Location.TIER
                return entry.size_bytes
            if self._page_out(entry, entry.copy):
                return entry.size_bytes
            self.forget_copy(entry)
            self._tiers.reap()  # Or waiting for this copy would pass for progress.
        entry.is_fixed = not entry.version.owns_memory  # Its lender keeps on writing it.
        return 0

    def _confirm(self, entry: Entry) -> bool:
        """Waits until an entry's copy is written, and forgets a copy that has failed."""
        if spill := entry.spill:
            with self._tally.waiting():
                if not self._tiers.confirm(spill):
                    self.forget_copy(entry)
        return entry.spill is not None

    def _page_out(self, page: Entry, copy: Copy) -> bool:
        if (storage := page.version.live_storage()) is None:
            return False
        before = page.location, page.copy, page.spill
        # This comes first: after a Ctrl-C in between, the copy must not be freed from under the storage.
        page.location, page.copy, page.spill = Location.TIER, copy, copy.spill
        if not copy.page_out(storage):
            page.location, page.copy, page.spill = before
            return False
        self._tally.paged_out_bytes[page.version.origin] += copy.size_bytes
        page.paged_out_bytes += copy.size_bytes
        return True

    def free_leaving(self, wanted_bytes: int, *, may_wait: bool = True) -> int:
        """Frees entries in the order in which they were written, and returns the bytes freed."""
        freed_bytes, leaving = 0, self._leaving
        operands: Container[Entry] | None = None
        while leaving and freed_bytes < wanted_bytes:
            if (entry := leaving[0]()) and entry.location is Location.LEAVING:
                if not may_wait and entry.spill and not entry.spill.written.is_done():
                    break
                if entry.is_state and operands is None:
                    operands = self.in_use.operands()
                if entry in (operands or ()):
                    self.keep(entry)
                else:
                    freed_bytes += self.free(entry)
            leaving.popleft()
        return freed_bytes

    def leaving(self) -> set[Entry]:
        entries = (reference() for reference in self._leaving)
        return {entry for entry in entries if entry and entry.location is Location.LEAVING}

    def keep(self, entry: Entry) -> None:
        """Takes back the leave to free an entry's memory. Its copy stays."""
        if entry.location is Location.LEAVING:
            entry.location = Location.DEVICE

    def forget_copy(self, entry: Entry) -> None:
        """Gives up the copy of an entry that may be written to. A page that is away is written in place."""
        if (spill := entry.spill) and not entry.is_away:
            if entry.copy:
                entry.copy.abandon()
            entry.location, entry.spill, entry.copy = Location.DEVICE, None, None
            spill.written.cancel()

    def assign_tier(self, entry: Entry, number: int) -> None:
        """Has an entry's next copy go to a tier. If that has room, a copy elsewhere is given up."""
        entry.tier, tiers = number, self._tiers.members
        if entry.copy and (entry.copy.tier - number) % len(tiers):
            needs_no_room = tiers[number] is tiers[-1] and pages.has_file(entry)
            if needs_no_room or tiers[number].has_room(entry.size_bytes):
                self.forget_copy(entry)

    def make_room_on_tiers(self) -> bool:
        """Gives up the copies that can be done without, and returns whether there were any.

        Those are of what is on the device too, and of activations that can be replayed.
        """
        # An op's operands all start to arrive before any is waited for, and so take room in both places.
        may_arrive = self._mover and not self.in_use.is_in_unseen_kernel
        for page in self.in_use.known_operands() if may_arrive else ():
            if page.arrival:
                self.finish_fetch(page)
        self._tiers.drain()
        spare = [each for each in self.table.resident() if each.spill and each.location is Location.DEVICE]
        for entry in spare:
            self.forget_copy(entry)
        entries = (reference() for reference in list(self.table.activations))
        away = [each for each in entries if each and each.location is Location.TIER]
        return sum(self.core.drop(self, entry) for entry in away) > 0 or bool(spare)

    def end_step(self) -> None:
        self.hold_all()
        self.records_calls = True
        self._leaving = deque(map(weakref.ref, sorted(self.leaving(), key=lambda entry: entry.last_used)))
        self.in_use.end_step()

    # Coming back from a tier

    def fetch(self, entry: Entry, allocate: TryToAllocate, *, must: bool = False) -> bool:
        """Starts to bring an entry back, and returns False if `allocate` gave no memory for it.

        A page whose address the program has stays away, unless it `must` come.
        """
        self.keep(entry)
        if entry.arrival and entry.is_copy_outdated:
            self.cancel_fetch(entry)
        if entry.location is not Location.TIER:
            return True
        if not (must or self.in_use.may_move(entry, self.clock) or entry.is_unreachable):
            return True
        if (memory := allocate(entry.size_bytes)) is None:
            return False
        if entry.spill:  # A page may have died meanwhile.
            self.table.note_resident(entry)
            with NamedRange("page_in" if entry.is_state else "fetch"):
                transfer = self._tiers.load(entry.spill, memory)
            entry.location, entry.arrival = Location.ARRIVING, (memory, transfer)
            self._tally.page_read_bytes += entry.size_bytes * entry.is_state
        return True

    def finish_fetch(self, entry: Entry) -> None:
        """Waits for an entry that is arriving, and gives it its memory."""
        if not entry.arrival or entry.is_copy_outdated:
            self.cancel_fetch(entry)
            return
        memory, transfer = entry.arrival
        entry.location, entry.arrival = Location.TIER, None
        with self._tally.waiting():
            transfer.wait()
        if not entry.is_state:
            self.install(entry, memory, entry.codec)
        elif (storage := entry.version.live_storage()) is not None and (copy := entry.copy):
            is_current = copy.page_in(storage, memory)
            if not copy.is_mapped():
                entry.copy, entry.spill = (copy, copy.spill) if is_current else (None, None)
                entry.location = Location.DEVICE

    def cancel_fetch(self, entry: Entry) -> int:
        """Returns the bytes that this frees."""
        if not (arrival := entry.arrival):
            return 0
        entry.location, entry.arrival = Location.TIER, None
        if entry.copy:
            entry.copy.abandon()
        arrival[1].cancel()
        with contextlib.suppress(SpillError):
            arrival[1].wait()
        return entry.size_bytes

    def finish_copies(self, entry: Entry) -> None:
        """Has compute wait for any copy of an entry's memory, after which that memory may be reused."""
        self.finish_fetch(entry)
        self._confirm(entry)

    def install(self, entry: Entry, storage: UntypedStorage, codec: Codec | None = None) -> None:
        """Gives an activation its bytes or, with a codec, its code."""
        self.device.streams.share(storage)
        self.table.note_resident(entry)
        if not codec:
            self.tracker.bind(entry.version, storage)
        entry.size_bytes = storage.nbytes()
        entry.location, entry.storage, entry.codec, entry.sources = Location.DEVICE, storage, codec, None

    # What only an activation's sole owner may do. The core drops it.

    def encode(self, entry: Entry, codec: Codec, allocate: Allocate) -> int:
        """Replaces an activation's bytes by a code, which can be offloaded in turn. Returns the bytes freed.

        A lossy code gets a version of its own, so a recipe that needs the exact bytes finds them gone, and
        replays them or gives up.
        """
        if entry.codec or not self.is_idle(entry):
            return 0
        storage, exact, tally = entry.storage, entry.version, self._tally
        assert storage is not None
        self.device.streams.share(storage)
        size_bytes = exact.size_bytes = storage.nbytes()
        code = codec.encode(storage, allocate)
        self.device.streams.share(code)
        self.forget_copy(entry)
        entry.size_bytes, freed_bytes = code.nbytes(), size_bytes - code.nbytes()
        if not codec.error_bound:
            entry.storage, entry.codec = code, codec
            tally.packed_bytes[exact.origin] += size_bytes
        elif entry.dropped_dependents():
            entry.size_bytes = size_bytes
            return 0  # Making room for the code has dropped something that is rebuilt from this.
        else:
            rounded = replace(exact, storage=None, call=None, name=None, fingerprint=None)
            self.table.pass_on(entry, rounded)
            entry.storage, entry.codec, entry.is_rounded = code, codec, True
            tally.encoded_bytes[exact.origin] += size_bytes
            tally.encoding_saved_bytes += freed_bytes
            tally.largest_error = max(tally.largest_error, codec.error_bound)
        return freed_bytes

    def decode(self, entry: Entry, allocate: Allocate) -> None:
        """Replaces an activation's code, which must be on the device, by its bytes."""
        code, codec = entry.storage, entry.codec
        if code is not None and codec:
            storage = codec.decode(code, entry.version.size_bytes, allocate)
            self.forget_copy(entry)
            self.install(entry, storage)

    # State that kernels use where it lies

    def allocate_away(self, size_bytes: int) -> UntypedStorage | None:
        """Returns a storage that starts out on a tier, for what is too large ever to be on the device."""
        if not self._mover or not self._tiers.is_usable:
            return None
        if not (allocation := self._mover.allocate_away(size_bytes)):
            self._tiers.ran_out = True
            return None
        self._count_written(size_bytes)
        self._note_copy(allocation[1])
        self._put_away(allocation[0], UNKNOWN_ORIGIN, allocation[1])
        return allocation[0]

    def hand_over(self, storage: UntypedStorage, heir: UntypedStorage) -> None:
        """Passes a storage's copy on to the one that is about to take over its address."""
        if not (page := pages.find(storage)) or not page.is_away or not (copy := page.copy):
            return
        if isinstance(bundle := page.version.live_storage(), StateBundle):
            pages.add_to_bundle(heir, page, bundle)
            return
        self._put_away(heir, page.version.origin, copy)
        page.location, page.copy, page.spill = Location.DEVICE, None, None
        copy.rebind(heir)

    def _put_away(self, storage: UntypedStorage, origin: Origin, copy: Copy) -> None:
        page = self.table.page_of(storage, origin, may_bundle=False)
        page.location, page.copy, page.spill = Location.TIER, copy, copy.spill
        page.size_bytes = copy.size_bytes

    def release_pages(self, page: Entry, start: int, stop: int, *, is_written: bool) -> None:
        """Gives back the memory that a kernel took by using these bytes of a page that is away."""
        if page.is_away and (copy := page.copy):
            # A forked child reads the copy as it was at the fork.
            copy.release_pages(start, stop, is_written=is_written and not pages.is_lent(copy))
            self._tally.page_read_bytes += stop - start
            self._count_written((stop - start) * is_written)

    def write_back(self, page: Entry) -> int:
        """Pages out again what was written to a page while it was away. Returns the bytes freed."""
        if page.location is not Location.TIER or not page.copy or not (dirty := page.copy.dirty_bytes()):
            return 0
        if not (copy := self._copy_page(page)):
            return 0
        with self._tally.waiting():
            return dirty if self._tiers.confirm(copy.spill) and self._page_out(page, copy) else 0
