"""What the bridge daemon writes into the ledger."""

import sqlite3
import subprocess

import pytest
from samples import NODE, Clock, allocate, change_allocation, site_state

from condor_hooks.bridge.late_holds import LateHolds
from condor_hooks.bridge.ledger import FILE, Entry, Ledger
from condor_hooks.common.errors import Error
from condor_hooks.hook.calls import Request
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import Blob, ConnectedJob, Outcome, Progress, Report, Resources, StartdLoad, Usage

CN1 = NodeId("0123abcd", "cn1")
UID, ATTEMPT, BLOB = 1900000000, "a" * 24, Blob(1024, 7)
EXITED = Outcome("exited", output=BLOB)


class Site:
    """One node of four cores, whose allocation begins at the time 1000."""

    def __init__(self, folder, connected):
        self.clock, self._folder = Clock(), folder
        self.restart()
        allocate(self.state, CN1.allocation, connected)
        self.report(0)

    def restart(self):
        self.state = site_state(self._folder, self.clock)

    def report(self, age, progress=None, claims=None):
        self.clock.now = 1000.0 + age
        load = claims and StartdLoad(Resources(), 0.0, True, {}, claims)
        self.state.nodes.apply_report(
            CN1, Report(NODE, 0, {ATTEMPT: progress} if progress else {}, age=age, left=9e4, load=load)
        )
        self.state.nodes.tend(0)
        self.state.usage.flush()

    def entries(self):
        return [*Ledger(self._folder / FILE).between(0, 9e9)]


@pytest.fixture
def split(tmp_path):
    site = Site(tmp_path, connected=False)
    request = Request(
        "begin", ATTEMPT, "ap#1.0#0", share=Resources(2, 1024), identity={"Owner": "alice", "Cmd": "secret"}
    )
    site.state.attempts.begin(str(CN1), UID, request)
    site.state.attempts.announce(UID, ATTEMPT, 0, BLOB)
    return site


@pytest.fixture
def connected(tmp_path):
    return Site(tmp_path, connected=True)


def test_an_attempt_counts_once_and_in_full_however_often_the_daemon_restarts(split):
    split.report(100, Progress(Usage(50.0, 10.0), steps={"started": 1.5}))
    split.restart()
    assert split.state.job_usage().used_core_seconds == 60
    for _ in range(2):
        split.report(200, Progress(Usage(140.0, 10.0, 2048), outcome=EXITED))
        split.restart()
    for _ in range(2):
        split.state.attempts.end(UID, ATTEMPT, "")
    (entry,) = split.entries()
    assert (entry.claimed, entry.cpu_seconds, entry.memory_kb, entry.outcome) == (400, 150, 2048, "exited")
    assert (entry.identity, entry.times["started"]) == ('{"Owner": "alice"}', 1001.5)
    assert split.state.job_usage()[:2] == (400, 150)


@pytest.mark.parametrize("ledger_is_busy", [False, True])
@pytest.mark.parametrize(("writer", "outcome"), [("own", "hold"), ("child", "hold"), ("other", "exited")])
def test_a_hold_that_only_the_starters_log_shows_is_recorded_once_the_starter_has_ended(
    split, tmp_path, writer, outcome, ledger_is_busy
):
    state = split.state
    state.late_holds = LateHolds(tmp_path, state.usage)
    log = tmp_path / str(CN1) / f"StarterLog.slot1_{UID - state.nodes.by_name[str(CN1)].record.first_uid + 1}"
    log.parent.mkdir()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as starter, sqlite3.connect(tmp_path / FILE) as other:
        split.report(10, Progress(outcome=EXITED))
        if ledger_is_busy:
            other.execute("BEGIN IMMEDIATE")
        state.usage.running[ATTEMPT] = state.usage.running[ATTEMPT]._replace(starter=starter.pid)
        state.attempts.end(UID, ATTEMPT, "")
        state.late_holds.check()
        own, failure = f"(pid:{starter.pid}) a line", "DoUpload: (Condor error code 12, subcode 13) no room"
        lines = {
            "own": [own, f"(pid:{starter.pid}) {failure}", own],
            "child": [own, f"(pid:1) {failure}", own],
            "other": [f"(pid:1) {failure}", own, own, f"(pid:2) {failure}"],
        }
        log.write_text("".join(f"12/29/26 12:00:00.1 {line}\n" for line in lines[writer]))
        starter.communicate()
        state.late_holds.check()
    split.clock.now += 100
    state.usage.flush()
    (entry,) = split.entries()
    assert (entry.outcome, entry.claimed, "output failed: no room" in entry.ending) == (outcome, 20, outcome == "hold")


