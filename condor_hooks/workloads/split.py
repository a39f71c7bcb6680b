"""The split workload: each job's starter stays on the bridge, and only the job itself crosses to the node."""

from __future__ import annotations

import os

from condor_hooks.bridge.nodes import Node
from condor_hooks.bridge.state import SiteState
from condor_hooks.bridge.usage import SENT, grown, reached
from condor_hooks.bridge.workload import Workload
from condor_hooks.config.settings import Bridge, Site
from condor_hooks.protocol.messages import NODE_STEPS, AgentSettings, Orders, Progress, Report, Resources
from condor_hooks.provision.records import Allocation
from condor_hooks.workloads import bundle

_SETTLE = 3.0  # for a claim that was made just before the startd heard that it drains


class SplitWorkload(Workload):
    def __init__(self, node: Node, state: SiteState) -> None:
        super().__init__(node, state)
        self._last_open = state.clock()  # when it last was not draining

    @staticmethod
    def files(
        bridge: Bridge, site: Site, name: str, allocation: Allocation, settings: AgentSettings
    ) -> dict[str, bytes]:
        node_type = site.node_type(allocation.node_type)
        gpus = node_type.gpu_trials if node_type.node_gpus else None
        if node_type.prologue:
            settings = settings._replace(prologue=node_type.prologue, binds=[*node_type.binds])
        return bundle.files(settings._replace(gpus=gpus))

    def used(self) -> Resources:
        return self._state.room.occupied(self._node)

    def is_busy(self) -> bool:
        """A starter has a sandbox while it transfers files, also before its attempt and after it.

        A job that has only the transfer queue to wait for needs no node, and one that has taken over an attempt on
        another node does not need this one.
        """
        state, node = self._state, self._node
        attempts = state.attempts.in_slot_of(node.name).values()
        spared = sum(
            one.node is not node or (one.finished.is_set() and state.transfers.waits(one.requester)) for one in attempts
        )
        if len(attempts) > spared or not all(one.finished.is_set() for one in state.attempts.on(node).values()):
            return True
        try:
            sandboxes = os.listdir(state.bridge.slots_dir / self._node.name / "execute")
        except OSError:
            return False
        return sum(name.startswith("dir_") for name in sandboxes) > spared

    def orders(self) -> Orders:
        attempts = self._state.attempts.on(self._node)
        records = {name: attempt.record for name, attempt in attempts.items()}
        return Orders(
            {name: record.order._replace(cpus=record.share.cpus) for name, record in records.items() if record.order},
            self_test=self._node.self_test.wanted,
        )

    def apply_report(self, report: Report, written: float) -> bool:
        node, attempts = self._node, self._state.attempts.on(self._node)
        if node.record.lost:  # its jobs run elsewhere by now
            return False
        for name, attempt in attempts.items():
            self._record_usage(name, None if attempt.record.final else report.attempts.get(name), written)
        node.note_gpus(report.gpus)
        known = [(attempts[name], progress) for name, progress in report.attempts.items() if name in attempts]
        return sum(self._state.attempts.apply_progress(attempt, progress) for attempt, progress in known) > 0

    def tend(self, now: float) -> str:
        node, site = self._node, self._state.site
        if not node.is_draining:
            self._last_open = now
        if self._state.outage:  # no job could have come, so this is not idleness
            node.last_busy = now
        if now - self._last_open > _SETTLE and not self.is_busy():
            return "it has drained"
        if now - node.last_report > site.lease + site.heartbeat_timeout:
            return "it could not be reached for longer than its lease"
        return ""

    def finish(self) -> None:
        for attempt in self._state.attempts.on(self._node).values():
            self._state.attempts.wake_in_turn(attempt)

    def _record_usage(self, name: str, progress: Progress | None, written: float) -> None:
        entry, progress = self._state.usage.running.get(name), progress or Progress()
        if entry is None:
            return
        if ages := progress.steps:
            sent, now = entry.times.get(SENT, entry.began), self._state.time_of_day()
            times = {step: self._node.epoch + ages[step] for step in NODE_STEPS if step in ages}
            entry = reached(entry, {step: min(max(sent, time), now) for step, time in times.items()})
        self._state.usage.record(grown(entry, written, progress.usage))
