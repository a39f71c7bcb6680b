"""The sites' statuses as Prometheus metrics."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence

from prometheus_client.core import Metric

from condor_hooks import __version__
from condor_hooks.status.records import SiteStatus
from condor_hooks.status.statistics import SiteStatistics

PREFIX = "condor_hooks_"
# A name that ends in _total is a counter, and any other is a gauge.
HELP = {
    "build_info": "Always 1, with the version as a label.",
    "snapshot_timestamp_seconds": "When the monitor last looked at the sites.",
    "daemon_up": "Whether the bridge daemon runs. If not, the site has no other figures.",
    "alarm": "1 for each kind of problem that the site has now.",
    "order": "1 for what the operator has ordered: running, paused or draining.",
    "provisioner_age_seconds": "The time since the batch system last answered.",
    "allocations": "Allocations, by node type and state.",
    "allocation_wait_seconds": "The longest that a pending allocation has waited.",
    "nodes": "Nodes that report.",
    "unused_nodes": "Of those, the ones that have taken no jobs for too long.",
    "credential_expiry_timestamp_seconds": "When the first certificate or token of each kind expires.",
    "pending_cores": "Cores of allocations that have yet to start.",
    "allocated_cores": "Cores of allocations that have started, as the budget counts them.",
    "ready_cores": "Cores of slots that take jobs.",
    "claimed_cores": "Of the ready cores, those that jobs have.",
    "jobs": "Split jobs, by phase.",
    "exported_jobs": "Jobs that are away in Lumberjack batches.",
    "claimed_core_seconds_total": "Cores that jobs have claimed, times seconds.",
    "used_core_seconds_total": "CPU time that jobs have used.",
    "budget_used_core_seconds": "What allocations have spent in the budget's present period.",
    "budget_limit_core_seconds": "The budget for that period, if there is one in core-hours.",
    "budget_amount_seconds": "The budget of the grant or the present period, in core-, node- or GPU-seconds.",
    "budget_spent_seconds": "What is spent of it, with the charge factors applied.",
    "budget_left_seconds": "What is left of it.",
    "budget_end_timestamp_seconds": "When the grant or the period ends.",
    "budget_runs_out_timestamp_seconds": "When nothing would be left at the last week's rate, even if after the end.",
    "disk_used_bytes": "Space used on the shared filesystem.",
    "disk_limit_bytes": "Its quota, if there is one.",
    "disk_used_files": "Files on the shared filesystem, if they are counted.",
    "disk_limit_files": "Their quota, if there is one.",
    "link_up": "Whether an SSH link is open.",
    "link_failing": "Whether it cannot be used. Most links are closed when idle.",
    "transfers": "Transfers in the queue, pending or active.",
    "input_cache_bytes": "What inputs from URLs take up on the shared filesystem.",
    "transfers_ended_total": "Transfers that have ended, done or failed.",
    "transfer_bytes_per_second": "The queue's rate over the last minute.",
    "transfer_waiting_seconds_total": "The time that ended transfers have waited.",
    "transfer_active_seconds_total": "The time that they have run.",
    "transfer_longest_wait_seconds": "The age of the oldest pending transfer.",
    "served_nodes": "Nodes that should have the site's tunnels and services.",
    "tunnel_nodes_up": "Nodes whose tunnel works, by lane.",
    "tunnel_bytes_total": "What a lane has carried.",
    "service_nodes_up": "Nodes on which a service works.",
    "replica_age_seconds": "The time since a CVMFS replica or a mirror was last known to equal its source.",
}
_STATES = ("submitted", "pending", "running", "draining")


def families(statuses: Sequence[SiteStatus], now: float) -> list[Metric]:
    found: dict[str, Metric] = {}

    def add(name: str, value: float | None, **labels: str) -> None:
        if value is not None:
            stem = name.removesuffix("_total")
            family = found.setdefault(name, Metric(PREFIX + stem, HELP[name], "gauge" if stem == name else "counter"))
            family.add_sample(PREFIX + name, labels, float(value))

    add("build_info", 1, version=__version__)
    add("snapshot_timestamp_seconds", now)
    for status in statuses:
        add_for_site = functools.partial(add, site=status.site)
        add_for_site("daemon_up", status.daemon_runs)
        for name in status.alarms:
            add_for_site("alarm", 1, alarm=name)
        if status.daemon_runs:
            _add_status(add_for_site, status)
            _add_statistics(add_for_site, status.statistics)
    return [*found.values()]


def _add_status(add: Callable[..., None], status: SiteStatus) -> None:
    for order in ("running", "paused", "draining"):
        add("order", status.order == order, order=order)
    add("provisioner_age_seconds", status.seconds_ago)
    # A batch system's own words for a state would make labels without end.
    counts = collections.Counter({(node_type.name, state): 0 for node_type in status.node_types for state in _STATES})
    counts.update((held.node_type, held.state if held.state in _STATES else "other") for held in status.allocations)
    for (node_type, state), count in counts.items():
        add("allocations", count, node_type=node_type, state=state)
    waits = [held.seconds_waited for held in status.allocations if not held.started]
    add("allocation_wait_seconds", max(waits, default=0))
    add("nodes", status.nodes_alive)
    add("unused_nodes", sum(status.statistics.unused_nodes.values()))
    for kind in sorted({credential.kind for credential in status.credentials}):
        expiries = (credential.expires for credential in status.credentials if credential.kind == kind)
        add("credential_expiry_timestamp_seconds", min(expiries), credential=kind)
    for state, cores in status.cores.items():
        add(f"{state}_cores", cores)
    add("budget_used_core_seconds", 3600 * status.core_hours)
    add("budget_limit_core_seconds", 3600 * status.budget or None)
    if balance := status.balance:
        for name, hours in (("amount", balance.amount), ("spent", balance.spent), ("left", balance.left)):
            add(f"budget_{name}_seconds", 3600 * hours, unit=balance.unit.partition("-")[0].lower())
        add("budget_end_timestamp_seconds", balance.end)
        add("budget_runs_out_timestamp_seconds", balance.runs_out)
    for link in status.links:
        add("link_up", link.state == "up", link=link.name)
        add("link_failing", link.state == "down", link=link.name)


def _add_statistics(add: Callable[..., None], statistics: SiteStatistics) -> None:
    if usage := statistics.usage:
        for phase, jobs in usage.jobs.items():
            add("jobs", jobs, phase=phase)
        add("claimed_core_seconds_total", usage.claimed_core_seconds)
        add("used_core_seconds_total", usage.used_core_seconds)
    add("exported_jobs", sum(batch.paused for batch in statistics.batches.values()))
    if disk := statistics.disk:
        add("disk_used_bytes", disk.used_bytes)
        add("disk_limit_bytes", disk.limit_bytes or None)
        add("disk_used_files", disk.used_files or None)
        add("disk_limit_files", disk.limit_files or None)
    if statistics.transfers:
        add("input_cache_bytes", statistics.transfers.cached_bytes)
    for direction, queue in statistics.directions.items():
        add("transfers", queue.pending, direction=direction, state="pending")
        add("transfers", queue.active, direction=direction, state="active")
        add("transfers_ended_total", queue.done, direction=direction, result="done")
        add("transfers_ended_total", queue.failed, direction=direction, result="failed")
        add("transfer_bytes_per_second", queue.bytes_per_second, direction=direction)
        add("transfer_waiting_seconds_total", queue.waiting_seconds, direction=direction)
        add("transfer_active_seconds_total", queue.active_seconds, direction=direction)
        add("transfer_longest_wait_seconds", queue.longest_wait, direction=direction)
    if site := statistics.services:
        add("served_nodes", site.nodes)
        for name, tunnel in site.tunnels.items():
            add("tunnel_nodes_up", tunnel.nodes_up, lane=name)
            add("tunnel_bytes_total", tunnel.bytes, lane=name)
        for name, service in site.services.items():
            add("service_nodes_up", service.nodes_up, service=name)
            add("replica_age_seconds", service.age, service=name)
