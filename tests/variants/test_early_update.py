"""The update in backward keeps the bits, stays off where it couldn't, and raises if a loop then changes."""

import contextlib
import copy
import io
import os
import pickle
import select
import signal
import warnings
from functools import partial

import pytest
import torch
from gpu_budgets import on_another_thread
from harness import BOTH, CUDA, assert_same_bits, device_of, differences, observe, squeezed_run
from programs import batch, mlp
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:.*partly applied")

UPDATE = (*BOTH, "update")
OPTIMIZERS = {
    "SGD": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9),
    "foreach AdamW": lambda weights: torch.optim.AdamW(weights, foreach=True),
    "fused AdamW": lambda weights: torch.optim.AdamW(weights, fused=True),
    "Adafactor": torch.optim.Adafactor,
}


def _loop(early, between=lambda model, optimizer: None, first_change=0, make_optimizer=OPTIMIZERS["SGD"]):
    """`early` gets, for each step, whether backward changed a weight."""

    def program():
        model = mlp(6)
        model[4].weight = model[0].weight
        optimizer = make_optimizer([{"params": model[:6].parameters()}, {"params": model[6:].parameters()}])
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        early.clear()
        for step in range(8):
            before = model[0].weight.clone()
            model(batch()).square().mean().backward()
            if step >= first_change:
                between(model, optimizer)
            early.append(model[0].weight.grad.stride() == (0, 0))
            optimizer.step()
            assert not torch.equal(before, model[0].weight)
            scheduler.step()
            optimizer.zero_grad()
        return model.state_dict(), optimizer.state_dict()["state"]

    return program


@pytest.mark.parametrize("backend", ["cpu", CUDA])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_bits_are_the_same_and_no_gradient_outlasts_backward(backend, name):
    early = []
    run = squeezed_run(backend, UPDATE, 20_000)
    report = assert_same_bits(_loop(early, make_optimizer=OPTIMIZERS[name]), run, device_of(backend))
    assert early == [False] * 2 + [True] * 6
    assert not any("update in backward" in note for note in report.notes)


def _swap_tensors(model, optimizer):
    other = nn.Parameter(torch.randn(64))
    other.grad = torch.ones(64)
    torch.utils.swap_tensors(model[2].bias, other)


def _exchange_groups(model, optimizer):
    first, second = (group["params"] for group in optimizer.param_groups)
    first[0], second[0] = second[0], first[0]


CHANGES = {
    "clipped": lambda model, optimizer: nn.utils.clip_grad_norm_(model.parameters(), 0.01),
    "accumulated": lambda model, optimizer: model(batch()).sum().backward(),
    "weight is used": lambda model, optimizer: model[0].weight.norm(),
    "settings change": lambda model, optimizer: optimizer.param_groups[0].update(lr=torch.rand(()).item()),
    "removed": lambda model, optimizer: setattr(model[2].weight, "grad", None),
    "state is used": lambda model, optimizer: [
        each["momentum_buffer"].mul_(2) for each in optimizer.state.values()
    ],
    "outside any op": lambda model, optimizer: model[0].weight.grad.untyped_storage().data_ptr(),
}
REASONS = {name: "weight is used" if name == "accumulated" else name for name in CHANGES}
for _name, _reason, _change in [
    ("new data", "replaced", lambda model, _: setattr(model[2].bias, "data", torch.randn(64))),
    (
        "other strides",
        "replaced",
        lambda model, _: setattr(model[2].weight, "data", model[2].weight.data.t()),
    ),
    ("set_", "weight is used", torch.no_grad()(lambda model, _: model[2].bias.set_(torch.randn(64)))),
    ("swap_tensors", "replaced", _swap_tensors),
    ("exchanged groups", "settings change", _exchange_groups),
    ("loaded weights", "weight is used", lambda model, _: model.load_state_dict(mlp(6).state_dict())),
    ("saved weights", "weight is used", lambda model, _: torch.save(model.state_dict(), io.BytesIO())),
    ("saved state", "state is used", lambda _, optimizer: optimizer.state_dict()),
    ("tolist", "weight is used", lambda model, _: model[2].bias.tolist()),
    ("thread", "written", lambda model, _: on_another_thread(model[2].bias.detach().mul_, 2)),
]:
    CHANGES[_name], REASONS[_name] = _change, _reason
