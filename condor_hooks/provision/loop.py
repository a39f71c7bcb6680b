"""Gathers what a decision needs, carries it out, and tells the operator."""

from __future__ import annotations

import collections
import contextlib
import logging
import secrets
import time
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Protocol

from condor_hooks.backends import Listed, State
from condor_hooks.common.errors import Error
from condor_hooks.protocol import layout
from condor_hooks.protocol.messages import Resources
from condor_hooks.provision.budget import Budget
from condor_hooks.provision.decide import Plan, decide
from condor_hooks.provision.demand import Demand, SlotKind, kind_of
from condor_hooks.provision.operator_files import OperatorFiles
from condor_hooks.provision.records import (
    CANCEL,
    DRAIN,
    END,
    SUBMIT,
    Allocation,
    Charge,
    Control,
    Decision,
    LiveAllocation,
    NodeSummary,
    ProvisionerStatus,
    Situation,
    SlotSample,
    Throttle,
)
from condor_hooks.provision.remote import Remote
from condor_hooks.provision.settings import Limits, NodeType
from condor_hooks.provision.streaks import Failure, Streaks
from condor_hooks.ssh import LinkDown

log = logging.getLogger(__name__)
_KEPT_DECISIONS = 500


@dataclass(frozen=True)
class ProvisionerSettings:
    site: str
    limits: Limits
    node_types: Mapping[str, NodeType]
    poll_interval: float
    start_timeout: float


class SiteNodes(Protocol):
    """What runs in the allocations. It starts no job in one whose record says that it drains."""

    def deafness(self) -> str:
        """Why a node's report would not arrive now."""

    def unfitness(self, connected: bool) -> str:
        """Why a node that started now could take no job."""

    def nodes(self) -> Mapping[str, NodeSummary]: ...

    def furnish(self, name: str, allocation: Allocation, batch_script: bytes) -> None:
        """Put what the allocation runs into its folder."""

    def withdraw(self, name: str) -> None:
        """See to it that a node which starts from now on leaves at once."""

    def evict(self, name: str, reason: str) -> None: ...

    def release(self, name: str) -> bool:
        """Forget an allocation that has ended, unless results are still being fetched from it."""


class Queues(Protocol):
    specimens: dict[str, SlotSample]

    def slots(self) -> dict[str, Resources]: ...

    def look(self, now: float, held: set[SlotKind], running: set[str]) -> Demand | None:
        """The idle jobs, if it is time to count them. `running` are the node types that have a slot."""


@dataclass
class _Watch:
    """What is remembered of an allocation between cycles."""

    needed: float
    pending: float  # when it last was known not to run
    absent_since: float | None = None
    running_since: float | None = None
    listed: bool = False
    seen: bool = False
    worked: bool = False
    complaint: str = ""  # of its submission


