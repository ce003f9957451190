"""Binds the GPUs' pools. A function that takes a device raises unless its pool is open, except for `stop`."""

from collections.abc import Callable

def open(library: str, device: int, card_bytes: int, reachable_by: int, devices_in_use: int, /) -> bool:
    """Hooks the allocator of `libc10_cuda.so` and readies a pool. The last two are bit masks of devices."""

def start(device: int, make_room: Callable[[int, bool], bool] | None, /) -> None:
    """Serves requests from now on.

    A request that finds no place calls `make_room` with its size, and whether it is for the pool or for
    PyTorch's allocator. That returns whether it got any further. Only one device at a time can have one.
    """

def set_limit(device: int, limit_bytes: int, spare_bytes: int, mapping_bytes: int, /) -> None:
    """Sets the limit, unless the callbacks have ended, as they may have while another thread is in one."""

def pause(device: int, /) -> None:
    """Ends the limit and the callbacks. The pool goes on serving requests."""

def stop(device: int, /) -> None:
    """Hands requests back to PyTorch, unless a limit is on. Memory is unmapped as its blocks are freed."""

def send_requests(destination: int, /) -> None:
    """Sends this thread's requests to the pool (0), to its heap for lasting blocks (1), or to PyTorch (2)."""

def counts(device: int, /) -> tuple[int, int, int, int, int, int, int, int]:
    """Returns the fields of `GpuPoolCounts`."""

def take_rise(device: int, /) -> int:
    """Returns the most that live bytes have risen since the last call, had nothing been evicted meanwhile."""

def contains(device: int, address: int, /) -> bool: ...
def has_place(device: int, size_bytes: int, /) -> bool:
    """Returns whether a request on the current stream would be served without calling back."""

def move(device: int, data_pointer: int, begin: int, end: int, /) -> bool:
    """Moves the block of the `DataPtr` at this address to a hole outside a range, if there is one."""

def idle_bytes(device: int, /) -> int:
    """Returns the size of the mappings that nothing lives in."""

def shrink(device: int, size_bytes: int, is_flush: bool, /) -> None:
    """Waits for the GPU and unmaps this much of those mappings, from the arena's top down."""

def close_gaps(device: int, /) -> bool:
    """Waits for the GPU, maps the arena's idle memory into its gaps, and returns whether there was any."""

def empty_theirs() -> None:
    """Empties the cache of PyTorch's allocator, and leaves the pools as they are."""

def copy_and_exchange(source_data_pointer: int, target_data_pointer: int, size_bytes: int, /) -> None:
    """Waits for the GPU, copies one `DataPtr`'s memory to another's, and exchanges the two."""

def layout(device: int, /) -> bytes:
    """Returns the arena's blocks and holes, each as 64-bit numbers: start, end, and whether it is free."""

def read_log(device: int, /) -> bytes:
    """Returns the arena's blocks since the step began, each as size, address, birth and death.

    A log that has overflowed reads as empty.
    """

def begin_step(device: int, /) -> None:
    """Starts a new log with the blocks that are alive, and drops the advice."""

def advise(device: int, table: bytes, /) -> None:
    """Gives the step's requests their addresses: rows of a size, an address and a zero, sorted by size."""

def pack(blocks: bytearray, /) -> bool:
    """Gives addresses to those rows of a log that lack one, as packing.h says, and sorts all by address."""

def infer_directions() -> bool:
    """Has CUDA tell the direction of PyTorch's copies by their addresses. Returns whether that worked."""
