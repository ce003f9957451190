"""Where the GPU's pool puts requests: in cleared ranges, at planned addresses, and with almost no waste."""

import random

import numpy as np
import pytest
import torch
from fresh import in_fresh_process
from gpu_budgets import MIB, block, chain, check_in_budget, start_afresh, stat
from harness import OFFLOAD, memory_of, needs_cuda

import model_gpu
import superneurons
from superneurons._backends.cuda.clearing import _BYTES_PER_MOVE, ArenaClearing, cheapest_range
from superneurons._base import torch_private as private
from superneurons._memory.codecs.packing import packing_of


@pytest.mark.parametrize("seed", range(20))
def test_the_cheapest_range_is_found(seed):
    choices, extents, costs, address = random.Random(seed), [], {}, MIB
    for _ in range(30):
        address += MIB * (choices.random() < 0.05)
        extents.append((address, address + choices.randint(1, 9) * MIB, choices.random() < 0.4))
        if not extents[-1][2] and choices.random() < 0.8:
            costs[address] = choices.randint(1, 4)
        address = extents[-1][1]
    size_bytes = choices.randint(5, 50) * MIB

    def cost_of(run):
        can_be_emptied = run and all(is_free or begin in costs for begin, _, is_free in run)
        if not can_be_emptied or not size_bytes <= run[-1][1] - run[0][0] == sum(b - a for a, b, _ in run):
            return np.inf
        return sum(costs.get(begin, 0) * (end - begin + _BYTES_PER_MOVE) for begin, end, _ in run)

    best = min(cost_of(extents[first:last]) for last in range(31) for first in range(last))
    assert cost_of(extents[cheapest_range(np.array(extents), costs, size_bytes) or slice(0)]) == best


@pytest.mark.parametrize(("holes", "movable_mib"), [((9, 3, 5), 5), ((9,), 0), ((), 0)])
def test_a_block_counts_as_movable_only_if_a_second_hole_takes_it(holes, movable_mib):
    extents = [
        (0, 20 * MIB, 0),
        *((at * 20 * MIB, (at * 20 + size) * MIB, 1) for at, size in enumerate(holes, 1)),
    ]
    clearing = ArenaClearing(12 * MIB, np.array(extents, dtype=np.int64).tobytes, None)
    assert clearing.movable_bytes() == movable_mib * MIB


def _troubles():
    return stat("num_alloc_retries"), stat("num_ooms"), stat("num_device_free")


@needs_cuda
@pytest.mark.usefixtures("gpu_pool")
def test_a_step_that_the_best_holes_do_not_suit_settles_at_planned_addresses():
    from superneurons._backends.cuda.takeover import pool_counts

    counts = []

    def program():
        first = torch.randn(MIB, requires_grad=True)
        for _ in range(7):
            loss, temporary = first.sin().sin().sum(), block(80)
            in_the_middle = block(30)
            del temporary
            block(110)
            del in_the_middle
            loss.backward()
            counts.append(pool_counts(0))
        return first.grad

    report = check_in_budget(program, 170)
    assert (report.offloaded_bytes, report.recomputed_ops) == (0, 0)
    assert counts[-7].pauses < counts[-6].pauses <= counts[-3].pauses == counts[-1].pauses
    assert counts[-1].advised > counts[-2].advised


@needs_cuda
@pytest.mark.usefixtures("gpu_pool")
def test_a_settled_step_can_fill_97_percent_of_its_budget():
    budget_bytes = 800 * MIB
    planned_steps, live_bytes, reserved_bytes = in_fresh_process(_settled_peaks, budget_bytes)
    assert planned_steps == 2
    assert 0.97 * budget_bytes <= live_bytes <= reserved_bytes <= budget_bytes


