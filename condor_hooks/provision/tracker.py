"""Follows a site's allocations from one listing to the next, and notes how they fare."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping, MutableMapping
from dataclasses import dataclass

from condor_hooks.backends import NO_LOG, NOT_SHOWN, BatchId, BatchState, ListedJob
from condor_hooks.common.errors import Error
from condor_hooks.provision.failures import Failure, FailureStreaks
from condor_hooks.provision.records import DRAIN, Allocation, AllocationState, LiveAllocation, NodeSummary, Throttle
from condor_hooks.provision.settings import Limits, NodeType

log = logging.getLogger(__name__)
_CANCEL_CYCLES = 5  # A batch system may take this many cycles to end a job.
_ADVICE = "Look for a filter in the account's profile, or in a wrapper of the command"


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
    seen: bool = False  # a node has reported, and passed its self-test
    failed: bool = False  # its nodes' failure in their self-test has been counted
    worked: bool = False
    submit_problem: str = ""
    allocated: tuple[int, int, int] = (0, 0, 0)  # nodes, cores and GPUs
    listed: ListedJob | None = None  # in the last cycle
    cancelled: float | None = None  # when the bridge first cancelled it
    unheard: bool = False  # no report could arrive in the last cycle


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

    def known_ids(self) -> dict[str, BatchId]:
        return {
            name: BatchId(allocation.batch_id, allocation.cluster)
            for name, allocation in self._allocations.items()
            if allocation.batch_id and not allocation.ended
        }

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
        throttles = self.streaks.throttles(now, on_trial)
        for live in held:
            if (listed := self.histories[live.name].listed) and listed.hidden and listed.state is not BatchState.ENDED:
                # An allocation whose id got lost on the way would not be found, and would be submitted again.
                reason = f"the batch system's listing leaves out job {listed.batch_id.id}, so nothing more is "
                reason += f"submitted. {_ADVICE}"
                return dict.fromkeys(node_types, Throttle(0, reason))
        return throttles

    def note_accepted(self, name: str) -> None:
        if not self.histories[name].accepted:
            self.histories[name].accepted = True
            self.streaks.succeed(self._allocations[name].node_type, [Failure.REJECTED])

    def note_lingering(self, name: str, now: float) -> bool:
        """The bridge has cancelled it, and it is still there. Returns whether that is news, and raises if it lasts."""
        history = self.histories[name]
        if history.cancelled is None:
            history.cancelled = now
            return True
        ending = history.listed is not None and history.listed.ending
        if not ending and now - history.cancelled >= _CANCEL_CYCLES * self._settings.poll_interval:
            batch_id = self._allocations[name].batch_id
            raise Error(f"the batch system accepts the cancellation of job {batch_id}, but does not end it. {_ADVICE}")
        return False

    def start_of(self, live: LiveAllocation) -> float:
        """When an allocation started, or 0. One that came and went between two listings ran for all that time."""
        history = self.histories[live.name]
        ran = live.state != BatchState.PENDING and history.accepted
        ran = ran and not (history.listed and history.listed.ran is False)
        return live.allocation.started or (history.pending if ran else 0.0)

    def note_departure(
        self, live: LiveAllocation, action: str, futile: bool, now: float, describe: Callable[[str], str]
    ) -> None:
        """Count it against its node type if an allocation goes without having been of any use."""
        history, allocation, pause = self.histories[live.name], live.allocation, self._settings.poll_interval
        node_type = self._settings.node_types.get(allocation.node_type)
        if node_type is None or allocation.draining or history.failed:
            return
        cancelled = history.listed is not None and history.listed.cancelled
        if cancelled and (live.nodes.seen or not self.start_of(live)):
            return
        if futile:
            failure, pause = Failure.FUTILE, node_type.idle_timeout
            detail = "Run `condor-hooks why JOB` while one runs"
            detail += "" if allocation.workload.slots_on_bridge else ", and read its log"
        elif action == DRAIN or live.nodes.seen or (history.unheard and allocation.workload.exports):
            return
        elif history.accepted or not history.submit_problem:
            failure, detail = Failure.BROKEN, describe(live.name)
            # Where ended jobs are not listed, one that was deleted as it waited leaves no trace.
            vanished = history.accepted and history.listed is None and not allocation.started and detail == NO_LOG
            if (cancelled or vanished) and self.streaks.excuse(node_type.id, allocation.submitted, now):
                return
        else:
            failure, detail = Failure.REJECTED, history.submit_problem
        self._fail(allocation, failure, now, pause, detail)

    def _fail(self, allocation: Allocation, failure: Failure, now: float, pause: float, detail: str) -> None:
        consequence = self.streaks.fail(allocation.node_type, failure, allocation.submitted, now, pause, detail)
        log.warning("%s: node type %s: %s", self._settings.site, allocation.node_type, consequence)

    def _is_over(self, allocation: Allocation, history: History, nodes: NodeSummary, now: float) -> bool:
        """For one of which the batch system tells nothing. Its job ends with its agents, or else at its time limit."""
        if nodes.alive:
            return False
        if nodes.seen >= allocation.size and history.cancelled is not None:
            return now > history.cancelled
        since = allocation.started or history.cancelled
        return since is not None and now > since + allocation.lifetime

    def _follow(
        self, name: str, listed: ListedJob | None, nodes: NodeSummary, now: float, link_problem: str
    ) -> LiveAllocation:
        before = allocation = self._allocations[name]
        is_fit = bool(nodes.seen) and not nodes.untested
        if name not in self.histories:  # it is from before this daemon's start
            pending = max(before.submitted, self._last_listing)
            self.histories[name] = History(now, pending, accepted=bool(before.batch_id), seen=is_fit)
        history = self.histories[name]
        history.listed, state = listed, listed.state if listed else BatchState.ABSENT
        not_shown = listed is not None and listed.word == NOT_SHOWN
        if not_shown and not (allocation.started or nodes.seen):
            state = BatchState.PENDING
        if listed is not None:
            allocation = allocation._replace(batch_id=listed.batch_id.id, cluster=listed.batch_id.cluster)
            self.note_accepted(name)
            history.absent_since = None
            if listed.cores or listed.nodes:
                history.allocated = listed.nodes, listed.cores, listed.gpus
        elif history.absent_since is None:
            history.absent_since = now
        if is_fit and not history.seen:
            self.streaks.succeed(allocation.node_type, [Failure.REJECTED, Failure.BROKEN])
        if nodes.worked and not history.worked:
            self.streaks.succeed(allocation.node_type, [Failure.FUTILE])
        if nodes.failure and not history.failed and allocation.node_type in self._settings.node_types:
            self._fail(allocation, Failure.BROKEN, now, self._settings.poll_interval, nodes.failure)
        history.seen, history.worked, history.unheard = is_fit, nodes.worked, bool(link_problem)
        history.failed = not is_fit and (history.failed or bool(nodes.failure))

        if state is BatchState.PENDING:
            history.pending = now
        elif not allocation.started and (nodes.seen or state is BatchState.RUNNING):
            started = nodes.began if nodes.seen else history.pending
            allocation = allocation._replace(started=min(max(started, allocation.submitted), now))
        if allocation != before:
            self._allocations[name] = allocation
        suspended = listed is not None and listed.suspended
        if state is not BatchState.RUNNING or suspended or link_problem:
            history.running_since = None
        elif history.running_since is None:
            history.running_since = now
        # A single answer may be wrong.
        denied = history.absent_since is not None and now - history.absent_since >= self._settings.poll_interval
        expired = not_shown and self._is_over(allocation, history, nodes, now)
        return LiveAllocation(
            name,
            allocation,
            state.value,
            listed.word if listed else "",
            nodes,
            missing=denied or expired,
            overdue=history.running_since is not None and now - history.running_since > self._settings.start_timeout,
            spare_for=max(0.0, now - history.needed),
            reason=listed.reason if listed else "",
            expected_start=listed.expected_start if listed else 0.0,
            allocated_nodes=history.allocated[0],
            allocated_cores=history.allocated[1],
            allocated_gpus=history.allocated[2],
            suspended=suspended,
        )