CHANGES_AND_REASONS = pytest.mark.parametrize(("name", "reason"), REASONS.items())


@CHANGES_AND_REASONS
def test_it_stays_off_and_the_report_says_why(name, reason):
    early = []
    report = assert_same_bits(_loop(early, CHANGES[name]), squeezed_run("cpu", UPDATE, 20_000))
    assert not any(early)
    assert any("The update in backward is off" in note and reason in note for note in report.notes)


@CHANGES_AND_REASONS
def test_a_loop_that_changes_later_gets_an_error(name, reason):
    with pytest.raises(RuntimeError, match=f"updated during backward.*{reason}"):
        observe(_loop([], CHANGES[name], first_change=5), squeezed_run("cpu", UPDATE, 20_000))


def test_a_skipped_step_gets_an_error():
    def skip_once(model, optimizer):
        optimizer.zero_grad()
        model(batch())

    with pytest.raises(RuntimeError, match="updated during backward"):
        observe(_loop([], skip_once, first_change=5), squeezed_run("cpu", UPDATE, 20_000))


def test_a_last_backward_pass_without_a_step_gets_an_error():
    def program():
        model = mlp(6)
        optimizer = OPTIMIZERS["SGD"](model.parameters())
        for _ in range(4):
            optimizer.step()
            optimizer.zero_grad()
            model(batch()).sum().backward()

    with pytest.raises(RuntimeError, match="isn't followed by the optimizer's step"):
        observe(program, squeezed_run("cpu", UPDATE, 20_000))


def test_it_is_not_used_by_default_nor_by_a_step_that_fits():
    early = []
    for run in (squeezed_run("cpu", BOTH, 20_000), squeezed_run("cpu", UPDATE, 1 << 30)):
        observe(_loop(early), run)
        assert not any(early)


def test_it_goes_on_when_the_budget_is_entered_for_each_step():
    run, early = squeezed_run("cpu", UPDATE, 20_000), []

    def program(scope):
        torch.manual_seed(0)
        model = mlp(6)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(5):
            with scope:
                model(batch()).sum().backward()
                early.append(model[0].weight.grad.stride() == (0, 0))
                optimizer.step()
            optimizer.zero_grad()
        return torch.nn.utils.parameters_to_vector(model.parameters())

    assert torch.equal(program(torch.enable_grad()), program(run))
    assert early[-1]


def _trained(device="cpu", make_optimizer=torch.optim.AdamW):
    """Takes the steps after which the update is in backward."""
    model = mlp(3).to(device)
    optimizer = make_optimizer(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        _loss(model).backward()
        optimizer.step()
    return model, optimizer


def _loss(model):
    return model(batch().to(model[0].weight.device)).square().mean()


def _update_run(backend="cpu"):
    return squeezed_run(backend, UPDATE, 10_000)


@pytest.fixture
def one_weight_at_a_time(monkeypatch):
    monkeypatch.setattr("superneurons._variants.early_update.group_bytes", lambda *_: 1)


READS = {
    "norm": lambda model, _: model[0].weight.grad.norm(),
    "_grad": lambda model, _: model[0].weight._grad.sum(),
    "data": lambda model, _: model[0].weight.grad.data,
    "new data": lambda model, _: setattr(model[0].bias.grad, "data", torch.ones(64)),
    "tolist": lambda model, _: model[0].weight.grad.tolist(),
    "numpy": lambda model, _: model[0].weight.grad.numpy(),
    "address": lambda model, _: model[0].weight.grad.data_ptr(),
    "dlpack": lambda model, _: torch.from_dlpack(model[0].weight.grad),
    "deepcopy": lambda model, _: copy.deepcopy(model[0].weight.grad),
    "pickle": lambda model, _: pickle.dumps(model[0].weight.grad),
    "clip": lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1),
    "zero in place": lambda _, optimizer: optimizer.zero_grad(set_to_none=False),
    "second step": lambda _, optimizer: optimizer.step(),
    "other optimizer": lambda model, _: torch.optim.SGD(model.parameters(), 0.1, foreach=True).step(),
    "accumulate": lambda model, _: _loss(model).backward(),
}


