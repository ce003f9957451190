"""What a tolerance changes in training, and all that it leaves exact."""

import math

import pytest
import torch
import torch.nn.functional as F
from fresh import train as train_fresh
from harness import (
    BOTH,
    CUDA,
    RECOMPUTE,
    assert_same_bits,
    device_of,
    differences,
    every_backend,
    evicting_any_size,
    memory_of,
    needs_pool,
    observe,
    settled_at_once,
    squeezed_run,
)
from programs import WIDTH, batch, mlp
from torch import nn
from torch.utils.checkpoint import checkpoint

import superneurons
from superneurons._cli.fit.command import _command_to_paste
from superneurons._cli.main import _parser
from superneurons._cli.script import make_run
from superneurons._memory.codecs import allowlist
from superneurons._run import monitor_of

ROWS = 64
LAYER_BYTES = 4 * ROWS * WIDTH
DEEP_LAYERS, DEEP_ROWS = 256, 10240


class Layer(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs, weight):
        outputs = (inputs @ weight).relu_()
        context.save_for_backward(inputs, weight, outputs)
        return outputs

    @staticmethod
    def backward(context, gradient):
        inputs, weight, outputs = context.saved_tensors
        gradient = gradient * (outputs > 0)
        return gradient @ weight.t(), inputs.t() @ gradient


class FusedLogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        total = inputs.logsumexp(1, keepdim=True)
        context.save_for_backward(inputs, total)
        return total.clone()

    @staticmethod
    def backward(context, gradient):
        inputs, total = context.saved_tensors
        return gradient * (inputs - total).exp()


def custom_network(depth=12, rows=ROWS):
    weights = nn.ParameterList(torch.randn(WIDTH, WIDTH) * math.sqrt(2 / WIDTH) for _ in range(depth))

    def loss(step):
        hidden = batch(rows)
        for weight in weights:
            hidden = Layer.apply(hidden, weight)
        return hidden.mean()

    return weights, loss


def deep_custom_network():
    return custom_network(DEEP_LAYERS, DEEP_ROWS)


def losses_and_gradients(build, steps=3):
    """The weights stay as they are, so every step's loss can be compared."""
    model, loss = build()
    losses, gradients = [], []
    for step in range(steps):
        losses.append(loss(step))
        gradients.append(
            torch.cat([*map(torch.flatten, torch.autograd.grad(losses[-1], [*model.parameters()]))])
        )
    return torch.stack(losses).detach(), torch.stack(gradients)


def compare(build, run, device="cpu", steps=3):
    """Forward and the random state are exact. Returns each step's relative error in the gradients."""
    (losses, exact), *states = observe(lambda: losses_and_gradients(build, steps), device=device)
    (our_losses, rounded), *our_states = observe(lambda: losses_and_gradients(build, steps), run, device)
    assert differences((losses, states), (our_losses, our_states)) == []
    return ((rounded - exact).norm(dim=1) / exact.norm(dim=1)).tolist()


def encoding_run(backend="cpu", room_bytes=0):
    """It can neither offload nor replay, so it encodes whatever it may."""
    return squeezed_run(backend, (), room_bytes, tolerance=0.2)


@every_backend
def test_custom_functions_are_encoded_from_the_first_step_and_only_gradients_change(backend):
    run = squeezed_run(backend, RECOMPUTE, 6 * LAYER_BYTES, tolerance=0.2)
    errors = compare(custom_network, run, device_of(backend))
    report = run.report()
    assert all(0 < error < 0.1 for error in errors)
    assert 0.19 < report.largest_error <= 0.2
    assert report.encoded_bytes > report.encoding_saved_bytes > 3 * 6 * LAYER_BYTES
    assert "rounded within the tolerance" in str(report)


