"""Nodes that can reach the pool run a startd of their own."""

import base64
import dataclasses
import json
import re
import time
from pathlib import Path

import apps
import pytest
from gated import ROOT, Gated
from levers import cycles, extra_file, from_zero_to_zero, held_attempts, queue_stalled, trace_command

from condor_hooks.testbed import boot, gpus
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EVICTED, EXECUTE, TERMINATED

NET = "T3_DEMO_NET"


@pytest.fixture(scope="module", autouse=True)
def node_type(on_demand):
    knobs = (boot.FILES / "connected.conf").read_text()
    with extra_file(on_demand.bridge, "/etc/condor/config.d/96-connected.conf", knobs, 0o644):
        on_demand.configure()
        yield


def gated(pool, commands=""):
    return Gated(pool, commands, first=None, site=NET)


def token_of(pool, allocation):
    return pool.login.path(f"{ROOT}/{allocation}/token").read_text().strip()


def advertise(pool, token, command="UPDATE_STARTD_AD", kind="Machine"):
    """From the connected node, as a thief of the token would. Returns whether the collector took the ad."""
    node, name = pool.rig["cn3"], f"thief-{time.time()}"
    node.write("/tmp/stolen/token", token + "\n", 0o600)
    knobs = ["COLLECTOR_HOST=ap.testbed.test", "SEC_TOKEN_SYSTEM_DIRECTORY=/tmp/stolen", "LOG=/tmp"]
    ad = f'MyType = "{kind}"\nName = "{name}"\nMyAddress = "<10.77.1.43:1>"\nClassAdLifetime = 5\n'
    environment = ["env", "CONDOR_CONFIG=ONLY_ENV", *(f"_condor_{knob}" for knob in knobs)]
    node.attempt(*environment, "condor_advertise", "-tcp", command, "-", stdin=ad)
    cycles(pool, 0)
    return name in pool.ap.run("condor_status", "-any", "-af", "Name")


@pytest.mark.both_series(release=True)
def test_from_zero_to_zero(empty, faults):
    assert from_zero_to_zero(empty, faults, allocations=1, jobs=3, site=NET) == {"cn3"}


@pytest.fixture
def driver(empty):
    gpus.install(empty.rig["cn3"], gpus.state([gpus.T4, gpus.V100]))
    yield lambda *devices: gpus.install(empty.rig["cn3"], gpus.state(devices))
    gpus.remove(empty.rig["cn3"])


def gpu_job(pool, commands=""):
    return Gated(pool, f"request_gpus = 1\n{commands}", then="echo $CUDA_VISIBLE_DEVICES >gpu", first=None, site=NET)


@pytest.mark.both_series
def test_jobs_choose_among_the_described_gpus_and_one_that_fails_goes_offline(empty, driver):
    empty.configure(TYPE_NET_NODE_GPUS=2, HEARTBEAT_INTERVAL="1s", IDLE_TIMEOUT="10m")
    jobs = [gpu_job(empty, f"require_gpus = Capability == {gpu.capability}") for gpu in (gpus.V100, gpus.T4)]
    jobs.append(Gated(empty, then="echo $CUDA_VISIBLE_DEVICES >gpu", first=None, site=NET))
    assert [job.running() for job in jobs] == ["cn3"] * 3
    assert "12.2" in empty.slots()[0]["CMS_CUDA_SUPPORTED_RUNTIMES"].split(",")
    for job in jobs[:2]:
        job.finish()
    driver(dataclasses.replace(gpus.T4, fault="ecc"), gpus.V100)
    wait_for("the fault", lambda: [slot for slot in empty.slots() if slot["CondorHooksHealthyGPUs"] == gpus.V100.id])
    jobs.append(gpu_job(empty))
    for job in jobs[2:]:
        job.finish()
    assert [job.job.read("gpu").strip() for job in jobs] == [gpus.V100.id, gpus.T4.id, "10000", gpus.V100.id]


def test_devices_that_the_startd_config_declares_are_left_to_it(empty):
    own = "MACHINE_RESOURCE_GPUs = CUDA0, CUDA1\n" + empty.bridge.path("/opt/testbed/startd.conf").read_text()
    with extra_file(empty.bridge, "/etc/condor/own-gpus.conf", own, 0o644):
        empty.configure(TYPE_NET_NODE_GPUS=2, TYPE_NET_STARTD_CONFIG="/etc/condor/own-gpus.conf")
        jobs = [gpu_job(empty) for _ in range(2)]
        assert [job.running() for job in jobs] == ["cn3"] * 2
        for job in jobs:
            job.finish()
        empty.configure()
    assert sorted(job.job.read("gpu") for job in jobs) == ["0\n", "1\n"]


