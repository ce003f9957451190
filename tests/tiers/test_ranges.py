import itertools
import sys

from superneurons._tiers import ranges
from superneurons._tiers.ranges import ALIGNMENT, Ranges, Slab

UNITS = 16


def is_interrupted(action, lines):
    """Runs an action, and raises as Ctrl-C would once it has run so many lines of the module."""
    counter, previous = itertools.count(), sys.gettrace()

    def trace(frame, event, _):
        if frame.f_code.co_filename != ranges.__file__:
            return None
        if event == "line" and next(counter) == lines:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def test_ctrl_c_at_any_line_loses_no_space_and_gives_none_out_twice():
    for lines in itertools.count():
        space = Ranges()
        space.add(Slab(0, UNITS * ALIGNMENT))
        held = [space.take(ALIGNMENT) for _ in range(6)]
        del held[5], held[1:3]
        if not is_interrupted(lambda space=space: space.take(3 * ALIGNMENT), lines):
            break
        held += iter(lambda space=space: space.take(ALIGNMENT), None)
        assert sorted(piece.address for piece in held) == list(range(0, UNITS * ALIGNMENT, ALIGNMENT))
        held.clear()
        assert space.largest_gap_bytes() == UNITS * ALIGNMENT
        assert space.taken_bytes == 0
    assert lines > 40
