"""Faults, injected for real where possible. None may train on wrong data, and the run must carry on."""

import contextlib
import errno
import gc
import os
import random
import signal
import stat
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch
from disk_faults import files_limited_to, flip_one_bit, spill_path
from fresh import MIB, in_fresh_process
from harness import (
    BOTH,
    CUDA,
    OFFLOAD,
    assert_evicted,
    device_of,
    differences,
    every_backend,
    every_technique,
    needs_pool,
    observe,
    squeezed_run,
)
from programs import batch, mlp, train

import superneurons
from superneurons._backends import host_memory
from superneurons._tiers import spill_file

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def healthy():
    torch.manual_seed(1)
    return train(mlp(4))


def assert_trains_on_after(fault, run, device="cpu"):
    """The fault happens inside the same `with` as the healthy steps, and then the run is entered again."""
    expected = observe(healthy, device=device)
    assert differences(expected, observe(lambda: (fault(), healthy())[1], run, device)) == []
    assert differences(expected, observe(healthy, run, device)) == []


def unnamed_files(process="self"):
    files = [f"/proc/{process}/fd/{name}" for name in os.listdir(f"/proc/{process}/fd")]
    return [file for file in files if os.path.isfile(file) and not os.stat(file).st_nlink]


def _long_chain_gradient():
    torch.manual_seed(0)
    first = hidden = torch.randn(MIB, requires_grad=True)
    for _ in range(60):
        hidden = hidden.sin()
    hidden.sum().backward()
    return first.grad.sum().item()


def _with_a_full_disk(techniques, folder):
    expected = _long_chain_gradient()
    host_memory.trim_heap()
    size = host_memory.resident_bytes() + 130 * MIB
    with superneurons.budget(size, device="cpu", techniques=techniques, spill_dir=folder) as run:
        try:
            with contextlib.nullcontext() if folder else files_limited_to(22 * MIB):
                outcome = _long_chain_gradient() == expected
        except superneurons.SpillError as error:
            outcome = error.errno
        if folder:
            (folder / "filler").unlink()
        return outcome, _long_chain_gradient() == expected, run.report()


@pytest.mark.parametrize(("techniques", "expected"), [(OFFLOAD, errno.EFBIG), (BOTH, True)])
def test_a_write_cut_short_falls_back_or_raises(techniques, expected):
    outcome, recovered, report = in_fresh_process(_with_a_full_disk, techniques, None)
    assert (outcome, recovered) == (expected, True)
    assert report.recomputed_ops if "recompute" in techniques else report.offloaded_bytes


@pytest.fixture
def small_file_system(tmp_path):
    command = ["mount", "-t", "tmpfs", "-o", "size=256m", "tmpfs", tmp_path]
    if os.geteuid() or subprocess.run(command, capture_output=True, check=False).returncode:
        pytest.skip("can't mount a file system")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def _with_a_disk_that_fills_up(folder):
    original = superneurons.budget

    def budget_then_fill(*args, **kwargs):
        run = original(*args, **kwargs)
        with (folder / "filler").open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, 240 * MIB)
        return run

    superneurons.budget = budget_then_fill
    return _with_a_full_disk(OFFLOAD, folder)


def test_a_full_disk_raises_and_then_recovers(small_file_system):
    outcome, recovered, report = in_fresh_process(_with_a_disk_that_fills_up, small_file_system)
    assert (outcome, recovered) == (errno.ENOSPC, True)
    assert "is in RAM" in str(report)


def _survivors_of_a_refusal():
    gc.disable()
    references = []
    with superneurons.budget(host_memory.resident_bytes() + 100 * MIB, device="cpu", techniques=[]):
        try:
            (lambda tensor: references.append(weakref.ref(tensor)) or tensor.repeat(1 << 20))(
                torch.ones(1024)
            )
        except superneurons.BudgetError:
            references.append(lambda: None)
        return [reference() for reference in references]


def test_a_refusal_that_is_caught_holds_none_of_its_tensors():
    assert in_fresh_process(_survivors_of_a_refusal) == [None, None]


def test_a_read_only_folder_is_refused_at_once(small_file_system):
    subprocess.run(["mount", "-o", "remount,ro", small_file_system], check=True)
    with pytest.raises(superneurons.SpillError, match="Read-only"):
        superneurons.budget(spill_dir=small_file_system)


