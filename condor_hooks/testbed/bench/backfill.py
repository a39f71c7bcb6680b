"""How soon a job runs while Slurm keeps its free node for another user's large job."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from condor_hooks.testbed.bench import Figure
from condor_hooks.testbed.host import wait_for
from condor_hooks.testbed.pool import Pool

_GAP = 4  # minutes


@contextlib.contextmanager
def blocked_queue(pool: Pool, minutes: int) -> Iterator[None]:
    """One node is busy for so long, and a job that needs both waits for it."""

    def submit(nodes: int, seconds: int, state: str) -> str:
        options = "--parsable", "--exclusive", "--chdir=/tmp", "--output=/dev/null", "--partition=main"
        job = pool.login.run("sbatch", *options, f"--nodes={nodes}", f"--time={minutes}", f"--wrap=sleep {seconds}")
        wait_for(f"a job that is {state}", lambda: state in pool.login.run("squeue", "-hj", job.strip(), "-o", "%T"))
        return job.strip()

    jobs = submit(1, 60 * minutes, "RUNNING"), submit(2, 1, "PENDING")
    try:
        yield
    finally:
        pool.login.attempt("scancel", *reversed(jobs))


def run(pool: Pool) -> Iterator[Figure]:
    pool.hold_nodes(False)
    ranged, whole = _time_to_finish(pool, "2m"), _time_to_finish(pool, "0")
    yield Figure(f"a job's time behind a gap of {_GAP} min, with the whole LIFETIME", whole, "s")
    yield Figure("the same with a BACKFILL_LIFETIME of 2 min, compared with that", ranged / whole, "x", at_most=0.5)


def _time_to_finish(pool: Pool, least: str) -> float:
    pool.configure(BACKFILL_LIFETIME=least, DRAIN_PERIOD="10s", IDLE_TIMEOUT="1m")
    pool.bridge.run("condor-hooks", "drain", "DEMO")
    wait_for("no allocation", lambda: not (pool.status()["allocations"] or pool.login.run("squeue", "-h")))
    pool.bridge.run("condor-hooks", "resume", "DEMO")
    with blocked_queue(pool, _GAP):
        began = time.monotonic()
        pool.submit("true").wait(timeout=2 * 60 * _GAP)
        return time.monotonic() - began
