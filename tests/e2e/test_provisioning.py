"""Allocations come and go by themselves, and the operator can see why and step in."""

import json
import time
from pathlib import Path

import pytest
from gated import Gated
from levers import cycles, end_idle_timeout, from_zero_to_zero, queue_stalled, wrapper

from condor_hooks.common.times import format_time
from condor_hooks.protocol.messages import usable
from condor_hooks.testbed.bench.backfill import blocked_queue
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EXECUTE, SPLIT

QUICK = {"BATCH_POLL_INTERVAL": "0.5s", "QUEUE_POLL_INTERVAL": "0.1s"}


def reasons(pool, since):
    return [(decision["action"], decision["reason"]) for decision in pool.decisions(since)]


@pytest.mark.both_series(release=True)
def test_from_zero_to_zero(empty, faults):
    assert from_zero_to_zero(empty, faults, allocations=2, jobs=3) <= {"cn1", "cn2"}


@pytest.mark.both_series
def test_only_jobs_that_would_really_match_are_demand(empty):
    empty.configure(**QUICK, DEMAND_CONSTRAINT="Opportunist =!= true")
    unfit = [
        'requirements = Arch == "ppc64le"',
        'requirements = TARGET.HasMatlab && OpSys == "WINDOWS"',
        '+DESIRED_Sites = "T1_ELSEWHERE"',
        "request_cpus = 9",
        "request_memory = 12001",
        "request_gpus = 1",
        "+MaxWallTimeMins = 480",
        "manifest = true",
        '+REQUIRED_OS = "rhel7"',
        "hold = true",
        "+Opportunist = true",
    ]
    for commands in unfit:
        empty.submit("true", commands)
    cycles(empty, 3)
    assert (empty.wait_for_note("match"), empty.allocations()) == ("0 idle jobs match", [])
    with queue_stalled(empty):
        empty.submit("true", "transfer_input_files = $(Process)", jobs=3, files=dict.fromkeys("012", ""))
        empty.wait_for_note("3 idle jobs match")
        assert len(empty.allocations()) == 1


def test_what_only_a_real_slot_can_tell_costs_one_allocation(empty):
    empty.configure(**QUICK, SLOT_ATTRS="NeverSeenBefore = true")
    began = time.time()
    empty.submit("true", "requirements = OpSysMajorVer == 6\nrequest_cpus = 8", jobs=20)
    wait_for("its slot", empty.slots)
    wait_for("what the slot tells", lambda: empty.wait_for_note("match").startswith("0 idle jobs match"))
    end_idle_timeout(empty)
    wait_for("the allocation to go", lambda: len(empty.decisions(began)) > 1 and not empty.allocations())
    empty.configure(**QUICK, SLOT_ATTRS="NeverSeenBefore = true")
    cycles(empty, 3)
    assert [action for action, _ in reasons(empty, began)].count("submit") == 1
    assert empty.wait_for_note("match") == "0 idle jobs match"
    empty.submit("true", "requirements = OpSysMajorVer == 13").wait()


def test_a_pending_allocation_is_cancelled_when_its_jobs_go_but_not_when_the_collector_does(empty):
    empty.configure(**QUICK, IDLE_TIMEOUT="2s")
    with queue_stalled(empty):
        job = empty.submit("true")
        pending = wait_for("an allocation", empty.allocations)
        (schedd,) = empty.ap.programs("^condor_schedd")
        empty.ap.run("condor_off", "-fast", "-collector")
        try:
            empty.wait_for_note("the collector cannot be read")
            cycles(empty, 6)
            # The schedd cannot advertise itself, so the new collector knows nothing.
            empty.ap.kill("STOP", [schedd])
            empty.ap.run("condor_on", "-collector")
            empty.wait_for_note("the schedd ap.testbed.test cannot be read")
            cycles(empty, 6)
        finally:
            empty.ap.kill("CONT", [schedd])
            empty.ap.attempt("condor_on", "-collector")
        assert empty.allocations() == pending
        job.command("condor_rm")
        wait_for("the cancellation", lambda: not empty.allocations())


