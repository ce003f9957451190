import ctypes

import numpy as np
import torch
from programs import WIDTH, around, mlp, train

from hard_cases.registry import case, cpu_case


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