@pytest.mark.both_series(release=True)
def test_a_trace_brings_an_allocation_and_the_nodes_jobs_are_in_the_accounts(empty):
    def rows():
        shown = empty.bridge.run("condor-hooks", "usage", "--json", "--period=year", "--by=node_type,vo")
        return [row for row in json.loads(shown) if row["vo"] == "connected"]

    empty.configure("CONDOR_HOOKS_ACCOUNTING_VO = AcctGroup", HEARTBEAT_INTERVAL="1s")
    shown = empty.bridge.run(*trace_command(empty), "--node-type", "net")
    assert re.search(r"(?s)an allocation is submitted.*begins with 1 core on cn3.*exited 0.*ran on cn3", shown)
    burn = "python3 -c 'import time\nwhile time.process_time() < 1: pass'"
    job = Gated(empty, "accounting_group = connected\nrequest_cpus = 3", first=None, before=burn, site=NET)
    job.running()
    wait_for("its CPU time so far", lambda: [row for row in rows() if 3600 * row["used_core_hours"] > 0.9])
    job.finish()
    wait_for("its end", lambda: "exited 0" in empty.bridge.run("condor-hooks", "logs", job.job.id))
    (row,) = rows()
    assert (row["node_type"], row["attempts"], row["wasted_core_hours"]) == ("NET", 1, 0)
    assert 3 <= 3600 * row["claimed_core_hours"] <= 3 * (job.job.history()[0]["RemoteWallClockTime"] + 1)


@pytest.mark.both_series
def test_the_startd_is_unprivileged_behind_ccb_and_its_token_is_its_own_narrow_and_unseen(empty):
    job = gated(empty, "+WantCheckpointSignal = true")  # which a split slot would refuse
    job.running()
    (slot,) = wait_for("the slot", empty.slots)
    allocation, node = slot["CondorHooksAllocation"], empty.rig["cn3"]
    assert (slot["AuthenticatedIdentity"], "CCBID=" in slot["MyAddress"]) == (f"{allocation}@condor-hooks", True)
    assert (
        0 < slot["GLIDEIN_ToDie"] - time.time() < 8 * 3600 and slot["GLIDEIN_ToDie"] - slot["GLIDEIN_ToRetire"] == 7200
    )
    assert node.run("ps", "-C", "condor_startd", "-o", "user=").split() == ["hpcuser"]

    token = token_of(empty, allocation)
    header, claims = (json.loads(base64.urlsafe_b64decode(part + "==")) for part in token.split(".")[:2])
    assert (header["kid"], claims["scope"]) == ("allocations", "condor:/ADVERTISE_STARTD")
    assert claims["exp"] - claims["iat"] == pytest.approx(3 * 86400 + 8 * 3600, abs=1)
    assert advertise(empty, token) and not advertise(empty, token, "UPDATE_SCHEDD_AD", "Scheduler")
    shown = empty.login.shell("scontrol show job; scontrol write batch_script $1 -", slot["CondorHooksBatchId"])
    for host in (node, empty.login, empty.bridge):
        shown += host.shell("cat /proc/[0-9]*/{cmdline,environ} /var/log/condor/Condor*Log 2>/dev/null || true")
    assert "agent.pyz" in shown and token.split(".")[2] not in shown
    assert empty.login.path(f"{ROOT}/{allocation}/token").stat().st_mode & 0o077 == 0
    job.finish()


@pytest.mark.both_series(release=True)
def test_revoke_blocks_the_token_and_removes_the_startd_even_without_the_link(empty, faults):
    job = gated(empty)
    job.running()
    (slot,) = wait_for("the slot", empty.slots)
    allocation = slot["CondorHooksAllocation"]
    token = token_of(empty, allocation)
    with faults.frozen_link():  # so the startd lives on, as a thief's would
        assert empty.bridge.run("condor-hooks", "revoke", "DEMO", allocation).endswith("Startds removed: 1\n")
        job.job.wait(EVICTED)
        until = time.time() + 11  # two of its updates
        wait_for("its updates", lambda: empty.slots() or time.time() > until)
        assert not empty.slots() and empty.rig["cn3"].pids("condor_startd")
    assert not advertise(empty, token)
    wait_for("the cancellation", lambda: slot["CondorHooksBatchId"] not in empty.allocations())
    job.running(2)
    job.finish(starts=2)


