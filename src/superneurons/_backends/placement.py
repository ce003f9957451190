"""Where in a device's memory requests go, for an allocator that can't join scattered holes by itself."""

from collections.abc import Callable, Collection, Mapping

from torch import UntypedStorage

Places = dict[int, UntypedStorage | None]
"""By a storage's address: new memory for it to move to, or None if it has to be evicted."""


class Placement:
    """This one is for an allocator to which any free bytes will do, so it does nothing."""

    limit_bytes = 0
    stranded_bytes = 0
    """Reserved and free, but of no use to a large request."""
    given_up_share = 0.0
    """Of the limit: what steps leave unused, so that their holes do no harm."""
    has_flushed = False
    """Since the last step began."""
    refusals = 0
    """Of its own requests, which it can do without."""

    # Requests

    def expect_request(self, size_bytes: int) -> None:
        """Room is about to be made for this much."""

    def end_request(self) -> None:
        """The latest request has been served, so what steered it to its place can go."""

    def surely_fits(self, size_bytes: int) -> bool:
        """Whether a free range of this size is known of, without a look."""
        return True

    def spare_bytes_for(self, size_bytes: int) -> int | None:
        """With this much more free, a request most likely finds a hole. None if only a look can tell."""
        return 0

    def has_range(self, size_bytes: int) -> bool:
        return True

    def choose_range(
        self, size_bytes: int, movable: Mapping[int, int], leaving: Collection[int]
    ) -> Places | None:
        """The storages to vacate for a free range of this size, or None if there is no way.

        `movable` has sizes by address, and `leaving` the addresses of storages on their way to a tier.
        """
        return None

    def book(self, size_bytes: int) -> None:
        """This much is about to be allocated."""

    # Steps

    def begin_step(self, *, has_flushed: bool) -> None:
        """`has_flushed` if the allocator has had to empty its cache since the last one began."""

    def expect_shortage(self, vacate: Callable[[int], object]) -> None:
        """The step that has begun may not fit. `vacate` evicts state of over a given size."""

    def expect_largest(self, size_bytes: int, count: int, *, pages: bool) -> int:
        """It makes no storage larger than this, and `count` of those at once. Returns the bytes set aside."""
        return 0

    def begin_backward(self) -> None:
        pass

    def end_large_requests(self) -> None:
        """The step's large values are gone, so a large fetch needn't leave ranges for them."""

    def let_go(self) -> None:
        """Of all that it has set aside, at the end of a step or after a refusal."""
