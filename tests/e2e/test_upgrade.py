"""A busy bridge and an xrootd redirector are upgraded from 0.1.0 as its docs/install.md says, and then once more.

One scenario runs on a rig of its own and notes what it sees. Each test looks at one thing.
"""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import wheels
from gated import ROOT, Gated
from stores import BIG, Storage

from condor_hooks import __version__
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import EVICTED, EXECUTE, HELD, SPLIT, TERMINATED, Pool
from condor_hooks.testbed.rig import Rig

pytestmark = pytest.mark.both_series(release=True)

RELEASE = "bbd5f6b"  # the commit of 0.1.0
CONFIG, STATE, LOGS = "/etc/condor/config.d", "/var/lib/condor-hooks/bridge", "/var/log/condor"
PACKAGES = "/opt/condor-hooks/lib/python3*/site-packages"
DAEMONS = {"CONDOR_HOOKS_BRIDGE", "CONDOR_HOOKS_SLOTS", "CONDOR_HOOKS_MONITOR", "CONDOR_HOOKS_XROOTD_DAEMON"}
# By default the master looks for new executables every five minutes, and waits 10 s before it restarts a daemon.
MASTER = "MASTER_CHECK_NEW_EXEC_INTERVAL = 1\nMASTER_BACKOFF_CEILING = 2\n"
BRIDGE = """
CONDOR_HOOKS_MONITOR_INTERVAL = 1s
CONDOR_HOOKS_ALARM_DELAY = 0
CONDOR_HOOKS_WEBHOOK = http://127.0.0.1:9099/
CONDOR_HOOKS_SITE_DEMO_POLICY = fixed
CONDOR_HOOKS_SITE_DEMO_ALLOCATIONS = 2
CONDOR_HOOKS_SITE_DEMO_BUDGET = 100000
CONDOR_HOOKS_SITE_DEMO_QUOTA_COMMAND = echo /gpfs 1048576 4194304 5242880 - 950 1000 2000 -
FILETRANSFER_PLUGINS = $(LIBEXEC)/data_plugin
"""
REDIRECTOR = """
CONDOR_HOOKS_XROOTD_REDIRECTOR = peer.testbed.test
CONDOR_HOOKS_XROOTD_SERVERS = storage.testbed.test
CONDOR_HOOKS_XROOTD_FEDERATION = conditions.testbed.test
CONDOR_HOOKS_XROOTD_FEDERATION_CMSD = conditions.testbed.test:1213
"""


