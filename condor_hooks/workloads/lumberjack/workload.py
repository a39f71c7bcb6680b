"""To the bridge, a Lumberjack node is a connected one whose jobs are accounted when their results come home."""

from __future__ import annotations

import dataclasses
from importlib import resources

from condor_hooks.config.settings import Bridge, Site
from condor_hooks.protocol.messages import AgentSettings, ConnectedJob
from condor_hooks.provision.records import Allocation
from condor_hooks.workloads import bundle
from condor_hooks.workloads.connected import startd_settings
from condor_hooks.workloads.connected.workload import ConnectedWorkload

_POOL = (resources.files(__package__) / "startd.conf").read_text()


class LumberjackWorkload(ConnectedWorkload):
    @staticmethod
    def files(
        bridge: Bridge, site: Site, name: str, allocation: Allocation, settings: AgentSettings
    ) -> dict[str, bytes]:
        # START has chosen the jobs at home, where they have their own Owner.
        node_type = dataclasses.replace(site.node_type(allocation.node_type), start="true", ssh_to_job=False)
        startd = startd_settings.startd(site, node_type, name, _POOL)._replace(drain=allocation.drain)
        return bundle.files(startd_settings.agent_settings(settings, node_type, startd)._replace(has_batch=True))

    def _record_usage(self, name: str, job: ConnectedJob, written: float) -> None:
        """Most reports of such a node are never read."""
