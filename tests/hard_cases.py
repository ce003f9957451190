"""Kinds of training code that checkpointing and offloading commonly get wrong.

Each case trains for three steps and returns everything that must match plain PyTorch.
"""

import contextlib
import ctypes
import random

import numpy as np
import torch
import torch.nn.functional as F
from programs import WIDTH, around, batch, mlp, state_of, train
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

CASES = []
CPU_ONLY = set()


def case(program):
    CASES.append(program)
    return program


def cpu_case(program):
    CPU_ONLY.add(program)
    return case(program)


def device_type():
    return torch.get_default_device().type


# Randomness


@case
def dropout():
    return around(lambda x: F.dropout(F.dropout(x, 0.3).tanh(), 0.2, inplace=False))


@case
def rand_like():
    return around(lambda x: (x * torch.rand_like(x) + torch.randn(x.shape)).sin() * torch.randint(3, x.shape))


@case
def private_generator():
    generator = torch.Generator(device_type()).manual_seed(5)

    def noisy(x):
        mask = torch.empty_like(x).bernoulli_(0.5, generator=generator)
        return x * mask * torch.randn(x.shape, generator=generator)

    return around(noisy), generator.get_state()


@case
def reseeding_mid_forward():
    def reseeding(x):
        x = F.dropout(x)
        torch.manual_seed(int(x.detach().abs().sum()))
        return F.dropout(x.tanh())

    return around(reseeding)


@case
def python_random_branch():
    return around(
        lambda x: random.choice([torch.sin, torch.tanh, F.silu])(x) * random.random()
    ), random.random()


@case
def rrelu():
    return train(mlp(3, nn.RReLU)), train(mlp(2, lambda: nn.RReLU(inplace=True)))


# Side effects


@case
def batch_norm():
    return train(mlp(3, lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), nn.ReLU(inplace=True))))


@case
def batch_norm_cumulative_and_frozen():
    return train(
        nn.Sequential(
            mlp(2, lambda: nn.BatchNorm1d(WIDTH, momentum=None)), nn.BatchNorm1d(WIDTH).eval(), mlp()
        )
    )


@case
def batch_norm_after_a_forward_with_no_backward():
    model = mlp(2, lambda: nn.BatchNorm1d(WIDTH))

    def forward(inputs):
        model(batch())
        return model(inputs)

    return train(model, forward)


@case
def frozen_batch_norm_whose_statistics_move_before_backward():
    norm = nn.BatchNorm1d(WIDTH)

    def twice(x):
        frozen = norm.eval()(x).tanh().sin()
        return frozen * norm.train()(x)

    return around(twice, norm)


@case
def spectral_norm():
    layers = [
        nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    ]
    return around(lambda x: layers[1](layers[0](layers[0](x).tanh()).tanh()), *layers)


@case
def buffer_read_then_updated():
    running = torch.ones(32, WIDTH)

    def centre(x):
        result = (x - running).tanh().sin()
        running.lerp_(x.detach(), 0.5)
        return result

    return around(centre), running


@case
def key_value_cache():
    fixed = torch.zeros(96, WIDTH)

    def attend(x):
        grown = x
        for start in (0, 32, 64):
            fixed[start : start + 32] = x.detach()
            grown = torch.cat([grown, x])
            x = (x @ grown.T).softmax(-1) @ grown + (x + fixed.mean(0)).tanh()
        return x

    return around(attend)


@case
def adapters_switched_between_forwards():
    trunk, adapters = mlp(2), nn.ModuleList([mlp(1), mlp(1)])
    trunk.active = 0

    def forward(inputs):
        results = []
        for trunk.active in (0, 1):
            results.append(adapters[trunk.active](trunk(inputs)))
        return results[0] * results[1]

    return train(nn.ModuleList([trunk, adapters]), forward)


@case
def kernel_settings_that_end_before_backward():
    convolutions = nn.Sequential(nn.Conv2d(8, 16, 3, padding=1), nn.Tanh(), nn.Conv2d(16, 8, 3, padding=1))

    def convolve(x):
        with (
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
            torch.backends.cudnn.flags(enabled=False),
        ):
            return convolutions(x.view(4, 8, 8, 8)).sin().view(32, WIDTH)

    return around(convolve, convolutions)


@case
def hooks_fire_as_often_and_in_order():
    model, log = mlp(), []
    for index, layer in enumerate(model):
        layer.register_forward_pre_hook(lambda *_, index=index: log.append(("before", index)))
        layer.register_forward_hook(lambda *_, index=index: log.append(("after", index)))
        layer.register_full_backward_hook(lambda *_, index=index: log.append(("backward", index)))

    def forward(inputs):
        hidden = model[:2](inputs.requires_grad_())
        hidden.register_hook(lambda gradient: log.append("tensor") or gradient * 2)
        return model[2:](hidden)

    return train(model, forward), log