def test_revoke_says_so_when_it_may_not_block_the_token(empty):
    running = gated(empty)
    running.running()
    (slot,) = wait_for("the slot", empty.slots)
    stranger = ["env", "_condor_SEC_TOKEN_SYSTEM_DIRECTORY=/nonexistent"]
    done = empty.bridge.attempt(*stranger, "condor-hooks", "revoke", "DEMO", slot["CondorHooksAllocation"])
    assert done.returncode == 1 and "NOT blocked" in done.stderr and slot["AuthenticatedIdentity"] in done.stderr
    wait_for("the cancellation", lambda: slot["CondorHooksBatchId"] not in empty.allocations())
    running.job.wait(EVICTED)  # a condor_rm that meets a startd's shutdown leaves its shadow waiting for the lease
    wait_for("the slot to go", lambda: slot["Name"] not in [other["Name"] for other in empty.slots()])


@pytest.mark.parametrize(
    "ending", ["scancel", pytest.param("expire_allocation", marks=pytest.mark.release), "kill_agent"]
)
@pytest.mark.both_series
def test_the_end_of_an_allocation_completes_no_job(empty, faults, ending):
    empty.configure(TYPE_NET_CPUS=16)
    # Half of them die of the signal, and half exit with 0.
    script = "[ $1 -lt 8 ] || trap 'exit 0' TERM; touch /gpfs/projects/demo/$2.$1; sleep 600 & wait"
    job = empty.submit(script, "arguments = $(Process) $(Cluster)\nrequest_disk = 1MB", jobs=16, site=NET)
    wait_for("the jobs", lambda: len([*empty.login.path("/gpfs/projects/demo").glob(f"{job.id}.*")]) == 16)
    empty.bridge.run("condor-hooks", "pause", "DEMO")
    getattr(faults, "cancel_allocation" if ending == "scancel" else ending)("cn3")
    try:
        job.wait(EVICTED, times=16)
    finally:
        if ending == "kill_agent":  # the next agent there would have
            wait_for("the startd to end", lambda: not empty.rig["cn3"].pids("^[^ ]*condor_startd"))
            empty.rig["cn3"].shell("rm -rf /scratch/*")
            # With the agent gone, Slurm may kill the startd before that has taken its ads back. They would expire.
            query = 'MyType = "Query"\nTargetType = "Machine"\nRequirements = CondorHooksNode == "cn3"\n'
            empty.ap.run("condor_advertise", "INVALIDATE_STARTD_ADS", "-", stdin=query)
    assert job.count(TERMINATED) == 0


@pytest.mark.both_series(release=True)
def test_a_drain_lets_jobs_finish_and_starts_no_more(empty):
    running = gated(empty)
    running.running()
    empty.bridge.run("condor-hooks", "drain", "DEMO")
    wait_for(
        "the slot to say so", lambda: [s["CondorHooksProblem"] for s in empty.slots()] == ["its allocation is draining"]
    )
    waiting = gated(empty)
    running.finish()
    wait_for("the allocation to end", lambda: not empty.allocations())
    assert waiting.job.count(EXECUTE) == 0


def test_without_the_link_jobs_still_start_and_an_empty_node_leaves_by_itself(empty, faults):
    empty.configure(HEARTBEAT_INTERVAL="1s", LEASE="3s")
    first = gated(empty)
    first.running()
    with faults.cut_link():
        empty.submit("sleep 5", site=NET).wait()
        first.finish()
        wait_for("the allocation to end", lambda: not empty.allocations())


@pytest.mark.both_series(release=True)
def test_a_startd_that_cannot_start_stops_the_node_type_and_says_why(empty):
    empty.configure(TYPE_NET_CONDOR_DIR="/opt/no-condor", MAX_FAILURES=1)
    empty.submit("true", site=NET)
    assert "condor_startd is not in /opt/no-condor/sbin" in empty.wait_for_note("condor-hooks resume", "NET")


def test_an_allocation_does_not_wait_until_its_token_is_too_short(empty):
    empty.configure(MAX_QUEUE_WAIT="3s")
    with queue_stalled(empty, "connected"):
        empty.submit("true", site=NET)
        first = wait_for("an allocation", empty.allocations)
        wait_for("one with a new token", lambda: empty.allocations() not in (first, []))


