"""condor_ssh_to_job, condor_submit -interactive and condor_suspend on a split slot."""

import pytest
from gated import Gated
from probes import HOME
from sessions import at_terminal, check_a_terminal, check_file_copies, ssh, start

from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import ABORTED, EXECUTE, RENDEZVOUS, SPLIT, Cluster

pytestmark = pytest.mark.both_series
SUSPENDED, UNSUSPENDED = 10, 11
ON_CN1 = 'requirements = CondorHooksNode == "cn1"\n'  # which has the oldest Python


def test_a_session_has_the_jobs_folder_variables_and_confinement_and_leaves_its_result_alone(idle):
    job = start(idle, f"{ON_CN1}environment = A=x y")
    look = 'hostname -s; echo "$A"; cat; [ "$PWD" = "$_CONDOR_SCRATCH_DIR" ] && cat /proc/$_CONDOR_JOB_PIDS/comm'
    done = ssh(job, f"{look}; cat {HOME}/.ssh/* {RENDEZVOUS}/*/*/settings 2>&-; echo e >&2; exit 3", stdin="in\n")
    assert (done.stdout, done.stderr, done.returncode) == ("cn1\nx y\nin\njob.sh\n", "e\n", 3)
    check_a_terminal(job)
    check_file_copies(job)
    assert ssh(job, "echo in", user="bob").stdout == ""
    assert ssh(job, "touch go; while kill -0 $_CONDOR_JOB_PIDS; do sleep 0.1; done; echo x >late").returncode == 0
    job.wait()
    assert {path.name for path in job.folder.iterdir()} == {"job.sh", "out", "err", "ready", "go", "late"}
    assert job.history()[0]["ExitCode"] == 0
    assert [slot["HasSshd"] for slot in idle.slots()] == [True, True]


def test_nothing_of_the_job_or_the_client_runs_on_the_bridge_and_no_port_is_forwarded(idle):
    mark = "/tmp/ran-here"
    files = dict.fromkeys(("early", ".bashrc", ".ssh/rc", "sshd.sh", "sed", "mktemp"), f"#!/bin/sh\n: >{mark}\n")
    variables = f"BASH_ENV=early ENV=early PATH=.:/usr/bin LD_DEBUG=files LD_DEBUG_OUTPUT={mark}"
    inputs = ", ".join(name.partition("/")[0] for name in files)
    job = start(idle, f'environment = "{variables}"\ntransfer_input_files = {inputs}', files=files)
    options = ["-keygen-options", f"-f {mark}", "-shells", "/bin/dash", "-ssh", "ssh -oSetEnv=LD_DEBUG=files"]
    assert ssh(job, "echo $BASH_ENV; ls /tmp/ran-here", options=options).stdout == f"early\n{mark}\n"
    assert [*idle.bridge.path("/tmp").glob("ran-here*")] == []
    assert "administratively prohibited" in ssh(job, options=["-ssh", "ssh -W localhost:9618"]).stderr
    listen = ["-ssh", "ssh -oExitOnForwardFailure=yes -R 7777:localhost:9618"]
    assert "forwarding failed" in ssh(job, "true", options=listen).stderr
    with at_terminal(idle.ap, "condor_ssh_to_job", job.id) as terminal:
        terminal.expect("Welcome")
        job.command("condor_rm")
        job.wait(ABORTED)
        terminal.process.wait(60)
    wait_for("the session's programs to end", lambda: not idle.bridge.pids("sshd.*: job|session.py"))


def test_an_interactive_job_lasts_as_long_as_its_shell_and_returns_what_was_made_there(idle):
    iwd = idle.prepare({"data": "data\n"})
    commands = f'+DESIRED_Sites = "{SPLIT}"\ntransfer_input_files = data\nlog = {iwd}.log\nqueue\n'
    idle.ap.write(f"{iwd}/submit", commands)
    with at_terminal(idle.ap, "env", "-C", iwd, "condor_submit", "-interactive", "submit") as terminal:
        job = Cluster(idle.ap, "alice", terminal.expect(r"cluster \d+\.").split()[-1][:-1], iwd)
        terminal.expect(r"Welcome(?s:.*)\$ ")
        idle.configure()  # which restarts the bridge daemon
        terminal.type("tr a-z A-Z <data >made; hostname -s; exit\r")
        terminal.expect(r"cn[12]\r\n")
        assert terminal.process.wait(60) == 0
    job.wait()
    assert job.read("made") == "DATA\n"


def test_a_site_can_turn_sessions_off(site):
    site.configure(SSH_TO_JOB=False)
    wait_for("slots without sshd", lambda: not any(slot["HasSshd"] for slot in site.slots()))
    interactive, job = site.submit("true", "+InteractiveJob = true\npriority = 1"), Gated(site)
    job.running()
    wait_for("the starter's refusal", lambda: "ENABLE_SSH_TO_JOB" in ssh(job.job, "true").stderr)
    assert interactive.count(EXECUTE) == 0


def test_a_suspended_job_stands_still_until_it_is_continued(idle):
    job = Gated(idle, before="setsid sleep 7004 &")

    def states():
        return {
            line[0] for line in idle.rig["cn1"].shell("ps -o stat= -p $(pgrep -d, -f '^sleep 7004|/job.sh$')").split()
        }

    job.running()
    job.job.command("condor_suspend")
    job.job.wait(SUSPENDED)
    assert states() == {"T"} and job.job.events(SUSPENDED)[0]["NumberOfPIDs"] >= 2
    job.open()
    wait_for("the queue to show it", lambda: job.job.queued()[0]["JobStatus"] == 7)
    job.job.command("condor_continue")
    job.finish()
    assert (job.job.count(UNSUSPENDED), job.job.history()[0]["TotalSuspensions"]) == (1, 1)
