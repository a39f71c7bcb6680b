"""What a site needs of the pool that it serves."""

from __future__ import annotations

from collections.abc import Iterator

from condor_hooks.check import FAILED, GOOD, Finding, verdicts
from condor_hooks.common.errors import Error
from condor_hooks.condor.pool import Pool
from condor_hooks.condor.tools import tool
from condor_hooks.config.settings import Site, site_prefix
from condor_hooks.workloads.connected import tokens


def admission(site: Site) -> Iterator[Finding]:
    """The collector is asked with the token that the slots' startds will use, so this process must still be root."""
    if not any(node_type.workload.slots_on_bridge for node_type in site.types.values()):
        return
    knobs = Pool(site.collector, site.token_directory).advertising_knobs()
    advice = "Correct CONDOR_HOST, or put a token for that into SEC_TOKEN_SYSTEM_DIRECTORY"
    if site.collector:
        advice = f"Correct {site_prefix(site.id)}COLLECTOR, or put a token for that into TOKEN_DIRECTORY"
    try:
        tool("condor_ping", "-type", "collector", "ADVERTISE_STARTD", knobs=knobs)
    except Error as error:
        reason = str(error).partition("! Use -verbose")[0].rstrip(".")
        yield Finding(FAILED, "collector", f"the slots would not be allowed ADVERTISE_STARTD: {reason}. {advice}")
    else:
        yield Finding(GOOD, "collector", "it admits the slots")


def signing(site: Site) -> Iterator[Finding]:
    if any(node_type.workload.has_token for node_type in site.types.values()):
        try:
            tokens.issue(site, "check", 1)
        except Error as error:
            yield Finding(FAILED, "pool", f"{error}. Copy the collector's key to {site_prefix(site.id)}SIGNING_KEY")
        else:
            yield Finding(GOOD, "pool", "tokens can be signed for connected nodes")


def demand(site: Site) -> Iterator[Finding]:
    if all(node_type.policy != "demand" for node_type in site.types.values()):
        return
    prefix = site_prefix(site.id)
    try:
        schedds = Pool(site.collector, site.query_token_directory).schedds()
    except Error as error:
        knob = f"{prefix}COLLECTOR" if site.collector else "CONDOR_HOST"
        yield Finding(FAILED, "pool", f"{error}. Correct {knob}, or put a token for reading into QUERY_TOKEN_DIRECTORY")
        return
    missing = [name for name in site.schedds if name.lower() not in map(str.lower, schedds)]
    problems = [f"the pool has no schedd {name}: correct {prefix}SCHEDDS" for name in missing]
    if not (site.schedds or schedds):
        problems.append(f"the pool has no schedd: start one, or set {prefix}POLICY to vacuum or fixed")
    counted = len(site.schedds or schedds)
    yield from verdicts("pool", problems, f"demand comes from {counted} schedd{'s' * (counted != 1)}")
