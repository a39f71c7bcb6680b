"""Plays the bridge daemon's part for the nodes of a check: it serves them, and orders one self-test after another."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from condor_hooks.backends import Mailbox
from condor_hooks.bridge import reports
from condor_hooks.bridge.self_tests import self_test
from condor_hooks.bridge.trial_allocations import TrialAllocation
from condor_hooks.bridge.workload import allocation_files
from condor_hooks.check import proofs
from condor_hooks.common import codec
from condor_hooks.common.errors import Error, Refused
from condor_hooks.common.files import remove_tree
from condor_hooks.config import access
from condor_hooks.config.settings import Bridge, Site
from condor_hooks.protocol import layout
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import AgentSettings, JobServices, Orders, Report, SelfTest, SelfTestResult
from condor_hooks.provision.settings import NodeType
from condor_hooks.services.records import CopyRecord
from condor_hooks.services.site import ServedNode, SiteAccess, SiteServices
from condor_hooks.ssh import LinkDown
from condor_hooks.ssh.link import Link
from condor_hooks.workloads.registry import WORKLOADS

PLAIN = ""  # in place of a knob, for the first test, which has none of the STEPS
# Each test adds one knob to those that have passed.
STEPS = ("prologue", "default_image", "node_starter", "self_test", "images")
_HEARTBEAT, _LEASE = 1.0, 120.0  # A node leaves by itself if all processes of the check are killed.
_PATIENCE = 20.0  # for tunnels to open, and for a startd to join the pool
_ONE_TIME_PASSWORD = 30.0
_MAX_LISTING = 50000
# It takes no job, and the daemon does not take it for one of the site's slots.
_CLOSED = "\nSTART = false\nCondorHooksSite = undefined\n"


@dataclass
class TriedNode:
    report: Report
    first_seen: float
    results: dict[str, SelfTestResult] = field(default_factory=dict)  # by step
    services: dict[str, str] = field(default_factory=dict)  # the problem of each
    orders: Orders | None = None
    serial: int = 0
    is_done: bool = False
    in_pool: bool = False


class NodeExchange:
    def __init__(
        self, bridge: Bridge, site: Site, node_type: NodeType, trial: TrialAllocation, directory: Mailbox, link: Link
    ) -> None:
        self._bridge, self._site, self._type, self._trial, self._directory = bridge, site, node_type, trial, directory
        self._is_split, self._services = node_type.workload.slots_on_bridge, None
        self._patience = _PATIENCE + 2 * site.services.tunnel_timeout + 2 * _ONE_TIME_PASSWORD * bool(site.totp_secret)
        self._link_name, self._next_query = f"check.{os.getpid()}", 0.0
        if self._is_split and site.services.names:
            way = access.login(bridge, site), link if site.has_link else None, access.node_options(site)
            site_access = SiteAccess(
                *way, access.software_directory(bridge, site), trial.allocation.lifetime, tunnels_name=self._link_name
            )
            self._services = SiteServices(site.services, site_access, proofs.stored(bridge, site, "copy", CopyRecord))
        self.steps = [PLAIN, *(name for name in STEPS if getattr(node_type, name))] if self._is_split else [PLAIN]
        self.nodes: dict[str, TriedNode] = {}  # by host

    @property
    def has_passed(self) -> bool:
        results = [node.results.get(step) for node in self.nodes.values() for step in self.steps]
        return bool(results) and all(result and not result.problem for result in results)

    def files(self) -> dict[str, bytes]:
        node_type = dataclasses.replace(self._type, drain_period=0, idle_timeout=_LEASE, allocations=0)
        node_type = dataclasses.replace(node_type, cpus=0, memory=0)
        site = dataclasses.replace(
            self._site, types={node_type.id: node_type}, heartbeat_interval=_HEARTBEAT, lease=_LEASE
        )
        trial = self._trial
        files = allocation_files(WORKLOADS, self._bridge, site, trial.name, trial.allocation)
        settings = codec.unseal(AgentSettings, files[layout.SETTINGS])
        settings = settings._replace(gpus=node_type.gpu_trials)  # also where the knobs know of none
        if settings.startd is not None:
            startd = settings.startd._replace(configuration=settings.startd.configuration + _CLOSED)
            return {**files, layout.SETTINGS: codec.seal(settings._replace(startd=startd))}
        return {**files, layout.SETTINGS: codec.seal(settings), layout.SELF_TEST: codec.seal(self._test(PLAIN, {}))}

    def step(self) -> bool:
        """Read the reports and write the orders. Returns whether all nodes are done."""
        with contextlib.suppress(LinkDown, OSError):  # Both are whole states, so the next step makes up for it.
            self._read_reports()
            if self._is_split:
                self._serve()
            else:
                self._watch_pool()
        done = [node for node in self.nodes.values() if node.is_done or node.report.leaving]
        return len(done) >= self._trial.allocation.size

    def close(self) -> None:
        if self._services is not None:
            self._services.close()
            for path in self._bridge.links_dir.glob(f"{self._link_name}.[a-z]*"):
                remove_tree(str(path))

    def _read_reports(self) -> None:
        listing = self._directory.list(layout.REPORTS, _MAX_LISTING)
        named = {f"{layout.REPORTS}/{name}": (layout.parse_report_name(name), size) for name, size in listing.items()}
        wanted = {path: (*found, size) for path, (found, size) in named.items() if found and 0 <= size <= 1 << 20}
        contents, read = self._directory.read_files({path: size for path, (_, _, size) in wanted.items()}), []
        for path, (node_id, _, _) in sorted(wanted.items(), key=lambda item: item[1][1]):
            with contextlib.suppress(Refused):  # It may yet become whole.
                report = codec.unseal(Report, contents.get(path, b""))
                reports.check(report)
                node = self.nodes.setdefault(node_id.host, TriedNode(report, time.monotonic()))
                node.report = report
                result = report.self_test
                if result is not None and not (report.leaving and result.problem):
                    node.results.setdefault(result.key if self._is_split else PLAIN, result)
                read.append(path)
        self._directory.remove(read)

    def _serve(self) -> None:
        nodes = {NodeId(self._trial.name, host): node for host, node in self.nodes.items()}
        contained, services, supplies, files = bool(self._type.default_image), {}, {}, {}
        if self._services is not None:
            services = self._services.serve(
                {key: ServedNode(contained, node.report.services or {}) for key, node in nodes.items()}
            )
            supplies = self._services.supplies_by_node()
            for key, problems in self._services.problems_by_node().items():
                nodes[key].services = problems
        for key, node in nodes.items():
            # The prologue or the image may need a service, so those have their time first.
            is_served = not any(node.services.values()) or time.monotonic() - node.first_seen > self._patience
            step = next((step for step in self.steps if step not in node.results), None)
            node.is_done = is_served and (step is None or bool(node.results.get(PLAIN, SelfTestResult("")).problem))
            test = self._test(step, node.results, *supplies.get(key, ())) if step and is_served else None
            orders = Orders({}, services=services.get(key), self_test=test)
            if orders != node.orders:
                node.orders, node.serial = orders, node.serial + 1
                files[f"{key.orders}/{node.serial}"] = codec.seal(orders)
        failed: Collection[str] = files
        try:
            failed = self._directory.write_files(files)
        finally:
            for key, node in nodes.items():
                node.orders = None if f"{key.orders}/{node.serial}" in failed else node.orders

    def _test(
        self, step: str, results: dict[str, SelfTestResult], supplies: JobServices | None = None, lacking: str = ""
    ) -> SelfTest:
        kept = {step, *(name for name, result in results.items() if not result.problem)}
        without: dict[str, Any] = {name: () if name == "images" else "" for name in STEPS if name not in kept}
        return self_test(self._site, dataclasses.replace(self._type, **without), supplies, lacking)._replace(key=step)

    def _watch_pool(self) -> None:
        if self._type.workload.exports:  # Such a node reports only once its own pool and its startd are up.
            for tried in self.nodes.values():
                tried.in_pool = True
        elif self.nodes and time.monotonic() >= self._next_query:
            self._next_query = time.monotonic() + 1
            with contextlib.suppress(Error):
                for slot in access.pool(self._site).slots(f'CondorHooksAllocation == "{self._trial.name}"'):
                    if node := self.nodes.get(slot.get("CondorHooksNode")):
                        node.in_pool = True
        for node in self.nodes.values():
            node.is_done = PLAIN in node.results and (node.in_pool or time.monotonic() - node.first_seen > _PATIENCE)
