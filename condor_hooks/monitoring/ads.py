"""A site's status as ClassAds: one for the site, and one for each row of the shipped print formats."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from condor_hooks import __version__
from condor_hooks.monitoring.diagnosis import Status
from condor_hooks.protocol.readiness import quoted

Ad = dict[str, Any]
FORMAT = 1
TYPES = tuple(f"CondorHooks{kind}" for kind in ("Site", "Allocation", "Link", "Tunnel", "Service", "Transfers"))
_SITE, _ALLOCATION, _LINK, _TUNNEL, _SERVICE, _TRANSFERS = TYPES
_MAX_TEXT = 1000


def of(status: Status) -> list[Ad]:
    site, bridge = status["site"], status["bridge"]
    common = {"Site": site, "Bridge": bridge, "Machine": bridge, "AdFormat": FORMAT}
    return [
        {"MyType": kind, "Name": "@".join(filter(None, (part, site, bridge))), **common, **attributes}
        for kind, part, attributes in _parts(status)
    ]


def text(ad: Mapping[str, Any]) -> str:
    """In the old syntax, whose escapes differ between tools: so text loses its quotes and backslashes."""
    values = {name: quoted(value[:_MAX_TEXT]) if isinstance(value, str) else value for name, value in ad.items()}
    return "".join(f"{name} = {value}\n" for name, value in values.items() if value is not None)


def _parts(status: Status) -> Iterator[tuple[str, str, Ad]]:
    yield _SITE, "", _site(status)
    for one in status["allocations"]:
        yield _ALLOCATION, one["name"], {"Allocation": one["name"], **_attributes(one)}
    for one in status["links"]:
        yield _LINK, one["name"], {"Link": one["name"], **_attributes(one)}
    if services := status["services"]:
        for kind, key, part in ((_TUNNEL, "Tunnel", "tunnels"), (_SERVICE, "Service", "services")):
            for name, one in services[part].items():
                yield kind, name, {key: name, "Nodes": services["nodes"], **_attributes(one)}
    for direction in ("out", "in") if status["transfers"] else ():
        yield _TRANSFERS, direction, {"Direction": direction, **_attributes(status["transfers"][direction])}


def _site(status: Status) -> Ad:
    usage = status["usage"] or {}
    return {
        "CondorHooksVersion": __version__,
        **_attributes({name: status[name] for name in ("order", "reason", "core_hours", "budget", "budget_period")}),
        "Alarms": ",".join(status["alarms"]),
        "Allocations": len(status["allocations"]),
        "Nodes": sum(one["nodes_alive"] for one in status["allocations"]),
        "Jobs": sum(usage.get("jobs", {}).values()),
        **_attributes({name: usage.get(name) for name in ("claimed_core_seconds", "used_core_seconds")}),
        **_attributes({f"{state}_cores": cores for state, cores in status["cores"].items()}),
        **_attributes({f"disk_{name}": value for name, value in (status["disk"] or {}).items()}),
    }


def _attributes(figures: Mapping[str, Any]) -> Ad:
    """nodes_alive becomes NodesAlive. Name is the collector's key."""
    return {name.title().replace("_", ""): value for name, value in figures.items() if name != "name"}
