"""A site's two tunnels, from the relays on the bridge to where each node can reach them."""

from __future__ import annotations

import dataclasses
import functools
import logging
import shlex
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from condor_hooks.common.errors import Error
from condor_hooks.common.files import remove_tree
from condor_hooks.condor.daemon import start_thread
from condor_hooks.protocol.layout import NodeId
from condor_hooks.protocol.messages import TunnelEnd, Tunnels
from condor_hooks.protocol.tunnel import BACKUP, FRONTIER, TUNNEL_NAMES
from condor_hooks.services.keeper import Keeper
from condor_hooks.services.relay import Caller, Relay
from condor_hooks.services.settings import VIA_LOGIN, ServiceSettings
from condor_hooks.ssh.link import Link
from condor_hooks.ssh.login import Access, Login, through

log = logging.getLogger(__name__)
_NODE_RETRY = 30.0
_FORGET_FAILURE = 600.0


class _End(Caller):
    def __init__(self) -> None:
        super().__init__()
        self.keepers: dict[str, Keeper] = {}  # by lane, if the tunnels end on the node's own sshd
        self.alarm = ""


class SiteTunnels:
    """They are open only while there are nodes. One thread calls all of this."""

    def __init__(self, knobs: ServiceSettings, login: Login, node_options: Sequence[str]) -> None:
        """`node_options` are for ssh from the bridge to a node."""
        self._knobs, self._site, self._node_options = knobs, login.access.site, node_options
        self._folder = login.folder / f"{self._site}.nodes"
        self._ends: dict[NodeId, _End] = {}
        self._callers: dict[str, Caller] = {}
        self._keepers: dict[str, Keeper] = {}
        self._logins: dict[str, Login] = {}
        self._relays: dict[str, Relay] = {}
        self._user = ""
        remove_tree(str(self._folder))
        for number, lane in enumerate(TUNNEL_NAMES):
            own = Login(dataclasses.replace(login.access, timeout=knobs.tunnel_timeout), login.folder)
            own.lock = login.lock  # so that one refusal stops all links, and no password is used twice
            if lane == BACKUP:
                own.try_next_host()
            self._logins[lane] = own
            targets = {one.name: [one.target] for one in knobs.forwards}
            if knobs.squids:
                targets[FRONTIER] = [*knobs.squids[number:], *knobs.squids[:number]]
            path = login.folder / f"{self._site}.{lane}.relay"
            self._relays[lane] = Relay(path, lane, targets, self._callers, knobs.tunnel_timeout)
            start_thread(f"the {lane} relay of {self._site}", self._relays[lane].serve_forever)

    def serve(self, nodes: Collection[NodeId]) -> None:
        """Have tunnels to exactly these nodes."""
        if nodes and not self._keepers:
            self._keepers = {lane: self._keep_lane(lane) for lane in TUNNEL_NAMES}
        for node in self._ends.keys() - nodes:
            end = self._ends.pop(node)
            del self._callers[end.key]
            for keeper in end.keepers.values():
                keeper.close()
            remove_tree(str(self._node_folder(end)))
        for node in nodes:
            if node not in self._ends:
                self._admit(node)
            self._weigh(node)
        while self._keepers and not nodes:
            self._keepers.popitem()[1].close()

    def orders(self, node: NodeId) -> Tunnels:
        knobs, end = self._knobs, self._ends[node]
        keepers = end.keepers or self._keepers
        hops = {lane: hop for lane in TUNNEL_NAMES if (hop := keepers[lane].hop)}
        closed = {
            lane: self._keepers[lane].problem or keepers[lane].problem for lane in TUNNEL_NAMES if lane not in hops
        }
        options = [*knobs.tunnel_ssh_options] if knobs.tunnel_via == VIA_LOGIN else []
        return Tunnels(end.key, knobs.ports, hops, closed, knobs.probe_url, knobs.tunnel_timeout, options)

    def up(self, node: NodeId) -> list[str]:
        now, heard = time.monotonic(), self._ends[node].heard
        return [lane for lane in TUNNEL_NAMES if now - heard[lane] < self._knobs.tunnel_timeout]

    def alarm(self, node: NodeId) -> str:
        return self._ends[node].alarm

    def unreachable(self, service: str) -> str:
        """Why the last connection to it failed, through either tunnel, if that was of late."""
        when, problem = max(relay.last_calls.get(service, (0.0, "")) for relay in self._relays.values())
        return problem if time.monotonic() - when < _FORGET_FAILURE else ""

    def statistics(self) -> dict[str, Any]:
        def lane_of(lane: str) -> dict[str, Any]:
            keepers = [self._keepers.get(lane), *(end.keepers.get(lane) for end in self._ends.values())]
            return {
                "nodes_up": sum(lane in self.up(node) for node in self._ends),
                "bytes": self._relays[lane].carried,
                "problem": next((keeper.problem for keeper in keepers if keeper and keeper.problem), ""),
            }

        return {lane: lane_of(lane) for lane in TUNNEL_NAMES}

    def _weigh(self, node: NodeId) -> None:
        end, budget = self._ends[node], self._knobs.tunnel_budget
        over = end.meter.last_hour(time.monotonic()) > budget
        alarm = f"the tunnels of {node} have carried over {budget / 2**20:g} MB in an hour: see TUNNEL_BUDGET" * over
        if alarm and not end.alarm:
            log.error("ALARM: %s: %s", self._site, alarm)
        end.alarm = alarm

    def _keep_lane(self, lane: str) -> Keeper:
        name, login, relay = f"{self._site}.{lane}", self._logins[lane], self._relays[lane]

        def forward(link: Link) -> TunnelEnd:
            if self._knobs.tunnel_via == VIA_LOGIN:  # LOGIN_HOSTS may name several machines at once
                return TunnelEnd(_word(link, "uname", "-n"), link.forward(relay.path))
            self._user = _word(link, "id", "-un")
            return TunnelEnd("", 0)

        return Keeper(name, login, lambda: Link(name, login), forward, lambda: relay.heard, login.access.timeout / 2)

    def _admit(self, node: NodeId) -> None:
        end = self._ends[node] = _End()
        self._callers[end.key] = end
        if self._knobs.tunnel_via == VIA_LOGIN:
            return
        folder = self._node_folder(end)
        folder.mkdir(parents=True)
        access = Access(self._site, [node.host], self._node_options, self._knobs.tunnel_timeout, role="node")
        login = _NodeLogin(access, folder)

        def keep(lane: str) -> Keeper:
            return Keeper(
                f"{self._site}.{lane} to {node}",
                login,
                functools.partial(self._jump, lane, login),
                lambda link: TunnelEnd("", link.forward(self._relays[lane].path)),
                lambda: end.heard[lane],
                _NODE_RETRY,
            )

        end.keepers = {lane: keep(lane) for lane in TUNNEL_NAMES}

    def _jump(self, lane: str, login: Login) -> Link:
        """Through the lane's link, so that a node costs no login there. -J would make one of its own."""
        keeper = self._keepers.get(lane)
        if keeper is None or keeper.hop is None or keeper.link is None:
            raise Error("its link to the login host is down")
        proxy = shlex.join(through(keeper.link.connect())).replace("%", "%%")
        return Link(lane, login, [f"User={self._user}", f"ProxyCommand={proxy} -W %h:%p {self._site}"])

    def _node_folder(self, end: _End) -> Path:
        """A socket's path must be short."""
        return self._folder / end.key[:8]


class _NodeLogin(Login):
    @property
    def need(self) -> str:
        return self.refusal and f"check TUNNEL_SSH_OPTIONS, then run condor_reconfig; {self.refusal}"


def _word(link: Link, *argv: str) -> str:
    """What a command prints last, after anything that the account's shell has to say."""
    done = link.run(argv, 2 * link.timeout)
    if done.returncode or not done.stdout.split():
        raise Error(f"{argv[0]} failed on the login host: {' '.join(done.stderr.split())[-200:]}")
    return done.stdout.split()[-1]
