"""Sweeps the rules through every dimension and layout. Slices keep the bits, or else are close."""

import itertools
import math
import random
from functools import partial

import pytest
import torch
from harness import ALL, CUDA, bits, device_of, needs_paging, page_out, slicing, squeezed_run
from torch.nn import functional

from superneurons._backends import hollow
from superneurons._base.storages import Layout
from superneurons._variants.tiling import arrangements, boxes, proofs
from superneurons._variants.tiling.rules import windows

on_each_device = pytest.mark.parametrize("backend", [pytest.param("pool", marks=needs_paging), CUDA])
SHAPE, SLICE_BYTES = (3, 8, 22, 27), 1 << 12


def laid_out(shape, order):
    tensor = torch.randn([shape[dim] for dim in order])
    return tensor.permute([order.index(dim) for dim in range(len(shape))])


LAYOUTS = {
    "contiguous": lambda shape: torch.randn(shape),
    "channels last": lambda shape: laid_out(shape, [0, *range(2, len(shape)), 1]),
    "reversed": lambda shape: laid_out(shape, list(range(len(shape)))[::-1]),
    "cropped": lambda shape: torch.randn([size + 3 for size in shape])[tuple(slice(1, -2) for _ in shape)],
}


def outcome(function, leaf, away=lambda *_: None):
    leaf = leaf.detach().requires_grad_()
    away(leaf)
    torch.manual_seed(1)
    results = function(leaf * 1.5)
    result, *others = results if isinstance(results, tuple) else (results,)
    seed = torch.linspace(-1, 2, result.numel(), device=leaf.device).view(result.shape).to(result.dtype)
    (gradient,) = torch.autograd.grad(result, leaf, seed * 2)
    return [result, gradient, *others]


