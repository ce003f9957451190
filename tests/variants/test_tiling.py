"""Chains of sliced ops on small tensors, against plain PyTorch. test_large_ops.py has real budgets."""

import copy
import gc
import io
import threading
import weakref

import pytest
import torch
from harness import (
    ALL,
    CUDA,
    assert_same_bits,
    device_of,
    differences,
    needs_paging,
    observe,
    slicing,
    squeezed_run,
    tiling_of,
)
from torch.nn import functional

import superneurons
from superneurons._backends import hollow

BATCH, LENGTH, WIDTH, VOCABULARY = 3, 43, 8, 203
LOGITS_BYTES = 4 * BATCH * LENGTH * VOCABULARY
on_each_device = pytest.mark.parametrize("backend", [pytest.param("pool", marks=needs_paging), CUDA])


def cross_entropy(logits, labels, **options):
    return functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), **options)


def gathered(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None]).sum()


def row_by_row(logits, labels):
    picked = logits.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return (picked - torch.stack([each.logsumexp(-1) for each in logits / 0.7])).mean()


def entropy(logits, labels):
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()


def capped_in_place(logits, labels):
    return cross_entropy((logits / 30).tanh_().clone().mul_(30), labels)


LOSSES = {
    "cross-entropy": cross_entropy,
    "summed": lambda *both: cross_entropy(*both, reduction="sum"),
    "by token": lambda *both: cross_entropy(*both, reduction="none").square().mean(),
    "smoothed": lambda *both: cross_entropy(*both, label_smoothing=0.1),
    "shifted": lambda logits, labels: cross_entropy(logits[:, :-1].contiguous(), labels[:, 1:]),
    "soft-capped": lambda logits, labels: cross_entropy((logits / 30).tanh() * 30, labels),
    "capped in place": capped_in_place,
    "gathered with a temperature": lambda logits, labels: gathered(logits[:, 5:-1] / 0.7, labels[:, 6:]),
    "row by row": row_by_row,
    "entropy": entropy,
    "masked": lambda logits, labels: gathered(logits.masked_fill(torch.arange(VOCABULARY) > 200, -9), labels),
    "joined": lambda logits, labels: gathered(torch.cat([logits, -logits], 1), labels.repeat(1, 2)),
}


def language_model(loss, dtype=torch.float32, steps=1):
    def program():
        head = torch.nn.Linear(WIDTH, VOCABULARY, dtype=dtype)
        hidden = torch.randn(BATCH, LENGTH, WIDTH, dtype=dtype, requires_grad=True)
        labels = torch.randint(VOCABULARY, (BATCH, LENGTH))
        labels[0, :7] = -100
        for _ in range(steps):
            value = loss(head(hidden), labels)
            value.backward()
        return value, hidden.grad, head.weight.grad, head.bias.grad

    return program


@pytest.fixture
def made_whole(monkeypatch):
    """The sizes of the sliced results that were given all their bytes."""
    sizes, give_memory = [], hollow.give_memory

    def noting(storage, memory):
        sizes.append(storage.nbytes())
        give_memory(storage, memory)

    monkeypatch.setattr(hollow, "give_memory", noting)
    return sizes


