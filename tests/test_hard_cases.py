import pytest
import torch
from hard_cases import CASES, CPU_ONLY
from harness import (
    ALL,
    BACKENDS,
    BOTH,
    PAGE,
    assert_evicted,
    assert_same_bits,
    device_of,
    every_backend,
    every_technique,
    squeezed_run,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning")
every_case = pytest.mark.parametrize("program", CASES, ids=lambda program: program.__name__)


@pytest.fixture(autouse=True)
def repeatable_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@every_technique
@every_backend
@every_case
def test_everything_evicted(program, backend, techniques):
    if backend == "cuda" and program in CPU_ONLY:
        pytest.skip("uses host pointers")
    report = assert_same_bits(program, squeezed_run(backend, techniques), device_of(backend))
    assert_evicted(report, techniques)


@pytest.mark.parametrize("techniques", [PAGE, ALL], ids="+".join)
@pytest.mark.parametrize("backend", BACKENDS[1:])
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
