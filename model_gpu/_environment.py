"""The environment variables that put a process, and its children, on the model GPU."""

import os
from pathlib import Path

from model_gpu._build import cuda_library, twins_library
from model_gpu._installation import why_unavailable

_PROJECT = Path(__file__).resolve().parents[1]


def environment(computing: bool) -> dict[str, str]:
    """This process's whole environment, changed so that a subprocess runs on the model GPU.

    Builds the libraries if needed.
    """
    if reason := why_unavailable():
        raise RuntimeError(f"The model GPU can't run here: {reason}.")
    library = cuda_library()
    if computing:
        # The subprocess would build it otherwise, with the compiler running against its timeouts.
        twins_library()
    return {
        **os.environ,
        "MODEL_GPU_COMPUTING": str(int(computing)),
        "LD_PRELOAD": _with_first(library, "LD_PRELOAD"),
        "LD_LIBRARY_PATH": _with_first(library.parent, "LD_LIBRARY_PATH"),
        # This package isn't installed, and programs import it to call `prepare_torch`.
        "PYTHONPATH": _with_first(_PROJECT, "PYTHONPATH"),
        # The model has cuBLAS but not cuBLASLt.
        "DISABLE_ADDMM_CUDA_LT": "1",
        # The host's clock is the process's CPU time, which spinning worker threads would inflate.
        "OMP_NUM_THREADS": "1",
    }


def _with_first(path: Path, variable: str) -> str:
    others = [entry for entry in os.environ.get(variable, "").split(":") if entry not in ("", str(path))]
    return ":".join([str(path), *others])
