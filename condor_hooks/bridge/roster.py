"""One site's nodes and attempts: what the bridge believes, and what it wants of each node.

It does no remote I/O. All of its public methods may be called from any thread.
"""

from __future__ import annotations

import collections
import functools
import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from condor_hooks.bridge import ledger
from condor_hooks.bridge.attempt import Attempt, Lost
from condor_hooks.bridge.health import QUICK, Health
from condor_hooks.bridge.liaison import Liaison
from condor_hooks.bridge.node import Node, check, first_record, healthy_gpus, summary
from condor_hooks.bridge.outbox import Outbox
from condor_hooks.bridge.records import AttemptRecord, NodeRecord
from condor_hooks.bridge.store import Store, Table
from condor_hooks.bridge.uids import Uids
from condor_hooks.bridge.usage import HEARD, SENT, STOPPING, UsageRecorder, told
from condor_hooks.common.errors import Refused
from condor_hooks.common.text import printable
from condor_hooks.config.settings import Bridge, Site
from condor_hooks.data.records import TransferTotals
from condor_hooks.data.transfer_queue import TransferQueue
from condor_hooks.hook import hook_fifo
from condor_hooks.hook.calls import PHASES, RUNNING
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import (
    RETRY,
    STOPPED,
    Blob,
    Order,
    Orders,
    Outcome,
    Progress,
    Report,
    Resources,
    ServiceOrders,
    StartdLoad,
)
from condor_hooks.provision.records import Allocation, NodeSummary
from condor_hooks.services.site import ServedNode
from condor_hooks.slots.records import Slot

log = logging.getLogger(__name__)
F = TypeVar("F", bound=Callable[..., Any])
_LINGER = 5.0  # after its last attempt, a lost node's slot stays for the starters to finish
_SETTLE = 3.0  # for a claim that was made just before the startd heard that it drains
_DRAINING = "its allocation is draining"


def _locked(method: F) -> F:
    @functools.wraps(method)
    def call(self: Roster, *arguments: Any, **keywords: Any) -> Any:
        with self._lock:
            return method(self, *arguments, **keywords)

    return cast(F, call)