def test_a_node_that_fails_job_after_job_stops_matching_and_says_why(empty):
    empty.configure(MAX_NODE_FAILURES=2)
    commands = f'+DESIRED_Sites = "{NET}, T3_DEMO_HPC"\nrequest_cpus = 8\nmax_retries = 99'
    keeper = gated(empty)
    keeper.running()
    empty.submit("sleep 1; [ $(hostname -s) != cn3 ]", commands.replace("= 8", "= 7"), jobs=30)
    slot = 'PartitionableSlot && CondorHooksNode == "cn3" && CondorHooksReady == false'
    assert (
        "failed 2 or more jobs in a row"
        in wait_for("the node to rest", lambda: empty.slots(slot))[0]["CondorHooksProblem"]
    )


def test_a_node_that_fails_its_confined_self_test_takes_no_job_says_why_and_is_given_back(empty):
    script = f"sleep 3; touch still-here; echo $TOOL sees `ls {ROOT} 2>/dev/null || echo nothing`; exit 3"
    empty.configure(SELF_TEST=script, PROLOGUE="export TOOL=gcc", MAX_FAILURES=1)
    job, reason = empty.submit("true", site=NET), "The site's SELF_TEST exited 3: gcc sees nothing"
    closed = f'PartitionableSlot && CondorHooksProblem == "the node failed its self-test: {reason}"'
    wait_for("the slot to say why", lambda: empty.slots(closed))
    assert f"cn3 failed its self-test: {reason}" in empty.wait_for_note("condor-hooks resume DEMO", "NET")
    wait_for("the allocation to go", lambda: not empty.allocations())
    assert job.count(EXECUTE) == 0


@pytest.mark.both_series(release=True)
def test_the_startd_runs_in_an_image_on_a_node_without_htcondor(empty):
    node = empty.rig["cn3"]
    node.shell("mkdir -p /image /hidden; mount --bind -o ro / /image; mount --bind /hidden /usr/libexec/condor")
    try:
        runtime = f"{apps.install('apptainer')}/apptainer"
        empty.configure(TYPE_NET_STARTD_IMAGE="/image", CONTAINER_RUNTIME=runtime, BINDS="/gpfs")
        job = gated(empty)
        job.running()
        (startd,) = node.programs("^[^ ]*condor_startd")
        assert node.run("readlink", f"/proc/{startd}/ns/mnt") != node.run("readlink", "/proc/1/ns/mnt")
        empty.login.run("scancel", "--user=hpcuser")
        job.running(2)
        job.finish(starts=2)
    finally:
        node.shell("umount --lazy /image /usr/libexec/condor")


def test_the_provisioner_runs_unprivileged_on_a_login_host_with_no_ssh(empty):
    host = empty.rig["cn3"]
    boot.install_product(host)
    host.write("/opt/bridge.conf", (boot.DROP_INS / "50-condor-hooks-bridge.conf").read_text())
    key = empty.bridge.path("/etc/condor/hpc/allocations").read_text().strip()
    script = (Path(__file__).parent / "unprivileged-provisioner.sh").read_text()
    host.shell(script, key, "/opt/bridge.conf", user="hpcuser")
    status = ["env", "CONDOR_CONFIG=/tmp/provisioner/condor_config", "condor-hooks", "status"]
    try:
        job = Gated(empty, first=None, site="HERE")
        job.running()
        wait_for("its status", lambda: "running  1/1" in host.run(*status, user="hpcuser"))
        assert not host.pids("^ssh ")
        job.finish()
        shorten = "echo CONDOR_HOOKS_SITE_HERE_IDLE_TIMEOUT = 1 >>$1; kill -HUP $(cat $2)"
        host.shell(shorten, "/tmp/provisioner/condor_config", "/tmp/provisioner/pid", user="hpcuser")
        wait_for("zero again", lambda: not empty.allocations())
    finally:
        host.shell("kill $(cat /tmp/provisioner/pid)")
        wait_for("it to end", lambda: not host.pids("condor_master"))


@pytest.mark.both_series
def test_an_attempt_that_ends_in_a_hold_is_wasted_and_its_story_says_why(empty):
    empty.configure(HEARTBEAT_INTERVAL="1s")
    cases = {
        "transfer_output_files = absent": "output failed: .*absent",
        "max_transfer_output_mb = 1": "output failed",
        'transfer_output_files = result\ntransfer_output_remaps = "result=/root/result"': "output failed",
        "transfer_input_files = file:///nonexistent/input": "input failed",
        "executable = /nonexistent/program\ntransfer_executable = false": "Failed to execute",
    }
    endings, (row,) = held_attempts(empty, cases, NET)
    assert [bool(re.match(f"hold .*{said}", end)) for said, end in zip(cases.values(), endings)] == [True] * 5, endings
    assert (row["owner"], row["attempts"]) == ("alice", 5) and row["wasted_core_hours"] == row["claimed_core_hours"] > 0