@case
def batch_overwritten_after_forward():
    model = mlp()

    def forward(inputs):
        large = inputs.repeat(16, 1)
        result = model((large * 2).sin())
        large.zero_()
        return result

    return train(model, forward)


@case
def weight_updated_while_a_graph_lives():
    model, shift = mlp(), nn.Parameter(torch.ones(WIDTH))
    optimizer = torch.optim.Adam([shift], fused=True)

    def forward(inputs):
        result = model((inputs + shift).sin())
        shift.grad = torch.ones(WIDTH)
        optimizer.step()
        return result

    return train(model, forward), shift


@case
def experts_with_tied_scores():
    experts = nn.ModuleList([mlp(1) for _ in range(3)])

    def route(x):
        weights, chosen = x[:, :3].round().softmax(-1).topk(2)
        result = torch.zeros_like(x)
        for number, expert in enumerate(experts):
            rows, ranks = torch.where(chosen == number)
            result.index_add_(0, rows, expert(x[rows]) * weights[rows, ranks, None])
        return result

    return around(route, experts)


# Layout


@case
def transpose_and_overlapping_slices():
    return around(lambda x: x @ (x.T @ x) / 99 + F.pad(x[:20] * x[12:], (0, 0, 0, 12)))


@case
def expanded_stepped_and_offset():
    return around(lambda x: x * x[3].expand(32, WIDTH) + (x[::2, 1::2] * x[16:, 32:]).repeat(2, 2))


@case
def channels_last():
    layers = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 1, 1))
    layers.to(memory_format=torch.channels_last)
    return around(
        lambda x: layers(x.view(4, 8, 8, 8).contiguous(memory_format=torch.channels_last)).reshape(32, WIDTH),
        layers,
    )


@case
def in_place_on_views():
    def edit(x):
        x = x * 1
        earlier = (x + 1).sin()
        x[:8].mul_(2)
        x.T[5:9] += 1
        x[20:] = earlier[:12]
        x.view(-1)[::3].clamp_(min=0)
        return x.cos() * earlier

    return around(edit)


@case
def conjugate_and_negative_views():
    def complex_path(x):
        z = torch.complex(x, x.flip(0))
        product = (z.conj() * z.roll(1, 0)) @ z.mH @ z / 99
        return product.real * z.conj().imag + torch.linalg.pinv(z[:4, :4]).abs().mean()

    return around(complex_path)


@case
def empty_and_scalar():
    return around(lambda x: x * x.mean().exp() + (x[:0] * x[:0]).sum() + x.new_empty(0).sin().sum())


@case
def address_reused():
    def churn(x):
        for number in range(6):
            x = (x + torch.full_like(x, number)).sin()
        return x

    return around(churn)


@case
def storage_resized_or_replaced():
    def reshape_storage(x):
        scratch = torch.ones(8)
        first = (x + scratch.sum()).sin()
        scratch.resize_(32, WIDTH).fill_(2)
        second = (first + scratch).sin()
        scratch.set_(torch.full((32, WIDTH), 3.0))
        return (second + scratch).sin()

    return around(reshape_storage)


@case
def storage_freed_and_refilled_by_hand():
    gathered = nn.Parameter(torch.ones(32, WIDTH))

    def like_fsdp(x):
        gathered.untyped_storage().resize_(gathered.nbytes)
        gathered.data.normal_()
        result = (x + gathered).tanh().sin()
        gathered.untyped_storage().resize_(0)
        return result

    return around(like_fsdp)


@case
def sparse():
    embedding = nn.Embedding(50, WIDTH, sparse=True)
    return around(
        lambda x: torch.sparse.mm(torch.eye(32).to_sparse(), x) * embedding(torch.arange(32)), embedding
    )


@case
def nested():
    def ragged(x):
        for layout in (torch.strided, torch.jagged):
            x = torch.cat(F.gelu(torch.nested.as_nested_tensor([x[:12], x[12:]], layout=layout)).unbind())
        return x

    return around(ragged)


class Tagged(torch.Tensor):
    pass


@case
def subclasses():
    pair = TwoTensor(torch.randn(32, WIDTH), torch.randn(32, WIDTH)).requires_grad_()

    def mixed(x):
        (pair * x.detach()).sin().sum().backward()
        return x.as_subclass(Tagged).sin().cos().as_subclass(torch.Tensor)

    return around(mixed), pair.grad.a, pair.grad.b


