"""A site's nodes: which of them are alive, what they report, and what they are told."""

from __future__ import annotations

import collections
import contextlib
import logging
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from condor_hooks.bridge import reports
from condor_hooks.bridge.records import NODE_CHANGES, NodeConfinement, NodeRecord
from condor_hooks.bridge.self_tests import NodeSelfTest
from condor_hooks.bridge.store import Table
from condor_hooks.common.errors import Refused, StoreError
from condor_hooks.common.text import plain, printable, quoted
from condor_hooks.protocol import gpu_ads
from condor_hooks.protocol.capabilities import RELEASE_AGENT, AgentInfo, understood
from condor_hooks.protocol.gpus import Survey
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import (
    TESTING,
    UNCONFINED,
    JobServices,
    Orders,
    Report,
    Resources,
    SelfTestResult,
    ServiceOrders,
)
from condor_hooks.provision import drains, early_end
from condor_hooks.provision.records import Allocation, NodeCapacity, NodeSummary
from condor_hooks.provision.slot import AGENT_CAPABILITIES, HAS_ROOM, has_room
from condor_hooks.provision.suspensions import Suspensions
from condor_hooks.slots.records import Slot

if TYPE_CHECKING:
    from condor_hooks.bridge.state import SiteState

log = logging.getLogger(__name__)
DRAINING = "its allocation is draining"
_MAX_SERIAL = 9 * 10**17  # a node reads names of up to 18 digits
_LINGER = 5.0  # after its last attempt, a lost node's slot stays for the starters to finish


class Node:
    def __init__(self, state: SiteState, records: Table[NodeRecord], name: str) -> None:
        self._state, self._records, self.name = state, records, name
        self.record = records[name]
        self.id = self.record.id
        self.last_report = self.last_busy = state.clock()
        self.silence = 0.0  # counted only while a report could have arrived
        self.suspended = False  # by the batch system
        self.epoch = math.inf  # the bridge's time of day at which the node's age was 0
        self.own_problem = self.orders_problem = ""  # both in the node's words
        self.starter_problem = ""  # in the words of a node that has its own startd
        self.has_only_user = False
        self.orders_serial, self.orders_time = 0, 0.0
        self.orders_seen = 0
        self.deafness = 0.0  # for how long it has gone on reporting, but taken none of the orders that wait
        self.slot_until = 0.0  # once the node is lost
        self.crowded_until = 0.0  # after a job has found less room than the slot had
        self.services: ServiceOrders | None = None
        self.service_problems: dict[str, str] = {}
        self.has_slot = self.allocation.workload.slots_on_bridge
        self.self_test = NodeSelfTest(self, state)
        self.workload = state.workloads[self.allocation.workload](self, state)

    @property
    def allocation(self) -> Allocation:
        return self._state.allocations[self.id.allocation]

    @property
    def agent(self) -> AgentInfo:
        return self.record.agent or RELEASE_AGENT

    @property
    def terms(self) -> drains.Terms:
        return drains.terms(self._state.control, self._state.time_of_day(), self.id.allocation, self.id.host)

    @property
    def is_draining(self) -> bool:
        allocation = self.allocation
        return bool(allocation.draining) or self.id.host in (allocation.closed_hosts or ()) or self.terms.is_draining

    @property
    def late_after(self) -> float:
        """Three of the node's own heartbeats, which are slower than the site's if the knob has been shortened."""
        return 3 * max(self._state.site.heartbeat_interval, self.allocation.heartbeat_interval or 0)

    @property
    def size(self) -> Resources:
        return Resources(self.record.description.cpus, self.record.description.memory_mb, self.record.gpus)

    @property
    def capacity(self) -> NodeCapacity:
        return NodeCapacity(self.size, Resources._make(map(min, self.size, self.workload.used())))

    @property
    def problem(self) -> str:
        """Why the node takes no jobs."""
        state = self._state
        return (
            self.record.lost
            or (state.slot_problem if self.has_slot else "")
            or self.own_problem
            or self.confinement_problem()
            or ("the batch system has suspended its allocation" if self.suspended else "")
            or ("the node's report is late" if self.silence > self.late_after else "")
            or (DRAINING if self.is_draining else "")
            or self.self_test.problem
            or ("jobs from before a restart of the bridge fill it" if state.clock() < self.crowded_until else "")
            or state.health.problem(self.name, state.clock())
        )

    @property
    def slot(self) -> Slot:
        record, allocation, terms = self.record, self.allocation, self.terms
        return Slot(
            site=self._state.site.id,
            node=self.id,
            node_type=allocation.node_type,
            site_name=allocation.site_name,
            batch_id=allocation.batch_id,
            description=record.description,
            gpus=record.survey,
            retires=int(min(record.dies - allocation.drain, terms.starts)),
            dies=int(min(record.dies, terms.deadline)),
            first_uid=record.first_uid,
            problem=self.problem,
            attributes={
                "CondorHooksAgentVersion": quoted(self.agent.version),
                AGENT_CAPABILITIES: quoted(",".join(self.agent.capabilities)),
                HAS_ROOM: has_room(self._state.room.reserved(self)),
            },
        )

    def confinement_problem(self) -> str:
        found, site = self.record.description, self._state.site
        if found.confinement is None:
            return "its agent is too old to confine jobs, so it drains"
        if found.confinement == UNCONFINED and not site.node_type(self.allocation.node_type).unconfined_owners:
            return f"it cannot confine jobs, and UNCONFINED_OWNERS names nobody: {found.confinement_problem}"
        return ""

    def update(self, record: NodeRecord) -> None:
        if record != self.record:
            self._records[self.name] = record
            self.record = record

    def note_gpus(self, survey: Survey | None) -> None:
        if survey != self.record.survey:
            healthy = sum(not device.problem for device in gpu_ads.devices(survey).values()) if survey else 0
            self.update(self.record._replace(survey=survey, gpus=healthy))

    def lose(self, reason: str) -> None:
        """An operator's order is the reason, also if the node or the batch system is first to tell of its effect."""
        if not self.record.lost:
            if ending := self.terms.ending:
                reason = f"its allocation is ending: {ending}" if ending == drains.CANCELLED else ending
            self.update(self.record._replace(lost=reason or "it has left"))
            log.info("%s: node %s is gone: %s", self._state.site.id, self.name, reason)
            self._state.outbox.renew(self.name)
            self.linger()  # The attempts may end before the slots are next listed.
            self.workload.finish()

    def linger(self) -> None:
        if self.record.lost and self._state.attempts.in_slot_of(self.name):
            self.slot_until = self._state.clock() + _LINGER