def test_output_that_is_stored_later_stays_useful_when_the_held_runs_starter_ends_after_that(split, tmp_path):
    state, heir = split.state, "b" * 24
    state.late_holds = LateHolds(tmp_path, state.usage)
    log = tmp_path / str(CN1) / f"StarterLog.slot1_{UID - state.nodes.by_name[str(CN1)].record.first_uid + 1}"
    log.parent.mkdir()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as starter:
        split.report(10, Progress(outcome=EXITED))
        state.usage.running[ATTEMPT] = state.usage.running[ATTEMPT]._replace(starter=starter.pid)
        state.attempts.end(UID, ATTEMPT, "", "no room")
        lines = ["a line", "DoUpload: (Condor error code 13, subcode 1) no room", "a line"]
        log.write_text("".join(f"12/29/26 12:00:00.1 (pid:{starter.pid}) {line}\n" for line in lines))
        state.attempts.begin(str(CN1), UID, Request("begin", heir, text="ap#1.0#1", share=Resources(2, 100, 100)))
        attempt = state.attempts.get(heir)
        state.attempts.store(attempt, attempt.record._replace(key="k", origin=ATTEMPT, final=Progress(outcome=EXITED)))
        state.staging.stage_out(UID, heir, {})
    state.late_holds.check()
    assert state.usage.find(ATTEMPT).outcome == "exited"


def test_a_claim_ends_with_its_nodes_last_sign_of_life(split):
    split.report(100, Progress(Usage(50.0)))
    split.clock.now += 5000
    change_allocation(split.state, CN1.allocation, ended="it was cancelled")
    split.state.nodes.tend(0)
    split.state.attempts.end(UID, ATTEMPT, "")
    (entry,) = split.entries()
    assert (entry.claimed, entry.cpu_seconds, entry.ending) == (
        200,
        50,
        "lost: its allocation has ended: it was cancelled",
    )


def test_a_node_cannot_have_used_more_than_was_claimed(split):
    split.report(100, Progress(Usage(1e15)))
    assert [entry.cpu_seconds for entry in split.entries()] == [200]


def test_a_ledger_that_cannot_be_written_stops_no_job_and_loses_nothing(split, tmp_path, caplog):
    with sqlite3.connect(tmp_path / FILE) as other:
        other.execute("CREATE TRIGGER full BEFORE UPDATE ON entries BEGIN SELECT RAISE(FAIL, 'no room'); END")
    split.report(100, Progress(Usage(50.0), outcome=EXITED))
    split.state.attempts.end(UID, ATTEMPT, "")
    assert caplog.text.count("no room") == 1
    with other:
        other.execute("DROP TRIGGER full")
    split.report(200)
    assert [(entry.cpu_seconds, entry.outcome) for entry in split.entries()] == [(50, "exited")]


def test_a_connected_nodes_job_counts_once_however_often_it_is_told(connected):
    claim = ConnectedJob("ap#1.0#0", {"Owner": "alice"}, 2, 10.0, 90.0, Usage(80.0))
    connected.report(100, claims={"1": claim})
    for age in (200, 300):
        connected.restart()
        connected.report(age, claims={"1": claim._replace(seconds=150.0, usage=Usage(120.0), outcome=EXITED)})
    (entry,) = connected.entries()
    assert (entry.began, entry.claimed, entry.cpu_seconds, entry.outcome) == (1010, 300, 120, "exited")


def test_a_connected_node_cannot_have_claimed_more_than_it_has(connected):
    connected.report(100, claims={str(n): ConnectedJob("ap#1.0#0", {}, 99, 0.0, 1e9, Usage(1e9)) for n in range(5)})
    entries = connected.entries()
    assert sum(entry.claimed for entry in entries) == sum(entry.cpu_seconds for entry in entries) == 4 * 100


def test_the_jobs_of_a_connected_node_that_is_gone_are_lost(connected):
    connected.report(100, claims={"1": ConnectedJob("ap#1.0#0", {}, 1, 0.0, 100.0)})
    change_allocation(connected.state, CN1.allocation, ended="it was cancelled")
    connected.state.nodes.tend(0)
    assert [(entry.claimed, entry.outcome) for entry in connected.entries()] == [(100, "lost")]


def test_a_ledger_of_a_later_format_is_refused(tmp_path):
    sqlite3.connect(tmp_path / FILE).execute("PRAGMA user_version = 2")
    with pytest.raises(Error, match="has format 2"):
        Ledger(tmp_path / FILE)


def test_attempts_that_begin_and_end_while_the_ledger_is_locked_count_also_after_a_restart(split, tmp_path):
    other = sqlite3.connect(tmp_path / FILE, isolation_level=None)
    other.execute("BEGIN IMMEDIATE")
    split.report(100, Progress(Usage(50.0), outcome=EXITED))
    split.state.attempts.end(UID, ATTEMPT)
    split.state.attempts.begin(str(CN1), UID, Request("begin", "b" * 24, "ap#2.0#0"))
    assert "locked" in split.state.usage.problem
    split.restart()
    other.execute("COMMIT")
    split.report(200)
    found = [(entry.job, entry.claimed, entry.outcome) for entry in split.entries()]
    assert sorted(found) == [("ap#1.0#0", 200, "exited"), ("ap#2.0#0", 100, "")]
    assert not split.state.table("entry", Entry) and not split.state.usage.problem


def test_the_jobs_of_a_connected_node_that_goes_just_after_a_restart_are_lost(connected):
    connected.report(100, claims={"1": ConnectedJob("ap#1.0#0", {}, 1, 0.0, 100.0)})
    connected.restart()
    connected.state.nodes.tend(301)
    assert [entry.outcome for entry in connected.entries()] == ["lost"]
