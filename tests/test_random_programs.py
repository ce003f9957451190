"""`pytest tests/test_random_programs.py --programs 5000` runs the long version."""

import contextlib
import random

import pytest
import torch
from harness import (
    ALL,
    BOTH,
    HAS_PAGING,
    HAS_POOL,
    OFFLOAD,
    PAGE,
    RECOMPUTE,
    counting_skips,
    device_of,
    differences,
    observe,
    skimming_at_once,
    squeezed_run,
)
from random_programs import Program

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

BACKENDS = ["cpu", "stand-in", *["pool"] * HAS_POOL, *["cuda"] * torch.cuda.is_available()]
PROGRAMS_PER_TEST = 50


def pytest_generate_tests(metafunc):
    metafunc.parametrize("first_seed", range(0, metafunc.config.getoption("programs"), PROGRAMS_PER_TEST))


def test_same_bits_at_random_budgets(first_seed):
    evicting = skimmed = 0
    for seed in range(first_seed, first_seed + PROGRAMS_PER_TEST):
        choices = random.Random(seed)
        backend, techniques = choices.choice(BACKENDS), choices.choice([OFFLOAD, RECOMPUTE, BOTH])
        if backend == "pool" and HAS_PAGING and choices.random() < 0.6:
            techniques = choices.choice([PAGE, ALL])
        run = squeezed_run(backend, techniques, room_bytes=choices.choice([0, choices.randrange(50_000)]))
        device = device_of(backend)
        expected = observe(Program(seed), device=device)
        skimming = skimming_at_once(run) if seed % 2 else contextlib.nullcontext()
        try:
            with skimming, counting_skips(run) as skips:
                assert differences(expected, observe(Program(seed), run, device)) == []
        except Exception as error:
            error.add_note(f"seed {seed}, {backend}, {techniques}")
            raise
        report = run.report()
        evicting += bool(report.offloaded_bytes or report.recomputed_ops or report.page_written_bytes)
        skimmed += bool(skips)
    assert skimmed
    assert evicting >= 0.8 * PROGRAMS_PER_TEST
