"""What allocations have cost stays counted through restarts, lost databases and full disks."""

import pytest
import samples
from scripted_site import Site

from condor_hooks.common.errors import StoreError
from condor_hooks.provision.balance import Balance
from condor_hooks.provision.budget import Budget
from condor_hooks.provision.records import Charge


def test_an_allocation_that_ran_while_the_daemon_was_away_is_charged(tmp_path):
    site = Site(tmp_path, idle=1)
    site.cycle(2)
    site.clock.now += 7200
    site.queue.update(dict.fromkeys(site.queue, "COMPLETED"))
    site.restart()
    site.cycle()
    assert [charge.ended - charge.started for charge in site.charges.values()] == [7210]


def test_what_was_spent_and_decided_outlives_a_restart(tmp_path):
    site = Site(tmp_path, idle=1, BUDGET=48 * 5, LIFETIME="4h", DRAIN_PERIOD="1h")
    site.cycle()
    site.start_all(busy=True)
    site.idle = 0
    site.cycle(360)
    site.queue.update(dict.fromkeys(site.queue, "COMPLETED"))
    site.cycle(2)
    site.restart()
    site.idle = 2
    site.cycle(2)
    assert [allocation.lifetime for allocation in site.allocations.values()] == [239 * 60]
    assert [decision.action for decision in site.operator.status().decisions] == ["submit", "end", "submit"]
    assert "the BUDGET of 240 core-hours a month is committed" in site.note


def test_the_budget_holds_when_all_but_the_status_is_lost(tmp_path):
    site = Site(tmp_path, idle=1, BUDGET=48 * 9, LIFETIME="4h", DRAIN_PERIOD="1h")
    site.clock.now += 86400
    for _ in range(2):  # one allocation ends after an hour, and the second has run for as long
        site.queue.update(dict.fromkeys(site.queue, "COMPLETED"))
        site.idle = 1
        site.cycle(2)
        site.start_all(busy=True)
        site.idle = 0
        site.cycle(360)
    status = site.operator.status()
    last = status.situation
    assert not site.recover(status)
    site.allocations, site.charges = {}, {}
    assert [site.recover(status) for _ in range(2)] == [True, False]
    site.restart()
    site.cycle()
    before, after = (Balance(last.tally.terms, {}, one).spent for one in (last, site.operator.status().situation))
    assert before / 3600 == pytest.approx(2 * 48, rel=0.01)
    assert after == pytest.approx(before + 48 * 10)
    assert [bool(allocation.draining) for allocation in site.allocations.values()] == [True]


def test_an_allocation_that_has_just_gone_uncharged_is_not_taken_for_a_lost_one(tmp_path):
    site = Site(tmp_path, idle=1, IDLE_TIMEOUT=30)
    site.cycle()
    site.idle = 0
    site.cycle(4)
    status = site.operator.status()
    assert status.situation.held and not (site.allocations or site.charges)
    assert not site.recover(status)


def test_an_old_charge_that_cannot_be_removed_leaves_the_spent_hours_right():
    class Full(dict):
        def __delitem__(self, name):
            raise StoreError("the disk is full")

    now = 1000 * 86400
    charges = Full(old=Charge("DEFAULT", 1, 0, 1), new=Charge("DEFAULT", 2, now - 10, now))
    budget = Budget(samples.site(BUDGET_PERIOD="year").limits.terms, {}, charges, {})
    with pytest.raises(StoreError):
        budget.count(now)
    assert budget.count(now)[0] == 20
