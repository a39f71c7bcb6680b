"""A job's wrapper, its claim and the agent's tracker. The test stands in for the starter and for its wrapper."""

import os
import shutil
import signal
import subprocess
import sys
import time
from unittest.mock import Mock

import classad2
import pytest

from condor_hooks.agent import processes
from condor_hooks.agent.connected import job_wrapper, startd
from condor_hooks.agent.connected.claim import Claim, note_failure
from condor_hooks.agent.connected.job_tracker import JobTracker
from condor_hooks.agent.connected.setup import Setup
from condor_hooks.agent.connected.starter_folder import StarterFolder, open_fifo, read_waiting
from condor_hooks.agent.isolation.view import is_within
from condor_hooks.agent.limits.scratch import ScratchWatcher
from condor_hooks.agent.pipe import readable
from condor_hooks.common import codec
from condor_hooks.protocol.messages import ConnectedJob

SETTINGS = Setup([], [], "", {}, 1000, True, True, 0.05, "none", hook_keyword="CONNECTED")
MACHINE = 'Name = "slot1_2@node"\nCpus = 3\nTotalCpus = 8.0\nMemory = 100\nDisk = 1024\n'
JOB = 'GlobalJobId = "ap#1.0#0"\nOWNER = "alice"\nEnvironment = "SECRET=1"\nRequestDisk = 1024\n'


class Node:
    def __init__(self, path):
        self.path = path
        for name in ("notes", "bin"):
            (path / name).mkdir()
        shutil.copy(job_wrapper.__file__, path / "bin")
        self.holds, self.tracker = open_fifo(str(path / "holds")), JobTracker(str(path / "notes"), float)
        self.endings = []

    def start(self, *argv, settings=SETTINGS, job=JOB, **options):
        self.folder = StarterFolder(str(self.path), settings, str(self.path / "dir_1"))
        self.writable = self.path / "dir_1/starter"
        (self.writable / "machine.ad").write_text(MACHINE)
        (self.writable / "job.ad").write_text(job)
        own = {process.pid for process in processes.ProcessTable().descendants(os.getpid())}
        self.claim = Claim(str(self.path), settings, self.folder, os.sched_getaffinity(0), own, [os.getpid()])
        command = [sys.executable, "-IS", job_wrapper.__file__, self.folder.path, *argv]
        options.update(env={"A": "é"}, cwd=self.writable, stdout=subprocess.PIPE, text=True)
        return subprocess.Popen(command, **options)

    def follow(self, until):
        deadline = time.monotonic() + 60
        while not until():
            assert time.monotonic() < deadline
            readable([self.folder.events], 0.02)
            self.endings += self.tracker.measure()
            self.claim.follow(self.folder.read_events())

    def wait(self, process):
        """The wrapper's exit status and the job's record."""
        self.follow(lambda: process.poll() is not None)
        self.claim.close(self.folder.read_events())
        self.endings += self.tracker.measure()
        (job,) = self.tracker.to_report().values()
        return process.returncode, job

    def hold(self):
        """What the startd is told."""
        self.follow(lambda: readable([self.holds], 0))
        constraint, hold, tag = read_waiting(self.holds).decode().splitlines()
        assert (constraint, tag) == ('SlotMergeConstraint = TARGET.Name == "slot1_2@node"', "- slot1_2")
        return classad2.parseOne(hold)["CondorHooksHold"]


@pytest.fixture
def node(tmp_path):
    watcher = ScratchWatcher(str(tmp_path), attachable=True)
    yield Node(tmp_path)
    watcher.pipe.close()
    os.waitpid(watcher.pid, 0)


@pytest.mark.parametrize(
    ("script", "status"), [("exit 0", 0), ("exit 127", 127), ("kill -PIPE $$", -13), ("kill -KILL $$", -9)]
)
def test_a_job_ends_as_it_would_without_the_wrapper_and_is_noted(node, script, status):
    with node.start("/bin/sh", "-c", f"echo 'Owner = \"bob\"' >job.ad; {script}") as process:
        code, job = node.wait(process)
    (ending,) = node.endings
    assert (code, ending.job) == (status, "ap#1.0#0")
    assert ending.outcome[:2] == ("signalled" if status < 0 else "exited", abs(status))
    assert (job.identity, job.cpus, job.outcome) == ({"Owner": "alice"}, 3, ending.outcome)
    assert not os.listdir(node.path / "notes") and not read_waiting(node.holds)


