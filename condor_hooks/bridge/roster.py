"""One site's nodes and attempts: what the bridge believes, and what it wants of each node.

It does no remote I/O. All of its public methods may be called from any thread.
"""

from __future__ import annotations

import functools
import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from condor_hooks import Error
from condor_hooks.bridge import bell
from condor_hooks.bridge.attempt import Attempt
from condor_hooks.bridge.health import QUICK, Health
from condor_hooks.bridge.records import AttemptRecord, NodeRecord, Slot, printable
from condor_hooks.bridge.settings import MAX_CPUS, Bridge, Site
from condor_hooks.bridge.state import State, Table
from condor_hooks.bridge.uids import Uids
from condor_hooks.provision.allocation import Allocation
from condor_hooks.provision.decide import Nodes
from condor_hooks.rendezvous import Refused
from condor_hooks.rendezvous.layout import NodeId
from condor_hooks.rendezvous.messages import KINDS, RETRY, Blob, Order, Orders, Outcome, Progress, Report

log = logging.getLogger(__name__)
F = TypeVar("F", bound=Callable[..., Any])
_LINGER = 5.0  # after its last attempt, a lost node's slot stays for the starters to finish


class Lost(Error):
    """The attempt cannot go on here."""


@dataclass
class _Node:
    record: NodeRecord
    heard: float
    silence: float = 0.0  # counted only while a report could have arrived
    problem: str = ""
    attempts: dict[str, Attempt] = field(default_factory=dict)
    orders_serial: int = 0
    orders_time: float = 0.0
    slot_until: float = 0.0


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
        state: State,
        uids: Uids[tuple[str, str]],
        run: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._bridge, self._site, self._uids, self._clock = bridge, site, uids, clock
        self._lock = threading.RLock()
        self._health = Health(site.max_node_failures, site.node_rest)
        self._serial = run << 32  # above that of all orders from earlier runs
        self._draining: frozenset[str] = frozenset()
        self._litter: list[str] = []
        self.changed = threading.Event()  # there is something to send
        self.allocations = Table(state, f"{site.id}.allocation", Allocation)
        self._node_records = Table(state, f"{site.id}.node", NodeRecord)
        self._attempt_records = Table(state, f"{site.id}.attempt", AttemptRecord)
        self._nodes = {name: _Node(record, clock()) for name, record in self._node_records.items()}
        self._stale = set(self._nodes)  # nodes whose orders must be written
        for name, node in self._nodes.items():
            uids.restore(node.record.first_uid, node.record.description.cpus, (site.id, name))
        for name, record in self._attempt_records.items():
            self._adopt(name, record)

    # What hooks ask for.

    @_locked
    def begin(self, node_name: str, uid: int, name: str, job: str) -> None:
        node = self._nodes.get(node_name)
        if node is None or node.record.lost:
            raise Lost("The node is gone")
        if name in self._attempt_records:
            self.find(uid, name)
            return
        for earlier in [attempt for attempt in node.attempts.values() if attempt.record.uid == uid]:
            self._drop(earlier)
        record = self._attempt_records[name] = AttemptRecord(node_name, uid, printable(job))
        self._adopt(name, record)
        log.info("%s: job %s begins on %s as attempt %s", self._site.id, record.job, node_name, name)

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
            self._order(attempt, Order(blob))
            log.info("%s: job %s is sent: %d bytes", self._site.id, attempt.record.job, blob.size)
        elif serial > order.credentials_serial:
            self._order(attempt, order._replace(credentials=blob, credentials_serial=serial))

    @_locked
    def stop(self, uid: int, name: str) -> None:
        attempt = self.find(uid, name)[1]
        if attempt.record.order is not None and not attempt.record.order.stop:
            self._order(attempt, attempt.record.order._replace(stop=True))

    @_locked
    def end(self, uid: int, name: str, fault: str) -> None:
        """The hook is done. `fault` says why the job must run again, if it must."""
        record = self._attempt_records.get(name)
        if record is None or record.uid != uid:
            return
        outcome = record.final.outcome if record.final else None
        if fault:
            outcome = Outcome(RETRY, reason=printable(fault))
        if outcome is not None:
            self._health.record(record.node, record.job, outcome, self._clock())
        told = f"{outcome.kind} {outcome.reason or outcome.code}" if outcome else "given up"
        log.info("%s: job %s ends on %s: %s", self._site.id, record.job, record.node, told)
        self._drop(self._nodes[record.node].attempts[name])

    @_locked
    def discard(self, path: str) -> None:
        self._litter.append(path)

    # What the exchange with the nodes brings and takes.

    @_locked
    def expects(self, node_id: NodeId) -> bool:
        return str(node_id) in self._nodes or node_id.allocation in self.allocations

    @_locked
    def hear(self, node_id: NodeId, report: Report) -> bool:
        """Take in a report, and return whether it had a result. Raises Refused for one that makes no sense."""
        _check(report)
        node = self._nodes.get(str(node_id)) or self._enrol(node_id, report)
        now = node.heard = self._clock()
        node.silence, node.problem = 0.0, printable(report.problem)
        if report.orders_seen < node.orders_serial and now - node.orders_time > self._site.heartbeat_interval:
            self._stale.add(str(node_id))
        if node.record.lost:  # its jobs run elsewhere by now
            return False
        results = [self._update(node, name, progress) for name, progress in report.attempts.items()]
        if report.leaving:
            self._lose(node, node.problem)
        return any(results)

    @_locked
    def take_orders(self) -> tuple[dict[str, Orders], list[str]]:
        """The files to write, and those to remove."""
        self.changed.clear()
        files = {}
        for node in (self._nodes[name] for name in self._stale if name in self._nodes):
            if self._has_ended(node.record.id.allocation):
                continue
            self._serial += 1
            node.orders_serial, node.orders_time = self._serial, self._clock()
            orders = {name: one.record.order for name, one in node.attempts.items() if one.record.order}
            files[f"{node.record.id.orders}/{self._serial}"] = Orders(orders, leave=bool(node.record.lost))
        litter, self._litter, self._stale = self._litter, [], set()
        return files, litter

    @_locked
    def repeat_orders(self, since: float, litter: list[str]) -> None:
        """What was taken since that time may not have arrived."""
        self._stale.update(name for name, node in self._nodes.items() if node.orders_time >= since)
        self._litter += litter

    @_locked
    def age(self, listened: float) -> None:
        """Give up silent nodes. `listened` is for how long, since the last call, reports could arrive."""
        now, site = self._clock(), self._site
        for node in self._nodes.values():
            node.silence += listened
            if node.silence > site.heartbeat_timeout:
                self._lose(node, f"it has been silent for {site.heartbeat_timeout:g} s")
            elif now - node.heard > site.lease + site.heartbeat_timeout:
                self._lose(node, "it could not be reached for longer than its lease")

    def call_hooks(self) -> None:
        """Drop the attempts whose hook was killed, as by a reboot. Their nodes then kill the jobs."""
        with self._lock:
            attempts = [(node, attempt) for node in self._nodes.values() for attempt in node.attempts.values()]
        for node, attempt in attempts:
            if not attempt.hook_is_there(bool(node.record.lost)):
                self.end(attempt.record.uid, attempt.name, "")

    # What the provisioner and the slots see.

    @_locked
    def nodes(self) -> Mapping[str, Nodes]:
        found: dict[str, Nodes] = {}
        recently = self._clock() - 2 * self._site.heartbeat_interval
        for node in self._nodes.values():
            before, alive = found.get(node.record.id.allocation, Nodes()), not node.record.lost
            found[node.record.id.allocation] = Nodes(
                seen=before.seen + 1,
                alive=before.alive + alive,
                beating=before.beating or (alive and node.heard > recently),
                attempts=before.attempts + len(node.attempts),
            )
        return found

    def drain(self, allocations: frozenset[str]) -> None:
        self._draining = allocations

    @_locked
    def evict(self, allocation: str, reason: str) -> None:
        for node in self._of(allocation):
            self._lose(node, reason)

    @_locked
    def release(self, allocation: str) -> bool:
        self.evict(allocation, "its allocation has ended")
        nodes = self._of(allocation)
        if any(node.attempts or self._clock() < node.slot_until for node in nodes):
            return False
        for record in (node.record for node in nodes):
            self._uids.give_back(record.first_uid, record.description.cpus)
            self._health.forget(str(record.id))
            del self._node_records[str(record.id)], self._nodes[str(record.id)]
        return True

    @_locked
    def stopping(self) -> bool:
        """Whether any job has been told to stop and has not yet."""
        return any(record.order and record.order.stop for record in self._attempt_records.values())

    @_locked
    def slots(self, site_problem: str) -> list[Slot]:
        now, slots = self._clock(), []
        for name, node in self._nodes.items():
            record = node.record
            if record.lost and node.attempts:
                node.slot_until = now + _LINGER
            if record.lost and now >= node.slot_until:
                continue
            late = node.silence > 3 * self._site.heartbeat_interval
            problem = (
                record.lost
                or site_problem
                or node.problem
                or ("the node's report is late" if late else "")
                or ("its allocation is draining" if record.id.allocation in self._draining else "")
                or self._health.problem(name, now)
            )
            batch_id = self.allocations[record.id.allocation].batch_id
            slots.append(Slot(self._site.id, record.id, batch_id, record.description, record.first_uid, problem))
        return slots

    def _of(self, allocation: str) -> list[_Node]:
        return [node for node in self._nodes.values() if node.record.id.allocation == allocation]

    def _has_ended(self, name: str) -> bool:
        allocation = self.allocations.get(name)
        return allocation is None or bool(allocation.ended)

    def _enrol(self, node_id: NodeId, report: Report) -> _Node:
        allocation = self.allocations.get(node_id.allocation)
        if allocation is None or allocation.ended or len(self._of(node_id.allocation)) >= allocation.size:
            raise Refused("its allocation has ended, or has no more nodes")
        site, name = self._site, str(node_id)
        description = report.description._replace(
            cpus=site.cpus or report.description.cpus, memory_mb=site.memory >> 20 or report.description.memory_mb
        )
        first_uid = self._uids.take(description.cpus, (site.id, name))
        record = self._node_records[name] = NodeRecord(node_id, description, first_uid)
        node = self._nodes[name] = _Node(record, self._clock())
        log.info("%s: node %s has %d cores and %d MB", site.id, name, description.cpus, description.memory_mb)
        return node

    def _update(self, node: _Node, name: str, progress: Progress) -> bool:
        attempt = node.attempts.get(name)
        if attempt is None or attempt.record.order is None or attempt.record.final:
            return False
        if progress.outcome is None:
            attempt.relay(progress, self._site.tail_size)
            if self._clock() - attempt.began > QUICK:
                self._health.worked(attempt.record.node, attempt.record.job)
            return False
        outcome = progress.outcome._replace(reason=printable(progress.outcome.reason))
        attempt.progress = progress._replace(stdout=None, stderr=None, outcome=outcome)
        attempt.record = self._attempt_records[name] = attempt.record._replace(final=attempt.progress)
        if outcome.output is not None:
            log.info("%s: job %s returns %d bytes", self._site.id, attempt.record.job, outcome.output.size)
        attempt.finished.set()
        bell.ring(attempt.folder, [bell.WAKE])
        return True

    def _lose(self, node: _Node, reason: str) -> None:
        if node.record.lost:
            return
        name = str(node.record.id)
        log.warning("%s: node %s is gone: %s", self._site.id, name, reason)
        node.record = self._node_records[name] = node.record._replace(lost=reason or "it has left")
        self._stale.add(name)
        self.changed.set()
        for attempt in node.attempts.values():
            bell.ring(attempt.folder, [bell.WAKE])

    def _adopt(self, name: str, record: AttemptRecord) -> None:
        node = self._nodes[record.node]
        folder = bell.hook_folder(self._bridge.slots_dir, node.record.id, record.uid)
        node.attempts[name] = Attempt(name, record, folder, self._clock())

    def _order(self, attempt: Attempt, order: Order) -> None:
        attempt.record = self._attempt_records[attempt.name] = attempt.record._replace(order=order)
        self._stale.add(attempt.record.node)
        self.changed.set()

    def _drop(self, attempt: Attempt) -> None:
        node, order = self._nodes[attempt.record.node], attempt.record.order
        del self._attempt_records[attempt.name], node.attempts[attempt.name]
        node_id = node.record.id
        self._litter += [node_id.input(attempt.name), node_id.output(attempt.name)]
        for serial in range(1, 1 + min(order.credentials_serial if order else 0, 10000)):
            self._litter.append(node_id.credentials(attempt.name, serial))
        if order is not None:
            self._stale.add(attempt.record.node)
        self.changed.set()


def _check(report: Report) -> None:
    node = report.description
    if not (1 <= node.cpus <= MAX_CPUS and 1 <= node.memory_mb < 2**31) or len(node.cpu_flags) > 200:
        raise Refused("its cores or memory are out of range")
    if any(
        len(text) > 200 for text in (node.arch, node.kernel, node.os_id, node.os_version, node.os_name, *node.cpu_flags)
    ):
        raise Refused("its description is too long")
    for outcome in (progress.outcome for progress in report.attempts.values()):
        if outcome is not None and outcome.kind not in KINDS:
            raise Refused("it has an unknown kind of outcome")
