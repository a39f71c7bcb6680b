"""Budgets, from their knobs to their status, through the provisioner's own loop."""

import pytest
import samples
import scripted_site

from condor_hooks.admin.budget_status import budget_figures
from condor_hooks.common import codec
from condor_hooks.common.errors import Error
from condor_hooks.common.times import parse_date
from condor_hooks.provision.records import Allocation, Charge, LiveAllocation, NodeSummary, Size
from condor_hooks.provision.sizes import SizeTracker, expected
from condor_hooks.status import budget as words

HOUR, DAY = 3600, 86400
START = parse_date("2026-07-01")
YEAR = {"BUDGET_START": "2026-07-01", "BUDGET_END": "2027-06-30"}
TEN_DAYS = {"BUDGET_START": "2026-07-01", "BUDGET_END": "2026-07-10"}


class Site(scripted_site.Site):
    """Its allocations start at once, unless the queue is `stuck`, and run to their time limit."""

    def __init__(self, folder, **knobs):
        self.given, self.stuck, self.real_cores = {"LIFETIME": "4h", "DRAIN_PERIOD": "10m", **knobs}, False, None
        super().__init__(folder, **self.given)
        self.clock.now = START

    def reconfigure(self, **knobs):
        self.given = {name: value for name, value in {**self.given, **knobs}.items() if value is not None}
        self.knobs = samples.site(**self.given)
        self.restart()
        self.work(0)

    def work(self, hours, idle=None, step=600):
        self.idle = self.idle if idle is None else idle
        for seconds in [0, *[step] * round(hours * HOUR / step)]:
            self.clock.now += seconds
            for name, allocation in self.allocations.items():
                if allocation.started and self.clock.now >= allocation.span[1]:
                    self.queue[f"ours-{name}"] = "TIMEOUT"
            for _ in range(2):
                assert self.provisioner.step() == ""
                known = {*self.seen}
                if not self.stuck:
                    self.start_all(busy=True)
                for name in self.seen.keys() - known:
                    dies = self.clock.now + self.allocations[name].lifetime
                    self.seen[name] = self.seen[name]._replace(dies=dies, cores=self.real_cores)
            self.queue = {name: state for name, state in self.queue.items() if name[5:] in self.allocations}
        return self

    def one_allocation(self):
        """It runs for its four hours."""
        self.given["MAX_ALLOCATIONS"] = 1
        self.reconfigure()
        return self.work(0, idle=1).work(4, idle=0)

    @property
    def figures(self):
        return budget_figures(self.knobs, self.operator.status().situation)

    @property
    def spent(self):
        return self.figures.balance.spent

    @property
    def reasons(self):
        return [decision.reason for decision in self.operator.status().decisions]


@pytest.fixture
def make(tmp_path):
    return lambda **knobs: Site(tmp_path, **knobs)


@pytest.mark.parametrize(
    ("texts", "hours", "unit"),
    [
        ("1500000|1,500,000|1.5M|1.5 million|1500k|1.5e6|1 500 000|1'500'000|1.500.000|1_500_000", 1.5e6, "core-hours"),
        ("2Mh|2M core-hours|2m Core Hours|2000000 cpuh|2 Mcore-h|+2000000|2000000.0 hours", 2e6, "core-hours"),
        ("50000 node-hours|50k nodehours|50,000 Node Hours|50K node-h|50000 node_hrs", 5e4, "node-hours"),
        ("0.5 GPU-hours|.5 gpuh|0.500 gpu hour", 0.5, "GPU-hours"),
    ],
)
def test_an_amount_is_read_as_people_type_it(texts, hours, unit):
    for text in texts.split("|"):
        assert samples.site(BUDGET=text, NODE_GPUS=1).limits.terms[:2] == (hours, unit), text