@pytest.mark.parametrize("backend", ["cpu", CUDA])
@pytest.mark.parametrize("place", ["inside", "another thread", "outside"])
def test_a_freed_gradient_raises_by_every_route(backend, place):
    def read_all(model, optimizer):
        for read in READS.values():
            with pytest.raises(RuntimeError, match="updated during backward, which freed"):
                on_another_thread(read, model, optimizer) if "thread" in place else read(model, optimizer)

    def program():
        trained = _trained(device_of(backend))
        if place != "outside":
            read_all(*trained)
        return trained

    (model, optimizer), *_ = observe(program, _update_run(backend))
    read_all(model, optimizer)
    assert "freed" in repr(model[0].weight.grad)
    optimizer.zero_grad()
    _loss(model).backward()
    assert model[0].weight.grad.any()


def test_a_tensor_that_takes_a_freed_gradient_as_its_data_raises():
    (model, _), *_ = observe(_trained, _update_run())
    other = torch.ones(64)
    other.data = model[0].bias.grad
    with pytest.raises(RuntimeError):
        other.sum()


def test_the_optimizer_and_the_gradients_look_whole_while_weights_are_updated(monkeypatch):
    """Another thread or a signal's handler may look at any moment."""
    seen, kernel = [], torch.optim._functional.sgd

    def program():
        model, optimizer = _trained(make_optimizer=OPTIMIZERS["SGD"])

        def look(weights, *args, **kwargs):
            gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
            seen.append((len(weights), len(optimizer.param_groups[0]["params"]), len(gradients)))
            kernel(weights, *args, **kwargs)

        monkeypatch.setitem(kernel.__globals__, "sgd", look)
        optimizer.zero_grad()
        _loss(model).backward()
        optimizer.step()

    observe(program, _update_run())
    assert seen == [(6, 6, 6), (0, 6, 6)]


@pytest.mark.parametrize("scale", [torch.Tensor.mul_, partial(on_another_thread, torch.Tensor.mul_)])
def test_a_gradient_that_a_hook_kept_cannot_be_scaled_after_its_update(scale):
    def program():
        model, kept = mlp(3), []
        model[0].weight.register_post_accumulate_grad_hook(lambda weight: kept.append(weight.grad))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(4):
            optimizer.zero_grad()
            _loss(model).backward()
            if step == 3:
                scale(kept[-1], 0.5)
            optimizer.step()

    with pytest.raises(RuntimeError, match=r"updated during backward.*gradient"):
        observe(program, _update_run())


def test_a_step_under_another_autocast_than_backward_keeps_the_bits():
    def program():
        model = mlp(3)
        optimizer = torch.optim.Adafactor(model.parameters())
        for _ in range(4):
            optimizer.zero_grad()
            _loss(model).backward()
            with torch.autocast("cpu"):
                optimizer.step()
        return model.state_dict()

    assert any("settings change" in note for note in assert_same_bits(program, _update_run()).notes)


def test_weights_that_share_memory_keep_the_bits():
    def program():
        model = mlp(3)
        model[4].bias.data = model[0].bias.data
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(4):
            optimizer.zero_grad()
            _loss(model).backward()
            optimizer.step()
        return model.state_dict()

    assert any("share their memory" in note for note in assert_same_bits(program, _update_run()).notes)


class _Subclass(nn.Parameter):
    pass


def _with_gaps(model, optimizer):
    model[2].bias.data = torch.randn(128)[::2]


def _with_transposed_state(model, optimizer):
    if state := optimizer.state.get(model[2].weight):
        state["exp_avg"] = state["exp_avg"].t().contiguous().t()


