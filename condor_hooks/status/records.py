"""A site as its operator sees it. The text, the JSON, the ads and the metrics are all made from these records.

Field names are keys of `condor-hooks status --json`, and most are ad attributes too, so they cannot change.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from condor_hooks.status.statistics import SiteStatistics, as_json


class NodeTypeStatus(NamedTuple):
    name: str
    policy: str
    note: str  # why no more allocations are submitted
    hindrance: str  # the problem that limits submissions, such as allocations that keep failing
    wait_alarm: float = 0.0  # the longest wait in the batch queue that is no alarm, or 0
    shortened_until: int | None = None  # the start of the downtime that limits its allocations
    blocked: bool = False  # the hindrance allows no submission now


class AllocationStatus(NamedTuple):
    name: str
    node_type: str
    batch_id: str
    state: str  # submitted, pending, running, draining, or the batch system's own word
    nodes: int
    nodes_alive: int
    cores: int
    started: bool
    ready_cores: int
    claimed_cores: int
    busy: bool
    seconds_waited: int
    seconds_left: int | None
    reason: str  # why it is draining
    wait_reason: str = ""  # why it is pending, in the batch system's words
    expected_start: int | None = None


class DrainStatus(NamedTuple):
    allocation: str  # empty for the whole site
    node: str  # empty for a whole allocation
    start: int
    deadline: int | None
    until: int | None


class LinkStatus(NamedTuple):
    name: str
    hosts: str
    state: str  # up, idle or down
    problem: str


class BudgetStatus(NamedTuple):
    """Amounts are hours of the unit, with the charge factors applied. Times are Unix times."""

    unit: str  # core-hours, node-hours or GPU-hours
    amount: float
    spent: float
    left: float
    committed: float  # of what is left, what the present allocations cost if they run to their time limits
    per_day: float  # in the last week
    spread: bool
    start: int  # of the grant or the present period
    end: int
    runs_out: int | None  # at that rate, even if it is after the end
    ended: bool = False


class CredentialStatus(NamedTuple):
    kind: str
    name: str
    expires: int
    state: str  # valid, expiring or expired


class SiteStatus(NamedTuple):
    site: str
    bridge: str
    daemon_runs: bool
    order: str  # running, paused or draining
    problem: str  # why the allocations are not up to date
    login_problem: str
    shared_link: bool
    seconds_ago: int  # since the batch system last answered
    core_hours: float
    budget: float  # 0 unless it is in core-hours
    budget_period: str  # or "grant"
    node_types: list[NodeTypeStatus]
    allocations: list[AllocationStatus]
    links: list[LinkStatus]
    statistics: SiteStatistics
    balance: BudgetStatus | None = None
    session_limit: int | None = None  # sshd's MaxSessions on a person's link, if that slows the bridge down
    # `diagnosis.diagnose` derives these two from the others.
    reason: str = ""  # what is in a new job's way
    alarms: dict[str, str] = {}  # noqa: RUF012 - the text of each, by its name
    refusals: dict[str, str] = {}  # noqa: RUF012 - why the last reconfiguration was refused, by daemon
    credentials: list[CredentialStatus] = []  # noqa: RUF012
    drains: list[DrainStatus] = []  # noqa: RUF012 - those that have times, or an allocation
    knob_problem: str = ""  # what is wrong with the knobs on disk. Only the command looks, and not the monitor

    @property
    def cores(self) -> dict[str, int]:
        return {
            "pending": sum(allocation.cores for allocation in self.allocations if not allocation.started),
            "allocated": sum(allocation.cores for allocation in self.allocations if allocation.started),
            "ready": sum(allocation.ready_cores for allocation in self.allocations),
            "claimed": sum(allocation.claimed_cores for allocation in self.allocations),
        }

    @property
    def nodes_alive(self) -> int:
        return sum(allocation.nodes_alive for allocation in self.allocations)

    def to_json(self) -> dict[str, Any]:
        fields = as_json(self)
        figures = fields.pop("statistics")
        return {**fields, **figures, "cores": self.cores}
