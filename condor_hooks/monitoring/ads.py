"""A site's status as ClassAds: one for the site, and one for each row of the shipped print formats."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from condor_hooks import __version__
from condor_hooks.common.text import quoted
from condor_hooks.status.records import SiteStatus

Ad = dict[str, Any]
FORMAT = 1
TYPES = tuple(f"CondorHooks{kind}" for kind in ("Site", "Allocation", "Link", "Tunnel", "Service", "Transfers"))
_SITE, _ALLOCATION, _LINK, _TUNNEL, _SERVICE, _TRANSFERS = TYPES
_MAX_TEXT = 1000
# Any other text can name the HPC account, a login host, or a user's files.
_PUBLIC_TEXTS = {
    *("MyType", "Name", "Site", "Bridge", "Machine", "CondorHooksVersion", "Order", "BudgetPeriod", "Alarms"),
    *("Allocation", "NodeType", "BatchId", "State", "Link", "Tunnel", "Service", "Version", "Direction", "BudgetUnit"),
}
_WITHHELD = "(shown on the bridge)"


@dataclass(frozen=True)
class Expression:
    """A value of an ad that is written as it is."""

    text: str

    def __str__(self) -> str:
        return self.text


def site_ads(status: SiteStatus) -> Iterator[Ad]:
    def ad(kind: str, name: str, fields: Mapping[str, Any], **attributes: object) -> Ad:
        """A field such as nodes_alive becomes the attribute NodesAlive. Name is the collector's key."""
        attributes.update({field.title().replace("_", ""): value for field, value in fields.items()})
        attributes.update(MyType=kind, AdFormat=FORMAT, Name="@".join(filter(None, (name, status.site, status.bridge))))
        return {**attributes, "Site": status.site, "Bridge": status.bridge, "Machine": status.bridge}

    yield ad(_SITE, "", _site_fields(status), CondorHooksVersion=__version__)
    for allocation in status.allocations:
        yield ad(_ALLOCATION, allocation.name, allocation._asdict(), Allocation=allocation.name)
    for link in status.links:
        yield ad(_LINK, link.name, link._asdict(), Link=link.name)
    if site := status.statistics.services:
        for name, tunnel in site.tunnels.items():
            yield ad(_TUNNEL, name, tunnel._asdict(), Tunnel=name, Nodes=site.nodes)
        for name, service in site.services.items():
            yield ad(_SERVICE, name, service._asdict(), Service=name, Nodes=site.nodes)
    for direction, queue in status.statistics.directions.items():
        yield ad(_TRANSFERS, direction, queue._asdict(), Direction=direction)


def public(ad: Ad) -> Ad:
    """The ad for a pool that others run: the figures and states, without host names and messages."""
    private = (name for name, value in ad.items() if value and isinstance(value, str) and name not in _PUBLIC_TEXTS)
    return {**ad, **dict.fromkeys(private, _WITHHELD)}


def text(ad: Mapping[str, Any]) -> str:
    """The ad in the old syntax. Tools disagree on its escapes, so strings lose their quotes and backslashes."""
    values = {name: quoted(value[:_MAX_TEXT]) if isinstance(value, str) else value for name, value in ad.items()}
    return "".join(f"{name} = {value}\n" for name, value in values.items() if value is not None)


def _site_fields(status: SiteStatus) -> dict[str, Any]:
    usage, disk = status.statistics.usage, status.statistics.disk
    drains = [drain for drain in status.drains if not drain.allocation]
    return {
        **{name: getattr(status, name) for name in ("order", "reason", "core_hours", "budget", "budget_period")},
        **{f"budget_{name}": value for name, value in (status.balance._asdict() if status.balance else {}).items()},
        "alarms": ",".join(status.alarms),
        "drain_start": min((drain.start for drain in drains), default=None),
        "drain_deadline": min((drain.deadline for drain in drains if drain.deadline), default=None),
        "shortened_until": min(filter(None, (kind.shortened_until for kind in status.node_types)), default=None),
        "credential_expires": min((credential.expires for credential in status.credentials), default=None),
        "unused_nodes": sum(status.statistics.unused_nodes.values()),
        "allocations": len(status.allocations),
        "nodes": status.nodes_alive,
        **(usage._asdict() if usage else {}),
        "jobs": sum(usage.jobs.values()) if usage else 0,
        **{f"{state}_cores": cores for state, cores in status.cores.items()},
        **{f"disk_{name}": value for name, value in (disk._asdict() if disk else {}).items()},
    }
