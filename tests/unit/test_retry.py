"""Waiting for a late file, with a clock that only the test moves."""

import pytest
from samples import Clock

from condor_hooks.common import retry as module
from condor_hooks.common.errors import Damaged, Refused
from condor_hooks.common.retry import retry


class Tries:
    def __init__(self, monkeypatch, errors, seconds_per_try=0):
        self.clock, self.pauses, self._errors, self._seconds = Clock(), [], list(errors), seconds_per_try
        monkeypatch.setattr(module, "monotonic", self.clock)

    def __call__(self):
        self.clock.now += self._seconds
        if self._errors:
            raise self._errors.pop(0)
        return "whole"

    def sleep(self, seconds):
        self.pauses.append(seconds)
        self.clock.now += seconds


def test_the_pauses_grow_up_to_the_longest(monkeypatch):
    tries = Tries(monkeypatch, [Damaged] * 5)
    assert retry(tries, (Damaged,), 60, tries.sleep, longest=0.5) == "whole"
    assert tries.pauses == [0.1, 0.2, 0.4, 0.5, 0.5]


def test_the_error_comes_through_once_the_timeout_has_passed(monkeypatch):
    tries = Tries(monkeypatch, [Damaged] * 100)
    with pytest.raises(Damaged):
        retry(tries, (Damaged,), 6, tries.sleep)
    assert 6 < sum(tries.pauses) <= 8


def test_a_try_that_takes_longer_than_the_timeout_is_still_repeated(monkeypatch):
    tries = Tries(monkeypatch, [Damaged], seconds_per_try=100)
    assert retry(tries, (Damaged,), 6, tries.sleep) == "whole"


def test_another_error_comes_through_at_once(monkeypatch):
    tries = Tries(monkeypatch, [Refused])
    with pytest.raises(Refused):
        retry(tries, (Damaged,), 6, tries.sleep)
    assert tries.pauses == []
