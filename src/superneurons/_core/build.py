"""Builds the native core for the installed torch on first use, and keeps it in a cache."""

import hashlib
import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import cast

import torch
from filelock import FileLock

from superneurons._base import torch_private as private
from superneurons._base.text import printable
from superneurons._memory.core import Core

SOURCES = Path(__file__).with_name("native")
_TORCH = Path(torch.__file__).parent
_MODULE = "superneurons_core"
_QUICK_FAILURE_SECONDS = 5


class BuildError(Exception):
    """Says why there is no native core, as the end of a sentence."""


def load_native() -> Core:
    if sys.platform != "linux" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise BuildError("it needs Linux, and a Python with the GIL")
    try:
        return _load_library(_find_or_build())
    except ImportError as error:
        raise BuildError(f"{error}. Delete that file to have it built again") from None
    except OSError as error:
        raise BuildError(f"{error}. Set XDG_CACHE_HOME to a folder with room for it") from None


def _load_library(path: Path) -> Core:
    spec = importlib.util.spec_from_file_location(_MODULE, path)
    assert spec
    assert spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return cast(Core, module)


def _find_or_build() -> Path:
    name = f"core-{_digest()}.so"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "superneurons")
    if (cache / name).exists():
        return cache / name
    folder = cache if _can_write(cache) else _temporary_folder()
    # The system releases the lock however its holder ends, and only a whole library gets its name.
    with FileLock(folder / f"{name}.lock"):
        if not (folder / name).exists():
            for stale in folder.glob(f"{name}.*.part"):
                stale.unlink()
            draft = folder / f"{name}.{os.getpid()}.part"
            _compile_unless_it_has_failed(draft, folder / f"{name}.failed")
            draft.replace(folder / name)
    return folder / name


def _digest() -> str:
    """Identifies what a build depends on. The core shares layouts with one exact build of torch."""
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir())]
    facts = (
        torch.__version__,
        torch.version.git_version,
        sysconfig.get_config_var("SOABI"),
        _options(),
        sources,
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _options() -> list[str]:
    return shlex.split(os.environ.get("CXXFLAGS", ""))


def _can_write(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def _temporary_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"superneurons-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    # Whoever can write there could have any code run in this process.
    if (status := folder.lstat()).st_uid != os.getuid() or status.st_mode & 0o022:
        raise BuildError(f"others can write to {folder}. Set XDG_CACHE_HOME to a folder of your own")
    return folder


def _compile_unless_it_has_failed(target: Path, marker: Path) -> None:
    """Spares every later rank and run the wait for a build that fails late."""
    if marker.exists():
        raise BuildError(f"{marker.read_text('utf-8')}. Delete {marker} to try again")
    started = time.monotonic()
    try:
        _compile(target)
    except BuildError as error:
        if time.monotonic() - started > _QUICK_FAILURE_SECONDS:
            marker.write_text(str(error), "utf-8")
        raise


def _compile(target: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    headers = sysconfig.get_path("include")
    remedy = "It needs a C++20 compiler, which CXX can name, and Python's headers"
    command: list[str | Path] = [
        *(*compiler, "-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden", *_options()),
        f"-D_GLIBCXX_USE_CXX11_ABI={private.USES_CXX11_ABI:d}",
        *("-isystem", _TORCH / "include", "-isystem", headers, SOURCES / "module.cpp", "-o", target),
        *("-L", _TORCH / "lib", "-lc10", "-ltorch_cpu", "-ltorch_python"),
    ]
    try:
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as process:
            news = f"building its core for torch {torch.__version__}, once. That takes about a minute."
            print(f"superneurons is {news}", file=sys.stderr, flush=True)
            _, output = process.communicate()
    except OSError as error:
        raise BuildError(f"{compiler[0]} can't be run: {error.strerror}. {remedy}") from None
    if process.returncode:
        lines = [line for line in output.splitlines() if "error" in line] or [f"status {process.returncode}"]
        raise BuildError(f"{compiler[0]} failed with {printable(lines[0][-200:])}. {remedy}")
