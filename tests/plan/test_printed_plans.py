"""Whole plans, as they print, for steps whose ops have fixed times."""

import textwrap

import pytest
from graphs import MB, training_step
from plan_checker import check_plan

from superneurons._plan.completion import complete
from superneurons._plan.link import Link
from superneurons._plan.planner import Means, make_plan
from superneurons._plan.simulator import simulate

LINK = Link(1000 * MB, 1000 * MB)
STEP = training_step(layers=4)


def planned(room_bytes, means):
    plan, outcome, *_ = make_plan(STEP, room_bytes, means)
    plan = complete(STEP, plan, means.link, room_bytes)
    assert check_plan(STEP.trace, plan) <= outcome.peak_bytes <= room_bytes
    assert simulate(STEP, plan, means.link, room_bytes).seconds == pytest.approx(outcome.seconds, rel=0.05)
    return str(plan)


def expected(text):
    return textwrap.dedent(text).strip()


def test_copies_hide_behind_dear_layers():
    assert planned(24 * MB, Means(LINK)) == expected("""
        tick  event        instructions
           0  save %0
           1  save %3      write %2
           2  save %5      write %3; free %2
           3  save %6      write %5
           4  save %8      free %3
           5  save %11     free %5
           6  load %8      fetch %5
           7  load %6      fetch %3
           8  load %3      fetch %2
    """)


def test_cheap_layers_are_replayed_where_nothing_can_be_copied():
    assert planned(28 * MB, Means(None)) == expected("""
        tick  event        instructions
           0  save %0
           1  save %5      drop %3 = gelu(%2)
           2  save %8      drop %6 = gelu(%5)
    """)


def test_state_gives_way_and_comes_back_for_the_update():
    assert planned(12 * MB, Means(LINK, may_page=True)) == expected("""
        tick  event        instructions
           0  use %1       write %25; write %26; write %27; write %28
           1  save %2      write %1; free %25; free %26; free %27; free %28
           2  use %4       write %2
           3  save %5      free %1; drop %3 = gelu(%2)
           4  use %7       write %5
           5  save %8      free %2; drop %6 = gelu(%5)
           6  use %10      write %8
           7  save %11     free %5
           8  load %9      fetch %8
           9  use %10
          10  load %8      write %10; write %14; fetch %5
          11  load %6      free %10; free %14
          12  use %7
          13  load %5      fetch %2
          14  use %4
          15  load %2      fetch %1
          16  use %1       fetch %25; fetch %26; fetch %27; fetch %28; fetch %14; fetch %10
          17  use %1
          18  use %4
          19  use %7
          20  use %10
    """)


@pytest.mark.parametrize(("room_bytes", "pages"), [(30 * MB, False), (12 * MB, True)])
def test_state_is_paged_only_where_it_is_needed(room_bytes, pages):
    plan, outcome, *_ = make_plan(STEP, room_bytes, Means(LINK, may_page=True))
    assert (plan.pages, outcome.paged_bytes > 0) == (pages, pages)


def test_a_model_whose_state_is_ten_times_the_memory_keeps_the_link_busy_both_ways():
    step = training_step(layers=40, weight_bytes=20 * MB, activation_bytes=MB)
    room_bytes = 240 * MB - 80 * 20 * MB
    plan, outcome, *_ = make_plan(step, room_bytes, Means(LINK, may_page=True))
    assert check_plan(step.trace, plan) <= outcome.peak_bytes <= room_bytes
    assert outcome.seconds <= 1.15 * LINK.read_seconds(outcome.paged_bytes)
