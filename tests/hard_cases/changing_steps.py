import contextlib
import random

import torch
from programs import WIDTH, batch, mlp, train
from torch import nn

from hard_cases.registry import case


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
