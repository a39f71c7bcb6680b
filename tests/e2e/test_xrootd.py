"""A region of two sites and a global federation, all of real xrootd servers. Each copy of a file says where it lies.

The redirector runs under the master of `ap`. `storage` and `peer` are the two sites' servers, `ce` is a stranger that
tries to join, and `conditions` has the federation's redirector and one distant server.
"""

import re
from concurrent.futures import ThreadPoolExecutor

import cmssw
import pytest

from condor_hooks.testbed import grid_storage
from condor_hooks.testbed.boot import DROP_INS
from condor_hooks.testbed.host import wait_for

# Only the redirector's life under condor_master depends on HTCondor. The newer Debian has a newer xrootd too.
pytestmark = pytest.mark.both_series(release=True)

PREFIX = "CONDOR_HOOKS_XROOTD_"
DROP_IN, SITE_FILE = "/etc/condor/config.d/50-condor-hooks-xrootd.conf", "/etc/condor/config.d/96-xrootd.conf"
LOG, TOP = "/var/log/xrootd/CondorHooksXrootdLog", "/srv/xrootd"
KNOBS = {
    "REDIRECTOR": "ap.testbed.test",
    "SERVERS": "storage.testbed.test, pe*.testbed.test",
    "FEDERATION": "conditions.testbed.test",
    "FEDERATION_CMSD": "conditions.testbed.test:1213",
    "LOOKUP_TIME": "1",
    "SITE": "T2_DEMO_LOCAL",
    "LOCAL_STORAGE": "root://storage.testbed.test",
}
FEDERATION = """all.role meta manager
all.manager meta conditions.testbed.test:1213
all.export /store
cms.delay startup 1 lookup 1 drop 1 service 1 suspend 1
cms.conwait 1
"""
DISTANT = """all.role server
all.manager conditions.testbed.test:1213
all.export /store r/o
if exec xrootd
xrd.port 2094
fi
"""
HOSTS = {"local": "storage", "peer": "peer", "stranger": "ce", "federation": "conditions", "distant": "conditions"}
LOCAL, REGION, GLOBAL = "Local_Storage", "Regional_Federation", "Global_Federation"


class Region:
    def __init__(self, rig):
        self.ap = rig["ap"]
        self.hosts = {name: rig[host] for name, host in HOSTS.items()}

    def command(self, *arguments, **knobs):
        overrides = [f"_condor_{PREFIX}{name}={value}" for name, value in knobs.items()]
        return self.ap.attempt("env", *overrides, "condor-hooks", "xrootd", *arguments)

    def render(self, name, **knobs):
        done = self.command("render", name, **knobs)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def catalogue(self, **knobs):
        return self.render("site-local-config.xml", **knobs), self.render("storage.json", **knobs)

    def log(self):
        return self.ap.path(LOG).read_text() if self.ap.path(LOG).exists() else ""

    def configure(self, until="Configuration read", **knobs):
        """Reconfigure, and return what the redirector has logged by the time that it says this."""
        self.ap.write(SITE_FILE, "".join(f"{PREFIX}{name} = {value}\n" for name, value in {**KNOBS, **knobs}.items()))
        before = len(self.log())
        self.ap.run("condor_reconfig")
        wait_for(until, lambda: until in self.log()[before:])
        return self.log()[before:]

    def processes(self):
        patterns = {"daemon": "condor_hooks xrootd daemon$", "cmsd": "^cmsd -c", "xrootd": "^xrootd -c"}
        return {name: pids for name, pattern in patterns.items() if (pids := self.ap.pids(pattern))}

    def install(self, name, configuration):
        folder = f"{TOP}/{name}"
        self.hosts[name].run("install", "-d", "-o", "xrootd", folder, f"{folder}/store")
        own = f"all.adminpath {folder}\nall.pidpath {folder}\noss.localroot {folder}\n"
        self.hosts[name].write(f"{folder}/cfg", configuration + own)

    def start(self, name):
        for program in ("cmsd", "xrootd"):
            script = 'cd "$3"; "$1" -n "$2" -c cfg </dev/null &>>"$1.log" &'
            self.hosts[name].shell(script, program, name, f"{TOP}/{name}", user="xrootd")

    def kill(self, name):
        host, pattern = self.hosts[name], f"^(cmsd|xrootd) -n {name} "
        host.kill("KILL", host.pids(pattern))
        wait_for(f"{name} to end", lambda: not host.pids(pattern))

    def put(self, file, *servers):
        for name in servers:
            self.hosts[name].write(f"{TOP}/{name}/store/{file}", name)

    def read(self, file, catalogue=None):
        """The level that gave the file, and the server whose copy it is."""
        last = cmssw.read(self.ap, catalogue or self.files, f"/store/{file}")[-1]
        return last.volume, last.content

    def fetch(self, host, file):
        return cmssw.fetch(self.ap, f"root://{host}.testbed.test//store/{file}")

    def settle(self):
        wait_for("both sites to join", lambda: self.command("check").returncode == 0, every=0.5)


