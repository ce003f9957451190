"""Remedies stay within what the machine has, and the census knows what optimizers will keep."""

import pytest
import torch

from superneurons._backends.cpu.device import CpuDevice
from superneurons._backends.reserves import Margin
from superneurons._base.sizes import GIB
from superneurons._memory.census import Census, moment_bytes_of
from superneurons._memory.demand import Demand
from superneurons._memory.remedies import Machine, choose
from superneurons._memory.wording import Diagnosis, advice
from superneurons._tiers.base import Limit

HOST = Limit("host_limit", "pinned host memory", 4 * GIB, 4 * GIB, most_bytes=12 * GIB, peak_bytes=0)
DISK = Limit("disk_limit", "the disk of '/d'", 2 * GIB, 2 * GIB, most_bytes=30 * GIB, peak_bytes=0)
MACHINE = Machine(6 * GIB, 8 * GIB, 6 * GIB, Margin(0, 0), [HOST, DISK], warm_up_bytes=0)


@pytest.mark.parametrize(
    ("floor_gib", "movable_gib", "filed_gib", "words"),
    [
        (
            2,
            11,
            0,
            "Raise host_limit to 5.00 GiB. Or raise disk_limit to 3.00 GiB, or raise the budget to 7.01",
        ),
        (2, 30, 0, "Raise disk_limit to 22.00 GiB. Or use a smaller batch."),
        (2, 8, 20, "Raise disk_limit to 4.00 GiB. Or use a smaller batch."),
        (7, 10, 0, "Raise the budget to 7.01 GiB and host_limit to 8.00 GiB."),
        (2, 45, 0, "Raise the budget to 7.99 GiB, host_limit to 11.99 GiB and disk_limit to 27.00 GiB."),
        (2, 57, 0, "Free 10.00 GiB more on the disk of '/d', raise the budget to 7.99 GiB and host_limit to"),
        (9, 1, 0, "No budget will do, since this process can get only 8.00 GiB. Use a smaller batch."),
    ],
)
def test_the_remedy_is_one_that_the_machine_allows(floor_gib, movable_gib, filed_gib, words):
    floor_bytes, movable_bytes = floor_gib * GIB, movable_gib * GIB
    demand = Demand(floor_bytes, movable_bytes, floor_bytes, floor_bytes, GIB, filed_gib * GIB)
    remedy = choose(demand, MACHINE, was_refused=True)
    assert all(each.size_bytes <= each.most_bytes for each in (*remedy.raises, *remedy.others))
    text = advice(Diagnosis(Census(), demand, MACHINE, remedy, None, True), ["use a smaller batch"])
    assert text.startswith(words)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in ("Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "Muon", "NAdam")),
        *((name, {}) for name in ("RAdam", "RMSprop", "Rprop", "SGD", "Adafactor")),
        ("Adam", {"amsgrad": True}),
        ("RMSprop", {"momentum": 0.9, "centered": True}),
        ("SGD", {"momentum": 0.9}),
    ],
)
def test_an_optimizers_state_is_known_before_it_is_made(name, settings):
    weight = torch.nn.Parameter(torch.ones(64, 64))
    weight.grad = torch.ones_like(weight)
    optimizer = getattr(torch.optim, name)([weight], **settings)
    expected_bytes = moment_bytes_of(optimizer, CpuDevice())
    optimizer.step()
    state = [each for each in optimizer.state[weight].values() if each is not None]
    assert sum(each.nbytes for each in state) == pytest.approx(expected_bytes, abs=weight.nbytes // 16)
