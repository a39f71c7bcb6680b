"""Finds a job, and gathers what `answers` needs to say why it is not running at a site."""

from __future__ import annotations

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import classad2

from condor_hooks.admin.answers import Answer, Evidence, answer
from condor_hooks.admin.preview import Outlook
from condor_hooks.admin.site_status import read_status
from condor_hooks.common.errors import Error
from condor_hooks.condor.ads import value
from condor_hooks.condor.clauses import Clauses
from condor_hooks.condor.job_id import JobId
from condor_hooks.condor.pool import Pool
from condor_hooks.config import access
from condor_hooks.config.settings import Bridge, Site
from condor_hooks.provision import sharing
from condor_hooks.provision.demand import Demand, JobShape, SlotKind, kind_of
from condor_hooks.provision.matching import ModelSlot
from condor_hooks.provision.records import SUBMIT
from condor_hooks.provision.settings import DEMAND
from condor_hooks.provision.slot import SPLITTABLE

_PLENTY = 10**9  # jobs, so that only a cap or the budget ends the submissions


def why(bridge: Bridge, sites: Sequence[Site], job_id: JobId) -> list[Answer]:
    """One answer for each site and each schedd that has such a job. Of a cluster, an idle job is taken."""
    found: dict[Pool, dict[str, classad2.ClassAd]] = {}
    problems: list[str] = []
    for pool in dict.fromkeys(map(access.pool, sites)):
        named = [name for site in sites if access.pool(site) == pool for name in site.schedds]
        found[pool] = _find(pool, job_id, named, problems)
    if not any(found.values()):
        advice = f"`condor-hooks logs {job_id}` shows whether it has run here"
        raise Error("; ".join([f"no schedd {'that answers ' * bool(problems)}has the job {job_id}", *problems, advice]))
    return [
        answer(_evidence(bridge, site, schedd, job))
        for site in sites
        for schedd, job in found[access.pool(site)].items()
    ]


def _find(pool: Pool, job_id: JobId, named: Sequence[str], problems: list[str]) -> dict[str, classad2.ClassAd]:
    try:
        schedds = [job_id.schedd] if job_id.schedd else sorted({*named, *pool.schedds()})
    except Error as error:
        problems.append(f"the collector cannot be read: {error}")
        return {}
    jobs = {}
    with ThreadPoolExecutor(8) as threads:
        for schedd, reply in [(schedd, threads.submit(pool.job, schedd, job_id)) for schedd in schedds]:
            try:
                if (job := reply.result()) is not None:
                    jobs[schedd] = job
            except Error as error:
                problems.append(f"the schedd {schedd} cannot be read: {error}")
    return jobs


def _earlier_site(outlook: Outlook, job: classad2.ClassAd, now: float) -> str:
    is_splittable = Clauses(job, job).holds(SPLITTABLE.replace("TARGET.", "MY."))
    others = sharing.takers(job, outlook.queues.earlier(now))
    able = (other for other in others if is_splittable or not other.model.node_type.workload.slots_on_bridge)
    return next((other.site for other in able if not other.unplaced), "")


def _evidence(bridge: Bridge, site: Site, schedd: str, job: classad2.ClassAd) -> Evidence:
    outlook, now = Outlook(bridge, site), time.time()
    held = outlook.situation.held
    planned = [SlotKind(name, node_type.site_name) for name, node_type in site.types.items()]
    kinds = [kind for kind in dict.fromkeys([*planned, *map(kind_of, held)]) if kind.node_type in site.types]

    def limit(model: ModelSlot) -> str:
        node_type = model.node_type
        is_shared = node_type.policy == DEMAND and not node_type.workload.exports
        is_shared &= now - (value(job, "EnteredCurrentStatus") or 0) < sharing.patience(site.limits.max_job_wait)
        if is_shared and (site_id := _earlier_site(outlook, job, now)):
            return f"it is left to {site_id}, which comes earlier in CONDOR_HOOKS_SITES"
        shape = JobShape(model.request(job), model.run_time(job) or 0, frozenset([model.kind]))
        plan = outlook.decide(Demand({shape: _PLENTY}))
        if any((decision.action, decision.node_type) == (SUBMIT, node_type.id) for decision in plan.decisions):
            return ""
        note = plan.notes.get(node_type.id, "")
        by_policy = note if node_type.policy == DEMAND else f"POLICY is {node_type.policy}, and {note}"
        return plan.refusals.get(node_type.id, by_policy)

    slots = access.pool(site).slots(f'PartitionableSlot && CondorHooksSite == "{site.id}"')
    models = [outlook.queues.model(kind, now) for kind in kinds]
    return Evidence(site, read_status(bridge, site), schedd, job, models, slots, held, limit, now)
