"""All services of one site: what each node is told, what its slot says, and what each job is given."""

from __future__ import annotations

import posixpath
import secrets
import threading
import time
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from condor_hooks.condor.daemon import start_thread
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import Cvmfs, JobServices, ServiceOrders
from condor_hooks.protocol.tunnel import CVMFS, FRONTIER, LOOPBACK
from condor_hooks.services import attributes
from condor_hooks.services.carrier import Carrier
from condor_hooks.services.copies import Copies
from condor_hooks.services.mirror import Mirror
from condor_hooks.services.records import CopyRecord
from condor_hooks.services.replica import Replica
from condor_hooks.services.settings import ServiceSettings
from condor_hooks.services.tunnels import SiteTunnels
from condor_hooks.ssh.link import Link
from condor_hooks.ssh.login import Login

_LONGEST_SETTLE = 60.0


@dataclass(frozen=True)
class SiteAccess:
    """What the services need of their site."""

    login: Login
    control: Link | None  # None where the daemon runs on the login host
    node_options: Sequence[str]  # for ssh from the bridge to a node
    directory: str  # for replicas and mirrors
    longest_job: float


class ServedNode(NamedTuple):
    """A split node that is alive."""

    contained: bool  # all of its jobs run in containers
    problems: Mapping[str, str]  # by service, in its own words


