"""Reads a site's status from the files that the bridge daemon writes."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path

from condor_hooks.admin import configuration, credentials
from condor_hooks.admin.budget_status import budget_figures
from condor_hooks.backends import BatchState
from condor_hooks.config import access, in_force
from condor_hooks.config.settings import Bridge, Site
from condor_hooks.provision import drains
from condor_hooks.provision.operator_files import OperatorFiles
from condor_hooks.provision.records import RUNNING, Drain, LiveAllocation, ProvisionerStatus, Situation
from condor_hooks.ssh import sessions
from condor_hooks.ssh.login import is_listening
from condor_hooks.status import statistics
from condor_hooks.status.diagnosis import credential_status, diagnose
from condor_hooks.status.records import AllocationStatus, DrainStatus, LinkStatus, NodeTypeStatus, SiteStatus

_MAX_STATISTICS_AGE = 20


def read_status(bridge: Bridge, site: Site) -> SiteStatus:
    provisioner, login, now = last_cycle(bridge, site), access.login(bridge, site), time.time()
    control, figures = OperatorFiles(bridge.daemon_dir, site.id).control(), statistics.read(bridge.statistics, site.id)
    situation = provisioner.situation
    ordered = drains.applied(situation._replace(now=now), control)  # The last cycle may be older than the orders.
    daemon_runs = configuration.daemon_runs(bridge)
    login_problem, limit = login.need if site.has_link else "", login.shared_limit
    if limit is not None and limit < (1 if site.mounted_directory else 2):  # The nodes' reports take one for good.
        login_problem = sessions.shortage(limit)
    if daemon_runs and configuration.age(bridge.statistics) > _MAX_STATISTICS_AGE and not figures.store_problem:
        # A full disk also keeps the daemon from writing that the disk is full.
        figures = figures._replace(store_problem=f"the daemon does not renew {bridge.statistics}: is its disk full?")
    throttles = situation.hindrances
    status = SiteStatus(
        site=site.id,
        bridge=bridge.bridge_name,
        daemon_runs=daemon_runs,
        order=ordered.order,
        problem=login_problem or (provisioner.problem if daemon_runs else "the bridge daemon is not running"),
        login_problem=login_problem,
        shared_link=login.is_shared,
        seconds_ago=round(now - situation.now),
        **budget_figures(site, situation)._asdict(),
        node_types=[
            NodeTypeStatus(
                name,
                node_type.policy,
                provisioner.notes.get(name, ""),
                throttles[name].reason if name in throttles else "",
                node_type.queue_wait_alarm,
                round(gap.closes) if (gap := (situation.gaps or {}).get(name)) else None,
                name in throttles and not throttles[name].submissions,
            )
            for name, node_type in site.types.items()
        ],
        allocations=[_allocation(held, now) for held in ordered.held],
        links=[*_links(bridge, site, figures.link_problem)],
        statistics=figures,
        session_limit=limit,
        drains=[
            drain_status(drain)
            for drain in drains.in_force(control, now)
            if not drain.cancels and drain.allocation in ("", *figures.hosts, *(held.name for held in situation.held))
        ],
        refusals=in_force.refusals(bridge),
        credentials=[
            credential_status(credential, now, site.expiry_warning)
            for credential in (*figures.certificates, *credentials.tokens(bridge, site, situation))
        ],
    )
    return diagnose(status, bridge.alarm_percent)


def last_cycle(bridge: Bridge, site: Site) -> ProvisionerStatus:
    """What the provisioner last published, or an empty status if it has published none."""
    now, problem = time.time(), "the provisioner has yet to finish its first cycle"
    published = OperatorFiles(bridge.daemon_dir, site.id).status()
    return published or ProvisionerStatus(now, problem, Situation(now, RUNNING, [], 0.0, {}, {}, {}), {}, [], {})


def drain_status(drain: Drain) -> DrainStatus:
    deadline, until = (None if time is None else round(time) for time in (drain.deadline, drain.until))
    return DrainStatus(drain.allocation, drain.host, round(drain.start), deadline, until)


def _allocation(held: LiveAllocation, now: float) -> AllocationStatus:
    allocation, nodes = held.allocation, held.nodes
    state = {BatchState.ABSENT.value: "submitted", BatchState.UNKNOWN.value: held.word}.get(held.state, held.state)
    return AllocationStatus(
        name=held.name,
        node_type=allocation.node_type,
        batch_id=";".join(filter(None, (allocation.batch_id, allocation.cluster))),
        state="draining" if allocation.draining else state,
        nodes=allocation.size - (allocation.returned or 0),
        nodes_alive=nodes.alive,
        cores=allocation.cores,
        started=bool(allocation.started),
        ready_cores=sum(room.total.cpus for room in nodes.rooms),
        claimed_cores=sum(room.used.cpus for room in nodes.rooms),
        busy=nodes.busy,
        seconds_waited=max(0, round((allocation.started or now) - allocation.submitted)),
        seconds_left=max(0, round(min(nodes.dies, held.deadline or nodes.dies) - now)) if nodes.seen else None,
        reason=allocation.draining,
        wait_reason=held.reason if held.state == BatchState.PENDING else "",
        expected_start=round(held.expected_start) or None if held.state == BatchState.PENDING else None,
    )


def _links(bridge: Bridge, site: Site, control_problem: str) -> Iterator[LinkStatus]:
    """All links but the control link are opened when they are needed, so one that is closed is only idle."""
    if site.has_pods:
        yield LinkStatus("control", "the API server", "down" if control_problem else "up", control_problem)
    for name, login in access.link_logins(bridge, site, access.login(bridge, site)).items():
        path = bridge.links_dir / f"{site.id}.{name}"
        up = login.is_shared or is_listening(path) or is_listening(Path(f"{path}.0"))
        problem = login.need or (control_problem if name == "control" else "")
        state = "down" if problem or (name == "control" and not up) else "up" if up else "idle"
        yield LinkStatus(name, ",".join(login.access.hosts), state, problem)
