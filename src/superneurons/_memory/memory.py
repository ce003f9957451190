"""Builds the parts that manage memory. Each of their users takes only those that it needs."""

from collections.abc import Collection

from superneurons._backends.base import Device
from superneurons._backends.movers import Mover
from superneurons._base.tally import Tally
from superneurons._memory.codecs.encoder import Encoder
from superneurons._memory.core import Core
from superneurons._memory.executor import Executor
from superneurons._memory.paging.pager import Pager
from superneurons._memory.reclaimer import Reclaimer
from superneurons._memory.replay.restorer import Restorer
from superneurons._memory.runner import Runner
from superneurons._memory.shortage import Shortages
from superneurons._memory.store import Store
from superneurons._memory.writes import Writes
from superneurons._tiers.tiers import Tiers


class Memory:
    def __init__(
        self,
        device: Device,
        tiers: Tiers,
        mover: Mover | None,
        core: Core,
        techniques: Collection[str],
        *,
        is_exact: bool,
        tolerance: float,
    ) -> None:
        self.device, self.tiers = device, tiers
        self.tally = tally = Tally()
        self.store = store = Store(device, tiers, mover, tally, core)
        self.lock = store.lock
        self.pager = pager = Pager(device, store, mover, tally)
        self.encoder = encoder = Encoder(device, store, tiers, tolerance) if tolerance else None
        self.reclaimer = Reclaimer(device, tiers, store, pager, encoder)
        self.shortages = Shortages(store, tiers, tally, techniques, has_mover=mover is not None)
        self.runner = runner = Runner(
            device, tiers, store, pager, self.reclaimer, encoder, self.shortages, is_exact=is_exact
        )
        # If only the device waits for a copy, memory is freed on time, and each step allocates like the last.
        free = store.write if device.runs_on_host else store.free
        self.executor = Executor(store, self.reclaimer, runner, encoder, free)
        self.restorer = Restorer(device, store, runner, tally)
        self.writes = Writes(device, store, pager, runner)
