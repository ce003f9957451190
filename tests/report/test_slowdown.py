"""The estimate of a step's time over plain PyTorch's. The clock jumps by years, to drown real time."""

import time
from threading import get_ident
from unittest import mock

import pytest
import torch
from harness import (
    ALL,
    BOTH,
    CUDA,
    OFFLOAD,
    RECOMPUTE,
    ROOMY_POOL,
    device_of,
    every_backend,
    fixed_speeds,
    needs_paging,
    observe,
    slicing,
    squeezed_run,
)
from programs import batch, mlp, train

from superneurons._base import host_speed
from superneurons._base import torch_private as private
from superneurons._base.timesheet import Booking, Spent, timesheet
from superneurons._memory.runner import Runner
from superneurons._report.slowdown import Slowdown, Timings, estimate
from superneurons._run import monitor_of
from superneurons._step.moves import Moves
from superneurons._step.workload import Workload
from superneurons._tiers.tiers import Tiers
from superneurons._variants.tiling.jobs import SlicedJob

YEAR_SECONDS = 3e7


class Clock:
    def __init__(self):
        self.years, self._real = 0, time.perf_counter

    def read(self):
        return self._real() + self.years * YEAR_SECONDS

    def slowing(self, owner, name, years=1):
        """Makes each call of a method take so many years, unless a pool's watchdog makes it.

        Its jump could fall into any booking of the step's own thread.
        """
        method, thread = getattr(owner, name), get_ident()

        def slow(*args, **kwargs):
            if get_ident() == thread or private.running_backward_node():
                self.years += years
            return method(*args, **kwargs)

        return mock.patch.object(owner, name, slow)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", (clock := Clock()).read)
    # Sums of years would leave later tests' bookings no precision.
    for account in type(timesheet).__slots__:
        monkeypatch.setattr(timesheet, account, 0.0)
    with fixed_speeds():
        yield clock


def test_nested_bookings_count_each_moment_once_even_after_an_error(clock):
    with Booking("overhead"):
        clock.years += 1
        with pytest.raises(KeyboardInterrupt), Booking("replays"):  # noqa: PT012
            clock.years += 2
            with Booking("waits"):
                clock.years += 4
            raise KeyboardInterrupt
        with Booking("excluded"):
            clock.years += 8
    clock.years += 16
    assert [round(seconds / YEAR_SECONDS) for seconds in timesheet.read()] == [1, 2, 0, 4]


@pytest.mark.parametrize(
    ("timings", "expected"),
    [
        pytest.param(Timings(0, Spent()), (1, 0, 0, 0, 0), id="no time"),
        pytest.param(Timings(23, Spent(0, 2, 4, 16)), (23, 0, 2, 4, 16), id="a CPU"),
        pytest.param(Timings(3, Spent(), copying_seconds=1.5), (1.5, 0.5, 0, 0, 0), id="copies take cores"),
        pytest.param(Timings(6, Spent(3)), (3, 2, 0, 0, 0), id="our code cools the caches"),
        pytest.param(Timings(6, Spent(), allocator_seconds=3), (2, 1, 0, 0, 0), id="fresh pages"),
        pytest.param(Timings(6, Spent(), core_seconds=600), (3, 2, 0, 0, 0), id="a slow sample"),
        pytest.param(
            Timings(10, Spent(6, 1), Spent(0, 2), 8), (1.25, 0, 0.25, 0, 0), id="a GPU hides the host"
        ),
        pytest.param(Timings(10, Spent(5), Spent(0, 0, 0, 7), 2), (5, 0.5, 0, 0, 3.5), id="a GPU stalls"),
        pytest.param(Timings(10, Spent(0, 2), Spent(0, 1), 1), (1.25, 0, 0.25, 0, 0), id="a GPU is idle"),
        pytest.param(
            Timings(10, Spent(), Spent(0, 0, 0, 30), 2), (5, 0, 0, 0, 4), id="stalls are heard late"
        ),
        pytest.param(Timings(10, Spent(1), Spent(0, 1), 12), (1, 0, 0, 0, 0), id="kernels were timed high"),
    ],
)
def test_the_parts_add_up_to_the_slowdown(timings, expected):
    assert estimate(timings) == pytest.approx(expected)


