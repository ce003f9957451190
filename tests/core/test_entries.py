"""The native core enters Python only for decisions and copies. These count entries, and time nothing."""

import contextlib
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from harness import (
    ALL,
    BOTH,
    OFFLOAD,
    RECOMPUTE,
    ROOMY_CUDA,
    ROOMY_POOL,
    device_of,
    evicting_any_size,
    fixed_speeds,
    memory_of,
    needs_native_core,
    slicing,
    squeezed_run,
)
from programs import WIDTH, batch, mlp
from torch import nn

import superneurons
from superneurons._base import torch_private as private
from superneurons._core.selection import load_core
from superneurons._ops.op import Op
from superneurons._ops.recording import current_settings

pytestmark = needs_native_core
pools = pytest.mark.parametrize("backend", [ROOMY_POOL, ROOMY_CUDA])

PACKAGE = str(Path(superneurons.__file__).parent)
DEPTH, ROWS = 40, 256
LAYER_BYTES = ROWS * WIDTH * 4
OPS = 9 * DEPTH
PER_STEP = 16
"""A step enters for its first save, its first load, its end, the optimizer's hooks and the like."""


@contextlib.contextmanager
def counting(entries):
    """Counts the calls into the package from outside it, or from the core on autograd's behalf."""

    def profile(frame, event, _):
        is_ours = event == "call" and frame.f_code.co_filename.startswith(PACKAGE)
        if is_ours and not any(each.f_code.co_filename.startswith(PACKAGE) for each in _callers(frame)):
            entries[frame.f_code.co_name] += 1

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def _callers(frame):
    while (frame := frame.f_back) and frame.f_code.co_name != "_engine_run_backward":
        yield frame


def last_step(backend, run, forward=lambda model, step: model(batch(ROWS)), steps=5):
    """Trains, and returns the last step's entries. Backward stays on this thread, where they are counted."""
    entries = Counter()
    with torch.device(device_of(backend)):
        layers = ((nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1)) for _ in range(DEPTH))
        model = nn.Sequential(*(nn.Sequential(*each) for each in layers))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
        with torch.autograd.set_multithreading_enabled(False), fixed_speeds(), evicting_any_size(), run:
            for step in range(steps):
                with counting(entries) if step == steps - 1 else contextlib.nullcontext():
                    loss = forward(model, step).square().mean()
                    loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
    return entries


def without_dropout(model, step):
    return model.eval()(batch(ROWS))


@pools
def test_a_step_that_fits(backend):
    entries = last_step(backend, squeezed_run(backend, BOTH, 1 << 30))
    assert 0 < entries.total() <= PER_STEP, entries


@pools
def test_a_step_that_replays(backend):
    run = squeezed_run(backend, RECOMPUTE, DEPTH * LAYER_BYTES * 5 // 4)
    entries = last_step(backend, run, without_dropout)
    assert run.last_step()["recomputed_bytes"] >= DEPTH * LAYER_BYTES / 2
    assert entries.total() <= PER_STEP, entries


@pools
def test_a_step_that_copies_enters_a_few_times_for_each_tensor(backend):
    run = squeezed_run(backend, OFFLOAD, DEPTH * LAYER_BYTES * 7 // 4)
    entries = last_step(backend, run, without_dropout)
    copies = run.last_step()["offloaded_bytes"] / LAYER_BYTES
    assert DEPTH / 5 <= copies <= DEPTH
    assert entries["dispatch"] == 0
    assert entries.total() <= PER_STEP + 5 * copies, entries


@pools
def test_a_step_of_another_size_enters_once_for_each_new_shape(backend):
    run = squeezed_run(backend, RECOMPUTE, DEPTH * LAYER_BYTES * 5 // 4)
    entries = last_step(backend, run, lambda model, step: model.eval()(batch(ROWS - 3 * step)))
    assert run.last_step()["recomputed_bytes"]
    assert 0 < entries.pop("cost_of") <= 6
    assert entries.total() <= PER_STEP, entries


@pools
def test_a_step_that_departs(backend):
    def forward(model, step):
        hidden = model[:2](batch(ROWS))
        return model[2:](hidden.flatten().sin().view_as(hidden) if step == 4 else hidden)

    entries = last_step(backend, squeezed_run(backend, BOTH, 1 << 30), forward)
    assert entries.total() <= PER_STEP + 10, entries


@pools
def test_a_recorded_step_hands_over_only_the_ops_that_have_to_be_timed(backend):
    entries = last_step(backend, squeezed_run(backend, BOTH, 1 << 30), steps=1)
    assert entries["write_down"] > OPS
    assert entries["dispatch"] < OPS / 3


@pools
def test_slicing_hands_over_only_its_own_ops(backend):
    def forward(model, step):
        return model(batch(ROWS)).sum() + (torch.ones(1024, 1) * torch.ones(1024)).sum(-1).sum()

    with slicing(run := squeezed_run(backend, BOTH, 1 << 30), least_bytes=1 << 21, slice_bytes=1 << 18):
        entries = last_step(backend, run, forward)
    assert run.report().sliced_ops >= 5
    assert 0 < entries["dispatch"] <= 4


@pools
def test_paging_and_the_update_in_backward_leave_forward_s_other_ops_alone(backend):
    def forward(model, step):
        hidden = model[:4](batch(ROWS))
        for _ in range(OPS):
            hidden = hidden + 1
        return hidden

    run = squeezed_run(backend, (*ALL, "update"), -4 * WIDTH * WIDTH)
    entries = last_step(backend, run, forward)
    assert run.report().page_written_bytes
    assert 0 < entries["dispatch"] < OPS / 2


def _other_value(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, tuple):
        return (not value[0], *value[1:])
    if isinstance(value, str):
        return {"auto": "cudnn"}.get(value, "ieee")
    if isinstance(value, torch.dtype):
        return torch.float64
    if value is None or type(value) is int:
        return value // 2 if value and value > 1024 else 1 + (value or 0)  # A workspace may be at its most.
    return type(value).Cublaslt


@pools
def test_it_notices_a_change_in_any_setting(backend):
    device = device_of(backend)
    with squeezed_run(backend) as run:
        store, (core, _) = memory_of(run).store, load_core()
        op, square = Op(torch.ops.aten.mm.default), mlp(1).to(device)[0].weight
        for setting in (*private.GENERAL_SETTINGS[device], *private.LIBRARY_SETTINGS[device]):
            before = core.record(store, op, None, (square, square), {}).settings
            try:
                setting.set(_other_value(usual := setting.get()))
            except RuntimeError:
                continue  # This processor or this build of torch has only the one value.
            try:
                recorded = core.record(store, op, None, (square, square), {}).settings
                assert before != recorded == current_settings(device, True), setting.get
            finally:
                setting.set(usual)