@pytest.mark.parametrize(
    ("line", "kind", "reason"),
    [
        ("DoUpload: (Condor error code 12, subcode 2) no file", "hold", "The transfer of the output failed: no file"),
        ("Failed to transfer files: no such URL", "hold", "The transfer of the input failed: no such URL"),
        ("DoUpload: STARTER failed to send file(s), and will try again", "exited", ""),
        ("DoUpload: (Condor error code 12, subcode -1000) the node is at fault", "exited", ""),
    ],
)
def test_a_transfer_that_holds_the_job_is_its_outcome_and_no_fault_of_the_node(node, line, kind, reason):
    with node.start("/bin/true") as process:
        (node.writable / "StarterLog.slot1_2").write_text(f"12/29/26 12:00:00 (pid:7) {line}\nAll jobs have exited\n")
        node.claim.hasten_vacating()
        assert (node.claim.evict_at < time.monotonic() + 10) == (kind == "hold")
        _, job = node.wait(process)
    assert (job.outcome.kind, job.outcome.reason, bool(job.outcome.service)) == (kind, reason, kind == "hold")


def test_a_running_job_is_measured_and_keeps_its_figures_if_its_starters_wrapper_is_killed(tmp_path):
    burn = "import time\nwhile time.process_time() < 0.1: pass\nprint(flush=True); input()"
    tracker, began = JobTracker(str(tmp_path), float), time.monotonic()
    command = ["/bin/sh", "-c", '"$@"; exit', "-", sys.executable, "-IS", "-c", burn]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        codec.write(tmp_path / f"1{process.pid:07}.began", ConnectedJob("ap#1.0#0", {}, 1, began))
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


def test_in_an_image_a_private_path_is_hidden_without_the_hosts_links_and_in_each_bind(tmp_path):
    (tmp_path / "home").symlink_to("gpfs/home")
    settings = Mock(image="/image", private=[], binds=[f"{tmp_path}/gpfs:/mnt:ro"])
    found = startd._setup(Mock(private=[f"{tmp_path}/home"]), settings, Mock(), {})
    assert (found.private, found.binds) == (
        [f"{tmp_path}/home", f"{tmp_path}/gpfs/home", "/mnt/home"],
        ["/mnt:/mnt:ro"],
    )


def test_a_starter_that_cannot_run_counts_against_the_node_and_is_no_job(node):
    note_failure(str(node.path), "no room")
    (ending,) = node.tracker.measure()
    assert (ending.outcome.kind, ending.outcome.reason, node.tracker.to_report()) == ("retry", "no room", {})


def test_the_job_has_its_own_environment_and_no_more(node):
    with node.start("/usr/bin/env") as process:
        node.wait(process)
        assert process.stdout.read() == "A=é\n"


GREEDY = (sys.executable, "-c", "import time; x = b'x' * (120 << 20); time.sleep(60)")
LARGE = ("/bin/sh", "-c", "head -c 20M /dev/zero >../tmp/large; exec sleep 60")


@pytest.mark.parametrize(
    ("argv", "subcode", "reason"),
    [
        (['/no/"such"\n$(program)'], 2, "Failed to execute '/no/?such? ?(program)': (errno=2: 'No such file"),
        (["/etc/passwd"], 13, "Permission denied"),
        (GREEDY, 102, "over its memory limit of 100 megabytes"),
        (LARGE, 104, "over its disk limit of 1 megabytes"),
    ],
)
def test_the_starter_sees_no_end_of_a_job_that_is_to_be_held(node, argv, subcode, reason):
    with node.start(*argv) as process:
        hold = node.hold()
        node.follow(lambda: not [*processes.ProcessTable().descendants(process.pid)])
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.4)
        process.terminate()
        _, job = node.wait(process)
    assert (hold["SubCode"], job.outcome.kind) == (subcode, "hold") and reason in hold["Reason"] == job.outcome.reason
    assert b"CondorHooksHold = undefined" in read_waiting(node.holds)


