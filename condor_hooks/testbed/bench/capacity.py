"""What a full bridge costs, with real startds, starters, shadows and hooks. Only the nodes are synthetic."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from condor_hooks.common.errors import Error
from condor_hooks.hook import calls
from condor_hooks.testbed.bench import Figure, cpu_seconds, memory_kb, scale
from condor_hooks.testbed.faults import Faults, repeatedly
from condor_hooks.testbed.host import Host, wait_for
from condor_hooks.testbed.pool import EVICTED, HELD, Cluster, Pool

JOBS_PER_NODE = 7
_NODES_PER_STEP = 9
# The ramp stops at any of these, which are the whole machine's.
_LEAST_FREE_GB, _MOST_PROCESSES, _MOST_LOAD = 4, 20_000, 50
_PATIENCE = 1800
_RUNNING = f'ChirpCondorHooksPhase == "{calls.RUNNING}"'
# The testbed's short timers would cost more than the jobs do. All but the negotiator's go back to their defaults.
_CONDOR_TIMERS = """UPDATE_INTERVAL = 300
POLLING_INTERVAL = 5
SEC_CREDENTIAL_REFRESH = 300
MachineMaxVacateTime = 600
SCHEDD_INTERVAL = 300
SHADOW_QUEUE_UPDATE_INTERVAL = 900
SHADOW_CHECKPROXY_INTERVAL = 600
NEGOTIATOR_INTERVAL = 10
NEGOTIATOR_CYCLE_DELAY = 5
"""
_SITE_TIMERS = {
    "HEARTBEAT_INTERVAL": "20s",
    "HEARTBEAT_TIMEOUT": "5m",
    "LINK_TIMEOUT": "60s",
    "USAGE_INTERVAL": "5m",
    "QUEUE_POLL_INTERVAL": "1m",
    "BATCH_POLL_INTERVAL": "20s",
}


def run(pool: Pool, nodes: int, progress: Callable[[str], None], quiet_seconds: float = 300) -> Iterator[Figure]:
    """A tenth of the nodes, and then all. `quiet_seconds` spans one round of HTCondor's updates."""
    scale.replace_slurm(pool)
    for host in (pool.ap, pool.bridge):
        host.write("/etc/condor/config.d/98-timers.conf", _CONDOR_TIMERS)
    pool.ap.run("condor_reconfig")
    for size in sorted({math.ceil(nodes / 10), nodes}):
        trial = _Trial(pool, progress)
        seconds = trial.fill(size)
        label = f"{trial.nodes} nodes, {trial.jobs} jobs"
        yield Figure(f"nodes that fit under the machine's caps, of {size}", trial.nodes, at_least=size)
        yield Figure(f"{label}: time to fill", seconds, "s")
        for part in (trial.rest(quiet_seconds), trial.restart(), trial.end_at_once()):
            for figure in part:
                yield Figure(f"{label}: {figure.name}", figure.value, figure.unit, figure.at_most)


