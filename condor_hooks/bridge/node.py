"""What the roster holds for one node, and what the provisioner sees of an allocation's nodes."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from condor_hooks.bridge.attempt import Attempt
from condor_hooks.bridge.records import NodeRecord
from condor_hooks.common.errors import Refused
from condor_hooks.gpu import ads
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import (
    KINDS,
    MAX_CONNECTED_JOBS,
    MAX_JOB_TRANSFERS,
    Orders,
    Report,
    Resources,
    ServiceOrders,
)
from condor_hooks.provision.records import Allocation, NodeCapacity, NodeSummary
from condor_hooks.provision.settings import MAX_CPUS, NodeType
from condor_hooks.slots.records import Slot

_MAX_ENDINGS = _MAX_SERVICES = 1000
_MAX_SURVEY = 100000


class Node:
    def __init__(self, record: NodeRecord, now: float) -> None:
        self.record = record
        # When it last reported, had a job, and was not draining.
        self.heard = self.busy = self.open = now
        self.silence = 0.0  # counted only while a report could have arrived
        self.epoch = math.inf  # the bridge's time of day at which the node's age was 0
        self.problem = ""
        self.attempts: dict[str, Attempt] = {}
        self.orders_serial, self.orders_time = 0, 0.0
        self.slot_until = 0.0
        self.services: ServiceOrders | None = None
        self.service_problems: dict[str, str] = {}
        # Of a connected node:
        self.load = Resources()
        self.endings: set[str] = set()  # those that have been counted
        self.told = ("", False)  # its problem, and whether it drains

    @property
    def connected(self) -> bool:
        return not self.record.first_uid

    @property
    def total(self) -> Resources:
        return Resources(self.record.description.cpus, self.record.description.memory_mb, self.record.gpus)

    @property
    def used(self) -> Resources:
        shares = [self.load, *(attempt.record.share for attempt in self.attempts.values())]
        return Resources._make(map(min, self.total, map(sum, zip(*shares))))

    @property
    def orders(self) -> Orders:
        orders = {name: one.record.order for name, one in self.attempts.items() if one.record.order}
        return Orders(orders, bool(self.record.lost), *self.told, self.services)

    def is_busy(self, slots_dir: Path, queued: int) -> bool:
        """A starter transfers files before its attempt and after it, and has a sandbox meanwhile.

        The `queued` jobs, which have only the transfer queue to wait for, need no node.
        """
        if len(self.attempts) > queued or self.connected:
            return bool(self.used.cpus or self.attempts)
        try:
            sandboxes = os.listdir(slots_dir / str(self.record.id) / "execute")
        except OSError:
            return False
        return sum(name.startswith("dir_") for name in sandboxes) > queued

    def slot(self, site: str, allocation: Allocation, problem: str) -> Slot:
        return Slot(
            site=site,
            node=self.record.id,
            node_type=allocation.node_type,
            site_name=allocation.site_name,
            batch_id=allocation.batch_id,
            description=self.record.description,
            gpus=self.record.survey,
            retires=int(self.record.dies - allocation.drain),
            dies=int(self.record.dies),
            first_uid=self.record.first_uid,
            problem=problem,
        )


def first_record(
    node: NodeId, allocation: Allocation, node_type: NodeType, report: Report, written: float
) -> NodeRecord:
    """As yet without uids. `written` is the bridge's guess at the report's time, since none crosses from the node."""
    found = report.description
    description = found._replace(cpus=node_type.cpus or found.cpus, memory_mb=node_type.memory >> 20 or found.memory_mb)
    began, dies = max(written - report.age, 0), written + min(report.left, allocation.lifetime)
    return NodeRecord(node, description, node_type.node_gpus if allocation.connected else 0, 0, began, dies)


def summary(nodes: Sequence[tuple[Node, bool]], now: float, recently: float) -> NodeSummary:
    """Each node comes with whether it takes jobs."""
    alive = [node for node, _ in nodes if not node.record.lost]
    idle_for = max(0.0, now - max((node.busy for node in alive), default=now))
    return NodeSummary(
        rooms=[NodeCapacity(node.total, node.used) for node, ready in nodes if ready],
        seen=len(nodes),
        alive=len(alive),
        beating=any(now - node.heard < recently for node in alive),
        busy=any(node.busy >= now for node in alive),
        worked=any(node.record.worked for node, _ in nodes),
        idle_for=idle_for,
        began=min(node.record.began for node, _ in nodes),
        dies=min(node.record.dies for node, _ in nodes),
    )


def healthy_gpus(report: Report) -> int:
    return sum(not device.problem for device in ads.devices(report.gpus).values()) if report.gpus else 0


def check(report: Report) -> None:
    """Raises Refused for a report that makes no sense."""
    node = report.description
    if not (1 <= node.cpus <= MAX_CPUS and 1 <= node.memory_mb < 2**31) or len(node.cpu_flags) > 200:
        raise Refused("its cores or memory are out of range")
    if any(
        len(text) > 200 for text in (node.arch, node.kernel, node.os_id, node.os_version, node.os_name, *node.cpu_flags)
    ):
        raise Refused("its description is too long")
    if report.gpus and len(repr(report.gpus)) > _MAX_SURVEY:
        raise Refused("its GPUs' description is too long")
    if len(report.services or ()) > _MAX_SERVICES:
        raise Refused("it tells of too many services")
    endings = report.load.endings.values() if report.load else ()
    claims = (report.load.claims if report.load else None) or {}
    if len(endings) > _MAX_ENDINGS or len(claims) > MAX_CONNECTED_JOBS:
        raise Refused("it tells of too many jobs")
    if not all(re.fullmatch("[0-9]{1,24}", number) for number in claims):
        raise Refused("it has a claim without a number")
    for stages in (one.stages for one in report.attempts.values() if one.stages):
        if len(stages) > MAX_JOB_TRANSFERS or any(len(stage.parcels) > 1 for stage in stages.values()):
            raise Refused("it asks for too many transfers")
    for outcome in (
        *(one.outcome for one in report.attempts.values()),
        *(one.outcome for one in endings),
        *(one.outcome for one in claims.values()),
    ):
        if outcome is not None and outcome.kind not in KINDS:
            raise Refused("it has an unknown kind of outcome")