def check(function, leaf, backend, monkeypatch, *, exact, is_away=False, stays_sliced=True):
    """Compares with plain PyTorch. If the op `stays_sliced`, nothing of the operand's size is ever whole."""
    leaf, whole, give_memory = (
        leaf
        if backend == "pool"
        else torch.empty_strided(leaf.shape, leaf.stride(), device="cuda").copy_(leaf),
        [],
        hollow.give_memory,
    )
    expected = outcome(function, leaf)
    monkeypatch.setattr(
        hollow,
        "give_memory",
        lambda storage, memory: (whole.append(storage.nbytes()), give_memory(storage, memory)),
    )
    run = squeezed_run(backend, ALL, 1 << 30, exact=exact, host_limit=0)
    with slicing(run, leaf.nbytes // 16, SLICE_BYTES), run:
        actual = outcome(
            function,
            leaf,
            partial(page_out, run) if is_away else lambda *_: None,
        )
        # The seed of the gradient is made whole by nothing, and the results only when the budget ends.
        assert not stays_sliced or max(whole, default=0) < leaf.nbytes // 2
    monkeypatch.undo()
    assert [(each.shape, each.dtype) for each in actual] == [(each.shape, each.dtype) for each in expected]
    assert all(
        a == b or size == 1
        for a, b, size in zip(actual[0].stride(), expected[0].stride(), actual[0].shape, strict=True)
    )
    if exact:
        assert list(map(bits, actual)) == list(map(bits, expected))
        assert not run.report().substitutions
    else:
        for ours, theirs in zip(actual, expected, strict=True):
            largest = float(theirs.detach().abs().max())
            torch.testing.assert_close(ours, theirs, rtol=2e-4, atol=2e-4 * min(largest, 1) + 1e-6)


def indices(tensor, dim):
    shape = [1 if at == dim else size for at, size in enumerate(tensor.shape)]
    return torch.arange(math.prod(shape), device=tensor.device).view(shape) % tensor.shape[dim]


EXACT_ALONG = {
    "amax": lambda tensor, dim: tensor.max(dim).values.detach() + tensor.select(dim, 1),
    "cat": lambda tensor, dim: torch.cat([tensor, -tensor.narrow(dim, 1, 2)], dim),
    "stack": lambda tensor, dim: torch.stack([tensor, -tensor], dim),
    "strided slice": lambda tensor, dim: -tensor[(slice(None),) * dim + (slice(1, None, 2),)],
    "pad": lambda tensor, dim: functional.pad(tensor, [0, 0] * (3 - dim) + [2, -1], value=3),
    "repeat": lambda tensor, dim: (
        tensor
        + tensor.detach()
        .narrow(dim, 0, 1)
        .repeat([size if at == dim else 1 for at, size in enumerate(tensor.shape)])
    ),
    "flip": lambda tensor, dim: tensor.flip(dim),
    "transposed": lambda tensor, dim: tensor.transpose(dim, -1) + 1,
    "broadcast": lambda tensor, dim: tensor * tensor.detach().narrow(dim, 1, 1),
    "merged": lambda tensor, dim: -tensor.flatten(min(dim, 2), min(dim, 2) + 1),
}
PROVED_ALONG = {
    "softmax": lambda tensor, dim: tensor.softmax(dim),
    "log_softmax": lambda tensor, dim: tensor.log_softmax(dim),
    "sum": lambda tensor, dim: tensor.sum(dim),
    "mean": lambda tensor, dim: tensor.mean(dim, keepdim=True),
    "logsumexp": lambda tensor, dim: tensor.logsumexp(dim),
    "silu": lambda tensor, dim: functional.silu(tensor.transpose(dim, 0)),
    "gather": lambda tensor, dim: tensor.gather(dim, indices(tensor, dim)),
}


def sweep(request):
    """Returns every layout with every dimension or, for a quick run, each with another."""
    pairs = itertools.product(LAYOUTS.values(), range(len(SHAPE)))
    return (
        pairs
        if request.config.getoption("all_operators")
        else zip(LAYOUTS.values(), (1, 3, 0, 2), strict=True)
    )


@on_each_device
@pytest.mark.parametrize("name", EXACT_ALONG)
def test_moves_keep_their_bits_and_stay_sliced(name, backend, monkeypatch, request):
    for make, dim in sweep(request):
        check(partial(EXACT_ALONG[name], dim=dim), make(SHAPE), backend, monkeypatch, exact=True)


@on_each_device
@pytest.mark.parametrize("name", PROVED_ALONG)
def test_ops_that_round_keep_their_bits_unless_they_may_differ(name, backend, monkeypatch, request):
    for make, dim in sweep(request):
        function = partial(PROVED_ALONG[name], dim=dim)
        check(function, make(SHAPE), backend, monkeypatch, exact=True, stays_sliced=False)
        check(function, make(SHAPE), backend, monkeypatch, exact=False)


@on_each_device
def test_a_loss_over_the_channels_of_an_image_stays_sliced_with_the_same_bits(backend, monkeypatch):
    labels = torch.randint(5, (2, 32, 8 * torch.get_num_threads()), device=device_of(backend))
    leaf = torch.randn(2, 5, *labels.shape[1:])
    check(lambda scores: functional.cross_entropy(scores, labels), leaf, backend, monkeypatch, exact=True)


def with_weights(make):
    """Runs a new module, and also returns what it keeps and its weights' gradients."""

    def function(tensor):
        module = make().to(tensor.device)
        result, weights = module(tensor), list(module.parameters())
        # Without the input's gradient, PyTorch's group norm crashes on a CPU if the channels are last.
        _, *gradients = torch.autograd.grad(result.sin().mean(), [tensor, *weights], retain_graph=True)
        return result, *gradients, *module.buffers()

    return function


def layers(count):
    def named(name, *args, **kwargs):
        return partial(getattr(torch.nn, name.format(count)), *args, **kwargs)

    linear = {1: "linear", 2: "bilinear", 3: "trilinear"}[count]
    return {
        "convolution": named("Conv{}d", 4, 6, 3, padding=1),
        "strided convolution": named("Conv{}d", 4, 6, 4, stride=3, padding=2, groups=2),
        "dilated convolution": named("Conv{}d", 4, 4, 2, dilation=3, bias=False),
        "sparse convolution": named("Conv{}d", 4, 8, 1, stride=2),
        "transposed convolution": named("ConvTranspose{}d", 4, 2, 3, stride=2, padding=1, output_padding=1),
        "narrow transposed convolution": named("ConvTranspose{}d", 4, 2, 2, stride=3, groups=2),
        "max pool": named("MaxPool{}d", 2),
        "overlapping max pool": named("MaxPool{}d", 3, 2, 1, ceil_mode=True),
        "average pool": named("AvgPool{}d", 3, 2, 1, ceil_mode=True, count_include_pad=False),
        "nearest": partial(torch.nn.Upsample, scale_factor=2),
        "linear": partial(torch.nn.Upsample, scale_factor=1.7, mode=linear),
        "aligned": partial(torch.nn.Upsample, scale_factor=0.6, mode=linear, align_corners=True),
        "reflection": named("ReflectionPad{}d", [2, 1, 0, 3, 1, 1][: 2 * count]),
        "batch norm": named("BatchNorm{}d", 4),
        "frozen batch norm": lambda: named("BatchNorm{}d", 4)().eval(),
        "instance norm": named("InstanceNorm{}d", 4, affine=True),
        "group norm": partial(torch.nn.GroupNorm, 2, 4),
        "layer norm": partial(torch.nn.LayerNorm, SPACES[count][-1:]),
    }


SPACES = {1: (997,), 2: (37, 29), 3: (11, 9, 13)}


@on_each_device
@pytest.mark.parametrize("name", layers(2))
def test_layers_go_by_tiles_of_space(name, backend, monkeypatch, request):
    cases = list(itertools.product(SPACES, ("contiguous", "channels last")))
    if not request.config.getoption("all_operators"):
        cases = random.Random(name).sample(cases, 1 if backend == "cuda" else 2)
    for count, layout in cases:
        leaf = LAYOUTS[layout]((2, 4, *SPACES[count]))
        check(with_weights(layers(count)[name]), leaf, backend, monkeypatch, exact=False, stays_sliced=False)


@on_each_device
@pytest.mark.parametrize("layout", ["contiguous", "channels last"])
def test_boxes_are_read_from_a_tier_and_written_to_it(layout, backend, monkeypatch):
    function = with_weights(
        lambda: torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3), torch.nn.GroupNorm(2, 8), torch.nn.SiLU(True))
    )
    check(
        function, LAYOUTS[layout](SHAPE), backend, monkeypatch, exact=False, is_away=True, stays_sliced=False
    )