@pytest.fixture(scope="module")
def region(pool):
    region = Region(pool.rig)
    grid_storage.control(pool.rig["storage"], "stop")  # It has the port.
    try:
        region.install("federation", FEDERATION)
        region.start("federation")
        wait_for("the federation", lambda: region.hosts["federation"].run("ss", "-Hltn", "sport = 1213"))
        region.install("distant", DISTANT)
        region.start("distant")
        region.ap.write(DROP_IN, (DROP_INS / "50-condor-hooks-xrootd.conf").read_text())
        region.configure()
        region.files, lines = region.catalogue(), region.render("server.cfg")
        for name in ("local", "peer", "stranger"):
            region.install(name, lines)
            region.start(name)
        region.put("far", "distant")
        region.settle()
        wait_for(
            "the distant server", lambda: ":2094" in region.ap.attempt("xrdfs", "conditions", "locate", "*").stdout
        )
        yield region
    finally:
        region.ap.run("rm", "-f", DROP_IN, SITE_FILE)
        region.ap.run("condor_reconfig")
        for name, host in region.hosts.items():
            region.kill(name)
            host.run("rm", "-rf", f"{TOP}/{name}")
        wait_for("the redirector to end", lambda: not region.processes())
        region.ap.run("rm", "-rf", LOG, "/var/spool/xrootd/condor-hooks")
        grid_storage.control(pool.rig["storage"], "start")


@pytest.fixture
def joined(region):
    region.settle()
    return region


def at_once(action, cases):
    with ThreadPoolExecutor(len(cases)) as threads:
        return dict(zip(cases, threads.map(action, cases)))


def test_a_file_at_each_level_is_found_and_the_nearest_copy_wins(joined):
    cases = {
        "local": (LOCAL, "local"),
        "peer": (REGION, "peer"),
        "distant": (REGION, "distant"),  # the redirector itself sends the reader on
        "local,peer,distant": (LOCAL, "local"),
        "peer,distant": (REGION, "peer"),
    }
    for file in cases:
        joined.put(file, *file.split(","))
    assert at_once(joined.read, cases) == cases


def test_local_storage_can_be_a_mounted_folder_or_absent(joined):
    joined.put("mounted", "peer")
    joined.ap.write("/tmp/xrootd-mount/store/mounted", "mount")
    assert joined.read("mounted", joined.catalogue(LOCAL_STORAGE="/tmp/xrootd-mount")) == (LOCAL, "mount")
    assert joined.read("mounted", joined.catalogue(LOCAL_STORAGE="")) == (REGION, "peer")
    joined.ap.run("rm", "-r", "/tmp/xrootd-mount")


def test_a_file_that_is_nowhere_is_not_found_and_nobody_goes_round_in_circles(joined):
    # A loop is nearest when both redirectors remember a copy that is gone.
    joined.put("deleted", "peer")
    assert joined.fetch("conditions", "deleted").content == "peer"  # so the federation finds the region's files
    joined.hosts["peer"].run("rm", f"{TOP}/peer/store/deleted")
    results = at_once(lambda file: cmssw.read(joined.ap, joined.files, f"/store/{file}"), ["never", "deleted"])
    for attempts in results.values():
        assert [attempt.volume for attempt in attempts] == [LOCAL, REGION, GLOBAL]
        assert "conditions.testbed.test:1094" in attempts[1].redirects
        for attempt in attempts:
            assert "Open has returned with status [ERROR] Server responded with an error: [3011]" in attempt.said
            assert len(set(attempt.redirects)) == len(attempt.redirects)


