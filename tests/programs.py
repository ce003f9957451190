"""Pieces that the tests' training programs share."""

import torch
from torch import nn

WIDTH = 64


def batch(rows=32):
    return torch.randn(rows, WIDTH)


def mlp(depth=3, between=nn.GELU):
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(WIDTH, WIDTH), between())))


def state_of(model):
    gradients = [None if weight.grad is None else weight.grad.clone() for weight in model.parameters()]
    return gradients, {name: tensor.clone() for name, tensor in model.state_dict().items()}


def train(model, forward=None, steps=3, optimizer=None):
    """Returns each step's loss, gradients, weights and buffers."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    history = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (forward or model)(batch()).square().mean()
        loss.backward()
        optimizer.step()
        history.append((loss.detach(), state_of(model)))
    return history


def around(middle, *modules):
    """Trains a network with `middle` between two stacks of layers, so that both sides of it are evicted."""
    before, after = mlp(2), mlp(2)
    return train(nn.ModuleList([before, after, *modules]), lambda inputs: after(middle(before(inputs))))


def scale():
    """A GPU's allocator and libraries work in larger units, so its steps are larger."""
    return 8 if torch.get_default_device().type == "cuda" else 1


class Residual(nn.Sequential):
    def forward(self, inputs):
        return inputs + super().forward(inputs)


def residual_mlp():
    """Is narrow, so that it saves many bytes for little compute."""
    blocks = [
        Residual(nn.LayerNorm(32), nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32), nn.Dropout(0.1))
        for _ in range(24)
    ]
    model = nn.Sequential(*blocks)
    return model, lambda step: model(torch.randn(16384 * scale(), 32)).square().mean()
