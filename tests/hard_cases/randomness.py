import random

import torch
import torch.nn.functional as F
from programs import around, mlp, train
from torch import nn

from hard_cases.registry import case, device_type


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
