import torch
from programs import WIDTH, around, batch, mlp, train
from torch import nn

from hard_cases.registry import case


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