class Scenario:
    def __init__(self, rig):
        self.pool = Pool(rig)
        self.bridge, self.redirector = self.hosts = rig["bridge"], rig["peer"]
        self.storage = Storage(self.pool, "alice", SPLIT)
        self.jobs = {}

    def install_the_release(self, old_wheel, new_wheel):
        self.bridge.kill("QUIT", self.bridge.pids("^condor_master"))
        wait_for("the testbed's own bridge to stop", lambda: not self.bridge.pids("^condor_|condor.hooks"))
        self.bridge.shell(f"rm -r /var/lib/condor-hooks {CONFIG}/50-condor-hooks-* {LOGS}/{{CondorHooks*,MasterLog}}")
        self.bridge.write("/tmp/watched/sink.py", Path(__file__).with_name("webhook-sink.py").read_text())
        self.bridge.shell("python3 /tmp/watched/sink.py </dev/null &>/dev/null &")
        wheels.join_pool(self.redirector, self.bridge)
        # The second allocation stays in the batch queue until pip has run.
        self.pool.login.run("scontrol", "update", "NodeName=cn2", "State=DRAIN", "Reason=upgrade")

        def install(host):
            role, knobs = ("bridge", BRIDGE) if host == self.bridge else ("xrootd", REDIRECTOR)
            shutil.copytree(old_wheel, host.path("/srv/old"))
            shutil.copytree(new_wheel, host.path("/srv/new"))
            wheels.install(host, "/srv/old")
            host.run("condor-hooks", "install", role)
            host.write(f"{CONFIG}/95-upgrade.conf", MASTER + knobs)
            host.run("condor_master")

        self.on_both(install)
        wait_for("the redirector", lambda: self.redirector.pids("^cmsd"))

    def load_the_release(self):
        """Leaves behind an ended allocation, ended jobs and an alarm, with jobs and transfers under way."""
        self.pool.settle(1)
        self.pool.login.run("scancel", "--user=hpcuser", "--state=RUNNING")
        self.pool.settle(1)
        self.run_job("ends before the upgrade")
        self.gated = {name: Gated(self.pool) for name in ("after pip", "after the upgrade", "at the very end")}
        self.jobs.update((f"ends {name}", gated.job) for name, gated in self.gated.items())
        self.storage.put(f"head -c {BIG} /dev/urandom >in")
        self.bridge.shell("tc qdisc add dev site root tbf rate 8mbit burst 64kb latency 50ms")
        self.jobs["fetches"] = self.storage.submit("cksum <in", f"transfer_input_files = {self.storage.url}/in")
        self.jobs["stores"] = self.storage.send_big()
        for gated in self.gated.values():
            gated.shows("cn1", "running")
        self.storage.partial(1)
        wait_for("a part of the input", lambda: [*self.pool.login.path(ROOT).glob("stage/in.*/.*partial")])
        wait_for("the alarm", self.alarms)
        wait_for("the ledger", lambda: self.query("ledger", "SELECT * FROM entries WHERE outcome != ''"))
        self.ledger = self.query("ledger", "SELECT * FROM entries WHERE outcome != ''")
        self.charges = wait_for("a charge", self.stored_charges)
        self.core_hours, self.allocations = self.pool.status()["core_hours"], self.pool.allocations()
        (self.first_startd,) = self.bridge.programs("^condor_startd")

    def install_the_package(self):
        """The release's daemons go on, while the hooks already run the new code."""
        self.on_both(lambda host: host.shell(f"{wheels.PIP_INSTALL} --upgrade /srv/new/*.whl"))
        self.pool.login.run("scontrol", "update", "NodeName=cn2", "State=RESUME")
        self.finish("after pip")
        self.storage.put("echo small >small")
        self.run_job("gets a new slot of the old supervisor", 'requirements = CondorHooksNode == "cn2"')
        small = f"transfer_input_files = {self.storage.url}/small"
        self.jobs["fetches after pip"] = self.storage.submit("cat small", small)

    def reconfigure(self):
        self.on_both(lambda host: host.run("condor-hooks", "install"))
        self.warned_after_pip = self.outdated_daemons()
        self.transfers_were_under_way = not any(self.jobs[name].count(TERMINATED) for name in ("fetches", "stores"))
        self.bridge.shell("condor-hooks check && condor_reconfig")
        self.redirector.shell("condor-hooks check --knobs && condor_reconfig")
        self.daemons = self.wait_for_new_daemons(set())
        self.warned_after_upgrade = self.outdated_daemons()
        self.bridge.shell("tc qdisc del dev site root")
        self.finish("after the upgrade")
        for job in ("fetches", "stores", "fetches after pip"):
            self.jobs[job].wait()
        self.run_job("starts after the upgrade")
        self.startds = self.bridge.programs("^condor_startd")

    def upgrade_again(self):
        """This time a whole job runs while the package is away, as it is for a moment while pip works."""
        self.bridge.shell(f"mv {PACKAGES}/condor_hooks /srv")
        self.run_job("runs while the package is away")
        self.bridge.shell(f"mv /srv/condor_hooks {PACKAGES}")
        self.on_both(lambda host: host.shell(f"echo '# changed' >>{PACKAGES}/condor_hooks/cli/__init__.py"))
        self.on_both(lambda host: host.run("condor_reconfig"))
        self.later_daemons = self.wait_for_new_daemons(set(self.daemons.values()))
        self.run_job("starts after the second upgrade")
        self.master_logs = "".join(host.path(f"{LOGS}/MasterLog").read_text() for host in self.hosts)

    def change_the_command(self):
        """With this knob, the master restarts each daemon whose program has a new timestamp."""
        monitor = self.bridge.programs("condor.hooks monitor daemon")
        self.bridge.write(
            f"{CONFIG}/96-restart.conf", "MASTER_NEW_BINARY_RESTART = KILL\nMASTER_NEW_BINARY_DELAY = 1\n"
        )
        self.bridge.shell("touch /opt/condor-hooks/bin/condor-hooks; condor_reconfig")
        wait_for("a new monitor", lambda: {*self.bridge.programs("condor.hooks monitor daemon")} - {*monitor})
        self.later_startds = self.bridge.programs("^condor_startd")
        self.finish("at the very end")

    def on_both(self, action):
        with ThreadPoolExecutor() as threads:
            return list(threads.map(action, self.hosts))

    def run_job(self, name, commands=""):
        self.jobs[name] = self.pool.submit(f"[ -e {ROOT} ] && echo unconfined || echo confined", commands)
        self.jobs[name].wait()

    def finish(self, name):
        self.gated[name].open()
        self.gated[name].job.wait()

    def wait_for_new_daemons(self, old_names):
        """Returns the name of each daemon's process, which tells its code, by its host and pid."""

        def replaced():
            listed = ((host, host.attempt("pgrep", "-l", "^hooks-").stdout) for host in self.hosts)
            names = {(host.name, pid): name for host, text in listed for pid, name in map(str.split, text.splitlines())}
            return len(names) == len(DAEMONS) and old_names.isdisjoint(names.values()) and names

        return wait_for("all daemons to run the new code", replaced)

    def outdated_daemons(self):
        said = "".join(self.on_both(lambda host: host.attempt("condor-hooks", "check").stdout))
        return {*re.findall(r"(?m)^warn +code +(\w+) .*run condor_reconfig", said)}

    def alarms(self):
        path = self.bridge.path("/tmp/watched/messages")
        messages = map(json.loads, path.read_text().splitlines() if path.exists() else [])
        return [message["state"] for message in messages if message["alarm"] == "disk:files"]

    def stored_charges(self):
        return self.query("state", "SELECT key, CAST(body AS TEXT) FROM records WHERE kind = 'DEMO.charge'")

    def query(self, database, statement):
        script = "import json, sqlite3, sys; print(json.dumps([*sqlite3.connect(sys.argv[1]).execute(sys.argv[2])]))"
        return json.loads(
            self.bridge.run("python3", "-c", script, f"{STATE}/{database}.sqlite", statement, user="condor")
        )


