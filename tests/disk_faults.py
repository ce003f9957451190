"""Ways to make a real disk fail."""

import contextlib
import os
import resource

from superneurons._run import monitor_of


def spill_path(run):
    return f"/proc/self/fd/{monitor_of(run).tiers[-1]._file.descriptor}"


@contextlib.contextmanager
def files_limited_to(size_bytes):
    """The kernel cuts a write short at this size, and fails the next."""
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


def flip_one_bit(path, offset=9000):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))
        file.flush()
        os.fsync(file.fileno())
