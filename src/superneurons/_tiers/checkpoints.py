"""Lets the file that a weight was loaded from serve as its copy, and keeps that file from being lost."""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from torch import UntypedStorage

from superneurons._base.errors import SpillError, spill_error
from superneurons._base.file_mappings import FileMappings, is_as_in_file
from superneurons._tiers.spill_file import DirectFile

_MOST_OPEN_FILES = 256
"""A data set may have thousands of files, and a process gets about a thousand descriptors."""
_WAY_OUT = "Load the model again, from a file that nothing writes while it trains."

Name = str | bytes | os.PathLike[str]

_known: "weakref.WeakValueDictionary[tuple[object, ...], Checkpoint]" = weakref.WeakValueDictionary()
_open: "weakref.WeakSet[Checkpoint]" = weakref.WeakSet()
on_open: list[Callable[[], None]] = []
"""These are called before anything comes to rely on a file."""


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _state(status: os.stat_result) -> tuple[object, ...]:
    return *_identity(status), status.st_size, status.st_mtime_ns


class Checkpoint(DirectFile):
    """This file is only read. Once it is open, deleting or replacing it does no harm."""

    def __init__(self, path: Path, status: os.stat_result) -> None:
        self.path, self.status, self.name = path, status, f"the checkpoint {str(path)!r}"
        self.is_mapped = False
        """It says whether tensors on the CPU still read the file itself, and so would see any change."""

    def open(self) -> bool:
        """Opens it if need be, and returns whether it is still as it was."""
        if self not in _open and len(_open) < _MOST_OPEN_FILES:
            with contextlib.suppress(OSError):
                self._adopt(self.path.open("rb", buffering=0))
                for prepare in on_open:
                    prepare()
                _open.add(self)
        return self in _open and self.is_unchanged()

    def is_unchanged(self) -> bool:
        return _state(os.fstat(self.descriptor)) == _state(self.status)

    def explain(self, attempt: str, cause: OSError) -> SpillError:
        text = f"Couldn't {attempt} {self.name}, which holds paged weights: {cause.strerror or cause}."
        return spill_error(cause.errno, f"{text} {_WAY_OUT}")

    def explain_damage(self) -> SpillError:
        return spill_error(errno.EIO, f"Weights are paged from {self.name}, which has changed. {_WAY_OUT}")


class FileRange(NamedTuple):
    """Says where in a checkpoint some bytes came from. They may have been changed since."""

    file: Checkpoint
    offset: int
    checksums: list[int]


origins: weakref.WeakKeyDictionary[UntypedStorage, FileRange] = weakref.WeakKeyDictionary()


def find_range(address: int, size_bytes: int) -> tuple[Checkpoint, int] | None:
    """Returns the file and the offset that this memory is mapped from, if it has never been written."""
    with contextlib.suppress(OSError):
        # The first page is quick to ask about, and rules out the batches of most loaders.
        if not is_as_in_file(address, 1) or not (mapping := FileMappings().at(address)):
            return None
        if (
            mapping.is_private_data
            and address + size_bytes <= mapping.end
            and is_as_in_file(address, size_bytes)
        ):
            status = (path := Path(os.fsdecode(mapping.path))).stat()
            return _known.setdefault(_state(status), Checkpoint(path, status)), address - mapping.base
    return None


def check_mapped() -> None:
    """Raises if a file has changed under the tensors that are mapped from it."""
    for file in list(_open):
        if file.is_mapped and not file.is_unchanged():
            raise file.explain_damage()


def _path_if_relied_on(name: Name) -> str:
    try:
        status = os.stat(name)
    except (OSError, ValueError):
        return ""
    if not _open or not stat.S_ISREG(status.st_mode) or not os.access(name, os.W_OK):
        return ""
    path, files = os.path.realpath(os.fsdecode(name)), list(_open)
    if any(_identity(file.status) == _identity(status) for file in files):
        return path
    # Other shards of the model may be mapped too, though nothing has had to leave for them yet.
    folders = {str(file.path.parent) for file in files if file.is_mapped}
    return path if os.path.dirname(path) in folders and FileMappings().has_private(os.fsencode(path)) else ""


@contextlib.contextmanager
def replacing(name: Name) -> Iterator[Name]:
    """Yields the name to write to. If weights lie in the file, that is a new one, which then takes its place.

    The weights keep the old file, without a name.
    """
    if not (path := _path_if_relied_on(name)):
        yield name
        return
    try:
        folder = tempfile.TemporaryDirectory(dir=os.path.dirname(path))
    except OSError as error:
        text = f"Weights are paged from {path!r}, and no new file could take its place: {error.strerror}."
        raise spill_error(error.errno, f"{text} Save under another name.") from None
    with folder:
        yield (successor := os.path.join(folder.name, os.path.basename(path)))
        shutil.copymode(path, successor)
        os.replace(successor, path)


def before_opening(name: Name, *, keeps_bytes: bool) -> None:
    """Readies a file that the program is about to write in place."""
    with replacing(name) as successor:
        if successor is not name:
            shutil.copyfile(name, successor) if keeps_bytes else Path(os.fsdecode(successor)).touch()
