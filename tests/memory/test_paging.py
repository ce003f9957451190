"""Paged tensors stay valid for whatever touches them, and models larger than the budget train within it."""

import contextlib
import copy
import functools
import hashlib
import io
import os
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from disk_faults import files_limited_to, flip_one_bit, spill_path
from fresh import MIB, held_bytes, in_fresh_process, peak_bytes, warm_math_library
from harness import (
    ALL,
    AMPLE,
    PAGE,
    assert_same_bits,
    memory_of,
    needs_cuda,
    needs_paging,
    page_out,
    squeezed_run,
)
from programs import mlp, train
from torch import nn

import superneurons
from superneurons._base import heap
from superneurons._memory.paging import pages
from superneurons._variants import splitting

pytestmark = needs_paging


def saved_and_loaded(tensor):
    torch.save({"weight": tensor}, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))["weight"]


READERS = {
    "an op": torch.clone,
    "numpy": lambda tensor: torch.from_numpy(tensor.numpy().copy()),
    "dlpack": torch.from_dlpack,
    "tolist": lambda tensor: torch.tensor(tensor.tolist()),
    "torch.save": saved_and_loaded,
    "deepcopy": copy.deepcopy,
    "shared memory": torch.Tensor.share_memory_,
    "resizing": lambda tensor: tensor.resize_(100_000)[:50_000],
}


@pytest.mark.parametrize("is_inside", [True, False], ids=["read inside", "read after"])
@pytest.mark.parametrize("made_inside", [True, False], ids=["pool", "malloc"])
@pytest.mark.parametrize("reader", READERS)
def test_every_reader_sees_its_bytes(reader, made_inside, is_inside):
    tensor = torch.arange(50_000.0)
    with superneurons.budget(device="cpu") as run:
        tensor = tensor.clone() if made_inside else tensor
        view = tensor[7::1000]
        page_out(run, tensor)
        seen = READERS[reader](tensor) if is_inside else None
    seen = seen if is_inside else READERS[reader](tensor)
    assert torch.equal(seen, torch.arange(50_000.0))
    assert repr(view) == repr(torch.arange(7.0, 50_000, 1000))


def test_writes_through_numpy_are_kept_before_during_and_after_paging():
    with superneurons.budget(device="cpu") as run:
        tensor = torch.zeros(MIB)
        array = tensor.numpy()
        for round_number in range(1, 4):
            page_out(run, tensor)
            array[::5000] += 1
            assert tensor[::5000].eq(2 * round_number - 1).all()
            page_out(run, tensor)
            assert tensor.max() == 2 * round_number - 1  # back in, with a copy that is still current
            array[::5000] += 1
    assert array[::5000].tolist() == [6] * 210


def test_no_write_from_another_thread_is_lost():
    with superneurons.budget(device="cpu") as run:
        tensor = torch.zeros(64, 1024, dtype=torch.int32)
        array, stop, counts = tensor.numpy(), threading.Event(), []

        def write():
            while not stop.wait(0.002 * (len(counts) % 3)):
                counts.append(np.add(array, 1, out=array) is array)

        page_out(run, tensor)  # The writer may make every later copy outdated.
        writer = threading.Thread(target=write)
        writer.start()
        for _ in range(300):
            page_out(run)
            tensor.sum()
        stop.set()
        writer.join()
    assert run.report().page_read_bytes
    assert (array == len(counts)).all()


def test_unchanged_bytes_are_written_once():
    with superneurons.budget(device="cpu") as run:
        frozen = torch.ones(MIB)
        page_out(run, frozen)
        written_bytes = run.report().page_written_bytes
        for _ in range(5):
            assert frozen.sum() == MIB
            page_out(run, frozen)
    assert (run.report().page_written_bytes, run.report().page_read_bytes) == (
        written_bytes,
        5 * frozen.nbytes,
    )


def test_a_loaded_checkpoint_is_paged_with_its_updates_and_its_file_is_left_alone(tmp_path):
    torch.save([torch.ones(30_001), torch.ones(30_001)], tmp_path / "weights.pt")
    first, second = torch.load(tmp_path / "weights.pt", mmap=True)
    first.add_(1)
    assert second.min() == 1
    with superneurons.budget(device="cpu") as run:
        page_out(run, first, second)
        second.add_(first)
        page_out(run, first, second)
    assert (first.unique().item(), second.unique().item()) == (2, 3)
    assert all(tensor.eq(1).all() for tensor in torch.load(tmp_path / "weights.pt"))


