"""A site's two tunnels, from the relays on the bridge to where each node can reach them."""

from __future__ import annotations

import dataclasses
import functools
import logging
import re
import shlex
import socket
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from condor_hooks.common.daemon import start_thread
from condor_hooks.common.errors import Error
from condor_hooks.common.files import remove_tree
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import TunnelEnd, Tunnels
from condor_hooks.protocol.tunnel import BACKUP, FRONTIER, TUNNEL_NAMES
from condor_hooks.services.relay import Relay, RelayClient
from condor_hooks.services.settings import VIA_LOGIN, ServiceSettings
from condor_hooks.services.tunnel_link import TunnelLink
from condor_hooks.ssh.link import Link
from condor_hooks.ssh.login import Access, Login, through
from condor_hooks.status.statistics import OPENING, TunnelStatistics

log = logging.getLogger(__name__)
_NODE_RETRY = 30.0
_FORGET_FAILURE = 600.0
_OPENING_TIME = 10.0  # for a node to get its orders and to log in, beside the tunnel's own timeout


class _Node(RelayClient):
    def __init__(self, login_links: Mapping[str, TunnelLink]) -> None:
        super().__init__(lambda tunnel: link.end if (link := (self.links or login_links).get(tunnel)) else None)
        self.links: dict[str, TunnelLink] = {}  # by tunnel, if the tunnels end on the node's own sshd
        self.alarm, self.added = "", time.monotonic()


