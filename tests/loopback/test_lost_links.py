"""No problem with the link or the daemon may lose a job, complete it twice, report a false success or hold it."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from jobs import EVICTED, EXECUTE
from processes import wait_for
from storage_host import Relay, sha256


@pytest.mark.parametrize("spoiled_link", ["cut_link", "frozen_link"])
def test_without_a_link_jobs_go_on_and_the_slots_take_no_new_ones(bridge, spoiled_link):
    bridge.start().configure(HEARTBEAT_TIMEOUT="4s", LINK_TIMEOUT="3s")  # An agent may need longer to start.
    running, ending = bridge.gated(), bridge.gated()
    running.running(), ending.running()
    with getattr(bridge, spoiled_link)():
        bridge.wait_for_problem("out of reach")
        ending.open()
        new = bridge.gated()
        bridge.outlast(8)  # two heartbeat timeouts
        assert new.count(EXECUTE) == 0
    for job in (running, ending, new):
        job.finish()


def test_a_daemon_that_stops_waits_for_a_slow_link_to_take_the_order_that_kills_a_job(bridge):
    told = bridge.folder / "jobs" / "told"
    job = bridge.start(LINK_TIMEOUT="2m").gated(before=f"trap 'touch {told}' TERM")
    job.running()
    job.vacate()
    wait_for(told.exists, "the job's signal")
    with ThreadPoolExecutor() as executor, bridge.frozen_link():
        stopped = executor.submit(bridge.stop_daemon)
        bridge.wait_for_log("Taking no more jobs")
        job.starter.stop(fast=True)
        job.wait(EVICTED)
        time.sleep(5)
    assert stopped.result() == 0
    wait_for(lambda: not bridge.remote_pids(r"job\.sh"), "the node to kill the job")


def test_transfers_resume_where_they_stopped_while_sshd_is_killed_again_and_again(bridge):
    relay, kills = Relay(bridge.sshd), [0]

    def strike():
        if relay.uploaded + relay.downloaded - kills[-1] > 40 << 20:
            kills.append(relay.uploaded + relay.downloaded)
            bridge.sshd.drop()

    with contextlib.closing(relay):
        relay.on_upload = strike  # a download sends requests
        job = bridge.start(LOGIN_HOSTS=relay.host).submit("cp big copy", files={"big": os.urandom(150 << 20)}).wait()
    assert sha256(job.folder / "big") == sha256(job.folder / "copy")
    assert len(kills) > 3 and relay.uploaded + relay.downloaded < 2 * (300 << 20)


def test_a_node_that_hears_nothing_for_its_lease_stops(bridge):
    job = bridge.start(LEASE="6s", HEARTBEAT_TIMEOUT="4s", LINK_TIMEOUT="3s").gated()
    job.running()
    with bridge.cut_link():
        wait_for(lambda: not bridge.allocations(), "the allocation to end")
        assert not bridge.remote_pids("job.sh")
        job.wait(EVICTED)  # the bridge can work that out without the link
        bridge.configure(LEASE=None, HEARTBEAT_TIMEOUT=None)
    job.finish(starts=2)


@pytest.mark.usefixtures("either_access")
@pytest.mark.parametrize("upset", ["kill", "reconfigure", "restart"])
def test_a_new_bridge_daemon_adopts_allocations_and_jobs(bridge, upset):
    allocations = bridge.start().allocations()
    running, ending = bridge.gated(), bridge.gated()
    running.running(), ending.running()
    ending.open()
    if upset == "kill":
        bridge.restart_daemon()
    elif upset == "reconfigure":
        bridge.configure(TAIL_SIZE=100)
    else:
        assert bridge.stop_daemon() == 0
        bridge.start()
    ending.finish()
    running.finish()
    assert bridge.allocations() == allocations and len(allocations) == 1


@pytest.mark.usefixtures("either_access")
def test_the_bridge_cleans_up_after_starters_that_were_killed_and_their_jobs_rerun(bridge):
    allocations = bridge.start().allocations()
    job = bridge.gated()
    job.running()
    attempt = job.attempt()[2]

    def traces():
        return [*bridge.scratch.glob(f"*/*/{attempt}*"), *bridge.rendezvous.glob(f"*/*/{attempt}*")]

    assert traces()
    bridge.kill_daemon()
    bridge.pool.kill_starters()
    bridge.start()
    job.running(2)
    wait_for(lambda: not traces(), "the first attempt's traces to go")
    job.finish(starts=2)
    assert bridge.allocations() == allocations