class NodeRegistry:
    def __init__(self, state: SiteState) -> None:
        self._state, self._site = state, state.site
        self._records = state.table("node", NodeRecord, NODE_CHANGES)
        self.confinements = state.table("confinement", NodeConfinement)  # by node type
        self.passed = state.table("passed", SelfTestResult)  # each type's latest, for `condor-hooks check`
        self.by_name = {name: Node(state, self._records, name) for name in self._records}
        for name, node in self.by_name.items():
            state.outbox.renew(name)
            if node.has_slot:
                state.uids.restore(node.record.first_uid, node.record.description.cpus, (self._site.id, name))

    def alive(self) -> list[Node]:
        return [node for node in self.by_name.values() if not node.record.lost]

    def apply_report(self, node_id: NodeId, report: Report) -> bool:
        """Returns whether it has a job's result. Raises Refused for a report that makes no sense."""
        reports.check(report)
        node = self.by_name.get(str(node_id)) or self._enrol(node_id, report)
        if node.orders_seen == report.orders_seen < node.orders_serial and not self._state.outage:
            node.deafness += min(node.silence, node.late_after)
        else:
            node.orders_seen, node.deafness = report.orders_seen, 0.0
        now = node.last_report = self._state.clock()
        node.silence, node.own_problem = 0.0, printable(report.problem)
        node.service_problems = {name[:100]: printable(text) for name, text in (report.services or {}).items()}
        if (problem := printable(report.orders_problem or "")) not in ("", node.orders_problem):
            log.warning("%s: node %s, with the agent of %s: %s", self._site.id, node.name, node.agent.version, problem)
        node.orders_problem = problem
        # A report that cannot be stored stays on the shared filesystem, and then only new orders renew the lease.
        needs_orders = report.orders_seen < node.orders_serial or self._state.store.problem
        if node.orders_serial < report.orders_seen < _MAX_SERIAL:  # as after the store was lost or restored
            node.orders_serial = report.orders_seen
            self._state.outbox.renew(node.name)
        elif needs_orders and now - node.orders_time > self._site.heartbeat_interval:
            self._state.outbox.renew(node.name, hurry=False)
        # No time of day crosses from the node. The report that has waited least tells best when its clock began.
        today, began = self._state.time_of_day(), node.record.began
        node.epoch = max(began, min(node.epoch, began + self._site.heartbeat_interval, today - report.age))
        has_result = node.workload.apply_report(report, min(today, node.epoch + report.age))
        node.self_test.apply_result(report.self_test)
        if report.leaving:
            node.lose(node.own_problem)
        return has_result

    def take_orders(self) -> tuple[dict[str, Orders], list[str]]:
        """The files to write on the shared filesystem, and those to remove."""
        files, (serials, obsolete) = {}, self._state.outbox.take()
        for name, serial in serials.items():
            node = self.by_name.get(name)
            if node is not None and not node.allocation.ended:
                node.orders_serial, node.orders_time = max(serial, node.orders_serial + 1), self._state.clock()
                orders = node.workload.orders()._replace(leave=bool(node.record.lost), services=node.services)
                files[f"{node.id.orders}/{node.orders_serial}"] = understood(orders, node.agent)
        return files, obsolete

    def repeat_orders(self, since: float, obsolete: list[str]) -> None:
        """What was taken since that time may not have arrived."""
        for node in self.by_name.values():
            if node.orders_time >= since:
                self._state.outbox.renew(node.name, hurry=False)
        self._state.outbox.discard(obsolete)

    def order_services(self, orders: Mapping[NodeId, ServiceOrders]) -> None:
        for node_id, services in orders.items():
            node = self.by_name.get(str(node_id))
            if node is not None and node.services != services:
                node.services = services
                self._state.outbox.renew(node.name)

    def supply_self_tests(self, services: Mapping[NodeId, tuple[JobServices, str]]) -> None:
        """For each node, what the services give its jobs, and which of them does not work there."""
        for node in self.alive():
            if node.id in services:
                node.self_test.supply(*services[node.id])

    def tend(self, listened: float, suspensions: Suspensions | None = None) -> None:
        """Give up the nodes that are gone. `listened` is for how long, since the last call, reports could arrive."""
        for node in self.alive():
            node.suspended = suspensions is not None and node.id.allocation in suspensions.names
            node.silence = 0.0 if node.suspended else node.silence + listened
            timeout = max(self._site.heartbeat_timeout, node.late_after)
            in_doubt = False
            if suspensions is not None and timeout / 2 < node.silence < 2 * timeout:
                # A suspension that has silenced the node began less than a heartbeat after its last report.
                in_doubt = not suspensions.are_newer_than(self._state.clock() - node.last_report - node.late_after / 2)
            now = self._state.clock()
            with contextlib.suppress(StoreError):  # the next call finds the same reason
                if node.allocation.ended:
                    node.lose(_ended(node))
                elif ending := node.terms.ending:
                    node.lose(ending)
                elif node.silence > timeout and not in_doubt:
                    node.lose(f"it has been silent for {timeout:g} s")
                elif node.deafness > timeout:
                    node.lose(f"it reports, but has taken none of its orders for {timeout:g} s")
                elif reason := node.workload.tend(now) or node.self_test.tend(now):
                    node.lose(reason)

    def slots(self) -> list[Slot]:
        now, nodes = self._state.clock(), [node for node in self.by_name.values() if node.has_slot]
        for node in nodes:
            node.linger()
        return [node.slot for node in nodes if not node.record.lost or now < node.slot_until]

    def summaries(self) -> dict[str, NodeSummary]:
        now, by_allocation = self._state.clock(), collections.defaultdict(list)
        for node in self.by_name.values():
            if not node.record.lost and node.workload.is_busy():
                node.last_busy = now
            by_allocation[node.id.allocation].append(node)
        jobs = collections.defaultdict(list)
        for entry in self._state.usage.running.values():
            jobs[entry.allocation].append((entry.cpus, entry.began))
        today = self._state.time_of_day()
        return {
            name: self._summary(nodes, now)._replace(job_ages=early_end.job_ages(jobs[name], today))
            for name, nodes in by_allocation.items()
        }

    def release(self, allocation: str) -> bool:
        """Forget the nodes of an allocation that has ended, unless starters are still at work for them."""
        state, nodes = self._state, self._of(allocation)
        for node in nodes:
            node.lose(_ended(node))
        has_attempts = any(state.attempts.on(node) or state.attempts.in_slot_of(node.name) for node in nodes)
        if has_attempts or any(state.clock() < node.slot_until for node in nodes):
            return False
        for node in nodes:
            del self._records[node.name], self.by_name[node.name]
            if node.has_slot:
                state.uids.give_back(node.record.first_uid, node.record.description.cpus)
            state.health.forget(node.name)
        return True

    def _of(self, allocation: str) -> list[Node]:
        return [node for node in self.by_name.values() if node.id.allocation == allocation]

    def _summary(self, nodes: Sequence[Node], now: float) -> NodeSummary:
        alive = [node for node in nodes if not node.record.lost]
        last_busy = max((node.last_busy for node in alive), default=now)
        failures = [node.self_test.failure for node in nodes]
        several = nodes if nodes[0].allocation.size > 1 else []
        idle = [node for node in several if not node.problem and node.last_busy < now]
        # An agent that still reports may be clearing up its node.
        gone = [node for node in several if node.record.lost and now - node.last_report > node.late_after]
        worked = any(node.record.worked for node in nodes)
        return NodeSummary(
            # One that tries changed knobs, or is slower than its fellows, will soon take jobs.
            rooms=[node.capacity for node in alive if not node.problem or (worked and node.problem == TESTING)],
            seen=len(nodes),
            alive=len(alive),
            beating=any(now - node.last_report < 2 * self._site.heartbeat_interval for node in alive),
            busy=bool(alive) and last_busy >= now,
            worked=worked,
            idle_for=0.0 if any(node.self_test.is_awaited for node in alive) else max(0.0, now - last_busy),
            began=min(node.record.began for node in nodes),
            dies=min(node.record.dies for node in nodes),
            outdated=any(node.record.description.confinement is None for node in nodes) or None,
            cores=sum(node.record.cores or 0 for node in nodes) * all(node.record.cores for node in nodes) or None,
            untested=not any(node.self_test.is_fit for node in nodes) or None,
            failure=failures[0] if all(failures) else None,
            has_only_user=any(node.has_only_user for node in alive) or None,
            idle_hosts={node.id.host: now - node.last_busy for node in idle} or None,
            gone_hosts=[node.id.host for node in gone] or None,
        )

    def _enrol(self, node_id: NodeId, report: Report) -> Node:
        state, site, name = self._state, self._site, str(node_id)
        allocation = state.allocations.get(node_id.allocation)
        if allocation is None or allocation.ended or len(self._of(node_id.allocation)) >= allocation.size:
            raise Refused("its allocation has ended, or has no more nodes")
        node_type, found = site.node_type(allocation.node_type), report.description
        cpus, memory_mb = node_type.cpus or found.cpus, node_type.memory >> 20 or found.memory_mb
        if found.confinement is not None:
            found = found._replace(confinement_problem=printable(found.confinement_problem or ""))
            confinement = NodeConfinement(plain(found.confinement or ""), found.confinement_problem or "")
            if confinement != self.confinements.get(allocation.node_type):
                self.confinements[allocation.node_type] = confinement
        written = state.time_of_day() - min(site.heartbeat_interval, report.age)  # it may have waited for so long
        has_slot = allocation.workload.slots_on_bridge
        first_uid = state.uids.take(cpus, (site.id, name)) if has_slot else 0
        try:
            self._records[name] = NodeRecord(
                id=node_id,
                description=found._replace(cpus=cpus, memory_mb=memory_mb),
                gpus=0 if has_slot else node_type.node_gpus,  # unless its agent surveys them
                first_uid=first_uid,
                began=max(written - report.age, 0),
                dies=written + min(report.left, allocation.lifetime),
                agent=report.agent,
                cores=None if site.batch_system == "local" else found.cpus,  # nobody allocates a login host
            )
        except StoreError:
            state.uids.give_back(first_uid, cpus if has_slot else 0)
            raise
        node = self.by_name[name] = Node(state, self._records, name)
        log.info("%s: node %s has %d cores and %d MB", site.id, name, cpus, memory_mb)
        return node


def _ended(node: Node) -> str:
    return f"its allocation has ended: {node.allocation.ended}"