def _with_a_subclass(model, optimizer):
    model[2].bias.__class__ = _Subclass


def _with_a_frozen_weight_with_gaps(model, optimizer):
    _with_gaps(model, optimizer)
    model[2].bias.requires_grad_(False).grad = torch.ones(64)


def _odd_loop(make_odd, first_step, **options):
    def program():
        model = mlp(3)
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        for step in range(5):
            optimizer.zero_grad()
            if step >= first_step:
                make_odd(model, optimizer)
            _loss(model).backward()
            optimizer.step()
        return model.state_dict(), model[0].weight.grad.stride() == (0, 0)

    return program


@pytest.mark.cuda
@pytest.mark.usefixtures("one_weight_at_a_time")
@pytest.mark.parametrize(
    "make_odd", [_with_gaps, _with_transposed_state, _with_a_subclass, _with_a_frozen_weight_with_gaps]
)
def test_no_part_is_updated_by_other_foreach_kernels_than_the_whole_would_be(make_odd):
    report = assert_same_bits(_odd_loop(make_odd, 0), _update_run("cuda"), "cuda")
    assert any("foreach kernels" in note for note in report.notes)
    with pytest.raises(RuntimeError, match=r"updated during backward.*foreach kernels"):
        observe(_odd_loop(make_odd, 4), _update_run("cuda"), "cuda")


@pytest.mark.parametrize(
    ("backend", "foreach"), [("cpu", True), pytest.param("cuda", False, marks=CUDA.marks)]
)
def test_an_odd_layout_is_no_hindrance_where_there_is_only_one_kernel(backend, foreach):
    program, device = _odd_loop(_with_gaps, 0, foreach=foreach), device_of(backend)
    expected, _ = observe(program, device=device)[0]
    weights, is_early = observe(program, _update_run(backend), device)[0]
    assert differences(expected, weights) == []
    assert is_early


def _fail(error, *_):
    raise error


def _failing_backward(model, depth, failure):
    """Calls `failure` once the layers from `depth` on have their gradients."""
    hidden = model[:depth](batch().to(model[0].weight.device))
    hidden.register_hook(lambda gradient: failure())
    model[depth:](hidden).square().mean().backward()


@pytest.mark.usefixtures("one_weight_at_a_time")
@pytest.mark.parametrize("later_steps", [0, 2])
def test_a_batch_that_is_skipped_halfway_gets_an_error_even_if_the_loop_swallows_errors(later_steps):
    swallowed = []

    def program():
        model, optimizer = _trained()
        for _ in range(1 + later_steps):
            optimizer.zero_grad()
            try:
                _failing_backward(model, 2, lambda: None if swallowed else _fail(ValueError))
                optimizer.step()
            except (ValueError, RuntimeError) as error:
                swallowed.append(type(error))

    with pytest.raises(RuntimeError, match="updated during backward"):
        observe(program, _update_run())
    assert swallowed == [ValueError] + [RuntimeError] * later_steps


@pytest.mark.usefixtures("one_weight_at_a_time")
@pytest.mark.parametrize(("depth", "is_skipped"), [(6, True), (2, False)])
def test_an_error_in_backward_keeps_the_bits_if_nothing_was_updated_or_the_step_follows(depth, is_skipped):
    def program():
        model, optimizer = _trained()
        optimizer.zero_grad()
        with pytest.raises(KeyError):
            _failing_backward(model, depth, partial(_fail, KeyError))
        if not is_skipped:
            optimizer.step()
        optimizer.zero_grad()
        _loss(model).backward()
        optimizer.step()
        early.append(model[0].weight.grad.stride() == (0, 0))
        return model.state_dict()

    early = []
    assert_same_bits(program, _update_run())
    assert early == [False, True]


