"""Carries a cycle's decisions out, and keeps the latest for the operator."""

from __future__ import annotations

import collections
import logging
import secrets
from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import Protocol

from condor_hooks.backends import Backend, BatchState, ListedJob
from condor_hooks.common.errors import Error
from condor_hooks.provision import downtime, slot
from condor_hooks.provision.budget import Budget
from condor_hooks.provision.demand import lifetime_for
from condor_hooks.provision.plan import Plan, sentence
from condor_hooks.provision.records import (
    CANCEL,
    END,
    SUBMIT,
    Allocation,
    Decision,
    LiveAllocation,
    NodeSummary,
    Situation,
    WorkloadKind,
)
from condor_hooks.provision.sizes import SizeTracker
from condor_hooks.provision.tracker import AllocationTracker, History, ProvisionerSettings
from condor_hooks.ssh import LinkDown

log = logging.getLogger(__name__)
_KEPT_DECISIONS = 500


class SiteNodes(Protocol):
    """The rest of the bridge daemon. It starts no job in an allocation whose record says that it drains."""

    def link_problem(self) -> str:
        """Why a node's report would not arrive now."""

    def slot_problem(self, workload: WorkloadKind) -> str:
        """Why a node that started now could take no job."""

    def summaries(self) -> Mapping[str, NodeSummary]:
        """Each allocation's nodes, once any has reported."""

    def files(self, name: str, allocation: Allocation) -> Mapping[str, bytes]:
        """What the nodes of a new allocation need."""

    def release(self, name: str) -> bool:
        """Give up the nodes of an allocation that has ended. Returns False while results are still being fetched."""


class Actions:
    def __init__(
        self,
        settings: ProvisionerSettings,
        backend: Backend,
        nodes: SiteNodes,
        allocations: MutableMapping[str, Allocation],
        budget: Budget,
        tracker: AllocationTracker,
        sizes: SizeTracker,
        clock: Callable[[], float],
    ) -> None:
        self._settings, self._backend, self._nodes, self._allocations = settings, backend, nodes, allocations
        self._budget, self._tracker, self._sizes, self._clock = budget, tracker, sizes, clock
        self.decisions: collections.deque[Decision] = collections.deque(maxlen=_KEPT_DECISIONS)

    def carry_out(
        self, plan: Plan, situation: Situation, listing: Mapping[str, ListedJob], unusable: Mapping[str, str]
    ) -> None:
        """The `unusable` allocations are cancelled for these reasons, which do not count against their node types."""
        now, held = situation.now, {live.name: live for live in situation.held}
        for name in held.keys() - plan.spare if plan.spare is not None else ():
            self._tracker.histories[name].needed = now
        queued = [name for name, listed in listing.items() if listed.state is not BatchState.ENDED]
        blocked = [
            Decision(CANCEL, held[name].allocation.node_type, name, reason)
            for name, reason in unusable.items()
            if name in held and name in queued
        ]
        unknown = [name for name in queued if plan.trusted and name not in held]
        strangers = [Decision(CANCEL, "", name, "this bridge has no record of it") for name in unknown]
        problems, rejected = [], set()
        for decision in [*blocked, *strangers, *plan.decisions]:
            try:
                if decision.action != SUBMIT:
                    self._act(decision, held.get(decision.allocation), listing, plan, unusable)
                elif decision.node_type not in rejected:
                    self._submit(decision, plan.longest_jobs.get(decision.node_type, 0))
            except LinkDown:
                raise
            except Error as error:  # a problem with one allocation must not keep the others from ending
                problems.append(error)
                if decision.action == SUBMIT:
                    rejected.add(decision.node_type)
        for name, allocation in [*self._allocations.items()]:
            if allocation.ended and self._nodes.release(name) and self._backend.remove(name):
                del self._allocations[name]
                self._tracker.histories.pop(name, None)
        if problems:
            raise problems[0]

    def _act(
        self,
        decision: Decision,
        live: LiveAllocation | None,
        listing: Mapping[str, ListedJob],
        plan: Plan,
        unusable: Collection[str],
    ) -> None:
        name = decision.allocation
        if live is not None and self._allocations[name].ended:
            return
        lingers = decision.action == CANCEL and not self._backend.cancel(name, listing[name].batch_id)
        if live is None:
            self.record(decision)
            return
        if lingers and not self._tracker.note_lingering(name, self._clock()):
            return
        if decision.action in (CANCEL, END) and not lingers:
            self._end(live, decision.reason)
        else:  # One that outlasts its cancellation is held, and counted, until the batch system says that it has ended.
            if live.nodes.seen < live.allocation.size:
                self._backend.withdraw(name)
            self._allocations[name] = self._allocations[name]._replace(draining=decision.reason)
        self.record(decision)
        if name not in unusable:
            futile = name in plan.futile
            self._tracker.note_departure(live, decision.action, futile, self._clock(), self._backend.describe)

    def _end(self, live: LiveAllocation, reason: str) -> None:
        if started := self._tracker.start_of(live):
            self._budget.add(live.name, live.allocation.charge(started, self._clock()))
        self._allocations[live.name] = self._allocations[live.name]._replace(ended=reason)

    def _submit(self, decision: Decision, longest_job: float) -> None:
        node_type, name, now = self._settings.node_types[decision.node_type], secrets.token_hex(4), self._clock()
        request = node_type.request(decision.lifetime, lifetime_for(longest_job))
        allocation = Allocation(
            node_type=node_type.id,
            site_name=node_type.site_name,
            connected=node_type.connected,
            lumberjack=node_type.lumberjack or None,
            size=node_type.nodes,
            cores=node_type.cores,
            lifetime=decision.lifetime,
            least_lifetime=request.least_seconds or None,
            drain=downtime.drain_period(node_type, decision.lifetime),
            submitted=now,
            heartbeat_interval=self._settings.heartbeat_interval,
            setup=slot.setup(node_type),
            token_expires=now + node_type.max_queue_wait + decision.lifetime if node_type.workload.has_token else None,
        )
        # Recorded first: whatever happens to the link or this process, the allocation is found by its name.
        allocation = self._allocations[name] = self._sizes.planned(allocation)
        history = self._tracker.histories[name] = History(now, now)
        self.record(decision._replace(allocation=name))
        try:
            batch_id = self._backend.submit(name, request, self._nodes.files(name, allocation))
        except Error as error:
            history.submit_problem = str(error)
            raise
        self._tracker.note_accepted(name)
        self._allocations[name] = allocation._replace(batch_id=batch_id.id, cluster=batch_id.cluster)

    def record(self, decision: Decision) -> None:
        self.decisions.append(decision._replace(time=self._clock()))
        log.info("%s: %s", self._settings.site, sentence(decision))
