"""Runs of small ops become segments, and their saved tensors bundles."""

import contextlib
import logging
import random
import sys
from functools import partial

import pytest
import torch
from fresh import MIB, train
from hard_cases import CASES, CPU_ONLY
from harness import (
    ALL,
    BOTH,
    CUDA,
    HAS_PAGING,
    OFFLOAD,
    RECOMPUTE,
    ROOMY_CUDA,
    ROOMY_POOL,
    assert_evicted,
    assert_same_bits,
    bundling,
    device_of,
    differences,
    fixed_speeds,
    needs_native_core,
    needs_pool,
    observe,
    outside,
    page_out,
    settled_at_once,
    squeezed_run,
)
from programs import WIDTH, batch
from programs import train as train_briefly
from random_programs import Program
from torch import nn

from superneurons._step import bundles

pytestmark = [needs_native_core, pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning")]
pools = pytest.mark.parametrize("backend", [pytest.param("pool", marks=needs_pool), CUDA])
roomy_pools = pytest.mark.parametrize("backend", [ROOMY_POOL, ROOMY_CUDA])

STATE_BYTES = 32 * WIDTH * 4


def bundled_bytes(report, action=None):
    rows = (row for row in report._rows if row.op == bundles.SEGMENT.name)
    return sum(row.step_bytes for row in rows if action in (None, row.action))


@pytest.fixture(autouse=True)
def _few_drafts(monkeypatch):
    monkeypatch.setattr("superneurons._plan.planner._SEARCH_OPS", 0)


@pools
def test_random_programs(backend, pytestconfig):
    actions = []
    for seed in range(count := pytestconfig.getoption("programs") // 2):
        choices = random.Random(seed)
        techniques = choices.choice([OFFLOAD, RECOMPUTE, RECOMPUTE, BOTH, ALL if HAS_PAGING else BOTH])
        run = squeezed_run(backend, techniques, choices.choice([0, 40_000]), folds=True)
        leaves = seed % 4 == 3
        expected = observe(
            Program(seed, contextlib.nullcontext if leaves else None), device=device_of(backend)
        )
        with bundling(choices.randrange(8_000, 30_000)), settled_at_once() if seed % 2 else fixed_speeds():
            actual = observe(
                Program(seed, partial(outside, run) if leaves else None), run, device_of(backend)
            )
        assert differences(expected, actual) == [], f"seed {seed}"
        actions += [action for action in BOTH if bundled_bytes(run.report(), action)]
    assert min(map(actions.count, BOTH)) >= count / 5


@pools
@pytest.mark.parametrize("program", CASES, ids=lambda program: program.__name__)
def test_hard_cases(program, backend):
    if backend == "cuda" and program in CPU_ONLY:
        pytest.skip("uses host pointers")
    with bundling(3 * STATE_BYTES), fixed_speeds(link_bytes_per_second=1e6):
        report = assert_same_bits(program, squeezed_run(backend, BOTH, folds=True), device_of(backend))
    assert report.offloaded_bytes or report.recomputed_ops


def unrolled(cell, length=60):
    def forward(inputs):
        state = None
        for each in torch.randn(length() if callable(length) else length, *inputs.shape):
            state = cell(each, state)
        return state[0] if isinstance(state, tuple) else state

    return forward


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(context, potential):
        context.save_for_backward(potential)
        return (potential > 0).float()

    @staticmethod
    def backward(context, gradient):
        (potential,) = context.saved_tensors
        assert (potential.storage_offset(), potential.untyped_storage().nbytes()) == (0, STATE_BYTES)
        return gradient / potential.abs_().add_(1).square_()


class Spiking(nn.Linear):
    def forward(self, inputs, state):
        potential = super().forward(inputs) + (0 if state is None else state * 0.9)
        return nn.functional.dropout(potential.sin() - Spike.apply(potential * 2), 0.1).tanh().cos()


class Divergence(nn.Linear):
    """Differentiates in forward, as a continuous normalizing flow does."""

    def forward(self, inputs, state):
        state = inputs.requires_grad_() if state is None else state
        change = super().forward(state).tanh()
        (slope,) = torch.autograd.grad(change, state, inputs.detach(), create_graph=True)
        return state + 0.1 * change + 0.01 * slope


class Predicting(nn.GRUCell):
    """Has one large tensor in each round, as a language model does."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.head = nn.Linear(WIDTH, 2 * bundles.SMALL_BYTES // (32 * 4))

    def forward(self, inputs, state):
        state = super().forward(inputs, state)
        return state + self.head(state).log_softmax(-1)[:, :WIDTH].tanh()


class Widening(nn.GRUCell):
    """Has large results of small operands, one after the other."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.up, self.down = nn.Linear(WIDTH, 2200), nn.Linear(2200, WIDTH)

    def forward(self, inputs, state):
        for _ in range(3):
            state = super().forward(inputs, state)
        return self.down(self.up(self.down(self.up(state).relu())).relu())


@pools
@pytest.mark.parametrize("techniques", [OFFLOAD, RECOMPUTE], ids="+".join)
@pytest.mark.parametrize("cell", [nn.GRUCell, nn.LSTMCell, Spiking, Divergence, Predicting, Widening])
def test_cells(cell, techniques, backend):
    def program():
        return train_briefly(model := cell(WIDTH, WIDTH), unrolled(model, 36))

    with bundling(20 * STATE_BYTES), fixed_speeds():
        run = squeezed_run(backend, techniques, 40 * STATE_BYTES, folds=True)
        report = assert_same_bits(program, run, device_of(backend))
    assert_evicted(report, techniques)
    assert bundled_bytes(report, *techniques) > 30 * STATE_BYTES


@pools
def test_a_graph_is_differentiated_twice_after_the_budget(backend):
    def program(run=None):
        cell = nn.GRUCell(WIDTH, WIDTH)
        with run or contextlib.nullcontext():
            loss = unrolled(cell)(batch()).square().sum()
        (slope,) = torch.autograd.grad(loss, cell.weight_hh, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [*cell.parameters()])

    with bundling(20 * STATE_BYTES):
        run, device = squeezed_run(backend, RECOMPUTE, folds=True), device_of(backend)
        assert (
            differences(observe(program, device=device), observe(partial(program, run), device=device)) == []
        )
    assert run.report().recomputed_ops > 50


@needs_pool
def test_an_edit_of_a_bundled_tensor_raises_as_in_autograd():
    with bundling(STATE_BYTES), squeezed_run("pool", OFFLOAD, folds=True) as run:
        hidden = (batch().requires_grad_() * 2).sin().exp()
        loss = hidden.sum()
        hidden.add_(1)
        del hidden
        for _ in range(20):
            loss = loss + (batch() * loss).cos().mean()
        with pytest.raises(RuntimeError, match=r"shape \[32, 64\] saved for ExpBackward0 is at version 1"):
            loss.backward()
    assert bundled_bytes(run.report(), "offload")


@roomy_pools
def test_lengths_that_vary_share_a_plan(backend, caplog):
    def program():
        model, lengths = nn.GRUCell(WIDTH, WIDTH), iter([60, 58, *random.Random(0).sample(range(34, 64), 10)])
        return train_briefly(model, unrolled(model, lengths.__next__), steps=12)

    with bundling(20 * STATE_BYTES), fixed_speeds(), caplog.at_level(logging.DEBUG, "superneurons"):
        run = squeezed_run(backend, OFFLOAD, 120 * STATE_BYTES, folds=True)
        report = assert_same_bits(program, run, device_of(backend))
    assert report.planned_steps == 11
    assert bundled_bytes(report, "offload")
    assert sum(message.startswith("A plan for") for message in caplog.messages) <= 2


@roomy_pools
def test_steps_that_all_differ_are_planned_ever_more_rarely(backend, caplog):
    def program():
        model, lengths = Predicting(WIDTH, WIDTH), iter(random.Random(0).choices(range(2, 30), k=24))
        return train_briefly(model, unrolled(model, lengths.__next__), steps=24)

    with fixed_speeds(), caplog.at_level(logging.DEBUG, "superneurons"):
        report = assert_same_bits(program, squeezed_run(backend, OFFLOAD, 2 * MIB), device_of(backend))
    assert report.offloaded_bytes
    assert sum("is recorded" in message for message in caplog.messages) <= 8


def live_bytes_after(program):
    """Returns what the pool holds once a program has run and all has been evicted, beside its result."""
    from superneurons._backends.cpu.pooled import pool_counts

    with bundling(20 * STATE_BYTES), squeezed_run("roomy-pool", BOTH, folds=True) as run:
        before, _result = pool_counts().live_bytes, program()
        page_out(run)
        return pool_counts().live_bytes - before


def with_noise_that_is_never_saved():
    loss, noise = unrolled(nn.GRUCell(WIDTH, WIDTH), 3)(batch()).sum(), batch()
    for _ in range(600):
        noise = 0.9 * noise + batch()
    return loss


def stacked():
    sequence, cell = [batch()] * 30, nn.GRUCell(WIDTH, WIDTH)
    for _ in range(20):
        state = None
        sequence = [state := cell(each, state) for each in sequence]
    return state.sum()


def retained_with_custom_functions():
    hidden = batch().requires_grad_()
    for _ in range(600):
        hidden = KeepsInput.apply(hidden * 0.5)
    (loss := hidden.sum()).backward(retain_graph=True)
    return loss


class KeepsInput(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        context.save_for_backward(inputs)
        return inputs + 1

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0].sign()


@needs_pool
@pytest.mark.parametrize("program", [with_noise_that_is_never_saved, stacked, retained_with_custom_functions])
def test_no_record_keeps_small_tensors_from_leaving(program):
    assert live_bytes_after(program) < 150 * STATE_BYTES


def test_bundles_and_checkpoints_grow_as_the_root_of_the_length():
    def cut(total_bytes):
        sizes = [bundles.bundle_bytes(0, 16 << 10)]
        while sum(sizes) < total_bytes:
            sizes.append(bundles.bundle_bytes(sum(sizes), 16 << 10))
        return sizes

    short, long = cut(1 << 29), cut(1 << 33)
    assert long[-1] == 4 * short[-1]
    assert len(long) < 6 * len(short)


def gru():
    torch.set_num_threads(1)
    model, inputs = nn.GRUCell(64, 64), torch.randn(32, 64)

    def loss(step):
        state = inputs
        for _ in range(2000):
            state = model(inputs, state)
        return state.square().mean()

    return model, loss


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.full_size
@pools
def test_a_long_gru_and_its_budget_holds(backend):
    plain = train(gru, backend, steps=2)
    ample = train(gru, backend, steps=2, size="2GiB")
    assert ample.peak_bytes - ample.held_bytes < 1.2 * plain.step_bytes
    for techniques in (RECOMPUTE, OFFLOAD):
        half = train(gru, backend, steps=2, spare_bytes=plain.step_bytes // 2, techniques=techniques)
        assert half.peak_bytes <= half.report.budget_bytes
        assert half.digest == ample.digest == plain.digest
        assert bundled_bytes(half.report, *techniques) > 50 * MIB
