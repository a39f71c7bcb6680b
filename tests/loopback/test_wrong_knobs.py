"""In an emergency the knobs on disk may be anything, and the commands act on what the daemon has."""

import json
import signal

import processes
import pytest
from processes import wait_for

WARNING = "the knobs on disk are wrong"


def break_the_syntax(bridge):
    """The stand-in for condor_config_val fails without its file."""
    (bridge.folder / "condor_config").unlink()
    (bridge.folder / "own_config").write_text("if\n")  # for the bindings


@pytest.fixture
def running(bridge):
    """The daemon's STATE_DIR is not the default, and its CONDOR_CONFIG sets it apart from other tests' daemons."""
    (bridge.folder / "own_config").touch()
    bridge.environment["CONDOR_CONFIG"] = str(bridge.folder / "own_config")
    return bridge.start()


def test_the_commands_work_whatever_is_wrong(running):
    bridge, good = running, {**running.knobs}
    wait_for(lambda: bridge.status()["allocations"], "the allocation in the status")
    unlisted = dict.fromkeys(name for name in good if not name.startswith("CONDOR_HOOKS_"))
    mistakes = {
        "NODE_CPUS = 'many'": {"NODE_CPUS": "many"},
        "no such knob": {"NODE_CPU": 4},
        "the site DEMO in CONDOR_HOOKS_SITES": {"CONDOR_HOOKS_SITES": ""},
        "must list DEMO": {**unlisted, "CONDOR_HOOKS_SITES": None},
        "changes only at condor_restart": {"CONDOR_HOOKS_STATE_DIR": bridge.folder / "elsewhere"},
        "an absolute path without": {"CONDOR_HOOKS_STATE_DIR": "relative"},
        "SSH_KEY": {"SSH_KEY": "/nonexistent"},
        "cannot read its configuration": None,
    }
    for cause, changes in mistakes.items():
        bridge.knobs = {**good}
        break_the_syntax(bridge) if changes is None else bridge.write_knobs(**changes)
        for command in (["pause", "DEMO"], ["usage"], ["status", "--json"]):
            done = bridge.attempt(*command)
            assert done.returncode == 0 and WARNING in done.stderr and cause in done.stderr, (command, done.stderr)
        (status,) = json.loads(done.stdout)
        assert (status["order"], len(status["allocations"])) == ("paused", 1) and cause in status["knob_problem"]
        bridge.run("resume", "DEMO")
    bridge.run("drain", "DEMO")
    wait_for(lambda: not bridge.allocations(), "the drain")


def test_the_status_shows_the_knobs_in_force_and_a_new_site_can_be_paused_beforehand(running):
    new = {"LOGIN_HOSTS": "none", "DIRECTORY": "/x", "NODE_CPUS": 1, "NODE_MEMORY": 1000}
    new = {f"CONDOR_HOOKS_SITE_NEW_{name}": value for name, value in new.items()}
    running.write_knobs(BUDGET=77777, CONDOR_HOOKS_SITES="DEMO, NEW", **new)
    done = running.attempt("pause", "NEW")
    assert (done.stdout, done.stderr, running.status()["budget"]) == ("NEW is paused\n", "", 0)


def test_usage_does_without_a_wrong_knob_of_accounting_and_apel_does_not(running):
    running.configure(CONDOR_HOOKS_ACCOUNTING_VO="NoSuchAttribute")
    done = running.attempt("usage")
    assert done.returncode == 0 and "the ledger has no attribute NoSuchAttribute" in done.stderr
    running.write_knobs(CONDOR_HOOKS_ACCOUNTING_VO=None, NODE_CPUS="many")
    done = running.attempt("apel", "--dry-run")
    assert done.returncode == 1 and "NODE_CPUS = 'many'" in done.stderr


def test_without_a_daemon_its_last_knobs_stand_in(running):
    running.kill_daemon()
    running.write_knobs(NODE_CPUS="many")
    assert running.run("drain", "DEMO") == "DEMO is draining\n"
    break_the_syntax(running)
    assert "set _CONDOR_CONDOR_HOOKS_STATE_DIR" in running.attempt("status").stderr
    running.environment["_CONDOR_CONDOR_HOOKS_STATE_DIR"] = str(running.folder / "state")
    assert running.status()["order"] == "draining"


def test_a_refused_reconfiguration_is_an_alarm_until_a_good_one_comes(running):
    running.write_knobs(NODE_CPUS="many")
    assert running.status()["alarms"] == {}
    processes.send([running.daemon.pid], signal.SIGHUP)
    alarm = wait_for(lambda: running.status()["alarms"].get("configuration"), "the alarm")
    assert "refused by the bridge daemon: CONDOR_HOOKS_SITE_DEMO_NODE_CPUS = 'many'" in alarm
    running.write_knobs(NODE_CPUS=4)
    assert "configuration" in running.status()["alarms"]
    running.configure()
    assert "configuration" not in running.status()["alarms"]
