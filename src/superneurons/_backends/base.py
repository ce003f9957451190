"""Defines what the runtime needs from a device: bytes in use, a limit, a clock and copies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import get_ident
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

from superneurons._backends import hollow
from superneurons._backends.evictor import Evictor
from superneurons._backends.movers import Mover
from superneurons._backends.reserves import Margin
from superneurons._backends.spill_settings import SpillSettings
from superneurons._base import torch_private as private
from superneurons._base.slots import core_slots
from superneurons._base.timesheet import Booking
from superneurons._ops.costs import CostTable, OpCost
from superneurons._ops.op import Arguments, Keywords, Op, operands_of, tensors_in
from superneurons._tiers.base import Tier

Result = TypeVar("Result")


class Streams:
    """Keeps track of the streams that compute runs on. As it stands, it serves a CPU, which has none."""

    __slots__ = core_slots("is_default_main", "has_side_streams")

    def __init__(self) -> None:
        self.is_default_main, self.has_side_streams = True, False
        """The first says whether the main stream is the default one."""

    def is_capturing(self) -> bool:
        """Returns whether a CUDA graph is being captured, so that ops must run untouched."""
        return False

    def is_on_main(self) -> bool:
        """Returns whether ops run on the first stream that was seen, with no capture. It is quick to ask."""
        return True

    def note_side_use(self, tensors: list[Tensor]) -> None:
        """Notes that these have been used on the current stream, which isn't the main one."""

    def share(self, storage: UntypedStorage) -> None:
        """Makes a storage safe to use or free on the current stream, wherever compute last used it."""

    def timing(self, report: Callable[[float], None]) -> AbstractContextManager[None]:
        """Reports how long the work that is queued meanwhile takes, once it is done. A CPU has no queue."""
        return nullcontext()