@pytest.mark.parametrize("name", ["missing", "a-file", "/proc"])
def test_an_unusable_folder_is_refused_at_once(tmp_path, name):
    (tmp_path / "a-file").touch()
    with pytest.raises(superneurons.SpillError, match="Can't write to spill_dir") as caught:
        superneurons.budget(spill_dir=tmp_path / name)
    assert isinstance(caught.value, OSError)


def test_the_default_folder_is_never_in_ram(monkeypatch):
    if not spill_file.is_ram_backed(Path("/dev/shm")):
        pytest.skip("no RAM-backed folder to offer")
    monkeypatch.setenv("TMPDIR", "/dev/shm")
    assert not spill_file.is_ram_backed(spill_file.default_folder())


def test_short_reads_and_writes_are_continued(monkeypatch):
    write, read = os.pwrite, os.preadv
    monkeypatch.setattr(os, "pwrite", lambda file, data, offset: write(file, data[:4096], offset))
    monkeypatch.setattr(os, "preadv", lambda file, into, offset: read(file, [into[0][:4096]], offset))
    run = squeezed_run("cpu", OFFLOAD)
    assert_trains_on_after(lambda: None, run)
    assert_evicted(run.report(), OFFLOAD)


def make_unreadable(path):
    """Swaps the descriptor for a write-only one to the same file."""
    write_only = os.open(path, os.O_WRONLY)
    os.dup2(write_only, int(Path(path).name))
    os.close(write_only)


@pytest.mark.parametrize("backend", ["cpu", CUDA])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (flip_one_bit, "checksum"),
        (lambda path: os.truncate(path, 0), "shorter|checksum"),
        (make_unreadable, "Couldn't read"),
    ],
)
def test_a_damaged_spill_file_raises_and_never_trains(backend, damage, cause):
    run = squeezed_run(backend, OFFLOAD, host_limit=0)

    def fault():
        model = mlp(4)
        loss = model(batch()).sum().sin()
        descriptor = int(Path(spill_path(run)).name)
        intact = os.dup(descriptor)
        damage(spill_path(run))
        with pytest.raises(superneurons.SpillError, match=cause):
            loss.backward()
        assert model[0].weight.grad is None
        os.dup2(intact, descriptor)
        os.close(intact)

    assert_trains_on_after(fault, run, device_of(backend))


def test_spill_files_are_private_unnamed_and_within_their_limit():
    with squeezed_run("cpu", OFFLOAD, disk_limit=20_000) as run:
        train(mlp(6))
        status = os.stat(spill_path(run))
    assert (stat.S_IMODE(status.st_mode), status.st_nlink) == (0o600, 0)
    assert 0 < status.st_size <= 20_000


@every_technique
@every_backend
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_errors_in_forward_and_backward(backend, techniques, error):
    def fail(*_):
        raise error

    def fault():
        model = mlp(4)
        with model[5].register_forward_hook(fail), pytest.raises(error):
            model(batch())
        with model[2].weight.register_hook(fail), pytest.raises(error):
            model(batch()).sum().backward()

    assert_trains_on_after(fault, squeezed_run(backend, techniques, room_bytes=20_000), device_of(backend))


def test_ctrl_c_during_a_copy(monkeypatch):
    def fault():
        for name, original in (("pwrite", os.pwrite), ("preadv", os.preadv)):

            def interrupting(*args, original=original):
                monkeypatch.undo()
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(0.05)
                return original(*args)

            monkeypatch.setattr(os, name, interrupting)
            with pytest.raises(KeyboardInterrupt):
                healthy()

    assert_trains_on_after(fault, squeezed_run("cpu", OFFLOAD))


def _interrupt_at_random_moments(backend, count):
    """A real signal lands anywhere: in a kernel, in the pool's callback, in our bookkeeping."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    moments, lost = random.Random(0), []

    def fault():
        for _ in range(count):
            try:
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(0.0001, 0.02))
                for _ in range(500):
                    mlp(4, torch.nn.Dropout)(batch()).sin().sum().backward()
            except KeyboardInterrupt:
                torch.set_grad_enabled(True)  # PyTorch's own context managers can be cut short too
            else:
                lost.append(None)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)  # or a failure here would interrupt pytest

    assert_trains_on_after(fault, squeezed_run(backend, room_bytes=20_000))
    assert len(lost) <= 3  # Python drops one that lands in a finalizer


@pytest.mark.parametrize("backend", ["cpu", pytest.param("pool", marks=needs_pool)])
def test_ctrl_c_at_random_moments(backend):
    in_fresh_process(_interrupt_at_random_moments, backend, 150)


def test_kill_leaves_no_spill_file(tmp_path):
    code = """