def test_it_is_put_into_words_without_the_parts_that_are_nothing():
    assert str(Slowdown()) == "about 1.00 times plain PyTorch's time"
    assert str(Slowdown(4.5, 0.5, 0.001, 0, 3)).endswith("(added: 0.50 for our own work, 3.00 for waits)")


def last_of_slow_steps(clock, run, forward, device="cpu"):
    """Trains with a loader that takes ten years. It returns the last step's figures, and its other years."""

    def program():
        for _ in range(5):
            clock.years += 10
            before = clock.years
            forward(batch()).square().mean().backward()
        return clock.years - before

    years, *_ = observe(program, run, device)
    assert years
    return run.last_step(), years


def assert_only(part, figures):
    assert figures[f"slowdown_from_{part}"] == pytest.approx(figures["slowdown"] - 1, abs=0.01)


@every_backend
def test_waits_are_set_against_the_rest_of_the_loop(backend, clock):
    run, device = squeezed_run(backend, OFFLOAD), device_of(backend)
    with clock.slowing(Tiers, "confirm"):
        figures, years = last_of_slow_steps(clock, run, mlp(6).to(device), device)
    assert figures["slowdown"] > 1.05
    assert_only("waits", figures)
    if backend == "cpu":  # A pool's watchdog also evicts, at any moment.
        assert figures["slowdown"] == pytest.approx(1 + years / 10, rel=0.01)
        assert figures["waiting_seconds"] == pytest.approx(years * YEAR_SECONDS, rel=0.01)


@pytest.mark.parametrize("backend", [ROOMY_POOL])
def test_carrying_out_a_plan_is_our_own_work(backend, clock):
    with clock.slowing(Moves, "run_to_drop"):
        figures, years = last_of_slow_steps(clock, squeezed_run(backend, OFFLOAD, 40_000), mlp(6))
    assert 1 + years / 10 <= figures["slowdown"] <= 2 * (1 + years / 10)
    assert_only("overhead", figures)


def test_a_replay_is_booked_and_the_programs_run_of_the_same_op_is_not(clock):
    run = squeezed_run("cpu", RECOMPUTE)
    with clock.slowing(Runner, "run_paged_in"):
        figures, years = last_of_slow_steps(clock, run, mlp(6))
    replays = run.report().recomputed_ops / 5
    assert figures["slowdown"] == pytest.approx((10 + years) / (10 + years - replays), rel=0.05)
    assert figures["slowdown"] > 1.1
    assert_only("replays", figures)


def test_slices_cost_what_they_take_beyond_running_once_and_whole(clock):
    def forward(inputs):
        large = (torch.ones(256, 1) * torch.ones(256)).exp()
        return model(inputs) * sum(large.sum(-1).sum() for _ in range(4))

    model, run = mlp(1), squeezed_run("cpu", BOTH, 1 << 30)
    # Each of the four jobs takes two years, and each of the six ops would take one.
    with (
        slicing(run, least_bytes=1 << 17),
        clock.slowing(SlicedJob, "run", years=2),
        mock.patch.object(Workload, "_guess_seconds", return_value=YEAR_SECONDS),
    ):
        figures, years = last_of_slow_steps(clock, run, forward)
    assert (years, run.report().sliced_ops) == (8, 5 * 6)
    assert figures["slowdown"] == pytest.approx(18 / 16, rel=0.001)
    assert_only("slices", figures)