@pytest.mark.parametrize(
    ("knobs", "said"),
    [
        ({"BUDGET": "1,5M"}, "write a fraction with a point"),
        ({"BUDGET": "1,50,000"}, "groups of three"),
        ({"BUDGET_SPENT": "350.000"}, "350.000 may mean thousands"),
        ({"BUDGET": "-5"}, "BUDGET = '-5': expected hours"),
        ({"BUDGET": "500 node-days"}, "expected hours"),
        ({"BUDGET": "500 nodes"}, "expected hours"),
        ({"BUDGET": "inf"}, "expected hours"),
        ({"BUDGET": "1e99"}, "it is above"),
        ({"BUDGET": "5 GPU-hours"}, "no node type has NODE_GPUS"),
        ({"BUDGET": "5 node-hours", "BUDGET_SPENT": "1 core-hours"}, "SPENT = '1 core-hours': expected node-hours"),
        ({"BUDGET": 0, "BUDGET_SPENT": 1}, "an amount, since BUDGET_SPENT is set"),
        ({"BUDGET": 0, "BUDGET_SPREAD": "yes"}, "an amount, since BUDGET_SPREAD is set"),
        ({"BUDGET_START": "2026-07-01"}, "BUDGET_END is not set"),
        ({"BUDGET_END": "2026-07-01"}, "BUDGET_START is not set"),
        ({**YEAR, "BUDGET_END": "2026-06-30"}, "expected a date after BUDGET_START"),
        ({**YEAR, "BUDGET_END": "30/06/2027"}, "expected a date such as"),
        ({**YEAR, "BUDGET_END": "+30d"}, "expected a date such as"),
        ({**YEAR, "BUDGET_PERIOD": "quarter"}, "BUDGET is then the whole grant"),
        ({**YEAR, "BUDGET_SPENT": 1, "BUDGET_SPENT_AT": "2026-05-01"}, "of an earlier grant"),
        ({"CHARGE_FACTOR": "0,5"}, "expected a number such as"),
        ({"CHARGE_FACTOR": "1/0"}, "expected a number such as"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(knobs, said):
    with pytest.raises(Error, match=said):
        samples.site(**{"BUDGET": 1000, **knobs})


def test_nothing_is_submitted_before_the_start_or_runs_beyond_the_end(make):
    site = make(BUDGET_START="2026-07-01 06:00", BUDGET_END="2026-07-01", BUDGET="1M", MAX_ALLOCATIONS=2)
    assert not site.work(5, idle=2).allocations and "the grant begins on 2026-07-01 06:00 UTC" in site.note
    assert not site.work(20).allocations and "the grant has ended on 2026-07-02 00:00 UTC" in site.note
    assert min(charge.started for charge in site.charges.values()) == START + 6 * HOUR
    assert START + 23.5 * HOUR < max(charge.ended for charge in site.charges.values()) <= START + DAY
    assert not site.cancelled and site.figures.balance.ended


def test_one_that_has_waited_until_it_would_outlast_the_grant_is_replaced_by_a_shorter_one(make):
    site = make(BUDGET_START="2026-07-01", BUDGET_END="2026-07-01 05:00")
    site.stuck = True
    site.work(1.5, idle=1)
    (allocation,) = site.allocations.values()
    assert len(site.cancelled) == 1 and site.clock.now + allocation.lifetime <= START + 5 * HOUR


def test_an_end_that_is_moved_into_an_allocations_life_drains_it_and_then_cancels_it(make):
    site = make(**YEAR, MAX_ALLOCATIONS=1).work(0, idle=1).work(0, idle=0)
    site.reconfigure(BUDGET_END="2026-07-01 02:00")
    assert [bool(held.draining) for held in site.work(1.9).allocations.values()] == [True]
    assert not site.work(0.2).allocations and [held.ended for held in site.charges.values()] == [START + 2 * HOUR]


def test_a_mistyped_year_kills_no_job(make):
    site = make(**YEAR, MAX_ALLOCATIONS=1).work(0, idle=1)
    site.reconfigure(BUDGET_START="2025-01-01", BUDGET_END="2026-06-30")
    assert [bool(held.draining) for held in site.work(1).allocations.values()] == [True] and not site.cancelled


@pytest.mark.parametrize(("unit", "hourly"), [("core-hours", 96), ("node-hours", 2), ("GPU-hours", 8)])
def test_a_grant_is_used_up_and_never_overdrawn(make, unit, hourly):
    knobs = {"BUDGET": f"{hourly * 30} {unit}", "BUDGET_SPENT": hourly * 5, "CHARGE_FACTOR": 2.5}
    site = make(**YEAR, **knobs, NODES=2, NODE_GPUS=4).work(12, idle=99)
    assert sum(charge.ended - charge.started for charge in site.charges.values()) == 10 * HOUR
    assert site.figures.balance.left == 0
    assert f"the BUDGET of {hourly * 30} {unit} until 2027-07-01 00:00 UTC is committed" in site.note


def test_a_free_node_type_runs_on_when_the_budget_is_spent(make):
    site = make(**YEAR, BUDGET=10, BUDGET_SPENT=20, CHARGE_FACTOR=0).work(1, idle=1)
    assert {held.draining for held in site.allocations.values()} == {""} and site.spent == 20


@pytest.mark.parametrize(
    ("knobs", "spent"),
    [
        ({}, 192),
        ({"BUDGET_SPENT": 1000}, 1000),
        ({"BUDGET_SPENT": 100}, 192),
        ({"BUDGET_SPENT": 100, "BUDGET_SPENT_AT": "2026-07-01 03:00"}, 100 + 48),
        ({"BUDGET_SPENT": 1000, "BUDGET_SPENT_AT": "2026-07-01"}, 1000 + 192),
        ({"BUDGET_SPENT": 1000, "BUDGET_SPENT_AT": "2027-01-01"}, 1000),
    ],
)
def test_what_is_spent_already_is_not_counted_twice_and_later_hours_are_added(make, knobs, spent):
    site = make().one_allocation()
    site.reconfigure(**YEAR, BUDGET="1M", **knobs)
    assert site.spent == spent
    assert site.one_allocation().spent == spent + 192
    site.reconfigure(BUDGET="2M")
    assert site.spent == spent + 192


def test_a_figure_that_is_given_under_a_running_allocation_covers_its_hours_so_far(make):
    site = make(**YEAR, BUDGET="1M", MAX_ALLOCATIONS=1).work(1, idle=1).work(0, idle=0)
    site.reconfigure(BUDGET_SPENT=500)
    assert (site.work(1).spent, site.work(3).spent) == (548, 644)


def test_what_is_spent_already_ends_with_its_calendar_period(make):
    site = make(BUDGET=1000, BUDGET_SPENT=700, BUDGET_PERIOD="day")
    assert (site.work(23).spent, site.work(2).spent) == (700, 0)


def test_a_new_factor_leaves_the_past_and_the_running_alone_and_a_new_unit_counts_all_anew(make):
    site = make(**YEAR, BUDGET="1M", CHARGE_FACTOR=2).one_allocation().work(1, idle=1).work(0, idle=0)
    site.reconfigure(CHARGE_FACTOR=10)
    assert site.spent == 5 * 96 and site.work(3).spent == 8 * 96
    assert site.one_allocation().spent == 8 * 96 + 4 * 480
    site.work(1, idle=1).reconfigure(BUDGET="1000 node-hours", CHARGE_FACTOR=3)
    assert site.spent == 13 * 3
    assert site.figures[:3] == (13 * 48, 0, "grant")


def test_the_charges_of_version_0_1_0_count_in_every_unit(make):
    site = make(**YEAR, BUDGET="1M", NODE_GPUS=4, CHARGE_FACTOR=2)
    stored = b'{"node_type":"DEFAULT","cores":96,"started":%d,"ended":%d}' % (START, START + HOUR)
    site.charges["old"], site.clock.now = codec.loads(Charge, stored), START + DAY
    for unit, spent in (("core-hours", 192), ("node-hours", 4), ("GPU-hours", 16)):
        site.reconfigure(BUDGET=f"1M {unit}")
        assert site.spent == spent


def test_a_grant_of_three_years_forgets_none_of_its_charges(make):
    site = make(BUDGET="1M", BUDGET_START="2026-07-01", BUDGET_END="2029-06").one_allocation()
    site.charges["earlier"] = Charge("DEFAULT", 48, START - 2 * HOUR, START - HOUR)
    site.clock.now += 1000 * DAY
    assert site.work(0).spent == 192 and "earlier" not in site.charges


@pytest.mark.parametrize("unit", ["core-hours", "node-hours"])
def test_a_grant_outlasts_the_loss_of_the_store(make, unit):
    site = make(**YEAR, BUDGET=f"1M {unit}", CHARGE_FACTOR="1/4").one_allocation()
    site.reconfigure(BUDGET_SPENT=500)
    site.one_allocation().work(1, idle=1).work(0, idle=0)
    before, status = site.figures, site.operator.status()
    assert not site.recover(status)
    site.allocations, site.charges, site.readings = {}, {}, {}
    assert [site.recover(status) for _ in range(2)] == [True, False]
    site.reconfigure()
    assert site.figures.balance.spent == before.balance.spent > 500 and site.figures.core_hours == before.core_hours


@pytest.mark.parametrize("nodes", [0.3, 1, 2.5])
def test_a_grant_that_is_spread_lasts_to_its_end_and_is_used_up(make, nodes):
    amount = nodes * 240
    site = make(**TEN_DAYS, BUDGET=f"{2 * amount} node-hours", BUDGET_SPENT=amount, BUDGET_SPREAD="true")
    shares = [site.work(48, idle=9, step=1800).spent / amount - 1 for _ in range(4)]
    assert shares == pytest.approx([0.2, 0.4, 0.6, 0.8], abs=0.1) and "is spread evenly, at" in site.note
    assert site.figures.balance.runs_out >= START + 10 * DAY
    assert 1.95 < site.work(49, step=1800).spent / amount <= 2


def test_hours_that_were_saved_are_spread_too_and_not_spent_at_once(make):
    site = make(**TEN_DAYS, BUDGET="240 node-hours", BUDGET_SPREAD="true")
    site.clock.now += 5 * DAY
    assert len(site.work(0, idle=9).allocations) == 2


def test_the_status_says_what_is_left_and_when_it_runs_out(make):
    site = make(**YEAR, BUDGET="100 node-hours", BUDGET_SPENT=50, MAX_ALLOCATIONS=1)
    assert site.work(1).figures.balance.runs_out is None
    assert [*words.lines(site.work(1, idle=1).figures.balance)] == [
        "  Budget: 49 node-hours left from 2026-07-01 00:00 UTC to 2027-07-01 00:00 UTC; "
        "allocations may take 3 of them; at 24 a day it runs out on 2026-07-03 03:00 UTC"
    ]


def test_the_cores_that_nodes_really_have_count_in_the_budget_and_for_the_next_allocation(make):
    site = make(BUDGET=8 * 6, NODE_CPUS=4)
    site.real_cores = 8
    assert site.one_allocation().spent == 32
    site.reconfigure()
    assert [(held.cores, held.lifetime) for held in site.work(0, idle=1).allocations.values()] == [(8, 2 * HOUR)]


def test_waiting_allocations_that_turn_out_too_large_for_the_budget_are_cancelled(make):
    site = make(BUDGET=4 * 4 * 3, NODE_CPUS=4)
    site.stuck = True
    first, *_ = site.work(0, idle=3).allocations
    site.queue[f"ours-{first}"] = "RUNNING"
    site.seen[first] = NodeSummary([], 1, 1, True, True, True, 0, START, START + 4 * HOUR, cores=8)
    assert sorted(held.lifetime / HOUR for held in site.work(0.2).allocations.values()) == [2, 4]
    assert site.reasons.count("the BUDGET no longer covers it") == 4  # Two were drained and then cancelled.


def test_a_cap_counts_the_real_cores_until_other_nodes_are_asked_for(make):
    site = make(MAX_CORES=6, NODE_CPUS=4)
    site.real_cores = 8
    assert not site.one_allocation().work(1, idle=1).allocations
    assert "MAX_CORES is 6, and an allocation really has 8 cores" in site.note
    site.reconfigure(PARTITION="small")
    assert site.allocations


def test_the_batch_systems_figures_go_before_those_of_the_nodes_and_never_shrink():
    knobs, records = samples.site(NODE_CPUS=4, NODES=2, BUDGET="9 GPU-hours", NODE_GPUS=1), {}
    tracker = SizeTracker("MN", knobs.limits.terms, knobs.types, records, None)
    records["a"] = tracker.planned(Allocation("DEFAULT", "MN", False, 2, 8, HOUR, 0, START))
    for listed in ((2, 16, 8), (1, 8, 4), (0, 0, 0)):
        figures = dict(zip(("allocated_nodes", "allocated_cores", "allocated_gpus"), listed))
        tracker.observe([LiveAllocation("a", records["a"], "running", "", NodeSummary([], 1, cores=64), **figures)])
        assert (records["a"].cores, records["a"].price.rate) == (16, 8)
    assert expected(knobs.types["DEFAULT"], tracker.learnt) == Size(16, 2, 8)
