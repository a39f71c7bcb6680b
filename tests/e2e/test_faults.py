"""No problem may lose a job, complete it twice, report a false success or hold it.

These tests need HTCondor, Slurm, a real network or sshfs. tests/loopback has the others.
"""

import contextlib
import hashlib
import re
import time

import pytest
from gated import Gated

from condor_hooks.testbed.faults import AGENT, BRISK, MOUNT, repeatedly
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EVICTED, EXECUTE


@pytest.fixture(scope="module", params=["sftp", pytest.param("sshfs", marks=pytest.mark.release)])
def knobs(request, pool, faults):
    mounted = request.param == "sshfs"
    with faults.mounted() if mounted else contextlib.nullcontext():
        knobs = {**BRISK, "MOUNTED_DIRECTORY": MOUNT if mounted else ""}
        pool.configure(**knobs)
        pool.renew_allocations()
        yield knobs
        pool.configure()


@pytest.fixture
def configure(knobs, idle):
    """Changes knobs for one test."""
    yield lambda **changes: idle.configure(**{**knobs, **changes})
    idle.configure(**knobs)


pytestmark = pytest.mark.usefixtures("knobs")
release = pytest.mark.release
sftp_only = pytest.mark.parametrize("knobs", ["sftp"], indirect=True)


def problems(pool):
    return {slot["CondorHooksNode"]: slot["CondorHooksProblem"] for slot in pool.slots()}


def wait_for_problem(pool, text, nodes=("cn1", "cn2")):
    wait_for(f"slots that say {text!r}", lambda: all(text in problems(pool).get(node, "") for node in nodes))


def outlast(pool, seconds):
    """Wait until the collector has had updates from the slots over this long."""
    until = time.time() + seconds
    wait_for("later slot ads", lambda: min(slot["MyCurrentTime"] for slot in pool.slots()) >= until, seconds + 30, 1)


@pytest.mark.parametrize(
    "ending",
    [
        pytest.param("cancel_allocation", marks=pytest.mark.both_series),
        "expire_allocation",
        *(pytest.param(name, marks=release) for name in ("kill_agent", "kill_node")),
    ],
)
def test_when_an_allocation_ends_its_slot_goes_and_its_jobs_rerun(configure, idle, faults, ending):
    configure(HEARTBEAT_TIMEOUT="1h")  # so that only the news from Slurm or the agent can do it
    # At a graceful eviction, the last would be held for want of its output.
    at_eviction = "when_to_transfer_output = ON_EXIT_OR_EVICT\nshould_transfer_files = YES\ntransfer_output_files = x"
    jobs = [Gated(idle), Gated(idle), Gated(idle, at_eviction, then="touch x")]
    assert [job.running() for job in jobs] == ["cn1"] * 3
    (slot,) = idle.slots('PartitionableSlot && CondorHooksNode == "cn1"')
    getattr(faults, ending)("cn1")
    wait_for("Slurm to end it", lambda: slot["CondorHooksBatchId"] not in idle.allocations())

    def moved_on():
        return all(len(job.starts) == 2 for job in jobs) and not idle.slots(f'Name == "{slot["Name"]}"')

    wait_for("the slot to go and the jobs to rerun", moved_on)
    for job in jobs:
        job.finish(starts=2)
        assert re.search("Job was interrupted: The node.*allocation", job.job.log)
        if idle.rig.series != 23:  # whose shadow takes no reason from a starter
            assert job.job.events(EVICTED)[0]["Reason"].startswith("The node")
            assert "Unspecified" not in job.job.log


def test_a_silent_node_is_given_up_and_its_late_result_is_discarded(configure, idle, faults):
    configure(ALLOCATIONS=0)
    idle.settle(0)
    configure(ALLOCATIONS=1, NODES=2)  # so the allocation outlives the node
    idle.settle()
    job = Gated(idle)
    assert job.running() == "cn1"
    with faults.frozen_node("cn1"):
        assert job.running(2) == "cn2"
        job.open("cn1")
    wait_for("the old node to leave", lambda: not idle.rig["cn1"].pids(AGENT))
    assert job.job.queued()[0]["JobStatus"] == 2
    job.finish(starts=2)
    assert job.job.read() == "done on cn2\n"
    configure()
    idle.renew_allocations()


