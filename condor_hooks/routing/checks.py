"""Finds what the router would pass over in silence."""

from __future__ import annotations

import itertools
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence

import classad2

from condor_hooks.common.errors import Error
from condor_hooks.routing import conditions, jobs
from condor_hooks.routing.router import Entry, Router
from condor_hooks.routing.settings import LIST, PREFIX, Route, Settings
from condor_hooks.routing.tokens import Token

_DEFINITION = "JOB_ROUTER_ROUTE_"
_PRE_ROUTE = "JOB_ROUTER_PRE_ROUTE_TRANSFORM_NAMES"


def of_our_routes(settings: Settings, router: Router) -> Iterator[str]:
    """Whether the router has each route, can reach it, can apply it, and keeps its jobs from the others."""
    table = router.table()
    entries = {entry.name.upper(): entry for entry in table}
    ours = {route.name.upper() for route in settings.routes}
    if missing := [route.name for route in settings.routes if route.name.upper() not in entries]:
        cause = "; ".join(router.complaints()) or f"a file after {settings.drop_in} replaces JOB_ROUTER_ROUTE_NAMES"
        yield f"the router does not have the route {', '.join(missing)}: {cause}"
        return
    for route in settings.routes:
        entry = entries[route.name.upper()]
        before = [one for one in table[: table.index(entry)] if one.name.upper() not in ours]
        samples = [job for job in _samples(route) if jobs.fulfils(job, entry.requirements)]
        if not samples:
            yield (
                f"no job can reach the route {route.name}: an earlier one selects them all."
                f" Narrow that one, or if it is of the same KIND, reorder {LIST}"
            )
        elif thieves := [one.name for one in before if all(jobs.fulfils(job, one.requirements) for job in samples)]:
            yield f"no job can reach the route {route.name}: put {thieves[0]} after it in JOB_ROUTER_ROUTE_NAMES"
        else:
            yield from (f"the route {route.name} fails on a job: {failure}" for failure in router.route(samples[0])[1])
    declined = " && ".join(conditions.declining(settings.routes))
    for entry in table:
        if entry.name.upper() not in ours and not entry.requirements.endswith(declined):
            yield (
                f"the route {entry.name} would take the jobs that wait for a full route: define it in"
                f" {_DEFINITION}{entry.name}, in the transform syntax, without TRANSFORM, before {settings.drop_in}"
            )


def of_the_mark(settings: Settings, knobs: Mapping[str, str]) -> Iterator[str]:
    """Whether the router still takes the gates' mark from the jobs that bring it along."""
    listed = re.findall(r"[^,\s]+", knobs.get(_PRE_ROUTE, "").upper())
    if any(route.gated for route in settings.routes) and "CONDORHOOKS" not in listed:
        yield f"any job could pass the gate: a file after {settings.drop_in} replaces {_PRE_ROUTE}. Add to it instead"


def of_other_routes(router: Router) -> Iterator[str]:
    """For the router as it is without the drop-in."""
    knobs, table = router.knobs(), router.table()
    listed = {name.upper(): name for name in re.findall(r"[^,\s]+", knobs.get(_DEFINITION + "NAMES", ""))}
    accepted = {entry.name.upper() for entry in table}
    yield from (f"the router rejects a route or transform: {complaint}" for complaint in router.complaints())
    for key, name in listed.items():
        if key not in accepted:
            cause = "it cannot use" if knobs.get(_DEFINITION + key) else "nothing sets"
            yield f"the router drops the route {name} of JOB_ROUTER_ROUTE_NAMES: {cause} {_DEFINITION}{name}"
    for knob in _unlisted(knobs, listed):
        yield f"no job can reach {knob}: add it to JOB_ROUTER_ROUTE_NAMES, or set it to nothing"
    for entry in filter(_closed, table):
        yield f"no job can reach the route {entry.name}: MaxJobs or MaxIdleJobs is 0, or REQUIREMENTS is never true"
    for entry in table:
        job = jobs.plain()
        if jobs.fulfils(job, entry.requirements):
            yield from (f"a job fails on its route: {failure}" for failure in router.route(job)[1])
            break


def of_files(settings: Settings, now: float) -> Iterator[str]:
    """The site's tokens, and the programs that the drop-ins name."""
    remote = [route for route in settings.routes if route.token_file]
    for route in remote:
        if problem := _token_problem(route.token_file, now):
            yield f"{route.prefix()}TOKEN_FILE: {problem}"
    for program, needed in (("token_plugin", settings.token_users), ("peer_cron", remote)):
        if needed and not os.access(f"{settings.libexec}/{program}", os.X_OK):
            yield f"{PREFIX}LIBEXEC: {settings.libexec} has no executable {program}: run `condor-hooks install ce`"


def _token_problem(path: str, now: float) -> str:
    try:
        token, status = Token.read(path), os.stat(path)
    except Error as error:
        return str(error)
    if token.expiry <= now:
        return f"{path} expired at {time.strftime('%Y-%m-%d %H:%M:%S', time.gmtime(token.expiry))} UTC. Renew it"
    if status.st_uid == 0 and not status.st_mode & (0o044 if status.st_gid else 0o004):
        return f"only root can read {path}, but Condor-C reads it as the job's account"
    return ""


def _unlisted(knobs: Mapping[str, str], listed: Mapping[str, str]) -> Sequence[str]:
    known = {_DEFINITION + name for name in (*listed, "NAMES")}
    return [knob for knob, text in knobs.items() if knob.startswith(_DEFINITION) and text and knob not in known]


def _closed(entry: Entry) -> bool:
    constant = not jobs.references(entry.requirements) and "(" not in entry.requirements
    return not entry.has_quota or (constant and not jobs.fulfils(jobs.plain(), entry.requirements))


def _samples(route: Route) -> Iterator[classad2.ClassAd]:
    """The jobs that have just enough for this route. If earlier routes select all of these, they select all others."""
    claims = {
        "AuthTokenIssuer": [route.issuer] if route.issuer else [],
        "AuthTokenGroups": route.groups,
        "AuthTokenScopes": route.scopes,
        "AuthTokenSubject": route.subjects,
    }
    credentials = [one for one in (claims, {"x509UserProxyVOName": route.voms_vos}) if any(one.values())]
    wish = {"request": {"WantRoute": [route.name]}, "site": {"DESIRED_Sites": [route.site]}}.get(route.kind, {})
    for credential in credentials or [{}]:
        choices = {name: values for name, values in {**credential, **wish, "Owner": route.accounts}.items() if values}
        for values in itertools.product(*choices.values()):
            yield jobs.plain(**dict(zip(choices, values)))
