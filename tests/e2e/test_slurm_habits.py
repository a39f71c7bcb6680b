"""What centres and their operators do with Slurm."""

import json
import time

import pytest
from gated import ROOT, Gated
from levers import cycles, extra_file, queue_stalled, wrapper

from condor_hooks.backends import AllocationRequest, BatchState, NodeGroup
from condor_hooks.backends.batch import BatchJob, batch_script
from condor_hooks.backends.commands import Commands
from condor_hooks.backends.slurm import Slurm
from condor_hooks.testbed.host import wait_for

QUICK = {"BATCH_POLL_INTERVAL": "0.5s"}
HOME = "/gpfs/home/hpcuser"
FILTERS = "SQUEUE_PARTITION SQUEUE_ACCOUNT SQUEUE_QOS SQUEUE_NAMES SCANCEL_PARTITION SCANCEL_NAME SINFO_PARTITION"
PROFILE = "export TZ=Asia/Tokyo SLURM_TIME_FORMAT=relative SBATCH_WAIT=1 SBATCH_ARRAY_INX=1-3\n"
PROFILE += "".join(f"export {name}=other\n" for name in FILTERS.split())
SHOW = 'echo "$SLURM_CPUS_ON_NODE ${SLURM_MEM_PER_NODE:-$((SLURM_MEM_PER_CPU * 8))} $CUDA_VISIBLE_DEVICES"'


class Account:
    """The HPC account's shell, without the bridge."""

    def __init__(self, pool, profile=""):
        self.login, self.profile = pool.login, profile

    def run(self, argv):
        return self.login.attempt("bash", "-c", self.profile + '\nexec "$@"', "-", *argv, user="hpcuser")


def commands(pool, profile=""):
    return Commands(Account(pool, profile), Slurm.environment)


def actions(pool, since):
    return [decision["action"] for decision in pool.decisions(since)]


@pytest.mark.both_series  # whose roots have Slurm 24.11 and 26.05
def test_the_agent_gets_the_whole_node_whatever_the_task_layout(empty):
    layouts = {
        "--ntasks=8 --cpus-per-task=1 --mem-per-cpu=1000": 8000,
        "--gpus-per-task=1": 11000,
        "--gpus-per-task=1 --ntasks=1 --cpus-per-task=8": 11000,
        "--tres-per-task=gres/gpu:1": 11000,
        "--ntasks-per-gpu=2": 11000,
        "--ntasks=2 --gpus-per-task=1 --gpu-bind=single:1 -c 4 --mem=9000": 9000,
        "--gpus-per-node=1 --ntasks-per-node=4 --hint=nomultithread": 11000,
        "--gpus=2 --ntasks-per-gpu=1": 11000,
        "--gres=gpu:1 --cpus-per-gpu=2": 11000,
    }
    run = commands(empty, "export SRUN_CPUS_PER_TASK=1 SLURM_EXACT=1 SLURM_MEM_PER_CPU=1")
    with_default = commands(empty, "export SBATCH_GPUS_PER_NODE=1")
    logs = {options: f"{HOME}/layout-{number}" for number, options in enumerate(layouts)}
    for options, log in logs.items():
        job = BatchJob("layout", HOME, f"{log}.sh", log)
        request = AllocationRequest(1, 60, 8, 2, options=options.split(), memory_mb=11000)
        empty.login.write(job.script, batch_script(Slurm(), job, request, ["sh", "-c", SHOW]).decode())
        done = (run if "gpu" in options else with_default).attempt(*Slurm().submit_commands(job, request)[0])
        if done.returncode:
            empty.login.write(log, done.stderr)
    wait_for("the jobs to end", lambda: not empty.allocations())
    got = {options: empty.login.path(log).read_text().strip() for options, log in logs.items()}
    empty.login.shell(f"rm {HOME}/layout-*")
    assert got == {options: f"8 {memory} 0,1" for options, memory in layouts.items()}


def test_what_slurm_says_of_jobs_nodes_and_maintenance_through_an_awkward_profile(empty):
    run, slurm, soon = commands(empty, PROFILE), Slurm(), int(time.time()) + 3600
    start = time.strftime("%FT%T", time.gmtime(soon))
    reserve = ["scontrol", "create", "reservation", f"starttime={start}", "duration=60", "users=root"]
    empty.login.run(*reserve, "reservationname=down", "flags=maint", "nodes=cn2")
    try:
        submit = ["sbatch", "--exclusive", "--output=/dev/null", "--wrap=sleep 100", "--time=5"]
        run(*submit, "--job-name=condor-runs", "--gres=gpu:1")
        empty.login.run(*submit, "--job-name=condor-waits", f"--begin={start}", user="hpcuser")

        def listed():
            jobs = {job.name: job for job in slurm.listing(run, [""])}
            return jobs["condor-runs"].state is BatchState.RUNNING and jobs

        runs, waits = map(wait_for("a start", listed).get, ["condor-runs", "condor-waits"])
        assert (runs.nodes, runs.cores, runs.gpus) == (1, 8, 2)
        assert (waits.reason, waits.expected_start, waits.cores) == ("BeginTime", soon, 0)

        anywhere, on_gpus = AllocationRequest(1, 60), AllocationRequest(1, 60, gpus=2)
        found = slurm.partition(run, anywhere)
        assert (found.name, found.max_seconds, found.default_memory_mb) == ("main", 0, 12000)
        assert found.groups == [NodeGroup(1, 8, 12000, 0), NodeGroup(1, 8, 12000, 2)]
        assert slurm.partition(run, on_gpus).groups == [NodeGroup(1, 8, 12000, 2)]
        assert slurm.downtimes(run, anywhere) == []
        (down,) = slurm.downtimes(run, on_gpus)
        assert (down.name, down.start, down.end) == ("down", soon, soon + 3600)
    finally:
        empty.login.run("scancel", "--user=hpcuser")
        empty.login.run("scontrol", "delete", "reservationname=down")


def test_a_filtering_profile_a_new_name_a_scancel_and_a_purge_while_an_allocation_waits(empty):
    empty.configure(**QUICK)
    began = time.time()
    with queue_stalled(empty):
        job = empty.submit("true")
        (first,) = wait_for("an allocation", empty.allocations)
        with extra_file(empty.login, f"{HOME}/.bashrc", PROFILE):
            empty.login.run("scontrol", "update", f"JobId={first}", "JobName=grid")
            cycles(empty, 3)
            assert (empty.allocations(), actions(empty, began)) == ([first], ["submit"])
            empty.login.run("scancel", first)
            (second,) = wait_for("its replacement", lambda: {*empty.allocations()} - {first})
            empty.login.run("mv", ROOT, f"{ROOT}.purged")
            empty.login.run("rm", "-r", f"{ROOT}.purged")
            wait_for("the next", lambda: empty.allocations() not in ([], [second]))
            assert "tries with allocations" not in json.dumps(empty.status())
            empty.bridge.run("condor-hooks", "drain", "DEMO")
            wait_for("its cancellation", lambda: not empty.allocations())
    wait_for("the cycle to publish its decision", lambda: len(actions(empty, began)) >= 7)
    assert actions(empty, began) == ["submit", "end", "submit", "cancel", "submit", "drain", "cancel"]
    job.command("condor_rm")


def test_an_allocation_that_wrappers_hide_and_do_not_cancel_stays_counted(empty):
    empty.configure(**QUICK)
    with queue_stalled(empty):
        empty.submit("true")
        (first,) = wait_for("an allocation", empty.allocations)
        with wrapper(empty, "squeue", '[ "$1" = --me ] && set -- "$@" -p connected\nexec $real "$@"'):
            with wrapper(empty, "scancel", "exit 0"):
                empty.bridge.run("condor-hooks", "drain", "DEMO")
                wait_for("the complaint", lambda: "does not end it" in json.dumps(empty.status()))
                assert [held["batch_id"] for held in empty.status()["allocations"]] == empty.allocations() == [first]
            wait_for("its cancellation", lambda: not (empty.allocations() or empty.status()["allocations"]))


def test_the_job_of_an_allocation_that_is_suspended_for_longer_than_the_heartbeat_timeout_goes_on(empty):
    brisk = {"HEARTBEAT_INTERVAL": "1s", "BATCH_POLL_INTERVAL": "1s"}
    empty.configure(**brisk)
    job = Gated(empty, first=None)
    job.running()
    empty.configure(**brisk, HEARTBEAT_TIMEOUT="6s")  # This also limits the time for an agent's start.
    (allocation,) = empty.allocations()
    empty.login.run("scontrol", "suspend", allocation)
    try:
        wait_for("the slot to say so", lambda: "suspended its allocation" in json.dumps(empty.slots()))
        cycles(empty, 9)
    finally:
        empty.login.run("scontrol", "resume", allocation)
    job.finish()
    assert empty.allocations() == [allocation]