class SiteTunnels:
    """The tunnels are open only while there are nodes. All methods are for one thread."""

    def __init__(
        self,
        knobs: ServiceSettings,
        login: Login,
        node_options: Sequence[str],
        stream_end: Callable[[], socket.socket] | None = None,
        name: str = "",
    ) -> None:
        """`node_options` are for ssh from the bridge to a node. A `name` sets these apart from the daemon's own."""
        self._knobs, self._site, self._node_options = knobs, name or login.access.site, node_options
        self._folder = login.folder / f"{self._site}.nodes"
        self._nodes: dict[NodeId, _Node] = {}
        self._clients_by_name: dict[str, RelayClient] = {}
        self._login_links: dict[str, TunnelLink] = {}
        self._logins: dict[str, Login] = {}
        self._relays: dict[str, Relay] = {}
        self._user = ""
        remove_tree(str(self._folder))
        for number, tunnel in enumerate(TUNNEL_NAMES):
            own_login = Login(dataclasses.replace(login.access, timeout=knobs.tunnel_timeout), login.folder)
            own_login.lock = login.lock  # so that one refusal stops all links, and no password is used twice
            if tunnel == BACKUP:
                own_login.try_next_host()
            self._logins[tunnel] = own_login
            targets = {forward.name: [forward.target] for forward in knobs.forwards}
            if knobs.squids:
                targets[FRONTIER] = [*knobs.squids[number:], *knobs.squids[:number]]
            path = login.folder / f"{self._site}.{tunnel}.relay"
            self._relays[tunnel] = Relay(path, tunnel, targets, self._clients_by_name, knobs.tunnel_timeout)
            self._relays[tunnel].stream_end = stream_end
            start_thread(f"the {tunnel} relay of {self._site}", self._relays[tunnel].serve_forever)

    def serve(self, nodes: Collection[NodeId]) -> None:
        """Have tunnels to exactly these nodes."""
        if nodes and not self._login_links:
            self._login_links.update((tunnel, self._link_to_login_host(tunnel)) for tunnel in TUNNEL_NAMES)
        for node in self._nodes.keys() - nodes:
            client = self._nodes.pop(node)
            del self._clients_by_name[client.name]
            for link in client.links.values():
                link.close()
            remove_tree(str(self._node_folder(client)))
        for node in nodes:
            if node not in self._nodes:
                self._add_node(node)
            self._check_budget(node)
        while self._login_links and not nodes:
            self._login_links.popitem()[1].close()

    def orders(self, node: NodeId) -> Tunnels:
        knobs, client = self._knobs, self._nodes[node]
        links = client.links or self._login_links
        ends = {tunnel: end for tunnel in TUNNEL_NAMES if (end := links[tunnel].end)}
        closed = {
            tunnel: self._login_links[tunnel].problem or links[tunnel].problem
            for tunnel in TUNNEL_NAMES
            if tunnel not in ends
        }
        options = [*knobs.tunnel_ssh_options] if knobs.tunnel_via == VIA_LOGIN else []
        return Tunnels(client.key, knobs.ports, ends, closed, knobs.probe_url, knobs.tunnel_timeout, options)

    def up(self, node: NodeId) -> list[str]:
        now, last_heartbeat = time.monotonic(), self._nodes[node].last_heartbeat
        return [tunnel for tunnel in TUNNEL_NAMES if now - last_heartbeat[tunnel] < self._knobs.tunnel_timeout]

    def alarm(self, node: NodeId) -> str:
        return self._nodes[node].alarm

    def unreachable(self, service: str) -> str:
        """Why the last connection to it failed, through either tunnel, if that was recent."""
        when, problem = max(relay.last_connections.get(service, (0.0, "")) for relay in self._relays.values())
        return problem if time.monotonic() - when < _FORGET_FAILURE else ""

    def statistics(self) -> dict[str, TunnelStatistics]:
        found = {}
        for tunnel, relay in self._relays.items():
            links = [self._login_links.get(tunnel), *(client.links.get(tunnel) for client in self._nodes.values())]
            problem = next((link.problem for link in links if link and link.problem), "")
            nodes_up = sum(tunnel in self.up(node) for node in self._nodes)
            since = [min(node.added for node in self._nodes.values())] if self._nodes else []
            since += [link.first_opened for link in links[:1] if link and link.first_opened]
            is_new = since and time.monotonic() - max(since) < _OPENING_TIME + self._knobs.tunnel_timeout
            problem = problem or (OPENING if is_new and not nodes_up else "")
            found[tunnel] = TunnelStatistics(nodes_up, relay.carried, problem)
        return found

    def _check_budget(self, node: NodeId) -> None:
        client, budget = self._nodes[node], self._knobs.tunnel_budget
        over = client.meter.last_hour(time.monotonic()) > budget
        alarm = f"the tunnels of {node} have carried over {budget / 2**20:g} MB in an hour: see TUNNEL_BUDGET" * over
        if alarm and not client.alarm:
            log.error("ALARM: %s: %s", self._site, alarm)
        client.alarm = alarm

    def _link_to_login_host(self, tunnel: str) -> TunnelLink:
        name, login, relay = f"{self._site}.{tunnel}", self._logins[tunnel], self._relays[tunnel]

        def forward(link: Link) -> TunnelEnd:
            if self._knobs.tunnel_via == VIA_LOGIN:  # LOGIN_HOSTS may name several machines at once
                return TunnelEnd(_answer(link, r"\s(\S+)\s*\Z", "uname", "-sn"), link.forward(relay.path))
            self._user = _answer(link, r"uid=\d+\(([^)\s]+)\) gid=", "id")
            return TunnelEnd("", 0)

        return TunnelLink(
            name, login, lambda: Link(name, login), forward, lambda: relay.last_heartbeat, login.access.timeout / 2
        )

    def _add_node(self, node: NodeId) -> None:
        client = self._nodes[node] = _Node(self._login_links)
        self._clients_by_name[client.name] = client
        if self._knobs.tunnel_via == VIA_LOGIN:
            return
        access = Access(self._site, [node.host], self._node_options, self._knobs.tunnel_timeout, role="node")
        login = _NodeLogin(access, self._node_folder(client))

        def link_to_node(tunnel: str) -> TunnelLink:
            return TunnelLink(
                f"{self._site}.{tunnel} to {node}",
                login,
                functools.partial(self._jump, tunnel, login),
                lambda link: TunnelEnd("", link.forward(self._relays[tunnel].path)),
                lambda: client.last_heartbeat[tunnel],
                _NODE_RETRY,
            )

        client.links = {tunnel: link_to_node(tunnel) for tunnel in TUNNEL_NAMES}

    def _jump(self, tunnel: str, login: Login) -> Link:
        """A link to a node through the tunnel's link to the login host. ssh -J would log in there again."""
        outer = self._login_links.get(tunnel)
        if outer is None or outer.end is None or outer.link is None:
            raise Error("its link to the login host is down")
        login.folder.mkdir(parents=True, exist_ok=True)  # here a full disk delays only this link
        proxy = shlex.join(through(outer.link.connect())).replace("%", "%%")
        return Link(tunnel, login, [f"User={self._user}", f"ProxyCommand={proxy} -W %h:%p {self._site}"])

    def _node_folder(self, client: _Node) -> Path:
        """A socket's path must be short."""
        return self._folder / client.name[:8]


class _NodeLogin(Login):
    @property
    def need(self) -> str:
        return self.refusal and f"check TUNNEL_SSH_OPTIONS, then run condor_reconfig; {self.refusal}"


def _answer(link: Link, pattern: str, *argv: str) -> str:
    """The pattern sets the answer apart from what the account's shell has printed, perhaps without a line end."""
    done = link.run(argv, 2 * link.timeout)
    found = re.search(pattern, done.stdout)
    if done.returncode or found is None:
        raise Error(f"{argv[0]} failed on the login host: {' '.join(done.stderr.split())[-200:]}")
    return found[1]