@pytest.fixture(scope="module")
def upgrade(series, tmp_path_factory):
    with ThreadPoolExecutor() as threads:
        old_wheel = threads.submit(wheels.of_commit, RELEASE, tmp_path_factory.mktemp("old"))
        new_wheel = threads.submit(wheels.of_working_tree, tmp_path_factory.mktemp("new"))
        with Rig(f"upgrade-{os.getpid()}").running(series) as rig:
            scenario = Scenario(rig)
            try:
                scenario.install_the_release(old_wheel.result(), new_wheel.result())
                scenario.load_the_release()
                scenario.install_the_package()
                scenario.reconfigure()
                scenario.upgrade_again()
                scenario.change_the_command()
                yield scenario
            finally:
                for host in scenario.hosts:
                    shutil.copytree(host.path(LOGS), f"test-logs/{series}/upgrade/{host.name}", dirs_exist_ok=True)


def test_every_job_starts_once_and_ends_once(upgrade):
    events = {name: [*map(job.count, (EXECUTE, EVICTED, HELD, TERMINATED))] for name, job in upgrade.jobs.items()}
    assert events == {name: [1, 0, 0, 1] for name in upgrade.jobs}


def test_every_job_succeeds(upgrade):
    assert {job.history()[0]["ExitCode"] for job in upgrade.jobs.values()} == {0}


def test_the_jobs_that_waited_ran_once_on_their_node_and_have_their_output(upgrade):
    assert {(*gated.starts, gated.job.read()) for gated in upgrade.gated.values()} == {("cn1", "done on cn1\n")}


