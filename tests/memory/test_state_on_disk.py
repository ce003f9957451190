"""A GPU's state goes to disk when the host is full, and stays valid there for all code."""

import contextlib
import copy
import gc
import io
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from disk_faults import files_limited_to, flip_one_bit, spill_path
from gpu_budgets import MIB, card_filled, check_in_budget, start_afresh
from harness import ALL, needs_cuda, needs_native_core
from torch import nn

import model_gpu
import superneurons
from superneurons._backends import host_memory
from superneurons._memory.paging import pages

pytestmark = needs_cuda

SIDE, SPARE_MIB = 1024, 64


def on_disk(tensors):
    return [each for each in tensors if (page := pages.find(each.untyped_storage())) and page.is_unreachable]


def new_budget(**options):
    return superneurons.budget(start_afresh() + SPARE_MIB * MIB, **{"host_limit": "16MiB", **options})


def numbered(count=32):
    return [torch.full((SIDE, SIDE), float(number), device="cuda") for number in range(count)]


def are_numbered(tensors, shift=0):
    return all(each.cpu().eq(number + shift).all() for number, each in enumerate(tensors))


@pytest.mark.parametrize(
    ("techniques", "host_limit", "either_path"),
    [((*ALL, "update"), "32MiB", "pool"), (ALL, 0, "pool"), (ALL, "32MiB", "plain")],
    indirect=["either_path"],
)
def test_weights_gradients_and_optimizer_state_go_there(techniques, host_limit, either_path):
    seen = []

    def train():
        model = nn.Sequential(*(nn.Sequential(nn.Linear(SIDE, SIDE), nn.GELU()) for _ in range(12)))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(5):
            model(torch.randn(8, SIDE)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        seen[:] = on_disk(item for state in optimizer.state.values() for item in state.values())
        return model.state_dict(), optimizer.state_dict()["state"]

    spare_mib = SPARE_MIB + 48 * (either_path == "plain")
    assert check_in_budget(train, spare_mib, techniques=techniques, host_limit=host_limit).planned_steps >= 3
    assert seen


@pytest.mark.parametrize("spare_mib", [24, SPARE_MIB])
def test_a_graph_that_outlives_the_budget_replays_from_weights_on_disk(spare_mib, slow_link):
    def gradient(run):
        torch.manual_seed(0)
        with run, torch.device("cuda"):
            model = nn.Sequential(*(nn.Sequential(nn.Linear(SIDE, SIDE), nn.Tanh()) for _ in range(24)))
            inputs = torch.randn(256, SIDE, requires_grad=True)
            loss = model.requires_grad_(False)(inputs).sum()
        were_on_disk = bool(on_disk(model.parameters()))
        loss.backward()
        return inputs.grad.cpu(), were_on_disk

    expected, _ = gradient(contextlib.nullcontext())
    run = superneurons.budget(
        start_afresh() + spare_mib * MIB, host_limit=0, techniques=("recompute", "page")
    )
    actual, were_on_disk = gradient(run)
    assert torch.equal(actual, expected)
    assert were_on_disk
    assert run.report().recomputed_ops


def test_an_update_that_is_sliced_reaches_state_on_disk():
    def train():
        table = nn.Embedding(6 * SIDE, SIDE)
        optimizer = torch.optim.AdamW(table.parameters(), fused=True)
        for _ in range(3):
            table(torch.randint(6 * SIDE, (64,))).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return table.state_dict(), optimizer.state_dict()["state"]

    assert check_in_budget(train, SPARE_MIB, host_limit=0).sliced_ops


def test_a_sliced_op_may_read_the_storage_that_it_writes():
    def program():
        halves = torch.empty(2, 10 * SIDE, SIDE)
        halves[0], halves[1] = 1, 2
        factor = torch.full((10 * SIDE, SIDE), 5.0)
        halves[0].addcmul_(halves[1], factor)
        return [row.cpu() for row in halves[:, :: SIDE - 1].flatten(0, 1)]

    assert check_in_budget(program, 100, host_limit=0).sliced_ops


def _saved(tensors):
    torch.save(tensors, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


def _through_safetensors(tensors):
    library = pytest.importorskip("safetensors.torch")
    loaded = library.load(library.save({str(number): each for number, each in enumerate(tensors)}))
    return [loaded[str(number)] for number in range(len(tensors))]


READS = {
    "kernel": lambda tensors: (each * 1 for each in tensors),
    "cpu": lambda tensors: (each.cpu() for each in tensors),
    "view": lambda tensors: (each.detach().t()[3] for each in tensors),
    "set_": lambda tensors: (each.new_empty(0).set_(each.untyped_storage()) for each in tensors),
    "deepcopy": lambda tensors: map(copy.deepcopy, tensors),
    "item": lambda tensors: (torch.tensor(each[1, 1].item()) for each in tensors),
    "save": _saved,
    "safetensors": _through_safetensors,
}


def _use_in_every_way(tensors, skipped=()):
    assert len(on_disk(tensors)) >= 8
    assert [
        name for name, read in READS.items() if name not in skipped and not are_numbered(read(tensors))
    ] == []
    assert len({each.untyped_storage().data_ptr() for each in tensors}) == len(tensors)
    for each in tensors:
        each.add_(1)
    assert len(on_disk(tensors)) >= 8
    assert are_numbered(tensors, 1)
    assert len({each.data_ptr() for each in tensors}) == len(tensors)


def test_it_is_valid_inside_the_budget():
    with (run := new_budget()):
        _use_in_every_way(numbered())
    assert torch.cuda.max_memory_reserved() <= run.report().budget_bytes


def test_it_is_valid_afterwards_and_the_hooks_go_with_it():
    gc.collect()
    original = torch.Tensor.data_ptr
    with new_budget():
        tensors = numbered()
    _use_in_every_way(tensors)
    del tensors
    gc.collect()
    assert torch.Tensor.data_ptr is original


@pytest.mark.parametrize("options", [{"device": "cpu"}, {"techniques": ["recompute"]}, {"host_limit": 0}])
def test_it_is_valid_in_another_budget(options):
    with new_budget():
        tensors = numbered()
    with superneurons.budget(**options):
        assert on_disk(tensors)
        assert are_numbered(tensors)


@pytest.mark.parametrize("is_older", [False, pytest.param(True, marks=needs_native_core)])
def test_it_is_valid_on_another_thread(is_older):
    with ThreadPoolExecutor(1) as pool:
        if is_older:
            pool.submit(int).result()
        with (run := new_budget()):
            tensors = numbered()
            # Only the thread that entered the budget can make room for new tensors.
            pool.submit(_use_in_every_way, tensors, ("kernel", "deepcopy", "view", "set_")).result()
            assert are_numbered(tensors, 1)
        assert torch.cuda.max_memory_reserved() <= run.report().budget_bytes
        assert pool.submit(are_numbered, tensors, 1).result()


def test_pickle_and_the_methods_of_a_storage_reach_it():
    def use(tensors):
        number = next(number for number, each in enumerate(tensors) if number > 1 and on_disk([each]))
        tensor, storage = tensors[number], tensors[number].untyped_storage()
        pickled, last_byte = pickle.dumps(tensor), storage[-1]
        storage.fill_(1)
        storage[4] = 2
        assert tensor.cpu().view(torch.uint8)[0, 3:6].tolist() == [1, 2, 1]
        assert pickle.loads(pickled).cpu().eq(number).all()
        assert last_byte == torch.tensor(float(number)).untyped_storage()[-1]
        tensors[number] = torch.empty(0)

    with new_budget():
        use(tensors := numbered(24))
    use(tensors)


def test_one_op_borrows_no_more_than_half_of_the_hosts_memory(monkeypatch):
    with new_budget(), ThreadPoolExecutor(1) as pool:
        tensors = numbered()
        # Each operand fits, as the last that are free always do.
        monkeypatch.setattr(host_memory, "available_bytes", lambda: 16 * MIB)
        with pytest.raises(
            (RuntimeError, superneurons.SpillError), match="neither the GPU nor the host has room"
        ):
            pool.submit(torch._foreach_add_, on_disk(tensors), 1).result()
        assert are_numbered(tensors)


@pytest.mark.parametrize(
    "method", [name for name in ("data_ptr", "const_data_ptr") if hasattr(torch.Tensor, name)]
)
def test_a_module_and_an_optimizer_get_an_address_that_a_kernel_can_use(method):
    def is_real(tensor):
        return getattr(tensor, method)() == torch._C.TensorBase.data_ptr(tensor)

    class Launcher(nn.Module):
        def forward(self, tensor):
            return is_real(tensor)

    class Stepper(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            return is_real(self.param_groups[0]["params"][0])

    def check(tensors):
        first, second, *_ = on_disk(tensors)
        assert Launcher()(first)
        assert Stepper([second], {}).step()

    with new_budget():
        check(tensors := numbered(24))
    with card_filled(left_mib=256):
        check(tensors)


def test_a_library_that_keeps_an_address_gets_a_real_one():
    with new_budget():
        tensors = numbered()
    first, second, *_ = on_disk(tensors)
    torch.from_dlpack(first).fill_(-1)
    second.resize_(2, SIDE, SIDE)[1] = 0
    assert first.eq(-1).all()
    assert second[0].eq(second[0, 0, 0]).all()
    assert not on_disk([first, second])


def test_an_address_that_was_never_seen_raises():
    with new_budget():
        tensors = numbered()
    with pytest.raises(RuntimeError, match="paged this tensor to disk"):
        torch._C.TensorBase.data_ptr(on_disk(tensors)[0])


def test_a_full_disk_loses_nothing():
    tensors = []
    with (
        new_budget(),
        files_limited_to(10 * MIB),
        pytest.raises(superneurons.SpillError, match="Couldn't write"),
    ):
        tensors.extend(torch.full((SIDE, SIDE), float(number), device="cuda") for number in range(32))
    assert on_disk(tensors)
    assert are_numbered(tensors)


def test_a_write_that_fails_after_the_budget_loses_nothing():
    with new_budget():
        tensors = numbered(24)
    tensor = on_disk(tensors)[-1]
    expected = tensor.cpu() + 1
    with files_limited_to(1):
        tensor.add_(1)
    assert not on_disk([tensor])
    assert torch.equal(tensor.cpu(), expected)


def test_a_read_that_fails_raises_its_cause_wherever_it_is_made():
    with new_budget() as run:
        tensor = on_disk(numbered(24))[0]
        os.truncate(spill_path(run), 0)
        with pytest.raises(superneurons.SpillError, match="Couldn't read"):
            tensor.sum()
    with pytest.raises((RuntimeError, superneurons.SpillError), match="Couldn't read"):
        tensor.sum()


def test_a_damaged_file_is_never_used():
    with new_budget() as run:
        tensors = numbered()
        flip_one_bit(spill_path(run))
        with pytest.raises(superneurons.SpillError, match="is damaged"):
            are_numbered(tensors)


def test_replayable_activations_make_way_for_state():
    """Activations fill the tiers first. The weights that come later have nowhere else to go."""

    def train():
        hidden = leaf = torch.randn(SIDE, SIDE, requires_grad=True)
        for _ in range(28):
            hidden = hidden.sin()
        weights = numbered(18)
        hidden.sum().backward()
        return leaf.grad, weights

    report = check_in_budget(train, SPARE_MIB, host_limit="32MiB", disk_limit="32MiB")
    assert report.page_written_bytes


@pytest.mark.usefixtures("gpu_pool")
def test_an_ops_operands_leave_their_place_on_a_full_tier_to_others():
    with new_budget(host_limit=0, disk_limit="32MiB"):
        tensors = []
        with pytest.raises(superneurons.BudgetError):
            tensors.extend(torch.full((SIDE, SIDE), float(number), device="cuda") for number in range(32))
        del tensors[-1]
        target, first, second, *_ = on_disk(tensors)
        target[:1].addmm_(first[:1], second, alpha=0)
        assert are_numbered(tensors)


@pytest.mark.usefixtures("gpu_pool")
@pytest.mark.parametrize(("disk_limit", "fits"), [("56MiB", False), ("80MiB", True)])
def test_a_job_whose_second_step_cant_fit_stops_in_its_first(disk_limit, fits):
    """The optimizer's state fits beside the gradients, but backward also needs its operands beside both."""
    steps = 0
    with (
        contextlib.nullcontext() if fits else pytest.raises(superneurons.BudgetError, match="the next step"),
        new_budget(host_limit=0, disk_limit=disk_limit),
    ):
        weights = [each.requires_grad_() for each in numbered(6)]
        optimizer = torch.optim.AdamW(weights, fused=True)
        while steps < 2:
            hidden = torch.ones(3, SIDE, SIDE, device="cuda")
            for weight in weights:
                hidden = hidden + weight
            hidden.sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            steps += 1
    assert steps == 2 * fits


@pytest.mark.skipif(not model_gpu.is_active(), reason="only the model GPU counts pinned memory")
def test_the_ring_is_within_the_host_limit():
    gc.collect()
    before_bytes = model_gpu.counts().pinned_bytes
    with new_budget(host_limit="32MiB"):
        tensors = numbered()
        assert are_numbered(tensors)
        assert on_disk(tensors)
        assert model_gpu.counts().pinned_bytes - before_bytes <= 32 * MIB
