"""Writes the errors for a budget that can't be met, and says early if a job's state can't fit anywhere."""

import sys
import warnings
import weakref
from collections.abc import Collection
from functools import partial
from types import FrameType
from typing import NamedTuple

from torch.optim import Optimizer

from superneurons._backends import reserves
from superneurons._base import refusals
from superneurons._base import torch_private as private
from superneurons._base.errors import BudgetError, provisional, spill_error
from superneurons._base.places import describe_place, is_in_optimizer, running_modules
from superneurons._base.sizes import format_size
from superneurons._base.tally import Tally
from superneurons._base.text import printable
from superneurons._memory.census import USUAL_COPIES, Census, moment_bytes_of, take_census
from superneurons._memory.demand import Saves, Stage, Techniques, estimate
from superneurons._memory.needs import Need
from superneurons._memory.remedies import Machine, Remedy, budget_for, choose
from superneurons._memory.store import Store
from superneurons._memory.wording import Diagnosis, advice, finding, sizes
from superneurons._tiers.tiers import Tiers

_COMPILED_HINT = (
    " What a compiled region holds can't leave until it returns, so compile a large model block by block."
)
_USABLE_SHARE = 0.9
"""A process that has a device to itself can get about this share of it."""


class _Stop(NamedTuple):
    """Describes the moment at which a job ran short."""

    sentence: str
    need: Need
    is_updating: bool = False
    has_batch: bool = False
    are_tiers_full: bool = False
    hint: str = ""
    is_in_backward: bool = False


