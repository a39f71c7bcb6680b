import calendar

import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import site

from condor_hooks.protocol.messages import Resources
from condor_hooks.provision.budget import period
from condor_hooks.provision.decide import decide
from condor_hooks.provision.demand import Demand, JobShape, SlotKind
from condor_hooks.provision.records import Allocation, LiveAllocation, NodeCapacity, NodeSummary, Situation

HOUR = 3600
NOW = calendar.timegm((2026, 3, 11, 12, 0, 0))
SLOT = Resources(48, 96000)


def jobs(cpus=8, memory=1024, gpus=0, hours=0, types=("DEFAULT",), name="MN"):
    return JobShape(Resources(cpus, memory, gpus), hours * HOUR, frozenset(SlotKind(one, name) for one in types))


def pending(name="p", node_type="DEFAULT", size=1, spare_for=0, submitted=NOW, connected=False):
    allocation = Allocation(node_type, "MN", connected, size, 48 * size, 24 * HOUR, 2 * HOUR, submitted)
    return LiveAllocation(name, allocation, "pending", "PENDING", NodeSummary([]), spare_for=spare_for)


def running(name="r", used=0, hours_left=20, idle_for=0, worked=True, draining=""):
    dies = NOW + hours_left * HOUR
    rooms = [] if draining else [NodeCapacity(SLOT, Resources(used, used * 1000))]
    allocation = pending().allocation._replace(started=dies - 24 * HOUR, draining=draining)
    return LiveAllocation(
        name, allocation, "running", "RUNNING", NodeSummary(rooms, 1, 1, True, used > 0, worked, idle_for, 0, dies)
    )


def plan(idle=None, held=(), order="running", spent=0, expired=None, now=NOW, **knobs):
    found = site(**{"MAX_ALLOCATIONS": 100, **knobs})
    slots = {name: one.slot for name, one in found.types.items()}
    situation = Situation(now, order, [*held], spent * HOUR, {}, expired or {}, slots)
    return decide(found.limits, found.types, situation, Demand(idle or {}))


def actions(*arguments, **options):
    """Each submission as its node type, and each other decision as its action and allocation."""
    return [
        one.node_type if one.action == "submit" else f"{one.action} {one.allocation}"
        for one in plan(*arguments, **options).decisions
    ]


@pytest.mark.parametrize(
    ("idle", "knobs", "allocations"),
    [
        ({}, {}, 0),
        ({jobs(): 1}, {}, 1),
        ({jobs(): 13}, {}, 3),
        ({jobs(): 14}, {"CPUS": 56}, 2),
        ({jobs(): 13}, {"NODES": 2}, 2),
        ({jobs(1, 40000): 5}, {}, 3),
        ({jobs(1, gpus=1): 9}, {"NODE_GPUS": 4}, 3),
        ({jobs(8): 6}, {"NODE_GPUS": 4}, 2),
        ({jobs(8): 6}, {"NODE_GPUS": 4, "GPU_RESERVED_CPUS": 0}, 1),
        ({jobs(1, 48000): 2}, {"NODE_GPUS": 4}, 2),
        ({jobs(8): 5, jobs(2, gpus=1): 4}, {"NODE_GPUS": 4}, 1),
        ({jobs(1): 16, jobs(40): 2}, {}, 2),
        ({jobs(30): 3}, {}, 3),
        ({jobs(8, 2048): 3, jobs(8): 3}, {}, 1),
        ({jobs(hours=25): 3}, {}, 0),
        ({jobs(48): 1000}, {}, 20),
        ({jobs(48): 1000}, {"MAX_SUBMISSIONS": 3}, 3),
        ({jobs(48): 1000}, {"MAX_ALLOCATIONS": 4}, 4),
        ({jobs(48): 1000}, {"MAX_CORES": 200, "CPUS": 56}, 4),
        ({jobs(48): 3}, {"ALLOCATIONS": 2}, 3),
        ({jobs(48): 3}, {"ALLOCATIONS": 2, "POLICY": "fixed"}, 2),
    ],
)
def test_jobs_are_packed_by_cores_memory_and_gpus_within_the_caps(idle, knobs, allocations):
    assert actions(idle, **knobs) == ["DEFAULT"] * allocations


def test_free_and_pending_capacity_is_subtracted():
    held = [running(used=32), pending(size=2)]
    assert (actions({jobs(): 14}, held), actions({jobs(): 15}, held)) == ([], ["DEFAULT"])