class Roster:
    def __init__(
        self,
        bridge: Bridge,
        site: Site,
        state: Store,
        uids: Uids[tuple[str, str]],
        run: int,
        clock: Callable[[], float] = time.monotonic,
        time_of_day: Callable[[], float] = time.time,
    ) -> None:
        self._bridge, self._site, self._uids, self._clock = bridge, site, uids, clock
        self._lock = threading.RLock()
        self._health = Health(site.max_node_failures, site.node_rest)
        self._time_of_day = time_of_day
        self._outbox = Outbox(run)
        self._books = UsageRecorder(site, ledger.Ledger(state.path.with_name(ledger.FILE)), time_of_day)
        self._attempts: dict[str, Attempt] = {}
        self.site_problem = ""
        self.changed = self._outbox.changed  # there is something to send
        self.allocations = Table(state, f"{site.id}.allocation", Allocation)
        self.backlog = TransferQueue(site.staging, Table(state, f"{site.id}.tally", TransferTotals), clock)
        self.liaison = Liaison(self.backlog, self._attempts, self._lock)
        self._node_records = Table(state, f"{site.id}.node", NodeRecord)
        self._attempt_records = Table(state, f"{site.id}.attempt", AttemptRecord)
        self._nodes = {name: Node(record, clock()) for name, record in self._node_records.items()}
        for name, node in self._nodes.items():
            self._outbox.renew(name)
            if not node.connected:
                uids.restore(node.record.first_uid, node.record.description.cpus, (site.id, name))
        for name in self._attempt_records:
            self._adopt(name)
        self._books.adopt(self._attempts, self._nodes.values())

    # What hooks ask for.

    @_locked
    def begin(
        self,
        node_name: str,
        uid: int,
        name: str,
        job: str,
        share: Resources,
        identity: Mapping[str, str] | None = None,
        starter: int = 0,
    ) -> str:
        """Returns the node's type."""
        node = self._nodes.get(node_name)
        if node is None or node.record.lost:
            raise Lost("The node is gone")
        node_type = self._allocation(node).node_type
        if name in self._attempt_records:
            self.find(uid, name)
            return node_type
        for earlier in [attempt for attempt in node.attempts.values() if attempt.record.uid == uid]:
            self._drop(earlier, None)
        record = self._attempt_records[name] = AttemptRecord(node_name, uid, printable(job), share)
        self._adopt(name)
        self._books.open(name, record, node, node_type, identity or {}, starter)
        self._note_work(node)
        log.info("%s: job %s begins on %s as attempt %s", self._site.id, record.job, node_name, name)
        return node_type

    @_locked
    def find(self, uid: int, name: str) -> tuple[NodeId, Attempt]:
        """The attempt, provided that it is this uid's and can still yield a result."""
        record = self._attempt_records.get(name)
        if record is None or record.uid != uid:
            raise Lost("The bridge daemon knows no such attempt of this user")
        node = self._nodes[record.node]
        if node.record.lost and record.final is None:
            raise Lost(f"The node {node.record.id.host} is gone: {node.record.lost}")
        return node.record.id, node.attempts[name]

    @_locked
    def announce(self, uid: int, name: str, serial: int, blob: Blob) -> None:
        """An archive is whole on the shared filesystem."""
        attempt = self.find(uid, name)[1]
        order = attempt.record.order
        if order is None:
            attempt.instruct(Order(blob))
            self._books.note(name, SENT)
            log.info("%s: job %s is sent: %d bytes", self._site.id, attempt.record.job, blob.size)
        elif serial > order.credentials_serial:
            attempt.instruct(order._replace(credentials=blob, credentials_serial=serial))

    @_locked
    def stop(self, uid: int, name: str) -> None:
        attempt = self.find(uid, name)[1]
        if attempt.record.order is not None and not attempt.record.order.stop:
            attempt.instruct(attempt.record.order._replace(stop=True))
            self._books.note(name, STOPPING)

    @_locked
    def note(self, uid: int, name: str, step: str) -> None:
        self._books.note(self.find(uid, name)[1].name, step)

    @_locked
    def end(self, uid: int, name: str, fault: str) -> None:
        """The hook is done. `fault` says why the job must run again, if it must."""
        record = self._attempt_records.get(name)
        if record is None or record.uid != uid:
            return
        outcome = record.final.outcome if record.final else None
        if fault:
            outcome = Outcome(RETRY, reason=printable(fault), service=outcome.service if outcome else None)
        if outcome is not None:
            self._health.record(record.node, record.job, outcome, self._clock())
        elif record.order and record.order.stop:
            outcome = Outcome(STOPPED, reason="before the node had answered")
        ending = told(outcome) if outcome else "given up"
        log.info("%s: job %s ends on %s: %s", self._site.id, record.job, record.node, ending)
        self._drop(self._attempts[name], outcome)

    @_locked
    def discard(self, path: str) -> None:
        self._outbox.discard([path])

    @_locked
    def has_attempt(self, name: str) -> bool:
        return name in self._attempts

    # What the exchange with the nodes brings and takes.

    @_locked
    def expects(self, node_id: NodeId) -> bool:
        return str(node_id) in self._nodes or node_id.allocation in self.allocations

    @_locked
    def hear(self, node_id: NodeId, report: Report) -> bool:
        """Take in a report, and return whether it had a result. Raises Refused for one that makes no sense."""
        check(report)
        node = self._nodes.get(str(node_id)) or self._enrol(node_id, report)
        now = node.heard = self._clock()
        node.silence, node.problem = 0.0, printable(report.problem)
        node.service_problems = {name[:100]: printable(text) for name, text in (report.services or {}).items()}
        if report.orders_seen < node.orders_serial and now - node.orders_time > self._site.heartbeat_interval:
            self._outbox.renew(str(node_id), hurry=False)
        self._books.hear(node, self._allocation(node).node_type, report)
        if node.record.lost:  # its jobs run elsewhere by now
            return False
        if report.gpus != node.record.survey and not node.connected:
            node.record = self._node_records[str(node_id)] = node.record._replace(
                survey=report.gpus, gpus=healthy_gpus(report)
            )
        results = [self._update(node, name, progress) for name, progress in report.attempts.items()]
        if node.connected and report.load is not None:
            self._weigh(node, report.load)
        if report.leaving:
            self._lose(node, node.problem)
        return any(results)

    @_locked
    def take_orders(self) -> tuple[dict[str, Orders], list[str]]:
        """The files to write, and those to remove."""
        files, (serials, litter) = {}, self._outbox.take()
        for name, serial in serials.items():
            node = self._nodes.get(name)
            if node is not None and not self._has_ended(node.record.id.allocation):
                node.orders_serial, node.orders_time = serial, self._clock()
                files[f"{node.record.id.orders}/{serial}"] = node.orders
        return files, litter

    @_locked
    def repeat_orders(self, since: float, litter: list[str]) -> None:
        """What was taken since that time may not have arrived."""
        for name in (name for name, node in self._nodes.items() if node.orders_time >= since):
            self._outbox.renew(name, hurry=False)
        self._outbox.discard(litter)

    @_locked
    def age(self, listened: float, site_problem: str) -> None:
        """Give up silent nodes and drained ones. `listened` is for how long, since the last call, reports could arrive.

        `site_problem` is why no split node should get a job.
        """
        # A long transfer queue keeps jobs away too, but is no reason to hold on to an empty node.
        now, site, self.site_problem = self._clock(), self._site, site_problem or self.backlog.problem
        for name, node in self._nodes.items():
            if node.record.lost:
                continue
            node.silence += listened
            draining = self._allocation(node).draining
            if not draining:
                node.open = now
            if site_problem and not node.connected:  # no job could have come
                node.busy = now
            if node.silence > site.heartbeat_timeout:
                self._lose(node, f"it has been silent for {site.heartbeat_timeout:g} s")
            elif node.connected:  # it needs no link, and sees for itself when it has drained
                self._tell(node, (_DRAINING if draining else self._health.problem(name, now), bool(draining)))
            elif now - node.open > _SETTLE and not self._is_busy(node):
                self._lose(node, "it has drained")
            elif now - node.heard > site.lease + site.heartbeat_timeout:
                self._lose(node, "it could not be reached for longer than its lease")
        self._books.tend()

    def call_hooks(self) -> None:
        """Drop the attempts whose hook was killed, as by a reboot. Their nodes then kill the jobs."""
        with self._lock:
            attempts = [(node, attempt) for node in self._nodes.values() for attempt in node.attempts.values()]
        for node, attempt in attempts:
            if not attempt.hook_is_there(bool(node.record.lost), self.backlog.waits(attempt.name)):
                self.end(attempt.record.uid, attempt.name, "")

    @_locked
    def clients(self) -> dict[NodeId, ServedNode]:
        """The nodes that the site's services are for."""
        site, nodes = self._site, [node for node in self._nodes.values() if not (node.connected or node.record.lost)]
        return {
            node.record.id: ServedNode(
                bool(site.node_type(self._allocation(node).node_type).default_image), node.service_problems
            )
            for node in nodes
        }

    @_locked
    def equip(self, orders: Mapping[NodeId, ServiceOrders]) -> None:
        for name, services in ((str(node), orders[node]) for node in orders):
            if name in self._nodes and self._nodes[name].services != services:
                self._nodes[name].services = services
                self._outbox.renew(name)

    # What the provisioner, the slots and the monitoring see.

    @_locked
    def usage(self) -> dict[str, Any]:
        """The core-seconds include running jobs up to a heartbeat ago, and never fall."""
        jobs = collections.Counter(one.phase(self.backlog.waits(name)) for name, one in self._attempts.items())
        jobs[RUNNING] += sum(self._books.jobs_on(node) for node in self._nodes.values() if node.connected)
        claimed, used = self._books.totals
        return {"claimed_core_seconds": claimed, "used_core_seconds": used, "jobs": {one: jobs[one] for one in PHASES}}

    @_locked
    def nodes(self) -> Mapping[str, NodeSummary]:
        now, found = self._clock(), collections.defaultdict(list)
        for node in self._nodes.values():
            if not node.record.lost and self._is_busy(node):
                node.busy = now
            found[node.record.id.allocation].append((node, not self._problem(node, now)))
        return {name: summary(nodes, now, 2 * self._site.heartbeat_interval) for name, nodes in found.items()}

    @_locked
    def evict(self, allocation: str, reason: str) -> None:
        for node in self._of(allocation):
            self._lose(node, reason)

    @_locked
    def release(self, allocation: str) -> bool:
        self.evict(allocation, f"its allocation has ended: {self.allocations[allocation].ended}")
        nodes = self._of(allocation)
        if any(node.attempts or self._clock() < node.slot_until for node in nodes):
            return False
        for record in (node.record for node in nodes):
            if record.first_uid:
                self._uids.give_back(record.first_uid, record.description.cpus)
            self._health.forget(str(record.id))
            self._books.forget(record.id)
            del self._node_records[str(record.id)], self._nodes[str(record.id)]
        return True

    @_locked
    def stopping(self) -> bool:
        """Whether any job has been told to stop and has not yet."""
        return any(record.order and record.order.stop for record in self._attempt_records.values())

    @_locked
    def slots(self) -> list[Slot]:
        now, slots = self._clock(), []
        for node in (node for node in self._nodes.values() if not node.connected):
            record = node.record
            if record.lost and node.attempts:
                node.slot_until = now + _LINGER
            if not record.lost or now < node.slot_until:
                slots.append(node.slot(self._site.id, self._allocation(node), self._problem(node, now)))
        return slots

    def _problem(self, node: Node, now: float) -> str:
        """Why the node takes no jobs."""
        return (
            node.record.lost
            or ("" if node.connected else self.site_problem)
            or node.problem
            or ("the node's report is late" if node.silence > 3 * self._site.heartbeat_interval else "")
            or (_DRAINING if self._allocation(node).draining else "")
            or self._health.problem(str(node.record.id), now)
        )

    def _is_busy(self, node: Node) -> bool:
        queued = sum(one.finished.is_set() and self.backlog.waits(name) for name, one in node.attempts.items())
        return node.is_busy(self._bridge.slots_dir, queued)

    def _weigh(self, node: Node, load: StartdLoad) -> None:
        node.load, node.busy = load.used, self._clock() - min(load.idle_for, self._allocation(node).lifetime)
        if load.worked:
            self._note_work(node)
        for job, outcome in (ending for name, ending in load.endings.items() if name not in node.endings):
            self._health.record(str(node.record.id), printable(job), outcome._replace(reason=""), self._clock())
        node.endings = {*load.endings}

    def _note_work(self, node: Node) -> None:
        if not node.record.worked:
            node.record = self._node_records[str(node.record.id)] = node.record._replace(worked=True)

    def _tell(self, node: Node, word: tuple[str, bool]) -> None:
        if word != node.told:
            node.told = word
            self._outbox.renew(str(node.record.id))

    def _allocation(self, node: Node) -> Allocation:
        return self.allocations[node.record.id.allocation]

    def _of(self, allocation: str) -> list[Node]:
        return [node for node in self._nodes.values() if node.record.id.allocation == allocation]

    def _has_ended(self, name: str) -> bool:
        allocation = self.allocations.get(name)
        return allocation is None or bool(allocation.ended)

    def _enrol(self, node_id: NodeId, report: Report) -> Node:
        allocation = self.allocations.get(node_id.allocation)
        if allocation is None or allocation.ended or len(self._of(node_id.allocation)) >= allocation.size:
            raise Refused("its allocation has ended, or has no more nodes")
        site, name = self._site, str(node_id)
        written = self._time_of_day() - min(site.heartbeat_interval, report.age)  # it may have waited for so long
        record = first_record(node_id, allocation, site.node_type(allocation.node_type), report, written)
        description = record.description
        if not allocation.connected:
            record = record._replace(first_uid=self._uids.take(description.cpus, (site.id, name)))
        self._node_records[name] = record
        node = self._nodes[name] = Node(record, self._clock())
        log.info("%s: node %s has %d cores and %d MB", site.id, name, description.cpus, description.memory_mb)
        return node

    def _update(self, node: Node, name: str, progress: Progress) -> bool:
        attempt = node.attempts.get(name)
        if attempt is None or attempt.record.order is None or attempt.record.final:
            return False
        if progress.outcome is None:
            attempt.relay(progress, self._site.tail_size)
            self.liaison.follow(attempt)
            if self._clock() - attempt.began > QUICK:
                self._health.worked(attempt.record.node, attempt.record.job)
            return False
        self.backlog.want(name, {})
        self._books.note(name, HEARD)
        if (output := progress.outcome.output) is not None:
            log.info("%s: job %s returns %d bytes", self._site.id, attempt.record.job, output.size)
        attempt.conclude(progress, progress.outcome)
        return True

    def _lose(self, node: Node, reason: str) -> None:
        if node.record.lost:
            return
        name = str(node.record.id)
        log.info("%s: node %s is gone: %s", self._site.id, name, reason)
        node.record = self._node_records[name] = node.record._replace(lost=reason or "it has left")
        self._outbox.renew(name)
        self._books.lose(node)
        for attempt in node.attempts.values():
            hook_fifo.send(attempt.folder, [hook_fifo.WAKE])

    def _adopt(self, name: str) -> None:
        record = self._attempt_records[name]
        node = self._nodes[record.node]
        folder = hook_fifo.hook_folder(self._bridge.slots_dir, node.record.id, record.uid)
        attempt = Attempt(name, self._attempt_records, self._outbox, folder, self._clock())
        node.attempts[name] = self._attempts[name] = attempt

    def _drop(self, attempt: Attempt, outcome: Outcome | None) -> None:
        node = self._nodes[attempt.record.node]
        self._books.close(attempt.name, node, outcome)
        attempt.drop(node.record.id)
        del self._attempts[attempt.name], node.attempts[attempt.name]
        self.backlog.want(attempt.name, {})
        node.busy = self._clock()
