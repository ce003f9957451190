"""Looks after the workspaces of cuBLAS, which PyTorch keeps for each thread and stream that has used it."""

import threading
from collections.abc import Callable

import torch
from torch import UntypedStorage

from superneurons._backends.cuda.takeover import Destination, pool_counts, sending_requests
from superneurons._base import torch_private as private
from superneurons._base.heap import instances_of


class BlasWorkspaces:
    def __init__(self) -> None:
        self._last_steps: dict[tuple[int, int], int] = {}
        """For each thread and stream that has one, the step in which it was last seen to be used."""
        self.may_be_captured: bool | None = None
        """It says whether a graph may hold the address of one. It is None until that is first asked."""
        self._placeholder: UntypedStorage | None = None

    def has_stale_ones(self, index: int, step: int) -> bool:
        """Says whether this thread and stream need a new one, and an earlier side stream's can be freed."""
        is_new = (threading.get_ident(), private.current_cuda_stream_id(index)) not in self._last_steps
        if not is_new or not any(stream and last < step for (_, stream), last in self._last_steps.items()):
            return False
        if self.may_be_captured is None:
            self.may_be_captured = bool(instances_of(torch.cuda.CUDAGraph))
        return not self.may_be_captured

    def free_all(self) -> None:
        private.free_blas_workspaces()
        self._last_steps.clear()

    def prepare(self, index: int, step: int, allocate: Callable[[int], UntypedStorage | None]) -> None:
        """Has the current one allocated outside the arena. Taken in mid-step, it would cut that in two."""
        user = threading.get_ident(), private.current_cuda_stream_id(index)
        if user not in self._last_steps:
            with torch.cuda.device(index), sending_requests(Destination.LASTING):
                self._placeholder, live_bytes = None, pool_counts(index).live_bytes
                torch.cuda.current_blas_handle()
                if not self._last_steps and (size_bytes := pool_counts(index).live_bytes - live_bytes) > 0:
                    # Autograd's thread will want one too, when the arena has taken all of the budget.
                    self._placeholder = allocate(size_bytes)
        self._last_steps[user] = step

    def free_placeholder(self) -> bool:
        placeholder, self._placeholder = self._placeholder, None
        return placeholder is not None
