"""Each batch system end to end, and what sites put in front of one."""

import json
import os
import time
from pathlib import Path

import fakes
import pytest
from checking import check, failures
from gated import Gated
from levers import cycles, end_idle_timeout, extra_file, from_zero_to_zero, queue_stalled, wrapper

from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import Pool
from condor_hooks.testbed.rig import Rig

QUICK = {"BATCH_POLL_INTERVAL": "1s"}
BANNER = "echo Welcome to Cluster3; echo 2026; printf 'Quota: 4711'\n"


@pytest.fixture
def banner(empty):
    with extra_file(empty.login, "/gpfs/home/hpcuser/.bashrc", BANNER):
        yield


@pytest.fixture(params=fakes.COMMANDS)
def fake(request, on_demand):
    with fakes.installed(on_demand, request.param):
        yield request.param


def test_a_two_node_allocation_through_a_banner(fake, empty, faults, banner):
    options = {"pbs": "-l select=2:ncpus=8:mpiprocs=4", "cobalt": "-A grid"}[fake]
    empty.configure(**QUICK, BATCH_SYSTEM=fake, NODES=2, CPUS=4, SUBMIT_OPTIONS=options)
    # Each job waits for the other, or a node that is ready first could run both in turn.
    marks = f"/gpfs/projects/demo/met-under-{fake}"
    meet = f"touch {marks}.$(hostname -s); until [ -e {marks}.cn1 -a -e {marks}.cn2 ]; do sleep 0.1; done"
    files = {"job.sh": f"#!/bin/bash\n{meet}; hostname -s\n"}
    assert from_zero_to_zero(empty, faults, allocations=1, jobs=2, files=files) == {"cn1", "cn2"}
    with queue_stalled(empty):
        empty.submit("true")
        (deleted,) = wait_for("an allocation", empty.allocations)
        empty.login.run("qdel", deleted, user="hpcuser")
        (waiting,) = wait_for("its replacement", lambda: {*empty.allocations()} - {deleted})
        assert "tries with allocations" not in json.dumps(empty.status())
        fakes.configure(empty, unlisted=True)
        cycles(empty, 2)
        assert empty.allocations() == [waiting]
        empty.bridge.run("condor-hooks", "drain", "DEMO")
        wait_for("its cancellation", lambda: not empty.allocations())


def test_a_check_on_two_nodes_names_the_one_that_fails(fake, empty, banner):
    lines = check(empty, "--node", batch_system=fake, nodes=2, cpus=8, self_test="[ `hostname -s` = cn1 ]")
    assert [failure.partition(".")[0] for failure in failures(lines)] == [
        "DEMO self-test cn2: The site's SELF_TEST exited 1"
    ], lines
    (cores,) = (line for line in lines if " DEMO cores cn1: " in line)
    assert f" {len(os.sched_getaffinity(0))} cores" in cores  # Only Slurm tells a node how many it claims to have.
    wait_for("the allocation to go", lambda: not empty.allocations())
    assert not empty.login.find("/gpfs/projects/demo", "-name", "*.check*")


def test_the_jobs_of_an_allocation_that_the_site_deletes_rerun(fake, empty):
    empty.configure(**QUICK, BATCH_SYSTEM=fake)
    job = Gated(empty, first=None)
    job.running()
    (slot,) = wait_for("the slot", empty.slots)
    empty.login.run("qdel", slot["CondorHooksBatchId"], user="hpcuser")
    job.running(2)
    job.finish(starts=2)


def test_pbs_is_asked_for_memory_and_its_log_and_its_errors_are_read(empty):
    with fakes.installed(empty, "pbs"):
        # The launcher outlasts the agent, so PBS has delivered nothing when the bridge gives up.
        hanging = "sh -c 'echo no such module; exec sleep 100'"
        quick = {**QUICK, "HEARTBEAT_INTERVAL": "1s", "HEARTBEAT_TIMEOUT": "3s"}
        empty.configure(**quick, BATCH_SYSTEM="pbs", NODE_MEMORY="12GB", LAUNCHER=hanging)
        empty.submit("true")
        (allocation,) = wait_for("an allocation", empty.allocations)
        assert empty.login.run("squeue", "-h", "-t", "all", "-j", allocation, "-o", "%m").strip() == "12000M"
        empty.wait_for_note("Its log ends: 'no such module")
        empty.bridge.run("condor-hooks", "drain", "DEMO")
        fakes.configure(empty, down=True)
        wait_for("the server's error", lambda: "cannot connect to server" in json.dumps(empty.status()))
        fakes.configure(empty)
        wait_for("the site to drain", lambda: not empty.status()["allocations"])


