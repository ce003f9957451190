"""The parts that manage memory, built together."""

import threading
from collections.abc import Callable

from superneurons._backends.base import Device
from superneurons._backends.movers import Mover
from superneurons._base.tally import Tally
from superneurons._memory.cache import TensorCache
from superneurons._memory.eviction import Evictor
from superneurons._memory.paging.pager import Pager
from superneurons._memory.replay.restorer import Restorer
from superneurons._memory.runner import Runner
from superneurons._memory.tracker import Tracker
from superneurons._tiers.tiers import Tiers


class Memory:
    def __init__(
        self,
        device: Device,
        tiers: Tiers,
        mover: Mover | None,
        before_eviction: Callable[[], None],
        *,
        is_exact: bool,
    ) -> None:
        self.device = device
        self.tiers = tiers
        self.tally = Tally()
        self.lock = threading.RLock()
        """Guards all of these parts. It is free while kernels run, since their threads may need to evict."""
        self.tracker = Tracker()
        self.cache = TensorCache(device, tiers, self.tracker, self.tally)
        self.pager = Pager(device, tiers, mover, self.cache, self.tally)
        self.evictor = Evictor(device, self.cache, tiers, self.pager, before_eviction)
        self.runner = Runner(device, tiers, self.evictor, self.pager, self.lock, is_exact=is_exact)
        self.restorer = Restorer(device, self.cache, self.runner, self.tally, self.lock)
        device.is_paging = self.pager.is_enabled
