"""All that the bridge daemon holds for one HPC site."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Mapping
from typing import Any

from condor_hooks.backends.registry import BACKENDS
from condor_hooks.bridge.exchange import Exchange
from condor_hooks.bridge.housekeeping import Housekeeping
from condor_hooks.bridge.roster import Roster
from condor_hooks.bridge.store import Store, Table
from condor_hooks.common import codec
from condor_hooks.condor.daemon import start_thread
from condor_hooks.config import access
from condor_hooks.config.settings import Bridge, Site
from condor_hooks.data.directory import Directory
from condor_hooks.data.rendezvous import Rendezvous
from condor_hooks.data.site import SiteTransfers
from condor_hooks.hook.calls import Terms
from condor_hooks.protocol import layout
from condor_hooks.protocol.messages import AgentSettings
from condor_hooks.provision.loop import Provisioner
from condor_hooks.provision.operator_files import OperatorFiles
from condor_hooks.provision.records import Allocation, Charge, NodeSummary, WorkloadKind
from condor_hooks.provision.tracker import ProvisionerSettings
from condor_hooks.services.records import CopyRecord
from condor_hooks.services.site import SiteAccess, SiteServices
from condor_hooks.slots.records import Slot
from condor_hooks.ssh.link import FAST_CIPHER, Link, LocalShell
from condor_hooks.workloads import bundle
from condor_hooks.workloads.connected import startd_settings, tokens

_MAX_PROBLEMS = 5


class SiteRuntime:
    """A site's links, and the threads that use them."""

    def __init__(self, bridge: Bridge, site: Site, roster: Roster, state: Store) -> None:
        self._bridge, self.site, self.roster = bridge, site, roster
        login = access.login(bridge, site)
        # A login host kills a busy link for its CPU time, and that must not take the heartbeats along.
        self._control = Link(f"{site.id}.control", login)
        self._bulk = Link(f"{site.id}.bulk", login, [FAST_CIPHER])
        root, mount = bridge.rendezvous(site, site.directory), site.mounted_directory
        if not site.has_link:
            mount = mount or site.directory

        self.rendezvous = Rendezvous(self._control, self._bulk, root, mount)
        self.exchange = Exchange(site, roster, self.rendezvous.listener)
        shell = self._control if site.has_link else LocalShell()
        footing = SiteAccess(
            login,
            self._control if site.has_link else None,
            access.node_options(site),
            site.services.software_directory or f"{root}/{layout.SOFTWARE}",
            max(one.lifetime for one in site.types.values()),
        )
        self.services = SiteServices(site.services, footing, Table(state, f"{site.id}.copy", CopyRecord))
        self._provisioner = Provisioner(
            ProvisionerSettings(site.id, site.limits, site.types, site.batch_poll_interval, site.heartbeat_timeout),
            BACKENDS[site.batch_system](shell, self.rendezvous, root),
            self,
            access.queues(site, self.services.planned_attributes),
            OperatorFiles(bridge.daemon_dir, site.id),
            roster.allocations,
            Table(state, f"{site.id}.charge", Charge),
        )
        self._caretaker = Housekeeping(site, shell, root, bridge.links_dir, self.link_problem)
        self._node_problems: list[str] = []

        self._transfers = SiteTransfers(
            site.staging,
            site.heartbeat_interval,
            root,
            shell,
            access.transfer_login(site, login),
            access.storage_logins(bridge, site),
            lambda kind, record: Table(state, f"{site.id}.{kind}", record),
            roster.backlog,
            roster.has_attempt,
        )

    def statistics(self) -> dict[str, Any]:
        """For the operator and the monitor. It asks no link."""
        found = {
            "ticks": self.exchange.ticks,
            "tick_seconds": self.exchange.seconds,
            "operations": self.rendezvous.operations,
            "link_problem": self.exchange.problem,
            "slot_problem": self.roster.site_problem,
            "node_problems": dict(collections.Counter(self._node_problems).most_common(_MAX_PROBLEMS)),
            "usage": self.roster.usage(),
            "disk": self._caretaker.disk,
        }
        if self.site.staging.storage:
            found["transfers"] = self.roster.backlog.statistics()
        if self.site.services.names:
            found["services"] = self.services.statistics()
        return found

    def start(self, max_log: int) -> None:
        self.slots()  # so that the first orders do not take the nodes' services away
        self.services.start()
        start_thread(f"the exchange with {self.site.id}", self.exchange.run)
        start_thread(f"the provisioner of {self.site.id}", self._provisioner.run)
        start_thread(f"the caretaker of {self.site.id}", lambda: self._caretaker.run(max_log))
        if self.site.staging.storage:
            self._transfers.start(self.roster.liaison.judged)

    def close(self) -> None:
        self.services.close()
        self._control.close()
        self._bulk.close()
        self._transfers.close()

    def slots(self) -> list[Slot]:
        """Keep the nodes' services in step, and return the slots with what they say of those."""
        slots = self.roster.slots()
        self._node_problems = [slot.problem for slot in slots if slot.problem]
        if not self.site.services.names:
            return slots
        self.roster.equip(self.services.serve(self.roster.clients()))
        attributes = self.services.slot_attributes()
        return [slot._replace(attributes=attributes.get(slot.node)) for slot in slots]

    def turn(self, size: int) -> contextlib.AbstractContextManager[Directory]:
        """A session for moving a part of an archive of this size."""
        return self.rendezvous.session(size)

    def terms(self, node_type: str) -> Terms:
        site = self.site
        policy = site.policy(site.node_type(node_type))
        variables, patience = list(self._bridge.thread_variables), 3 * site.heartbeat_interval
        supplies = self.services.supplies(bool(policy.default_image)) if site.services.names else None
        return Terms(
            policy, variables, patience, site.lease, [*site.staging.storage], site.staging.storage_checksum, supplies
        )

    # The provisioner's tenant.

    def link_problem(self) -> str:
        return self.exchange.deafness

    def slot_problem(self, workload: WorkloadKind) -> str:
        return self.roster.site_problem if workload.slots_on_bridge else ""

    def summaries(self) -> Mapping[str, NodeSummary]:
        return self.roster.nodes()

    def files(self, name: str, allocation: Allocation) -> dict[str, bytes]:
        site, node_type = self.site, self.site.node_type(allocation.node_type)
        settings = AgentSettings(
            site.heartbeat_interval, site.lease, node_type.scratch, node_type.container_runtime, allocation.lifetime
        )
        files = {layout.AGENT: bundle.agent()}
        if allocation.connected:
            settings = settings._replace(startd=startd_settings.startd(self._bridge, site, node_type, name))
            files[layout.TOKEN] = tokens.issue(site, name, node_type.max_queue_wait + allocation.lifetime)
        elif node_type.node_gpus:
            settings = settings._replace(gpus=node_type.gpu_trials)
        return {**files, layout.SETTINGS: codec.seal(settings)}

    def release(self, name: str) -> bool:
        return self.roster.release(name)