# Unseen writes


def raw_array(tensor, address):
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(address))


def address_as_native_code_sees_it(tensor):
    return torch._C.TensorBase.data_ptr(tensor)


class RawSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, allocate, scratch):
        result = allocate(x.shape)
        source, target, extra = (
            raw_array(t, address_as_native_code_sees_it(t)) for t in (x, result, scratch)
        )
        target[:], extra[:] = source**2, source
        ctx.save_for_backward(x)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0], None, None


raw_square = RawSquare.apply


@cpu_case
def function_that_fills_through_a_raw_pointer():
    def squares(x):
        for allocate in (torch.empty, torch.zeros):
            scratch = torch.zeros(x.shape)
            earlier = (x + scratch).sin()
            x = raw_square(x, allocate, scratch).sin() * scratch + earlier
        return x

    return around(squares)


@cpu_case
def empty_filled_by_native_code():
    def fill(x):
        blank = torch.empty(x.shape)
        raw_array(blank, address_as_native_code_sees_it(blank))[:] = 3
        return (x * blank).sin() * (blank + 1)

    return around(fill)


@cpu_case
def edited_through_numpy_a_pointer_or_dlpack():
    def edit(x):
        for expose in (torch.Tensor.numpy, np.asarray, np.from_dlpack, lambda t: raw_array(t, t.data_ptr())):
            factor = torch.ones(32, WIDTH) * 2
            x = (x + factor).sin() * factor
            expose(factor)[...] = 0.5
        return x

    return around(edit)


@cpu_case
def batch_from_a_reused_numpy_array():
    model = mlp()
    arrays = [np.ones((rows, WIDTH), np.float32) for rows in (32, 512)]

    def forward(inputs):
        results = [model((torch.from_numpy(array) * inputs[0]).sin()) for array in arrays]
        for array in arrays:
            array += 1
        return torch.cat(results)

    return train(model, forward)


@case
def edited_through_data():
    def edit(x):
        hidden = x.tanh()
        result = (hidden + 1).sin()
        hidden.data.mul_(0.5)
        return result

    return around(edit)


@case
def data_assigned_before_backward():
    model, scale = mlp(), torch.ones(WIDTH)

    def forward(inputs):
        result = (model(inputs) * scale).sin()
        scale.data = scale * 2
        model[2].weight.data = model[2].weight.data * 0.5
        return result

    return train(model, forward)


# Autocast


def _autocast_twice(cache_enabled):
    layer = nn.Linear(WIDTH, WIDTH)

    def twice(x):
        with torch.autocast(device_type(), torch.bfloat16, cache_enabled=cache_enabled):
            x = layer(x).tanh()
            with torch.autocast(device_type(), enabled=False):
                x = layer(x.float()).sin()
            return layer(x).sin().float()

    return around(twice, layer)


@case
def autocast_with_its_cache():
    return _autocast_twice(True)


@case
def autocast_without_its_cache():
    return _autocast_twice(False)


@case
def backward_inside_autocast():
    model = mlp()

    def forward(inputs):
        with torch.autocast(device_type(), enabled=False):
            return model(inputs)

    with torch.autocast(device_type(), torch.bfloat16):
        return train(model, forward)


@case
def grad_scaler():
    model, scaler = mlp(), torch.amp.GradScaler(device_type(), init_scale=2.0**24)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast(device_type(), torch.float16):
            loss = model(batch()).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return state_of(model), scaler.get_scale()


# Autograd


@case
def frozen_embeddings_and_tied_weights():
    frozen, tied, adapter = nn.Embedding(50, WIDTH).requires_grad_(False), nn.Embedding(50, WIDTH), mlp(2)

    def forward(_):
        tokens = torch.randint(50, (32,))
        return F.linear(adapter(frozen(tokens)) + tied(tokens), tied.weight).log_softmax(-1)

    return train(nn.ModuleList([frozen, tied, adapter]), forward)


@case
def retain_graph():
    model = mlp()

    def forward(inputs):
        result = model(inputs)
        result.sum().backward(retain_graph=True)
        return result

    return train(model, forward)


@case
def two_graphs_finished_in_either_order():
    model = mlp()
    for order in ((0, 1), (1, 0), (0, 1)):
        losses = [model(batch()).sum(), model(batch(16)).sum()]
        for index in order:
            losses[index].backward()
    return state_of(model)


