"""Trains in a process of its own, a step at a time, so that peaks are separate and timings interleave."""

import contextlib
import hashlib
import multiprocessing
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Protocol, Self

import torch

from superneurons._backends import host_memory
from superneurons._base.storages import host_bytes
from superneurons._budget import budget
from superneurons._report.report import Report
from superneurons._run import Run


class Trainee(Protocol):
    """Trains a model, a step at a time. Once built, it holds its weights, gradients and optimizer state."""

    model: torch.nn.Module

    def step(self) -> torch.Tensor:
        """Trains for one step and returns the loss."""


@dataclass(frozen=True, slots=True)
class StepResult:
    seconds: float
    loss: float
    peak_bytes: int
    """The kernel or the CUDA allocator gives this peak, for the whole life of the process."""


class _Trainer:
    """Does a contender's work, inside its process."""

    def __init__(self, build: Callable[[], Trainee], device: torch.device) -> None:
        self._device = device
        self._trainee = build()
        self._run: Run | None = None

    def held_bytes(self) -> int:
        is_cuda = self._device.type == "cuda"
        return torch.cuda.memory_reserved(self._device) if is_cuda else host_memory.resident_bytes()

    def enter_budget(self, size_bytes: int, options: dict[str, Any]) -> None:
        self._run = budget(f"{size_bytes}B", device=self._device, **options).__enter__()

    def step(self) -> StepResult:
        started = time.perf_counter()
        loss = self._trainee.step().item()
        seconds = time.perf_counter() - started
        if self._device.type == "cuda":
            return StepResult(seconds, loss, torch.cuda.max_memory_reserved(self._device))
        return StepResult(seconds, loss, host_memory.lifetime_peak_bytes())

    def report(self) -> Report | None:
        return self._run.report() if self._run else None

    def finish(self) -> tuple[str, Report | None]:
        report = self.report()
        if self._run:
            self._run.__exit__(None, None, None)
        model, digest = self._trainee.model, hashlib.sha256()
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        random_state = torch.cuda.get_rng_state() if self._device.type == "cuda" else torch.get_rng_state()
        for tensor in (*model.state_dict().values(), *gradients, random_state):
            copy = tensor.to("cpu", copy=True).untyped_storage()
            digest.update(host_bytes(copy))
        return digest.hexdigest(), report


def _serve(connection: Connection, build: Callable[[], Trainee], device: torch.device) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too, and ends us
    trainer = _Trainer(build, device)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, arguments = connection.recv()
            try:
                reply = method(trainer, *arguments)
            except Exception as error:
                reply = error
            connection.send(reply)


class Contender:
    """Starts a process that builds a trainee, and has it train on request."""

    def __init__(self, build: Callable[[], Trainee], device: torch.device) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, build, device))
        self._process.start()
        theirs.close()
        self.results: list[StepResult] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _call(self, method: Callable[..., object], *arguments: object) -> Any:
        try:
            self._connection.send((method, arguments))
            reply = self._connection.recv()
        except (EOFError, ConnectionError):
            raise ChildProcessError("A training process died. The machine may be out of memory.") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def held_bytes(self) -> int:
        return int(self._call(_Trainer.held_bytes))

    def enter_budget(self, size_bytes: int, **options: Any) -> None:
        self._call(_Trainer.enter_budget, size_bytes, options)

    def step(self) -> StepResult:
        self.results.append(self._call(_Trainer.step))
        return self.results[-1]

    def report(self) -> Any:
        return self._call(_Trainer.report)

    def finish(self) -> tuple[str, Report | None]:
        """Returns a digest of the weights, buffers, gradients and random state, and the budget's report."""
        digest, report = self._call(_Trainer.finish)
        return digest, report
