"""Ops and chains that are larger than their budget, judged by the kernel's or the allocator's own peak."""

import contextlib
import gc
import hashlib
import tempfile
import weakref
from functools import partial

import pytest
import torch
from fresh import MIB, held_bytes, in_fresh_process, peak_bytes, warm_math_library
from gpu_budgets import check_in_budget
from harness import differences, needs_cuda, needs_paging
from torch.nn import functional

import superneurons

GIB = 1 << 30


def digest(*tensors):
    """It reads a piece at a time, so as to take no room."""
    hashed = hashlib.sha256()
    for tensor in tensors:
        for piece in tensor.detach().view(-1).split(MIB):
            hashed.update(piece.to("cpu", copy=True).numpy())
    return hashed.hexdigest()


def big_vocabulary():
    """Its logits take 128 MiB, and it keeps them through the update."""
    head, hidden = torch.nn.Linear(16, 16384), torch.randn(2048, 16)
    labels = torch.randint(16384, (2048,))
    for _ in range(2):
        logits = head(hidden)
        functional.cross_entropy(logits, labels).backward()
        gradient, head.weight.grad = head.weight.grad, None
        head.weight.data.sub_(gradient)
    return gradient[::64].tolist(), logits[::256, :64].clone().tolist()


def joined_logits():
    """Each copy of the result takes 192 MiB."""
    joined = torch.randn(128, 3, 16384)
    for _ in range(7):
        joined = torch.cat([joined, torch.randn(128, 3, 16384)])
    return digest(joined, joined.argmax(-1))


def one_large_weight():
    """It takes 64 MiB, as do its gradient and each moment."""
    weight = torch.nn.Parameter(torch.randn(16 * MIB + 5))
    optimizer = torch.optim.AdamW([weight], fused=True)
    for _ in range(2):
        weight.grad = None
        weight.grad = torch.randn_like(weight)
        optimizer.step()
    return digest(weight, optimizer.state[weight]["exp_avg_sq"])


def larger_than_the_budget():
    """The result takes 256 MiB, and outlives the budget."""
    return torch.randn(4096, 1) * torch.randn(16384)


def source_that_is_overwritten():
    """The source takes 128 MiB, as does the copy of it that the result needs."""
    source = torch.randn(2048, 1) * torch.randn(16384)
    source.data_ptr()  # This makes it whole.
    doubled = torch.cat([source, source])
    source.zero_()
    return digest(doubled[::256].clone())


def chunked_by_hand():
    """Its buffer takes 192 MiB."""
    hidden, weight = torch.randn(3072, 16), torch.randn(16384, 16)
    buffer, gradient = torch.ones(3072, 1) * torch.ones(16384), torch.zeros_like(weight)
    for _ in range(2):
        torch.mm(hidden, weight.t(), out=buffer)
        gradient.addmm_(buffer.t(), hidden, alpha=1 / 3072)
    return gradient[::64].tolist()


def _measured(program, spare_bytes, **options):
    warm_math_library()
    if program is one_large_weight:
        torch.optim.SGD([torch.zeros(1)])  # An optimizer imports the compiler.
    torch.manual_seed(0)
    budget_bytes = held_bytes() + spare_bytes
    with superneurons.budget(budget_bytes, device="cpu", **options) as run:
        result = program()
    assert peak_bytes() <= budget_bytes
    assert run.report().sliced_ops
    return digest(result) if isinstance(result, torch.Tensor) else result


def plainly(program):
    torch.manual_seed(0)
    result = program()
    return digest(result) if isinstance(result, torch.Tensor) else result


@needs_paging
@pytest.mark.parametrize(
    ("program", "spare_mib"),
    [
        (big_vocabulary, 240),
        pytest.param(joined_logits, 240, marks=pytest.mark.full_size),
        (one_large_weight, 160),
        (larger_than_the_budget, 160),
        (source_that_is_overwritten, 100),
    ],
)
def test_the_budget_holds_with_the_same_bits(program, spare_mib):
    actual = in_fresh_process(_measured, program, spare_mib * MIB)
    assert differences(plainly(program), actual) == []


def _is_freed_after_slicing():
    def slice_an_op():
        bystander = torch.ones(1)
        larger_than_the_budget()
        return weakref.ref(bystander)

    gc.disable()
    return slice_an_op()() is None


@needs_paging
def test_the_op_that_starts_slicing_leaves_its_callers_tensors_to_be_freed_at_once():
    assert in_fresh_process(_measured, _is_freed_after_slicing, 160 * MIB)


def _first_exactly(program, spare_bytes, stops_at):
    torch.manual_seed(0)
    with (
        pytest.raises(superneurons.BudgetError, match=rf"at {stops_at}(.|\n)*exact=False"),
        superneurons.budget(held_bytes() + spare_bytes, device="cpu"),
    ):
        program()
    return _measured(program, spare_bytes, exact=False)