def test_a_pending_allocation_that_starts_just_before_its_cancellation_takes_no_job(empty):
    empty.configure(**QUICK, IDLE_TIMEOUT="2s")
    marks = empty.login.path("/gpfs/projects/demo")
    late = "cd /gpfs/projects/demo; touch cancelling; while [ -e cancelling ]; do sleep 0.1; done; exec $real $@"
    with wrapper(empty, "scancel", late):
        with queue_stalled(empty):
            first = empty.submit("true")
            (doomed,) = wait_for("an allocation", empty.allocations)
            first.command("condor_rm")
            wait_for("scancel", (marks / "cancelling").exists)
            job = Gated(empty, first=None)
        try:
            wait_for("it to start and end", lambda: doomed not in empty.allocations())
            assert job.job.count(EXECUTE) == 0
        finally:
            (marks / "cancelling").unlink()
    empty.configure()
    job.finish()


def test_the_jobs_of_all_schedds_count_or_of_those_that_are_named(empty):
    second = "/etc/condor/config.d/60-second-schedd.conf"
    empty.ap.run("install", "-d", "-o", "condor", "/var/spool/second")
    empty.ap.write(second, (Path(__file__).parent / "second-schedd.conf").read_text())
    empty.ap.run("condor_reconfig")
    try:
        wait_for("the schedd", lambda: "second@" in empty.ap.run("condor_status", "-schedd"))
        empty.configure(**QUICK)
        with queue_stalled(empty):
            empty.submit("true", "request_cpus = 8")
            description = f'executable = /bin/true\nrequest_cpus = 4\n+DESIRED_Sites = "{SPLIT}"\nqueue 2'
            empty.ap.run("condor_submit", "-name", "second@ap.testbed.test", "-", user="alice", stdin=description)
            empty.wait_for_note("3 idle jobs match, and the nodes")
            assert len(empty.allocations()) == 2
            empty.configure(**QUICK, SCHEDDS="second@ap.testbed.test, typo")
            assert "the schedd typo cannot be read" in empty.wait_for_note("2 idle jobs match")
    finally:
        empty.ap.attempt("condor_rm", "-all", "-name", "second@ap.testbed.test")
        empty.ap.path(second).unlink()
        empty.ap.run("condor_reconfig")
        wait_for("the schedd to end", lambda: len(empty.ap.pids("^condor_schedd")) == 1)


@pytest.mark.both_series(release=True)
def test_node_types_with_gpus_and_with_overcommitted_cores(empty, two_gpus):
    empty.configure(
        NODE_TYPES="cpu, gpu",
        TYPE_CPU_CPUS=10,
        TYPE_CPU_SUBMIT_OPTIONS="--exclude=cn2",
        TYPE_GPU_NODE_GPUS=2,
        TYPE_GPU_START="TARGET.RequestGPUs > 0",
    )
    gpus = [Gated(empty, "request_gpus = 1", then="echo $CUDA_VISIBLE_DEVICES >gpu", first=None) for _ in range(2)]
    assert [job.running() for job in gpus] == ["cn2"] * 2 and len(empty.allocations()) == 1
    wide = Gated(empty, "request_cpus = 10", first=None)
    assert wide.running() == "cn1"
    assert {slot["CondorHooksNodeType"]: slot["TotalSlotCpus"] for slot in empty.slots()} == {"CPU": 10, "GPU": 8}
    for job in (*gpus, wide):
        job.finish()
    assert sorted(job.job.read("gpu") for job in gpus) == sorted(f"{gpu.id}\n" for gpu in two_gpus)


def test_a_new_site_name_applies_to_new_allocations_only(empty):
    old = Gated(empty, first=None)
    old.running()
    empty.configure(SITE_NAME="T2_HOME")
    new = Gated(empty, first=None, site="T2_HOME")
    assert new.running() != old.running()
    assert sorted(slot["GLIDEIN_CMSSite"] for slot in empty.slots()) == ["T2_HOME", SPLIT]
    empty.submit("true").wait()
    old.finish(), new.finish()