def test_transfers_in_both_directions_were_under_way(upgrade):
    assert upgrade.transfers_were_under_way


def test_the_input_arrives_whole(upgrade):
    assert upgrade.jobs["fetches"].read() == upgrade.storage.host.shell(f"cksum <{upgrade.storage.path}/in")


def test_the_output_arrives_whole(upgrade):
    assert upgrade.jobs["stores"].read() == upgrade.storage.host.shell(f"cksum <{upgrade.storage.path}/big")


def test_no_partial_file_stays_on_the_storage_server(upgrade):
    assert {*upgrade.storage.files()} == {"in", "small", "big"}


def test_jobs_that_start_after_the_upgrade_are_confined(upgrade):
    names = ("ends before the upgrade", "starts after the upgrade", "starts after the second upgrade")
    assert [upgrade.jobs[name].read() for name in names] == ["unconfined\n", "confined\n", "confined\n"]


def test_the_allocations_of_the_release_drain_and_are_replaced(upgrade):
    drained = [decision for decision in upgrade.pool.decisions() if decision["action"] == "drain"]
    assert [decision["reason"] for decision in drained] == ["its agent is too old to confine jobs"] * 2
    assert {slot["CondorHooksBatchId"] for slot in upgrade.pool.settle(2)}.isdisjoint(upgrade.allocations)


def test_no_startd_has_been_restarted(upgrade):
    assert upgrade.later_startds == upgrade.startds and upgrade.first_startd in upgrade.startds


def test_check_warns_of_every_daemon_that_runs_the_old_code(upgrade):
    assert upgrade.warned_after_pip == DAEMONS


def test_after_condor_reconfig_check_warns_of_none(upgrade):
    assert upgrade.warned_after_upgrade == set()


def test_the_master_has_restarted_only_the_daemons_that_could_not_do_so_themselves(upgrade):
    ended = re.findall(r"The (CONDOR_HOOKS_\w+) \(pid \d+\) (?:died|exited)", upgrade.master_logs)
    assert sorted(ended) == sorted(DAEMONS - {"CONDOR_HOOKS_BRIDGE"})


def test_at_a_later_upgrade_every_daemon_restarts_in_place(upgrade):
    assert upgrade.later_daemons.keys() == upgrade.daemons.keys()


def test_the_ledger_keeps_its_entries(upgrade):
    now = upgrade.query("ledger", "SELECT * FROM entries")
    assert [entry for entry in upgrade.ledger if entry not in now] == []


def test_the_ledger_has_each_job_once(upgrade):
    def entries():
        found = upgrade.query("ledger", "SELECT job, outcome FROM entries")
        return all(outcome for _, outcome in found) and len(found) >= len(upgrade.jobs) and found

    found = sorted((job.split("#")[1], outcome) for job, outcome in wait_for("the last entry", entries))
    assert found == sorted((f"{job.id}.0", "exited") for job in upgrade.jobs.values())


def test_the_budget_keeps_the_allocation_that_had_ended(upgrade):
    assert [charge for charge in upgrade.charges if charge not in upgrade.stored_charges()] == []


def test_the_budget_counts_on(upgrade):
    assert upgrade.pool.status()["core_hours"] > upgrade.core_hours > 0


def test_an_alarm_is_neither_cleared_nor_raised_again(upgrade):
    assert upgrade.alarms() == ["raised"]


def test_every_installed_file_is_of_the_new_version(upgrade):
    grep = ["grep", "-rhoI", "Installed by condor-hooks [0-9][0-9.]*", CONFIG, "/opt/condor-hooks"]
    stamps = upgrade.on_both(lambda host: host.run(*grep))
    assert {*"".join(stamps).splitlines()} == {f"Installed by condor-hooks {__version__}"}


def test_the_adopted_startds_end_at_condor_off(upgrade):
    upgrade.bridge.run("condor_off", "-daemon", "CONDOR_HOOKS_SLOTS")
    wait_for("the supervisor to end", lambda: not upgrade.bridge.pids("condor.hooks daemon slots"))
    assert upgrade.bridge.pids("^condor_startd") == []
