"""All services of one site: what each node is told, what its slot says, and what each job is given."""

from __future__ import annotations

import posixpath
import secrets
import socket
import threading
import time
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from condor_hooks.common.daemon import start_thread
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import Cvmfs, JobServices, ServiceOrders
from condor_hooks.protocol.tunnel import CVMFS, FRONTIER, LOOPBACK
from condor_hooks.services import attributes
from condor_hooks.services.commands import CopyCommands
from condor_hooks.services.mirror import Mirror
from condor_hooks.services.records import CopyRecord
from condor_hooks.services.replica import Replica
from condor_hooks.services.scheduler import CopyScheduler
from condor_hooks.services.settings import ServiceSettings
from condor_hooks.services.tunnels import SiteTunnels
from condor_hooks.ssh.link import Link
from condor_hooks.ssh.login import Login
from condor_hooks.status.statistics import ServiceStatistics, SiteServicesStatistics

_LONGEST_SETTLE = 60.0


@dataclass(frozen=True)
class SiteAccess:
    """What the services need of their site."""

    login: Login
    control: Link | None  # None where the daemon runs on the login host
    node_options: Sequence[str]  # for ssh from the bridge to a node
    directory: str  # for replicas and mirrors
    longest_job: float
    stream_end: Callable[[], socket.socket] | None = None  # where a node's stream through a tunnel leads
    tunnels_name: str = ""  # if they are not the daemon's


class ServedNode(NamedTuple):
    """A split node that is alive."""

    contained: bool  # all of its jobs run in containers
    problems: Mapping[str, str]  # by service, as the node reports them