class Shortages:
    def __init__(
        self, store: Store, tiers: Tiers, tally: Tally, techniques: Collection[str], *, has_mover: bool
    ) -> None:
        self._store, self._device, self._tiers, self._tally = store, store.device, tiers, tally
        self._techniques = techniques
        # A limit of zero turns its techniques off, and raising it turns them on.
        self._means = Techniques(
            offloads="offload" in techniques and tiers.exist,
            recomputes="recompute" in techniques,
            pages=has_mover or ("page" in techniques and tiers.exist and not tiers.members),
        )
        self._has_stepped = self._has_checked_loading = False
        self._forward: Saves | None = None
        self._checked_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    # Following the job

    def begin_step(self) -> None:
        if not self._has_stepped:
            self._has_stepped = True
            # The search is slow, and so is left out if even Adam's state for all that there is would fit.
            if (1 + USUAL_COPIES) * self._held_bytes() > self._capacity_bytes():
                self._warn_if_hopeless()

    def end_forward(self) -> None:
        self._forward = max(self._forward or Saves(0, 0), Saves.now(self._store))

    # Early verdicts

    def check_loading(self) -> None:
        """Warns if the weights can't fit. It is called once they have begun to leave the device."""
        if not self._has_checked_loading and not self._has_stepped:
            self._has_checked_loading = True
            self._warn_if_hopeless()

    def check_update(self, optimizer: Optimizer) -> None:
        """Raises before an optimizer's first step has changed anything, if its state can't fit."""
        if optimizer in self._checked_optimizers or not self._store.is_limiting:
            return
        moment_bytes = moment_bytes_of(optimizer, self._device)
        if moment_bytes and self._held_bytes() + moment_bytes > self._capacity_bytes():
            place = printable(describe_place(sys._getframe(1)))
            sentence = f"It stopped at the optimizer's first step{place}, before any weight was changed."
            stop = _Stop(sentence, Need(0), is_updating=True)
            if message := self._verdict(stop, optimizer):
                error = self._error(message, self._device.used_bytes() + moment_bytes)
                refusals.announce(error)
                raise error
        self._checked_optimizers.add(optimizer)

    def _warn_if_hopeless(self) -> None:
        """Warns if the state can't fit. It doesn't raise, as some weights may never be loaded or trained."""
        doing = "gets a gradient" if self._has_stepped else "is loaded"
        if message := self._verdict(_Stop(f"It will stop if each of these weights {doing}.", Need(0))):
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _verdict(self, stop: _Stop, updating: Optimizer | None = None) -> str:
        with self._store.lock:
            census = take_census(self._device, has_stepped=self._has_stepped, updating=updating)
            is_hopeless = census.state_bytes > self._capacity_bytes() and not census.is_guess
            return self._message(stop, census, was_refused=False) if is_hopeless else ""

    def _held_bytes(self) -> int:
        away = (page.size_bytes for page in self._store.table.pages() if page.is_away)
        return self._device.used_bytes() + sum(away)

    def _capacity_bytes(self) -> int:
        """Returns the most state that the budget and the tiers could hold."""
        limits = self._tiers.limits() if self._means.pages else ()
        return self._device.budget_bytes + sum(limit.capacity_bytes for limit in limits)

    # Errors

    def explain(self, doing: str, need: Need, hint: str = "") -> Exception:
        # A frame that held itself would keep every caller's tensors alive, even once slicing has got by.
        return self._stopped_at(doing, sys._getframe(1), need, hint)

    def explain_outside_ops(self, size_bytes: int, frame: FrameType) -> Exception:
        return self._stopped_at("code outside any op", frame, Need(size_bytes), _COMPILED_HINT)

    def _stopped_at(self, doing: str, frame: FrameType, need: Need, hint: str) -> Exception:
        with self._store.lock:  # The watchdog may be trying a failed disk again.
            if self._tiers.failure:
                return spill_error(*self._tiers.failure)
            used_bytes, are_tiers_full = self._device.used_bytes(), self._tiers.ran_out
        size = f", which needs {format_size(need.more_bytes)}," if need.more_bytes else ","
        sentence = (
            f"It stopped at {printable(doing + describe_place(frame))}{size} beside "
            f"{format_size(used_bytes)} that couldn't leave {self._device.torch_device}."
        )
        is_updating = is_in_optimizer(frame)
        has_batch = not is_updating and (self._has_stepped or bool(running_modules()))
        is_in_backward = private.running_backward_node() is not None
        stop = _Stop(sentence, need, is_updating, has_batch, are_tiers_full, hint, is_in_backward)
        needed = format_size(self._needed_bytes(used_bytes + need.more_bytes), round_up=True)
        message = f"{sentence}\nRaise the budget to at least {needed}.{hint}"
        error = self._error(message, used_bytes + need.more_bytes)
        return provisional(error, partial(self._look_into, stop))

    def explain_entry(self) -> BudgetError:
        device, used_bytes = self._device, self._device.used_bytes()
        sentence = (
            f"{format_size(used_bytes)} is already in use on {device.torch_device}. "
            f"A budget covers everything: weights, other tensors{device.also_counted}."
        )
        stop = _Stop(sentence, Need(1), are_tiers_full=self._tiers.ran_out, hint=" Or free memory first.")
        return self._error(self._look_into(stop), used_bytes)

    def explain_thrashing(self, replays: int, saved_bytes: int) -> BudgetError:
        budget_bytes = self._device.budget_bytes
        sentence = f"This step has replayed {replays} ops, because there is no room to keep what it rebuilds."
        need = Need(max(self._device.free_bytes(), 0) + saved_bytes // 4)
        stop = _Stop(sentence, need, has_batch=True, are_tiers_full=self._tiers.ran_out)
        return self._error(self._look_into(stop), budget_bytes + saved_bytes // 4)

    def _error(self, message: str, use_bytes: int) -> BudgetError:
        return BudgetError(message, self._device.budget_bytes, self._needed_bytes(use_bytes))

    def _needed_bytes(self, use_bytes: int) -> int:
        """Returns a budget that has room for so much, and is larger than the present one."""
        margin, budget_bytes = self._device.margin(), self._device.budget_bytes
        return budget_for(margin, max(use_bytes, budget_bytes - margin.of(budget_bytes)))

    def _look_into(self, stop: _Stop) -> str:
        with self._store.lock:
            if stop.is_in_backward:  # It may not have loaded anything yet.
                self.end_forward()
            census = take_census(self._device, has_stepped=self._has_stepped)
            return self._message(stop, census, was_refused=True)

    def _message(self, stop: _Stop, census: Census, *, was_refused: bool) -> str:
        device, means, has_run_backward = self._device, self._means, self._tally.steps > 0
        stage = Stage(self._has_stepped, self._forward, has_run_backward, stop.is_updating)
        with private.no_torch_function():
            demand = estimate(
                self._store, census, stop.need, stage, means, are_tiers_full=stop.are_tiers_full
            )
        machine = Machine(
            device.budget_bytes,
            device.attainable_bytes(),
            device.usable_bytes(),
            device.margin(),
            self._tiers.limits() if means.pages or means.offloads else [],
            # Forward and backward each bring about half.
            warm_up_bytes=0 if has_run_backward else reserves.WARM_UP_BYTES // (2 if self._forward else 1),
        )
        is_loading = census.unloaded_bytes > 0
        in_training = None
        if is_loading and not census.largest_trained_bytes:
            in_training = choose(demand.in_training(census, means), machine, was_refused=was_refused)
        is_sure = (is_loading or stop.is_updating or self._forward is not None) and not census.is_guess
        remedy = choose(demand, machine, was_refused=was_refused)
        diagnosis = Diagnosis(census, demand, machine, remedy, in_training, is_sure)
        ways = self._other_ways(stop, census, remedy)
        lines = finding(diagnosis), sizes(census), stop.sentence, device.out_of_reach
        return "\n".join(filter(None, (*lines, advice(diagnosis, ways) + stop.hint)))

    def _other_ways(self, stop: _Stop, census: Census, remedy: Remedy) -> list[str]:
        """Lists the changes that would help, beside more memory."""
        ways, is_state_too_large = [], census.state_bytes > self._capacity_bytes()
        if stop.has_batch and not is_state_too_large:
            ways.append("use a smaller batch")
        if is_state_too_large and census.gradient_bytes and (remedy.missing_bytes or not remedy.raises):
            ways.append("train fewer weights, as LoRA does")
        if "page" not in self._techniques and (stop.is_updating or is_state_too_large):
            ways.append('allow "page", so that weights and optimizer state can leave memory')
        elif stop.has_batch and not self._means.offloads:
            ways.append('allow "offload" with a spill_dir, since only part of a step can be recomputed')
        if remedy.unattainable_bytes:
            could_be_freed = remedy.unattainable_bytes < _USABLE_SHARE * self._device.total_bytes()
            ways.append(
                "free what other programs hold" if could_be_freed else "use a device with more memory"
            )
        return ways
