"""The test stands in for the starter, as the wrapper's parent."""

import os
import signal
import subprocess
import sys

import pytest

from condor_hooks.agent.connected import job_wrapper
from condor_hooks.agent.connected.job_tracker import JobTracker


def start(tmp_path, *argv, **options):
    (tmp_path / "ad").write_text('GlobalJobId = "ap#1.0#0"\nOWNER = "alice"\nEnvironment = "SECRET=1"\nCpus = 3\n')
    command = [sys.executable, "-IS", job_wrapper.__file__, tmp_path, *argv]
    environment = {"_CONDOR_JOB_AD": str(tmp_path / "ad"), "_CONDOR_MACHINE_AD": str(tmp_path / "ad"), "A": "é"}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, **options)


def noted(tmp_path):
    """The endings that count for the node's health, and the one job's record."""
    tracker = JobTracker(str(tmp_path), float)
    endings = tracker.measure()
    (job,) = tracker.to_report().values()
    return endings, job


def is_noted_as_evicted(tmp_path):
    endings, job = noted(tmp_path)
    return (endings, job.outcome.reason) == ([], "its starter has evicted it")


@pytest.mark.parametrize(
    ("script", "status"), [("exit 0", 0), ("exit 143", 143), ("kill -PIPE $$", -13), ("kill -KILL $$", -9)]
)
def test_a_job_ends_as_it_would_without_the_wrapper_and_is_noted(tmp_path, script, status):
    with start(tmp_path, "/bin/sh", "-c", script) as process:
        assert process.wait() == status
    (ending,), job = noted(tmp_path)
    assert (ending.job, *ending.outcome[:2]) == ("ap#1.0#0", "signalled" if status < 0 else "exited", abs(status))
    assert (job.identity, job.cpus, job.outcome) == ({"Owner": "alice"}, 3, ending.outcome)
    assert not list(tmp_path.glob("[0-9]*"))


def test_a_running_job_is_measured_and_keeps_its_figures_if_its_wrapper_is_killed(tmp_path):
    burn = "import time\nwhile time.process_time() < 0.1: pass\nprint(flush=True); input()"
    tracker = JobTracker(str(tmp_path), float)
    with start(
        tmp_path, sys.executable, "-IS", "-c", burn, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        process.stdout.readline()
        assert tracker.read_notes() == tracker.measure() == []
        (running,) = tracker.to_report().values()
        process.kill()
    assert running.outcome is None and running.seconds >= running.usage.user_cpu + running.usage.system_cpu > 0.05
    assert tracker.measure() == []
    ((number, killed),) = tracker.to_report().items()
    assert (killed.outcome.reason, killed._replace(outcome=None)) == ("it was killed", running)
    tracker.forget([number])
    assert tracker.to_report() == {}


def test_notes_that_a_job_has_spoilt_are_dropped(tmp_path):
    (tmp_path / "100000001.began").write_bytes(b"\xff nonsense")
    (tmp_path / "100000002.ended").write_text("0 1 1 1 1")
    os.mkfifo(tmp_path / "100000003.began")
    tracker = JobTracker(str(tmp_path), float)
    assert (tracker.measure(), tracker.to_report(), os.listdir(tmp_path)) == ([], {}, [])


def test_the_job_has_its_own_environment_and_no_more(tmp_path):
    with start(tmp_path, "/usr/bin/env") as process:
        assert process.stdout.read() == f"_CONDOR_JOB_AD={tmp_path}/ad\n_CONDOR_MACHINE_AD={tmp_path}/ad\nA=é\n"


def test_a_program_that_cannot_start_says_why(tmp_path):
    with start(tmp_path, "/no/such/program", stderr=subprocess.STDOUT) as process:
        assert (process.wait(), "No such file" in process.stdout.read()) == (127, True)


def test_the_starters_signal_reaches_the_job(tmp_path):
    with start(tmp_path, "/bin/sh", "-c", "trap 'exit 5' USR1; echo; while :; do /bin/sleep 0.1; done") as process:
        process.stdout.readline()
        process.send_signal(signal.SIGUSR1)
        assert process.wait() == 5
    assert is_noted_as_evicted(tmp_path)


def test_after_anothers_sigterm_the_wrapper_outlives_the_job_until_the_starter_evicts_it(tmp_path):
    with start(tmp_path, "/bin/sh", "-c", "kill $PPID") as process:
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(2)
        process.terminate()
        assert process.wait() == 0
    assert is_noted_as_evicted(tmp_path)