def test_a_server_that_is_not_listed_cannot_join(joined):
    joined.put("forged", "stranger")
    assert joined.fetch("ce", "forged").content == "stranger"
    wait_for("its refusal", lambda: "from ce.testbed.test; permission denied" in joined.log())
    assert joined.read("forged") == (GLOBAL, "")


def test_check_says_what_it_found(joined):
    said = joined.command("check").stdout
    assert f"{PREFIX}SERVERS = 'pe*.testbed.test': joined: peer.testbed.test\n" in said
    assert f"{PREFIX}LOCAL_STORAGE = 'root://storage.testbed.test:1094/': /store is there\n" in said
    assert "not checked" not in said


def test_the_hosts_own_check_asks_the_region_too(joined):
    assert re.search(r"^ok +xrootd .* answer$", joined.ap.attempt("condor-hooks", "check").stdout, re.MULTILINE)
    said = joined.ap.attempt("env", f"_condor_{PREFIX}FEDERATION=ap.testbed.test:1", "condor-hooks", "check").stderr
    assert re.search(rf"^FAIL +xrootd +{PREFIX}FEDERATION = ", said, re.MULTILINE)


def test_check_names_the_knob_with_a_wrong_host_port_or_path(joined):
    cases = {
        ("REDIRECTOR", "storage.testbed.test"): "expected a name of this host",
        ("REDIRECTOR", "ap.testbed.test:1095"): "Connection refused",
        ("CMSD_PORT", "1214"): "expected a cmsd at ap.testbed.test:1214",
        ("SERVERS", "storage.testbed.test ce.testbed.test"): "'ce.testbed.test': expected a server that has joined",
        ("FEDERATION", "typo.testbed.test"): "expected a host name that resolves",
        ("FEDERATION", "conditions.testbed.test:2094"): "this is a data server",
        ("FEDERATION", "storage.testbed.test:22"): "another service has that port",
        ("FEDERATION_CMSD", "conditions.testbed.test+:1214"): "Connection refused",
        ("LOCAL_STORAGE", "root://storage.testbed.test//pnfs"): "has and exports /pnfs/store",
        ("LOCAL_STORAGE", "root://storage.testbed.test//store/cms"): "has and exports /store/cms/store",
        ("LOCAL_STORAGE", "/pnfs"): "expected the folder /pnfs/store",
        ("EXTRA_CONFIG", "/etc/xrootd/missing.cfg"): "No such file",
        ("STATE_DIR", "/var/lib/elsewhere"): "a folder that xrootd can write",
        ("DAEMON_LOG", "/var/log/condor/XrootdLog"): "a folder that xrootd can write",
        ("DAEMON_USERID", "root"): "other than root",
    }
    for (knob, value), done in at_once(lambda case: joined.command("check", **dict([case])), cases).items():
        (line,) = done.stderr.splitlines()
        assert done.returncode == 1
        assert line.startswith(f"condor-hooks: {PREFIX}{knob} = ") and cases[knob, value] in line


def test_the_loss_of_one_sites_server_is_survived_and_then_that_of_the_other(joined):
    for file in ("one", "two"):
        joined.put(f"{file}-in-region", "local", "peer")
        joined.put(f"{file}-and-far", "local", "distant")
        assert joined.fetch("ap", f"{file}-and-far").content == "local"  # which the redirector now remembers
        assert joined.fetch("ap", f"{file}-in-region").content

    def lose(name):
        before = len(joined.log())
        joined.kill(name)
        wait_for("the redirector to notice", lambda: f"@{HOSTS[name]} logged out" in joined.log()[before:])

    try:
        lose("local")
        assert joined.read("one-in-region") == (REGION, "peer")
        assert joined.read("one-and-far") == (REGION, "distant")
        lose("peer")
        assert joined.read("two-and-far") == (REGION, "distant")
    finally:
        for name in ("local", "peer"):
            joined.kill(name)
            joined.start(name)
    joined.settle()
    assert joined.fetch("ap", "two-in-region").content in ("local", "peer")


