"""The real bridge daemon, over real SSH, against thousands of synthetic nodes and hooks."""

from __future__ import annotations

import json
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from condor_hooks.testbed.bench import DAEMON, Figure, cpu_seconds
from condor_hooks.testbed.boot import PACKAGE
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import SLOT_LIST, Pool

SIZES = ((300, 2000), (3000, 20000))
HEARTBEAT = 20  # the default
_SYNTHETIC = "condor_hooks.testbed.bench.synthetic"


@dataclass(frozen=True)
class _Load:
    cpu: float
    memory_mb: float
    tick_ms: float
    operations: float


def run(pool: Pool, sizes: Sequence[tuple[int, int]] = SIZES) -> Iterator[Figure]:
    replace_slurm(pool)
    _stop_slots(pool)
    for nodes, jobs in sizes:
        yield from _hold(pool, nodes, jobs)


def _hold(pool: Pool, nodes: int, jobs: int) -> Iterator[Figure]:
    knobs: dict[str, object] = {"ALLOCATIONS": nodes, "MAX_ALLOCATIONS": nodes, "POLICY": "fixed"}
    knobs |= {"HEARTBEAT_INTERVAL": HEARTBEAT, "HEARTBEAT_TIMEOUT": "5m", "LINK_TIMEOUT": "60s"}
    pool.configure(**knobs, BATCH_POLL_INTERVAL="0.1s")
    wait_for(f"{nodes} nodes", lambda: _slots(pool) == nodes, 1200, 1)
    pool.configure(**knobs, BATCH_POLL_INTERVAL="20s")
    empty = _measure(pool)
    pool.bridge.run("python3", "-m", _SYNTHETIC, "hooks", str(jobs), timeout=1800)
    wait_for_jobs(pool, jobs)
    busy = _measure(pool)
    lost = pool.bridge_log().count("is gone: it has been silent")
    pool.bridge.kill("KILL", pool.bridge.pids(_SYNTHETIC))
    wait_for_jobs(pool, 0)

    label = f"{nodes} allocations, {jobs} jobs"
    yield Figure(f"{label}: daemon and ssh CPU", 100 * busy.cpu, "% of a core")
    yield Figure(f"{label}: daemon memory", busy.memory_mb, "MB")
    yield Figure(f"{label}: time per tick", busy.tick_ms, "ms")
    yield Figure(f"{label}: remote operations", busy.operations, "/s")
    yield Figure(f"{label}: those against no job at all", busy.operations / empty.operations, "x", at_most=1.1)
    yield Figure(f"{label}: nodes given up by mistake", lost, at_most=0)


def wait_for_jobs(pool: Pool, jobs: int) -> None:
    running = pool.login.path("/run/synthetic-jobs")
    wait_for(f"{jobs} jobs on the nodes", lambda: running.read_text() == str(jobs), 600, 1)


def _stop_slots(pool: Pool) -> None:
    pool.bridge.run("condor_off", "-daemon", "CONDOR_HOOKS_SLOTS")
    wait_for("the supervisor to end", lambda: not pool.bridge.pids("condor_hooks daemon slots"))
    pool.bridge.write("/etc/condor/config.d/98-no-slots.conf", "MASTER.DAEMON_LIST = MASTER, CONDOR_HOOKS_BRIDGE\n")


def replace_slurm(pool: Pool) -> None:
    """After this, the rig is good for nothing else."""
    pool.configure(POLICY="fixed", ALLOCATIONS=0)
    pool.settle(0)
    shutil.copytree(
        PACKAGE, pool.login.path("/opt/synthetic/condor_hooks"), ignore=shutil.ignore_patterns("__pycache__")
    )
    pool.login.shell(
        "install -d -o hpcuser /run/synthetic-queue; install -o hpcuser /dev/null /run/synthetic-jobs\n"
        "for name in sbatch squeue scancel; do install /opt/testbed/synthetic-slurm.sh /usr/local/bin/$name; done"
    )
    pool.login.shell(
        f"PYTHONPATH=/opt/synthetic setsid python3 -m {_SYNTHETIC} nodes &>/tmp/nodes.log &", user="hpcuser"
    )


def _slots(pool: Pool) -> int:
    return pool.bridge.path(SLOT_LIST).read_bytes().count(b'"first_uid"')


def _measure(pool: Pool) -> _Load:
    def sample() -> tuple[float, float, dict[str, float]]:
        path = pool.bridge.path("/var/lib/condor-hooks/bridge/statistics.json")
        last = path.read_text()
        wait_for("new statistics", lambda: path.read_text() != last, every=0.05)
        counts = json.loads(path.read_text())
        return counts["time"], cpu_seconds(pool.bridge, f"{DAEMON}|^ssh "), counts["sites"]["DEMO"]

    time.sleep(HEARTBEAT)  # until the last change is no longer recent
    began, cpu_before, before = sample()
    time.sleep(2 * HEARTBEAT - 2.5)
    ended, cpu_after, after = sample()
    (pid,) = pool.bridge.programs(DAEMON)
    resident = re.findall(r"VmRSS:\s*(\d+)", pool.bridge.path(f"/proc/{pid}/status").read_text())[0]
    change = {name: after[name] - before[name] for name in ("ticks", "tick_seconds", "operations")}
    return _Load(
        cpu=(cpu_after - cpu_before) / (ended - began),
        memory_mb=int(resident) / 1024,
        tick_ms=1000 * change["tick_seconds"] / change["ticks"],
        operations=change["operations"] / (ended - began),
    )
