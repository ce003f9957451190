"""Ops that are registered late, and settings that change between an op and its replay or its slices."""

import contextlib
import ctypes
import importlib
from functools import partial

import numpy as np
import pytest
import torch
from harness import ALL, CUDA, RECOMPUTE, assert_same_bits, device_of, needs_paging, slicing, squeezed_run
from programs import mlp, train
from surroundings import SETTINGS, changed, halve_unseen, new_op_name

from superneurons._ops.recording import RecordedCall, current_settings

_libraries = []
_AN_EXTENSION = np.linalg._umath_linalg


def register_natively(name):
    """Goes straight to the dispatcher, as TORCH_LIBRARY does."""
    _libraries.append(library := torch._C._dispatch_library("FRAGMENT", "late", ""))
    library.define(f"{name}(Tensor(a!) tensor) -> ()")
    library.impl(name, "CompositeExplicitAutograd", halve_unseen)


def as_native_code_calls(name):
    return partial(
        torch._C._dispatch_call_boxed, torch._C._dispatch_find_schema_or_throw(f"late::{name}", "")
    )


def by_custom_op(name):
    schema = "(Tensor(a!) tensor) -> ()"
    return torch.library.custom_op(f"late::{name}", halve_unseen, mutates_args=["tensor"], schema=schema)


def by_a_library(name):
    _libraries.append(library := torch.library.Library("late", "FRAGMENT"))
    library.define(f"{name}(Tensor(a!) tensor) -> ()")
    library.impl(name, halve_unseen, "CPU")
    return as_native_code_calls(name)


def by_load_library(name):
    register_natively(name)
    torch.ops.load_library(_AN_EXTENSION.__file__)
    return as_native_code_calls(name)


def by_ctypes(name):
    register_natively(name)
    ctypes.CDLL(_AN_EXTENSION.__file__)
    return as_native_code_calls(name)


def by_an_import(name):
    register_natively(name)
    importlib.reload(_AN_EXTENSION)
    return as_native_code_calls(name)


def by_a_native_call(name):
    register_natively(name)
    return getattr(torch.ops.late, name)


def gradient_through(halve):
    weight, loss = torch.ones(64, 64, requires_grad=True), 0
    for number in range(4):
        factor = torch.ones(64, 64) + number
        halve(factor)
        loss = loss + (factor * weight).sum() + (weight + number).sin().sum()
    del factor
    loss.sin().backward()
    return weight.grad


@pytest.mark.parametrize(
    "register", [by_custom_op, by_a_library, by_load_library, by_ctypes, by_an_import, by_a_native_call]
)
def test_the_writes_of_an_op_are_seen_as_soon_as_it_is_registered(register):
    def program():
        train(mlp())
        return gradient_through(register(new_op_name()))

    assert assert_same_bits(program, squeezed_run("cpu", RECOMPUTE)).recomputed_ops


def test_an_op_that_is_registered_between_two_entries_is_seen():
    run = squeezed_run("cpu", RECOMPUTE)
    for _ in range(3):
        assert_same_bits(partial(gradient_through, by_a_native_call(new_op_name())), run)
    assert run.report().recomputed_ops


def test_an_op_that_is_defined_anew_is_taken_at_its_new_schema():
    def program():
        for annotation, kernel in (("", lambda tensor: None), ("(a!)", halve_unseen)):
            with torch.library._scoped_library("late", "FRAGMENT") as library:
                library.define(f"{name}(Tensor{annotation} tensor) -> ()")
                library.impl(name, kernel, "CPU")
                gradients = [gradient_through(getattr(torch.ops.late, name)) for _ in range(2)]
        return gradients

    name = new_op_name()
    assert assert_same_bits(program, squeezed_run("cpu", RECOMPUTE)).recomputed_ops


def sensitive(inputs):
    """Each setting that can change a CPU's bits changes those of this."""
    ramp = torch.arange(inputs.numel()).view(inputs.shape) / 7001
    hidden = torch.nn.functional.gelu(inputs).sigmoid() + (inputs * 1e-38) * 1e38
    return hidden + ramp.cos().float()


@pytest.mark.parametrize("backend", ["cpu", CUDA])
@pytest.mark.parametrize("is_changed_first", [True, False], ids=["in forward", "in backward"])
@pytest.mark.parametrize("name", SETTINGS)
def test_a_replay_runs_under_the_settings_of_its_op(name, is_changed_first, backend):
    def program():
        inputs = torch.randn(67, 1499, requires_grad=True)
        with SETTINGS[name]() if is_changed_first else contextlib.nullcontext():
            loss = sensitive(inputs).sin().sin().sum()
        with contextlib.nullcontext() if is_changed_first else SETTINGS[name]():
            before = current_settings(device_of(backend), is_tuned=True)
            loss.backward()
            assert current_settings(device_of(backend), is_tuned=True) == before
        return inputs.grad

    assert assert_same_bits(program, squeezed_run(backend, RECOMPUTE), device_of(backend)).recomputed_ops


@needs_paging
@pytest.mark.parametrize("name", SETTINGS)
def test_slices_run_under_the_settings_of_their_op(name):
    def program():
        with SETTINGS[name]():
            return sensitive(torch.randn(64, 1024))

    with slicing(run := squeezed_run("pool", ALL, 1 << 30), slice_bytes=1 << 16):
        assert assert_same_bits(program, run).sliced_ops


@pytest.mark.cuda
def test_a_gpus_settings_are_put_in_force_and_taken_back():
    usual, backend = current_settings("cuda", is_tuned=True), torch.backends.cuda.preferred_blas_library
    with changed(backend, "cublaslt", backend()), SETTINGS["precision"]():
        other = current_settings("cuda", is_tuned=True)
        with RecordedCall((), {}, settings=usual).restored(None):
            assert current_settings("cuda", is_tuned=True) == usual != other
        assert current_settings("cuda", is_tuned=True) == other
    assert current_settings("cuda", is_tuned=True) == usual