def test_free_cores_with_too_little_time_left_are_no_capacity():
    held = [running(used=8, hours_left=3)]
    assert (actions({jobs(hours=2): 5}, held), actions({jobs(hours=8): 5}, held)) == ([], ["DEFAULT"])


def test_capacity_under_the_old_site_name_does_not_serve_jobs_for_the_new_one():
    assert actions({jobs(name="NEW"): 1}, [running(used=8)], SITE_NAME="NEW") == ["DEFAULT"]
    assert actions({jobs(name="MN"): 50}, [running(used=8)], SITE_NAME="NEW") == []


def test_a_job_is_counted_once_for_the_first_node_type_that_has_room():
    knobs = {"NODE_TYPES": "A, B", "TYPE_A_MAX_ALLOCATIONS": 2}
    assert actions({jobs(48, types="AB"): 3}, **knobs) == ["A", "A", "B"]
    assert actions({jobs(24, types="AB"): 1, jobs(24, types="B"): 1}, **knobs) == ["B"]
    assert actions({jobs(48, types="AB"): 9}, **knobs, MAX_ALLOCATIONS=3) == ["A", "A", "B"]


def test_only_allocations_that_have_been_empty_or_spare_for_long_enough_go():
    held = [running("busy", 8), running("recent", idle_for=599), running("idle", idle_for=600)]
    held += [pending("new", spare_for=599), pending("old", spare_for=600)]
    assert actions({}, held) == ["drain idle", "drain old"]
    assert actions({}, held, ALLOCATIONS=3) == ["drain old"]


def test_the_allocation_that_has_waited_longest_keeps_its_place():
    assert actions({jobs(): 1}, [pending("first", spare_for=600), pending("second", spare_for=600)]) == ["drain second"]


@pytest.mark.parametrize("knobs", [{}, {"POLICY": "vacuum", "SCOUTS": 1}, {"POLICY": "fixed", "ALLOCATIONS": 1}])
def test_a_replacement_is_requested_as_the_drain_begins_if_the_cap_has_room(knobs):
    old = [running(used=8, hours_left=1.9)]
    assert actions({jobs(): 1}, old, **knobs) == ["drain r", "DEFAULT"]
    assert actions({jobs(): 1}, old, **knobs, MAX_ALLOCATIONS=1) == ["drain r"]


def test_a_lowered_cap_drains_the_least_useful():
    held = [pending("old"), running("busy", 8), running("idle"), pending("new")]
    assert actions({jobs(): 99}, held, MAX_ALLOCATIONS=2) == ["drain new", "drain old"]


def test_a_pause_submits_nothing_and_a_drain_also_empties():
    held = [running(used=48), pending()]
    assert actions({jobs(): 99}, held, order="paused") == []
    assert actions({jobs(): 99}, held, order="draining") == ["drain r", "drain p"]
    assert plan({jobs(): 99}, held, order="paused").notes["DEFAULT"].endswith("no room for 93: the site is paused")


def test_a_connected_allocation_waits_no_longer_than_its_token_allows():
    held = [pending(name, submitted=NOW - 73 * HOUR, connected=name == "connected") for name in ("connected", "split")]
    assert actions({jobs(48): 1}, held) == ["drain connected"]


class TestGpuNodes:
    BOTH = (("NODE_TYPES", "DEFAULT, CPU"), ("TYPE_DEFAULT_NODE_GPUS", 4), ("TYPE_CPU_POLICY", "fixed"))

    def node(self, gpus, spare_for=600):
        live = running(used=44)
        rooms = [NodeCapacity(SLOT._replace(gpus=4), Resources(44, 1000, gpus))]
        return live._replace(nodes=live.nodes._replace(rooms=rooms), spare_for=spare_for)

    def test_jobs_without_gpus_do_not_keep_one(self):
        both = dict(self.BOTH)
        assert actions({}, [self.node(0)], **both) == ["drain r"]
        assert actions({}, [self.node(0, spare_for=599)], **both) == actions({}, [self.node(1)], **both) == []
        assert actions({jobs(1, gpus=1): 1}, [self.node(0)], **both) == []

    def test_they_do_where_they_have_no_other_nodes(self):
        assert actions({}, [self.node(0)], NODE_GPUS=4) == []
        assert actions({}, [self.node(0)], **dict(self.BOTH), TYPE_CPU_NODE_ARCH="aarch64") == []

    def test_only_the_use_of_gpus_makes_a_vacuum_ask_for_more(self):
        asked = [actions({}, [self.node(gpus)], **dict(self.BOTH), POLICY="vacuum") for gpus in (0, 4)]
        assert asked == [[], ["DEFAULT"] * 2]


