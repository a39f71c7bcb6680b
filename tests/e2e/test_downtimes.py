"""Maintenance windows in a real Slurm, waits in its queue, and drains with a deadline."""

import contextlib
import re
import time

import pytest
from gated import Gated
from levers import cycles, extra_file, queue_stalled

from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EXECUTE

QUICK = {"BATCH_POLL_INTERVAL": "0.5s", "QUEUE_POLL_INTERVAL": "0.1s"}
MONITOR = "CONDOR_HOOKS_MONITOR_INTERVAL = 0.5s\n"


@contextlib.contextmanager
def maintenance(pool, minutes):
    times = [f"StartTime=now+{minutes}minutes", "Duration=600"]
    pool.login.run("scontrol", "create", "ReservationName=yearly", *times, "Users=root", "Flags=MAINT", "Nodes=ALL")
    try:
        yield time.time() + 60 * minutes
    finally:
        pool.login.run("scontrol", "delete", "ReservationName=yearly")


def hindrances(pool):
    return [node_type["hindrance"] for node_type in pool.status()["node_types"] if node_type["hindrance"]]


def test_an_allocation_that_waits_behind_a_window_is_replaced_by_one_that_fits(empty):
    empty.configure(**QUICK)
    with contextlib.ExitStack() as stack:
        with queue_stalled(empty):
            long = empty.submit("true", "+MaxWallTimeMins = 120")
            (first,) = wait_for("an allocation", empty.allocations)
            window = stack.enter_context(maintenance(empty, 60))
        empty.wait_for_note("and 1 would not end in time")
        wait_for("Slurm's reason", lambda: "ReqNodeNotAvail" in empty.bridge.run("condor-hooks", "status"))
        assert empty.allocations() == [first]

        job = Gated(empty, first=None)
        job.running()
        (slot,) = empty.slots()
        assert empty.allocations() == [slot["CondorHooksBatchId"]] != [first]
        assert window - 600 < slot["GLIDEIN_ToDie"] < window
        assert 25 * 60 < slot["GLIDEIN_ToDie"] - slot["GLIDEIN_ToRetire"] < 30 * 60
        job.finish()
        assert long.count(EXECUTE) == 0 and not hindrances(empty)
    long.wait()


@pytest.mark.both_series(release=True)
def test_a_wait_shows_slurms_reason_and_start_and_the_allocation_can_be_cancelled(empty):
    cpf = empty.ap.run("condor-hooks", "monitor", "path", "allocations.cpf").strip()
    empty.configure(MONITOR, **QUICK, QUEUE_WAIT_ALARM="2s", SUBMIT_OPTIONS="--begin=now+1hour")
    empty.submit("true")
    alarm = wait_for(
        "the alarm", lambda: "expected" in (text := empty.status()["alarms"].get("wait:DEFAULT", "")) and text
    )
    (held,) = empty.status()["allocations"]
    assert held["wait_reason"] == "BeginTime" and "BeginTime" in alarm
    assert abs(held["expected_start"] - time.time() - 3600) < 300
    table = ["condor_status", "-subsystem", "CondorHooksAllocation", "-print-format", cpf]
    wait_for("the table", lambda: re.search(r"pending .* \d\d/\d\d \d\d:\d\d +BeginTime", empty.ap.run(*table)))

    empty.bridge.run("condor-hooks", "cancel", "DEMO", held["batch_id"])
    wait_for("its replacement", lambda: empty.allocations() not in ([], [held["batch_id"]]))
    cycles(empty, 1)
    assert len(empty.allocations()) == 1 and not hindrances(empty)


@pytest.mark.both_series(release=True)
def test_split_and_connected_slots_follow_a_timed_drain(empty):
    def times():
        return [(slot["GLIDEIN_ToRetire"], slot["GLIDEIN_ToDie"]) for slot in empty.slots()]

    connected = empty.bridge.path("/opt/testbed/connected.conf").read_text()
    with extra_file(empty.bridge, "/etc/condor/config.d/96-connected.conf", connected, 0o644):
        empty.configure(**QUICK, HEARTBEAT_INTERVAL="1s")
        jobs = [empty.submit("sleep 600", site=site) for site in ("T3_DEMO_HPC", "T3_DEMO_NET")]
        for job in jobs:
            job.wait(EXECUTE)
        own, start = times(), time.time() + 1800
        empty.bridge.run("condor-hooks", "drain", "DEMO", "--start", "+30m", "--deadline", "+1h")
        wait_for(
            "the drain's times", lambda: [abs(a - start) + abs(b - start - 1800) < 60 for a, b in times()] == [1, 1]
        )
        empty.bridge.run("condor-hooks", "resume", "DEMO")
        wait_for("their own times", lambda: sorted(times()) == sorted(own))

        before = empty.allocations()
        for node in [slot["Name"] for slot in empty.slots()]:
            empty.bridge.run("condor-hooks", "drain", "DEMO", node, "--deadline", "+3s")
        for job in jobs:
            job.wait(EXECUTE, times=2, reruns=True)
        assert "the deadline of a drain has passed" in jobs[0].log
        assert {*before}.isdisjoint(empty.allocations()) and not hindrances(empty)

        # A connected node tells of its own starters, here of three that an out-of-memory killer takes at once.
        more = empty.submit("sleep 600", site="T3_DEMO_NET", jobs=2)
        more.wait(EXECUTE, times=2)
        assert "starters" not in empty.status()["alarms"]
        empty.rig["cn3"].kill("KILL", empty.rig["cn3"].run("pgrep", "-x", "condor_starter").split())
        assert "For cn3" in wait_for("the alarm", lambda: empty.status()["alarms"].get("starters"))
        # A shadow that is still looking for its starter would keep a removed job in the queue.
        jobs[1].wait(EXECUTE, times=3, reruns=True)
        more.wait(EXECUTE, times=4, reruns=True)
