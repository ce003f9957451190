import pytest
from hard_cases import CASES, CPU_ONLY
from harness import (
    ALL,
    BOTH,
    CUDA,
    OFFLOAD,
    PAGE,
    RECOMPUTE,
    assert_evicted,
    assert_same_bits,
    device_of,
    every_backend,
    needs_cuda,
    needs_pool,
    settled_at_once,
    squeezed_run,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning")
every_case = pytest.mark.parametrize("program", CASES, ids=lambda program: program.__name__)


def device_for(program, backend):
    if device_of(backend) == "cuda" and program in CPU_ONLY:
        pytest.skip("uses host pointers")
    return device_of(backend)


@pytest.fixture
def few_drafts(monkeypatch):
    """With no room at all, no plan fits, and the planner would try every draft that it has."""
    monkeypatch.setattr("superneurons._plan.planner._SEARCH_OPS", 0)


@pytest.mark.usefixtures("few_drafts")
@pytest.mark.parametrize("techniques", [OFFLOAD, RECOMPUTE], ids="+".join)
@every_backend
@every_case
@pytest.mark.usefixtures("slow_link")
def test_everything_evicted(program, backend, techniques):
    report = assert_same_bits(program, squeezed_run(backend, techniques), device_for(program, backend))
    assert_evicted(report, techniques)


@pytest.mark.usefixtures("few_drafts")
@pytest.mark.parametrize(
    ("backend", "techniques"),
    [
        pytest.param("pool", PAGE, marks=[needs_pool, pytest.mark.full_size], id="pool-page"),
        pytest.param("pool", ALL, marks=needs_pool, id="pool-all"),
        pytest.param("cuda", ALL, marks=needs_cuda, id="cuda"),
    ],
)
@every_case
def test_everything_paged(program, backend, techniques):
    report = assert_same_bits(program, squeezed_run(backend, techniques), device_for(program, backend))
    assert report.page_written_bytes


@pytest.mark.parametrize(
    "backend", ["cpu", CUDA, pytest.param("plain-cuda", marks=[needs_cuda, pytest.mark.full_size])]
)
@every_case
@pytest.mark.usefixtures("slow_link")
def test_some_room_for_plans_and_prefetch(program, backend):
    run = squeezed_run(backend, BOTH, room_bytes=40_000)
    assert_evicted(assert_same_bits(program, run, device_for(program, backend)), BOTH)


@pytest.mark.parametrize("backend", ["cpu", CUDA])
@every_case
def test_settled_steps(program, backend):
    run = squeezed_run(backend, BOTH, room_bytes=20_000)
    with settled_at_once():
        assert_evicted(assert_same_bits(program, run, device_for(program, backend)), BOTH)
