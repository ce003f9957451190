import torch
from programs import WIDTH, around, batch, mlp, state_of, train
from torch import nn

from hard_cases.registry import case, device_type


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
