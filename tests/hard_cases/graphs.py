import torch
import torch.nn.functional as F
from programs import WIDTH, around, batch, mlp, state_of, train
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from hard_cases.registry import case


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