class SiteServices:
    def __init__(self, knobs: ServiceSettings, footing: SiteAccess, stored: MutableMapping[str, CopyRecord]) -> None:
        self._knobs, self._site = knobs, footing.login.access.site
        self._run = secrets.token_hex(4)
        self._tunnels = SiteTunnels(knobs, footing.login, footing.node_options) if knobs.ports else None
        self._clients: Mapping[NodeId, ServedNode] = {}
        # A replica can take days, and must not keep the mirrors waiting.
        turn = threading.Lock()
        self._carriers = [
            Carrier(f"{self._site}.{job}", footing.login, footing.control, turn) for job in ("cvmfs", "mirror")
        ]
        self._replica_folder, files = (posixpath.join(footing.directory, name) for name in ("cvmfs", "files"))
        replicas = [
            Replica(one, knobs, self._replica_folder, footing.login.folder, self._carriers[0])
            for one in knobs.cvmfs_repositories
        ]
        settle = min(knobs.mirror_interval, _LONGEST_SETTLE)
        mirrors = [Mirror(one, files, settle, footing.longest_job, self._carriers[1]) for one in knobs.mirrors]
        self._replicas = Copies(self._site, replicas, stored, self._carriers[0], knobs.cvmfs_interval)
        self._mirrors = Copies(self._site, mirrors, stored, self._carriers[1], knobs.mirror_interval)

    def start(self) -> None:
        for name, copies in (("replicas", self._replicas), ("mirrors", self._mirrors)):
            if copies.originals:
                start_thread(f"the {name} of {self._site}", copies.run)

    def close(self) -> None:
        self.serve({})
        for carrier in self._carriers:
            carrier.close()

    def serve(self, clients: Mapping[NodeId, ServedNode]) -> dict[NodeId, ServiceOrders]:
        self._clients, tunnels = clients, self._tunnels
        if tunnels is not None:
            tunnels.serve(clients.keys())
        cvmfs = {contained: self._cvmfs(contained) for contained in (False, True)}
        return {
            node: ServiceOrders(self._run, tunnels.orders(node) if tunnels else None, cvmfs[client.contained])
            for node, client in clients.items()
        }

    def slot_attributes(self) -> dict[NodeId, dict[str, str]]:
        """Of the nodes that were last served."""
        common, own, defaults, found = self._copy_attributes(), self._own_problems(), self._knobs.defaults, {}
        for node, client in self._clients.items():
            found[node] = {**common, **attributes.of_services(self._problems(own, client), defaults)}
            if self._tunnels is not None:
                found[node].update(attributes.of_tunnels(self._tunnels.up(node), self._tunnels.alarm(node)))
        return found

    def planned_attributes(self) -> dict[str, str]:
        """Of a node that is yet to come."""
        return {**self._copy_attributes(), **attributes.of_services(self._own_problems(), self._knobs.defaults)}

    def supplies(self, contained: bool) -> JobServices:
        """For a job that begins now. It keeps these versions of the mirrors to its end."""
        knobs, mirrors = self._knobs, self._whole(self._mirrors)
        environment = {f"CONDOR_HOOKS_FORWARD_{one.name.upper()}": f"{LOOPBACK}:{one.port}" for one in knobs.forwards}
        environment.update((f"CONDOR_HOOKS_MIRROR_{name.upper()}", copy.path) for name, copy in mirrors.items())
        if knobs.squids:
            primary, backup = (f"http://{LOOPBACK}:{knobs.frontier_port + number}" for number in range(2))
            environment["FRONTIER_PROXY"] = primary
            environment["CONDOR_HOOKS_FRONTIER_PROXIES"] = f"(proxyurl={primary})(backupproxyurl={backup})"
        return JobServices(
            defaults=knobs.defaults,
            environment=environment,
            mirrors={name: copy.path for name, copy in mirrors.items()},
            frontier_port=knobs.ports.get(FRONTIER, 0),
            probe_url=knobs.probe_url,
            cvmfs=self._cvmfs(contained),
        )

    def statistics(self) -> dict[str, Any]:
        own, tunnels, now = self._own_problems(), self._tunnels, time.time()
        of_nodes = [self._problems(own, client) for client in self._clients.values()]
        services: dict[str, dict[str, Any]] = {}
        for name in own:
            failing = [problems[name] for problems in of_nodes if problems[name]]
            problem = own[name] or next(iter(failing), "") or (tunnels.unreachable(name) if tunnels else "")
            services[name] = {"nodes_up": len(of_nodes) - len(failing), "problem": problem, "version": "", "age": None}
        for copies in (self._replicas, self._mirrors):
            for name, copy in self._whole(copies).items():
                problem = services[name]["problem"] or copies.errors.get(name, "")
                services[name].update(problem=problem, version=copy.version, age=round(now - copy.current))
        return {
            "nodes": len(of_nodes),
            "services": services,
            "tunnels": tunnels.statistics() if tunnels else {},
            "alarms": [*filter(None, map(tunnels.alarm, self._clients))] if tunnels else [],
            "planned_attributes": self.planned_attributes(),
        }

    def _own_problems(self) -> dict[str, str]:
        """By service, what keeps it from all nodes. A copy that is merely old does not."""
        problems = dict.fromkeys(self._knobs.names, "")
        for copies in (self._replicas, self._mirrors):
            for name in copies.originals.keys() - self._whole(copies).keys():
                problems[name] = copies.errors.get(name) or "its first copy is being made"
        if self._knobs.cvmfsexec and not self._whole(self._replicas):
            problems[CVMFS] = "no replica is whole yet"
        return problems

    def _problems(self, own: Mapping[str, str], client: ServedNode) -> dict[str, str]:
        asked = {name: name for name in (*self._knobs.ports, CVMFS)}
        if self._knobs.cvmfsexec:
            asked.update((name, name if name in client.problems else CVMFS) for name in self._replicas.originals)
        unknown = "the node has yet to try it"
        return {name: own[name] or (client.problems.get(asked[name], unknown) if name in asked else "") for name in own}

    def _cvmfs(self, contained: bool) -> Cvmfs | None:
        knobs, repositories = self._knobs, [*self._whole(self._replicas)] if self._knobs.cvmfsexec else []
        if not (repositories or knobs.cvmfs_tree):
            return None
        return Cvmfs(knobs.cvmfsexec, self._replica_folder, repositories, knobs.cvmfs_tree, contained)

    def _copy_attributes(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for copies, describe in ((self._replicas, attributes.of_replica), (self._mirrors, attributes.of_mirror)):
            for name, copy in self._whole(copies).items():
                found.update(describe(name, copy))
        return found

    @staticmethod
    def _whole(copies: Copies) -> dict[str, CopyRecord]:
        return {name: copy for name in copies.originals if (copy := copies.copy(name)) is not None}
