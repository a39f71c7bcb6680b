"""Follows one real job through a site: each step with its time, and what it waits for meanwhile."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

from condor_hooks.accounting import job_events
from condor_hooks.accounting.job_events import BRIDGE, NODE, Event
from condor_hooks.accounting.reader import LedgerReader
from condor_hooks.accounting.trace_job import TraceJob
from condor_hooks.admin.site_status import read_status
from condor_hooks.bridge.ledger import Entry
from condor_hooks.bridge.usage import HEARD, SENT
from condor_hooks.common.errors import Error
from condor_hooks.condor.pool import Pool
from condor_hooks.protocol.messages import STARTED
from condor_hooks.status.records import AllocationStatus, SiteStatus

SCHEDD, BATCH, COLLECTOR, WAITING = "schedd", "batch", "collector", "waiting"
_RUNNING, _REMOVED, _COMPLETED, _HELD = 2, 3, 4, 5
_SPOOLING = 16  # This HoldReasonCode only means that the input is being spooled.
_QUIET = 10.0  # After this many seconds without a step, the trace says what it waits for.
_ACCOUNT_TIME = 15.0  # in which a node has cleared up after a job, and noted how it ended


class Trace:
    def __init__(self, reader: LedgerReader, job: TraceJob) -> None:
        self._reader, self._job, self._site = reader, job, job.site
        self._reported: set[tuple[str, str]] = set()
        self._matched = False

    def run(self, timeout: float, commands: Sequence[str]) -> Generator[Event, None, None]:
        """Raises an Error that says where the job is stuck, if it is. The job is removed either way."""
        began = time.time()
        yield Event(began, BRIDGE, f"submitting to {self._job.schedd}")
        try:
            self._job.submit(timeout, commands)
            yield Event(time.time(), SCHEDD, f"the job {self._job.id} is in the queue")
            yield from self._follow(began, timeout)
            host = self._job.fetch_output()
            yield Event(time.time(), BRIDGE, f"its output is right, and it ran on {host}")
        finally:
            with contextlib.suppress(Error):  # The job also removes itself.
                self._job.remove()

    def _follow(self, began: float, timeout: float) -> Iterator[Event]:
        last, last_reason, completed = time.time(), "", 0.0
        while True:
            ad, now = self._job.ad(), time.time()
            entries = [*self._reader.ledger.of_job(ad["GlobalJobId"], began - 3600)] if ad else []
            status = read_status(self._reader.bridge, self._site)
            for event in self._new_events(ad, entries, status, now):
                last, last_reason = now, ""
                yield event
            if ad.get("JobStatus") == _COMPLETED:
                completed = completed or now
                # A connected node mentions a short job only in its next report.
                is_overdue = now > completed + _ACCOUNT_TIME + 2 * self._site.heartbeat_interval
                if (entries and entries[-1].outcome) or is_overdue:
                    yield from self._ending(ad, completed)
                    return
            elif not ad or ad["JobStatus"] == _REMOVED:
                raise Error(f"the job {self._job.id} was removed from the queue")
            elif ad["JobStatus"] == _HELD and ad.get("HoldReasonCode") != _SPOOLING:
                raise Error(f"the job {self._job.id} is held: {ad.get('HoldReason')}")
            elif now - last > _QUIET or now - began > timeout:
                reason = self._waiting_for(ad, entries, status)
                if now - began > timeout:
                    raise Error(f"stuck after {timeout:g} s, waiting for {reason}")
                if reason != last_reason:
                    yield Event(now, WAITING, f"for {reason}")
                last_reason = reason
            time.sleep(min(max((time.time() - last) / 20, 0.2), 5))

    def _ending(self, ad: Mapping[str, Any], completed: float) -> Iterator[Event]:
        yield Event(completed, SCHEDD, "the job has completed")
        if ad.get("ExitCode") != 0:
            how = f"signal {ad['ExitSignal']}" if "ExitSignal" in ad else f"exit code {ad.get('ExitCode')}"
            raise Error(f"the job has ended with {how}: look at the node type's PROLOGUE and DEFAULT_IMAGE")

    def _new_events(self, ad: Mapping[str, Any], entries: list[Entry], status: SiteStatus, now: float) -> list[Event]:
        """Steps in the ledger have exact times. Any other step has the time at which it is first seen."""
        seen: dict[tuple[str, str], Event] = {}
        if not self._matched:
            seen.update((("", event.text), event) for event in self._allocation_events(status, now))
        if entries or ad.get("NumShadowStarts"):
            self._matched = True
            seen["", "matched"] = Event(min(now, entries[0].began if entries else now), SCHEDD, "it has a slot")
        for entry in entries:
            # The node's steps arrive late. To keep the order, only the bridge's first steps are shown before the end.
            events = job_events.steps(entry)[: None if entry.outcome else 1 + (SENT in entry.times)]
            seen.update(((entry.attempt, event.text), event) for event in events)
        events = [event for key, event in seen.items() if key not in self._reported]
        self._reported.update(seen)
        return events

    def _allocation_events(self, status: SiteStatus, now: float) -> Iterator[Event]:
        """How far the furthest allocation has come."""
        allocations = self._allocations(status)
        if allocations:
            yield Event(now, BATCH, "an allocation is submitted")
        if any(held.state == "running" or held.nodes_alive for held in allocations):
            yield Event(now, BATCH, "an allocation runs")
        if any(held.nodes_alive for held in allocations):
            yield Event(now, NODE, "a node has reported")
            if self._slot("CondorHooksReady"):
                yield Event(now, COLLECTOR, "a slot is ready")

    def _waiting_for(self, ad: Mapping[str, Any], entries: list[Entry], status: SiteStatus) -> str:
        problem = f": {status.problem}" if status.problem else ""
        if entries and not entries[-1].outcome:
            entry, times = entries[-1], entries[-1].times
            if HEARD in times:
                return f"the output to come from the shared filesystem{problem}"
            if STARTED in times or not entry.starter:
                return f"the job to end on {entry.host}{problem}"
            if SENT in times:
                return f"{entry.host} to start the job{problem or ': see the log in the allocation folder'}"
            return f"the input to reach the shared filesystem{problem}"
        if ad["JobStatus"] == _RUNNING:
            return f"the starter on {ad.get('RemoteHost', 'its slot')}{problem or ': see its log and the ShadowLog'}"
        allocations = self._allocations(status)
        if not allocations:
            wanted = [node_type for node_type in status.node_types if node_type.name in self._job.node_types]
            notes = "; ".join(f"{node_type.name}: {node_type.note}" for node_type in wanted)
            return f"an allocation to be submitted{problem or f': {notes}'}"
        if not any(held.nodes_alive for held in allocations):
            first = allocations[0]
            what = "a node to report" if first.state == "running" else "the batch system"
            return f"{what}{problem or f': its job {first.batch_id} is {first.state}'}"
        if self._slot("CondorHooksReady"):
            return f"a match: try condor-hooks why {self._job.schedd}#{self._job.id}"
        for line in self._slot("true").splitlines():
            if line.startswith("CondorHooksProblem = "):
                return f"a slot to be ready: {line.partition(' = ')[2]}"
        return f"a slot to reach the collector{problem or ': see CondorHooksSlotsLog and the StartLog of the node'}"

    def _allocations(self, status: SiteStatus) -> list[AllocationStatus]:
        types = self._job.node_types
        return [held for held in status.allocations if held.node_type in types and held.state != "draining"]

    def _slot(self, condition: str) -> str:
        """The ad of a slot of the job's node types that meets the condition, or nothing."""
        site, types = self._site, ",".join(self._job.node_types)
        ours = f'CondorHooksSite == "{site.id}" && stringListMember(CondorHooksNodeType, "{types}")'
        return Pool(site.collector, site.query_token_directory).slot(f"PartitionableSlot && {ours} && {condition}")
