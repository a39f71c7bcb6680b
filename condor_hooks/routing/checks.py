"""Finds the mistakes in a router's configuration that HTCondor itself does not report."""

from __future__ import annotations

import itertools
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping

import classad2

from condor_hooks.common.errors import Error
from condor_hooks.condor.knobs import split_list
from condor_hooks.routing import conditions, jobs, statements
from condor_hooks.routing.router import GRID, LoadedRoute, Router
from condor_hooks.routing.settings import LIST, PREFIX, Route, Settings
from condor_hooks.routing.tokens import Token, is_exposed

_DEFINITION = "JOB_ROUTER_ROUTE_"
_PRE_ROUTE, _POST_ROUTE = (f"JOB_ROUTER_{when}_ROUTE_TRANSFORM_NAMES" for when in ("PRE", "POST"))
_OLD_LISTS = ("JOB_ROUTER_ENTRIES", "JOB_ROUTER_ENTRIES_FILE", "JOB_ROUTER_ENTRIES_CMD")


def own_route_problems(settings: Settings, router: Router) -> Iterator[str]:
    """The router must have each of our routes, reach it, apply it, and keep its jobs from the site's own routes."""
    table = router.table()
    entries = {entry.name.upper(): entry for entry in table}
    ours = {route.name.upper() for route in settings.routes}
    if missing := [route.name for route in settings.routes if route.name.upper() not in entries]:
        cause = "; ".join(router.problems()) or f"a file after {settings.drop_in} replaces JOB_ROUTER_ROUTE_NAMES"
        if "JOB_ROUTER.JOB_ROUTER_ROUTE_NAMES" in router.definitions():
            cause = "set JOB_ROUTER_ROUTE_NAMES without the prefix JOB_ROUTER., so that it can be added to"
        yield f"the router does not have the route {', '.join(missing)}: {cause}"
        return
    for route in settings.routes:
        entry = entries[route.name.upper()]
        before = [other for other in table[: table.index(entry)] if other.name.upper() not in ours]
        samples = [job for job in _samples(route) if jobs.satisfies(job, entry.requirements)]
        if not samples:
            yield (
                f"no job can reach the route {route.name}: an earlier one selects them all."
                f" Narrow that one, or if it is of the same KIND, reorder {LIST}"
            )
        elif shadowing := [
            other.name for other in before if all(jobs.satisfies(job, other.requirements) for job in samples)
        ]:
            yield f"no job can reach the route {route.name}: put {shadowing[0]} after it in JOB_ROUTER_ROUTE_NAMES"
        else:
            yield from (
                f"the route {route.name} fails on a job: {failure}" for failure in router.trial(samples[0]).failures
            )
    exclusions = " && ".join(conditions.exclusions(settings.routes))
    for entry in table:
        if entry.name.upper() not in ours and not entry.requirements.endswith(exclusions):
            yield (
                f"the route {entry.name} would take the jobs that wait for a full route: define it in"
                f" {_DEFINITION}{entry.name}, in the transform syntax, without TRANSFORM, before {settings.drop_in}"
            )


def gate_problems(settings: Settings, knobs: Mapping[str, str]) -> Iterator[str]:
    """The router must delete CondorHooksRoute from incoming jobs, since that attribute admits a job at a gate."""
    listed = split_list(knobs.get(_PRE_ROUTE, "").upper())
    if any(route.gated for route in settings.routes) and "CONDORHOOKS" not in listed:
        yield f"any job could pass the gate: a file after {settings.drop_in} replaces {_PRE_ROUTE}. Add to it instead"


def batch_problems(settings: Settings, knobs: Mapping[str, str]) -> Iterator[str]:
    """What the drop-in has added for a batch system must still be there after all later files."""
    added = {
        _PRE_ROUTE: "CondorHooksSubmitter",
        _POST_ROUTE: "CondorHooksBatch",
        "SYSTEM_PERIODIC_HOLD_NAMES": "CondorHooksText",
    }
    if "SUBMIT_REQUIREMENT_CONDORHOOKSGATE" in knobs:
        added.update(PROTECTED_JOB_ATTRS="BatchQueue", SUBMIT_REQUIREMENT_NAMES="CondorHooksGate")
    for knob in (knob for knob, word in added.items() if word not in knobs.get(knob, "")):
        yield f"jobs could choose their own nodes: a file after {settings.drop_in} replaces {knob}. Add to it instead"


def lost_route_problems(names: Iterable[str], router: Router) -> Iterator[str]:
    """The site's own routes of these names must still be there."""
    kept = {entry.name for entry in router.table()}
    for name in (name for name in names if name not in kept):
        yield f"the router would lose the route {name}: define it in {_DEFINITION}NAME, listed in {_DEFINITION}NAMES"


