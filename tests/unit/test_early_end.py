"""MAX_LOST_TIME. The allocations here last 24 h, of which the last 2 h are the drain period."""

import pytest
from samples import site
from scripted_site import Site
from test_decide import HOUR, NOW, SLOT, actions, plan, running

from condor_hooks.provision import early_end, slot
from condor_hooks.provision.records import Gap, JobAges, Situation, Throttle
from condor_hooks.testbed.bench import provision as bench


def aged(hours, mean=0.0, oldest=1.0):
    """An allocation that has run for so many hours, with the ages of its jobs in hours."""
    live = running(used=48, hours_left=24 - hours)
    nodes = live.nodes._replace(began=NOW - hours * HOUR, job_ages=JobAges(mean * HOUR, oldest * HOUR))
    return live._replace(nodes=nodes)


def test_by_default_no_job_is_evicted():
    assert not actions(held=[aged(21)])


@pytest.mark.parametrize(
    ("hours", "mean", "ends"),
    [(1, 0, False), (11, 0, False), (16.5, 0.49, True), (16.5, 0.51, False), (21.9, 0.98, True), (21.9, 1, False)],
)
def test_the_loss_that_is_accepted_grows_from_halfway_to_the_drain(hours, mean, ends):
    assert actions(held=[aged(hours, mean)], MAX_LOST_TIME="1h") == ["cancel r"] * ends


def test_the_decision_says_what_the_jobs_lose():
    (decision,) = plan(held=[aged(21, 0.5)], MAX_LOST_TIME="1h").decisions
    assert "its jobs lose only 1800 s on average, within MAX_LOST_TIME" in decision.reason


def test_a_drain_that_has_begun_lets_its_jobs_finish():
    assert actions(held=[aged(22.1)], MAX_LOST_TIME="1h") == ["drain r"]


def test_many_young_jobs_do_not_outweigh_one_that_is_older_than_the_drain_period():
    assert not actions(held=[aged(21, 0.1, oldest=2.1)], MAX_LOST_TIME="1h")


@pytest.mark.parametrize(
    "obstacle",
    [
        {"order": "paused"},
        {"hindrances": {"DEFAULT": Throttle(0, "the link is down")}},
        {"gaps": {"DEFAULT": Gap(NOW, NOW + 5 * HOUR, 4 * HOUR, "a reservation")}},
        {"held": [aged(21)._replace(deadline=NOW + HOUR)]},
    ],
)
def test_no_allocation_ends_early_while_its_replacement_is_in_doubt(obstacle):
    node_type = site(MAX_LOST_TIME="1h").types["DEFAULT"]
    usual = Situation(NOW, "running", [aged(21)], 0, {}, {}, {"DEFAULT": SLOT})
    hindered = usual._replace(**obstacle)
    assert early_end.reason(usual.held[0], node_type, usual)
    assert not early_end.reason(hindered.held[0], node_type, hindered)


def test_a_batch_never_ends_early():
    live = aged(21)
    batch = live._replace(allocation=live.allocation._replace(lumberjack=True))
    situation = Situation(NOW, "running", [batch], 0, {}, {}, {"DEFAULT": SLOT})
    assert not early_end.reason(batch, site(MAX_LOST_TIME="1h").types["DEFAULT"], situation)


def test_each_job_counts_by_its_cores():
    assert early_end.job_ages([(3, NOW - 100), (1, NOW - 500)], NOW) == JobAges(200, 500)
    assert early_end.job_ages([], NOW) is None


def test_an_early_end_is_charged_and_replaced_and_is_no_failure(tmp_path):
    centre = Site(tmp_path, ALLOCATIONS=1, MAX_ALLOCATIONS=1, MAX_LOST_TIME="1h")
    centre.cycle()
    centre.start_all(busy=True)
    centre.cycle()
    centre.clock.now += 20 * HOUR
    centre.seen = {name: nodes._replace(job_ages=JobAges(60, 60)) for name, nodes in centre.seen.items()}
    centre.cycle(2)
    assert [*centre.queue.values()] == ["CANCELLED", "PENDING"] and not centre.operator.status().situation.hindrances
    assert [charge.ended - charge.started for charge in centre.charges.values()] == [20 * HOUR + 20]


def test_the_knob_does_not_outdate_what_is_known_of_the_slots():
    assert slot.setup(site().types["DEFAULT"]) == slot.setup(site(MAX_LOST_TIME="1h").types["DEFAULT"])


def test_early_ends_waste_fewer_hours_than_drains_although_evicted_jobs_count_as_waste():
    drained, ended = (bench.replay("steady", 1, nodes=10, MAX_LOST_TIME=lost) for lost in ("0", "1h"))
    assert not drained.evicted and ended.evicted
    assert ended.lifelong_share > drained.lifelong_share + 0.005 and ended.finished > 0.98 * drained.finished
    assert ended.useful + ended.lost + sum(ended.idle.values()) == pytest.approx(ended.allocated, rel=0.005)
