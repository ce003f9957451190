import torch
import torch.nn.functional as F
from programs import WIDTH, around
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from hard_cases.registry import case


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
