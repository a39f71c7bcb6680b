"""Nodes that go unused, starters that die, and credentials that run out."""

import base64
import json

import pytest
import samples

from condor_hooks.admin import credentials
from condor_hooks.bridge.node_watch import NodeWatch, WatchedNode
from condor_hooks.common.errors import Error
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import Resources
from condor_hooks.protocol.starter_deaths import StarterDeaths
from condor_hooks.provision.demand import Demand, JobShape, SlotKind
from condor_hooks.provision.records import Allocation, LiveAllocation, NodeSummary, Situation
from condor_hooks.status.diagnosis import credential_status
from condor_hooks.status.statistics import Credential

HOUR, DAY = 3600, 86400
ALLOCATION = Allocation("DEFAULT", "MN", False, 1, 48, DAY, HOUR, 0.0)
NODE = WatchedNode(NodeId("0123abcd", "cn1"), ALLOCATION, Resources(48, 96000), HOUR, True, False, "", "")


def job(cpus=1, seconds=0, node_type="DEFAULT"):
    return JobShape(Resources(cpus, 1000), seconds, frozenset([SlotKind(node_type, "MN")]))


class Watched:
    """The collector and the schedds."""

    def __init__(self, jobs=(), listed=True, **knobs):
        self.jobs, self.listed, self.now, self.questions = jobs, listed, 0, 0
        self.watch = NodeWatch(samples.site(**knobs), self, self, None)

    def slot_values(self, *_):
        self.questions += 1
        if self.listed is None:
            raise Error("no answer")
        return [[*NODE.id]] if self.listed else []

    def look(self, *_):
        return Demand(dict.fromkeys(self.jobs, 1))

    def after(self, seconds, **changes):
        for _ in range(seconds // 2):
            self.now += 2
            self.watch.update([NODE._replace(**changes)], self.now, self.now)
        return "; ".join(self.watch.unused)


@pytest.mark.parametrize(
    ("pool", "node", "words"),
    [
        ({"jobs": [job()]}, {}, "though idle jobs match"),
        ({"jobs": [job()], "POLICY": "fixed"}, {}, "though idle jobs match"),
        ({"listed": False}, {}, "the collector has no slot"),
        ({"listed": False, "POLICY": "vacuum"}, {}, "the collector has no slot"),
        ({"listed": None}, {}, "the collector cannot be read: no answer"),
        ({}, {"problem": "it rests"}, "it rests"),
        ({}, {"problem": "it rests", "is_empty": False}, "it rests"),
    ],
)
def test_a_node_that_takes_no_jobs_is_named_once_that_has_lasted_and_until_it_takes_one(pool, node, words):
    watched = Watched(**pool)
    assert not watched.after(110, **node)
    assert words in watched.after(60, **node)
    assert not watched.after(2, is_empty=False)


@pytest.mark.parametrize(
    ("pool", "node"),
    [
        ({}, {}),
        ({"jobs": [job(49), job(seconds=2 * HOUR), job(node_type="GPU")]}, {}),
        ({"listed": None, "POLICY": "vacuum"}, {}),
        ({"jobs": [job()], "listed": False}, {"is_excused": True, "problem": "it drains"}),
    ],
)
def test_an_empty_node_is_no_alarm_without_a_reason(pool, node):
    assert not Watched(**pool).after(HOUR, **node)


def test_a_job_that_has_just_come_to_a_node_that_was_long_empty_is_no_alarm():
    watched = Watched()
    watched.after(HOUR)
    watched.jobs = [job()]
    assert not watched.after(110)


def test_the_pool_is_not_asked_about_busy_nodes():
    watched = Watched()
    assert (watched.after(HOUR, is_empty=False), watched.questions) == ("", 0)


def starter(ending, told=""):
    """As in the StartLog of both series."""
    lines = ["slot1_1: Changing activity: Idle -> Busy", told, f"Starter pid 178 {ending}"]
    return "".join(f"12/29/26 17:28:01 {line}\n" for line in [*lines, "slot1_1: State change: starter exited"])


@pytest.fixture
def log(tmp_path):
    def append(text):
        with (tmp_path / "StartLog").open("a") as file:
            file.write(text)

    return append


@pytest.mark.parametrize(
    ("text", "dies"),
    [
        (starter("exited with status 1"), True),
        (starter("died on signal 11 (signal 11 (Segmentation fault))"), True),
        (starter("exited with status 4", "slot1_2: Called deactivate_claim()"), True),
        (starter("exited with status 0"), False),
        (starter("exited with status 4", "slot1_1: Called deactivate_claim_forcibly()"), False),
        (starter("died on signal 15", "slot1_1: Changing state and activity: Claimed/Busy -> Preempting"), False),
    ],
)
def test_only_a_starter_that_nobody_has_stopped_dies(tmp_path, log, text, dies):
    deaths = StarterDeaths(str(tmp_path))
    deaths.problem(0)
    for number, character in enumerate(text * 3):
        log(character)
        problem = deaths.problem(number / 100)
    assert problem.startswith("3 starters have died") == dies


def test_deaths_are_counted_across_a_rotation_with_their_cause_and_forgotten_in_time(tmp_path, log):
    log(starter("exited with status 1") * 9)
    deaths = StarterDeaths(str(tmp_path))
    assert not deaths.problem(0)
    log(starter("exited with status 1") * 2)
    assert not deaths.problem(1)
    (tmp_path / "StartLog").rename(tmp_path / "StartLog.old")
    log(starter("exited with status 4"))
    (tmp_path / "StarterLog.slot1_1").write_text("ERROR: old\nSTARTING UP\nD_ERROR D_STATUS\nERROR: no such user\n")
    assert deaths.problem(2) == "3 starters have died, and the last one exited with status 4: no such user"
    assert deaths.problem(60) and not deaths.problem(70)


@pytest.mark.parametrize(
    ("validity", "left", "knob", "state"),
    [
        (DAY, 9 * HOUR, 0, "valid"),
        (DAY, 7 * HOUR, 0, "expiring"),
        (HOUR, HOUR, 0, "expiring"),
        (HOUR, HOUR, 600, "valid"),
        (365 * DAY, 8 * DAY, 0, "valid"),
        (365 * DAY, 6 * DAY, 0, "expiring"),
        (DAY, 0, 0, "expired"),
    ],
)
def test_the_warning_fits_the_validity(validity, left, knob, state):
    assert credential_status(Credential("token:pool", "it", 0, validity), validity - left, knob).state == state


def test_every_token_of_a_site_that_expires_is_found(tmp_path):
    def token(**claims):
        return f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.c2ln\n"

    files = {
        "own/pool": f"# a comment\n{token(iat=1)}{token(iat=1, exp=10)}",
        "far/pool": token(exp=20) + "not.a.token\n" + token(exp="soon"),
        "far/pool~": token(exp=5),
        "query/pool": token(iat=3, exp=30),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    knobs = {"COLLECTOR": "far", "TOKEN_DIRECTORY": f"{tmp_path}/far", "QUERY_TOKEN_DIRECTORY": f"{tmp_path}/query"}
    bridge = samples.bridge({"SEC_TOKEN_SYSTEM_DIRECTORY": f"{tmp_path}/own"}, **knobs)
    held = [
        LiveAllocation(name, ALLOCATION._replace(started=1, token_expires=expires), "", "", NodeSummary([], dies=50))
        for name, expires in (("late", 40), ("in time", 60))
    ]
    found = credentials.tokens(bridge, bridge.hpc_sites["MN"], Situation(0, "running", held, 0, {}, {}, {}))
    expected = {"token:bridge": 10, "token:pool": 20, "token:query": 30, "token:allocation": 40}
    assert [(token.kind, token.expires) for token in found] == [*expected.items()]