def test_a_second_run_takes_over_what_the_first_left_paged():
    runs = [superneurons.budget(device="cpu") for _ in range(2)]
    tensor = torch.zeros(MIB)
    for run in runs * 2:
        with run:
            page_out(run, tensor.add_(1))
    assert tensor.eq(4).all()


def _fork_while_paged():
    with superneurons.budget(device="cpu") as run:
        tensor = torch.ones(MIB)
        page_out(run, tensor)
        wait, release = os.pipe()
        if not (child := os.fork()):
            tensor.numpy()[:9999] = 7
            os.read(wait, 1)
            os._exit(int(not (tensor.numpy()[9999:] == 1).all()))
        for _ in range(4):
            page_out(run, tensor.add_(1))
        os.write(release, b".")
        return os.waitpid(child, 0)[1], tensor.unique().tolist()


def test_a_forked_child_and_its_parent_see_only_their_own_writes():
    assert in_fresh_process(_fork_while_paged) == (0, [5])


def test_a_damaged_copy_raises_and_never_trains():
    with superneurons.budget(device="cpu") as run:
        page_out(run)
        tensor = torch.ones(MIB)
        page_out(run, tensor)
        offset = pages.find(tensor.untyped_storage()).spill.offset
        flip_one_bit(spill_path(run), offset)
        with pytest.raises(superneurons.SpillError, match="checksum"):
            tensor.sum()


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adagrad", "RMSprop", "NAdam", "Adafactor"])
@pytest.mark.parametrize("style", ["single", "foreach", "fused"])
def test_optimizers_give_the_same_bits_with_their_lists_split(name, style):
    if style == "fused" and name not in ("SGD", "AdamW", "Adagrad"):
        pytest.skip("has no fused form")

    def program():
        model = mlp(4)
        options = ({} if style == "single" else {style: True}) | ({"momentum": 0.9} if name == "SGD" else {})
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01, **options)
        optimizer.register_step_pre_hook(
            lambda *_: nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=True) and None
        )
        return train(model, optimizer=optimizer)

    run = squeezed_run("pool", ALL)
    with mock.patch.multiple(splitting, _LEAST_GROUP_BYTES=0, _MOST_GROUP_BYTES=40_000):
        assert assert_same_bits(program, run).page_read_bytes


def digest_of(model):
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.numpy())
    return digest.hexdigest()


def wide_model():
    """128 MiB of weights."""
    torch.manual_seed(0)
    return nn.Sequential(*(layer for _ in range(32) for layer in (nn.Linear(1024, 1024), nn.LayerNorm(1024))))


def _train_wide_model(spare_bytes, built_first=False, accumulation=1):
    warm_math_library()
    torch.optim.AdamW([torch.ones(1)])  # its imports take memory
    size = spare_bytes and held_bytes() + spare_bytes
    model = wide_model() if built_first else None
    with superneurons.budget(size, device="cpu") if size else contextlib.nullcontext() as run:
        Path("/proc/self/clear_refs").write_text("5")  # the kernel's peak starts again here
        model = model or wide_model()
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        for _ in range(2):
            for _ in range(accumulation):
                model(torch.randn(8, 1024)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        digest = digest_of(model)
    return peak_bytes(), digest, run and run.report()


@functools.cache
def plain_digest(accumulation):
    return in_fresh_process(_train_wide_model, None, False, accumulation)[1]


@pytest.mark.parametrize(
    ("spare_bytes", "built_first", "accumulation"),
    [
        pytest.param(110 * MIB, False, 1, marks=pytest.mark.full_size),
        (110 * MIB, True, 1),
        pytest.param(400 * MIB, False, 3, marks=pytest.mark.full_size),
    ],
    ids=["built inside", "over the budget on entry", "outgrows it after steps that fit"],
)
def test_a_model_whose_state_is_larger_than_the_budget(spare_bytes, built_first, accumulation):
    peak, digest, report = in_fresh_process(_train_wide_model, spare_bytes, built_first, accumulation)
    assert peak <= report.budget_bytes
    assert report.page_written_bytes > 200 * MIB
    assert "over the budget" not in str(report)
    assert digest == plain_digest(accumulation)


def _fill_the_disk():
    size = held_bytes() + 100 * MIB
    with superneurons.budget(size, device="cpu", techniques=PAGE):
        model = wide_model()
        with files_limited_to(MIB), pytest.raises(superneurons.SpillError, match="too large"):
            model(torch.randn(8, 1024)).sum().backward()
        torch.save(model.state_dict(), "/dev/null")
        digest = digest_of(model)
    return digest == digest_of(wide_model()), peak_bytes()


def test_no_weight_is_lost_when_the_disk_fills():
    assert in_fresh_process(_fill_the_disk)[0]


def _fine_tune_with_lora(has_budget):
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2LMHeadModel

    warm_math_library()
    size = held_bytes() + 400 * MIB
    with superneurons.budget(size, device="cpu") if has_budget else contextlib.nullcontext() as run:
        torch.manual_seed(0)
        base = GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
        weight_bytes = sum(weight.nbytes for weight in base.parameters())
        model = get_peft_model(base, LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)).train()
        optimizer = torch.optim.AdamW(weight for weight in model.parameters() if weight.requires_grad)
        for _ in range(3):
            tokens = torch.randint(50_000, (1, 64))
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        digest = digest_of(model)
    return peak_bytes(), digest, weight_bytes, run and run.report()


