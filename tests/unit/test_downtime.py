"""Allocations before a maintenance window or the deadline of a drain, and what drains come to."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import site
from test_decide import HOUR, NOW, jobs, pending, running

from condor_hooks.backends import Downtime
from condor_hooks.common import codec
from condor_hooks.common.errors import Error
from condor_hooks.provision import drains
from condor_hooks.provision.decide import decide
from condor_hooks.provision.demand import Demand
from condor_hooks.provision.downtime import Calendar, drain_period
from condor_hooks.provision.operator_files import OperatorFiles
from condor_hooks.provision.records import Control, Drain, Situation

SHORT, LONG = {jobs(48): 1}, {jobs(48, hours=10): 1}


class Centre:
    def __init__(self, *windows, drains=(), order="running", **knobs):
        """The windows are in hours from NOW."""
        self.windows = [Downtime("maint", NOW + start * HOUR, NOW + end * HOUR) for start, end in windows]
        self.site, self.control = site(**knobs), Control(order, drains=[*drains])
        self.calendar = Calendar(self.site.types, self.ask, 20)

    def ask(self, _request):
        if self.windows is None:
            raise Error("scontrol fails")
        return self.windows

    def plan(self, idle, held=(), now=NOW):
        slots = {name: kind.slot for name, kind in self.site.types.items()}
        situation = drains.applied(Situation(now, "running", [*held], 0, {}, {}, slots), self.control)
        situation = situation._replace(gaps=self.calendar.gaps(situation, self.control))
        return decide(self.site.limits, self.site.types, situation, Demand(idle))

    def actions(self, *arguments, **options):
        """Each submission as its minutes."""
        return [one.lifetime / 60 or one.action for one in self.plan(*arguments, **options).decisions]


@pytest.mark.parametrize(
    ("windows", "minutes"),
    [
        ([], 1440),
        ([(25, 30)], 1440),
        ([(6, 12)], 350),
        ([(1, 12)], 57),
        ([(0.05, 12)], 1440),
        ([(-1, 12)], 1440),
        ([(-5, -1)], 1440),
        ([(-1, 8), (8, 9), (15, 20)], 350),
        ([(-1, 20), (2, 3), (26, 30)], 350),
    ],
)
def test_an_allocation_fits_the_first_gap_that_is_of_use(windows, minutes):
    assert Centre(*windows).actions(SHORT) == [minutes]


@given(st.lists(st.tuples(st.floats(-10, 40), st.floats(0.01, 20)), max_size=4))
def test_what_is_submitted_can_run_between_the_windows_and_stays(lengths):
    centre = Centre(*((start, start + length) for start, length in lengths))
    (minutes,) = centre.actions(SHORT)
    starts = [NOW, *(window.end for window in centre.windows if window.end > NOW)]
    assert 5 <= minutes <= 1440
    assert any(all(w.end <= start or start + 60 * minutes <= w.start for w in centre.windows) for start in starts)
    assert centre.actions(SHORT, [waiting(minutes)]) == []


def waiting(minutes, submitted=NOW):
    return pending()._replace(allocation=pending(submitted=submitted).allocation._replace(lifetime=60 * minutes))


def test_one_that_waits_behind_the_window_is_replaced_and_the_reasons_name_the_window():
    plan = Centre((6, 12)).plan(SHORT, [pending()])
    assert [one.action for one in plan.decisions] == ["drain", "submit"]
    for text in (*(one.reason for one in plan.decisions), plan.notes["DEFAULT"]):
        assert "before the downtime `maint` at 2026-03-11 18:00 UTC" in text and "budget" not in text


@pytest.mark.parametrize(
    ("centre", "idle"), [(Centre((6, 12)), LONG), (Centre((0.05, 12)), SHORT), (Centre((6, 12), order="paused"), SHORT)]
)
def test_it_keeps_its_place_if_no_shorter_one_would_follow(centre, idle):
    assert centre.actions(idle, [pending()]) == []


def test_a_job_that_is_too_long_for_the_gap_brings_no_allocation_and_is_told_why():
    plan = Centre((6, 12)).plan(LONG)
    assert not plan.decisions and "1 would not end in time" in plan.notes["DEFAULT"]
    assert "shortened to" in plan.refusals["DEFAULT"]


def test_the_budget_counts_the_shorter_lifetime():
    assert Centre((1, 12), BUDGET=100).actions({jobs(48): 9}) == [57, 57]


def test_the_drain_period_leaves_half_of_a_short_life():
    assert [drain_period(site().types["DEFAULT"], hours * HOUR) / HOUR for hours in (24, 6, 1)] == [2, 2, 0.5]


def test_on_a_busy_machine_few_replacements_are_tried_before_one_waits_for_the_end():
    centre, held, submitted = Centre((20, 30)), [], []
    for now in range(NOW, NOW + 20 * HOUR, 60):
        for decision in centre.plan(SHORT, held, now).decisions:
            if decision.action == "submit":
                held = [waiting(decision.lifetime / 60, now)]
                submitted.append(decision.lifetime)
    assert 3 < len(submitted) < 10


def test_a_failed_question_leaves_the_windows_as_they_were():
    centre = Centre((6, 12))
    centre.actions(SHORT)
    centre.windows = None
    assert centre.actions(SHORT, now=NOW + HOUR) == [290]


def test_a_timed_drain_states_a_window():
    centre = Centre(drains=[Drain(NOW + 4 * HOUR, NOW + 6 * HOUR, NOW + 12 * HOUR)])
    assert centre.actions(SHORT, [pending()]) == ["drain", 350]
    assert centre.actions(SHORT, [running(used=8)], NOW + 4 * HOUR) == ["drain"]
    assert centre.actions(SHORT, [running(used=8)], NOW + 6 * HOUR) == ["cancel"]
    assert centre.actions(SHORT, now=NOW + 12 * HOUR) == [1440]


def test_nothing_is_submitted_to_wait_behind_a_deadline():
    plan = Centre(drains=[Drain(NOW + 200, NOW + 200)]).plan(SHORT)
    assert not plan.decisions and "no allocation of MIN_LIFETIME fits" in plan.notes["DEFAULT"]


def test_a_running_node_is_no_room_for_a_job_that_would_outlast_its_deadline():
    centre = Centre(drains=[Drain(NOW + HOUR, NOW + 2 * HOUR, allocation="r")])
    assert (centre.actions(SHORT, [running()]), centre.actions(LONG, [running()])) == ([], [1440])


@pytest.mark.parametrize(
    ("drain", "held", "actions"),
    [
        (Drain(NOW, allocation="r"), running(used=8), [1440]),
        (Drain(NOW, allocation="r", host="cn1"), running(used=8), [1440]),
        (Drain(NOW, NOW, allocation="r", host="cn1"), running(used=8), ["cancel", 1440]),
        (Drain(NOW, NOW, allocation="p", host="cn1"), pending(size=2), []),
        (Drain(NOW, allocation="p"), pending(), ["cancel", 1440]),
        (Drain(NOW + HOUR, allocation="p", cancels=True), pending(), ["cancel", 1440]),
        (Drain(NOW, NOW, allocation="other"), running(), []),
    ],
)
def test_a_drain_of_one_object(drain, held, actions):
    assert Centre(drains=[drain]).actions({jobs(8): 1}, [held]) == actions


def test_a_node_has_the_earliest_times_of_all_its_drains():
    control = Control(drains=[Drain(10, 90), Drain(20, 50, allocation="a"), Drain(5, allocation="a", host="cn1")])
    assert drains.terms(control, 7, "a", "cn1") == (5, 50, True, "")
    assert drains.terms(control, 7, "a", "cn2") == (10, 50, False, "")
    assert [drains.next_change(control, now) for now in (7, 50, 90)] == [10, 90, math.inf]


def test_the_control_file_of_the_first_release_is_read_and_a_plain_order_is_written_alike(tmp_path):
    released = codec.seal({"order": "draining", "resumed": 5.0, "revoked": ["0123abcd"]})
    (tmp_path / "MN.control").write_bytes(released)
    control = OperatorFiles(tmp_path, "MN").control()
    assert drains.order(control, NOW) == "draining" and codec.seal(control) == released


def test_an_allocation_does_not_outwait_its_token_when_max_queue_wait_is_raised():
    held = pending(connected=True)
    held = held._replace(allocation=held.allocation._replace(token_expires=NOW + 25 * HOUR))
    assert [Centre().actions(SHORT, [held], NOW + hours * HOUR) for hours in (0.9, 1.1)] == [[], ["drain", 1440]]
