"""Entering, leaving and entering again."""

import gc
import os
import pickle
import re
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import (
    BOTH,
    OFFLOAD,
    RECOMPUTE,
    assert_evicted,
    assert_same_bits,
    device_of,
    differences,
    every_backend,
    every_technique,
    evicting_any_size,
    fixed_speeds,
    memory_of,
    observe,
    squeezed_run,
)
from programs import WIDTH, around, batch, mlp, state_of, train

import superneurons
from superneurons._backends import host_memory


def global_state():
    owners = (torch, torch.Tensor, torch.UntypedStorage, torch.autograd, torch._C, torch._C._autograd)
    owners += (torch.utils.dlpack, torch.autograd.function._SingleLevelFunction)
    return (
        [
            {name: value for name, value in vars(owner).items() if callable(value) or name == "apply"}
            for owner in owners
        ],
        str(torch._C._dispatch_tls_local_include_set()),
        str(torch._C._dispatch_tls_local_exclude_set()),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        threading.enumerate(),
        torch.cuda.is_available() and torch.cuda.get_per_process_memory_fraction(),
    )


@every_backend
@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
@pytest.mark.usefixtures("slow_link")
def test_leaving_restores_everything(backend, error):
    def program():
        train(mlp())
        if error:
            raise error

    observe(lambda: train(mlp()), device=device_of(backend))
    squeezed_run(backend)  # A GPU's pool hooks the sharing of storages for good.
    gc.collect()  # An earlier test's tensors on disk keep some hooks for as long as they live.
    before, run = global_state(), squeezed_run(backend)
    with pytest.raises(error) if error else torch.enable_grad():
        observe(program, run, device_of(backend))
    assert global_state() == before
    assert_evicted(run.report(), BOTH)


def test_the_limit_ends_with_the_block():
    with superneurons.budget(host_memory.resident_bytes() + (64 << 20), device="cpu"):
        pass
    assert torch.ones(64 << 20).sum() > 0


@every_technique
@every_backend
@pytest.mark.usefixtures("slow_link")
def test_a_graph_built_inside_runs_backward_outside_after_its_inputs_change(backend, techniques):
    def program(run):
        model, inputs = mlp(3, lambda: torch.nn.Sequential(torch.nn.GELU(), torch.nn.Dropout())), batch(512)
        with run:
            loss = model((inputs + 1).sin()).sum()
        inputs.zero_()
        model[0].bias.data.add_(1)
        loss.backward()
        return state_of(model)

    run, device = squeezed_run(backend, techniques), device_of(backend)
    expected = observe(lambda: program(torch.enable_grad()), device=device)
    assert differences(expected, observe(lambda: program(run), device=device)) == []
    assert_evicted(run.report(), techniques)


def test_a_write_that_nothing_announces_is_an_error_rather_than_a_wrong_gradient():
    weight = torch.nn.Parameter(torch.randn(256, 256))
    alias = weight.detach().numpy()
    with squeezed_run("cpu", RECOMPUTE):
        loss = (weight + 1).sin().sum().sin()
        np.negative(alias, out=alias)
        with pytest.raises(RuntimeError, match="out of PyTorch's sight"):
            loss.backward()


def test_saving_a_checkpoint_does_not_stop_recomputation(tmp_path):
    model = mlp()
    with squeezed_run("cpu", RECOMPUTE) as run:
        train(model)
        replayed = run.report().recomputed_ops
        torch.save(model.state_dict(), tmp_path / "weights.pt")
        train(model)
        assert run.report().recomputed_ops >= 1.9 * replayed > 0


def test_a_run_entered_once_a_step_keeps_what_it_learned():
    model, run = mlp(6), squeezed_run(room_bytes=40_000)
    for _ in range(4):
        with run:
            train(model, steps=1)
    assert (run.report().steps, run.report().planned_steps) == (4, 3)


def test_budgets_cannot_be_nested():
    with superneurons.budget(device="cpu") as outer:
        for inner in (outer, superneurons.budget(device="cpu")):
            with pytest.raises(RuntimeError, match="can't be nested"), inner:
                pass
        train(mlp())
    assert outer.report().steps == 3


def test_a_budget_below_what_is_held_fails_on_entry():
    with (
        pytest.raises(superneurons.BudgetError, match="already in use") as caught,
        superneurons.budget("20MiB", device="cpu"),
    ):
        pytest.fail("the block ran")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.budget_bytes, copy.needed_bytes) == (20 << 20, caught.value.needed_bytes)
    with superneurons.budget(copy.needed_bytes, device="cpu"):
        pass


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"techniques": ["ofload"]}, "Unknown technique 'ofload'"),
        ({"device": "gpu"}, "not a device"),
        ({"device": "meta"}, "work on 'cpu' and 'cuda'"),
        ({"device": "cuda:99"}, "isn't available"),
        ({"disk_limit": "-1g"}, "disk_limit.*negative"),
        ({"host_limit": 8}, "host_limit.*no unit"),
    ],
)
def test_bad_arguments_name_their_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        superneurons.budget(**options)


