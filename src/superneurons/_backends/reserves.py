"""Works out every part of a budget that is kept free. There are four kinds, and the encoder's workspace.

Libraries take their share outside any allocator, before there is a budget to speak of. The margin then
comes off the budget, and leaves what is usable. The rest are kept free by those who would fill that.
"""

from collections.abc import Sequence
from typing import NamedTuple

from superneurons._base.sizes import MIB

# 1. For libraries


def attainable_on_host(resident_bytes: int, available_bytes: int) -> int:
    """Returns the most that a budget can get of the host. The system keeps a twentieth of what is free."""
    return resident_bytes + available_bytes // 20 * 19


LIBRARY_BYTES = 256 * MIB
"""A GPU keeps this free for kernels and library handles, which are loaded on their first use."""


WARM_UP_BYTES = 64 * MIB
"""Advice that is given before a step has ended allows this much for libraries' code and workspaces."""


def attainable_on_gpu(reserved_bytes: int, free_bytes: int, *, has_trained: bool, is_on_windows: bool) -> int:
    """Returns the same for a GPU. Windows moves to system memory well before a card is full, and silently."""
    reachable_bytes = reserved_bytes + free_bytes
    library_bytes = min(LIBRARY_BYTES, reachable_bytes // 16) * (1 if has_trained else 2)
    return reachable_bytes - max(library_bytes, is_on_windows * reachable_bytes // 10)


# 2. For the allocator


class Margin(NamedTuple):
    """Eviction starts below a budget by so many bytes plus a share of it."""

    fixed_bytes: int
    share: float

    def of(self, budget_bytes: int) -> int:
        """Returns its size in this budget."""
        return self.fixed_bytes + int(budget_bytes * self.share)


def cpu_margin(threads: int) -> Margin:
    """Returns what kernels may page in and fill, for each thread, before we can react."""
    return Margin((20 + 2 * threads) * MIB, 0.005)


def affordable_margin_bytes(spare_bytes: int) -> int:
    """Returns the most that a CPU's margin may take of what a budget has for tensors."""
    return max(spare_bytes // 6, 4 * MIB)


def gpu_pool_margin(stranded_bytes: int) -> Margin:
    """Returns what the pool's partly used pages and holes take, and those of PyTorch's own segments."""
    return Margin(4 * MIB + stranded_bytes, 0.01)


def tiny_block_bytes(budget_bytes: int) -> int:
    """Returns the part of that margin which the arena leaves unmapped, for the smallest tensors."""
    return 2 * MIB + budget_bytes // 1024


CACHING_ALLOCATOR_MARGIN = Margin(40 * MIB, 0.03)
"""That allocator grows by 20 MiB at a time, and its holes can't be joined."""

# 3. For what a plan can't foresee

_FEW_CLEARINGS = 8


def planned_bytes(room_bytes: int, memory_bytes: int) -> int:
    """Returns the room that a plan is made for, so that it outlasts small changes in what the step finds."""
    return room_bytes - memory_bytes // 100


def hole_bytes(cleared_bytes: Sequence[int], displaced_bytes: int, memory_bytes: int) -> int:
    """Returns what later plans leave for holes, given the ranges that a planned step had to have cleared.

    Most steps need nothing. One that stays near its peak for long, with tensors of many sizes, can't be
    packed tightly by any placement, and would have tensors moved for every few requests. Another has one
    large tensor evicted against its plan in every step, for want of a hole to move it to.
    """
    wanted_bytes = displaced_bytes if displaced_bytes > memory_bytes // 50 else 0
    if len(cleared_bytes) > _FEW_CLEARINGS:
        wanted_bytes = max(wanted_bytes, 4 * sorted(cleared_bytes)[len(cleared_bytes) * 3 // 4])
    return min(wanted_bytes, memory_bytes // 12)


# 4. For the next op


def first_convolution_bytes(usable_bytes: int) -> int:
    """Returns what PyTorch's allocator has to have free when a thread first meets a convolution's shape.

    If the workspace is refused then, cuDNN silently takes another algorithm, and that thread keeps to it.
    """
    return usable_bytes // 2


def prefetchable_bytes(free_bytes: int, largest_op_bytes: int) -> int:
    """Returns what may be fetched ahead with no plan to say how much the ops in between will need."""
    return free_bytes - largest_op_bytes