class SiteServices:
    def __init__(self, knobs: ServiceSettings, access: SiteAccess, stored: MutableMapping[str, CopyRecord]) -> None:
        self._knobs, self._site = knobs, access.login.access.site
        self._run = secrets.token_hex(4)
        self._tunnels = (
            SiteTunnels(knobs, access.login, access.node_options, access.stream_end, access.tunnels_name)
            if knobs.ports
            else None
        )
        self._nodes: Mapping[NodeId, ServedNode] = {}
        # A replica can take days, and must not keep the mirrors waiting.
        turn = threading.Lock()
        self._commands = [
            CopyCommands(f"{self._site}.{job}", access.login, access.control, turn) for job in ("cvmfs", "mirror")
        ]
        self._replica_folder, files = (posixpath.join(access.directory, name) for name in ("cvmfs", "files"))
        self._mirror_folder = files
        replicas = [
            Replica(repository, knobs, self._replica_folder, access.login.folder, self._commands[0])
            for repository in knobs.cvmfs_repositories
        ]
        settle = min(knobs.mirror_interval, _LONGEST_SETTLE)
        mirrors = [Mirror(mirrored, files, settle, access.longest_job, self._commands[1]) for mirrored in knobs.mirrors]
        self._replicas = CopyScheduler(self._site, replicas, stored, self._commands[0], knobs.cvmfs_interval)
        self._mirrors = CopyScheduler(self._site, mirrors, stored, self._commands[1], knobs.mirror_interval)

    def start(self) -> None:
        for name, scheduler in (("replicas", self._replicas), ("mirrors", self._mirrors)):
            if scheduler.sources:
                start_thread(f"the {name} of {self._site}", scheduler.run)

    def close(self) -> None:
        self.serve({})
        for commands in self._commands:
            commands.close()

    def serve(self, nodes: Mapping[NodeId, ServedNode]) -> dict[NodeId, ServiceOrders]:
        self._nodes, tunnels = nodes, self._tunnels
        if tunnels is not None:
            tunnels.serve(nodes.keys())
        cvmfs = {contained: self._cvmfs(contained) for contained in (False, True)}
        return {
            node: ServiceOrders(self._run, tunnels.orders(node) if tunnels else None, cvmfs[served.contained])
            for node, served in nodes.items()
        }

    def slot_attributes(self) -> dict[NodeId, dict[str, str]]:
        """The attributes of the nodes that were last given to `serve`."""
        common, on_bridge, defaults, found = self._copy_attributes(), self._bridge_problems(), self._knobs.defaults, {}
        for node, served in self._nodes.items():
            found[node] = {**common, **attributes.of_services(self._problems(on_bridge, served), defaults)}
            if self._tunnels is not None:
                found[node].update(attributes.of_tunnels(self._tunnels.up(node), self._tunnels.alarm(node)))
        return found

    def planned_attributes(self) -> dict[str, str]:
        """The attributes that a node of a future allocation would have."""
        return {**self._copy_attributes(), **attributes.of_services(self._bridge_problems(), self._knobs.defaults)}

    def supplies(self, contained: bool) -> JobServices:
        """What a job that begins now is given. It keeps these versions of the mirrors to its end."""
        knobs, mirrors = self._knobs, self._mirrors.copies()
        environment = {
            f"CONDOR_HOOKS_FORWARD_{forward.name.upper()}": f"{LOOPBACK}:{forward.port}" for forward in knobs.forwards
        }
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

    def problems_by_node(self) -> dict[NodeId, dict[str, str]]:
        """For each node that was last given to `serve`, each service's problem, which is empty if it works."""
        on_bridge = self._bridge_problems()
        return {node: self._problems(on_bridge, served) for node, served in self._nodes.items()}

    def supplies_by_node(self) -> dict[NodeId, tuple[JobServices, str]]:
        """For each node that was last given to `serve`, the supplies that work there, and a service that does not."""
        problems, found = self.problems_by_node(), {}
        supplies = {contained: self.supplies(contained) for contained in (False, True)}
        for node, served in self._nodes.items():
            down = [name for name, problem in problems[node].items() if problem]
            cvmfs, own = supplies[served.contained].cvmfs, supplies[served.contained]
            if cvmfs is not None and CVMFS in down:
                working = cvmfs.only([name.lower() for name in cvmfs.repositories if name not in down])
                own = own._replace(cvmfs=working if {*cvmfs.repositories} - {*down} else None)
            found[node] = own, f"the service {down[0]} does not work there" if down else ""
        return found

    def statistics(self) -> SiteServicesStatistics:
        on_bridge, tunnels = self._bridge_problems(), self._tunnels
        of_nodes = [self._problems(on_bridge, served) for served in self._nodes.values()]
        copies, errors = self._replicas.copies() | self._mirrors.copies(), self._replicas.errors | self._mirrors.errors
        services = {}
        for name in on_bridge:
            failing = [problems[name] for problems in of_nodes if problems[name]]
            problem = on_bridge[name] or next(iter(failing), "") or (tunnels.unreachable(name) if tunnels else "")
            copy = copies.get(name)
            version, age = (copy.version, round(time.time() - copy.current)) if copy else ("", None)
            problem = problem or errors.get(name, "")
            services[name] = ServiceStatistics(len(of_nodes) - len(failing), problem, version, age)
        alarms = [*filter(None, map(tunnels.alarm, self._nodes))] if tunnels else []
        return SiteServicesStatistics(
            len(of_nodes), services, tunnels.statistics() if tunnels else {}, alarms, self.planned_attributes()
        )

    def _bridge_problems(self) -> dict[str, str]:
        """For each service, why no node can have it. A copy that is merely old is no such problem."""
        problems = dict.fromkeys(self._knobs.names, "")
        for scheduler in (self._replicas, self._mirrors):
            for name in scheduler.sources.keys() - scheduler.copies().keys():
                error = scheduler.errors.get(name)
                if scheduler.is_damaged(name):
                    repair = f"the repair fails: {error}" if error else "are being replaced"
                    problems[name] = f"files of its copy were purged, and {repair}"
                else:
                    problems[name] = error or "its first copy is being made"
        if self._knobs.cvmfsexec and not self._replicas.copies():
            problems[CVMFS] = "no replica is whole yet"
        for name in filter(self._is_damaged_part_of_cvmfs, self._knobs.names):
            problems[CVMFS] = f"{name} is being repaired"
        return problems

    def _is_damaged_part_of_cvmfs(self, name: str) -> bool:
        if name in self._replicas.sources:
            return bool(self._knobs.cvmfsexec) and self._replicas.is_damaged(name)
        is_the_tree = f"{self._knobs.cvmfs_tree}/".startswith(f"{self._mirror_folder}/{name}/")
        return is_the_tree and self._mirrors.is_damaged(name)

    def _problems(self, on_bridge: Mapping[str, str], served: ServedNode) -> dict[str, str]:
        asked = {name: name for name in (*self._knobs.ports, CVMFS)}
        if self._knobs.cvmfsexec:
            asked.update((name, name if name in served.problems else CVMFS) for name in self._replicas.sources)
        unknown = "the node has yet to try it"
        return {
            name: on_bridge[name] or (served.problems.get(asked[name], unknown) if name in asked else "")
            for name in on_bridge
        }

    def _cvmfs(self, contained: bool) -> Cvmfs | None:
        knobs, repositories = self._knobs, [*self._replicas.copies()] if self._knobs.cvmfsexec else []
        if not (repositories or knobs.cvmfs_tree):
            return None
        return Cvmfs(knobs.cvmfsexec, self._replica_folder, repositories, knobs.cvmfs_tree, contained)

    def _copy_attributes(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for scheduler, describe in ((self._replicas, attributes.of_replica), (self._mirrors, attributes.of_mirror)):
            for name, copy in scheduler.copies().items():
                found.update(describe(name, copy))
        return found
