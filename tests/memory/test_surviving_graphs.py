"""A graph that outlives the `with` gives plain PyTorch's gradients, or raises."""

import contextlib

import pytest
import torch
from harness import CUDA, RECOMPUTE, device_of, differences, observe, squeezed_run
from programs import batch, state_of

from superneurons import BudgetError
from superneurons._memory.writes import Writes

both_devices = pytest.mark.parametrize("backend", ["cpu", CUDA])

EDITS = {
    "one element": lambda tensor: tensor.detach()[200, 3].add_(1),
    "through .data": lambda tensor: tensor.data[17].zero_(),
    "two rows swapped": lambda tensor: tensor.data[:2].copy_(tensor.data[:2].flip(0)),
    "every sign": lambda tensor: tensor.data.neg_(),
    "through its storage": lambda tensor: tensor.untyped_storage()[5000:5004].fill_(0),
}


def _refuse_copies(monkeypatch):
    def refuse(*_):
        raise BudgetError("no room")

    monkeypatch.setattr(Writes, "copy_of", refuse)


@both_devices
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("source", ["a weight", "an input with no room for a copy"])
def test_any_edit_to_a_source_that_was_not_copied_is_an_error(monkeypatch, backend, source, edit):
    _refuse_copies(monkeypatch)
    large, shift = torch.randn(256, 256, device=backend), torch.ones(256, device=backend, requires_grad=True)
    large = torch.nn.Parameter(large) if source == "a weight" else large
    with squeezed_run(backend, RECOMPUTE):
        loss = (large + shift).sin().sum().sin()
    EDITS[edit](large)
    with pytest.raises(RuntimeError, match="modified after leaving the budget"):
        loss.backward()


@both_devices
@pytest.mark.parametrize("edit", EDITS)
def test_an_input_that_was_copied_may_be_edited(backend, edit):
    def program(run):
        inputs, shift = torch.randn(256, 256), torch.ones(256, requires_grad=True)
        with run:
            loss = (inputs + shift).sin().sum().sin()
        EDITS[edit](inputs)
        loss.backward()
        return shift.grad

    _assert_same_bits_with_backward_outside(program, backend)


@both_devices
def test_forward_inside_and_the_rest_outside_works_in_every_step(backend):
    def program(run):
        model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.GELU(), torch.nn.Linear(512, 64))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            with run:
                loss = model(batch()).square().mean()
            loss.backward()
            optimizer.step()
        return state_of(model)

    _assert_same_bits_with_backward_outside(program, backend)


class EditsWhatItSaved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        ctx.save_for_backward(result := values.cumsum(0))
        return result

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].data.mul_(gradient)


def test_a_backward_outside_that_edits_a_source():
    def program(run):
        first, shift = torch.randn(4096, requires_grad=True), torch.ones(4096, requires_grad=True)
        with run:
            hidden = EditsWhatItSaved.apply(first)
            losses = hidden.sum(), (hidden.detach() + shift).sin().sum().sin()
            del hidden
        for loss in losses:
            loss.backward()
        return first.grad, shift.grad

    _assert_same_bits_with_backward_outside(program, "cpu")


def _assert_same_bits_with_backward_outside(program, backend):
    run, device = squeezed_run(backend, RECOMPUTE), device_of(backend)
    expected = observe(lambda: program(contextlib.nullcontext()), device=device)
    assert differences(expected, observe(lambda: program(run), device=device)) == []
    assert run.report().recomputed_ops