def _settled_peaks(budget_bytes):
    model_gpu.prepare_torch()
    with superneurons.budget(budget_bytes, device="cuda:0", techniques=OFFLOAD) as run:
        first = torch.randn(MIB // 2, device="cuda", requires_grad=True)
        for _ in range(3):
            torch.cuda.reset_peak_memory_stats()
            chain(first, 420).sum().backward()
    return run.report().planned_steps, torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def _in_scattered_memory(make_survivors, troubles):
    """Half of the memory is free, in holes of a few MiB between the survivors, when 72 MiB are asked for."""

    def program():
        first, kept = torch.randn(MIB, requires_grad=True), []
        survivors = [first]
        for _ in range(24):
            kept.append(block(4))
            make_survivors(survivors)
        kept.clear()
        before = _troubles()
        total = block(72).sum()
        troubles.append(_troubles()[0] - before[0])
        survivors[-1].sum().backward()
        return total, first.grad, [each.detach() for each in survivors]

    return program


def _save(survivors):
    survivors[-1] = chain(survivors[-1], 1)


def _hold(survivors):
    survivors.append(survivors[-1] + 1)


@needs_cuda
@pytest.mark.usefixtures("gpu_pool")
@pytest.mark.parametrize(
    ("make_survivors", "techniques", "flushes"),
    [(_save, OFFLOAD, 0), (_hold, None, 0), (_hold, OFFLOAD, 1)],
    ids=["saved tensors move", "with paging, held ones do too", "without, the free memory is mapped anew"],
)
def test_a_request_that_has_no_hole_evicts_nothing_if_the_bytes_are_there(
    make_survivors, techniques, flushes
):
    troubles = []
    report = check_in_budget(_in_scattered_memory(make_survivors, troubles), 230, techniques=techniques)
    assert troubles[-1] == flushes
    assert (report.offloaded_bytes, report.recomputed_ops, report.page_written_bytes) == (0, 0, 0)


@needs_cuda
@pytest.mark.usefixtures("gpu_pool")
def test_many_small_tensors_are_moved_before_one_that_no_hole_takes_is_evicted():
    with superneurons.budget(start_afresh() + 200 * MIB, device="cuda:0", techniques=OFFLOAD) as run:
        first = torch.ones(1, device="cuda", requires_grad=True)
        loss, spacers = first.sin(), []
        for saved_mib, spacer_mib in [(32, 28), *[(2, 3)] * 24]:
            loss = loss + first.expand(saved_mib * MIB // 4).exp()[0]
            spacers.append(block(spacer_mib))
        spacers.clear()
        flushes = stat("num_alloc_retries")
        block(56)
        assert stat("num_alloc_retries") == flushes
        assert memory_of(run).reclaimer.unplanned.cleared_bytes
        loss.backward()
    assert run.report().offloaded_bytes == 0


@needs_cuda
@pytest.mark.usefixtures("gpu_pool")
def test_a_tensor_whose_address_the_program_has_is_not_moved():
    addresses = []

    def hold_and_lend(survivors):
        _hold(survivors)
        addresses.append((survivors[-1], torch.utils.dlpack.to_dlpack(survivors[-1].detach())))
        addresses[-1] += (survivors[-1].data_ptr(),)

    with superneurons.budget(start_afresh() + 230 * MIB), torch.device("cuda"):
        _in_scattered_memory(hold_and_lend, troubles := [])()
        assert troubles == [1]
        assert all(tensor.data_ptr() == address for tensor, _, address in addresses)


@needs_cuda
@pytest.mark.usefixtures("gpu_pool")
def test_lasting_tensors_do_not_keep_the_largest_requests_from_their_ranges():
    troubles = []

    def program():
        first = torch.randn(MIB, requires_grad=True)
        for _ in range(4):
            hidden, cached = first, []
            for _ in range(12):
                cached.append(block(2))  # as autocast keeps its copy of each weight
                hidden = chain(hidden, 5)
            hidden.repeat(10).exp().sum().backward()
            troubles.append(_troubles())
        return first.grad

    assert check_in_budget(program, 260).planned_steps
    assert troubles[-4] == troubles[-1]


def _moves_of_gathered_results():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    model_gpu.prepare_torch()
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    collectives, shard = torch.ops._c10d_functional, block(2)
    with superneurons.budget(start_afresh() + 240 * MIB, device="cuda:0"):
        pairs = [(block(4), collectives.all_gather_into_tensor(shard, 2, "0")) for _ in range(24)]
        results = [result for _, result in pairs]
        del pairs
        addresses = [private.address_of(result.untyped_storage()) for result in results]
        block(72)
        now = [private.address_of(collectives.wait_tensor(result).untyped_storage()) for result in results]
    return sum(old != new for old, new in zip(addresses, now, strict=True))


@needs_cuda
@pytest.mark.usefixtures("gpu_pool")
def test_the_result_of_a_collective_is_not_moved_before_its_wait():
    assert in_fresh_process(_moves_of_gathered_results) == 0


@needs_cuda
@pytest.mark.usefixtures("gpu_pool")
def test_tiny_tensors_that_come_when_the_arena_is_full_do_not_cut_it_up():
    with superneurons.budget(start_afresh() + 200 * MIB, device="cuda:0"):
        blocks = [block(4) for _ in range(49)]
        del blocks[::8]
        _tiny = [torch.ones(4096, device="cuda") for _ in range(800)]
        blocks.clear()
        flushes = stat("num_alloc_retries")
        block(170)
        assert stat("num_alloc_retries") == flushes


@needs_cuda
@pytest.mark.usefixtures("gpu_pool")
def test_one_flush_does_not_make_later_steps_flush():
    def program():
        first, flushes[:] = torch.randn(MIB // 4, requires_grad=True), []
        for step in range(4):
            loss = first.neg().sin().sum()
            if not step:
                pairs = [(block(4), block(4)) for _ in range(24)]
                held = [each for _, each in pairs]
                del pairs
                for each in held:
                    each.data_ptr()  # They can't move until backward ends.
            elif step == 1:
                del held[::2]
            block(170 if step else 90)
            loss.backward()
            flushes.append(stat("num_alloc_retries"))
        return first.grad, held

    flushes, before = [], stat("num_alloc_retries")
    check_in_budget(program, 240)
    assert before < flushes[0] == flushes[-1]


@needs_cuda
@pytest.mark.usefixtures("gpu_pool")
def test_packed_masks_are_moved_out_of_a_range():
    with superneurons.budget(start_afresh() + 200 * MIB, device="cuda:0") as run:
        memory, first = memory_of(run), torch.ones(1, device="cuda", requires_grad=True)
        loss, spacers = first.sin() * 0, []
        for _ in range(5):
            spacers.append(block(28))
            loss = loss + (wide := first.expand(9 * MIB)).masked_fill(wide < 0, 0)[0]
            for entry in memory.store.table.resident():
                if packing := packing_of(memory.store.core, entry.version):
                    memory.store.encode(entry, packing, memory.runner.allocate)
        assert sum(entry.codec is not None for entry in memory.store.table.resident()) == 5
        spacers.clear()
        flushes = stat("num_alloc_retries")
        block(180)
        assert stat("num_alloc_retries") == flushes
        loss.backward()
    assert first.grad.item() == 5
