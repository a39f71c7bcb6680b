"""Which route takes a job, why the earlier ones do not, and what changes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass

import classad2

from condor_hooks.condor.clauses import operands
from condor_hooks.condor.knobs import split_list
from condor_hooks.routing import architectures, checks, conditions, jobs
from condor_hooks.routing.router import LoadedRoute, Router
from condor_hooks.routing.settings import Settings

_CONSTRAINT = "JOB_ROUTER_SOURCE_JOB_CONSTRAINT"
# What the router resets in any job, whatever the route.
_BOOKKEEPING = re.compile(
    r"ClusterId|ProcId|QDate|GlobalJobId|User|ServerTime|CompletionDate|EnteredCurrentStatus|Condor(Platform|Version)"
    r"|Exit(BySignal|Status)|Num(Ckpts|Restarts|SystemHolds)|(Committed|Cumulative|Last)\w*Time|TotalS(uspensions|ubmitProcs)"
    r"|Remote(UserCpu|SysCpu|WallClockTime)|Remote_JobUniverse|Route(Name|dBy|dFromJobId)|AutoCluster\w+|SUBMIT_Iwd"
    r"|Managed(Manager)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Explanation:
    declined: dict[str, str]  # the reason of each route before the one that takes the job
    route: str | None
    changes: dict[str, tuple[str | None, str | None]]  # each attribute before and after
    failures: list[str]
    hold_reason: str | None
    notes: list[str]


def explain(job: classad2.ClassAd, settings: Settings, router: Router) -> Explanation:
    trial, knobs, table = router.trial(job), router.knobs(), router.table()
    refusal = _batch_refusal(job, knobs)
    declined, notes = {}, []
    if trial.route is None and not jobs.satisfies(job, constraint := jobs.as_candidate(knobs.get(_CONSTRAINT, ""))):
        declined[_CONSTRAINT] = _why_not(job, constraint)
    elif trial.route is None and job.get("RoutedBy") == knobs.get("JOB_ROUTER_NAME", "jobrouter"):
        declined["the router"] = f"this is a copy that it made. Explain the job {job.get('RoutedFromJobId')}"
    elif not refusal:
        for entry in itertools.takewhile(lambda entry: entry.name != trial.route, table):
            declined[entry.name] = _why_not_taken(job, entry, table, knobs)
    if trial.edited:
        notes.append("The route edits the job in place, and makes no copy. Another route may take it afterwards.")
    if knobs.get("JOB_ROUTER_ROUND_ROBIN_SELECTION", "").lower() == "true":
        names = [entry.name for entry in table if entry.has_quota and jobs.satisfies(job, entry.requirements)]
        if len(names) > 1:
            notes.append(
                f"With JOB_ROUTER_ROUND_ROBIN_SELECTION, the routes {', '.join(names)} take such jobs in turn."
            )
    if keyword := job.get("HookKeyword") or knobs.get("JOB_ROUTER_HOOK_KEYWORD"):
        hook = f"{keyword}_HOOK_TRANSLATE_JOB".upper()
        notes += [f"The router also runs {hook}, whose changes are not shown."] if knobs.get(hook) else []
    changes = {} if trial.routed is None else _changes(job, trial.routed)
    return Explanation(declined, trial.route, changes, trial.failures, _lacking_claims(job, settings) or refusal, notes)


def _lacking_claims(job: classad2.ClassAd, settings: Settings) -> str | None:
    for route in (route for route in settings.routes if route.kind == "request" and route.has_claims):
        if jobs.satisfies(job, conditions.lacks_claims(route)):
            return conditions.hold_reason(route)
    return None


def _batch_refusal(job: classad2.ClassAd, knobs: Mapping[str, str]) -> str | None:
    for name in split_list(knobs.get("SYSTEM_PERIODIC_HOLD_NAMES", "").upper()):
        knob = f"SYSTEM_PERIODIC_HOLD_{name}"
        if name.startswith(("CONDORHOOKSTEXT", "CONDORHOOKSQUEUE")) and jobs.satisfies(job, knobs[knob]):
            return str(jobs.evaluate(job, knobs[f"{knob}_REASON"]))
    return None


def _why_not_taken(
    job: classad2.ClassAd, entry: LoadedRoute, table: list[LoadedRoute], knobs: Mapping[str, str]
) -> str:
    if not jobs.satisfies(job, entry.requirements):
        undefined = entry.requirements != jobs.as_candidate(entry.requirements)
        return _why_not(job, entry.requirements) + (". TARGET is undefined in a route" if undefined else "")
    if not entry.has_quota:
        return "its MaxJobs or MaxIdleJobs is 0"
    if knobs.get("JOB_ROUTER_MAX_JOBS") == "0":
        return "JOB_ROUTER_MAX_JOBS is 0"
    if hiding := checks.hiding_route(job, table):
        return f"the REQUIREMENTS of {hiding} is an error for this job, which hides the job from every route"
    return f"the router finds {entry.requirements or 'its own conditions'} false for this job"


def _why_not(job: classad2.ClassAd, requirements: str) -> str:
    operator, parts = operands(requirements)
    clause = next((part for part in parts if operator == "&&" and not jobs.satisfies(job, part)), requirements)
    if arch := architectures.tested_by(clause):
        return f"the job's requirements cannot be true on {arch}"
    values = _texts(job)
    has = [f"{name} = {values.get(name.lower(), ('', 'undefined'))[1]}" for name in jobs.references(clause)]
    return f"it needs {clause}" + (f", and the job has {', '.join(has)}" if has else "")


def _changes(job: classad2.ClassAd, routed: classad2.ClassAd) -> dict[str, tuple[str | None, str | None]]:
    before, after, changes = _texts(job), _texts(routed), {}
    for key, (name, _) in sorted({**before, **after}.items()):
        old, new = (texts[key][1] if key in texts else None for texts in (before, after))
        if old != new and not _BOOKKEEPING.fullmatch(name):
            changes[name] = (old, new)
    return changes


def _texts(ad: classad2.ClassAd) -> dict[str, tuple[str, str]]:
    """Each attribute's name and expression, under its name in lower case."""
    pairs = (line.partition(" = ") for line in ad.printOld().split("\n") if line)
    return {name.lower(): (name, text) for name, _, text in pairs}