def test_so_is_a_server_that_falls_silent(joined):
    cases = {"silent-and-peer": (REGION, "peer"), "silent-and-distant": (REGION, "distant")}
    for file, (_, other) in cases.items():
        joined.put(file, "local", other)
    # These clients hang for good if they are sent to such a server, which happens for a file that is remembered.
    if not re.search(r"v5\.8\.[012]\b", joined.ap.shell("xrdcp --version 2>&1")):
        cases["remembered"] = (REGION, "distant")
        joined.put("remembered", "local", "distant")
        assert joined.fetch("ap", "remembered").content == "local"
    host = joined.hosts["local"]
    frozen = host.pids("^(cmsd|xrootd) -n local ")
    host.kill("STOP", frozen)
    try:
        assert at_once(joined.read, cases) == cases
    finally:
        host.kill("CONT", frozen)


@pytest.mark.both_series
def test_nothing_of_the_redirector_runs_as_root_and_it_refuses_to(region):
    pids = [str(pid) for (pid,) in region.processes().values()]
    assert region.ap.run("ps", "-o", "ruser=,euser=,suser=", *pids).split() == ["xrootd"] * 9
    assert "does not run as root" in region.command("daemon").stderr


def test_a_reconfiguration_that_changes_nothing_or_is_wrong_leaves_it_running(region):
    before = region.processes()
    assert f"{PREFIX}CMSD_PORT = 'many'" in region.configure("refused", CMSD_PORT="many")
    assert f"{PREFIX}FEDERATION = 'typo'" in region.configure("refused", FEDERATION="typo")
    region.configure("nothing has changed")
    assert region.processes() == before


@pytest.mark.both_series
def test_a_killed_redirector_comes_back_and_its_servers_with_it(region):
    region.put("again", "peer")
    for victim in ("xrootd", "daemon"):
        before, starts = region.processes(), region.log().count("the redirector serves")
        region.ap.kill("KILL", before[victim])
        wait_for("the next start", lambda starts=starts: region.log().count("the redirector serves") > starts)
        after = region.processes()
        assert all(len(after[name]) == 1 and after[name] != before[name] for name in before)
    assert "ERROR: xrootd ended on signal 9" in region.log()
    region.settle()
    assert region.read("again") == (REGION, "peer")


def test_a_change_takes_effect_and_one_that_cannot_start_is_taken_back(region):
    moved = {"REDIRECTOR": "ap.testbed.test:1096", "EXTRA_CONFIG": "/etc/xrootd/extra.cfg"}
    region.ap.write(moved["EXTRA_CONFIG"], "all.sitename DEMO_REGION\n")
    try:
        region.configure("serves ap.testbed.test:1096", **moved)
        said = region.configure("refused", **moved, CMSD_PORT="9618")
        assert f"{PREFIX}CMSD_PORT = '9618': expected a port that is free" in said
        region.ap.write(moved["EXTRA_CONFIG"], "xrd.port many\n")
        assert f"{PREFIX}EXTRA_CONFIG" in region.configure("refused", **moved)
        assert region.ap.run("xrdfs", "ap:1096", "query", "config", "sitename").strip() == "DEMO_REGION"
    finally:
        region.configure()
        region.ap.run("rm", moved["EXTRA_CONFIG"])


@pytest.mark.both_series
def test_condor_off_stops_it_and_jobs_then_read_from_the_federation(region):
    starts = region.log().count("the redirector serves")
    region.ap.run("condor_off", "-daemon", f"{PREFIX}DAEMON")
    try:
        wait_for("the redirector to end", lambda: not region.processes())
        assert region.log().endswith("Stopped\n")
        # Until then, the federation can send a reader to the region, or make it wait for that.
        wait_for(
            "the federation to drop the region",
            lambda: re.findall(r":(\d+) ", region.ap.attempt("xrdfs", "conditions", "locate", "*").stdout) == ["2094"],
        )
        assert region.read("far") == (GLOBAL, "distant")
    finally:
        region.ap.run("condor_on", "-daemon", f"{PREFIX}DAEMON")
    wait_for("the next start", lambda: region.log().count("the redirector serves") > starts)
