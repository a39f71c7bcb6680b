"""Why a job is not running at a site, in a sentence. Nothing here does I/O."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import classad2

from condor_hooks.common.durations import format_duration
from condor_hooks.condor.ads import value
from condor_hooks.condor.clauses import Clauses
from condor_hooks.config.settings import Site
from condor_hooks.provision import batches, refusals
from condor_hooks.provision.demand import kind_of, longest_job
from condor_hooks.provision.matching import ModelSlot, matches
from condor_hooks.provision.records import LiveAllocation
from condor_hooks.provision.settings import DEMAND
from condor_hooks.status.diagnosis import site_obstacle, waiting
from condor_hooks.status.records import SiteStatus

RUNS, WAITS, REFUSED, NOT_IDLE = "runs", "waits", "refused", "not idle"
_VERBS = {RUNS: "runs", WAITS: "waits", REFUSED: "cannot run", NOT_IDLE: "does not run"}
_IDLE, _REMOVED, _COMPLETED, _HELD = 1, 3, 4, 5
_NO_SLOT_UNIVERSES = {7: "scheduler", 9: "grid", 12: "local"}
_PHASES = {
    "sending": "its input is on its way to the node",
    "returning": "its output is on its way back",
    "staging out": "its output waits in the bridge's transfer queue",
}


class Answer(NamedTuple):
    """The field names are the keys of `condor-hooks why --json`."""

    job: str
    schedd: str
    site: str
    verdict: str
    reason: str

    def sentence(self, with_schedd: bool) -> str:
        job = f"{self.job} of {self.schedd}" if with_schedd else self.job
        return f"Job {job} {_VERBS[self.verdict]} at {self.site}: {self.reason.rstrip('.')}."


@dataclass(frozen=True)
class Evidence:
    site: Site
    status: SiteStatus
    schedd: str
    job: classad2.ClassAd
    models: Sequence[ModelSlot]
    slots: Sequence[classad2.ClassAd]  # the site's partitionable ones
    held: Sequence[LiveAllocation]
    limit: Callable[[ModelSlot], str]  # what keeps the bridge from submitting one more allocation for the job
    now: float


def answer(evidence: Evidence) -> Answer:
    job = evidence.job
    site_names = {model.kind.site_name for model in evidence.models}
    verdict, reason = _of_state(job, evidence.slots, site_names) or _of_idle_job(evidence)
    return Answer(f"{job['ClusterId']}.{job['ProcId']}", evidence.schedd, evidence.site.id, verdict, reason)


def _of_state(job: classad2.ClassAd, slots: Sequence[classad2.ClassAd], site_names: set[str]) -> tuple[str, str] | None:
    state = value(job, "JobStatus")
    if state == _HELD:
        return NOT_IDLE, f"it is held: {value(job, 'HoldReason')}"
    if state in (_REMOVED, _COMPLETED):
        return NOT_IDLE, "it has been removed" if state == _REMOVED else "it has completed"
    if universe := _NO_SLOT_UNIVERSES.get(value(job, "JobUniverse")):
        return REFUSED, f"a job of the {universe} universe takes no slot"
    if copy := value(job, "RoutedToJobId"):
        return NOT_IDLE, f"the job router has handed it on as the job {copy}"
    if value(job, "Managed") == "External" and (batch := value(job, batches.BATCH)):
        where = f"it is exported to {value(job, batches.EXPORTED_TO)}, in the batch of the allocation {batch}"
        return NOT_IDLE if site_names.isdisjoint([value(job, batches.EXPORTED_TO)]) else RUNS, where
    if state == _IDLE:
        return None
    host = str(value(job, "RemoteHost"))
    for slot in slots:
        if str(value(slot, "Name")).partition("@")[2] == host.partition("@")[2]:
            phase = _PHASES.get(str(value(job, "ChirpCondorHooksPhase")))
            if value(job, "TransferQueued"):
                phase = "its files wait in the schedd's transfer queue"
            return RUNS, ", and ".join(filter(None, [f"it has the node {value(slot, 'CondorHooksNode')}", phase]))
    return NOT_IDLE, f"it runs elsewhere, on {host}"


def _of_idle_job(evidence: Evidence) -> tuple[str, str]:
    site, job = evidence.site, evidence.job
    obstacles = [(slot, refusals.obstacle(job, slot, evidence.now)) for slot in evidence.slots]
    stopped = site_obstacle(evidence.status)
    if not stopped and (free := [slot for slot, obstacle in obstacles if not obstacle]):
        rejection = value(job, "LastRejMatchReason")
        said = f', which last said "{rejection.strip()}"' if isinstance(rejection, str) else ""
        return WAITS, f"{value(free[0], 'CondorHooksNode')} would take it now, so it waits for the negotiator{said}"

    facts = site.services.names, site.staging.schemes()
    refused = {model: refusals.refusal(job, model, *facts) for model in evidence.models}
    fitting = [model for model, refusal in refused.items() if not refusal]
    if not fitting:
        return REFUSED, _by_node_type(site, {model: refused[model] for model in _planned(evidence.models)})
    if stopped:
        return WAITS, stopped
    types = {model.node_type.id for model in fitting}
    on_nodes = collections.Counter(text for slot, text in obstacles if value(slot, "CondorHooksNodeType") in types)
    parts = [f"on {nodes} node{'s' * (nodes > 1)}, {text}" for text, nodes in on_nodes.most_common(3)]
    return WAITS, "; ".join([*parts, *_allocations(evidence, fitting)])


def _allocations(evidence: Evidence, fitting: Sequence[ModelSlot]) -> Iterator[str]:
    """The allocations that are on their way for such a job, and why there are no more."""
    job, status = evidence.job, evidence.status
    run_times = {model.kind: model.run_time(job) or 0 for model in fitting}
    useful = {
        live.name
        for live in evidence.held
        if run_times.get(kind_of(live), float("inf")) <= longest_job(live.allocation.lifetime)
        and not live.nodes.exported
    }
    awaited = [*waiting([held for held in status.allocations if held.name in useful])]
    yield from awaited
    wanted = {match.model for match in matches(job, evidence.models)}
    hindrances = {model: _hindrance(evidence, model, model in wanted) for model in _planned(fitting)}
    if not hindrances:
        yield "the allocations that it matches have an earlier SITE_NAME, so no more of them will come"
    elif all(hindrances.values()):
        causes = _by_node_type(evidence.site, hindrances)
        yield f"it gets no {'further' if awaited else 'new'} allocation, since {causes}"
    elif not awaited:
        model = next(model for model, hindrance in hindrances.items() if not hindrance)
        question = refusals.open_question(job, model)
        finding = f", whose slot will show whether {question}" if question else ""
        yield f"the bridge is about to submit an allocation of {model.node_type.id}{finding}"


def _hindrance(evidence: Evidence, model: ModelSlot, is_demand: bool) -> str:
    """Why the job brings no allocation of a node type that could run it."""
    site, job = evidence.site, evidence.job
    if service := refusals.missing_service(job, model.ad):
        return f"it waits for {service}"
    if evidence.status.problem:
        return evidence.status.problem
    if model.node_type.policy != DEMAND:
        return evidence.limit(model)
    if not is_demand:
        optional = model.request(job).gpus and model.can_spare_gpus(job)
        return "it has RequiresGPU = 0" if optional else "it needs no GPU"
    if model.node_type.workload.exports and evidence.schedd != site.export_schedd:
        return f"the EXPORT_SCHEDD is not {evidence.schedd}"
    if site.schedds and evidence.schedd not in site.schedds:
        return f"SCHEDDS does not name {evidence.schedd}"
    for clause in Clauses(job, job).failing(site.demand_constraint):
        return f"DEMAND_CONSTRAINT requires {clause}"
    if limit := evidence.limit(model):
        return limit
    idle = evidence.now - (value(job, "EnteredCurrentStatus") or 0)
    if idle < site.min_idle_time:
        waited, needed = format_duration(max(idle, 0)), format_duration(site.min_idle_time)
        return f"it has been idle for {waited}, and MIN_IDLE_TIME is {needed}"
    has_nodes = any(kind_of(live) == model.kind and not live.allocation.draining for live in evidence.held)
    if idle < site.limits.max_job_wait and has_nodes and not model.node_type.workload.exports:
        wait = format_duration(site.limits.max_job_wait)
        return f"MAX_JOB_WAIT is {wait}, unless more jobs are idle than the nodes can start in that time"
    return ""


def _planned(models: Sequence[ModelSlot]) -> list[ModelSlot]:
    """Those of which new allocations can come."""
    return [model for model in models if model.kind.site_name == model.node_type.site_name]


def _by_node_type(site: Site, reasons: Mapping[ModelSlot, str]) -> str:
    types = collections.defaultdict(list)
    for model, reason in reasons.items():
        types[reason].append(model.node_type.id)
    if len(types) == 1 and len(reasons) == len(site.types):
        return next(iter(types))
    return "; ".join(f"for {' and '.join(names)}, {reason}" for reason, names in types.items())
