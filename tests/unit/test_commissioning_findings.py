"""What `check` makes of the nodes' sizes, of a budget, and of the log of an allocation that never reported."""

import dataclasses

import pytest
from samples import SITE, site

from condor_hooks.backends import NO_LOG, NodeGroup, Partition
from condor_hooks.check import budget, node_findings, sizes
from condor_hooks.provision.records import RUNNING, Situation

NODES = Partition("main", [NodeGroup(4, 8, 12000, 0), NodeGroup(1, 8, 12000, 2)], max_seconds=86400)
RIGHT = {"NODE_CPUS": 8, "NODE_MEMORY": 12000}
GRANT = {"BUDGET": 1000, "BUDGET_START": "2027-01-01", "BUDGET_END": "2027-12-31"}
MID_2027 = 1814400000.0


def compared(partition=NODES, **knobs):
    knobs = site(**{**RIGHT, **knobs})
    return [*sizes.of_partition(knobs, knobs.node_type(""), partition)]


@pytest.mark.parametrize(
    ("knobs", "verdict", "change"),
    [
        *(({"NODE_MEMORY": typed}, "FAIL", "NODE_MEMORY = 12000") for typed in (12, 1200, 12000000, "256G")),
        ({"NODE_MEMORY": "12GB"}, "warn", "NODE_MEMORY = 12000"),
        ({"NODE_MEMORY": 6000}, "warn", "NODE_MEMORY = 12000"),
        ({"MEMORY": 12}, "FAIL", "MEMORY = 0"),
        *(({"NODE_CPUS": typed}, "FAIL", "NODE_CPUS = 8") for typed in (4, 112)),
        ({"NODE_CPUS": 4, "CPUS": 4}, "warn", "NODE_CPUS = 8"),
        ({"NODE_GPUS": 4}, "FAIL", "NODE_GPUS = 2"),
        ({"NODES": 6}, "FAIL", "NODES = 5"),
        ({"LIFETIME": "2d"}, "FAIL", "LIFETIME = 24h"),
        ({"LIFETIME": "2d", "SUBMIT_OPTIONS": "--qos=long"}, "warn", "LIFETIME = 24h"),
        ({"NODE_TYPES": "A", "TYPE_A_NODE_CPUS": 4}, "FAIL", "TYPE_A_NODE_CPUS = 8"),
        ({"NODE_TYPES": "A, B", "NODE_CPUS": 4}, "FAIL", "TYPE_A_NODE_CPUS = 8"),
    ],
)
def test_a_wrong_size_gets_a_line_that_puts_it_right(knobs, verdict, change):
    assert [(finding.verdict, finding.change) for finding in compared(**knobs)] == [(verdict, SITE + change)]
    assert compared(**{**knobs, **dict([change.split(" = ")])}) == []


@pytest.mark.parametrize("knobs", [{}, {"NODE_MEMORY": "11GB"}, {"NODE_GPUS": 2}, {"CPUS": 10, "MEMORY": 14000}])
def test_right_sizes_get_no_word(knobs):
    assert compared(**knobs) == []


def test_a_part_of_the_memory_is_right_where_an_allocation_gets_no_more():
    knobs = site(NODE_CPUS=8, NODE_MEMORY=2000)
    assert [*sizes.of_partition(knobs, knobs.node_type(""), NODES, asks_for_memory=False)] == []
    assert compared(dataclasses.replace(NODES, default_memory_mb=2000), NODE_MEMORY=2000) == []
    assert compared(NODE_MEMORY=2000)[0].verdict == "FAIL"


def test_physical_cores_in_place_of_threads_are_only_a_warning():
    assert [finding.verdict for finding in compared(Partition("", [NodeGroup(1, 16, 12000, 0, 2)]))] == ["warn"]


@pytest.mark.parametrize("minutes", [1, 30, 60, 90, 240])
def test_the_lines_for_a_short_time_limit_load_together(minutes):
    partition = Partition("debug", NODES.groups, 60.0 * minutes)
    (finding,) = compared(partition)
    lines = dict(line.removeprefix(SITE).split(" = ") for line in finding.change.splitlines())
    assert compared(partition, **lines) == []


def test_memory_that_was_meant_in_gigabytes_is_named_without_the_batch_systems_word():
    knobs = site(NODE_MEMORY=90)
    assert [finding.change for finding in sizes.units(knobs, knobs.node_type(""))] == [f"{SITE}NODE_MEMORY = 90GB"]


@pytest.mark.parametrize(
    ("knobs", "verdicts"),
    [
        ({}, []),
        ({"BUDGET": 32}, ["ok"]),
        ({"BUDGET": 31}, ["FAIL"]),
        ({"BUDGET": 31, "DRAIN_PERIOD": "10m"}, ["ok"]),
        ({"BUDGET": 32, "CHARGE_FACTOR": 2}, ["FAIL"]),
        ({"BUDGET": "4 node-hours"}, ["ok"]),
        ({"BUDGET": "4 node-hours", "NODES": 2}, ["FAIL"]),
        ({"BUDGET": 32, "NODE_TYPES": "A, B", "TYPE_B_NODES": 2}, ["warn"]),
        (GRANT, ["ok"]),
        ({**GRANT, "BUDGET_SPENT": 990}, ["FAIL"]),
        ({**GRANT, "BUDGET_END": "2027-02-01"}, ["FAIL"]),
        ({**GRANT, "BUDGET_START": "2027-10-01"}, ["warn", "ok"]),
    ],
)
def test_a_budget_fails_if_its_knobs_admit_no_allocation(knobs, verdicts):
    knobs, situation = site(**{**RIGHT, **knobs}), Situation(MID_2027, RUNNING, [], 0.0, {}, {}, {})
    assert [finding.verdict for finding in budget.findings(knobs, knobs.types, situation)] == verdicts


@pytest.mark.parametrize(
    ("log", "subject"),
    [
        (NO_LOG, "directory"),
        ("/bin/sh: 0: cannot open /gpfs/x/b.check-1/1/start.sh: No such file", "directory"),
        ("cn1 has no Python 3.6 or newer under the name python3: load one in SETUP, or set PYTHON", "python"),
        ("Unknown option: -I usage: python3 [option]", "python"),
        ("The site's SETUP has failed with the status 1", "setup"),
        ("leaving: SCRATCH = $LOCAL names the variable LOCAL, which is not set on this node", "scratch"),
        ("no module python leaving: the PROLOGUE, the STARTD_IMAGE or the search for HTCondor has failed", "prologue"),
        ("condor_startd is not in /opt/sbin: correct CONDOR_DIR leaving: the PROLOGUE, the STARTD_IMAGE", "startd"),
        ("exec: mpiexec: not found", "agent"),
    ],
)
def test_the_log_of_a_silent_allocation_names_the_knob(log, subject):
    finding = node_findings.of_silence(site(), site().node_type(""), "the job has ended", log)
    assert (finding.verdict, finding.subject) == ("FAIL", subject) and SITE in finding.text
