"""Turns the system's errors into `SpillError`s, each with the way out that fits its cause."""

import errno

from superneurons._base.errors import SpillError, spill_error

_UNUSABLE_FOLDER = "Give a folder that exists and is writable, or leave spill_dir out."
_FAILING_DISK = "The disk may be failing or disconnected. Set spill_dir to another disk, or raise the budget."
_WAYS_OUT = {
    errno.ENOSPC: "Free some space there, set spill_dir to another disk, or raise the budget.",
    errno.EDQUOT: "Get under your disk quota, set spill_dir to another disk, or raise the budget.",
    errno.EFBIG: (
        "Raise the limit on a file's size (ulimit -f), set spill_dir to a file system that allows larger "
        "files, or raise the budget."
    ),
    errno.EMFILE: "Close some files, or raise this process's limit on open files (ulimit -n).",
    errno.ENFILE: "Close files in other programs, or raise the system's limit on open files (fs.file-max).",
    errno.ENOMEM: "Free some of the machine's memory, or raise this process's limit on it (ulimit -v).",
    errno.EAGAIN: "No thread could be started for it. Raise this process's limit on threads (ulimit -u).",
    errno.EBADF: "Other code closed or replaced its descriptor. Close only descriptors that you opened.",
    errno.EINVAL: "Its file system may not support direct I/O. Set spill_dir to another disk.",
    **dict.fromkeys((errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG), _UNUSABLE_FOLDER),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), _UNUSABLE_FOLDER),
}


def explain_failure(what_failed: str, cause: OSError) -> SpillError:
    way_out = _WAYS_OUT.get(cause.errno or 0, _FAILING_DISK)
    return spill_error(cause.errno, f"{what_failed}: {cause.strerror or cause}. {way_out}")
