"""The rig is as isolated as the supercomputer that it stands for, and its commands keep their promises."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from condor_hooks.testbed.boot import ADDRESSES, NODES
from condor_hooks.testbed.faults import AGENT
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.root import cache

CHECKOUT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "condor_hooks"]


def connects(host, address, port, seconds=60):
    return host.attempt("timeout", str(seconds), "bash", "-c", f"exec 3<>/dev/tcp/{address}/{port}").returncode == 0


def is_cut_off(host, address, port):
    return not connects(host, address, port, seconds=2)


def command(pool, *arguments, **options):
    environment = {**os.environ, "CONDOR_HOOKS_TESTBED": pool.rig.name}
    return subprocess.run([*COMMAND, "testbed", *arguments], env=environment, capture_output=True, text=True, **options)


def machine():
    """The machine's mounts and interfaces, and the folders and first processes of all demos' rigs."""
    holders = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            holders += [path] if bytes(cache() / "rigs/demo-") in path.read_bytes() else []
    return Path("/proc/self/mounts").read_text(), os.listdir("/sys/class/net"), [*cache().glob("rigs/demo-*")], holders


@pytest.mark.both_series
def test_the_pool_has_the_series_that_was_asked_for(pool, series):
    assert pool.bridge.run("condor_version").split()[1].startswith(f"{series}.")


@pytest.mark.parametrize("name", [*NODES, "login"])
def test_no_host_of_the_supercomputer_reaches_the_grid_site_or_has_htcondor(pool, name):
    host = pool.rig[name]
    assert connects(host, "login", 6817)
    for peer in ("ap", "bridge"):
        assert connects(pool.ap, ADDRESSES[peer]["site"], 9618)
        assert is_cut_off(host, ADDRESSES[peer]["site"], 9618)
    search = ["find", "/usr", "/etc", "-type", "f", "(", "-name", "condor_*", "-o", "-name", "libcondor*", ")"]
    assert pool.ap.run(*search) and not host.run(*search)
    assert not host.pids("^condor_")


def test_the_connected_node_reaches_the_pool_but_cannot_be_reached(pool):
    node = pool.rig["cn3"]
    assert connects(node, "ap", 9618) and connects(pool.login, "cn3", 6818)
    assert is_cut_off(pool.ap, "cn3", 6818)


def test_the_bridge_reaches_the_shared_filesystem_only_through_ssh(pool):
    assert pool.login.path("/gpfs/projects").exists() and not pool.bridge.path("/gpfs").exists()
    assert connects(pool.bridge, "login", 22)
    assert is_cut_off(pool.bridge, "login", 6817)
    assert is_cut_off(pool.bridge, ADDRESSES["cn1"]["hpc"], 6818)


def test_the_bridge_runs_from_the_shipped_drop_in(pool):
    name = "etc/condor/config.d/50-condor-hooks-bridge.conf"
    assert pool.bridge.path(name).read_text() == (CHECKOUT / name).read_text()
    assert name in pool.bridge.run("condor_config_val", "-verbose", "DAEMON_LIST")


def test_the_nodes_run_the_agent_on_the_oldest_and_the_newest_python(idle):
    versions = {}
    for node in NODES:
        agent = min(idle.rig[node].pids(AGENT))
        versions[node] = tuple(map(int, re.findall(r"\d+", idle.rig[node].run(f"/proc/{agent}/exe", "-V"))[:2]))
    assert versions["cn1"] == (3, 6) and versions["cn2"] >= (3, 14)


def test_a_pool_settles_only_once_its_nodes_have_tested_the_new_knobs(site):
    """The next test could otherwise break a node under its self-test, and get one allocation where it expects two."""
    for _ in range(2):  # The collector lags behind the bridge daemon most of the time, but not always.
        folder = site.login.run("mktemp", "-d", "-p", "/gpfs/projects/demo", user="hpcuser").strip()
        site.configure(SELF_TEST=f"sleep 1; mktemp -p {folder}")
        site.settle()
        assert len([*site.login.path(folder).iterdir()]) == len(NODES)


def test_exec_passes_stdin_stdout_and_the_exit_code(pool):
    done = command(
        pool, "exec", "ap", "--user", "alice", "--", "sh", "-c", "id -un; hostname -s; cat; exit 7", input="hi"
    )
    assert (done.returncode, done.stdout) == (7, "alice\nap\nhi")
    assert "has no host 'moon'" in command(pool, "exec", "moon", "--", "true").stderr


def test_up_is_idempotent_but_does_not_pass_one_series_for_another(pool, series):
    before = pool.ap.programs("condor_master")
    assert command(pool, "up").returncode == 0
    assert "testbed down` first" in command(pool, "up", "--condor", str(48 - series)).stderr
    assert pool.ap.programs("condor_master") == before


def test_cut_and_heal(pool):
    assert command(pool, "cut", "cn1", "login").returncode == 0
    try:
        assert is_cut_off(pool.rig["cn1"], "login", 22) and connects(pool.rig["cn2"], "login", 22)
    finally:
        assert command(pool, "heal").returncode == 0
    assert connects(pool.rig["cn1"], "login", 22)


def test_condor_off_evicts_jobs_with_their_signal_and_condor_on_adopts_the_allocations(idle):
    allocations = idle.allocations()
    witness = idle.login.path("/gpfs/projects/demo/off")
    script = "cd /gpfs/projects/demo; [ -s off ] && exit; trap 'echo TERM >off; exit' TERM; touch off; sleep 600 & wait"
    job = idle.submit(script)
    wait_for("the job", witness.exists)
    idle.bridge.run("condor_off")
    try:
        wait_for("the daemons to end", lambda: not idle.bridge.pids("condor_hooks daemon|^condor_start|^ssh "))
        assert (witness.read_text(), idle.slots()) == ("TERM\n", [])
    finally:
        idle.bridge.run("condor_on")
    job.wait(reruns=True)
    assert idle.allocations() == allocations
    assert "Job was interrupted: The slot was stopped: the bridge is shutting down" in job.log


def test_the_demo_runs_from_an_installed_wheel_and_leaves_nothing(tmp_path):
    source = shutil.copytree(
        CHECKOUT,
        tmp_path / "source",
        symlinks=True,
        ignore=shutil.ignore_patterns(".*", "__pycache__", "test-logs", "*.egg-info"),
    )
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, source], check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    package = source / "condor_hooks"
    paths = (Path(folder, name) for folder, _, names in os.walk(package, followlinks=True) for name in names)
    with zipfile.ZipFile(wheel) as archive:
        assert {str(path.relative_to(source)) for path in paths if "__pycache__" not in path.parts} <= {
            *archive.namelist()
        }
    shutil.rmtree(source)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    subprocess.run([tmp_path / "venv/bin/pip", "install", "--quiet", wheel], check=True, capture_output=True)
    before = machine()
    done = subprocess.run([tmp_path / "venv/bin/condor-hooks", "demo"], cwd="/", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for shown in (r"slot1@cn1-\w+@bridge\S+ +T3_DEMO_HPC", "Hello from cn[12]", "to bridge: Network is unreachable"):
        assert re.search(shown, done.stdout)
    assert machine() == before


@pytest.mark.parametrize("moment", ["Creating hosts", "Waiting for the bridge"])
def test_ctrl_c_ends_the_demo_and_leaves_nothing(moment):
    before = machine()
    with subprocess.Popen(
        [*COMMAND, "demo"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as demo:
        next(line for line in demo.stdout if moment in line)
        assert moment == "Creating hosts" or machine() != before
        os.killpg(demo.pid, signal.SIGINT)
        assert (demo.wait(60), demo.stderr.read()) == (130, "condor-hooks: interrupted\n")
    assert machine() == before
