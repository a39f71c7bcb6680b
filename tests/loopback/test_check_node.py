"""`condor-hooks check --node`, and what plain `check` tries of the nodes' software, with no daemon or beside one."""

import contextlib
import json
import os
import signal
import subprocess

import processes
import pytest
from processes import wait_for

from condor_hooks.bridge.trial_allocations import TrialAllocation
from condor_hooks.common import codec

SITE = "CONDOR_HOOKS_SITE_DEMO_"
HANGING = {"SELF_TEST": "sleep 987653"}


def failures(lines):
    return [line.removeprefix("FAIL ") for line in lines if line.startswith("FAIL")]


def leftovers(bridge):
    files = [*(bridge.folder / "shared").glob("*.check*"), *bridge.scratch.glob("*/*"), *bridge.state.glob("links/ch*")]
    return [*files, *bridge.remote_pids("agent.pyz|allocation.sh|sleep 987653")]


@contextlib.contextmanager
def running_check(bridge, **knobs):
    bridge.write_knobs(**knobs)
    # A shell has its background commands ignore SIGINT.
    argv = ["env", "--default-signal=INT", *bridge.argv("check", "--node")]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(argv, env=bridge.environment, start_new_session=True, **pipes) as command:
        wait_for(lambda: bridge.remote_pids("^sleep 987653"), "the self-test")
        yield command


def test_a_node_reports_before_any_daemon_has_run_and_the_first_daemon_charges_it(bridge):
    lines = bridge.check("--node", PROLOGUE="export TOOL=gcc", SELF_TEST='test "$TOOL" = gcc', NODE_CPUS=4000)
    subjects = [line.split()[1] for line in lines if line.split()[2:3] == ["cn1:"]]
    assert (
        " ".join(subjects) == "system python cores memory GPUs directory scratch confinement prologue image self-test"
    )
    assert not failures(lines) and not leftovers(bridge)
    assert f"{SITE}NODE_CPUS = {len(os.sched_getaffinity(0))}" in lines
    bridge.start(ALLOCATIONS=0).wait_for_log("of a check is charged")
    wait_for(
        lambda: not [*bridge.state.glob("checks/*.record"), *bridge.state.glob("checks/*.lock")], "its files to go"
    )
    assert json.loads(bridge.run("usage", "--json"))


def test_each_step_that_fails_is_named_and_hides_no_other(bridge):
    knobs = {"PROLOGUE": "echo no module on `hostname` >&2; false", "NODE_STARTER": "/bin/false", "SELF_TEST": "exit 3"}
    knobs |= {"IMAGES": f"el8 = {bridge.folder}/jobs", "CONTAINER_RUNTIME": "/bin/false"}
    found = failures(bridge.check("--node", **knobs, NODE_GPUS=1))
    assert [line.split()[0] for line in found] == ["GPUs", "prologue", "starter", "self-test", "images"], found
    assert "no module on" in found[1] and f"Correct {SITE}PROLOGUE" in found[1] and "exited 3" in found[3]
    assert not leftovers(bridge)


@pytest.mark.parametrize(
    ("knob", "value", "subject"), [("PYTHON", "/gone/python3", "python"), ("SCRATCH", "/proc/$USER", "scratch")]
)
def test_an_agent_that_cannot_start_is_explained_from_its_log(bridge, knob, value, subject):
    (failure,) = failures(bridge.check("--node", **{knob: value}))
    assert failure.startswith(f"{subject} a node has not reported") and f"Correct {SITE}{knob}" in failure
    assert not leftovers(bridge)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_an_interrupted_check_leaves_nothing(bridge, number):
    with running_check(bridge, **HANGING) as command:
        os.killpg(command.pid, number)
        command.communicate(timeout=60)
    assert command.returncode and (number == signal.SIGKILL or not leftovers(bridge))
    wait_for(lambda: not leftovers(bridge), "the allocation and its files to go")


