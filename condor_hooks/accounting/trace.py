"""Follows one real job through a site: each step with its time, and what it waits for meanwhile."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

from condor_hooks.accounting import story
from condor_hooks.accounting.probe import Probe
from condor_hooks.accounting.story import BRIDGE, NODE, Event
from condor_hooks.admin.operator import Operator
from condor_hooks.bridge.ledger import Entry, Ledger
from condor_hooks.bridge.usage import HEARD, SENT
from condor_hooks.common.errors import Error
from condor_hooks.condor.pool import Pool
from condor_hooks.protocol.messages import STARTED
from condor_hooks.provision.settings import NodeType

SCHEDD, BATCH, COLLECTOR, WAITING = "schedd", "batch", "collector", "waiting"
_RUNNING, _REMOVED, _COMPLETED, _HELD = 2, 3, 4, 5
_SPOOLING = 16  # a hold code
_QUIET = 10.0  # after this long without a step, it says what it waits for


class Trace:
    def __init__(self, operator: Operator, ledger: Ledger, probe: Probe, node_types: Sequence[NodeType]) -> None:
        self._operator, self._ledger, self._probe, self._node_types = operator, ledger, probe, node_types
        self._pool = Pool(operator.site.collector, operator.site.query_token_directory)
        self._told: set[tuple[str, str]] = set()
        self._matched = False

    def run(self, patience: float, commands: Sequence[str]) -> Generator[Event, None, None]:
        """Raises an Error that says where the job is stuck, if it is. The job is removed either way."""
        began = time.time()
        yield Event(began, BRIDGE, f"submitting to {self._probe.schedd}")
        try:
            self._probe.submit(self._node_types, patience, commands)
            yield Event(time.time(), SCHEDD, f"the job {self._probe.id} is in the queue")
            yield from self._follow(began, patience)
            host = self._probe.fetch_output()
            yield Event(time.time(), BRIDGE, f"its output is right, and it ran on {host}")
        finally:
            with contextlib.suppress(Error):  # the job also removes itself
                self._probe.remove()

    def _follow(self, began: float, patience: float) -> Iterator[Event]:
        last, said, completed = time.time(), "", 0.0
        while True:
            ad, now = self._probe.ad(), time.time()
            entries = [*self._ledger.of_job(ad["GlobalJobId"], began - 3600)] if ad else []
            status = self._operator.status()
            for event in self._news(ad, entries, status, now):
                last, said = now, ""
                yield event
            if ad.get("JobStatus") == _COMPLETED:
                completed = completed or now
                # A connected node tells of a short job only with its next report.
                if (entries and entries[-1].outcome) or now > completed + 2 * self._operator.site.heartbeat_interval:
                    yield from self._ending(ad, completed)
                    return
            elif not ad or ad["JobStatus"] == _REMOVED:
                raise Error(f"the job {self._probe.id} was removed from the queue")
            elif ad["JobStatus"] == _HELD and ad.get("HoldReasonCode") != _SPOOLING:
                raise Error(f"the job {self._probe.id} is held: {ad.get('HoldReason')}")
            elif now - last > _QUIET or now - began > patience:
                reason = self._awaited(ad, entries, status)
                if now - began > patience:
                    raise Error(f"stuck after {patience:g} s, waiting for {reason}")
                if reason != said:
                    yield Event(now, WAITING, f"for {reason}")
                said = reason
            time.sleep(min(max((time.time() - last) / 20, 0.2), 5))

    def _ending(self, ad: Mapping[str, Any], completed: float) -> Iterator[Event]:
        yield Event(completed, SCHEDD, "the job has completed")
        if ad.get("ExitCode") != 0:
            how = f"signal {ad['ExitSignal']}" if "ExitSignal" in ad else f"exit code {ad.get('ExitCode')}"
            raise Error(f"the job has ended with {how}: look at the node type's PROLOGUE and DEFAULT_IMAGE")

    def _news(self, ad: Mapping[str, Any], entries: list[Entry], status: Mapping[str, Any], now: float) -> list[Event]:
        """What the ledger has is timed exactly, and the rest when it is first seen."""
        seen: dict[tuple[str, str], Event] = {}
        if not self._matched:
            seen.update((("", event.text), event) for event in self._supply(status, now))
        if entries or ad.get("NumShadowStarts"):
            self._matched = True
            seen["", "matched"] = Event(min(now, entries[0].began if entries else now), SCHEDD, "it has a slot")
        for entry in entries:
            # The node's steps come late, so until the end only those are told that none can come before.
            events = story.steps(entry)[: None if entry.outcome else 1 + (SENT in entry.times)]
            seen.update(((entry.attempt, event.text), event) for event in events)
        news = [event for key, event in seen.items() if key not in self._told]
        self._told.update(seen)
        return news

    def _supply(self, status: Mapping[str, Any], now: float) -> Iterator[Event]:
        """How far the furthest allocation has come."""
        allocations = self._allocations(status)
        if allocations:
            yield Event(now, BATCH, "an allocation is submitted")
        if any(one["state"] == "running" or one["nodes_alive"] for one in allocations):
            yield Event(now, BATCH, "an allocation runs")
        if any(one["nodes_alive"] for one in allocations):
            yield Event(now, NODE, "a node has reported")
            if self._slot("CondorHooksReady"):
                yield Event(now, COLLECTOR, "a slot is ready")

    def _awaited(self, ad: Mapping[str, Any], entries: list[Entry], status: Mapping[str, Any]) -> str:
        trouble = f": {status['problem']}" if status["problem"] else ""
        if entries and not entries[-1].outcome:
            entry, times = entries[-1], entries[-1].times
            if HEARD in times:
                return f"the output to come from the shared filesystem{trouble}"
            if STARTED in times or not entry.starter:
                return f"the job to end on {entry.host}{trouble}"
            if SENT in times:
                return f"{entry.host} to start the job{trouble or ': see the log in the allocation folder'}"
            return f"the input to reach the shared filesystem{trouble}"
        if ad["JobStatus"] == _RUNNING:
            return f"the starter on {ad.get('RemoteHost', 'its slot')}{trouble or ': see its log and the ShadowLog'}"
        allocations = self._allocations(status)
        if not allocations:
            ids = [one.id for one in self._node_types]
            notes = "; ".join("{name}: {note}".format(**one) for one in status["node_types"] if one["name"] in ids)
            return f"an allocation to be submitted{trouble or f': {notes}'}"
        if not any(one["nodes_alive"] for one in allocations):
            first = allocations[0]
            what = "a node to report" if first["state"] == "running" else "the batch system"
            return f"{what}{trouble or ': its job {batch_id} is {state}'.format(**first)}"
        if self._slot("CondorHooksReady"):
            return (
                f"a match: if a slot has room, try condor_q -name {self._probe.schedd} -better-analyze {self._probe.id}"
            )
        for line in self._slot("true").splitlines():
            if line.startswith("CondorHooksProblem = "):
                return f"a slot to be ready: {line.partition(' = ')[2]}"
        return f"a slot to reach the collector{trouble or ': see CondorHooksSlotsLog and the StartLog of the node'}"

    def _allocations(self, status: Mapping[str, Any]) -> list[dict[str, Any]]:
        ids = [one.id for one in self._node_types]
        return [one for one in status["allocations"] if one["node_type"] in ids and one["state"] != "draining"]

    def _slot(self, condition: str) -> str:
        types = ",".join(one.id for one in self._node_types)
        ours = f'CondorHooksSite == "{self._operator.site.id}" && stringListMember(CondorHooksNodeType, "{types}")'
        return self._pool.slot(f"PartitionableSlot && {ours} && {condition}")
