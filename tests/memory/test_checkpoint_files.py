"""A weight that came unchanged from a checkpoint has that file as its copy, whatever becomes of the file."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from disk_faults import files_limited_to
from gpu_budgets import MIB, start_afresh
from harness import CUDA, needs_cuda, needs_paging, page_out
from large_loops import Job, digest_of

import model_gpu
import superneurons
from superneurons._memory.paging import pages

every_device = pytest.mark.parametrize("device", [pytest.param("cpu", marks=needs_paging), CUDA])
every_format = pytest.mark.parametrize("kind", ["torch", "safetensors"])


def weights(shift=0):
    """None is a whole number of pages long, and each has several blocks."""
    return {f"layer{number}": torch.arange(600_001.0) + number + shift for number in range(4)}


def save(state, path, kind):
    torch.save(state, path) if kind == "torch" else pytest.importorskip("safetensors.torch").save_file(
        state, path
    )


def mapped(path, kind):
    return (
        torch.load(path, mmap=True) if kind == "torch" else sys.modules["safetensors.torch"].load_file(path)
    )


def load(path, kind, device):
    """Reads all of it, as a first step would."""
    state = {name: each.to(device) for name, each in mapped(path, kind).items()}
    assert holds(state)
    return state


def holds(state, shift=0):
    return all(torch.equal(state[name].cpu(), expected) for name, expected in weights(shift).items())


def new_budget(device):
    gc.collect()
    return superneurons.budget(device=device, **({"host_limit": 0} if device == "cuda" else {}))


def written_for(state):
    """Other tests' tensors may be paged too, so the report's total won't do."""
    return sum(pages.find(each.untyped_storage()).copy.written_bytes for each in state.values())


def _overwrite(path, kind, state):
    with open(path, "r+b") as file:
        file.write(bytes(4 * MIB))


def _replace(path, kind, state):
    path.with_name("new").touch()
    path.with_name("new").replace(path)


def _save_through_link(path, kind, state):
    path.with_name("link").symlink_to(path)
    save(weights(7), path.with_name("link"), kind)


FATES = {
    "kept": lambda path, kind, state: None,
    "removed": lambda path, kind, state: path.unlink(),
    "replaced": _replace,
    "saved over": lambda path, kind, state: save(weights(7), path, kind),
    "saved over by itself": lambda path, kind, state: save(state, path, kind),
    "saved through a link": _save_through_link,
    "emptied": lambda path, kind, state: Path(path).write_bytes(b""),
    "truncated": lambda path, kind, state: os.truncate(path, 10),
    "edited": _overwrite,
}


@every_device
@every_format
@pytest.mark.parametrize("fate", FATES)
def test_nothing_is_written_and_nothing_is_lost(device, kind, fate, tmp_path):
    save(weights(), path := tmp_path / "weights", kind)
    with new_budget(device) as run:
        state = load(path, kind, device)
        page_out(run, *state.values())
        FATES[fate](path, kind, state)
        assert holds(state)
        page_out(run, *state.values())
        assert not written_for(state)
    assert holds(state)
    if fate.startswith("saved"):
        loaded = mapped(path.with_name("link") if fate.endswith("link") else path, kind)
        assert holds(loaded, 0 if fate.endswith("itself") else 7)


@every_device
def test_a_save_that_fails_leaves_the_checkpoint_as_it_was(device, tmp_path):
    save(weights(), path := tmp_path / "weights", "safetensors")
    with new_budget(device) as run:
        page_out(run, *(state := load(path, "safetensors", device)).values())
        with files_limited_to(MIB), pytest.raises(sys.modules["safetensors"].SafetensorError):
            save(weights(7), path, "safetensors")
        assert holds(state)
    assert holds(mapped(path, "safetensors"))
    assert list(tmp_path.iterdir()) == [path]


@every_device
def test_tensors_that_share_their_bytes_in_the_file_dont_share_a_write(device, tmp_path):
    save(weights(), path := tmp_path / "weights", "torch")
    with new_budget(device) as run:
        first, second = load(path, "torch", device), load(path, "torch", device)
        page_out(run, *first.values(), *second.values())
        views = {name: each[:] for name, each in first.items()}
        for each in views.values():
            each.add_(1)
        page_out(run, *first.values(), *second.values())
        assert holds(first, 1)
        assert holds(second)
    assert holds(torch.load(path))


@needs_cuda
def test_a_write_after_the_budget_that_has_nowhere_to_go_raises(tmp_path):
    save(weights(), path := tmp_path / "weights", "torch")
    with superneurons.budget(device="cuda", host_limit="1MiB", disk_limit=0) as run:
        page_out(run, *(state := load(path, "torch", "cuda")).values())
    with pytest.raises((RuntimeError, superneurons.SpillError), match="Raise disk_limit"):
        state["layer0"].add_(1)
    assert holds(state)


@every_device
def test_it_can_be_saved_over_after_the_budget(device, tmp_path):
    save(weights(), path := tmp_path / "weights", "torch")
    with new_budget(device) as run:
        page_out(run, *(state := load(path, "torch", device)).values())
    for each in state.values():
        each.add_(1)
    torch.save(state, path)
    assert holds(state, 1)
    assert holds(torch.load(path), 1)


