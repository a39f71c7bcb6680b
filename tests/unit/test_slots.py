"""The supervisor and its startds.

A small program stands in for condor_startd and condor_advertise, and notes what happens to it. So that no root is
needed, files keep their owner. tests/e2e has the real startd, with real uids.
"""

import errno
import os
import pwd
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import samples
from samples import SLOT, UID

from condor_hooks.common import codec
from condor_hooks.common.errors import Error
from condor_hooks.condor import config, processes
from condor_hooks.condor.master import Shutdown, Stop
from condor_hooks.config import pinned
from condor_hooks.hook.holds import Hold
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.life_cycle import HoldCode
from condor_hooks.slots import fork_server, startd, supervisor
from condor_hooks.slots.records import SETTLE, SlotList
from condor_hooks.testbed.host import wait_for

OTHER = SLOT._replace(node=NodeId("0123abcd", "cn-2"))
STAND_IN = """#!{python} -IS
import os, signal, subprocess, sys

def note(*words):
    with open("{folder}/events", "a") as events:
        print(*words, file=events)

if sys.argv[1] == "INVALIDATE_STARTD_ADS":
    sys.exit(note("invalidated", open(sys.argv[2]).read().splitlines()[-1]))
signals = {{signal.SIGHUP, signal.SIGTERM, signal.SIGQUIT}}
signal.signal(signal.SIGQUIT, signal.SIG_DFL)  # A shell has its background commands ignore it.
starter = subprocess.Popen(["sleep", "600"])
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
note("started", os.getpid(), starter.pid)
while True:
    number = signal.sigwait(signals)
    note(number.name)
    if number != signal.SIGHUP and not os.path.exists("{folder}/stuck"):
        starter.kill()
        sys.exit()
"""