@pytest.mark.both_series(release=True)
def test_an_allocation_retires_and_its_replacement_starts_while_it_drains(empty):
    empty.configure(LIFETIME="10m", DRAIN_PERIOD=540 - 40, IDLE_TIMEOUT="5m")
    began = time.time()
    first = Gated(empty, first=None)
    first.running()
    (slot,) = wait_for("the slot", empty.slots)
    assert slot["GLIDEIN_ToDie"] - slot["GLIDEIN_ToRetire"] == 500
    assert began + 530 < slot["GLIDEIN_ToDie"] <= time.time() + 540
    wait_for("the drain", lambda: ("drain", "its DRAIN_PERIOD has begun") in reasons(empty, began))
    second = Gated(empty, first=None)
    assert second.running() != first.running()
    first.finish()
    wait_for("the old allocation to end", lambda: slot["CondorHooksBatchId"] not in empty.allocations())
    second.finish()


@pytest.mark.both_series(release=True)
def test_a_job_starts_only_where_its_declared_run_time_is_left(empty):
    empty.configure(LIFETIME="1h", DRAIN_PERIOD="1m")
    began = time.time()
    short = Gated(empty, "+MaxWallTimeMins = 30", first=None)
    short.running()
    (slot,) = wait_for("the slot", empty.slots)
    assert slot["GLIDEIN_ToDie"] - slot["GLIDEIN_ToRetire"] == 60
    assert began + usable(3600) - 10 < slot["GLIDEIN_ToDie"] <= time.time() + usable(3600)
    empty.configure()
    long = Gated(empty, "+MaxWallTimeMins = 420", first=None)
    assert long.running() != short.running()
    short.finish(), long.finish()


def test_vacuum_ramps_up_when_its_scout_finds_work_and_a_drain_lets_that_finish(empty):
    queued = time.time()
    empty.configure(**QUICK, POLICY="vacuum", SCOUTS=1, SCHEDDS="unreadable", IDLE_TIMEOUT="5m")
    jobs = [Gated(empty, "request_cpus = 8", first=None) for _ in range(3)]
    assert {job.running() for job in jobs[:2]} == {"cn1", "cn2"}
    empty.wait_for_note("the site's MAX_ALLOCATIONS is 2")
    assert reasons(empty, queued) == [("submit", "it is a scout"), ("submit", "the slots' use is 100%")]

    empty.bridge.run("condor-hooks", "drain", "DEMO")
    draining = [(False, "its allocation is draining")] * 2
    wait_for(
        "the slots to refuse jobs",
        lambda: [(slot["CondorHooksReady"], slot["CondorHooksProblem"]) for slot in empty.slots()] == draining,
    )
    for job in jobs[:2]:
        job.finish()
    wait_for("the allocations to end", lambda: not empty.allocations())
    assert not jobs[2].starts


def test_a_budget_shortens_an_allocation_and_then_allows_no_more(empty):
    budget = int(empty.status()["core_hours"]) + 8 * 5 + 1
    empty.configure(**QUICK, BUDGET=budget)
    empty.submit("sleep 600", "request_cpus = 8", jobs=2).wait(EXECUTE)
    empty.wait_for_note(f"the BUDGET of {budget} core-hours a month is committed")
    assert [limit[:2] for limit in empty.login.run("squeue", "-h", "-t", "PD,R", "-o", "%l").split()] == ["5:"]


@pytest.mark.both_series(release=True)
def test_why_follows_a_job_with_a_url_from_a_site_without_a_slot_to_its_node(empty):
    def why(job):
        return empty.bridge.run("condor-hooks", "why", job.id)

    empty.configure(**QUICK, MAX_ALLOCATIONS=1, SLOT_ATTRS="NotSeenYet = true")
    empty.rig["storage"].write("/data/why", "input")
    assert "a LIFETIME of 8 h leaves" in why(empty.submit("true", "+MaxWallTimeMins = 480"))
    with queue_stalled(empty):
        first = Gated(empty, "request_cpus = 8\ntransfer_input_files = scp://storage/data/why", first=None)
        wait_for("an allocation", lambda: "batch queue" in why(first.job))
    assert f"it has the node {first.running()}" in why(first.job)
    second = empty.submit("true")
    full = "too few cores are free; it gets no new allocation, since the site's MAX_ALLOCATIONS is 1"
    wait_for("the claim to show", lambda: full in why(second))
    assert "the slot has no HasMatlab" in why(empty.submit("true", "requirements = TARGET.HasMatlab"))
    first.finish()