@every_device
@pytest.mark.parametrize("when", ["in the mapping", "once loaded", "once paged"])
def test_a_weight_that_was_changed_is_written(device, when, tmp_path):
    save(weights(), path := tmp_path / "weights", "torch")
    with new_budget(device) as run:
        state = torch.load(path, mmap=True)
        state = {name: each.add_(1) if when == "in the mapping" else each for name, each in state.items()}
        state = {name: each.to(device) for name, each in state.items()}
        assert holds(state, when == "in the mapping")
        if when == "once paged":
            page_out(run, *state.values())
        for each in state.values() if when != "in the mapping" else ():
            each.add_(1)
        page_out(run, *state.values())
        assert written_for(state)
        assert holds(state, 1)
    assert holds(torch.load(path))


def _change_elsewhere(path, *, hides_it=False):
    code = f"import os; s = os.stat(p := {str(path)!r}); os.pwrite(os.open(p, os.O_RDWR), b'xyz', 1 << 20)"
    code += "; os.utime(p, ns=(s.st_atime_ns, s.st_mtime_ns))" * hides_it
    subprocess.run([sys.executable, "-c", code], check=True)


@every_device
@pytest.mark.parametrize("hides_it", [False, True])
def test_a_change_by_another_process_raises(device, hides_it, tmp_path):
    save(weights(), path := tmp_path / "weights", "safetensors")
    with new_budget(device) as run:
        page_out(run, *(state := load(path, "safetensors", device)).values())
        _change_elsewhere(path, hides_it=hides_it)
        with pytest.raises(superneurons.SpillError, match="weights', which has changed"):
            holds(state)
    del state
    gc.collect()


@needs_cuda
def test_a_file_that_changed_before_it_was_needed_is_not_used(tmp_path):
    save(weights(), path := tmp_path / "weights", "safetensors")
    with new_budget("cuda") as run:
        state = load(path, "safetensors", "cuda")
        _change_elsewhere(path)
        page_out(run, *state.values())
        assert written_for(state)
        assert holds(state)


def _mapped_bytes(folder):
    return sum(each.rss for each in psutil.Process().memory_maps() if each.path.startswith(str(folder)))


def _pinned_bytes():
    """Only the model GPU counts them."""
    return model_gpu.counts().pinned_bytes if model_gpu.is_active() else 0


def _with_lora(model, steps=4):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"]))
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    optimizer = torch.optim.AdamW(trained.values())
    for _ in range(steps):
        tokens = torch.randint(model.config.vocab_size, (1, 16), device="cuda")
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return digest_of(trained)


@needs_cuda
@pytest.mark.parametrize(
    "way", ["device_map", *(pytest.param(each, marks=pytest.mark.full_size) for each in ("to", "cast"))]
)
def test_lora_on_shards_that_are_three_times_the_card_and_the_host(way, tmp_path):
    pytest.importorskip("transformers")
    (model := Job(768, 9, torch.float32).model("cpu")).save_pretrained(tmp_path, max_shard_size="40MB")
    model_bytes, kind = sum(each.nbytes for each in model.parameters()), type(model)
    del model

    def load_model():
        options = {"device_map": None if way == "to" else "cuda", "use_kernels": False}
        model = kind.from_pretrained(
            tmp_path, dtype=torch.bfloat16 if way == "cast" else torch.float32, **options
        )
        return model.to("cuda")

    expected = _with_lora(load_model())
    budget_bytes = start_afresh() + 56 * MIB
    pinned_bytes = _pinned_bytes()
    assert model_bytes > 3 * (56 + 16) * MIB
    with superneurons.budget(budget_bytes, host_limit="16MiB") as run:
        model = load_model()
        assert _mapped_bytes(tmp_path) < model_bytes // 10
        assert _with_lora(model) == expected
        assert _mapped_bytes(tmp_path) < model_bytes // 10
        assert _pinned_bytes() - pinned_bytes <= 16 * MIB
    report = run.report()
    assert torch.cuda.max_memory_reserved() <= budget_bytes
    assert report.page_read_bytes > 2 * model_bytes
    assert (
        (model_bytes // 4 < report.page_written_bytes < model_bytes)
        if way == "cast"
        else report.page_written_bytes < 4 * MIB
    )


@needs_cuda
def test_diffusers_loads_a_model_that_is_larger_than_the_card(tmp_path):
    kind = pytest.importorskip("diffusers").FluxTransformer2DModel
    model = kind(num_layers=2, num_single_layers=4, num_attention_heads=4, joint_attention_dim=64)
    model.save_pretrained(tmp_path, max_shard_size="40MB")
    with superneurons.budget(start_afresh() + 48 * MIB, host_limit="16MiB") as run:
        for loaded in (
            kind.from_pretrained(tmp_path).to("cuda"),
            kind.from_pretrained(tmp_path, device_map="cuda"),
        ):
            assert digest_of(loaded.state_dict()) == digest_of(model.state_dict())
    assert run.report().page_read_bytes > 128 * MIB
    assert not run.report().page_written_bytes