def check_sliced(program, backend, **sizes):
    with slicing(run := squeezed_run(backend, ALL, 1 << 30), **sizes):
        report = assert_same_bits(program, run, device_of(backend))
    assert report.sliced_ops
    assert not report.substitutions
    return report


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LOSSES)
def test_a_chain_keeps_its_bits_and_only_its_last_result_is_made_whole(name, dtype, backend, made_whole):
    check_sliced(language_model(LOSSES[name], dtype), backend, least_bytes=LOGITS_BYTES // 8)
    # The product that takes the gradient of the logits needs all of it.
    assert [size for size in made_whole if size > LOGITS_BYTES // 8] == [LOGITS_BYTES * dtype.itemsize // 4]


@on_each_device
def test_settled_steps_are_sliced_like_the_first(backend, made_whole):
    report = check_sliced(language_model(cross_entropy, steps=7), backend)
    assert report.steps == made_whole.count(LOGITS_BYTES) == 7


@on_each_device
@pytest.mark.parametrize("name", ["cross-entropy", "shifted", "entropy"])
def test_inexact_slices_never_make_the_logits_whole(name, backend, made_whole):
    program, device = language_model(LOSSES[name]), device_of(backend)
    with slicing(run := squeezed_run(backend, ALL, 1 << 30, exact=False)):
        actual = observe(program, run, device)[0]
    torch.testing.assert_close(actual, observe(program, device=device)[0], rtol=1e-3, atol=1e-6)
    assert max(made_whole) < LOGITS_BYTES // 8
    assert {"addmm", "mm", "sum"} <= {text.split(": ")[1].split()[0] for text in run.report().substitutions}


WRITTEN_PRODUCTS = {
    "into a buffer": lambda buffer, left, right: torch.mm(left, right, out=buffer),
    "with a bias": lambda buffer, left, right: torch.addmm(right[0], left, right, beta=2, out=buffer),
    "added": lambda buffer, left, right: buffer.addmm_(left, right, alpha=3),
    "added with out": lambda buffer, left, right: torch.addmm(buffer, left, right, out=buffer),
    "decayed": lambda buffer, left, right: buffer.addmm_(left, right, beta=0.5),
    "over NaNs": lambda buffer, left, right: buffer.fill_(torch.nan).addmm_(left, right, beta=0),
    "summed over rows": lambda buffer, left, right: right.addmm_(left.t(), buffer),
}


@on_each_device
@pytest.mark.parametrize("name", WRITTEN_PRODUCTS)
def test_a_product_that_writes_into_a_buffer_is_sliced_only_if_it_may_round_differently(name, backend):
    def program():
        left, right = torch.randn(BATCH * LENGTH, WIDTH), torch.randn(WIDTH, VOCABULARY)
        buffer = torch.randn(BATCH * LENGTH, VOCABULARY) * 2
        before = buffer + 1
        return WRITTEN_PRODUCTS[name](buffer, left, right), buffer, right, before

    check_sliced(program, backend)
    device = device_of(backend)
    with slicing(run := squeezed_run(backend, ALL, 1 << 30, exact=False)):
        actual = observe(program, run, device)[0]
    torch.testing.assert_close(actual, observe(program, device=device)[0], rtol=1e-3, atol=1e-4)
    assert any("mm" in text for text in run.report().substitutions)


def test_a_finished_budget_is_freed_without_a_collection():
    gc.disable()
    try:
        with superneurons.budget("auto", device="cpu") as run:
            tiling = weakref.ref(tiling_of(run))
        del run
        assert tiling() is None
    finally:
        gc.enable()


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return tensor * 2


READS = {
    "after the budget": lambda tensor: tensor,
    "tolist": lambda tensor: tensor[1, :2].tolist(),
    "numpy": lambda tensor: torch.from_numpy(tensor.cpu().numpy()),
    "item": lambda tensor: tensor[2, 5, 7].item(),
    "printed": str,
    "saved": saved_and_loaded,
    "copied": copy.deepcopy,
    "the last token": lambda tensor: tensor[:, -1].softmax(-1),
    "some columns": lambda tensor: tensor[..., 3:9] + 1,
    "transposed": lambda tensor: tensor.transpose(1, 2) + 1,
    "another type": lambda tensor: tensor.view(torch.int32) + 1,
    "indexed": lambda tensor: tensor[torch.tensor([2, 0])],
    "summed": torch.sum,
    "argmax": lambda tensor: tensor.argmax(-1),
    "maximum": lambda tensor: tuple(tensor.max(-1, keepdim=True)),
    "normed": lambda tensor: functional.layer_norm(tensor, [VOCABULARY], torch.randn(VOCABULARY)),
    "partly written": lambda tensor: (tensor[1].add_(1), tensor),
    "written after a read": lambda tensor: (tensor + 1, tensor.mul_(3), tensor - 1),
    "a long chain": lambda tensor: sum([tensor] * 40),
    "a custom function": Doubled.apply,
    "compared": lambda tensor: torch.equal(tensor, tensor),
    "mixed by a weight": lambda tensor: torch.lerp(tensor, -tensor, torch.rand(BATCH, LENGTH, 1)),
    "shared": lambda tensor: tensor.share_memory_(),
    "as labels": lambda tensor: cross_entropy(tensor[:1, :9], (tensor > -5).long()[0, 0, :9]),
}


@on_each_device
@pytest.mark.parametrize("name", READS)
def test_the_program_reads_the_right_bytes(name, backend):
    check_sliced(lambda: READS[name](torch.randn(BATCH, LENGTH, VOCABULARY).log_softmax(-1)), backend)


WRITES = {
    "an op": lambda source: source.add_(1),
    "a view": lambda source: source[1, 2].zero_(),
    "a list": lambda source: torch._foreach_mul_([source, torch.ones(3)], 2),
    "out": lambda source: torch.neg(torch.ones_like(source), out=source),
    "a resize": lambda source: source.untyped_storage().resize_(0),
}


@on_each_device
@pytest.mark.parametrize("name", WRITES)
def test_a_later_write_to_its_source_leaves_a_deferred_tensor_alone(name, backend):
    def program():
        result = (source := torch.randn(BATCH, LENGTH, VOCABULARY)) * 2
        WRITES[name](source)
        return result

    check_sliced(program, backend)


def lent_by_numpy():
    array = torch.randn(LENGTH, VOCABULARY).numpy().copy()
    result = torch.from_numpy(array) * 2
    array[:] = 0
    return result


def a_weight_lent_to_numpy():
    weight = torch.nn.Parameter(torch.randn(LENGTH, VOCABULARY))
    array = weight.detach().numpy()
    result = weight * 2
    array[:] = 0
    return result


def changed_by_a_callback():
    result = (source := torch.randn(LENGTH, VOCABULARY)) * 2
    source.apply_(abs)
    return result


def part_of_a_sparse_tensor():
    source = torch.randn(LENGTH, VOCABULARY).to_sparse()
    result = source.values() * 2
    source.div_(3)
    return result


def under_another_default_type():
    result = torch.randint(9, (LENGTH, VOCABULARY)) / 7
    torch.set_default_dtype(torch.float64)
    try:
        return result.sum()
    finally:
        torch.set_default_dtype(torch.float32)


def gelu_of_some_rows():
    return functional.gelu((torch.randn(4, 64, 128) * 2)[:, :-1])


def one_channel_last():
    images = (torch.randn(8, 32, 32, 1) * 2).permute(0, 3, 1, 2)
    result = torch.nn.Conv2d(1, 16, 3)(images - 0.5)
    return result, result.stride()


class ReadsItsGradientNatively(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        torch._C.TensorBase.data_ptr(gradient)  # as compiled code does
        return gradient


def a_native_backward():
    return language_model(
        lambda logits, labels: cross_entropy(ReadsItsGradientNatively.apply(logits), labels)
    )()


@needs_paging
@pytest.mark.parametrize(
    "program",
    [
        *(lent_by_numpy, a_weight_lent_to_numpy, changed_by_a_callback, part_of_a_sparse_tensor),
        *(under_another_default_type, gelu_of_some_rows, one_channel_last, a_native_backward),
    ],
)
def test_what_an_ops_arguments_dont_show_is_respected(program):
    check_sliced(program, "pool")


@needs_paging
def test_a_chain_that_mixes_distant_rows_is_cut_before_its_work_explodes(made_whole):
    def program():
        pair = torch.randn(2, 32, VOCABULARY)
        for _ in range(14):
            pair = torch.stack([pair[0] + pair[1], pair[0] - pair[1]])
        return pair[0, 0].clone()

    check_sliced(program, "pool")
    assert 4 * 32 * VOCABULARY in made_whole


@needs_paging
def test_a_late_error_leaves_other_deferred_tensors_readable():
    kept = []

    def program():
        source = torch.ones(LENGTH, VOCABULARY)
        kept.extend([source.gather(-1, torch.full(source.shape, 999)), source * 2])

    with slicing(run := squeezed_run("pool", ALL, 1 << 30)), pytest.raises(RuntimeError, match="999"), run:
        program()
    assert kept[1].sum() == 2 * LENGTH * VOCABULARY


@needs_paging
@pytest.mark.parametrize("exported_first", [False, True])
def test_a_write_through_numpy_leaves_a_deferred_tensor_alone(exported_first):
    def program():
        source = torch.randn(LENGTH, VOCABULARY)
        array = source.numpy() if exported_first else None
        result = source * 2
        (source.numpy() if array is None else array)[:] = 0
        return result

    check_sliced(program, "pool")


@on_each_device
def test_a_read_on_another_thread_raises_until_the_tensor_is_whole(backend):
    outcomes = []

    def read_elsewhere(tensor):
        def read():
            try:
                outcomes.append(tensor.sum().item())
            except RuntimeError as error:
                outcomes.append(error)

        (thread := threading.Thread(target=read)).start()
        thread.join()

    with slicing(run := squeezed_run(backend, ALL, 1 << 30)), run:
        tensor = torch.ones(LENGTH, VOCABULARY, device=device_of(backend)) * 2
        read_elsewhere(tensor)
        tensor.data_ptr()
        read_elsewhere(tensor)
    assert isinstance(outcomes[0], RuntimeError)
    assert outcomes[1] == 2 * LENGTH * VOCABULARY


@on_each_device
def test_backward_can_run_after_the_budget(backend):
    def forward():
        logits = torch.randn(BATCH, LENGTH, VOCABULARY, requires_grad=True)
        return logits, cross_entropy(logits * 2, torch.randint(VOCABULARY, (BATCH, LENGTH)))

    with slicing(run := squeezed_run(backend, ALL, 1 << 30)):
        results = [observe(forward, each, device_of(backend))[0] for each in (None, run)]
    assert differences(*(torch.autograd.grad(loss, logits) for logits, loss in results)) == []
    assert run.report().sliced_ops


@needs_paging
def test_an_invalid_target_gets_pytorchs_own_error():
    with (
        slicing(run := squeezed_run("pool", ALL, 1 << 30)),
        run,
        pytest.raises(IndexError, match="Target 999"),
    ):
        cross_entropy(torch.randn(BATCH, LENGTH, VOCABULARY), torch.full((BATCH, LENGTH), 999))


@needs_paging
def test_predictions_leave_out_the_step_in_which_slicing_began():
    run, weight = squeezed_run("pool", ALL, 1 << 30), torch.ones(256, 256, requires_grad=True)
    with run:
        whole = weight.sin().cos().exp()
        with slicing(run):
            whole.tanh().sum().backward()
            for _ in range(4):
                (weight * weight[:8].double().sin().sum()).tanh().sum().backward()
    assert run.report().sliced_ops
    assert not any(op.name == "cos" for op in run.report()._basis.step.trace.ops)
