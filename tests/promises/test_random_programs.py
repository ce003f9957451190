"""`pytest tests/promises/test_random_programs.py --programs 5000` runs the long version."""

import contextlib
import random
import traceback
from functools import partial

import pytest
from harness import (
    ALL,
    BOTH,
    CUDA,
    HAS_PAGING,
    HAS_POOL,
    OFFLOAD,
    PAGE,
    RECOMPUTE,
    differences,
    observe,
    outside,
    settled_at_once,
    slicing,
    squeezed_run,
)
from random_programs import SIDE, Program

from superneurons._memory import surviving_graphs
from superneurons._memory.paging import pages
from superneurons._run import monitor_of
from superneurons._tiers.ranges import Ranges

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

PROGRAMS_PER_TEST = 30


def pytest_generate_tests(metafunc):
    metafunc.parametrize("first_seed", range(0, metafunc.config.getoption("programs"), PROGRAMS_PER_TEST))


@pytest.fixture(autouse=True)
def _tiers_are_used_under_the_lock(monkeypatch):
    """A use without it would only rarely meet the watchdog's, so the lock itself is checked."""
    collect, unlocked = Ranges._collect, []

    def checked(ranges):
        if not pages.lock._is_owned():
            unlocked.append(traceback.format_stack(limit=6))
        collect(ranges)

    monkeypatch.setattr(Ranges, "_collect", checked)
    yield
    assert not unlocked, "".join(unlocked[0])


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_same_bits_at_random_budgets(first_seed, device):
    backends = [*["cuda"] * 3, "plain-cuda"] if device == "cuda" else ["cpu", *["pool"] * HAS_POOL]
    can_page = {"cpu": False, "pool": HAS_PAGING, "cuda": True, "plain-cuda": True}
    reports, planned, clearing, moving = [], 0, 0, 0
    for seed in range(first_seed, first_seed + PROGRAMS_PER_TEST):
        choices = random.Random(seed)
        backend, techniques = choices.choice(backends), choices.choice([OFFLOAD, RECOMPUTE, BOTH])
        if can_page[backend] and choices.random() < 0.4:
            techniques = choices.choice([PAGE, ALL])
        run = squeezed_run(backend, techniques, room_bytes=choices.choice([0, choices.randrange(50_000)]))
        expected = observe(Program(seed), device=device)
        settling = settled_at_once() if seed % 2 else contextlib.nullcontext()
        try:
            with (
                settling,
                _slicing_if(run, "recompute" in techniques and seed % 10 in (0, 2, 5, 8)),
            ):
                assert differences(expected, observe(Program(seed), run, device)) == []
        except Exception as error:
            error.add_note(f"seed {seed}, {backend}, {techniques}")
            raise
        reports.append(run.report())
        planned += reports[-1].planned_steps > 0
        if backend == "cuda":
            clearing += monitor_of(run).device.cleared_ranges > 0
            moving += monitor_of(run).device.moves > 0
    totals = [(each.offloaded_bytes, each.recomputed_ops, each.page_written_bytes) for each in reports]
    offloading, replaying, paging = (sum(map(bool, column)) for column in zip(*totals, strict=True))
    # Only a GPU's pool has ranges to clear.
    assert (min(clearing, moving) if device == "cuda" else planned) >= 0.1 * PROGRAMS_PER_TEST
    assert sum(map(any, totals)) >= 0.8 * PROGRAMS_PER_TEST
    assert min(offloading, replaying) >= 0.2 * PROGRAMS_PER_TEST
    assert sum(bool(each.sliced_ops) for each in reports) >= 0.1 * PROGRAMS_PER_TEST
    assert paging or not any(map(can_page.get, backends))


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_leaving_and_entering_again_at_any_point_with_edits_in_between(first_seed, device, monkeypatch):
    """Every third program has its weights fingerprinted, as large ones are, and so may be refused."""
    replaying = sliced = refused = 0
    for seed in range(first_seed, first_seed + PROGRAMS_PER_TEST):
        choices = random.Random(seed)
        is_fingerprinted = seed % 3 == 1
        techniques = RECOMPUTE if is_fingerprinted else choices.choice([RECOMPUTE, BOTH])
        run = squeezed_run(device, techniques, choices.choice([0, 20_000]))
        monkeypatch.setattr(surviving_graphs, "SMALL_SOURCE_BYTES", 0 if is_fingerprinted else 1 << 20)
        expected = observe(Program(seed, contextlib.nullcontext), device=device)
        try:
            with _slicing_if(run, not is_fingerprinted and seed % 5 < 2):
                actual = observe(Program(seed, partial(outside, run)), run, device)
            assert differences(expected, actual) == []
        except Exception as error:
            if not (is_fingerprinted and "modified after leaving the budget" in str(error)):
                error.add_note(f"seed {seed}")
                raise
            refused += 1
        replaying += bool(run.report().recomputed_ops)
        sliced += bool(run.report().sliced_ops)
    assert 0 < refused < PROGRAMS_PER_TEST / 3
    assert replaying >= PROGRAMS_PER_TEST / 2
    assert sliced >= 0.1 * PROGRAMS_PER_TEST


def _slicing_if(run, is_wanted):
    if is_wanted:
        return slicing(run, least_bytes=4 * SIDE * SIDE, slice_bytes=SIDE * SIDE)
    return contextlib.nullcontext()