class Bench:
    def __init__(self, folder, monkeypatch):
        self.folder, self.slots, self.skipped = folder, folder / "state/slots", 0.0
        for name in ("condor_startd", "condor_advertise"):
            (folder / name).write_text(STAND_IN.format(python=sys.executable, folder=folder))
            (folder / name).chmod(0o755)
        (folder / "events").touch()
        (folder / "state/bridge").mkdir(parents=True)
        self.knobs = {**samples.KNOBS, "LOG": str(folder), "SBIN": str(folder), "STARTD": f"{folder}/condor_startd"}
        self.knobs["CONDOR_HOOKS_STATE_DIR"] = str(folder / "state")
        monkeypatch.setattr(os, "environ", {**os.environ})
        monkeypatch.setattr(config, "read", lambda: self.knobs)
        monkeypatch.setattr(config, "customised", set)
        monkeypatch.setattr(os, "geteuid", lambda: 0)
        monkeypatch.setattr(supervisor.accounts, "check", lambda _: pwd.getpwuid(os.getuid()))
        for owner, name in ((os, "chown"), (os, "fchown"), (supervisor, "claim"), (supervisor, "start_log")):
            monkeypatch.setattr(owner, name, lambda *_: None)
        monkeypatch.setattr(supervisor, "_UID_LOCKS", folder / "uids")
        clock = SimpleNamespace(monotonic=lambda: time.monotonic() + self.skipped, time=time.time)
        for module in (supervisor, startd, fork_server):
            monkeypatch.setattr(module, "time", clock)
        self.supervisor = None
        self.restart()

    def restart(self):
        if self.supervisor is not None:
            self.supervisor.close(restarting=True)
        self.supervisor = supervisor.Supervisor(SimpleNamespace(fast=False))

    def publish(self, *slots):
        codec.write(self.folder / "state/bridge/slots", SlotList([*slots]))
        self.supervisor.step()

    def events(self, kind):
        lines = (self.folder / "events").read_text().splitlines()
        return [line.removeprefix(kind).strip() for line in lines if line.startswith(kind)]

    def until(self, what, condition):
        return wait_for(what, lambda: self.supervisor.step() or condition(), every=0.01)

    def event(self, kind, number=1):
        return self.until(kind, lambda: self.events(kind)[number - 1 :])[0]

    def start(self):
        """Returns the pids of the slot's startd and of its starter."""
        self.publish(SLOT)
        return [*map(int, self.event("started").split())]

    def path(self, name=""):
        return self.slots / str(SLOT.node) / name

    def readiness(self):
        with open(os.open(self.path("readiness"), os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
            return config.parse((pipe.read(4096) or b"").decode())


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = Bench(tmp_path, monkeypatch)
    yield bench
    bench.supervisor.close(restarting=False)
    for slot in (SLOT, OTHER):
        while startd.end_orphans([bench.slots / str(slot.node)], patient=False):
            pass


def test_a_slot_that_is_no_longer_listed_is_stopped_and_leaves_nothing(bench):
    bench.start()
    bench.publish()
    bench.until("the folder to go", lambda: not bench.path().exists())
    assert bench.events("SIG") == ["TERM"]
    assert bench.events("invalidated") == [
        'Requirements = CondorHooksAllocation == "0123abcd" && CondorHooksNode == "cn-1"'
    ]


def test_a_startd_that_does_not_stop_gets_harder_signals(bench):
    pid, starter = bench.start()
    (bench.folder / "stuck").touch()
    bench.publish()
    for name, seconds in (("SIGTERM", 1800), ("SIGQUIT", 60)):
        bench.event(name)
        bench.skipped += seconds
    bench.until("the startd to be killed", lambda: not processes.find(pid))
    bench.supervisor.step()
    bench.skipped += 10
    bench.until("the folder to go", lambda: not bench.path().exists())
    assert not processes.find(starter)


def test_a_problem_goes_down_the_pipe_and_only_a_new_configuration_is_a_signal(bench):
    bench.start()
    bench.publish(SLOT._replace(problem="draining"))
    assert bench.readiness()["CONDORHOOKSPROBLEM"] == '"draining"'
    bench.knobs[samples.SITE + "START"] = "Owner == 42"
    bench.supervisor.reconfigure()
    bench.event("SIGHUP")
    assert "Owner == 42" in bench.path("condor_config").read_text() and bench.events("SIG") == ["HUP"]


def test_without_the_bridge_daemon_slots_take_no_jobs_and_go_with_the_lease(bench):
    site = samples.site()
    bench.start()
    bench.skipped += site.link_timeout + 1
    bench.supervisor.step()
    assert bench.readiness()["CONDORHOOKSPROBLEM"] == '"the bridge daemon is not running"'
    bench.skipped += site.lease + site.heartbeat_timeout
    bench.event("SIGTERM")


def test_a_startd_that_dies_is_started_again_only_once_its_starters_are_gone(bench):
    pid, starter = bench.start()
    os.kill(pid, signal.SIGKILL)
    wait_for("its end", lambda: not processes.find(pid), every=0.01)
    bench.supervisor.step()
    bench.skipped += 10
    bench.event("started", 2)
    assert not processes.find(starter)


def test_uids_are_not_given_to_a_second_slot_while_the_first_has_them(bench):
    bench.start()
    (bench.folder / "stuck").touch()
    bench.publish(OTHER)
    bench.event("SIGTERM")
    assert os.listdir(bench.slots) == [str(SLOT.node)]
    (bench.folder / "stuck").unlink()
    bench.skipped += 1800
    bench.publish(OTHER)
    bench.event("started", 2)
    assert os.listdir(bench.slots) == [str(OTHER.node)]


@pytest.mark.parametrize("wrong", [{"first_uid": 0}, {"first_uid": UID + 999998}, {"node": NodeId("0123abcd", "../x")}])
def test_no_slot_is_made_with_a_wrong_name_or_wrong_uids(bench, wrong, caplog):
    bench.publish(SLOT._replace(**wrong))
    assert not os.listdir(bench.slots) and "no slot for" in caplog.text


def test_only_a_starter_of_the_startd_is_shut_down_at_a_hooks_request(bench):
    _, starter = bench.start()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        for pid in (starter, stranger.pid):
            bench.path(f"execute/dir_{pid}").mkdir()
            bench.path(f"evictions/{pid}").touch()
        bench.until("the starter to end", lambda: not processes.find(starter))
    assert stranger.returncode == 0 and not os.listdir(bench.path("evictions"))


def test_a_hooks_hold_reaches_the_startd_as_text_and_for_as_long_as_its_starter_lives(bench):
    _, starter = bench.start()
    bench.path(f"execute/dir_{starter}").mkdir()
    bench.path(f"hooks/{os.getuid()}").mkdir()
    Hold('Too "much"]; Evil = [', HoldCode(34, 102)).ask_startd(str(bench.path(f"hooks/{os.getuid()}")))
    bench.path(f"evictions/{starter}.hold").touch()
    with open(os.open(bench.path("readiness"), os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        bench.until("the request", lambda: not os.listdir(bench.path("evictions")))
        assert b'SubCode = 102; Reason = "Too ?much??; Evil = ?"]]\n' in pipe.read() and processes.find(starter)
        os.kill(starter, signal.SIGKILL)
        bench.until("the hold to go", lambda: b"CondorHooksHolds = []\n" in (pipe.read() or b""))


def test_the_next_supervisor_adopts_a_running_startd_and_gives_its_hooks_the_new_code(bench):
    pid, _ = bench.start()
    launcher = bench.path("step.py").read_text()
    bench.path("step.py").write_text("of an earlier version")
    bench.restart()
    bench.event("SIGHUP")
    assert startd.recorded_process(bench.path()) == pid and bench.path("step.py").read_text() == launcher
    bench.publish()
    bench.until("the folder to go", lambda: not bench.path().exists())
    assert len(bench.events("started")) == 1


def test_a_list_that_the_next_supervisor_cannot_read_stops_no_startd(bench):
    bench.start()
    (bench.folder / "state/bridge/slots").write_text("damaged")
    bench.restart()
    bench.supervisor.step()
    bench.publish(SLOT)
    bench.event("SIGHUP")
    assert bench.events("SIG") == ["HUP"]


def test_a_stranger_with_the_pid_of_a_dead_startd_is_not_adopted(bench):
    bench.path().mkdir()
    startd.record_process(bench.path(), processes.find(os.getpid())._replace(started=1))
    bench.restart()
    assert not bench.path().exists()


def test_hooks_run_a_copy_of_the_package_that_pip_does_not_touch(bench):
    bench.start()
    script = bench.path("step.py").read_text().replace("\nlaunch(", "\nprint(launch.__code__.co_filename, ")
    assert subprocess.check_output([sys.executable, "-IS", "-c", script], text=True).startswith(
        f"{bench.folder}/state/code/"
    )


def test_the_fork_server_has_none_of_the_masters_secrets_and_returns_after_its_death(bench, monkeypatch, caplog):
    def server():
        mark = str(bench.slots.with_suffix(".socket"))
        return next((process for process in processes.running() if mark in process.words("cmdline")), None)

    monkeypatch.setitem(os.environ, "CONDOR_PRIVATE_INHERIT", "FamilySessionKey")
    bench.start()
    first = bench.until("the server", server)
    assert {word for word in first.words("environ") if word and "ANCESTOR" not in word} == {"CONDOR_CONFIG=ONLY_ENV"}
    os.kill(first.pid, signal.SIGKILL)
    bench.until("the warning", lambda: "fork server has ended" in caplog.text)
    bench.skipped += 10
    bench.publish(SLOT)
    assert bench.until("the next", server).pid != first.pid
    bench.publish()
    bench.until("it to end with the last slot", lambda: server() is None)


def test_the_state_folder_cannot_change_under_running_startds(bench):
    bench.knobs["CONDOR_HOOKS_STATE_DIR"] = "/elsewhere"
    with pytest.raises(Error, match="STATE_DIR changes only at condor_restart"):
        bench.supervisor.reconfigure()


def test_an_adopted_slot_is_closed_and_stopped_though_the_disk_is_full(bench, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    bench.start()
    bench.restart()
    monkeypatch.setattr(supervisor.folder, "copy_code", full)
    with pytest.raises(OSError, match="No space"):
        bench.publish(SLOT._replace(problem="draining"))
    assert bench.readiness()["CONDORHOOKSPROBLEM"] == '"draining"'
    with pytest.raises(OSError, match="No space"):
        bench.publish()
    wait_for("the signal", lambda: bench.events("SIG") == ["TERM"])


def test_a_slot_whose_uids_have_changed_is_made_anew(bench):
    bench.start()
    bench.publish(SLOT._replace(first_uid=UID + 2))
    bench.event("started", 2)
    assert sorted(map(int, os.listdir(bench.path("hooks")))) == [*range(UID + 2, UID + 6)]


def stopping(bench, monkeypatch, stop):
    """From now on each step is one after condor_off."""
    monkeypatch.setattr(Shutdown, "of", lambda *_: stop)
    bench.supervisor.step = lambda: bench.supervisor.step_towards_stop() and None


@pytest.mark.parametrize("stop", [Stop.PEACEFUL, Stop.UNKNOWN])
def test_a_peaceful_shutdown_closes_a_slot_and_stops_it_only_after_its_last_starter(bench, monkeypatch, stop):
    _, starter = bench.start()
    bench.path(f"execute/dir_{starter}").mkdir()
    stopping(bench, monkeypatch, stop)
    bench.supervisor.step()
    assert "shutting down peacefully" in bench.readiness()["CONDORHOOKSPROBLEM"]
    for _ in range(3):
        bench.skipped += 1800
        bench.publish(SLOT, OTHER._replace(first_uid=UID + 4))
    assert not bench.path("stop_reason").exists() and os.listdir(bench.slots) == [str(SLOT.node)]
    bench.path(f"execute/dir_{starter}").rmdir()
    wait_for("the end", bench.supervisor.step_towards_stop, every=0.01)
    assert bench.events("SIG") == ["TERM"]


def test_the_sandbox_of_a_starter_that_was_killed_does_not_hold_up_a_peaceful_shutdown(bench, monkeypatch):
    bench.start()
    with subprocess.Popen(["true"]) as ended:
        bench.path(f"execute/dir_{ended.pid}").mkdir()
    stopping(bench, monkeypatch, Stop.PEACEFUL)
    bench.supervisor.step()
    bench.skipped += SETTLE
    bench.event("SIGTERM")


@pytest.mark.parametrize(("stop", "fast", "name"), [(Stop.GRACEFUL, False, "TERM"), (Stop.PEACEFUL, True, "QUIT")])
def test_any_other_shutdown_evicts_the_jobs_and_leaves_the_reason_for_their_hooks(bench, monkeypatch, stop, fast, name):
    _, starter = bench.start()
    bench.path(f"execute/dir_{starter}").mkdir()
    (bench.folder / "stuck").touch()
    stopping(bench, monkeypatch, stop)
    bench.supervisor.signals.fast = fast
    assert bench.event("SIG") == name
    assert bench.path("stop_reason").read_text() == "The slot was stopped: the bridge is shutting down"


def test_the_hooks_of_a_slot_that_goes_with_its_node_are_told_how_it_was_lost(bench):
    bench.start()
    (bench.folder / "stuck").touch()
    bench.publish(SLOT._replace(problem="it has been silent for 60 s"))
    bench.publish()
    assert bench.path("stop_reason").read_text() == "The slot was stopped: it has been silent for 60 s"


def await_a_turn(bench, monkeypatch):
    """Two slots go at once, and the first has as many jobs as may leave together. Returns its job's sandbox."""
    monkeypatch.setattr(supervisor, "LEAVING_JOBS", 1)
    (bench.folder / "stuck").touch()
    bench.publish(OTHER._replace(first_uid=UID + 4), SLOT)
    bench.event("started", 2)
    sandbox = bench.slots / str(OTHER.node) / f"execute/dir_{os.getpid()}"
    sandbox.mkdir()
    bench.publish()
    bench.supervisor.step()
    assert (sandbox.parent.parent / "stop_reason").exists() and not bench.path("stop_reason").exists()
    assert "no longer knows its node" in bench.readiness()["CONDORHOOKSPROBLEM"]
    return sandbox


@pytest.mark.parametrize("is_slow", [False, True])
def test_a_slot_stops_once_the_jobs_of_the_one_before_have_left_or_take_long(bench, monkeypatch, is_slow):
    sandbox = await_a_turn(bench, monkeypatch)
    if is_slow:
        bench.skipped += 60
    else:
        sandbox.rmdir()
    bench.supervisor.step()
    assert "no longer knows its node" in bench.path("stop_reason").read_text()


def test_a_slot_whose_node_returns_before_its_turn_to_stop_takes_jobs_again(bench, monkeypatch):
    await_a_turn(bench, monkeypatch)
    bench.publish(SLOT)
    assert bench.readiness()["CONDORHOOKSPROBLEM"] == '""' and not bench.path("stop_reason").exists()


def test_a_site_with_allocations_cannot_be_configured_away_from_under_its_slots(bench):
    codec.write(bench.folder / "state/bridge/pinned", pinned.Pinned({"GONE": {}}))
    with pytest.raises(Error, match="SITES must list GONE while GONE has allocations"):
        bench.supervisor.reconfigure()


def test_uids_that_another_bridge_on_the_host_has_are_refused(bench):
    other = "import fcntl; file = open('uids', 'w'); fcntl.lockf(file, fcntl.LOCK_EX, 1000, 5000); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", other], cwd=bench.folder, **pipes) as bridge:
        bridge.stdout.readline()
        bench.knobs["CONDOR_HOOKS_JOB_UIDS"] = "6000-6999"
        bench.restart()
        bench.knobs["CONDOR_HOOKS_JOB_UIDS"] = "5999-6999"
        for begin in (bench.supervisor.reconfigure, bench.restart):
            with pytest.raises(Error, match="another bridge on this host uses some of these"):
                begin()
        bridge.communicate(b"\n")
