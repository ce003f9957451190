"""Finds torch and CUDA's headers, without importing torch."""

import os
import runpy
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

COMPILER = "g++"
_CUDA_MAJOR = "13"


def why_unavailable() -> str | None:
    """Why the model GPU can't run under this Python, or None if it can."""
    if sys.platform != "linux":
        return "it needs Linux"
    if shutil.which(COMPILER) is None:
        return f"it needs {COMPILER}"
    if not _package_folders("torch"):
        return "torch isn't installed"
    version = runpy.run_path(str(torch_folder() / "version.py"))
    if str(version["cuda"]).partition(".")[0] != _CUDA_MAJOR:
        return f"it needs a CUDA {_CUDA_MAJOR} build of torch, and this is {version['__version__']}"
    if not _header_folders():
        return "it needs CUDA's headers: install nvidia-cuda-runtime with pip, or set CUDA_HOME"
    return None


def torch_folder() -> Path:
    return _package_folders("torch")[0]


def cuda_headers_folder() -> Path:
    return _header_folders()[0]


def _header_folders() -> list[Path]:
    # pip's headers come first, since they match the runtime that torch loads.
    homes = [folder / f"cu{_CUDA_MAJOR}" for folder in _package_folders("nvidia")]
    if cuda_home := os.environ.get("CUDA_HOME"):
        homes.append(Path(cuda_home))
    return [home / "include" for home in homes if (home / "include/cuda_runtime_api.h").exists()]


def _package_folders(name: str) -> list[Path]:
    spec = find_spec(name)
    return [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []
