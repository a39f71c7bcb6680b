"""Allocations come and go by themselves, and the operator can see why and step in."""

import json
import signal
import sys
import time

import processes
from jobs import EXECUTE
from processes import wait_for

from condor_hooks.provision.operator_files import OperatorFiles

ON_DEMAND = {"POLICY": "demand", "ALLOCATIONS": 0}


def test_local_runs_the_agent_as_a_plain_process_through_a_banner(bridge):
    banner = "echo Welcome to Cluster3; echo 2026; printf 'Quota: 4711'"
    sftp = "case $SSH_ORIGINAL_COMMAND in internal-sftp*) exec /usr/lib/openssh/sftp-server ;; esac"
    bridge.sshd.configure(f'ForceCommand {banner}; {sftp}; eval "$SSH_ORIGINAL_COMMAND"')
    job = bridge.start(**ON_DEMAND, MAX_ALLOCATIONS=1).gated()
    job.running()
    (slot,) = bridge.slots()
    assert bridge.allocations() == [slot["batch_id"]]
    processes.send([int(slot["batch_id"])], signal.SIGTERM)
    job.running(2)
    job.finish(starts=2)
    bridge.configure(IDLE_TIMEOUT="1s")
    wait_for(lambda: not bridge.remote_pids("agent.pyz|allocation.sh"), "the agent to end")


def test_a_surplus_allocation_finishes_its_jobs_first(bridge):
    job = bridge.start(ALLOCATIONS=2).gated()
    job.running()
    bridge.configure(ALLOCATIONS=0)
    wait_for(lambda: [*bridge.problems().values()] == ["its allocation is draining"], "one draining slot")
    job.finish()
    wait_for(lambda: not bridge.allocations(), "the allocation to end")


def test_an_allocation_retires_and_its_replacement_starts_while_it_drains(bridge):
    began = time.time()
    first = bridge.gated()
    bridge.start(**ON_DEMAND, LIFETIME="10m", DRAIN_PERIOD=540 - 25, IDLE_TIMEOUT="5m")
    first.running()
    (slot,) = bridge.slots()
    assert slot["dies"] - slot["retires"] == 540 - 25
    assert began + 530 < slot["dies"] <= time.time() + 540
    bridge.wait_for_problem("its allocation is draining")
    drains = wait_for(lambda: [made["reason"] for made in bridge.decisions() if made["action"] == "drain"], "the drain")
    assert drains == ["its DRAIN_PERIOD has begun"]
    second = bridge.gated()
    assert second.running() != first.running()
    first.finish()
    wait_for(lambda: slot["batch_id"] not in bridge.allocations(), "the old allocation to end")
    second.finish()


def test_vacuum_sends_a_scout_that_expires_and_ramps_up_when_it_finds_work(bridge):
    def submissions(since=0.0):
        return [decision for decision in bridge.decisions(since) if decision["action"] == "submit"]

    # The interval is longer than a scout's whole life, which the next would otherwise have to wait for.
    bridge.start(POLICY="vacuum", ALLOCATIONS=0, SCOUTS=1, IDLE_TIMEOUT="1s", SCOUT_INTERVAL="6s")
    bridge.wait_for_log(" has 4 cores", times=2)
    first, second, *_ = wait_for(lambda: len(sent := submissions()) > 1 and sent, "two scouts")
    assert [first["reason"], second["reason"]] == ["it is a scout"] * 2
    assert second["time"] - first["time"] > 1 + 6

    bridge.configure(SCOUT_INTERVAL="1h")
    wait_for(lambda: not bridge.slots(), "the slots to go")
    wait_for(lambda: not bridge.status()["allocations"], "the scouts to go")
    bridge.wait_for_note("the last allocation found no work")

    jobs, queued = [bridge.gated(RequestCpus=4) for _ in range(2)], time.time()
    bridge.configure(SCOUT_INTERVAL="1s", IDLE_TIMEOUT="5m")
    assert {job.running() for job in jobs} == {"cn1", "cn2"}
    bridge.wait_for_note("the site's MAX_ALLOCATIONS is 2")
    assert [decision["reason"] for decision in submissions(queued)] == ["it is a scout", "the slots' use is 100%"]


def test_allocations_that_fail_at_start_up_stop_the_site_until_it_is_resumed(bridge):
    # An allocation of `local` that ends before its first listing would be a failed submission.
    python = bridge.node_python(f"export LOOPBACK_PYTHON={bridge.folder}/python3", "sleep 1")
    jobs = [bridge.submit("true", RequestCpus=4) for _ in range(2)]
    note = bridge.start(**ON_DEMAND, PYTHON=python, MAX_FAILURES=3).wait_for_note("`condor-hooks resume DEMO`")
    assert f"{bridge.folder}/python3: not found" in note and note in bridge.run("status")
    stopped = time.time()
    (bridge.folder / "python3").symlink_to(sys.executable)
    bridge.cycles(10)
    assert not bridge.decisions(stopped)
    bridge.run("resume", "demo")
    for job in jobs:
        job.wait()


def test_an_operator_pauses_previews_resumes_and_drains(bridge):
    bridge.start(**ON_DEMAND)
    assert bridge.run("pause", "DEMO") == "DEMO is paused\n"
    bridge.restart_daemon()
    jobs = [bridge.gated(RequestCpus=4) for _ in range(3)]
    bridge.wait_for_note("no room for 3: the site is paused")
    assert bridge.run("preview").startswith("DEMO: would change nothing")

    # A preview reads knobs that the daemon has not seen.
    bridge.configure(MAX_ALLOCATIONS=0)
    bridge.run("resume", "DEMO")
    bridge.write_knobs(MAX_ALLOCATIONS=9)
    (preview,) = json.loads(bridge.run("preview", "--json"))
    assert [decision["action"] for decision in preview["decisions"]] == ["submit"] * 3
    bridge.cycles(1)
    assert not bridge.allocations()

    bridge.configure(MAX_ALLOCATIONS=1)
    jobs[0].running()
    assert "3 idle jobs match, and no node has room for Cpus 4" in bridge.run("decisions")
    bridge.run("drain", "DEMO")
    wait_for(lambda: [*bridge.problems().values()] == ["its allocation is draining"], "the slot to refuse jobs")
    jobs[0].finish()
    wait_for(lambda: not bridge.allocations(), "the allocation to end")
    assert not jobs[1].count(EXECUTE)
    assert "'NOPE' is not in CONDOR_HOOKS_SITES" in bridge.attempt("pause", "NOPE").stderr


def test_the_provisioner_knows_for_how_long_an_allocations_jobs_have_run(bridge):
    def ages():
        (live,) = OperatorFiles(bridge.state, "DEMO").status().situation.held
        return live.nodes.job_ages

    bridge.start()
    began, job = time.time(), bridge.gated()
    job.running()
    first = wait_for(ages, "the job's age")
    wait_for(lambda: ages().mean > first.mean, "it to grow")
    assert ages().oldest <= time.time() - began
    job.finish()
    wait_for(lambda: not ages(), "the job to be forgotten")
