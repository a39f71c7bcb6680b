"""The test stands in for the starter, as the guard's parent."""

import signal
import subprocess
import sys

import pytest

from condor_hooks.node import guard


def start(tmp_path, *argv, **options):
    (tmp_path / "ad").write_text('GlobalJobId = "ap#1.0#0"\n')
    command = [sys.executable, "-IS", guard.__file__, tmp_path, *argv]
    environment = {"_CONDOR_JOB_AD": str(tmp_path / "ad"), "A": "é"}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize(
    ("script", "status"), [("exit 0", 0), ("exit 143", 143), ("kill -PIPE $$", -13), ("kill -KILL $$", -9)]
)
def test_a_job_ends_as_it_would_without_the_guard_and_is_noted(tmp_path, script, status):
    with start(tmp_path, "/bin/sh", "-c", script) as process:
        assert process.wait() == status
    (note,) = tmp_path.glob("[0-9]*")
    assert note.read_text().split()[::2] == [str(status), "ap#1.0#0"]


def test_the_job_has_its_own_environment_and_no_more(tmp_path):
    with start(tmp_path, "/usr/bin/env") as process:
        assert process.stdout.read() == f"_CONDOR_JOB_AD={tmp_path}/ad\nA=é\n"


def test_a_program_that_cannot_start_says_why(tmp_path):
    with start(tmp_path, "/no/such/program", stderr=subprocess.STDOUT) as process:
        assert (process.wait(), "No such file" in process.stdout.read()) == (127, True)


def test_the_starters_signal_reaches_the_job(tmp_path):
    with start(tmp_path, "/bin/sh", "-c", "trap 'exit 5' USR1; echo; while :; do /bin/sleep 0.1; done") as process:
        process.stdout.readline()
        process.send_signal(signal.SIGUSR1)
        assert process.wait() == 5
    assert not list(tmp_path.glob("[0-9]*"))


def test_after_anothers_sigterm_the_guard_outlives_the_job_until_the_starter_evicts_it(tmp_path):
    with start(tmp_path, "/bin/sh", "-c", "kill $PPID") as process:
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(2)
        process.terminate()
        assert process.wait() == 0
    assert not list(tmp_path.glob("[0-9]*"))
