"""Finds out whether the router stands in front of a batch system other than HTCondor, and plans the routes for it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from condor_hooks.common.errors import Error
from condor_hooks.condor.knobs import split_list
from condor_hooks.routing import blahp, jobs, placement, slurm
from condor_hooks.routing.placement import Batch, Plan
from condor_hooks.routing.router import GRID, Router
from condor_hooks.routing.settings import NO_GATE, PREFIX, Settings


def plan(settings: Settings, router: Router, *, needs_slurm: bool) -> Plan | None:
    """`router` must be configured without our drop-in. With `needs_slurm`, a Slurm that does not answer is an error."""
    local = [route for route in settings.routes if not route.schedd]
    if not local:
        return None
    knobs, batch = router.knobs(), _batch_system(settings, router)
    # A bridge's slots are in an HTCondor pool, whatever else is behind the router.
    in_batch = [route for route in local if batch and not route.site]
    for route in (route for route in local if route not in in_batch):
        for knob in ("PARTITION", "CONSTRAINT"):
            if getattr(route, knob.lower()):
                raise Error(
                    f"{route.prefix()}{knob} is for a batch system, but the route leads to an HTCondor pool."
                    f" If the site's own routes do not show the batch system, set {PREFIX}BATCH_SYSTEM"
                )
        if route.gated and not settings.has_batch_schedd:
            raise Error(f"{route.prefix()}GATE: expected {NO_GATE}")
        if _has_no_pool(settings, knobs):
            raise Error(
                f"the route {route.name} would leave its jobs idle in the CE's own schedd: set {route.prefix()}SCHEDD,"
                f" JOB_ROUTER_SCHEDD2_NAME for an HTCondor pool, or {PREFIX}BATCH_SYSTEM for a route without SITE"
            )
    if not (batch and in_batch):
        return None
    # With further words, the GridResource names a host to which the gridmanager logs in.
    if batch.grid_resource.lower().split()[-1] != "slurm":
        return placement.plan(in_batch, batch, None)
    try:
        cluster = slurm.describe()
    except Error as error:
        if needs_slurm or any(route.gated and not route.partition for route in in_batch):
            raise Error(f"the routes depend on Slurm's nodes, but {error}") from None
        problem = f"the routes' partitions, features and GPU types have not been checked, because {error}"
        return replace(placement.plan(in_batch, batch, None), problems=[problem])
    return placement.plan(in_batch, batch, cluster)


def stranding_problems(settings: Settings, router: Router) -> list[str]:
    """The site's own routes that copy a job into a schedd where nothing runs it."""
    if not _has_no_pool(settings, router.knobs()):
        return []
    return [
        f"the route {entry.name} would leave its jobs idle in the CE's own schedd: set JOB_ROUTER_SCHEDD2_NAME"
        for entry in router.table()
        if entry.universe == 5 and not entry.edits_in_place
    ]


def _is_ce(knobs: Mapping[str, str]) -> bool:
    return "HTCONDORCEVERSION" in knobs or knobs.get("JOB_ROUTER_NAME") == "htcondor-ce"


def _has_no_pool(settings: Settings, knobs: Mapping[str, str]) -> bool:
    negotiated = "NEGOTIATOR" in split_list(knobs.get("DAEMON_LIST", "").upper()) or knobs.get("FLOCK_TO")
    return _is_ce(knobs) and not (settings.has_batch_schedd or negotiated)


def _batch_system(settings: Settings, router: Router) -> Batch | None:
    if settings.batch_system == "condor":
        return None
    table, knobs = router.table(), router.knobs()
    plain = router.trial(jobs.minimal_job()).routed
    # The route of a plain job comes first. It may also set its GridResource and its queue in a step.
    taken = [] if plain is None or plain.get("JobUniverse") != GRID else [_batch(plain.get("GridResource"))]
    queue = "" if plain is None else plain.get("remote_queue") or plain.get("BatchQueue")
    default = [replace(batch, default_partition=queue if isinstance(queue, str) else "") for batch in taken if batch]
    listed = [batch for entry in table if entry.universe == GRID and (batch := _batch(entry.grid_resource))]
    if settings.batch_system:
        named = Batch(settings.batch_system, f"batch {settings.batch_system}")
        return next(batch for batch in (*default, *listed, named) if batch.system == settings.batch_system)
    if _has_no_pool(settings, knobs):
        return next(iter(default or listed), None)
    if any(entry.universe != GRID and not entry.edits_in_place for entry in table):
        return None
    # A schedd that is no CE may send only some jobs to a batch system, and has its own pool for the others.
    return next(iter(default or (listed if _is_ce(knobs) else [])), None)


def _batch(grid_resource: object) -> Batch | None:
    found = re.match(blahp.RESOURCE, str(grid_resource), re.IGNORECASE)
    return Batch(found[1].lower(), str(grid_resource).strip()) if found else None