def test_hooks_around_the_budget_are_respected_and_reported():
    def program(run):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float), run:
            return train(mlp())

    expected = observe(lambda: program(torch.enable_grad()))
    with pytest.warns(RuntimeWarning, match="Other saved-tensor hooks"):
        assert differences(expected, observe(lambda: program(squeezed_run()))) == []


@every_technique
@pytest.mark.parametrize("edited", ["activation", "view", "weight", "twice differentiated"])
def test_editing_a_saved_tensor_still_raises(techniques, edited):
    model = mlp()
    with evicting_any_size(), squeezed_run("cpu", techniques):
        hidden = model(batch())
        loss = model(hidden.sin()).sum()
        if edited == "twice differentiated":
            loss = torch.autograd.grad(loss, hidden, create_graph=True)[0].sum()
        with torch.no_grad():
            {"view": hidden[3:], "weight": model[2].weight}.get(edited, hidden).add_(1)
        del hidden
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_views_of_one_storage_are_spilled_once():
    inputs = batch().requires_grad_()
    with squeezed_run("cpu", OFFLOAD) as run, torch.enable_grad():
        matrix = inputs + 1
        loss = (matrix @ matrix.T).sum() + (matrix[:20] * matrix[12:]).sum()
        del matrix
        (loss + 1).backward()
    assert run.report().offloaded_bytes == inputs.nbytes


def test_a_chain_of_ten_thousand_layers_is_rebuilt_without_recursion(monkeypatch):
    monkeypatch.setattr("superneurons._step.bundles.STREAK_SAVES", 0)
    run = superneurons.budget(device="cpu", techniques=RECOMPUTE)

    def program():
        first = hidden = torch.randn(16, requires_grad=True)
        for _ in range(10_000):
            hidden = hidden.sin()
        memory_of(run).reclaimer.reclaim(1 << 40)
        hidden.sum().backward()
        return first.grad

    assert assert_same_bits(program, run).recomputed_ops == 10_000


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full_size)])
@pytest.mark.usefixtures("slow_link")
def test_a_partly_compiled_model(backend):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    def program():
        torch.compiler.reset()
        block, counter = mlp(2), torch.zeros(32, WIDTH)

        @torch.compile(backend=counting)
        def compiled(x):
            counter.add_(1)
            x = block(x).sin()
            torch._dynamo.graph_break()
            return F.silu(x).cos()

        return around(lambda x: compiled((x + counter).sin()), block)

    assert_evicted(assert_same_bits(program, squeezed_run()), BOTH)
    assert len(graphs) == 4  # two with us and two without


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("slow_link")
def test_higher_order_operators():
    from torch.nn.attention.flex_attention import flex_attention

    def attend(x):
        heads = x.detach().view(1, 2, 16, WIDTH)
        x = x * flex_attention(heads, heads, heads).reshape(32, WIDTH)
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    assert_evicted(assert_same_bits(lambda: around(attend), squeezed_run()), BOTH)


def spill_file_bytes():
    files = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    return sum(os.stat(file).st_size for file in files if os.path.isfile(file) and not os.stat(file).st_nlink)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@every_technique
@pytest.mark.parametrize("skip_every", [1, 3, 1000], ids=["no backward", "some backwards", "every backward"])
def test_nothing_grows_over_two_hundred_steps_with_the_collector_off(techniques, skip_every):
    model, total, samples = mlp(2, lambda: torch.nn.BatchNorm1d(WIDTH)), torch.zeros(()), []
    gc.collect()
    gc.disable()
    try:
        with fixed_speeds(), squeezed_run("cpu", techniques, room_bytes=50_000) as run:
            for step in range(1, 203):
                loss = model(batch(128)).square().mean()
                total = total + loss.detach()
                if step % skip_every:
                    loss.backward()
                if step in (52, 202):
                    samples.append((len(gc.get_objects()), spill_file_bytes()))
    finally:
        gc.enable()
    (early_objects, early_disk), (objects, disk) = samples
    assert objects <= early_objects + 500  # one step makes about that many
    assert disk <= early_disk + 50_000
    assert skip_every == 1 or run.report().offloaded_bytes or run.report().recomputed_ops


def test_importing_the_package_does_not_import_torch():
    code = "import sys, superneurons, superneurons._plan.planner; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_report_is_readable_and_keeps_text_as_text(tmp_path):
    folder = tmp_path / "odd\x1b[2Jname"
    folder.mkdir()
    with superneurons.budget(
        host_memory.resident_bytes() + (150 << 20), device="cpu", techniques="offload", spill_dir=folder
    ) as run:
        hidden = torch.ones(1 << 20, requires_grad=True)
        for _ in range(60):
            hidden = hidden.sin()
        hidden.sum().backward()
    text = str(run.report())
    assert isinstance(run.report(), superneurons.Report)
    assert "\x1b" not in text
    assert "odd\\x1b[2Jname" in text
    assert re.search(r"sin +\d+ MiB +offload", text)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_traced_function_with_numbers_in_it_runs():
    traced = torch.jit.trace(lambda hidden: (hidden * 2).tanh() + 1, inputs := batch(), check_trace=False)
    with squeezed_run("cpu", BOTH):
        assert torch.equal(traced(inputs), (inputs * 2).tanh() + 1)
