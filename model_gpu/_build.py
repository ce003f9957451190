"""Compiles the two native libraries on first use, and keeps them in the user's cache."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from model_gpu._installation import COMPILER, cuda_headers_folder, torch_folder

CUDA_LIBRARY_NAME = "libcuda.so.1"
_NVML_LIBRARY_NAME = "libnvidia-ml.so.1"
_PACKAGE = Path(__file__).resolve().parent
_OWN_HEADERS = _PACKAGE / "include"


def cuda_library() -> Path:
    """Answers for CUDA. It has the driver's name, and NVML's, because PyTorch opens those by name."""
    options = ["-O2", f"-Wl,-soname,{CUDA_LIBRARY_NAME}", "-ldl"]
    return _built("cuda", CUDA_LIBRARY_NAME, options, other_names=[_NVML_LIBRARY_NAME])


def twins_library() -> Path:
    """Holds computing mode's kernels. It is built against torch, which takes far longer."""
    torch = torch_folder()
    options = ["-O1", "-isystem", str(torch / "include"), f"-L{torch / 'lib'}"]
    options += ["-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_cuda"]
    return _built("twins", "libtwins.so", options, version=(torch / "version.py").read_bytes())


def _built(
    part: str, name: str, options: list[str], *, version: bytes = b"", other_names: Sequence[str] = ()
) -> Path:
    # Windows lacks this module, and the package must import there to say that it is unavailable.
    import fcntl

    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "superneurons/model-gpu"
    library = cache / f"{part}-{_fingerprint(_PACKAGE / part, version)}" / name
    if library.exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    with (library.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # Another process may have built it while this one waited.
        if not library.exists():
            print(f"Building the model GPU's {name} in {library.parent}", file=sys.stderr)
            unfinished = library.with_name("unfinished")
            _compile(_PACKAGE / part, options, unfinished)
            for link in map(library.with_name, other_names):
                link.unlink(missing_ok=True)
                link.symlink_to(name)
            unfinished.rename(library)
    return library


def _fingerprint(sources: Path, version: bytes) -> str:
    digest = hashlib.sha256(version)
    # This file holds the compiler's options, and the runtime's header holds CUDA's version.
    inputs = [Path(__file__), cuda_headers_folder() / "cuda_runtime_api.h"]
    for path in (*inputs, *sorted(sources.iterdir()), *sorted(_OWN_HEADERS.rglob("*.h"))):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _compile(sources: Path, options: list[str], output: Path) -> None:
    # Reading headers takes most of the time, so all the sources are compiled as one.
    unit = "".join(f'#include "{path}"\n' for path in sorted(sources.glob("*.cpp")))
    command = [COMPILER, "-std=c++20", "-Wall", "-shared", "-fPIC", "-o", str(output), "-x", "c++", "-"]
    command += ["-isystem", str(cuda_headers_folder()), "-idirafter", str(_OWN_HEADERS), *options]
    result = subprocess.run(command, input=unit, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{COMPILER} couldn't build the model GPU from {sources}:\n{result.stderr}")