class Device(ABC):
    """Every device keeps one contract: `run` and `attempt` ask the evictor for room, and then succeed."""

    allocator_name: str
    calls_back = False
    """It says whether the allocator asks for room by itself, so that a kernel can be run without `run`."""
    runs_on_host = True
    """It says whether kernels run on the process's own threads, and so in a forked child too."""
    also_counted = ""
    """It names what the budget covers beside tensors, as the end of a list in an error's message."""
    guess_bytes_per_second: float
    """It is how fast an elementwise op runs, for ops that haven't been timed."""
    guess_flops_per_second: float

    def __init__(self, torch_device: torch.device) -> None:
        self.torch_device, self.streams = torch_device, Streams()
        self.is_plain = private.plain_tensor_test(torch_device, hollow.identities)
        self.costs = CostTable(self.guess_bytes_per_second, times_drift=self.runs_on_host)
        self.largest_op_bytes = 0
        self.blas_threads: set[int] = set()
        """These threads have given `run` a matrix product, for which a library may have to be readied."""
        self._evictor: Evictor | None = None
        self.budget_bytes = 0
        self.is_paging = False
        self.out_of_reach = ""
        """If the device can't give the whole budget just now, this is a sentence that says so."""
        self.notes: list[str] = []
        self.problems: list[str] = []
        """These are like notes, but each means that a promise may have been broken."""

    @property
    def rated_speed(self) -> float:
        """Says how many times faster than its guessed speeds its maker says that it is."""
        return 1.0

    def note(self, text: str, *, is_problem: bool = False) -> None:
        if text not in (texts := self.problems if is_problem else self.notes):
            texts.append(text)

    @abstractmethod
    def total_bytes(self) -> int: ...

    @abstractmethod
    def attainable_bytes(self) -> int:
        """Returns what the process uses now plus what is free."""

    @abstractmethod
    def make_tiers(self, settings: SpillSettings) -> list[Tier]: ...

    def make_mover(self, tiers: list[Tier]) -> Mover | str:
        """Returns what pages this device's storages, or the reason why they can't be paged."""
        return "it needs the native pool"

    @contextmanager
    def limit(self, budget_bytes: int, evictor: Evictor, *, is_paging: bool) -> Iterator[None]:
        """Holds the device to a budget meanwhile."""
        self.budget_bytes, self._evictor, self.is_paging = budget_bytes, evictor, is_paging
        try:
            with self._limiting():
                yield
        finally:
            self._evictor = None  # It refers to the device, and a cycle would keep a finished run alive.

    @abstractmethod
    def _limiting(self) -> AbstractContextManager[None]: ...

    @property
    def evictor(self) -> Evictor:
        assert self._evictor
        return self._evictor

    @abstractmethod
    def margin(self) -> Margin: ...

    def margin_bytes(self, budget_bytes: int) -> int:
        return self.margin().of(budget_bytes)

    @abstractmethod
    def used_bytes(self) -> int:
        """Returns what counts against the budget now, less what the allocator could reuse."""

    def live_bytes(self) -> int:
        """Returns what is in use, or 0 if that can't be told from freed memory which the allocator keeps."""
        return self.used_bytes()

    @abstractmethod
    def peak_bytes(self) -> int:
        """Returns the peak since `limit` was last entered, as the user's own tools show it."""

    def allocator_seconds(self) -> float:
        """Returns how long our allocator has taken so far to get fresh pages and to rearrange its own."""
        return 0.0

    def usable_bytes(self) -> int:
        """Returns how much may be in use before eviction starts."""
        return self.budget_bytes - self.margin_bytes(self.budget_bytes)

    def free_bytes(self) -> int:
        return self.usable_bytes() - self.used_bytes()

    def trim_to_fit(self, size_bytes: int) -> int:
        """Returns how much must be evicted before allocating this much, which is positive unless it fits."""
        return size_bytes - self.free_bytes()

    def make_room(self, size_bytes: int) -> None:
        """Evicts until this much is free, or until nothing is left to evict."""
        with Booking("overhead"):
            while (shortfall := self.trim_to_fit(size_bytes)) > 0 and self.evictor.evict(shortfall):
                pass

    @abstractmethod
    def run(self, op: Op, args: Arguments, kwargs: Keywords, cost: OpCost | None, is_timed: bool) -> Any:
        """Runs an op within the limit, and updates its cost if it is given one. A refusal is raised."""

    @abstractmethod
    def attempt(self, work: Callable[[], Result], size_bytes: int, *, is_exact: bool = False) -> Result:
        """Does work of our own that can be repeated, and takes about this much, or exactly this much."""

    def cost_of(self, op: Op, args: Arguments, kwargs: Keywords) -> OpCost | None:
        """Looks an op up. None if it runs elsewhere, on unusual tensors, or in a compiler's trace."""
        tensors = operands_of(args, kwargs)
        plain = sum(map(self.is_plain, tensors))
        if plain < len(tensors):
            runs_here = plain > 0 and all(map(private.has_plain_shape, tensors))
        else:
            runs_here = (
                plain > 0 or torch.device(kwargs.get("device") or "cpu").type == self.torch_device.type
            )
        return self.costs.look_up(op, args, kwargs) if runs_here and not private.is_tracing() else None

    def _run_measured(self, op: Op, args: Arguments, kwargs: Keywords, cost: OpCost, is_timed: bool) -> Any:
        result = self.measure(cost, op.kernel, args, kwargs, is_timed=is_timed)
        if not cost.runs and not op.is_in_place:
            made = [] if op.fills_its_results else filter(self.is_plain, tensors_in([result]))
            cost.output_bytes = sum(tensor.nbytes for tensor in made)
        cost.peak_bytes = max(cost.peak_bytes, cost.output_bytes)
        # In a convolution's first run, the library may try out algorithms that it never uses again.
        is_trial = op.is_convolution and not cost.runs and not self.runs_on_host
        self.largest_op_bytes = max(self.largest_op_bytes, cost.output_bytes if is_trial else cost.peak_bytes)
        cost.runs += 1
        return result

    @abstractmethod
    def measure(
        self, cost: OpCost, kernel: private.Kernel, args: Any, kwargs: dict[str, Any], *, is_timed: bool
    ) -> Any:
        """Runs a kernel and updates its cost. Without `is_timed`, its time may be left as it is."""

    @abstractmethod
    def take_refusal(self, error: RuntimeError) -> int | None:
        """Returns how much the failed op is known to have wanted, if the limit caused this error."""

    def give_way_to_libraries(self) -> bool:
        """Gives some memory back to the system, and returns whether doing so again could free more."""
        return False

    def is_in_private_pool(self, storage: UntypedStorage) -> bool:
        """Returns whether a graph or a `MemPool` owns its memory, so that nothing else could reuse that."""
        return False

    def allocate(self, size_bytes: int) -> UntypedStorage:
        return UntypedStorage(size_bytes, device=self.torch_device)

    def allocate_if_free(self, size_bytes: int) -> UntypedStorage | None:
        """Allocates memory that can be done without, or returns None. The caller has checked `free_bytes`."""
        try:
            return self.allocate(size_bytes)
        except RuntimeError as error:
            if self.take_refusal(error) is None:
                raise
            return None

    def lend_address(self, storage: UntypedStorage) -> None:  # noqa: B027
        """Notes that a graph or another library holds its address for good."""

    def move_to_gpu_of(self, tensor: Tensor) -> None:  # noqa: B027
        """Moves a budget that named no GPU to that of a tensor which autograd has saved."""

    def begin_step(self) -> None:  # noqa: B027
        pass

    def finish_step(self) -> None:  # noqa: B027
        pass


class CallsBack(Device):
    """This device's allocator asks for room by itself, so none has to be made in advance."""

    calls_back = True

    def run(self, op: Op, args: Arguments, kwargs: Keywords, cost: OpCost | None, is_timed: bool) -> Any:
        if op.is_product and self.is_plain(args[0]) and self.streams.is_on_main():
            self.blas_threads.add(get_ident())
        if cost is None:
            return op.kernel(*args, **kwargs)
        return self._run_measured(op, args, kwargs, cost, is_timed)
