"""Keeps a site's attempts in the ledger, and believes no more of a node than it can have done.

An attempt claims its cores for as long as its node shows signs of life, and uses no more CPU time than it claims.
"""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Callable, Collection, Container, Mapping, MutableMapping

from condor_hooks.bridge.ledger import DATA_WAIT, LOST, Entry, Ledger
from condor_hooks.bridge.nodes import Node
from condor_hooks.common.errors import Error, StoreError
from condor_hooks.common.text import printable
from condor_hooks.config.settings import Site
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import HOLD, IDENTITY, Outcome, Usage
from condor_hooks.provision.budget import keep_since
from condor_hooks.provision.records import Terms

log = logging.getLogger(__name__)
# The steps of an attempt that the bridge itself sees.
SENT, STOPPING, HEARD, QUEUED, CLOSED = "sent", "stopping", "heard", "queued", "closed"
_PRUNING_INTERVAL = 3600


class UsageRecorder:
    """No job waits for the ledger. What it cannot take now stays in `deferred`, which outlasts a restart."""

    def __init__(
        self,
        site: Site,
        ledger: Ledger,
        deferred: MutableMapping[str, Entry],
        clock: Callable[[], float],
        budgets: Collection[Terms],
    ) -> None:
        """`budgets` are those of all sites, since they share the ledger."""
        self._budgets = budgets
        self._site, self._ledger, self._deferred, self._clock = site, ledger, deferred, clock
        self.running = {entry.attempt: entry for entry in ledger.running(site.id)}
        self._unsaved: dict[str, Entry] = {}
        self._saved = self._pruned = 0.0
        self.problem = ""  # why the last write failed
        self.totals = ledger.totals(site.id)  # never ahead of the disk, so that a crash cannot make them fall
        for entry in deferred.values():
            self.record(entry if entry.outcome else self.running.get(entry.attempt, entry))

    def close_orphans(self, attempts: Container[str], nodes: Collection[NodeId]) -> None:
        """Close what an earlier daemon left open, except these attempts and the jobs that these nodes report."""
        for name, entry in [*self.running.items()]:
            if name not in attempts and NodeId(entry.allocation, entry.host) not in nodes:
                self.record(entry._replace(outcome=LOST, ending="the bridge has lost track of it"))

    def of_node(self, node: NodeId) -> dict[str, Entry]:
        """All that has ever run there."""
        unsaved = [entry for entry in self._unsaved.values() if (entry.allocation, entry.host) == node]
        return {entry.attempt: entry for entry in (*self._ledger.of_node(*node), *unsaved)}

    def identity(self, attempt: str) -> dict[str, str]:
        """The attributes that say whose a running attempt is."""
        return dict(json.loads(self.running[attempt].identity)) if attempt in self.running else {}

    def began(self, attempt: str) -> float:
        return self.running[attempt].began if attempt in self.running else 0.0

    def hand_starter(self, attempt: str, heir: str) -> None:
        if attempt in self.running and heir in self.running:
            self.record(self.running[heir]._replace(starter=self.running[attempt].starter))
            self.record(self.running[attempt]._replace(starter=0))

    def find(self, attempt: str) -> Entry | None:
        entries = [self._unsaved[attempt]] if attempt in self._unsaved else [*self._ledger.of_attempt(attempt)]
        return entries[0] if entries else None

    def new_entry(self, name: str, node: Node, job: str, identity: Mapping[str, str], cpus: int) -> Entry:
        whose = json.dumps({key: printable(identity[key], 255) for key in IDENTITY if key in identity})
        cpus, now = min(max(cpus, 1), node.record.description.cpus), self._clock()
        return Entry(name, self._site.id, node.allocation.node_type, *node.id, job, whose, cpus, now, now)

    def record(self, entry: Entry, at_once: bool = False) -> None:
        """Only an entry's beginning and its end need to be written at once."""
        self._unsaved[entry.attempt] = self.running[entry.attempt] = entry
        if entry.outcome:
            del self.running[entry.attempt]
        if at_once and (self.problem or not self._save([entry])):
            with contextlib.suppress(StoreError):  # on a full disk, memory is all that there is
                self._deferred[entry.attempt] = entry

    def record_all(self, entries: Collection[Entry]) -> None:
        """Attempts that have ended, in one write. Raises an Error if they are not in the ledger."""
        self._ledger.write(entries)
        self.totals = self._ledger.totals(self._site.id)

    def note(self, name: str, step: str) -> None:
        if name in self.running:
            self.record(reached(self.running[name], {step: self._clock()}))

    def note_data_wait(self, name: str, before: float, while_running: float = 0.0) -> None:
        """The seconds for which its job has waited for input. The node's word counts as far as it can be true."""
        if entry := self.running.get(name):
            seconds = round(before + min(while_running, max(0.0, self._clock() - entry.began)), 3)
            if seconds > entry.data_wait:
                self.record(entry._replace(steps=json.dumps(entry.times | {DATA_WAIT: seconds})))

    def close(self, name: str, node: Node, outcome: Outcome | None) -> None:
        entry, now = self.running.get(name), self._clock()
        if entry is not None:
            if not node.record.lost:
                entry = grown(entry, min(now, entry.ended + self._site.heartbeat_timeout), Usage())
            entry = closed(reached(entry, {CLOSED: now}), outcome, node.record.lost or "its starter has left it")
            self.record(entry, at_once=True)

    def note_hold(self, name: str, reason: str) -> None:
        """An attempt that was closed as finished, or as stopped, has ended in a hold after all."""
        entry = self.find(name)
        if entry is not None and entry.outcome not in ("", HOLD):
            self._correct(entry, Outcome(HOLD, reason=reason))

    def note_stored(self, name: str, outcome: Outcome) -> None:
        """An attempt's output has reached the storage after all, so its hours were not wasted."""
        with contextlib.suppress(Error):  # No job waits for the ledger.
            if (entry := self.find(name)) and entry.outcome:
                self._correct(entry, outcome._replace(reason=f"{outcome.code}, and its output was stored later"))

    def _correct(self, entry: Entry, outcome: Outcome) -> None:
        if entry.attempt in self._unsaved:
            self.record(closed(entry, outcome, ""), at_once=True)
        else:
            self._ledger.change_outcome(closed(entry, outcome, ""))

    def flush(self) -> None:
        """Once in a heartbeat interval, write what running jobs have added and what could not be written before."""
        if self._unsaved and abs(self._clock() - self._saved) >= self._site.heartbeat_interval:
            self._saved = self._clock()
            self._save([*self._unsaved.values()])

    def _save(self, entries: Collection[Entry]) -> bool:
        try:
            self._ledger.write(entries)
            for entry in entries:
                self._deferred.pop(entry.attempt, None)
                del self._unsaved[entry.attempt]
            self.totals, self.problem = self._ledger.totals(self._site.id), ""
            if self._clock() - self._pruned > _PRUNING_INTERVAL:
                self._pruned = self._clock()
                self._ledger.forget(keep_since(self._budgets, self._pruned))
        except Error as error:
            if str(error) != self.problem:
                log.error("ERROR: %s", error)
            self.problem = str(error)
        return not any(entry.attempt in self._unsaved for entry in entries)


def in_words(outcome: Outcome) -> str:
    return f"{outcome.kind} {printable(outcome.reason) or outcome.code}"


def grown(entry: Entry, ended: float, usage: Usage) -> Entry:
    entry = entry._replace(ended=max(entry.ended, ended), memory_kb=max(entry.memory_kb, min(usage.memory_kb, 2**40)))
    return entry._replace(cpu_seconds=max(entry.cpu_seconds, min(usage.user_cpu + usage.system_cpu, entry.claimed)))


def reached(entry: Entry, steps: Mapping[str, float]) -> Entry:
    """The first time that is given for a step stands."""
    return entry._replace(steps=json.dumps({step: round(steps[step], 3) for step in steps} | entry.times))


def closed(entry: Entry, outcome: Outcome | None, otherwise: str) -> Entry:
    if outcome is None:
        return entry._replace(outcome=LOST, ending=f"{LOST}: {otherwise}")
    return entry._replace(outcome=outcome.kind, ending=in_words(outcome))