@pytest.mark.parametrize(
    ("spoiled_link", "seconds"),
    # A few negotiation cycles, or two heartbeat timeouts.
    [("cut_link", 4), pytest.param("cut_link", 22, marks=release), pytest.param("frozen_link", 22, marks=release)],
)
def test_without_a_link_jobs_go_on_and_no_new_ones_match(idle, faults, spoiled_link, seconds):
    running, ending = Gated(idle), Gated(idle)
    running.running(), ending.running()
    with getattr(faults, spoiled_link)():
        wait_for_problem(idle, "out of reach")
        ending.open()
        new = Gated(idle)
        outlast(idle, seconds)
        assert new.job.count(EXECUTE) == 0
    for job in (running, ending, new):
        job.finish()


@release
@sftp_only
def test_a_job_outlives_a_link_that_is_cut_for_two_minutes(configure, idle, faults):
    idle.configure()  # the testbed's usual timeouts
    job = Gated(idle)
    job.running()
    with faults.cut_link():
        outlast(idle, 125)
    job.finish()


def test_transfers_resume_where_they_stopped_while_sshd_is_killed_again_and_again(configure, idle, faults):
    configure(HEARTBEAT_TIMEOUT="60s")
    iwd = idle.prepare({"job.sh": "#!/bin/sh\ncp big copy\n"})
    idle.ap.shell(f"head -c 150M /dev/urandom >{iwd}/big", user="alice")
    kills = [0]

    def strike():
        """By bytes and not by the clock: on a busy machine a login alone takes seconds."""
        if traffic() - kills[-1] > 40 << 20:
            faults.kill_sshd()
            kills.append(traffic())

    with faults.slow_link(20 << 20) as traffic, repeatedly(strike, 0.2):
        job = idle.submit_from(iwd, "transfer_input_files = big")
        job.wait()
        sent = traffic()
    digests = [hashlib.sha256((job.folder / name).read_bytes()).digest() for name in ("big", "copy")]
    assert digests[0] == digests[1]
    assert len(kills) > 3 and sent < 2 * (300 << 20)
    idle.ap.run("rm", "-r", iwd)


def test_the_next_login_host_takes_over(configure, idle):
    login = idle.login
    login.shell("/usr/sbin/sshd -p 2222 -o PidFile=/run/sshd2.pid -o HostKey=/etc/ssh/ssh_host_ed25519_key")
    try:
        configure(LOGIN_HOSTS="hpcuser@login:2222, hpcuser@login")
        job = Gated(idle)
        job.running()
        assert "connected to hpcuser@login:2222" in idle.bridge_log()
        idle.bridge.run("nft", "add rule inet testbed cut tcp sport 2222 drop")
        before = idle.bridge_log().count("connected to hpcuser@login\n")
        job.finish()
        wait_for("the other host", lambda: idle.bridge_log().count("connected to hpcuser@login\n") > before)
    finally:
        idle.rig.heal()
        login.shell("kill $(cat /run/sshd2.pid)")


@sftp_only
def test_a_login_host_whose_filesystem_hangs_is_left_for_the_next(configure, idle):
    configure(LOGIN_HOSTS="hpcuser@login, hpcuser@login:22")
    job = Gated(idle)
    job.running()
    servers = idle.login.pids("sftp-server")
    idle.login.kill("STOP", servers)
    try:
        wait_for("the other host", lambda: "connected to hpcuser@login:22\n" in idle.bridge_log())
        job.finish()
    finally:
        idle.login.kill("KILL", servers)


