import random
from itertools import combinations

import pytest

offsets = pytest.importorskip("superneurons._backends.cuda.offsets", exc_type=ImportError)
NEVER, Block, place = offsets.NEVER, offsets.Block, offsets.place

SPANS = [range(1000, 1400), range(2000, 2600)]


def _random_step(choices):
    """Returns the blocks of a step that leaves for the next what it found itself."""
    found = [Block(size, 1000 + 30 * at, at - 9, choices.randrange(20)) for at, size in enumerate((8, 8, 20))]
    weights = [Block(50, 2100, -20, NEVER)]
    births = (choices.randrange(100) for _ in range(60))
    made = [Block(choices.randint(1, 30), 0, born, born + choices.randint(1, 20)) for born in births]
    left = [Block(each.size_bytes, 0, 100 + at, NEVER) for at, each in enumerate(found)]
    return [*weights, *found], [*made, *left]


@pytest.mark.parametrize("seed", range(30))
def test_blocks_that_live_together_never_overlap_and_a_step_leaves_what_it_found(seed):
    present, made = _random_step(random.Random(seed))
    placed = place([*present, *made], [each._replace(died=NEVER) for each in present], SPANS)
    assert sorted(each._replace(address=0) for each in placed) == sorted(made)
    for one, other in combinations([*present, *placed], 2):
        if one.born <= other.died and other.born <= one.died:
            assert (
                one.address + one.size_bytes <= other.address
                or other.address + other.size_bytes <= one.address
            )
    assert all(
        any(each.address in span and each.address + each.size_bytes <= span.stop for span in SPANS)
        for each in placed
    )
    assert [each.address for each in placed[-3:]] == [each.address for each in present[1:]]


def test_a_stack_of_activations_is_packed_without_a_hole():
    stack = [Block(10 + at, 0, at, 100 - at) for at in range(20)]
    span = range(64, 64 + sum(each.size_bytes for each in stack))
    assert place(stack, [], [span])
    assert place(stack, [], [span[1:]]) is None
