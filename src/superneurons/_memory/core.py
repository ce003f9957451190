"""Defines the core: the work that is done for every op, save and load.

There are two, and each is a module of these functions. Both work on the records of `records.py`. The twin
hands every op to the observer and every saved tensor to the saver. The native core does the same only for
those that call for a decision or a copy, and deals with the rest by itself. It also folds small ops.
"""

from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor, UntypedStorage

from superneurons._memory.records import Call, Entry, Saved, Version
from superneurons._ops.costs import OpCost
from superneurons._ops.op import Arguments, Keywords, Op

if TYPE_CHECKING:
    from superneurons._memory.replay.restorer import Restorer
    from superneurons._memory.store import Store


class Core(Protocol):
    NAME: str

    # Ops

    def listen(self, observer: Any, pack_hook: Any) -> None:
        """Sees ops for an `Observer` from now on, wherever our dispatch key is on. None ends that.

        The hook is `pack` with its saver. While it is autograd's innermost, a core may stand in for it.
        """

    def see_unwatched_ops(self, is_on: bool, /) -> None:
        """Has `visits.visit` surround the ops that no observer pages for.

        The twin sees only those of the thread that calls this, and of threads that are started later.
        """

    def reaching_new_threads(self, start: Any, /) -> Any:
        """Returns what is to stand in for `Thread.start` meanwhile."""

    def before_unseen_write(self, steps: Any, storage: UntypedStorage, /) -> None:
        """Tells the segment that is being recorded for `Steps`, if any, of a write that no op makes."""

    def running_operands(self) -> list[Tensor]:
        """Returns the operands of the kernels that the core is running by itself, on any thread."""

    def is_running_kernel(self) -> bool:
        """Returns whether this thread is in one of those."""

    # Calls

    def record(self, store: "Store", op: Op, cost: OpCost, args: Arguments, kwargs: Keywords) -> Call | None:
        """Records a call if it can be replayed. Its operands must be tracked, and its writes not yet."""

    def argument(self, call: Call, position: int) -> Any:
        """Returns one of a call's arguments, with a `Layout` in place of a tensor."""

    def replay(
        self, restorer: "Restorer", call: Call, storages: dict[Version, UntypedStorage]
    ) -> list[Tensor]:
        """Runs a call again on these storages, and returns its results."""

    # Saved tensors

    def pack(self, saver: Any, tensor: Tensor, /) -> Saved:
        """Serves, with a `Saver`, as autograd's hook for a save."""

    def unpack(self, saver: Any, saved: Saved, /) -> Tensor:
        """Serves, with a `Saver`, as autograd's hook for a load."""

    def hold(self, store: "Store", saved: Saved) -> Entry:
        """Swaps a saved tensor for an entry of the store, and for its layout and version counter."""

    def hold_all(self, store: "Store", /) -> None:
        """Holds what the core has left with autograd, as it may while the store `expects_to_fit`."""

    def view(self, saved: Saved, storage: UntypedStorage, is_only_read: bool) -> Tensor:
        """Returns a saved tensor over its restored storage. Torch functions must be off."""

    def drop(self, store: "Store", entry: Entry) -> int:
        """Frees an activation that has a recipe, even on a tier, and holds its sources. Returns its size."""

    def rebuild(self, restorer: "Restorer", entry: Entry) -> UntypedStorage:
        """Replays the calls that lead to a dropped entry, once each and in their first order."""

    def sample(self, storage: UntypedStorage) -> bytes:
        """Returns a few words of a storage on the CPU, to check its replay against. A GPU's has none."""