@contextlib.contextmanager
def _handling(number, handler):
    earlier = signal.signal(number, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(number, earlier)


def _save(model, optimizer, path):
    copies = {name: tensor.cpu().clone() for name, tensor in model.state_dict().items()}
    torch.save([model.state_dict(), copies, optimizer.state_dict()], path)


def _assert_loads(path):
    weights, copies, state = torch.load(path)
    assert differences(dict(weights), copies) == []
    model = mlp(3)
    model.load_state_dict(weights)
    torch.optim.AdamW(model.parameters()).load_state_dict(state)
    assert len(state["state"]) == 6


def _interrupted_backward(model, moment, number):
    interrupt = partial(signal.raise_signal, number)
    _failing_backward(model, 2, interrupt if moment == "in backward" else lambda: None)
    if moment == "before the step":
        interrupt()


MOMENTS = pytest.mark.parametrize(
    ("backend", "moment"),
    [
        ("cpu", "in backward"),
        ("cpu", "before the step"),
        pytest.param("cuda", "before the step", marks=CUDA.marks),
    ],
)


@MOMENTS
@pytest.mark.usefixtures("one_weight_at_a_time")
@pytest.mark.parametrize("place", ["inside", "outside"])
@pytest.mark.parametrize("way", ["Ctrl-C", "flag"])
def test_a_script_that_a_signal_stops_can_save(backend, moment, place, way, tmp_path):
    trained, path = [], tmp_path / "checkpoint"

    def program():
        trained.extend(_trained(device_of(backend)))
        trained[1].zero_grad()
        try:
            _interrupted_backward(trained[0], moment, signal.SIGINT if way == "Ctrl-C" else signal.SIGTERM)
        except KeyboardInterrupt:
            if place == "outside":
                raise
        if place == "inside":
            _save(*trained, path)

    with (
        _handling(signal.SIGTERM, lambda: None),
        pytest.warns(RuntimeWarning, match="partly applied"),
        contextlib.suppress(KeyboardInterrupt),
    ):
        observe(program, _update_run(backend))
    if place == "outside":
        _save(*trained, path)
    _assert_loads(path)


@MOMENTS
@pytest.mark.usefixtures("one_weight_at_a_time")
def test_a_handler_can_save_and_training_goes_on_with_the_same_bits(backend, moment, tmp_path):
    def program():
        model, optimizer = _trained(device_of(backend))
        with _handling(signal.SIGUSR1, partial(_save, model, optimizer, tmp_path / "checkpoint")):
            for _ in range(2):
                optimizer.zero_grad()
                _interrupted_backward(model, moment, signal.SIGUSR1)
                optimizer.step()
        return model.state_dict()

    with pytest.warns(RuntimeWarning, match="partly applied") as caught:
        assert_same_bits(program, _update_run(backend))
    assert len(caught) == 2
    _assert_loads(tmp_path / "checkpoint")


def test_without_a_recent_signal_the_checkpoint_is_saved_and_then_the_step_raises(tmp_path):
    def program():
        model, optimizer = _trained()
        signal.raise_signal(signal.SIGUSR1)
        for step in range(3):
            optimizer.zero_grad()
            _loss(model).backward()
            if step == 2:
                _save(model, optimizer, tmp_path / "checkpoint")
            optimizer.step()

    with _handling(signal.SIGUSR1, lambda: None), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*partly applied")
        with pytest.raises(RuntimeError, match="updated during backward"):
            observe(program, _update_run())
    _assert_loads(tmp_path / "checkpoint")


def test_an_earlier_wakeup_descriptor_still_hears_of_signals_and_is_put_back():
    def program():
        model, optimizer = _trained()
        optimizer.zero_grad()
        _interrupted_backward(model, "before the step", signal.SIGUSR1)
        assert select.select([reader], [], [], 60)[0]
        assert os.read(reader, 8) == bytes([signal.SIGUSR1])

    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    earlier = signal.set_wakeup_fd(writer)
    try:
        with _handling(signal.SIGUSR1, lambda: None), pytest.warns(RuntimeWarning, match="partly applied"):
            observe(program, _update_run())
    finally:
        left = signal.set_wakeup_fd(earlier)
        os.close(reader)
        os.close(writer)
    assert left == writer
