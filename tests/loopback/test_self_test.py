"""A node runs a trial job before any user's, and one that fails it takes none."""

import pytest
from jobs import EXECUTE
from processes import wait_for, write_program

ON_DEMAND = {"POLICY": "demand", "ALLOCATIONS": 0}
FAULTS = {
    "prologue": ({"PROLOGUE": "echo no such module >&2; false"}, "The site's prologue failed: no such module"),
    "image": ({"DEFAULT_IMAGE": "/a.sif", "CONTAINER_RUNTIME": "/bin/false"}, "Cannot start a container from /a.sif"),
    "named image": ({"IMAGES": "el8 = /b.sif", "CONTAINER_RUNTIME": "/bin/false"}, "IMAGES names /b.sif. Cannot start"),
    "starter": ({"NODE_STARTER": "/gone/condor_starter"}, "Cannot start /gone/condor_starter"),
    "script": ({"SELF_TEST": "echo no GPFS; exit 3"}, "The site's SELF_TEST exited 3: no GPFS"),
    "hanging script": ({"SELF_TEST": "sleep 987654", "SELF_TEST_TIMEOUT": 1}, "not finish within SELF_TEST_TIMEOUT"),
    "hanging prologue": ({"PROLOGUE": "sleep 987654", "SELF_TEST_TIMEOUT": 1}, "not finish within SELF_TEST_TIMEOUT"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_node_that_fails_takes_no_job_says_why_and_is_given_back(bridge, fault):
    (knobs, reason), job = FAULTS[fault], bridge.submit("true")
    bridge.start(**ON_DEMAND, **knobs, MAX_FAILURES=1)
    bridge.wait_for_problem(reason, "cn1")
    assert "cn1 failed its self-test" in wait_for(lambda: bridge.status()["alarms"].get("allocations:DEFAULT"), "alarm")
    wait_for(lambda: not bridge.leftovers(), "the allocation to go")
    status = bridge.status()
    assert reason in status["reason"] and "`condor-hooks resume DEMO`" in status["reason"]
    assert not job.events and not bridge.remote_pids("sleep 987654")
    assert [decision["action"] for decision in bridge.decisions()].count("submit") == 1


def test_the_sites_script_runs_as_a_job_does_and_before_any(bridge):
    gate, script = bridge.folder / "jobs" / "gate", bridge.folder / "log" / "hidden.sh"
    seen = f'echo "$TOOL,$1,$CONDOR_HOOKS_SELF_TEST,$(ls {bridge.rendezvous} 2>/dev/null)" >>{gate}.seen'
    script.write_text(f"#!/bin/sh\n{seen}\nuntil [ -e {gate} ]; do sleep 0.1; done\n")
    job = bridge.submit("echo ${CONDOR_HOOKS_SELF_TEST-unset}")
    bridge.start(**ON_DEMAND, SELF_TEST=f"{script} deep", PROLOGUE="export TOOL=loaded", IDLE_TIMEOUT="8s")
    bridge.wait_for_problem("the node is testing itself")
    bridge.outlast(9)  # That is no idleness.
    assert not job.count(EXECUTE) and [decision["action"] for decision in bridge.decisions()] == ["submit"]
    gate.touch()
    assert job.wait().read() == "unset\n"
    assert gate.with_suffix(".seen").read_text() == "loaded,deep,1,\n"


def test_a_script_that_jobs_can_see_runs_beside_its_other_files(bridge):
    script = bridge.folder / "jobs" / "test.sh"
    write_program(script, '#!/bin/sh\n. "${0%/*}/library.sh"\n')
    script.with_name("library.sh").write_text("true\n")
    assert "failed its self-test" not in bridge.start(SELF_TEST=script).log()


def test_a_failure_that_passes_costs_no_allocation(bridge):
    flag = bridge.folder / "jobs" / "tried"
    job = bridge.submit("true")
    bridge.start(SELF_TEST=f"[ -e {flag} ] || {{ touch {flag}; false; }}", MAX_FAILURES=1, HEARTBEAT_INTERVAL="5s")
    job.wait()
    assert "cn1 failed its self-test" in bridge.log() and bridge.log().count(" has 4 cores") == 1
    wait_for(lambda: not bridge.status()["alarms"], "the alarms to end")


def test_a_changed_prologue_is_tried_before_a_job_meets_it_and_running_jobs_go_on(bridge):
    runs = bridge.folder / "jobs" / "runs"
    running = bridge.start(SELF_TEST=f"echo run >>{runs}").gated()
    running.running()
    bridge.restart_daemon()
    bridge.submit("true").wait()
    assert runs.read_text() == "run\n"

    bridge.configure(PROLOGUE="modle load gcc")
    bridge.wait_for_problem("modle: command not found")
    assert "modle" in wait_for(lambda: bridge.status()["alarms"].get("self_test:DEFAULT"), "the alarm")
    allocations, waiting = bridge.allocations(), bridge.submit("echo $TOOL")
    running.finish()
    bridge.outlast(4)  # A node that has had no job would be given up by now.
    bridge.configure(PROLOGUE="export TOOL=gcc")
    assert waiting.wait().read() == "gcc\n" and bridge.allocations() == allocations


def test_a_node_is_not_blamed_while_a_service_that_its_prologue_needs_is_missing(bridge):
    tree = bridge.folder / "jobs" / "tree"
    bridge.start(nodes=0, CVMFS_TREE=tree, PROLOGUE=". /cvmfs/setup", MAX_FAILURES=1)
    bridge.wait_for_problem("the service cvmfs does not work there")
    bridge.outlast(4)
    tree.mkdir()
    (tree / "setup").write_text("export TOOL=cvmfs\n")
    assert bridge.submit("echo $TOOL").wait().read() == "cvmfs\n"
    assert "failed its self-test" not in bridge.log() and bridge.log().count(" has 4 cores") == 1
