"""Follows a site's allocations from one listing to the next, and notes how they fare."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping, MutableMapping
from dataclasses import dataclass

from condor_hooks.backends import BatchState, ListedJob
from condor_hooks.provision.failures import Failure, FailureStreaks
from condor_hooks.provision.records import DRAIN, Allocation, AllocationState, LiveAllocation, NodeSummary, Throttle
from condor_hooks.provision.settings import Limits, NodeType

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProvisionerSettings:
    site: str
    limits: Limits
    node_types: Mapping[str, NodeType]
    poll_interval: float
    start_timeout: float
    heartbeat_interval: float | None = None


@dataclass
class History:
    """What is remembered of an allocation between cycles."""

    needed: float  # when an idle job last needed it
    pending: float  # when it last was known not to run
    absent_since: float | None = None
    running_since: float | None = None
    accepted: bool = False  # by the batch system
    seen: bool = False
    worked: bool = False
    submit_problem: str = ""


class AllocationTracker:
    def __init__(
        self, settings: ProvisionerSettings, allocations: MutableMapping[str, Allocation], last_listing: float
    ) -> None:
        """`last_listing` is the time of the last one that an earlier daemon saw."""
        self._settings, self._allocations, self._last_listing = settings, allocations, last_listing
        self.streaks = FailureStreaks(settings.site, settings.limits.max_failures)
        self.histories: dict[str, History] = {}

    def observe(
        self, listing: Mapping[str, ListedJob], nodes: Mapping[str, NodeSummary], now: float, link_problem: str
    ) -> list[LiveAllocation]:
        """The allocations that have not ended, oldest first."""
        return [
            self._follow(name, listing.get(name), nodes.get(name, NodeSummary([])), now, link_problem)
            for name, allocation in sorted(self._allocations.items(), key=lambda item: item[1].submitted)
            if allocation.state is not AllocationState.ENDED
        ]

    def throttles(self, held: Collection[LiveAllocation], now: float) -> dict[str, Throttle]:
        node_types = self._settings.node_types
        # An allocation is on trial until it has shown whether it starts, and whether jobs start in it.
        on_trial = {
            live.allocation.node_type
            for live in held
            if not (live.nodes.worked or live.allocation.draining)
            and live.allocation.node_type in node_types
            and (not live.nodes.seen or live.nodes.idle_for < node_types[live.allocation.node_type].idle_timeout)
        }
        return self.streaks.throttles(now, on_trial)

    def note_accepted(self, name: str) -> None:
        if not self.histories[name].accepted:
            self.histories[name].accepted = True
            self.streaks.succeed(self._allocations[name].node_type, [Failure.REJECTED])

    def start_of(self, live: LiveAllocation) -> float:
        """When an allocation started, or 0. One that came and went between two listings ran for all that time."""
        history = self.histories[live.name]
        ran = live.state != BatchState.PENDING and history.accepted
        return live.allocation.started or (history.pending if ran else 0.0)

    def note_departure(
        self, live: LiveAllocation, action: str, futile: bool, now: float, describe: Callable[[str], str]
    ) -> None:
        """Count it against its node type if an allocation goes without having been of any use."""
        history, allocation, pause = self.histories[live.name], live.allocation, self._settings.poll_interval
        node_type = self._settings.node_types.get(allocation.node_type)
        if node_type is None or allocation.draining:
            return
        if futile:
            failure, pause = Failure.FUTILE, node_type.idle_timeout
            detail = "Try condor_q -better-analyze while one runs"
            detail += "" if allocation.workload.slots_on_bridge else ", and read its log"
        elif action == DRAIN or live.nodes.seen:
            return
        elif history.accepted or not history.submit_problem:
            failure, detail = Failure.BROKEN, describe(live.name)
        else:
            failure, detail = Failure.REJECTED, history.submit_problem
        consequence = self.streaks.fail(node_type.id, failure, allocation.submitted, now, pause, detail)
        log.warning("%s: node type %s: %s", self._settings.site, node_type.id, consequence)

    def _follow(
        self, name: str, listed: ListedJob | None, nodes: NodeSummary, now: float, link_problem: str
    ) -> LiveAllocation:
        before = allocation = self._allocations[name]
        if name not in self.histories:  # it is from before this daemon's start
            pending = max(before.submitted, self._last_listing)
            self.histories[name] = History(now, pending, accepted=bool(before.batch_id), seen=bool(nodes.seen))
        history = self.histories[name]
        state = listed.state if listed else BatchState.ABSENT
        if listed is not None:
            allocation = allocation._replace(batch_id=listed.batch_id.id, cluster=listed.batch_id.cluster)
            self.note_accepted(name)
            history.absent_since = None
        elif history.absent_since is None:
            history.absent_since = now
        if nodes.seen and not history.seen:
            self.streaks.succeed(allocation.node_type, [Failure.REJECTED, Failure.BROKEN])
        if nodes.worked and not history.worked:
            self.streaks.succeed(allocation.node_type, [Failure.FUTILE])
        history.seen, history.worked = bool(nodes.seen), nodes.worked

        if state is BatchState.PENDING:
            history.pending = now
        elif not allocation.started and (nodes.seen or state is BatchState.RUNNING):
            started = nodes.began if nodes.seen else history.pending
            allocation = allocation._replace(started=min(max(started, allocation.submitted), now))
        if allocation != before:
            self._allocations[name] = allocation
        if state is not BatchState.RUNNING or link_problem:
            history.running_since = None
        elif history.running_since is None:
            history.running_since = now
        return LiveAllocation(
            name,
            allocation,
            state.value,
            listed.word if listed else "",
            nodes,
            # A single listing may be wrong.
            missing=history.absent_since is not None and now - history.absent_since >= self._settings.poll_interval,
            overdue=history.running_since is not None and now - history.running_since > self._settings.start_timeout,
            spare_for=max(0.0, now - history.needed),
        )
