"""What a site's status means: why jobs are not starting, and what needs a person. This module does no I/O."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from condor_hooks.common.durations import format_duration
from condor_hooks.common.times import format_time
from condor_hooks.status import budget
from condor_hooks.status.records import AllocationStatus, CredentialStatus, SiteStatus
from condor_hooks.status.statistics import Confinement, Credential, SiteStatistics


def diagnose(status: SiteStatus, alarm_percent: int) -> SiteStatus:
    alarms = {name: text for name, text in _alarms(status, alarm_percent / 100) if text}
    return status._replace(reason=_reason(status), alarms=alarms)


def credential_status(credential: Credential, now: float, warning: float) -> CredentialStatus:
    """Without a `warning`, one that is valid for a day raises no alarm if it is renewed twice a day."""
    warning = warning or min(max((credential.expires - credential.valid_from) / 3, 3 * 3600), 7 * 86400)
    state = "expired" if now >= credential.expires else "expiring" if now >= credential.expires - warning else "valid"
    return CredentialStatus(credential.kind, credential.name, round(credential.expires), state)


def site_obstacle(status: SiteStatus) -> str:
    """What stops all jobs, if anything does."""
    if not status.daemon_runs:
        return "the bridge daemon is not running: see CondorHooksBridgeLog"
    if problem := status.login_problem or status.statistics.link_problem or status.statistics.slot_problem:
        return problem
    return order_advice(status) if status.order == "draining" else ""


def _reason(status: SiteStatus) -> str:
    """What stops all jobs, or else all that a job may be waiting for. It may not fit into the cores that are free."""
    if obstacle := site_obstacle(status):
        return obstacle
    unconfined = [confinement_advice(*pair) for pair in status.statistics.confinement.items() if pair[1].problem]
    others = [*_service_reasons(status.statistics), *_node_reasons(status), *_allocation_reasons(status)]
    return "; ".join([*unconfined, *others])


def confinement_advice(node_type: str, found: Confinement) -> str:
    owners = ", ".join(found.unconfined_owners)
    takes = f"only those of {owners}" if owners else "none until UNCONFINED_OWNERS names who may share the account"
    return f"nodes of the type {node_type} cannot confine jobs, and take {takes}: {found.problem}"


def order_advice(status: SiteStatus) -> str:
    state = "the site is paused" if status.order == "paused" else "the site is draining"
    return f"{state}: `condor-hooks resume {status.site}` undoes that"


def _service_reasons(statistics: SiteStatistics) -> Iterator[str]:
    """A replica or mirror that cannot be updated stops no job. One that was never made also stops allocations."""
    if site := statistics.services:
        for name, service in site.services.items():
            if service.problem and (service.nodes_up < site.nodes or not (site.nodes or service.version)):
                where = f"on {service.nodes_up} of {site.nodes} nodes only" if service.nodes_up else "nowhere"
                yield f"jobs that need {name} start {where}: {service.problem}"


def _node_reasons(status: SiteStatus) -> Iterator[str]:
    ready, problems = status.cores["ready"], status.statistics.node_problems
    if free := ready - status.cores["claimed"]:
        yield f"{free} of {ready} cores are free"
    elif ready:
        yield f"all {ready} cores that take jobs are claimed"
    elif status.nodes_alive and not problems:
        yield "no node takes jobs: see CondorHooksProblem in their slots"
    for problem, nodes in {**status.statistics.unused_nodes, **problems}.items():
        yield f"{_count(nodes, 'node takes', 'nodes take')} no jobs: {problem}"


def waiting(allocations: Sequence[AllocationStatus]) -> Iterator[str]:
    """What has become of those that have yet to bring a node."""
    awaited = [held for held in allocations if not held.nodes_alive and held.state != "draining"]
    if waits := [held for held in awaited if not held.started]:
        yield _waits(waits)
    if silent := len(awaited) - len(waits):
        yield f"{_count(silent, 'allocation has', 'allocations have')} started, with no node that reports"


def _allocation_reasons(status: SiteStatus) -> Iterator[str]:
    yield from waiting(status.allocations)
    if status.problem:
        yield status.problem
    elif status.order == "paused":
        yield order_advice(status)
    else:
        for node_type in status.node_types:
            yield f"{node_type.name}: {node_type.hindrance or node_type.note or 'the idle jobs have yet to be counted'}"


def prospect(held: AllocationStatus) -> str:
    """What the batch system says of a pending allocation."""
    start = f"expected start {format_time(held.expected_start)}" if held.expected_start else ""
    return ", ".join(filter(None, (held.wait_reason, start)))


def _waits(pending: Sequence[AllocationStatus]) -> str:
    oldest = max(pending, key=lambda held: held.seconds_waited)
    count, said = _count(len(pending), "allocation waits", "allocations wait"), prospect(oldest)
    return f"{count} in the batch queue, for up to {format_duration(oldest.seconds_waited)}{said and f' ({said})'}"


def _long_waits(status: SiteStatus) -> Iterator[tuple[str, str]]:
    pending = [held for held in status.allocations if not held.started and held.state != "draining"]
    for node_type in status.node_types:
        own = (held for held in pending if held.node_type == node_type.name)
        if late := [held for held in own if 0 < node_type.wait_alarm <= held.seconds_waited]:
            yield f"wait:{node_type.name}", f"{node_type.name}: {_waits(late)}"


def _count(number: int, singular: str, plural: str) -> str:
    return f"{number} {singular if number == 1 else plural}"


def _alarms(status: SiteStatus, share: float) -> Iterator[tuple[str, str]]:
    """Names with their texts, which are empty where all is well. What fails for want of a link gets no alarm."""
    statistics = status.statistics
    if not status.daemon_runs:
        yield "daemon", "the bridge daemon is not running"
    yield "configuration", _refusal(status.refusals)
    yield from _expiry_alarms(status.credentials)
    if not status.daemon_runs:
        return
    yield "store", statistics.store_problem
    if status.login_problem:
        yield "login", status.login_problem
    elif statistics.link_problem:
        yield "link", statistics.link_problem
    else:
        yield "batch", status.problem
        yield "slots", statistics.slot_problem
        for node_type in status.node_types:
            if node_type.hindrance != statistics.slot_problem:
                yield f"allocations:{node_type.name}", node_type.hindrance
        for name, found in statistics.confinement.items():
            if found.problem and not found.unconfined_owners:
                yield f"confinement:{name}", confinement_advice(name, found)
        yield from _long_waits(status)
        yield from _node_alarms(statistics)
        for name, failure in statistics.self_tests.items():
            yield f"self_test:{name}", failure
        yield from _transfer_and_service_alarms(statistics)
    yield "budget", budget.alarm(status, share)
    if disk := statistics.disk:
        yield "quota_command", disk.problem
        quotas = ("bytes", disk.used_bytes, disk.limit_bytes), ("files", disk.used_files, disk.limit_files)
        for unit, used, limit in quotas:
            if used and limit and used >= share * limit:
                yield f"disk:{unit}", f"{used / limit:.0%} of the {unit} allowed on the shared filesystem are used"


def _refusal(refusals: Mapping[str, str]) -> str:
    reasons = "; ".join(dict.fromkeys(line for reason in refusals.values() for line in reason.splitlines()))
    return reasons and f"the last reconfiguration was refused by {' and '.join(refusals)}: {reasons[:2000]}"


def _expiry_alarms(credentials: Sequence[CredentialStatus]) -> Iterator[tuple[str, str]]:
    """The expiry itself has an alarm of its own, so that a webhook that has had the warning is told again."""

    def text(chosen: Iterable[CredentialStatus]) -> str:
        verbs = {"expiring": "expires", "expired": "has expired"}
        return "; ".join(f"{item.name} {verbs[item.state]} at {format_time(item.expires)}" for item in chosen)

    due = [credential for credential in credentials if credential.state != "valid"]
    for kind in dict.fromkeys(credential.kind for credential in due):
        yield kind, text(credential for credential in due if credential.kind == kind)
    yield "expired", text(credential for credential in due if credential.state == "expired")


def _node_alarms(statistics: SiteStatistics) -> Iterator[tuple[str, str]]:
    unused = statistics.unused_nodes.items()
    yield "nodes", "; ".join(f"{_count(count, 'node takes', 'nodes take')} no jobs: {why}" for why, count in unused)
    for host, problem in [*statistics.starter_problems.items()][:1]:
        nodes = _count(len(statistics.starter_problems), "node", "nodes")
        yield "starters", f"starters die again and again for {nodes}. For {host}, {problem}"


def _transfer_and_service_alarms(statistics: SiteStatistics) -> Iterator[tuple[str, str]]:
    stuck = {name: batch.problem or batch.trouble for name, batch in statistics.batches.items()}
    yield "batches", next((f"the batch {name} is stuck: {why}" for name, why in stuck.items() if why), "")
    for direction, queue in statistics.directions.items():
        yield f"transfers:{direction}", queue.trouble and f"transfers fail: {queue.trouble}"
    if site := statistics.services:
        for name, service in site.services.items():
            yield f"service:{name}", service.problem and f"the service {name}: {service.problem}"
        for name, tunnel in site.tunnels.items():
            if down := site.nodes - tunnel.nodes_up:
                yield f"tunnel:{name}", f"the {name} tunnel is down for {_count(down, 'node', 'nodes')}"
        yield "tunnel_budget", next(iter(site.alarms), "")
