"""The hooks of jobs that end together take turns."""

import functools
import os

from condor_hooks.bridge.wakes import LONGEST_TURN, PLACES, Wakes
from condor_hooks.hook import hook_fifo


def test_a_place_passes_on_when_a_hook_sleeps_ends_or_takes_long():
    now, woken, names = [0.0], [], [str(number) for number in range(2 * PLACES + 4)]
    wakes = Wakes(lambda: now[0])
    for name in names:
        wakes.add(name, functools.partial(woken.append, name))
    assert woken == names[:PLACES]
    wakes.forget(names.pop(PLACES))
    wakes.end_turn(names[0])
    wakes.forget(names[1])
    assert woken == names[: PLACES + 2] and names[0] not in wakes and names[-1] in wakes
    now[0] += LONGEST_TURN
    wakes.tend()
    assert woken == names[:-1]


def test_news_for_a_hook_that_has_its_turn_reaches_it_at_once():
    woken, wakes = [], Wakes(lambda: 0.0)
    for name in [*range(PLACES + 1), 0]:
        wakes.add(str(name), functools.partial(woken.append, name))
    assert woken == [*range(PLACES), 0]


def test_a_busy_hook_is_known_by_its_unread_lines(tmp_path):
    os.mkfifo(tmp_path / "bell")
    assert not hook_fifo.has_unread(tmp_path)
    with open(tmp_path / "bell", "r+b", buffering=0) as hook:
        assert hook_fifo.send(tmp_path, [hook_fifo.WAKE]) and hook_fifo.has_unread(tmp_path)
        hook.read(100)
        assert not hook_fifo.has_unread(tmp_path)