@pytest.mark.parametrize(
    "options", [{"job": JOB + "DiskUsage = 1024\n"}, {"settings": SETTINGS._replace(enforce_disk=False)}]
)
def test_only_a_job_that_says_how_much_disk_it_needs_is_held_to_that(node, options):
    with node.start("/bin/sh", "-c", "head -c 20M /dev/zero >large; sleep 0.3", **options) as process:
        code, job = node.wait(process)
    assert (code, job.outcome.kind, job.usage.disk_kb >= 20 << 10) == (0, "exited", True)


@pytest.mark.parametrize(("allowance", "kind"), [(None, "exited"), (10, "hold")])
def test_a_finished_jobs_transfer_has_memory_of_its_own_and_outlasts_anothers_oom_kill(
    node, monkeypatch, allowance, kind
):
    if allowance:
        monkeypatch.setattr("condor_hooks.agent.connected.claim._TRANSFER_MB", allowance)
    with node.start("/bin/true") as process:
        node.follow(lambda: process.poll() is not None)
    monkeypatch.setattr("condor_hooks.agent.limits.memory.oom_kills", lambda: -1)
    plugin = [sys.executable, "-c", "import sys; x = b'x' * (120 << 20); print(flush=True); sys.stdin.read()"]
    with subprocess.Popen(plugin, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as transfer:
        transfer.stdout.readline()
        node.tracker.measure()
        node.claim.follow([])
    assert node.wait(process)[1].outcome.kind == kind


def test_the_starters_signal_reaches_the_job(node):
    with node.start("/bin/sh", "-c", "trap 'exit 5' USR1; echo; while :; do /bin/sleep 0.1; done") as process:
        process.stdout.readline()
        process.send_signal(signal.SIGUSR1)
        code, job = node.wait(process)
    assert (code, node.endings, job.outcome.reason) == (5, [], "its starter has evicted it")


def test_after_anothers_sigterm_the_wrapper_outlives_the_job_until_the_starter_evicts_it(node):
    with node.start("/bin/sh", "-c", "kill $PPID") as process:
        until = time.monotonic() + 2
        node.follow(lambda: time.monotonic() > until)
        assert process.poll() is None
        process.terminate()
        code, job = node.wait(process)
    assert (code, node.endings, job.outcome.reason) == (0, [], "its starter has evicted it")


def test_the_starter_gets_what_the_prologue_has_set_and_not_the_accounts_variables(node, monkeypatch):
    account = {"SLURM_JWT": "secret", "PATH": "/bin", "MODULES": "old", "X509_USER_PROXY": "/tmp/proxy"}
    monkeypatch.setattr(os, "environ", {**account, "MODULES": "new", "CONDOR_PROCD_ADDRESS": "/pipe"})
    folder = StarterFolder(str(node.path), SETTINGS._replace(account_environment=account), str(node.path / "dir_1"))
    assert {name for name in folder.environment() if not name.startswith("_CONDOR_")} == {"PATH", "MODULES"}


def test_no_folder_that_a_job_can_write_leads_to_its_starters_configuration_or_keys(node):
    (node.path / "condor_config").touch()
    settings = SETTINGS._replace(confinement="namespaces", closed=[], binds=[str(node.path.parent)], release="/usr")
    folder = StarterFolder(str(node.path), settings, str(node.path / "dir_1"))
    view, environment = folder.view(), folder.environment()
    assert view.source(environment["CONDOR_CONFIG"]) == str(node.path / "condor_config")
    for path in (environment["CONDOR_CONFIG"], environment["_CONDOR_CONDOR_HOOKS_NODE_DIR"] + "/spool"):
        assert not [point for point, mount in view.mounts.items() if mount.writable and is_within(path, point)]
