"""The connected workload: the agent keeps a startd on the node, and the bridge only follows and accounts its jobs."""

from __future__ import annotations

import math

from condor_hooks.bridge.nodes import DRAINING, Node
from condor_hooks.bridge.state import SiteState
from condor_hooks.bridge.usage import closed, grown
from condor_hooks.bridge.workload import Workload
from condor_hooks.common.text import assignment, printable
from condor_hooks.config.settings import Bridge, Site
from condor_hooks.protocol import layout
from condor_hooks.protocol.messages import AgentSettings, ConnectedJob, Orders, PodLimits, Report, Resources
from condor_hooks.provision.records import Allocation
from condor_hooks.workloads import bundle
from condor_hooks.workloads.connected import startd_settings, tokens


class ConnectedWorkload(Workload):
    def __init__(self, node: Node, state: SiteState) -> None:
        super().__init__(node, state)
        self._used, self._orders = Resources(), Orders({})
        self._endings: set[str] = set()  # those that have counted for the node's health
        self._attempts: set[str] = set()  # all that the node has been believed to have run
        self._claimed = 0.0  # their core-seconds

    @staticmethod
    def files(
        bridge: Bridge, site: Site, name: str, allocation: Allocation, settings: AgentSettings
    ) -> dict[str, bytes]:
        node_type = site.node_type(allocation.node_type)
        pool = assignment("COLLECTOR_HOST", site.collector or bridge.own_collector)
        pool += assignment("TRUST_DOMAIN", site.trust_domain)
        startd = startd_settings.startd(site, node_type, name, pool)._replace(drain=allocation.drain)
        if site.has_pods:
            limits = PodLimits(node_type.node_cpus, node_type.node_memory >> 20, node_type.pod_disk >> 20)
            settings = settings._replace(scratch=layout.POD_SCRATCH, pod=limits)
        files = bundle.files(startd_settings.agent_settings(settings, node_type, startd))
        return {**files, layout.TOKEN: tokens.issue(site, name, node_type.max_queue_wait + allocation.lifetime)}

    def used(self) -> Resources:
        return self._used

    def is_busy(self) -> bool:
        return bool(self._used.cpus)

    def orders(self) -> Orders:
        return self._orders

    def apply_report(self, report: Report, written: float) -> bool:
        node, load, now = self._node, report.load, self._state.clock()
        if load is None:
            return False
        if load.claims and not self._attempts:  # An earlier daemon may have counted some.
            entries = self._state.usage.of_node(node.id)
            self._attempts, self._claimed = {*entries}, sum(entry.claimed for entry in entries.values())
        for number, job in (load.claims or {}).items():
            self._record_usage(f"{node.name}.{number}", job, written)
        if not node.record.lost:
            node.update(node.record._replace(worked=node.record.worked or load.worked))
            node.note_gpus(report.gpus)
            node.has_only_user = bool(load.has_only_user)
            self._used, node.last_busy = load.used, now - min(load.idle_for, node.allocation.lifetime)
            for job_id, outcome in (ending for name, ending in load.endings.items() if name not in self._endings):
                self._state.health.record(
                    node.name, printable(job_id), outcome._replace(reason=printable(outcome.reason)), now
                )
            self._endings, node.starter_problem = {*load.endings}, printable(load.starter_problem or "")
        return False

    def tend(self, now: float) -> str:
        """The node needs no link, and sees for itself when it has drained."""
        node, drains, terms = self._node, self._node.is_draining, self._node.terms
        problem = DRAINING if drains else node.confinement_problem() or self._state.health.problem(node.name, now)
        orders = Orders(
            {}, problem=problem, drain=drains, retires=self._age(terms.starts), dies=self._age(terms.deadline)
        )
        if orders != self._orders:
            self._orders = orders
            self._state.outbox.renew(node.name)
        return ""

    def finish(self) -> None:
        """The jobs have no hooks that would close their entries."""
        usage = self._state.usage
        for entry in [entry for entry in usage.running.values() if (entry.allocation, entry.host) == self._node.id]:
            usage.record(closed(entry, None, self._node.record.lost), at_once=True)
        if self._node.allocation.workload.has_token:
            self._state.lost_startds.put(self._node.id)

    def _age(self, time: float) -> float | None:
        """The node's own age at this time, or up to a heartbeat less: no time of day crosses to a node."""
        if time == math.inf:
            return None
        return max(0.0, round(time - self._node.record.began - self._state.site.heartbeat_interval, 1))

    def _record_usage(self, name: str, job: ConnectedJob, written: float) -> None:
        """A report can be forged, so all its jobs together are believed only as far as the node has cores."""
        node, usage, cores = self._node, self._state.usage, self._node.record.description.cpus
        capacity = cores * max(0.0, self._state.time_of_day() - node.record.began)
        entry = usage.running.get(name)
        if entry is None:
            if name in self._attempts or len(self._attempts) >= cores + capacity:  # a job a second on each core
                return
            began = max(node.record.began, min(node.epoch + job.began, written - job.seconds))
            entry = usage.new_entry(name, node, printable(job.job), job.identity, job.cpus)
            entry = entry._replace(began=began, ended=began)
            self._attempts.add(name)
        affordable = entry.ended + max(0.0, capacity - self._claimed) / entry.cpus
        longer = grown(entry, min(entry.began + job.seconds, written, affordable), job.usage)
        self._claimed += longer.claimed - entry.claimed
        if job.outcome or node.record.lost:
            longer = closed(longer, job.outcome, node.record.lost)
        usage.record(longer, at_once=bool(longer.outcome))
