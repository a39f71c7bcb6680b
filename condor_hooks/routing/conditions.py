"""Which jobs a route takes, and which a gate admits, as ClassAd expressions.

Every condition is true or false for any job. The router joins all routes' requirements with ||,
where an error in one would hide the job from the others.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from condor_hooks.routing import architectures
from condor_hooks.routing.settings import Route

_VANILLA = "JobUniverse =?= 5"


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
        admitted = ",".join(other.name for other in routes if other.has_claims and other.machines >= route.machines)
        clauses.append(
            f'(!({_is_destination(route)}) || stringListMember(TARGET.CondorHooksRoute, "{admitted}") =?= true)'
        )
    return " && ".join(dict.fromkeys(clauses))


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
    return " && ".join(f"({test}) =?= true" for test in tests if test)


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