@pytest.mark.both_series
@sftp_only
def test_a_startd_that_dies_leaves_no_starter_beside_its_successor(idle):
    job = Gated(idle, "job_lease_duration = 20\nstream_output = true")  # which keeps it from taking over its attempt
    job.running()
    (starter,) = idle.bridge.programs("^condor_starter")
    idle.bridge.kill("KILL", [int(idle.bridge.run("ps", "-o", "ppid=", "-p", str(starter)))])
    job.running(2)
    assert starter not in idle.bridge.pids("^condor_starter")
    job.finish(starts=2)


@pytest.mark.both_series
@sftp_only
def test_output_that_the_bridges_disk_cannot_hold_makes_the_job_rerun(idle):
    (execute,) = idle.bridge.find("/var/lib/condor-hooks/slots", "-path", "*/cn1-*/execute").split()
    idle.bridge.run("mount", "-t", "tmpfs", "-o", "size=2m,mode=755,uid=condor", "small", execute)
    try:
        job = Gated(idle, then="head -c 5M /dev/zero >big")
        job.open()
        job.job.wait(EVICTED)
    finally:
        idle.bridge.run("umount", "--lazy", execute)
    job.finish(starts=None)
    assert (job.job.folder / "big").stat().st_size == 5 << 20


def test_a_node_that_hears_nothing_for_its_lease_stops(configure, idle, faults):
    configure(LEASE="6s")
    idle.renew_allocations()
    job = Gated(idle)
    job.running()
    with faults.cut_link():
        wait_for("the allocations to end", lambda: not idle.allocations())
        assert not idle.rig["cn1"].pids("job.sh")
        job.job.wait(EVICTED)  # the bridge can work that out without the link
        configure()
    job.finish(starts=2)


@pytest.mark.parametrize(
    "upset", [pytest.param("kill", marks=release), pytest.param("reconfigure", marks=release), "restart"]
)
def test_a_new_bridge_daemon_adopts_allocations_and_jobs(configure, idle, faults, upset):
    allocations = idle.allocations()
    running, ending = Gated(idle), Gated(idle)
    running.running(), ending.running()
    ending.open()
    if upset == "kill":
        faults.kill_daemon()
    elif upset == "reconfigure":
        configure(TAIL_SIZE=100)
    else:
        idle.bridge.run("condor_off", "-daemon", "CONDOR_HOOKS_BRIDGE")
        wait_for_problem(idle, "the bridge daemon is not running")
        idle.bridge.run("condor_on", "-daemon", "CONDOR_HOOKS_BRIDGE")
    ending.finish()
    running.finish()
    assert idle.allocations() == allocations


@sftp_only
@pytest.mark.both_series
def test_a_hooks_step_is_a_fork_with_the_jobs_ids_alone_which_outlasts_its_server(idle, faults):
    bridge, pattern = idle.bridge, r"/fork_server\.py"

    def ids(pattern):
        rows = bridge.run("ps", "-eww", "-o", "ruid=,euid=,suid=,rgid=,egid=,sgid=,supgid=,args=").splitlines()
        return [row.split()[:7] for row in rows if re.search(pattern, row) and row.split()[0] != "0"]

    wait_for("the fork server", lambda: "/slots.socket" in bridge.run("ss", "-xl"))
    (server,) = bridge.programs(pattern)
    with contextlib.ExitStack() as daemon_stopped:
        with faults.stopped(bridge, [server]):
            job = Gated(idle)
            (launcher,) = wait_for("the launcher", lambda: ids(r"/step\.py"))
            daemon_stopped.enter_context(faults.stopped(bridge, bridge.pids("condor_hooks daemon bridge")))
        assert wait_for("its fork", lambda: ids(pattern), every=0.05) == [[*launcher[:6], "-"]]
        bridge.kill("KILL", [server])
    job.finish()
    wait_for("the next server", lambda: bridge.attempt("pgrep", "-U", "root", "-f", pattern).stdout)