@on_each_device
@pytest.mark.parametrize("exact", [True, False])
def test_dropout_keeps_its_mask_or_is_listed(exact, backend, monkeypatch):
    def drop(tensor):
        return functional.dropout(tensor, 0.25), torch.rand(3, device=tensor.device)

    leaf = torch.randn(SHAPE, device=device_of(backend))
    expected = outcome(drop, leaf)
    run = squeezed_run(backend, ALL, 1 << 30, exact=exact, host_limit=0)
    with slicing(run, leaf.nbytes // 16, SLICE_BYTES), run:
        result, gradient, later = outcome(drop, leaf)
    assert run.report().sliced_ops
    if not any("bernoulli" in each or "dropout" in each for each in run.report().substitutions):
        assert list(map(bits, (result, gradient, later))) == list(map(bits, expected))
    else:
        # The model GPU draws its numbers in another way than a card does.
        assert (exact, backend) == (False, "cuda")
    is_kept = result != 0
    assert 0.7 < is_kept.float().mean() < 0.8
    assert torch.equal(is_kept, gradient != 0)
    torch.testing.assert_close(result[is_kept], leaf[is_kept] * 2)


@on_each_device
def test_attention_by_hand_never_has_its_scores_whole(backend, monkeypatch):
    def attend(tensor):
        query, key, value = tensor[..., :6].unbind()
        return (query @ key.mT / 3).softmax(-1) @ value

    sizes, give_memory = [], hollow.give_memory
    monkeypatch.setattr(
        hollow,
        "give_memory",
        lambda storage, memory: (sizes.append(storage.nbytes()), give_memory(storage, memory)),
    )
    with monkeypatch.context() as inner:
        check(attend, torch.randn(3, 1, 2, 200, 8), backend, inner, exact=False, stays_sliced=False)
    assert 0 < max(sizes) < 2 * 200 * 200 * 4


@on_each_device
def test_fused_attention_goes_by_groups_of_heads(backend, monkeypatch):
    def attend(tensor):
        query, key, value = tensor.transpose(1, 2).split([4, 2, 2], 1)
        if tensor.is_cuda:
            key, value = (each.repeat_interleave(2, 1) for each in (key, value))
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)

    check(attend, torch.randn(2, 40, 8, 16), backend, monkeypatch, exact=False, stays_sliced=False)


@on_each_device
def test_fused_attention_gets_whole_rows_however_a_chain_makes_them(backend, monkeypatch):
    def attend(tensor):
        joined, mask = torch.cat([tensor.mT, -tensor.mT], 1), tensor[:1, :, :1] * tensor[:1, :, :1].mT
        return functional.scaled_dot_product_attention(joined, joined, joined, mask.detach()).contiguous()

    check(attend, torch.randn(2, 1, 16, 21), backend, monkeypatch, exact=False, stays_sliced=False)