class Provisioner:
    def __init__(
        self,
        brief: ProvisionerSettings,
        remote: Remote,
        tenant: SiteNodes,
        queues: Queues,
        desk: OperatorFiles,
        allocations: MutableMapping[str, Allocation],
        charges: MutableMapping[str, Charge],
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._brief, self._remote, self._tenant, self._queues, self._desk = brief, remote, tenant, queues, desk
        self._allocations, self._clock = allocations, clock
        self._ledger = Budget(charges, brief.limits.budget_period)
        self._streaks = Streaks(brief.site, brief.limits.max_failures)
        self._watches: dict[str, _Watch] = {}
        self._control = Control()
        self._swept = self._was_deaf = False
        self._situation = Situation(clock(), self._control.order, [], 0.0, {}, {}, queues.slots())
        self._last_listing = 0.0  # by an earlier daemon
        self._notes: dict[str, str] = {}
        self._expired: dict[str, float] = {}
        self._decisions: collections.deque[Decision] = collections.deque(maxlen=_KEPT_DECISIONS)
        with contextlib.suppress(Error):
            if (status := desk.status()) is not None:
                self._situation, self._expired = status.situation, {**status.situation.expired}
                self._last_listing = status.situation.now
                self._decisions.extend(status.decisions)
                queues.specimens.update(status.specimens)

    def run(self) -> None:
        complaint = ""
        while True:
            problem = self.tend()
            if problem and problem != complaint:
                log.warning("%s: cannot tend the allocations: %s", self._brief.site, problem)
            complaint = problem
            self._wait()

    def _wait(self) -> None:
        """Until the next cycle is due, the operator has spoken, or the site has come within reach."""
        pause = self._brief.poll_interval
        until = time.monotonic() + pause
        while time.monotonic() < until and not self._has_new_orders():
            time.sleep(min(0.25, pause))
            if self._was_deaf and not self._tenant.deafness():
                return

    def tend(self) -> str:
        """One cycle, and the status. Returns what kept it from its end."""
        problem = ""
        try:
            self.cycle()
        except Error as error:
            problem = str(error)
        status = ProvisionerStatus(
            self._clock(), problem, self._situation, self._notes, [*self._decisions], {**self._queues.specimens}
        )
        try:
            self._desk.publish(status)
        except OSError as error:
            return problem or f"cannot write the status: {error}"
        return problem

    def _has_new_orders(self) -> bool:
        with contextlib.suppress(Error):
            return self._desk.control() != self._control
        return False

    def cycle(self) -> None:
        self._was_deaf = bool(self._tenant.deafness())
        self._take_orders()
        if not self._swept or self._was_deaf:  # as when a purge of the filesystem has taken the folder
            try:
                self._remote.make_folder(layout.REPORTS)
            except Error:
                if not self._swept:
                    raise
        if not self._swept:
            for name in self._remote.folders() - {*self._allocations}:
                self._remote.remove_folder(name)
            self._swept = True
        clusters = {cluster for one in self._brief.node_types.values() for cluster in one.clusters or [""]}
        listing = self._remote.listing(clusters | {one.cluster for one in self._allocations.values() if one.batch_id})
        # The nodes come first, so that a job which starts in between is not counted twice.
        situation = self._situation = self._observe(listing, self._tenant.nodes())
        running = {one.allocation.node_type for one in situation.held if one.nodes.rooms}
        demand = self._queues.look(situation.now, {*map(kind_of, situation.held)}, running)
        situation = self._situation = situation._replace(slots=self._queues.slots())
        self._carry_out(decide(self._brief.limits, self._brief.node_types, situation, demand), listing)

    def _take_orders(self) -> None:
        control = self._desk.control()
        if control.resumed != self._control.resumed:
            self._streaks.clear()
            self._expired = {name: when for name, when in self._expired.items() if when > control.resumed}
        self._control = control
        self._situation = self._situation._replace(order=control.order)

    def _observe(self, listing: Mapping[str, Listed], all_nodes: Mapping[str, NodeSummary]) -> Situation:
        now, deafness, held = self._clock(), self._tenant.deafness(), []
        for name, allocation in sorted(self._allocations.items(), key=lambda item: item[1].submitted):
            if not allocation.ended:
                held.append(self._follow(name, listing.get(name), all_nodes.get(name, NodeSummary([])), now, deafness))
        hindrances = self._streaks.hindrances(now, self._on_trial(held))
        for name, node_type in self._brief.node_types.items():
            if reason := deafness or self._tenant.unfitness(node_type.connected):
                hindrances[name] = Throttle(0, reason)
        spent = self._ledger.spent(now)
        return Situation(now, self._control.order, held, spent, hindrances, {**self._expired}, self._queues.slots())

    def _on_trial(self, held: list[LiveAllocation]) -> set[str]:
        """Node types with an allocation that has yet to show whether it starts, or whether jobs start in it."""
        node_types = self._brief.node_types
        return {
            one.allocation.node_type
            for one in held
            if not (one.nodes.worked or one.allocation.draining)
            and one.allocation.node_type in node_types
            and (not one.nodes.seen or one.nodes.idle_for < node_types[one.allocation.node_type].idle_timeout)
        }

    def _follow(
        self, name: str, listed: Listed | None, nodes: NodeSummary, now: float, deafness: str
    ) -> LiveAllocation:
        before = allocation = self._allocations[name]
        if name not in self._watches:  # it is from before this daemon's start
            pending = max(before.submitted, self._last_listing)
            self._watches[name] = _Watch(now, pending, listed=bool(before.batch_id), seen=bool(nodes.seen))
        watch = self._watches[name]
        state = listed.state if listed else State.ABSENT
        if listed is not None:
            allocation = allocation._replace(batch_id=listed.batch_id.id, cluster=listed.batch_id.cluster)
            if not watch.listed:
                self._streaks.succeed(allocation.node_type, [Failure.REJECTED])
            watch.listed, watch.absent_since = True, None
        elif watch.absent_since is None:
            watch.absent_since = now
        if nodes.seen and not watch.seen:
            self._streaks.succeed(allocation.node_type, [Failure.REJECTED, Failure.BROKEN])
        if nodes.worked and not watch.worked:
            self._streaks.succeed(allocation.node_type, [Failure.FUTILE])
        watch.seen, watch.worked = bool(nodes.seen), nodes.worked

        if state is State.PENDING:
            watch.pending = now
        elif not allocation.started and (nodes.seen or state is State.RUNNING):
            started = nodes.began if nodes.seen else watch.pending
            allocation = allocation._replace(started=min(max(started, allocation.submitted), now))
        if allocation != before:
            self._allocations[name] = allocation
        if state is not State.RUNNING or deafness:
            watch.running_since = None
        elif watch.running_since is None:
            watch.running_since = now
        return LiveAllocation(
            name,
            allocation,
            state.value,
            listed.word if listed else "",
            nodes,
            # A single listing may be wrong.
            missing=watch.absent_since is not None and now - watch.absent_since >= self._brief.poll_interval,
            overdue=watch.running_since is not None and now - watch.running_since > self._brief.start_timeout,
            spare_for=max(0.0, now - watch.needed),
        )

    def _carry_out(self, plan: Plan, listing: Mapping[str, Listed]) -> None:
        now, held = self._situation.now, {one.name: one for one in self._situation.held}
        self._notes = {name: plan.notes.get(name) or self._notes.get(name, "") for name in self._brief.node_types}
        self._expired.update(dict.fromkeys(plan.expired, now))
        for name in held.keys() - plan.spare if plan.spare is not None else ():
            self._watches[name].needed = now
        revoked = [
            Decision(CANCEL, held[name].allocation.node_type, name, "its token is revoked")
            for name in self._control.revoked or ()
            if name in held and name in listing and listing[name].state is not State.ENDED
        ]
        strangers = [
            Decision(CANCEL, "", name, "this bridge has no record of it")
            for name, listed in listing.items()
            if plan.trusted and name not in held and listed.state is not State.ENDED
        ]
        problems, rejected = [], set()
        for decision in [*revoked, *strangers, *plan.decisions]:
            if decision.action == SUBMIT and decision.node_type in rejected:
                continue
            try:
                self._act(decision, held.get(decision.allocation), listing, plan)
            except LinkDown:
                raise
            except Error as error:  # one allocation's trouble must not keep the others from ending
                problems.append(error)
                if decision.action == SUBMIT:
                    rejected.add(decision.node_type)
        self._release()
        if problems:
            raise problems[0]

    def _release(self) -> None:
        for name, allocation in [*self._allocations.items()]:
            if allocation.ended and self._tenant.release(name) and self._remote.remove_folder(name):
                del self._allocations[name]
                self._watches.pop(name, None)

    def _act(self, decision: Decision, one: LiveAllocation | None, listing: Mapping[str, Listed], plan: Plan) -> None:
        name = decision.allocation
        if decision.action == SUBMIT:
            self._submit(decision)
            return
        if one is not None and self._allocations[name].ended:
            return
        if decision.action == DRAIN and one is not None:
            if one.nodes.seen < one.allocation.size:
                self._remote.make_folder(name)  # a purge may have taken it
                self._tenant.withdraw(name)
            self._allocations[name] = self._allocations[name]._replace(draining=decision.reason)
        elif decision.action == CANCEL:
            self._remote.cancel(listing[name].batch_id)
        self._record(decision)
        if one is not None:
            if decision.action in (CANCEL, END):
                self._end(one, decision.reason)
            self._judge(one, decision, name in plan.futile)

    def _end(self, one: LiveAllocation, reason: str) -> None:
        allocation, now = one.allocation, self._clock()
        # One that came and went between two listings has run for an unknown part of that time.
        ran = one.state != State.PENDING and self._watches[one.name].listed
        started = allocation.started or (self._watches[one.name].pending if ran else 0.0)
        if started:
            charge = Charge(allocation.node_type, allocation.cores, started, min(now, started + allocation.lifetime))
            self._ledger.add(one.name, charge)
        self._allocations[one.name] = self._allocations[one.name]._replace(ended=reason)
        self._tenant.evict(one.name, f"its allocation has ended: {reason}")

    def _judge(self, one: LiveAllocation, decision: Decision, futile: bool) -> None:
        watch, allocation, unit = self._watches[one.name], one.allocation, self._brief.poll_interval
        node_type = self._brief.node_types.get(allocation.node_type)
        if node_type is None or allocation.draining or one.name in (self._control.revoked or ()):
            return
        if futile:
            failure, unit = Failure.FUTILE, node_type.idle_timeout
            detail = "Try condor_q -better-analyze while one runs" + (", and read its log" * allocation.connected)
        elif decision.action == DRAIN or one.nodes.seen:
            return
        elif watch.listed or not watch.complaint:
            failure, detail = Failure.BROKEN, self._remote.last_words(one.name)
        else:
            failure, detail = Failure.REJECTED, watch.complaint
        told = self._streaks.fail(node_type.id, failure, allocation.submitted, self._clock(), unit, detail)
        log.warning("%s: node type %s: %s", self._brief.site, node_type.id, told)

    def _submit(self, decision: Decision) -> None:
        node_type, name, now = self._brief.node_types[decision.node_type], secrets.token_hex(4), self._clock()
        # Recorded first: whatever happens to the link or this process, the allocation is found by its name.
        allocation = self._allocations[name] = Allocation(
            node_type=node_type.id,
            site_name=node_type.site_name,
            connected=node_type.connected,
            size=node_type.nodes,
            cores=node_type.cores,
            lifetime=decision.lifetime,
            drain=node_type.drain_period,
            submitted=now,
        )
        watch = self._watches[name] = _Watch(now, now)
        self._record(decision._replace(allocation=name))
        try:
            self._remote.make_folder(name)
            self._tenant.furnish(name, allocation, self._remote.batch_script(name, node_type))
            batch_id = self._remote.submit(name, node_type, decision.lifetime)
        except Error as error:
            watch.complaint = str(error)
            raise
        self._allocations[name] = allocation._replace(batch_id=batch_id.id, cluster=batch_id.cluster)
        watch.listed = True
        self._streaks.succeed(node_type.id, [Failure.REJECTED])

    def _record(self, decision: Decision) -> None:
        self._decisions.append(decision._replace(time=self._clock()))
        log.info("%s: %s", self._brief.site, sentence(decision))


def sentence(decision: Decision) -> str:
    words = [decision.action, "allocation", decision.allocation, decision.node_type and f"of {decision.node_type}"]
    return f"{' '.join(filter(None, words))}: {decision.reason}"