@pytest.mark.both_series
def test_after_a_reboot_jobs_take_over_their_attempts_and_their_cores_are_kept_for_them(idle, faults):
    allocations = idle.allocations()
    moves = 'request_cpus = 6\nrequirements = CondorHooksNode == (NumJobStarts > 0 ? "cn2" : "cn1")'
    lease = "job_lease_duration = 20"  # as for any execute host, the shadow waits that long
    moving, ending = Gated(idle, f"{lease}\n{moves}", first=None), Gated(idle, lease)
    moving.running(), ending.running()
    wait_for("their hooks' first steps to end", lambda: not idle.bridge.pids(r"step\.py"))
    streaming = Gated(idle, f"{lease}\nstream_output = true")
    streaming.running()
    _, attempt = streaming.attempt()
    faults.reboot_bridge()
    ending.open()
    streaming.running(2)
    wait_for("its first attempt to go", lambda: not idle.rig["cn1"].find("/scratch", "/gpfs", "-name", f"{attempt}*"))
    wait_for("the takeover", lambda: "Job does not start again" in moving.job.log)
    streaming.finish(starts=2)
    ending.finish(starts=None)

    # cn1's startd has no job now, and six of its eight cores are in use.
    wait_for("its slot to say so", lambda: idle.slots('regexp("Cpus - 6", unparse(CondorHooksHasRoom))'))
    large, small = Gated(idle, "request_cpus = 3"), Gated(idle, "request_cpus = 2")
    assert small.running() == "cn1" and not large.starts
    moving.finish(starts=None)
    small.finish(), large.finish(starts=None)
    assert (moving.starts, ending.starts, len(large.starts)) == (["cn1"], ["cn1"], 1)
    assert idle.allocations() == allocations
    idle.renew_allocations()  # The collector would keep the dynamic slots from before the reboot for later tests.
    wait_for("the old slots to go", lambda: not idle.slots("DynamicSlot && CondorHooksSite isnt undefined"))


def test_a_full_shared_filesystem_pauses_the_site_and_loses_nothing(idle, faults):
    running, ending = Gated(idle), Gated(idle, then="head -c 5M /dev/zero >big")
    running.running(), ending.running()
    with faults.full_shared_filesystem():
        wait_for_problem(idle, "full")
        ending.open()
        outlast(idle, 12)
    ending.finish()
    running.finish()
    assert (ending.job.folder / "big").stat().st_size == 5 << 20


@sftp_only
def test_a_dead_mount_is_a_link_that_is_down_and_not_jobs_that_are_gone(configure, idle, faults):
    with faults.mounted():
        configure(MOUNTED_DIRECTORY=MOUNT)
        job = Gated(idle)
        job.running()
        faults.unmount()
        wait_for_problem(idle, "Is it mounted")
        outlast(idle, 11)
        assert not list(idle.bridge.path(MOUNT).iterdir())
        faults.mount()
        job.finish()


@pytest.mark.both_series
def test_a_job_that_lost_writes_to_a_full_scratch_reruns(idle, faults):
    job = Gated(idle, then="head -c 1M /dev/zero >big")
    assert job.running() == "cn1"
    with faults.full_scratch("cn1"):
        wait_for_problem(idle, "scratch space is full", ["cn1"])
        job.finish(starts=2)
    assert (job.job.folder / "big").stat().st_size == 1 << 20


def test_a_node_that_fails_job_after_job_stops_matching_and_says_why(configure, idle):
    configure(MAX_NODE_FAILURES=4)
    job = idle.submit("[ $(hostname -s) = cn2 ]", "max_retries = 30\nrequest_cpus = 4", jobs=8)
    wait_for_problem(idle, "failed 4 or more jobs in a row; the last: exited with 1", ["cn1"])
    wait_for("the other node to be ready", lambda: problems(idle)["cn2"] == "")  # a late report closes it briefly
    assert [ad["ExitCode"] for ad in job.history(8)] == [0] * 8


def test_nothing_is_left_when_the_last_allocation_has_gone(configure, idle, faults):
    configure(ALLOCATIONS=0)
    with contextlib.suppress(Exception):
        wait_for("nothing to be left", lambda: not faults.leftovers())
    assert faults.leftovers() == []
