"""How a daemon finds out what its SIGTERM means. tests/e2e/test_maintenance.py asks the real condor_master."""

import os
from subprocess import CompletedProcess
from types import SimpleNamespace

import pytest

from condor_hooks.condor import master
from condor_hooks.condor.master import Shutdown, Stop

START = "12/29/26 10:00:00 ** condor_master (CONDOR_MASTER) STARTING UP\n"
PEACEFUL, GRACEFUL = (
    f"12/29/26 10:00:09 Got SIGTERM. Performing {how} shutdown.\n" for how in ("peaceful", "graceful")
)


@pytest.fixture
def host(tmp_path, monkeypatch):
    host = SimpleNamespace(says="", now=0.0, log=tmp_path / "MasterLog")
    monkeypatch.setenv("CONDOR_INHERIT", f"{os.getppid()} <127.0.0.1:9618>")
    monkeypatch.setattr(master.tools, "run", lambda *_, **__: CompletedProcess([], 0, host.says.encode(), b""))
    monkeypatch.setattr(master.config, "read", lambda: {"MASTER_LOG": str(host.log)})
    monkeypatch.setattr(master, "time", SimpleNamespace(monotonic=lambda: host.now))
    return host


def answer(state, mode="Restart", pid=None):
    return f'InShutdownMode = "{mode}"\nMASTER_PID = {pid or os.getppid()}\nOURS = "{state}"\n'


@pytest.mark.parametrize(
    ("state", "stop"),
    [
        ("Shutdown,Drain", Stop.PEACEFUL),
        ("Shutdown,Peaceful", Stop.PEACEFUL),
        ("Shutdown,Graceful", Stop.GRACEFUL),
        ("Startup", Stop.NONE),
    ],
)
def test_the_masters_word_counts(host, state, stop):
    host.says = answer(state)
    assert Shutdown().of("OURS") is stop


@pytest.mark.parametrize(
    ("old", "new", "stop"),
    [
        ("", START + PEACEFUL, Stop.PEACEFUL),
        (START + PEACEFUL, "", Stop.PEACEFUL),
        ("", START + PEACEFUL + START + GRACEFUL, Stop.GRACEFUL),
        (START + PEACEFUL, START, Stop.GRACEFUL),
        ("", "", Stop.UNKNOWN),
    ],
)
def test_when_the_master_itself_exits_the_log_of_its_present_run_decides(host, old, new, stop):
    host.says = answer("Shutdown,Graceful", "Exit")
    host.log.write_text(new)
    host.log.with_suffix(".old").write_text(old)
    assert Shutdown().of("OURS") is stop


@pytest.mark.parametrize("says", ["", answer("Shutdown,Graceful", pid=2**22 + 1)])
def test_jobs_are_spared_until_our_own_master_has_answered(host, says, caplog):
    shutdown, host.says = Shutdown(), says
    assert shutdown.of("OURS").spares_jobs and "condor_off -fast" in caplog.text
    host.says, host.now = answer("Shutdown,Graceful"), 60.0
    assert not shutdown.of("OURS").spares_jobs


def test_a_daemon_that_no_master_runs_waits_for_nothing(host, monkeypatch):
    monkeypatch.delenv("CONDOR_INHERIT")
    assert Shutdown().of("OURS") is Stop.NONE
