"""What the roster writes into the ledger."""

import sqlite3

import pytest
from samples import NODE, Clock, bridge

from condor_hooks.bridge.ledger import FILE, Ledger
from condor_hooks.bridge.roster import Roster
from condor_hooks.bridge.store import Store
from condor_hooks.bridge.uids import Uids
from condor_hooks.common.errors import Error
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import Blob, ConnectedJob, Outcome, Progress, Report, Resources, StartdLoad, Usage
from condor_hooks.provision.records import Allocation

CN1 = NodeId("0123abcd", "cn1")
UID, ATTEMPT, BLOB = 1900000000, "a" * 24, Blob(1024, 7)
EXITED = Outcome("exited", output=BLOB)


class Site:
    """One node of four cores, whose allocation begins at the time 1000."""

    def __init__(self, folder, connected):
        self.clock, self._folder = Clock(), folder
        self.restart()
        self.roster.allocations[CN1.allocation] = Allocation("DEFAULT", "MN", connected, 1, 4, 86400, 7200, 0.0, "1")
        self.hear(0)

    def restart(self):
        knobs, state = bridge({"CONDOR_HOOKS_STATE_DIR": "/nonexistent"}), Store(self._folder / "state")
        self.roster = Roster(knobs, knobs.hpc_sites["MN"], state, Uids(knobs.job_uids), 1, self.clock, self.clock)

    def hear(self, age, progress=None, claims=None):
        self.clock.now = 1000.0 + age
        load = claims and StartdLoad(Resources(), 0.0, True, {}, claims)
        self.roster.hear(CN1, Report(NODE, 0, {ATTEMPT: progress} if progress else {}, age=age, left=9e4, load=load))
        self.roster.age(0, "")

    def entries(self):
        return [*Ledger(self._folder / FILE).between(0, 9e9)]


@pytest.fixture
def split(tmp_path):
    site = Site(tmp_path, connected=False)
    site.roster.begin(str(CN1), UID, ATTEMPT, "ap#1.0#0", Resources(2, 1024), {"Owner": "alice", "Cmd": "secret"})
    site.roster.announce(UID, ATTEMPT, 0, BLOB)
    return site


@pytest.fixture
def connected(tmp_path):
    return Site(tmp_path, connected=True)


def test_an_attempt_counts_once_and_in_full_however_often_the_daemon_restarts(split):
    split.hear(100, Progress(Usage(50.0, 10.0), steps={"started": 1.5}))
    split.restart()
    assert split.roster.usage()["used_core_seconds"] == 60
    for _ in range(2):
        split.hear(200, Progress(Usage(140.0, 10.0, 2048), outcome=EXITED))
        split.restart()
    for _ in range(2):
        split.roster.end(UID, ATTEMPT, "")
    (entry,) = split.entries()
    assert (entry.claimed, entry.cpu_seconds, entry.memory_kb, entry.outcome) == (400, 150, 2048, "exited")
    assert (entry.identity, entry.times["started"]) == ('{"Owner": "alice"}', 1001.5)
    assert [split.roster.usage()[f"{name}_core_seconds"] for name in ("claimed", "used")] == [400, 150]


def test_a_claim_ends_with_its_nodes_last_sign_of_life(split):
    split.hear(100, Progress(Usage(50.0)))
    split.clock.now += 5000
    split.roster.evict(CN1.allocation, "it was cancelled")
    split.roster.end(UID, ATTEMPT, "")
    (entry,) = split.entries()
    assert (entry.claimed, entry.cpu_seconds, entry.ending) == (200, 50, "lost: it was cancelled")


def test_a_node_cannot_have_used_more_than_was_claimed(split):
    split.hear(100, Progress(Usage(1e15)))
    assert [entry.cpu_seconds for entry in split.entries()] == [200]


def test_a_ledger_that_cannot_be_written_stops_no_job_and_loses_nothing(split, tmp_path, caplog):
    with sqlite3.connect(tmp_path / FILE) as other:
        other.execute("CREATE TRIGGER full BEFORE UPDATE ON entries BEGIN SELECT RAISE(FAIL, 'no room'); END")
    split.hear(100, Progress(Usage(50.0), outcome=EXITED))
    split.roster.end(UID, ATTEMPT, "")
    assert caplog.text.count("no room") == 1
    with other:
        other.execute("DROP TRIGGER full")
    split.hear(200)
    assert [(entry.cpu_seconds, entry.outcome) for entry in split.entries()] == [(50, "exited")]


def test_a_connected_nodes_job_counts_once_however_often_it_is_told(connected):
    claim = ConnectedJob("ap#1.0#0", {"Owner": "alice"}, 2, 10.0, 90.0, Usage(80.0))
    connected.hear(100, claims={"1": claim})
    for age in (200, 300):
        connected.restart()
        connected.hear(age, claims={"1": claim._replace(seconds=150.0, usage=Usage(120.0), outcome=EXITED)})
    (entry,) = connected.entries()
    assert (entry.began, entry.claimed, entry.cpu_seconds, entry.outcome) == (1010, 300, 120, "exited")


def test_a_connected_node_cannot_have_claimed_more_than_it_has(connected):
    connected.hear(100, claims={str(n): ConnectedJob("ap#1.0#0", {}, 99, 0.0, 1e9, Usage(1e9)) for n in range(5)})
    entries = connected.entries()
    assert sum(entry.claimed for entry in entries) == sum(entry.cpu_seconds for entry in entries) == 4 * 100


def test_the_jobs_of_a_connected_node_that_is_gone_are_lost(connected):
    connected.hear(100, claims={"1": ConnectedJob("ap#1.0#0", {}, 1, 0.0, 100.0)})
    connected.roster.evict(CN1.allocation, "it was cancelled")
    assert [(entry.claimed, entry.outcome) for entry in connected.entries()] == [(100, "lost")]


def test_a_ledger_of_a_later_format_is_refused(tmp_path):
    sqlite3.connect(tmp_path / FILE).execute("PRAGMA user_version = 2")
    with pytest.raises(Error, match="has format 2"):
        Ledger(tmp_path / FILE)
