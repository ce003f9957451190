"""What later plans leave for holes."""

import pytest

from superneurons._backends.reserves import hole_bytes


@pytest.mark.parametrize(
    ("cleared", "displaced", "expected"),
    [
        ([500] * 8, 0, 0),
        ([10] * 9, 0, 40),
        ([500], 20, 0),
        ([500], 60, 60),
        ([500] * 9, 0, 100),
    ],
    ids=["few ranges", "many", "a small eviction", "a large one", "a twelfth at most"],
)
def test_room_is_left_for_holes_only_where_a_step_has_shown_the_need(cleared, displaced, expected):
    assert hole_bytes(cleared, displaced, 1200) == expected