@pytest.mark.full_size
def test_a_pretrained_model_is_fine_tuned_in_less_room_than_its_weights_take():
    peak, digest, weight_bytes, report = in_fresh_process(_fine_tune_with_lora, True)
    print(f"weights {weight_bytes >> 20} MiB, peak {peak >> 20} MiB\n{report}")
    assert peak <= report.budget_bytes
    assert report.page_written_bytes < weight_bytes * 1.2
    assert weight_bytes > 400 * MIB
    assert digest == in_fresh_process(_fine_tune_with_lora, False)[1]


def test_a_new_budget_pages_what_an_earlier_one_used_and_what_was_loaded_before():
    loaded, borrowed = saved_and_loaded(torch.ones(MIB)), torch.from_numpy(np.ones(MIB))
    with superneurons.budget(device="cpu") as run:
        page_out(run)
        used = sum([torch.ones(MIB)] * 50)
    with superneurons.budget(device="cpu") as run:
        page_out(run, used, loaded)
    assert not pages.is_out(borrowed.untyped_storage())
    assert (used.mean(), loaded.mean()) == (50, 1)


@needs_cuda
def test_a_frozen_weight_that_is_edited_outside_the_budget_is_copied_again():
    run = squeezed_run("cuda", PAGE, room_bytes=AMPLE)
    weight = nn.Parameter(torch.ones(MIB, device="cuda"), requires_grad=False)
    for value in (2, 3):
        with run:
            page_out(run, weight)
            assert weight.mean() == value - 1
        weight.fill_(value)


def test_foreach_ops_of_every_form_are_split():
    def program():
        tensors = [torch.rand(9000) for _ in range(5)]
        torch._foreach_addcmul_(tensors, tensors, tensors, torch.arange(5.0))
        return torch._foreach_pow(2.0, tensors), torch._foreach_mul(tensors, [1, 2, 3, 4, 5])

    run = squeezed_run("pool", PAGE)
    with mock.patch.object(splitting, "_MOST_GROUP_BYTES", 1):
        assert assert_same_bits(program, run).page_written_bytes


def test_searching_for_tensors_does_not_disturb_other_threads():
    with superneurons.budget(device="cpu"):
        searcher = threading.Thread(target=lambda: [heap.all_tensors() for _ in range(20)])
        searcher.start()
        while searcher.is_alive():
            assert len(tuple(number for number in range(5000))) == 5000


def test_a_loop_of_inference_leaves_no_records_behind():
    with superneurons.budget(device="cpu") as run, torch.no_grad():
        page_out(run)
        before = len(pages.everything())
        for _ in range(10_000):
            torch.ones(9000).sin()
        assert len(pages.everything()) <= before


def test_a_page_that_cannot_be_mapped_is_not_taken_for_progress():
    run, tensor = squeezed_run("pool", PAGE), torch.ones(MIB)
    memory = memory_of(run)
    with run, memory.lock:
        page_out(run, tensor)
        copy_type = type(pages.find(tensor.untyped_storage()).copy)
        tensor.add_(1)
        with mock.patch.object(copy_type, "page_out", return_value=False) as refusal:
            assert not all(memory.reclaimer.free_some(MIB) for _ in range(10))
        assert refusal.called


def test_state_that_another_run_found_first_can_be_paged():
    other, tensor = superneurons.budget(AMPLE, device="cpu"), torch.ones(MIB)
    with superneurons.budget(AMPLE, device="cpu") as run:
        memory_of(other).pager.find_all()  # Its report does this.
        page_out(run, tensor)
