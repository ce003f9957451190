import _thread
import operator
import signal
import weakref

import pytest
import torch

from superneurons._base.finalizers import finalizer
from superneurons._memory.paging import pages
from superneurons._memory.records import UNKNOWN_ORIGIN, Location


@pytest.fixture(autouse=True)
def _usual_handler():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def interrupt_and_clear(holder):
    """No Python runs between the two, so the first code to see the signal is a finalizer's."""
    list(map(operator.call, [_thread.interrupt_main, holder.clear]))
    for _ in range(100):
        pass


def test_a_ctrl_c_passes_through_the_deaths_of_pages():
    storages = [torch.UntypedStorage(4096) for _ in range(3)]
    dying = [pages.add(storage, UNKNOWN_ORIGIN) for storage in storages]
    with pytest.raises(KeyboardInterrupt):
        interrupt_and_clear(storages)
    assert [page.location for page in dying] == [Location.NOWHERE] * 3
    assert not set(dying) & set(pages.everything())


def test_an_action_that_is_cut_short_runs_again():
    runs, holder = [], [set()]

    def action():
        runs.append(None)
        if len(runs) == 1:
            raise KeyboardInterrupt

    reference = weakref.ref(holder[0], finalizer(action))
    with pytest.raises(KeyboardInterrupt):
        holder.clear() or [None for _ in range(100)]
    assert len(runs) == 2
    assert reference() is None


def test_a_callback_never_returns_its_reference_which_the_action_may_have_freed():
    assert finalizer(list)("the reference") is None


def test_nothing_runs_if_the_reference_dies_first():
    runs, target = [], set()
    weakref.ref(target, finalizer(lambda: runs.append(None)))
    del target
    assert runs == []