@needs_paging
@pytest.mark.parametrize("scales", [(2.04, 1.1), (1.05, 1.1)])
def test_a_scale_that_only_some_kernels_ignore_picks_the_same_inputs(scales, monkeypatch):
    resize = partial(functional.interpolate, scale_factor=scales)
    check(resize, torch.randn(2, 2, 9, 13), "pool", monkeypatch, exact=False, stays_sliced=False)


@needs_paging
def test_adaptive_pooling_of_a_volume_is_contiguous(monkeypatch):
    pool, leaf = torch.nn.AdaptiveAvgPool3d(3), LAYOUTS["channels last"]((2, 4, 5, 6, 7))
    check(pool, leaf, "pool", monkeypatch, exact=False, stays_sliced=False)


@needs_paging
def test_a_mean_loss_does_not_overflow_half_precision():
    def loss(tensor):
        return functional.mse_loss(tensor, torch.zeros_like(tensor)).float() * -1024

    leaf = torch.randn(60, 100).half() * 20
    expected = outcome(loss, leaf)
    with slicing(run := squeezed_run("pool", ALL, 1 << 30, exact=False), 1 << 10, SLICE_BYTES), run:
        actual = outcome(loss, leaf)
    torch.testing.assert_close(actual, expected, rtol=4e-3, atol=1e-3)


@needs_paging
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="It needs oneDNN.")
def test_tiles_of_one_volume_are_never_unfolded(monkeypatch):
    never_unfolded, forms = windows._never_unfolded, set()

    def noting(*args):
        forms.add((window := never_unfolded(*args)).is_mkldnn)
        return window

    monkeypatch.setattr(windows, "_never_unfolded", noting)
    function = with_weights(lambda: torch.nn.Conv3d(2, 3, 3, padding=1))
    check(function, torch.randn(1, 2, 9, 10, 11), "pool", monkeypatch, exact=False, stays_sliced=False)
    assert forms == {True}


@on_each_device
@pytest.mark.parametrize("name", ["logsigmoid", "hardsigmoid", "prelu", "glu"])
def test_activations_that_pytorch_does_not_tag_stay_sliced(name, backend, monkeypatch):
    extra = {"prelu": [torch.rand(4, device=device_of(backend))], "glu": [1]}.get(name, [])
    leaf = LAYOUTS["channels last"]((2, 4, 22, 27))
    check(lambda tensor: getattr(functional, name)(tensor, *extra), leaf, backend, monkeypatch, exact=False)


@on_each_device
def test_the_backward_of_a_write_to_a_whole_view_stays_sliced(backend, monkeypatch):
    def rectify(tensor):
        return functional.leaky_relu_((tensor + 1).flatten(0, 1))

    check(rectify, torch.randn(SHAPE), backend, monkeypatch, exact=True)


@needs_paging
def test_rows_keep_their_alignment_for_a_kernel_that_depends_on_it(monkeypatch):
    starts, run_padded, runs_alike = set(), arrangements._run_padded, proofs._runs_alike

    def noting(recipe, pieces, dim, before, length):
        starts.add(before)
        return run_padded(recipe, pieces, dim, before, length)

    with monkeypatch.context() as outer:
        outer.setattr(arrangements, "_run_padded", noting)
        outer.setattr(
            proofs, "_runs_alike", lambda recipe, edges: edges[1] != 1 and runs_alike(recipe, edges)
        )
        check(lambda tensor: tensor.softmax(-1), torch.randn(SHAPE), "pool", monkeypatch, exact=True)
    assert len(starts) > 2


def test_any_view_is_found_in_its_bounding_box():
    chance = random.Random(0)
    for _ in range(300):
        shape = [chance.randint(1, 6) for _ in range(chance.randint(1, 4))]
        view = whole = laid_out(shape, chance.sample(range(len(shape)), len(shape)))
        for _ in range(chance.randint(0, 4)):
            dim = chance.randrange(view.dim())
            start = chance.randrange(view.shape[dim])
            view = chance.choice(
                [
                    view.transpose(dim, 0),
                    view[(slice(None),) * dim + (slice(start, None, chance.randint(1, 3)),)],
                    view.unsqueeze(dim).expand(*view.shape[:dim], 2, *view.shape[dim:]),
                    whole.as_strided((whole.numel(),), (1,)),
                    view.unfold(dim, view.shape[dim] - start, 1),
                ]
            )
        layouts = Layout.of(view), Layout.of(whole)
        box, wraps = boxes.bounding_box(*layouts)
        piece = boxes.crop(whole, box).contiguous()
        assert torch.equal(boxes.view_within(piece, box, *layouts, wraps=wraps), view)
