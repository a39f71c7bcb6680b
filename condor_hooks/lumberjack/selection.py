"""Chooses about as many idle jobs as one allocation can finish."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable

import classad2

from condor_hooks.condor.ads import value
from condor_hooks.condor.pool import Pool
from condor_hooks.provision import batches
from condor_hooks.provision.matching import ModelSlot, matches

MAX_JOBS = 20000  # that are looked at for one batch
_OVERHEAD = 2  # seconds, for which each job has its slot without running


def choose(pool: Pool, schedd: str, model: ModelSlot, constraint: str) -> list[str]:
    jobs = pool.jobs(schedd, f"{batches.candidates(model.kind.site_name)} && ({constraint})", MAX_JOBS)
    return fill(model, jobs)


def fill(model: ModelSlot, jobs: Iterable[classad2.ClassAd]) -> list[str]:
    """The owners take turns. Each one's jobs come in the schedd's order."""
    by_owner = collections.defaultdict(list)
    for job in jobs:
        by_owner[str(value(job, "Owner"))].append(job)
    queues = [sorted(own, key=_rank) for _, own in sorted(by_owner.items())]
    room, chosen = model.node_type.nodes * model.longest, []
    for job in (job for turn in itertools.zip_longest(*queues) for job in turn if job is not None):
        for match in matches(job, [model]):
            share = max(need / have for need, have in zip(match.size, model.size) if have)
            cost = share * min((match.run_time or model.node_type.export_run_time) + _OVERHEAD, model.longest)
            if cost <= room * (1 + 1e-9):
                room -= cost
                chosen.append(f"{job['ClusterId']}.{job['ProcId']}")
    return chosen


def _rank(job: classad2.ClassAd) -> tuple[float, int, int]:
    priority = value(job, "JobPrio")
    return -priority if type(priority) in (int, float) else 0, job["ClusterId"], job["ProcId"]