def test_a_grant_is_charged_for_what_slurm_really_allocates_and_no_allocation_outlasts_it(empty):
    dates = {"BUDGET_START": "2020-01-01", "BUDGET_END": format_time(time.time() + 7 * 3600)}
    empty.configure(**QUICK, **dates, BUDGET="1,000", BUDGET_SPENT=880, CHARGE_FACTOR=2, NODE_CPUS=4)
    empty.submit("sleep 600", "request_cpus = 4").wait(EXECUTE)
    # Counted with 4 cores, a second allocation would fit.
    empty.submit("sleep 600", "request_cpus = 4", jobs=2)
    empty.wait_for_note("the BUDGET of 1000 core-hours until")
    status = empty.status()
    (allocation,), balance = status["allocations"], status["balance"]
    assert empty.login.run("squeue", "-h", "-t", "PD,R", "-o", "%l").startswith("6:1")
    assert allocation["cores"] == 8 and 880 <= balance["spent"] < 881 and 99 < balance["committed"] < 101
    assert balance["runs_out"] and "core-hours left from 2020-01-01" in empty.bridge.run("condor-hooks", "status")


def test_jobs_that_may_wait_share_an_allocation_until_they_have_waited_too_long(empty):
    empty.configure(**QUICK, MAX_JOB_WAIT="2h")
    with queue_stalled(empty):
        job = empty.submit("true", "request_cpus = 8\n+MaxWallTimeMins = 10", jobs=3)
        empty.wait_for_note("3 idle jobs match, and the nodes that run or are awaited have room, for 2 only within")
        assert len(empty.allocations()) == 1
        assert "MAX_JOB_WAIT is 2 h" in empty.bridge.run("condor-hooks", "why", job.id)
        empty.configure(**QUICK, MAX_JOB_WAIT="1s")
        wait_for("a second allocation", lambda: len(empty.allocations()) == 2)


def test_a_job_that_matches_two_sites_brings_one_allocation_until_the_first_is_paused(empty):
    same = "LOGIN_HOSTS SSH_KEY SSH_KNOWN_HOSTS NODE_CPUS NODE_MEMORY NODE_ARCH MIN_FREE_SPACE MIN_IDLE_TIME"
    knobs = {name: f"$(CONDOR_HOOKS_SITE_DEMO_{name})" for name in [*same.split(), *QUICK]}
    knobs["DIRECTORY"] = "/gpfs/projects/demo/late"
    lines = "".join(f"CONDOR_HOOKS_SITE_LATE_{name} = {value}\n" for name, value in knobs.items())

    def late(*command):
        return empty.bridge.run("condor-hooks", *command, "LATE")

    def allocations():
        return json.loads(late("status", "--json"))[0]["allocations"]

    empty.configure(f"CONDOR_HOOKS_SITES = DEMO, LATE\n{lines}", **QUICK)
    cycles(empty, 3)
    with queue_stalled(empty):
        try:
            job = empty.submit("true", site="LATE, T3_DEMO_HPC")
            wait_for("its note", lambda: "1 more is left to the earlier site DEMO" in late("status"))
            wait_for("an allocation", empty.allocations)
            assert (len(empty.allocations()), allocations()) == (1, [])
            assert "it is left to DEMO" in late("why", job.id)
            empty.bridge.run("condor-hooks", "pause", "DEMO")
            wait_for("an allocation at the later site", allocations)
        finally:
            late("drain")
            wait_for("its end", lambda: not allocations())


def test_a_range_of_lifetimes_fills_a_gap_and_the_slot_knows_when_that_ends(empty):
    empty.configure(**QUICK, BACKFILL_LIFETIME="10m", DRAIN_PERIOD="1m", IDLE_TIMEOUT="5m")
    with blocked_queue(empty, minutes=60):
        empty.submit("true").wait()
        (slot,) = empty.slots()
        ends = int(empty.login.shell(f"SLURM_TIME_FORMAT=%s squeue -hj {slot['CondorHooksBatchId']} -o %e"))
        assert ends - 300 < slot["GLIDEIN_ToDie"] < ends < time.time() + 3600