def other_route_problems(router: Router) -> Iterator[str]:
    """Problems with the site's own routes. `router` must be configured without our drop-in."""
    knobs, table = router.knobs(), router.table()
    listed = {name.upper(): name for name in split_list(knobs.get(_DEFINITION + "NAMES", ""))}
    accepted = {entry.name.upper() for entry in table}
    yield from (f"the router rejects a route or transform: {problem}" for problem in router.problems())
    for key, name in listed.items():
        if key not in accepted:
            cause = "it cannot use" if knobs.get(_DEFINITION + key) else "nothing sets"
            yield f"the router drops the route {name} of JOB_ROUTER_ROUTE_NAMES: {cause} {_DEFINITION}{name}"
    known = {_DEFINITION + name for name in (*listed, "NAMES")}
    for knob in (knob for knob, text in knobs.items() if knob.startswith(_DEFINITION) and text and knob not in known):
        yield f"no job can reach {knob}: add it to JOB_ROUTER_ROUTE_NAMES, or set it to nothing"
    for entry in filter(_closed, table):
        yield f"no job can reach the route {entry.name}: MaxJobs or MaxIdleJobs is 0, or REQUIREMENTS is never true"
    for entry in (entry for entry in table if entry.universe == GRID and not entry.sets_grid_resource):
        if not entry.edits_in_place and not re.search(r"(?i)\bGridResource\b", _transforms_text(router)):
            yield f"the route {entry.name} makes grid jobs without a GridResource: set that, or TargetUniverse = 5"
    if knobs.get("JOB_ROUTER_MAX_JOBS") == "0":
        yield "the router takes no job: JOB_ROUTER_MAX_JOBS is 0"
    for knob in (knob for knob in _OLD_LISTS if knobs.get(knob)):
        if not any(name not in listed or not knobs.get(_DEFINITION + name) for name in accepted):
            yield f"the router uses no route of {knob}: define each in {_DEFINITION}NAME, and unset that knob"
    job = jobs.minimal_job()
    if hiding := hiding_route(job, table):
        yield f"the REQUIREMENTS of the route {hiding} is an error for a plain job, which can hide it from every route"
    yield from (f"a job fails on its route: {failure}" for failure in router.trial(job).failures)


def statement_problems(router: Router) -> Iterator[str]:
    """Lines that the router accepts, but that do not do what they say. `router` must be without our drop-in."""
    knobs, definitions = router.knobs(), router.definitions()
    texts = {
        f"the {what} {name}": definitions.get(f"JOB_ROUTER_{what.upper()}_{name.upper()}", "")
        for what, lists in (("route", [_DEFINITION + "NAMES"]), ("transform", [_PRE_ROUTE, _POST_ROUTE]))
        for knob in lists
        for name in split_list(knobs.get(knob, ""))
    }
    macros = statements.macros([*texts.values()])
    for subject, text in texts.items():
        yield from (f"{subject} {problem}" for problem in statements.problems(text, macros))


def hiding_route(job: classad2.ClassAd, table: Iterable[LoadedRoute]) -> str:
    """The router looks for jobs with all routes' requirements joined by ||, which an error in one of them spoils."""
    for entry in (entry for entry in table if entry.requirements and "usermap" not in entry.requirements.lower()):
        if jobs.satisfies(job, f"isError(({jobs.as_candidate(entry.requirements)}\n) || false)"):
            return entry.name
    return ""


def _transforms_text(router: Router) -> str:
    return "\n".join(text for knob, text in router.definitions().items() if knob.startswith("JOB_ROUTER_TRANSFORM_"))


def file_problems(settings: Settings, now: float) -> Iterator[str]:
    """Problems with the site's token files, and with the programs that the drop-ins name."""
    remote = [route for route in settings.routes if route.token_file]
    for route in remote:
        if problem := _token_problem(route.token_file, settings.condor_ids, now):
            yield f"{route.prefix()}TOKEN_FILE: {problem}"
    for program, needed in (
        ("token_plugin", settings.token_users),
        ("peer_cron", remote),
        ("peer_gridmanager", remote),
    ):
        if needed and not os.access(f"{settings.libexec}/{program}", os.X_OK):
            yield f"{PREFIX}LIBEXEC: {settings.libexec} has no executable {program}: run `condor-hooks install ce`"


def _token_problem(path: str, condor_ids: str, now: float) -> str:
    try:
        token = Token.read(path)
    except Error as error:
        return str(error)
    if token.expiry <= now:
        return f"{path} expired at {time.strftime('%Y-%m-%d %H:%M:%S', time.gmtime(token.expiry))} UTC. Renew it"
    if is_exposed(path, condor_ids):
        return f"other accounts can read {path}: give it to HTCondor's user, with mode 0600, and replace the token"
    return ""


def _closed(entry: LoadedRoute) -> bool:
    constant = not jobs.references(entry.requirements) and "(" not in entry.requirements
    return not entry.has_quota or (constant and not jobs.satisfies(jobs.minimal_job(), entry.requirements))


def _samples(route: Route) -> Iterator[classad2.ClassAd]:
    """The minimal jobs that this route selects. If earlier routes select all of these, no job can reach it."""
    claims = {
        "AuthTokenIssuer": [route.issuer] if route.issuer else [],
        "AuthTokenGroups": route.groups,
        "AuthTokenScopes": route.scopes,
        "AuthTokenSubject": route.subjects,
    }
    credentials = [ad for ad in (claims, {"x509UserProxyVOName": route.voms_vos}) if any(ad.values())]
    selection = {"request": {"WantRoute": [route.name]}, "site": {"DESIRED_Sites": [route.site]}}.get(route.kind, {})
    for credential in credentials or [{}]:
        choices = {
            name: values for name, values in {**credential, **selection, "Owner": route.accounts}.items() if values
        }
        for values in itertools.product(*choices.values()):
            yield jobs.minimal_job(**dict(zip(choices, values)))
