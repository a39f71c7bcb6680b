"""The text of the two drop-ins, from the templates in job_router_routes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from importlib import resources

from condor_hooks.routing import architectures, blahp, conditions
from condor_hooks.routing.conditions import quoted
from condor_hooks.routing.placement import Plan
from condor_hooks.routing.settings import Route, Settings

SIGNATURE = "## Written by `condor-hooks routes render`"
_HEADER = f"{SIGNATURE}, format 1. Do not edit it: change the knobs and render again.\n## It is for {{}}.\n"
FROM_SLURM = "Their nodes were chosen from Slurm's own description."
_TEMPLATES = {"request": "by-request", "claim": "by-claim", "site": "by-site", "federation": "federation"}


def router_drop_in(settings: Settings, others: Mapping[str, str], plan: Plan | None = None) -> str:
    """`others` has the requirements of each of the site's own routes. Without a plan, jobs go to an HTCondor pool."""
    routes, parts = settings.routes, [_HEADER.format("the router and the schedd that it takes jobs from")]
    if routes:
        text = "\n".join(_route(route, settings, plan) for route in routes)
        parts.append(_fill("router", routes=text, names=" ".join(route.name for route in routes)))
    for route in routes:
        if route.kind == "request" and route.has_claims:
            reason = quoted(conditions.hold_reason(route))
            parts.append(_fill("refusal", name=route.name, refused=conditions.lacks_claims(route), reason=reason))
    if declined := " && ".join(conditions.exclusions(routes)):
        guards = conditions.guards(plan, routes) if plan and plan.reserved else []
        for name, own in others.items():
            requirements = " && ".join(filter(None, [own and f"({own})", *guards, declined]))
            parts.append(_fill("other-route", name=name, requirements=requirements))
        parts.append(_fill("ce-waiting", declined=declined))
    if plan:
        parts += _batch(plan, settings)
    if not settings.has_batch_schedd and (names := conditions.requestable(routes)):
        asks = f'stringListIMember(MY.WantRoute, "{names}") =?= true'
        parts.append(_fill("own-pool", asks=asks, as_macro=_fill("as-macro")))
    if any(route.schedd for route in routes):
        parts.append(_fill("ce-return"))
    if token_files := dict.fromkeys(route.token_file for route in routes if route.token_file):
        parts.append(_fill("peers", libexec=settings.libexec, token_files=" ".join(token_files)))
        if not settings.has_batch_schedd:
            parts.append(_token_keeper(settings, on_ce="1"))
    if settings.token_users:
        words = ("'" + word.replace("'", "''") + "'" for rule in settings.token_users for word in rule)
        parts.append(_fill("token-users", libexec=settings.libexec, rules=" ".join(words)))
    return "\n".join(parts)


def pool_drop_in(settings: Settings) -> str:
    parts = [_HEADER.format("every host of the batch pool")]
    on_ce = f'member("$(FULL_HOSTNAME)", {{{", ".join(map(quoted, settings.ce_hosts))}}}) ? 1 : 0'
    if settings.has_batch_schedd and (gate := conditions.gate(settings.routes)):
        parts.append(_fill("gate", gate=gate, on_ce=on_ce))
    if settings.has_batch_schedd and any(route.token_file for route in settings.routes):
        parts.append(_token_keeper(settings, on_ce))
    return "\n".join(parts)


def _token_keeper(settings: Settings, on_ce: str) -> str:
    selection = conditions.token_selection(settings.routes)
    return _fill("token-keeper", on_ce=on_ce, libexec=settings.libexec, selection=selection)


def _batch(plan: Plan, settings: Settings) -> Iterator[str]:
    refusals = [*conditions.batch_refusals(plan, settings.routes)]
    yield _fill(
        "batch",
        system=plan.batch.system,
        basis=FROM_SLURM if plan.from_slurm else "Their nodes were chosen by the knobs alone.",
        concerned=conditions.batch_jobs(plan, settings.routes),
        options=quoted(plan.others.options()),
        resource=quoted(blahp.RESOURCE),
        mark="CondorHooksSubmitArgs" if plan.reserved else "CondorHooksRoute",
        arguments="\n".join(blahp.escaping("Arguments", is_environment=False)),
        environment="\n".join(blahp.escaping("Environment", is_environment=True)),
        orig_environment="\n".join(blahp.escaping("orig_Environment", is_environment=True)),
    )
    for refusal in refusals:
        yield _fill("batch-refusal", name=refusal.name, refused=refusal.condition, reason=refusal.reason)
    if plan.reserved:
        yield _fill("batch-gate", attributes=" ".join(blahp.attributes()))


def _route(route: Route, settings: Settings, plan: Plan | None) -> str:
    guards = conditions.guards(plan, settings.routes) if plan and route.name in plan.placements else []
    return _fill(
        _TEMPLATES[route.kind],
        name=route.name,
        requirements=" && ".join([conditions.requirements(route, settings.routes), *guards]),
        steps="\n".join(_steps(route, plan)),
        origin=quoted(settings.origin),
        max_wait=int(route.max_wait),
        lease=int(route.lease),
    )


def _steps(route: Route, plan: Plan | None) -> Iterator[str]:
    yield _fill("quota", max_jobs=route.max_jobs, max_idle_jobs=route.max_idle_jobs)
    if plan and (place := plan.placements.get(route.name)):
        yield _fill(
            "to-batch",
            name=route.name,
            grid_resource=quoted(plan.batch.grid_resource),
            partition=_set("BatchQueue", place.partition),
            options=quoted(place.options()),
        )
        if route.gpu_model:
            yield _fill("to-batch-gpu", gpu_type=_set("GPUModel", place.gpu_type))
        return
    yield _fill(
        "to-schedd" if route.schedd else "to-pool", name=route.name, schedd=route.schedd, collector=route.collector
    )
    if route.token_file:
        yield _fill("with-token")
    values = {"as_macro": _fill("as-macro"), "model": conditions.model_pattern(route)}
    if route.arch:
        yield _fill("to-arch", arch=route.arch, without_demand=architectures.WITHOUT_DEMAND, **values)
    if route.gpu_model:
        yield _fill("to-gpu", devices=_fill("mixed-gpus" if route.mixed_gpus else "uniform-gpus", **values), **values)
    if route.site:
        yield _fill("to-site", site=quoted(route.site), **values)


def _set(attribute: str, text: str) -> str:
    return f"SET {attribute} {quoted(text)}" if text else f"DELETE {attribute}"


def _fill(template: str, /, **values: object) -> str:
    """Replace each %{name}. A value of several lines keeps the indentation of its place."""

    def value(found: re.Match[str]) -> str:
        indent = found.group(1) or ""
        lines = str(values[found.group(2)]).rstrip("\n").split("\n")
        return "\n".join(line and indent + line for line in lines)

    text = (resources.files("condor_hooks") / "share/job_router_routes" / f"{template}.conf").read_text()
    return re.sub(r"(?m)(^ +)?%\{(\w+)\}", value, text)
