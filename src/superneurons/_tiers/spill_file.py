"""Reads and writes files past the page cache, and makes an unnamed one in a folder that it chooses."""

import contextlib
import errno
import io
import os
import sys
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

import psutil

from superneurons._base.errors import SpillError
from superneurons._tiers.failures import explain_failure

if sys.platform != "win32":
    import fcntl


def is_ram_backed(folder: Path) -> bool:
    real = folder.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    # Of several mounts at one point, the last is on top.
    closest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return closest is not None and closest.fstype in ("tmpfs", "ramfs", "devtmpfs")


def check_folder(folder: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as cause:
        raise explain_failure(f"Can't write to spill_dir {str(folder)!r}", cause) from None


def default_folder() -> Path | None:
    """Returns a writable folder on a real disk. Spilling into RAM would free nothing."""
    for name in (os.environ.get("TMPDIR"), os.environ.get("TEMP"), "/var/tmp", "/tmp", "~/.cache", "~", "."):
        try:
            if name and not is_ram_backed(folder := Path(os.path.expanduser(name)).absolute()):
                check_folder(folder)
                return folder
        except OSError as error:
            # A lack of descriptors is no fault of the folder's, and every other would fail in the same way.
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                continue
            if isinstance(error, SpillError):
                raise
            raise explain_failure("Couldn't look for a folder to spill to", error) from None
    return None


class DirectFile(ABC):
    """Offsets, lengths and buffers must be aligned to pages. Every failure is raised as a `SpillError`."""

    def _adopt(self, file: io.FileIO) -> None:
        self.close = weakref.finalize(self, file.close)
        self._file = file
        self.descriptor = file.fileno()
        self.process = os.getpid()
        self._position_lock = threading.Lock()
        self._is_direct = _bypass_page_cache(self.descriptor)

    @abstractmethod
    def explain(self, attempt: str, cause: OSError) -> SpillError: ...

    @abstractmethod
    def explain_damage(self) -> SpillError:
        """Returns the error for bytes whose checksum doesn't match."""

    def write(self, data: memoryview, offset: int) -> None:
        self._move_all(self._write_some, data, len(data), offset, "write to", "the disk accepted no bytes")

    def read(self, into: memoryview, offset: int, least_bytes: int | None = None) -> None:
        """Fills a buffer. The file may end within it, after `least_bytes`."""
        too_short = "the file is shorter than what was written"
        self._move_all(self._read_some, into, least_bytes or len(into), offset, "read", too_short)

    def _move_all(
        self,
        move: Callable[[memoryview, int], int],
        data: memoryview,
        least_bytes: int,
        offset: int,
        attempt: str,
        if_stuck: str,
    ) -> None:
        done = 0
        try:
            while done < least_bytes:
                if not (count := move(data[done:], offset + done)):
                    raise OSError(errno.EIO, if_stuck)
                done += count
            # The page cache counts against a container's memory limit.
            if not self._is_direct and hasattr(os, "posix_fadvise"):
                os.fdatasync(self.descriptor)
                os.posix_fadvise(self.descriptor, offset, done, os.POSIX_FADV_DONTNEED)
        except OSError as error:
            raise self.explain(attempt, error) from None

    def _write_some(self, data: memoryview, offset: int) -> int:
        if hasattr(os, "pwrite"):
            return os.pwrite(self.descriptor, data, offset)
        with self._position_lock:
            self._file.seek(offset)
            return self._file.write(data)

    def _read_some(self, into: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.descriptor, [into], offset)
        with self._position_lock:
            self._file.seek(offset)
            return self._file.readinto(into) or 0


class SpillFile(DirectFile):
    """This file has no name, so only its owner can open it, and it vanishes however the process ends."""

    def __init__(self, folder: Path, on_write: Callable[[int], None]) -> None:
        self.folder, self._on_write = folder, on_write
        try:
            self._adopt(tempfile.TemporaryFile(dir=folder, buffering=0, prefix="superneurons-"))  # noqa: SIM115
        except OSError as error:
            raise explain_failure(f"Couldn't create a spill file in {str(folder)!r}", error) from None

    def write(self, data: memoryview, offset: int) -> None:
        super().write(data, offset)
        self._on_write(len(data))

    def explain(self, attempt: str, cause: OSError) -> SpillError:
        return explain_failure(f"Couldn't {attempt} the spill file in {str(self.folder)!r}", cause)

    def explain_damage(self) -> SpillError:
        return SpillError(
            f"The spill file in {str(self.folder)!r} is damaged: its checksum doesn't match. "
            "Clear the gradients and run the step again. If it recurs, set spill_dir to another disk."
        )


def _bypass_page_cache(descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        if sys.platform == "linux":
            fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_DIRECT)
            return True
        if sys.platform == "darwin":
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
            return True
    return False