def test_local_runs_the_agent_as_a_plain_process(empty, banner):
    empty.configure(**QUICK, BATCH_SYSTEM="local", CPUS=2, MAX_ALLOCATIONS=1)
    job = Gated(empty, first=None)
    assert (job.running(), empty.allocations()) == ("login", [])
    (slot,) = wait_for("the slot", empty.slots)
    empty.login.run("kill", slot["CondorHooksBatchId"])
    job.running(2)
    job.finish(starts=2)
    end_idle_timeout(empty)
    wait_for("the agent to end", lambda: not empty.login.pids("agent.pyz|allocation.sh"))


def test_an_sbatch_that_queues_the_job_and_then_reports_a_timeout_gives_one_allocation(empty):
    script = '$real "$@" >/dev/null; echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1'
    with wrapper(empty, "sbatch", script):
        began = time.time()
        job = Gated(empty, first=None)
        job.running()
        cycles(empty, 2)
        assert len(empty.allocations()) == len(empty.decisions(began)) == 1


def test_neither_a_banner_nor_a_listing_that_is_empty_failed_or_cut_changes_anything(empty, banner):
    empty.configure(**QUICK)
    job = Gated(empty, "request_cpus = 8", first=None)
    job.running()
    # The wrapper stays throughout, since one good listing would bring an allocation for the second job.
    with wrapper(empty, "squeue", '[ "$1" = --me ] || exec $real "$@"\n. /tmp/listing'):
        for script in ("exit 0", "echo slurm_load_jobs error >&2; exit 1", '$real "$@" | head -c 20'):
            empty.login.write("/tmp/listing", script)
            cycles(empty, 1)
            began = time.time()
            empty.submit("true")
            cycles(empty, 4)
            assert (empty.decisions(began), len(empty.allocations())) == ([], 1), script
    job.finish()


def test_a_key_that_may_run_only_plain_commands(empty):
    keys = empty.login.path("/gpfs/home/hpcuser/.ssh/authorized_keys")
    before = keys.read_text()
    filter_ = (
        "#!/bin/bash\n[[ $SSH_ORIGINAL_COMMAND =~ ^[-[:alnum:]_./=:%,@\\ ]*$ ]] || exit 1\nexec $SSH_ORIGINAL_COMMAND\n"
    )
    with extra_file(empty.login, "/usr/local/bin/plain-only", filter_):
        keys.write_text(f'restrict,command="/usr/local/bin/plain-only" {before}')
        try:
            empty.configure(**QUICK)
            empty.submit("true").wait()
            end_idle_timeout(empty)
            wait_for("zero again", lambda: not empty.status()["allocations"])
        finally:
            keys.write_text(before)


def test_a_site_with_two_slurm_clusters():
    with Rig(f"clusters-{os.getpid()}").running() as rig:
        pool = Pool(rig)
        pool.login.shell((Path(__file__).parent / "second-cluster.sh").read_text())
        rig["cn2"].run("env", "SLURM_CONF=/gpfs/beta/slurm.conf", "slurmd", "-N", "cn2")
        knobs = {"TYPE_FAR_CLUSTERS": "beta", "TYPE_FAR_SITE_NAME": "T3_FAR", "TYPE_NEAR_SUBMIT_OPTIONS": "-x cn2"}
        pool.configure(**QUICK, NODE_TYPES="NEAR, FAR", BINDS="/gpfs/projects/demo", **knobs)
        near, far = Gated(pool, first=None), Gated(pool, first=None, site="T3_FAR")
        assert (near.running(), far.running()) == ("cn1", "cn2")
        # Each cluster has given out its first id.
        held = wait_for("both", lambda: len(found := pool.status()["allocations"]) == 2 and found)
        assert sorted(allocation["batch_id"] for allocation in held) == ["1", "1;beta"]
        far.finish()
        end_idle_timeout(pool)
        wait_for("beta to empty", lambda: len(pool.status()["allocations"]) == 1)

        pool.login.run("scontrol", "--clusters=beta", "update", "PartitionName=other", "State=DOWN")
        waiting = pool.submit("true", site="T3_FAR")
        queued = ["squeue", "--clusters=beta", "-h", "-t", "PD", "-o", "job %i"]
        wait_for("an allocation on beta", lambda: "job" in pool.login.run(*queued))
        waiting.command("condor_rm")
        wait_for("its cancellation", lambda: "job" not in pool.login.run(*queued))
        near.finish()
