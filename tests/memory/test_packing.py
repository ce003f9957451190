from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import BOTH, RECOMPUTE, assert_same_bits, device_of, every_backend, memory_of, squeezed_run
from programs import around

from superneurons._plan import planner
from superneurons._plan.draft import Draft
from superneurons._plan.plan import Verb
from superneurons._plan.simulator import simulate

PACKABLE = {
    "dropout": lambda hidden: F.dropout(hidden, 0.3),
    "half-precision dropout": lambda hidden: F.dropout(hidden.bfloat16(), 0.3).float(),
    "fused dropout": lambda hidden: torch.native_dropout(hidden, 0.3, True)[0],
    "comparison": lambda hidden: hidden.masked_fill(hidden > 0.1, 0),
    "pooling": lambda hidden: F.max_pool2d(hidden[None], 3, 1, 1)[0],
    "pooling a large image": lambda hidden: F.max_pool2d(hidden.repeat(8, 4)[None], (8, 4))[0],
}
NOT_PACKABLE = {
    "an edited mask": lambda hidden: hidden * torch.empty_like(hidden).bernoulli_(0.5).add_(0.5),
    "a mask divided by a tensor": lambda hidden: (
        hidden * torch.empty_like(hidden).bernoulli_(0.5).div_(torch.rand(64) + 1)
    ),
    "a negative mask": lambda hidden: hidden * torch.empty_like(hidden).bernoulli_(0.5).div_(-0.5),
}


def pack_everything(step, *_):
    draft = Draft(step, 0)
    for index, gap in step.gaps.items():
        if step.trace.values[index].packed_bytes:
            draft.evict(gap, Verb.PACK)
    plan = draft.finish(None)
    return planner.Proposal(plan, simulate(step, plan), draft.choices)


@every_backend
@pytest.mark.parametrize("name", [*PACKABLE, *NOT_PACKABLE])
def test_packing_loses_nothing(name, backend):
    run = squeezed_run(backend, RECOMPUTE)
    # The store would otherwise drop a mask before the plan could pack it.
    memory_of(run).reclaimer.free_some = lambda size_bytes: False
    with mock.patch("superneurons._step.known_steps.make_plan", pack_everything):
        middle = (PACKABLE | NOT_PACKABLE)[name]
        report = assert_same_bits(lambda: around(middle), run, device_of(backend))
    assert bool(report.packed_bytes) == (name in PACKABLE)


@every_backend
@pytest.mark.parametrize("is_fetch_cancelled", [False, True])
def test_a_packed_mask_can_be_offloaded_in_turn(backend, is_fetch_cancelled):
    run = squeezed_run(backend, BOTH)
    memory, freed = memory_of(run), []
    memory.reclaimer.free_some = lambda size_bytes: False
    pack = memory.executor.evict

    def pack_and_offload(entry, verb):
        pack(entry, verb)
        if entry.codec:
            freed.append(memory.store.free(entry))
            if is_fetch_cancelled:
                memory.store.fetch(entry, memory.device.allocate)
                memory.store.free(entry)

    memory.executor.evict = pack_and_offload
    with mock.patch("superneurons._step.known_steps.make_plan", pack_everything):
        assert_same_bits(lambda: around(PACKABLE["dropout"]), run, device_of(backend))
    assert any(freed)
