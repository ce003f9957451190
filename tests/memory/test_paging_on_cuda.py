"""On a GPU a paged storage changes its address, and its copy is trusted. Neither may lose a write."""

import copy
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gpu_budgets import MIB, check_in_budget, start_afresh
from harness import needs_cuda, needs_model_gpu
from torch import nn

import model_gpu
import superneurons
from superneurons._base import torch_private as private
from superneurons._memory.paging import pages

pytestmark = needs_cuda

SIDE, SPARE_MIB = 1024, 100


def _layers(count=12):
    return nn.Sequential(*(nn.Linear(SIDE, SIDE, bias=False) for _ in range(count)))


def _train(model, forward=None, after=lambda: None, make_optimizer=torch.optim.SGD):
    optimizer = make_optimizer([weight for weight in model.parameters() if weight.requires_grad], 0.01, 0.9)
    for _ in range(4):
        (forward or model)(torch.randn(8, SIDE)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        after()
    return model.state_dict()


def _as_a_kernel_would(work, *tensors):
    """Takes the addresses, and then works where no op is seen."""
    addresses = [tensor.data_ptr() for tensor in tensors]
    with private.not_intercepting(), torch.no_grad():
        assert addresses == [private.address_of(tensor.untyped_storage()) for tensor in tensors]
        return work(*tensors)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs, weight):
        context.save_for_backward(inputs, weight)
        return _as_a_kernel_would(nn.functional.linear, inputs, weight)

    @staticmethod
    def backward(context, gradient):
        inputs, weight = context.saved_tensors
        return _as_a_kernel_would(torch.mm, gradient, weight), gradient.t() @ inputs


def weights_read_by_address():
    model = _layers(24)

    def forward(hidden):
        for layer in model:
            hidden = _Product.apply(hidden, layer.weight)
        return hidden

    return _train(model, forward)


def a_frozen_weight_written_by_address():
    model, teacher = _layers(), _layers(1).requires_grad_(False)

    def forward(inputs):
        outputs = model(inputs)
        _as_a_kernel_would(lambda weight: weight.mul_(0.5), teacher[0].weight)
        return outputs - teacher(inputs)

    return _train(model, forward), teacher.state_dict()


def an_average_kept_by_another_thread():
    averages, sums = [torch.ones(SIDE, SIDE) for _ in range(2)], []

    def update():
        sums.append([average.sum() for average in averages])
        thread = threading.Thread(target=lambda: [average.mul_(0.5) for average in averages])
        thread.start()
        thread.join()

    return _train(_layers(), after=update), averages, sums


class _UnseenSGD(torch.optim.Optimizer):
    """Like an extension's optimizer, it hands tensors to a kernel with no op and no `data_ptr()`."""

    def __init__(self, weights, lr, momentum):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            moment = self.state[weight].setdefault("moment", torch.zeros_like(weight))
            moment.norm()
            with private.not_intercepting():
                weight.sub_(moment.mul_(0.9).add_(weight.grad), alpha=0.01)


def an_optimizer_that_writes_unseen():
    return _train(_layers(), make_optimizer=_UnseenSGD)


@pytest.mark.parametrize(
    "program",
    [
        weights_read_by_address,
        a_frozen_weight_written_by_address,
        an_average_kept_by_another_thread,
        an_optimizer_that_writes_unseen,
    ],
)
def test_the_bits_are_the_same(program):
    def with_defined_copies():
        before = _misdirected_copies()
        result = program()
        assert _misdirected_copies() == before
        return result

    assert check_in_budget(with_defined_copies, SPARE_MIB).page_read_bytes


def _misdirected_copies():
    return model_gpu.counts().misdirected_copies if model_gpu.is_active() else 0


def _save_and_compare(weight):
    torch.save(weight, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), map_location="cpu").eq(1).all()


COPIES = {
    "to the host": lambda weight: weight.cpu(),
    "from the host": lambda weight: weight.copy_(torch.ones(SIDE, SIDE, device="cpu")),
    "clone": lambda weight: weight.clone(),
    "deepcopy": copy.deepcopy,
    "save": _save_and_compare,
    "item": lambda weight: weight[0, 0].item(),
    "tolist": lambda weight: weight[0].tolist(),
    "of the storage": lambda weight: weight.untyped_storage().cpu(),
}


def _inside(run, work):
    with run:
        work()


def _on_another_thread(run, work):
    with run, ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


def _afterwards(run, work):
    work()


@needs_model_gpu
@pytest.mark.parametrize("place", [_inside, _on_another_thread, _afterwards])
def test_copies_of_paged_tensors_have_the_right_direction(place):
    run, misdirected = superneurons.budget(start_afresh() + SPARE_MIB * MIB), {}
    with run, torch.device("cuda"):
        weights = [torch.ones(SIDE, SIDE) for _ in range(32)]
    if place is not _inside:  # Nothing can be paged out for these copies' results.
        weights = [weight for weight in weights if pages.is_out(weight.untyped_storage())]
    for name, make_copy in COPIES.items():
        before = _misdirected_copies()
        assert any(pages.is_out(weight.untyped_storage()) for weight in weights)
        place(run, lambda make_copy=make_copy: [make_copy(weight) is None for weight in weights])
        misdirected[name] = _misdirected_copies() - before
    assert misdirected == dict.fromkeys(COPIES, 0)
    assert all(weight.cpu().eq(1).all() for weight in weights)


def test_a_tensor_that_another_library_has_stays_and_the_report_says_so():
    with superneurons.budget(start_afresh() + SPARE_MIB * MIB) as run, torch.device("cuda"):
        table = torch.ones(SIDE, SIDE)
        address, _ = table.__cuda_array_interface__["data"]
        _train(_layers())
    assert table.data_ptr() == address
    assert any("isn't paged" in note for note in run.report().notes)


def test_the_error_says_how_much_host_memory_paging_wanted():
    with (
        pytest.raises(superneurons.BudgetError, match=r"\nRaise .*host_limit to .*$"),
        superneurons.budget(start_afresh() + SPARE_MIB * MIB, host_limit="16MiB", disk_limit=0),
        torch.device("cuda"),
    ):
        _train(_layers())