@case
def gradient_penalty():
    model = mlp(3, nn.Tanh)

    def forward(inputs):
        scores = model(inputs.requires_grad_())
        (slope,) = torch.autograd.grad(scores.sum(), inputs, create_graph=True)
        return scores + slope.norm(dim=1, keepdim=True)

    return train(model, forward)


@case
def gradients_taken_inside_a_forward():
    def inner(x):
        (slope,) = torch.autograd.grad(x.sin().sum(), x, retain_graph=True)
        per_row = torch.vmap(
            torch.func.grad(lambda row: torch.func.grad(lambda r: r.sin().prod())(row).sum())
        )
        return (x * slope).sin() + per_row(x[:, :4]).sum() + torch.func.jvp(torch.tanh, (x,), (slope,))[1]

    return around(inner)


@case
def forward_mode_duals():
    def dual(x):
        with torch.autograd.forward_ad.dual_level():
            result = (torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)).sin() * x).tanh()
            return sum(torch.autograd.forward_ad.unpack_dual(result))

    return around(dual)


class ReadsTwice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, x.cos())
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        ctx.saved_tensors[1].data.mul_(2)
        gradient = gradient.tanh().tanh()
        return gradient * ctx.saved_tensors[1] + 0 * ctx.saved_tensors[0]


@case
def backward_that_reads_its_saved_tensors_twice():
    return around(ReadsTwice.apply)


@case
def gradients_that_differ_under_a_dispatch_mode():
    def sensitive(x):
        filled = x.masked_fill(x > 0.1, x.mean())
        with torch.no_grad():
            spread = torch.linalg.svdvals(x)[0]
        return filled * (x[:, :9] + 1).prod(1, keepdim=True) * spread

    return around(sensitive)


@case
def accumulation_and_clipping():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for _ in range(3):
        for _ in range(3):
            model(batch()).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
    return state_of(model)


@case
def own_checkpoints():
    blocks = [mlp(2, nn.Dropout), mlp(2, nn.Dropout)]
    return around(
        lambda x: checkpoint(blocks[1], checkpoint(blocks[0], x, use_reentrant=True), use_reentrant=False),
        *blocks,
    )


@case
def own_saved_tensor_hooks():
    block = mlp(2)

    def lossy(x):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float):
            return block(x)

    return around(lossy, block)


@case
def own_dispatch_mode():
    block, counts = mlp(2), []

    def counted(x):
        with FlopCounterMode(display=False) as counter:
            x = block(x)
        counts.append(counter.get_total_flops())
        return x

    return around(counted, block), counts


@case
def fused_lstm():
    lstm = nn.LSTM(WIDTH, WIDTH, num_layers=2, dropout=0.2)
    return around(lambda x: lstm(x.view(8, 4, WIDTH))[0].view(32, WIDTH), lstm)


@case
def lstm_cell_by_cell():
    cell = nn.LSTMCell(WIDTH, WIDTH)

    def unroll(x):
        state = None
        for _ in range(4):
            state = cell(x, state)
        return state[0]

    return around(unroll, cell)


@case
def transformer_layer():
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 128, batch_first=True)
    return around(lambda x: layer(x.view(2, 16, WIDTH)).reshape(32, WIDTH), layer)


# Changing steps


@case
def lengths_that_vary_with_the_longest_last():
    model, lengths = mlp(), iter([16, 48, 8, 48, 160])
    return train(model, lambda _: model(batch(next(lengths))), steps=5)


@case
def stochastic_depth():
    blocks = nn.ModuleList([mlp(1) for _ in range(5)])

    def forward(x):
        for number, block in enumerate(blocks):
            if number == 0 or random.random() < 0.6:
                x = x + block(x)
        return x

    return train(blocks, forward, steps=6)


@case
def unused_head():
    trunk, head, kept = mlp(), mlp(), []

    def forward(inputs):
        hidden = trunk(inputs)
        kept[:] = [head(hidden)]
        return hidden

    return train(nn.ModuleList([trunk, head]), forward), kept


@case
def evaluation_and_generation_between_steps():
    model, samples = mlp(2, lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout())), []

    def forward(inputs):
        result = model.train()(inputs)
        for context in (torch.no_grad(), torch.inference_mode(), contextlib.nullcontext()):
            with context:
                samples.append(model.eval()(batch()).softmax(-1).multinomial(1))
        return result

    return train(model, forward), samples


@case
def state_carried_from_step_to_step():
    model, carried = mlp(), [torch.zeros(32, WIDTH)]

    def forward(inputs):
        result = model((inputs + carried[0]).sin())
        carried[0] = result.detach()
        return result

    return train(model, forward)
