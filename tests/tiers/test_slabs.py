"""Tiers of slabs, with made-up addresses and no copies."""

import random
import threading
import weakref
from itertools import count, pairwise
from unittest import mock

import pytest
import torch

from superneurons._tiers.pinned import PinnedTier
from superneurons._tiers.ranges import ALIGNMENT, Ranges, Slab

MIB, GIB = 1 << 20, 1 << 30


class NoCopies:
    def copy_out(self, storage, pieces):
        return None


class System:
    """Gives slabs until `size_bytes` of them are alive."""

    def __init__(self, size_bytes=1 << 50):
        self.size_bytes, self.requests, self.threads = size_bytes, 0, []
        self.slabs, self.addresses = weakref.WeakSet(), count(0, 1 << 40)

    def used_bytes(self):
        return sum(slab.size_bytes for slab in list(self.slabs))

    def __call__(self, size_bytes):
        self.requests += 1
        self.threads.append(threading.current_thread())
        if self.used_bytes() + size_bytes > self.size_bytes:
            return None
        self.slabs.add(slab := Slab(next(self.addresses), size_bytes))
        return slab


def host_tier(limit_bytes, system, reserve=lambda limit_bytes: 0):
    return PinnedTier(NoCopies(), system, System(), limit_bytes, reserve=reserve, spare_bytes=lambda: GIB)


def of_mib(size):
    return torch.UntypedStorage(int(size * MIB), device="meta")


@pytest.mark.parametrize("seed", range(3))
def test_pieces_never_overlap_nor_span_slabs_that_touch(seed):
    choices, ranges, pieces, slab_bytes = random.Random(seed), Ranges(), [], 50 * ALIGNMENT
    for number in range(4):
        ranges.add(Slab(number * slab_bytes, slab_bytes))
    for _ in range(1000):
        if pieces and choices.random() < 0.45:
            del pieces[choices.randrange(len(pieces))]
        else:
            pieces += filter(None, [ranges.take(choices.randrange(1, 20 * ALIGNMENT))])
        spans = sorted((piece.address, piece.address + piece.size_bytes - 1) for piece in pieces)
        assert all(left[1] < right[0] for left, right in pairwise(spans))
        assert all(first // slab_bytes == last // slab_bytes for first, last in spans)
    pieces.clear()
    assert (ranges.largest_gap_bytes(), ranges.unused_bytes()) == (slab_bytes, 4 * slab_bytes)


def test_the_state_of_a_large_model_pins_little_more_than_is_away():
    """Weights, gradients and two moments of 8 billion parameters, beside activations whose sizes vary."""
    choices, system, away = random.Random(0), System(), {}
    tier, away_bytes, most_bytes = host_tier(1 << 40, system), 0, 0
    weights = list(enumerate([1002, *[32, 8, 8, 32, 112, 112, 112] * 32, 1002]))

    def send(key, size_mib, store):
        nonlocal away_bytes, most_bytes
        fetch(key)
        away[key] = store(storage := of_mib(size_mib)), storage.nbytes()
        away_bytes += storage.nbytes()
        most_bytes = max(most_bytes, away_bytes)

    def fetch(key):
        nonlocal away_bytes
        away_bytes -= away.pop(key, (None, 0))[1]

    for _ in range(12):
        length = choices.uniform(0.4, 1)
        for index, _ in weights:
            send(("activation", index), length * choices.choice([16, 64, 224]), tier.store)
        for index, size_mib in reversed(weights):
            fetch(("activation", index))
            send(("gradient", index), size_mib, tier.store_addressable)
        for index, size_mib in weights:
            fetch(("gradient", index))
            for kind in ("weight", "mean", "variance"):
                send((kind, index), size_mib, tier.store_addressable)
    assert 59 * GIB < most_bytes <= system.used_bytes() < 1.08 * most_bytes


def test_a_limit_that_is_to_hold_so_much_allows_for_what_others_take_of_it():
    storages = [of_mib(100) for _ in range(5)]

    def page_all(limit_bytes):
        tier = host_tier(limit_bytes, System(), reserve=lambda limit_bytes: limit_bytes // (10 * MIB) * MIB)
        return tier, [tier.store_addressable(each) or tier.store_as_last_resort(each) for each in storages]

    tier, spills = page_all(400 * MIB)
    limit = tier.limit()
    assert sum(map(bool, spills)) == 3
    assert (limit.given_bytes, limit.capacity_bytes, limit.peak_bytes) == (400 * MIB, 360 * MIB, 300 * MIB)
    assert all(page_all(limit.to_give(500 * MIB))[1])
    assert not all(page_all(limit.to_give(500 * MIB) - MIB)[1])


def test_when_the_system_refuses_the_tier_takes_what_it_can_and_seldom_asks_again():
    system, storages = System(150 * MIB), [of_mib(32) for _ in range(100)]
    tier = host_tier(8 * GIB, system)
    spills = [tier.store_addressable(each) or tier.store_as_last_resort(each) for each in storages]
    assert sum(map(bool, spills)) == 4
    assert system.requests < 10
    assert tier.limit().capacity_bytes == tier.limit().most_bytes == 128 * MIB


def test_empty_slabs_make_way_for_a_storage_that_is_larger_than_any():
    system = System()
    tier = host_tier(GIB, system)
    assert tier.store(of_mib(1000))
    assert tier.store_addressable(large := of_mib(600)) is None
    assert tier.store_as_last_resort(large)
    assert system.used_bytes() == 600 * MIB


def test_a_large_tier_pins_its_next_slab_on_another_thread_and_within_its_limit():
    system = System()
    tier = host_tier(2 * GIB, system)
    spills = [tier.store_addressable(of_mib(128)) for _ in range(20)]
    assert sum(map(bool, spills)) == 16
    assert system.used_bytes() == tier.held_bytes == 2 * GIB
    assert [thread is threading.current_thread() for thread in system.threads] == [True] * 4 + [False] * 4


def test_a_spill_keeps_its_own_slab_and_no_other():
    system = System()
    with mock.patch("superneurons._tiers.pinned.SLAB_BYTES", MIB):
        tier = host_tier(GIB, system)
        spills = [tier.store_addressable(of_mib(1)) for _ in range(3)]
    del tier, spills[1:]
    assert system.used_bytes() == MIB
