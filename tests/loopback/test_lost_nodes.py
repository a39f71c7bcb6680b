"""No problem with a node may lose a job, complete it twice, report a false success or hold it."""

import calendar
import contextlib
import glob
import re
import signal
import time

import processes
import pytest
from jobs import EVICTED
from processes import wait_for

# These depend little on how the site's directory is reached, so the second way is left to the long run.
pytestmark = [
    pytest.mark.usefixtures("either_access"),
    pytest.mark.parametrize(
        "either_access", ["sftp", pytest.param("mounted", marks=pytest.mark.release)], indirect=True
    ),
]


@pytest.mark.parametrize("ending", ["kill_agent", "kill_node", "cancel"])
def test_when_an_allocation_ends_its_slot_goes_and_its_jobs_rerun(bridge, ending):
    bridge.start(HEARTBEAT_TIMEOUT="1h")  # so that only the news from the batch system or the agent can do it
    (slot,) = bridge.slots()
    # At a graceful eviction, the last would be held for want of its output.
    at_eviction = {"WhenToTransferOutput": "ON_EXIT_OR_EVICT", "TransferOutput": "x"}
    jobs = [bridge.gated(), bridge.gated(), bridge.gated("touch x", **at_eviction)]
    assert [job.running() for job in jobs] == ["cn1"] * 3
    if ending == "cancel":
        processes.send([int(slot["batch_id"])], signal.SIGTERM)
    else:
        getattr(bridge, ending)("cn1")
    wait_for(lambda: slot["batch_id"] not in bridge.allocations(), "the allocation to end")

    def moved_on():
        return all(len(job.starts) == 2 for job in jobs) and slot["node"] not in [s["node"] for s in bridge.slots()]

    wait_for(moved_on, "the slot to go and the jobs to rerun")
    for job in jobs:
        job.finish(starts=2)
        # It may match the slot once more, before that has heard the news.
        assert {*job.notes} == {f"Job was interrupted: {job.vacate_reason}"}
        assert re.match("The node.*allocation (has ended|is ending)", job.vacate_reason)


def test_nothing_is_left_when_the_last_allocation_has_gone_whatever_became_of_the_others(bridge):
    job = bridge.start().gated()
    bridge.kill_node(job.running())
    job.running(2)
    bridge.restart_daemon()
    job.finish(starts=2)
    bridge.configure(ALLOCATIONS=0)
    with contextlib.suppress(TimeoutError):
        wait_for(lambda: not bridge.leftovers(), "nothing to be left")
    assert bridge.leftovers() == []


def test_a_silent_node_is_given_up_and_its_late_result_is_discarded(bridge):
    # The agent is not told of its allocation's cancellation, as if the allocation lived on for other nodes.
    deaf = bridge.node_python('[ "$DEAF" ] || { trap "" TERM; DEAF=1 "$0" "$@"; exit; }')
    bridge.start(ALLOCATIONS=2, PYTHON=deaf).configure(HEARTBEAT_TIMEOUT="4s")  # An agent may need longer to start.
    job = bridge.gated(first="cn1")
    assert job.running() == "cn1"
    with bridge.frozen_node("cn1"):
        bridge.wait_for_log("it has been silent for 4 s")
        assert job.running(2) == "cn2"
        job.open("cn1")
        old_node = bridge.node_pids("cn1")
    wait_for(lambda: not any(map(processes.is_alive, old_node)), "the old node to leave")
    assert job.starter.is_alive() and job.count(EVICTED) == 1
    job.finish(starts=2)
    assert job.read() == "done on cn2\n"
    assert job.vacate_reason == "The node cn1 is gone: it has been silent for 4 s"


def test_a_job_that_lost_writes_to_a_full_scratch_reruns(bridge, small_disks):
    job = bridge.start(ALLOCATIONS=2).gated("head -c 1M /dev/zero >big", first="cn1")
    assert job.running() == "cn1"
    with bridge.full_disk("scratch/cn1"):
        bridge.wait_for_problem("scratch space is full", "cn1")
        job.finish(starts=2)
    assert (job.folder / "big").stat().st_size == 1 << 20


@pytest.mark.parametrize("hours", [-1, 1])
def test_clocks_may_differ_by_an_hour(bridge, hours):
    libraries = glob.glob("/usr/lib/*/faketime/libfaketime.so.1")
    assert libraries, "this test needs: apt-get install libfaketime"
    skew = f"export LD_PRELOAD={libraries[0]} FAKETIME={hours:+}h FAKETIME_DONT_FAKE_MONOTONIC=1 FAKETIME_DISABLE_SHM=1"
    bridge.start(PYTHON=bridge.node_python(skew, "export TZ=UTC")).configure(HEARTBEAT_TIMEOUT="4s")
    job = bridge.gated("echo NEW >in", files={"in": "old\n"})
    job.running()
    stamp = (bridge.rendezvous / job.attempt()[0] / "log").read_text()[:19]
    assert abs(calendar.timegm(time.strptime(stamp, "%Y-%m-%d %H:%M:%S")) - time.time() - 3600 * hours) < 300
    bridge.outlast(4.5)
    job.finish()
    assert job.read("in") == "NEW\n"


def test_a_node_that_fails_job_after_job_takes_no_more_and_says_why(bridge):
    bridge.start(ALLOCATIONS=2, MAX_NODE_FAILURES=4)

    def exit_code(node):
        return bridge.submit("[ $NODE = cn2 ]", first=node, cluster=7).wait().result["ExitCode"]

    assert [exit_code(node) for node in ("cn2", "cn1", "cn1", "cn1")] == [0, 1, 1, 1]
    bridge.outlast(0)
    assert bridge.problems() == {"cn1": "", "cn2": ""}
    assert exit_code("cn1") == 1
    bridge.wait_for_problem("failed 4 or more jobs in a row; the last: exited with 1", "cn1")
    assert bridge.problems()["cn2"] == ""
    jobs = [bridge.submit("[ $NODE = cn2 ]", cluster=7) for _ in range(8)]
    assert [job.wait().result["ExitCode"] for job in jobs] == [0] * 8


def test_jobs_that_fail_everywhere_stop_no_node(bridge):
    bridge.start(ALLOCATIONS=2, MAX_NODE_FAILURES=2)
    jobs = [bridge.submit("exit 1", RequestCpus=2, cluster=7) for _ in range(24)]
    assert {job.wait().nodes[0] for job in jobs} == {"cn1", "cn2"}
    bridge.outlast(1)
    assert set(bridge.problems().values()) == {""}
