"""Which route takes a job, why the earlier ones do not, and what changes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import classad2

from condor_hooks.routing import architectures, conditions, jobs
from condor_hooks.routing.router import Router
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


def explain(job: classad2.ClassAd, settings: Settings, router: Router) -> Explanation:
    routed, failures = router.route(job)
    taken_by = None if routed is None else str(routed["RouteName"])
    declined, knobs = {}, router.knobs()
    if not jobs.satisfies(job, constraint := knobs.get(_CONSTRAINT, "")):
        declined[_CONSTRAINT] = _why_not(job, constraint)
    elif routed is None and job.get("RoutedBy") == knobs.get("JOB_ROUTER_NAME", "jobrouter"):
        declined["the router"] = f"this is a copy that it made. Explain the job {job.get('RoutedFromJobId')}"
    else:
        for entry in router.table():
            if entry.name == taken_by:
                break
            if not jobs.satisfies(job, entry.requirements):
                declined[entry.name] = _why_not(job, entry.requirements)
            elif entry.has_quota:
                declined[entry.name] = "it matches, but made no job"
            else:
                declined[entry.name] = "its MaxJobs or MaxIdleJobs is 0"
    guarded = [route for route in settings.routes if route.kind == "request" and route.has_claims]
    refusing = [route for route in guarded if jobs.satisfies(job, conditions.lacks_claims(route))]
    hold_reason = conditions.hold_reason(refusing[0]) if refusing else None
    return Explanation(declined, taken_by, {} if routed is None else _changes(job, routed), failures, hold_reason)


def clauses(expression: str) -> Iterator[str]:
    """The parts that && joins at the top of an expression."""
    depth, cuts = 0, []
    for found in re.finditer(r'"(?:[^"\\]|\\.)*"|=\?=|&&|\|\||[][(){}?]', expression):
        word = found.group()
        depth += (word in ("(", "[", "{")) - (word in (")", "]", "}"))
        if not depth and word in ("||", "?"):
            yield expression.strip()
            return
        if not depth and word == "&&":
            cuts.append(found.start())
    for start, end in zip([0, *(cut + 2 for cut in cuts)], [*cuts, len(expression)]):
        yield expression[start:end].strip()


def _why_not(job: classad2.ClassAd, requirements: str) -> str:
    clause = next((part for part in clauses(requirements) if not jobs.satisfies(job, part)), requirements)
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