class TestVacuum:
    def actions(self, held=(), **options):
        return actions({jobs(): 1000}, held, POLICY="vacuum", **options)

    def test_scouts_go_now_and_then_whatever_the_queues_hold(self):
        assert self.actions() == ["DEFAULT"] * 2
        assert self.actions([pending(), pending("q")]) == []
        assert self.actions(expired={"DEFAULT": NOW - 3599}) == []
        assert self.actions(expired={"DEFAULT": NOW - 3600}) == ["DEFAULT"] * 2

    def test_a_scout_that_finds_nothing_takes_the_waiting_ones_along(self):
        assert self.actions([running(idle_for=600, worked=False), pending()]) == ["drain r", "drain p"]

    def test_allocations_double_while_use_is_above_the_threshold(self):
        full = [running(str(number), 40) for number in range(5)]
        assert self.actions([*full, pending()]) == ["DEFAULT"] * 4
        assert self.actions(full, RAMP_THRESHOLD=85) == []
        assert self.actions(full, MAX_CORES=48 * 6) == ["DEFAULT"]


class TestBudget:
    def lifetimes(self, held=(), idle=None, **options):
        return [one.lifetime / HOUR for one in plan(idle or {jobs(48): 9}, held, **options).decisions]

    def test_each_allocation_counts_to_its_time_limit_and_the_last_is_cut_short(self):
        assert self.lifetimes(BUDGET=48 * 58) == [24, 24, 10]
        assert self.lifetimes([running(used=48)], BUDGET=48 * 58, spent=48 * 8) == [24]

    def test_one_that_has_just_ended_counts_for_what_it_has_used(self):
        assert self.lifetimes([running(hours_left=4)._replace(state="ended")], BUDGET=48 * 58) == [0, 24, 14]

    def test_none_is_cut_shorter_than_its_job(self):
        assert self.lifetimes(idle={jobs(48, hours=12): 9}, BUDGET=48 * 58) == [24, 24]

    def test_the_next_period_is_not_overdrawn_either(self):
        assert self.lifetimes(BUDGET=48 * 30, BUDGET_PERIOD="day", now=NOW + 11 * HOUR) == [24, 6]

    def test_a_budget_that_is_lowered_below_what_is_spent_drains_all(self):
        assert actions({jobs(): 9}, [running(used=8)], BUDGET=48 * 4) == ["drain r"]


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("day", (2026, 12, 31), (2027, 1, 1)),
        ("week", (2026, 12, 28), (2027, 1, 4)),
        ("month", (2026, 12, 1), (2027, 1, 1)),
        ("quarter", (2026, 10, 1), (2027, 1, 1)),
        ("year", (2026, 1, 1), (2027, 1, 1)),
    ],
)
def test_periods_follow_the_calendar(name, start, end):
    bounds = tuple(calendar.timegm((*day, 0, 0, 0)) for day in (start, end))
    assert period(name, calendar.timegm((2026, 12, 31, 23, 59, 59))) == bounds


@given(
    idle=st.dictionaries(st.builds(jobs, st.integers(1, 48), st.integers(1, 96000)), st.integers(1, 200), max_size=6),
    used=st.lists(st.integers(0, 48), max_size=6),
    waiting=st.integers(0, 6),
    policy=st.sampled_from(["demand", "vacuum"]),
    caps=st.tuples(st.integers(0, 15), st.integers(48, 900), st.integers(1, 20000), st.integers(1, 9)),
)
def test_no_decision_passes_a_cap_or_the_budget_or_ends_a_node_that_runs(idle, used, waiting, policy, caps):
    held = [*(running(f"r{n}", cores) for n, cores in enumerate(used)), *(pending(f"p{n}") for n in range(waiting))]
    knobs = dict(zip(("MAX_ALLOCATIONS", "MAX_CORES", "BUDGET", "MAX_SUBMISSIONS"), caps))
    decisions = plan(idle, held, POLICY=policy, **knobs).decisions
    new = [one.lifetime / HOUR for one in decisions if one.action == "submit"]
    assert {one.action for one in decisions} <= {"submit", "drain"}
    if new:
        total = len(held) + len(new)
        totals = total, 48 * total, 48 * (24 * len(held) + sum(new)), len(new)
        assert all(value <= cap + 1e-6 for value, cap in zip(totals, caps))
