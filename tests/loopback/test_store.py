"""The daemon while its databases are full, locked, damaged or lost."""

import contextlib
import json
import sqlite3

import pytest
from processes import wait_for


def outcomes(bridge):
    with contextlib.closing(sqlite3.connect(bridge.state / "ledger.sqlite")) as ledger:
        return [outcome for (outcome,) in ledger.execute("SELECT outcome FROM entries")]


@contextlib.contextmanager
def locked(path):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


def test_a_full_state_disk_stops_neither_the_daemon_nor_a_job(small_disks, bridge):
    bridge.start()
    ends, is_removed, goes_on = jobs = [bridge.gated() for _ in range(3)]
    for job in jobs:
        job.running()
    with bridge.full_disk("state"):
        ends.open()
        is_removed.remove()
        bridge.wait_for_log("state.sqlite: database or disk is full")
        bridge.outlast(2)
        assert bridge.status()["daemon_runs"]
    bridge.wait_for_log("state.sqlite can be written again")
    ends.finish(starts=None)
    goes_on.finish()
    wait_for(lambda: not any(bridge.status()["usage"]["jobs"].values()), "all attempts to end")
    assert bridge.log().count("Configuration read") == 1


def test_a_full_state_disk_that_outlasts_the_timeouts_loses_no_node(small_disks, bridge):
    bridge.start(HEARTBEAT_TIMEOUT="8s", LEASE="8s")
    ends, goes_on = jobs = [bridge.gated() for _ in range(2)]
    for job in jobs:
        job.running()
    with bridge.full_disk("state"):
        ends.open()
        bridge.wait_for_log("state.sqlite: database or disk is full")
        bridge.outlast(11)
        # The supervisor closes the slots when their list is not renewed.
        assert (bridge.state / "lock").stat().st_mtime - (bridge.state / "slots").stat().st_mtime > 5
    bridge.wait_for_log("state.sqlite can be written again")
    ends.finish(starts=None)
    goes_on.finish()
    assert "is gone" not in bridge.log()


def test_a_daemon_that_starts_on_a_full_disk_waits_for_room(small_disks, bridge):
    job = bridge.start().gated()
    job.running()
    bridge.kill_daemon()
    with bridge.full_disk("state"):
        bridge.spawn_daemon()
        bridge.wait_for_log("the start waits")
    job.finish()


def test_jobs_run_and_are_counted_while_another_process_holds_the_ledgers_lock(bridge):
    bridge.start()
    with locked(bridge.state / "ledger.sqlite"):
        for _ in range(2):
            bridge.submit("true").wait()
        wait_for(lambda: "locked" in bridge.status()["store_problem"], "the status to tell of the lock")
        bridge.restart_daemon()
        bridge.submit("true").wait()
        assert bridge.status()["daemon_runs"] and outcomes(bridge) == []
    wait_for(lambda: outcomes(bridge) == ["exited"] * 3, "the entries")


def test_the_daemon_shows_that_it_lives_while_another_process_holds_the_states_lock(bridge):
    job = bridge.start().gated()
    job.running()
    with locked(bridge.state / "state.sqlite"):
        job.open()
        bridge.wait_for_problem("state.sqlite: database is locked")
        assert bridge.status()["daemon_runs"]
    job.finish()
    bridge.settle(1)


@pytest.mark.parametrize("name", ["state.sqlite", "ledger.sqlite"])
def test_a_damaged_database_is_refused_in_one_line_and_left_alone(bridge, name):
    bridge.start(nodes=0, ALLOCATIONS=0).kill_daemon()
    for path in bridge.state.glob(f"{name}-*"):
        path.unlink()
    (bridge.state / name).write_text("no database\n" * 1000)
    for done in (bridge.attempt("daemon", "bridge"), bridge.attempt("usage")):
        (line,) = done.stderr.splitlines()
        assert done.returncode == 1 and f"{name} is damaged" in line and "restore it from a backup" in line
    assert (bridge.state / name).read_text() == "no database\n" * 1000


def spent(bridge):
    """The core-seconds of allocations that have ended, from the provisioner's status."""
    bridge.cycles(1)
    return json.loads((bridge.state / "DEMO.status").read_bytes().partition(b"\n")[2])["situation"]["spent"]


def test_a_lost_state_keeps_what_was_spent_and_costs_a_job_one_rerun(bridge):
    bridge.start(BUDGET=1000).kill_agent()
    before = wait_for(lambda: spent(bridge), "the first allocation's charge")
    job = bridge.gated()
    job.running()
    bridge.cycles(1)
    (allocation,) = bridge.status()["allocations"]
    bridge.kill_daemon()
    for path in bridge.state.glob("state.sqlite*"):
        path.unlink()

    bridge.start(nodes=0)
    assert "state.sqlite was lost or is out of date. The budget goes on" in bridge.log()
    assert spent(bridge) >= before - 0.001
    job.running(2)
    job.finish(starts=2)
    wait_for(lambda: allocation["batch_id"] not in bridge.allocations(), "the old allocation to end")
    wait_for(lambda: spent(bridge) > before + 1, "the old allocation's charge")


def test_a_state_from_a_backup_keeps_what_was_spent_since_and_its_nodes_take_jobs(bridge):
    bridge.start(BUDGET=1000, ALLOCATIONS=2)
    with contextlib.closing(sqlite3.connect(bridge.state / "state.sqlite")) as store:
        store.execute("VACUUM INTO ?", (str(bridge.state / "backup"),))
    bridge.kill_agent("cn2")
    wait_for(lambda: spent(bridge) > 1, "the first charge")
    bridge.settle(2)
    bridge.kill_agent(next(host for host in bridge.problems() if host != "cn1"))
    wait_for(
        lambda: bridge.log().count("end allocation") + bridge.log().count("cancel allocation") == 2, "a second end"
    )
    for _ in range(2):
        bridge.configure()
        bridge.submit("true", first="cn1").wait()
    before = spent(bridge)
    bridge.kill_daemon()
    for path in bridge.state.glob("state.sqlite*"):
        path.unlink()
    (bridge.state / "backup").rename(bridge.state / "state.sqlite")

    bridge.start(nodes=0)
    assert "state.sqlite was lost or is out of date" in bridge.log() and spent(bridge) >= before - 0.001
    assert bridge.submit("true", first="cn1").wait().nodes == ["cn1"]
