import pytest
from hard_cases import CASES, CPU_ONLY
from harness import (
    ALL,
    BOTH,
    PAGE,
    assert_evicted,
    assert_same_bits,
    device_of,
    every_backend,
    every_technique,
    needs_cuda,
    needs_pool,
    skimming_at_once,
    squeezed_run,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning")
every_case = pytest.mark.parametrize("program", CASES, ids=lambda program: program.__name__)


@every_technique
@every_backend
@every_case
def test_everything_evicted(program, backend, techniques):
    if backend == "cuda" and program in CPU_ONLY:
        pytest.skip("uses host pointers")
    report = assert_same_bits(program, squeezed_run(backend, techniques), device_of(backend))
    assert_evicted(report, techniques)


@pytest.mark.parametrize(
    ("backend", "techniques"),
    [
        pytest.param("pool", PAGE, marks=[needs_pool, pytest.mark.full_size], id="pool-page"),
        pytest.param("pool", ALL, marks=needs_pool, id="pool-all"),
        pytest.param("stand-in", ALL, marks=pytest.mark.full_size, id="stand-in"),
        pytest.param("cuda", ALL, marks=needs_cuda, id="cuda"),
    ],
)
@every_case
def test_everything_paged(program, backend, techniques):
    if backend == "cuda" and program in CPU_ONLY:
        pytest.skip("uses host pointers")
    report = assert_same_bits(program, squeezed_run(backend, techniques), device_of(backend))
    assert report.page_written_bytes


@pytest.mark.parametrize("backend", ["cpu", "stand-in"])
@every_case
def test_some_room_for_plans_and_prefetch(program, backend):
    assert_evicted(assert_same_bits(program, squeezed_run(backend, BOTH, room_bytes=40_000)), BOTH)


@every_case
def test_skimmed(program):
    run = squeezed_run("cpu", BOTH, room_bytes=20_000)
    with skimming_at_once(run):
        assert_evicted(assert_same_bits(program, run), BOTH)
