"""Keeps a site's attempts in the ledger, and believes no more of a node than it can have done.

A claim lasts for as long as its node shows signs of life. It uses no more CPU time than it has claimed.
"""

from __future__ import annotations

import collections
import json
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from condor_hooks.bridge.ledger import LOST, Entry, Ledger
from condor_hooks.bridge.node import Node
from condor_hooks.bridge.records import AttemptRecord
from condor_hooks.common.errors import Error
from condor_hooks.common.text import printable
from condor_hooks.config.settings import Site
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import IDENTITY, NODE_STEPS, ConnectedJob, Outcome, Report, Usage
from condor_hooks.provision.budget import KEEP

log = logging.getLogger(__name__)
# The bridge's own steps.
SENT, STOPPING, HEARD, QUEUED, CLOSED = "sent", "stopping", "heard", "queued", "closed"
_PRUNING_INTERVAL = 3600


@dataclass
class _Tab:
    """What a connected node has been believed so far."""

    attempts: set[str]
    claimed: float


class UsageRecorder:
    """Its caller holds the roster's lock."""

    def __init__(self, site: Site, ledger: Ledger, clock: Callable[[], float]) -> None:
        self._site, self._ledger, self._clock = site, ledger, clock
        self._running = {entry.attempt: entry for entry in ledger.running(site.id)}
        self._unsaved: dict[str, Entry] = {}
        self._tabs: dict[NodeId, _Tab] = {}
        self._on: dict[NodeId, set[str]] = collections.defaultdict(set)  # the running attempts of each node
        for entry in self._running.values():
            self._on[NodeId(entry.allocation, entry.host)].add(entry.attempt)
        self._saved = self._pruned = 0.0
        self._complaint = ""
        self.totals = ledger.totals(site.id)  # never ahead of the disk, so that a crash cannot make them fall

    def adopt(self, attempts: Collection[str], nodes: Collection[Node]) -> None:
        """Close what an earlier daemon left open, and this one knows nothing of."""
        connected = {node.record.id for node in nodes if node.connected and not node.record.lost}
        for node_id in self._on.keys() - connected:
            for name in self._on[node_id].difference(attempts):
                self._enter(self._running[name]._replace(outcome=LOST, ending="the bridge has lost track of it"))

    def jobs_on(self, node: Node) -> int:
        return len(self._on.get(node.record.id, ()))

    def open(
        self, name: str, record: AttemptRecord, node: Node, node_type: str, identity: Mapping[str, str], starter: int
    ) -> None:
        entry = self._blank(name, node, node_type, record.job, identity, record.share.cpus, self._clock())
        self._enter(entry._replace(starter=starter))
        self._save(name)

    def note(self, name: str, step: str) -> None:
        if name in self._running:
            self._enter(_reached(self._running[name], {step: self._clock()}))

    def close(self, name: str, node: Node, outcome: Outcome | None) -> None:
        entry = self._running.get(name)
        if entry is None:
            return
        now = self._clock()
        if not node.record.lost:
            entry = _grown(entry, min(now, entry.ended + self._site.heartbeat_timeout), Usage())
        self._enter(_closed(_reached(entry, {CLOSED: now}), outcome, node.record.lost or "its starter has left it"))
        self._save(name)

    def hear(self, node: Node, node_type: str, report: Report) -> None:
        now, began = self._clock(), node.record.began
        # No time of day crosses from the node. The report that has waited least tells best when its clock began.
        node.epoch = max(began, min(node.epoch, began + self._site.heartbeat_interval, now - report.age))
        written = min(now, node.epoch + report.age)
        if node.connected:
            claims = report.load.claims if report.load else None
            self._save(*(self._believe(node, node_type, *claim, written) for claim in (claims or {}).items()))
            return
        for name in () if node.record.lost else [*self._on[node.record.id]]:
            entry, progress = self._running[name], report.attempts.get(name)
            if progress is None or node.attempts[name].record.final:
                self._enter(_grown(entry, written, Usage()))
                continue
            sent, ages = entry.times.get(SENT, entry.began), progress.steps or {}
            steps = {step: min(max(sent, node.epoch + ages[step]), now) for step in NODE_STEPS if step in ages}
            self._enter(_grown(_reached(entry, steps), written, progress.usage))

    def lose(self, node: Node) -> None:
        """A connected node's attempts have no hook that would close them."""
        names = [*self._on[node.record.id]] if node.connected else []
        for name in names:
            self._enter(_closed(self._running[name], None, node.record.lost))
        self._save(*names)

    def forget(self, node_id: NodeId) -> None:
        self._tabs.pop(node_id, None)
        self._on.pop(node_id, None)

    def tend(self) -> None:
        """What running jobs have added is written once a heartbeat."""
        if abs(self._clock() - self._saved) >= self._site.heartbeat_interval:
            self._saved = self._clock()
            self._save(*self._unsaved)

    def _believe(self, node: Node, node_type: str, number: str, claim: ConnectedJob, written: float) -> str:
        """Take in a connected node's word on a job. Returns the attempt's name if it must be saved at once."""
        record, name = node.record, f"{node.record.id}.{number}"
        if record.id not in self._tabs:
            known = [*self._ledger.of_node(*record.id)]
            self._tabs[record.id] = _Tab({one.attempt for one in known}, sum(one.claimed for one in known))
        tab, entry, cores = self._tabs[record.id], self._running.get(name), record.description.cpus
        capacity = cores * max(0.0, self._clock() - record.began)
        if entry is None:
            if name in tab.attempts or len(tab.attempts) >= cores + capacity:  # a job a second on each core
                return ""
            began = max(record.began, min(node.epoch + claim.began, written - claim.seconds))
            entry = self._blank(name, node, node_type, printable(claim.job), claim.identity, claim.cpus, began)
            tab.attempts.add(name)
        affordable = entry.ended + max(0.0, capacity - tab.claimed) / entry.cpus
        grown = _grown(entry, min(entry.began + claim.seconds, written, affordable), claim.usage)
        tab.claimed += grown.claimed - entry.claimed
        if claim.outcome or record.lost:
            grown = _closed(grown, claim.outcome, record.lost)
        self._enter(grown)
        return name if grown.outcome else ""

    def _blank(
        self, name: str, node: Node, node_type: str, job: str, identity: Mapping[str, str], cpus: int, began: float
    ) -> Entry:
        whose = json.dumps({key: printable(identity[key], 255) for key in IDENTITY if key in identity})
        cpus = min(max(cpus, 1), node.record.description.cpus)
        return Entry(name, self._site.id, node_type, *node.record.id, job, whose, cpus, began, began)

    def _enter(self, entry: Entry) -> None:
        name, here = entry.attempt, self._on[NodeId(entry.allocation, entry.host)]
        self._unsaved[name] = self._running[name] = entry
        here.add(name)
        if entry.outcome:
            del self._running[name]
            here.remove(name)

    def _save(self, *names: str) -> None:
        """A full disk stops no job. What could not be written is tried again."""
        entries, now = [self._unsaved[name] for name in names if name], self._clock()
        if not entries:
            return
        try:
            self._ledger.write(entries)
            for entry in entries:
                del self._unsaved[entry.attempt]
            self.totals, self._complaint = self._ledger.totals(self._site.id), ""
            if now - self._pruned > _PRUNING_INTERVAL:
                self._pruned = now
                self._ledger.forget(now - KEEP)
        except Error as error:
            if str(error) != self._complaint:
                log.error("ERROR: %s", error)
            self._complaint = str(error)


def told(outcome: Outcome) -> str:
    return f"{outcome.kind} {printable(outcome.reason) or outcome.code}"


def _grown(entry: Entry, ended: float, usage: Usage) -> Entry:
    entry = entry._replace(ended=max(entry.ended, ended), memory_kb=max(entry.memory_kb, min(usage.memory_kb, 2**40)))
    return entry._replace(cpu_seconds=max(entry.cpu_seconds, min(usage.user_cpu + usage.system_cpu, entry.claimed)))


def _reached(entry: Entry, steps: Mapping[str, float]) -> Entry:
    """The first word on a step stands."""
    return entry._replace(steps=json.dumps({step: round(steps[step], 3) for step in steps} | entry.times))


def _closed(entry: Entry, outcome: Outcome | None, otherwise: str) -> Entry:
    if outcome is None:
        return entry._replace(outcome=LOST, ending=f"{LOST}: {otherwise}")
    return entry._replace(outcome=outcome.kind, ending=told(outcome))
