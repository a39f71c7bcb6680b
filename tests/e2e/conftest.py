"""One rig serves many tests. Its first node has the oldest Python that the agent supports, its second the newest."""

import os
import re
import shutil
from pathlib import Path

import apps
import pytest

from condor_hooks.testbed import gpus
from condor_hooks.testbed.faults import Faults
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import Pool
from condor_hooks.testbed.rig import Rig

# Every starter asks each plugin for its ad, and those for Box, Google Drive and OneDrive take half a second of CPU.
PLUGINS = "FILETRANSFER_PLUGINS = $(LIBEXEC)/curl_plugin, $(LIBEXEC)/data_plugin\n"
# A collector otherwise forks for every query, and tests ask several times a second.
COLLECTOR = "COLLECTOR_QUERY_WORKERS = 0\n"
# Tests steer their jobs through files in this folder.
GATES = "CONDOR_HOOKS_SITE_DEMO_BINDS = /gpfs/projects/demo\n"


@pytest.fixture(scope="session")
def series(request):
    return request.param


@pytest.fixture(scope="session")
def pool(series):
    pythons = {"cn1": apps.install("python-oldest"), "cn2": apps.install("python-newest")}
    with Rig(f"tests-{os.getpid()}").running(series) as rig:
        for node, folder in pythons.items():
            rig[node].run("ln", "-s", f"{folder}/python3", "/usr/local/bin/python3")
        for name in ("ap", "bridge", "ce", "peer", "conditions", "storage"):
            rig[name].write("/etc/condor/config.d/01-plugins.conf", PLUGINS)
        with rig["bridge"].path("/opt/testbed/startd.conf").open("a") as connected_startd:
            connected_startd.write(PLUGINS)
        rig["bridge"].write("/etc/condor/config.d/91-gates.conf", GATES)
        rig["ap"].write("/etc/condor/config.d/02-collector.conf", COLLECTOR)
        rig["ap"].run("condor_reconfig")
        pool = Pool(rig)
        pool.hold_nodes()
        yield pool


@pytest.fixture(scope="session")
def faults(pool):
    return Faults(pool)


@pytest.fixture(scope="session")
def credentials(pool):
    """Gives alice an X.509 proxy, and an OAuth token for the service "demo" in a real condor_credd."""
    ap = pool.ap
    ap.shell(
        "umask 077; openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=alice -keyout key -out cert 2>&1\n"
        "cat cert key >proxy.pem",
        user="alice",
    )
    ap.shell("install -d -m 2770 -g condor /var/lib/condor/oauth /var/lib/condor/oauth/alice")
    for name in ("alice/demo.top", "alice/demo.use", "CREDMON_COMPLETE"):
        ap.write(f"/var/lib/condor/oauth/{name}", '{"access_token": "first-secret"}', 0o600)
    knobs = "DAEMON_LIST = $(DAEMON_LIST), CREDD\nSEC_CREDENTIAL_DIRECTORY_OAUTH = /var/lib/condor/oauth\n"
    ap.write("/etc/condor/config.d/30-credd.conf", knobs)
    ap.run("condor_reconfig")
    wait_for("condor_credd", lambda: ap.attempt("condor_store_cred", "query-oauth", user="alice").returncode == 0)


@pytest.fixture
def two_gpus(pool):
    """Of different models, behind the fake driver on cn2."""
    gpus.install(pool.rig["cn2"], gpus.state([gpus.T4, gpus.V100]))
    yield gpus.T4, gpus.V100
    gpus.remove(pool.rig["cn2"])


@pytest.fixture
def idle(pool):
    """A pool with no jobs and two ready nodes, before the test and after it."""
    pool.settle()
    wait_for("earlier tests' starters to end", lambda: not pool.bridge.pids("^condor_starter"))
    yield pool
    pool.ap.attempt("condor_rm", "-all")
    wait_for("an empty queue", lambda: not pool.ap.run("condor_q", "-all", "-af", "ClusterId"))


@pytest.fixture
def site(idle):
    """The same, for a test that changes the bridge's configuration."""
    yield idle
    idle.ap.attempt("condor_rm", "-all")
    idle.configure()


@pytest.fixture(scope="module")
def on_demand(pool):
    """The testbed as it comes up: allocations follow the idle jobs."""
    pool.hold_nodes(False)
    yield pool
    pool.bridge.run("condor-hooks", "resume", "DEMO")
    pool.hold_nodes()


@pytest.fixture
def empty(on_demand):
    """No job and no allocation, before the test and after it. The test may change the configuration."""
    pool = on_demand

    def clear():
        pool.ap.attempt("condor_rm", "-all")
        pool.bridge.run("condor-hooks", "drain", "DEMO")
        wait_for("the site to drain", lambda: not (pool.status()["allocations"] or pool.allocations() or pool.slots()))
        wait_for("an empty queue", lambda: not pool.ap.run("condor_q", "-all", "-af", "ClusterId"))

    if pool.status()["order"] != "draining":
        clear()
    pool.bridge.run("condor-hooks", "resume", "DEMO")
    yield pool
    try:
        clear()
    finally:
        pool.configure()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """An idle rig would take CPU from the loopback and unit tests, which come after the last that needs it."""
    pool = (item.funcargs or {}).get("pool")
    result = yield
    if pool is not None and nextitem is not None and nextitem.path.parent != item.path.parent:
        pool.rig.down()
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    pool = getattr(item, "funcargs", {}).get("pool")
    if report.failed and pool is not None and pool.ap.path("/").exists():
        kept = Path("test-logs", str(pool.rig.series), re.sub(r"\W+", "-", item.name))
        shutil.rmtree(kept, ignore_errors=True)
        for host, folder in ((pool.ap, "/var/log/condor"), (pool.bridge, "/var/log/condor"), (pool.login, "/var/log")):
            shutil.copytree(host.path(folder), kept / host.name, symlinks=True)
        for gateway in ("ce", "peer"):
            for folder in pool.rig[gateway].path("/var/log").glob("condor*"):
                shutil.copytree(folder, kept / gateway / folder.name, symlinks=True)
        report.sections.append((f"bridge log (more in {kept})", "\n".join(pool.bridge_log().splitlines()[-25:])))
    return report
