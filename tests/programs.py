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
