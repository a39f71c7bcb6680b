"""Lumberjack's round trip beside the split starter, and how its steps on the access point grow with the jobs."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

from condor_hooks.common.errors import Error
from condor_hooks.testbed import batches
from condor_hooks.testbed.bench import Figure
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import SPLIT, TERMINATED, Cluster, Pool

_JOBS, _MANY = 1000, 10000
_IN_A_BUNDLE = 1000


def round_trip(pool: Pool) -> Iterator[Figure]:
    """From no allocation to the last job's event at home, on the same two nodes."""
    pool.hold_nodes(False)
    batches.configure(pool, TYPE_EXPORT_NODES=2, TYPE_EXPORT_EXPORT_RUN_TIME="1s", IDLE_TIMEOUT="10s")
    seconds = {}
    for site in (batches.EXPORT, SPLIT):
        wait_for("the allocations to end", lambda: not pool.allocations())
        began, job = time.monotonic(), pool.submit("echo $1", "arguments = $(Process)", site=site, jobs=_JOBS)
        job.wait(times=_JOBS, timeout=3600, reruns=True)
        seconds[site] = time.monotonic() - began
        _expect_outputs(job, _JOBS)
    yield Figure(f"{_JOBS} short jobs on split slots", seconds[SPLIT], "s")
    yield Figure("there and back in a batch", seconds[SPLIT] / seconds[batches.EXPORT], "x that rate")
    pool.configure()


def growth(pool: Pool) -> Iterator[Figure]:
    """By hand. The results are made up, so that no job has to run."""
    times = {jobs: _export_and_import(pool, jobs) for jobs in (_JOBS, _MANY)}
    for number, step in enumerate(("export", "import")):
        yield Figure(f"{step} of {_JOBS} jobs", times[_JOBS][number], "s")
        factor = times[_MANY][number] / times[_JOBS][number]
        yield Figure(f"{step} of {_MANY} jobs", factor, "x that", at_most=1.2 * _MANY / _JOBS)


PARTS: dict[str, Callable[[Pool], Iterator[Figure]]] = {"round-trip": round_trip, "growth": growth}


def _export_and_import(pool: Pool, jobs: int) -> tuple[float, float]:
    job, folder = pool.submit("true", site=batches.EXPORT, jobs=jobs), f"/root/batch.{jobs}"
    began = time.monotonic()
    name = batches.export(pool.ap, folder)
    exported = time.monotonic() - began
    for start in range(0, jobs, _IN_A_BUNDLE):
        numbers = range(start, start + _IN_A_BUNDLE)
        results = [(batches.completed(f"{job.id}.{n}"), {"stdout": b"%d\n" % n, "stderr": b""}) for n in numbers]
        batches.write_bundle(pool.ap.path(folder), name, results)
    began = time.monotonic()
    pool.ap.run("condor-hooks", "lumberjack", "import", folder, timeout=900)
    imported = time.monotonic() - began
    _expect_outputs(job, jobs)
    wait_for("an empty queue", lambda: not pool.ap.run("condor_q", "-all", "-limit", "1", "-af", "ClusterId"), 600, 2)
    return exported, imported


def _expect_outputs(job: Cluster, jobs: int) -> None:
    if job.count(TERMINATED) != jobs or any(job.read(f"out.{number}") != f"{number}\n" for number in range(jobs)):
        raise Error(f"the jobs of cluster {job.id} have not each completed once, with their output")
