"""MAX_JOB_WAIT, and the run times that are learnt for it."""

import pytest
from samples import site
from test_decide import HOUR, NOW, actions, jobs, pending, plan, running

from condor_hooks.bridge.ledger import Entry, Ledger
from condor_hooks.bridge.run_times import RecentRunTimes
from condor_hooks.provision.records import RunTimes
from condor_hooks.provision.turnover import expected_run_time
from condor_hooks.testbed.bench import provision as bench

NEW = jobs(hours=1)._replace(may_wait=True)


@pytest.mark.parametrize(("count", "allocations"), [(1, 1), (24, 1), (25, 2), (240, 10)])
def test_a_new_allocation_is_planned_for_several_rounds(count, allocations):
    """Six jobs start at once, and 18 more in the wait less half of DRAIN_PERIOD."""
    assert len(actions({NEW: count}, MAX_JOB_WAIT="4h")) == allocations


def test_a_full_node_has_room_for_jobs_that_may_wait_but_not_for_those_that_have():
    full = [running(used=48)]
    decided = plan({NEW: 24}, full, MAX_JOB_WAIT="4h")
    assert not decided.decisions and "for 24 only within MAX_JOB_WAIT" in decided.notes["DEFAULT"]
    assert actions({NEW: 25}, full, MAX_JOB_WAIT="4h") == ["DEFAULT"]
    assert actions({jobs(hours=1): 1}, full, MAX_JOB_WAIT="4h") == ["DEFAULT"]


@pytest.mark.parametrize("node", [running(used=48, hours_left=2.1), running(used=48, draining="so")])
def test_a_node_that_soon_takes_no_more_jobs_makes_no_room(node):
    assert actions({NEW: 1}, [node], MAX_JOB_WAIT="4h") == ["DEFAULT"]


def test_a_job_does_not_wait_for_nodes_that_will_end_before_it_would():
    nodes = [running(name, used=48, hours_left=5) for name in "abcdef"]
    assert actions({jobs(hours=20)._replace(may_wait=True): 1}, nodes, MAX_JOB_WAIT="2h") == ["DEFAULT"]


def test_an_allocation_keeps_its_place_in_the_batch_queue_while_a_job_is_idle():
    assert not actions({NEW: 1}, [running(used=48), pending(spare_for=HOUR)], MAX_JOB_WAIT="4h")


def test_the_wait_in_the_batch_queue_is_part_of_a_jobs_wait():
    slow = running(used=48, draining="so")
    slow = slow._replace(allocation=slow.allocation._replace(submitted=slow.allocation.started - 4 * HOUR))
    assert len(actions({NEW: 27}, [slow], MAX_JOB_WAIT="4h")) == 5


@pytest.mark.parametrize(
    ("seen", "hours"),
    [
        (None, 2),
        (RunTimes(19, 19 * HOUR, 19 * HOUR), 2),
        (RunTimes(20, 10 * HOUR, 30 * HOUR), 1.5),
        (RunTimes(20, 10 * HOUR, 900 * HOUR), 2),
        (RunTimes(20, 200 * HOUR, 900 * HOUR), 10),
    ],
)
def test_the_expected_run_time_does_not_rest_on_the_first_short_jobs(seen, hours):
    assert expected_run_time(site().types["DEFAULT"], seen) == hours * HOUR


def test_run_times_come_from_the_sites_recent_attempts(tmp_path, monkeypatch):
    monkeypatch.setattr("time.time", lambda: NOW)
    assert RecentRunTimes(tmp_path / "ledger", "MN")() == {}
    attempts = [("MN", 0, "exited"), ("MN", 0, "signalled"), ("MN", 0, ""), ("MN", 0, "lost")]
    attempts += [("MN", 100 * HOUR, "exited"), ("OTHER", 0, "exited")]
    Ledger(tmp_path / "ledger").write(
        Entry(str(number), where, "CPU", "a", "h", "j", "{}", 8, NOW - ago - 10, NOW - ago, outcome=outcome)
        for number, (where, ago, outcome) in enumerate(attempts)
    )
    assert RecentRunTimes(tmp_path / "ledger", "MN")() == {"CPU": RunTimes(2, 20, 40)}


def test_bursts_that_may_wait_waste_fewer_hours_and_finish_as_many_jobs():
    eager, patient = (bench.replay("bursty", 1, nodes=10, MAX_JOB_WAIT=wait) for wait in ("0", "10h"))
    assert eager.useful / eager.allocated < 0.8 and patient.useful / patient.allocated > 0.85
    assert patient.finished >= 0.97 * eager.finished and eager.mean_wait < patient.mean_wait < 5 * HOUR