def train_in_a_quarter_of(step_bytes, steps):
    options = {"techniques": RECOMPUTE, "tolerance": 0.2}
    ours = train_fresh(deep_custom_network, "pool", spare_bytes=step_bytes // 4, steps=steps, **options)
    assert ours.peak_bytes <= ours.held_bytes + step_bytes // 4
    assert ours.report.encoding_saved_bytes > 0.7 * steps * step_bytes
    assert not ours.report.recomputed_ops
    return ours.report


@needs_pool
def test_custom_functions_take_a_first_step_in_a_quarter_of_what_they_save():
    train_in_a_quarter_of(DEEP_LAYERS * 4 * DEEP_ROWS * WIDTH, steps=1)


@needs_pool
@pytest.mark.full_size
def test_custom_functions_train_in_a_quarter_of_their_step_memory():
    plain = train_fresh(deep_custom_network, "pool", steps=1)
    assert train_in_a_quarter_of(plain.step_bytes, steps=4).planned_steps == 3


def test_rounding_repeats_for_a_seed():
    first, second = (observe(lambda: losses_and_gradients(custom_network), encoding_run()) for _ in range(2))
    assert differences(first, second) == []
    assert differences(first, observe(lambda: losses_and_gradients(custom_network)))


def test_each_step_has_noise_of_its_own():
    def program():
        weights, loss = custom_network()
        gradients = []
        for _ in range(4):
            torch.manual_seed(0)
            gradients.append(torch.autograd.grad(loss(0), [*weights])[3])
        return gradients

    gradients = observe(program, encoding_run())[0]
    assert not torch.equal(gradients[2], gradients[3])


@pytest.mark.parametrize("change", ["the random state", "the data"])
def test_a_new_budget_for_each_step_brings_new_noise(change):
    torch.manual_seed(0)
    weights, inputs, errors = custom_network()[0], batch(ROWS), []

    def gradient():
        hidden = inputs
        for weight in weights:
            hidden = Layer.apply(hidden, weight)
        return torch.autograd.grad(hidden.mean(), [*weights])[3].flatten()

    for _ in range(16):
        if change == "the data":
            inputs += 1e-4
        else:
            torch.rand(1)
        with evicting_any_size(), encoding_run():
            rounded = gradient()
        errors.append(rounded - gradient())
    assert 0 < torch.stack(errors).mean(0).norm() < 0.5 * torch.stack(errors).norm(dim=1).mean()


@pytest.mark.parametrize("techniques", [RECOMPUTE, BOTH], ids="+".join)
def test_a_step_that_fits_keeps_every_bit(techniques):
    run = superneurons.budget(device="cpu", techniques=techniques, tolerance=0.2)
    assert not assert_same_bits(lambda: losses_and_gradients(custom_network, 4), run).encoded_bytes


def test_a_first_step_that_can_offload_keeps_every_bit():
    run = squeezed_run(techniques=BOTH, tolerance=0.2)
    report = assert_same_bits(lambda: losses_and_gradients(custom_network, 1), run)
    assert report.offloaded_bytes
    assert not report.encoded_bytes


@pytest.mark.parametrize("backend", ["cpu", CUDA])
def test_codes_cross_a_slow_link_in_settled_steps(backend):
    run = squeezed_run(backend, BOTH, 4 * LAYER_BYTES, tolerance=0.2)
    with settled_at_once():
        errors = compare(lambda: custom_network(24), run, device_of(backend))
    report = run.report()
    assert errors[0] == 0
    assert all(0 < error < 0.1 for error in errors[1:])
    assert report.planned_steps
    assert report.offloaded_bytes % LAYER_BYTES


def test_no_replay_starts_from_rounded_bytes():
    """One that did would fail the check of its result, or change this input's gradient."""

    def program():
        weights, gradients = custom_network()[0], []
        for _ in range(3):
            hidden = inputs = batch(ROWS).requires_grad_()
            for weight in weights:
                hidden = (Layer.apply(Layer.apply(hidden, weight), weight) + 0.1).log1p().sin()
            gradients += torch.autograd.grad(hidden.mean(), inputs)
        return gradients

    report = assert_same_bits(program, squeezed_run("cpu", RECOMPUTE, 20 * LAYER_BYTES, tolerance=0.2))
    assert report.encoded_bytes
    assert report.recomputed_ops


def test_a_graph_that_is_kept_is_rounded_once_and_outlives_the_budget():
    weights, loss = custom_network()
    with encoding_run() as run:
        kept, late = loss(0), loss(0)
        first = torch.autograd.grad(kept, [*weights], retain_graph=True)
        assert differences(first, torch.autograd.grad(kept, [*weights])) == []
    assert run.report().encoded_bytes <= 2 * len(weights) * LAYER_BYTES
    assert all(each.isfinite().all() for each in torch.autograd.grad(late, [*weights]))
    assert run.report().encoded_bytes


def test_gradients_can_be_differentiated_again():
    def build():
        model = mlp(4, nn.Tanh)

        def penalty(step):
            inputs = batch(ROWS).requires_grad_()
            outputs = model(inputs).sum()
            return outputs + 0 * torch.autograd.grad(outputs, inputs, create_graph=True)[0].square().sum()

        return model, penalty

    run = encoding_run()
    assert all(0 < error < 0.2 for error in compare(build, run))


def _under_autocast(hidden, weight):
    with torch.autocast("cpu", torch.bfloat16):
        return (weight @ hidden.sin().bfloat16().exp()).float()


EXACT = {
    "log-softmax": lambda hidden, weight: hidden.log_softmax(1),
    "softmax": lambda hidden, weight: hidden.softmax(1),
    "cross entropy": lambda hidden, weight: F.cross_entropy(hidden, torch.arange(ROWS), reduction="none"),
    "log-sum-exp": lambda hidden, weight: hidden.logsumexp(1),
    "exp, log, roots and powers": lambda hidden, weight: (
        (hidden.exp() + 1).log().sqrt().add(1).rsqrt().pow(3)
    ),
    "a quotient": lambda hidden, weight: hidden / (hidden.abs() + 1),
    "a threshold": lambda hidden, weight: F.relu6(hidden + 5),
    "indices": lambda hidden, weight: hidden.sort(1)[0],
    "a mask": lambda hidden, weight: hidden * torch.rand(ROWS, WIDTH),
    "a weight's cast": _under_autocast,
    "a scaled weight": lambda hidden, weight: (weight.t() * 2 + 1) * hidden.exp(),
    "a frozen weight's cast": lambda hidden, weight: hidden.double() @ weight.detach().double(),
    "a weight made by any op": lambda hidden, weight: F.linear(hidden.exp(), weight.sin()),
    "one intolerant save among others": lambda hidden, weight: F.gelu(hidden) + hidden.logsumexp(1),
    "a norm with several scales in a block": lambda hidden, weight: F.batch_norm(
        hidden, None, None, training=True
    ),
    "a factor before a log": lambda hidden, weight: (F.silu(hidden) + 1).log(),
    "a factor after a log": lambda hidden, weight: F.silu(hidden.abs().log()),
    "a factor that a layer and a log both read": lambda hidden, weight: (p := F.silu(hidden) + 1).log() + p,
    "a sigmoid that a log saves": lambda hidden, weight: hidden.sigmoid().log(),
    "a sigmoid that is a factor before a log": lambda hidden, weight: (hidden.sigmoid() * hidden).exp(),
    "a 16-bit sigmoid before a log": lambda hidden, weight: (hidden.bfloat16().sigmoid() + 1).log().float(),
    "a part of a storage": lambda hidden, weight: F.gelu(hidden[:, ::2]),
    "a function with a statistic": lambda hidden, weight: FusedLogSumExp.apply(hidden),
    "a checkpoint": lambda hidden, weight: checkpoint(torch.exp, hidden, use_reentrant=True),
    "a newer checkpoint": lambda hidden, weight: checkpoint(torch.exp, hidden, use_reentrant=False),
}
ROUNDED = {
    "linear": (lambda hidden, weight: F.linear(hidden, weight, weight[0]), 1),
    "products": (lambda hidden, weight: (hidden[None] @ (hidden + 1)[None]) * (hidden + 2), 4),
    "activations": (lambda hidden, weight: F.silu(F.gelu(hidden)).relu_(), 3),
    "layer norm": (lambda hidden, weight: F.layer_norm(hidden, [WIDTH], weight[0]), 1),
    "batch norm": (lambda hidden, weight: F.batch_norm(hidden[None], None, None, training=True), 1),
    "group norm": (lambda hidden, weight: F.group_norm(hidden[None], 4), 1),
    "convolution": (lambda hidden, weight: F.conv1d(hidden[None], weight[:, :, None] * 2), 1),
    "a convolution before a norm of small planes": (
        lambda hidden, weight: F.batch_norm(
            F.conv1d(hidden[None], weight[:, :, None], stride=2), None, None, training=True
        ),
        1,
    ),
    "pooling": (lambda hidden, weight: F.avg_pool2d(F.max_pool2d(hidden[None], 3, 1, 1), 2), 2),
    "attention's value and result": (
        lambda hidden, weight: F.scaled_dot_product_attention(*((hidden + n)[None, None] for n in range(3))),
        2,
    ),
}


def around_exact_ends(middle):
    inputs, weight = nn.Parameter(batch(ROWS)), nn.Parameter(batch(WIDTH) / 8)
    for _ in range(3):
        hidden = middle(inputs + batch(ROWS).sin() * inputs.sum().cos(), weight) + 0
        # A frozen layer saves nothing but its weight.
        frozen = nn.Parameter(torch.eye(hidden.shape[-1], dtype=hidden.dtype), requires_grad=False)
        (hidden @ frozen).sin().cos().sin().sum().backward()
    return inputs.grad, weight.grad


@pytest.mark.parametrize("name", EXACT)
def test_these_are_never_encoded(name):
    assert not assert_same_bits(lambda: around_exact_ends(EXACT[name]), encoding_run()).encoded_bytes


@pytest.mark.parametrize("name", ROUNDED)
def test_exactly_these_are_encoded(name):
    (middle, tensors), run = ROUNDED[name], encoding_run()
    observe(lambda: around_exact_ends(middle), run)
    report = run.report()
    assert report.encoded_bytes == 3 * tensors * LAYER_BYTES
    assert report.encoded_bytes == 6.4 * (report.encoded_bytes - report.encoding_saved_bytes)


@every_backend
@pytest.mark.parametrize("squash", [torch.sigmoid, torch.sigmoid_, torch.tanh], ids=lambda f: f.__name__)
def test_each_element_of_a_saturated_gradient_is_within_the_tolerance(squash, backend):
    def program():
        scores, gradients = torch.linspace(-20, 20, ROWS * WIDTH, requires_grad=True), []
        for _ in range(3):
            loss = (1 - squash(scores + 0) + 1e-7).log()
            gradients += torch.autograd.grad(loss.sin().sum(), scores)
        return torch.stack(gradients)

    run = encoding_run(backend)
    exact, rounded = (observe(program, each, device_of(backend))[0] for each in (None, run))
    report = run.report()
    assert report.encoded_bytes == 3 * LAYER_BYTES
    assert report.encoding_saved_bytes == (32 - 13) / 32 * report.encoded_bytes
    assert not torch.equal(rounded, exact)
    assert ((rounded - exact).abs() <= report.largest_error * exact.abs()).all()


def test_the_allowlist_names_real_nodes_and_saves():
    nodes = vars(torch._C._functions)
    assert not (allowlist.BOUNDED | allowlist.SATURATING) - nodes.keys()
    tables = allowlist.SIGNS_AND_SHAPES, allowlist.FACTORS, allowlist.WEIGHTS
    names = [(node, name) for table in tables for node, names in table.items() for name in names]
    names += [(node, "input") for node in allowlist.NORMS]
    assert not [(node, name) for node, name in names if not hasattr(nodes.get(node), f"_raw_saved_{name}")]


def test_relus_backward_stays_exact():
    run = encoding_run()
    assert assert_same_bits(
        lambda: around_exact_ends(lambda hidden, weight: hidden.relu()), run
    ).encoded_bytes


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tolerance": -0.1}, ValueError, "from 0 to 1, not -0.1"),
        ({"tolerance": math.nan}, ValueError, "from 0 to 1, not nan"),
        ({"tolerance": 10}, ValueError, "from 0 to 1, not 10"),
        ({"tolerance": 1e-9}, ValueError, "too small to save memory"),
        ({"tolerance": True}, TypeError, "must be a number"),
        ({"tolerance": "0.1"}, TypeError, "must be a number"),
        ({"tolerance": 0.1, "techniques": ["offload"]}, ValueError, 'needs "recompute"'),
    ],
)
def test_a_bad_tolerance_is_explained(options, error, message):
    with pytest.raises(error, match=message):
        superneurons.budget(device="cpu", **options)


def test_the_command_line_takes_a_tolerance_and_fit_passes_it_on():
    arguments = _parser().parse_args(["fit", "--device", "cpu", "--tolerance", "0.1", __file__])
    assert memory_of(make_run(arguments)).encoder._tolerance == 0.1
    assert "--tolerance 0.1" in _command_to_paste(arguments, 1 << 30)


def test_rounding_goes_on_when_a_codes_allocation_asks_for_room():
    run = encoding_run()
    memory, allocate = memory_of(run), monitor_of(run).device.allocate
    weights, loss = custom_network()

    def asking_first(size_bytes):
        memory.reclaimer.reclaim(size_bytes)
        return allocate(size_bytes)

    memory.device.entries_bytes = 1 << 40
    with evicting_any_size(), run:
        kept = loss(0)
        memory.device.allocate = asking_first
        memory.reclaimer.reclaim(1 << 40)
        assert memory.reclaimer.evict(1 << 40)
    assert run.report().encoded_bytes > len(weights) // 2 * LAYER_BYTES
    kept.backward()