class _Trial:
    def __init__(self, pool: Pool, progress: Callable[[str], None]) -> None:
        self._pool, self._progress = pool, progress
        self._clusters: list[Cluster] = []
        self.nodes = self.jobs = 0

    def fill(self, nodes: int) -> float:
        pool, began = self._pool, time.monotonic()
        pool.bridge.run("condor-hooks", "resume", "DEMO")
        knobs = {**_SITE_TIMERS, "POLICY": "fixed", "ALLOCATIONS": nodes, "MAX_ALLOCATIONS": nodes}
        pool.configure(**{**knobs, "BATCH_POLL_INTERVAL": "1s"})
        wait_for(f"{nodes} slots", lambda: self._slots("CondorHooksReady") == nodes, _PATIENCE, 3)
        pool.configure(**knobs)
        while self.nodes < nodes:
            if cap := _cap_reached():
                self._progress(f"Stopping at {self.nodes} nodes: {cap}")
                break
            step = min(_NODES_PER_STEP, nodes - self.nodes)
            self._clusters.append(pool.submit("true", "request_cpus = 8", jobs=step * JOBS_PER_NODE))
            self.nodes, self.jobs = self.nodes + step, self.jobs + step * JOBS_PER_NODE
            wait_for(f"{self.jobs} jobs", lambda: self._queued(_RUNNING) == self.jobs, _PATIENCE, 2)
            self._progress(f"{self.jobs} jobs run after {time.monotonic() - began:.0f} s")
        scale.wait_for_jobs(pool, self.jobs)
        return time.monotonic() - began

    def rest(self, seconds: float) -> Iterator[Figure]:
        hosts = {"the bridge": self._pool.bridge, "the access point": self._pool.ap}
        began, before = time.monotonic(), {name: cpu_seconds(host, ".") for name, host in hosts.items()}
        time.sleep(seconds)
        for name, host in hosts.items():
            share = (cpu_seconds(host, ".") - before[name]) / (time.monotonic() - began)
            yield Figure(f"CPU of {name}", 100 * share, "% of a core")
        for name, host in hosts.items():
            memory = sum(memory_kb(host, pid, "smaps_rollup", "Pss") for pid in host.pids("."))
            yield Figure(f"memory of {name}", memory * 1024 / 1e6, "MB")
        descriptors = [*_descriptors(self._pool.bridge)]
        yield Figure("processes on the bridge", len(descriptors))
        yield Figure("descriptors on the bridge", sum(descriptors))
        yield Figure("most descriptors of one process", max(descriptors))

    def restart(self) -> Iterator[Figure]:
        """The daemon has recovered once it has exchanged orders and reports, and every node may take jobs."""
        path, began = self._pool.bridge.path("/var/lib/condor-hooks/bridge/statistics.json"), time.monotonic()
        Faults(self._pool).kill_daemon()
        restarted = time.time()

        def recovered() -> bool:
            found = json.loads(path.read_text())
            site = found["sites"]["DEMO"]
            return bool(found["time"] > restarted and site["ticks"] > 1 and not site["node_problems"])

        wait_for("the daemon to recover", recovered, _PATIENCE, 0.1)
        yield Figure("time to recover from a killed daemon", time.monotonic() - began, "s")
        time.sleep(2 * scale.HEARTBEAT)
        yield Figure("jobs evicted or held so far", self._events(EVICTED) + self._events(HELD), at_most=0)

    def end_at_once(self) -> Iterator[Figure]:
        """The drain keeps new allocations from taking the jobs again."""
        pool, loads, free = self._pool, [0.0], [_free_gb()]

        def watch() -> None:
            loads.append(os.getloadavg()[0])
            free.append(_free_gb())

        def is_left(count: Callable[[str], int], constraint: str) -> bool:
            if min(free) < _LEAST_FREE_GB:
                raise Error(f"less than {_LEAST_FREE_GB} GB of memory was free while the allocations ended")
            return count(constraint) > 0

        pool.bridge.run("condor-hooks", "drain", "DEMO")
        began = time.monotonic()
        with repeatedly(watch, 1):
            pool.login.shell("rm /run/synthetic-queue/*")
            wait_for("the jobs to be idle", lambda: not is_left(self._queued, "JobStatus == 2"), _PATIENCE, 2)
            requeued = time.monotonic() - began
            wait_for("the slots to go", lambda: not is_left(self._slots, "true"), _PATIENCE, 2)
        yield Figure("all allocations end: time until no job runs", requeued, "s")
        yield Figure("all allocations end: time until no slot is left", time.monotonic() - began, "s")
        yield Figure("all allocations end: highest load", max(loads))
        yield Figure("all allocations end: most further memory", 1000 * (free[0] - min(free)), "MB")
        yield Figure("all allocations end: jobs not idle again", self.jobs - self._queued("JobStatus == 1"), at_most=0)
        pool.ap.run("condor_rm", "-all")
        wait_for("an empty queue", lambda: not self._queued("true"), _PATIENCE, 1)

    def _events(self, number: int) -> int:
        return sum(cluster.count(number) for cluster in self._clusters)

    def _queued(self, constraint: str) -> int:
        return len(self._pool.ap.run("condor_q", "-all", "-constraint", constraint, "-af", "ProcId").split())

    def _slots(self, constraint: str) -> int:
        ours = f"PartitionableSlot && CondorHooksSite isnt undefined && {constraint}"
        return len(self._pool.ap.run("condor_status", "-constraint", ours, "-af", "Name").split())


def _descriptors(host: Host) -> Iterator[int]:
    for pid in host.pids("."):
        with contextlib.suppress(OSError):  # it has ended
            yield len(os.listdir(host.path(f"/proc/{pid}/fd")))


def _free_gb() -> float:
    return int(re.findall(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())[0]) * 1024 / 1e9


def _cap_reached() -> str:
    if _free_gb() < _LEAST_FREE_GB:
        return f"less than {_LEAST_FREE_GB} GB of memory is free"
    if sum(name.isdigit() for name in os.listdir("/proc")) > _MOST_PROCESSES:
        return f"over {_MOST_PROCESSES} processes run"
    return f"the load is over {_MOST_LOAD}" if os.getloadavg()[0] > _MOST_LOAD else ""
