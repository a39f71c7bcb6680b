"""The order of the checks. The bridge's sites come last, since this process gives up root for them."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator, Mapping, Sequence

from condor_hooks.admin import select_sites
from condor_hooks.check import DOUBTFUL, FAILED, GOOD, Finding, NodeCheck, daemons, host, knobs, verdicts
from condor_hooks.common.errors import Error
from condor_hooks.condor import config
from condor_hooks.config import accounts
from condor_hooks.config.settings import PREFIX, Bridge, Site
from condor_hooks.install.places import CE_CONFIG
from condor_hooks.install.roles import CE, ROLES, Role


def findings(site: str | None, knobs_alone: bool, on_node: NodeCheck | None = None) -> Generator[Finding, None, None]:
    has_ce = "CONDOR_CONFIG" not in os.environ and CE_CONFIG.with_name("config.d").joinpath(CE.drop_in).exists()
    if not knobs_alone:
        yield host.version()
        yield from daemons.outdated()
    if has_ce:  # A CE is an HTCondor of its own, and each tool that is run must see its configuration.
        os.environ["CONDOR_CONFIG"] = str(CE_CONFIG)
        try:
            yield from _within("CE", _configuration(knobs_alone, expected=True))
        finally:
            del os.environ["CONDOR_CONFIG"]
    bridge = yield from _configuration(knobs_alone, expected=not has_ce)
    if site is not None and bridge is None:
        raise Error(f"the site {site!r} was not tried: that takes a bridge whose knobs are right")
    if on_node and not (bridge and (site or len(bridge.sites) == 1)):
        raise Error("no node was tried: that takes a bridge whose knobs are right, and the name of one of its sites")
    if bridge:
        sites = select_sites(bridge, site)
        if not knobs_alone:
            yield from _sites(bridge, sites, on_node)


def _configuration(knobs_alone: bool, expected: bool) -> Generator[Finding, None, Bridge | None]:
    """Returns the bridge's settings, if there is one and all knobs are right."""
    values, sources = config.read(), config.sources()
    roles = [role for role in ROLES.values() if role.drop_in in map(os.path.basename, sources)]
    problems = [*filter(None, map(config.encoding_problem, sources))]
    bridge = knobs.load(values, roles, problems)
    if not (problems or roles or any(name.startswith(PREFIX) for name in values)):
        if expected:
            yield Finding(FAILED, "knobs", "HTCondor reads no drop-in of ours: run `condor-hooks install ROLE`")
        return None
    names = ", ".join(role.name for role in roles) or "none"
    yield from verdicts(
        "knobs", problems, f"roles: {names}" + (f"; sites: {', '.join(bridge.sites) or 'none'}" if bridge else "")
    )
    if not knobs_alone:
        yield from host.files(values, sources, roles)
        if not problems:
            yield from _routes(values, roles)
            yield from _region(values)
    return None if problems else bridge


def _routes(values: Mapping[str, str], roles: Sequence[Role]) -> Iterator[Finding]:
    from condor_hooks.routing import dropins, settings

    if CE in roles or settings.LIST in values:
        try:
            wanted = settings.load(values)
            dropins.check(wanted)
        except Error as error:
            yield from verdicts("routes", [str(error)], "")
        else:
            yield Finding(GOOD, "routes", ", ".join(route.name for route in wanted.routes) or "there are none yet")


def _region(values: Mapping[str, str]) -> Iterator[Finding]:
    from condor_hooks.xrootd import probe, settings

    if settings.PREFIX + "REDIRECTOR" in values:
        region = settings.load(values)
        problems = probe.offline(region, values) or [str(result) for result in probe.services(region) if result.wrong]
        yield from verdicts("xrootd", problems, f"{region.redirector} and {region.federation} answer")


def _sites(bridge: Bridge, sites: Sequence[Site], on_node: NodeCheck | None) -> Iterator[Finding]:
    from condor_hooks.check import node, pool  # These import libraries that a check of the knobs does not need.
    from condor_hooks.check.site import SiteCheck

    if not sites:
        yield Finding(DOUBTFUL, "bridge", f"it serves no site yet: set {PREFIX}SITES in the site file")
        return
    if on_node:
        node.node_types(sites[0], on_node)  # A wrong name is refused before any login.
    yield from host.bridge_needs(bridge)
    for site in sites:
        yield from _within(site.id, pool.admission(site))
    try:
        accounts.move_in(accounts.find(bridge), bridge)
    except OSError as error:
        raise Error(f"cannot write in {bridge.daemon_dir}: {error.strerror}; run this as root") from None
    yield from host.readable_files(bridge)
    yield from host.databases(bridge)
    yield from daemons.refusals(bridge)
    yield from host.monitor_needs(bridge)
    for site in sites:
        checked = SiteCheck(bridge, site)
        if on_node is None:
            yield from _within(site.id, checked.findings())
        else:
            yield from _within(site.id, _with_nodes(checked.findings(), node.findings(bridge, site, checked, on_node)))


def _with_nodes(from_login_host: Iterator[Finding], from_nodes: Iterator[Finding]) -> Iterator[Finding]:
    """What the login host can only guess of the nodes is then no failure, since they answer for themselves."""
    for finding in from_login_host:
        yield finding._replace(verdict=DOUBTFUL) if finding.is_guess and finding.verdict == FAILED else finding
    yield from from_nodes


def _within(name: str, found: Iterator[Finding]) -> Iterator[Finding]:
    for finding in found:
        yield finding._replace(subject=f"{name} {finding.subject}")
