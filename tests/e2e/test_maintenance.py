"""Maintenance on the bridge costs no job. These tests pin what condor_master does, and tells, on each series."""

import pytest
from gated import Gated
from levers import extra_file

from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EVICTED, EXECUTE

DAEMONS = "condor_hooks (monitor )?daemon"
# By default the master looks at its program every five minutes, and waits two more before it runs the new one.
# The last knob is for how long a graceful shutdown may last, which a peaceful one must outlast.
KNOBS = """MASTER_CHECK_NEW_EXEC_INTERVAL = 1
MASTER_NEW_BINARY_DELAY = 1
MachineMaxVacateTime = 600
SHUTDOWN_GRACEFUL_TIMEOUT = 2
"""
both_series = pytest.mark.both_series
both_series_at_release = pytest.mark.both_series(release=True)


@pytest.fixture(scope="module", autouse=True)
def brisk_master(pool):
    with extra_file(pool.bridge, "/etc/condor/config.d/96-master.conf", KNOBS, 0o644):
        pool.configure()
        yield
    pool.configure()


def start_again(bridge, command):
    if command == "condor_master":
        wait_for("the master to end", lambda: not bridge.pids("^condor_master"))
        bridge.shell("condor_master </dev/null &>/dev/null")
    elif command:
        bridge.run(command)


@pytest.mark.parametrize(
    ("stop", "start"),
    [
        pytest.param("condor_restart -peaceful", "", marks=both_series_at_release, id="restart"),
        pytest.param("touch /usr/sbin/condor_master", "", marks=both_series, id="update"),
        pytest.param("condor_off -peaceful -master", "condor_master", marks=both_series, id="off-master"),
        pytest.param("condor_off -peaceful", "condor_on", marks=[both_series, pytest.mark.release], id="off"),
    ],
)
def test_a_peaceful_shutdown_waits_for_the_running_job_and_starts_no_other(idle, stop, start):
    bridge, allocations = idle.bridge, idle.allocations()
    short, long = Gated(idle), Gated(idle)
    short.running(), long.running()
    daemons = {*bridge.programs(DAEMONS)}
    bridge.shell(stop)
    wait_for("the idle slot to go", lambda: [slot["CondorHooksNode"] for slot in idle.slots()] == ["cn1"])
    peaceful = "shutting down peacefully, and waits for its running jobs"
    wait_for("the status to say so", lambda: peaceful in bridge.run("condor-hooks", "status"))
    late = idle.submit("true")  # The schedd will try it on the claim of the short job.
    short.finish()
    wait_for("that claim to go", lambda: len(idle.slots("DynamicSlot && CondorHooksSite isnt undefined")) == 1)
    assert late.count(EXECUTE) == 0 and len(daemons) == 3 and daemons <= {*bridge.programs(DAEMONS)}
    long.finish()
    wait_for("the daemons to end", lambda: daemons.isdisjoint(bridge.programs(DAEMONS)))
    start_again(bridge, start)
    late.wait()
    assert idle.allocations() == allocations


@pytest.mark.parametrize(
    ("stop", "start"),
    [
        pytest.param("condor_off -peaceful; condor_off -fast", "condor_on", marks=both_series, id="fast"),
        pytest.param(
            "condor_restart -peaceful; condor_off -fast", "condor_restart", marks=both_series_at_release, id="restart"
        ),
        pytest.param("condor_off -master", "condor_master", marks=both_series_at_release, id="graceful"),
    ],
)
def test_any_other_shutdown_evicts_even_a_job_that_ignores_its_signal_and_its_log_says_why(idle, stop, start):
    job = Gated(idle, before="trap '' TERM")
    job.running()
    idle.bridge.shell(stop)
    try:
        job.job.wait(EVICTED)
        wait_for("the daemons to end", lambda: not idle.bridge.pids(f"{DAEMONS}|^condor_start"))
        wait_for("the node to kill the job", lambda: not idle.rig["cn1"].pids("job.sh"))
    finally:
        start_again(idle.bridge, start)
    assert "Job was interrupted: The slot was stopped: the bridge is shutting down" in job.job.log
    job.running(2)
    job.finish(starts=2)
