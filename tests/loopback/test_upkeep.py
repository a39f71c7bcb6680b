"""Shutting the bridge daemon down, changing it and removing it, while it has jobs or allocations."""

import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import processes
import pytest
from jobs import EVICTED, EXECUTE
from processes import wait_for


def test_a_peaceful_shutdown_sees_jobs_and_their_transfers_through_and_starts_nothing(bridge):
    bridge.environment["CONDOR_INHERIT"] = str(os.getpid())
    (bridge.folder / "master_says").write_text(f'MASTER_PID = {os.getpid()}\nCONDOR_HOOKS_BRIDGE = "Shutdown,Drain"\n')
    bridge.start(POLICY="demand", **bridge.storage_knobs)
    job = bridge.gated("echo kept >x", TransferOutput="x", TransferOutputRemaps=f"x = {bridge.storage_url}/x")
    job.running()
    allocations = bridge.allocations()
    bridge.daemon.terminate()
    bridge.wait_for_problem("shutting down peacefully")
    late = [bridge.submit("true", RequestCpus=cpus) for cpus in (1, 4, 4)]
    bridge.wait_for_note("shutting down peacefully")
    bridge.outlast(4)
    assert "shutting down peacefully" in bridge.status()["reason"] and bridge.allocations() == allocations
    job.finish()
    assert (bridge.storage / "x").read_text() == "kept\n"
    assert bridge.daemon.wait(60) == 0 and not any(job.count(EXECUTE) for job in late)
    bridge.start(nodes=0)
    for job in late:
        job.wait()


def test_a_job_whose_hook_is_killed_is_told_so(bridge):
    def steps():
        return processes.matching(processes.marked(bridge.folder), r"-IS \S+/step\.py")

    job = bridge.start().gated()
    job.running()
    wait_for(lambda: "ChirpCondorHooksPhase" in job.chirps and not steps(), "the hook to sleep")
    with bridge.frozen_daemon():  # so that the step lasts
        (job.starter.node.folder / f"hooks/{job.starter.uid}/bell").write_text("wake\n")
        processes.send(wait_for(steps, "a step"), signal.SIGKILL)
    job.wait(EVICTED)
    job.running(2)
    job.finish(starts=2)
    assert "hook on the bridge was killed" in job.vacate_reason


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        ({"BATCH_SYSTEM": "pbs"}, "CONDOR_HOOKS_SITE_DEMO_BATCH_SYSTEM must stay 'local'"),
        ({"DIRECTORY": "/elsewhere"}, "CONDOR_HOOKS_SITE_DEMO_DIRECTORY must stay"),
        ({"COLLECTOR": "far.example.org"}, "CONDOR_HOOKS_SITE_DEMO_COLLECTOR must stay ''"),
        ({"CONDOR_HOOKS_BRIDGE_NAME": "other"}, "CONDOR_HOOKS_BRIDGE_NAME must stay 'bridge'"),
        ({"CONDOR_HOOKS_JOB_UIDS": "1800000000-1800000999"}, "CONDOR_HOOKS_JOB_UIDS must stay"),
    ],
)
def test_a_change_that_would_abandon_allocations_or_jobs_is_refused(bridge, change, refusal):
    job = bridge.start().gated()
    job.running()
    bridge.outlast(0.5)
    bridge.write_knobs(**change)
    bridge.daemon.send_signal(signal.SIGHUP)
    bridge.wait_for_log(refusal)
    job.finish()
    assert bridge.log().count("Configuration read") == 1


def test_such_a_change_is_taken_once_the_site_has_drained(bridge):
    bridge.start().write_knobs(CONDOR_HOOKS_BRIDGE_NAME="other")
    bridge.outlast(0.5)
    bridge.daemon.send_signal(signal.SIGHUP)
    bridge.wait_for_log("run `condor-hooks drain DEMO`")
    bridge.run("drain", "DEMO")
    wait_for(lambda: not bridge.status()["allocations"], "the site to drain")
    bridge.outlast(0.5)
    bridge.configure()
    assert bridge.status()["bridge"] == "other"


def test_shorter_heartbeats_do_not_cost_the_nodes_that_keep_the_old_ones(bridge):
    job = bridge.start(HEARTBEAT_INTERVAL="4s").gated()
    job.running()
    bridge.configure(HEARTBEAT_INTERVAL="0.5s", HEARTBEAT_TIMEOUT="1.5s")
    bridge.outlast(5)
    job.finish()


@pytest.fixture
def uninstall(bridge):
    """Tries to uninstall the role, and returns the refusal."""
    places = ["--prefix", bridge.folder / "prefix", "--config-dir", bridge.folder / "config.d"]
    bridge.run("install", *places, "bridge")

    def attempt(*options):
        done = bridge.attempt("uninstall", *places, *options, "bridge")
        assert (bridge.folder / "config.d/50-condor-hooks-bridge.conf").exists() == bool(done.returncode)
        return done.stderr

    return attempt


def test_uninstall_refuses_until_the_allocations_have_ended(bridge, uninstall):
    (slot,) = bridge.start().slots()
    advice = f"(batch job {slot['batch_id']}). Run `condor-hooks drain DEMO`"
    assert advice in uninstall() and advice in uninstall("--dry-run")
    bridge.run("drain", "DEMO")
    wait_for(lambda: not bridge.status()["allocations"], "the site to drain")
    assert uninstall() == ""


def test_the_rpms_scripts_refuse_a_removal_while_there_are_allocations_but_no_upgrade(bridge, uninstall):
    spec = (Path(__file__).parents[2] / "packaging/condor-hooks.spec").read_text()
    spec = spec.replace("%{_bindir}/condor-hooks", shlex.join(bridge.argv()))
    spec = spec.replace("%{config_dir}", f"{bridge.folder}/config.d --prefix {bridge.folder}/prefix")
    scripts = re.findall(r"(?m)^%preun.*\n(.+)", spec)

    def statuses(copies_left):
        return [subprocess.call(["sh", "-c", script, "-", copies_left], env=bridge.environment) for script in scripts]

    bridge.write_knobs()
    assert statuses("0") == [0, 0]
    bridge.start()
    assert (statuses("0"), statuses("1")) == ([1, 1], [0, 0])


def test_uninstall_refuses_whatever_has_become_of_the_daemon_unless_it_is_forced(bridge, uninstall):
    bridge.start().cycles(1)
    bridge.kill_daemon()
    bridge.write_knobs(CONDOR_HOOKS_SITES="", LEASE="wrong")
    assert "still has allocations: at DEMO" in uninstall()
    for path in bridge.state.glob("state.sqlite*"):
        path.unlink()
    assert "still has allocations: at DEMO" in uninstall()
    (bridge.state / "state.sqlite").write_text("damaged" * 100)
    assert "cannot tell whether the bridge has allocations" in uninstall()
    assert uninstall("--force") == ""
