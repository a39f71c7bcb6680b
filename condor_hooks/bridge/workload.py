"""The contract between the daemon and what an allocation runs. The implementations are in workloads/."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import TYPE_CHECKING

from condor_hooks.bridge.self_tests import feasible_test
from condor_hooks.common import codec
from condor_hooks.config.settings import Bridge, Site
from condor_hooks.protocol import layout
from condor_hooks.protocol.messages import AgentSettings, Orders, Report, Resources
from condor_hooks.provision.records import Allocation, WorkloadKind

if TYPE_CHECKING:
    from condor_hooks.bridge.nodes import Node
    from condor_hooks.bridge.state import SiteState


class Workload(abc.ABC):
    """One node's work. Each node has an instance, which is called only on its site's state thread."""

    def __init__(self, node: Node, state: SiteState) -> None:
        self._node, self._state = node, state

    @staticmethod
    @abc.abstractmethod
    def files(
        bridge: Bridge, site: Site, name: str, allocation: Allocation, settings: AgentSettings
    ) -> dict[str, bytes]:
        """What to ship to the nodes of a new allocation. `settings` are those that every agent gets."""

    @abc.abstractmethod
    def used(self) -> Resources:
        """What the node's jobs have claimed."""

    @abc.abstractmethod
    def is_busy(self) -> bool:
        """Whether a job would be lost with the node."""

    @abc.abstractmethod
    def orders(self) -> Orders: ...

    @abc.abstractmethod
    def apply_report(self, report: Report, written: float) -> bool:
        """Take in a report, also from a lost node, and return whether it has a job's result.

        `written` is the report's time by the bridge's clock. After a StoreError the same report comes again.
        """

    @abc.abstractmethod
    def tend(self, now: float) -> str:
        """Called several times a second while the node lives. Returns why it should be given up, if it should."""

    @abc.abstractmethod
    def finish(self) -> None:
        """The node is lost: end what ran on it."""


Workloads = Mapping[WorkloadKind, type[Workload]]


def allocation_files(
    workloads: Workloads, bridge: Bridge, site: Site, name: str, allocation: Allocation
) -> dict[str, bytes]:
    """All that the nodes of a new allocation need."""
    node_type = site.node_type(allocation.node_type)
    settings = AgentSettings(
        site.heartbeat_interval, site.lease, node_type.scratch, node_type.container_runtime, allocation.lifetime
    )
    files = workloads[allocation.workload].files(bridge, site, name, allocation, settings)
    return {**files, layout.SELF_TEST: codec.seal(feasible_test(site, node_type))}