import sys, psutil, torch, superneurons
size = psutil.Process().memory_info().rss + (120 << 20)
with superneurons.budget(size, device="cpu", techniques=["offload"], spill_dir=sys.argv[1]) as run:
    hidden = torch.ones(1 << 20, requires_grad=True)
    for _ in range(60):
        hidden = hidden.sin()
    print(run.report().offloaded_bytes, flush=True)
    input()
"""
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], stdin=-1, stdout=-1) as process:
        assert int(process.stdout.readline()) > 0
        assert any(os.readlink(file).startswith(str(tmp_path)) for file in unnamed_files(process.pid))
        process.kill()
    assert list(tmp_path.iterdir()) == []


class Hungry(torch.utils.data.Dataset):
    def __len__(self):
        return 2  # Each worker gets one.

    def __getitem__(self, index):
        weight = torch.ones(8 * MIB, requires_grad=True)
        weight.sin().sin().sum().backward()
        return weight.grad[index]


def _fork_while_copies_are_pending():
    def program():
        first = hidden = torch.randn(MIB, requires_grad=True)
        loaded = []
        for layer in range(60):
            hidden = hidden.sin()
            if layer == 40:
                loader = torch.utils.data.DataLoader(
                    Hungry(), num_workers=2, multiprocessing_context="fork", timeout=60
                )
                loaded += loader
        hidden.sum().backward()
        return first.grad, loaded

    expected = observe(lambda: [program() for _ in range(3)])
    host_memory.trim_heap()
    run = superneurons.budget(host_memory.resident_bytes() + 130 * MIB, device="cpu", techniques=OFFLOAD)
    assert differences(expected, observe(lambda: [program() for _ in range(3)], run)) == []
    return run.report()


def test_loader_workers_fork_while_copies_are_pending():
    report = in_fresh_process(_fork_while_copies_are_pending)
    assert report.offloaded_bytes
    assert report.planned_steps


def _fork_and_leave_the_block_in_both():
    torch.set_num_threads(1)
    child = -1
    try:
        with squeezed_run("cpu", OFFLOAD):
            loss = mlp()(batch()).sum().sin()
            if not (child := os.fork()):
                with pytest.raises(superneurons.SpillError, match="parent process"):
                    loss.backward()
        if not child:
            with superneurons.budget(device="cpu"):
                healthy()
            os._exit(0)
    finally:
        if not child:
            os._exit(1)
    loss.backward()
    return os.waitpid(child, 0)[1]


def test_a_forked_child_is_free_of_the_budget_and_never_reads_its_parents_spills():
    assert in_fresh_process(_fork_and_leave_the_block_in_both) == 0


@every_technique
@every_backend
@pytest.mark.usefixtures("slow_link")
def test_other_threads_allocate_train_and_run_our_backward(backend, techniques):
    stop = threading.Event()

    def busy():
        while not stop.is_set():
            torch.ones(64, 64, requires_grad=True).sin().sum().backward()

    def program():
        model = mlp(4)
        for _ in range(3):
            backward = threading.Thread(target=model(batch()).square().sum().backward)
            backward.start()
            backward.join()
        return [weight.grad for weight in model.parameters()]

    run, device = squeezed_run(backend, techniques), device_of(backend)
    expected = observe(program, device=device)
    neighbor = threading.Thread(target=busy)
    neighbor.start()
    try:
        assert differences(expected, observe(program, run, device)) == []
    finally:
        stop.set()
        neighbor.join()
    assert_evicted(run.report(), techniques)


@needs_pool
def test_the_same_run_trains_on_after_a_budget_error():
    def fault():
        with pytest.raises(superneurons.BudgetError):
            mlp()(batch()).repeat(4096, 16)

    healthy()
    assert_trains_on_after(fault, superneurons.budget(host_memory.resident_bytes() + 100 * MIB, device="cpu"))


def test_thrashing_is_stopped(monkeypatch):
    monkeypatch.setattr("superneurons._step.steps._PATIENCE_SECONDS", 0)
    monkeypatch.setattr("superneurons._step.steps.MAX_REPLAYS_PER_OP", 2)
    with pytest.raises(superneurons.BudgetError, match="has replayed") as caught:
        observe(lambda: train(mlp(30)), squeezed_run("cpu", ["recompute"]))
    assert caught.value.needed_bytes > caught.value.budget_bytes
