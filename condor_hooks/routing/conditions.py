"""Which jobs a route takes, and which a gate admits, as ClassAd expressions.

Every condition is true or false for any job. The router joins all routes' requirements with ||,
where an error in one would hide the job from the others.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from condor_hooks.routing import architectures, blahp
from condor_hooks.routing.placement import Plan
from condor_hooks.routing.settings import Route

_VANILLA = "JobUniverse =?= 5"


class Refusal(NamedTuple):
    name: str
    condition: str
    reason: str  # an expression


def quoted(text: str) -> str:
    """A string literal. The knobs' types refuse backslashes and dollar signs, so only quotes need escaping."""
    return '"' + text.replace('"', '\\"') + '"'


def requirements(route: Route, routes: Sequence[Route]) -> str:
    """A job belongs to the first route that selects it, even while that route is full."""
    clauses = [*_selection(route), _VANILLA]
    if route.kind == "request":
        clauses += _claims(route)
    else:
        clauses += exclusions(routes[: routes.index(route)])
    if route.kind == "federation":
        clauses += [f"{name} is undefined" for name in ("CondorHooksReroutedFrom", "RoutedToJobId", "WantRoute")]
    return " && ".join(clauses)


def requestable(routes: Sequence[Route]) -> str:
    """The list of the names that WantRoute can have."""
    return ",".join(route.name for route in routes if route.kind == "request")


def exclusions(routes: Sequence[Route]) -> list[str]:
    """The clauses that keep a later route from taking the jobs which wait for one of these routes."""
    names = requestable(routes)
    selected = [" && ".join([*_selection(route), _VANILLA]) for route in routes if route.kind in ("claim", "site")]
    return [*([f'stringListIMember(WantRoute, "{names}") =!= true'] if names else []), *map("!({})".format, selected)]


def lacks_claims(route: Route) -> str:
    return f"{' && '.join(_selection(route))} && !({' && '.join(_claims(route))})"


def hold_reason(route: Route) -> str:
    """The hold reason of a job that lacks the claims."""
    lists = {"group": route.groups, "scope": route.scopes, "subject": route.subjects}
    details = " and ".join(f"the {word} {' or '.join(values)}" for word, values in lists.items() if values)
    token = route.issuer and f"a token of {route.issuer}{details and ' with '}{details}"
    proxy = " or ".join(route.voms_vos) and f"a proxy of the VO {' or '.join(route.voms_vos)}"
    account = " or ".join(route.accounts) and f"the account {' or '.join(route.accounts)}"
    needs = ", and ".join(filter(None, [", or ".join(filter(None, [token, proxy])), account]))
    return f"The route {route.name} needs {needs}. Submit with that, or without WantRoute"


def gate(routes: Sequence[Route]) -> str:
    """The clause of START that reserves each gated route's machines for jobs on routes that are at least as narrow."""
    clauses = []
    for route in (route for route in routes if route.gated):
        admitted = ",".join(other.name for other in routes if other.passes_gate_of(route))
        clauses.append(
            f'(!({_is_destination(route)}) || stringListMember(TARGET.CondorHooksRoute, "{admitted}") =?= true)'
        )
    return " && ".join(dict.fromkeys(clauses))


def batch_jobs(plan: Plan, routes: Sequence[Route]) -> str:
    """The jobs whose text and options are guarded: all of them behind a gate, and otherwise those of our routes."""
    if plan.reserved:
        return "true"
    return _any(f"({' && '.join(_selection(route))})" for route in routes if route.name in plan.placements)