def test_a_report_leaves_out_the_first_steps_and_the_time_outside_the_budget(clock):
    model, run = mlp(6), squeezed_run(room_bytes=1 << 30)
    assert run.report().slowdown is None
    for step in range(6):
        with run:
            with Booking("waits"):
                clock.years += 100 if step < 3 else 2
            clock.years += 1
            model(batch()).sum().backward()
        with Booking("replays"):
            clock.years += 50
    report = run.report()
    assert (report.slowdown, report.slowdown_from_waits) == pytest.approx((3, 2), rel=0.001)
    assert "steps took about 3.00 times plain PyTorch's time (added: 2.00 for waits)" in str(report)
    assert '<td>waits</td><td class="number">67%' in report._repr_html_()


@pytest.mark.parametrize("backend", [CUDA])
def test_a_gpus_update_counts_only_in_the_steps_that_have_one(backend):
    model, run, seconds = mlp(3).cuda(), squeezed_run(backend, BOTH, 1 << 30), []
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)

    def program():
        for step in range(8):
            model(batch()).sum().backward()
            seconds.append(monitor_of(run).tally().launch_seconds)
            if step % 2:
                optimizer.step()

    with fixed_speeds():
        observe(program, run, "cuda")
    assert seconds[6] - seconds[5] > 1.5 * (seconds[7] - seconds[6]) > 0


# Named ranges


def ranges_of(run, program, device="cpu"):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        observe(program, run, device)
    return [event for event in profile.events() if event.name.startswith("superneurons::")]


@every_backend
def test_the_profiler_shows_copies_and_replays(backend):
    device = device_of(backend)
    copies = ranges_of(squeezed_run(backend, OFFLOAD), lambda: train(mlp(), steps=2), device)
    names = {event.name.removeprefix("superneurons::") for event in copies}
    assert names == {"make_room", "offload", "fetch", "wait", "plan"}
    replays = ranges_of(squeezed_run(backend, RECOMPUTE), lambda: train(mlp(), steps=1), device)
    inside = {op.name for event in replays if event.name.endswith("::replay") for op in event.cpu_children}
    assert "aten::gelu" in inside


@needs_paging
def test_the_profiler_shows_paging():
    names = {event.name for event in ranges_of(squeezed_run("pool", ALL), lambda: train(mlp(), steps=2))}
    assert {"superneurons::page_out", "superneurons::page_in"} <= names


def test_no_range_is_opened_without_a_profiler():
    run = squeezed_run("cpu", OFFLOAD)
    with mock.patch("superneurons._base.torch_private.begin_range") as begin_range:
        observe(lambda: train(mlp(), steps=2), run)
    assert run.report().offloaded_bytes
    begin_range.assert_not_called()


def test_a_slow_spell_while_the_host_is_first_timed_is_corrected_by_a_recorded_step(monkeypatch):
    monkeypatch.setattr(host_speed, "_best_seconds", YEAR_SECONDS)
    with squeezed_run("cpu", RECOMPUTE):
        mlp(2)(batch()).sum().backward()
    assert host_speed.seconds_per_call() < YEAR_SECONDS


def test_work_is_priced_at_the_hosts_recent_speed_which_is_seldom_timed():
    with fixed_speeds(), mock.patch.object(host_speed, "time_calls", side_effect=[1, 3]):
        host = host_speed.Recent()
        assert [host.seconds_for(calls) for calls in (10, 1_000_000, 10, 10)] == [10, 1_000_000, 30, 30]


def test_the_host_is_not_timed_into_a_profile():
    host = host_speed.Recent()
    with torch.profiler.profile() as profile:
        assert host.seconds_for(1) > 0
    assert "aten::add" not in {event.name for event in profile.events()}


def test_a_round_in_which_the_clock_stands_still_or_jumps_does_not_set_the_hosts_speed():
    readings = [0, 0, 0, 20, 20, 40, 40, 900, 900, 920]
    with mock.patch.object(host_speed, "time", mock.Mock(perf_counter=mock.Mock(side_effect=readings))):
        assert host_speed.time_calls(10) == 2
