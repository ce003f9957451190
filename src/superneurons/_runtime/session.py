"""Wires the runtime together, and turns it on and off."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from superneurons import _torch_private as private
from superneurons._devices.base import Device
from superneurons._devices.movers import Mover
from superneurons._errors import BudgetError
from superneurons._reporting.tally import Tally
from superneurons._runtime import interception
from superneurons._runtime.cache import TensorCache
from superneurons._runtime.coasting import Coasting
from superneurons._runtime.compaction import Compactor
from superneurons._runtime.convolutions import Convolutions
from superneurons._runtime.eviction import Evictor
from superneurons._runtime.executor import Executor
from superneurons._runtime.observer import Observer
from superneurons._runtime.pager import Pager
from superneurons._runtime.playbook import Playbook
from superneurons._runtime.regions import Regions
from superneurons._runtime.replay import Restorer
from superneurons._runtime.runner import Runner
from superneurons._runtime.saver import Saver
from superneurons._runtime.shortage import explain_shortage, needed_budget_bytes
from superneurons._runtime.skimming import Skimming
from superneurons._runtime.steps import Steps
from superneurons._runtime.survivors import protect_surviving_graphs
from superneurons._runtime.tracker import Tracker
from superneurons._sizes import format_size
from superneurons._tiers.unified import UnifiedPool

_HOOKS_NOTE = (
    "Other saved-tensor hooks were active around the budget, so nothing could be evicted. "
    "Enter the budget first."
)


class Session:
    def __init__(
        self, device: Device, pool: UnifiedPool, may_recompute: bool, mover: Mover | None, is_exact: bool
    ) -> None:
        self.device = device
        self.pool = pool
        self.tally = tally = Tally()
        self.lock = lock = threading.RLock()
        self.tracker = tracker = Tracker()
        self.cache = cache = TensorCache(device, pool, tracker, tally)
        self.pager = pager = Pager(device, pool, mover, cache, tally)
        self.coasting = coasting = Coasting(device, cache, tracker)
        self.evictor = evictor = Evictor(cache, pool, pager)
        compactor = Compactor(device, cache, evictor)
        self.runner = runner = Runner(device, pool, evictor, compactor, pager, coasting, lock)
        runner.is_exact, device.is_paging = is_exact, pager.is_enabled
        device.reclaim_early = runner.reclaim_early
        self.playbook = playbook = Playbook(pool, may_recompute)
        self.skimming = skimming = Skimming(pool)
        executor = partial(
            Executor,
            playbook=playbook,
            device=device,
            cache=cache,
            evictor=evictor,
            runner=runner,
            pager=pager,
            pool=pool,
            skimming=skimming,
        )
        self.steps = steps = Steps(device, tracker, cache, evictor, playbook, skimming, tally, lock, executor)
        restorer = Restorer(device, cache, runner, tally, lock)
        convolutions = None if is_exact else Convolutions(device, tally, evictor.spared_bytes)
        self.observer = observer = Observer(
            device,
            tracker,
            cache,
            runner,
            pager,
            coasting,
            skimming,
            convolutions,
            steps,
            lock,
            may_recompute,
        )
        self._saver = Saver(device, cache, runner, restorer, observer, coasting, skimming, steps, lock)
        self._regions = Regions(device, cache, runner, steps)
        self._reclaims_before_step = 0
        self.after_backward: Callable[[], None] = lambda: None
        self._backward_depth = 0
        self._observation = contextlib.ExitStack()
        self._is_forked_copy = False
        self._entered_at: float | None = None

    @contextlib.contextmanager
    def active(self, budget_bytes: int) -> Iterator[None]:
        interception.intercept_new_ops()
        if self.pager.is_enabled and self.device.used_bytes() > budget_bytes:
            self._page_out_on_entry(budget_bytes)
        with self.device.limit(budget_bytes, self.runner.reclaim):
            self._check_room_at_entry()
            self._entered_at = time.perf_counter()
            self.pool.open()
            try:
                with self._observation:
                    self.runner.is_limiting = True
                    group_bytes = (lambda: self.pager.group_bytes) if self.pager.is_enabled else None
                    observing = interception.observing(
                        self.observer, self._saver, self._regions, self._backward, group_bytes
                    )
                    if not self._observation.enter_context(observing):
                        self.device.note(_HOOKS_NOTE, is_problem=True)
                    self.coasting.enter()
                    yield
            except RuntimeError as error:
                if ours := self.runner.translate(error):
                    raise ours from error
                raise
            finally:
                if not self._is_forked_copy:
                    self._wind_down()

    def _page_out_on_entry(self, budget_bytes: int) -> None:
        """Before the run's peak is first taken."""
        with self.device.limit(budget_bytes, lambda size_bytes: 0), self.lock:
            self.pool.recover()
            while (shortfall := self.device.shortfall_bytes(0)) > 0 and self.pager.evict(shortfall):
                pass
            if self.pool.failure and shortfall > 0:
                raise explain_shortage(self.device, self.pool, "entering the budget", 0, pages=True)

    def _check_room_at_entry(self) -> None:
        used_bytes, budget_bytes = self.device.used_bytes(), self.device.budget_bytes
        if used_bytes > budget_bytes:
            needed_bytes = needed_budget_bytes(self.device, used_bytes)
            raise BudgetError(
                f"The budget is {format_size(budget_bytes)}, but {format_size(used_bytes)} is already in use "
                f"on {self.device.torch_device}. A budget covers everything, weights included.\nRaise it to "
                f"{format_size(needed_bytes, round_up=True)} plus room for a step, or free memory first.",
                budget_bytes,
                needed_bytes,
            )

    def _backward(self, run: Callable[[], Any], *, creates_graph: bool) -> Any:
        self._backward_depth += 1
        try:
            result = run()
        except BaseException as error:
            if self._backward_depth == 1:
                self.steps.abandon()
            if ours := self.runner.translate(error):
                raise ours from error
            raise
        finally:
            self._backward_depth -= 1
        if not self._backward_depth and not creates_graph:
            self._finish_backward()
        return result

    def _finish_backward(self) -> None:
        with self.lock:
            self._finish_step()
            self.pool.reap()
            self.pool.recover()
            # Extensions are often loaded by the first steps. Looking takes a millisecond, so do it rarely.
            if self.tally.steps.bit_count() == 1:
                interception.intercept_new_ops()
        self.after_backward()

    def _finish_step(self) -> None:
        coasting = self.coasting
        was_seen_whole = not coasting.is_blind and not coasting.was_interrupted
        if kind := self.steps.on_backward_end(was_seen_whole=was_seen_whole):
            fitted = self.runner.reclaims == self._reclaims_before_step and not kind.followed
            self._reclaims_before_step = self.runner.reclaims
            coasting.after_step(kind.peak_bytes if fitted else None)
        elif not was_seen_whole and coasting.saved_bytes:
            self.tally.steps += 1
        # Coasting relies on offload for a step that turns out not to fit.
        may_coast = self.pool.is_usable and self.pool.takes_activations and not self.pager.is_awake
        may_coast = may_coast and self.runner.is_exact and not self.cache.entries()
        # Only an allocator that calls back would wake the pager.
        may_coast = may_coast and (self.device.evicts_on_demand or not self.pager.is_enabled)
        was_blind = coasting.is_blind
        if was_blind:
            self.device.finish_step()
        coasting.after_backward(is_between_steps=self.steps.recording is None, may_coast=may_coast)
        if coasting.is_blind and not was_blind:
            self.steps.cut_recipes()

    def _wind_down(self) -> None:
        with self.lock:
            try:
                self.steps.close()
                self.pool.drain()
                protect_surviving_graphs(self.device, self.tracker, self.cache, self.runner, self.pager)
                self.pager.settle()
            finally:
                self.runner.is_limiting = False
                private.set_intercepting(False)
                self.pool.close()
                self.steps.collect()
                self.update_tally()
                self._entered_at = None

    def update_tally(self) -> None:
        self.pool.reap()
        if self._entered_at is not None:
            now = time.perf_counter()
            self.tally.seconds += now - self._entered_at
            self._entered_at = now
            self.tally.add_peak(self.device.peak_bytes(), self.device.budget_bytes)

    def abandon_after_fork(self) -> None:
        """A child has none of our threads, and its memory is not what the budget measures."""
        self._is_forked_copy = True
        self.runner.is_limiting = False
        self.lock._at_fork_reinit()  # type: ignore[attr-defined]
        self._observation.close()


private.never_compile(Session._backward, nor_its_callees=False)
private.never_compile(Session._finish_backward)