def batch_refusals(plan: Plan, routes: Sequence[Route]) -> Iterator[Refusal]:
    """The jobs that no route may hand to the batch system."""
    unsafe = blahp.first_unsafe_attribute()
    advice = (
        f" cannot be passed to {plan.batch.system}. Give a plain string of letters, digits and _ . / @ % + : , = ~ -"
    )
    reason = f'strcat("The job\'s ", {unsafe}, "{advice}")'
    yield Refusal("Text", f'{batch_jobs(plan, routes)} && {unsafe} =!= ""', reason)
    # Our own routes choose the partition, whatever the job has asked for.
    unrouted = " && ".join(exclusions(routes)) or "true"
    for name, partitions in plan.reserved.items():
        if partitions:
            names = "|".join(partition.replace(".", "[.]").replace("+", "[+]") for partition in partitions)
            asks = _any(f'regexp("(^|,)({names})(?![^,@])", {queue}, "i") =?= true' for queue in blahp.QUEUES)
            text = f"Only the route {name} leads to {' and '.join(partitions)}. Submit without that queue"
            yield Refusal(f"Queue_{name}", f"{asks} && {unrouted}", quoted(text))


def guards(plan: Plan, routes: Sequence[Route]) -> list[str]:
    """The clauses that keep a route from taking a job which is about to be held.

    They cannot be in JOB_ROUTER_SOURCE_JOB_CONSTRAINT, where unparse does not find the job's attributes.
    """
    return [f"!({refusal.condition})" for refusal in batch_refusals(plan, routes)]


def token_selection(routes: Sequence[Route]) -> str:
    """The branches of a choice that tells peer_gridmanager which token a grid job is to have."""
    branches = []
    for route in (route for route in routes if route.token_file):
        resource = quoted(quoted(f"condor {route.schedd} {route.collector}"))
        tests = [f"unparse(GridResource) =?= {resource}", f'RouteName =?= "{route.name}"']
        tests += [_is_one_of("Owner", route.accounts)] if route.accounts else []
        branches.append(f'{" && ".join(tests)} ? "condor-hooks,{route.schedd},{route.collector},{route.token_file}"')
    return " : ".join(branches)


def model_pattern(route: Route) -> str:
    """The model is matched as whole words, so that A10 is neither A100 nor RTX A1000."""
    return quoted(f"(?<![[:alnum:]]){route.gpu_model.replace('.', '[.]')}(?![[:alnum:]])")


def _is_destination(route: Route) -> str:
    named = f'regexp({model_pattern(route)}, {{}}, "i")'.format
    nested = f"countMatches({named('DeviceName')}, MY.AvailableGPUs) > 0"
    tests = [
        route.arch and f"MY.Arch == {quoted(route.arch)}",
        route.gpu_model and f"({nested}) =?= true || {named('MY.CUDADeviceName')}",
        route.site and f"MY.GLIDEIN_CMSSite == {quoted(route.site)}",
    ]
    return " && ".join(f"({test}) =?= true" for test in tests if test) or "false"


def _selection(route: Route) -> list[str]:
    if route.kind == "request":
        return [f'stringListIMember(WantRoute, "{route.name}") =?= true']
    # A job that has not asked for the route would wait on it for ever, if it cannot run on its machines.
    clauses = [*_claims(route), *([architectures.allows(route.arch)] if route.arch else [])]
    if route.kind == "site":
        return [f"stringListIMember({quoted(route.site)}, DESIRED_Sites) =?= true", *clauses]
    return clauses


def _claims(route: Route) -> list[str]:
    token = [_is_one_of("AuthTokenIssuer", [route.issuer])] if route.issuer else []
    for attribute, values in (("AuthTokenGroups", route.groups), ("AuthTokenScopes", route.scopes)):
        if values:
            token.append(_any(f'stringListMember({quoted(value)}, {attribute}, ",") =?= true' for value in values))
    if route.subjects:
        token.append(_is_one_of("AuthTokenSubject", route.subjects))
    if route.voms_vos:
        token = [_any(filter(None, [" && ".join(token), _is_one_of("x509UserProxyVOName", route.voms_vos)]))]
    return [*token, *([_is_one_of("Owner", route.accounts)] if route.accounts else [])]


def _is_one_of(attribute: str, values: Iterable[str]) -> str:
    return _any(f"{attribute} =?= {quoted(value)}" for value in values)


def _any(tests: Iterable[str]) -> str:
    first, *more = tests
    return f"({' || '.join([first, *more])})" if more else first
