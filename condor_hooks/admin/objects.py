"""Finds the allocation or the node that an operator names."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from condor_hooks.admin.configuration import daemon_runs
from condor_hooks.admin.site_status import last_cycle
from condor_hooks.common.errors import Error
from condor_hooks.config.settings import Bridge, Site
from condor_hooks.provision.records import Allocation
from condor_hooks.status import statistics

ALLOCATION, NODE, EITHER = "allocation", "node", "allocation or node"
_PATIENCE = 7.0  # The daemon renews its statistics more often than this.


class Object(NamedTuple):
    """With neither field, it is the whole site."""

    allocation: str = ""
    host: str = ""

    def __str__(self) -> str:
        return f"the node {self.host} of {self.allocation}" if self.host else f"the allocation {self.allocation}"


def find(bridge: Bridge, site: Site, name: str, kind: str) -> Object:
    """A node that has just come up may be in the collector sooner than in the daemon's files, so that is waited for."""
    deadline = time.monotonic() + (_PATIENCE if daemon_runs(bridge) else 0)
    renewed = _last_renewal(bridge)
    while True:
        is_last_look = _last_renewal(bridge) != renewed or time.monotonic() >= deadline
        found = sorted({*_matches(bridge, site, name.strip().lower(), kind)})
        if found or is_last_look:
            break
        time.sleep(0.2)
    if not found:
        raise Error(f"{site.id} has no {kind} {name!r}: `condor-hooks status {site.id} --all` lists the allocations")
    if found[1:]:
        choices = ", ".join(f"{host}-{allocation}" if host else allocation for allocation, host in found)
        raise Error(f"{name!r} could mean more than one {kind} of {site.id}: choose from {choices}")
    return found[0]


def _last_renewal(bridge: Bridge) -> float:
    return bridge.statistics.stat().st_mtime if bridge.statistics.exists() else 0.0


def _matches(bridge: Bridge, site: Site, name: str, kind: str) -> Iterator[Object]:
    known = statistics.read(bridge.statistics, site.id).hosts
    held = {live.name: live.allocation for live in last_cycle(bridge, site).situation.held}
    if kind != NODE:
        own = re.sub(r"^condor-[0-9a-f]{8}-", "", name)  # its job's name in the batch system
        yield from (Object(allocation) for allocation in {*held, *known} if allocation == own)
        yield from (Object(allocation) for allocation in held if name in _batch_names(held[allocation]))
    if kind != ALLOCATION:
        # A split slot is slot1@HOST-ALLOCATION@BRIDGE, and a connected one slot1@ALLOCATION@HOST.
        first, _, second = re.sub(r"^slot\w+@", "", name).partition("@")
        for allocation, hosts in known.items():
            for host in hosts:
                given = second if first == allocation else first.removesuffix(f"-{allocation}")
                if given.partition(".")[0] == host.lower():
                    yield Object(allocation, host)


def _batch_names(allocation: Allocation) -> set[str]:
    """As the status shows it, as the batch system does, and without the server that PBS appends."""
    batch_id = allocation.batch_id.lower()
    return {f"{batch_id};{allocation.cluster.lower()}", batch_id, batch_id.partition(".")[0]} if batch_id else set()
