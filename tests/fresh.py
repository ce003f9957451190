"""Real budgets need a fresh process, whose peak as the kernel or CUDA counts it is that run's alone."""

import contextlib
import functools
import hashlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from commands import Preloaded

import model_gpu
import superneurons

MIB = 1 << 20
_TIMEOUT_SECONDS = 1800


@functools.cache
def _server():
    """Returns one that ends with this process. It has run no op and made no budget."""
    return Preloaded("torch._dynamo", "pytest", "superneurons._budget", PYTHONPATH=os.pathsep.join(sys.path))


def in_fresh_process(function, *args, **kwargs):
    """Returns what the function does, or raises its error. Without a GPU, the imports are done already."""
    if sys.platform != "linux" or torch.cuda.is_available():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            return executor.submit(function, *args, **kwargs).result(_TIMEOUT_SECONDS)
    with tempfile.NamedTemporaryFile() as file:
        path = Path(file.name)
        path.write_bytes(pickle.dumps(functools.partial(function, *args, **kwargs)))
        process = _server().python(__file__, path)
        print(process.stdout, process.stderr)
        result, error = pickle.loads(path.read_bytes())
    if error:
        raise error
    return result


def _answer_call(path):
    """Replaces the call in a file with its result and its error."""
    signal.alarm(_TIMEOUT_SECONDS)
    try:
        answer = pickle.loads(path.read_bytes())(), None
    except Exception as error:
        traceback.print_exc()
        answer = None, error
    path.write_bytes(pickle.dumps(answer))


def kernel_bytes(field):
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def held_bytes(device="cpu"):
    return torch.cuda.memory_reserved() if device == "cuda" else kernel_bytes("VmRSS")


def peak_bytes(device="cpu"):
    return torch.cuda.max_memory_reserved() if device == "cuda" else kernel_bytes("VmHWM")


@dataclass
class Outcome:
    held_bytes: int
    peak_bytes: int
    digest: str
    report: superneurons.Report | None
    step_bytes: int
    """What the first step added."""


def _train(build, backend, steps, spare_bytes, size, options):
    device = "cuda" if backend == "cuda" else "cpu"
    if backend == "no pool":
        sys.modules["superneurons._backends.cpu.pooled"] = None
    torch.use_deterministic_algorithms(True, warn_only=True) if device == "cuda" else None
    model_gpu.prepare_torch()
    warm_math_library()
    torch.manual_seed(0)
    torch.set_default_device(device) if device == "cuda" else None
    model, compute_loss = build()
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
    held = held_bytes(device)
    size = size or (spare_bytes and held + spare_bytes)
    with superneurons.budget(size, device=device, **options) if size else contextlib.nullcontext() as run:
        for step in range(steps):
            compute_loss(step).backward()
            if not step:
                step_bytes = peak_bytes(device) - held
    peak = peak_bytes(device)

    digest = hashlib.sha256()
    gradients = [weight.grad for weight in model.parameters() if weight.requires_grad]
    random_state = torch.cuda.get_rng_state() if device == "cuda" else torch.get_rng_state()
    for tensor in (*gradients, *model.buffers(), random_state):
        digest.update(tensor.cpu().numpy().tobytes())
    return Outcome(held, peak, digest.hexdigest(), run.report() if run else None, step_bytes)


def train(build, backend, *, steps=3, spare_bytes=None, size=None, **options):
    """`build` returns a model and a function from a step's number to its loss. No size, no budget."""
    return in_fresh_process(_train, build, backend, steps, spare_bytes, size, options)


def warm_math_library():
    """MKL's first threaded call of a vector function can round differently from all later ones."""
    for function in (torch.exp, torch.log, torch.sin, torch.cos, torch.tanh, torch.sqrt, torch.erf):
        function(torch.ones(1 << 16))


if __name__ == "__main__":
    _answer_call(Path(sys.argv[1]))