@needs_paging
def test_logits_that_can_never_be_whole_need_exact_false_and_the_error_says_so():
    actual = in_fresh_process(_first_exactly, big_vocabulary, 120 * MIB, "addmm in Linear")
    torch.testing.assert_close(actual, plainly(big_vocabulary), rtol=1e-3, atol=1e-6)


@needs_paging
def test_a_buffer_of_logits_that_never_fits_needs_exact_false_and_the_error_says_so():
    actual = in_fresh_process(_first_exactly, chunked_by_hand, 120 * MIB, "mm")
    torch.testing.assert_close(actual, plainly(chunked_by_hand), rtol=1e-3, atol=1e-4)


@needs_cuda
@pytest.mark.parametrize(
    ("program", "spare_mib"),
    [(big_vocabulary, 260), (joined_logits, 260), (one_large_weight, 200), (source_that_is_overwritten, 100)],
)
def test_a_gpu_holds_the_budget_with_the_same_bits(program, spare_mib):
    assert check_in_budget(program, spare_mib).sliced_ops


# Unchanged Hugging Face models


def _build(name):
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 65536}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 32}
    config = transformers.AutoConfig.for_model(name, **sizes, **heads, use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(config)


def _pretrained_with_lora(*, checkpointed=False):
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M", dtype=torch.float32
    )
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")).train()


def _loop(model, tokens):
    optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)

    def train():
        for _ in range(2):
            optimizer.zero_grad()
            outputs = model(input_ids=tokens, labels=tokens, use_cache=False)
            outputs.loss.backward()
            optimizer.step()

    return train


def _trainer(library, model, tokens):
    import datasets
    import transformers

    data = datasets.Dataset.from_dict({"input_ids": tokens.tolist(), "labels": tokens.tolist()})
    settings = {"per_device_train_batch_size": len(tokens), "max_steps": 2, "use_cpu": True, "bf16": False}
    settings |= {"output_dir": tempfile.mkdtemp(), "save_strategy": "no", "gradient_checkpointing": False}
    if library == "transformers":
        return transformers.Trainer(
            model, transformers.TrainingArguments(**settings), train_dataset=data
        ).train
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    arguments = trl.SFTConfig(**settings, loss_type="nll")
    return trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer).train


def _train(build, shape, prepare, size=None, spare_bytes=None, **options):
    warm_math_library()
    torch.manual_seed(0)
    model = build()
    train = prepare(model, torch.randint(model.config.vocab_size, shape))
    gradients = {}

    def keep_first_gradient(weight):
        gradients.setdefault(weight, weight.grad.flatten()[:MIB].clone())

    for weight in filter(lambda each: each.requires_grad, model.parameters()):
        weight.register_post_accumulate_grad_hook(keep_first_gradient)
    resting_bytes = held_bytes()
    size = size or (spare_bytes and resting_bytes + spare_bytes)
    with superneurons.budget(size, **options) if size else contextlib.nullcontext() as run:
        train()
    print(f"{(peak_bytes() - resting_bytes) / GIB:.2f} GiB added, {peak_bytes() / GIB:.2f} GiB in all")
    if size:
        assert peak_bytes() <= size
        # SFTTrainer takes its loss a few rows at a time, so for it paging may be enough.
        assert run.report().sliced_ops or run.report().page_written_bytes > GIB
    return digest(*model.parameters()), torch.cat(list(gradients.values())).numpy()


@pytest.mark.full_size
@needs_paging
@pytest.mark.parametrize(
    ("name", "prepare"),
    [
        ("llama", _loop),
        ("gemma2", _loop),
        ("qwen3", partial(_trainer, "transformers")),
        ("llama", partial(_trainer, "trl")),
    ],
    ids=["loop", "soft-capped", "Trainer", "SFTTrainer"],
)
def test_a_gibibyte_of_logits(name, prepare):
    train = partial(in_fresh_process, _train, partial(_build, name), (8, 512), prepare)
    weights, gradients = train()
    assert train(spare_bytes=3 * GIB // 2)[0] == weights
    error = train(spare_bytes=GIB // 2, exact=False)[1] - gradients
    assert (error**2).sum() <= 1e-6 * (gradients**2).sum()


@pytest.mark.full_size
@needs_paging
def test_lora_on_a_pretrained_model_with_long_sequences():
    train = partial(in_fresh_process, _train, _pretrained_with_lora)
    # Checkpointing gives this model plain PyTorch's bits, without the 16 GiB that plain PyTorch takes.
    weights, _ = in_fresh_process(_train, partial(_pretrained_with_lora, checkpointed=True), (1, 4096), _loop)
    assert train((1, 4096), _loop, 3 * GIB // 2)[0] == weights
    train((1, 8192), _loop, 5 * GIB // 4, exact=False)