def test_the_next_daemon_closes_the_link_of_a_killed_check_and_charges_a_job_that_no_listing_has_shown(bridge):
    def links():
        return processes.matching(processes.marked(bridge.folder), "^ssh -M .*links/check")

    with running_check(bridge, **HANGING) as command:
        pids = processes.matching(processes.with_descendants([command.pid]), "condor_hooks check --node")
        for number in (signal.SIGSTOP, signal.SIGKILL):
            processes.send(pids, number)
    (path,) = bridge.state.glob("checks/*.record")
    record = codec.read(TrialAllocation, path)
    codec.write(path, record._replace(allocation=record.allocation._replace(started=0.0)))
    bridge.kill_node()
    wait_for(lambda: not bridge.allocations(), "the job's end")
    assert links()
    bridge.start(ALLOCATIONS=0).wait_for_log("of a check is charged")
    wait_for(lambda: not links(), "the link's end")


@pytest.mark.parametrize("successor", ["daemon", "check"])
def test_what_remains_when_all_its_processes_are_killed_is_ended_by_the_next(bridge, successor):
    with running_check(bridge, **HANGING) as command:
        pids = processes.with_descendants([command.pid])
        for number in (signal.SIGSTOP, signal.SIGKILL):
            processes.send(pids, number)
    assert bridge.allocations()
    if successor == "daemon":
        bridge.start(ALLOCATIONS=0).wait_for_log("of a check is charged")
    else:
        bridge.check()
    wait_for(lambda: not leftovers(bridge), "the allocation and its files to go")


def test_a_check_ends_at_its_timeout_and_has_no_allocation_beyond_the_budget(bridge):
    assert "the --timeout of 5 s is over" in failures(bridge.check("--node", "--timeout=5", **HANGING))[-1]
    assert not leftovers(bridge)
    grant = {"BUDGET": 100, "BUDGET_SPENT": 100, "BUDGET_START": "2020-01-01", "BUDGET_END": "2099-01-01"}
    assert "no node is tried, as the BUDGET of 100 core-hours" in failures(bridge.check("--node", **grant))[-1]
    assert "has no node type 'gpu'" in bridge.attempt("check", "--node", "--type=gpu").stderr
    assert "no node of the type DEFAULT is tried" in " ".join(bridge.check("--node", DIRECTORY="/proc/none"))


def test_every_knob_that_names_something_missing_is_named(bridge):
    gone, plain = bridge.folder / "gone", bridge.folder / "condor_config"
    knobs = dict.fromkeys(["DEFAULT_IMAGE", "BINDS", "GPU_COMPAT_DIRS", "GPU_BENCHMARK", "SELF_TEST", "LAUNCHER"], gone)
    knobs |= {
        "CONTAINER_RUNTIME": plain,
        "IMAGES": f"el8 = {gone}.sif, el9 = default",
        "NODE_STARTER": bridge.folder,
        "CVMFS_TREE": plain,
        "SCRATCH": plain / "below",
    }
    knobs |= {
        "GPU_RUNTIME_PROBES": f"12.4={gone}",
        "SOFTWARE_DIRECTORY": plain / "below",
        "QUOTA_COMMAND": "mmlsquota -Y",
    }
    found = failures(bridge.check(**knobs, NODE_GPUS=1))
    assert [knob for knob in knobs if sum(SITE + knob in failure for failure in found) != 1] == [], found
    assert len(found) == len(knobs)
    for knob in ("SSH_KEY", "TOTP_SECRET", "SIGNING_KEY", "STORAGE_KEY", "QUERY_TOKEN_DIRECTORY"):
        assert "that exists, but there is no such f" in failures(bridge.check("--knobs", **{knob: gone}))[0]
        del bridge.knobs[knob]


def test_a_prologue_is_tried_on_the_login_host_only_where_that_is_harmless_and_tells_something(bridge):
    def verdict(prologue):
        (line,) = [line for line in bridge.check(PROLOGUE=prologue) if line.split()[1:2] == ["prologue"]]
        return line

    kept = bridge.folder / "jobs" / "kept"
    kept.touch()
    assert verdict("if true; then").startswith(f"FAIL prologue {SITE}PROLOGUE: line 2: syntax error")
    assert verdict("sleep 987653 &\ntouch file").startswith("ok") and not leftovers(bridge)
    assert verdict(f"rm $SLURM_TMPDIR{kept}").startswith("ok") and kept.exists()
    only_in_jobs = f"[ ! -e {bridge.folder}/state ] || modle load gcc"
    assert "modle: command not found" in verdict(only_in_jobs) and verdict(only_in_jobs).startswith("FAIL")
    assert not failures(bridge.check("--node"))
    assert verdict(only_in_jobs).startswith("warn")
